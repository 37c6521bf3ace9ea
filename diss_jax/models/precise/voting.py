"""A small U-Net with a voting head, and that head's loss and decoder.

For every keypoint, each output cell casts a *vote*: a heatmap logit, and the offset from the
cell's centre to the keypoint.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

STRIDE_PX = 4
_HEATMAP_SIGMA_PX = 5.0  # the heatmap also weights each cell's offset
_OFFSET_UNIT_PX = 8.0
_MIN_PEAK_SEPARATION_PX = 14.0  # a response farther from the keypoint is a second peak
_BACKGROUND_LOGIT = -4.0  # nearly every cell is background, so the logits start there
_DILATIONS = (1, 1, 3, 6)  # of successive coarse layers
_KERNEL_INIT = nn.initializers.he_normal()


def apply_conv_layer(
    inputs: jax.Array, width: int, kernel_size: tuple[int, int] = (3, 3), **conv_options: Any
) -> jax.Array:
    """Returns a new convolution of `inputs` to `width` channels, followed by a leaky ReLU."""
    conv = nn.Conv(width, kernel_size, dtype=inputs.dtype, kernel_init=_KERNEL_INIT, **conv_options)
    return nn.leaky_relu(conv(inputs), 0.1)


def _apply_stem(images: jax.Array, width: int) -> jax.Array:
    """Returns an 8 x 8 convolution at stride 4 of [batch, size, size, 3] images.

    Each four columns are reshaped to one of 12 channels, since kernels with 3 channels are slow.
    """
    margin = (STRIDE_PX // 2,) * 2
    padded = jnp.pad(images, [(0, 0), margin, margin, (0, 0)])
    packed = padded.reshape(*padded.shape[:2], -1, 3 * STRIDE_PX)
    return apply_conv_layer(
        packed, width, (2 * STRIDE_PX, 2), strides=(STRIDE_PX, 1), padding="VALID"
    )


class Encoder(nn.Module):
    """Computes features at strides 4 and 8. The large first stride makes it fast on a CPU."""

    widths: tuple[int, ...]
    depth: int

    @nn.compact
    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the fine and coarse features of [batch, size, size, 3] images, in their dtype.

        Each has shape [batch, size / stride, size / stride, feature].
        """
        fine = _apply_stem(images, self.widths[0])
        fine += apply_conv_layer(fine, self.widths[0]) / 2
        coarse = apply_conv_layer(fine, self.widths[1], strides=2)
        for index in range(self.depth):
            dilation = _DILATIONS[index % len(_DILATIONS)]
            coarse += apply_conv_layer(coarse, self.widths[1], kernel_dilation=dilation) / 2
        return fine, coarse


class Decoder(nn.Module):
    """Merges the encoder's two feature maps, and computes each cell's votes."""

    keypoint_count: int

    @nn.compact
    def __call__(self, features: tuple[jax.Array, jax.Array]) -> jax.Array:
        """Returns [batch, keypoint, 3, cell] votes: a heatmap logit, then offsets in x and y."""
        fine, coarse = features
        batch_size, row_count, column_count, _ = coarse.shape
        subpixels = nn.Dense(4 * fine.shape[-1], dtype=fine.dtype)(coarse)
        subpixels = subpixels.reshape(batch_size, row_count, column_count, 2, 2, -1)
        merged = fine + subpixels.transpose(0, 1, 3, 2, 4, 5).reshape(fine.shape)
        head = nn.Dense(
            3 * self.keypoint_count,
            kernel_init=nn.initializers.zeros,
            precision=jax.lax.Precision.HIGHEST,
            name="head",
        )
        votes = head(apply_conv_layer(merged, fine.shape[-1]))
        votes = votes.reshape(batch_size, -1, 3 * self.keypoint_count)
        return votes.transpose(0, 2, 1).reshape(batch_size, self.keypoint_count, 3, -1)


