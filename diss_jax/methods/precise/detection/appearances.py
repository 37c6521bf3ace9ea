"""Collects each class's appearance from the labelled captures."""

import itertools

import numpy as np

from diss_jax.datasets.scenes import SceneDataset
from diss_jax.inference.appearance import (
    MAX_PATCH_COUNT,
    MIN_PATCH_COUNT,
    Appearance,
    sample_patch,
)

_MIN_LENGTH_PX = 4.0  # a shorter axis defines no direction


def collect_appearance(dataset: SceneDataset, class_index: int) -> Appearance | None:
    """Returns None unless enough objects have a capture, and their first and last keypoint."""
    if not dataset.stereo:
        return None
    end_indices = np.flatnonzero(dataset.labels.class_keypoint_mask[class_index])[[0, -1]]
    samples = [
        (tuple(paths), axis_px)
        for objects, paths in zip(dataset.objects, dataset.photo_paths, strict=False)
        for axis_px in objects.points_px[objects.class_indices == class_index][:, end_indices]
        if len(paths) == len(dataset.stereo.lights)
        and np.linalg.norm(axis_px[1] - axis_px[0]) >= _MIN_LENGTH_PX
    ]
    if len(samples) < MIN_PATCH_COUNT:
        return None
    indices = np.linspace(0, len(samples) - 1, min(len(samples), MAX_PATCH_COUNT)).astype(int)
    length_px = float(np.median([np.linalg.norm(axis[1] - axis[0]) for _, axis in samples]))
    patches = []
    for paths, group in itertools.groupby((samples[i] for i in indices), lambda item: item[0]):
        photos = dataset.stereo.read_capture(paths).photos
        patches += [sample_patch(photos, axis_px, length_px) for _, axis_px in group]
    return Appearance(np.array(patches, np.float16), length_px)
