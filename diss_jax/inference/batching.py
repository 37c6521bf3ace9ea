"""Runs a network on many inputs, in chunks: each costs one transfer each way and one dispatch."""

import concurrent.futures
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax import geometry
from diss_jax.inference.input_checks import KindClassifier, is_blank
from diss_jax.models import KeypointOutput, Params
from diss_jax.models.diss import DissNetwork
from diss_jax.models.precise.network import PreciseNetwork
from diss_jax.photometry import InputKind
from metrology_core.io.row_arrays import Rows
from metrology_core.runtime.devices import COMPILER_OPTIONS, is_accelerator
from metrology_core.runtime.padding import iterate_padded_indices
from metrology_core.runtime.threads import count_available_cores

_CPU_CHUNK_SIZE = 8
_ACCELERATOR_CHUNK_SIZE = 256

type Network = DissNetwork | PreciseNetwork


def _map_chunks(function: Callable[[np.ndarray], jax.Array], inputs: Rows) -> np.ndarray:
    """Returns the float64 [image, column] results of `function` on chunks of `inputs`."""

    def run_chunk(indices: np.ndarray) -> np.ndarray:
        is_padded = indices[-1] - indices[0] < len(indices) - 1
        chunk = inputs[indices if is_padded else slice(indices[0], indices[-1] + 1)]
        return np.asarray(function(chunk), np.float64)

    # Padding limits compilation to two shapes: a single image and a full chunk.
    if len(inputs) == 1:
        return run_chunk(np.zeros(1, int))
    chunk_size = _ACCELERATOR_CHUNK_SIZE if is_accelerator() else _CPU_CHUNK_SIZE
    # Threads keep every CPU core busy, and overlap an accelerator's transfers with its work.
    with concurrent.futures.ThreadPoolExecutor(count_available_cores()) as pool:
        results = list(pool.map(run_chunk, iterate_padded_indices(len(inputs), chunk_size)))
    return np.concatenate(results)[: len(inputs)]


def _pack_columns(*arrays: jax.Array) -> jax.Array:
    """Returns [batch, ...] `arrays` as one [batch, column] array, which is one transfer."""
    return jnp.hstack([array.reshape(len(array), -1) for array in arrays])


def _unpack_output(columns: np.ndarray) -> KeypointOutput:
    """Returns the inverse of `_pack_columns(*output)`."""
    fields = columns[:, :-1].reshape(len(columns), 5, -1)  # the points fill two of the five
    points_px = fields[:, :2].reshape(len(columns), -1, 2)
    return KeypointOutput(points_px, fields[:, 2], fields[:, 3], fields[:, 4], columns[:, -1])


@functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER_OPTIONS)
def _predict_chunk(
    network: Network, params: Params, is_normals: jax.Array, inputs: jax.Array
) -> jax.Array:
    return _pack_columns(*network.predict_keypoints(params, inputs, is_normals))


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def _check_and_predict_chunk(
    network: Network, classifier: KindClassifier, params: Params, inputs: jax.Array
) -> jax.Array:
    is_normals = jax.vmap(classifier.is_normals)(inputs)
    # Without the barrier, XLA repeats the conversion inside every gather, which triples its time.
    promoted = jax.lax.optimization_barrier(geometry.promote_to_16_bits(inputs))
    output = network.predict_keypoints(params, promoted, is_normals)
    return _pack_columns(is_normals, jax.vmap(is_blank)(inputs), *output)


def run_network(network: Network, params: Params, inputs: Rows, kind: InputKind) -> KeypointOutput:
    """Returns the float64 NumPy output for [image, input_px, input_px, 3] uint16 `inputs`."""
    arguments = (params, kind == "normals")
    if len(inputs) > 1:  # or every chunk would transfer those that are on the host
        arguments = jax.device_put(arguments)
    predict_chunk = functools.partial(_predict_chunk, network, *arguments)
    return _unpack_output(_map_chunks(predict_chunk, inputs))


def run_network_with_checks(
    network: Network, classifier: KindClassifier, params: Params, inputs: np.ndarray
) -> tuple[KeypointOutput, np.ndarray, np.ndarray]:
    """Like `run_network`, for uint8 or uint16 `inputs` of unknown kinds, which the device checks.

    Returns:
        The output, and the [image] masks of normal maps and of blank images.
    """
    predict_chunk = functools.partial(_check_and_predict_chunk, network, classifier, params)
    columns = _map_chunks(predict_chunk, inputs)
    return _unpack_output(columns[:, 2:]), columns[:, 0] > 0, columns[:, 1] > 0
