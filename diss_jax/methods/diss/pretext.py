"""Algorithm 1: the jigsaw pretext task, with or without a domain adversary.

A batch holds images of the splits `labelled` (the paper's D_t), `aligned` (D_r, row for row a photo
of the same stud) and `unlabelled` (D_s), or of a subset of them.
"""

import dataclasses
import functools
import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from diss_jax.configs import PretextSection
from diss_jax.methods.diss import jigsaw, losses
from diss_jax.methods.diss.losses import ArraysBySplit
from diss_jax.methods.optimisers import apply_gradients, build_optimiser, build_update_rule
from diss_jax.models import Params, apply_module
from diss_jax.models.diss import Discriminator, PermutationClassifier
from metrology_core.training.batches import Batch
from metrology_core.training.stages import Metrics, StepFn, TrainState

PAIRED_SPLITS = ("labelled", "aligned")
_NETWORK_NAMES = ("extractor", "sorter", "discriminator")
_PHASE_STEPS = 5  # consecutive updates of C, and then of E and S
_WARMUP_FRACTION = 0.03


@dataclasses.dataclass(frozen=True)
class PretextStepConfig:
    """The networks E, S and C, and the static hyperparameters of a step."""

    extractor: nn.Module
    hyperparameters: PretextSection
    adversarial: bool

    @property
    def sorter(self) -> PermutationClassifier:
        return PermutationClassifier(self.hyperparameters.orders)

    @property
    def discriminator(self) -> Discriminator:
        return Discriminator(self.hyperparameters.discriminator_width)

    @property
    def adversary(self) -> Literal["alternating", "reversal", "none"]:
        return self.hyperparameters.adversary if self.adversarial else "none"

    @property
    def step_count(self) -> int:
        """Alternation adds C's steps, so that every variant updates E equally often."""
        update_count = self.hyperparameters.updates
        if self.adversary != "alternating":
            return update_count
        return update_count + _PHASE_STEPS * math.ceil(update_count / _PHASE_STEPS)

    @property
    def learning_rate_schedule(self) -> optax.Schedule:
        """λ: a linear warm-up, and then a cosine decay."""
        warmup_steps = int(_WARMUP_FRACTION * self.step_count)
        peak = self.hyperparameters.learning_rate
        return optax.warmup_cosine_decay_schedule(0, peak, warmup_steps, self.step_count)

    @property
    def update_rule(self) -> optax.GradientTransformation:
        hyperparameters = self.hyperparameters
        return build_update_rule(hyperparameters.optimiser, hyperparameters.momentum, 0.0)

    @property
    def optimiser(self) -> optax.GradientTransformationExtraArgs:
        return build_optimiser(
            _NETWORK_NAMES,
            self.update_rule,
            self.learning_rate_schedule,
            reversal_strength=self.hyperparameters.adversary_weight,
        )


def extract_representation(
    step_config: PretextStepConfig, extractor_params: Params, tiles: jax.Array
) -> jax.Array:
    """Equations 1 and 2: returns f, [batch, feature], of [batch, tile, size, size, 3] tiles."""
    images = tiles.reshape(-1, *tiles.shape[2:])
    return apply_module(step_config.extractor, extractor_params, images).reshape(len(tiles), -1)


def classify_permutation(
    step_config: PretextStepConfig, sorter_params: Params, representation: jax.Array
) -> jax.Array:
    """Equation 3: returns the [batch, permutation] logits of p."""
    return apply_module(step_config.sorter, sorter_params, representation)


def _classify_domains(
    step_config: PretextStepConfig, discriminator_params: Params, features: ArraysBySplit
) -> tuple[jax.Array, jax.Array]:
    """Equation 4: returns the [batch] logits of q_r, for photos, and of q_t, for normal maps."""
    discriminate = functools.partial(apply_module, step_config.discriminator, discriminator_params)
    return discriminate(features["aligned"]), discriminate(features["labelled"])


@functools.partial(jax.jit, static_argnums=0)
def init_state(
    step_config: PretextStepConfig, key: jax.Array, initial_params: Params
) -> TrainState:
    """Returns the state at step 0: E from `initial_params`, and newly initialised S and C."""
    sorter_key, discriminator_key, step_key = jax.random.split(key, 3)
    tile_px = step_config.hyperparameters.tile_px
    tiles = jnp.zeros((1, jigsaw.TILE_COUNT, tile_px, tile_px, 3))
    features = extract_representation(step_config, initial_params["extractor"], tiles)
    params = {
        "extractor": initial_params["extractor"],
        "sorter": step_config.sorter.init(sorter_key, features)["params"],
        "discriminator": step_config.discriminator.init(discriminator_key, features)["params"],
    }
    opt_state = step_config.optimiser.init(params)
    return TrainState(jnp.zeros((), jnp.int32), step_key, params, opt_state, step_config)


