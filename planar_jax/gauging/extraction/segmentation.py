"""Separates parts from the background, and traces their closed contours to a fraction of a pixel.

Coverage is an 8-bit image of the fraction of each pixel that a part covers, from 0 to 255.
"""

import itertools
import math
from typing import NamedTuple

import cv2
import numpy as np

from planar_jax.geometry.complex_points import convert_to_complex
from planar_jax.geometry.contours import Contours, concatenate_ranges

# A sharp corner's contour recedes from its sides by up to this many sigmas, times sin(turn / 2).
CORNER_RECESSION = 0.85
HALF_COVERAGE = 127.5
_CELLS_PER_SIDE = 80  # of the grid on which the two grey levels are estimated
_LOCAL_WINDOW_CELLS = 9
_MIN_LOCAL_CONTRAST = 0.3  # of the contrast to the darkest level
_LEVEL_MARGIN = 0.25  # of the contrast, within which a cell is fully dark or fully bright
_MAX_UNSMOOTHED_NOISE = 0.02  # of the contrast
_MIN_CORNER_TURN = math.radians(40)
_NEIGHBOUR_STEPS = np.array([1, 1j, -1, -1j])


class Coverage(NamedTuple):
    image: np.ndarray  # [height, width] uint8
    smoothing_px: float  # the sigma of the Gaussian filter that was applied against noise
    noise: float  # the standard deviation that remains, as a fraction of the contrast


class TracedContours(NamedTuple):
    """Contours in pixels. An object is an outer contour, which its holes follow."""

    contours: Contours
    object_ids: np.ndarray  # [contour] non-decreasing
    parent_ids: np.ndarray  # [object] the object in whose hole it lies, or -1


def make_kernel(size: int) -> np.ndarray:
    return np.ones((size, size), np.uint8)


def _find_corner_objects(dark_mask: np.ndarray, bright_mask: np.ndarray) -> np.ndarray:
    """Returns a mask of the cells of `dark_mask` that are objects, not surroundings.

    The area inside a frame or a vignette is convex, and neither darkens just one corner. All masks
    are [height, width] uint8.
    """
    if not dark_mask.any():
        return dark_mask
    hull = cv2.convexHull(cv2.findNonZero(bright_mask))
    hull_mask = cv2.erode(cv2.fillConvexPoly(np.zeros_like(dark_mask), hull, [1]), make_kernel(3))
    intrusion_mask = dark_mask & hull_mask
    margin_kernel = make_kernel(5)  # covers the cells that an object's edge crosses
    object_mask = np.minimum(cv2.dilate(intrusion_mask, margin_kernel), hull_mask)
    label_count, labels, boxes, _ = cv2.connectedComponentsWithStats(dark_mask)
    for label in range(1, label_count):
        region_mask = labels == label
        spans_image = (boxes[label, 2:4] == dark_mask.shape[::-1]).any()
        if not spans_image and (label_count == 2 or intrusion_mask[region_mask].any()):
            object_mask |= cv2.dilate(region_mask.view(np.uint8), margin_kernel)
    return object_mask


