"""Fits the map: Levenberg-Marquardt, smoothness by cross-validation, and outlier rejection."""

import dataclasses
import functools

import numpy as np

from planar_jax.metric_map.pose_initialisation import initialise_parameters
from planar_jax.metric_map.posterior import NormalEquations, Posterior, compute_prior_cost
from planar_jax.metric_map.priors import MIN_NOISE_PX, Prior, maximise_evidence
from planar_jax.metric_map.problem import Linearisation, Problem

_CUTOFF_FREQUENCIES = 0.35 * 1.5 ** np.arange(9)
_MAX_LEAVE_ONE_OUT_POINTS = 1500
_OUTLIER_THRESHOLD_SIGMAS = 6.0
_RAYLEIGH_MEDIAN = 1.18  # the median length of a 2D residual, in standard deviations
_MIN_CORRECTION_DAMPING = 1e-7
_MAX_DAMPING = 1e3
_MAX_REWEIGHTING_ITERATIONS = 6


@dataclasses.dataclass(frozen=True)
class Fit:
    """A solved problem.

    Attributes:
        problem: The observations and the parameter layout.
        prior: The estimated hyperparameters.
        weights: [point] 0 for an outlier, otherwise `prior.noise_px` divided by the point's noise.
        linearisation: The parameters, and the residuals there.
    """

    problem: Problem
    prior: Prior
    weights: np.ndarray
    linearisation: Linearisation

    @property
    def parameters(self) -> np.ndarray:
        """[parameter], indexed by `problem.layout`."""
        return self.linearisation.parameters

    @property
    def residuals_px(self) -> np.ndarray:
        """[point, 2] observed - predicted."""
        return self.linearisation.residuals_px

    @property
    def inlier_mask(self) -> np.ndarray:
        """[point]."""
        return self.weights > 0

    @functools.cached_property
    def normal_equations(self) -> NormalEquations:
        return self.problem.build_normal_equations(self.linearisation, self.weights)

    @functools.cached_property
    def posterior(self) -> Posterior:
        return self.prior.compute_posterior(self.problem, self.normal_equations)

    @property
    def strain_sigmas(self) -> np.ndarray:
        """[2] posterior standard deviations of the printer's stretch and shear."""
        strain_factor = self.posterior.covariance_factor[self.problem.layout.board_strain]
        return np.linalg.norm(strain_factor, axis=1)

    def compute_leave_one_out_residuals_px(self, posterior: Posterior) -> np.ndarray:
        """Returns the [point, 2] weighted leave-one-out residuals of a sample of the inliers."""
        inliers = np.random.default_rng(0).permutation(np.flatnonzero(self.weights))
        sample = inliers[:_MAX_LEAVE_ONE_OUT_POINTS]
        weights = self.weights[sample, None]
        shared_jacobian, local_jacobian = self.problem.extract_jacobian_rows(
            self.linearisation, sample, posterior.active_shared_indices
        )
        leverages = posterior.compute_leverages(shared_jacobian, local_jacobian).reshape(-1, 2)
        residuals_px = self.problem.extrapolate_residuals_px(self.linearisation, posterior.mean)
        return residuals_px[sample] * weights / np.maximum(1 - leverages * weights**2, 1e-6)


def _compute_cost(fit: Fit, prior_sigmas: np.ndarray) -> float:
    chi_squared = np.square(fit.residuals_px * fit.weights[:, None] / fit.prior.noise_px).sum()
    return chi_squared + compute_prior_cost(fit.parameters, prior_sigmas)


def _apply_damped_step(fit: Fit, damping: float) -> Fit:
    posterior = fit.prior.compute_posterior(fit.problem, fit.normal_equations, damping)
    return dataclasses.replace(fit, linearisation=fit.problem.linearise_model(posterior.mean))


def _minimise_cost(fit: Fit, tolerance: float, max_steps: int) -> Fit:
    """Runs Levenberg-Marquardt until a step changes the cost by under `tolerance` of its value."""
    prior_sigmas = fit.prior.compute_sigmas(fit.problem)
    cost = _compute_cost(fit, prior_sigmas)
    damping = 0.0
    for _ in range(max_steps):
        trial = _apply_damped_step(fit, damping)
        if cost < _compute_cost(trial, prior_sigmas) < np.inf:
            # Correlated distortion coefficients give the cost a narrow curved valley. Correcting a
            # step that leaves it converges much faster than taking short steps along it.
            trial = _apply_damped_step(trial, max(damping, _MIN_CORRECTION_DAMPING))
        reduction = np.nan_to_num(cost - _compute_cost(trial, prior_sigmas), nan=-np.inf)
        if reduction > 0:
            fit = trial
            cost -= reduction
        if abs(reduction) < tolerance * cost or damping > _MAX_DAMPING:
            break
        damping = damping / 10 if reduction > 0 else max(30 * damping, 1e-9)
    return fit


def _update_noise(fit: Fit) -> Fit:
    """Returns the fit with `prior.noise_px` estimated from its residuals."""
    residual_dof = max(fit.residuals_px.size - np.count_nonzero(fit.parameters), 1)
    noise_px = max(np.sqrt(np.square(fit.residuals_px).sum() / residual_dof), MIN_NOISE_PX)
    return dataclasses.replace(fit, prior=dataclasses.replace(fit.prior, noise_px=float(noise_px)))


