"""Batches as a function of seed and step, so that resuming needs only the step."""

import dataclasses
import functools
import importlib.util
import itertools
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from metrology_core.io.row_arrays import Rows

Batch = Mapping[str, Any]  # NumPy arrays from a loader, and JAX arrays inside a step

_PARALLEL_READ_COUNT = 4

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class BatchSampler:
    """Named arrays, and the rows of each that form the batch of a given step.

    Attributes:
        arrays: [example, ...] arrays, by name.
        get_indices: Returns the [..., batch] row indices into each array, given the step.
    """

    arrays: Mapping[str, Rows]
    get_indices: Callable[[int], Mapping[str, np.ndarray]]

    def read_batch(self, step: int) -> dict[str, np.ndarray]:
        """Returns the batch of `step`, and reads no other rows."""
        batch_indices = self.get_indices(step)
        return {name: array[batch_indices[name]] for name, array in self.arrays.items()}


# (sampler, steps, block length) -> that many consecutive batches at a time, as [step, ...] arrays.
Loader = Callable[[BatchSampler, range, int], Iterator[Batch]]


@functools.lru_cache(maxsize=512)
def _shuffle_epoch(seed: tuple[int, ...], epoch: int, example_count: int) -> np.ndarray:
    return np.random.default_rng([*seed, epoch]).permutation(example_count)


def sample_shuffled_indices(
    seed: tuple[int, ...], step: int, example_count: int, batch_size: int
) -> np.ndarray:
    """Returns the [batch] indices of `step` in an infinite sequence of shuffled epochs."""
    first_epoch, offset = divmod(step * batch_size, example_count)
    epoch_count = (offset + batch_size - 1) // example_count + 1
    epochs = range(first_epoch, first_epoch + epoch_count)
    indices = np.concatenate([_shuffle_epoch(seed, epoch, example_count) for epoch in epochs])
    return indices[offset : offset + batch_size]


def import_tensorflow() -> ModuleType:
    """Returns TensorFlow with the GPUs hidden, since it would reserve all of their memory."""
    # Importing JAX sets level 1, at which tf.data warns whenever a block waits for a compilation.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    # TensorFlow only moves batches here, and oneDNN would log a notice at every start.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf


def stack_steps(step_arrays: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Returns each step's named arrays, joined along a new leading axis."""
    return {name: np.stack([arrays[name] for arrays in step_arrays]) for name in step_arrays[0]}


def load_batches_from_memory(
    sampler: BatchSampler, steps: range, block_length: int
) -> Iterator[Batch]:
    """A `Loader` that needs no TensorFlow, and reads in the calling thread."""
    for block_steps in itertools.batched(steps, block_length):
        yield stack_steps([sampler.read_batch(step) for step in block_steps])


def load_batches_with_tf_data(
    sampler: BatchSampler, steps: range, block_length: int
) -> Iterator[Batch]:
    """A `Loader` that streams the same batches through tf.data, in background threads.

    The shuffle is the sampler's, followed by random access to the records. `Dataset.shuffle`
    could not start at a given step, and would make every host read every record.
    """
    tf = import_tensorflow()
    names = list(sampler.arrays)
    dtypes = [tf.as_dtype(array.dtype) for array in sampler.arrays.values()]
    read_errors: list[Exception] = []

    def read_arrays(step: np.int64) -> list[np.ndarray]:
        try:
            return list(sampler.read_batch(int(step)).values())
        except Exception as error:
            # TensorFlow would log any exception, and replace it by one of its own. The calling
            # thread raises this one instead of yielding the block with these placeholders.
            read_errors.append(error)
            batch_indices = sampler.get_indices(int(step))
            return [
                np.zeros(batch_indices[name].shape + array.shape[1:], array.dtype)
                for name, array in sampler.arrays.items()
            ]

    @tf.autograph.experimental.do_not_convert
    def read_batch(step: Any) -> dict[str, Any]:
        tensors = tf.numpy_function(read_arrays, [step], dtypes)
        return dict(zip(names, tf.nest.flatten(tensors), strict=True))

    dataset = (
        tf.data.Dataset.range(steps.start, steps.stop)
        .map(read_batch, num_parallel_calls=_PARALLEL_READ_COUNT, deterministic=True)
        .batch(block_length, drop_remainder=True)
        .prefetch(1)
    )
    for block in dataset.as_numpy_iterator():
        if read_errors:
            raise read_errors[0]
        yield block


LOADERS: dict[str, Loader] = {
    "tfdata": load_batches_with_tf_data,
    "memory": load_batches_from_memory,
}


@functools.cache
def select_loader(name: str) -> Loader:
    """Returns the loader called `name`, or the memory loader where TensorFlow is not installed."""
    if name == "tfdata" and importlib.util.find_spec("tensorflow") is None:
        if multiprocessing.parent_process() is None:  # workers would repeat the message
            _log.info("TensorFlow is not installed: using the memory loader, with the same result")
        return load_batches_from_memory
    return LOADERS[name]
