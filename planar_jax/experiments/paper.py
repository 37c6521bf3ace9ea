"""The paper's cross-validation (section 3.1), and ablations of the split and the regularisers."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from metrology_core.config import get_result_settings
from metrology_core.io.files import write_json
from metrology_core.io.workdir import acquire_workdir
from metrology_core.training.batches import select_loader
from metrology_core.training.loop import (
    History,
    count_remaining_steps,
    measure_step_seconds,
    run_stage,
)
from metrology_core.training.stages import Stage
from planar_jax.configs import ExperimentConfig, parse_config
from planar_jax.experiments.baselines import BASELINE_NAMES, Baselines
from planar_jax.experiments.dataset import Dataset, load_dataset, simulate_dataset
from planar_jax.experiments.scoring import Predictor, compute_errors_by_length, compute_fold_errors
from planar_jax.mlp import kfold
from planar_jax.mlp.network import predict_distances_mm
from planar_jax.mlp.pairs import Fold, Pairs, split_into_folds
from planar_jax.reports.paper import write_report

# `random` is the paper's split. Under `position`, no validation photo is used in training.
_SPLIT_NAMES = ("random", "position")

type _FoldErrors = dict[str, list[float]]  # by method: each fold's mean absolute error in mm

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Study:
    """Folds that are trained together, with one config."""

    config: ExperimentConfig
    folds: dict[int, Fold]
    stage: Stage


def _build_regulariser_configs(config: ExperimentConfig) -> dict[str, ExperimentConfig]:
    """Returns a config per regulariser of section 3.2, with the other regularisers disabled."""
    study = config.study
    control_overrides = {
        "model.dropout": 0.0,
        "model.batch_norm": False,
        "training.l2": 0.0,
        "training.epochs": study.regulariser_epochs or config.training.epochs,
    }
    regulariser_overrides: dict[str, dict[str, Any]] = {
        "none": {},
        "dropout": {"model.dropout": study.dropout},
        "l2": {"training.l2": study.l2},
        "batch_norm": {"model.batch_norm": True},
    }
    configs = {
        name: parse_config(config, control_overrides | overrides)
        for name, overrides in regulariser_overrides.items()
    }
    if configs["none"] == config and study.regulariser_folds <= study.random_folds:
        del configs["none"]  # the `random` study already trains these models
    return configs


def _build_studies(config: ExperimentConfig, pairs: Pairs) -> dict[str, _Study]:
    """Returns the studies that have at least one fold, by name."""
    study = config.study
    random_folds = split_into_folds(np.arange(len(pairs)), study.folds, config.seed)
    position_folds = split_into_folds(pairs.positions, study.folds, config.seed)
    specifications = {
        "random": (config, random_folds[: study.random_folds]),
        "position": (config, position_folds[: study.position_folds]),
    }
    if study.regulariser_folds:
        for name, study_config in _build_regulariser_configs(config).items():
            specifications[name] = study_config, random_folds[: study.regulariser_folds]
    studies = {}
    for name, (study_config, fold_list) in specifications.items():
        if folds := dict(enumerate(fold_list, 1)):
            stage = kfold.build_stage(study_config, name, pairs, folds)
            studies[name] = _Study(study_config, folds, stage)
    return studies


def _log_time_estimate(studies: dict[str, _Study], workdir: Path) -> None:
    fold_step_count = sum(
        count_remaining_steps(study.stage, workdir) * len(study.folds) for study in studies.values()
    )
    if not fold_step_count:
        return
    main_study = studies["random"]
    step_seconds = measure_step_seconds(main_study.stage, {})
    hours = float(fold_step_count * step_seconds / len(main_study.folds) / 3600)
    hint = " A packaged short form, such as --config=planar_two_views_short, takes minutes."
    if hours > 48:
        duration = f"{hours / 24:.1f} days"
    elif hours > 2:
        duration = f"{hours:.1f} hours"
    else:
        duration = f"{max(60 * hours, 0.1):.1f} minutes"
        hint = ""
    _log.info("Training will take about %s here. It resumes if stopped.%s", duration, hint)


def _train_study(study: _Study, workdir: Path) -> tuple[dict[int, Predictor], History]:
    """Returns each fold's trained ensemble, by fold number, and the training history."""
    runtime = study.config.runtime
    network = kfold.build_network(study.config)
    loader = select_loader(runtime.loader)
    params, history = run_stage(study.stage, {}, workdir, loader, runtime.checkpoint_every)
    predictors: dict[int, Predictor] = {}
    for index, fold_number in enumerate(study.folds):
        fold_params = kfold.get_model_params(params, index)
        predictors[fold_number] = functools.partial(predict_distances_mm, network, fold_params)
    return predictors, history


