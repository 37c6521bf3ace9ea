"""Finds the photos whose boards cannot be compared with the others', for lack of overlap."""

from collections.abc import Sequence

import cv2
import numpy as np
import scipy.sparse.csgraph

from planar_jax.boards.patterns import GridPoints

_RASTER_SIDE = 48  # cells across one camera's points
_MIN_OVERLAP_FRACTION = 0.25  # of the smaller board


def _compute_overlap_matrix(grids: Sequence[GridPoints]) -> np.ndarray:
    """Returns [photo, photo] whether the convex hulls of one camera's grids overlap enough."""
    pixels = np.concatenate([grid.pixels for grid in grids])
    low_px = pixels.min(axis=0)
    cell_size_px = np.ptp(pixels, axis=0) / (_RASTER_SIDE - 1)
    masks = np.zeros((len(grids), _RASTER_SIDE, _RASTER_SIDE), np.float32)
    for mask, grid in zip(masks, grids, strict=True):
        cells = np.round((grid.pixels - low_px) / cell_size_px).astype(np.int32)
        cv2.fillConvexPoly(mask, cv2.convexHull(cells), (1,))
    rows = masks.reshape(len(grids), -1)
    intersections = rows @ rows.T
    areas = intersections.diagonal()
    return intersections >= _MIN_OVERLAP_FRACTION * np.minimum.outer(areas, areas)


def find_isolated_photos(
    grids: Sequence[GridPoints], cameras: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Returns [photo] whether no chain of overlaps connects each photo to most of the positions.

    Args:
        grids: Each photo's points.
        cameras, positions: [photo] indices.
    """
    is_adjacent = np.zeros((positions.max() + 1,) * 2, bool)
    for camera in np.unique(cameras):
        indices = np.flatnonzero(cameras == camera)
        overlaps = _compute_overlap_matrix([grids[index] for index in indices.tolist()])
        is_adjacent[np.ix_(positions[indices], positions[indices])] |= overlaps
    _, components = scipy.sparse.csgraph.connected_components(is_adjacent, directed=False)
    return (2 * np.bincount(components) <= len(components))[components[positions]]
