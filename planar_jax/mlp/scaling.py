"""Normalisation of the network's inputs and outputs. The paper describes none; this is ours."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

# The keys of `fit_scaling`, which checkpoints and calibration files store.
type Scaling = Mapping[str, jax.Array]

# TF32 and bfloat16 cannot resolve 0.01 mm in 30 mm.
PRECISION = jax.lax.Precision.HIGHEST
# As a fraction of the RMS input sigma. Differences between views are mostly noise, which
# whitening must not amplify.
_MIN_RELATIVE_SIGMA = 0.05
# As a fraction of the labels' sigma. A smaller unit makes the last layer's updates finer.
_RELATIVE_OUTPUT_UNIT = 0.03


def fit_scaling(pixels: np.ndarray, distances_mm: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the float32 scaling of [pair, view, 2, 2] training pixels and [pair] distances.

    The inputs are whitened, because a pair's position varies far more than its length.
    """
    inputs = pixels.reshape(len(pixels), -1).astype(np.float64)
    variances, eigenvectors = np.linalg.eigh(np.cov(inputs.T))
    sigmas = np.sqrt(variances + _MIN_RELATIVE_SIGMA**2 * variances.mean() + 1)
    return {
        "mean_px": inputs.mean(axis=0).astype("f"),
        "scaled_from_px": (eigenvectors / sigmas @ eigenvectors.T).astype("f"),
        "mean_mm": np.array(distances_mm.mean(), "f"),
        "spread_mm": np.array(_RELATIVE_OUTPUT_UNIT * distances_mm.std(), "f"),
    }


def whiten_pixels(scaling: Scaling, pixels: jax.Array) -> jax.Array:
    """Returns the [pair, 4 * view] network inputs for [pair, view, 2, 2] pixels."""
    centred = pixels.reshape(len(pixels), -1) - scaling["mean_px"][None]
    return jnp.matmul(centred, scaling["scaled_from_px"], precision=PRECISION)


def convert_to_mm(scaling: Scaling, outputs: jax.Array) -> jax.Array:
    """Returns the [pair] distances in mm for [pair] network outputs."""
    return scaling["mean_mm"] + scaling["spread_mm"] * outputs
