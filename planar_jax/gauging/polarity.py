"""Decides whether a photo shows dark parts or bright ones, if the user has not said."""

import dataclasses

import cv2
import numpy as np

from planar_jax.gauging.optics import MeasurementImage
from planar_jax.gauging.rims import shows_relief
from planar_jax.geometry.shapes import Circle

_MAX_SIDE_PX = 600  # of the downscaled image
_MIN_REGION_AREA_PX = 80
_MIN_ISLAND_FRACTION = 0.01  # of the area of the bright region that encloses it
_MAX_BRIGHT_FRACTION = 0.75  # of a mat's area; a thinner frame is a part
_MIN_DISC_FRACTION = 0.85  # of the area of a round region's enclosing circle
_MIN_LEVEL_DIFFERENCE = 0.12  # of the contrast
_MARGIN_KERNEL = np.ones((7, 7), np.uint8)


class _Regions:
    """The nested regions of a thresholded image. Top-level regions are dark."""

    def __init__(self, image: np.ndarray) -> None:
        self.image = image
        _, self.dark_mask = cv2.threshold(image, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)
        self.contours, hierarchy = cv2.findContours(
            self.dark_mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE
        )
        self.parents = hierarchy[0, :, 3] if self.contours else np.zeros(0, int)
        self.areas = np.array([cv2.contourArea(contour) for contour in self.contours])

    def get_children(self, index: int, min_area: float) -> list[int]:
        return np.flatnonzero((self.parents == index) & (self.areas >= min_area)).tolist()

    def fill_region(self, index: int) -> np.ndarray:
        """Returns a [height, width] uint8 mask of everything that the region's outline encloses."""
        return cv2.drawContours(np.zeros_like(self.image), self.contours, index, [1], cv2.FILLED)

    def get_bright_levels(self, mask: np.ndarray) -> np.ndarray:
        """Returns the levels of the bright pixels in `mask` that are clear of any edge."""
        return self.image[cv2.erode(mask & (1 - self.dark_mask), _MARGIN_KERNEL) > 0]


def _shows_bright_parts(regions: _Regions, mat_index: int) -> bool:
    """Returns whether the dark region `mat_index` is a mat, on which bright parts lie.

    A hole in a dark part is as bright as the background around that part, and is empty.
    """
    bright_indices = regions.get_children(mat_index, _MIN_REGION_AREA_PX)
    bright_area = regions.areas[bright_indices].sum()
    if not 0 < bright_area < _MAX_BRIGHT_FRACTION * regions.areas[mat_index]:
        return False
    mat_mask = regions.fill_region(mat_index)
    surround = regions.get_bright_levels(
        cv2.dilate(mat_mask, _MARGIN_KERNEL, iterations=6) - mat_mask
    )
    low, high = np.quantile(surround, [0.02, 0.98]) if len(surround) else (0, 255)
    margin = _MIN_LEVEL_DIFFERENCE * (high - cv2.mean(regions.image, regions.dark_mask)[0])

    def is_part(index: int) -> bool:
        if islands := regions.get_children(index, _MIN_ISLAND_FRACTION * regions.areas[index]):
            # An island with a hole of its own is a dark part that lies in another's bore.
            return not any(regions.get_children(island, _MIN_REGION_AREA_PX) for island in islands)
        levels = regions.get_bright_levels(regions.fill_region(index))
        return len(levels) > 0 and not low - margin < np.median(levels) < high + margin

    largest_indices = sorted(bright_indices, key=regions.areas.__getitem__)[-9:]
    part_indices = list(filter(is_part, largest_indices))
    return regions.areas[part_indices].sum() > regions.areas[largest_indices].sum() / 2


def _is_coin(shot: MeasurementImage, contour_px: np.ndarray) -> bool:
    """Returns whether `contour_px` is round and encloses relief, whose highlights are no parts."""
    centre_px, radius_px = cv2.minEnclosingCircle(contour_px)
    if cv2.contourArea(cv2.convexHull(contour_px)) < _MIN_DISC_FRACTION * np.pi * radius_px**2:
        return False
    left, right = shot.optics.unproject_to_faces(
        complex(*centre_px) + np.array([-radius_px, radius_px])
    )[1].tolist()
    return shows_relief(shot, Circle((left + right) / 2, abs(right - left), True))


def resolve_polarity(shot: MeasurementImage) -> MeasurementImage:
    """Returns `shot`, with `edges` set to `bright` if it shows a bright part on a dark mat."""
    if shot.optics.body.edges:
        return shot
    stride = max(shot.image.shape) // _MAX_SIDE_PX + 1
    image = cv2.convertScaleAbs(np.ascontiguousarray(shot.image[::stride, ::stride]), alpha=255)
    regions = _Regions(cv2.medianBlur(image, 3))
    # A dark frame around a backlight is not a mat.
    border = np.r_[regions.dark_mask[[0, -1]].ravel(), regions.dark_mask[:, [0, -1]].ravel()]
    candidates = regions.get_children(-1, _MIN_REGION_AREA_PX)
    if border.mean() > 0.5 or not candidates:
        return shot
    mat_index = max(candidates, key=regions.areas.__getitem__)
    contour_px = stride * regions.contours[mat_index]
    if not _shows_bright_parts(regions, mat_index) or _is_coin(shot, contour_px):
        return shot
    body = dataclasses.replace(shot.optics.body, edges="bright")
    return dataclasses.replace(shot, optics=dataclasses.replace(shot.optics, body=body))
