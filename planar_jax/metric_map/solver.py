"""The solver's entry points: from indexed board points to a fit that has passed every check."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from metrology_core.runtime.threads import limit_blas_threads
from planar_jax.boards.numbering import match_numbering_by_print_error
from planar_jax.boards.patterns import BoardObservation
from planar_jax.boards.scale import Scale
from planar_jax.metric_map import board_motion, consistency_checks
from planar_jax.metric_map.fitting import Fit, fit_lens, fit_map
from planar_jax.metric_map.priors import Prior
from planar_jax.metric_map.problem import Problem, assign_position_indices

_MAX_NOISE_PITCHES = 0.05
_MAX_LENS_FIT_NOISE_PITCHES = 0.5
_INITIAL_OUT_OF_PLANE_SIGMAS = (0.05,) * 4  # wide, so that each board is free to leave the plane


def _select_usable_photos(photos: Sequence[BoardObservation]) -> list[BoardObservation]:
    """Returns the photos that have points, flat ones with absolute indices first.

    The first photo defines the plane's axes, so the cameras must agree on its indices.
    """
    usable_photos = [photo for photo in photos if photo.grid]
    return sorted(
        usable_photos, key=lambda photo: (photo.is_tilted, not photo.has_absolute_indices)
    )


def _rotate_numbering(
    photos: Sequence[BoardObservation], photo_mask: np.ndarray
) -> list[BoardObservation]:
    """Returns the photos, renumbered by a quarter turn at every position in `photo_mask`."""
    positions = assign_position_indices(photos)
    rotation_mask = np.isin(positions, positions[photo_mask])
    return [
        dataclasses.replace(photo, grid=photo.grid.rotate_indices(1))
        if photo.grid and needs_rotation
        else photo
        for photo, needs_rotation in zip(photos, rotation_mask, strict=True)
    ]


@limit_blas_threads()
def solve_lens_model(photos: Sequence[BoardObservation], scale: Scale, lens_model: str) -> Fit:
    """Returns a classical fit (`homography`, `brown` or `division`) that assumes an exact board."""
    photos = _select_usable_photos(photos)
    problem = Problem(photos, scale.compute_nominal_points(photos), with_field=False)
    return fit_lens(problem, Prior(lens_model))


def _fit_lens_and_map(photos: Sequence[BoardObservation], scale: Scale) -> Fit:
    nominal_points = scale.compute_nominal_points(photos)
    prior = Prior("map", scale.strain_sigmas, out_of_plane_sigmas=_INITIAL_OUT_OF_PLANE_SIGMAS)
    try:
        lens_fit = fit_lens(Problem(photos, nominal_points, with_field=False), prior)
        consistency_checks.check_board_positions(lens_fit)
        consistency_checks.check_residuals(lens_fit, _MAX_LENS_FIT_NOISE_PITCHES)
        return fit_map(Problem(photos, nominal_points), lens_fit)
    except np.linalg.LinAlgError as error:
        raise consistency_checks.build_scatter_error(photos) from error


@limit_blas_threads()
def solve_metric_map(photos: Sequence[BoardObservation], scale: Scale) -> Fit:
    """Returns the fitted metric map. Its `problem.photos` may be reordered and renumbered.

    Raises:
        InputError: The photos disagree about the plane, or their points fit no smooth map.
    """
    photos = _select_usable_photos(photos)
    if not scale.corners_mm:
        photos = match_numbering_by_print_error(photos)
    fit = _fit_lens_and_map(photos, scale)
    consistency_checks.check_camera_centre(fit)
    if not scale.corners_mm and not fit.problem.is_tilted.any():
        is_rotated = consistency_checks.detect_quarter_turns(fit, scale.stretch)
        if is_rotated.any():
            fit = _fit_lens_and_map(_rotate_numbering(photos, is_rotated), scale)
    fit = board_motion.solve_flat_board_motion(fit)
    consistency_checks.check_board_shape(fit, scale)
    consistency_checks.check_coplanarity(fit)
    board_motion.check_board_motion(fit, scale.mean_pitch_mm)
    consistency_checks.check_residuals(fit, _MAX_NOISE_PITCHES)
    return fit
