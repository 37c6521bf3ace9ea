"""Our side of the training rows: the real trainer, on random pixels."""

import collections
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.speed.jax_support import (
    count_flops,
    generate_dataset,
    jit_for_checking,
    perturb_params,
    rng,
    save_peer_inputs,
    time_call,
)
from benchmarks.speed.jobs import Job, Result
from diss_jax import configs
from diss_jax.configs import DissConfig
from diss_jax.datasets.examples import Dataset
from diss_jax.methods.base import TrainingRun
from diss_jax.methods.diss import jigsaw, pretext, stages
from diss_jax.methods.diss.method import DissMethod
from diss_jax.methods.diss.variants import VARIANTS
from diss_jax.methods.optimisers import set_step_counters
from diss_jax.methods.precise import stages as precise_stages
from diss_jax.methods.precise.sampling import ExampleSet
from metrology_core.runtime.devices import ShardingStrategy, is_accelerator
from metrology_core.runtime.threads import map_in_threads
from metrology_core.training import input_pipeline
from metrology_core.training.batches import Batch, select_loader
from metrology_core.training.dispatch import get_chunk_steps, run_step_chunks
from metrology_core.training.stages import Stage, StepFn, TrainState
from planar_jax import configs as planar_configs
from planar_jax.mlp import kfold
from planar_jax.mlp.pairs import Pairs, split_into_folds
from planar_jax.mlp.training import train_step

_MID_TRAINING_STEP = 100  # past the warm-up, so the learning rate is not zero
_MAX_STEP_COUNT = 1_000_000
_COMPARE_SEED_COUNT = 3


def _build_config(overrides: dict[str, Any]) -> DissConfig:
    return configs.parse_diss_config(configs.get_config("alpha05"), overrides)


def _build_stages(config: DissConfig, dataset: Dataset) -> list[Stage]:
    pretext_stage = stages.build_pretext_stage(config, dataset)
    labelled = dataset.splits["labelled"]
    regression = stages.build_regression_stage(config, "regression", labelled, bool(pretext_stage))
    return [pretext_stage, regression] if pretext_stage else [regression]


def _build_mid_training_state(config: DissConfig, stage: Stage) -> TrainState:
    state = jax.device_get(stage.init_state(stages.init_params(config, keypoint_count=2)))
    step = state.step + _MID_TRAINING_STEP
    opt_state = set_step_counters(state.opt_state, step)
    return state.replace(params=perturb_params(state.params), step=step, opt_state=opt_state)


def _time_chunks(
    job: Job, stage: Stage, state: TrainState, examples_per_step: int, steps_per_call: int
) -> Result:
    """Returns the timing of `steps_per_call` steps with their input, and the fraction waited."""
    chunks = run_step_chunks(
        dataclasses.replace(stage, step_count=_MAX_STEP_COUNT),
        state,
        start_step=0,
        loader=select_loader("tfdata"),
        break_every=steps_per_call,
        sharding=ShardingStrategy(len(stage.model_names)),
    )
    durations_s = []

    def run_steps() -> None:
        start_s = time.perf_counter()
        wait_s = 0.0
        for chunk in chunks:  # streamed batches make for shorter chunks
            wait_s += chunk.input_wait_s
            if chunk.completed_steps % steps_per_call == 0:
                break
        durations_s.append((wait_s, time.perf_counter() - start_s))

    result = time_call(job, run_steps, steps_per_call * examples_per_step)
    total_wait_s, total_s = np.sum(durations_s[1:], axis=0)
    return result | {"waiting": total_wait_s / total_s}


def _compute_two_losses(step_fn: Callable, state: TrainState, batch: Batch) -> list[float]:
    """Returns the loss before and after one update, on the same puzzles."""
    run_step = jit_for_checking(step_fn)
    next_state, first_metrics = run_step(state, batch)
    _, metrics = run_step(next_state.replace(step=state.step), batch)
    return [float(first_metrics["loss"].sum()), float(metrics["loss"].sum())]


def _read_step_batch(stage: Stage, step_fn: StepFn) -> Batch:
    """Returns the arrays of the stage's first batch that `step_fn` reads."""
    batch = stage.sampler.read_batch(0)
    names = pretext.PAIRED_SPLITS if step_fn is pretext.discriminator_step else batch
    return {name: batch[name] for name in names}


def _collect_peer_inputs(
    step_fn: StepFn, state: TrainState, batch: Batch, **arrays: Any
) -> dict[str, Any]:
    """Returns what a peer needs to repeat the step."""
    step_config = state.step_config
    hyperparameters = step_config.hyperparameters
    if isinstance(step_config, pretext.PretextStepConfig):
        with jax.default_device(jax.devices("cpu")[0]):
            tiles, arrays["targets"] = jax.jit(pretext.cut_batch_puzzles)(state, batch)
            arrays["tiles"] = pretext.split_batch(tiles, arrays["targets"])
        arrays["permutations"] = jigsaw.generate_permutations(hyperparameters.orders)
        arrays["splits"] = [
            name for name in (*pretext.PAIRED_SPLITS, "unlabelled") if name in batch
        ]
        arrays["is_adversarial"] = step_config.adversarial
        arrays["momentum"] = hyperparameters.momentum
    else:
        arrays["weight_decay"] = hyperparameters.weight_decay / step_config.steps_per_epoch
    arrays["step"] = step_fn.__name__.removesuffix("_step")
    arrays["learning_rate"] = step_config.learning_rate_schedule(state.step)
    return state.params | arrays | {"batch": batch}


