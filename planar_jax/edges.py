"""Sub-pixel edge detection along short profiles. Points and directions are complex, x + iy."""

from typing import NamedTuple

import cv2
import numpy as np

from metrology_core.images import get_white_level
from planar_jax.geometry.complex_points import convert_to_xy

MAX_SIDE_PX = 32_000  # `cv2.remap` accepts no larger image or map
CLIPPING_LEVEL = 0.98  # of full scale; some sensors saturate just below it
_STEP_PX = 0.5
# The variance, in px², that interpolation and finite differences add to the blur.
_SAMPLING_VARIANCE = 1 / 6 + _STEP_PX**2 / 12
# Separations from an opposite edge, in sigmas of the gradient peak, over which its bias falls to
# 0. The two sides of the thinnest line appear 2.8 sigmas apart.
_NEIGHBOUR_SEPARATIONS = 2.8, 3.5


def compute_grey_range(image: np.ndarray) -> tuple[float, float]:
    """Returns the minimum and maximum of a grey image, ignoring dead and hot pixels."""
    return cv2.minMaxLoc(cv2.medianBlur(np.ascontiguousarray(image[::2, ::2]), 3))[:2]


def normalise_brightness(image: np.ndarray) -> np.ndarray:
    """Returns a grey image as float32, with 1 for the maximum of its effective bit depth."""
    if image.dtype == np.uint8:
        return np.multiply(image, np.float32(1 / 255), dtype=np.float32)
    white_level = get_white_level(np.array(compute_grey_range(image), image.dtype))
    return np.minimum(image * np.float32(1 / white_level), 1)


class Edges(NamedTuple):
    """The edge detected in each profile."""

    pixels: np.ndarray  # [profile] complex
    contrast: np.ndarray  # [profile]; 0 where there is no edge, and the other fields are undefined
    blur_px: np.ndarray  # [profile] the standard deviation of the optical blur
    dark_level: np.ndarray  # [profile] the brightness on the edge's dark side
    neighbour_bias_px: np.ndarray  # [profile] the possible shift due to a nearby opposite edge


def _sample_profiles(
    image: np.ndarray, pixels: np.ndarray, directions: np.ndarray, half_length: int
) -> np.ndarray:
    """Returns [profile, 2 * half_length + 2] brightness samples, centred on `pixels`."""
    offsets_px = (np.arange(-half_length, half_length + 2, dtype="f") - 0.5) * _STEP_PX
    x, y = (np.multiply.outer(part.astype("f"), offsets_px) for part in convert_to_xy(directions).T)
    x += pixels.real.astype("f")[:, None]
    y += pixels.imag.astype("f")[:, None]
    chunks = [np.s_[start : start + MAX_SIDE_PX] for start in range(0, len(x), MAX_SIDE_PX)]
    return np.vstack(
        [
            cv2.remap(image, x[chunk], y[chunk], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            for chunk in chunks
        ]
    )


def find_edges(
    image: np.ndarray,
    pixels: np.ndarray,
    directions: np.ndarray,
    search_range_px: float,
    smoothing_px: float = 1.0,
) -> Edges:
    """Returns each profile's gradient maximum, which symmetric blur and sharpening do not move.

    Args:
        image: [height, width], from `normalise_brightness`.
        pixels: [profile] expected edge positions.
        directions: [profile] unit vectors from dark to bright.
        search_range_px: The search distance in each direction. Of two similar edges, the nearer
            is selected.
        smoothing_px: The Gaussian sigma along each profile; about the edge's blur is best.
    """
    search_steps = int(np.ceil(search_range_px / _STEP_PX))
    margin = int(np.ceil(4 * smoothing_px / _STEP_PX))
    profiles = _sample_profiles(image, pixels, directions, search_steps + margin)
    kernel_size = 2 * margin + 1, 1
    padded_gradients = cv2.GaussianBlur(np.diff(profiles), kernel_size, smoothing_px / _STEP_PX)
    gradients = padded_gradients[:, margin:-margin]
    interior = gradients[:, 1:-1]
    is_peak = (interior >= gradients[:, :-2]) & (interior > gradients[:, 2:])
    # A specular highlight is as steep as an edge, but is no brighter on its far side.
    dark_levels = profiles[:, 1 : 2 * search_steps]
    contrasts = np.maximum(profiles[:, 2 * margin + 2 : -1] - dark_levels, 0)
    proximity = 1 - 0.7 * np.linspace(-1, 1, 2 * search_steps - 1, dtype="f") ** 2
    rows = np.arange(len(pixels))
    scores = interior * is_peak
    scores *= contrasts
    scores *= proximity
    peak_indices = scores.argmax(axis=1)
    # [offset, profile]: NumPy reduces a short axis faster if it is the first.
    starts = rows * padded_gradients.shape[1] + peak_indices
    nearby = padded_gradients.take(starts + np.arange(1, 2 * margin + 2)[:, None])
    peak_samples = nearby[margin - 1 : margin + 2].astype(float)
    has_edge = is_peak[rows, peak_indices] & (peak_samples.min(axis=0) > 0)

    # The peak is nearly Gaussian, so its logarithm is a parabola.
    before, centre, after = np.log(np.where(has_edge, peak_samples, [[1], [2], [1]]))
    curvatures = np.maximum(2 * centre - before - after, 1e-4)
    offset_steps = peak_indices + 1 - search_steps + (after - before) / (2 * curvatures)
    edge_pixels = pixels + directions * offset_steps * _STEP_PX
    variances = _STEP_PX**2 / curvatures
    blur_px = np.sqrt(np.maximum(variances - smoothing_px**2 - _SAMPLING_VARIANCE, 0.1))

    opposed = np.flatnonzero(-nearby.min(axis=0) > 0.6 * peak_samples[1])
    peak_sigmas_px = np.sqrt(variances[opposed])
    separations = np.abs(nearby[:, opposed].argmin(axis=0) - margin) * _STEP_PX / peak_sigmas_px
    neighbour_bias_px = np.zeros(len(pixels))
    neighbour_bias_px[opposed] = peak_sigmas_px * np.interp(
        separations, _NEIGHBOUR_SEPARATIONS, [0.7, 0]
    )

    # Outside the image the profile is constant, which would bias an edge near the border.
    for coordinates, size in zip((edge_pixels.imag, edge_pixels.real), image.shape, strict=True):
        has_edge &= np.abs(coordinates - (size - 1) / 2) < size / 2 - 2 * smoothing_px - 1
    return Edges(
        pixels=edge_pixels,
        contrast=contrasts[rows, peak_indices] * has_edge,
        blur_px=blur_px,
        dark_level=dark_levels[rows, peak_indices],
        neighbour_bias_px=neighbour_bias_px,
    )
