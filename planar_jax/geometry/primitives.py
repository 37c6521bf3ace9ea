"""Recognises the lines and arcs of a contour that has the dark side on its right."""

import functools
import heapq
from collections.abc import Callable, Sequence

import numpy as np

from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.shapes import Circle, Curve, Line, Shape

_MAX_CHORD_ANGLE = np.radians(20.5)  # a polygon of 18 sides or more may stand for a circle
_MIN_POLYGON_CHORDS = 4
_BEZIER_RADIUS_ERROR = 3e-4  # relative; illustration programs draw a quadrant as one cubic
_RELATIVE_OUTLINE_TOLERANCE = 0.001  # of a run's length, for the form error of a real edge
_MIN_RUN_POINTS = 14
_CORNER_POINTS = 3  # that blur rounds off


def fit_circles_algebraically(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns [...] centres and radii that fit [..., point] complex `points` (Kåsa's method)."""
    centroids = points.mean(axis=-1, keepdims=True)
    centred = points - centroids
    squared_norms = np.abs(centred) ** 2
    variance = squared_norms.mean(-1)
    pseudo_variance = (centred**2).mean(-1)
    third_moment = (centred * squared_norms).mean(-1)
    determinant = variance**2 - np.abs(pseudo_variance) ** 2 + 1e-30
    centres = (variance * third_moment - pseudo_variance * third_moment.conj()) / determinant
    return centres + centroids[..., 0], np.sqrt(np.abs(centres) ** 2 + variance)


def fit_line_direction(points: np.ndarray) -> complex:
    """Returns the unit principal axis of `points`, directed from the first towards the last."""
    axis = np.sqrt(np.sign(np.sum((points - points.mean()) ** 2)))
    return complex(axis * np.sign(dot(axis, points[-1] - points[0])))


def fit_line(points: np.ndarray, tolerance: float) -> Line | None:
    """Returns the line through [point] `points`, or None if one is beyond `tolerance`."""
    centroid = points.mean()
    direction = fit_line_direction(points)
    local_points = (points - centroid) * direction.conjugate()
    if not direction or np.abs(local_points.imag).max() > tolerance:
        return None
    start, end = (centroid + direction * local_points.real[[0, -1]]).tolist()
    return Line(start, end, sharp_ends=True)


def fit_arc(points: np.ndarray, tolerance: float) -> Circle | None:
    """Returns the arc or circle through `points`, or None if one is beyond `tolerance`.

    Each step between neighbouring points must be a small part of the circle.
    """
    centre, radius = fit_circles_algebraically(points)
    radial_vectors = points - centre
    steps = np.angle(radial_vectors[1:] * radial_vectors[:-1].conj())
    residual = np.abs(np.abs(radial_vectors) - radius).max()
    if not (residual <= tolerance and np.abs(steps).max() < _MAX_CHORD_ANGLE):
        return None
    angle = steps.sum()
    if (2 * np.pi - abs(angle)) * radius < 2 * tolerance:
        return Circle(complex(centre), 2 * float(radius), bool(angle > 0))
    start_deg = float(np.angle(radial_vectors[0 if angle > 0 else -1], deg=True) % 360)
    span_deg = float(np.degrees(abs(angle)))
    return Circle(complex(centre), 2 * float(radius), bool(angle > 0), start_deg, span_deg, True)


def _find_longest_run(is_valid: Callable[[int], object], min_count: int, max_count: int) -> int:
    """Returns the largest count that `is_valid`, by galloping search, or 0 if there is none."""
    if min_count > max_count or not is_valid(min_count):
        return 0
    count, step = min_count, 1
    while step:
        if count + step <= max_count and is_valid(count + step):
            count, step = count + step, 2 * step
        else:
            step //= 2
    return count


def _merge_leading_pieces(
    pieces: Sequence[np.ndarray], tolerance: float, max_sagitta: float
) -> tuple[Shape, int]:
    """Returns the shape that covers the most leading `pieces`, and their number."""

    def join(count: int) -> np.ndarray:
        return np.concatenate([pieces[0][:1], *(piece[1:] for piece in pieces[:count])])

    @functools.cache
    def fit_joined_line(count: int) -> Line | None:
        return fit_line(join(count), tolerance / 2)

    @functools.cache
    def fit_joined_arc(count: int) -> Circle | None:
        points = join(count)
        radius = np.abs(points - points.mean()).max()
        arc = fit_arc(points, tolerance + _BEZIER_RADIUS_ERROR * radius)
        if arc and np.abs(np.diff(points)).max() ** 2 / (4 * arc.diameter) <= max_sagitta:
            return arc
        return None

    line_count = _find_longest_run(fit_joined_line, 1, len(pieces))
    min_count = 1 if len(pieces[0]) > 2 else _MIN_POLYGON_CHORDS
    arc_count = _find_longest_run(fit_joined_arc, min_count, len(pieces))
    if arc_count > line_count:
        shape: Shape | None = fit_joined_arc(arc_count)
    else:
        shape = fit_joined_line(line_count) if line_count else Curve(pieces[0], sharp_ends=True)
    assert shape
    return shape, max(arc_count, line_count, 1)


def merge_pieces(pieces: Sequence[np.ndarray], tolerance: float, max_sagitta: float) -> list[Shape]:
    """Returns the shapes of a drawn contour, whose consecutive pieces may share a line or circle.

    Args:
        pieces: Each [vertex] complex, in order around the contour.
        tolerance: The rounding error of the vertices.
        max_sagitta: A polygon that stays this close to the circle through its vertices is that.
    """
    pieces = list(pieces)
    # The first piece may be in the middle of a shape, but the end of that shape is a boundary.
    _, start = _merge_leading_pieces(pieces, tolerance, max_sagitta)
    pieces = pieces[start:] + pieces[:start]
    shapes = []
    while pieces:
        shape, count = _merge_leading_pieces(pieces, tolerance, max_sagitta)
        shapes.append(shape)
        del pieces[:count]
    return shapes


def _trim_run(shape: Line | Circle, spacing: float, tolerance: float) -> Shape:
    """Returns `shape` without its blurred corners, or the start of a tangent neighbour.

    An arc includes a tangent line for as long as that stays within `tolerance` of it.
    """
    if isinstance(shape, Line):
        return shape.trim_ends(_CORNER_POINTS * spacing + 0.03 * shape.length)
    return shape.trim_ends(max(_CORNER_POINTS * spacing, np.sqrt(shape.diameter * tolerance)))


def segment_outline(points: np.ndarray, tolerance: float) -> list[Shape]:
    """Returns the lines and arcs among the evenly spaced, noisy [point] `points` of an outline.

    The longest run is assigned first, so that a short arc cannot extend into a line beside it.
    """
    count = len(points)
    spacing = float(np.abs(np.diff(points)).mean())
    free_mask = np.ones(count, bool)

    def fit_run(fit: Callable, start: int, stop: int) -> Line | Circle | None:
        indices = np.arange(start, stop) % count
        form_error = _RELATIVE_OUTLINE_TOLERANCE * len(indices) * spacing
        return fit(points[indices], tolerance + form_error) if free_mask[indices].all() else None

    def grow_run(fit: Callable, seed: int) -> tuple[int, int]:
        length = _find_longest_run(lambda n: fit_run(fit, seed, seed + n), _MIN_RUN_POINTS, count)
        stop = seed + length
        if length:
            length = _find_longest_run(lambda n: fit_run(fit, stop - n, stop), length, count)
        return stop - length, stop

    def find_run(seed: int) -> tuple[int, int, bool]:
        """Returns the negated length of the run at `seed`, its start, and whether it is an arc."""
        start, stop = grow_run(fit_arc, seed)
        line_start, line_stop = grow_run(
            fit_line, max(start + stop - _MIN_RUN_POINTS, 2 * start) // 2
        )
        # An arc of a large radius fits any line, and a little more.
        if stop - start > 1.4 * (line_stop - line_start):
            return start - stop, start, True
        return line_start - line_stop, line_start, False

    runs = []
    seed = 0
    while seed < count:
        runs.append(find_run(seed))
        seed += max(_CORNER_POINTS, (runs[-1][1] - runs[-1][0] - seed) // 2)
    heapq.heapify(runs)
    shapes = []
    while runs and runs[0][0]:
        negative_length, start, is_arc = heapq.heappop(runs)
        stop = start - negative_length
        if shape := fit_run(fit_arc if is_arc else fit_line, start, stop):
            has_free_neighbour = free_mask[np.array([start - 1, stop]) % count].any()
            shapes.append(_trim_run(shape, spacing, tolerance * has_free_neighbour))
            free_mask[np.arange(start, stop) % count] = False
        else:  # a longer run took some of its points
            offset = int(free_mask[np.arange(start, stop) % count].argmax())
            heapq.heappush(runs, find_run(start + offset))
    return shapes