def _time_step(job: Job, name: str, dtype: str) -> Result:
    config = _build_config({"model.precision": dtype})
    stage, step_fn = next(
        (stage, step_fn)
        for stage in _build_stages(config, generate_dataset(config))
        for step_fn in map(stage.select_step_fn, range(stage.step_count))
        if step_fn.__name__ == f"{name}_step"
    )
    state = _build_mid_training_state(config, stage)
    batch = _read_step_batch(stage, step_fn)
    image_count = sum(len(array) for array in batch.values() if array.ndim == 4)
    inputs = _collect_peer_inputs(step_fn, state, batch, dtype=dtype, count=1, examples=image_count)
    save_peer_inputs(job, inputs)
    values = _compute_two_losses(step_fn, state, batch)
    flops = count_flops(step_fn, state, batch) / image_count
    stage = dataclasses.replace(stage, select_step_fn=lambda _: step_fn)
    result = _time_chunks(job, stage, state, image_count, get_chunk_steps())
    return result | {"flops": flops, "values": values}


def _time_streaming(job: Job, name: str) -> Result:
    """Times a whole stage with the default loader, as if its data did not fit the device."""
    input_pipeline.MAX_RESIDENT_BYTES = 0
    config = _build_config({})
    dataset = generate_dataset(config)
    if name == "labels":
        precise_config = configs.parse_config(configs.get_config("precise"))
        assert isinstance(precise_config, configs.PreciseConfig)
        split = dataset.splits["labelled"]
        is_normals = np.full(len(split), True)
        examples = ExampleSet(split.images, split.input_points_px, split.capture_ids, is_normals)
        step_config = precise_stages.build_step_config(precise_config, dataset, is_rigid=True)
        steps = range(step_config.step_count)
        stage = precise_stages.build_stage(
            precise_config, name, step_config, {"labelled": examples}, steps
        )
        params = precise_stages.init_params(precise_config, dataset)
        state = stage.init_state(params | {"average": params})
    else:
        (stage,) = (stage for stage in _build_stages(config, dataset) if stage.name == name)
        state = _build_mid_training_state(config, stage)
    loader_name = select_loader("tfdata").__name__
    return _time_chunks(job, stage, state, 1, get_chunk_steps()) | {"loader": loader_name}


def _time_compare(job: Job) -> Result:
    """Times the stages of all runs, with checkpoints. The peer makes one run of each method."""
    datasets = {name: generate_dataset(_build_config({})) for name in configs.STUD_TYPES}
    types_and_seeds = list(itertools.product(datasets, range(_COMPARE_SEED_COUNT)))
    checked_steps = []
    # The step rows check these steps on the device, where they compile slowly.
    with jax.default_device(jax.devices("cpu")[0]):
        for method in VARIANTS:
            config = _build_config({"method": method})
            run_count = 1  # credited to the method's first step
            for stage in _build_stages(config, datasets["S"]):
                state = _build_mid_training_state(config, stage)
                step_fns = map(stage.select_step_fn, range(stage.step_count))
                for step_fn, count in collections.Counter(step_fns).items():
                    checked_steps.append((step_fn, state, _read_step_batch(stage, step_fn)))
                    inputs = _collect_peer_inputs(
                        *checked_steps[-1], dtype="float32", count=count, examples=run_count
                    )
                    save_peer_inputs(job, inputs, is_last=False)
                    run_count = 0
    job.publish_inputs()

    def compute_losses_on_cpu(arguments: tuple[StepFn, TrainState, Batch]) -> list[float]:
        with jax.default_device(jax.devices("cpu")[0]):
            return _compute_two_losses(*arguments)

    values = list(itertools.chain(*map_in_threads(compute_losses_on_cpu, checked_steps)))

    def train_all() -> None:
        for method in VARIANTS:
            with tempfile.TemporaryDirectory(dir=job.directory) as workdir:
                runs = [
                    TrainingRun(
                        _build_config({"method": method, "seed": seed}),
                        datasets[name],
                        Path(workdir, f"{name}{seed}"),
                    )
                    for name, seed in types_and_seeds
                ]
                DissMethod().train_together(runs, Path(workdir))

    return time_call(job, train_all, len(VARIANTS) * len(types_and_seeds)) | {"values": values}


def _time_folds(job: Job) -> Result:
    config = planar_configs.parse_config(planar_configs.two_views())
    corners_mm = config.data.pitch_mm * np.indices((4, 3)).reshape(2, -1).T
    distances_mm = np.linalg.norm(corners_mm[:, None] - corners_mm[None], axis=-1)
    pixels = 10 * corners_mm + rng.uniform(0, 1000, (config.rig.positions, 2, 1, 2))
    pairs = Pairs.from_positions(pixels, distances_mm)
    folds = split_into_folds(np.arange(len(pairs)), config.study.folds, config.seed)
    stage = kfold.build_stage(config, "folds", pairs, dict(enumerate(folds)))
    state = jax.device_get(stage.init_state({}))
    batch = stage.sampler.read_batch(0)
    pair_count = batch["distances_mm"].size
    arrays = state.params["variables"]["params"] | state.params["scaling"] | batch
    save_peer_inputs(job, arrays | {"learning_rate": config.training.learning_rate})
    step_fn = jax.vmap(train_step)
    checks = {
        "flops": count_flops(step_fn, state, batch) / pair_count,
        "values": _compute_two_losses(step_fn, state, batch),
    }
    steps_per_call = get_chunk_steps() if is_accelerator() else 1
    result = _time_chunks(job, stage, state, pair_count, steps_per_call)
    return result | checks | {"whole_s": stage.step_count * result["call_s"] / steps_per_call}


_WORKLOADS: dict[str, Callable[..., Result]] = {
    "step": _time_step,
    "streaming": _time_streaming,
    "compare": _time_compare,
    "folds": _time_folds,
}


def run_job(job: Job) -> Result:
    return _WORKLOADS[job.workload](job, **job.options)
