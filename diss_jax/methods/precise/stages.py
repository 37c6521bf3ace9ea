"""Builds the precise method's network and stages from the config and the labels."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

import jax
import numpy as np

from diss_jax import geometry
from diss_jax.configs import PreciseConfig
from diss_jax.datasets.examples import Dataset
from diss_jax.methods.base import derive_key
from diss_jax.methods.migration import OptimiserMigration
from diss_jax.methods.precise import voting_step
from diss_jax.methods.precise.augmentation import AugmentationConfig
from diss_jax.methods.precise.sampling import ExampleSet, build_sampler
from diss_jax.methods.precise.template_fitting import (
    convert_to_complex,
    estimate_shape_and_orientations,
)
from diss_jax.models import Params
from diss_jax.models.precise.network import PreciseNetwork
from metrology_core.training.stages import Stage

# Random streams, distinct from those of the DISS method.
_INIT_STREAM = 10
_AUGMENTATION_STREAM = 11
_SAMPLING_STREAM = 12

_SUPERVISED_STEP_FRACTION = 0.35  # the steps before the first pseudo-labels
_STUDENT_STEP_FRACTION = 0.6
_UPRIGHT_ROTATION_DEG = 15.0  # the minimum rotation range, for up to 10 labels
_MAX_UPRIGHT_ANGLE_DEG = 50.0  # an object labelled at larger angles may have any orientation
_MAX_SMALL_NETWORK_KEYPOINTS = 6


def build_network(
    config: PreciseConfig, dataset: Dataset, has_templates: bool = False
) -> PreciseNetwork:
    """Returns a float32 network sized for the labelled object.

    `has_templates` selects the network of a finished model with templates, whose refinement
    removes most of the error that shifted windows would average out.
    """
    points_px = dataset.splits["labelled"].input_points_px
    keypoint_count = points_px.shape[1]
    input_px = dataset.metadata.crop_config.input_px
    widths = tuple(config.precise.widths)
    depth = config.precise.depth
    if keypoint_count > _MAX_SMALL_NETWORK_KEYPOINTS:
        # Distinguishing many keypoints needs more channels and a larger receptive field.
        widths = tuple(3 * width // 2 for width in widths)
        depth *= 2
    return PreciseNetwork(
        input_px=input_px,
        window_px=min(geometry.compute_window_px(points_px), input_px),
        widths=widths,
        depth=depth,
        keypoint_count=keypoint_count,
        tta_shift_count=config.precise.template_views if has_templates else config.precise.views,
        template_steps=config.precise.template_steps,
        is_centred=dataset.metadata.is_centred,
    )


def derive_init_key(seed: int) -> jax.Array:
    """Returns the key of a network's random initial parameters."""
    # With the default generator, initialisation takes seconds to compile.
    return jax.random.fold_in(jax.random.key(seed, impl="unsafe_rbg"), _INIT_STREAM)


def init_params(config: PreciseConfig, dataset: Dataset) -> Params:
    """Returns random `encoder` and `decoder` parameters for `build_network`."""
    return build_network(config, dataset).init_params(derive_init_key(config.seed))


def estimate_rotation_range_deg(points_px: np.ndarray) -> float:
    """Returns the maximum rotation for augmentation, given [label, keypoint, 2] points.

    The range is small if the labels share one orientation, and 180 degrees otherwise.
    """
    _, orientations = estimate_shape_and_orientations(convert_to_complex(points_px))
    angles_deg = np.sort(np.abs(np.angle(orientations, deg=True)))
    # One label in ten may be wrong, for example with two points swapped.
    outlier_count = (len(angles_deg) + 6) // 10
    max_angle_deg = angles_deg[-1 - outlier_count]
    if max_angle_deg > _MAX_UPRIGHT_ANGLE_DEG:
        return 180.0
    # A small sample of labels may have similar orientations by chance.
    min_range_deg = _UPRIGHT_ROTATION_DEG * min(1, (10 / len(angles_deg)) ** 0.5)
    return float(max(0.75 * max_angle_deg, min_range_deg))


