"""Matches detected instances to labelled ones, and computes precision, recall and F1."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from diss_jax.labels import LabelledImage

# Lower bounds on the box side of a label without a box, whose keypoints may be a single point.
_MIN_BOX_SIDE_PX = 16.0
_MIN_BOX_SIDE_FRACTION = 0.02  # of the image's longer side


class InstanceSet(NamedTuple):
    """The labelled or the detected instances of one image."""

    class_names: Sequence[str]  # [instance]
    points_px: np.ndarray  # [instance, keypoint, 2]; NaN where a point is missing

    @property
    def centroids_px(self) -> np.ndarray:
        """The [instance, 2] means of the keypoints; NaN for an instance that has none."""
        return np.ma.masked_invalid(self.points_px).mean(axis=1).filled(np.nan)


class ImageMatches(NamedTuple):
    """The one-to-one assignment of an image's detections to its labels."""

    image: LabelledImage
    labels: InstanceSet
    radii_px: np.ndarray  # [label]: the maximum distance of a match
    detections: InstanceSet
    label_indices: np.ndarray  # [match]
    detection_indices: np.ndarray  # [match]

    @property
    def missed_indices(self) -> np.ndarray:
        """The indices of the labels without a detection."""
        return np.setdiff1d(np.arange(len(self.labels.class_names)), self.label_indices)

    @property
    def false_indices(self) -> np.ndarray:
        """The indices of the detections without a label, except those in an ignored box."""
        boxes_px = self.image.ignored_boxes_px[None]
        centroids_px = self.detections.centroids_px[:, None]
        is_inside = (centroids_px >= boxes_px[..., :2]) & (centroids_px <= boxes_px[..., 2:])
        is_ignored = is_inside.all(axis=-1).any(axis=-1)
        return np.setdiff1d(np.flatnonzero(~is_ignored), self.detection_indices)

    @property
    def offsets_px(self) -> np.ndarray:
        """The [match, keypoint, 2] offsets from the labelled to the detected points."""
        detected_px = self.detections.points_px[self.detection_indices]
        return detected_px - self.labels.points_px[self.label_indices]


def _compute_radius_px(points_px: np.ndarray, box_px: np.ndarray, image_side_px: int) -> float:
    """Returns half the longer side of a label's [4] box or, if that is NaN, of its keypoints'."""
    span_px = float(np.max(np.nanmax(points_px, axis=0) - np.nanmin(points_px, axis=0)))
    # Some tools write the keypoints' own extent as the box, which is empty for a single point.
    if (side_px := float(np.max(box_px[2:] - box_px[:2]))) > span_px + 2:
        return side_px / 2
    return max(span_px, _MIN_BOX_SIDE_PX, _MIN_BOX_SIDE_FRACTION * image_side_px) / 2


def match_image(
    classes: Sequence[str], image: LabelledImage, image_side_px: int, detections: InstanceSet
) -> ImageMatches:
    """Returns the largest assignment and, among those, the one with the least total distance.

    A detection can match a label of its class if the centroids of the keypoints that both have
    are at most half the longer side of the label's box apart.

    Args:
        classes: The names of `image.class_indices`.
        image: The labels.
        image_side_px: The image's longer side.
        detections: The detections, with the keypoints of `image`.
    """
    labels = InstanceSet([classes[index] for index in image.class_indices], image.points_px)
    radii_px = np.array(
        [
            _compute_radius_px(points_px, box_px, image_side_px)
            for points_px, box_px in zip(image.points_px, image.boxes_px, strict=True)
        ]
    )
    offsets_px = np.ma.masked_invalid(detections.points_px[None] - labels.points_px[:, None])
    distances_px = np.linalg.norm(offsets_px.mean(axis=2).filled(np.inf), axis=-1)
    relative_distances = distances_px / radii_px[:, None]
    label_classes = np.array(labels.class_names, str)[:, None]
    is_valid = (relative_distances <= 1) & (label_classes == np.array(detections.class_names, str))
    # An invalid pair costs more than all the valid pairs together.
    costs = np.where(is_valid, relative_distances, len(label_classes) + 1)
    label_indices, detection_indices = scipy.optimize.linear_sum_assignment(costs)
    match_mask = is_valid[label_indices, detection_indices]
    return ImageMatches(
        image,
        labels,
        radii_px,
        detections,
        label_indices[match_mask],
        detection_indices[match_mask],
    )


def _summarise_counts(label_count: int, detection_count: int, match_count: int) -> dict[str, Any]:
    """Returns the counts and ratios. A ratio whose denominator is 0 is None."""
    total_count = label_count + detection_count
    return {
        "labels": label_count,
        "misses": label_count - match_count,
        "false_detections": detection_count - match_count,
        "precision": match_count / detection_count if detection_count else None,
        "recall": match_count / label_count if label_count else None,
        "f1": 2 * match_count / total_count if total_count else None,
    }


def compute_detection_metrics(image_matches: Iterable[ImageMatches]) -> dict[str, Any]:
    """Returns the counts, precision, recall and F1 of all instances and, in `classes`, by class."""
    labelled: list[str] = []
    detected: list[str] = []
    matched: list[str] = []
    for matches in image_matches:
        labelled += matches.labels.class_names
        scored_indices = [*matches.detection_indices, *matches.false_indices]
        detected += [matches.detections.class_names[index] for index in scored_indices]
        matched += [matches.labels.class_names[index] for index in matches.label_indices]
    metrics_by_class = {
        name: _summarise_counts(labelled.count(name), detected.count(name), matched.count(name))
        for name in sorted({*labelled, *detected})
    }
    metrics = _summarise_counts(len(labelled), len(detected), len(matched))
    return metrics | {"classes": metrics_by_class}
