"""Estimates a camera's centre from its height, by selecting a pinhole model that fits its map."""

import dataclasses
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from planar_jax.calibration.pinhole import CentrePrior, PinholeFit, PinholeProblem
from planar_jax.plane_map import PlaneMap

_MIN_FOCAL_LENGTH = 0.2  # diagonals: wider than a fisheye
_MAX_RELATIVE_HEIGHT_SIGMA = 0.25  # of a height estimated from the map alone
_MAX_PRIOR_COST = 16.0  # in chi-squared
_MAX_RESIDUAL_RATIO = 3.0  # to that of the model that constrains nothing
_ALTERED_FRAME_MODELS = ((True, False), (False, True), (True, True))  # is_cropped, is_resized


class HeightEstimate(NamedTuple):
    """A camera's height above the board, and its standard deviation."""

    height_mm: float
    sigma_mm: float


def _build_height_error(
    height: HeightEstimate, free_height_fit: PinholeFit, diagonal_mm: float
) -> InputError:
    estimate_mm = free_height_fit.centre_mm[2]
    sigma_mm = np.linalg.norm(free_height_fit.centre_covariance_factor_mm[2])
    if sigma_mm < _MAX_RELATIVE_HEIGHT_SIGMA * estimate_mm:
        low_mm, high_mm = estimate_mm - 2 * sigma_mm, estimate_mm + 2 * sigma_mm
        evidence = f"the photos suggest {low_mm:.0f} to {high_mm:.0f} mm"
    else:
        evidence = f"the photos show only that the field's diagonal is {diagonal_mm:.0f} mm"
    reason = f"no camera {height.height_mm:.4g} mm above the board fits the photos; {evidence}"
    hint = (
        "Measure the height again in millimetres, straight up to the lens, and check the pitch. "
        "If the frames are cropped or resized to another aspect ratio, use --plane"
    )
    return InputError("the camera's height", reason, hint)


def _widen_centre_errors(fit: PinholeFit, alternative_mm: np.ndarray) -> PinholeFit:
    """Returns the fit, with another model's [3] centre within two standard deviations."""
    factor_mm = np.vstack([fit.centre_covariance_factor_mm.T, (alternative_mm - fit.centre_mm) / 2])
    return dataclasses.replace(fit, centre_covariance_factor_mm=np.linalg.qr(factor_mm).R.T)


def _select_pinhole_model(
    camera: PlaneMap, height: HeightEstimate, strain_sigma: float
) -> PinholeFit:
    problem = PinholeProblem(camera, strain_sigma)
    specified_prior = CentrePrior.from_height(*height)
    general_fits = [
        problem.fit_camera(prior, is_cropped=True, is_resized=True)
        for prior in (specified_prior, problem.wide_centre_prior)
    ]
    # Each fit estimates its own noise, so a wrong model could pass its misfit off as noise.
    min_residual_px = min(
        (fit.residual_px for fit in general_fits if fit.focal_length_diagonals > _MIN_FOCAL_LENGTH),
        default=np.inf,
    )

    def is_plausible(fit: PinholeFit) -> bool:
        return (
            fit.residual_px < _MAX_RESIDUAL_RATIO * min_residual_px
            and fit.prior_cost < _MAX_PRIOR_COST
            and fit.focal_length_diagonals > _MIN_FOCAL_LENGTH
        )

    # In an oblique view, a wrong height and an altered frame can give the same map.
    if is_plausible(fit := problem.fit_camera(specified_prior)):
        resized_fit = problem.fit_camera(specified_prior, is_resized=True)
        return _widen_centre_errors(fit, resized_fit.centre_mm)
    free_height_fit = problem.fit_camera(problem.wide_centre_prior)
    if not is_plausible(free_height_fit):
        for is_cropped, is_resized in _ALTERED_FRAME_MODELS:
            fit = problem.fit_camera(specified_prior, None, is_cropped, is_resized)
            if is_plausible(fit):
                return fit
    raise _build_height_error(height, free_height_fit, problem.field_diagonal_mm)


def add_camera_centre(camera: PlaneMap, height: HeightEstimate, strain_sigma: float) -> PlaneMap:
    """Returns the map with its camera centre, or raises InputError if `height` contradicts it."""
    fit = _select_pinhole_model(camera, height, strain_sigma)
    return dataclasses.replace(
        camera,
        camera_centre_mm=fit.centre_mm,
        centre_covariance_factor_mm=fit.centre_covariance_factor_mm,
    )
