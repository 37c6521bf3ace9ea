"""Motion of a flat board between two cameras' exposures, which shifts one map against the other."""

import dataclasses

import numpy as np

from metrology_core.errors import InputError
from planar_jax.metric_map import projection
from planar_jax.metric_map.fitting import Fit, refit_with_prior
from planar_jax.metric_map.priors import MIN_EVIDENCE_DIFFERENCE, maximise_evidence
from planar_jax.plane_map import PlaneMap, make_grid

_FREE_MOTION_SIGMA = 0.05  # of the board's radius
# Between one camera and the others. Paper that is uneven by 0.2 mm gives this much parallax on a
# board of 80 mm, between cameras 40 degrees apart.
_MAX_DISAGREEMENT = 0.005  # of the board's radius
_MIN_DISAGREEMENT_SIGMAS = 5.0  # of a point's noise


def solve_flat_board_motion(fit: Fit) -> Fit:
    """Returns the fit, with the flat board free to move if the tilted boards show that it did.

    Otherwise, its motion would appear as one common motion of all tilted boards.
    """
    problem = fit.problem
    if not problem.is_tilted.any() or not (problem.is_repeated_view & ~problem.is_tilted).any():
        return fit
    prior = dataclasses.replace(fit.prior, flat_motion_sigma=_FREE_MOTION_SIGMA)
    prior, posterior = maximise_evidence(prior, problem, fit.normal_equations)
    gain = fit.posterior.compute_negative_log_evidence() - posterior.compute_negative_log_evidence()
    return refit_with_prior(fit, prior) if gain > MIN_EVIDENCE_DIFFERENCE else fit


def _get_flat_parallaxes(fit: Fit) -> np.ndarray:
    """Returns [photo, 3] shifts in board radii and rotations in radians; 0 for tilted boards."""
    indices = fit.problem.layout.out_of_plane[:, projection.PARALLAX]
    return fit.parameters[indices] * ~fit.problem.is_tilted[:, None]


def check_board_motion(fit: Fit, pitch_mm: float) -> None:
    """Raises InputError if a flat board moved between two cameras' photos of one position."""
    problem = fit.problem
    parallaxes = _get_flat_parallaxes(fit)
    differences = parallaxes - parallaxes[problem.first_view_indices]
    disagreements = np.linalg.norm(differences, axis=1) * problem.board_radii
    noise = fit.prior.noise_px / problem.pitch_px
    limits = np.maximum(_MAX_DISAGREEMENT * problem.board_radii, _MIN_DISAGREEMENT_SIGMAS * noise)
    index = (disagreements / limits).argmax()
    if disagreements[index] > limits[index]:
        photo = problem.photos[index]
        reference = problem.photos[problem.first_view_indices[index]]
        raise InputError(
            photo.name,
            f"cameras {reference.camera} and {photo.camera} disagree by "
            f"{disagreements[index] * pitch_mm:.2g} mm about where the board lay, compared with "
            "the other positions: it moved between their exposures, or a camera did",
            "Let the board rest until every camera has taken its photo",
        )


def add_registration_errors(maps: list[PlaneMap], fit: Fit, pitch_mm: float) -> list[PlaneMap]:
    """Returns the maps with three more components each, for a rigid motion of the whole map.

    The fit averages over the positions, but the board may have moved the same way in most of them.
    The largest disagreement therefore bounds the error, however many positions there are.
    """
    problem = fit.problem
    parallaxes = _get_flat_parallaxes(fit)
    if not parallaxes.any():
        return maps
    shifts_mm = np.linalg.norm(parallaxes[:, :2], axis=1) * problem.board_radii * pitch_mm
    results = []
    for index, camera in enumerate(maps):
        photo_mask = problem.photo_cameras == index
        shift_mm = shifts_mm[photo_mask].max()
        rotation = np.abs(parallaxes[photo_mask, 2]).max()
        shape = camera.covariance_factor_mm.shape
        points_mm = camera.unproject_pixels(make_grid(camera.low_px, camera.high_px, shape))
        point_indices = problem.camera_point_indices[index]
        points_mm -= fit.linearisation.plane_points[point_indices].mean(axis=0) * pitch_mm
        factor_mm = np.zeros((*shape[:3], len(maps), 3), np.float32)
        factor_mm[..., index, :2] = shift_mm * np.eye(2)
        factor_mm[..., index, 2] = rotation * points_mm[..., ::-1] * [-1, 1]
        factor_mm = np.concatenate(
            [camera.covariance_factor_mm, factor_mm.reshape(*shape[:3], -1)], axis=-1
        )
        results.append(dataclasses.replace(camera, covariance_factor_mm=factor_mm))
    return results
