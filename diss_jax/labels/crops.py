"""Computes a crop region for each instance of an image that has several."""

import logging
import zlib
from pathlib import Path

import numpy as np

from diss_jax.geometry import Region
from diss_jax.labels.records import CLICK_TOLERANCE_PX, Label, LabelledImage

_MARGIN_FRACTION = 1.0  # of the instance's longer side
_MIN_MARGIN_PX = 64.0

_log = logging.getLogger(__name__)


def _compute_bounds(points_px: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Returns the [4] bounds of [keypoint, 2] points, extended to `box` if that contains them."""
    lower = np.nanmin(points_px, axis=0)
    upper = np.nanmax(points_px, axis=0)
    if (lower + CLICK_TOLERANCE_PX >= box[:2]).all() and (
        upper - CLICK_TOLERANCE_PX <= box[2:]
    ).all():
        lower = np.minimum(lower, box[:2])
        upper = np.maximum(upper, box[2:])
    return np.concatenate([lower, upper])


def _compute_regions(path: Path, image: LabelledImage) -> list[Region]:
    """Returns each instance's bounds plus a margin of at most half the gap to any other object."""
    image_name = image.image_name
    bounds = np.array(list(map(_compute_bounds, image.points_px, image.boxes_px)))
    all_bounds = np.vstack([bounds, image.ignored_boxes_px])
    regions = []
    overlap_count = 0
    for index, (lower, upper) in enumerate(bounds.reshape(-1, 2, 2)):
        other_bounds = np.delete(all_bounds, index, axis=0)
        # The last axis of `gaps` and `margins` is left, top, right, bottom.
        gaps = np.hstack([lower - other_bounds[:, 2:], other_bounds[:, :2] - upper])
        margins = np.full(4, max(_MARGIN_FRACTION * (upper - lower).max(), _MIN_MARGIN_PX))
        is_disjoint = gaps.max(axis=1) > 0
        np.minimum.at(margins, gaps.argmax(axis=1)[is_disjoint], gaps.max(axis=1)[is_disjoint] / 2)
        # With centred instances, a model that always predicts the crop's centre would score well.
        rng = np.random.default_rng([zlib.crc32(ascii(image_name).encode()), index])
        margins *= rng.uniform(0.75, 1, 4)
        start = np.floor(lower + 0.5 - margins[:2]).astype(int)
        end = np.ceil(upper + 0.5 + margins[2:]).astype(int)
        regions.append(Region(str(index + 1), *start.tolist(), *(end - start + 1).tolist()))
        overlap_count += not is_disjoint.all()
    if overlap_count:
        message = "%s: %d objects of %s overlap, so each shows in the other's crop"
        _log.info(message, path, overlap_count, image_name)
    return regions


def split_image(path: Path, image: LabelledImage) -> list[Label]:
    """Returns a label for each instance of `image`, with a crop if the image has other objects."""
    has_neighbours = len(image.points_px) and len(image.points_px) + len(image.ignored_boxes_px) > 1
    regions = _compute_regions(path, image) if has_neighbours else [None] * len(image.points_px)
    return [
        Label(image.image_name, points_px, image.image_size, region)
        for points_px, region in zip(image.points_px, regions, strict=True)
    ]