def _build_augmentation_config(
    config: PreciseConfig, dataset: Dataset, window_px: int, is_rigid: bool
) -> AugmentationConfig:
    points_px = dataset.splits["labelled"].input_points_px
    strength = config.precise.augmentation
    rotation_deg = estimate_rotation_range_deg(points_px)
    if dataset.metadata.is_size_normalised and points_px.shape[1] == 1:
        rotation_deg = 180.0  # one keypoint shows no orientation, and such objects lie at any
    # A rigid object's apparent size encodes its tilt, which random scaling would mask.
    log_scale = 0.04 if is_rigid else 0.15
    # Strong mixing makes normal maps resemble photos, but would mask a photo's colours.
    colour_strength = 0.5 if dataset.metadata.input_kind == "normals" else 0.15
    if dataset.metadata.is_size_normalised:  # by an estimated size, and on varied backgrounds
        log_scale = 0.25
        colour_strength = max(colour_strength, 0.3)
    return AugmentationConfig(
        window_px=window_px,
        rotation_deg=strength * min(rotation_deg, 180 / max(strength, 1)),
        log_scale=strength * log_scale,
        shift_px=strength * 6.0,
        point_jitter_px=strength * min(3.0, 0.1 * geometry.estimate_extent_px(points_px)[1]),
        elastic_px=strength * 1.5,
        colour_strength=strength * colour_strength,
        flip_permutation=config.precise.get_flip_permutation(dataset.metadata.keypoints),
        is_centred=dataset.metadata.is_centred,
    )


def build_step_config(
    config: PreciseConfig, dataset: Dataset, is_rigid: bool
) -> voting_step.StepConfig:
    """Returns the hyperparameters of all stages, with augmentation adapted to the object."""
    network = build_network(config, dataset)
    return voting_step.StepConfig(
        network=dataclasses.replace(network, dtype=config.model.precision),
        augmentation=_build_augmentation_config(config, dataset, network.window_px, is_rigid),
        # Without templates to refine its output, the network needs more training.
        step_count=config.precise.steps * (1 if is_rigid else 2),
        optimiser_name=config.precise.optimiser,
        learning_rate=config.precise.learning_rate,
        weight_decay=config.precise.weight_decay,
        ema_decay=config.precise.averaging,
    )


def compute_step_ranges(step_count: int, round_count: int) -> list[range]:
    """Returns the steps of the supervised stage, then those of each self-training round."""
    stops = np.linspace(_SUPERVISED_STEP_FRACTION, 1, round_count + 1) * step_count
    return [range(round(start), round(stop)) for start, stop in itertools.pairwise([0, *stops])]


def get_student_steps(step_count: int) -> range:
    """Returns the part of the schedule that a finished model repeats on pseudo-labels."""
    return range(round((1 - _STUDENT_STEP_FRACTION) * step_count), step_count)


def build_stage(
    config: PreciseConfig,
    name: str,
    step_config: voting_step.StepConfig,
    example_sets: Mapping[str, ExampleSet],
    steps: range,
) -> Stage:
    """Returns the stage that runs `steps` of the schedule on `example_sets`."""
    # Larger windows get smaller batches, so that the cost of a step stays about constant.
    area_ratio = (64 / step_config.network.window_px) ** 2
    batch_size = max(4, round(config.precise.batch_size * area_ratio))
    key = derive_key(config.seed, _AUGMENTATION_STREAM)
    sampling_seed = (config.seed, _SAMPLING_STREAM)
    return Stage(
        name=name,
        init_state=functools.partial(voting_step.init_state, step_config, key, steps.start),
        select_step_fn=lambda _: voting_step.train_step,
        sampler=build_sampler(sampling_seed, example_sets, batch_size, steps.start),
        step_count=len(steps),
        memory_setting="--config.precise.batch_size",
        migration=OptimiserMigration(),
    )
