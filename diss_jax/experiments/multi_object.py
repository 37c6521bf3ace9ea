"""Trains a multi-object model, and writes its metrics and report."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diss_jax.configs import Config
from diss_jax.datasets.scenes import SceneDataset
from diss_jax.datasets.signatures import compute_signatures
from diss_jax.evaluation.prediction import MIN_SCORED_IMAGES, MIN_SIGMA_IMAGES
from diss_jax.evaluation.results import Evaluation, evaluate_labels
from diss_jax.evaluation.scoring import Scores, compute_error_metrics
from diss_jax.experiments.run_files import METRICS_FILE, REPORT_FILE
from diss_jax.inference.model import FILE_NAME
from diss_jax.methods.base import MultiObjectResult, Trainer
from diss_jax.methods.registry import get_method
from diss_jax.reports import evaluation as evaluation_report
from diss_jax.reports import run as run_report
from metrology_core.io.files import write_json

_HELD_OUT_LABELS = "held-out training labels"

_log = logging.getLogger(__name__)


def _compute_refiner_errors(
    class_scores: Sequence[Scores], keypoints: Sequence[str]
) -> dict[str, Any]:
    """Returns the error metrics of all classes, each of which has some of `keypoints`."""
    class_offsets_px = []
    for scores in class_scores:
        offsets_px = np.full((len(scores.names), len(keypoints), 2), np.nan)
        indices = list(map(keypoints.index, scores.keypoints))
        offsets_px[:, indices] = scores.predicted_px - scores.labelled_px
        class_offsets_px.append(offsets_px)
    names = [name for scores in class_scores for name in scores.names]
    return compute_error_metrics(names, keypoints, np.concatenate(class_offsets_px))


def _evaluate_result(
    result: MultiObjectResult, dataset: SceneDataset
) -> tuple[Evaluation, dict[str, Any]]:
    """Returns the evaluation on the test labels or else on held-out labels, and its metrics."""
    if labels := dataset.test_labels:
        evaluation = evaluate_labels(result.model, labels, labels.classes)
        return evaluation, evaluation.compute_metrics() | {"scored_on": "test labels"}
    evaluation = Evaluation(dataset.labels, result.held_out_matches)
    metrics: dict[str, Any] = evaluation.compute_metrics() | {"scored_on": _HELD_OUT_LABELS}
    # A few held-out objects are no evidence against the model.
    metrics["learned"] |= metrics["labels"] < MIN_SCORED_IMAGES
    # The matches are those of the detector alone, whose points the refiners replace.
    class_scores = [item.held_out_scores for item in result.class_results if item.held_out_scores]
    return evaluation, metrics | _compute_refiner_errors(class_scores, dataset.labels.keypoints)


def _describe_training(metrics: dict[str, Any]) -> str:
    description = (
        f"The detector sees frames at {metrics['detector_scale']:.0%} of their size, rotated by up "
        f"to {metrics['turn_deg']:.0f} degrees in training. Each class has its own refiner."
    )
    if metrics["scored_on"] == _HELD_OUT_LABELS:
        description += (
            " The held-out detections are the first stage's, without the refiners; the finished"
            " model makes fewer mistakes."
        )
    return description


def train_multi_object_model(
    config: Config, dataset: SceneDataset, workdir: Path
) -> dict[str, Any]:
    """Trains or resumes the model in a work directory that the caller has acquired."""
    method = get_method(config)
    trainer = Trainer(config.runtime, workdir)
    result = method.train_multi_object(config, dataset, trainer)
    signatures = compute_signatures(dataset.labels, dataset.photo_paths)
    model = dataclasses.replace(result.model, training_signatures=signatures)
    model.save(workdir / FILE_NAME)

    evaluation, metrics = _evaluate_result(dataclasses.replace(result, model=model), dataset)
    class_results = dict(zip(model.classes, result.class_results, strict=True))
    sigma_count = min(len(item.held_out_split or ()) for item in result.class_results)
    metrics |= result.metrics | {
        "data": str(dataset.labels.path),
        "input_kind": dataset.input_kind,
        "images": {
            "labelled": len(dataset.labels.images),
            "unlabelled": result.metrics["unlabelled_images"],
        },
        "method": config.method,
        "sigma_from": _HELD_OUT_LABELS,
        "sigma_calibrated": sigma_count >= MIN_SIGMA_IMAGES,
        "refiners": {name: item.metrics for name, item in class_results.items()},
        "suspect_labels": [
            outlier for item in result.class_results for outlier in item.metrics["suspect_labels"]
        ],
    }
    notes = [
        *evaluation_report.describe_training_images(metrics),
        *run_report.get_sigma_notes(metrics),
        *run_report.get_outlier_notes(metrics),
    ]
    introduction = f"On {metrics['scored_on']}"
    sections = evaluation_report.build_detection_sections(metrics, evaluation, introduction)
    sections.insert(1, run_report.build_trust_section(metrics, notes))
    sections += [
        evaluation_report.build_worst_case_section(
            f"Largest held-out errors of {name or 'the objects'}",
            item.held_out_scores,
            item.held_out_split,
        )
        for name, item in class_results.items()
        if item.held_out_scores and item.held_out_split
    ]
    description = _describe_training(metrics)
    sections.append(run_report.build_training_section(metrics, trainer.histories, description))
    run_report.write_run_report(workdir / REPORT_FILE, method.get_title(config), metrics, sections)
    write_json(workdir / METRICS_FILE, metrics)
    for message in (f"{workdir}: {evaluation_report.format_summary(metrics)}", *notes):
        _log.info("%s", message)
    return metrics
