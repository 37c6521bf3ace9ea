"""Active learning: selects the images that are most useful to label next."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from diss_jax import geometry
from diss_jax.inference.media import MediaFrame, read_media_frames
from diss_jax.inference.model import AnyModel, Model
from diss_jax.inference.multi_object import MIN_CANDIDATE_SCORE, MultiObjectModel
from diss_jax.inference.predict import generate_input_batches

_THUMBNAIL_PX = 12
_MAX_DESCRIPTOR_DISTANCE = 3.0  # an upper bound, as a descriptor consists of two unit vectors
# An image with no object or several is as likely to be unusable as to be informative.
_PRIORITY_BY_STATUS = {"unfamiliar": 1.5, "no_object": 0.6, "several_objects": 0.3}


class Suggestion(NamedTuple):
    """An image to label, and why it was selected."""

    image: str
    reason: str  # "uncertain", "different", or the object status


class _Assessment(NamedTuple):
    image: str
    status: str
    uncertainty: float
    descriptor: np.ndarray  # [feature]; redundant images have similar ones


def _normalise_vector(values: np.ndarray) -> np.ndarray:
    return values.ravel() / (np.linalg.norm(values) + 1e-6)


def _compute_thumbnail(image: np.ndarray) -> np.ndarray:
    thumbnail_size = (_THUMBNAIL_PX, _THUMBNAIL_PX)
    thumbnail = cv2.resize(image, thumbnail_size, interpolation=cv2.INTER_AREA).astype(np.float32)
    return _normalise_vector(thumbnail - thumbnail.mean(axis=(0, 1)))


def _assess_single_objects(model: Model, frames: Iterable[MediaFrame]) -> Iterator[_Assessment]:
    """Yields descriptors of the object's appearance and pose."""
    for batch in generate_input_batches(model, frames):
        outputs = model.compute_outputs([image for _, image in batch])
        for (frame, image), output in zip(batch, outputs, strict=True):
            if image.status in ("ok", "model_not_learned"):
                centre_px = geometry.compute_box_centre(output.points_px)
                crop, _ = geometry.crop_image(image.image, centre_px, len(image.image) // 2)
                pose = _normalise_vector(output.points_px - output.points_px.mean(axis=0))
                yield _Assessment(
                    frame.info.image,
                    model.get_object_status(output, image.kind),
                    output.ensemble_sigma_px.mean() / output.confidence.mean().clip(0.01),
                    np.concatenate([_compute_thumbnail(crop), pose]),
                )


def _assess_multiple_objects(
    model: MultiObjectModel, frames: Iterable[MediaFrame]
) -> Iterator[_Assessment]:
    """Yields descriptors of the whole frame and of its class counts.

    The uncertainty is the expected number of wrong decisions between object and background.
    """
    for frame in frames:
        if frame.pixels is None:
            continue
        prediction = model.predict_objects(frame.pixels, frame.kind, min_score=MIN_CANDIDATE_SCORE)
        if prediction.status in ("ok", "no_object"):
            scores = np.array([detected.score for detected in prediction.objects])
            accepted = [
                detected for detected in prediction.objects if detected.score >= model.min_score
            ]
            is_unfamiliar = any("unfamiliar" in detected.status for detected in accepted)
            classes = [detected.class_name for detected in accepted]
            class_counts = _normalise_vector(np.array(list(map(classes.count, model.classes))))
            yield _Assessment(
                frame.info.image,
                "unfamiliar" if is_unfamiliar else prediction.status,
                np.minimum(scores, 1 - scores).sum(),
                np.concatenate([_compute_thumbnail(frame.pixels), class_counts]),
            )


def _select_diverse_indices(
    descriptors: np.ndarray, priorities: np.ndarray, max_count: int
) -> list[int]:
    """Returns indices from farthest-point sampling of [image, feature] `descriptors`.

    Distances are weighted by the [image] `priorities`. Duplicates are never selected.
    """
    distances = np.full(len(descriptors), _MAX_DESCRIPTOR_DISTANCE)
    indices: list[int] = []
    while len(indices) < max_count and distances.max() > 0:
        index = int((priorities * distances).argmax())
        distances = np.minimum(distances, np.linalg.norm(descriptors - descriptors[index], axis=1))
        indices.append(index)
    return indices


def suggest(model: AnyModel, paths: Sequence[Path], count: int) -> list[Suggestion]:
    """Returns up to `count` images or frames that are uncertain and mutually dissimilar.

    Images that the model cannot process, such as blank or unreadable ones, are excluded.
    """
    frames = read_media_frames(model, paths)
    assessments = list(
        _assess_multiple_objects(model, frames)
        if isinstance(model, MultiObjectModel)
        else _assess_single_objects(model, frames)
    )
    if not assessments:
        return []

    names, statuses, uncertainties, descriptors = zip(*assessments, strict=True)
    ranks = np.searchsorted(np.sort(uncertainties), np.array(uncertainties), "right")
    quantiles = ranks / len(names)
    priorities = [
        _PRIORITY_BY_STATUS.get(status, quantile)
        for status, quantile in zip(statuses, quantiles, strict=True)
    ]
    suggestions = []
    for index in _select_diverse_indices(np.array(descriptors), np.array(priorities), count):
        if statuses[index] != "ok":
            reason = statuses[index]
        elif quantiles[index] > 0.5 and uncertainties[index]:
            reason = "uncertain"
        else:
            reason = "different"
        suggestions.append(Suggestion(names[index], reason))
    return suggestions
