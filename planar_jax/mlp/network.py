"""The distance network (section 2.2) and its snapshot ensemble (Table 2).

A model's parameters are a dict with three stored keys: `scaling`, `variables` (Flax's), and
`snapshots`, which stacks the `variables` at the end of each cycle along a leading axis.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from metrology_core.runtime.padding import iterate_padded_indices
from planar_jax.mlp.scaling import PRECISION, convert_to_mm, whiten_pixels

type Params = dict[str, Any]

_MAX_BATCH_SIZE = 4096


def _select_training_precision() -> Any:
    """Returns the precision of the products between hidden layers, for training only.

    A GPU with bfloat16 matrix units makes each of three such products, which keep 16 bits of the
    operands: 0.0005 mm in 30 mm, far below the labels' noise.
    """
    device = jax.local_devices()[0]
    if "cuda" in device.client.platform_version and float(device.compute_capability) >= 8:
        return jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3
    return PRECISION


class DistanceNetwork(nn.Module):
    """The multi-layer perceptron of Figure 3, with Table 2's activation and initialiser.

    Attributes:
        widths: The hidden layers' node counts; (1024, 512, 256, 128, 64, 32) in Table 2.
        dropout: The dropout rate; 0 in Table 2.
        batch_norm: Whether to normalise each hidden layer. Section 3.2 finds that this and
            dropout increase the error.
    """

    widths: tuple[int, ...]
    dropout: float = 0.0
    batch_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        """Returns [pair] normalised distances for [pair, 4 * view] whitened pixels."""
        initialiser = nn.initializers.glorot_uniform()
        dense = functools.partial(nn.Dense, kernel_init=initialiser, precision=PRECISION)
        hidden_precision = _select_training_precision() if training else PRECISION
        for index, width in enumerate(self.widths):
            x = dense(width, precision=hidden_precision if index else PRECISION)(x)  # equation 3
            if self.batch_norm:
                x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(x)
            x = nn.elu(x)  # equation 4, with Table 2's ELU where the text's example is a ReLU
            x = nn.Dropout(self.dropout, deterministic=not training)(x)
        return dense(1)(x)[:, 0]


@functools.partial(jax.jit, static_argnums=0)
def _apply_ensemble(network: DistanceNetwork, params: Params, pixels: jax.Array) -> jax.Array:
    inputs = whiten_pixels(params["scaling"], pixels)
    outputs = jax.lax.map(lambda snapshot: network.apply(snapshot, inputs), params["snapshots"])
    return convert_to_mm(params["scaling"], outputs.mean(axis=0))


def predict_distances_mm(
    network: DistanceNetwork, params: Params, pixels: np.ndarray
) -> np.ndarray:
    """Returns [pair] distances in mm for [pair, view, 2, 2] pixels, averaged over the snapshots."""
    pair_count = len(pixels)
    # Padding to a power of two bounds the number of compiled shapes.
    batch_size = min(1 << (pair_count - 1).bit_length(), _MAX_BATCH_SIZE)
    batches = [
        _apply_ensemble(network, params, pixels[indices].astype("f"))
        for indices in iterate_padded_indices(pair_count, batch_size)
    ]
    return np.concatenate(batches, dtype=np.float64)[:pair_count]
