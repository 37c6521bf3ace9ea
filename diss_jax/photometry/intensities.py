"""Estimates the lamps' relative intensities from a capture (semi-calibrated photometric stereo)."""

from typing import NamedTuple

import numpy as np

_MIN_LIGHT_COUNT = 5  # with fewer, gains can absorb nearly any residual
_ITERATION_COUNT = 12
_SHADOW_THRESHOLD = 0.35  # as a fraction of a pixel's mean intensity, like the next two
_GRAZING_INTENSITY = 0.2
_RESIDUAL_SCALE = 0.1
_MAX_LOG_STEP = 0.3
# Gloss biases the estimate by up to six times the residual that remains. Real matte objects leave
# 0.01 to 0.05, and rough metal at least 0.06.
_MAX_RESIDUAL = 0.055
_MAX_RESIDUAL_RATIO = 0.5  # to the residual with equal lamps
_MIN_CURVATURE = 0.02  # the RMS residual per unit of log intensity, in the weakest direction


class _Fit(NamedTuple):
    intensities: np.ndarray  # [light], with a geometric mean of 1
    residual: float  # the median over the pixels of the RMS residual, in mean intensities
    curvature: float


def _fit_samples(
    samples: np.ndarray,
    lights: np.ndarray,
    initial: np.ndarray | None,
    iteration_count: int = _ITERATION_COUNT,
) -> _Fit:
    """Fits normals and, from `initial` on, intensities, by Gauss-Newton with robust weights."""
    light_count, sample_count = samples.shape
    intensities = np.ones(light_count) if initial is None else initial
    samples = samples / samples.mean(axis=0)
    relative = samples / samples.mean(axis=1, keepdims=True)
    shadow_weights = np.clip(relative / _SHADOW_THRESHOLD, 0, 1) ** 4 + 1e-3
    light_products = (lights[:, :, None] * lights[:, None]).reshape(light_count, 9)
    weights = shadow_weights
    hessian = np.zeros((light_count, light_count))
    for _ in range(iteration_count):
        values = samples / intensities[:, None]
        values /= values.mean(axis=0)
        weighted = weights * values
        inverses = np.linalg.inv((weights.T @ light_products).reshape(-1, 3, 3))
        predicted = lights @ np.matvec(inverses, weighted.T @ lights).T
        residuals = values - predicted
        if initial is not None:
            # The Schur complement eliminates the normals. Adding the trace fixes the common scale.
            coupling = weighted.T[:, :, None] * lights
            hessian = np.diag((weighted * values).sum(axis=1))
            hessian -= np.tensordot(coupling @ inverses, coupling, ((0, 2), (0, 2)))
            damping = 1e-4 * sample_count * np.eye(light_count) + hessian.trace()
            step = np.linalg.solve(hessian + damping, (weighted * residuals).sum(axis=1))
            intensities = intensities * np.exp(step.clip(-_MAX_LOG_STEP, _MAX_LOG_STEP))
        inlier_weights = 1 / (1 + (residuals / _RESIDUAL_SCALE) ** 2)
        lit_weights = np.clip(predicted / _GRAZING_INTENSITY, 0, 1)
        weights = shadow_weights * (lit_weights * inlier_weights) ** 2 + 1e-3
    pixel_residuals = np.sqrt(np.average(residuals**2, axis=0, weights=shadow_weights))
    return _Fit(
        intensities / np.exp(np.log(intensities).mean()),
        float(np.median(pixel_residuals)),
        float(np.sqrt(max(np.linalg.eigvalsh(hessian)[1], 0) / sample_count)),
    )


def estimate_intensities(samples: np.ndarray, lights: np.ndarray) -> np.ndarray | None:
    """Returns [light] intensities with a geometric mean of 1, or None if they are undetermined.

    A flat surface cannot tell a brighter lamp from a tilt, nor a glossy one from a highlight.
    The result is all ones unless unequal lamps explain the samples far better.

    Args:
        samples: [light, sample] from `lambert.select_samples`.
        lights: [light, 3] unit vectors.
    """
    if len(lights) < _MIN_LIGHT_COUNT or not samples.any(axis=1).all():
        return None
    # A subset rejects most glossy captures cheaply.
    initial = samples.mean(axis=1) / lights[:, 2].clip(0.1)
    fit = _fit_samples(samples[:, ::6], lights, initial, _ITERATION_COUNT // 3)
    if fit.residual > 1.3 * _MAX_RESIDUAL:
        return None
    fit = _fit_samples(samples, lights, fit.intensities)
    if fit.residual > _MAX_RESIDUAL or fit.curvature < _MIN_CURVATURE:
        return None
    equal_residual = _fit_samples(samples, lights, None).residual
    is_unequal = fit.residual < _MAX_RESIDUAL_RATIO * equal_residual
    return fit.intensities if is_unequal else np.ones(len(lights))
