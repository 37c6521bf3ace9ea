"""Trains models of any method, on the rendered studs or on the user's files."""

import collections
import dataclasses
import functools
import itertools
import logging
import statistics
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from diss_jax import configs
from diss_jax.configs import Config
from diss_jax.datasets.examples import Dataset, Split
from diss_jax.datasets.files import Files
from diss_jax.datasets.rendered_source import RENDERER_VERSION
from diss_jax.datasets.scenes import SceneDataset
from diss_jax.evaluation.prediction import (
    MIN_SCORED_IMAGES,
    MIN_SIGMA_IMAGES,
    preprocess_frames,
    score_network,
)
from diss_jax.evaluation.scoring import Scores
from diss_jax.experiments.loading import load_file_dataset, load_stud_dataset
from diss_jax.experiments.multi_object import train_multi_object_model
from diss_jax.experiments.run_files import METRICS_FILE, REPORT_FILE
from diss_jax.inference.model import FILE_NAME, Model
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.methods.base import Trainer, TrainingResult, TrainingRun
from diss_jax.methods.registry import get_method
from diss_jax.reports import run as run_report
from diss_jax.reports.evaluation import format_summary
from metrology_core.config import get_result_settings
from metrology_core.io.files import write_json
from metrology_core.io.workdir import acquire_workdir
from metrology_core.reporting.html_report import Section
from metrology_core.runtime.workers import run_jobs
from metrology_core.training.batches import load_batches_from_memory, select_loader

COMPONENTS_FILE = "components.json"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunResult:
    """One trained model's `metrics.json`, and the sections of its report."""

    metrics: dict[str, Any]
    sections: list[Section]


@dataclasses.dataclass(frozen=True)
class _Evaluation:
    """A model with its final uncertainty calibration, and the scores that are reported for it.

    Attributes:
        scored_on: The kind of labels behind `scores` and `split`.
        sigma_from: The kind of labels behind the model's standard deviations.
        sigma_image_count: The number of those labels, not counting renders of a mesh.
    """

    model: Model
    scores: Scores
    split: Split
    scored_on: str
    sigma_from: str
    sigma_image_count: int


def _evaluate_model(result: TrainingResult, dataset: Dataset) -> _Evaluation:
    """Returns the evaluation on the test labels, or on held-out labels if there are none."""
    model = result.model
    kind = dataset.metadata.input_kind
    if dataset.metadata.from_mesh:
        sigma_from = "held-out renders"
        sigma_image_count = 0
    else:
        sigma_from = "held-out training labels"
        sigma_image_count = len(result.held_out_split or ())

    if "test" in dataset.splits:
        split = dataset.splits["test"]
    elif "test" in dataset.streams:
        split = preprocess_frames(model, dataset.streams["test"](), kind)
    else:
        assert result.held_out_scores is not None and result.held_out_split is not None
        return _Evaluation(
            model,
            result.held_out_scores,
            result.held_out_split,
            scored_on=sigma_from,
            sigma_from=sigma_from,
            sigma_image_count=sigma_image_count,
        )

    scores = score_network(model.network, model.params, model.keypoints, split, kind)
    # With enough held-out labels, the test labels remain a check of the standard deviations.
    if sigma_image_count < min(MIN_SIGMA_IMAGES, len(split)):
        uncertainty = dataclasses.replace(
            model.uncertainty_by_kind.get(kind, UncertaintyCalibration(())),
            sigma_input_px=scores.estimate_sigma(split.scales),
        )
        uncertainty_by_kind = {**model.uncertainty_by_kind, kind: uncertainty}
        model = dataclasses.replace(model, uncertainty_by_kind=uncertainty_by_kind)
        sigma_from = "test labels"
        sigma_image_count = len(split)
    return _Evaluation(model, scores, split, "test labels", sigma_from, sigma_image_count)


def train_model(run: TrainingRun[Any]) -> RunResult:
    """Trains or resumes one model, in a work directory that the caller has acquired.

    `run.workdir` receives the checkpoints, the model, its report and, last, its metrics.
    """
    config = run.config
    dataset = run.dataset
    method = get_method(config)
    trainer = Trainer(config.runtime, run.workdir, run.stage_directories)
    result = method.train(config, dataset, trainer)
    evaluation = _evaluate_model(result, dataset)

    components = (result.metrics.get("pretext") or {}).pop("components", None)
    metrics: dict[str, Any] = {
        **evaluation.scores.compute_metrics(),
        **result.metrics,
        "scored_on": evaluation.scored_on,
        "data": dataset.metadata.title,
        "input_kind": dataset.metadata.input_kind,
        "images": {name: len(split) for name, split in dataset.splits.items()},
        "method": config.method,
        "sigma_from": evaluation.sigma_from,
        "sigma_calibrated": evaluation.sigma_image_count >= MIN_SIGMA_IMAGES,
    }
    model = dataclasses.replace(
        evaluation.model,
        # A few images can all lie near the mean position, which is no evidence against the model.
        beats_baseline=metrics["learned"] or len(evaluation.split) < MIN_SCORED_IMAGES,
        image_size=tuple(dataset.splits["labelled"].sizes[0].tolist()),
    )
    model.save(run.workdir / FILE_NAME)
    if components:
        write_json(run.workdir / COMPONENTS_FILE, components)

    notes = run_report.get_sigma_notes(metrics) + method.get_report_notes(metrics)
    notes += run_report.get_outlier_notes(metrics)
    sections = run_report.build_run_sections(
        metrics,
        evaluation.scores,
        evaluation.split,
        histories=trainer.histories,
        components=components,
        training_description=method.describe_training(metrics),
        notes=notes,
    )
    title = method.get_title(config)
    run_report.write_run_report(run.workdir / REPORT_FILE, title, metrics, sections)
    write_json(run.workdir / METRICS_FILE, metrics)
    _log.info("%s: %s", run.workdir, format_summary(metrics))
    for note in notes:
        _log.info("%s", note)
    return RunResult(metrics, sections)


