"""Reads the user's labelled images, their aligned photos, and unlabelled images or videos."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from diss_jax import photometry
from diss_jax.datasets.cad import Cad
from diss_jax.datasets.examples import Frame
from diss_jax.labels import Label, LabelledImage, Labels, Origin, read_labels
from diss_jax.photometry import InputKind, captures
from diss_jax.photometry.manifest import load_recorded_stereo
from diss_jax.photometry.solver import METHODS
from diss_jax.photometry.stereo import Stereo
from metrology_core import images
from metrology_core.console import create_progress_bar
from metrology_core.errors import InputError
from metrology_core.images import videos
from metrology_core.io.directories import find_media, resolve_unicode_path

MAX_IMAGES = 20_000  # per split
_MAX_NORMAL_ERROR_RAD = np.radians(3)


@dataclasses.dataclass(frozen=True)
class Files:
    """The user's training inputs.

    Attributes:
        labels: A label file, or a directory of LabelMe files. It may be None if `cad` is set.
        test_labels: Labels of other images, used only for scoring.
        photos: Contains one subdirectory of photos per labelled normal map, named as its image.
        unlabelled: Images, directories or videos.
        max_labels: Use only this many labelled images, from the first, and only their photos.
        label_origin: Where the label files put (0, 0); by default, the format's convention.
        input_kind: The kind of the labelled images; by default it is detected.
        object_name: The object class to learn, if the labels have several.
        stereo: The photometric stereo settings that compute normal maps from labelled captures,
            or that computed the labelled normal maps.
        cad: A mesh to render, and the camera's view of it.
        capture_method: The solver for labelled captures, if not that of `stereo`.
    """

    labels: Path | None
    test_labels: Path | None = None
    photos: Path | None = None
    unlabelled: Sequence[Path] = ()
    max_labels: int | None = None
    label_origin: Origin | None = None
    input_kind: InputKind | None = None
    object_name: str | None = None
    stereo: Stereo | None = None
    cad: Cad | None = None
    capture_method: str | None = None


def _check_image_count(labels_path: Path, image_count: int, hint: str) -> None:
    if image_count > MAX_IMAGES:
        reason = f"the labels refer to {image_count:,} images, and the limit is {MAX_IMAGES:,}"
        raise InputError(labels_path, reason, hint)


def check_input_kind(labels: Labels, image_name: str, image: np.ndarray, kind: InputKind) -> None:
    """Raises `InputError` if the detected kind of a labelled `image` is not `kind`."""
    if (detected_kind := photometry.detect_input_kind(image)) != kind:
        reason = f"the detected kind of {image_name} is {detected_kind}, but {kind} are expected"
        raise InputError(labels.path, reason, "Use one kind, or train with --input")


def build_overlap_error(test_labels_path: Path, image_name: str) -> InputError:
    """Returns the error for a test image that is also a training image."""
    reason = f"{image_name} is also a training image, which would bias the test error"
    return InputError(test_labels_path, reason, "Test on other images, or omit --test_labels")


def read_labelled_frames(
    labels: Labels, kind: InputKind, check_kind: bool = True
) -> Iterator[Frame]:
    """Yields one frame per labelled instance, cropped to its region.

    Args:
        labels: The instances to read.
        kind: The expected kind of every image.
        check_kind: Whether to detect each image's kind and raise if it differs from `kind`.
    """
    image_count = len(labels.instances)
    _check_image_count(labels.path, image_count, "Use fewer images, as with --max_labels")
    with create_progress_bar(f"Reading {labels.path.name}", image_count, "image") as progress:
        for label, image in labels.iterate_with_images():
            if check_kind:
                check_input_kind(labels, label.image_name, image, kind)
            frame = Frame(label.display_name, label.display_name, image, label.points_px)
            yield frame.crop(label.region)
            progress.update()


def _get_first_label(labels: Labels) -> LabelledImage:
    return next(image for image in labels.images if len(image.points_px))


def _check_class(labels: Labels, class_index: int) -> None:
    """Raises `InputError` unless the class has two objects, and a label for each keypoint."""
    points_px = np.concatenate(
        [image.points_px[image.class_indices == class_index] for image in labels.images]
    )
    has_several_classes = len(labels.classes) > 1
    suffix = f" of the class {labels.classes[class_index]}" if has_several_classes else ""
    if len(points_px) < 2:
        reason = "only one labelled image is used"
        if has_several_classes:
            reason = f"the images used have {len(points_px)} objects{suffix}"
        raise InputError(labels.path, reason, "Give at least two")
    is_missing = labels.class_keypoint_mask[class_index] & np.isnan(points_px).all(axis=(0, 2))
    if is_missing.any():
        name = labels.keypoints[is_missing.argmax()]
        reason = f"{name}{suffix} is labelled in none of the images used"
        raise InputError(labels.path, reason, "Label that keypoint, or remove it")


def read_training_labels(path: Path, files: Files) -> Labels:
    """Returns the first `files.max_labels` labels of `path`, validated for training."""
    labels = read_labels(path, files.label_origin, files.object_name)
    labels = labels.take_images(files.max_labels).drop_missing_background()
    _check_image_count(labels.path, len(labels.images), "Use fewer images, as with --max_labels")
    for class_index in range(len(labels.classes)):
        _check_class(labels, class_index)
    labels.check_distinct_images()
    stereo = files.stereo
    if stereo and files.capture_method:
        stereo = dataclasses.replace(stereo, method=files.capture_method)
    labels = labels.attach_stereo(stereo)
    first_label = _get_first_label(labels)
    expects_normals = files.stereo and not labels.stereo
    if expects_normals and photometry.detect_input_kind(labels.read_image(first_label)) == "photos":
        reason = f"{first_label.image_name} is a photo, but its directory lacks one for each light"
        raise InputError(path, reason, "Label one photo of each capture, or omit --lights")
    return labels


def _compute_normal_error_rad(normals: np.ndarray, expected_normals: np.ndarray) -> float:
    """Returns the mean chord length, about the angle, between two [height, width, 3] maps.

    Pixels that are masked in `expected_normals` are excluded.
    """
    if normals.shape != expected_normals.shape:
        return math.pi
    valid_mask = np.abs(expected_normals).max(axis=-1) > 0.1
    return float(np.linalg.norm(normals - expected_normals, axis=-1)[valid_mask].mean())


def resolve_stereo(labels: Labels, files: Files) -> Stereo | None:
    """Returns the photometric stereo settings of the labelled normal maps, if they are known.

    With both `files.stereo` and `files.photos`, one solver method must reproduce the first map.
    """
    first_label = _get_first_label(labels)
    if labels.stereo or not files.stereo:
        return labels.stereo or load_recorded_stereo(labels.find_image_path(first_label))
    if not files.photos:
        return files.stereo
    expected_normals = photometry.decode_normals(labels.read_image(first_label))
    photo_paths = find_photo_paths(files.photos, labels, [first_label])[0]
    candidates = [dataclasses.replace(files.stereo, method=method) for method in METHODS]
    errors_rad = [
        _compute_normal_error_rad(stereo.read(photo_paths)[0].normals, expected_normals)
        for stereo in candidates
    ]
    if min(errors_rad) > _MAX_NORMAL_ERROR_RAD:
        reason = f"the lights do not reproduce {first_label.image_name} from its photos"
        hint = "Recompute the maps with the normals command, or omit --lights"
        raise InputError("--lights", reason, hint)
    return candidates[np.argmin(errors_rad)]


def find_photo_paths(
    photos_directory: Path | None, labels: Labels, items: Sequence[Label | LabelledImage]
) -> list[list[Path]]:
    """Returns the paths of the photos of each of `items`, which belong to `labels`.

    They are in the subdirectory of `photos_directory` that is named as the labelled image or, if
    `photos_directory` is None, in the directory of the labelled image.
    """
    image_paths = [labels.find_image_path(label) for label in items]
    directory_by_image = {
        path: resolve_unicode_path(photos_directory / path.stem)
        if photos_directory
        else path.parent
        for path in image_paths
    }
    for directory, image_count in collections.Counter(directory_by_image.values()).items():
        if image_count > 1:
            reason = f"{image_count} labelled images would take their photos from {directory.name}"
            raise InputError(directory.parent, reason, "Give each capture a unique name")
        if not directory.is_dir():
            hint = "Put each labelled capture's photos in a directory named as its image"
            raise InputError(directory.parent, f"there is no directory {directory.name}", hint)
    photo_paths = [captures.photos_in(directory_by_image[path]) for path in image_paths]
    hint = "Use fewer photos per capture, or use --max_labels"
    _check_image_count(labels.path, sum(map(len, photo_paths)), hint)
    return photo_paths


def check_photo_size(
    labels: Labels, label: Label | LabelledImage, path: Path, size: Sequence[int]
) -> None:
    """Raises `InputError` if a photo's width and height are not those of its labelled map."""
    expected_size = images.read_header(labels.find_image_path(label)).size
    if tuple(size) != expected_size:
        reason = (
            f"the size {size[0]} x {size[1]} differs from that of its normal map, "
            f"{label.image_name} ({expected_size[0]} x {expected_size[1]})"
        )
        raise InputError(path, reason, "Give the photos that the map was computed from")


