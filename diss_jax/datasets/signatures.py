"""Recognises a model's training images by their content.

A *signature* is a uint16 vector: a digest of the pixels, the centroid of the labels, and a
thumbnail. It is a stored format, in `model.npz`. The digest finds exact copies, whatever their
labels. The rest finds copies that were compressed, resized or converted; a thumbnail alone would
confuse different parts in front of a fixed camera.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from diss_jax import geometry
from diss_jax.labels import Labels
from metrology_core.console import create_progress_bar
from metrology_core.images import read_image

_DIGEST_LENGTH = 4
_THUMBNAIL_START = _DIGEST_LENGTH + 2
_THUMBNAIL_PX = 16
_FULL_SCALE = 65535
_CENTROID_TOLERANCE_PX = 0.1
# Of any thumbnail value, as a fraction of the thumbnail's maximum. JPEG at quality 70 stays below.
_THUMBNAIL_TOLERANCE = 0.03


def compute_signature(image: np.ndarray, points_px: np.ndarray) -> np.ndarray:
    """Returns the signature of a [height, width, 3] image with [..., 2] labelled points."""
    digest = np.frombuffer(hashlib.sha256(np.ascontiguousarray(image)).digest(), "<u2")
    relative_points = (points_px.reshape(-1, 2) + 0.5) / geometry.get_image_size(image)
    centroid = np.ma.masked_invalid(relative_points).mean(axis=0).filled(0).clip(0, 1)
    thumbnail = cv2.resize(image, (_THUMBNAIL_PX, _THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    grey = thumbnail.mean(axis=-1).ravel()
    values = np.rint(_FULL_SCALE * np.concatenate([centroid, grey / max(grey.max(), 1)]))
    return np.concatenate([digest[:_DIGEST_LENGTH], values]).astype(np.uint16)


def compute_signatures(labels: Labels, photo_paths: Sequence[Sequence[Path]] = ()) -> np.ndarray:
    """Returns the [image, value] signatures of `labels.images` and of their captures' photos.

    `photo_paths` is empty, or holds the photos of each of `labels.images`.
    """
    signatures = []
    with create_progress_bar("Indexing images", len(labels.images), "image") as progress:
        for index, (label, image) in enumerate(labels.iterate_images()):
            signatures.append(compute_signature(image, label.points_px))
            for path in photo_paths[index] if photo_paths else ():
                signatures.append(compute_signature(read_image(path), label.points_px))
            progress.update()
    return np.stack(signatures)


def is_training_image(
    training_signatures: np.ndarray, image: np.ndarray, points_px: np.ndarray
) -> bool:
    """Returns whether `image`, with its labelled `points_px`, has one of `training_signatures`."""
    if not training_signatures.size:
        return False
    signature = compute_signature(image, points_px).astype(np.float32)
    header_differences = np.abs(
        training_signatures[:, :_THUMBNAIL_START] - signature[None, :_THUMBNAIL_START]
    )
    if not header_differences[:, :_DIGEST_LENGTH].any(axis=1).all():
        return True
    tolerance = 1 + _FULL_SCALE * _CENTROID_TOLERANCE_PX / geometry.get_image_size(image)
    has_same_labels = (header_differences[:, _DIGEST_LENGTH:] <= tolerance).all(axis=1)
    thumbnails = training_signatures[has_same_labels, _THUMBNAIL_START:]
    differences = np.abs(thumbnails - signature[None, _THUMBNAIL_START:]) / _FULL_SCALE
    # Without labels, a similar thumbnail shows only that the camera has not moved.
    return bool(points_px.size and (differences <= _THUMBNAIL_TOLERANCE).all(axis=1).any())
