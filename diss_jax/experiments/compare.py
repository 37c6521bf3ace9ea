"""Trains DISS and its baselines over stud types, alphas and seeds: the paper's Tables 2 and 3."""

import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from diss_jax import configs
from diss_jax.configs import Config, DissConfig
from diss_jax.datasets.rendered_source import RENDERER_VERSION
from diss_jax.experiments.loading import load_stud_dataset
from diss_jax.experiments.run_files import METRICS_FILE
from diss_jax.experiments.train import COMPONENTS_FILE, train_model
from diss_jax.methods.base import TrainingRun
from diss_jax.methods.diss import stages
from diss_jax.methods.diss.method import DissMethod
from diss_jax.methods.diss.variants import VARIANTS
from diss_jax.reports.comparison import ComparisonResult, write_comparison
from metrology_core.config import get_result_settings
from metrology_core.io.files import read_json
from metrology_core.io.workdir import acquire_workdir
from metrology_core.runtime.hosts import broadcast_from_leader, is_leader
from metrology_core.runtime.workers import run_jobs

# On one core of the machine in docs/results/papers.md. Only the time estimates use these.
_SECONDS_PER_IMAGE = 0.0026
_SECONDS_PER_RENDER = 0.012
_SECONDS_PER_RUN = 5

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ComparisonRun:
    """One model of the comparison."""

    stud_type: str
    seed: int
    method: str
    alpha: float

    def build_config(self, base: ConfigDict | Config) -> DissConfig:
        """Returns `base` with this run's method, seed, alpha and stud type."""
        overrides = {
            "method": self.method,
            "seed": self.seed,
            "studs.alpha": self.alpha,
            "studs.types": self.stud_type,
        }
        return configs.parse_diss_config(base, overrides)

    @property
    def directory(self) -> str:
        """The run's directory, relative to the work directory."""
        return f"runs/{self.stud_type}-{self.method}-alpha{self.alpha:g}-seed{self.seed}"

    @property
    def pretext_directory(self) -> str:
        """A pretext that uses no labelled stud is the same at every alpha, and is shared."""
        if VARIANTS[self.method].pretext_splits != ("unlabelled",):
            return self.directory
        return f"shared/{self.stud_type}-{self.method}-seed{self.seed}"


def plan_runs(
    types: Sequence[str], alphas: Sequence[float], seeds: Sequence[int], table3_seeds: int
) -> list[ComparisonRun]:
    """Returns runs of every seed at the first alpha, and of the first `table3_seeds` at others."""
    runs = (
        ComparisonRun(stud_type, seed, method, alpha)
        for seed, stud_type, method, alpha in itertools.product(seeds, types, VARIANTS, alphas)
        if alpha == alphas[0] or seed in seeds[:table3_seeds]
    )
    return list(dict.fromkeys(runs))


def _estimate_training_seconds(base: DissConfig, runs: Sequence[ComparisonRun]) -> float:
    """Returns one worker's approximate time, from the number of images that the extractor sees."""
    image_count = 0
    for run in runs:
        label_count = run.build_config(base).studs.labelled_count
        step_config = stages.build_regression_step_config(
            base, label_count, keypoint_count=2, pretrained=False
        )
        image_count += step_config.step_count * base.regression.batch_size
    pretext = base.pretext
    for run in {run.pretext_directory: run for run in runs}.values():
        for split in VARIANTS[run.method].pretext_splits:
            batch_size = pretext.batch_size if split == "unlabelled" else pretext.pair_batch_size
            image_count += pretext.updates * batch_size
    return image_count * _SECONDS_PER_IMAGE + len(runs) * _SECONDS_PER_RUN


def _estimate_rendering_seconds(base: DissConfig, runs: Sequence[ComparisonRun]) -> float:
    """Returns one worker's approximate time to render the stud types of `runs`."""
    studs = base.studs
    photos_per_type = 3 * studs.unlabelled + 11 * studs.test + 16 * studs.labelled_count
    return len({run.stud_type for run in runs}) * photos_per_type * _SECONDS_PER_RENDER


