"""Converts the outline of a plan of format 1 to closed contours.

That outline has a few hundred points, rounded to pixels of a downscaled photo, with accurate
normals. The normals and the plan's shapes remove most of the rounding; a margin covers the rest.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.contours import Contours
from planar_jax.geometry.shapes import Circle, Corner, Line, Shape

# Format 1 downscaled a photo until the part's radius, or a hole's diameter, had these sizes.
_MIN_RADIUS_CELLS = 100
_MIN_HOLE_DIAMETER_CELLS = 8
_MAX_GAP_SPACINGS = 2.5
_NORMAL_SIGMA = math.radians(1.5)
_MAX_TURN_DIFFERENCE = math.radians(8)
_MIN_SHAPE_COSINE = math.cos(math.radians(8))
_SIDE_SUBDIVISIONS = 4
_CORNER_TURN_RANGE = (math.radians(20), math.radians(150))
_MAX_BLUR_CELLS = 2.5  # from a sharp corner, within which downscaling turns the normals


def _link_points(points: np.ndarray, normals: np.ndarray) -> list[np.ndarray]:
    """Returns the point indices of each loop. Stored chains are ordered, but may be open."""
    steps = np.diff(points)
    is_continued = np.abs(steps) < _MAX_GAP_SPACINGS * np.median(np.abs(steps))
    is_continued &= dot(normals[1:], normals[:-1]) > -0.5
    is_continued &= dot(np.sign(steps), 1j * np.sign(normals[1:] + normals[:-1])) > 0.5
    chains = np.split(np.arange(len(points)), np.flatnonzero(~is_continued) + 1)
    ends, starts = np.array([chain[[-1, 0]] for chain in chains]).T
    gaps = points[starts] - points[ends, None]
    costs = np.abs(gaps) * (2 - dot(np.sign(gaps), 1j * normals[ends, None]))
    costs[starts == ends[:, None]] = 4 * np.median(np.abs(steps))  # the cost of dropping a point
    successors = dict(enumerate(scipy.optimize.linear_sum_assignment(costs)[1].tolist()))
    loops = []
    while successors:
        index = next(iter(successors))
        loop = []
        while index in successors:
            loop.append(chains[index])
            index = successors.pop(index)
        loops.append(np.concatenate(loop))
    return [loop for loop in loops if len(loop) >= 3]


def _snap_to_shapes(
    outline: Contours, normals: np.ndarray, shapes: Iterable[Shape], cell_size: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns [point] positions and normals, moved onto the shapes, and the mask of those moved."""
    points, normals = outline.points.copy(), normals.copy()
    is_snapped = np.zeros(len(points), bool)
    for shape in shapes:
        for edge in (shape.first, shape.second) if isinstance(shape, Corner) else (shape,):
            if not isinstance(edge, Circle | Line):
                continue
            distances, edge_normals = (
                edge.compute_signed_distances(points),
                edge.compute_normals(points),
            )
            mask = (np.abs(distances) < cell_size) & (
                dot(normals, edge_normals) > _MIN_SHAPE_COSINE
            )
            seed_mask = np.zeros(len(points), bool)
            seed_mask[outline.project_points(edge.sample_points(32)).indices] = True
            mask = outline.grow_runs(seed_mask, mask)
            points[mask] -= (distances * edge_normals)[mask]
            normals[mask] = edge_normals[mask]
            is_snapped |= mask
    return points, normals, is_snapped


def _solve_offsets(
    outline: Contours,
    normals: np.ndarray,
    is_snapped: np.ndarray,
    is_smooth: np.ndarray,
    cell_size: float,
) -> np.ndarray:
    """Returns [point] shifts along `normals` that make each smooth side agree with its normals."""
    count = len(normals)
    following = outline.next_indices
    mean_normals = np.sign(normals + normals[following])
    weights = is_smooth / (_NORMAL_SIGMA * np.abs(outline.steps).clip(cell_size))
    identity = scipy.sparse.eye_array(count, format="csr")
    differences = scipy.sparse.diags_array(weights) @ (identity[following] - identity)
    prior = scipy.sparse.diags_array(np.where(is_snapped, 1e6, 12) / cell_size**2)
    residuals = weights * dot(outline.steps, mean_normals)
    normal_matrix = scipy.sparse.csc_array(differences.T @ differences + prior)
    return -scipy.sparse.linalg.spsolve(normal_matrix, differences.T @ residuals)


