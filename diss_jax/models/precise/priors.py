"""Selects the votes for one object in a window that may also show its neighbours."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.models.precise.voting import STRIDE_PX

# The expected error of a prior, as a fraction of the window's side.
DETECTED_TOLERANCE = 0.15
CENTRE_TOLERANCE = 0.35  # of the window's centre as the prior of every keypoint
_SWAP_PENALTY = 3.0  # in logits, for a peak at the prior of another keypoint of the same object
_PEAK_RADIUS_PX = 14.0
_SUPPRESSED_LOGIT = -60.0


def suppress_other_peaks(
    votes: jax.Array, prior_px: jax.Array, tolerance: float = DETECTED_TOLERANCE
) -> jax.Array:
    """Returns `votes` with only the heatmap peak that best fits the prior, at its own height.

    Args:
        votes: [batch, keypoint, 3, cell].
        prior_px: [batch, keypoint, 2] approximate points in the window's pixels.
        tolerance: Their expected error, as a fraction of the window's side.
    """
    side_cells = math.isqrt(votes.shape[-1])
    indices = np.indices((side_cells, side_cells), np.float32)[::-1].reshape(1, 1, 2, -1)
    centres_px = jnp.asarray(STRIDE_PX * indices + (STRIDE_PX - 1) / 2)

    def compute_distances_px(points_px: jax.Array) -> jax.Array:
        return jnp.sqrt(((centres_px - points_px[..., None]) ** 2).sum(axis=2))

    tolerance_px = tolerance * STRIDE_PX * side_cells
    penalties = jnp.maximum(compute_distances_px(prior_px) / tolerance_px - 1, 0) ** 2
    penalties = jnp.minimum(penalties, _SWAP_PENALTY + penalties.min(axis=1, keepdims=True))
    logits = votes[:, :, 0]
    cell_indices = jnp.arange(side_cells**2)[None, None]
    is_peak = cell_indices == (logits - penalties).argmax(axis=-1)[..., None]
    peak_px = jnp.where(is_peak[:, :, None], centres_px, 0).sum(axis=-1)
    logits = jnp.where(compute_distances_px(peak_px) < _PEAK_RADIUS_PX, logits, _SUPPRESSED_LOGIT)
    return jnp.concatenate([logits[:, :, None], votes[:, :, 1:]], axis=2)