def cut_batch_puzzles(state: TrainState, batch: Batch) -> tuple[jax.Array, ArraysBySplit]:
    """Returns the tiles of all splits, in the order of their names, and each one's permutations.

    The paired splits share a key, so that the two puzzles of a pair differ only in their domain.
    All splits are cropped, and pass through E, as one batch, which takes fewer operations.
    """
    hyperparameters = state.step_config.hyperparameters
    step_key = jax.random.fold_in(state.key, state.step)
    corners = {}
    targets = {}
    for split in sorted(batch):
        batch_size, image_px = batch[split].shape[:2]
        corners[split], targets[split] = jigsaw.sample_puzzles(
            jax.random.fold_in(step_key, split in PAIRED_SPLITS),
            batch_size,
            image_px,
            hyperparameters.orders,
            hyperparameters.tile_px,
        )
    images = jnp.concatenate([batch[split] for split in corners])
    all_corners = jnp.concatenate(list(corners.values()))
    return jigsaw.crop_tiles(images, all_corners, hyperparameters.tile_px), targets


def split_batch(array: jax.Array, targets: ArraysBySplit) -> ArraysBySplit:
    """Returns each split's rows of an `array` in the order of `cut_batch_puzzles`."""
    splits = sorted(targets)
    arrays = jax.lax.split(array, [len(targets[split]) for split in splits])
    return dict(zip(splits, arrays, strict=True))


def _score_sorter(
    step_config: PretextStepConfig,
    sorter_params: Params,
    features: jax.Array,
    targets: ArraysBySplit,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the loss of equation 5, and metrics with each split's accuracy."""
    logits = split_batch(classify_permutation(step_config, sorter_params, features), targets)
    loss = losses.compute_sorting_loss(logits, targets)
    metrics = {"sorting_loss": loss}
    for split in logits:
        metrics[f"accuracy_{split}"] = (logits[split].argmax(axis=-1) == targets[split]).mean()
    return loss, metrics


def _score_discriminator(
    step_config: PretextStepConfig, discriminator_params: Params, features: ArraysBySplit
) -> jax.Array:
    """Returns the loss of equation 6."""
    photo_logits, normal_logits = _classify_domains(step_config, discriminator_params, features)
    return losses.compute_discriminator_loss(photo_logits, normal_logits)


def discriminator_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Algorithm 1, first branch: updates C on equation 6."""
    step_config = state.step_config
    tiles, targets = cut_batch_puzzles(state, {split: batch[split] for split in PAIRED_SPLITS})
    features = extract_representation(step_config, state.params["extractor"], tiles)
    loss, gradient = jax.value_and_grad(_score_discriminator, argnums=1)(
        step_config, state.params["discriminator"], split_batch(features, targets)
    )
    metrics = {"loss": loss, "discriminator_loss": loss}
    return apply_gradients(state, {"discriminator": gradient}), metrics


def sorting_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Algorithm 1, second branch: updates S on equation 5, and E on equations 5 and 7.

    Without an adversary, equation 7 is omitted.
    """
    step_config = state.step_config
    tiles, targets = cut_batch_puzzles(state, batch)

    def compute_loss(params: Params) -> tuple[jax.Array, Metrics]:
        features = extract_representation(step_config, params["extractor"], tiles)
        loss, metrics = _score_sorter(step_config, params["sorter"], features, targets)
        if step_config.adversarial:
            discriminator_params = state.params["discriminator"]
            _, logits = _classify_domains(
                step_config, discriminator_params, split_batch(features, targets)
            )
            metrics["confusion_loss"] = losses.compute_confusion_loss(logits)
            loss += step_config.hyperparameters.adversary_weight * metrics["confusion_loss"]
        return loss, metrics | {"loss": loss}

    trained_params = {name: state.params[name] for name in ("extractor", "sorter")}
    gradients, metrics = jax.grad(compute_loss, has_aux=True)(trained_params)
    return apply_gradients(state, gradients), metrics


def reversal_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Our one-step alternative: updates S on equation 5, C on equation 6, and E on both.

    The optimiser reverses E's gradient of equation 6, so E ascends the loss that C descends.
    """
    step_config = state.step_config
    tiles, targets = cut_batch_puzzles(state, batch)
    paired_tiles, paired_targets = cut_batch_puzzles(
        state, {split: batch[split] for split in PAIRED_SPLITS}
    )

    def compute_sorting_loss(params: Params) -> tuple[jax.Array, dict[str, jax.Array]]:
        features = extract_representation(step_config, params["extractor"], tiles)
        return _score_sorter(step_config, params["sorter"], features, targets)

    def compute_domain_loss(params: Params) -> jax.Array:
        features = extract_representation(step_config, params["extractor"], paired_tiles)
        return _score_discriminator(
            step_config, params["discriminator"], split_batch(features, paired_targets)
        )

    gradients, metrics = jax.grad(compute_sorting_loss, has_aux=True)(state.params)
    domain_loss, domain_gradients = jax.value_and_grad(compute_domain_loss)(state.params)
    gradients["discriminator"] = domain_gradients["discriminator"]
    metrics |= {"discriminator_loss": domain_loss, "loss": metrics["sorting_loss"] + domain_loss}
    adversary_gradients = {"extractor": domain_gradients["extractor"]}
    return apply_gradients(state, gradients, adversary_gradients), metrics


def select_step_fn(step_config: PretextStepConfig, step: int) -> StepFn:
    """Algorithm 1, `if mod(i, 10) < 5`: returns the function that makes step `step`."""
    if step_config.adversary == "reversal":
        return reversal_step
    if step_config.adversary == "alternating" and step % (2 * _PHASE_STEPS) < _PHASE_STEPS:
        return discriminator_step
    return sorting_step
