"""Detects a chessboard or a dot grid of any size, whole or partial, in a grey image."""

import dataclasses
import itertools
from collections.abc import Iterator

import cv2
import numpy as np
import scipy.ndimage

from planar_jax.boards import subpixel
from planar_jax.boards.asymmetric_dots import has_diagonal_borders
from planar_jax.boards.grid_growing import (
    fit_curvatures,
    fit_local_geometry,
    grow_grids,
    remove_outliers,
)
from planar_jax.boards.patterns import MAX_POINTS, GridPoints

MIN_POINTS = 9
CORNER_WINDOW = 0.2  # pitches; a wider window has less noise, but more bias from edge curvature
_MIN_SEARCH_SIDE_PX = 60  # the long side of the coarsest pyramid level
_MAX_SEARCH_SIDE_PX = 4600  # the long side of the finest level searched
_SEARCH_BLUR_PX = 1.5
_RESOLVED_PITCH_PX = 14  # at this pitch every point is detected, so finer levels add nothing
_MIN_RELATIVE_STRENGTH = 0.04  # as a fraction of the strongest candidates' strength
_MIN_WINDOW_PX = 4
_MAX_ASYMMETRY = 0.2
_MAX_MEDIAN_RESIDUAL = 0.06  # pitches


@dataclasses.dataclass(frozen=True)
class _Candidates:
    """Stationary points of the blurred image: saddles for corners, minima for dots."""

    pixels: np.ndarray  # [candidate, 2]
    hessians: np.ndarray  # [candidate, 2, 2]
    strengths: np.ndarray  # [candidate]

    def score_as_corners(
        self, candidate_indices: np.ndarray, axes: np.ndarray, cells: np.ndarray
    ) -> np.ndarray:
        """Returns [cell, k] strengths, which are 0 unless a candidate fits its cell's corner.

        Its edges must run along `axes`, and the square after an even cell must be dark.
        """
        unit_axes = axes / np.linalg.norm(axes, axis=-1, keepdims=True)
        mixed_derivatives = np.einsum(
            "ni,nkij,nj->nk", unit_axes[:, 0], self.hessians[candidate_indices], unit_axes[:, 1]
        )
        mixed_derivatives *= np.where(cells.sum(axis=1) % 2, 1, -1)[:, None]
        strengths = self.strengths[candidate_indices]
        return strengths * (mixed_derivatives > 0.7 * strengths)


def _find_candidates(image: np.ndarray, kind: str) -> _Candidates:
    """Returns the candidate corners, or dark dots, strongest first."""
    # The logarithm equalises contrast between brightly and dimly lit regions.
    smooth = cv2.GaussianBlur(image.astype("f"), (0, 0), _SEARCH_BLUR_PX)
    smooth = cv2.log(smooth + 0.1 * float(smooth.max()) + 1e-3)
    xx, xy, yy = (cv2.Sobel(smooth, -1, *order, scale=1 / 4) for order in ((2, 0), (1, 1), (0, 2)))
    response = (xx * yy - xy * xy) * (1 if kind == "dots" else -1)
    is_peak = (response == cv2.dilate(response, np.ones((5, 5)))) & (response > 1e-8)
    y, x = np.add(np.nonzero(is_peak[2:-2, 2:-2]), 2)
    hessians = np.stack([xx[y, x], xy[y, x], xy[y, x], yy[y, x]], axis=-1).reshape(-1, 2, 2)
    differences = smooth[y, x + 1] - smooth[y, x - 1], smooth[y + 1, x] - smooth[y - 1, x]
    gradients = np.column_stack(differences) / 2
    newton_steps = -np.linalg.solve(hessians.astype(float), gradients[..., None])[..., 0]
    strengths = np.sqrt(response[y, x])
    is_stationary = np.abs(newton_steps).max(axis=1) < 1.2
    indices = np.flatnonzero(is_stationary & ((xx[y, x] > 0) | (kind != "dots")))
    indices = indices[np.argsort(-strengths[indices])[:MAX_POINTS]]
    reference_strength = strengths[indices[:MIN_POINTS]].min(initial=np.inf)
    indices = indices[strengths[indices] > _MIN_RELATIVE_STRENGTH * reference_strength]
    pixels = np.column_stack([x, y])[indices] + newton_steps[indices]
    return _Candidates(pixels, hessians[indices], strengths[indices])


