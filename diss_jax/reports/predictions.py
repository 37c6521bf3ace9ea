"""Draws the predictions of a frame on its pixels."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from diss_jax.inference.media import MediaFrame
from diss_jax.inference.model import DetectedObject, Prediction
from metrology_core.images import normalise_brightness
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import Annotation, save_overlay

_LABEL_OFFSET_PX = 12  # above a box, so that a label does not cover a small object
_BOX_CORNER_INDICES = np.array([[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]])


def _get_status(prediction: Prediction) -> str:
    """Returns the first status that is not `ok`, if there is one."""
    return next((status for status in prediction.status if status != "ok"), "ok")


def _build_annotation(prediction: Prediction, rank: int, origin_px: np.ndarray) -> Annotation:
    status = _get_status(prediction)
    verdict = "" if status == "ok" else verdicts.CANNOT_TELL
    points_px = prediction.points_px[np.isfinite(prediction.points_px[:, 0])] - origin_px
    if not isinstance(prediction, DetectedObject):
        return Annotation([points_px], points_px, np.zeros(2), "", verdict)
    outline_px = prediction.box_px[_BOX_CORNER_INDICES] - origin_px
    label = str(rank) if status == "ok" else f"{rank} {status.replace('_', ' ')}"
    label = f"{label} {prediction.class_name}".rstrip()
    anchor_px = outline_px[:2].mean(axis=0) - (0, _LABEL_OFFSET_PX)
    return Annotation([outline_px, points_px], points_px, anchor_px, label, verdict)


def write_overlay(
    directory: Path, mode: str, frame: MediaFrame, predictions: Sequence[Prediction]
) -> None:
    """Writes the frame's overlay if `mode` is `all`, or is `doubtful` and a status is not `ok`."""
    statuses = collections.Counter(map(_get_status, predictions))
    needs_review = set(statuses) != {"ok"}
    if frame.pixels is None or not (mode == "all" or (mode == "doubtful" and needs_review)):
        return
    annotations = [
        _build_annotation(prediction, rank, frame.region.origin)
        for rank, prediction in enumerate(predictions, start=1)
    ]
    has_objects = isinstance(predictions[0], DetectedObject)
    summary = ", ".join(
        f"{count} {status}" if has_objects else status for status, count in statuses.items()
    )
    name = f"{Path(frame.info.image).name} {frame.info.region}".rstrip()
    save_overlay(
        directory / f"{frame.file_stem}.jpg",
        normalise_brightness(frame.pixels),
        annotations,
        f"{name}: {summary.replace('_', ' ')}",
        verdicts.CANNOT_TELL if needs_review else "",
    )
