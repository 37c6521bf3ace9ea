"""Measures when the pretext task helps, by running every method under the same overrides.

    python -m benchmarks.pretext_study tuning
    python -m benchmarks.pretext_study conditions

`tuning` is the grid search that gave the DISS configs' regression settings, and `conditions`
varies what the paper leaves unspecified. Both use validation studs, and are resumable.
"""

import argparse
import functools
import hashlib
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

from diss_jax import configs
from diss_jax.configs import DissConfig
from diss_jax.evaluation.prediction import score_network
from diss_jax.experiments.loading import load_stud_dataset
from diss_jax.methods.diss import stages
from diss_jax.methods.diss.variants import VARIANTS
from metrology_core.config import get_result_settings
from metrology_core.console import format_markdown_table, show_messages
from metrology_core.io.files import write_json
from metrology_core.runtime.workers import get_default_worker_count, run_jobs
from metrology_core.training.batches import select_loader
from metrology_core.training.loop import run_stage
from metrology_core.training.stages import Params, Stage

type Overrides = dict[str, Any]

VALIDATION_SEED = 1  # differs from the default seed, whose studs give the reported results
# Two controls, which initialise the DISS regression with another extractor:
RANDOM = "random"  # an untrained extractor
ORACLE = "oracle"  # an extractor trained on 100 additional labels

_FULL_FRAME_MM_PER_PX = {"N": 0.17, "P": 0.16, "S": 0.13, "T": 0.12, "B": 0.12}
_NO_DECAY = {"regression.weight_decay": 0.0}
_SHORT_SCHEDULE = {"regression.epochs": 15, "regression.frozen_epochs": 3}
# study -> (methods, overrides by setting name)
_STUDIES: dict[str, tuple[tuple[str, ...], dict[str, Overrides]]] = {
    "tuning": (
        ("sl", "rss", "nrss", "diss"),
        {
            f"rate {rate:g}, decay {decay:g}": {
                "regression.learning_rate": rate,
                "regression.weight_decay": decay,
            }
            for rate, decay in [(1e-3, 0.0), (1e-3, 20.0), (1e-3, 40.0), (5e-4, 40.0), (2e-3, 20.0)]
        },
    ),
    "conditions": (
        ("diss", "sl", RANDOM, ORACLE),
        {
            "Defaults": {},
            "No weight decay": _NO_DECAY,
            "Extractor frozen throughout": {"regression.frozen_epochs": 80},
            "15 regression epochs, not 80": _SHORT_SCHEDULE,
            "Plain SGD at 0.003, no decay": _NO_DECAY
            | {"regression.optimiser": "sgd", "regression.learning_rate": 0.003},
            "50 labels, not 25": {"studs.alpha": 0.1},
            "50 labels, half the rate": {"studs.alpha": 0.1, "regression.learning_rate": 1e-3},
            "Studs fill the frame": {"studs.mm_per_px": _FULL_FRAME_MM_PER_PX},
            "Extractor twice as wide": {"model.extractor_widths": (32, 64, 64)},
            "Pretext a quarter as long": {"pretext.updates": 250},
            "Pretext twice as long": {"pretext.updates": 2000},
            "Gradient reversal": {"pretext.adversary": "reversal"},
        },
    ),
}


def _build_config(overrides: Overrides, stud_type: str) -> DissConfig:
    """Returns the validation config. An override that is a dict holds one value per stud type."""
    type_overrides = {
        key: value[stud_type] if isinstance(value, dict) else value
        for key, value in overrides.items()
    }
    validation_overrides = {"studs.seed": VALIDATION_SEED, "studs.types": stud_type}
    return configs.parse_diss_config(
        configs.get_config("alpha05"), validation_overrides | type_overrides
    )


def _run_cached_stage(config: DissConfig, stage: Stage, params: Params, workdir: Path) -> Params:
    """Returns the trained parameters. Runs with the same relevant settings share a directory."""
    excluded_keys = ["regression"] if stage.name == "pretext" else []
    if not VARIANTS[config.method].pretext_splits:
        excluded_keys.append("pretext")
    settings = json.dumps(get_result_settings(config, *excluded_keys), sort_keys=True)
    directory = workdir / hashlib.sha256(settings.encode()).hexdigest()[:12]
    loader = select_loader(config.runtime.loader)
    trained_params, _ = run_stage(stage, params, directory, loader, stage.step_count)
    return params | trained_params