def _train_group(
    base: DissConfig, runs: Sequence[ComparisonRun], workdir: Path
) -> Sequence[ComparisonRun]:
    """Trains and returns `runs` of one method, in one process since they may share a pretext."""
    stud_types = dict.fromkeys(run.stud_type for run in runs)
    datasets = {stud_type: load_stud_dataset(base, stud_type) for stud_type in stud_types}

    def build_training_run(run: ComparisonRun) -> TrainingRun[DissConfig]:
        config = run.build_config(base)
        dataset = datasets[run.stud_type].select_labels(slice(config.studs.labelled_count))
        stage_directories = {stages.PRETEXT_STAGE_NAME: workdir / run.pretext_directory}
        return TrainingRun(config, dataset, workdir / run.directory, stage_directories)

    for alpha in dict.fromkeys(run.alpha for run in runs):
        training_runs = [build_training_run(run) for run in runs if run.alpha == alpha]
        if len(training_runs) > 1:
            DissMethod().train_together(training_runs, workdir)
        for training_run in training_runs:
            train_model(training_run)
    return runs


def _group_runs(runs: Sequence[ComparisonRun], group_size: int) -> list[list[ComparisonRun]]:
    """Returns groups of one method, all its alphas, and up to `group_size` (type, seed) pairs."""
    pairs = list(dict.fromkeys((run.stud_type, run.seed) for run in runs))
    groups: dict[tuple[int, str], list[ComparisonRun]] = {}
    for run in runs:
        group_index = pairs.index((run.stud_type, run.seed)) // group_size
        groups.setdefault((group_index, run.method), []).append(run)
    return list(groups.values())


def _train_runs(
    base: DissConfig, runs: Sequence[ComparisonRun], workdir: Path, worker_count: int
) -> None:
    """Trains `runs`, and logs the expected and the remaining time."""
    groups = _group_runs(runs, DissMethod().get_vectorised_run_count(base))
    jobs = [functools.partial(_train_group, base, group, workdir) for group in groups]
    worker_count = min(worker_count, len(jobs))
    training_s = _estimate_training_seconds(base, runs)
    expected_minutes = (training_s + _estimate_rendering_seconds(base, runs)) / worker_count / 60
    _log.info("Expected time on a CPU: about %.0f min", max(expected_minutes, 1))

    start_time = time.monotonic()
    finished_runs: list[ComparisonRun] = []
    for finished_group in run_jobs(jobs, worker_count):
        finished_runs += finished_group
        finished_fraction = _estimate_training_seconds(base, finished_runs) / training_s
        remaining_minutes = (time.monotonic() - start_time) * (1 / finished_fraction - 1) / 60
        # Early on, rendering and compilation would dominate the estimate.
        has_estimate = finished_fraction > 0.2 and remaining_minutes >= 1
        suffix = f"; about {remaining_minutes:.0f} min left" if has_estimate else ""
        _log.info("%d of %d runs done%s", len(finished_runs), len(runs), suffix)


def _read_result(run: ComparisonRun, directory: Path) -> ComparisonResult:
    components_path = directory / COMPONENTS_FILE
    components = read_json(components_path) if components_path.exists() else None
    metrics = read_json(directory / METRICS_FILE)
    return ComparisonResult(run.stud_type, run.seed, run.method, run.alpha, metrics, components)


def compare(
    config: ConfigDict | Config,
    runs: Sequence[ComparisonRun],
    workdir: Path | str,
    workers: int = 1,
) -> list[ComparisonResult]:
    """Trains those of `runs` that `workdir` lacks, then writes the tables and the figure.

    Args:
        config: The settings that all runs share.
        runs: From `plan_runs`. A later call may add more to the same work directory.
        workdir: The work directory.
        workers: The number of runs to train at once, each in a separate process.

    Returns:
        One result for each of `runs`; none on a host other than the first.
    """
    run_configs = [run.build_config(config) for run in runs]
    # A smaller alpha's labels are the first of a larger alpha's, so one rendering serves all.
    base = max(run_configs, key=lambda run_config: run_config.studs.alpha)
    workdir = Path(workdir)
    identity = get_result_settings(base, "method", "seed")
    identity["renderer"] = RENDERER_VERSION
    del identity["studs"]["types"]
    del identity["studs"]["alpha"]
    with acquire_workdir(workdir, identity, configs.get_unused_keys(base.method)):
        pending_runs = broadcast_from_leader(
            lambda: [run for run in runs if not (workdir / run.directory / METRICS_FILE).exists()]
        )
        _log.info("%d runs, of which %d are still to do", len(runs), len(pending_runs))
        if pending_runs:
            _train_runs(base, pending_runs, workdir, workers)
        if not is_leader():
            return []
        results = [_read_result(run, workdir / run.directory) for run in runs]
        write_comparison(workdir, results)
    return results
