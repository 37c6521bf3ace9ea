"""A convolution that selects its lowering by backend.

On the CPU, XLA's convolution is slow for few input channels, and so is its gradient for any. There
a 3 x 3 convolution of stride 2 is written as sums of slices, which XLA fuses into vectorised loops,
and as patches times a matrix. Every lowering computes the same function.
"""

import contextlib
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

_SIZE = 3
_STRIDE = 2
_TAPS = tuple(itertools.product(range(_SIZE), repeat=2))  # (row, column) in the kernel
# A fused sum has one term for each weight of an output channel, or for each output column. Above
# these counts a matrix product is faster, or compiles faster.
_MAX_FUSED_CHANNELS = 4
_MAX_FUSED_COLUMNS = 64
_MAX_PARTIAL_PRODUCTS = 8

_is_xla_forced = jax.make_user_context(default_value=False)


def force_xla_convolution() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `convolve` traces as XLA's convolution, as exporters need."""
    return _is_xla_forced(True)


def _convolve_with_xla(images: jax.Array, kernel: jax.Array) -> jax.Array:
    dimension_numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        images, kernel, (_STRIDE, _STRIDE), "VALID", dimension_numbers=dimension_numbers
    )


def _slice_tap(images: jax.Array, row: int, column: int) -> jax.Array:
    """Returns the [batch, output row, output column, channel] pixels that one tap multiplies."""
    _, height, width, _ = images.shape
    row_stop = height - _SIZE + row + 1
    column_stop = width - _SIZE + column + 1
    return images[:, row:row_stop:_STRIDE, column:column_stop:_STRIDE]


def _extract_patches(images: jax.Array) -> jax.Array:
    """Returns [batch, output row, output column, tap * channel] patches."""
    return jnp.concatenate([_slice_tap(images, *tap) for tap in _TAPS], axis=-1)


def _convolve_by_fused_sum(images: jax.Array, kernel: jax.Array) -> jax.Array:
    row_sums = [
        sum(
            _slice_tap(images, row, column)[..., channel, None]
            * kernel[None, None, None, row, column, channel]
            for column in range(_SIZE)
            for channel in range(images.shape[-1])
        )
        for row in range(_SIZE)
    ]
    return jnp.asarray(sum(row_sums))


def _compute_kernel_gradient(images: jax.Array, cotangent: jax.Array) -> jax.Array:
    batch_size, row_count, column_count, output_channels = cotangent.shape
    channels = images.shape[-1]
    if channels <= _MAX_FUSED_CHANNELS and column_count <= _MAX_FUSED_COLUMNS:
        row_gradients = []
        for row in range(_SIZE):
            lines = images.reshape(*images.shape[:2], -1)[:, row::_STRIDE][:, :row_count]
            products = sum(
                lines[:, :, _STRIDE * column * channels :][:, :, : _SIZE * channels, None]
                * cotangent[:, :, column, None]
                for column in range(column_count)
            )
            # Without the barrier, XLA fuses the products into its reduction, which is far slower.
            row_gradients.append(jax.lax.optimization_barrier(products).sum(axis=(0, 1)))
        gradient = jnp.stack(row_gradients)
    else:
        # XLA does not divide a product's contracted axis among threads, but does a batch axis.
        part_count = math.gcd(batch_size, _MAX_PARTIAL_PRODUCTS)
        patches = _extract_patches(images).reshape(part_count, -1, len(_TAPS) * channels)
        parts = cotangent.reshape(part_count, -1, output_channels)
        gradient = jax.lax.optimization_barrier(jnp.einsum("pmk,pmn->pkn", patches, parts)).sum(0)
    return gradient.reshape(_SIZE, _SIZE, channels, output_channels)


def _compute_input_gradient(
    input_shape: tuple[int, ...], kernel: jax.Array, cotangent: jax.Array
) -> jax.Array:
    """Sums the taps of each stride phase and interleaves the phases, so that nothing scatters."""
    batch_size, row_count, column_count, output_channels = cotangent.shape
    products = cotangent.reshape(-1, output_channels) @ kernel.reshape(-1, output_channels).T
    tap_gradients = jnp.split(products.reshape(*cotangent.shape[:3], -1), len(_TAPS), axis=-1)
    phases: list[list[Any]] = [[0, 0], [0, 0]]
    for (row, column), gradient in zip(_TAPS, tap_gradients, strict=True):
        row_shift, row_phase = divmod(row, _STRIDE)
        column_shift, column_phase = divmod(column, _STRIDE)
        padding = [(0, 0), (row_shift, 1 - row_shift), (column_shift, 1 - column_shift), (0, 0)]
        phases[row_phase][column_phase] += jnp.pad(gradient, padding)
    interleaved = jnp.stack([jnp.stack(phase_row, axis=3) for phase_row in phases], axis=2)
    shape = (batch_size, _STRIDE * (row_count + 1), _STRIDE * (column_count + 1), -1)
    return interleaved.reshape(shape)[:, : input_shape[1], : input_shape[2]]


@jax.custom_vjp
def _convolve_on_cpu(images: jax.Array, kernel: jax.Array) -> jax.Array:
    if images.shape[-1] <= _MAX_FUSED_CHANNELS:
        return _convolve_by_fused_sum(images, kernel)
    return _convolve_with_xla(images, kernel)


def _run_forward_pass(images: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple]:
    if images.shape[-1] <= _MAX_FUSED_CHANNELS:
        return _convolve_by_fused_sum(images, kernel), (images, kernel)
    # The kernel's gradient needs the patches anyway, and XLA computes them once.
    patches = _extract_patches(images)
    outputs = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return outputs.reshape(*patches.shape[:3], -1), (images, kernel)


def _run_backward_pass(inputs: tuple, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    images, kernel = inputs
    return (
        _compute_input_gradient(images.shape, kernel, cotangent),
        _compute_kernel_gradient(images, cotangent),
    )


_convolve_on_cpu.defvjp(_run_forward_pass, _run_backward_pass)


def convolve(images: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """Returns the unpadded stride 2 convolution of [batch, height, width, channel] `images`.

    `kernel` is [3, 3, channel, output channel]. Further arguments, which `flax.linen.Conv` passes
    to its `conv_general_dilated`, are ignored.
    """
    if jax.default_backend() == "cpu" and not _is_xla_forced.value:
        return _convolve_on_cpu(images, kernel)
    return _convolve_with_xla(images, kernel)