def _reconstruct_corner(
    outline: Contours, normals: np.ndarray, sides: np.ndarray, cell_size: float
) -> tuple[np.ndarray, float] | None:
    """Returns the [side, subdivision] vertices of a sharp corner that explains `sides`, or None.

    The second value is the margin, since a small fillet may explain them too.
    """
    indices = np.append(sides, outline.next_indices[sides[-1]])
    points, normals = outline.points[indices], normals[indices]
    turn = float(np.angle(normals[-1] / normals[0]))
    if not _CORNER_TURN_RANGE[0] < abs(turn) < _CORNER_TURN_RANGE[1]:
        return None
    start, end = points[[0, -1]]
    apex = start + 1j * normals[0] * dot(end - start, normals[-1]) / math.sin(turn)
    if min(dot(apex - start, 1j * normals[0]), dot(end - apex, 1j * normals[-1])) < -cell_size / 2:
        return None
    distances = np.abs(points - apex)
    is_rounded = dot(normals[:, None], normals[[0, -1]]).max(axis=1) < _MIN_SHAPE_COSINE
    if (distances[is_rounded] > _MAX_BLUR_CELLS * cell_size).any():
        return None
    max_recession = distances[~is_rounded].min() * math.tan(abs(turn) / 4)
    margin = 0.7 * max(cell_size, distances[is_rounded].min(initial=max_recession))
    count = len(sides) * _SIDE_SUBDIVISIONS // 2
    legs = np.linspace([start, apex], [apex, end], count, endpoint=False, axis=1)
    return legs.reshape(-1, _SIDE_SUBDIVISIONS), margin


def _find_rough_runs(outline: Contours, is_smooth: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the [side] indices of each run of sides that are not smooth, in order."""
    for first in np.flatnonzero(~is_smooth & is_smooth[outline.previous_indices]):
        sides = [first]
        while not is_smooth[side := outline.next_indices[sides[-1]]]:
            sides.append(side)
        yield np.array(sides)


def upgrade_outline(
    points: np.ndarray, normals: np.ndarray, shapes: list[Shape], min_cell_size: float
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns closed contours and their [vertex] margins, for the outline's [point] arrays."""
    loops = _link_points(points, normals)
    if not loops:
        return [], []
    outline = Contours.from_polygons([points[loop] for loop in loops])
    normals = normals[np.concatenate(loops)]
    diameters = [shape.diameter for shape in shapes if isinstance(shape, Circle)]
    cell_size = min(
        np.abs(points - points.mean()).max() / _MIN_RADIUS_CELLS,
        min(diameters, default=math.inf) / _MIN_HOLE_DIAMETER_CELLS,
    )
    # A small part was not downscaled, and its pixels show as scatter about the normals.
    scatter = np.abs(dot(outline.steps, np.sign(normals + normals[outline.next_indices])))
    cell_size = max(cell_size, min_cell_size, 1.5 * np.quantile(scatter, 0.9))
    points, normals, is_snapped = _snap_to_shapes(outline, normals, shapes, cell_size)
    outline = Contours(points, outline.counts)
    following, preceding = outline.next_indices, outline.previous_indices
    turns = np.angle(normals[following] / normals)  # along the side that starts at each point
    turn_differences = np.minimum(
        np.abs(turns - turns[following]), np.abs(turns - turns[preceding])
    )
    is_smooth = (turn_differences < _MAX_TURN_DIFFERENCE) & (np.abs(turns) < math.radians(35))
    is_smooth |= np.abs(turns) < _MAX_TURN_DIFFERENCE
    points = points + normals * _solve_offsets(outline, normals, is_snapped, is_smooth, cell_size)

    # A smooth side is an arc. Any other hides a corner, which is at most at its tangents' apex.
    outline = Contours(points, outline.counts)
    steps = points[following] - points
    lengths = np.abs(steps)
    apex_heights = lengths / 2 * np.tan(np.abs(turns).clip(max=math.radians(120)) / 2)
    fractions = np.arange(_SIDE_SUBDIVISIONS)[:, None] / _SIDE_SUBDIVISIONS
    bulges = -1j * steps * 2 * np.tan(turns / 4) * fractions * (1 - fractions)
    vertices = points + steps * fractions + bulges
    is_exact = is_snapped & is_snapped[following] & is_smooth
    margins = np.where(is_exact, 0, cell_size / 2)
    margins += np.where(is_smooth, 0, apex_heights * 0.6 + cell_size / 2)
    for sides in _find_rough_runs(outline, is_smooth):
        legs = [preceding[sides[0]], following[sides[-1]]]
        is_straight = np.abs(turns[legs]).max() < 2 * _MAX_TURN_DIFFERENCE
        if is_straight and (corner := _reconstruct_corner(outline, normals, sides, cell_size)):
            vertices.T[sides], corner_margin = corner
            margins[sides] = math.hypot(corner_margin, *margins[legs])
    boundaries = _SIDE_SUBDIVISIONS * outline.starts[1:]
    margins = np.repeat(margins, _SIDE_SUBDIVISIONS)
    return np.split(vertices.T.ravel(), boundaries), np.split(margins, boundaries)
