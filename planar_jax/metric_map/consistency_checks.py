"""Checks that the photos of a fit agree on the plane and on the board's orientation."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from metrology_core.errors import InputError
from planar_jax.boards.patterns import BoardObservation
from planar_jax.boards.scale import Scale
from planar_jax.geometry.complex_points import convert_to_complex
from planar_jax.metric_map import projection
from planar_jax.metric_map.fitting import Fit
from planar_jax.metric_map.priors import MIN_EVIDENCE_DIFFERENCE, maximise_evidence

# Limits on a board's scale, two strains and two perspective terms. A lift of 1 mm at 1 m is 0.1% of
# scale. A tilt of 1 degree is 0.3% of strain for a camera inclined by 20 degrees, and 0.1% of
# perspective for a board whose width is a fifth of its distance.
_MAX_OUT_OF_PLANE_TERMS = np.array([5e-4, 12e-4, 12e-4, 4e-4, 4e-4])
_FREE_STRAIN_SIGMA = 0.1
_MIN_STRETCH_LIMIT = 0.002  # for a board whose pitches are both stated as nearly exact
_MAX_SHEAR = 0.0075
_MAX_PARALLAX = 0.3  # of the board's radius
_MIN_INLIER_FRACTION = 0.75
_MIN_DETECTABLE_STRETCH = 3e-4
_MAX_RELATIVE_CENTRE_SIGMA = 0.03  # of the camera centre, as a fraction of its height
_MIN_TILT = np.tan(np.radians(5) / 2)
_MAX_LISTED_PHOTOS = 4


def check_board_positions(fit: Fit) -> None:
    """Raises InputError if the cameras' photos of one position show different board poses."""
    problem = fit.problem
    parallax_terms = fit.parameters[problem.layout.out_of_plane[:, projection.PARALLAX]]
    parallaxes = np.linalg.norm(parallax_terms, axis=1)
    has_diverged = not fit.prior.noise_px < _MAX_PARALLAX * problem.pitch_px
    if len(problem.camera_names) > 1 and (has_diverged or parallaxes.max() > _MAX_PARALLAX):
        raise InputError(
            problem.photos[parallaxes.argmax()].name,
            "the cameras disagree about where the board lay: it was moved, tilted or lifted",
            "Lay it flat, photograph each position with all cameras, and name those files "
            "alike. Check that no camera mirrors its frames",
        )


def build_scatter_error(photos: Sequence[BoardObservation]) -> InputError:
    """Returns the error for points that no smooth map fits."""
    return InputError(
        photos[0].name + (" and the others" if len(photos) > 1 else ""),
        "the detected points scatter too much for any smooth map",
        "Use sharp photos of one flat board, with the camera fixed",
    )


def check_residuals(fit: Fit, max_noise_pitches: float) -> None:
    """Raises InputError if the noise exceeds `max_noise_pitches`, or outliers are too many."""
    is_smooth = fit.prior.noise_px < max_noise_pitches * fit.problem.pitch_px
    if not is_smooth or fit.inlier_mask.mean() < _MIN_INLIER_FRACTION:
        raise build_scatter_error(fit.problem.photos)


def check_coplanarity(fit: Fit) -> None:
    """Raises InputError if a nominally flat board was lifted or tilted between photos."""
    problem = fit.problem
    indices = problem.layout.out_of_plane[:, : projection.PARALLAX.start]
    terms = np.abs(fit.parameters[indices])
    terms[problem.is_tilted] = 0
    if 0 < problem.is_isolated.mean() < 1:
        # An isolated board's terms are barely determined, and the evidence below may come from the
        # other boards, so only their significant part counts.
        prior_sigmas = fit.prior.compute_sigmas(problem)[indices]
        sigmas = prior_sigmas * np.sqrt(1 - fit.posterior.effective_dof[indices])
        terms = np.maximum(terms - 2 * sigmas * problem.is_isolated[:, None], 0)
    # The fitted plane is a mean over the boards, so it absorbs 1/n of each board's deviation.
    terms *= problem.flat_position_count / max(problem.flat_position_count - 1, 1)
    deviations = np.linalg.norm(terms / _MAX_OUT_OF_PLANE_TERMS, axis=1)
    if deviations.max() < 1:
        return
    coplanar_prior = dataclasses.replace(fit.prior, out_of_plane_sigmas=())
    coplanar_posterior = coplanar_prior.compute_posterior(problem, fit.normal_equations)
    coplanar_cost = coplanar_posterior.compute_negative_log_evidence()
    if coplanar_cost - fit.posterior.compute_negative_log_evidence() < MIN_EVIDENCE_DIFFERENCE:
        return
    names = [
        problem.photos[index].name
        for index in np.argsort(-deviations)
        if deviations[index] > 0.5 * deviations.max()
    ]
    location = ", ".join(names[:_MAX_LISTED_PHOTOS])
    if len(names) > _MAX_LISTED_PHOTOS:
        location += f" and {len(names) - _MAX_LISTED_PHOTOS} more"
    if np.median(deviations) > 0.2 * deviations.max():
        alternative = "Or name one such photo with --plane"
    else:
        alternative = "Or leave out the photos named here"
    raise InputError(
        location,
        "the board was tilted or lifted, so the photos disagree about the plane (by up to "
        f"{np.linalg.norm(terms, axis=1).max():.2%} of the board's size)",
        "Lay it flat on the measuring plane and only slide and turn it, with the camera and its "
        f"focus fixed. {alternative}",
    )


