"""Groups points and boxes into instances, for formats that store each as a separate shape."""

import collections
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np

from diss_jax.labels.records import (
    CLICK_TOLERANCE_PX,
    MAX_KEYPOINTS,
    Box,
    Point,
    RawInstance,
    check_instance_count,
    compute_bounds,
)
from metrology_core.errors import InputError

MAX_UNGROUPED_POINTS = 20_000  # per image
_MIN_UNEQUAL_IMAGES = 3
_MIN_UNEQUAL_FRACTION = 0.75

_log = logging.getLogger(__name__)


class UngroupedShape(NamedTuple):
    """A point (x, y) or a `Box` that is stored separately, its group id, and a box's polygon."""

    name: str
    coordinates: Sequence[float]
    group_id: object = None
    outline: Sequence[Point] = ()

    @classmethod
    def from_outline(cls, name: str, outline: Sequence[Point], group_id: object) -> Self:
        return cls(name, compute_bounds(outline), group_id, outline)

    def contains_point(self, point: Sequence[float]) -> bool:
        """Returns whether `point` is in `outline`, within the tolerance of a click."""
        contour = np.array(self.outline, np.float32)
        return cv2.pointPolygonTest(contour, tuple(point), True) >= -CLICK_TOLERANCE_PX


def rotate_box(box: Box, rotation_deg: float, pivot: Point | None = None) -> list[Point]:
    """Returns the corners of `box`, rotated clockwise about `pivot` or else its centre."""
    left, top, right, bottom = box
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    if not rotation_deg:
        return corners
    centre = complex(*(pivot or ((left + right) / 2, (top + bottom) / 2)))
    rotation = complex(np.exp(1j * np.radians(rotation_deg)))
    rotated = (centre + (complex(*corner) - centre) * rotation for corner in corners)
    return [(corner.real, corner.imag) for corner in rotated]


def _build_ambiguity_error(path: Path, image_name: str, keypoint: str) -> InputError:
    reason = f"{image_name} has several objects, and the grouping of {keypoint} is ambiguous"
    return InputError(path, reason, "Group each object's points, or draw one box around each")


def _compute_box_distances_px(point: Sequence[float], bounds: np.ndarray) -> np.ndarray:
    """Returns the [box] Chebyshev distances from `point` to [box, 4] `bounds`; 0 inside a box."""
    return np.maximum(bounds[:, :2] - point, point - bounds[:, 2:]).max(axis=1, initial=0)


def _is_single_instance(points: Sequence[UngroupedShape], bounds: np.ndarray) -> bool:
    """Returns whether names are unique, group ids agree, and one box (if any) is nearest to all."""
    names = {point.name for point in points}
    group_ids = {point.group_id for point in points} - {None}
    if not 0 < len(points) == len(names) <= MAX_KEYPOINTS or len(group_ids) > 1:
        return False
    placed_points = [point.coordinates for point in points if not np.isnan(point.coordinates[0])]
    if not (len(bounds) and placed_points):
        return True
    distances_px = np.array([_compute_box_distances_px(point, bounds) for point in placed_points])
    is_nearest = distances_px <= distances_px.min(axis=1, keepdims=True) + CLICK_TOLERANCE_PX
    return bool(is_nearest.all(axis=0).any())


def _match_boxes(
    points: Sequence[UngroupedShape], boxes: Sequence[UngroupedShape]
) -> dict[int, int]:
    """Returns, by point index, the index of the box that the point unambiguously belongs to."""
    bounds = np.reshape([box.coordinates for box in boxes], (-1, 4))
    candidates = {}
    for index, point in enumerate(points):
        distances_px = _compute_box_distances_px(point.coordinates, bounds)
        indices = np.flatnonzero(distances_px <= CLICK_TOLERANCE_PX).tolist()
        if len(indices) > 1:
            indices = [i for i in indices if boxes[i].contains_point(point.coordinates)] or indices
            indices = [i for i in indices if boxes[i].name == point.name] or indices
        candidates[index] = indices
    # A box has at most one point of each name, so one that encloses several is the last choice.
    counts = collections.Counter(
        (points[index].name, i) for index, indices in candidates.items() for i in indices
    )
    matches = {}
    for index, indices in candidates.items():
        indices = [i for i in indices if counts[points[index].name, i] == 1] or indices
        if len(indices) == 1:
            matches[index] = indices[0]
    if len({point.name for point in points} - {box.name for box in boxes}) > 1:
        return matches
    # With one point per object, the nearest centre decides between overlapping boxes.
    centres = (bounds[:, :2] + bounds[:, 2:]) / 2
    pairs = [(index, i) for index, indices in candidates.items() for i in indices]
    pairs.sort(key=lambda pair: np.hypot(*(centres[pair[1]] - points[pair[0]].coordinates)))
    pairs.sort(key=lambda pair: matches.get(pair[0]) != pair[1])
    matches = {}
    used_boxes = set()
    for index, box_index in pairs:
        if index not in matches and box_index not in used_boxes:
            matches[index] = box_index
            used_boxes.add(box_index)
    return matches


