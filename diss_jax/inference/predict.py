"""Predicts keypoints in image, capture and video files, and writes them as CSV or COCO."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from diss_jax.geometry import Region
from diss_jax.inference.media import ImageInfo, MediaFrame, read_media_frames
from diss_jax.inference.model import (
    AnyModel,
    DetectedObject,
    Model,
    MultiObjectModel,
    Prediction,
    PreprocessedImage,
)
from diss_jax.labels import LabelledImage, coco
from metrology_core.errors import InputError
from metrology_core.io import tables

_KEYPOINT_COLUMNS = ("keypoint", "x", "y", "sigma_px", "status")
_OBJECT_COLUMNS = ("instance", "class", "score")
_MAX_BATCH_SIZE = 256
_MAX_BATCH_BYTES = 64_000_000  # of the frames, which overlays need after prediction

type FrameCallback = Callable[[MediaFrame, Sequence[Prediction]], None]


def generate_input_batches(
    model: Model, frames: Iterable[MediaFrame]
) -> Iterator[list[tuple[MediaFrame, PreprocessedImage]]]:
    """Yields `frames` with their network inputs, holding one batch in memory.

    An unreadable frame has the input of a blank image.
    """
    batch = []
    byte_count = 0
    for frame in frames:
        pixels = np.zeros((1, 1, 3), np.uint8) if frame.pixels is None else frame.pixels
        batch.append((frame, model.preprocess_region(pixels, frame.kind, frame.region)))
        byte_count += pixels.nbytes
        if len(batch) == _MAX_BATCH_SIZE or byte_count > _MAX_BATCH_BYTES:
            yield batch
            batch = []
            byte_count = 0
    if batch:
        yield batch


def _predict_single_objects(
    model: Model, frames: Iterable[MediaFrame]
) -> Iterator[tuple[MediaFrame, Sequence[Prediction]]]:
    unreadable = Prediction.from_status("unreadable", len(model.keypoints))
    for batch in generate_input_batches(model, frames):
        predictions = model.predict_preprocessed([image for _, image in batch])
        for (frame, _), prediction in zip(batch, predictions, strict=True):
            yield frame, [unreadable if frame.pixels is None else prediction]


def _predict_multiple_objects(
    model: MultiObjectModel, frames: Iterable[MediaFrame]
) -> Iterator[tuple[MediaFrame, Sequence[Prediction]]]:
    for frame in frames:
        if frame.pixels is None:
            yield frame, [Prediction.from_status("unreadable", len(model.keypoints))]
            continue
        prediction = model.predict_objects(frame.pixels, frame.kind)
        objects = [detected.translate(frame.region.origin) for detected in prediction.objects]
        if frame.info.region and len(objects) > 1:
            yield frame, [Prediction.from_status("several_objects", len(model.keypoints))]
        else:
            yield (
                frame,
                objects or [Prediction.from_status(prediction.status, len(model.keypoints))],
            )


def predict_files(
    model: AnyModel,
    paths: Sequence[Path],
    regions: Sequence[Region] = (),
    captures: bool | None = None,
    frame_callback: FrameCallback | None = None,
) -> Iterator[tuple[ImageInfo, Prediction]]:
    """Yields one prediction per frame and region, or a multi-object model's `DetectedObject`s.

    `frame_callback` receives each frame with its predictions. See `read_media_frames` for the rest.
    """
    frames = read_media_frames(model, paths, regions, captures)
    results = (
        _predict_multiple_objects(model, frames)
        if isinstance(model, MultiObjectModel)
        else _predict_single_objects(model, frames)
    )
    for frame, predictions in results:
        if frame_callback:
            frame_callback(frame, predictions)
        for rank, prediction in enumerate(predictions, start=1):
            is_detected = isinstance(prediction, DetectedObject)
            yield frame.info._replace(instance=rank if is_detected else 0), prediction


def _build_labelled_image(
    model: AnyModel, info: ImageInfo, prediction: Prediction
) -> LabelledImage:
    if not isinstance(prediction, DetectedObject):
        return LabelledImage.from_points(info.label_name, info.size, prediction.points_px[None])
    assert isinstance(model, MultiObjectModel)
    return LabelledImage.from_points(
        info.label_name,
        info.size,
        prediction.expand_keypoints(model.keypoints).points_px[None],
        class_indices=np.array([model.classes.index(prediction.class_name)]),
        boxes_px=prediction.box_px[None],
        scores=np.array([prediction.score]),
    )


def _write_coco(
    path: Path, model: AnyModel, predictions: Iterable[tuple[ImageInfo, Prediction]]
) -> None:
    def generate_images() -> Iterator[LabelledImage]:
        image_by_label_name: dict[str, str] = {}
        for info, prediction in predictions:
            if not info.label_name:  # an unreadable file
                continue
            first_image = image_by_label_name.setdefault(info.label_name, info.image)
            if first_image != info.image:
                reason = f"{first_image} would also be named {info.label_name}"
                hint = "Give one directory that contains both, or one video"
                raise InputError(info.image, reason, hint)
            yield _build_labelled_image(model, info, prediction)

    if isinstance(model, MultiObjectModel):
        classes, mask = model.classes, model.class_keypoint_mask
    else:
        classes, mask = (model.object_name,), None
    coco.write_coco_images(path, classes, model.keypoints, generate_images(), mask)


def _write_csv(
    path: Path,
    model: AnyModel,
    predictions: Iterable[tuple[ImageInfo, Prediction]],
    has_regions: bool,
) -> None:
    columns = ["image", *["region"] * has_regions, *_KEYPOINT_COLUMNS]
    # A region holds one object, so it needs these columns only to name the class.
    if isinstance(model, MultiObjectModel) and (not has_regions or len(model.classes) > 1):
        columns += _OBJECT_COLUMNS

    def generate_rows() -> Iterator[list[str | float]]:
        for info, prediction in predictions:
            image_cells = [info.image, info.region] if has_regions else [info.image]
            keypoints = model.keypoints
            object_cells: list[str | float] = [""] * len(_OBJECT_COLUMNS)
            if isinstance(prediction, DetectedObject):
                keypoints = prediction.keypoints
                object_cells = [info.instance, prediction.class_name, prediction.score]
            for keypoint, (x, y), sigma_px, status in zip(
                keypoints,
                prediction.points_px.tolist(),
                prediction.sigma_px.tolist(),
                prediction.status,
                strict=True,
            ):
                yield [*image_cells, keypoint, x, y, sigma_px, status, *object_cells][
                    : len(columns)
                ]

    tables.write_table(path, columns, generate_rows())


def write_predictions(
    model: AnyModel,
    paths: Sequence[Path],
    output_path: Path,
    regions: Sequence[Region] = (),
    captures: bool | None = None,
    frame_callback: FrameCallback | None = None,
) -> collections.Counter[str]:
    """Writes a .csv table or .json COCO labels, and returns the keypoint count by status."""
    status_counts: collections.Counter[str] = collections.Counter()

    def generate_predictions() -> Iterator[tuple[ImageInfo, Prediction]]:
        for info, prediction in predict_files(model, paths, regions, captures, frame_callback):
            status_counts.update(prediction.status)
            yield info, prediction

    match output_path.suffix.lower():
        case ".json":
            _write_coco(output_path, model, generate_predictions())
        case ".csv":
            _write_csv(output_path, model, generate_predictions(), has_regions=bool(regions))
        case suffix:
            reason = f"predictions are CSV or COCO, but the suffix is {suffix!r}"
            raise InputError(output_path, reason, "End the file name in .csv or .json")
    return status_counts
