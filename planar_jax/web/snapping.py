"""Snaps a click to the nearest circle, line, corner or edge point."""

from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from planar_jax.gauging import picking
from planar_jax.gauging.extraction.fitting import ShapeFit, locate_clicked_point
from planar_jax.gauging.teaching import Teacher
from planar_jax.geometry.shapes import Circle

_EDGE_DESCRIPTIONS = {"circle": "round edge", "line": "straight edge", "edge": "edge"}
_MIN_SNAP_RADIUS_PX = 2.0
_MAX_SNAP_RADIUS_PX = 40.0


class Selection(NamedTuple):
    """The shape that a click selects. If not `is_snapped`, it is the clicked point itself."""

    fit: ShapeFit
    is_snapped: bool


def _find_nearest_edge_index(teacher: Teacher, pixel: complex, radius_px: float) -> int | None:
    distances_px = np.abs(teacher.edges.pixels - pixel)
    return int(distances_px.argmin()) if distances_px.min(initial=np.inf) < radius_px else None


def _measure_circle_distances_px(teacher: Teacher, pixel: complex) -> np.ndarray:
    """Returns [3, circle] distances from `pixel` to each centre and edge, and the radii."""
    optics = teacher.shot.optics
    _, points = optics.unproject_to_faces(np.array([pixel]))
    rows = []
    for fit in teacher.circles:
        circle = fit.shape
        assert isinstance(circle, Circle)
        centre_distance = abs(points[0] - circle.position)
        edge_distance = abs(circle.compute_signed_distances(points)[0])
        rows.append([centre_distance, edge_distance, circle.diameter / 2])
    return np.reshape(rows, (-1, 3)).T / optics.pixel_size


def _snap_to_round_edge(teacher: Teacher, pixel: complex, radius_px: float) -> ShapeFit | None:
    _, edge_distances, _ = _measure_circle_distances_px(teacher, pixel)
    if (edge_distances < radius_px).any():
        return teacher.circles[edge_distances.argmin()]
    edge_index = _find_nearest_edge_index(teacher, pixel, radius_px)
    if edge_index is None:
        return None
    return picking.pick_circle(teacher.shot, teacher.edges, edge_index)


def _snap_to_enclosing_circle(
    teacher: Teacher, pixel: complex, radius_px: float
) -> ShapeFit | None:
    centre_distances, _, radii = _measure_circle_distances_px(teacher, pixel)
    enclosing = np.flatnonzero(centre_distances < radii)
    return teacher.circles[enclosing[radii[enclosing].argmin()]] if len(enclosing) else None


def _snap_to_line(teacher: Teacher, pixel: complex, radius_px: float) -> ShapeFit | None:
    edge_index = _find_nearest_edge_index(teacher, pixel, radius_px)
    if edge_index is None:
        return None
    return picking.pick_line(teacher.shot, teacher.edges, edge_index)


def _snap_to_position(teacher: Teacher, pixel: complex, radius_px: float) -> ShapeFit | None:
    """Returns the circle centred near `pixel`, or else a corner, or else an edge point."""
    centre_distances, edge_distances, _ = _measure_circle_distances_px(teacher, pixel)
    candidates = np.flatnonzero(centre_distances < np.minimum(radius_px, edge_distances))
    if len(candidates):
        return teacher.circles[candidates[centre_distances[candidates].argmin()]]
    corner = picking.pick_corner(teacher.shot, teacher.edges, pixel, radius_px)
    if corner and corner.status == "ok":
        return corner
    edge_index = _find_nearest_edge_index(teacher, pixel, radius_px)
    if edge_index is None:
        return None
    return picking.pick_point(teacher.shot, teacher.edges, edge_index)


# In order of precedence.
_SNAP_FUNCTIONS = {
    "circle": [_snap_to_round_edge, _snap_to_enclosing_circle],
    "line": [_snap_to_line],
    "edge": [_snap_to_round_edge, _snap_to_line, _snap_to_enclosing_circle],
    "position": [_snap_to_position],
}


def clip_snap_radius(radius_px: float) -> float:
    return min(max(radius_px, _MIN_SNAP_RADIUS_PX), _MAX_SNAP_RADIUS_PX)


def snap_click(teacher: Teacher, kind: str, pixel: complex, radius_px: float) -> Selection:
    """Returns the `circle`, `line`, `edge` or `position` (`kind`) within `radius_px` of `pixel`.

    A `position` is the clicked point itself if `radius_px` is 0, or if there is no edge near it.
    """
    location = f"Pixel ({pixel.real:.0f}, {pixel.imag:.0f})"
    clicked_point = locate_clicked_point(teacher.shot.optics, pixel)
    if clicked_point.status != "ok":
        raise InputError(location, "the point is outside the calibrated area", "Click inside it")
    if kind == "position" and not radius_px:
        return Selection(clicked_point, is_snapped=False)
    for snap in _SNAP_FUNCTIONS[kind]:
        fit = snap(teacher, pixel, clip_snap_radius(radius_px))
        if fit and fit.status == "ok":
            return Selection(fit, is_snapped=True)
    if kind == "position":
        return Selection(clicked_point, is_snapped=False)
    raise InputError(location, f"no clear {_EDGE_DESCRIPTIONS[kind]} is nearby", "Click on one")
