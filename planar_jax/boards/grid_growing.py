"""Assigns grid indices to unordered points, by region growing with local quadratic fits."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.spatial

from planar_jax.boards.patterns import MAX_POINTS_PER_SIDE, GridPoints

# (candidate indices [cell, k], axes [cell, 2, 2], cells [cell, 2]) -> [cell, k] scores, which are
# positive only where a candidate's appearance fits that cell of a grid with those axes.
type ScoreFn = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_NEIGHBOUR_OFFSETS = np.indices((5, 5)).reshape(2, -1).T - 2
_ADJACENT_OFFSETS = _NEIGHBOUR_OFFSETS[np.abs(_NEIGHBOUR_OFFSETS).max(axis=1) == 1]
_QUADRATIC_BASIS = np.array([[1, i, j, i * i, i * j, j * j] for i, j in _NEIGHBOUR_OFFSETS], float)
_BASIS_PRODUCTS = (_QUADRATIC_BASIS[:, :, None] * _QUADRATIC_BASIS[:, None]).reshape(-1, 36)
_NEIGHBOUR_WEIGHTS = np.exp(-(_NEIGHBOUR_OFFSETS**2).sum(axis=1) / 4)
# Curvature is regularised more than slope, and an unconstrained slope must stay solvable.
_RIDGE = np.diag([1e-9, 1e-9, 1e-9, 0.02, 0.02, 0.02])
# Of a prediction, relative to a neighbour's variance. Above it, the neighbours are collinear.
_MAX_VARIANCE = 30.0
_MAX_RESIDUAL = 0.25  # pitches
_MIN_RELATIVE_STRENGTH = 0.25  # as a fraction of the neighbours' strength
# Seeds are tested in batches. A grid from the first batch usually consumes most of the second.
_SEED_BATCHES = slice(0, 4), slice(4, 150)
_CENTRED_SEED_COUNT = 48
_SEED_NEIGHBOUR_COUNT = 14


class LocalGeometry(NamedTuple):
    """The result of fitting each point's neighbours."""

    axes: np.ndarray  # [point, 2, 2] steps in pixels along i and along j
    residuals: np.ndarray  # [point] distance from the prediction in pitches; NaN if there is none


