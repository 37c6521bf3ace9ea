"""Builds a data source from the user's files, according to a method's data requirements."""

import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diss_jax import geometry, photometry
from diss_jax.configs import DataSection
from diss_jax.datasets import fingerprint
from diss_jax.datasets.cad import CadRenderer
from diss_jax.datasets.context_tiles import create_context_generator
from diss_jax.datasets.examples import (
    FAR_AWAY_PX,
    DatasetMetadata,
    DataSource,
    Example,
    ExampleGenerator,
    Frame,
    FrameStream,
    Split,
)
from diss_jax.datasets.files import (
    Files,
    build_overlap_error,
    check_input_kind,
    check_unlabelled_frames,
    count_unlabelled_frames,
    find_photo_paths,
    read_aligned_frames,
    read_labelled_frames,
    read_training_labels,
    read_unlabelled_frames,
    resolve_stereo,
    select_frame_stride,
)
from diss_jax.datasets.requirements import DataRequirements
from diss_jax.datasets.signatures import compute_signatures
from diss_jax.geometry import CropConfig
from diss_jax.labels import Labels, read_labels
from diss_jax.photometry import InputKind
from metrology_core.errors import InputError

_PHOTOS_PER_RENDERED_CAPTURE = 2

_log = logging.getLogger(__name__)


def _hash_image(example: Example) -> bytes:
    return hashlib.sha256(example.image.tobytes()).digest()


def _check_disjoint_images(test_labels_path: Path, test: Split, training: Split) -> None:
    """Compares pixels, because a copy of a training image has a different path."""
    training_hashes = set(map(_hash_image, training.iterate_examples()))
    for example in test.iterate_examples():
        if _hash_image(example) in training_hashes:
            raise build_overlap_error(test_labels_path, example.name)


