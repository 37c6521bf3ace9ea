"""Linear least squares with an independent Gaussian prior on each parameter.

The vector holds the shared parameters, followed by a small block of local parameters for each board
position. The blocks are eliminated first (Schur complement), so the cost is linear in their number.
"""

import dataclasses
import functools

import numpy as np
import scipy.linalg
import scipy.sparse

_MIN_DAMPING = 1e-12  # keeps a nearly singular system positive definite
# A shared parameter stays zero if its prior variance explains fewer noise variances than this.
_MIN_SIGNAL_TO_NOISE = 0.02
# A corner is located from its edges, and so takes on a few per cent of its neighbours' print error.
# The gauge constraints are therefore soft: they hold to 3% of the prior standard deviation.
_CONSTRAINT_PRECISION = 1 / 0.03**2


@dataclasses.dataclass(frozen=True)
class NormalEquations:
    """J'J and J'r of weighted residuals r = observed - predicted, whose Jacobian is J."""

    parameters: np.ndarray  # [parameter] the linearisation point
    shared_block: np.ndarray  # [shared, shared] of J'J
    cross_block: np.ndarray  # [shared, position * local]
    local_blocks: np.ndarray  # [position, local, local]
    gradient: np.ndarray  # [parameter] J'r
    residual_sum_of_squares: float  # r'r
    residual_count: int
    constraints: np.ndarray  # [shared, constraint] orthonormal combinations that must stay zero

    def multiply_hessian(self, vector: np.ndarray) -> np.ndarray:
        """Returns the [parameter] product of J'J and a [parameter] vector."""
        shared, local = np.split(vector, [len(self.shared_block)])
        local_products = self.local_blocks @ local.reshape(len(self.local_blocks), -1, 1)
        return np.append(
            self.shared_block @ shared + self.cross_block @ local,
            shared @ self.cross_block + local_products.ravel(),
        )


def _build_block_diagonal(blocks: np.ndarray) -> scipy.sparse.csr_array:
    indices = np.arange(len(blocks) + 1)
    return scipy.sparse.bsr_array((blocks, indices[:-1], indices)).tocsr()