def train_on_files(
    config: ConfigDict | Config, files: Files, workdir: Path | str
) -> dict[str, Any]:
    """Trains on the user's files, after reading and checking all of them; returns the metrics."""
    config = configs.parse_config(config)
    workdir = Path(workdir)
    dataset = load_file_dataset(config, files)
    inputs = dataset if isinstance(dataset, SceneDataset) else dataset.metadata
    identity = get_result_settings(config, "studs") | {"files": inputs.fingerprint}
    with acquire_workdir(workdir, identity, configs.get_unused_keys(config.method)):
        if isinstance(dataset, SceneDataset):
            return train_multi_object_model(config, dataset, workdir)
        return train_model(TrainingRun(config, dataset, workdir)).metrics


def _load_stud_run(config: Config, stud_type: str, workdir: Path) -> TrainingRun[Config]:
    return TrainingRun(config, load_stud_dataset(config, stud_type), workdir / stud_type)


def _train_stud_type(config: Config, stud_type: str, workdir: Path) -> dict[str, RunResult]:
    return {stud_type: train_model(_load_stud_run(config, stud_type, workdir))}


def _cache_stud_type(config: Config, stud_type: str) -> dict[str, RunResult]:
    load_stud_dataset(config, stud_type)
    return {}


def _train_stud_types(config: Config, workdir: Path, worker_count: int) -> dict[str, RunResult]:
    """Returns each stud type's result."""
    stud_types = config.studs.type_names
    jobs = [functools.partial(_train_stud_type, config, name, workdir) for name in stud_types]
    if worker_count > 1 and select_loader(config.runtime.loader) is not load_batches_from_memory:
        # One worker fills the compilation cache, while the others fill the data cache.
        jobs[1:1] = [functools.partial(_cache_stud_type, config, name) for name in stud_types[1:]]
    return dict(collections.ChainMap(*run_jobs(jobs, worker_count)))


def _average_metrics(metrics_by_type: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the mean errors over the stud types and, under `types`, `metrics_by_type`."""
    mean_errors = {
        key: statistics.fmean(metrics[key] for metrics in metrics_by_type.values())
        for key in ("mean_error_px", "mean_position_error_px")
    }
    beats_baseline = all(metrics["learned"] for metrics in metrics_by_type.values())
    return {**mean_errors, "learned": beats_baseline, "types": metrics_by_type}


def train_on_studs(
    config: ConfigDict | Config, workdir: Path | str, workers: int = 1
) -> dict[str, Any]:
    """Trains one model for each rendered stud type, in a subdirectory named after the type.

    Args:
        config: The settings.
        workdir: The work directory.
        workers: The number of types to train at once, each in a separate process.

    Returns:
        The mean errors over the types and, under `types`, each type's metrics.
    """
    config = configs.parse_config(config)
    workdir = Path(workdir)
    method = get_method(config)
    title = method.get_title(config)
    stud_types = config.studs.type_names
    identity = get_result_settings(config) | {"renderer": RENDERER_VERSION}
    with acquire_workdir(workdir, identity, configs.get_unused_keys(config.method)):
        _log.info("Training %s on rendered studs %s", title, ", ".join(stud_types))
        select_loader(config.runtime.loader)  # reports a fallback once, before workers start
        if (group_size := method.get_vectorised_run_count(config)) > 1:
            for group in itertools.batched(stud_types, group_size):
                runs = [_load_stud_run(config, stud_type, workdir) for stud_type in group]
                method.train_together(runs, workdir)
        results = _train_stud_types(config, workdir, workers)
        metrics = _average_metrics({name: results[name].metrics for name in stud_types})
        sections_by_type = {name: results[name].sections for name in stud_types}
        run_report.write_overview(workdir / REPORT_FILE, title, metrics, sections_by_type)
        write_json(workdir / METRICS_FILE, metrics)
    return metrics