def read_aligned_frames(labels: Labels, photo_paths: Sequence[Sequence[Path]]) -> Iterator[Frame]:
    """Yields each label's photos, with the keypoints and the region of its normal map."""
    for label, capture_paths in zip(labels.instances, photo_paths, strict=True):
        for path in capture_paths:
            photo = images.read_image(path)
            check_photo_size(labels, label, path, photo.shape[1::-1])
            name = f"{label.display_name}/{path.name}"
            yield Frame(name, label.display_name, photo, label.points_px).crop(label.region)


def count_unlabelled_frames(roots: Sequence[Path]) -> dict[Path, int]:
    """Returns the number of frames of each image and video in `roots`."""
    return {path: videos.count_frames(path) for root in roots for path in find_media(root)}


def select_frame_stride(frame_counts: Mapping[Path, int], max_count: int) -> tuple[int, int]:
    """Returns the stride that selects up to `max_count` frames, and how many it selects."""
    total_count = sum(frame_counts.values())
    stride = max(math.ceil(total_count / max_count), 1)
    return stride, math.ceil(total_count / stride)


def check_unlabelled_frames(frame_counts: Mapping[Path, int], stride: int, count: int) -> None:
    """Reads the `count` selected frames, so that a damaged file raises before training starts."""
    with create_progress_bar("Checking unlabelled images", count, "image") as progress:
        for _ in read_unlabelled_frames(frame_counts, stride, 0):
            progress.update()


def read_unlabelled_frames(
    frame_counts: Mapping[Path, int], stride: int, keypoint_count: int
) -> Iterator[Frame]:
    """Yields every `stride`-th frame of the concatenated files, with NaN keypoints."""
    unknown_points_px = np.full((keypoint_count, 2), np.nan)
    offset = 0  # the index of the current file's first frame in the concatenation
    for path, frame_count in frame_counts.items():
        start = -offset % stride
        if start < frame_count:
            for index, image in enumerate(videos.read_frames(path, start, stride)):
                name = f"{path.name}#{offset + start + index * stride}"
                yield Frame(name, name, image, unknown_points_px)
        offset += frame_count
