"""Grows a shape from a seed point on its edge, and fits it."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from planar_jax.gauging.circles import compute_search_range
from planar_jax.gauging.extraction.fitting import ShapeFit, fit_shape
from planar_jax.gauging.extraction.outlines import EdgeChains
from planar_jax.gauging.optics import MeasurementImage
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.primitives import fit_circles_algebraically, fit_line_direction
from planar_jax.geometry.shapes import Circle, Corner, Line, Point

_END_TRIM_PX = 3.0
_MIN_LENGTH_PX = 8.0
_POINT_LENGTH_PX = 6.0
_MIN_CORNER_SINE = np.sin(np.radians(20))


def _compute_line_residuals(points: np.ndarray) -> np.ndarray:
    return dot(points - points.mean(), 1j * fit_line_direction(points))


def _compute_circle_residuals(points: np.ndarray) -> np.ndarray:
    centre, radius = fit_circles_algebraically(points)
    # The algebraic fit fails on a segment that is too short to show its curvature.
    return min(np.abs(points - centre) - radius, _compute_line_residuals(points), key=np.var)


def _grow_segment(
    edges: EdgeChains, seed_index: int, compute_residuals: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns the indices of the longest segment around `seed_index` that fits to about a pixel."""
    chain = np.flatnonzero(edges.chain_ids == edges.chain_ids[seed_index])
    is_closed = abs(edges.points[chain[0]] - edges.points[chain[-1]]) < 5 * edges.spacing

    def get_indices(start: int, stop: int) -> np.ndarray:
        return chain[np.arange(start, stop) % len(chain)]

    def is_within_tolerance(start: int, stop: int) -> bool:
        length = stop - start
        if length > len(chain) or not (is_closed or (start >= 0 and stop <= len(chain))):
            return False
        if length < 6:
            return True
        residuals = compute_residuals(edges.points[get_indices(start, stop)])
        return bool(np.abs(residuals).max() < edges.spacing * (1 + 0.001 * length))

    # Each bound's step grows with the segment while it fits, and is halved when it does not.
    seed_offset = seed_index - chain[0]
    bounds = [seed_offset, seed_offset + 1]
    steps = [-2, 2]
    while any(steps):
        for side in (0, 1):
            trial_bounds = bounds.copy()
            trial_bounds[side] += steps[side]
            if steps[side] and is_within_tolerance(*trial_bounds):
                bounds = trial_bounds
                step_size = max((bounds[1] - bounds[0]) // 4, 2)
                steps[side] = step_size if side else -step_size
            else:
                steps[side] = int(steps[side] / 2)
    return get_indices(*bounds)


def grow_line(edges: EdgeChains, seed_index: int) -> tuple[Line | None, np.ndarray]:
    """Returns the coarse line through point `seed_index`, or None, and the indices examined."""
    indices = _grow_segment(edges, seed_index, _compute_line_residuals)
    if len(indices) < _MIN_LENGTH_PX + 2 * _END_TRIM_PX:
        return None, indices
    points = edges.points[indices]
    centroid = points.mean()
    direction = fit_line_direction(points)
    coordinates = dot(points - centroid, direction)
    start, end = dot(points[[0, -1]] - centroid, direction)
    length = end - start
    trim = _END_TRIM_PX * edges.spacing + 0.03 * length
    inner_mask = (coordinates > start + trim) & (coordinates < end - trim)
    if inner_mask.sum() <= 5:
        return None, indices
    # An arc of a large circle also stays within a pixel of a line, but has a measurable sagitta.
    parabola = np.polyfit(coordinates[inner_mask], _compute_line_residuals(points)[inner_mask], 2)
    sagitta = parabola[0] * length**2 / 4
    if abs(sagitta) > 0.8 * edges.spacing + 0.003 * length:
        return None, indices
    start_point = complex(centroid + direction * (start + trim))
    end_point = complex(centroid + direction * (end - trim))
    return Line(start_point, end_point), indices


def pick_line(shot: MeasurementImage, edges: EdgeChains, seed_index: int) -> ShapeFit | None:
    """Returns the line through point `seed_index`, or None if the edge is not straight there."""
    line, _ = grow_line(edges, seed_index)
    return fit_shape(shot, line, 3 * edges.spacing) if line else None


def pick_circle(shot: MeasurementImage, edges: EdgeChains, seed_index: int) -> ShapeFit | None:
    """Returns the complete circle through point `seed_index`, or else an arc, or else None."""
    points = edges.points[_grow_segment(edges, seed_index, _compute_circle_residuals)]
    centre, radius = fit_circles_algebraically(points)
    radial_vectors = points - centre
    angle = np.angle(radial_vectors[1:] * radial_vectors[:-1].conj()).sum()
    if len(points) < _MIN_LENGTH_PX + 2 * _END_TRIM_PX or abs(angle) < np.radians(30):
        return None
    circle = Circle(complex(centre), 2 * float(radius), bool(angle > 0))
    circle_fit = fit_shape(shot, circle, compute_search_range(circle, edges.spacing))
    if circle_fit.status == "ok" and np.isfinite(circle_fit.form[0]):
        return circle_fit
    # Where an arc is tangent to a line, the segment includes the start of that line.
    trim_angle = _END_TRIM_PX * edges.spacing / radius + 0.08 * min(abs(angle), 2)
    start_angle = np.angle(radial_vectors[0 if angle > 0 else -1]) + trim_angle
    span_angle = abs(angle) - 2 * trim_angle
    if span_angle * radius < _MIN_LENGTH_PX * edges.spacing:
        return None
    start_deg, span_deg = np.degrees([start_angle % (2 * np.pi), span_angle]).tolist()
    arc = dataclasses.replace(circle, start_deg=start_deg, span_deg=span_deg)
    return fit_shape(shot, arc, 3 * edges.spacing)


def pick_point(shot: MeasurementImage, edges: EdgeChains, seed_index: int) -> ShapeFit:
    """Returns the subpixel edge point at point `seed_index`."""
    chain_mask = edges.chain_ids == edges.chain_ids[seed_index]
    neighbour_mask = chain_mask & (np.abs(np.arange(len(edges)) - seed_index) < 4)
    normal = complex(np.sign(edges.normals[neighbour_mask].sum()))
    point = Point(complex(edges.points[seed_index]), normal, _POINT_LENGTH_PX * edges.spacing)
    return fit_shape(shot, point, 3 * edges.spacing)


def pick_corner(
    shot: MeasurementImage, edges: EdgeChains, pixel: complex, search_range_px: float
) -> ShapeFit | None:
    """Returns the intersection of two straight edges near `pixel`, or None if there is none."""
    distances_px = np.abs(edges.pixels - pixel)
    seed_mask = distances_px > search_range_px + _END_TRIM_PX
    seed_mask &= distances_px < search_range_px + 4 * _END_TRIM_PX
    lines: list[Line | None] = []
    while seed_mask.any() and len(lines) < 6:
        line, indices = grow_line(edges, int(seed_mask.argmax()))
        lines.append(line)
        seed_mask[indices] = False
    corners = [
        Corner(first, second)
        for second, first in itertools.combinations(filter(None, lines), 2)
        if abs(dot(1j * first.normal, second.normal)) > _MIN_CORNER_SINE
    ]
    _, (point,) = shot.optics.unproject_to_faces(np.array([pixel]))
    nearest = min(corners, key=lambda corner: abs(corner.position - point), default=None)
    max_distance = edges.spacing * search_range_px + (shot.optics.body.height_mm or 0) / 2
    if nearest is None or abs(nearest.position - point) > max_distance:
        return None
    return fit_shape(shot, nearest, 3 * edges.spacing)
