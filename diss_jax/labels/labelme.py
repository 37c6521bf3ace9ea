"""Reads LabelMe's JSON format, which has one file per image."""

import base64
import hashlib
import io
import logging
import math
import os
import posixpath
from pathlib import Path, PureWindowsPath
from typing import Any

import cv2
import numpy as np
import PIL.Image

from diss_jax.labels.grouping import UngroupedShape, group_shapes, rotate_box
from diss_jax.labels.records import EmptyStatus, RawInstance, compute_bounds, parse_image_size
from metrology_core import images
from metrology_core.errors import InputError
from metrology_core.io.directories import IMAGE_SUFFIXES, resolve_unicode_path
from metrology_core.io.files import get_cache_directory, read_bytes, write_bytes

_JPEG_BLOCK_PX = 8
_MAX_BLOCK_DIFFERENCE = 5 / 255  # LabelMe compresses a JPEG again, which keeps each block's mean

_log = logging.getLogger(__name__)


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content


def _extract_image(path: Path, content: bytes) -> Path:
    """Returns a file in the cache with the image `content`, named as the label file `path`."""
    try:
        suffix = str(PIL.Image.open(io.BytesIO(content)).format).lower()
    except (OSError, PIL.Image.DecompressionBombError) as error:
        raise InputError(path, "imageData is not an image", "Save the file again") from error
    directory = get_cache_directory() / "labelme" / hashlib.sha256(content).hexdigest()
    image_path = directory / f"{path.stem}.{suffix}"
    if not image_path.exists():
        write_bytes(image_path, content)
    return image_path


def _compute_difference(first_path: Path, second_path: Path) -> float:
    """Returns the largest difference between two images' block means, from 0 to 1."""
    first, second = (
        images.convert_to_unit_range(images.convert_to_grey(images.read_image(path)))
        for path in (first_path, second_path)
    )
    if first.shape != second.shape:
        return math.inf
    block_means = cv2.blur(first - second, (_JPEG_BLOCK_PX, _JPEG_BLOCK_PX), anchor=(0, 0))
    return float(np.abs(block_means[::_JPEG_BLOCK_PX, ::_JPEG_BLOCK_PX]).max())


def _find_namesakes(path: Path, stated_path: Path) -> list[Path]:
    """Returns the images with the stem of the label file `path`, beside it or `stated_path`."""
    suffixes = [
        stated_path.suffix,
        *sorted(IMAGE_SUFFIXES),
        *map(str.upper, sorted(IMAGE_SUFFIXES)),
    ]
    candidates = (
        resolve_unicode_path(directory / (path.stem + suffix))
        for directory in dict.fromkeys([stated_path.parent, path.parent])
        for suffix in dict.fromkeys(suffixes)
        if suffix.lower() in IMAGE_SUFFIXES
    )
    return list(filter(os.path.isfile, candidates))


def _identify_image(path: Path, content: dict[str, Any]) -> Path | None:
    """Returns the image that was labelled, or None if `imagePath` is the only evidence.

    Renaming a label file and its image leaves the old name in `imagePath`.
    """
    stated_name = PureWindowsPath(content.get("imagePath") or "").as_posix()
    stated_path = resolve_unicode_path(Path(os.path.normpath(path.parent / stated_name)))
    stated_paths = list(filter(os.path.isfile, [stated_path]))
    namesakes = _find_namesakes(path, stated_path)
    if content.get("imageData"):
        embedded = base64.b64decode(content["imageData"])
        candidates = list(dict.fromkeys(namesakes + stated_paths))
        for candidate in candidates:
            if (
                candidate.stat().st_size == len(embedded)
                and read_bytes(candidate, len(embedded)) == embedded
            ):
                return candidate
        embedded_path = _extract_image(path, embedded)
        differences = [_compute_difference(embedded_path, candidate) for candidate in candidates]
        if min(differences, default=math.inf) <= _MAX_BLOCK_DIFFERENCE:
            return candidates[np.argmin(differences)]
        if candidates:
            message = "%s: %s is not the image that was labelled, so imageData is used"
            _log.warning(message, path, candidates[0].name)
        return embedded_path
    if not namesakes or any(
        stated.samefile(other) for stated in stated_paths for other in namesakes
    ):
        return None
    if stated_paths and stated_path.stem == path.stem:
        return None
    if stated_paths or len(namesakes) > 1:
        other_name = (stated_paths + namesakes[1:])[0].name
        reason = f"the labels may belong to {namesakes[0].name} or, by imagePath, to {other_name}"
        raise InputError(path, reason, "Set imagePath to the image, and give both files one stem")
    return namesakes[0]


def read_labelme(path: Path, content: dict[str, Any], root_directory: Path) -> list[RawInstance]:
    """Returns the instances, with the image named relative to `root_directory`, above `path`."""
    subdirectory = path.parent.relative_to(root_directory).as_posix()
    image_path = _identify_image(path, content)
    if image_path is None:
        stated_path = PureWindowsPath(content["imagePath"])
        image_name = posixpath.join(
            "" if stated_path.anchor else subdirectory, stated_path.as_posix()
        )
    elif image_path.is_relative_to(get_cache_directory() / "labelme"):
        image_name = posixpath.join(subdirectory, image_path.name)
    else:
        image_name = Path(os.path.relpath(image_path, root_directory)).as_posix()
    image_record = RawInstance(
        posixpath.normpath(image_name),
        {},
        parse_image_size(content.get("imageWidth"), content.get("imageHeight")),
        empty_status=EmptyStatus.BACKGROUND,
        image_path=image_path,
    )
    points = []
    boxes = []
    other_shapes = []
    for shape in content["shapes"]:
        vertices = [(float(x), float(y)) for x, y in shape["points"]]
        label = "" if shape["label"] is None else str(shape["label"]).strip()
        group_id = shape.get("group_id")
        match (shape.get("shape_type") or "polygon").lower():
            case "point":
                (vertex,) = vertices
                points.append(UngroupedShape(label, vertex, group_id))
                continue
            case "rectangle" | "mask" if len(vertices) == 2:
                vertices = rotate_box(compute_bounds(vertices), 0)
            case "circle":
                x, y = vertices[0]
                radius = math.dist(*vertices)
                vertices = rotate_box([x - radius, y - radius, x + radius, y + radius], 0)
            case "line" | "linestrip" | "points":
                other_shapes.append(image_record._replace(box=compute_bounds(vertices)))
                continue
        boxes.append(UngroupedShape.from_outline(label, vertices, group_id))
    return group_shapes(path, image_record, points, boxes) + other_shapes
