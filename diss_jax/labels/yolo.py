"""Reads a YOLO pose data set: a YAML file, and one text file of relative coordinates per image."""

import dataclasses
import functools
import logging
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
import yaml

from diss_jax.labels.interpolation import parse_frame_index
from diss_jax.labels.records import (
    MAX_KEYPOINTS,
    EmptyStatus,
    RawInstance,
    check_instance_count,
    format_names,
)
from metrology_core.errors import InputError
from metrology_core.images import read_header
from metrology_core.io.directories import (
    find_images,
    is_image,
    normalise_name,
    resolve_unicode_path,
    walk_directory,
)
from metrology_core.io.files import read_text

MAX_YAML_BYTES = 1_000_000
MAX_TEXT_BYTES = 50_000_000
_LABEL_LINE_START = re.compile(r"\s*\d+(\.0*)?\s+[\d.]")

_log = logging.getLogger(__name__)


def _list_trailing_paths(text: str) -> list[str]:
    """Returns the path `text`, followed by its trailing parts from longest to shortest."""
    path = PureWindowsPath(text)
    starts = range(bool(path.anchor), len(path.parts))
    return [path.as_posix(), *("/".join(path.parts[start:]) for start in starts)]


def _resolve_entry(path: Path, dataset_root: str, entry: str) -> Path:
    """Returns the existing path that `entry` of the file `path` refers to.

    The directory of `path` takes precedence over `dataset_root`, since data sets get moved.
    """
    entry_path = PureWindowsPath(entry)
    if entry_path.anchor:
        names = _list_trailing_paths(entry)
    else:
        # Roboflow writes ../train for a subdirectory.
        without_parents = "/".join(part for part in entry_path.parts if part != "..")
        # CVAT's lists start each path with data/, a directory that its export lacks.
        names = [entry_path.as_posix(), without_parents, without_parents.removeprefix("data/")]
    candidates = (
        resolve_unicode_path(path.parent / directory / name)
        for directory in ["", *_list_trailing_paths(dataset_root)]
        for name in names
    )
    if existing_path := next(filter(os.path.exists, candidates), None):
        return existing_path
    reason = f"{entry} is neither beside this file nor under {dataset_root or 'the key path'}"
    raise InputError(path, reason, "Correct the path")


def _list_split_images(path: Path, dataset_root: str, entries: str | list[str]) -> list[Path]:
    """Returns the absolute image paths of `entries`: directories, or text files that list them."""
    sources = []
    for entry in dict.fromkeys(entries) if isinstance(entries, list) else [entries]:
        source = _resolve_entry(path, dataset_root, entry)
        if source.suffix.lower() == ".txt":
            lines = filter(None, map(str.strip, read_text(source, MAX_TEXT_BYTES).splitlines()))
            sources += [_resolve_entry(source, dataset_root, line) for line in dict.fromkeys(lines)]
        else:
            sources.append(source)
    return [Path(os.path.normpath(image_path.absolute())) for image_path in find_images(sources)]


