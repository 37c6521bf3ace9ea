"""Runs a model of either type on a label file, and summarises its errors and detections."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from diss_jax.datasets.examples import Example, Frame, Split
from diss_jax.datasets.files import check_input_kind
from diss_jax.datasets.signatures import is_training_image
from diss_jax.evaluation import matching
from diss_jax.evaluation.matching import ImageMatches, InstanceSet
from diss_jax.evaluation.prediction import build_scores
from diss_jax.evaluation.scoring import Scores, compute_error_metrics
from diss_jax.inference.batching import run_network
from diss_jax.inference.model import AnyModel, Model, PreprocessedImage
from diss_jax.inference.multi_object import MultiObjectModel
from diss_jax.labels import Label, LabelledImage, Labels
from diss_jax.labels.crops import split_image
from diss_jax.photometry import InputKind
from metrology_core.console import create_progress_bar

MIN_USEFUL_F1 = 0.5


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's results on labelled images.

    Attributes:
        labels: The label file, with the model's classes and keypoints.
        matches: The matches of each scored image.
        scores: Of a single-object model, the points of every label, whatever their status.
        split: The network inputs of `scores`.
        training: The results on the file's training images, which the other fields exclude.
    """

    labels: Labels
    matches: Sequence[ImageMatches]
    scores: Scores | None = None
    split: Split | None = None
    training: "Evaluation | None" = None

    def _compute_match_errors(self) -> dict[str, Any]:
        """Returns the error metrics of the matched objects, if there are any."""
        names = [
            f"{matches.image.image_name}#{index + 1}"
            for matches in self.matches
            for index in matches.label_indices
        ]
        if not names:
            return {}
        offsets_px = np.concatenate([matches.offsets_px for matches in self.matches])
        return compute_error_metrics(names, self.labels.keypoints, offsets_px)

    def compute_metrics(self) -> dict[str, Any]:
        """Returns the content of `evaluation.json`. Without a scored label it has no errors."""
        metrics = matching.compute_detection_metrics(self.matches)
        metrics["scored_images"] = len(self.matches)
        if self.scores:
            metrics |= self.scores.compute_metrics()
        elif metrics["labels"]:
            metrics |= self._compute_match_errors() | {"learned": metrics["f1"] >= MIN_USEFUL_F1}
        else:
            metrics["learned"] = bool(self.matches) and not metrics["false_detections"]
        if self.training:
            names = [matches.image.image_name for matches in self.training.matches]
            metrics["training_images"] = self.training.compute_metrics() | {"names": names}
        return metrics


def _read_images(
    model: AnyModel, labels: Labels, kind: InputKind
) -> Iterator[tuple[LabelledImage, np.ndarray, bool]]:
    """Yields each image's labels, its pixels, and whether `model` was trained on it."""
    with create_progress_bar("Evaluating", len(labels.images), "image") as progress:
        for label, image in labels.iterate_images():
            if model.checks_input:
                check_input_kind(labels, label.image_name, image, kind)
            yield label, image, is_training_image(model.training_signatures, image, label.points_px)
            progress.update()


def _evaluate_frames(
    model: MultiObjectModel, labels: Labels, kind: InputKind, classes: Sequence[str]
) -> list[Evaluation]:
    """Returns the results on the other images, and those on the training images."""
    groups: tuple[list[ImageMatches], ...] = [], []
    for label, image, is_training in _read_images(model, labels, kind):
        objects = model.predict_objects(image, kind).objects
        objects = tuple(item for item in objects if item.class_name in classes)
        points_px = np.full((len(objects), len(labels.keypoints), 2), np.nan)
        for rows, item in zip(points_px, objects, strict=True):
            rows[list(map(labels.keypoints.index, item.keypoints))] = item.estimated_points_px
        detections = InstanceSet([item.class_name for item in objects], points_px)
        matches = matching.match_image(labels.classes, label, max(image.shape), detections)
        groups[is_training].append(matches)
    return [Evaluation(labels, matches) for matches in groups]


def _evaluate_crops(model: Model, labels: Labels, kind: InputKind) -> list[Evaluation]:
    """Like `_evaluate_frames`, with one prediction for each label and each background image.

    A prediction is a detection if some point has the status `ok`.
    """
    image_sides_px: list[int] = []
    training_flags: list[bool] = []
    image_indices: list[int] = []  # [crop]
    inputs: list[PreprocessedImage] = []  # [crop], without the pixels, which the split stores
    no_points_px = np.full((len(model.keypoints), 2), np.nan)

    def generate_examples() -> Iterator[Example]:
        for index, (label, image, is_training) in enumerate(_read_images(model, labels, kind)):
            image_sides_px.append(max(image.shape))
            training_flags.append(is_training)
            for item in split_image(labels.path, label) or [Label(label.image_name, no_points_px)]:
                preprocessed = model.preprocess_image(image, kind, item.region)
                inputs.append(dataclasses.replace(preprocessed, image=None))
                image_indices.append(index)
                frame = Frame(item.display_name, item.display_name, image, item.points_px)
                # The example is relative to its region, as in training.
                affine = preprocessed.input_from_image
                input_from_region = affine.translate(affine.scale * preprocessed.region.origin)
                yield Example.from_crop(
                    frame.crop(item.region), preprocessed.image, input_from_region
                )

    split = Split.from_examples(generate_examples())
    outputs = run_network(model.network, model.params, split.images, kind)
    scores = build_scores(model.network, model.params, model.keypoints, split, outputs.points_px)
    results = map(model.postprocess_output, inputs, outputs.split_batch())
    points_px = np.array([result[0] for result in results])
    is_detected = np.isfinite(points_px).any(axis=(1, 2))
    is_labelled = np.isfinite(split.points_px).any(axis=(1, 2))
    crop_image_indices = np.array(image_indices)

    def match_image(index: int) -> ImageMatches:
        detected_px = points_px[is_detected & (crop_image_indices == index)]
        detections = InstanceSet([labels.object_name] * len(detected_px), detected_px)
        image = labels.images[index]
        return matching.match_image(labels.classes, image, image_sides_px[index], detections)

    def select_images(mask: np.ndarray) -> Evaluation:
        matches = list(map(match_image, np.flatnonzero(mask).tolist()))
        if not len(indices := np.flatnonzero(mask[crop_image_indices] & is_labelled)):
            return Evaluation(labels, matches)
        return Evaluation(labels, matches, scores[indices], split[indices])

    return [select_images(np.array(training_flags) == flag) for flag in (False, True)]


def evaluate_labels(model: AnyModel, labels: Labels, classes: Sequence[str]) -> Evaluation:
    """Returns the results on `labels`, which have the model's classes and keypoints.

    Detections of other classes than `classes` are ignored.
    """
    kind = model.infer_input_kind(labels.read_image(labels.images[0]))
    if kind not in model.input_kinds:
        kind = model.input_kind
    if isinstance(model, MultiObjectModel):
        evaluation, training = _evaluate_frames(model, labels, kind, classes)
    else:
        evaluation, training = _evaluate_crops(model, labels, kind)
    return dataclasses.replace(evaluation, training=training if training.matches else None)
