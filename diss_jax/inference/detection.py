"""Detects the object in a frame that is larger than the network input."""

from typing import Any, Protocol

import numpy as np

from diss_jax import geometry
from diss_jax.models import Params, compute_second_object_score
from metrology_core.runtime.padding import iterate_padded_indices

_TILE_BATCH_SIZE = 4
_MIN_REFERENCE_SCORE = 0.25


class Detector(Protocol):
    """The interface of a network whose `can_detect` is True."""

    @property
    def window_px(self) -> int:
        """The side of a window that contains the object, in input pixels."""

    def detect_anchors(self, params: Params, images: Any, is_normals: Any) -> tuple[Any, Any, Any]:
        """Returns [batch, keypoint, 2] points, [batch, keypoint] confidences and second peaks."""


def detect_object(
    network: Detector,
    params: Params,
    crop_config: geometry.CropConfig,
    image: Any,
    is_normals: bool,
) -> tuple[Any, Any]:
    """Runs the network on overlapping tiles of the downscaled [height, width, 3] `image`.

    `image` may be a NumPy array or a JAX tracer.

    Returns:
        The object's [2] centre in image pixels, and the score of the second-best object relative
        to that of the best.
    """
    xp = image.__array_namespace__()
    scale = crop_config.scale * crop_config.search_scale
    scaled, scaled_from_image = geometry.downscale_image(image, scale)
    tile_px = crop_config.input_px
    object_px = (network.window_px - 16) * crop_config.search_scale
    scaled_size = geometry.get_image_size(scaled)
    tile_centres_px = geometry.compute_tile_centres(scaled_size, tile_px, object_px)

    # Small batches bound the memory use. Under tracing, one batch bounds the graph size instead.
    tile_count = len(tile_centres_px)
    batch_size = min(tile_count, _TILE_BATCH_SIZE) if xp is np else tile_count
    batch_outputs = []
    for indices in iterate_padded_indices(tile_count, batch_size):
        batch_centres_px = xp.asarray(tile_centres_px[indices])
        tiles, origins_px = geometry.crop_image(scaled, batch_centres_px, tile_px)
        output = network.detect_anchors(params, tiles, is_normals)
        points_px, confidence, second_peak_score = map(xp.asarray, output)
        batch_outputs.append((points_px + origins_px[:, None], confidence, second_peak_score))
    points_px, confidence, second_peak_score = map(xp.concatenate, zip(*batch_outputs, strict=True))

    # A keypoint outside a tile is detected at a wrong position, but with low confidence.
    weights = confidence[..., None] ** 2 + 1e-12
    object_centres_px = (weights * points_px).sum(axis=1) / weights.sum(axis=1)
    best_index = confidence.mean(axis=1).argmax()
    squared_distances = ((points_px - points_px[best_index][None]) ** 2).sum(axis=-1)
    is_other_object = squared_distances > (object_px / 2) ** 2
    other_scores = xp.concatenate(
        [xp.where(is_other_object, confidence, 0), second_peak_score[best_index][None]]
    )
    # All scores are lower at a coarse scale, so the second object is judged relative to the best.
    second_score = compute_second_object_score(other_scores).max()
    best_score = compute_second_object_score(confidence[best_index])
    relative_score = second_score / xp.maximum(best_score, _MIN_REFERENCE_SCORE)
    return scaled_from_image.invert()(object_centres_px[best_index][None])[0], relative_score
