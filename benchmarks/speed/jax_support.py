"""Random inputs, timing and the export of weights, for our side of each row."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.traverse_util
import jax
import numpy as np

from benchmarks.speed.jobs import Job, Result, get_peak_rss_bytes
from diss_jax.configs import Config
from diss_jax.datasets.examples import Dataset, Example, Split
from diss_jax.experiments.loading import build_stud_source
from diss_jax.models.convolution import force_xla_convolution

_STUD_POINTS_PX = np.array([[64, 80], [64, 48]])  # a built-in stud's length, which sets the window

rng = np.random.default_rng(0)


def generate_images(count: int, size_px: int) -> np.ndarray:
    """Returns [count, size_px, size_px, 3] random uint16 pixels."""
    return rng.integers(0, 2**16, (count, size_px, size_px, 3), np.uint16)


def generate_dataset(config: Config) -> Dataset:
    """Returns as many random training examples as a stud type has."""
    source = build_stud_source(config, "S")
    size_px = config.data.input_px
    splits = {}
    for name in ("labelled", "aligned", "unlabelled"):
        splits[name] = Split.from_examples(
            Example(
                name=str(index),
                capture_id=str(index % config.studs.labelled_count),
                image=image,
                size=np.full(2, size_px),
                points_px=_STUD_POINTS_PX + rng.random((2, 2)),
                scale=np.ones(2),
                shift=np.zeros(2),
            )
            for index, image in enumerate(generate_images(source.counts[name], size_px))
        )
    return Dataset(source.metadata, splits)


def perturb_params(params: Any) -> Any:
    """Returns `params` plus noise: the last layers start at zero, where any two networks agree."""
    return jax.tree.map(lambda x: np.array(x) + rng.normal(0, 0.01, x.shape).astype("f4"), params)


def jit_for_checking(function: Callable) -> Callable:
    """Returns `function` in full precision, and without a GPU's slow autotuning."""
    jitted_function = jax.jit(function, compiler_options={"xla_gpu_autotune_level": 0})

    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.device_get(jitted_function(*arguments))

    return call


def count_flops(function: Callable, *arguments: Any) -> float:
    """Returns XLA's count of operations, which only its CPU backend gives without compiling."""
    with jax.default_device(jax.devices("cpu")[0]), force_xla_convolution():
        costs: Any = jax.jit(function).lower(*jax.device_get(arguments)).cost_analysis()
    return costs["flops"]


def time_call(job: Job, call: Callable[[], object], example_count: int) -> Result:
    """Returns the timing of a `call` that returns once the device has finished."""
    timing = job.time_call(call, lambda: None)
    memory = jax.devices()[0].memory_stats() or {"peak_bytes_in_use": get_peak_rss_bytes()}
    if job.trace_directory:
        with jax.profiler.trace(job.trace_directory):
            call()
    return timing | {"examples": example_count, "peak_bytes": memory["peak_bytes_in_use"]}


def save_peer_inputs(job: Job, arrays: dict[str, Any], is_last: bool = True) -> None:
    """Saves nested `arrays` as the next of `job.list_input_files()`."""
    path = Path(job.directory, f"inputs{len(job.list_input_files()):02}.npz")
    np.savez(path, **flax.traverse_util.flatten_dict(arrays, sep="/"))
    if is_last:
        job.publish_inputs()
