"""The prior standard deviation of each parameter group, and its estimation by empirical Bayes."""

import dataclasses

import numpy as np

from planar_jax.metric_map import projection
from planar_jax.metric_map.posterior import NormalEquations, Posterior
from planar_jax.metric_map.problem import Problem

_WIDE_SIGMA = 100.0  # leaves a parameter practically unconstrained
# Prior sigmas of the distortion centre's x and y, the division coefficient, k1, k2, k3, p1 and p2,
# in half-diagonals. Those of "map" are wide for any real lens, and matter only with little data.
_DISTORTION_SIGMAS_BY_LENS_MODEL = {
    "map": (0.15, 0.15, 0.5, 0.3, 0.1, 0.05, 0.01, 0.01),
    "radial": (0, 0, 0.5, 0, 0, 0, 0, 0),
    "homography": (0,) * 8,
    "brown": (_WIDE_SIGMA, _WIDE_SIGMA, 0, *(_WIDE_SIGMA,) * 5),
    "division": (_WIDE_SIGMA, _WIDE_SIGMA, _WIDE_SIGMA, 0, 0, 0, 0, 0),
}
MIN_NOISE_PX = 1e-3
_OUT_OF_PLANE_GROUPS = (
    projection.SCALE,
    projection.STRAIN,
    projection.PERSPECTIVE,
    projection.PARALLAX,
)
# Where boards do not overlap, distortion can absorb a tilt, and the evidence cannot show it. These
# minimum sigmas of the groups above allow for a tilt of about one degree.
_ISOLATED_OUT_OF_PLANE_SIGMAS = (7e-4, 1.5e-3, 1.5e-3, 0)
_MAX_FIELD_SIGMA = 0.01  # half-diagonals; a larger one would only mimic a higher cutoff frequency
_AMBIGUOUS_STRAIN_SIGMAS = (0.005, 0.002)
_MAX_ITERATIONS = 8
_EVIDENCE_TOLERANCE = 3  # in -2 log evidence
MIN_EVIDENCE_DIFFERENCE = 25.0  # likewise; it decides between two models


def _get_motion_indices(problem: Problem) -> np.ndarray:
    """Returns the [photo, 6] parameters of tilted boards' motion since their first exposure."""
    photo_mask = problem.is_tilted & problem.is_repeated_view
    return problem.layout.out_of_plane[photo_mask][:, projection.MOTION_INDICES]


@dataclasses.dataclass(frozen=True)
class Prior:
    """The hyperparameters of a fit.

    Attributes:
        lens_model: `map`, `radial`, `homography`, `brown` or `division`.
        strain_sigmas: Of the printer's stretch and shear, as fractions of length.
        noise_px: The standard deviation of a detected point's x and y.
        field_sigma_px: The RMS of the distortion that the lens model does not explain.
        cutoff_frequency: Of that distortion, in periods across the image.
        point_offset_sigma: Of a board point's print error in x and y, in pitches.
        out_of_plane_sigmas: Of a nominally flat board's scale, strain, perspective and parallax.
        warp_sigma: Of a tilted board's deflection at its radius, as a fraction of that radius.
        motion_sigma: Of a tilted board's motion between two cameras' exposures, in radians and as a
            fraction of its radius.
        flat_motion_sigma: The same for a flat board, in place of its parallax; 0 if it was at rest.
    """

    lens_model: str
    strain_sigmas: tuple[float, float] = (0, 0)
    noise_px: float = 1.0
    field_sigma_px: float = 0.0
    cutoff_frequency: float = 1.0
    point_offset_sigma: float = 0.0
    out_of_plane_sigmas: tuple[float, ...] = (0, 0, 0, 0)
    warp_sigma: float = 1e-3
    motion_sigma: float = 0.05
    flat_motion_sigma: float = 0.0

    def compute_sigmas(self, problem: Problem) -> np.ndarray:
        """Returns the [parameter] prior standard deviations; 0 fixes a parameter at zero."""
        layout = problem.layout
        sigmas = np.zeros(layout.parameter_count)
        sigmas[layout.lens] = (_WIDE_SIGMA,) * 8 + _DISTORTION_SIGMAS_BY_LENS_MODEL[self.lens_model]
        sigmas[layout.board_strain] = self.strain_sigmas
        sigmas[layout.board_point_offsets] = self.point_offset_sigma
        for domain, indices in zip(problem.domains, layout.field_coefficients, strict=True):
            unit_sigmas = domain.compute_prior_sigmas(self.cutoff_frequency)
            sigmas[indices] = self.field_sigma_px * unit_sigmas
        sigmas[layout.poses[1:]] = _WIDE_SIGMA**2  # the first position defines the plane's axes
        if problem.flat_position_count > 1:
            # With a single camera, parallax is indistinguishable from the pose.
            has_parallax = len(problem.camera_names) > 1
            groups = _OUT_OF_PLANE_GROUPS if has_parallax else _OUT_OF_PLANE_GROUPS[:-1]
            for group, sigma, min_sigma in zip(
                groups, self.out_of_plane_sigmas, _ISOLATED_OUT_OF_PLANE_SIGMAS, strict=False
            ):
                sigmas[layout.out_of_plane[~problem.is_tilted, group]] = sigma
                sigmas[layout.out_of_plane[problem.is_isolated, group]] = max(sigma, min_sigma)
        if self.flat_motion_sigma:
            is_moving = problem.is_repeated_view & ~problem.is_tilted
            sigmas[layout.out_of_plane[is_moving, projection.PARALLAX]] = self.flat_motion_sigma
        if problem.is_tilted.any():
            tilted_indices = layout.tilted_poses[problem.is_tilted]
            sigmas[layout.camera_centre] = _WIDE_SIGMA**2, _WIDE_SIGMA**2, 1
            sigmas[tilted_indices[:, projection.DEPTH]] = _WIDE_SIGMA**2
            sigmas[tilted_indices[:, projection.TILT]] = 1
            sigmas[tilted_indices[:, projection.WARP]] = self.warp_sigma
            sigmas[_get_motion_indices(problem)] = self.motion_sigma
            # The printer's stretch changes sign if a board's numbering is a quarter turn off.
            is_ambiguous = [
                photo.is_tilted and photo.has_quarter_turn_ambiguity for photo in problem.photos
            ]
            strain_indices = layout.tilted_poses[is_ambiguous, projection.TILTED_STRAIN]
            sigmas[strain_indices] = _AMBIGUOUS_STRAIN_SIGMAS
        return sigmas

    def compute_posterior(
        self, problem: Problem, equations: NormalEquations, damping: float = 0
    ) -> Posterior:
        """Returns the posterior of the linearised problem, with Levenberg-Marquardt `damping`."""
        return Posterior(equations, self.compute_sigmas(problem), self.noise_px, damping)


