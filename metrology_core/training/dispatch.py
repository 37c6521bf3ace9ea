"""Compiles a stage's steps for all devices, and dispatches them in chunks.

Within a chunk the host only enqueues programs: the state, the input and the step counter are all
on the devices. It prepares the next block of input while they run.
"""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from metrology_core.runtime.devices import COMPILER_OPTIONS, ShardingStrategy, is_accelerator
from metrology_core.runtime.threads import map_in_threads
from metrology_core.training.batches import Loader
from metrology_core.training.input_pipeline import DeviceBlock, InputPipeline
from metrology_core.training.stages import Metrics, Stage, StepFn, TrainState

_CPU_CHUNK_STEPS = 20
_ACCELERATOR_CHUNK_STEPS = 100
# On an accelerator. The count is static, since a GPU reports to the host after every iteration of
# a loop whose length is dynamic.
_STEPS_PER_DISPATCH = 5


class StepChunk(NamedTuple):
    """The result of consecutive steps that were dispatched without waiting for the devices.

    Attributes:
        completed_steps: The number of steps completed since the stage began.
        state: The sharded state. The next chunk invalidates it, since its buffers are donated.
        metrics: Each step's metrics, on the host.
        input_wait_s: An upper bound on the time that the devices were idle while the next
            block of input loaded.
    """

    completed_steps: int
    state: TrainState
    metrics: list[Metrics]
    input_wait_s: float


class _PackedMetrics(flax.struct.PyTreeNode):
    """One dispatch's metrics as one array, so that they take one transfer."""

    values: jax.Array  # [step, metric], or [step, metric, model]
    names: tuple[str, ...] = flax.struct.field(pytree_node=False)

    def unpack(self) -> list[Metrics]:
        return [dict(zip(self.names, row, strict=True)) for row in np.asarray(self.values)]


type _StepOutput = tuple[TrainState, jax.Array, _PackedMetrics]


def get_chunk_steps() -> int:
    """Returns the most steps between two reads of the metrics, and so of a signal to stop."""
    return _ACCELERATOR_CHUNK_STEPS if is_accelerator() else _CPU_CHUNK_STEPS


@functools.lru_cache(maxsize=32)
def compile_steps(
    step_fn: StepFn,
    length: int,
    batch_sizes: tuple[tuple[str, int], ...],
    sharding: ShardingStrategy,
    use_vmap: bool,
) -> jax.stages.Wrapped:
    """Returns the jitted `(state, step, block) -> (state, step, metrics)`; donates the first two.

    Args:
        step_fn: The pure step of one model.
        length: The number of steps in one call.
        batch_sizes: The name of each array in a batch, and its unpadded first dimension.
        sharding: Distributes the state and batches over the devices.
        use_vmap: Whether vectorised models step at once, or one after another.
    """

    def run_step(state: TrainState, step: jax.Array, block: DeviceBlock) -> _StepOutput:
        batch = block.get_batch(step)
        if sharding.model_count:
            state, metrics = sharding.map_over_models(step_fn, use_vmap)(state, batch)
            metrics = sharding.remove_padding(metrics)
        else:
            state, metrics = step_fn(
                state, {name: batch[name][:size] for name, size in batch_sizes}
            )
        names = tuple(sorted(metrics))
        return state, step + 1, _PackedMetrics(jnp.stack([metrics[name] for name in names]), names)

    def run_steps(state: TrainState, step: jax.Array, block: DeviceBlock) -> _StepOutput:
        if length == 1:  # on the CPU, XLA's convolutions are far slower inside a loop
            state, step, metrics = run_step(state, step, block)
            return state, step, metrics.replace(values=metrics.values[None])

        def run_iteration(carry: tuple, _: None) -> tuple[tuple, _PackedMetrics]:
            state, step = carry
            state, step, metrics = run_step(state, step, block)
            return (state, step), metrics

        (state, step), metrics = jax.lax.scan(run_iteration, (state, step), length=length)
        return state, step, metrics

    replicated = sharding.replicated_sharding
    shardings = (sharding.state_sharding, replicated, replicated)
    return jax.jit(
        run_steps,
        donate_argnums=(0, 1),
        out_shardings=shardings,
        compiler_options=COMPILER_OPTIONS,
    )


