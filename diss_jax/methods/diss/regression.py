"""Algorithm 2: keypoint regression, first on a frozen extractor and then on the whole network.

A batch holds `images` and their `points_px`, in the network's input pixels.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from diss_jax.configs import RegressionSection
from diss_jax.methods.diss.losses import compute_regression_loss
from diss_jax.methods.optimisers import apply_gradients, build_optimiser, build_update_rule
from diss_jax.models import Params
from diss_jax.models.diss import DissNetwork
from metrology_core.training.batches import Batch
from metrology_core.training.stages import Metrics, StepFn, TrainState

_NETWORK_NAMES = ("extractor", "regressor")
_MOMENTUM = 0.9


@dataclasses.dataclass(frozen=True)
class RegressionStepConfig:
    """The networks E and R, and the static hyperparameters of a step."""

    network: DissNetwork
    hyperparameters: RegressionSection
    label_count: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.label_count / self.hyperparameters.batch_size)

    @property
    def step_count(self) -> int:
        return self.hyperparameters.epochs * self.steps_per_epoch

    @property
    def update_rule(self) -> optax.GradientTransformation:
        # Dividing the decay over an epoch weakens it as labels are added, like a prior.
        weight_decay = self.hyperparameters.weight_decay / self.steps_per_epoch
        return build_update_rule(self.hyperparameters.optimiser, _MOMENTUM, weight_decay)

    @property
    def learning_rate_schedule(self) -> optax.Schedule:
        """Algorithm 2, `if mod(j, τ) == 0`: λ_r is halved every τ epochs."""
        halving_steps = self.hyperparameters.halving_epochs * self.steps_per_epoch
        initial_rate = self.hyperparameters.learning_rate
        return optax.exponential_decay(initial_rate, halving_steps, 0.5, staircase=True)

    @property
    def optimiser(self) -> optax.GradientTransformationExtraArgs:
        return build_optimiser(_NETWORK_NAMES, self.update_rule, self.learning_rate_schedule)


@functools.partial(jax.jit, static_argnums=0)
def init_state(
    step_config: RegressionStepConfig, key: jax.Array, points_px: jax.Array, initial_params: Params
) -> TrainState:
    """Returns the state at step 0, which predicts the mean of [label, keypoint, 2] `points_px`."""
    mean_px = jnp.nanmean(points_px, axis=0)
    params = {name: initial_params[name] for name in _NETWORK_NAMES}
    opt_state = step_config.optimiser.init(params)
    params["start_px"] = jnp.where(jnp.isnan(mean_px), initial_params["start_px"], mean_px)
    return TrainState(jnp.zeros((), jnp.int32), key, params, opt_state, step_config)


def _update_networks(
    state: TrainState, batch: Batch, network_names: Sequence[str]
) -> tuple[TrainState, Metrics]:
    """Makes one update of the named networks on equations 8 to 10."""
    network = state.step_config.network

    def compute_loss(params: Params) -> jax.Array:
        predicted_px = network.regress_keypoints(state.params | params, batch["images"])
        return compute_regression_loss(predicted_px, batch["points_px"]) / network.unit_px**2

    trained_params = {name: state.params[name] for name in network_names}
    loss, gradients = jax.value_and_grad(compute_loss)(trained_params)
    return apply_gradients(state, gradients), {"loss": loss}


def frozen_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Algorithm 2, first branch: updates R alone."""
    return _update_networks(state, batch, ("regressor",))


def fine_tuning_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Algorithm 2, second branch: updates R and E."""
    return _update_networks(state, batch, _NETWORK_NAMES)


def select_step_fn(step_config: RegressionStepConfig, step: int) -> StepFn:
    """Algorithm 2, `if j < δ_f`: returns the function that makes step `step`."""
    epoch = step // step_config.steps_per_epoch
    return frozen_step if epoch < step_config.hyperparameters.frozen_epochs else fine_tuning_step
