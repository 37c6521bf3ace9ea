"""One fold's loss (equation 5), optimiser (Table 2) and train step. `kfold` vectorises them.

A batch holds `pixels` [pair, view, 2, 2] and `distances_mm` [pair].
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metrology_core.training.batches import Batch
from metrology_core.training.stages import Metrics, StepFn, TrainState
from planar_jax.mlp.network import DistanceNetwork, Params
from planar_jax.mlp.scaling import Scaling, convert_to_mm, whiten_pixels


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The static hyperparameters of `train_step`.

    Attributes:
        network: The architecture.
        optimiser_name: `rmsprop` (Table 2) or `adam` (section 3.1.2).
        learning_rate: The first cycle's peak. The paper gives no value.
        restart_factor: The ratio of each cycle's peak learning rate to the previous cycle's.
        l2: The weight of the L2 penalty on the kernels; 0 in Table 2.
        snapshot_count: The number of cycles, each ending in a snapshot; 5 in Table 2.
        steps_per_cycle: The length of a cycle.
    """

    network: DistanceNetwork
    optimiser_name: str
    learning_rate: float
    restart_factor: float
    l2: float
    snapshot_count: int
    steps_per_cycle: int

    def compute_learning_rate(self, step: jax.Array) -> jax.Array:
        """Returns the snapshot ensemble's learning rate: cosine decay with warm restarts."""
        cosine_decay = optax.cosine_decay_schedule(self.learning_rate, self.steps_per_cycle)
        cycle = step // self.steps_per_cycle
        return cosine_decay(step % self.steps_per_cycle) * self.restart_factor**cycle

    @property
    def optimiser(self) -> optax.GradientTransformation:
        # The paper uses Keras (section 2.2), so the constants are Keras's defaults.
        if self.optimiser_name == "adam":
            return optax.adam(self.compute_learning_rate, eps=1e-7)
        return optax.rmsprop(self.compute_learning_rate, decay=0.9, eps=1e-7, eps_in_sqrt=False)


def init_state(step_config: StepConfig, key: jax.Array, scaling: Scaling) -> TrainState:
    """Returns one model's initial state; `scaling` is fitted to its training pairs."""
    variables = step_config.network.init(key, jnp.zeros((1, len(scaling["mean_px"]))))
    snapshots = jax.tree.map(
        lambda leaf: jnp.zeros((step_config.snapshot_count, *leaf.shape)), variables
    )
    params = {"scaling": scaling, "variables": variables, "snapshots": snapshots}
    opt_state = step_config.optimiser.init(variables["params"])
    return TrainState(jnp.zeros((), jnp.int32), key, params, opt_state, step_config)


def compute_mean_absolute_error(scaling: Scaling, outputs: Any, batch: Batch) -> jax.Array:
    """Returns equation 5, in mm, for the network's [pair] outputs."""
    return jnp.mean(jnp.abs(convert_to_mm(scaling, outputs) - batch["distances_mm"]))


def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Returns the state after one gradient update on equation 5, and the batch's metrics."""
    step_config = state.step_config
    scaling = state.params["scaling"]
    variables = state.params["variables"]
    inputs = whiten_pixels(scaling, batch["pixels"])
    rngs = {"dropout": jax.random.fold_in(state.key, state.step)}

    def compute_loss(weights: Params) -> tuple[jax.Array, tuple[jax.Array, Params]]:
        outputs, batch_stats = step_config.network.apply(
            {**variables, "params": weights}, inputs, True, rngs=rngs, mutable=["batch_stats"]
        )
        error_mm = compute_mean_absolute_error(scaling, outputs, batch)
        loss = error_mm
        if step_config.l2:
            kernels = [layer["kernel"] for layer in weights.values() if "kernel" in layer]
            loss += step_config.l2 * optax.tree.norm(kernels, squared=True)
        return loss, (error_mm, batch_stats)

    compute_gradients = jax.value_and_grad(compute_loss, has_aux=True)
    (loss, (error_mm, batch_stats)), gradients = compute_gradients(variables["params"])
    updates, opt_state = step_config.optimiser.update(gradients, state.opt_state)
    new_variables = {"params": optax.apply_updates(variables["params"], updates), **batch_stats}
    params = state.params | {"variables": new_variables}
    state = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
    return state, {"loss": loss, "training_error_mm": error_mm}


def train_and_snapshot(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Returns the result of `train_step`, with the new variables saved as this cycle's snapshot."""
    cycle = state.step // state.step_config.steps_per_cycle
    state, metrics = train_step(state, batch)
    snapshots = jax.tree.map(
        lambda stacked, current: stacked.at[cycle].set(current),
        state.params["snapshots"],
        state.params["variables"],
    )
    return state.replace(params=state.params | {"snapshots": snapshots}), metrics


def select_step_fn(step_config: StepConfig, step: int) -> StepFn:
    """Returns `train_and_snapshot` for the last step of a cycle, and otherwise `train_step`."""
    return train_step if (step + 1) % step_config.steps_per_cycle else train_and_snapshot


def compute_validation_metrics(state: TrainState, batch: Batch) -> Metrics:
    """Returns equation 5 for the current variables, not for the ensemble."""
    scaling = state.params["scaling"]
    inputs = whiten_pixels(scaling, batch["pixels"])
    outputs = state.step_config.network.apply(state.params["variables"], inputs)
    return {"validation_error_mm": compute_mean_absolute_error(scaling, outputs, batch)}