def _train_oracle_extractor(config: DissConfig, params: Params, workdir: Path) -> Params:
    """Returns the parameters of an extractor that is trained on 100 additional labels."""
    stud_type = config.studs.types
    overrides = {
        "method": "sl",
        "studs.seed": VALIDATION_SEED + 1,
        "studs.mm_per_px": config.studs.mm_per_px,
        "studs.unlabelled": 100,
        "studs.alpha": 1.0,
        "studs.test": 1,
        **{f"model.{key}": value for key, value in config.model.model_dump().items()},
    }
    oracle_config = _build_config(overrides, stud_type)
    labelled = load_stud_dataset(oracle_config, stud_type).splits["labelled"]
    stage = stages.build_regression_stage(oracle_config, ORACLE, labelled, pretrained=False)
    return _run_cached_stage(oracle_config, stage, params, workdir)["extractor"]


def _measure_error_px(overrides: Overrides, stud_type: str, method: str, workdir: Path) -> float:
    """Trains a method or a control, and returns its mean test error."""
    variant = method if method in VARIANTS else "sl"
    config = _build_config(overrides | {"method": variant}, stud_type)
    dataset = load_stud_dataset(config, stud_type)
    keypoints = dataset.metadata.keypoints
    params = stages.init_params(config, len(keypoints))
    if method == ORACLE:
        params["extractor"] = _train_oracle_extractor(config, params, workdir)
    elif pretext_stage := stages.build_pretext_stage(config, dataset):
        params = _run_cached_stage(config, pretext_stage, params, workdir)
    stage = stages.build_regression_stage(
        config, f"after_{method}", dataset.splits["labelled"], pretrained=method != "sl"
    )
    params = _run_cached_stage(config, stage, params, workdir)
    network = stages.build_network(config, len(keypoints))
    scores = score_network(network, params, keypoints, dataset.splits["test"], "normals")
    return scores.compute_metrics()["mean_error_px"]


def _run_settings(study: str, stud_type: str, method: str, workdir: Path) -> list[dict[str, Any]]:
    """Returns one result per setting of `study`."""
    _, settings = _STUDIES[study]
    return [
        {
            "setting": name,
            "method": method,
            "type": stud_type,
            "mean_error_px": _measure_error_px(overrides, stud_type, method, workdir),
        }
        for name, overrides in settings.items()
    ]


def _build_table(study: str, runs: list[dict[str, Any]]) -> list[list[str]]:
    """Returns the mean error over stud types, by setting (rows) and method (columns)."""
    methods, settings = _STUDIES[study]
    rows = [["Setting", *(method.upper() for method in methods), "DISS / SL"]]
    for name in settings:
        setting_runs = [run for run in runs if run["setting"] == name]
        errors_px = {
            method: statistics.fmean(
                run["mean_error_px"] for run in setting_runs if run["method"] == method
            )
            for method in methods
        }
        values = [*errors_px.values(), errors_px["diss"] / errors_px["sl"]]
        rows.append([name, *(f"{value:.2f}" for value in values)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=_STUDIES)
    parser.add_argument("--types", default="N,B", help="default: a large type and a small one")
    parser.add_argument("--workdir", type=Path, default="runs/pretext_study")
    args = parser.parse_args()
    show_messages()
    methods, _ = _STUDIES[args.study]
    jobs = [
        functools.partial(_run_settings, args.study, stud_type, method, args.workdir)
        for method, stud_type in itertools.product(methods, args.types.split(","))
    ]
    runs = [run for job_runs in run_jobs(jobs, get_default_worker_count()) for run in job_runs]
    write_json(args.workdir / f"{args.study}.json", {"runs": runs})
    print(format_markdown_table(_build_table(args.study, runs)))


if __name__ == "__main__":
    main()
