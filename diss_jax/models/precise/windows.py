"""Samples square windows from an image, at any position, rotation and scale.

These functions are exported to ONNX, which restricts the operations that they can use.
"""

from typing import Any

import jax
import jax.numpy as jnp

HIGHEST = jax.lax.Precision.HIGHEST  # coordinates need more precision than TF32 or bfloat16


def stack_arrays(*arrays: jax.Array) -> jax.Array:
    """Returns `jnp.stack(arrays)` without its primitive, which jax2onnx cannot convert."""
    return jnp.concatenate([array[None] for array in arrays])


def build_rotation_matrix(cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Returns the [2, 2] matrix that rotates the x axis to (cos, sin)."""
    return stack_arrays(cos, -sin, sin, cos).reshape(2, 2)


def build_sampling_grid(
    size_px: int, image_from_window: jax.Array, centre_px: jax.Array
) -> jax.Array:
    """Returns the [2, size_px, size_px] image coordinates (x, y) of a window's pixels.

    Args:
        size_px: The window's side length.
        image_from_window: The [2, 2] linear part of the transform.
        centre_px: The window's [2] centre in the image.
    """
    offsets_px = jnp.arange(size_px) - (size_px - 1) / 2
    x_axis = image_from_window[:, 0, None, None]
    y_axis = image_from_window[:, 1, None, None]
    grid_px = x_axis * offsets_px[None, None, :] + y_axis * offsets_px[None, :, None]
    return grid_px + centre_px[:, None, None]


def gather_in_bounds(array: jax.Array, index: Any) -> jax.Array:
    """Returns `array[index]` without bounds checks. `index` must not be negative."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _gather_channel(image: jax.Array, x: jax.Array, y: jax.Array, offset: int) -> jax.Array:
    """Returns the float32 values of a [size, size, 3] image at in-bounds integer coordinates.

    `offset` is added to the flat index: 0 to 2 selects a channel, and each further 3 advances one
    pixel. XLA fuses this gather with the surrounding arithmetic, unlike one of all three channels.
    """
    values = gather_in_bounds(image.reshape(-1)[offset:], 3 * (y * len(image) + x))
    return values.astype(jnp.float32)


def crop_window(image: jax.Array, corner_px: jax.Array, size_px: int) -> jax.Array:
    """Returns the [3, size_px, size_px] crop at an integer [2] corner, with edge padding."""
    indices = corner_px.astype(jnp.int32)[:, None] + jnp.arange(size_px)[None]
    indices = jnp.clip(indices, 0, len(image) - 1)
    x = indices[0][None]
    y = indices[1][:, None]
    return stack_arrays(*(_gather_channel(image, x, y, channel) for channel in range(3)))


def sample_bilinear(image: jax.Array, grid_px: jax.Array) -> jax.Array:
    """Returns [3, height, width] samples of a [size, size, 3] image, with edge padding.

    `grid_px` holds the [2, height, width] coordinates (x, y) to sample.
    """
    size = len(image)
    grid_px = jnp.clip(grid_px, 0, size - 1)
    corners_px = jnp.minimum(jnp.floor(grid_px), size - 2)
    indices = corners_px.astype(jnp.int32)
    fractions = grid_px - corners_px
    # These are indexed because jax2onnx cannot convert the unpacking of an array.
    x = indices[0]
    y = indices[1]
    x_fraction = fractions[0]
    y_fraction = fractions[1]

    def interpolate_row(offset: int) -> jax.Array:
        left = _gather_channel(image, x, y, offset)
        right = _gather_channel(image, x, y, offset + 3)
        return left + (right - left) * x_fraction

    def interpolate_channel(channel: int) -> jax.Array:
        top = interpolate_row(channel)
        bottom = interpolate_row(channel + 3 * size)
        return top + (bottom - top) * y_fraction

    return stack_arrays(*map(interpolate_channel, range(3)))


def standardise_window(window: jax.Array, is_normals: jax.Array) -> jax.Array:
    """Returns a [3, height, width] window without the sheet's slope or the photo's exposure.

    Contrast is not normalised, since that would make an empty sheet resemble a part.
    """
    # The square root compresses highlights and shadows; the offset stops it amplifying noise.
    photo = 2 * jnp.sqrt(window / (window.mean(axis=(1, 2), keepdims=True) + 1) + 0.02)
    values = jnp.where(is_normals, window * (5 / 65535), photo)
    return values - values.mean(axis=(1, 2), keepdims=True)
