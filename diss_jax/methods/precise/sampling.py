"""Samples the voting network's batches from labelled, rendered and pseudo-labelled examples."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from diss_jax import geometry
from metrology_core.io.row_arrays import Rows, concatenate_rows, take_rows
from metrology_core.training.batches import BatchSampler

# The relative frequency of each split in a batch.
SAMPLING_WEIGHTS = {
    "labelled": 4,
    "aligned": 3,
    "context": 2,
    "context_photos": 1,
    "negative": 2,
    "negative_photos": 0.5,
    "rendered": 3,
    "rendered_photos": 2,
    "unlabelled": 5,
}

_TILED_SPLITS = ("context", "context_photos")
# The probability that a window is positioned at random rather than on the object.
_RANDOM_CROP_PROBABILITY = 0.15
_TILE_RANDOM_CROP_PROBABILITY = 0.4


@dataclasses.dataclass(frozen=True)
class ExampleSet:
    """Examples to sample windows from. The examples of one capture are contiguous."""

    images: Rows  # [example, input_px, input_px, 3]
    anchors_px: np.ndarray  # [example, keypoint, 2]
    capture_ids: np.ndarray  # [example]: images with the same id differ only in their lighting
    is_normals: np.ndarray  # [example]

    @classmethod
    def concatenate(cls, example_sets: Sequence[Self]) -> Self:
        return cls(
            images=concatenate_rows(examples.images for examples in example_sets),
            anchors_px=np.concatenate([examples.anchors_px for examples in example_sets]),
            capture_ids=np.concatenate([examples.capture_ids for examples in example_sets]),
            is_normals=np.concatenate([examples.is_normals for examples in example_sets]),
        )

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(
            images=take_rows(self.images, indices),
            anchors_px=self.anchors_px[indices],
            capture_ids=self.capture_ids[indices],
            is_normals=self.is_normals[indices],
        )


def _compute_sampling_probabilities(split_names: np.ndarray, has_object: np.ndarray) -> np.ndarray:
    """Returns [example] probabilities, given each example's split and whether it has the object."""
    weights = np.empty(len(split_names))
    for name in set(split_names):
        split_mask = split_names == name
        is_tiled = name in _TILED_SPLITS
        # A large frame has many empty tiles. They form a separate stratum, with half of the
        # split's weight, so that they cannot dominate the tiles that contain the object.
        strata = (has_object[split_mask] & is_tiled).astype(int)
        stratum_weight = SAMPLING_WEIGHTS[name] / (2 if is_tiled else 1)
        weights[split_mask] = stratum_weight / np.bincount(strata)[strata]
    return weights / weights.sum()


def _find_scene_ranges(
    split_names: np.ndarray, capture_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each example, the first index and the count of the examples of its scene."""
    differs = (capture_ids[1:] != capture_ids[:-1]) | (split_names[1:] != split_names[:-1])
    # The tiles of one frame share its capture id, but each is a different scene.
    starts = np.flatnonzero(np.r_[True, differs] | np.isin(split_names, _TILED_SPLITS))
    counts = np.diff(starts, append=len(split_names))
    return np.repeat(starts, counts), np.repeat(counts, counts)


def build_sampler(
    seed: tuple[int, ...], example_sets: Mapping[str, ExampleSet], batch_size: int, first_step: int
) -> BatchSampler:
    """Returns a sampler of batches with the fields that `augmentation.augment_example` reads.

    Args:
        seed: Seeds each batch, together with its step.
        example_sets: The examples, by a split name in `SAMPLING_WEIGHTS`.
        batch_size: The number of examples in a batch.
        first_step: The number of steps in earlier stages, which offsets the sampler's step.
    """
    example_counts = [len(examples.images) for examples in example_sets.values()]
    split_names = np.repeat(list(example_sets), example_counts)
    examples = ExampleSet.concatenate(list(example_sets.values()))
    input_px = np.array(examples.images.shape[1])
    has_object = np.asarray(geometry.is_inside(examples.anchors_px, input_px).any(1))
    cumulative_probabilities = np.cumsum(_compute_sampling_probabilities(split_names, has_object))
    is_pseudo_labelled = split_names == "unlabelled"
    random_crop_probabilities = np.select(
        [~has_object, np.isin(split_names, _TILED_SPLITS), is_pseudo_labelled],
        [1, _TILE_RANDOM_CROP_PROBABILITY, 0],
        _RANDOM_CROP_PROBABILITY,
    )
    scene_starts, scene_counts = _find_scene_ranges(split_names, examples.capture_ids)

    def get_indices(step: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([*seed, first_step + step])
        example_draws, lighting_draws, crop_draws = rng.random((3, batch_size))
        indices = np.searchsorted(cumulative_probabilities, example_draws)
        indices = np.minimum(indices, len(split_names) - 1)
        blend_indices = scene_starts[indices] + (lighting_draws * scene_counts[indices]).astype(int)
        return dict.fromkeys(("points_px", "is_normals", "is_pseudo_labelled"), indices) | {
            "images": np.stack([indices, blend_indices], axis=-1),
            "is_random_crop": (crop_draws < random_crop_probabilities[indices]).astype(int),
        }

    arrays: dict[str, Rows] = {
        "images": examples.images,
        "points_px": examples.anchors_px.astype(np.float32),
        "is_normals": examples.is_normals,
        "is_pseudo_labelled": is_pseudo_labelled,
        "is_random_crop": np.array([False, True]),
    }
    return BatchSampler(arrays, get_indices)
