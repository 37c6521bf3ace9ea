"""Cuts the detector's training tiles from scenes, and samples batches of them."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from diss_jax import geometry
from diss_jax.datasets.context_tiles import sample_background_centres
from diss_jax.datasets.scenes import IGNORED_CLASS, Scene
from diss_jax.models.precise import pyramid
from diss_jax.models.precise.detector import Detections
from metrology_core.io.row_arrays import Rows, stack_rows, take_rows
from metrology_core.training.batches import BatchSampler

MAX_SCENES = 340  # of each group, in one stage
_TILES_PER_GROUP = 1360
# Every stage's arrays have this many rows, so that the stages share one compiled step.
_ROW_COUNT = 4096
# The relative frequency in a batch of each group of scenes, and of each role of a tile.
_GROUP_WEIGHTS = {"labelled": 1.0, "photos": 0.6, "unlabelled": 1.0}
_ROLE_WEIGHTS = {"object": 0.6, "hard": 0.15, "background": 0.25}


class TileConfig(NamedTuple):
    """The pyramid level of the tiles, their side, and the number of objects that each lists."""

    level: int
    side_px: int
    object_capacity: int


class SceneGroup(NamedTuple):
    """Scenes of one origin, each with the [point, 2] positions at which the detector errs."""

    name: str  # a key of `_GROUP_WEIGHTS`
    scene_count: int
    scenes: Iterable[tuple[Scene, np.ndarray]]


def _select_tile_objects(objects: Detections, config: TileConfig) -> dict[str, np.ndarray]:
    """Returns the padded arrays of the `objects` that are nearest to the tile's centre."""
    distances_px = np.linalg.norm(objects.centres_px - config.side_px / 2, axis=1)
    objects = objects.select(np.argsort(distances_px)[: config.object_capacity])

    def pad_rows(array: np.ndarray, dtype: type) -> np.ndarray:
        padded: np.ndarray = np.zeros((config.object_capacity, *array.shape[1:]), dtype)
        padded[: len(array)] = array
        return padded

    return {
        "class_indices": pad_rows(objects.class_indices, np.int32),
        "centres_px": pad_rows(objects.centres_px, np.float32),
        "sizes_px": pad_rows(objects.sizes_px, np.float32),
        "points_px": pad_rows(objects.points_px, np.float32),
    }


def _cut_tiles(
    scene: Scene, hard_px: np.ndarray, count: int, config: TileConfig, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray, dict[str, np.ndarray]]]:
    """Yields the role, the uint8 pixels and the other fields of up to `count` tiles."""
    image = pyramid.build_levels(scene.image, config.level)[-1]
    if image.dtype == np.uint16:
        image = np.rint(image / np.float32(257)).astype(np.uint8)
    level_from_image = pyramid.get_level_transform(config.level)
    objects = scene.objects.transform(level_from_image)
    object_centres_px = objects.centres_px[objects.class_indices != IGNORED_CLASS]
    centres_by_role = {
        "object": rng.permutation(object_centres_px)[: count // 2],
        "hard": level_from_image(hard_px)[: count // 4],
        "background": sample_background_centres(
            image, count // 4, config.side_px // 3, int(rng.integers(2**31))
        ),
    }
    side_px = config.side_px
    image_size = geometry.get_image_size(image)
    padded = np.pad(image, [(side_px, side_px), (side_px, side_px), (0, 0)], "edge")
    for role, centres_px in centres_by_role.items():
        for centre_px in centres_px:
            origin_px = np.rint(centre_px.clip(0, image_size)).astype(int) - side_px // 2
            x, y = origin_px + side_px
            tile_objects = objects.transform(geometry.Affine(np.ones(2), -origin_px))
            fields = _select_tile_objects(tile_objects, config)
            bounds_px = np.clip([-origin_px, image_size - origin_px], 0, side_px) - 0.5
            fields["bounds_px"] = bounds_px.astype(np.float32)
            fields["is_normals"] = np.array(scene.kind == "normals")
            yield role, padded[y : y + side_px, x : x + side_px], fields


def build_sampler(
    seed: tuple[int, ...],
    groups: Iterable[SceneGroup],
    config: TileConfig,
    batch_size: int,
    steps: range,
) -> BatchSampler:
    """Returns a sampler of the batches of `steps`, which `augmentation.augment_tile` reads.

    A tile has `images` [side, side, 3] uint8, `is_normals`, and `bounds_px` [2, 2], the corners of
    its part that lies in the frame. Its objects have `class_indices`, `centres_px`, `sizes_px` and
    `points_px`, and are padded with size 0.
    """
    rng = np.random.default_rng([*seed, steps.start, len(steps)])
    strata: list[tuple[str, str]] = []
    fields_by_tile = []

    def generate_images() -> Iterator[np.ndarray]:
        for group in groups:
            count = max(_TILES_PER_GROUP // max(group.scene_count, 1), 4)
            for scene, hard_px in group.scenes:
                for role, image, fields in _cut_tiles(scene, hard_px, count, config, rng):
                    strata.append((group.name, role))
                    fields_by_tile.append(fields)
                    yield image

    images = stack_rows(generate_images())
    rows = np.arange(_ROW_COUNT) % len(images)
    arrays: dict[str, Rows] = {"images": take_rows(images, rows)}
    for name in fields_by_tile[0]:
        arrays[name] = take_rows(np.stack([fields[name] for fields in fields_by_tile]), rows)
    counts = collections.Counter(strata)
    # The floor keeps a stratum of a few tiles from being repeated in every batch.
    weights = [
        _GROUP_WEIGHTS[group]
        * _ROLE_WEIGHTS[role]
        / max(counts[group, role], 20 * (role == "hard"))
        for group, role in strata
    ]
    cumulative_probabilities = np.cumsum(weights) / sum(weights)

    def get_indices(step: int) -> dict[str, np.ndarray]:
        draws = np.random.default_rng([*seed, steps.start + step]).random(batch_size)
        indices = np.searchsorted(cumulative_probabilities, draws)
        return dict.fromkeys(arrays, np.minimum(indices, len(images) - 1))

    return BatchSampler(arrays, get_indices)