def _fit_quadratics(
    pixels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits [cell, neighbour, 2] pixels with [cell, neighbour] weights.

    Returns:
        [cell, 6, 2] coefficients of `_QUADRATIC_BASIS`, [cell, 2, 2] axes, and a [cell] mask of
        the fits that are well determined.
    """
    normal_matrices = (weights @ _BASIS_PRODUCTS).reshape(-1, 6, 6) + _RIDGE
    right_sides = (weights[:, None] * _QUADRATIC_BASIS.T) @ pixels
    coefficients = np.linalg.solve(normal_matrices, right_sides)
    axes = coefficients[:, 1:3]
    variances = np.einsum("nii->n", np.linalg.inv(normal_matrices[:, :3, :3]))
    is_valid = (variances < _MAX_VARIANCE) & (np.abs(np.linalg.det(axes)) > 1e-9)
    return coefficients, np.where(is_valid[:, None, None], axes, np.eye(2)), is_valid


def _find_neighbours(grid: GridPoints, inlier_mask: np.ndarray | bool = True) -> np.ndarray:
    """Returns [point, neighbour] indices of the inliers around each point, or -1."""
    cells = grid.indices - grid.indices.min(axis=0) + 2
    index_by_cell = np.full(cells.max(axis=0) + 3, -1)
    index_by_cell[*cells.T] = np.where(inlier_mask, np.arange(len(cells)), -1)
    return index_by_cell[*(cells[:, None] + _NEIGHBOUR_OFFSETS).T].T


def fit_local_geometry(grid: GridPoints, inlier_mask: np.ndarray | bool = True) -> LocalGeometry:
    """Returns a quadratic fit to each point's neighbours in `inlier_mask`, excluding the point."""
    neighbours = _find_neighbours(grid, inlier_mask)
    weights = (neighbours >= 0) * _NEIGHBOUR_WEIGHTS * _NEIGHBOUR_OFFSETS.any(axis=1)
    coefficients, axes, is_valid = _fit_quadratics(grid.pixels[neighbours], weights)
    offsets = np.vecmat(grid.pixels - coefficients[:, 0], np.linalg.inv(axes))
    if not is_valid.all():
        axes[~is_valid] = grid.fit_axes()
    return LocalGeometry(axes, np.where(is_valid, np.linalg.norm(offsets, axis=1), np.nan))


def fit_curvatures(grid: GridPoints) -> tuple[np.ndarray, np.ndarray]:
    """Returns [point, 2, 2, 2] second derivatives by i and j in pitches, and [point, 2, 2] axes."""
    neighbours = _find_neighbours(grid)
    weights = (neighbours >= 0) * 100 * _NEIGHBOUR_WEIGHTS**6
    coefficients, axes, is_valid = _fit_quadratics(grid.pixels[neighbours], weights)
    coefficients = coefficients @ np.linalg.inv(axes) * is_valid[:, None, None]
    return coefficients[:, [[3, 4], [4, 5]]] * (1 + np.eye(2)[..., None]), axes


def remove_outliers(grid: GridPoints) -> GridPoints:
    """Returns the points that lie where their neighbours predict."""
    if len(grid) <= 4:
        return grid
    inlier_mask = ~(fit_local_geometry(grid).residuals > _MAX_RESIDUAL)
    # An outlier biases its neighbours' fits too, so retest those against the inliers only.
    for _ in range(3):
        if not inlier_mask.all():
            inlier_mask |= fit_local_geometry(grid, inlier_mask).residuals <= _MAX_RESIDUAL
    return grid[inlier_mask]


class _GridGrower:
    """Grows grids from a set of candidates, using each candidate at most once."""

    def __init__(self, points: np.ndarray, strengths: np.ndarray, score_fn: ScoreFn | None):
        self.points = points
        self.strengths = strengths
        self.is_isotropic = score_fn is None
        self.score_fn = score_fn or (lambda indices, *_: strengths[indices])
        self.tree = scipy.spatial.KDTree(points)
        self.is_used = np.zeros(len(points), bool)

    def _match_candidates(
        self, predictions: np.ndarray, axes: np.ndarray, cells: np.ndarray, min_scores: np.ndarray
    ) -> np.ndarray:
        """Returns the [cell] index of the best unused candidate near each prediction, or -1."""
        nearest = self.tree.query(predictions, k=3)[1]
        offsets = (self.points[nearest] - predictions[:, None]) @ np.linalg.inv(axes)
        scores = self.score_fn(nearest, axes, cells)
        is_near = np.linalg.norm(offsets, axis=-1) < _MAX_RESIDUAL
        scores = scores * (is_near & (scores > min_scores[:, None]) & ~self.is_used[nearest])
        best = nearest[np.arange(len(nearest)), scores.argmax(axis=1)]
        return np.where(scores.any(axis=1), best, -1)

    def _propose_axes(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [proposal] centres and [proposal, 2, 2] axes of plausible grids.

        Proposals are in the order of the candidate indices `centres`, shortest axes first.
        """
        query_count = min(4 * _SEED_NEIGHBOUR_COUNT, self.tree.n)
        nearest = self.tree.query(self.points[centres], k=query_count)[1][:, 1:]
        is_weak = self.strengths[nearest] <= 0.4 * self.strengths[centres, None]
        strong_first = np.argsort(is_weak, stable=True)[:, :_SEED_NEIGHBOUR_COUNT]
        steps = self.points[nearest] - self.points[centres, None]
        steps[is_weak] = np.nan
        steps = steps[np.arange(len(centres))[:, None], strong_first]
        x, y = np.moveaxis(steps[..., None], -2, 0)
        lengths = np.hypot(x, y)
        # A positive determinant gives (i, j) the handedness of (x, y).
        is_valid = x * y.mT - y * x.mT > 0.55 * lengths * lengths.mT
        is_valid &= (lengths < 3 * lengths.mT) & (lengths.mT < 3 * lengths)
        proposals = np.argwhere(is_valid)
        proposals = proposals[np.lexsort([(lengths + lengths.mT)[is_valid], proposals[:, 0]])]
        rows = proposals[:, 0]
        axes = steps[rows[:, None], proposals[:, 1:]]
        origin_cells = np.zeros((len(axes), 2), int)
        is_plausible = self.score_fn(centres[rows, None], axes, origin_cells)[:, 0] > 0
        if self.is_isotropic:
            # Only geometry distinguishes adjacent points from those beyond a missing point.
            gram = axes @ axes.mT
            is_reduced = np.abs(gram[:, 0, 1]) < 0.52 * np.minimum(gram[:, 0, 0], gram[:, 1, 1])
            is_in_block = np.abs(steps[rows] @ np.linalg.inv(axes)).max(axis=-1) < 1.25
            is_plausible &= is_reduced & (is_in_block.sum(axis=1) == 8)
        return centres[rows[is_plausible]], axes[is_plausible]

    def _match_offsets(
        self, centres: np.ndarray, axes: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """Returns the [proposal, offset] candidates at cell `offsets` from each centre, or -1."""
        predictions = (self.points[centres, None] + offsets @ axes).reshape(-1, 2)
        min_scores = np.repeat(_MIN_RELATIVE_STRENGTH * self.strengths[centres], len(offsets))
        cells = np.tile(offsets, (len(axes), 1))
        cell_axes = np.repeat(axes, len(offsets), axis=0)
        matches = self._match_candidates(predictions, cell_axes, cells, min_scores)
        return matches.reshape(-1, len(offsets))

    def find_seeds(self, centres: np.ndarray) -> np.ndarray:
        """Returns the [seed, 9] candidates of each complete 3x3 block around one of `centres`."""
        centres, axes = self._propose_axes(centres)
        # One corner of the block eliminates most proposals, at an eighth of the cost.
        has_corner = self._match_offsets(centres, axes, _ADJACENT_OFFSETS[:1])[:, 0] >= 0
        centres = centres[has_corner]
        matches = self._match_offsets(centres, axes[has_corner], _ADJACENT_OFFSETS)
        return np.column_stack([matches, centres])[(matches >= 0).all(axis=1)]

    def grow_seed(self, matches: np.ndarray) -> GridPoints:
        """Returns the grid grown breadth-first from the [9] candidates of a seed."""
        origin = min(MAX_POINTS_PER_SIDE, len(self.points)) + 4
        side = 2 * origin + 1
        occupancy = np.zeros(side**2, np.int32)  # by flat cell index: candidate index + 1, or 0
        strides = np.array([side, 1])
        cells = np.vstack([_ADJACENT_OFFSETS, [0, 0]])
        all_cells = []
        all_matches = []
        while len(cells):
            flat_cells = (cells + origin) @ strides
            occupancy[flat_cells] = matches + 1
            self.is_used[matches] = True
            all_cells.append(cells)
            all_matches.append(matches)
            flat_cells = np.unique(flat_cells[:, None] + _ADJACENT_OFFSETS @ strides)
            cells = np.column_stack(np.divmod(flat_cells, side)) - origin
            is_empty = occupancy[flat_cells] == 0
            is_frontier = is_empty & (np.abs(cells).max(axis=1) < MAX_POINTS_PER_SIDE)
            cells = cells[is_frontier]
            neighbours = occupancy[flat_cells[is_frontier, None] + _NEIGHBOUR_OFFSETS @ strides] - 1
            coefficients, axes, is_valid = _fit_quadratics(
                self.points[neighbours], (neighbours >= 0) * _NEIGHBOUR_WEIGHTS
            )
            weights = (neighbours >= 0) * _NEIGHBOUR_WEIGHTS**2
            weighted_strengths = (weights * self.strengths[neighbours]).sum(axis=1)
            min_scores = _MIN_RELATIVE_STRENGTH * (weighted_strengths / weights.sum(axis=1))
            matches = self._match_candidates(coefficients[:, 0], axes, cells, min_scores)
            matches, first_indices = np.unique(np.where(is_valid, matches, -1), return_index=True)
            cells = cells[first_indices][matches >= 0]
            matches = matches[matches >= 0]
        return GridPoints(np.concatenate(all_cells), self.points[np.concatenate(all_matches)])


def grow_grids(
    points: np.ndarray, strengths: np.ndarray, score_fn: ScoreFn | None = None
) -> Iterator[GridPoints]:
    """Yields the grids among [candidate, 2] points, each indexed from its seed.

    Without `score_fn`, candidates have no orientation or polarity, as for dots.
    """
    if len(points) < 9:
        return
    grower = _GridGrower(points, strengths, score_fn)
    seed_order = np.argsort(-strengths)
    # Growth takes one iteration a ring, so central seeds come first among the strongest.
    strongest = seed_order[:_CENTRED_SEED_COUNT]
    offsets = points[strongest] - points[strongest].mean(axis=0)
    strongest[:] = strongest[np.argsort(np.square(offsets).sum(axis=1))]
    for batch in _SEED_BATCHES:
        centres = seed_order[batch]
        for seed in grower.find_seeds(centres[~grower.is_used[centres]]):
            if not grower.is_used[seed].any():
                yield grower.grow_seed(seed)
