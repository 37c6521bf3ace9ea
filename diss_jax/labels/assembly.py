"""Format-independent validation and conversion of raw instances to labels."""

import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from diss_jax.labels.classes import collect_names, infer_classes
from diss_jax.labels.grouping import merge_ungrouped_points
from diss_jax.labels.interpolation import remove_interpolated_points
from diss_jax.labels.label_set import Labels
from diss_jax.labels.records import (
    CLICK_TOLERANCE_PX,
    MISSING_POINT,
    Box,
    EmptyStatus,
    LabelledImage,
    RawInstance,
    check_instance_count,
    format_names,
    group_by_image,
)
from metrology_core.errors import InputError

MAX_POINTS = 10_000_000  # instances times keypoints
_MAX_COORDINATE_PX = 1e9
_BOX_MARGIN_FRACTION = 0.25  # an instance may lie this far outside the box that was drawn for it

_log = logging.getLogger(__name__)


def _check_coordinates(path: Path, instance: RawInstance) -> None:
    points = (point for point in instance.points.values() if not all(map(math.isnan, point)))
    for value in itertools.chain(instance.box or (), *points):
        if not abs(value) <= _MAX_COORDINATE_PX:
            reason = f"a point or box of {instance.image_name} has the coordinate {value:g}"
            raise InputError(path, reason, "Correct the shape, or remove it")


def _find_ignored_boxes(
    labelled: Sequence[RawInstance], others: Sequence[RawInstance]
) -> list[Box]:
    """Returns the boxes of one image's `others`, except those around a `labelled` instance."""
    boxes = [instance.box for instance in others if instance.box and not instance.points]
    if boxes and labelled:
        centres = np.array([np.mean(instance.labelled_points, axis=0) for instance in labelled])
        margin_fractions = [[_BOX_MARGIN_FRACTION * (item.box is None)] for item in labelled]

        def has_instance(box: Box) -> bool:
            margins_px = np.multiply(margin_fractions, np.subtract(box[2:], box[:2]))
            is_inside = (centres - margins_px <= box[2:]) & (centres + margins_px >= box[:2])
            return bool(is_inside.all(axis=1).any())

        boxes = list(itertools.filterfalse(has_instance, boxes))
    return boxes + [instance.box for instance in others if instance.box and instance.points]


def _check_no_duplicate(path: Path, image: LabelledImage) -> None:
    """Rejects two instances of one class whose points and boxes agree to within a click."""
    instance_count = len(image.points_px)
    for index in range(instance_count - 1):
        points_px = image.points_px[index]
        keypoint_index = np.isnan(points_px[:, 0]).argmin()
        offsets_px = image.points_px[index + 1 :, keypoint_index] - points_px[keypoint_index]
        for other in (
            index + 1 + np.flatnonzero(np.abs(offsets_px).max(axis=1) < CLICK_TOLERANCE_PX)
        ):
            differences_px = np.append(
                image.points_px[other] - points_px, image.boxes_px[other] - image.boxes_px[index]
            )
            is_same_class = image.class_indices[other] == image.class_indices[index]
            if is_same_class and np.nanmax(np.abs(differences_px)) < CLICK_TOLERANCE_PX:
                reason = f"an object of {image.image_name} is labelled twice"
                raise InputError(path, reason, "Remove the duplicate")


def _select_class(
    path: Path, instances: list[RawInstance], object_name: str | None
) -> list[RawInstance]:
    if not object_name:
        return instances
    selected = [instance for instance in instances if instance.object_name == object_name]
    if not selected:
        names = ", ".join(dict.fromkeys(instance.object_name for instance in instances))
        hint = f"Give one of: {names}" if names else "Omit --object"
        raise InputError(path, f"the label file has no object {object_name!r}", hint)
    if len(selected) < len(instances):
        _log.info("%s: left out %d objects of other kinds", path, len(instances) - len(selected))
    return selected


def _get_empty_status(entries: Sequence[RawInstance], ignored_boxes: Sequence[Box]) -> EmptyStatus:
    """Returns the meaning of an image that has no instance of a selected class."""
    if any(entry.labelled_points for entry in entries):
        return EmptyStatus.UNLABELLED if ignored_boxes else EmptyStatus.BACKGROUND
    if any(entry.box or entry.placeholder_count for entry in entries):
        return EmptyStatus.UNLABELLED
    return entries[0].empty_status


