"""Describes JAX's device, with the rate of a large matrix product in each precision."""

import timeit

import jax
import jax.numpy as jnp

from benchmarks.speed.jobs import Job, Result
from metrology_core.runtime.devices import is_accelerator


def _measure_matmul_flops(dtype: str, precision: str | None = None) -> float:
    size = 8192 if is_accelerator() else 2048
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda x: jnp.matmul(x, x, precision=precision))
    times_s = timeit.repeat(lambda: multiply(matrix).block_until_ready(), number=1, repeat=8)
    return 2 * size**3 / min(times_s)


def run_job(_: Job) -> Result:
    device = jax.devices()[0]
    peaks = {dtype: _measure_matmul_flops(dtype) for dtype in ("float32", "bfloat16")}
    peaks["highest"] = peaks["float32"]
    if is_accelerator():
        peaks["highest"] = _measure_matmul_flops("float32", "highest")
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "devices": jax.device_count(),
        "jax": jax.__version__,
        "matmul_flops": peaks,
    }