def _unpack_votes(votes: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns [batch, keypoint, cell] logits, and [..., 2, cell] cell centres and voted points."""
    coordinates_px = STRIDE_PX * np.arange(math.isqrt(votes.shape[-1])) + (STRIDE_PX - 1) / 2
    grid_px = np.stack(np.meshgrid(coordinates_px, coordinates_px))
    centres_px = jnp.asarray(grid_px, jnp.float32).reshape(1, 1, 2, -1)
    heatmap_logits = votes[:, :, 0] + _BACKGROUND_LOGIT
    return heatmap_logits, centres_px, centres_px + _OFFSET_UNIT_PX * votes[:, :, 1:]


def _compute_squared_distances(centres_px: jax.Array, points_px: jax.Array) -> jax.Array:
    """Returns the [batch, keypoint, cell] squared distances from points to cell centres."""
    return ((centres_px - points_px[..., None]) ** 2).sum(axis=2)


def _render_heatmap(centres_px: jax.Array, points_px: jax.Array) -> jax.Array:
    """Returns [batch, keypoint, cell] Gaussians of height 1 around the points."""
    return jnp.exp(-_compute_squared_distances(centres_px, points_px) / (2 * _HEATMAP_SIGMA_PX**2))


def _compute_smooth_norm(vectors: jax.Array) -> jax.Array:
    """Returns the Euclidean norm along axis 2, smoothed to be differentiable at zero."""
    return jnp.sqrt((vectors**2).sum(axis=2) + 0.01)


def compute_losses(votes: jax.Array, points_px: jax.Array) -> dict[str, jax.Array]:
    """Returns the scalars `heatmap_loss` and `offset_loss` for [batch, keypoint, 2] targets.

    A NaN point is ignored. A point outside the window trains all cells as background.
    """
    is_labelled = ~jnp.isnan(points_px[..., 0])
    points_px = jnp.nan_to_num(points_px)
    heatmap_logits, centres_px, voted_px = _unpack_votes(votes)
    heatmap = _render_heatmap(centres_px, points_px)
    full_mass = 2 * jnp.pi * (_HEATMAP_SIGMA_PX / STRIDE_PX) ** 2  # of an untruncated heatmap
    cross_entropy = optax.sigmoid_binary_cross_entropy(heatmap_logits, heatmap)
    heatmap_loss = cross_entropy.sum(axis=-1) / full_mass

    mass = heatmap.sum(axis=-1)
    errors_px = voted_px - points_px[..., None]
    weights = heatmap / (mass[..., None] + 1e-6)
    cell_error_px = (weights * _compute_smooth_norm(errors_px)).sum(axis=-1)
    consensus_error_px = _compute_smooth_norm((weights[:, :, None] * errors_px).sum(axis=-1))
    offset_loss = (cell_error_px + consensus_error_px) / 2 * mass / full_mass
    return {
        name: jnp.sum(losses, where=is_labelled) / jnp.maximum(is_labelled.sum(), 1)
        for name, losses in (("heatmap_loss", heatmap_loss), ("offset_loss", offset_loss))
    }


def decode_votes(votes: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Averages the votes around the peak of each heatmap.

    Returns:
        The [batch, keypoint, 2] points in pixels, the [batch, keypoint] height of each peak, and
        the [batch, keypoint] height of the second peak.
    """
    heatmap_logits, centres_px, voted_px = _unpack_votes(votes)
    probabilities = jax.nn.sigmoid(heatmap_logits)
    cell_indices = jnp.arange(heatmap_logits.shape[-1])[None, None]
    is_peak = cell_indices == heatmap_logits.argmax(axis=-1)[..., None]
    peak_px = jnp.where(is_peak[:, :, None], voted_px, 0).sum(axis=-1)
    weights = _render_heatmap(centres_px, peak_px) * jnp.sqrt(probabilities) + 1e-20
    points_px = (weights[:, :, None] * voted_px).sum(axis=-1) / weights.sum(axis=-1)[..., None]
    is_distant = _compute_squared_distances(centres_px, points_px) > _MIN_PEAK_SEPARATION_PX**2
    second_peak_score = jnp.where(is_distant, probabilities, 0).max(axis=-1)
    return points_px, probabilities.max(axis=-1), second_peak_score
