"""Brings a stage's batches to the devices, a block of consecutive steps at a time.

A dataset that fits is transferred once; a block then holds only indices, and the step gathers its
batch on the device. A larger dataset is streamed, and each host reads only its own rows.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from metrology_core.io.row_arrays import Rows
from metrology_core.runtime.devices import ShardingStrategy
from metrology_core.training.batches import Batch, BatchSampler, Loader, stack_steps

_MAX_CPU_RESIDENT_BYTES = 128_000_000  # a CPU's device memory is the host's
MAX_RESIDENT_BYTES = 4_000_000_000  # the data passes through the host's memory
_MAX_DEVICE_MEMORY_FRACTION = 0.25
_MAX_CPU_BLOCK_BYTES = 16_000_000
_MAX_ACCELERATOR_BLOCK_BYTES = 250_000_000


class DeviceBlock(NamedTuple):
    """The input of consecutive steps, of which the first is a multiple of their count.

    Attributes:
        rows: [step, row, ...] arrays: indices into `dataset`, or if that is None, the batches.
        dataset: [example, ...] arrays that are resident on every device.
    """

    rows: Mapping[str, jax.Array]
    dataset: Mapping[str, jax.Array] | None

    def get_batch(self, step: jax.Array) -> Batch:
        """Returns the batch of `step`, inside a traced function."""
        rows = {name: array[step % len(array)] for name, array in self.rows.items()}
        if self.dataset is None:
            return rows
        return {
            name: array.at[rows[name]].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for name, array in self.dataset.items()
        }


def _get_max_resident_bytes() -> float:
    memory = jax.local_devices()[0].memory_stats()  # None on a CPU
    if not memory:
        return min(_MAX_CPU_RESIDENT_BYTES, MAX_RESIDENT_BYTES)
    return min(_MAX_DEVICE_MEMORY_FRACTION * memory["bytes_limit"], MAX_RESIDENT_BYTES)


def _count_padded_rows(array: Rows) -> int:
    """Returns the next power of two, so that datasets of similar sizes share one compiled step."""
    return 1 << (len(array) - 1).bit_length()


def _get_row_bytes(array: Rows) -> int:
    return array.nbytes // len(array)


@dataclasses.dataclass(frozen=True)
class InputPipeline:
    """The source of one stage's blocks.

    Attributes:
        sampler: Defines each step's batch.
        step_count: The stage's length.
        chunk_steps: The longest block. Every block length divides it.
        sharding: Distributes the rows over the devices.
    """

    sampler: BatchSampler
    step_count: int
    chunk_steps: int
    sharding: ShardingStrategy

    @property
    def is_resident(self) -> bool:
        dataset_bytes = sum(
            _count_padded_rows(array) * _get_row_bytes(array)
            for array in self.sampler.arrays.values()
        )
        return dataset_bytes <= _get_max_resident_bytes()

    @property
    def block_length(self) -> int:
        if self.is_resident:
            return self.chunk_steps
        batch_indices = self.sampler.get_indices(0)
        batch_bytes = sum(
            batch_indices[name].size * _get_row_bytes(array)
            for name, array in self.sampler.arrays.items()
        )
        is_cpu = self.sharding.devices[0].platform == "cpu"
        max_bytes = _MAX_CPU_BLOCK_BYTES if is_cpu else _MAX_ACCELERATOR_BLOCK_BYTES
        lengths = range(1, min(max_bytes // batch_bytes, self.chunk_steps) + 1)
        return max((length for length in lengths if self.chunk_steps % length == 0), default=1)

    def _get_local_indices(self, step: int) -> dict[str, np.ndarray]:
        # The last block is padded, so that all blocks have one shape and one compilation.
        batch_indices = self.sampler.get_indices(min(step, self.step_count - 1))
        return {
            name: self.sharding.select_local_rows(indices).astype(np.int32)
            for name, indices in batch_indices.items()
        }

    def _transfer_dataset(self) -> dict[str, Any]:
        return {
            name: self.sharding.replicate(array[np.arange(_count_padded_rows(array)) % len(array)])
            for name, array in self.sampler.arrays.items()
        }

    def load_blocks(self, start_step: int, loader: Loader) -> Iterator[DeviceBlock]:
        """Yields the block that holds `start_step`, and then the rest of the stage's blocks."""
        length = self.block_length
        steps = range(start_step // length * length, math.ceil(self.step_count / length) * length)
        if self.is_resident:
            dataset = self._transfer_dataset()
            for block_steps in itertools.batched(steps, length):
                indices = stack_steps([self._get_local_indices(step) for step in block_steps])
                yield DeviceBlock(self.sharding.shard_batches(indices), dataset)
        else:
            local_sampler = BatchSampler(self.sampler.arrays, self._get_local_indices)
            for batches in loader(local_sampler, steps, length):
                yield DeviceBlock(self.sharding.shard_batches(batches), None)