def _sample_image(
    image: np.ndarray, grid: GridPoints, axes: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Returns [point, ...] grey values at [..., 2] `offsets`, in pitches, from each point."""
    pixels = grid.pixels[:, None] + offsets.reshape(-1, 2) @ axes
    values = scipy.ndimage.map_coordinates(image, pixels.T[::-1], float, order=1, mode="nearest").T
    return values.reshape(len(grid), *offsets.shape[:-1])


def _compute_corner_polarity(image: np.ndarray, grid: GridPoints, axes: np.ndarray) -> np.ndarray:
    """Returns [point] scores from -1 to 1; 1 fits a chessboard whose first square is dark."""
    edge_offsets = np.array([[distance, 0.1] for distance in (0.16, 0.28, 0.4)])
    quadrants = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])[:, None]
    offsets = quadrants * np.vstack([edge_offsets, edge_offsets[:, ::-1]])
    values = _sample_image(image, grid, axes, offsets)
    polarity = np.sign(values[:, 1::2] - values[:, ::2]).mean(axis=(1, 2))
    return polarity * np.where(grid.indices.sum(axis=1) % 2, -1, 1)


def _correct_curvature_bias(grid: GridPoints, window: float, dot_radius: float) -> GridPoints:
    """Returns the grid without the shift of symmetry centres by perspective and distortion."""
    if len(grid) < MIN_POINTS:
        return grid
    curvatures, axes = fit_curvatures(grid)
    if dot_radius:
        traces = np.einsum("naac->nc", curvatures) + 2 * np.einsum("naca->nc", curvatures)
        shifts = dot_radius**2 / 8 * traces
    else:  # half of each edge's curvature, times the window's mean square extent along that edge
        shifts = 5 / 42 * window**2 * curvatures[:, [1, 0], [1, 0], [0, 1]]
    return GridPoints(grid.indices, grid.pixels - np.vecmat(shifts, axes))


def refine_grid(
    image: np.ndarray, grid: GridPoints, window: float, dot_radius: float = 0
) -> GridPoints:
    """Returns the points at sub-pixel precision, without those that fail verification.

    `window` (a half-width) and `dot_radius` (0 for corners) are in pitches.
    """
    axes = fit_local_geometry(grid).axes
    pitches_px = np.sqrt(np.abs(np.linalg.det(axes)))
    half_widths = np.maximum(window, np.minimum(_MIN_WINDOW_PX / pitches_px, 0.4))
    centres = subpixel.find_symmetry_centres(image, grid.pixels, axes * half_widths[:, None, None])
    is_valid = np.linalg.norm(centres.pixels - grid.pixels, axis=1) < 0.2 * pitches_px
    is_valid &= centres.asymmetry < _MAX_ASYMMETRY
    is_valid &= _is_inside_image(image, centres.pixels, margin_px=2)
    inliers = remove_outliers(GridPoints(grid.indices, centres.pixels)[is_valid])
    return _correct_curvature_bias(inliers, window, dot_radius)


def _is_inside_image(
    image: np.ndarray, pixels: np.ndarray, margin_px: np.ndarray | float
) -> np.ndarray:
    return np.minimum(pixels, np.array(image.shape[::-1]) - 1 - pixels).min(axis=1) >= margin_px


def _verify_corners(image: np.ndarray, grid: GridPoints) -> GridPoints | None:
    """Returns the refined corners, or None if `grid` is not a chessboard."""
    grid = refine_grid(image, grid, CORNER_WINDOW)
    if len(grid) < MIN_POINTS:
        return None
    geometry = fit_local_geometry(grid)
    is_corner = _compute_corner_polarity(image, grid, geometry.axes) > 0.55
    is_valid = is_corner.mean() > 0.6 and _is_regular(geometry.residuals[is_corner])
    return grid[is_corner] if is_valid else None


def _verify_dots(image: np.ndarray, grid: GridPoints) -> GridPoints | None:
    """Returns the refined dot centres, or None if `grid` is not a dot grid."""
    axes = fit_local_geometry(grid).axes
    radii = np.linspace(0, 0.5, 26)
    rays = np.array([[1, 0], [0, 1], [-1, 0], [0, -1], [1, 1], [1, -1], [-1, -1], [-1, 1]])
    values = _sample_image(image, grid, axes, rays[:, None] * radii[:, None])
    axial_values = np.median(values[:, :4], axis=(0, 1))
    background = np.median(values[:, 4:, -1])
    profile = (axial_values - background) / (axial_values[0] - background + 1e-9)
    monotonic_profile = np.minimum.accumulate(profile)
    # The profile of the gaps between dots, or of a chessboard's squares, does not decay to the
    # background. The profile of a grid that skips dots rises again.
    if profile[-1] > 0.35 or (profile - monotonic_profile).max() > 0.25:
        return None
    radius = float(np.interp(-0.5, -monotonic_profile, radii))
    pitches_px = np.sqrt(np.abs(np.linalg.det(axes)))
    grid = grid[_is_inside_image(image, grid.pixels, radius * pitches_px)]
    window = min(1.8 * radius + 2 / float(np.median(pitches_px)), 0.55)
    if len(grid) >= MIN_POINTS:
        grid = refine_grid(image, grid, window, radius)
    is_valid = len(grid) >= MIN_POINTS and _is_regular(fit_local_geometry(grid).residuals)
    return grid if is_valid else None


def _is_regular(residuals: np.ndarray) -> bool:
    """Returns whether [point] residuals fit a printed pattern, not a chance alignment."""
    return bool(np.mean(residuals < _MAX_MEDIAN_RESIDUAL) > 0.5)


def _is_complete(grid: GridPoints, size: tuple[int, int] | None) -> bool:
    return size is not None and len(grid) == size[0] * size[1] and grid.span in (size, size[::-1])


def _trim_sparse_borders(image: np.ndarray, grid: GridPoints) -> GridPoints:
    """Returns the grid without border lines of 1 or 2 points, unless the image crops the line."""
    pitch_px = grid.fit_pitches().max()
    for axis, get_extreme in itertools.product((0, 1), (np.min, np.max)):
        depths = np.abs(grid.indices[:, axis] - get_extreme(grid.indices[:, axis]))
        is_border = depths == 0
        is_sparse = is_border.sum() <= min(2, (depths == 1).sum() / 3)
        if is_sparse and _is_inside_image(image, grid.pixels[is_border], pitch_px).all():
            grid = grid[~is_border]
    return grid


def _iterate_pyramid(image: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields (downscale factor, image) for each pyramid level, from coarse to fine."""
    pyramid = [image]
    while max(pyramid[-1].shape) >= 2 * _MIN_SEARCH_SIDE_PX:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    levels = list(enumerate(pyramid))[::-1]
    # The coarsest level comes second: it rarely resolves a whole board, and the verification of
    # its partial grids is the slowest.
    for exponent, level in levels[1::-1] + levels[2:]:
        if max(level.shape) <= _MAX_SEARCH_SIDE_PX and min(level.shape) >= 16:
            yield 2**exponent, level


def _propose_grids(
    image: np.ndarray, kind: str, size: tuple[int, int] | None
) -> Iterator[GridPoints]:
    """Yields unverified grids: complete ones as they are found, then the three largest others.

    Dots may be dark or bright.
    """
    proposals: list[GridPoints] = []
    for variant in (image, image.max() - image) if kind == "dots" else (image,):
        candidates = _find_candidates(variant, kind)
        score_fn = None if kind == "dots" else candidates.score_as_corners
        for grid in grow_grids(candidates.pixels, candidates.strengths, score_fn):
            if _is_complete(grid, size):
                yield grid
            else:
                proposals.append(grid)
    yield from sorted(proposals, key=len, reverse=True)[:3]


def detect_grid(
    image: np.ndarray, kind: str, size: tuple[int, int] | None = None
) -> GridPoints | None:
    """Returns the largest verified `chessboard` or `dots` grid, with an arbitrary origin.

    On a chessboard, the square after a corner whose i + j is even is dark. The coarse-to-fine
    search stops early at a complete grid of the expected `size`.
    """
    verify_grid = _verify_dots if kind == "dots" else _verify_corners
    best_grid = None
    best_count = MIN_POINTS - 1
    for scale, level in _iterate_pyramid(image):
        previous_count = best_count
        for proposal in _propose_grids(level, kind, size):
            if len(proposal) > best_count:
                grid = verify_grid(image, GridPoints(proposal.indices, proposal.pixels * scale))
                if grid and len(grid) > max(best_count, len(proposal) / 2):
                    best_grid = grid
                    best_count = len(grid)
                    if _is_complete(grid, size):
                        return grid
        if best_grid and best_count <= 1.01 * previous_count:
            pitches_px = np.linalg.norm(fit_local_geometry(best_grid).axes, axis=-1)
            if np.quantile(pitches_px, 0.02) >= _RESOLVED_PITCH_PX * scale:
                break
    if not best_grid or (kind == "dots" and has_diagonal_borders(best_grid, image.shape[::-1])):
        return best_grid
    return _trim_sparse_borders(image, best_grid)