class _SourceBuilder:
    """Accumulates the splits of a data source, and the inputs of its fingerprint."""

    def __init__(
        self,
        files: Files,
        keypoints: tuple[str, ...],
        input_kind: InputKind,
        crop_config: CropConfig,
    ) -> None:
        self._files = files
        self._keypoints = keypoints
        self._input_kind = input_kind
        self._crop_config = crop_config
        self._checks_input = files.input_kind is None
        self._object_name = ""
        self._stereo = files.stereo
        self._signatures = np.zeros((0, 0))
        self._generators: dict[str, ExampleGenerator] = {}
        self._streams: dict[str, FrameStream] = {}
        self._example_counts: dict[str, int] = {}
        self._read_splits: dict[str, Split] = {}  # `labelled` and `test`, from the user's labels
        self._deferred_paths: list[Path] = []  # files that generators and streams read later

    def _add_split(self, split: str, example_count: int, generator: ExampleGenerator) -> None:
        self._generators[split] = generator
        self._example_counts[split] = example_count

    def _add_cropped_split(self, split: str, frame_count: int, frames: FrameStream) -> None:
        self._add_split(
            split,
            frame_count,
            lambda: (Example.from_frame(frame, self._crop_config) for frame in frames()),
        )

    def _add_context_split(self, split: str, frame_count: int, frames: FrameStream) -> None:
        self._add_split(split, *create_context_generator(frames, frame_count, self._crop_config))

    def _read_split(self, name: str, labels: Labels) -> Split:
        bit_depths = set()

        def generate_examples() -> Iterator[Example]:
            for frame in read_labelled_frames(labels, self._input_kind, self._checks_input):
                bit_depths.add(str(8 * frame.image.itemsize))
                yield Example.from_frame(frame, self._crop_config)

        split = Split.from_examples(generate_examples())
        self._read_splits[name] = split
        _log.info(
            "%s: %d labelled images (%s, %s bits), keypoints %s",
            labels.path,
            len(split),
            self._input_kind,
            " and ".join(sorted(bit_depths)),
            ", ".join(labels.keypoints),
        )
        return split

    def _create_frame_stream(self, labels: Labels) -> FrameStream:
        """Returns a stream that rereads labelled images whose kind has already been checked."""
        return functools.partial(read_labelled_frames, labels, self._input_kind, check_kind=False)

    def add_labels(self, labels: Labels) -> None:
        """Adds `labelled`, its aligned photos, and context tiles if a frame exceeds the input."""
        labelled = self._read_split("labelled", labels)
        self._object_name = labels.object_name
        is_normals = self._input_kind == "normals"
        self._stereo = resolve_stereo(labels, self._files) if is_normals else None
        self._add_split("labelled", len(labelled), labelled.iterate_examples)
        needs_context = not all(map(self._crop_config.covers_image, labelled.sizes))
        if needs_context:
            frames = self._create_frame_stream(labels)
            self._streams["labelled"] = frames
            self._deferred_paths += map(labels.find_image_path, labels.instances)
            self._add_context_split("context", len(labels.instances), frames)
        images = [image for image in labels.images if len(image.points_px)]
        photo_paths = []
        if self._files.photos or labels.stereo:
            self._add_aligned_photos(labels, needs_context)
            photo_paths = find_photo_paths(self._files.photos, labels, images)
        labels = dataclasses.replace(labels, images=images)
        self._signatures = compute_signatures(labels, photo_paths)

    def add_background(self, labels: Labels) -> None:
        """Adds `negative`: tiles of the labelled images that have no object, if there are any."""
        backgrounds = [
            image
            for image in labels.images
            if not len(image.points_px) + len(image.ignored_boxes_px)
        ]
        points_px = np.full((len(self._keypoints), 2), FAR_AWAY_PX / self._crop_config.scale)

        def read_frames() -> Iterator[Frame]:
            for label in backgrounds:
                image = labels.read_image(label)
                if self._checks_input:
                    check_input_kind(labels, label.image_name, image, self._input_kind)
                yield Frame(label.image_name, label.image_name, image, points_px)

        if backgrounds:
            self._deferred_paths += map(labels.find_image_path, backgrounds)
            self._add_context_split("negative", len(backgrounds), read_frames)

    def _add_aligned_photos(self, labels: Labels, needs_context: bool) -> None:
        if self._input_kind != "normals":
            reason = "the labelled images are photos, so there is no map to align these photos with"
            raise InputError(self._files.photos, reason, "Pass them as --unlabelled instead")
        photo_paths = find_photo_paths(self._files.photos, labels, labels.instances)
        self._deferred_paths += [path for capture_paths in photo_paths for path in capture_paths]
        photo_count = sum(map(len, photo_paths))
        frames = functools.partial(read_aligned_frames, labels, photo_paths)
        self._add_cropped_split("aligned", photo_count, frames)
        if needs_context:
            self._add_context_split("context_photos", photo_count, frames)

    def add_renders(self, renderer: CadRenderer, capture_count: int) -> None:
        """Adds `rendered` and `rendered_photos` or, without labels, `labelled` and `aligned`."""

        def add_rendered_split(split: str, photo_count: int) -> None:
            self._add_split(
                split, *renderer.create_generator(capture_count, photo_count, self._crop_config)
            )

        self._deferred_paths.append(renderer.cad.mesh)
        has_labels = "labelled" in self._read_splits
        image_split = "rendered" if has_labels else "labelled"
        photo_split = "rendered_photos" if has_labels else "aligned"
        if self._input_kind == "normals":
            add_rendered_split(image_split, photo_count=0)
            add_rendered_split(photo_split, _PHOTOS_PER_RENDERED_CAPTURE)
        else:
            add_rendered_split(image_split, photo_count=1)

    def add_test_labels(self, path: Path) -> None:
        """Adds `test`: a split if images are letterboxed, or a stream if they are cropped."""
        files = self._files
        labels = read_labels(path, files.label_origin, files.object_name, for_testing=True)
        labels = labels.reorder_keypoints(self._keypoints).attach_stereo(self._stereo)
        test = self._read_split("test", labels)
        if "labelled" in self._read_splits:
            _check_disjoint_images(path, test, self._read_splits["labelled"])
        if self._crop_config.scale:  # a crop centred on the label would leak the label
            self._streams["test"] = self._create_frame_stream(labels)
        else:
            self._add_split("test", len(test), test.iterate_examples)

    def add_unlabelled_frames(self, max_frame_count: int) -> None:
        """Adds `unlabelled`: up to `max_frame_count` frames, evenly spaced over all files."""
        frame_counts = count_unlabelled_frames(self._files.unlabelled)
        stride, selected_count = select_frame_stride(frame_counts, max_frame_count)
        _log.info("Using %d of %d unlabelled images", selected_count, sum(frame_counts.values()))
        self._deferred_paths += frame_counts
        frames = functools.partial(
            read_unlabelled_frames, frame_counts, stride, len(self._keypoints)
        )
        if not self._crop_config.scale:
            self._add_cropped_split("unlabelled", selected_count, frames)
            return
        self._streams["unlabelled"] = frames
        self._example_counts["unlabelled"] = selected_count
        check_unlabelled_frames(frame_counts, stride, selected_count)

    def build_source(self) -> DataSource:
        """Returns the source of all added splits."""
        cad = self._files.cad
        settings = fingerprint.format_settings(
            self._example_counts,
            self._keypoints,
            self._input_kind,
            self._crop_config,
            cad.format_render_settings() if cad else None,
        )
        examples = itertools.chain.from_iterable(
            split.iterate_examples() for split in self._read_splits.values()
        )
        metadata = DatasetMetadata(
            title=str(self._files.labels or (cad and cad.mesh)),
            fingerprint=fingerprint.compute_fingerprint(settings, examples, self._deferred_paths),
            keypoints=self._keypoints,
            input_kind=self._input_kind,
            crop_config=self._crop_config,
            from_mesh="labelled" not in self._read_splits,
            checks_input=self._checks_input,
            object_name=self._object_name,
            stereo=self._stereo,
            training_signatures=self._signatures,
        )
        return DataSource(metadata, self._generators, self._example_counts, self._streams)