def _split_into_chunks(start_step: int, stop_step: int, periods: Sequence[int]) -> list[range]:
    """Returns consecutive ranges of steps that end at every multiple of a period."""
    boundaries = {start_step, stop_step}
    for period in periods:
        boundaries.update(range((start_step // period + 1) * period, stop_step, period))
    return list(itertools.starmap(range, itertools.pairwise(sorted(boundaries))))


def _plan_dispatches(stage: Stage, steps: range, max_length: int) -> Iterator[tuple[StepFn, int]]:
    """Yields each dispatch's step function and length: `max_length` or 1, to compile only two."""
    for step_fn, repeats in itertools.groupby(map(stage.select_step_fn, steps)):
        full_count, remainder = divmod(len(list(repeats)), max_length)
        for length in [max_length] * full_count + [1] * remainder:
            yield step_fn, length


def run_step_chunks(
    stage: Stage,
    state: TrainState,
    start_step: int,
    loader: Loader,
    break_every: int,
    sharding: ShardingStrategy,
    multi_step: bool | None = None,
) -> Iterator[StepChunk]:
    """Runs the steps from `start_step` to the end of `stage`, and yields each chunk's result.

    Args:
        stage: The stage to run.
        state: The state after `start_step` steps, on the host.
        start_step: The number of steps already completed.
        loader: Streams this host's rows of each batch, if the dataset does not fit the device.
        break_every: A chunk ends at every multiple of this step count.
        sharding: Distributes the state and batches over the devices.
        multi_step: Whether one dispatch runs several steps, and all models at once. The default
            is true only on an accelerator.
    """
    if multi_step is None:
        multi_step = is_accelerator()
    max_length = _STEPS_PER_DISPATCH if multi_step else 1
    first_indices = stage.sampler.get_indices(start_step)
    batch_sizes = tuple((name, len(indices)) for name, indices in first_indices.items())
    pipeline = InputPipeline(stage.sampler, stage.step_count, get_chunk_steps(), sharding)
    block_length = pipeline.block_length
    blocks = pipeline.load_blocks(start_step, loader)

    state = sharding.shard_state(state)
    step = cast(jax.Array, sharding.replicate(np.int32(start_step)))
    block = next(blocks)
    chunks = _split_into_chunks(start_step, stage.step_count, (block_length, break_every))
    get_program = functools.partial(
        compile_steps, batch_sizes=batch_sizes, sharding=sharding, use_vmap=multi_step
    )
    if multi_step and jax.process_count() == 1:
        # An accelerator's compiler takes tens of seconds for a program, mostly on one core. Several
        # hosts must compile in the same order, since they share the autotuning.
        dispatches = {
            dispatch for steps in chunks for dispatch in _plan_dispatches(stage, steps, max_length)
        }
        programs = [get_program(*dispatch).lower(state, step, block) for dispatch in dispatches]
        list(map_in_threads(jax.stages.Lowered.compile, programs))
    for steps in chunks:
        dispatch_metrics = []
        for step_fn, length in _plan_dispatches(stage, steps, max_length):
            state, step, metrics = get_program(step_fn, length)(state, step, block)
            metrics.values.copy_to_host_async()
            dispatch_metrics.append(metrics)

        load_start = time.perf_counter()
        if steps.stop % block_length == 0 and steps.stop < stage.step_count:
            block = next(blocks)
        is_idle = step.is_ready()  # type: ignore[attr-defined]
        input_wait_s = time.perf_counter() - load_start if is_idle else 0.0
        step_metrics = [row for metrics in dispatch_metrics for row in metrics.unpack()]
        yield StepChunk(steps.stop, state, step_metrics, input_wait_s)
