"""Pixel samples and residuals of Lambert's law, shared by the estimates and checks of a capture."""

import math
from collections.abc import Sequence

import numpy as np

_CANDIDATE_COUNT = 30_000
_SAMPLE_COUNT = 1500
_MIN_BRIGHTNESS = 0.15  # as a fraction of the 99th percentile; darker pixels are mostly noise
_SLOPE_BIN_COUNT = 20  # along x and along y
_MIN_BIN_COUNT = 5  # limits the weight of an outlier that is alone in its bin
_LOG_OFFSET = 0.3  # as a fraction of the mean intensity; bounds the logarithm in shadows


def subsample_photo(photo: np.ndarray) -> np.ndarray:
    """Returns a regular grid of the photo's pixels, as a copy."""
    stride = max(round(math.sqrt(photo.shape[0] * photo.shape[1] / _CANDIDATE_COUNT)), 1)
    return photo[::stride, ::stride].copy()


def select_samples(grids: Sequence[np.ndarray] | np.ndarray, lights: np.ndarray) -> np.ndarray:
    """Returns [light, sample] intensities of lit pixels, with each slope about equally frequent.

    A flat background fits any lamps, and would outnumber the pixels that do not.

    Args:
        grids: Each light's linear intensities, from `subsample_photo`.
        lights: [light, 3] unit vectors.
    """
    pixels = np.asarray(grids, np.float32).reshape(len(lights), -1)
    brightness = pixels.mean(axis=0)
    pixels = pixels.compress(brightness > _MIN_BRIGHTNESS * np.percentile(brightness, 99), axis=1)
    if not pixels.size:
        return pixels
    solver = np.linalg.pinv(lights) / (pixels.mean(axis=1) + 1e-12)
    # BLAS would start threads, which cost more than a product this small.
    normals = np.einsum("cl,lp->cp", solver.astype(np.float32), pixels)
    lengths = np.sqrt(np.einsum("cp,cp->p", normals, normals)) + 1e-12
    x, y = ((normals[:2] / lengths + 1) * (_SLOPE_BIN_COUNT / 2)).astype(np.int32)
    bins = x * (_SLOPE_BIN_COUNT + 1) + y
    cumulative_weights = np.cumsum(1 / np.maximum(np.bincount(bins)[bins], _MIN_BIN_COUNT))
    quantiles = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT * cumulative_weights[-1]
    return pixels[:, np.searchsorted(cumulative_weights, quantiles)].astype(float)


def compress_intensities(relative: np.ndarray) -> np.ndarray:
    """Returns logarithms of intensities with a mean of 1, which limit highlights and shadows."""
    shifted = relative + _LOG_OFFSET
    return np.log(shifted, out=shifted)


def build_residual_projector(lights: np.ndarray) -> np.ndarray:
    """Returns the [light, light] map from `compress_intensities` to the residual of their fit.

    To first order, a logarithm of Lambert's law is linear in the light's x and y, with the albedo
    as the constant term. A glossy surface departs from that far less than from the law itself.
    """
    design = np.column_stack([np.ones(len(lights)), lights[:, :2]])
    return np.eye(len(lights)) - design @ np.linalg.pinv(design)
