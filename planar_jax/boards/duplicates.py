"""Excludes photos of a board that has not moved.

Such photos repeat the same print and detection errors, which a fit would mistake for distortion.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import scipy.spatial

from planar_jax.boards.patterns import BoardObservation, GridPoints

_MAX_SAMPLED_POINTS = 50
_MAX_COINCIDENT_FRACTION = 0.8


def _is_duplicate(grid: GridPoints, original: GridPoints, tree: scipy.spatial.KDTree) -> bool:
    """Returns whether most of `grid` coincides with `original`, whose pixels `tree` indexes."""
    sample = grid[np.arange(0, len(grid), math.ceil(len(grid) / _MAX_SAMPLED_POINTS))]
    distances_px, nearest = tree.query(sample.pixels)
    distances = distances_px / grid.fit_pitches().min()
    if grid.has_absolute_indices and original.has_absolute_indices:
        has_same_index = (original.indices[nearest] == sample.indices).all(axis=1)
        is_coincident = (distances < 0.5) & has_same_index
    else:  # a board that fills the image has a point within 0.7 pitches in any pose
        is_coincident = distances < 0.25
    return bool(is_coincident.mean() > _MAX_COINCIDENT_FRACTION)


def exclude_duplicates(observations: Sequence[BoardObservation]) -> list[BoardObservation]:
    """Returns the observations, with each duplicate's grid replaced by a note."""
    originals: list[tuple[BoardObservation, GridPoints, scipy.spatial.KDTree]] = []
    centroids = np.zeros((len(observations), 2))  # of `originals`
    results = []
    for observation in observations:
        if grid := observation.grid:
            # Only observations with a nearby centroid need a point-by-point comparison.
            centroid = grid.pixels.mean(axis=0)
            shifts_px = np.linalg.norm(centroids[: len(originals)] - centroid, axis=1)
            for index in np.flatnonzero(shifts_px < 2 * np.linalg.norm(grid.fit_axes())):
                original, original_grid, tree = originals[index]
                is_same_camera = original.camera == observation.camera
                if is_same_camera and _is_duplicate(grid, original_grid, tree):
                    note = f"the board lies as in {original.name}; move it between photos"
                    observation = dataclasses.replace(observation, grid=None, note=note)
                    break
            else:
                centroids[len(originals)] = centroid
                originals.append((observation, grid, scipy.spatial.KDTree(grid.pixels)))
        results.append(observation)
    return results
