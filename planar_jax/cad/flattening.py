"""Converts DXF curve entities to polylines whose vertices lie exactly on the curve."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.interpolate

CHORD_ERROR_MM = 0.001
_RELATIVE_CHORD_ERROR = 1e-6  # bounds the vertex count if the unit is wrong by orders of magnitude
_INITIAL_CHORD_COUNT = 4
_MAX_CHORD_COUNT = 5000
_SPLINE_FRAME_FLAG = 16  # a control point of a spline-fitted POLYLINE, which is not on the curve

# From [sample] parameters between 0 and 1 to [sample, 3] points.
type _Parametrisation = Callable[[np.ndarray], np.ndarray]


def _flatten(evaluate: _Parametrisation, matrix: np.ndarray) -> np.ndarray:
    """Returns [vertex, 3] points, transformed by the [4, 4] row-vector `matrix` to millimetres."""
    count = _INITIAL_CHORD_COUNT
    while True:
        points = evaluate(np.linspace(0, 1, 2 * count + 1)) @ matrix[:3, :3] + matrix[3, :3]
        vertices = points[::2]
        error = np.linalg.norm(points[1::2] - (vertices[1:] + vertices[:-1]) / 2, axis=1).max()
        ratio = error / max(CHORD_ERROR_MM, _RELATIVE_CHORD_ERROR * np.ptp(points, axis=0).max())
        if not ratio > 1 or count == _MAX_CHORD_COUNT:
            return vertices
        # A multiple of four keeps the extreme points of a circle.
        count = min(4 * math.ceil(1.02 * count * math.sqrt(ratio) / 4), _MAX_CHORD_COUNT)


def _apply_ocs(entity: Any, matrix: np.ndarray) -> np.ndarray:
    """Returns `matrix` for points in the object coordinate system of `entity`."""
    ocs = entity.ocs()
    return np.array([[*ocs.ux, 0], [*ocs.uy, 0], [*ocs.uz, 0], [0, 0, 0, 1]]) @ matrix


def _flatten_conic(axes: np.ndarray, start: float, end: float, matrix: np.ndarray) -> np.ndarray:
    """Returns an elliptical arc; [3, 3] `axes` has its centre and two semi-axes as rows."""
    span = (end - start) % math.tau
    if span < 1e-9 and abs(end - start) > 1:
        span = math.tau

    def evaluate(fractions: np.ndarray) -> np.ndarray:
        angles = start + span * fractions
        return np.column_stack([np.ones(len(angles)), np.cos(angles), np.sin(angles)]) @ axes

    return _flatten(evaluate, matrix)


def _flatten_bulge(
    start: np.ndarray, end: np.ndarray, bulge: float, matrix: np.ndarray
) -> np.ndarray:
    """Returns the polyline segment between two [3] points, where `bulge` is tan(angle / 4)."""
    if not bulge:
        return np.array([start, end]) @ matrix[:3, :3] + matrix[3, :3]
    angle = 4j * math.atan(bulge)
    chord = complex(*(end - start)[:2])

    def evaluate(fractions: np.ndarray) -> np.ndarray:
        offsets = chord * np.expm1(angle * fractions) / np.expm1(angle)
        return start + np.column_stack([offsets.real, offsets.imag, np.zeros(len(offsets))])

    return _flatten(evaluate, matrix)


def _flatten_polyline(entity: Any, matrix: np.ndarray) -> Iterator[np.ndarray]:
    if entity.dxftype() == "LWPOLYLINE":
        rows = [(x, y, entity.dxf.elevation, bulge) for x, y, bulge in entity.get_points("xyb")]
    else:
        vertices = [v.dxf for v in entity.vertices if not v.dxf.flags & _SPLINE_FRAME_FLAG]
        rows = [(*vertex.location, vertex.bulge) for vertex in vertices]
    if entity.dxftype() == "LWPOLYLINE" or entity.is_2d_polyline:
        matrix = _apply_ocs(entity, matrix)
    for start, end in itertools.pairwise(np.array(rows + rows[: int(entity.is_closed)])):
        yield _flatten_bulge(start[:3], end[:3], start[3], matrix)


def _build_spline(entity: Any) -> scipy.interpolate.BSpline:
    """Returns the spline in homogeneous coordinates."""
    if entity.closed and not entity.control_point_count():  # ezdxf would leave it open
        points = np.insert(np.array(entity.fit_points), 3, 1, axis=1)
        points = points[(points != np.roll(points, 1, axis=0)).any(axis=1)]
        points = np.vstack([points, points[:1]])
        chord_lengths = np.linalg.norm(np.diff(points, axis=0, prepend=points[:1]), axis=1)
        return scipy.interpolate.make_interp_spline(
            chord_lengths.cumsum(), points, bc_type="periodic"
        )
    tool = entity.construction_tool()
    weights = np.array(tool.weights() or np.ones(tool.count))[:, None]
    homogeneous_points = np.hstack([np.array(tool.control_points) * weights, weights])
    return scipy.interpolate.BSpline(np.array(tool.knots()), homogeneous_points, tool.degree)


def _flatten_spline(entity: Any, matrix: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the pieces between the knots at which the spline may have a corner.

    ezdxf's own flattening evaluates a periodic spline outside its domain.
    """
    spline = _build_spline(entity)

    def flatten_span(start: float, end: float) -> np.ndarray:
        def evaluate(fractions: np.ndarray) -> np.ndarray:
            points = spline(start + (end - start) * fractions * (1 - 1e-12))
            return points[:, :3] / points[:, 3:]

        return _flatten(evaluate, matrix)

    breaks, multiplicities = np.unique(spline.t[spline.k : -spline.k], return_counts=True)
    spans: list[np.ndarray] = []
    for index, (start, end) in enumerate(itertools.pairwise(breaks), 1):
        spans.append(flatten_span(start, end)[bool(spans) :])
        if multiplicities[index] >= spline.k or end == breaks[-1]:
            yield np.vstack(spans)
            spans = []


def flatten_entity(entity: Any, matrix: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the smooth pieces of a curve entity in order, each [vertex, 3] in millimetres.

    The [4, 4] `matrix` maps the entity's row vectors to world coordinates in millimetres.
    """
    attributes = entity.dxf
    match entity.dxftype():
        case "LINE":
            yield _flatten_bulge(np.array(attributes.start), np.array(attributes.end), 0, matrix)
        case "CIRCLE" | "ARC" as kind:
            axes = np.vstack([attributes.center.xyz, abs(attributes.radius) * np.eye(3)[:2]])
            angles = (attributes.start_angle, attributes.end_angle) if kind == "ARC" else (0, 360)
            start, end = np.radians(angles)
            yield _flatten_conic(axes, start, end, _apply_ocs(entity, matrix))
        case "ELLIPSE":
            axes = np.array([attributes.center, attributes.major_axis, entity.minor_axis])
            start, end = attributes.start_param, attributes.end_param
            # Exporters round 2 pi to either side.
            if abs(abs(end - start) - math.tau) < 1e-3:
                start, end = 0, math.tau
            yield _flatten_conic(axes, start, end, matrix)
        case "SPLINE":
            yield from _flatten_spline(entity, matrix)
        case _:
            yield from _flatten_polyline(entity, matrix)
