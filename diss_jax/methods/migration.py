"""Resumes version 1 checkpoints, which hold one update rule state for each network."""

import jax

from diss_jax.methods.optimisers import get_rule_states, set_step_counters
from metrology_core.training.stages import StateMigration, TrainState


class OptimiserMigration(StateMigration):
    """Moves those states into the stage's one optimiser. The order of their leaves is the same."""

    def build_target(self, initial_state: TrainState) -> TrainState:
        update_rule = initial_state.step_config.update_rule
        stored_states = {}
        for name, rule_state in get_rule_states(initial_state.opt_state).items():
            shapes = jax.eval_shape(update_rule.init, initial_state.params[name])
            stored_states[name] = jax.tree.unflatten(
                jax.tree.structure(shapes), jax.tree.leaves(rule_state)
            )
        return initial_state.replace(opt_state=stored_states)

    def upgrade(self, stored_state: TrainState, initial_state: TrainState) -> TrainState:
        # With its counters set to None, the optimiser's state has exactly the stored leaves.
        structure = jax.tree.structure(set_step_counters(initial_state.opt_state, None))
        opt_state = jax.tree.unflatten(structure, jax.tree.leaves(stored_state.opt_state))
        return stored_state.replace(opt_state=set_step_counters(opt_state, stored_state.step))
