"""Estimates the scale and the edge bias from master parts of known size.

Both unknowns are whitened to a standard normal prior, so `design` is a [size, 2] matrix in mm.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.special

from metrology_core.console import format_count
from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from metrology_core.measurement.verdicts import GUARD_SIGMAS
from planar_jax.calibration.distances import Calibration, EdgeBias
from planar_jax.gauging.master_sizes import MasterSize
from planar_jax.gauging.response_correction import summarise_responses
from planar_jax.plane_map import PlaneMap

# A prior on the residual sigma of an edge keeps one or two masters from appearing exact. Its
# weight is the fewest degrees of freedom for which Student's t has a finite variance.
_PRIOR_SIGMA_PX = 0.1
_PRIOR_DOF = 3
# One real size in seven differs from a probe's by 0.01 to 0.02 mm, which a dozen masters may not
# show. So the residual sigma of a size is at least the smaller of these two.
_MIN_RESIDUAL_SIGMA_MM = 0.007
_MIN_RESIDUAL_SIGMA_PX = 0.4
_MAX_RESIDUAL_PX = 2.0
_MAX_SIGMAS = 5.0


def _build_telecentric_calibration(sizes: Sequence[MasterSize]) -> Calibration:
    """Returns a distortion-free calibration with an approximate scale, from sizes in pixels."""
    photos = {size.image for size in sizes}
    photos_by_shape = {read_sensor_image(Path(photo))[0].shape: photo for photo in photos}
    if len(photos_by_shape) > 1:
        image_sizes = " and ".join(f"{width}x{height}" for height, width in photos_by_shape)
        reason = f"the masters' photos differ in size ({image_sizes})"
        hint = "Take them all with the same camera settings"
        raise InputError(" and ".join(photos_by_shape.values()), reason, hint)
    ((height, width),) = photos_by_shape
    mm_per_px = np.median([size.known_mm / size.measured for size in sizes])
    plane = "any plane, as the lens is taken to be telecentric and free of distortion"
    camera = PlaneMap.create_identity((width, height)).scale_lengths(float(mm_per_px))
    return Calibration((camera,), 0.1, plane, {"Model": "one scale"})


def _compute_posterior_covariance(design: np.ndarray, sigma_mm: float) -> np.ndarray:
    return np.linalg.inv(design.T @ design / sigma_mm**2 + np.eye(2))


def _compute_residual_dof(design: np.ndarray, covariance: np.ndarray) -> float:
    """Returns the residual degrees of freedom. An unknown that its prior determines uses none."""
    return float(len(design) - 2 + covariance.trace() + _PRIOR_DOF)


def _solve_regression(
    design: np.ndarray, corrections_mm: np.ndarray, pixel_size_mm: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the [2] posterior mean, its [2, 2] covariance, and the residual sigma in mm."""
    prior_sigma_mm = 2 * _PRIOR_SIGMA_PX * pixel_size_mm
    sigma_mm = prior_sigma_mm
    for _ in range(5):
        covariance = _compute_posterior_covariance(design, sigma_mm)
        solution = covariance @ design.T @ corrections_mm / sigma_mm**2
        residuals_mm = design @ solution - corrections_mm
        sum_of_squares = np.sum(residuals_mm**2) + _PRIOR_DOF * prior_sigma_mm**2
        sigma_mm = float(np.sqrt(sum_of_squares / _compute_residual_dof(design, covariance)))
    return solution, covariance, sigma_mm


def _is_outlier(
    design: np.ndarray, corrections_mm: np.ndarray, pixel_size_mm: float, index: int
) -> bool:
    """Returns whether size `index` fails a leave-one-out test, as a mistyped size does."""
    mask = np.arange(len(design)) != index
    solution, covariance, sigma_mm = _solve_regression(
        design[mask], corrections_mm[mask], pixel_size_mm
    )
    predictive_sigma_mm = np.sqrt(sigma_mm**2 + design[index] @ covariance @ design[index])
    threshold_mm = max(_MAX_SIGMAS * predictive_sigma_mm, _MAX_RESIDUAL_PX * pixel_size_mm)
    return bool(abs(design[index] @ solution - corrections_mm[index]) > threshold_mm)


def _compute_conformal_bound(
    design: np.ndarray, residuals_mm: np.ndarray, covariance: np.ndarray, sigma_mm: float
) -> float:
    """Returns the residual that a further size exceeds as rarely as a guard band allows.

    It assumes no distribution. With fewer than 21 sizes it is the largest, and covers less.
    """
    leverages = np.vecdot(design @ covariance, design) / sigma_mm**2
    standardised_mm = np.sort(np.abs(residuals_mm) / np.sqrt(np.maximum(1 - leverages, 0.25)))
    coverage = 2 * scipy.special.ndtr(GUARD_SIGMAS) - 1
    rank = min(int(np.ceil(coverage * (len(design) + 1))), len(design))
    return float(standardised_mm[rank - 1])


