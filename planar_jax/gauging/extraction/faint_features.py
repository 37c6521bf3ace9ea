"""Finds what has less than half of the contrast, and so no contour: cracks, slivers and films."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from planar_jax.gauging.extraction.segmentation import HALF_COVERAGE, Coverage, make_kernel
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy

# Fractions of the contrast.
_MIN_THIN_CONTRAST = 0.15
_MIN_GREY_CONTRAST = 0.12
_MAX_BASELINE = 0.04  # of glare or uneven light; a region without a sharp border must exceed it too
_THIN_NOISE_SIGMAS = 9
_GREY_NOISE_SIGMAS = 6
_MAX_SOLID_FRACTION = 0.1  # of the area of a faint object
_SAMPLES_PER_OBJECT = 5  # across the smallest one


class FaintFeatures(NamedTuple):
    """The pixels of connected features."""

    pixels: np.ndarray  # [pixel] complex
    contrasts: np.ndarray  # [pixel] the maximum of the feature that it belongs to, up to 1
    diameters_px: np.ndarray  # [pixel] of that feature
    attached_mask: np.ndarray  # [pixel] whether the feature is connected to a given contour


def _compute_grey_threshold(coverage: Coverage) -> float:
    return 255 * max(_MIN_GREY_CONTRAST, _GREY_NOISE_SIGMAS * coverage.noise)


def _open_image(image: np.ndarray, radius_px: int) -> np.ndarray:
    return cv2.morphologyEx(image, cv2.MORPH_OPEN, make_kernel(2 * radius_px + 1))


def _compute_flank_levels(image: np.ndarray, blur_px: float) -> np.ndarray:
    """Returns the levels that the blurred edges of `image` explain, and 255 within its contours.

    The profile has longer tails than a Gaussian one, as a real edge does.
    """
    mask = levels = cv2.threshold(image, HALF_COVERAGE, 255, cv2.THRESH_BINARY)[1]
    for step in range(math.ceil(2 * blur_px + 0.5)):
        # Alternating kernels approximate a disc.
        shape = cv2.MORPH_CROSS if step % 2 else cv2.MORPH_RECT
        mask = cv2.dilate(mask, cv2.getStructuringElement(shape, (3, 3)))
        level = HALF_COVERAGE / (1 + ((step + 0.5) / blur_px) ** 2 / 2) ** 3
        levels = cv2.max(levels, cv2.threshold(mask, 0, level, cv2.THRESH_BINARY)[1])
    return levels


def compute_window(contour_pixels: np.ndarray, range_px: float) -> tuple[slice, slice]:
    """Returns the bounding box of the [vertex] `contour_pixels`, and `range_px` beyond."""
    left, top, width, height = cv2.boundingRect(convert_to_xy(contour_pixels).astype(np.float32))
    padding = math.ceil(range_px)
    return np.s_[
        max(top - padding, 0) : top + height + padding,
        max(left - padding, 0) : left + width + padding,
    ]


def find_grey_pixels(
    coverage: Coverage, window: tuple[slice, slice], radius_px: float
) -> np.ndarray:
    """Returns the [pixel] grey pixels of `window`, except some within `radius_px` of a contour."""
    image = coverage.image[window]
    offsets = np.arange(-int(radius_px), int(radius_px) + 1)
    kernel = (np.hypot(offsets, offsets[:, None]) <= radius_px).view(np.uint8)
    solid = cv2.threshold(image, HALF_COVERAGE, 255, cv2.THRESH_BINARY)[1]
    flanks = cv2.morphologyEx(solid, cv2.MORPH_GRADIENT, kernel)
    contrasts = cv2.subtract(cv2.absdiff(image, solid, solid), flanks, flanks)
    grey_mask = contrasts > int(_compute_grey_threshold(coverage))
    rows, columns = np.divmod(np.flatnonzero(grey_mask), image.shape[1])
    return columns + window[1].start + 1j * (rows + window[0].start)


class FeatureFinder:
    """Searches `window` for features of the [vertex] `contour_pixels`.

    The features are within the material if `is_gap`, or else in the background.
    """

    def __init__(
        self,
        coverage: Coverage,
        contour_pixels: np.ndarray,
        window: tuple[slice, slice],
        blur_px: float,
        is_gap: bool,
    ) -> None:
        seeds = np.rint(convert_to_xy(contour_pixels)).astype(np.int32)
        rows, columns = window
        image = coverage.image[rows, columns]
        self._image = cv2.bitwise_not(image) if is_gap else image
        self._origin = complex(columns.start, rows.start)
        seeds = seeds.clip(0, np.array(coverage.image.shape[::-1]) - 1) - [
            columns.start,
            rows.start,
        ]
        self._seeds = seeds[((seeds >= 0) & (seeds < image.shape[::-1])).all(axis=1)]
        self._coverage = coverage
        self._blur_px = blur_px
        self._radius_px = math.ceil(3 * blur_px)

    def _describe_features(
        self, mask: np.ndarray, contrasts: np.ndarray, threshold: float
    ) -> FaintFeatures | None:
        """Returns the components of `mask`, which levels over `threshold` attach to a contour."""
        if not cv2.countNonZero(mask):
            return None
        x, y = cv2.findNonZero(mask).reshape(-1, 2).T.astype(int)
        label_count, label_image = cv2.connectedComponents(mask)
        labels = label_image[y, x].astype(int)
        maxima = np.full((5, label_count), -np.inf)
        for row, values in zip(maxima, (x, y, -x, -y, contrasts[y, x] / 255), strict=True):
            np.maximum.at(row, labels, values.astype(float))
        diameters_px = (maxima[:2] + maxima[2:4]).max(axis=0) + 1
        region_mask = self._image > min(threshold, HALF_COVERAGE)
        regions = cv2.connectedComponents(region_mask.view(np.uint8))[1]
        seed_x, seed_y = self._seeds.T
        return FaintFeatures(
            pixels=self._origin + x + 1j * y,
            contrasts=maxima[4, labels],
            diameters_px=diameters_px[labels],
            attached_mask=np.isin(regions[y, x], regions[seed_y, seed_x]),
        )

    def find_thin_features(self) -> FaintFeatures | None:
        """Returns the ridges that are a few pixels wide, by a top-hat filter."""
        opened = _open_image(self._image, self._radius_px)
        top_hat = cv2.subtract(self._image, opened)
        threshold = 255 * max(_MIN_THIN_CONTRAST, _THIN_NOISE_SIGMAS * self._coverage.noise)
        # The blurred flank of a thick region, and so of each corner, is not a feature.
        near_edge = cv2.dilate(opened, make_kernel(2 * math.ceil(self._blur_px + 1) + 1))
        mask = cv2.bitwise_and(
            cv2.threshold(top_hat, threshold, 1, cv2.THRESH_BINARY)[1],
            cv2.threshold(near_edge, HALF_COVERAGE, 1, cv2.THRESH_BINARY_INV)[1],
        )
        return self._describe_features(mask, top_hat, threshold)

    def find_grey_regions(self, min_width_px: float) -> FaintFeatures | None:
        """Returns the borders of the regions that are neither part nor background.

        A region narrower than `min_width_px` is left to `find_thin_features`.
        """
        threshold = _compute_grey_threshold(self._coverage)
        opened = _open_image(self._image, int(np.clip(min_width_px / 2, 1, self._radius_px)))
        contrasts = cv2.subtract(opened, _compute_flank_levels(self._image, self._blur_px))
        if cv2.minMaxLoc(contrasts)[1] <= threshold:
            return None
        baseline = cv2.erode(opened, make_kernel(2 * self._radius_px + 3))
        contrasts = cv2.subtract(contrasts, np.minimum(baseline, round(255 * _MAX_BASELINE)))
        mask = cv2.threshold(contrasts, threshold, 1, cv2.THRESH_BINARY)[1]
        borders = cv2.subtract(mask, cv2.erode(mask, make_kernel(3)))
        return self._describe_features(borders, contrasts, threshold)


def find_faint_objects(coverage: Coverage, min_diameter_px: float) -> list[np.ndarray]:
    """Returns the [vertex] pixel outlines of translucent objects that touch nothing opaque."""
    stride = max(int(min_diameter_px / _SAMPLES_PER_OBJECT), 3)
    samples = np.ascontiguousarray(coverage.image[::stride, ::stride])
    opened = _open_image(samples, 1)
    threshold = _compute_grey_threshold(coverage)
    mask = cv2.threshold(opened, threshold, 1, cv2.THRESH_BINARY)[1]
    mask[cv2.dilate(samples, make_kernel(3)) > HALF_COVERAGE] = 0
    if not cv2.countNonZero(mask := _open_image(mask, 1)):
        return []
    _, labels, boxes, _ = cv2.connectedComponentsWithStats((opened > threshold).view(np.uint8))
    solid_counts = np.bincount(labels[opened > HALF_COVERAGE].astype(int), minlength=len(boxes))
    steps = cv2.morphologyEx(opened, cv2.MORPH_GRADIENT, make_kernel(5))
    outlines = []
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
        x, y = contour[:, 0].T
        label = labels[y[0], x[0]]
        is_separate = solid_counts[label] < _MAX_SOLID_FRACTION * boxes[label, cv2.CC_STAT_AREA]
        # Uneven light has no sharp border.
        if is_separate and np.median(steps[y, x]) > threshold:
            outlines.append(stride * convert_to_complex(contour[:, 0]))
    return outlines
