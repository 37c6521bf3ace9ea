"""Reads CVAT's XML formats, for images and for video."""

import collections
import posixpath
from pathlib import Path
from xml.etree.ElementTree import Element

from diss_jax.labels.grouping import UngroupedShape, attach_boxes, group_shapes, rotate_box
from diss_jax.labels.interpolation import parse_frame_index
from diss_jax.labels.records import MISSING_POINT, EmptyStatus, Point, RawInstance, parse_image_size
from metrology_core.errors import InputError

type _AnnotatedImage = tuple[RawInstance, list[Element]]  # the image's record, and its shapes

_SIZE_KEYS = ("width", "height")
_BACKGROUND_TAG = "background"


def _parse_points(shape: Element) -> list[Point]:
    """Returns the shape's points. An `occluded` point is labelled; an `outside` one is missing."""
    pairs = [pair.split(",") for pair in shape.attrib["points"].split(";")]
    is_outside = shape.get("outside") == "1"
    return [MISSING_POINT if is_outside else (float(x), float(y)) for x, y in pairs]


def _get_group_id(shape: Element) -> str | None:
    return None if shape.get("group_id", "0") == "0" else shape.get("group_id")


def _parse_area(shape: Element) -> UngroupedShape | None:
    """Returns the outline of any shape that covers an object, or else None."""

    def parse_numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    rotation_deg = float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            outline = rotate_box(parse_numbers("xtl", "ytl", "xbr", "ybr"), rotation_deg)
        case "ellipse":
            x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
            box = [x - radius_x, y - radius_y, x + radius_x, y + radius_y]
            outline = rotate_box(box, rotation_deg)
        case "mask":
            left, top, width, height = parse_numbers("left", "top", "width", "height")
            outline = rotate_box([left, top, left + width, top + height], 0)
        case "polygon" | "polyline":
            outline = _parse_points(shape)
        case _:
            return None
    return UngroupedShape.from_outline(shape.attrib["label"], outline, _get_group_id(shape))


def _parse_instances(
    path: Path, image_record: RawInstance, shapes: list[Element], multipoint_labels: set[str]
) -> list[RawInstance]:
    """Returns one image's instances.

    A skeleton is one instance, and so is a points shape with one of `multipoint_labels`. Any other
    points shape is a single keypoint, named by its label.
    """
    skeletons = []
    points = []
    boxes = []
    lines = []
    for shape in shapes:
        label = shape.attrib["label"]
        if shape.tag == "skeleton" or (shape.tag == "points" and label in multipoint_labels):
            if shape.tag == "points":
                entries = [(str(n), point) for n, point in enumerate(_parse_points(shape), 1)]
            else:
                children = shape.findall("points")
                entries = [(child.attrib["label"], _parse_points(child)[0]) for child in children]
            if len(dict(entries)) < len(entries):
                reason = f"two keypoints of {label} have the same name"
                raise InputError(path, reason, "Rename them")
            skeleton = image_record._replace(points=dict(entries), object_name=label)
            if shape.get("outside") != "1":
                skeletons.append((skeleton, _get_group_id(shape)))
        elif shape.tag == "points":
            points.append(UngroupedShape(label, _parse_points(shape)[0], _get_group_id(shape)))
        elif shape.get("outside") != "1" and (area := _parse_area(shape)):
            if shape.tag == "polyline":
                lines.append(image_record._replace(box=area.coordinates))
            else:
                boxes.append(area)
    instances, boxes = attach_boxes(path, skeletons, boxes)
    return instances + lines + group_shapes(path, image_record, points, boxes)


def _split_points(shapes: list[Element]) -> tuple[frozenset[Point], frozenset[Point]]:
    """Returns the keyed points and the interpolated ones. Each point of a skeleton has a flag."""
    keyed_points: set[Point] = set()
    interpolated_points: set[Point] = set()
    for shape in shapes:
        for element in shape.iter("points"):
            is_keyed = element.get("keyframe", shape.get("keyframe")) != "0"
            (keyed_points if is_keyed else interpolated_points).update(_parse_points(element))
    keyed_points.discard(MISSING_POINT)
    return frozenset(keyed_points), frozenset(interpolated_points - keyed_points)