def fit_lens(problem: Problem, prior: Prior) -> Fit:
    """Returns the least-squares fit of `prior.lens_model`, without residual distortion."""
    linearisation = problem.linearise_model(initialise_parameters(problem))
    fit = Fit(problem, prior, np.ones(len(problem.pixels)), linearisation)
    # Fit the radial model before `prior.lens_model`: under strong distortion, optimising all
    # coefficients at once converges to a local minimum.
    initial_models = () if prior.lens_model == "homography" else ("radial",)
    for lens_model in (*initial_models, prior.lens_model):
        fit = dataclasses.replace(fit, prior=dataclasses.replace(prior, lens_model=lens_model))
        fit = _update_noise(_minimise_cost(fit, tolerance=1e-3, max_steps=40))
    if prior.lens_model == "map":  # `fit_map` completes the minimisation
        return fit
    return _update_noise(_minimise_cost(fit, tolerance=1e-7, max_steps=100))


def _select_cutoff_frequency(fit: Fit) -> Prior:
    """Returns the prior of locally minimal leave-one-out error.

    The cutoff frequency sets the effective model size.
    """
    priors: dict[int, Prior] = {}
    errors: dict[int, float] = {}

    def evaluate_cutoff(index: int, initial_prior: Prior) -> float:
        if index not in errors:
            prior = dataclasses.replace(initial_prior, cutoff_frequency=_CUTOFF_FREQUENCIES[index])
            priors[index], posterior = maximise_evidence(prior, fit.problem, fit.normal_equations)
            residuals_px = fit.compute_leave_one_out_residuals_px(posterior)
            errors[index] = float(np.square(residuals_px).mean())
        return errors[index]

    best_index = int(np.abs(np.log(_CUTOFF_FREQUENCIES / fit.prior.cutoff_frequency)).argmin())
    evaluate_cutoff(best_index, fit.prior)
    for direction in (-1, 1):
        while 0 <= best_index + direction < len(_CUTOFF_FREQUENCIES):
            if evaluate_cutoff(best_index + direction, priors[best_index]) >= errors[best_index]:
                break
            best_index += direction
    return priors[best_index]


def _compute_robust_weights(fit: Fit) -> np.ndarray:
    """Returns [point] weights, inversely proportional to each group's noise; 0 for outliers."""
    problem = fit.problem
    weights = np.zeros_like(fit.weights)
    errors_px = np.linalg.norm(fit.residuals_px, axis=1)
    # A print error that is not estimated adds to the noise, so such points form separate groups.
    is_offset_fixed = problem.board_point_indices < 0
    is_tilted = problem.is_tilted[problem.point_photos]
    groups = 4 * problem.point_cameras + 2 * is_tilted + is_offset_fixed
    for group in np.unique(groups):
        group_mask = groups == group
        noise_px = max(np.median(errors_px[group_mask]) / _RAYLEIGH_MEDIAN, MIN_NOISE_PX)
        weights[group_mask] = 1 / noise_px
    weights /= weights.max()
    scores = errors_px * weights / fit.prior.noise_px
    # A gross outlier inflates its neighbours' residuals, so the largest are rejected first.
    threshold = max(_OUTLIER_THRESHOLD_SIGMAS, 0.3 * scores[fit.inlier_mask].max())
    return weights * (scores <= threshold)


def refit_with_prior(fit: Fit, prior: Prior) -> Fit:
    """Returns the minimum near `fit` under another prior."""
    tolerance = 1 / fit.problem.pixels.size
    return _minimise_cost(dataclasses.replace(fit, prior=prior), tolerance, max_steps=12)


def fit_map(problem: Problem, lens_fit: Fit) -> Fit:
    """Returns `lens_fit`, a fit of the same points, with residual distortion and print errors."""
    prior = dataclasses.replace(
        lens_fit.prior,
        field_sigma_px=lens_fit.prior.noise_px,
        cutoff_frequency=1.8,
        point_offset_sigma=lens_fit.prior.noise_px / problem.pitch_px,
    )
    coefficients = np.zeros(problem.layout.field_coefficients.size)
    parameters = np.insert(lens_fit.parameters, lens_fit.problem.layout.shared_count, coefficients)
    fit = Fit(problem, prior, lens_fit.weights, problem.linearise_model(parameters))
    for _ in range(_MAX_REWEIGHTING_ITERATIONS):
        fit = refit_with_prior(fit, _select_cutoff_frequency(fit))
        weights = _compute_robust_weights(fit)
        if np.allclose(weights, fit.weights, rtol=0.2):
            return fit
        previous_noise_px = fit.prior.noise_px
        fit = dataclasses.replace(fit, weights=weights)
        prior, _ = maximise_evidence(fit.prior, problem, fit.normal_equations)
        fit = dataclasses.replace(fit, prior=prior)
        # If the outliers barely affected the noise, the selected cutoff frequency remains valid.
        if 0.85 < prior.noise_px / previous_noise_px < 1.15:
            break
    return refit_with_prior(fit, fit.prior)
