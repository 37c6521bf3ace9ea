"""Composes a stage's one optimiser from Optax's parts, and applies it.

The chain is: gradient reversal; for each network, a masked update rule; the learning rate.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import optax

from diss_jax.models import Params
from metrology_core.training.stages import TrainState


def _get_muon_dimension_numbers(params: Params) -> Params:
    """Returns a tree that gives Muon each hidden kernel as a matrix, and Adam biases and head."""

    def get_dimension_numbers(path: jax.tree_util.KeyPath, leaf: jax.Array) -> object:
        if leaf.ndim == 1 or "head" in jax.tree_util.keystr(path):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(get_dimension_numbers, params)


def build_update_rule(
    name: str, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    """Returns the `adam`, `muon` or `sgd` ascent direction, with decoupled weight decay."""
    scaling = optax.scale_by_adam(b1=momentum) if name == "adam" else optax.identity()
    if name == "muon":
        # A learning rate of -1 undoes the descent, and the RMS gives the updates Adam's size.
        scaling = optax.contrib.muon(
            -1.0,
            beta=momentum,
            muon_weight_dimension_numbers=_get_muon_dimension_numbers,
            consistent_rms=0.2,
        )
    return optax.chain(scaling, optax.add_decayed_weights(weight_decay))


def reverse_gradient(strength: float) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that adds -`strength` times `adversary_gradients` to the updates.

    That extra argument holds the gradient of an adversary's loss for each network that opposes it.
    """

    def update(
        updates: Any, state: Any, params: Any = None, *, adversary_gradients: Params, **_: Any
    ) -> tuple[Params, Any]:
        opposed_updates = {
            name: optax.tree.add_scale(updates[name], -strength, gradient)
            for name, gradient in adversary_gradients.items()
        }
        return updates | opposed_updates, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _is_active(name: str, _: jax.Array, active_networks: Collection[str], **__: Any) -> bool:
    # A Python bool, so that XLA removes the conditional: a GPU would wait for the host at each one.
    return name in active_networks


def build_optimiser(
    network_names: Collection[str],
    update_rule: optax.GradientTransformation,
    learning_rate_schedule: optax.Schedule,
    reversal_strength: float = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimiser of a dict of networks' parameters, with the keys `network_names`.

    Its `update` takes the extra arguments `active_networks` and `adversary_gradients`. A network
    that is frozen, or waits while another is updated, keeps its parameters, moments and count. The
    schedule counts every step of the stage.
    """
    masked_rules: Mapping[Any, optax.GradientTransformation] = {
        name: optax.conditionally_mask(
            update_rule,
            functools.partial(_is_active, name),
            forward_extra_args=True,
        )
        for name in network_names
    }
    return optax.chain(
        reverse_gradient(reversal_strength),
        optax.partition(masked_rules, {name: name for name in network_names}),
        optax.scale_by_learning_rate(learning_rate_schedule),
    )


def set_step_counters(opt_state: Any, step: jax.Array | None) -> Any:
    """Returns the state of `build_optimiser` with its schedule and masks at `step`."""
    reversal_state, partition_state, _ = opt_state
    masked_states = {
        name: optax.MaskedState(masked.inner_state._replace(step=step))
        for name, masked in partition_state.inner_states.items()
    }
    return reversal_state, optax.PartitionState(masked_states), optax.ScaleByScheduleState(step)


def get_rule_states(opt_state: Any) -> dict[str, Any]:
    """Returns each network's update rule state, from the state of `build_optimiser`."""
    masked_states = opt_state[1].inner_states
    return {name: masked.inner_state.inner_state for name, masked in masked_states.items()}


def apply_gradients(
    state: TrainState, gradients: Params, adversary_gradients: Params | None = None
) -> TrainState:
    """Returns the next state, by the `optimiser` of its step config.

    The networks in `gradients` are the active ones.
    """
    params = {name: state.params[name] for name in get_rule_states(state.opt_state)}
    updates, opt_state = state.step_config.optimiser.update(
        optax.tree.zeros_like(params) | gradients,
        state.opt_state,
        params,
        active_networks=gradients.keys(),
        adversary_gradients=adversary_gradients or {},
    )
    params = state.params | optax.apply_updates(params, updates)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state)