def _estimate_grey_levels(half_size_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns coarse maps of the bright background's level and of the dark parts' level."""
    cell_px = max(min(half_size_image.shape) // _CELLS_PER_SIDE, 1)
    height, width = np.array(half_size_image.shape) // cell_px
    cropped = half_size_image[: height * cell_px, : width * cell_px]
    means = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
    minima = cv2.erode(cropped, make_kernel(cell_px))[
        cell_px // 2 :: cell_px, cell_px // 2 :: cell_px
    ]
    # A closing fills in the parts, but preserves vignetting and a dark frame around the light.
    margin = min(height, width) // 2
    window = make_kernel(2 * margin + 1)
    padded = np.pad(means, margin, mode="edge")
    background = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, window)[margin:-margin, margin:-margin]
    darkest = cv2.erode(minima, make_kernel(4 * margin + 1))
    # The padding extends a part in a corner, so the closing preserves that too.
    level_margin = _LEVEL_MARGIN * (background.max() - means.min())
    dark_mask = background < means.min() + level_margin
    bright_mask = background >= background.max() - level_margin
    corner_mask = _find_corner_objects(dark_mask.view(np.uint8), bright_mask.view(np.uint8))
    background[corner_mask > 0] = np.median(background[bright_mask])
    background = cv2.erode(background, make_kernel(3))  # or interpolation would outline the frame
    # A part has its own level, but a speck or a smudge is compared with the darkest object.
    local_window = make_kernel(_LOCAL_WINDOW_CELLS)
    has_object = background - means > _MIN_LOCAL_CONTRAST * (background - darkest)
    is_near_object = cv2.dilate(has_object.astype(np.uint8), local_window) > 0
    return background, np.where(is_near_object, cv2.erode(minima, local_window), darkest)


def compute_coverage(image: np.ndarray, is_dark: bool, min_contrast: float) -> Coverage:
    """Returns the coverage of a [height, width] float32 `image`, corrected for uneven light."""
    if not is_dark:
        image = 1 - image
    height, width = image.shape
    half_size_image = cv2.resize(image, (width // 2, height // 2), interpolation=cv2.INTER_LINEAR)
    background, foreground = _estimate_grey_levels(half_size_image)
    contrast = np.maximum(background - foreground, 2 * min_contrast)
    stride = max(min(height, width) // 64, 1)
    differences = image[::stride, 2::stride] - image[::stride, :-2:stride]
    noise = float(np.quantile(np.abs(differences), 0.68) / math.sqrt(2) / contrast.max())
    smoothing_px = 0.0
    if noise > _MAX_UNSMOOTHED_NOISE:
        smoothing_px = float(np.clip(noise / _MAX_UNSMOOTHED_NOISE / 3, 0.6, 2))
        image = cv2.GaussianBlur(image, (0, 0), smoothing_px)
        noise /= 2 * math.sqrt(math.pi) * smoothing_px
    # One band of rows for each row of cells stays in the cache, and needs no full-size map.
    coverage = np.empty((height, width), np.uint8)
    band_count = len(background)
    band_backgrounds = cv2.resize(background, (width, band_count))
    band_gains = cv2.resize(255 / contrast, (width, band_count))
    bounds = np.linspace(0, height, band_count + 1).astype(int)
    for (top, bottom), level, gain in zip(
        itertools.pairwise(bounds), band_backgrounds, band_gains, strict=True
    ):
        band = level - image[top:bottom]
        band *= gain
        cv2.threshold(band, 0, 0, cv2.THRESH_TOZERO, band)
        cv2.convertScaleAbs(band, coverage[top:bottom])
    return Coverage(coverage, smoothing_px, noise)


def _interpolate_crossings(coverage: np.ndarray, boundary: Contours) -> Contours:
    """Returns the positions of half coverage between the `boundary` pixels and their neighbours."""
    # Directions count eighths of a turn. The contour passes each outside 4-neighbour that lies
    # between the direction back to the previous pixel and the direction on to the next.
    outgoing = np.rint(np.angle(boundary.steps) * 4 / np.pi).astype(int)
    backward = outgoing[boundary.previous_indices] + 4
    first_sides = backward // 2 + 1
    side_counts = (backward + (outgoing - backward - 1) % 8) // 2 + 1 - first_sides
    side_counts[boundary.steps == 0] = 4
    # One crossing for each pixel is enough, except at a corner.
    before, after = (boundary.points[boundary.shift_indices(step)] for step in (-2, 2))
    turns = np.angle((after - boundary.points) * np.conj(boundary.points - before))
    is_straight = (np.abs(turns) < _MIN_CORNER_TURN) & (np.abs(after - before) > 2)
    side_counts = np.where(is_straight, side_counts.clip(max=1), side_counts)
    pixels = np.repeat(boundary.points, side_counts)
    steps = _NEIGHBOUR_STEPS[concatenate_ranges(first_sides, side_counts) % 4]
    inside_levels, outside_levels = (
        coverage[points.imag.astype(int), points.real.astype(int)].astype(float)
        for points in (pixels, pixels + steps)
    )
    fractions = (inside_levels - HALF_COVERAGE) / np.maximum(inside_levels - outside_levels, 1)
    crossings = pixels + steps * fractions.clip(0, 1)
    return Contours(crossings, boundary.sum_by_contour(side_counts))


def trace_contours(coverage: np.ndarray) -> TracedContours:
    """Returns the contours at half of the [height, width] uint8 `coverage`."""
    padded = cv2.copyMakeBorder(coverage, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    mask = cv2.threshold(padded, HALF_COVERAGE, 1, cv2.THRESH_BINARY)[1]
    polygons, hierarchy = cv2.findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_NONE)
    if not polygons:
        return TracedContours(Contours.from_polygons([]), np.zeros(0, int), np.zeros(0, int))
    parents = hierarchy[0, :, 3]
    is_hole = np.zeros(len(parents), bool)
    for index in np.flatnonzero(parents >= 0):  # a parent precedes its children
        is_hole[index] = not is_hole[parents[index]]
    object_numbers = np.cumsum(~is_hole) - 1
    object_ids = np.where(is_hole, object_numbers[parents], object_numbers)
    order = np.argsort(object_ids, kind="stable")
    pixels = np.concatenate([polygons[index][::-1, 0] for index in order])
    boundary = Contours(convert_to_complex(pixels), np.array(list(map(len, polygons)))[order])
    crossings = _interpolate_crossings(padded, boundary)
    contours = Contours(crossings.points - (1 + 1j), crossings.counts)
    parent_ids = np.where(parents >= 0, object_ids[parents], -1)[~is_hole]
    return TracedContours(contours, object_ids[order], parent_ids)


def render_blurred_contours(contours: Contours, pixel_size: float, blur_px: float) -> Contours:
    """Returns `contours` as `trace_contours` finds them in an image with a blur of `blur_px`.

    The sides of `contours` must not be longer than `pixel_size`.
    """
    margin = (4 * blur_px + 2) * pixel_size
    origin = complex(contours.points.real.min() - margin, contours.points.imag.min() - margin)
    pixels = (contours.points - origin) / pixel_size
    shape = [math.ceil(axis.max() + margin / pixel_size) for axis in (pixels.imag, pixels.real)]
    vertices = np.rint(np.column_stack([pixels.real, pixels.imag])).astype(np.int32)
    polygons = np.split(vertices, contours.starts[1:])
    coverage = cv2.fillPoly(np.zeros(shape, np.uint8), polygons, [255]).astype(np.float32)
    band = cv2.polylines(np.zeros(shape, np.uint8), polygons, True, [1])
    rows, columns = np.nonzero(cv2.dilate(band, make_kernel(3)))
    distances = contours.project_points(origin + pixel_size * (columns + 1j * rows)).distances
    coverage[rows, columns] = 255 * (0.5 - distances / pixel_size).clip(0, 1)
    # The coverage above already includes the pixel's aperture, whose variance is 1/12.
    blurred = cv2.GaussianBlur(coverage, (0, 0), math.sqrt(max(blur_px**2 - 1 / 12, 0.01)))
    traced = trace_contours(cv2.convertScaleAbs(blurred)).contours
    return Contours(origin + pixel_size * traced.points, traced.counts)