def build_file_source(
    files: Files,
    data_config: DataSection,
    requirements: DataRequirements,
    labels: Labels | None = None,
) -> DataSource:
    """Returns the source of the user's files.

    Labelled images are read and validated now; photos are read when their split is generated.
    `labels` is the result of `read_training_labels`, if the caller has it already.
    """
    if files.labels and not labels:
        labels = read_training_labels(files.labels, files)
    renderer = None
    if files.cad:
        renderer = CadRenderer.from_cad(files.cad, labels.keypoints if labels else None)

    if labels:
        first_image = labels.read_image(labels.instances[0])
        keypoints = labels.keypoints
        input_kind = files.input_kind or photometry.detect_input_kind(first_image)
        points_px = np.stack([label.points_px for label in labels.instances])
        region = labels.instances[0].region or geometry.Region.from_image(first_image)
        image_size = region.clip(geometry.get_image_size(first_image)).size
    elif renderer:
        keypoints = renderer.keypoints
        input_kind = files.input_kind or "normals"
        points_px = renderer.upright_points_px[None]
        image_size = renderer.image_size
    else:
        raise InputError("--labels", "there is nothing to learn from", "Give --labels or --mesh")

    if requirements.crop_scale is None:
        crop_config = CropConfig(data_config.input_px)
    else:
        crop_config = CropConfig.from_keypoints(
            points_px, image_size, data_config.input_px, requirements.crop_scale
        )

    builder = _SourceBuilder(files, keypoints, input_kind, crop_config)
    if labels:
        builder.add_labels(labels)
    if labels and crop_config.scale:  # a network on whole images cannot learn from no object
        builder.add_background(labels)
    if renderer:
        builder.add_renders(renderer, requirements.mesh_render_count)
    if files.test_labels:
        builder.add_test_labels(files.test_labels)
    if files.unlabelled:
        builder.add_unlabelled_frames(data_config.max_unlabelled)
    return builder.build_source()
