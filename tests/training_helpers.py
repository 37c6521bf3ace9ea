"""Small training stages on synthetic data, and subprocesses to run them in."""

import contextlib
import dataclasses
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from metrology_core.runtime.devices import ShardingStrategy
from metrology_core.training.batches import BatchSampler, load_batches_from_memory
from metrology_core.training.dispatch import compile_steps
from metrology_core.training.input_pipeline import DeviceBlock
from metrology_core.training.loop import run_stage
from metrology_core.training.stages import Stage, TrainState

_EXIT_TIMEOUT_S = 280  # below the five minutes for which JAX waits for an unreachable host


def accumulate_batch(state, batch):
    """A step function that adds the batch to `params["total"]`, and reports it as the loss."""
    total = state.params["total"] + batch["x"].sum()
    return state.replace(step=state.step + 1, params={"total": total}), {"loss": batch["x"].sum()}


def build_sum_stage(values, step_fn=accumulate_batch):
    """Returns a stage with one step for each of `values`."""

    def init_state(params):
        return TrainState(jnp.zeros((), int), jax.random.PRNGKey(0), params, (), None)

    sampler = BatchSampler({"x": np.asarray(values, "f4")}, lambda step: {"x": np.array([step])})
    return Stage("sum", init_state, lambda _: step_fn, sampler, len(values))


def run_sum_stage(stage, workdir, loader=load_batches_from_memory):
    return run_stage(stage, {"total": jnp.zeros(())}, workdir, loader, checkpoint_every=4)


def inject_signal(stage, signal_number=signal.SIGTERM, first_step=0):
    """Returns `stage`, which signals its own process before each step from `first_step` on."""

    def select_step_fn(step):
        if step >= first_step:
            if signal_number == signal.SIGINT:  # a background job may ignore the real signal
                raise KeyboardInterrupt
            signal.raise_signal(signal_number)
        return stage.select_step_fn(step)

    return dataclasses.replace(stage, select_step_fn=select_step_fn)


def build_ten_fold_stage():
    """Returns 30 steps of the distance network, two of which take a snapshot."""
    from planar_jax import configs
    from planar_jax.mlp import kfold
    from planar_jax.mlp.pairs import Pairs, split_into_folds

    rng = np.random.default_rng(0)
    pairs = Pairs.from_positions(rng.uniform(0, 999, (5, 2, 5, 2)), rng.uniform(1, 50, (5, 5)))
    overrides = {"model.widths": (8,), "training.batch_size": 16, "training.snapshots": 2}
    config = configs.parse_config(configs.two_views(), configs.SHORT_TRAINING_OVERRIDES | overrides)
    folds = dict(enumerate(split_into_folds(np.arange(len(pairs)), 10, seed=0), 1))
    return kfold.build_stage(config, "mlp", pairs, folds, 30)


def build_voting_stage(precision="float32"):
    """Returns 4 steps of the precise method, with batch size 6."""
    from diss_jax.methods.precise import sampling, voting_step
    from diss_jax.methods.precise.augmentation import AugmentationConfig
    from diss_jax.models.precise.network import PreciseNetwork

    rng = np.random.default_rng(0)
    key = jax.random.PRNGKey(0)
    network = PreciseNetwork(
        32, 24, (4, 4), 0, keypoint_count=2, tta_shift_count=0, template_steps=1, dtype=precision
    )
    augmentation = AugmentationConfig(24, 30, 0.1, 2, 1, 1, 0.5)
    step_config = voting_step.StepConfig(network, augmentation, 4, "muon", 0.2, 0.1, 0.99)
    images = rng.integers(0, 65535, (5, 32, 32, 3), "u2")
    points_px = rng.uniform(9, 22, (5, 2, 2))
    examples = sampling.ExampleSet(images, points_px, np.arange(5), np.ones(5, bool))
    sampler = sampling.build_sampler((0,), {"labelled": examples}, 6, 0)
    shapes = jax.eval_shape(network.init_params, key)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.1, leaf.shape).astype("f4"), shapes)

    def init_state(_):
        return voting_step.init_state(step_config, key, 0, params | {"average": params})

    return Stage("labels", init_state, lambda _: voting_step.train_step, sampler, 4)


def lower_step(step_fn, state, batch, model_count=0):
    """Returns the lines of the training loop's StableHLO for TPU and CUDA.

    Asserts that it has no float64, dynamic shape or host callback.
    """
    batch_sizes = tuple((name, len(array)) for name, array in batch.items())
    batches = {name: np.stack([array] * 2) for name, array in batch.items()}
    run_steps = compile_steps(step_fn, 2, batch_sizes, ShardingStrategy(model_count), True)
    traced = run_steps.trace(state, np.int32(0), DeviceBlock(batches, None))
    text = traced.lower(lowering_platforms=("tpu", "cuda")).as_text()
    assert not re.findall(r"[<x]f64>|[<x]\?[x>]|callback|infeed|outfeed", text)
    return text.splitlines()


def has_full_precision(stablehlo_line):
    return "HIGHEST" in stablehlo_line and "bf16" not in stablehlo_line


def assert_close(actual, expected, tolerance=1e-4):
    """Compares two pytrees, with `tolerance` as both the relative and the absolute tolerance."""
    jax.tree.map(
        lambda *leaves: np.testing.assert_allclose(*leaves, tolerance, tolerance), actual, expected
    )


@contextlib.contextmanager
def launch_hosts(arguments, host_count, device_count):
    """Yields `host_count` Python processes, each with `device_count` simulated devices.

    Several hosts connect over loopback. `HOST` at the end of an argument becomes `host0`, `host1`
    and so on.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    cluster_flags = [f"--coordinator=127.0.0.1:{port}", f"--hosts={host_count}"]
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compilation dominates these runs
    with contextlib.ExitStack() as stack:
        processes = []
        for host in range(host_count):
            command = [sys.executable]
            command += [re.sub("HOST$", f"host{host}", str(argument)) for argument in arguments]
            if host_count > 1:
                command += [*cluster_flags, f"--host={host}"]
            process = subprocess.Popen(command, env=env, cwd=Path(__file__).parents[1])
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def wait_for_exit_codes(processes):
    return [process.wait(timeout=_EXIT_TIMEOUT_S) for process in processes]


def wait_for_checkpoint(process, directory, min_step):
    """Blocks until `directory` holds a checkpoint of `min_step` or later."""
    while not any(
        path.name.isdecimal() and int(path.name) >= min_step for path in directory.glob("*")
    ):
        assert process.poll() is None
        time.sleep(0.005)
