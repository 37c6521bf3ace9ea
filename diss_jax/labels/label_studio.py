"""Reads Label Studio's JSON export, whose coordinates are percentages of the image size."""

import base64
import logging
import urllib.parse
from pathlib import Path
from typing import Any

import numpy as np

from diss_jax.labels.grouping import UngroupedShape, group_shapes, rotate_box
from diss_jax.labels.records import EmptyStatus, Point, RawInstance, check_distinct_names
from metrology_core.errors import InputError
from metrology_core.io.directories import is_image

_SHAPE_TYPES = ("keypoint", "rectangle", "ellipse", "polygon")
_NAME_KEYS = (*(f"{shape_type}labels" for shape_type in _SHAPE_TYPES), "labels", "choices")

_log = logging.getLogger(__name__)


def _parse_url(url: str) -> str:
    """Returns the image's path in the URL of an upload, a local file or an object in a bucket."""
    scheme, separator, address = url.partition("://")
    if separator and scheme in ("s3", "gs", "azure-blob"):  # the key is not percent-encoded
        return "/" + address.partition("/")[2]
    parts = urllib.parse.urlsplit(url)
    query = urllib.parse.parse_qs(parts.query)
    if "fileuri" in query:
        uri = query["fileuri"][0]
        if "://" not in uri:
            uri = base64.urlsafe_b64decode(uri.replace(" ", "+") + "==").decode()
        return _parse_url(uri)
    return "/" + (query["d"][0] if "d" in query else urllib.parse.unquote(parts.path)).lstrip("/")


def _find_image_names(data: dict[str, Any]) -> list[str]:
    """Returns the images in a task's `data`, whose keys are the user's choice."""
    urls = [
        url for value in data.values() for url in (value if isinstance(value, list) else [value])
    ]
    names = [_parse_url(url) for url in urls if isinstance(url, str)]
    return list(dict.fromkeys(name for name in names if is_image(Path(name)))) or names[:1]


def _find_image_name(path: Path, data: dict[str, Any], result: dict[str, Any]) -> str:
    """Returns the image that `result` is drawn on."""
    value = data.get(result.get("to_name", "image"))
    if isinstance(value, list):
        value = value[result["item_index"]]
    if isinstance(value, str):
        return _parse_url(value)
    names = _find_image_names(data)
    if "item_index" in result:
        return names[result["item_index"]]
    if len(names) > 1 and "original_width" in result:
        reason = f"a shape may be on {names[0]} or on {names[1]}"
        raise InputError(path, reason, "Give each Image tag the name of its field in data")
    return names[0]


def _parse_outline(shape_type: str, value: dict[str, Any], scale: np.ndarray) -> list[Point]:
    """Returns a shape's vertices in pixels. A rectangle rotates about its first corner."""
    if shape_type == "polygon":
        return [(x, y) for x, y in (np.array(value["points"], float) * scale).tolist()]
    x, y = (np.array([value["x"], value["y"]], float) * scale).tolist()
    if shape_type == "keypoint":
        return [(x, y)]
    if shape_type == "ellipse":
        radius_x, radius_y = scale * (value["radiusX"], value["radiusY"])
        box = [x - radius_x, y - radius_y, x + radius_x, y + radius_y]
    else:
        width, height = scale * (value["width"], value["height"])
        box = [x, y, x + width, y + height]
    return rotate_box(box, float(value.get("rotation") or 0), (x, y))


def _find_name(shape: dict[str, Any], results: list[dict[str, Any]]) -> str:
    """Returns the label in `shape` or in the `results` with its id, or else its tag's name."""
    names = (entry["value"].get(key) for key in _NAME_KEYS for entry in (shape, *results))
    return str((next(filter(None, names), None) or [shape["from_name"]])[0])


def _parse_results(
    path: Path, image_name: str, results: list[dict[str, Any]], relations: list[dict[str, Any]]
) -> list[RawInstance]:
    """Returns the instances in one image's `results`."""
    results_by_id: dict[Any, list[dict[str, Any]]] = {}
    for result in results:
        if "id" in result:
            results_by_id.setdefault(result["id"], []).append(result)
    points = []
    boxes = []
    image_size = None
    status = EmptyStatus.BACKGROUND
    for result in results:
        shape_type = result["type"].removesuffix("labels")
        if shape_type not in _SHAPE_TYPES:
            status = EmptyStatus.UNLABELLED if "original_width" in result else status
            continue
        image_size = (int(result["original_width"]), int(result["original_height"]))
        if result.get("image_rotation"):
            reason = f"{image_name} was rotated while it was labelled"
            raise InputError(path, reason, "Label the image again without rotating it")
        outline = _parse_outline(shape_type, result["value"], np.divide(image_size, 100))
        name = _find_name(result, results_by_id.get(result.get("id"), []))
        if shape_type == "keypoint":
            points.append((result, UngroupedShape(name, outline[0])))
        else:
            boxes.append(UngroupedShape.from_outline(name, outline, result["id"]))

    box_ids = {box.group_id for box in boxes}
    related_boxes: dict[Any, set[Any]] = {}
    for relation in relations:
        ids = {relation["from_id"], relation["to_id"]}
        for point_id in ids - box_ids:
            related_boxes.setdefault(point_id, set()).update(ids & box_ids)
    parent_ids = {result.get("parentID") for result, _ in points} - {None}
    grouped_points = []
    for result, point in points:
        point_id = result.get("id")
        related_ids = related_boxes.get(point_id, set())
        group_id = result.get("parentID") or (point_id if point_id in parent_ids else None)
        if group_id is None and len(related_ids) == 1:
            (group_id,) = related_ids
        grouped_points.append(point._replace(group_id=group_id))
    image_record = RawInstance(image_name, {}, image_size, empty_status=status)
    return group_shapes(path, image_record, grouped_points, boxes)


def _parse_annotation(
    path: Path, data: dict[str, Any], results: list[dict[str, Any]]
) -> list[RawInstance]:
    relations = [result for result in results if result["type"] == "relation"]
    results_by_image: dict[str, list[dict[str, Any]]] = {}
    for result in results:
        if "value" in result:
            results_by_image.setdefault(_find_image_name(path, data, result), []).append(result)
    return [
        instance
        for name, image_results in (
            results_by_image or {_find_image_name(path, data, {}): []}
        ).items()
        for instance in _parse_results(path, name, image_results, relations)
    ]


def _get_priority(annotation: dict[str, Any]) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""


def read_label_studio(path: Path, tasks: list[dict[str, Any]]) -> list[RawInstance]:
    """Returns the instances of each task's ground-truth annotation, or else of its latest."""
    if not all("data" in task and "annotations" in task for task in tasks):
        reason = "the JSON list does not consist of tasks with annotations"
        raise InputError(path, reason, "From Label Studio, export as JSON and not JSON-MIN")
    instances = []
    annotated_names: list[str] = []
    skipped_count = 0
    for task in tasks:
        annotations = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
        if annotations:
            results = max(annotations, key=_get_priority)["result"]
            task_instances = _parse_annotation(path, task["data"], results)
            annotated_names += {instance.image_name for instance in task_instances}
            instances += task_instances
        else:
            name = _find_image_name(path, task["data"], {})
            instances.append(RawInstance(name, {}, empty_status=EmptyStatus.UNLABELLED))
        skipped_count += len(annotations[1:])
    check_distinct_names(path, annotated_names)
    if skipped_count:
        message = "%s: left out %d annotations, for the ground truth or the latest"
        _log.info(message, path, skipped_count)
    return instances