def _build_image(
    image_record: RawInstance,
    instances: Sequence[RawInstance],
    ignored_boxes: Sequence[Box],
    classes: Sequence[str],
    keypoints: Sequence[str],
    shift_px: float,
    is_presumed_background: bool,
) -> LabelledImage:
    points = [[item.points.get(name, MISSING_POINT) for name in keypoints] for item in instances]
    boxes = [instance.box or [np.nan] * 4 for instance in instances]
    return LabelledImage(
        image_record.image_name,
        image_record.image_size,
        np.array(points, float).reshape(-1, len(keypoints), 2) - shift_px,
        np.array([classes.index(instance.object_name) for instance in instances], int),
        np.array(boxes, float).reshape(-1, 4) - shift_px,
        np.array(ignored_boxes, float).reshape(-1, 4) - shift_px,
        is_presumed_background,
    )


def _log_omissions(labels: Labels, instances: Sequence[RawInstance]) -> None:
    images = labels.images
    names_by_message = {
        "left out %d points that are placeholders or have a low confidence (%s)": [
            item.image_name for item in instances for _ in range(item.placeholder_count)
        ],
        "left out %d entries with no point (%s)": [
            image.image_name for image in images for _ in image.ignored_boxes_px
        ],
        "left out %d images that are not labelled (%s)": labels.unlabelled_image_names,
        "%d images have no object, and count as background (%s). Remove any not labelled yet": [
            image.image_name for image in images if image.is_presumed_background
        ],
    }
    for message, names in names_by_message.items():
        if names:
            examples = format_names(list(dict.fromkeys(names)))
            _log.warning(f"%s: {message}", labels.path, len(names), examples)


def assemble_labels(
    path: Path,
    instances: Sequence[RawInstance],
    object_name: str | None,
    shift_px: float,
    for_testing: bool,
) -> Labels:
    """Converts a reader's instances to labels.

    Args:
        path: The label file, for messages.
        instances: The reader's output.
        object_name: The only class to keep, if any.
        shift_px: Subtracted from every coordinate, to put (0, 0) at the first pixel's centre.
        for_testing: Whether images that may be background count as such however many they are.
    """
    for instance in instances:
        _check_coordinates(path, instance)
    instances = remove_interpolated_points(path, merge_ungrouped_points(path, instances))
    labelled = infer_classes(path, [item for item in instances if item.labelled_points])
    if not labelled:
        reason = "the label file holds no labelled point"
        raise InputError(path, reason, "Label some images and export again")
    selected = _select_class(path, labelled, object_name)
    classes = collect_names(path, [instance.object_name for instance in selected], "classes")
    keypoints = tuple(dict.fromkeys(name for instance in selected for name in instance.points))
    point_count = len(selected) * len(keypoints)
    if point_count > MAX_POINTS:
        reason = f"the objects have {point_count:,} points in all, and the limit is {MAX_POINTS:,}"
        raise InputError(path, reason, "Export fewer images")
    pairs = {(instance.object_name, name) for instance in selected for name in instance.points}
    mask = np.array([[(label, name) in pairs for name in keypoints] for label in classes])

    other_classes = {instance.object_name for instance in labelled} - set(classes)
    labelled_by_image = group_by_image(labelled)
    selected_by_image = group_by_image(selected)
    images = []
    unlabelled_names = []
    for image_name, entries in group_by_image(instances).items():
        image_instances = selected_by_image.get(image_name, [])
        others = [
            entry
            for entry in entries
            if not entry.labelled_points and entry.object_name not in other_classes
        ]
        check_instance_count(path, image_name, len(image_instances))
        ignored_boxes = _find_ignored_boxes(labelled_by_image.get(image_name, []), others)
        status = None if image_instances else _get_empty_status(entries, ignored_boxes)
        if status is EmptyStatus.UNLABELLED:
            unlabelled_names.append(image_name)
            continue
        is_presumed = status is EmptyStatus.UNKNOWN
        image = _build_image(
            entries[0], image_instances, ignored_boxes, classes, keypoints, shift_px, is_presumed
        )
        _check_no_duplicate(path, image)
        images.append(image)

    presumed_names = [image.image_name for image in images if image.is_presumed_background]
    if len(presumed_names) > len(labelled_by_image) and not for_testing:  # an unfinished job
        images = [image for image in images if not image.is_presumed_background]
        unlabelled_names += presumed_names
    image_paths = {item.image_name: item.image_path for item in instances if item.image_path}
    labels = Labels(path, keypoints, classes, mask, images, tuple(unlabelled_names), image_paths)
    labels = labels.drop_missing_background()
    _log_omissions(labels, instances)
    return labels
