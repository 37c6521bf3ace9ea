"""Whole frames with any number of objects, from which a multi-object model is trained."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diss_jax import geometry, photometry
from diss_jax.datasets import files as user_files
from diss_jax.datasets.cad import CadRenderer
from diss_jax.datasets.files import Files
from diss_jax.labels import LabelledImage, Labels, read_labels
from diss_jax.models.precise.detector import Detections
from diss_jax.photometry import InputKind
from diss_jax.photometry.stereo import Stereo
from metrology_core import images
from metrology_core.console import create_progress_bar
from metrology_core.errors import InputError
from metrology_core.io.files import hash_file

IGNORED_CLASS = -1  # of a region that is neither an object nor background
MAX_CLASSES = 32
_SIZE_PER_SPAN = 1.25  # an object extends beyond its keypoints
_MIN_SIZE_PX = 8.0
# The size of an object with one keypoint and no box: this fraction of the image's longer side.
_DEFAULT_SIZE_FRACTION = 0.025
_MIN_DEFAULT_SIZE_PX = 24.0

_log = logging.getLogger(__name__)


class Scene(NamedTuple):
    """One frame and its objects. Unknown points are NaN."""

    name: str
    capture_id: str  # shared by a normal map and the photos that it was computed from
    image: np.ndarray  # [height, width, 3] uint8 or uint16
    kind: InputKind
    objects: Detections


def build_empty_objects(keypoint_count: int) -> Detections:
    """Returns the objects of a background image."""
    empty = np.zeros(0)
    return Detections(
        empty, np.zeros(0, int), np.zeros((0, 2)), empty, np.zeros((0, keypoint_count, 2))
    )


def _measure_objects(image: LabelledImage, class_keypoint_mask: np.ndarray) -> Detections:
    """Returns the labelled and the ignored objects. A size that the labels do not give is NaN.

    The centre is the keypoints' mean, and the size is the box's diagonal or else follows from the
    keypoints. Neither depends much on the object's rotation.
    """
    ignored_points_px = np.full((len(image.ignored_boxes_px), *image.points_px.shape[1:]), np.nan)
    points_px = np.concatenate([image.points_px, ignored_points_px])
    boxes_px = np.concatenate([image.boxes_px, image.ignored_boxes_px]).reshape(-1, 2, 2)
    class_indices = np.r_[image.class_indices, [IGNORED_CLASS] * len(ignored_points_px)].astype(int)
    is_labelled = np.isfinite(points_px[..., 0])
    is_complete = (is_labelled == class_keypoint_mask[class_indices]).all(axis=1)
    spans_px = np.array([geometry.estimate_extent_px(points[None])[0] for points in points_px])
    diagonals_px = np.linalg.norm(boxes_px[:, 1] - boxes_px[:, 0], axis=-1)
    has_box = diagonals_px >= _MIN_SIZE_PX / 2
    has_span = is_complete & (spans_px > 0)
    sizes_px = np.select([has_box, has_span], [diagonals_px, _SIZE_PER_SPAN * spans_px], np.nan)
    means_px = np.ma.masked_invalid(points_px).mean(axis=1).filled(0)
    uses_box = (has_box & ~is_complete) | (class_indices == IGNORED_CLASS)
    centres_px = np.where(uses_box[:, None], boxes_px.mean(axis=1), means_px)
    sizes_px = np.maximum(sizes_px, _MIN_SIZE_PX)
    return Detections(np.ones(len(points_px)), class_indices, centres_px, sizes_px, points_px)


def _measure_all_objects(labels: Labels, image_size: Sequence[int]) -> list[Detections]:
    """Returns each image's objects. A missing size is the median of the object's class."""
    objects_by_image = [
        _measure_objects(image, labels.class_keypoint_mask)
        if len(image.points_px) + len(image.ignored_boxes_px)
        else build_empty_objects(len(labels.keypoints))
        for image in labels.images
    ]
    objects = Detections.concatenate(objects_by_image)
    default_px = max(_DEFAULT_SIZE_FRACTION * max(image_size), _MIN_DEFAULT_SIZE_PX)
    medians_px = np.full(len(labels.classes) + 1, default_px)  # the last is of `IGNORED_CLASS`
    for index in range(len(labels.classes)):
        sizes_px = objects.sizes_px[(objects.class_indices == index) & (objects.sizes_px > 0)]
        medians_px[index] = np.median(sizes_px) if len(sizes_px) else default_px
    return [
        item._replace(
            sizes_px=np.where(item.sizes_px > 0, item.sizes_px, medians_px[item.class_indices])
        )
        for item in objects_by_image
    ]


@dataclasses.dataclass(frozen=True)
class SceneDataset:
    """The user's checked files. Images are read on demand.

    Attributes:
        labels: The training labels.
        objects: The objects of each of `labels.images`.
        input_kind: The kind of the labelled images.
        checks_input: False if the user specified `input_kind`.
        image_size: The width and height of the first labelled image.
        stereo: The photometric stereo settings of the labelled normal maps, if they are known.
        photo_paths: For each labelled normal map, the photos of its capture; empty if unknown.
        unlabelled_frame_counts: The number of frames of each unlabelled file.
        test_labels: Labels of other images, with the classes and keypoints of `labels`.
        renderer: Renders the only class from its mesh.
        fingerprint: Changes whenever any input changes.
    """

    labels: Labels
    objects: Sequence[Detections]
    input_kind: InputKind
    checks_input: bool
    image_size: tuple[int, int]
    stereo: Stereo | None
    photo_paths: Sequence[Sequence[Path]]
    unlabelled_frame_counts: Mapping[Path, int]
    test_labels: Labels | None
    renderer: CadRenderer | None
    fingerprint: str

    @functools.cached_property
    def all_objects(self) -> Detections:
        """The labelled objects of all images, without the ignored ones."""
        objects = Detections.concatenate(self.objects)
        return objects.select(objects.class_indices != IGNORED_CLASS)

    @property
    def input_kinds(self) -> set[InputKind]:
        return {self.input_kind, "photos"} if self.photo_paths else {self.input_kind}

    def read_labelled(self, index: int) -> Scene:
        """Returns the scene of `labels.images[index]`."""
        label = self.labels.images[index]
        image = self.labels.read_image(label)
        return Scene(
            label.image_name, label.image_name, image, self.input_kind, self.objects[index]
        )

    def read_photo(self, index: int, path: Path) -> Scene:
        """Returns the scene of one of `photo_paths[index]`."""
        capture_id = self.labels.images[index].image_name
        name = f"{capture_id}/{path.name}"
        return Scene(name, capture_id, images.read_image(path), "photos", self.objects[index])

    def count_unlabelled(self, max_count: int) -> int:
        """Returns the most scenes that `read_unlabelled` yields."""
        return user_files.select_frame_stride(self.unlabelled_frame_counts, max_count)[1]

    def read_unlabelled(self, max_count: int) -> Iterator[Scene]:
        """Yields evenly spaced unlabelled frames of the kinds that have labels, without objects."""
        stride, _ = user_files.select_frame_stride(self.unlabelled_frame_counts, max_count)
        no_objects = build_empty_objects(len(self.labels.keypoints))
        for frame in user_files.read_unlabelled_frames(self.unlabelled_frame_counts, stride, 0):
            is_detected = self.checks_input or len(self.input_kinds) > 1
            kind = photometry.detect_input_kind(frame.image) if is_detected else self.input_kind
            if kind in self.input_kinds:
                yield Scene(frame.name, frame.name, frame.image, kind, no_objects)


def _hash_images(labels: Labels, kind: InputKind, check_kind: bool) -> list[bytes]:
    """Reads and checks every image, and returns the digests of their pixels."""
    digests = []
    description = f"Reading {labels.path.name}"
    with create_progress_bar(description, len(labels.images), "image") as progress:
        for label, image in labels.iterate_images():
            if check_kind:
                user_files.check_input_kind(labels, label.image_name, image, kind)
            digests.append(hashlib.sha256(image.tobytes()).digest())
            progress.update()
    return digests


def _check_classes(labels: Labels, files: Files) -> None:
    if len(labels.classes) > MAX_CLASSES:
        reason = f"the labels have {len(labels.classes)} classes, and the limit is {MAX_CLASSES}"
        raise InputError(labels.path, reason, "Merge classes, or choose one with --object")
    if files.cad and len(labels.classes) > 1:
        reason = f"a mesh shows one class, and the labels have {', '.join(labels.classes)}"
        raise InputError(files.cad.mesh, reason, "Choose one with --object")
    if files.photos and files.input_kind == "photos":
        reason = "the labelled images are photos, so there is no map to align these photos with"
        raise InputError(files.photos, reason, "Pass them as --unlabelled instead")


def _compute_fingerprint(
    labels: Labels, kind: InputKind, digests: Iterable[bytes], objects: Iterable[Detections]
) -> str:
    digest = hashlib.sha256(ascii((labels.classes, labels.keypoints, kind)).encode())
    for content in (*digests, *(array.tobytes() for item in objects for array in item)):
        digest.update(content)
    return f"scenes-{digest.hexdigest()[:24]}"


def load_scene_dataset(labels: Labels, files: Files, max_unlabelled: int) -> SceneDataset:
    """Returns the training `labels` and the other `files`, after reading and checking them."""
    first_image = labels.read_image(labels.images[0])
    kind = files.input_kind or photometry.detect_input_kind(first_image)
    checks_input = files.input_kind is None
    _check_classes(labels, dataclasses.replace(files, input_kind=kind))
    digests = _hash_images(labels, kind, checks_input)
    image_size = first_image.shape[1], first_image.shape[0]
    objects = _measure_all_objects(labels, image_size)
    stereo = user_files.resolve_stereo(labels, files) if kind == "normals" else None

    test_labels = None
    if files.test_labels:
        test_labels = read_labels(files.test_labels, files.label_origin, files.object_name, True)
        test_labels = test_labels.reorder_classes(labels.classes)
        test_labels = test_labels.reorder_keypoints(labels.keypoints).attach_stereo(stereo)
        training_digests = set(digests)
        test_digests = _hash_images(test_labels, kind, checks_input)
        for image, digest in zip(test_labels.images, test_digests, strict=True):
            if digest in training_digests:
                raise user_files.build_overlap_error(files.test_labels, image.image_name)

    photo_paths: Sequence[Sequence[Path]] = ()
    if files.photos or labels.stereo:
        photo_paths = user_files.find_photo_paths(files.photos, labels, labels.images)
        for image, paths in zip(labels.images, photo_paths, strict=True):
            for path in paths:
                user_files.check_photo_size(labels, image, path, images.read_header(path).size)
                digests.append(hash_file(path))

    frame_counts = user_files.count_unlabelled_frames(files.unlabelled)
    if frame_counts:
        stride, count = user_files.select_frame_stride(frame_counts, max_unlabelled)
        user_files.check_unlabelled_frames(frame_counts, stride, count)
        digests += map(hash_file, frame_counts)
    if files.cad:
        digests += [hash_file(files.cad.mesh), files.cad.format_render_settings().encode()]
    dataset = SceneDataset(
        labels=labels,
        objects=objects,
        input_kind=kind,
        checks_input=checks_input,
        image_size=image_size,
        stereo=stereo,
        photo_paths=photo_paths,
        unlabelled_frame_counts=frame_counts,
        test_labels=test_labels,
        renderer=CadRenderer.from_cad(files.cad, labels.keypoints) if files.cad else None,
        fingerprint=_compute_fingerprint(labels, kind, digests, objects),
    )
    counts = np.bincount(dataset.all_objects.class_indices)
    for name, object_count in zip(labels.classes, counts, strict=True):
        _log.info("%s: %d objects on %s", name or "The class", object_count, kind)
    return dataset
