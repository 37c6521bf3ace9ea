"""The voting network's training step, with an exponential moving average (EMA) of its weights.

A batch holds the fields that `augmentation.augment_example` reads. Labelled and pseudo-labelled
examples share one step. The EMA is stored in the parameters, as `average`.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from diss_jax.methods import optimisers
from diss_jax.methods.precise.augmentation import augment_example
from diss_jax.models import Params
from diss_jax.models.precise import voting
from metrology_core.training.batches import Batch
from metrology_core.training.stages import Metrics, TrainState

_TRAINABLE_MODULES = ("encoder", "decoder")
_WARMUP_STEPS = 30
_MOMENTUM = 0.9


@dataclasses.dataclass(frozen=True)
class StepConfig[NetworkT, AugmentationT]:
    """The hyperparameters shared by all stages of a run; `step_count` is their total length."""

    network: NetworkT
    augmentation: AugmentationT
    step_count: int
    optimiser_name: str
    learning_rate: float
    weight_decay: float
    ema_decay: float

    @property
    def update_rule(self) -> optax.GradientTransformation:
        return optimisers.build_update_rule(self.optimiser_name, _MOMENTUM, self.weight_decay)

    @property
    def optimiser(self) -> optax.GradientTransformationExtraArgs:
        return optimisers.build_optimiser(
            _TRAINABLE_MODULES, self.update_rule, self.compute_learning_rate
        )

    def compute_learning_rate(self, step: jax.typing.ArrayLike) -> jax.Array:
        """Returns the learning rate at `step`: a linear warm-up, then a linear decay."""
        warmup_factor = (step + 1) / _WARMUP_STEPS
        decay_factor = 1.02 - step / self.step_count
        return self.learning_rate * jnp.minimum(warmup_factor, decay_factor)


def _select_trainable_params(params: Params) -> Params:
    return {name: params[name] for name in _TRAINABLE_MODULES}


@functools.partial(jax.jit, static_argnums=0)
def init_state(config: StepConfig, key: jax.Array, first_step: int, params: Params) -> TrainState:
    """Returns a state that continues the schedule at `first_step`, with a new optimiser state."""
    trainable_params = _select_trainable_params(params)
    step = jnp.asarray(first_step, jnp.int32)
    opt_state = optimisers.set_step_counters(config.optimiser.init(trainable_params), step)
    params = trainable_params | {"average": params["average"]}
    return TrainState(step, key, params, opt_state, config)


def minimise_losses(
    state: TrainState, compute_losses: Callable[[Params], Metrics]
) -> tuple[TrainState, Metrics]:
    """Returns the state after one update on the sum of the losses, and the losses before it."""

    def compute_total_loss(params: Params) -> tuple[jax.Array, Metrics]:
        losses = compute_losses(params)
        total_loss = functools.reduce(jnp.add, losses.values())
        return total_loss, {**losses, "loss": total_loss}

    compute_gradients = jax.grad(compute_total_loss, has_aux=True)
    gradients, metrics = compute_gradients(_select_trainable_params(state.params))
    state = optimisers.apply_gradients(state, gradients)
    # The EMA's step size starts large, to remove the random initial weights quickly.
    ema_step_size = jnp.maximum(1 - state.step_config.ema_decay, 9 / (state.step + 9))
    params = _select_trainable_params(state.params)
    ema_params = optax.incremental_update(params, state.params["average"], ema_step_size)
    return state.replace(params=params | {"average": ema_params}), metrics


def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Returns the state after one update on an augmented `batch`, and the losses before it."""
    config = state.step_config
    keys = jax.random.split(jax.random.fold_in(state.key, state.step), len(batch["images"]))
    augment_batch = jax.vmap(functools.partial(augment_example, config.augmentation))
    inputs, points_px = augment_batch(keys, dict(batch))

    def compute_losses(params: Params) -> Metrics:
        return voting.compute_losses(config.network.compute_votes(params, inputs), points_px)

    return minimise_losses(state, compute_losses)
