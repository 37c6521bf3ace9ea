"""Derives nominal contours from a photo of a good part, undoing the blur and the parallax."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import scipy.ndimage

from planar_jax.gauging.extraction.objects import ObjectSet, extract_objects, get_polarities
from planar_jax.gauging.extraction.segmentation import CORNER_RECESSION
from planar_jax.gauging.optics import MeasurementImage
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy, dot
from planar_jax.geometry.shapes import Shape

_MIN_PART_DIAMETER_PX = 8.0
_MIN_HOLE_DIAMETER_PX = 2.0
_MAX_SHAPE_DISTANCE_PX = 8.0
_MIN_SMOOTHING_VERTICES = 0.8
_MIN_WALL_VERTICES = 0.5
_MIN_OBLIQUE_SINE = 0.25  # of the angle between an edge and the direction of parallax
_MIN_CORNER_TURN = math.radians(15)
_SIDE_VERTICES = 12  # on each side of a corner, from which its tangents are extrapolated
_MIN_PARABOLA_VERTICES = 8
_CORNER_NOISE_PX = 0.15
_CHORD_ERROR_PX = 0.06


def _sharpen_curve(points: np.ndarray, blur_vertices: float) -> np.ndarray:
    """Returns a closed curve with less noise, and without the shift of curves that blur causes."""
    sigma = max(blur_vertices, _MIN_SMOOTHING_VERTICES)
    once = scipy.ndimage.gaussian_filter1d(points, sigma, mode="wrap")
    twice = scipy.ndimage.gaussian_filter1d(once, sigma, mode="wrap")
    return once + (once - twice) * (1 + (blur_vertices / sigma) ** 2)


def _extrapolate_tangent(side: np.ndarray, target: complex) -> tuple[complex, complex]:
    """Returns a point and the unit direction of the curve through `side`, nearest to `target`."""
    axis = np.sign(side[-1] - side[0]) or 1
    local = (side - target) / axis
    degree = 2 if len(side) >= _MIN_PARABOLA_VERTICES else 1
    offset, slope = np.linalg.lstsq(np.vander(local.real, degree + 1, True), local.imag)[0][:2]
    return target + axis * 1j * offset, axis * np.sign(1 + 1j * slope)


def _reconstruct_corner(
    sides: tuple[np.ndarray, np.ndarray], rays: np.ndarray, blur: float, pixel_size: float
) -> complex | None:
    """Returns the intersection of `sides`, if a sharp corner explains the [vertex, height] rays."""
    (first_point, first_direction), (second_point, second_direction) = (
        _extrapolate_tangent(side, complex(rays.mean())) for side in sides
    )
    turn = float(np.angle(second_direction / first_direction))
    if not _MIN_CORNER_TURN < abs(turn) < math.pi - _MIN_CORNER_TURN:
        return None
    first_distances = dot(rays - first_point, -1j * first_direction)
    second_distances = dot(rays - second_point, -1j * second_direction)
    combine = np.maximum if turn > 0 else np.minimum
    distances = combine(first_distances, second_distances).min(axis=1)
    max_distance = CORNER_RECESSION * blur * math.sin(abs(turn) / 2)
    if np.abs(distances).max() > max_distance + _CORNER_NOISE_PX * pixel_size:
        return None
    length = dot(second_point - first_point, -1j * second_direction) / math.sin(turn)
    return complex(first_point + first_direction * length)


def _find_corner_indices(points: np.ndarray, reach: int) -> np.ndarray:
    """Returns the vertices at which the chords of `reach` vertices turn most."""
    turns = np.abs(
        np.angle((np.roll(points, -reach) - points) * np.conj(points - np.roll(points, reach)))
    )
    is_peak = turns == scipy.ndimage.maximum_filter1d(turns, 2 * reach + 1, mode="wrap")
    return np.flatnonzero(is_peak & (turns > _MIN_CORNER_TURN))


def _bridge_gaps(points: np.ndarray, tangents: np.ndarray, known_mask: np.ndarray) -> np.ndarray:
    """Returns a closed curve whose unknown [vertex] points lie on arcs between the known ones."""
    known, unknown = np.flatnonzero(known_mask), np.flatnonzero(~known_mask)
    positions = np.searchsorted(known, unknown)
    starts, ends = known[positions - 1], known[positions % len(known)]
    fractions = ((unknown - starts) % len(points)) / ((ends - starts) % len(points))
    chords = points[ends] - points[starts]
    turns = np.angle(tangents[ends] * tangents[starts].conj())
    bridged = points.copy()
    bulges = -2j * np.tan(turns / 4) * fractions * (1 - fractions)
    bridged[unknown] = points[starts] + chords * (fractions + bulges)
    return bridged


def _restore_contour(
    silhouette: np.ndarray, walls: np.ndarray, blur: float, pixel_size: float
) -> np.ndarray:
    """Returns the polygon of the prism that casts a [vertex] `silhouette`."""
    count = len(silhouette)
    spacing = np.abs(np.diff(silhouette)).mean()
    sharpened = _sharpen_curve(silhouette, blur / spacing)
    tangents = np.roll(sharpened, -1) - np.roll(sharpened, 1)
    is_on_top = dot(walls, -1j * tangents) < 0
    points = sharpened + walls * is_on_top
    # Where the silhouette changes faces it follows the wall, and is on neither face's contour.
    wall_vertices = np.abs(walls).max() / spacing

    def is_near_face_change(distance: float) -> np.ndarray:
        is_change = is_on_top != np.roll(is_on_top, 1)
        return scipy.ndimage.maximum_filter1d(is_change, 2 * round(distance) + 1, mode="wrap")

    known_mask = ~is_near_face_change(wall_vertices)
    if wall_vertices > _MIN_WALL_VERTICES and known_mask.mean() > 0.25:
        # One arc cannot bridge several changes, as in a notch, so edges between them are kept.
        run_count = 2 * round(wall_vertices) + 3
        is_long_gap = scipy.ndimage.grey_opening(~known_mask, run_count, mode="wrap")
        is_oblique = np.abs(dot(np.sign(walls), -1j * np.sign(tangents))) > _MIN_OBLIQUE_SINE
        known_mask |= is_long_gap & is_oblique & ~is_near_face_change(blur / spacing + 0.5)
        points = _bridge_gaps(points, tangents, known_mask)

    keep_mask = np.ones(count, bool)
    raw_points = silhouette + walls * is_on_top
    blur_reach = 2 * blur / spacing + 0.5
    max_reach = math.ceil(blur_reach + wall_vertices)
    corners = _find_corner_indices(silhouette, max_reach)
    reaches = np.where(is_near_face_change(max_reach)[corners], max_reach, math.ceil(blur_reach))
    side_counts = np.diff(corners, append=corners[:1] + count) - reaches - np.roll(reaches, -1) + 1
    side_counts = side_counts.clip(max=_SIDE_VERTICES)
    heights = np.linspace(0, 1, 4 * math.ceil(wall_vertices) + 1)
    for index, reach, before_count, after_count in zip(
        corners, reaches, np.roll(side_counts, 1), side_counts, strict=True
    ):
        if min(before_count, after_count) < 2:
            continue
        run = (index + np.arange(1 - reach, reach)) % count
        sides = (
            raw_points[(index - reach - np.arange(before_count)[::-1]) % count],
            raw_points[(index + reach + np.arange(after_count)) % count],
        )
        rays = silhouette[run, None] + walls[run, None] * heights
        corner = _reconstruct_corner(sides, rays, blur, pixel_size)
        if corner is not None:
            keep_mask[run] = False
            keep_mask[index] = True
            points[index] = corner
    origin = points[0]
    vertices_px = convert_to_xy((points[keep_mask] - origin) / pixel_size).astype(np.float32)
    simplified = cv2.approxPolyDP(vertices_px, _CHORD_ERROR_PX, True)[:, 0].astype(float)
    return origin + pixel_size * convert_to_complex(simplified)


def _select_contours(objects: ObjectSet, shapes: Sequence[Shape]) -> np.ndarray:
    """Returns the contour indices of the complete objects that have `shapes`, or of the largest."""
    edges = objects.edges
    pixel_size = objects.optics.pixel_size
    is_usable = np.isfinite(objects.noise_sigmas) & (objects.statuses == "ok")
    if not is_usable.any():
        return np.zeros(0, int)
    picked_ids = np.zeros(0, int)
    if shapes:
        points = np.array([shape.sample_points(3)[0] for shape in shapes])
        indices, distances, _ = edges.project_points(points)
        picked_ids = edges.contour_ids[indices[distances < _MAX_SHAPE_DISTANCE_PX * pixel_size]]
        object_indices = np.unique(objects.object_ids[picked_ids])
    else:
        object_indices = (edges.areas[objects.outer_indices] * is_usable).argmax(keepdims=True)
    if not is_usable[object_indices].all():
        return np.zeros(0, int)
    indices = objects.get_contour_indices(object_indices)
    is_real = (edges.diameters > _MIN_HOLE_DIAMETER_PX * pixel_size) & ~objects.reflection_mask
    is_real[picked_ids] = is_real[objects.outer_indices] = True
    return indices[is_real[indices]]


def trace_part_contours(shot: MeasurementImage, shapes: Sequence[Shape] = ()) -> list[np.ndarray]:
    """Returns the closed contours of the part that has `shapes`, or else of the largest part.

    The result is empty unless the whole part is in the calibrated area.
    """
    pixel_size = shot.optics.pixel_size
    alternatives = []
    for is_dark in get_polarities(shot.optics):
        objects = extract_objects(shot, is_dark, _MIN_PART_DIAMETER_PX * pixel_size)
        indices = _select_contours(objects, shapes)
        alternatives.append((objects.edges.areas[indices].max(initial=0), objects, indices))
    _, objects, indices = max(alternatives, key=lambda alternative: alternative[0])
    contours = []
    for vertices in map(objects.silhouette.get_vertex_indices, indices[:, None]):
        silhouette, walls = objects.silhouette.points[vertices], objects.walls[vertices]
        contours.append(
            _restore_contour(silhouette, walls, objects.blur_px * pixel_size, pixel_size)
        )
    return [contour for contour in contours if len(contour) >= 3]