def _build_outlier_error(size: MasterSize) -> InputError:
    reason = f"{size.characteristic} of {size.known_mm:g} mm does not fit the other sizes"
    hint = "Check the sizes and the height; a lens that is not telecentric needs a board"
    return InputError(size.image, reason, hint)


def with_masters(
    calibration: Calibration | None, sizes: Sequence[MasterSize]
) -> tuple[Calibration, np.ndarray]:
    """Returns the calibration that best fits the known sizes, and its [size] residuals in mm.

    Sizes that differ, such as a bore and an outside diameter, separate the scale from the bias.
    """
    known_mm = np.array([size.known_mm for size in sizes], float)
    measured_mm = np.array([size.measured for size in sizes], float)
    bias_derivatives = np.array([size.edge_bias_derivative for size in sizes], float)
    blur_px = float(np.median([size.blur_px for size in sizes]))
    is_in_pixels = calibration is None
    calibration = calibration or _build_telecentric_calibration(sizes)
    pixel_size_mm = calibration.cameras[0].pixel_size_mm
    if is_in_pixels:
        measured_mm *= pixel_size_mm
        bias_derivatives *= pixel_size_mm

    prior_sigmas = np.array(
        [max(calibration.scale_sigma, 1e-9), EdgeBias().blur_fraction * blur_px]
    )
    design = np.column_stack([measured_mm, -bias_derivatives]) * prior_sigmas
    corrections_mm = known_mm - measured_mm
    solution, covariance, sigma_mm = _solve_regression(design, corrections_mm, pixel_size_mm)
    residuals_mm = measured_mm + design @ solution - known_mm
    largest_indices = np.argsort(-np.abs(residuals_mm))[:3].tolist() if len(sizes) > 2 else []
    for index in largest_indices:
        if _is_outlier(design, corrections_mm, pixel_size_mm, index):
            raise _build_outlier_error(sizes[index])
    if sigma_mm > 2 * _MAX_RESIDUAL_PX * pixel_size_mm or np.abs(solution).max() > _MAX_SIGMAS:
        raise _build_outlier_error(sizes[np.abs(residuals_mm).argmax()])

    scale_change, offset_px = solution * prior_sigmas
    # A few sizes may agree by chance. Student's t preserves the coverage of a verdict's guard band.
    dof = _compute_residual_dof(design, covariance)
    t_quantile = scipy.special.stdtrit(dof, scipy.special.ndtr(GUARD_SIGMAS))
    core_sigma_mm = sigma_mm * float(t_quantile) / GUARD_SIGMAS
    # Real residuals have heavy tails: most parts agree closely, and a few do not.
    conformal_bound_mm = _compute_conformal_bound(design, residuals_mm, covariance, sigma_mm)
    min_sigma_mm = min(_MIN_RESIDUAL_SIGMA_MM, _MIN_RESIDUAL_SIGMA_PX * pixel_size_mm)
    inflated_sigma_mm = max(core_sigma_mm, conformal_bound_mm / GUARD_SIGMAS, min_sigma_mm)
    inflated_covariance = _compute_posterior_covariance(design, inflated_sigma_mm)
    covariance_factor = prior_sigmas[:, None] * np.linalg.cholesky(inflated_covariance)
    scale_sigma = float(covariance_factor[0, 0])
    offset_factor_px = (-float(covariance_factor[1, 0]), float(covariance_factor[1, 1]))
    edge_bias = EdgeBias(
        offset_px=float(offset_px),
        offset_covariance_factor_px=offset_factor_px,
        residual_sigma_px=inflated_sigma_mm / pixel_size_mm / 2,
        blur_px=blur_px,
        core_sigma_px=core_sigma_mm / pixel_size_mm / 2,
        master_response=summarise_responses([size.response for size in sizes]),
    )
    metadata = {
        **calibration.metadata,
        "Masters": f"{format_count(len(sizes), 'size')}, with a scatter of {sigma_mm:.2g} mm",
        "Scale": f"{pixel_size_mm * (1 + scale_change):.7g} mm a pixel ± {scale_sigma:.4%}",
        "Edge bias": f"{offset_px:+.3f} ± {np.hypot(*offset_factor_px):.3f} px, to the bright side",
    }
    corrected = dataclasses.replace(
        calibration.scale_lengths(1 + scale_change),
        scale_sigma=scale_sigma,
        edge_bias=edge_bias,
        metadata=metadata,
    )
    return corrected, residuals_mm
