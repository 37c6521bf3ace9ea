"""Reads keypoint label files, detecting the format from the suffix and the content."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import yaml

from diss_jax.labels import coco, cvat, label_studio, labelme, tables, yolo
from diss_jax.labels.assembly import assemble_labels
from diss_jax.labels.label_set import Labels
from diss_jax.labels.records import Label, LabelledImage, RawInstance
from metrology_core.errors import InputError
from metrology_core.io.directories import list_files_recursively
from metrology_core.io.files import read_text

__all__ = ["Label", "LabelledImage", "Labels", "Origin", "read_labels"]

Origin = Literal["centre", "corner"]

MAX_BYTES = 500_000_000
_SUPPORTED_FORMATS = (
    "COCO keypoints, CVAT XML, LabelMe, Label Studio JSON, a YOLO data set's YAML, DeepLabCut's "
    "CSV, or a CSV of image,keypoint,x,y"
)
_CENTRE_ORIGIN_FORMATS = (tables.DEEPLABCUT_FORMAT, tables.POINT_TABLE_FORMAT)
_PARSER_ERRORS = (ElementTree.ParseError, yaml.YAMLError, RecursionError)
_CONTENT_ERRORS = (ValueError, TypeError, AttributeError, IndexError, OverflowError)

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _convert_reader_errors(path: Path) -> Iterator[None]:
    """Raises `InputError` for any exception of a reader, since readers assume well-formed input."""
    hint = f"Export the labels again as {_SUPPORTED_FORMATS}"
    try:
        yield
    except KeyError as error:
        raise InputError(path, f"the entry {error} is missing", hint) from error
    except (*_PARSER_ERRORS, *_CONTENT_ERRORS) as error:
        detail = " ".join(str(error).split())
        reason = f"the label file is damaged or of another format ({detail:.200})"
        raise InputError(path, reason, hint) from error


def _read_json_file(path: Path) -> tuple[str, list[RawInstance]]:
    content = json.loads(read_text(path, MAX_BYTES))
    if isinstance(content, list):
        return "Label Studio", label_studio.read_label_studio(path, content)
    if labelme.is_labelme(content):
        return "LabelMe", labelme.read_labelme(path, content, path.parent)
    return "COCO", coco.read_coco(path, content)


def _read_labelme_directory(directory: Path) -> list[RawInstance]:
    instances = []
    path_by_image: dict[str, Path] = {}
    for path in list_files_recursively(directory):
        if path.suffix.lower() == ".json":
            with _convert_reader_errors(path):
                content = json.loads(read_text(path, MAX_BYTES))
                if labelme.is_labelme(content):
                    instances += labelme.read_labelme(path, content, directory)
                    image_name = instances[-1].image_name
                    if (first_path := path_by_image.setdefault(image_name, path)) != path:
                        reason = f"{image_name} is also labelled in {first_path.name}"
                        raise InputError(path, reason, "Remove one of them, or correct imagePath")
    if not instances:
        reason = "the directory has no LabelMe files"
        raise InputError(directory, reason, f"Give a file: {_SUPPORTED_FORMATS}")
    return instances


def _read_instances(path: Path, for_testing: bool) -> tuple[str, list[RawInstance]]:
    """Returns the name of the file's format, and its instances."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return "LabelMe", _read_labelme_directory(path)
    if suffix == ".json":
        return _read_json_file(path)
    if suffix == ".xml":
        root = ElementTree.fromstring(read_text(path, MAX_BYTES).lstrip())
        return "CVAT", cvat.read_cvat(path, root)
    if suffix in (".yaml", ".yml"):
        return "YOLO", yolo.read_yolo(path, for_testing)
    if suffix in (".csv", ".tsv", ".txt"):
        return tables.read_label_table(path)
    reason = f"no label format is known for the suffix {suffix!r}"
    raise InputError(path, reason, f"Give {_SUPPORTED_FORMATS}")


def read_labels(
    path: Path,
    origin: Origin | None = None,
    object_name: str | None = None,
    for_testing: bool = False,
) -> Labels:
    """Reads a label file of any supported format, or a directory of LabelMe files.

    Args:
        path: The file or directory.
        origin: The point of the first pixel that is (0, 0) in the file. Defaults to the format's.
        object_name: The only class to keep; by default, all are kept.
        for_testing: Selects a YOLO data set's validation split instead of its training split,
            and counts every image that may be background as such.

    Returns:
        The labelled images, in file order. The first pixel's centre is (0, 0).
    """
    with _convert_reader_errors(path):
        format_name, instances = _read_instances(path, for_testing)
        origin = origin or ("centre" if format_name in _CENTRE_ORIGIN_FORMATS else "corner")
        shift_px = 0.5 if origin == "corner" else 0
        labels = assemble_labels(path, instances, object_name, shift_px, for_testing)
    instance_count = sum(len(image.points_px) for image in labels.images)
    counts = f"{instance_count} objects in {len(labels.images)} images"
    _log.info("%s: %s, %s, (0, 0) at a pixel's %s", path, format_name, counts, origin)
    is_point_table = format_name == tables.POINT_TABLE_FORMAT
    return dataclasses.replace(labels, allows_capture_directories=is_point_table)
