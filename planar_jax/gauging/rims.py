"""Tells the outline of a front-lit round part from its raised rim and from its shadow.

The outline is the outermost edge that is concentric with the clearest one. Its polarity may
alternate, since a bright rim meets a shadow on one side and brighter paper on the other.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import scipy.ndimage

from planar_jax.gauging.extraction.fitting import ShapeFit, fit_shape
from planar_jax.gauging.optics import MeasurementImage
from planar_jax.geometry.primitives import fit_circles_algebraically
from planar_jax.geometry.shapes import Circle

_ANGLE_COUNT = 72
_DIRECTIONS = np.exp(2j * np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT)
# Fractions of the radius.
_FACE_RADII = np.linspace(0.2, 0.8, 13)
_SURROUND_RADII = np.linspace(1.25, 1.5, 6)
_MAX_RIM_WIDTH = 0.22
_MAX_CENTRE_ERROR = 0.18  # of a circle that partly follows a shadow
_MAX_CENTRE_OFFSET = 0.3  # between the circles of one part
_MIN_FACE_CIRCLE_RADIUS = 0.55  # the core of a bimetallic coin has 0.7

_MIN_RADIUS_PX = 12.0
_MAX_RADIUS_CELLS = 100  # a cell is the resolution of the search, and at least a pixel
_SAMPLES_PER_CELL = 2
_MAX_RELATIVE_BLUR = 2.0  # of the fitted edge's; a softer edge is a shadow's
_SMOOTHING_CELLS = 0.7
_MAX_RINGING_CELLS = 5
_RIM_SIGMA_CELLS = 0.5  # a rounded corner and its contact shadow have no single edge
_MAX_WALL_CELLS = 3.5  # a band this narrow may be the part's wall or its contact shadow
# Fractions of the circumference. A shadow's outline is concentric for about a third of it.
_MIN_CLEAR_COVERAGE = 0.7
_MIN_OUTLINE_COVERAGE = 0.45
# Fractions of the brightness.
_MIN_RELIEF = 0.008
_MAX_SENSOR_NOISE = 0.015
_MAX_SILHOUETTE_LEVEL = 0.25
_BACKGROUND_TOLERANCE = 0.08
_MIN_OPEN_FRACTION = 0.25  # of a hole, the rest of which may be in shadow


class _Appearance(NamedTuple):
    """[angle, radius] grey levels inside a circle, just inside its edge, and around it."""

    face: np.ndarray
    margin: np.ndarray
    surround: np.ndarray

    @property
    def has_relief(self) -> bool:
        """Whether the face has more detail than its surroundings and the sensor's noise."""
        face_detail, surround_detail = (
            np.median(np.abs(np.diff(levels))) for levels in (self.face, self.surround)
        )
        noise = surround_detail or _MAX_SENSOR_NOISE  # a clipped background shows none
        min_detail = max(1.5 * noise, _MIN_RELIEF * np.median(self.surround))
        return bool(face_detail > min_detail)

    @property
    def is_silhouette(self) -> bool:
        is_dark = np.quantile(self.face, 0.1) < _MAX_SILHOUETTE_LEVEL * self.surround.max()
        return bool(is_dark) and not self.has_relief

    def shows_background(self, background: np.ndarray) -> bool:
        """Returns whether the levels of `background` reach the edge from inside, as in a hole."""
        low, high = np.quantile(background, [0.25, 0.75])
        tolerance = _BACKGROUND_TOLERANCE * max(high, self.surround.max() / 2)
        return all(
            np.mean((levels > low - tolerance) & (levels < high + tolerance)) > _MIN_OPEN_FRACTION
            for levels in (self.face, self.margin)
        )


def _get_circle(fit: ShapeFit) -> Circle:
    assert isinstance(fit.shape, Circle)
    return fit.shape


def _may_have_rim(shot: MeasurementImage, circle: Circle) -> bool:
    is_large = circle.diameter >= 2 * _MIN_RADIUS_PX * shot.optics.pixel_size
    return is_large and shot.optics.body.edges != "top"


