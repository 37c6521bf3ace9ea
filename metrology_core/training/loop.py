"""The training loop: progress, summaries, checkpoints, resuming and graceful termination."""

import contextlib
import hashlib
import itertools
import logging
import math
import operator
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metrology_core.console import create_progress_bar
from metrology_core.errors import InputError, TrainingError, get_first_line
from metrology_core.runtime import devices, hosts, signals
from metrology_core.runtime.allocator import retain_freed_memory
from metrology_core.training.batches import Loader, load_batches_from_memory
from metrology_core.training.checkpoints import CheckpointStore
from metrology_core.training.dispatch import get_chunk_steps, run_step_chunks
from metrology_core.training.stages import (
    Metrics,
    Params,
    Stage,
    TrainState,
    vectorise_stages,
)
from metrology_core.training.summary_writer import open_summary_writer

# Metric name -> (step, mean since the previous record).
type History = dict[str, list[tuple[int, Any]]]

_MIN_RECORD_STEPS = 20
_MAX_HISTORY_RECORDS = 1000  # every checkpoint stores the stage's whole history
_TIMED_CHUNK_COUNT = 4

_log = logging.getLogger(__name__)


def _record_metrics(
    history: History, step: int, step_metrics: Sequence[Metrics]
) -> dict[str, float]:
    """Appends to `history` each metric's per-model mean over the steps that computed it.

    Returns:
        The same metrics, also averaged over models.
    """
    means = {}
    for name in dict.fromkeys(name for metrics in step_metrics for name in metrics):
        values = [metrics[name] for metrics in step_metrics if name in metrics]
        model_means = np.mean(values, axis=0)
        history.setdefault(name, []).append((step, model_means.tolist()))
        means[name] = float(model_means.mean())
    return means


def _average_over_models(history: History) -> History:
    return {
        name: [(step, float(np.mean(values))) for step, values in records]
        for name, records in history.items()
    }


def _check_finite(
    stage: Stage, tree: Any, quantity: str, step: int, checkpoints: CheckpointStore
) -> None:
    """Raises TrainingError, naming the affected models, if `tree` holds NaN or infinity."""
    shape = (len(stage.model_names) or 1, -1)
    leaf_masks = [np.isfinite(leaf).reshape(shape).all(axis=1) for leaf in jax.tree.leaves(tree)]
    is_finite = np.all(leaf_masks, axis=0)  # [model]
    if is_finite.all():
        return
    if stage.model_names:
        quantity += f" of {', '.join(np.array(stage.model_names)[~is_finite])}"
    raise TrainingError(
        f"{checkpoints.directory}: {quantity} is not finite at step {step}. The last finite "
        f"checkpoint, of step {checkpoints.get_latest_step()}, is kept. Lower this stage's "
        "learning_rate and train in a new work directory."
    )