def _apply_mackay_update(
    prior: Prior, problem: Problem, posterior: Posterior, residual_count: int
) -> Prior:
    """Returns the prior in which each group's variance is its sum of squares per effective DOF."""
    sigmas = prior.compute_sigmas(problem)
    normalised_squares = np.square(posterior.mean / np.where(sigmas > 0, sigmas, 1))

    def update_sigma(sigma: float, indices: np.ndarray, pseudo_observation: float = 0) -> float:
        sum_of_squares = normalised_squares[indices].sum() * sigma**2 + pseudo_observation**2
        dof = posterior.effective_dof[indices].sum() + (1 if pseudo_observation else 1e-9)
        return float(np.sqrt(sum_of_squares / dof))

    layout = problem.layout
    residual_dof = max(residual_count - posterior.effective_dof.sum(), 1)
    noise_px = max(float(np.sqrt(posterior.residual_sum_of_squares / residual_dof)), MIN_NOISE_PX)
    # With few points, distortion as large as the noise is undetectable, but may still be present.
    field_sigma_px = update_sigma(prior.field_sigma_px, layout.field_coefficients, noise_px)
    flat_indices = layout.out_of_plane[~problem.is_tilted]
    # Parameters whose sigma is overridden say nothing about their group's.
    group_indices = (
        flat_indices[:, group][sigmas[flat_indices[:, group]] == sigma]
        for group, sigma in zip(_OUT_OF_PLANE_GROUPS, prior.out_of_plane_sigmas, strict=False)
    )
    warp_indices = np.unique(layout.tilted_poses[problem.is_tilted, projection.WARP])
    return dataclasses.replace(
        prior,
        noise_px=noise_px,
        field_sigma_px=min(field_sigma_px, _MAX_FIELD_SIGMA * problem.domains[0].half_diagonal_px),
        point_offset_sigma=update_sigma(prior.point_offset_sigma, layout.board_point_offsets),
        out_of_plane_sigmas=tuple(map(update_sigma, prior.out_of_plane_sigmas, group_indices)),
        warp_sigma=update_sigma(prior.warp_sigma, warp_indices),
        motion_sigma=update_sigma(prior.motion_sigma, _get_motion_indices(problem)),
    )


def maximise_evidence(
    prior: Prior, problem: Problem, equations: NormalEquations
) -> tuple[Prior, Posterior]:
    """Returns the prior of maximum evidence at `prior.cutoff_frequency`, and its posterior."""
    posterior = prior.compute_posterior(problem, equations)
    for _ in range(_MAX_ITERATIONS):
        previous_cost = posterior.compute_negative_log_evidence()
        prior = _apply_mackay_update(prior, problem, posterior, equations.residual_count)
        posterior = prior.compute_posterior(problem, equations)
        if abs(previous_cost - posterior.compute_negative_log_evidence()) < _EVIDENCE_TOLERANCE:
            break
    return prior, posterior