def _collect_keyframes(path: Path, root: Element) -> list[_AnnotatedImage]:
    """Returns a video's frames that have a keyed point, named as CVAT exports them."""
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        reason = "the file holds the tracks of several tasks, whose frame numbers are ambiguous"
        raise InputError(path, reason, "Export as CVAT for images, or one task at a time")
    image_size = parse_image_size(
        *(root.findtext(f"meta//original_size/{key}") for key in _SIZE_KEYS)
    )
    shapes_by_frame: dict[int, list[Element]] = {}
    for track in tracks:
        inherited = {key: value for key, value in track.items() if key in ("label", "group_id")}
        for shape in track:
            shape.attrib.update(inherited)
            shapes_by_frame.setdefault(int(shape.attrib["frame"]), []).append(shape)
    images = []
    for index, shapes in sorted(shapes_by_frame.items()):
        keyed_points, interpolated_points = _split_points(shapes)
        record = RawInstance(
            f"frame_{index:06}.png",
            {},
            image_size,
            empty_status=EmptyStatus.UNLABELLED,
            interpolated_points=interpolated_points,
        )
        images.append((record, shapes if keyed_points else []))
    return images


def _collect_images(path: Path, root: Element) -> list[_AnnotatedImage]:
    """Returns the images. Duplicate names get their subset, a directory in a project's export."""
    elements = root.findall("image")
    name_counts = collections.Counter(element.attrib["name"] for element in elements)
    is_video = any(mode.text == "interpolation" for mode in root.iterfind("meta//mode"))
    images: dict[str, _AnnotatedImage] = {}
    for index, element in enumerate(elements):
        name = element.attrib["name"]
        image_size = parse_image_size(*map(element.get, _SIZE_KEYS))
        if name_counts[name] > 1:
            name = posixpath.join(element.get("subset", ""), name)
        if name in images:
            hint = "Give the tasks different subsets, or export one task at a time"
            raise InputError(path, f"several images are named {name}", hint)
        record = RawInstance(name, {}, image_size, frame_index=parse_frame_index(name))
        if is_video:
            frame_index = int(element.get("id", index))
            record = record._replace(frame_index=frame_index, empty_status=EmptyStatus.UNLABELLED)
        if any(tag.attrib["label"].lower() == _BACKGROUND_TAG for tag in element.iterfind("tag")):
            record = record._replace(empty_status=EmptyStatus.BACKGROUND)
        shapes = list(element)
        images[name] = (record._replace(interpolated_points=_split_points(shapes)[1]), shapes)
    return list(images.values())


def _check_point_counts(path: Path, instances: list[RawInstance]) -> None:
    """Requires one count of numbered points per class: an omitted point renumbers the rest."""
    first_by_class: dict[str, RawInstance] = {}
    for instance in instances:
        if "1" in instance.points and instance.object_name and not instance.is_ungrouped:
            first = first_by_class.setdefault(instance.object_name, instance)
            if len(first.points) != len(instance.points):
                image_names = f"{instance.image_name} and {first.image_name}"
                reason = f"{image_names} have different numbers of unnamed points"
                hint = "Give each object all its points in one order, or use a skeleton"
                raise InputError(path, reason, hint)


def read_cvat(path: Path, root: Element) -> list[RawInstance]:
    """Returns the instances below the XML element `root`."""
    if root.tag != "annotations":
        reason = f"the root element is <{root.tag}>, which holds no CVAT labels"
        raise InputError(path, reason, "Export as CVAT for images or, from Label Studio, as JSON")
    if root.find("image") is not None and root.find("track") is not None:
        reason = "the file has both <image> and <track> elements"
        raise InputError(path, reason, "Export as either CVAT for images or CVAT for video")
    images = _collect_images(path, root) or _collect_keyframes(path, root)
    multipoint_labels = {
        shape.attrib["label"]
        for _, shapes in images
        for shape in shapes
        if shape.tag == "points" and len(_parse_points(shape)) > 1
    }
    instances = [
        instance
        for image_record, shapes in images
        for instance in _parse_instances(path, image_record, shapes, multipoint_labels)
    ]
    _check_point_counts(path, instances)
    return instances