def _build_metrics(
    config: ExperimentConfig,
    dataset: Dataset,
    errors_by_study: dict[str, _FoldErrors],
    errors_by_length: dict[str, dict[str, float]],
) -> dict[str, Any]:
    """Returns the content of `metrics.json`."""
    main_errors = errors_by_study["random"]["mlp"]
    split_errors = {
        name: errors for name, errors in errors_by_study.items() if name in _SPLIT_NAMES
    }
    regulariser_errors = {
        name: errors["mlp"] for name, errors in errors_by_study.items() if name not in _SPLIT_NAMES
    }
    if regulariser_errors:
        control_errors = main_errors[: config.study.regulariser_folds]
        regulariser_errors = {"none": control_errors} | regulariser_errors
    return {
        "mean_error_mm": float(np.mean(main_errors)),
        # Too high a learning rate collapses the network to a constant output.
        "learned": bool(max(main_errors) < dataset.pairs.distances_mm.std() / 4),
        "data": dataset.title,
        "labels": config.data.labels,
        "positions": len(dataset.observations),
        "views": len(dataset.view_names),
        "pairs": len(dataset.pairs),
        "skipped": {failed.name: failed.note for failed in dataset.failed_observations},
        "epochs": config.training.epochs,
        "fold_errors_mm": split_errors,
        "regulariser_epochs": config.study.regulariser_epochs or config.training.epochs,
        "regulariser_errors_mm": regulariser_errors,
        "errors_by_length_mm": errors_by_length,
    }


def _run_studies(config: ExperimentConfig, dataset: Dataset, workdir: Path) -> dict[str, Any]:
    """Trains and scores every study, and returns the metrics.

    The paper's main table comes first. The results are written again after each study.
    """
    studies = _build_studies(config, dataset.pairs)
    _log_time_estimate(studies, workdir)
    baselines = Baselines(dataset)
    histories = {}
    errors_by_study = {}
    errors_by_length = {}
    for name, study in studies.items():
        # Fit the baselines first, so that photos that fit no plane raise before training starts.
        baseline_errors = baselines.compute_errors(study.folds) if name in _SPLIT_NAMES else {}
        predictors, histories[name] = _train_study(study, workdir)
        fold_errors = compute_fold_errors(dataset.pairs, study.folds, predictors)
        errors_by_study[name] = {"mlp": fold_errors, **baseline_errors}
        if name == "random" and dataset.cameras:
            first_fold_predictors = {"mlp": predictors[1]} | {
                method: baselines.get_predictor(method, study.folds[1]) for method in BASELINE_NAMES
            }
            errors_by_length = compute_errors_by_length(dataset, first_fold_predictors)
        metrics = _build_metrics(config, dataset, errors_by_study, errors_by_length)
        metrics["pending_studies"] = [name for name in studies if name not in errors_by_study]
        write_report(workdir / "report.html", metrics, histories)
        write_json(workdir / "metrics.json", metrics)
        _log.info("%s: mean error %.3g mm; report.html has its table", name, np.mean(fold_errors))
    return metrics


def run(
    config: ConfigDict | ExperimentConfig,
    workdir: Path | str,
    photos: Path | None = None,
    distances: Path | None = None,
) -> dict[str, Any]:
    """Runs or resumes the experiment, and writes `metrics.json` and `report.html`.

    Args:
        config: The experiment's config, such as one from `planar_jax.configs.get_config`.
        workdir: The work directory.
        photos: A directory of `POSITION/VIEW.png`. If None, the rig is simulated.
        distances: The table of the photographed board's measured distances.

    Returns:
        The content of `metrics.json`.
    """
    config = parse_config(config)
    workdir = Path(workdir)
    dataset = load_dataset(config, photos, distances) if photos else simulate_dataset(config)
    settings = get_result_settings(config, "rig") if photos else get_result_settings(config)
    with acquire_workdir(workdir, settings | {"corners_found": dataset.fingerprint}):
        return _run_studies(config, dataset, workdir)
