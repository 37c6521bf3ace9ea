"""Reads and writes COCO keypoints, as CVAT exports and imports them."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diss_jax.labels.grouping import rotate_box
from diss_jax.labels.interpolation import parse_frame_index
from diss_jax.labels.records import (
    LabelledImage,
    RawInstance,
    check_distinct_names,
    compute_bounds,
    parse_image_size,
)
from metrology_core.errors import InputError
from metrology_core.io import files

_EXPORT_HINT = "Export the labels again as COCO keypoints"
_PREDICTION_DESCRIPTION = "Predicted by diss_jax"


def _get_attributes(annotation: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes that CVAT adds to an annotation."""
    attributes = annotation.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _parse_annotation(
    path: Path, image_record: RawInstance, annotation: dict[str, Any], category: dict[str, Any]
) -> RawInstance:
    instance = image_record._replace(object_name=str(category["name"]))
    if any(annotation.get("bbox") or ()):
        x, y, width, height = map(float, annotation["bbox"])
        box = [x, y, x + width, y + height]
        outline = rotate_box(box, float(_get_attributes(annotation).get("rotation", 0)))
        instance = instance._replace(box=compute_bounds(outline))
    if not annotation.get("keypoints"):
        return instance
    names = list(map(str, category["keypoints"]))
    values = np.array(annotation["keypoints"], float)
    if len(set(names)) < len(names):
        reason = f"two keypoints of {category['name']} have the same name"
        raise InputError(path, reason, "Rename them")
    expected_count = 3 * len(names)
    if values.shape != (expected_count,):
        reason = (
            f"{instance.image_name} has {values.size} keypoint values "
            f"where {expected_count} are needed"
        )
        raise InputError(path, reason, _EXPORT_HINT)
    triples = values.reshape(-1, 3)
    if np.isnan(triples[triples[:, 2] != 0]).any():
        reason = f"a point of {instance.image_name} is not a number"
        raise InputError(path, reason, "Set its visibility to 0")
    return instance.parse_points(names, triples.tolist())


def _parse_image(image: dict[str, Any], has_tracks: bool) -> RawInstance:
    name = str(image["file_name"])
    image_size = parse_image_size(image.get("width"), image.get("height"))
    frame_index = int(image["id"]) if has_tracks else parse_frame_index(name)
    return RawInstance(name, {}, image_size, frame_index=frame_index)


def read_coco(path: Path, content: dict[str, Any]) -> list[RawInstance]:
    """Returns the instances in the parsed JSON `content`, in the order of its images."""
    annotations = content["annotations"]
    # CVAT's `keyframe` attribute is no help: it is false for manually placed skeletons too.
    has_tracks = any("track_id" in _get_attributes(annotation) for annotation in annotations)
    image_records = {image["id"]: _parse_image(image, has_tracks) for image in content["images"]}
    if len(image_records) < len(content["images"]):
        raise InputError(path, "several images have the same id", _EXPORT_HINT)
    check_distinct_names(path, (record.image_name for record in image_records.values()))
    if not any(annotation.get("keypoints") for annotation in annotations):
        reason = f"none of the {len(annotations)} annotations has keypoints"
        hint = "From CVAT, export as CVAT for images: COCO leaves plain points out"
        raise InputError(path, reason, hint)
    categories = {category["id"]: category for category in content["categories"]}
    if len(categories) < len(content["categories"]):
        raise InputError(path, "several categories have the same id", _EXPORT_HINT)
    instances_by_id: dict[Any, list[RawInstance]] = {image_id: [] for image_id in image_records}
    for annotation in annotations:
        image_id = annotation["image_id"]
        if image_id not in image_records:
            reason = f"an annotation is for image id {image_id!r}, which is not listed"
            raise InputError(path, reason, _EXPORT_HINT)
        category = categories[annotation["category_id"]]
        instance = _parse_annotation(path, image_records[image_id], annotation, category)
        instances_by_id[image_id].append(instance)
    return [
        instance
        for image_id, instances in instances_by_id.items()
        for instance in instances or [image_records[image_id]]
    ]


def _format_annotation(points_px: np.ndarray, box_px: np.ndarray) -> dict[str, Any]:
    """Returns the geometry of [keypoint, 2] points, at least one finite, and their box or NaN."""
    points = np.round(points_px.astype(float) + 0.5, 3)
    finite_mask = np.isfinite(points_px).all(axis=1)
    has_box = np.isfinite(box_px).all()
    box = np.round(
        box_px.astype(float) + 0.5 if has_box else compute_bounds(points[finite_mask]), 3
    )
    box_size = (box[2:] - box[:2]).round(3)
    triples = (
        [x, y, 2] if is_finite else [0, 0, 0]
        for (x, y), is_finite in zip(points.tolist(), finite_mask, strict=True)
    )
    return {
        "segmentation": [],
        "area": float(box_size.prod()),
        "bbox": [*box[:2].tolist(), *box_size.tolist()],
        "iscrowd": 0,
        "keypoints": [value for triple in triples for value in triple],
        "num_keypoints": int(finite_mask.sum()),
    }


def write_coco_images(
    path: Path,
    classes: Sequence[str],
    keypoints: Sequence[str],
    images: Iterable[LabelledImage],
    class_keypoint_mask: np.ndarray | None = None,
    description: str = _PREDICTION_DESCRIPTION,
) -> None:
    """Writes `images`, which must have sizes. Entries with the same image name are merged.

    The [class, keypoint] `class_keypoint_mask` defaults to all keypoints for every class.
    """
    if class_keypoint_mask is None:
        class_keypoint_mask = np.ones((len(classes), len(keypoints)), bool)
    entries: dict[str, dict[str, Any]] = {}
    annotations: list[dict[str, Any]] = []
    for image in images:
        assert image.image_size
        width, height = image.image_size
        entry = {"file_name": image.image_name, "width": width, "height": height}
        entry = entries.setdefault(image.image_name, {"id": len(entries) + 1} | entry)
        for index, class_index in enumerate(map(int, image.class_indices)):
            points_px = image.points_px[index, class_keypoint_mask[class_index]]
            if np.isfinite(points_px).all(axis=1).any():
                annotation = {
                    "id": len(annotations) + 1,
                    "image_id": entry["id"],
                    "category_id": class_index + 1,
                    **_format_annotation(points_px, image.boxes_px[index]),
                }
                if image.scores is not None:
                    annotation["score"] = round(float(image.scores[index]), 4)
                annotations.append(annotation)
    categories = [
        {
            "id": index + 1,
            "name": name or "object",
            "supercategory": "",
            "keypoints": list(itertools.compress(keypoints, class_keypoint_mask[index])),
            "skeleton": [],
        }
        for index, name in enumerate(classes)
    ]
    content = {
        "info": {"description": description},
        "licenses": [],
        "categories": categories,
        "images": list(entries.values()),
        "annotations": annotations,
    }
    files.write_json(path, content)


def write_coco(
    path: Path,
    object_name: str,
    keypoints: Sequence[str],
    instances: Iterable[tuple[str, Sequence[int], np.ndarray]],
    description: str = _PREDICTION_DESCRIPTION,
) -> None:
    """Writes `instances` of one class: (image name, image size, [keypoint, 2] points)."""
    images = (
        LabelledImage.from_points(image_name, image_size, np.asarray(points_px)[None])
        for image_name, image_size, points_px in instances
    )
    write_coco_images(path, [object_name], keypoints, images, description=description)
