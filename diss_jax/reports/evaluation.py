"""Renders a model's errors and detection counts, for the training and the evaluation report."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from diss_jax.datasets.examples import Split
from diss_jax.evaluation.results import Evaluation
from diss_jax.evaluation.scoring import Scores
from diss_jax.labels.records import format_names
from diss_jax.reports import figures
from diss_jax.reports.matches import build_match_sections
from metrology_core.reporting.html_report import EmbeddedImage, Section, write_html_report

type Metrics = Mapping[str, Any]
type Table = list[list[str]]

_MAX_EXAMPLE_IMAGES = 8
_MATCH_RULE = (
    "A match has the label's class, and lies within half the longer side of the label's box."
)


def format_summary(metrics: Metrics) -> str:
    """Returns the headline figures, with a warning if the model is of no use."""
    if not metrics["scored_images"]:
        return "no result, since the model was trained on every image. Label other images."
    images = f"on {metrics['scored_images']} images"
    if "mean_position_error_px" in metrics:
        summary = (
            f"mean error {metrics['mean_error_px']:.2f} px {images}; "
            f"always answering the mean position gives {metrics['mean_position_error_px']:.2f} px."
        )
    elif not metrics["labels"]:
        return f"{metrics['false_detections']} false detections {images} without objects."
    else:
        error = f"; mean error {metrics['mean_error_px']:.2f} px" if "keypoints" in metrics else ""
        summary = (
            f"F1 {metrics['f1']:.3f} {images}, with {metrics['misses']} misses and "
            f"{metrics['false_detections']} false detections{error}."
        )
    warning = (
        " The model has learned nothing useful for these images: check the labels and any settings"
        " that you changed, or add labels."
    )
    return summary if metrics["learned"] else summary + warning


def describe_training_images(metrics: Metrics) -> list[str]:
    """Returns a sentence on the training images that `metrics` excludes, if there are any."""
    if not (training := metrics.get("training_images")):
        return []
    names = training["names"]
    return [
        f"Left out {len(names)} training images ({format_names(names)}), on which a model looks "
        "more accurate than it is. They are scored separately, under training_images in "
        "evaluation.json."
    ]


def _build_error_table(metrics: Metrics) -> Table:
    keys = ("mean_error_px", "median_error_px", "max_error_px", "bias_x_px", "bias_y_px")
    table = [
        ["Keypoint", "Points", "Mean, px", "Median, px", "Largest, px", "Bias x, px", "Bias y, px"]
    ]
    for name, errors in [*metrics["keypoints"].items(), ("all", metrics)]:
        table.append([name, str(errors["scored_points"]), *(f"{errors[key]:.2f}" for key in keys)])
    return table


def _build_class_table(metrics: Metrics) -> Table:
    rows = [(name or "object", counts) for name, counts in metrics["classes"].items()]
    table = [["Class", "Labels", "Misses", "False detections", "Precision", "Recall", "F1"]]
    for name, counts in rows if len(rows) == 1 else [*rows, ("all", metrics)]:
        cells = [str(counts[key]) for key in ("labels", "misses", "false_detections")]
        ratios = [counts[key] for key in ("precision", "recall", "f1")]
        table.append([name, *cells, *("-" if item is None else f"{item:.3f}" for item in ratios)])
    return table


def build_tables(metrics: Metrics) -> list[Table]:
    """Returns the tables of classes and of keypoints, for those that `metrics` has."""
    builders = {"classes": _build_class_table, "keypoints": _build_error_table}
    return [build_table(metrics) for key, build_table in builders.items() if metrics.get(key)]


def _draw_overlays(scores: Scores, split: Split, indices: Iterable[int]) -> list[EmbeddedImage]:
    labelled_px = split.input_from_image(scores.labelled_px)
    predicted_px = split.input_from_image(scores.predicted_px)
    errors_px = scores.image_errors_px
    overlays = []
    for index in indices:
        image = figures.draw_keypoint_overlay(
            split.images[index], labelled_px[index], predicted_px[index]
        )
        caption = f"{scores.names[index]}: {errors_px[index]:.2f} px"
        overlays.append(EmbeddedImage.from_array(image, caption))
    return overlays


def build_worst_case_section(heading: str, scores: Scores, split: Split) -> Section:
    """Returns the network inputs with the largest errors."""
    legend = "White rings are labels and orange dots predictions, on the network's input."
    return Section(heading, legend, images=_draw_overlays(scores, split, scores.worst_indices))


def build_score_sections(scores: Scores, split: Split, introduction: str) -> list[Section]:
    """Returns a single-object model's errors, typical predictions and worst cases."""
    metrics = scores.compute_metrics()
    example_indices = range(0, len(split), math.ceil(len(split) / _MAX_EXAMPLE_IMAGES))
    return [
        Section(
            "Errors", f"{introduction}: {format_summary(metrics)}", _build_error_table(metrics)
        ),
        build_worst_case_section("Worst cases", scores, split),
        Section("Predictions", images=_draw_overlays(scores, split, example_indices)),
    ]


def build_detection_sections(
    metrics: Metrics, evaluation: Evaluation, introduction: str
) -> list[Section]:
    """Returns a multi-object model's counts and errors, and pictures of its matches."""
    text = f"{introduction}: {format_summary(metrics)} {_MATCH_RULE}"
    sections = [Section("Detection", text, _build_class_table(metrics))]
    if "keypoints" in metrics:
        sections.append(Section("Errors", "Of the objects found.", _build_error_table(metrics)))
    return sections + build_match_sections(evaluation, shows_frames=True)


def write_evaluation_report(path: Path, evaluation: Evaluation) -> None:
    """Writes the HTML report of a model's results on a label file."""
    metrics = evaluation.compute_metrics()
    introduction = "On these labels"
    if evaluation.scores and evaluation.split:
        text = f"An object is detected if its status is ok. {_MATCH_RULE}"
        sections = build_score_sections(evaluation.scores, evaluation.split, introduction)
        sections.append(Section("Detection", text, _build_class_table(metrics)))
        sections += build_match_sections(evaluation, shows_frames=False)
    elif evaluation.matches:
        sections = build_detection_sections(metrics, evaluation, introduction)
    else:
        sections = [Section("Errors", f"{introduction}: {format_summary(metrics)}")]
    sections[1:1] = [Section("Training images", text) for text in describe_training_images(metrics)]
    write_html_report(path, f"Evaluation on {evaluation.labels.path}", sections)
