"""Estimates light directions from photos of a mirror ball, assuming an orthographic camera.

Pixel positions are complex numbers x + iy. A circle is a [3] array of x, y and radius.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import scipy.ndimage
import scipy.optimize

from diss_jax.photometry import captures
from diss_jax.photometry.lights import check_light_count, check_lights
from metrology_core.errors import InputError
from metrology_core.images import convert_to_grey, convert_to_unit_range

_SEARCH_SIZE_PX = 256  # the longer side of the image in which the circle is searched for
_MIN_RADIUS_PX = 7  # in that image
_MAX_HIGHLIGHT_OFFSET = 0.72  # in radii; the light is then at 90 degrees to the camera
_MIN_CIRCLE_SCORE = 0.3  # as a fraction of the circumference
_MIN_HIGHLIGHT_CONTRAST = 0.15  # as a fraction of the first photo's maximum
_MIN_DISC_OVERLAP = 0.95  # of a mask with the disc of its area; a square has 0.91
_MAX_MEDIAN_PHOTOS = 15
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(360) / 360)


class MirrorBall(NamedTuple):
    """A detected ball, and the light directions that follow from it."""

    centre_px: complex
    radius_px: float
    highlights_px: np.ndarray  # [light] complex
    lights: np.ndarray  # [light, 3] unit vectors
    background: np.ndarray  # [height, width] logarithm of the median photo, from 0 to 1


def _locate_highlight(photo: np.ndarray) -> complex:
    """Returns the centroid of the largest blob above 70% of the maximum; NaN if there is none."""
    smoothed = cv2.GaussianBlur(photo, (0, 0), 0.8)
    excess = np.maximum(smoothed - 0.7 * smoothed.max(), 0)
    components: np.ndarray = cv2.connectedComponents((excess > 0).astype(np.uint8))[1]
    largest_component = np.bincount(components.ravel(), excess.ravel()).argmax()
    moments = cv2.moments(excess * (components == largest_component))
    return complex(moments["m10"], moments["m01"]) / (moments["m00"] or np.nan)


def _compute_gradient(image: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the downscaled image's complex gradient, saturating at length 1, and the scale."""
    scale = min(_SEARCH_SIZE_PX / max(image.shape), 1)
    downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    gradient_x = scipy.ndimage.gaussian_filter(downscaled, 1.0, (0, 1))
    gradient_y = scipy.ndimage.gaussian_filter(downscaled, 1.0, (1, 0))
    magnitude = np.hypot(gradient_x, gradient_y)
    noise_floor = 3 * np.median(magnitude) + 0.01 * magnitude.max() + 1e-9
    return (gradient_x + 1j * gradient_y) / np.hypot(magnitude, noise_floor), scale


def _compute_edge_fraction(gradient: np.ndarray, circle: np.ndarray) -> float:
    """Returns the fraction of the circumference with a radial gradient, of either polarity."""
    points = complex(*circle[:2]) + circle[2] * _UNIT_CIRCLE
    samples = scipy.ndimage.map_coordinates(gradient, [points.imag, points.real], order=1)
    return float(((samples / _UNIT_CIRCLE) ** 2).real.mean())


def _score_circle(gradient: np.ndarray, circle: np.ndarray) -> float:
    """Returns the circle's edge fraction, minus that of its concentric neighbours.

    Glare has a radial gradient on every circle around it, and a ball on only one.
    """
    neighbour_fractions = (
        _compute_edge_fraction(gradient, circle + np.array([0, 0, step])) for step in (-4, 4)
    )
    return _compute_edge_fraction(gradient, circle) - max(sum(neighbour_fractions) / 2, 0)


def _search_circle(gradient: np.ndarray, highlights: np.ndarray) -> np.ndarray:
    """Returns the best-scoring circle around all highlights, among each radius's Hough peak."""
    y, x = np.nonzero(np.abs(gradient) > 0.5)
    height, width = gradient.shape
    positions = np.arange(width) + 1j * np.arange(height)[:, None]
    max_distances = np.max([np.abs(positions - highlight) for highlight in highlights], axis=0)
    limits = ((-0.5, height - 0.5), (-0.5, width - 0.5))
    circles = []
    for radius in np.geomspace(_MIN_RADIUS_PX, 0.6 * max(height, width), 110):
        centres = (x + 1j * y + radius * np.sign(gradient[y, x]) * np.array([[1], [-1]])).ravel()
        counts = np.histogram2d(centres.imag, centres.real, (height, width), limits)[0]
        votes = cv2.GaussianBlur(counts, (0, 0), 0.7 + 0.02 * radius)
        votes *= max_distances < _MAX_HIGHLIGHT_OFFSET * radius
        if votes.any():
            row, column = np.divmod(votes.argmax(), width)
            circles.append(np.array([column, row, radius]))
    return max(circles, key=lambda circle: _score_circle(gradient, circle), default=np.ones(3))