class Posterior:
    """The Gaussian posterior of the parameters.

    It is computed in units of each parameter's prior standard deviation, so a prior sigma of zero
    fixes a parameter at zero.

    Attributes:
        mean: [parameter] the maximum a posteriori estimate.
        residual_sum_of_squares: Of the weighted residuals at `mean`, to first order.
        active_shared_indices: The shared parameters that are estimated.
    """

    def __init__(
        self,
        equations: NormalEquations,
        prior_sigmas: np.ndarray,
        noise_sigma: float,
        damping: float = 0,
    ) -> None:
        self._equations = equations
        self._prior_sigmas = prior_sigmas
        self._noise_sigma = noise_sigma
        shared_count = len(equations.shared_block)
        diagonal_factor = 1 + damping + _MIN_DAMPING
        scales = prior_sigmas / noise_sigma
        signal_to_noise = scales[:shared_count] ** 2 * equations.shared_block.diagonal()
        active = np.flatnonzero(signal_to_noise > _MIN_SIGNAL_TO_NOISE)
        self.active_shared_indices = active
        self._active_indices = np.append(active, np.arange(shared_count, len(prior_sigmas)))
        self._scales = scales[self._active_indices]
        shared_scales, local_scales = np.split(self._scales, [len(active)])

        block_scales = local_scales.reshape(len(equations.local_blocks), -1)
        blocks = equations.local_blocks * block_scales[:, None] * block_scales[..., None]
        blocks += np.eye(block_scales.shape[1])
        np.einsum("pii->pi", blocks)[:] *= diagonal_factor
        local_choleskys = np.linalg.cholesky(blocks)
        self._inverse_local_cholesky = _build_block_diagonal(np.linalg.inv(local_choleskys))
        cross_block = equations.cross_block[active] * shared_scales[:, None] * local_scales
        self._coupling = (self._inverse_local_cholesky @ cross_block.T).T

        self._constraints = equations.constraints[active]
        schur = equations.shared_block[active].take(active, axis=1)
        schur *= shared_scales
        schur *= shared_scales[:, None]
        constrained = np.flatnonzero(self._constraints.any(axis=1))
        schur[np.ix_(constrained, constrained)] += (
            _CONSTRAINT_PRECISION
            * self._constraints[constrained]
            @ self._constraints[constrained].T
        )
        np.fill_diagonal(schur, (schur.diagonal() + 1) * diagonal_factor)
        schur -= self._coupling @ self._coupling.T
        self._schur_cholesky = scipy.linalg.cholesky(
            schur.T, lower=True, overwrite_a=True, check_finite=False
        )
        pivots = np.append(self._schur_cholesky.diagonal(), np.einsum("pii->pi", local_choleskys))
        self._log_determinant = 2 * np.log(pivots).sum()
        self.mean, self.residual_sum_of_squares = self._solve_system()

    def _solve_system(self) -> tuple[np.ndarray, float]:
        """Returns the [parameter] mean, and the residual sum of squares there."""
        equations = self._equations
        active = self._active_indices
        shared_count = len(self.active_shared_indices)
        is_free = self._scales > 0
        mean = np.zeros_like(equations.parameters)
        mean[active[is_free]] = equations.parameters[active[is_free]]
        prior_gradient = mean[active] / np.where(is_free, self._prior_sigmas[active], 1)
        violations = prior_gradient[:shared_count] @ self._constraints
        prior_gradient[:shared_count] += _CONSTRAINT_PRECISION * self._constraints @ violations
        data_gradient = equations.gradient - equations.multiply_hessian(mean - equations.parameters)
        right_hand_side = self._scales * data_gradient[active] / self._noise_sigma - prior_gradient

        shared_rhs, local_rhs = np.split(right_hand_side, [shared_count])
        local_rhs = self._inverse_local_cholesky @ local_rhs
        shared_rhs -= self._coupling @ local_rhs
        shared_step = scipy.linalg.cho_solve(
            (self._schur_cholesky, True), shared_rhs, check_finite=False
        )
        local_step = (local_rhs - shared_step @ self._coupling) @ self._inverse_local_cholesky
        mean[active] += self._prior_sigmas[active] * np.append(shared_step, local_step)

        step = mean - equations.parameters
        change = step @ (equations.multiply_hessian(step) - 2 * equations.gradient)
        return mean, max(equations.residual_sum_of_squares + change, 0)

    @functools.cached_property
    def _inverse_schur_cholesky(self) -> np.ndarray:
        return scipy.linalg.lapack.dtrtri(self._schur_cholesky, lower=True)[0]

    def compute_negative_log_evidence(self) -> float:
        """Returns -2 log p(data | prior), up to a constant."""
        chi_squared = self.residual_sum_of_squares / self._noise_sigma**2
        data_cost = chi_squared + 2 * self._equations.residual_count * np.log(self._noise_sigma)
        prior_cost = compute_prior_cost(self.mean, self._prior_sigmas)
        return float(data_cost + prior_cost + self._log_determinant)

    @functools.cached_property
    def effective_dof(self) -> np.ndarray:
        """[parameter] from 0, if the prior alone determines the parameter, to 1, if the data do."""
        inverse_schur = self._inverse_schur_cholesky
        inverse_local = self._inverse_local_cholesky
        inverse_cross = scipy.linalg.blas.dtrmm(
            1, inverse_schur, self._coupling @ inverse_local, lower=True
        )
        local_variances = inverse_local.power(2).sum(axis=0) + np.square(inverse_cross).sum(axis=0)
        shared_variances = np.square(inverse_schur).sum(axis=0)
        shared_variances += np.square(self._constraints).sum(axis=1)
        effective_dof = np.zeros_like(self.mean)
        effective_dof[self._active_indices] = 1 - np.append(shared_variances, local_variances)
        return effective_dof.clip(0, 1)

    def compute_leverages(
        self, shared_jacobian: np.ndarray, local_jacobian: scipy.sparse.csr_array
    ) -> np.ndarray:
        """Returns the [row] diagonal of the hat matrix.

        Args:
            shared_jacobian: [row, active shared] the columns of J at `active_shared_indices`.
            local_jacobian: [row, position * local] the columns of J for the local parameters.
        """
        shared_scales, local_scales = np.split(self._scales, [len(self.active_shared_indices)])
        local = (local_jacobian * local_scales) @ self._inverse_local_cholesky.T
        shared = shared_jacobian * shared_scales - local @ self._coupling.T
        shared = scipy.linalg.blas.dtrmm(1, self._inverse_schur_cholesky, shared.T, lower=True)
        return local.power(2).sum(axis=1) + np.square(shared).sum(axis=0)

    @functools.cached_property
    def covariance_factor(self) -> np.ndarray:
        """[shared, component] F, such that F F' is the covariance of the shared parameters."""
        active = self.active_shared_indices
        factor = np.zeros((len(self._equations.shared_block), len(active)))
        factor[active] = self._prior_sigmas[active, None] * self._inverse_schur_cholesky.T
        return factor


def compute_prior_cost(parameters: np.ndarray, prior_sigmas: np.ndarray) -> float:
    """Returns the squared Mahalanobis norm of the parameters that are not fixed."""
    is_free = prior_sigmas > 0
    return float(np.square(parameters[is_free] / prior_sigmas[is_free]).sum())
