"""Locates corners and dots with sub-pixel precision, as centres of point symmetry.

Blur, gamma, sharpening, ink spread and an oblique view all preserve that symmetry, so none of
them biases the result.
"""

import dataclasses

import numpy as np

_MAX_SAMPLES_PER_RADIUS = 18  # wider windows are sampled with a larger stride
_BLUR_PX = 1.0
_MAX_ITERATIONS = 5
_TOLERANCE_PX = 2e-3  # on the next step
_MAX_JACOBIAN_SHIFT = 0.25  # of the blur; after a shorter step, the Jacobian is reused
_VALUES_PER_BATCH = 300_000  # fits the CPU cache


@dataclasses.dataclass(frozen=True)
class SymmetryCentres:
    """Refined points, and the antisymmetric fraction of each window's variance."""

    pixels: np.ndarray  # [point, 2]
    asymmetry: np.ndarray  # [point]


def _get_quantile(values: np.ndarray, fraction: float) -> float:
    """Returns the nearest-rank quantile, at a tenth of the cost of `np.quantile`."""
    return float(np.sort(values, axis=None)[round(fraction * (values.size - 1))])


def _build_kernels(offsets: np.ndarray, blur: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns Gaussian resampling weights and their derivatives, for `offsets` in units of `blur`.

    Overwrites `offsets`.
    """
    # The limit avoids subnormal weights, which are very slow to multiply.
    weights = np.square(offsets.clip(-7, 7, out=offsets))
    weights *= np.float32(-0.5)
    weights -= np.float32(np.log(blur * np.sqrt(2 * np.pi)))
    np.exp(weights, out=weights)
    offsets *= weights
    offsets *= np.float32(1 / blur)
    return weights, offsets


def _split_mirrored(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first half of [point, side, side] windows and its point reflection, flattened."""
    flat = values.reshape(len(values), -1)
    half_count = flat.shape[1] // 2
    return flat[:, :half_count], flat[:, :half_count:-1]


def _refine_batch(
    image: np.ndarray, initial_pixels: np.ndarray, windows: np.ndarray, radius_px: float
) -> SymmetryCentres:
    """Returns the centres that minimise each window's antisymmetric part, by Gauss-Newton."""
    sample_count = int(min(np.ceil(radius_px), _MAX_SAMPLES_PER_RADIUS))
    stride = max(radius_px / sample_count, 1)
    blur = _BLUR_PX * stride
    steps = stride * np.arange(-sample_count, sample_count + 1)
    half_width = int(steps[-1] + 4 * blur + 3)
    patch_width = 2 * half_width + 1
    image_size = np.array(image.shape[::-1])
    origins = np.round(initial_pixels).astype(int) - half_width
    x, y = np.clip(origins.T[..., None] + np.arange(patch_width), 0, image_size[:, None, None] - 1)
    patches = image.take(y[:, :, None] * image.shape[1] + x[:, None, :]).astype("f")

    # The window's second half mirrors its first, so only the first needs offsets and weights.
    offsets = np.reshape(np.meshgrid(steps, steps), (2, -1))[:, : len(steps) ** 2 // 2].astype("f")
    squared_radii = np.square(np.linalg.inv(windows.mT).astype("f") @ offsets).sum(axis=1)
    margins = np.minimum(initial_pixels, image_size - 1 - initial_pixels) - 2 * blur
    is_inside = (np.abs(offsets) <= np.maximum(margins, 1.5 * stride)[..., None]).all(axis=1)
    weights = np.clip(1 - squared_radii**2, 0, None) * is_inside + np.float32(1e-12)

    # [sample, pixel] and [pixel, sample] are both stored: BLAS is faster without transposition.
    offsets_y = ((np.arange(patch_width) - half_width - steps[:, None]) / blur).astype("f")
    offsets_x = offsets_y.T.copy()
    jacobian = np.empty((len(patches), 4, offsets.shape[1]), "f")
    centres = initial_pixels - origins
    previous_step_px = 0.0
    for _ in range(_MAX_ITERATIONS):
        shift_x, shift_y = ((centres - half_width) / blur).T.astype("f")[..., None, None]
        kernel_x, derivative_x = _build_kernels(offsets_x - shift_x, blur)
        kernel_y, derivative_y = _build_kernels(offsets_y - shift_y, blur)
        resampled_rows = patches @ kernel_x
        values, mirrored = _split_mirrored(kernel_y @ resampled_rows)
        even_part = values + mirrored
        if not 0 < previous_step_px < _MAX_JACOBIAN_SHIFT * blur:
            np.subtract(*_split_mirrored(kernel_y @ patches @ derivative_x), out=jacobian[:, 0])
            np.subtract(*_split_mirrored(derivative_y @ resampled_rows), out=jacobian[:, 1])
            np.multiply(even_part[:, None], offsets, out=jacobian[:, 2:])  # a gradient of the light
            weighted_jacobian = jacobian * weights[:, None]
            normal_matrices = (weighted_jacobian @ jacobian.mT).astype(float)
            normal_matrices += np.eye(4) * (1e-6 * normal_matrices + 1e-9)
        right_sides = weighted_jacobian @ (mirrored - values)[..., None]
        updates = np.linalg.solve(normal_matrices, right_sides)[..., 0]
        centres += np.clip(updates[:, :2], -2 * blur, 2 * blur)
        step_px = _get_quantile(np.abs(updates[:, :2]), 0.99)
        # The steps shrink at least geometrically, which predicts the next one.
        if step_px**2 <= _TOLERANCE_PX * max(previous_step_px, step_px):
            break
        previous_step_px = step_px
    odd_part = values - mirrored + (updates[:, None].astype("f") @ jacobian)[:, 0]
    even_part -= (np.vecdot(weights, even_part) / weights.sum(axis=1))[:, None]
    odd_energy = np.vecdot(weights, odd_part**2)
    even_energy = np.vecdot(weights, even_part**2)
    return SymmetryCentres(origins + centres, odd_energy / (odd_energy + even_energy + 1e-9))


def find_symmetry_centres(
    image: np.ndarray, initial_pixels: np.ndarray, windows: np.ndarray
) -> SymmetryCentres:
    """Returns the centres near [point, 2] pixels, in ellipses of [point, 2, 2] half-axes in px."""
    image = np.ascontiguousarray(image)
    radius_px = _get_quantile(np.linalg.norm(windows, axis=1), 0.95)
    batch_size = max(_VALUES_PER_BATCH // int(2 * radius_px + 16) ** 2, 1)
    batches = [slice(start, start + batch_size) for start in range(0, len(windows), batch_size)]
    for _ in range(2):  # the second pass centres each patch on the first pass's result
        results = [
            _refine_batch(image, initial_pixels[batch], windows[batch], radius_px)
            for batch in batches
        ]
        pixels = np.concatenate([result.pixels for result in results])
        if _get_quantile(np.abs(pixels - initial_pixels), 0.99) < 2:
            break
        initial_pixels = pixels
    return SymmetryCentres(pixels, np.concatenate([result.asymmetry for result in results]))
