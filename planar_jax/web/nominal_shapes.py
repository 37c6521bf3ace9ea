"""Fits shapes to a plan's nominal contours, so that no photo's errors enter the plan."""

import dataclasses
import functools

import numpy as np

from planar_jax.gauging.optics import Body, Optics
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.contours import Contours
from planar_jax.geometry.shapes import Circle, Corner, Curve, Line, Point, Shape

_SAMPLE_COUNT = 64
_ITERATION_COUNT = 3
_MIN_SEARCH_RANGE_PX = 8.0
_SEARCH_RANGE_FRACTION = 0.05  # of the part's radius
_MAX_RESIDUAL_PX = 1.5
_MIN_NORMAL_COSINE = 0.9
_MIN_CIRCLE_VERTICES = 8
_MAX_TIP_FACTOR = 4.0  # a tip of 15 degrees moves this many times as far as its side


@functools.lru_cache(2)
def _subdivide_contours(profile: Profile, pixel_size: float) -> tuple[Contours, np.ndarray]:
    return profile.polygons.subdivide(pixel_size)


def _fit_to_points(shape: Shape, points: np.ndarray) -> Shape:
    """Returns `shape` after one least-squares step towards the [point] `points`."""
    jacobian, distances = shape.compute_jacobian(points), shape.compute_signed_distances(points)
    return shape.apply_step(np.linalg.lstsq(jacobian, distances)[0])


def fit_to_contours(shape: Shape, profile: Profile, pixel_size: float) -> Shape | None:
    """Returns `shape` moved onto the nominal edge near it, or None if there is no such edge."""
    contours, sides = _subdivide_contours(profile, pixel_size)
    search_range = max(_MIN_SEARCH_RANGE_PX * pixel_size, _SEARCH_RANGE_FRACTION * profile.radius)
    for _ in range(_ITERATION_COUNT):
        points = shape.sample_points(_SAMPLE_COUNT)
        indices, distances, normals = contours.project_points(points)
        normals = np.sign(normals)
        cosine = np.median(np.abs(dot(shape.compute_normals(points), normals)))
        if np.median(np.abs(distances)) > search_range or cosine < _MIN_NORMAL_COSINE:
            return None
        targets = points - distances * normals
        shape = _fit_to_points(shape, targets)
    max_residual = _MAX_RESIDUAL_PX * pixel_size
    if np.abs(shape.compute_signed_distances(targets)).max() > max_residual:
        return None
    if isinstance(shape, Circle):
        # A polygon's chords lie inside its circle, and its vertices on it.
        vertices = profile.polygons.points[np.unique(sides[indices])[1:]]
        vertices = vertices[np.abs(shape.compute_signed_distances(vertices)) < max_residual / 4]
        if len(vertices) >= _MIN_CIRCLE_VERTICES:
            return _fit_to_points(shape, vertices)
    return shape


def measure_distance(point: complex, profile: Profile, pixel_size: float) -> float:
    """Returns the distance from `point` to the nearest nominal contour, to within a pixel."""
    contours, _ = _subdivide_contours(profile, pixel_size)
    return float(np.abs(contours.points - point).min())


def is_within_material(shape: Shape, profile: Profile, pixel_size: float) -> bool:
    contours, _ = _subdivide_contours(profile, pixel_size)
    return bool(contours.project_points(shape.sample_points(_SAMPLE_COUNT)).distances.max() < 0)


def convert_shape(shape: Shape, optics: Optics, body: Body) -> Shape:
    """Returns the shape that `body` has at the pixels where `optics` sees `shape`."""
    if isinstance(shape, Corner):
        first, second = (convert_shape(line, optics, body) for line in (shape.first, shape.second))
        assert isinstance(first, Line) and isinstance(second, Line)
        return Corner(first, second)
    if isinstance(shape, Curve):
        vertices = optics.convert_edges(shape.vertices, shape.compute_normals(shape.vertices), body)
        if shape.is_closed:
            vertices[-1] = vertices[0]
        return dataclasses.replace(shape, vertices=vertices)
    points = shape.sample_points(_SAMPLE_COUNT)
    targets = optics.convert_edges(points, shape.compute_normals(points), body)
    return _fit_to_points(shape, targets)


def convert_contours(
    profile: Profile, is_dark: bool, optics: Optics, body: Body
) -> list[np.ndarray]:
    """Returns what `convert_shape` does for each contour of `profile`, with the same vertices."""
    polygons = profile.polygons
    outgoing = np.sign(polygons.steps)
    incoming = outgoing[polygons.previous_indices]
    normal_factor = -1j if is_dark else 1j
    on_incoming, on_outgoing = (
        optics.convert_edges(polygons.points, normal_factor * directions, body)
        for directions in (incoming, outgoing)
    )
    # Where the silhouette changes faces, the two sides move apart, and meet at a new vertex.
    gaps = on_outgoing - on_incoming
    sines = dot(incoming, 1j * outgoing)
    lengths = dot(gaps, 1j * outgoing) / np.where(sines == 0, 1, sines)
    max_lengths = _MAX_TIP_FACTOR * np.abs(gaps)
    vertices = on_incoming + incoming * lengths.clip(-max_lengths, max_lengths)
    return dataclasses.replace(polygons, points=vertices).split_polygons()


def _reverse_line(line: Line) -> Line:
    return dataclasses.replace(line, start=line.end, end=line.start)


def reverse_polarity(shape: Shape) -> Shape:
    """Returns `shape` with its dark and bright sides exchanged."""
    match shape:
        case Line():
            return _reverse_line(shape)
        case Corner():
            return Corner(_reverse_line(shape.first), _reverse_line(shape.second))
        case Circle():
            return dataclasses.replace(shape, dark_inside=not shape.dark_inside)
        case Curve():
            return dataclasses.replace(shape, vertices=shape.vertices[::-1])
        case Point():
            return dataclasses.replace(shape, normal=-shape.normal)