def check_board_shape(fit: Fit, scale: Scale) -> None:
    """Raises InputError if the photos contradict the ratio of the pitches, or their right angle.

    The stated pitch is then not that of this board, so its mean cannot be trusted either.
    """
    indices = fit.problem.layout.board_strain
    limits = max(3 * scale.strain_sigmas[0], _MIN_STRETCH_LIMIT), _MAX_SHEAR
    prior = dataclasses.replace(fit.prior, strain_sigmas=(_FREE_STRAIN_SIGMA,) * 2)
    posterior = prior.compute_posterior(fit.problem, fit.normal_equations)
    if (np.abs(posterior.mean[indices]) < limits).all():
        return
    _, posterior = maximise_evidence(prior, fit.problem, fit.normal_equations)
    sigmas = np.linalg.norm(posterior.covariance_factor[indices], axis=1)
    if (np.abs(posterior.mean[indices]) - 4 * sigmas < limits).all():
        return
    stretch, shear = posterior.mean[indices]
    axes = scale.pitches_mm[:, None] * [[1 + stretch, shear], [shear, 1 - stretch]]
    axis_ratio = np.divide(*convert_to_complex(axes))
    reason = (
        f"the photos show the pitches in a ratio of {abs(axis_ratio):.3f} to 1, at an angle of "
        f"about {abs(np.angle(axis_ratio, deg=True)):.1f} degrees, and the stated ratio is "
        f"{np.divide(*scale.pitches_mm):.3f}"
    )
    hint = "Use a rectangular grid and give its pitches as X,Y, with X along the side stated first"
    raise InputError("--corners" if scale.corners_mm else "--pitch_mm", reason, hint)


def check_camera_centre(fit: Fit) -> None:
    """Raises InputError if there are tilted photos that do not determine a camera's centre."""
    problem = fit.problem
    if not problem.is_tilted.any():
        return
    tilt_indices = problem.layout.tilted_poses[:, projection.TILT]
    is_steep = np.linalg.norm(fit.parameters[tilt_indices], axis=1) > _MIN_TILT
    for camera_index, centre_indices in enumerate(problem.layout.camera_centre):
        inverse_height = fit.parameters[centre_indices[2]]
        sigmas = np.linalg.norm(fit.posterior.covariance_factor[centre_indices], axis=1)
        is_determined = (
            inverse_height > 0
            and (sigmas * [inverse_height, inverse_height, 1 / inverse_height]).max()
            < _MAX_RELATIVE_CENTRE_SIGMA
        )
        photo_mask = problem.is_tilted & (problem.photo_cameras == camera_index)
        if not is_determined or np.sum(is_steep & photo_mask) < 2:
            raise InputError(
                problem.photos[photo_mask.argmax()].name + " and the others",
                "the boards' tilts are too small or too similar to determine the camera's position",
                "Add photos with the board tilted by 20 to 40 degrees to the left, the right, the "
                "front and the back. A telecentric lens needs no --plane",
            )


def detect_quarter_turns(fit: Fit, specified_stretch: float) -> np.ndarray:
    """Returns [photo] whether each is numbered a quarter turn from the others.

    A quarter turn changes the sign of the printer's stretch.

    Args:
        fit: A fit with out-of-plane terms, in which each board has a separate strain.
        specified_stretch: The stretch that the nominal points already include.
    """
    problem = fit.problem
    is_ambiguous = np.array([photo.has_quarter_turn_ambiguity for photo in problem.photos])
    photo_strains = fit.parameters[problem.layout.out_of_plane[:, projection.STRAIN]]
    board_strain = fit.parameters[problem.layout.board_strain]
    strains = convert_to_complex(photo_strains + board_strain) + specified_stretch
    # The map may have a strain too, which is fixed to the plane and not to the board.
    plane_phases = np.exp(-2j * problem.get_board_rotations(fit.parameters))

    def fit_strains(signs: np.ndarray) -> tuple[float, complex, complex]:
        """Returns the residual sum of squares, the board's stretch and the plane's strain."""
        design_matrix = np.column_stack([signs, plane_phases])
        solution = np.linalg.lstsq(design_matrix, strains, rcond=0.05)[0]
        residuals = strains - design_matrix @ solution
        return float(np.square(np.abs(residuals)).sum()), solution[0], solution[1]

    best_signs = np.ones(len(strains))
    best_cost = fit_strains(best_signs)[0] / 4  # a quarter turn must explain most of the variance
    stride = max(len(strains) // 8, 1)
    for seed_index in np.argsort(-np.abs(strains - strains[0]))[::stride]:
        mean = (strains[0] + strains[seed_index]) / 2
        half_difference = (strains[0] - strains[seed_index]) / 2
        initial_estimates = ((half_difference, mean / plane_phases[0]), (strains[seed_index], 0))
        for stretch, plane_strain in initial_estimates:
            for _ in range(5):
                alignments = ((strains - plane_strain * plane_phases) * np.conj(stretch)).real
                signs = np.where(alignments < 0, -1, 1)
                signs = np.where(is_ambiguous, signs * signs[np.argmin(is_ambiguous)], 1)
                cost, stretch, plane_strain = fit_strains(signs)
            if cost < best_cost and abs(stretch) > _MIN_DETECTABLE_STRETCH:
                best_signs = signs
                best_cost = cost
    return best_signs < 0
