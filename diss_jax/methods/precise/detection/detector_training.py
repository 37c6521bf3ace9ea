"""Sizes the detector from the labels, and trains it in stages."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from diss_jax.configs import PreciseConfig
from diss_jax.datasets.scenes import Scene, SceneDataset
from diss_jax.methods.base import HELD_OUT_FRACTION, Trainer, derive_key
from diss_jax.methods.precise import stages, voting_step
from diss_jax.methods.precise.detection import step, tiles
from diss_jax.methods.precise.detection.augmentation import AugmentationConfig
from diss_jax.methods.precise.detection.mining import TrainedDetector
from diss_jax.methods.precise.detection.pseudo_labels import PseudoLabelledScenes
from diss_jax.models.precise.detector import DetectorNetwork
from diss_jax.models.precise.frame_network import CropRule
from metrology_core.console import create_progress_bar
from metrology_core.training.stages import Stage

# Random streams, distinct from those of the refiners.
_AUGMENTATION_STREAM = 21
_SAMPLING_STREAM = 22

_STRIDE_PX = 4
# The pyramid level is the finest at which large objects fit, unless small ones would vanish.
_MAX_LARGE_SIZE_PX = 96
_MIN_SMALL_SIZE_PX = 8
_WINDOW_RANGE_PX = (64, 160)
_TILE_WINDOW_RATIO = 2.25  # covers a window that is shifted, rotated and scaled
_BATCH_PIXELS_PER_WINDOW = 9216  # for each unit of `precise.batch_size`
# The number of steps, relative to `precise.steps`.
_UNIFORM_STEP_RATIO = 0.6  # if the objects of each class share their size and orientation
_VARIED_STEP_RATIO = 2.25
_LEARNING_RATE_RATIO = 0.5  # to that of the refiners
_UPRIGHT_PROBABILITY = 0.4  # where any rotation is allowed, since perspective is not isotropic


def build_network(config: PreciseConfig, dataset: SceneDataset) -> DetectorNetwork:
    """Returns a detector on the pyramid level that suits the labelled objects."""
    small_px, large_px = np.quantile(dataset.all_objects.sizes_px, [0.1, 0.9])
    level = min(
        math.ceil(math.log2(large_px / _MAX_LARGE_SIZE_PX)),
        math.floor(math.log2(small_px / _MIN_SMALL_SIZE_PX)),
    )
    labels = dataset.labels
    # The finest layers cover the most cells, so they are narrower than a refiner's.
    fine_width, coarse_width = config.precise.widths
    widths = (max(3 * fine_width // 4, 1), coarse_width, *[4 * coarse_width // 3] * 2)
    return DetectorNetwork(
        max(level, 0), _STRIDE_PX, widths, len(labels.classes), len(labels.keypoints)
    )


def _estimate_rotation_range_deg(dataset: SceneDataset, crop_rules: Sequence[CropRule]) -> float:
    """Returns the largest range of any class. One keypoint shows no orientation, so any is used."""
    objects = dataset.all_objects
    return max(
        stages.estimate_rotation_range_deg(
            objects.points_px[objects.class_indices == index][:, list(rule.keypoint_indices)]
        )
        if len(rule.keypoint_indices) > 1
        else 180.0
        for index, rule in enumerate(crop_rules)
    )


def _build_step_config(
    config: PreciseConfig, dataset: SceneDataset, crop_rules: Sequence[CropRule]
) -> voting_step.StepConfig:
    network = build_network(config, dataset)
    large_px = np.quantile(dataset.all_objects.sizes_px, 0.97) / 2**network.level
    window_px = int(np.clip(32 * math.ceil(large_px / 32), *_WINDOW_RANGE_PX))
    rotation_deg = _estimate_rotation_range_deg(dataset, crop_rules)
    varies_in_size = any(rule.reference_size_px for rule in crop_rules)
    is_varied = varies_in_size or rotation_deg == 180
    strength = config.precise.augmentation
    augmentation = AugmentationConfig(
        window_px=window_px,
        rotation_deg=min(strength * rotation_deg, 180),
        upright_probability=_UPRIGHT_PROBABILITY if rotation_deg == 180 else 0.0,
        log_scale=strength * (0.55 if varies_in_size else 0.2),
        log_aspect=strength * 0.2,
        colour_strength=strength,
        hue_deg=strength * 30.0,  # a class may be defined by its colour
        flip_permutation=config.precise.get_flip_permutation(dataset.labels.keypoints),
    )
    step_ratio = _VARIED_STEP_RATIO if is_varied else _UNIFORM_STEP_RATIO
    return voting_step.StepConfig(
        network=dataclasses.replace(network, dtype=config.model.precision),
        augmentation=augmentation,
        step_count=max(round(step_ratio * config.precise.steps), 10),
        optimiser_name=config.precise.optimiser,
        learning_rate=_LEARNING_RATE_RATIO * config.precise.learning_rate,
        weight_decay=config.precise.weight_decay,
        ema_decay=config.precise.averaging,
    )


def _build_tile_config(dataset: SceneDataset, level: int, window_px: int) -> tiles.TileConfig:
    side_px = round(_TILE_WINDOW_RATIO * window_px)
    max_count = 1
    for objects in dataset.objects:
        distances_px = np.abs(objects.centres_px[:, None] - objects.centres_px).max(axis=-1)
        counts = (distances_px < side_px * 2**level / 2).sum(axis=1)
        max_count = max(max_count, counts.max(initial=0))
    # Unlabelled scenes may be denser than any labelled one.
    return tiles.TileConfig(level, side_px, int(max_count * 1.25) + 8)


def _show_progress[T](items: Iterable[T], description: str, count: int) -> Iterator[T]:
    with create_progress_bar(description, count, "image") as progress:
        for item in items:
            yield item
            progress.update()


def _build_labelled_groups(
    dataset: SceneDataset,
    indices: Sequence[int],
    detector: TrainedDetector | None,
    rng: np.random.Generator,
) -> Iterator[tiles.SceneGroup]:
    """Yields random subsets of the labelled scenes at `indices`, and of their photos."""

    def build_group(name: str, scenes: Iterable[Scene], count: int) -> tiles.SceneGroup:
        pairs = (
            (scene, detector.find_hard_positions(scene) if detector else np.zeros((0, 2)))
            for scene in _show_progress(scenes, f"Sampling {name} images", count)
        )
        return tiles.SceneGroup(name, count, pairs)

    selected = rng.permutation(indices)[: tiles.MAX_SCENES]
    yield build_group("labelled", map(dataset.read_labelled, selected), len(selected))
    if dataset.photo_paths:
        photos = [(index, path) for index in selected for path in dataset.photo_paths[index]]
        order = rng.permutation(len(photos))[: tiles.MAX_SCENES]
        yield build_group("photos", (dataset.read_photo(*photos[i]) for i in order), len(order))


class DetectorTrainer:
    """Runs the detector's stages.

    Attributes:
        held_out_indices: The last fifth of the images with objects; none if there is only one.
        rotation_deg: The range of the rotations in training.
    """

    def __init__(
        self,
        config: PreciseConfig,
        dataset: SceneDataset,
        crop_rules: Sequence[CropRule],
        trainer: Trainer,
    ) -> None:
        self._config = config
        self._dataset = dataset
        self._trainer = trainer
        self._network = build_network(config, dataset)
        self._step_config = _build_step_config(config, dataset, crop_rules)
        self._params = self._network.init_params(stages.derive_init_key(config.seed))
        self._params["average"] = dict(self._params)
        self._stage_count = 0
        self.rotation_deg: float = self._step_config.augmentation.rotation_deg
        images = dataset.labels.images
        indices = [index for index, image in enumerate(images) if len(image.points_px)]
        count = max(1, round(HELD_OUT_FRACTION * len(indices))) if len(indices) > 1 else 0
        self.held_out_indices = indices[len(indices) - count :]

    @property
    def detector(self) -> TrainedDetector:
        """The result of the latest stage."""
        return TrainedDetector(self._network, self._params["average"])

    def _run_stage(self, name: str, steps: range, *other_groups: tiles.SceneGroup) -> None:
        """Trains on new tiles. Only the first stage omits the held-out images and hard examples."""
        config = self._config
        dataset = self._dataset
        window_px = self._step_config.augmentation.window_px
        # Larger windows get smaller batches, so that the cost of a step stays about constant.
        window_count = config.precise.batch_size * min(_BATCH_PIXELS_PER_WINDOW / window_px**2, 1)
        batch_size = step.MOSAIC_WINDOW_COUNT * math.ceil(window_count / step.MOSAIC_WINDOW_COUNT)
        is_first = not self._stage_count
        indices = np.setdiff1d(range(len(dataset.objects)), self.held_out_indices * is_first)
        seed = (config.seed, _SAMPLING_STREAM)
        rng = np.random.default_rng([*seed, self._stage_count, 0, 0])
        detector = None if is_first else self.detector
        groups = [*_build_labelled_groups(dataset, indices.tolist(), detector, rng), *other_groups]
        tile_config = _build_tile_config(dataset, self._network.level, window_px)
        key = derive_key(config.seed, _AUGMENTATION_STREAM)
        stage = Stage(
            name=f"detector_{name}",
            init_state=functools.partial(
                voting_step.init_state, self._step_config, key, steps.start
            ),
            select_step_fn=lambda _: step.train_step,
            sampler=tiles.build_sampler(seed, groups, tile_config, batch_size, steps),
            step_count=len(steps),
            memory_setting="--config.precise.batch_size",
        )
        self._params = self._trainer.run_stage(stage, self._params)
        self._stage_count += 1

    def train_on_labels(self) -> TrainedDetector:
        """Runs the whole schedule, and returns the detector that omits the held-out images."""
        first_steps, *round_steps = stages.compute_step_ranges(
            self._step_config.step_count, self._config.precise.rounds
        )
        self._run_stage("labels", first_steps)
        first_detector = self.detector
        for index, steps in enumerate(round_steps, start=1):
            self._run_stage(f"round{index}", steps)
        return first_detector

    def train_on_pseudo_labels(self, scenes: PseudoLabelledScenes) -> None:
        """Repeats the end of the schedule, on labelled and pseudo-labelled scenes."""
        pairs = ((scene, false_candidates.centres_px) for scene, false_candidates in scenes)
        steps = stages.get_student_steps(self._step_config.step_count)
        self._run_stage("student", steps, tiles.SceneGroup("unlabelled", len(scenes), pairs))