@contextlib.contextmanager
def _convert_memory_errors(stage: Stage) -> Iterator[None]:
    """Converts the device's out-of-memory error to an InputError."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # a transfer raises ValueError
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        reason = f"the device ran out of memory ({get_first_line(error)})"
        hint = f"Lower {stage.memory_setting}, or stop other programs that use the device"
        raise InputError(f"stage {stage.name}", reason, hint) from error


def _open_checkpoints(
    stage: Stage, workdir: Path
) -> contextlib.AbstractContextManager[CheckpointStore]:
    return contextlib.closing(CheckpointStore(workdir / "checkpoints" / stage.name))


def count_remaining_steps(stage: Stage, workdir: Path) -> int:
    """Returns the number of steps that `run_stage` would run in `workdir`."""

    def read_latest_step() -> int | None:
        if not (workdir / "checkpoints" / stage.name).is_dir():  # opening a store is slow
            return None
        with _open_checkpoints(stage, workdir) as checkpoints:
            return checkpoints.get_latest_step()

    return stage.step_count - (hosts.broadcast_from_leader(read_latest_step) or 0)


def measure_step_seconds(stage: Stage, params: Params) -> float:
    """Returns the duration of one step, timed on the first steps of a discarded state."""
    retain_freed_memory()
    sharding = devices.ShardingStrategy(len(stage.model_names))
    chunk_steps = get_chunk_steps() if devices.is_accelerator() else 1
    with _convert_memory_errors(stage):
        state = stage.init_state(params)
        chunks = run_step_chunks(stage, state, 0, load_batches_from_memory, chunk_steps, sharding)
        end_times = [time.perf_counter() for _ in itertools.islice(chunks, _TIMED_CHUNK_COUNT)]
    return float(min(np.diff(end_times), default=0)) / chunk_steps


def _restore_or_init_state(
    stage: Stage, params: Params, checkpoints: CheckpointStore
) -> tuple[int, TrainState, History]:
    """Returns the step, host state and history to continue from, identical on all hosts."""
    initial_state = jax.device_get(stage.init_state(params))

    def read_checkpoint() -> tuple[int, list, History]:
        latest_step = checkpoints.get_latest_step()
        if latest_step is None:
            checkpoints.save(0, initial_state, {})
            return 0, jax.tree.leaves(initial_state), {}
        if stage.migration and checkpoints.get_format_version(latest_step) == 1:
            target = stage.migration.build_target(initial_state)
            state, history = checkpoints.restore(latest_step, target)
            state = stage.migration.upgrade(state, initial_state)
        else:
            state, history = checkpoints.restore(latest_step, initial_state)
        return latest_step, jax.tree.leaves(state), history

    start_step, leaves, history = hosts.broadcast_from_leader(read_checkpoint)
    return start_step, jax.tree.unflatten(jax.tree.structure(initial_state), leaves), history


def _train_to_completion(
    stage: Stage, params: Params, workdir: Path, loader: Loader, checkpoint_every: int
) -> tuple[TrainState, History]:
    """Returns the final host state and the history, with [model] lists if vectorised."""
    retain_freed_memory()
    # Validation reads the state, which exists only at the end of a chunk.
    unit_steps = get_chunk_steps() if stage.compute_validation_metrics else _MIN_RECORD_STEPS
    record_every = unit_steps * math.ceil(stage.step_count / (unit_steps * _MAX_HISTORY_RECORDS))
    with _convert_memory_errors(stage), contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(_open_checkpoints(stage, workdir))
        start_step, state, history = _restore_or_init_state(stage, params, checkpoints)
        if start_step == stage.step_count:
            return state, history
        if start_step:
            _log.info("%s: resuming %s at step %d", workdir, stage.name, start_step)

        summary_directory = workdir / "tensorboard" / stage.name
        write_scalars = stack.enter_context(open_summary_writer(summary_directory, start_step + 1))
        title = f"{workdir.name} {stage.name}"
        progress = stack.enter_context(
            create_progress_bar(title, stage.step_count, "step", initial=start_step)
        )
        sigterm_received = stack.enter_context(signals.defer_sigterm())
        sharding = devices.ShardingStrategy(len(stage.model_names))
        pending_metrics: list[Metrics] = []
        for chunk in run_step_chunks(stage, state, start_step, loader, checkpoint_every, sharding):
            step = chunk.completed_steps
            chunk_steps = range(step - len(chunk.metrics) + 1, step + 1)
            losses = np.array([metrics["loss"] for metrics in chunk.metrics])
            if not np.isfinite(losses).all():
                for loss_step, loss in zip(chunk_steps, losses, strict=True):
                    _check_finite(stage, loss, "the loss", loss_step, checkpoints)
            progress.set_postfix(loss=f"{np.mean(losses[-1]):.3g}", refresh=False)
            progress.update(len(chunk_steps))

            should_stop = hosts.is_true_on_any_host(sigterm_received.is_set())
            should_save = should_stop or step % checkpoint_every == 0 or step == stage.step_count
            for record_step, metrics in zip(chunk_steps, chunk.metrics, strict=True):
                pending_metrics.append(metrics)
                if record_step % record_every and not (should_save and record_step == step):
                    continue
                if stage.compute_validation_metrics:
                    validate_state = sharding.compile_state_reader(stage.compute_validation_metrics)
                    pending_metrics.append(jax.device_get(validate_state(chunk.state)))
                means = _record_metrics(history, record_step, pending_metrics)
                scalars = {f"{stage.name}/{name}": mean for name, mean in means.items()}
                write_scalars(record_step, scalars)
                pending_metrics = []
            if should_save:
                state = sharding.gather_state(chunk.state)
                _check_finite(stage, state.params, "a parameter", step, checkpoints)
                checkpoints.save(step, state, history)
            if should_stop:
                signals.raise_stopped_error()
    return state, history


def run_stage(
    stage: Stage, params: Params, workdir: Path, loader: Loader, checkpoint_every: int
) -> tuple[Params, History]:
    """Trains `stage` to completion, resuming from its checkpoint in `workdir` if there is one.

    Returns:
        The final parameters, and the history of the whole stage, averaged over models.

    Raises:
        InputError: The device is out of memory, or a checkpoint cannot be read or written.
        TrainingError: The loss or a parameter is not finite.
        StoppedError: SIGTERM was received, and the state has been saved.
    """
    state, history = _train_to_completion(stage, params, workdir, loader, checkpoint_every)
    return state.params, _average_over_models(history)


def _train_group(
    runs: Mapping[Path, tuple[Stage, Params]],
    shared_directory: Path,
    loader: Loader,
    checkpoint_every: int,
) -> dict[Path, tuple[Params, History]]:
    """Trains `runs` as one vectorised stage, and saves each final state in its work directory."""
    model_names = [os.path.relpath(workdir, shared_directory) for workdir in runs]
    stages, initial_params = zip(*runs.values(), strict=True)
    group = vectorise_stages(dict(zip(model_names, stages, strict=True)), initial_params)
    digest = hashlib.sha256(ascii(model_names).encode()).hexdigest()[:8]
    group_directory = shared_directory / f"together-{digest}"
    state, history = _train_to_completion(group, {}, group_directory, loader, checkpoint_every)

    results = {}
    for index, workdir in enumerate(runs):
        model_state = jax.tree.map(operator.itemgetter((index, ...)), state)
        model_history = {
            name: [(step, values[index]) for step, values in records]
            for name, records in history.items()
        }
        with _open_checkpoints(group, workdir) as checkpoints:
            checkpoints.save(group.step_count, model_state, model_history)
        results[workdir] = model_state.params, _average_over_models(model_history)
    shutil.rmtree(group_directory / "checkpoints", ignore_errors=True)
    return results


def run_stages_vectorised(
    runs: Mapping[Path, tuple[Stage, Params]],
    shared_directory: Path,
    loader: Loader,
    checkpoint_every: int,
) -> dict[Path, tuple[Params, History]]:
    """Trains stages that differ only in data and seed as one vectorised stage.

    Each work directory gets the final checkpoint that `run_stage` would have written. Finished
    runs are only restored, and a single unfinished run is trained without vectorisation.

    Args:
        runs: The stage and its initial parameters, by work directory.
        shared_directory: Holds the vectorised checkpoints until training is complete.
        loader: Loads the batches of all runs.
        checkpoint_every: The number of steps between checkpoints.

    Returns:
        The result of `run_stage` for every work directory in `runs`.
    """
    unfinished_runs = {
        workdir: (stage, params)
        for workdir, (stage, params) in runs.items()
        if count_remaining_steps(stage, workdir)
    }
    results = {}
    if len(unfinished_runs) > 1:
        results = _train_group(unfinished_runs, shared_directory, loader, checkpoint_every)
    return {
        workdir: results.get(workdir) or run_stage(stage, params, workdir, loader, checkpoint_every)
        for workdir, (stage, params) in runs.items()
    }
