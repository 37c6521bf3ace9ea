"""Finds the objects that are lit from the front, and closes their outlines against reflections."""

from collections.abc import Iterator

import cv2
import numpy as np

from planar_jax.gauging.extraction.segmentation import HALF_COVERAGE, Coverage, make_kernel
from planar_jax.geometry.contours import Contours

# Fractions of the contrast.
_MIN_MATERIAL_COVERAGE = 0.15
_MAX_GREY_COVERAGE = 0.85
_MIN_SHARP_STEP = 0.12  # over 2 px
_RELIEF_RANGE = (0.04, 0.4)  # of a local peak of brightness; a higher one may be a hole
_RELIEF_NOISE_SIGMAS = 2.5  # of one pixel; smoothing leaves about a quarter of it

_SAMPLE_STRIDE_PX = 4
_MIN_GREY_FRACTION = 0.01
_MIN_PEAK_COUNT = 10
_MAX_AREA_PER_PEAK_PX = 800
_FLANK_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
_MIN_HOLE_FRACTION = 0.1  # of the object's diameter
_MIN_HOLE_COMPACTNESS = 0.55  # 1 for a circle


def _select_material(image: np.ndarray) -> np.ndarray:
    return cv2.threshold(image, 255 * _MIN_MATERIAL_COVERAGE, 255, cv2.THRESH_BINARY)[1]


def _find_grey_objects(image: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Yields the window of each object whose interior is not uniformly opaque."""
    stride = _SAMPLE_STRIDE_PX
    samples = np.ascontiguousarray(image[::stride, ::stride])
    material = _select_material(samples)
    grey_mask = cv2.erode(material, make_kernel(3)) * (samples < 255 * _MAX_GREY_COVERAGE)
    if cv2.countNonZero(grey_mask) < _MIN_PEAK_COUNT / 2:
        return
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(material)
    grey_counts = np.bincount(labels[grey_mask > 0].astype(int), minlength=len(boxes))
    min_counts = np.maximum(_MIN_GREY_FRACTION * boxes[:, cv2.CC_STAT_AREA], _MIN_PEAK_COUNT / 2)
    for left, top, width, height, _ in stride * boxes[grey_counts >= min_counts]:
        yield np.s_[
            max(top - 3 * stride, 0) : top + height + 2 * stride,
            max(left - 3 * stride, 0) : left + width + 2 * stride,
        ]


def _segment_lit_object(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of all that the largest object in `image` encloses, and of its material.

    A grey rim has a sharp border, and a soft shadow has none.
    """
    steps = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, make_kernel(3))
    is_solid = (image > HALF_COVERAGE) | (steps > 255 * _MIN_SHARP_STEP)
    solid = cv2.morphologyEx(_select_material(image) * is_solid, cv2.MORPH_CLOSE, make_kernel(3))
    outlines = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    largest = sorted(outlines, key=cv2.contourArea)[-1:]
    region = cv2.fillPoly(np.zeros_like(image), largest, [255])
    gaps = cv2.subtract(region, solid)
    label_count, label_image = cv2.connectedComponents(gaps, connectivity=4)
    labels: np.ndarray = label_image
    is_open = np.bincount(labels[_select_material(image) == 0], minlength=label_count) > 0
    is_open[0] = False
    return region, region * ~is_open[labels]


def _has_relief(image: np.ndarray, material: np.ndarray, noise: float) -> bool:
    """Returns whether `material` has many faint peaks, unlike blurred edges, cracks and holes."""
    smoothed = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1)
    heights = cv2.morphologyEx(smoothed, cv2.MORPH_BLACKHAT, make_kernel(11)) / 255
    is_peak = (smoothed == cv2.erode(smoothed, make_kernel(5))) & (material > 0)
    min_height = max(_RELIEF_RANGE[0], _RELIEF_NOISE_SIGMAS * noise)
    peak_count = np.count_nonzero(is_peak & (heights > min_height) & (heights < _RELIEF_RANGE[1]))
    min_count = max(_MIN_PEAK_COUNT, cv2.countNonZero(material) / _MAX_AREA_PER_PEAK_PX)
    return bool(peak_count >= min_count)


def fill_lit_faces(coverage: Coverage) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the coverage with each lit object opaque, and a mask of those objects, or None.

    Only regions as bright as the background stay open, and none of them is open to the outside.
    """
    image, lit_mask = coverage.image, None
    for window in _find_grey_objects(coverage.image):
        crop = coverage.image[window]
        region, material = _segment_lit_object(crop)
        face = cv2.erode(material, _FLANK_KERNEL)
        if not _has_relief(crop, face, coverage.noise):
            continue
        if lit_mask is None:
            image, lit_mask = image.copy(), np.zeros(image.shape, bool)
        interior = cv2.erode(region, _FLANK_KERNEL)
        image[window] |= cv2.max(face, cv2.subtract(interior, cv2.erode(interior, make_kernel(3))))
        lit_mask[window] |= material > 0
    return image, lit_mask


def select_distinct_holes(contours: Contours, object_diameters: np.ndarray) -> np.ndarray:
    """Returns the [contour] mask of holes in a lit face, whose reflections are small or ragged."""
    compactness = 4 * np.pi * np.abs(contours.areas) / (contours.perimeters**2 + 1e-30)
    is_large = contours.diameters > _MIN_HOLE_FRACTION * object_diameters
    return is_large & (compactness > _MIN_HOLE_COMPACTNESS)