def attach_boxes(
    path: Path, skeletons: Sequence[tuple[RawInstance, object]], boxes: Sequence[UngroupedShape]
) -> tuple[list[RawInstance], list[UngroupedShape]]:
    """Gives each (instance, group id) of `skeletons` the box of its group, or the one around it.

    Returns:
        The instances that have a point, and the remaining boxes.
    """
    skeletons = [skeleton for skeleton in skeletons if skeleton[0].labelled_points]
    if not skeletons:
        return [], list(boxes)
    check_instance_count(path, skeletons[0][0].image_name, max(len(skeletons), len(boxes)))
    centres = [
        UngroupedShape("", np.mean(instance.labelled_points, axis=0).tolist())
        for instance, _ in skeletons
    ]
    matches = _match_boxes(centres, boxes)
    index_by_group = {box.group_id: index for index, box in enumerate(boxes) if box.group_id}
    instances = []
    for index, (instance, group_id) in enumerate(skeletons):
        if group_id in index_by_group:
            matches[index] = index_by_group[group_id]
        box = boxes[matches[index]].coordinates if index in matches else None
        instances.append(instance._replace(box=box))
    used_boxes = set(matches.values())
    return instances, [box for index, box in enumerate(boxes) if index not in used_boxes]


def group_shapes(
    path: Path,
    image_record: RawInstance,
    points: Sequence[UngroupedShape],
    boxes: Sequence[UngroupedShape] = (),
) -> list[RawInstance]:
    """Groups one image's points by group id, or else by enclosing box.

    Returns:
        The instances, then the boxes without points; or `[image_record]` if there are no shapes.
        Without any group or box, each point is an instance for `merge_ungrouped_points`.
    """
    image_name = image_record.image_name
    check_instance_count(path, image_name, len(boxes))
    if len(points) > MAX_UNGROUPED_POINTS:
        reason = f"{image_name} has over {MAX_UNGROUPED_POINTS:,} points"
        raise InputError(path, reason, "Crop the image")
    if points and not boxes and all(point.group_id is None for point in points):
        return [
            image_record._replace(points={name: (x, y)}, is_ungrouped=True)
            for name, (x, y), *_ in points
        ]
    box_by_key: dict[object, UngroupedShape] = {
        ("box", index) if box.group_id is None else ("group", box.group_id): box
        for index, box in enumerate(boxes)
    }
    box_keys = list(box_by_key)
    bounds = np.reshape([box.coordinates for box in box_by_key.values()], (-1, 4))
    is_single_instance = _is_single_instance(points, bounds)
    is_single_keypoint = len({point.name for point in points}) == 1
    matches = _match_boxes(points, list(box_by_key.values())) if boxes else {}

    def get_instance_key(index: int, point: UngroupedShape) -> object:
        if point.group_id is not None:
            return "group", point.group_id
        if index in matches:
            return box_keys[matches[index]]
        return ("point", index) if is_single_keypoint else None  # one keypoint needs no grouping

    points_by_key: dict[object, dict[str, Point]] = {}
    for index, point in enumerate(points):
        key = get_instance_key(index, point)
        if key is None and np.isnan(point.coordinates[0]):
            continue
        instance_points = points_by_key.setdefault(key, {})
        if point.name in instance_points or (key is None and not is_single_instance):
            raise _build_ambiguity_error(path, image_name, point.name)
        instance_points[point.name] = (point.coordinates[0], point.coordinates[1])
    if None in points_by_key:  # the only instance also gets the points outside its box
        assigned_keys = points_by_key.keys() - {None}
        merged = {name: xy for group in points_by_key.values() for name, xy in group.items()}
        points_by_key = {assigned_keys.pop() if len(assigned_keys) == 1 else None: merged}

    instances = []
    for key in points_by_key | box_by_key:
        instance = image_record._replace(points=points_by_key.get(key, {}))
        if box := box_by_key.get(key):
            instance = instance._replace(box=box.coordinates, object_name=box.name)
        instances.append(instance)
    return instances or [image_record]


def _are_class_names(name_counts: Sequence[collections.Counter[str]]) -> bool:
    """Returns whether the names of ungrouped points, counted in each image, are those of classes.

    Keypoints of one class are about equally frequent in an image, and objects of two are not.
    """
    names = set().union(*name_counts)
    crowded_counts = [counts for counts in name_counts if max(counts.values()) > 1]
    unequal_count = sum(
        len(counts) < len(names) or len(set(counts.values())) > 1 for counts in crowded_counts
    )
    return unequal_count >= max(_MIN_UNEQUAL_IMAGES, _MIN_UNEQUAL_FRACTION * len(name_counts))


def merge_ungrouped_points(path: Path, instances: Sequence[RawInstance]) -> list[RawInstance]:
    """Merges each image's ungrouped points into one instance, unless each is an object itself."""
    points_by_key: dict[tuple[str, str], list[RawInstance]] = {}
    for instance in instances:
        if instance.is_ungrouped:
            key = (instance.image_name, instance.object_name)
            points_by_key.setdefault(key, []).append(instance)
    counts_by_key = {
        key: collections.Counter(name for point in points for name in point.points)
        for key, points in points_by_key.items()
    }
    if not any(name for _, name in counts_by_key) and _are_class_names([*counts_by_key.values()]):
        _log.info("%s: each point is read as an object, whose class is the point's name", path)
        return list(instances)
    results = []
    for instance in instances:
        key = (instance.image_name, instance.object_name)
        if not instance.is_ungrouped or len(counts_by_key[key]) == 1:
            results.append(instance)
        elif instance is points_by_key[key][0]:
            ((name, count),) = counts_by_key[key].most_common(1)
            if count > 1:
                raise _build_ambiguity_error(path, instance.image_name, name)
            points = dict(item for point in points_by_key[key] for item in point.points.items())
            results.append(instance._replace(points=points))
    return results