def _sample_rings(shot: MeasurementImage, circle: Circle, radii: np.ndarray) -> np.ndarray:
    """Returns [angle, radius] grey levels at [radius] multiples of the circle's radius."""
    normals = _DIRECTIONS if shot.optics.body.is_dark else -_DIRECTIONS
    inner, outer = (
        shot.optics.project_edges(circle.position + radius * _DIRECTIONS, normals)[0]
        for radius in (0.4 * circle.diameter, 0.5 * circle.diameter)
    )
    pixels = (outer[:, None] + np.outer(outer - inner, (radii - 1) / 0.2)).astype(np.complex64)
    x, y = np.ascontiguousarray(pixels.real), np.ascontiguousarray(pixels.imag)
    return cv2.remap(shot.image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _sample_appearance(shot: MeasurementImage, circle: Circle) -> _Appearance:
    margin_radius = 1 - max(0.06, 8 * shot.optics.pixel_size / circle.diameter)
    levels = _sample_rings(shot, circle, np.r_[_FACE_RADII, margin_radius, _SURROUND_RADII])
    return _Appearance(*np.hsplit(levels, [len(_FACE_RADII), len(_FACE_RADII) + 1]))


def shows_relief(shot: MeasurementImage, circle: Circle) -> bool:
    """Returns whether `circle` encloses a front-lit face with relief, such as a coin's."""
    return _may_have_rim(shot, circle) and _sample_appearance(shot, circle).has_relief


def _detect_ringing(slopes: np.ndarray) -> np.ndarray:
    """Returns a mask of the [angle, radius] signed `slopes` that sharpening adds outside an edge.

    Ringing is weaker than its edge, has the opposite sign, and recurs on the edge's other side.
    """
    ringing_mask = np.zeros(slopes.shape, bool)
    for lag in range(_SAMPLES_PER_CELL, _MAX_RINGING_CELLS * _SAMPLES_PER_CELL):
        edge_products = -slopes * np.roll(slopes, lag, axis=1)
        recurs = slopes * np.roll(slopes, 2 * lag, axis=1) > slopes**2 / 3
        ringing_mask |= edge_products > np.where(recurs, 2, 4) * slopes**2
    return ringing_mask


def _detect_radial_edges(
    shot: MeasurementImage, circle: Circle, cell: float, blur_cells: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns [edge] points of either polarity near `circle`, and their weights from 0 to 1."""
    radius = circle.diameter / 2
    step = cell / _SAMPLES_PER_CELL
    radii = np.arange((1 - 1.3 * _MAX_RIM_WIDTH) * radius, (1 + 2 * _MAX_RIM_WIDTH) * radius, step)
    levels = _sample_rings(shot, circle, radii / radius)
    signed_slopes = scipy.ndimage.gaussian_filter1d(
        levels, _SMOOTHING_CELLS * _SAMPLES_PER_CELL, order=1
    )
    slopes = np.abs(signed_slopes)
    background_slope = np.median(slopes[:, radii > (1 + _MAX_RIM_WIDTH) * radius])
    min_slope = max(4 * background_slope, shot.min_contrast / (8 * _SAMPLES_PER_CELL))
    is_peak = slopes == scipy.ndimage.maximum_filter1d(slopes, 2 * _SAMPLES_PER_CELL + 1)
    # One cell to either side, a Gaussian peak falls by exp(-1 / (2 * variance)).
    max_variance = (
        _MAX_RELATIVE_BLUR * max(blur_cells, _SMOOTHING_CELLS)
    ) ** 2 + _SMOOTHING_CELLS**2
    flanks = np.roll(slopes, _SAMPLES_PER_CELL, axis=1) * np.roll(
        slopes, -_SAMPLES_PER_CELL, axis=1
    )
    is_sharp = flanks < slopes**2 * np.exp(-1 / max_variance)
    rows, columns = np.nonzero(
        is_peak & is_sharp & (slopes > min_slope) & ~_detect_ringing(signed_slopes)
    )
    weights = np.minimum(slopes[rows, columns] / (4 * min_slope), 1)
    return circle.position + _DIRECTIONS[rows] * radii[columns], weights


def _count_votes(
    points: np.ndarray, weights: np.ndarray, centres: np.ndarray, cell: float, max_radius: float
) -> np.ndarray:
    """Returns the [centre, radius sample] fraction of each circle that `points` cover."""
    sample_count = int(max_radius / cell * _SAMPLES_PER_CELL)
    bins = np.rint(np.abs(points - centres[:, None]) / cell * _SAMPLES_PER_CELL).astype(int)
    bins = np.minimum(bins, sample_count) + (sample_count + 1) * np.arange(len(centres))[:, None]
    votes = np.bincount(
        bins.ravel(), np.tile(weights, len(centres)), len(centres) * (sample_count + 1)
    )
    votes = votes.reshape(len(centres), -1)[:, :-1]
    return scipy.ndimage.convolve1d(votes, np.ones(3)) / _ANGLE_COUNT


def _make_centre_grid(centre: complex, cell: float, half_count: int) -> np.ndarray:
    offsets = cell * np.arange(-half_count, half_count + 1)
    return centre + np.add.outer(offsets, 1j * offsets).ravel()


def _find_outline(
    shot: MeasurementImage, circle: Circle, cell: float, blur_cells: float
) -> tuple[Circle, float] | None:
    """Returns the outline near `circle` by a Hough transform, or None if no circle is clear.

    The second value is the standard deviation of its radius, in cells.
    """
    radius = circle.diameter / 2
    max_radius = (1 + _MAX_RIM_WIDTH) * radius + cell
    points, weights = _detect_radial_edges(shot, circle, cell, blur_cells)
    centres = _make_centre_grid(circle.position, cell, round(_MAX_CENTRE_ERROR * radius / cell))
    centre = centres[_count_votes(points, weights, centres, cell, max_radius).max(axis=1).argmax()]
    # Parallax displaces the outline slightly.
    centres = _make_centre_grid(centre, cell / 2, 2)
    coverages = _count_votes(points, np.ones(len(points)), centres, cell, max_radius)
    if coverages.max() < _MIN_CLEAR_COVERAGE:
        return None
    last = np.flatnonzero(coverages.max(axis=0) >= _MIN_OUTLINE_COVERAGE)[-1]
    first = last - 3 * _SAMPLES_PER_CELL // 2
    centre_index, offset = np.divmod(coverages[:, first : last + 1].argmax(), last + 1 - first)
    residuals = np.abs(points - centres[centre_index]) - (first + offset) * cell / _SAMPLES_PER_CELL
    centre, outline_radius = fit_circles_algebraically(points[np.abs(residuals) < cell])
    wall = coverages[
        :,
        first + offset - round(_MAX_WALL_CELLS * _SAMPLES_PER_CELL) : first
        + offset
        - _SAMPLES_PER_CELL,
    ]
    sigma_cells = _MAX_WALL_CELLS / 3 if wall.max() >= _MIN_CLEAR_COVERAGE else _RIM_SIGMA_CELLS
    return Circle(complex(centre), 2 * float(outline_radius), shot.optics.body.is_dark), sigma_cells


def _add_edge_sigma(fit: ShapeFit, sigma_px: float) -> ShapeFit:
    errors = np.column_stack([fit.independent_errors, sigma_px * fit.edge_bias_jacobian])
    return dataclasses.replace(fit, independent_errors=errors)


def _compute_wall_correction(shot: MeasurementImage, circle: Circle) -> np.ndarray:
    """Returns the [parameter] part of `circle` that is its allowance for a lit wall."""
    body = shot.optics.body
    if body.edges or not body.height_mm:
        return np.zeros(3)
    optics = dataclasses.replace(shot.optics, body=dataclasses.replace(body, edges="dark"))
    search_range = 3 * optics.pixel_size + body.height_mm / 4
    silhouette = _get_circle(
        fit_shape(dataclasses.replace(shot, optics=optics), circle, search_range)
    )
    offset = circle.position - silhouette.position
    return np.array([offset.real, offset.imag, circle.diameter - silhouette.diameter])


def _move_to_outline(shot: MeasurementImage, fit: ShapeFit, has_relief: bool) -> ShapeFit:
    """Returns `fit` if it is the part's outline, or else the outline with the errors of `fit`."""
    circle = _get_circle(fit)
    pixel_size = shot.optics.pixel_size
    cell = max(pixel_size, circle.diameter / 2 / _MAX_RADIUS_CELLS)
    result = _find_outline(shot, circle, cell, fit.blur_px * pixel_size / cell)
    if result is None:
        # The fit may follow a shadow, which a photo lit from the front cannot tell from the part.
        sigma_px = np.hypot(2 * fit.roughness, _RIM_SIGMA_CELLS * cell) / pixel_size
        return _add_edge_sigma(fit, sigma_px) if has_relief else fit
    outline, sigma_cells = result
    outline = outline.apply_step(_compute_wall_correction(shot, circle))
    uncertain_fit = _add_edge_sigma(fit, sigma_cells * cell / pixel_size)
    if not has_relief and outline.diameter < circle.diameter + 2 * cell:
        return fit
    if np.abs(outline.compute_signed_distances(circle.sample_points(16))).max() < cell:
        return uncertain_fit
    assert fit.edge
    return dataclasses.replace(
        uncertain_fit,
        shape=outline,
        measure_form=None,
        edge=fit.edge._replace(is_complete=False),
    )


def move_to_outlines(shot: MeasurementImage, fits: list[ShapeFit]) -> list[ShapeFit]:
    """Returns the `fits` of one shape at several poses; a front-lit disc's at its outline."""
    circle = next((fit.shape for fit in fits if fit.status == "ok"), None)
    if not (isinstance(circle, Circle) and circle.is_closed and _may_have_rim(shot, circle)):
        return fits
    if circle.dark_inside != shot.optics.body.is_dark:
        return fits
    appearance = _sample_appearance(shot, circle)
    if appearance.is_silhouette:
        return fits
    return [
        _move_to_outline(shot, fit, appearance.has_relief) if fit.status == "ok" else fit
        for fit in fits
    ]


def is_on_rim(shot: MeasurementImage, fit: ShapeFit, points: np.ndarray) -> bool:
    """Returns whether the closed curve `points` mostly follows a front-lit disc's rim or shadow."""
    circle = _get_circle(fit)
    distances = np.abs(circle.compute_signed_distances(points))
    is_near = np.median(distances) < _MAX_RIM_WIDTH * circle.diameter / 2
    if not (is_near and np.ptp(points.real) > _MIN_FACE_CIRCLE_RADIUS * circle.diameter):
        return False
    return shows_relief(shot, circle)


def _are_of_one_part(first: Circle, second: Circle) -> bool:
    smaller, larger = sorted([first.diameter, second.diameter])
    is_centred = abs(first.position - second.position) < _MAX_CENTRE_OFFSET * larger / 2
    return is_centred and smaller > _MIN_FACE_CIRCLE_RADIUS * larger


def _compute_priority(fit: ShapeFit) -> float:
    """Ranks larger circles first, but a measured rim before its unmeasured outline."""
    return fit.shape.length * (1 if fit.status == "ok" else 1 / (1 + _MAX_RIM_WIDTH))


def select_outlines(shot: MeasurementImage, fits: Sequence[ShapeFit]) -> list[ShapeFit]:
    """Returns the circle `fits`, with one outline in place of a front-lit part's circles.

    A circle inside that outline remains if the background shows through it.
    """
    body = shot.optics.body
    selected = []
    parts: list[tuple[Circle, _Appearance]] = []
    for fit in sorted(fits, key=_compute_priority, reverse=True):
        circle = _get_circle(fit)
        if not _may_have_rim(shot, circle) or fit.status.startswith("outside"):
            selected.append(fit)
            continue
        appearance = _sample_appearance(shot, circle)
        owner = next((part for outline, part in parts if _are_of_one_part(outline, circle)), None)
        is_solid = circle.dark_inside == body.is_dark
        if owner:
            if not appearance.has_relief and appearance.shows_background(owner.surround):
                selected.append(fit)
        elif appearance.has_relief or (is_solid and not appearance.is_silhouette):
            is_ok = fit.status == "ok"
            selected.append(_move_to_outline(shot, fit, appearance.has_relief) if is_ok else fit)
            parts.append((_get_circle(selected[-1]), appearance))
        else:
            selected.append(fit)
    return selected