def _refine_circle(image: np.ndarray, circle: np.ndarray, search_range_px: float) -> np.ndarray:
    """Returns the circle fitted to the distinct gradient peaks of radial profiles near `circle`."""
    offsets_px = np.linspace(-search_range_px, search_range_px, 41)
    smoothed = cv2.GaussianBlur(image, (0, 0), search_range_px / 5)
    positions = complex(*circle[:2]) + (circle[2] + offsets_px) * _UNIT_CIRCLE[:, None]
    profiles = scipy.ndimage.map_coordinates(
        smoothed, [positions.imag, positions.real], order=1, mode="nearest"
    )
    derivatives = np.abs(np.gradient(profiles, axis=1))
    peaks = derivatives.max(axis=1)
    peak_indices = derivatives.argmax(axis=1)
    is_interior = peak_indices % (len(offsets_px) - 1) > 0
    inlier_mask = (peaks > np.percentile(peaks, 80) / 3) & is_interior
    edge_points = positions[inlier_mask, peak_indices[inlier_mask]]

    def compute_residuals(candidate: np.ndarray) -> np.ndarray:
        return np.abs(edge_points - complex(*candidate[:2])) - candidate[2]

    return scipy.optimize.least_squares(
        compute_residuals, circle, loss="cauchy", f_scale=search_range_px / 10
    ).x


def _detect_ball(
    image: np.ndarray, highlights_px: np.ndarray, directory: Path
) -> tuple[complex, float]:
    """Returns the ball's centre and radius, in pixels."""
    gradient, scale = _compute_gradient(image)
    circle = _search_circle(gradient, (highlights_px + (0.5 + 0.5j)) * scale - (0.5 + 0.5j))
    if not _score_circle(gradient, circle) > _MIN_CIRCLE_SCORE:
        hint = "Put something bright behind the ball, or give --mask with the ball drawn white"
        raise InputError(directory, "no ball was found around the highlights", hint)
    circle = (circle + np.array([0.5, 0.5, 0])) / scale - [0.5, 0.5, 0]
    for _ in range(2):
        circle = _refine_circle(image, circle, 3 / scale)
    return complex(*circle[:2]), float(circle[2])


def _compute_light_directions(
    highlights_px: np.ndarray, centre_px: complex, radius_px: float
) -> np.ndarray:
    """Returns [light, 3] directions: the viewing ray reflected about each highlight's normal."""
    normal_xy = np.conj(highlights_px - centre_px) / radius_px
    normal_z = np.sqrt(np.maximum(1 - np.abs(normal_xy) ** 2, 0))
    normals = np.column_stack([normal_xy.real, normal_xy.imag, normal_z])
    return 2 * normals[:, 2:] * normals - [0, 0, 1]


def find_lights(files: Sequence[Path], mask: Path | None = None) -> MirrorBall:
    """Returns the ball and the light directions.

    Args:
        files: One photo per light.
        mask: An image in which the ball is white. Without it, the ball is detected.
    """
    directory = files[0].parent
    check_light_count(directory, len(files))
    photos = [
        convert_to_unit_range(convert_to_grey(photo)) for photo in captures.read_photos(files)
    ]
    # A highlight is in one photo, whereas other reflections are in most, and so in the median.
    median = np.median(photos[:: math.ceil(len(photos) / _MAX_MEDIAN_PHOTOS)], axis=0)
    if mask:
        search_mask = captures.Mask.read_file(mask).get_matching_array(median)
    else:
        search_mask = np.ones(median.shape, bool)
    highlights_px = np.array(
        [_locate_highlight((photo - median) * search_mask) for photo in photos]
    )
    min_contrast = _MIN_HIGHLIGHT_CONTRAST * photos[0].max()
    for path, photo, pixel in zip(files, photos, highlights_px, strict=True):
        if np.isnan(pixel) or (photo - median)[round(pixel.imag), round(pixel.real)] < min_contrast:
            hint = "Photograph a mirror ball, with one light on for each photo"
            raise InputError(path, "the photo shows no highlight that the others lack", hint)
    background = np.log(median + 0.5 * np.median(median) + 0.002 * max(map(np.max, photos)))
    if mask:
        y, x = np.nonzero(search_mask)
        centre_px = complex(x.mean(), y.mean())
        radius_px = float(np.sqrt(len(x) / np.pi))
        if (np.abs(x + 1j * y - centre_px) <= radius_px).mean() < _MIN_DISC_OVERLAP:
            raise InputError(mask, "the mask is not a disc", "Draw only the ball, white on black")
    else:
        centre_px, radius_px = _detect_ball(background, highlights_px, directory)
    lights = _compute_light_directions(highlights_px, centre_px, radius_px)
    check_lights(directory, lights)
    cv2.normalize(background, background, 0, 1, cv2.NORM_MINMAX)
    return MirrorBall(centre_px, radius_px, highlights_px, lights, background)