def _get_label_directory(image_directory: Path) -> Path:
    """Returns `image_directory`, with the last component named `images` as `labels`."""
    parts = list(image_directory.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return resolve_unicode_path(Path(*parts))


def _read_label_text(path: Path) -> str:
    return read_text(path, MAX_TEXT_BYTES) if path.stat().st_size else ""


def _pair_label_files(image_directory: Path) -> dict[Path, Path]:
    """Returns the label file of each image in `image_directory` that has one."""
    label_directory = _get_label_directory(image_directory)
    if not label_directory.is_dir():
        return {}
    label_by_stem: dict[str, Path] = {}
    for path in next(walk_directory(label_directory)).files:
        stem = normalise_name(path.stem)
        if path.suffix.lower() == ".txt" and label_by_stem.setdefault(stem, path) != path:
            reason = f"the name differs from {label_by_stem[stem].name} only in letter case or form"
            raise InputError(path, reason, "Rename one of them, and its image")
    image_paths = list(filter(is_image, next(walk_directory(image_directory)).files))
    image_by_label: dict[Path, Path] = {}
    for image_path in image_paths:
        label_path = label_by_stem.get(normalise_name(image_path.stem))
        if label_path and image_by_label.setdefault(label_path, image_path) != image_path:
            reason = f"it may belong to {image_by_label[label_path].name} or to {image_path.name}"
            raise InputError(label_path, reason, "Give each image a different stem")
    orphan_names = [
        path.name
        for path in label_by_stem.values()
        if path not in image_by_label and _LABEL_LINE_START.match(_read_label_text(path))
    ]
    if orphan_names:
        reason = f"{len(orphan_names)} label files have no image ({format_names(orphan_names)})"
        if len(image_by_label) < len(image_paths):  # as after renumbering only one of the two
            hint = "Give each pair one stem, or remove the label files of deleted images"
            raise InputError(label_directory, f"{reason}, and some images have none", hint)
        _log.warning("%s: %s, and are left out", label_directory, reason)
    return {image_path: label_path for label_path, image_path in image_by_label.items()}


def _index_by_class(values: Any) -> dict[str, Any]:
    """Returns a YAML list or mapping as a mapping from the class index, as text."""
    if isinstance(values, list):
        return {str(index): value for index, value in enumerate(values)}
    return values or {}


@dataclasses.dataclass(frozen=True)
class _LineFormat:
    """The layout of a label line, as the YAML file declares it. Keys are class indices, as text."""

    keypoint_count: int
    values_per_keypoint: int  # 3 with a visibility, otherwise 2
    class_names: dict[str, str]
    keypoint_names: dict[str, list[str]]

    @classmethod
    def from_yaml(cls, path: Path, content: dict[str, Any]) -> Self:
        keypoint_count, values_per_keypoint = map(int, content.get("kpt_shape") or (0, 0))
        if not (0 < keypoint_count <= MAX_KEYPOINTS and values_per_keypoint in (2, 3)):
            hint = "Give a YOLO pose data set's YAML, or DeepLabCut's CollectedData CSV"
            raise InputError(path, "the YAML file has no kpt_shape such as [4, 3]", hint)
        class_names = _index_by_class(content.get("names"))
        keypoint_names = _index_by_class(content.get("kpt_names"))
        for names in keypoint_names.values():
            if not (isinstance(names, list) and len(set(names)) == len(names) == keypoint_count):
                reason = f"kpt_names does not have {keypoint_count} different names for each class"
                raise InputError(path, reason, "Write them as 0: [base, tip]")
        return cls(keypoint_count, values_per_keypoint, class_names, keypoint_names)

    def parse_line(self, image_record: RawInstance, location: str, line: str) -> RawInstance:
        """Returns the instance on `line`, in pixels."""
        image_size = image_record.image_size
        assert image_size
        shape = (self.keypoint_count, self.values_per_keypoint)
        try:
            class_index, *values = map(float, line.replace(",", ".").split())
            class_key = str(int(class_index))
            box_centre, box_size = np.reshape(values[:4], (2, 2)) * image_size
            points = np.reshape(values[4:], shape)
        except (ValueError, OverflowError):
            reason = f"the line is not a class, a box and {shape[0]} x {shape[1]} numbers"
            raise InputError(location, reason, "Check it against kpt_shape") from None
        if self.values_per_keypoint == 2:
            points = np.column_stack([points, points.max(axis=1) > 0])
        instance = image_record._replace(
            box=[*(box_centre - box_size / 2), *(box_centre + box_size / 2)],
            object_name=self.class_names.get(class_key, class_key).strip(),
        )
        names = self.keypoint_names.get(class_key) or map(str, range(1, self.keypoint_count + 1))
        is_placeholder = (points[:, :2] == -1).all(axis=1, keepdims=True)  # in no unit
        triples = np.where(is_placeholder, points, points * (*image_size, 1))
        instance = instance.parse_points(names, triples.tolist())
        fractions = np.reshape(instance.labelled_points, (-1, 2)) / image_size
        if np.isnan(points).any() or (np.abs(fractions - 0.5) >= 0.51).any():
            reason = f"a point is at {np.abs(points[:, :2]).max():g}, outside the image"
            raise InputError(location, reason, "Give fractions of the image size, from 0 to 1")
        return instance


def _read_image_instances(
    image_name: str, image_path: Path, label_path: Path | None, line_format: _LineFormat
) -> list[RawInstance]:
    image_record = RawInstance(image_name, {}, frame_index=parse_frame_index(image_name))
    if label_path is None:
        return [image_record]
    image_record = image_record._replace(image_size=read_header(image_path).size)
    instances: list[RawInstance] = []
    for line_number, line in enumerate(_read_label_text(label_path).splitlines(), 1):
        if line.strip():
            location = f"{label_path}, line {line_number}"
            instances.append(line_format.parse_line(image_record, location, line))
            check_instance_count(label_path, image_name, len(instances))
    return instances or [image_record._replace(empty_status=EmptyStatus.BACKGROUND)]


def read_yolo(path: Path, for_testing: bool) -> list[RawInstance]:
    """Returns the instances of the `val` split if `for_testing`, and otherwise of `train`."""
    # `BaseLoader` constructs only strings, lists and dicts, so a name such as `no` stays a string.
    content = yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    # CVAT names the splits as its subsets: Train and Validation.
    content = {key.lower().replace("validation", "val"): value for key, value in content.items()}
    line_format = _LineFormat.from_yaml(path, content)
    directory = Path(os.path.normpath(path.absolute())).parent
    entries = content["val" if for_testing else "train"]
    pair_label_files = functools.cache(_pair_label_files)
    instances = []
    for image_path in _list_split_images(path, content.get("path", ""), entries):
        # A relative name does not change when the data set is moved, so its run can be resumed.
        is_below = image_path.is_relative_to(directory)
        image_name = (image_path.relative_to(directory) if is_below else image_path).as_posix()
        label_path = pair_label_files(image_path.parent).get(image_path)
        instances += _read_image_instances(image_name, image_path, label_path, line_format)
    return instances
