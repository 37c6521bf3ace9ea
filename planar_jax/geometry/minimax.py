"""Linear fits that extreme points determine, with first-order propagation of errors."""

import numpy as np


def solve_minimax(
    deviations: np.ndarray, jacobian: np.ndarray, max_step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Minimises the maximum of `deviations[:, 0] - jacobian @ step`.

    Args:
        deviations: [row, column]; column 0 has the values, and the others their error components.
        jacobian: [row, parameter].
        max_step: The bound on each parameter of the step.

    Returns:
        The [column] maximum and the [parameter, column] step, each with its error components.
    """
    # A parameter with no effect would drift to its bound.
    _, singular_values, directions = np.linalg.svd(jacobian, full_matrices=False)
    basis = directions[singular_values > 1e-6 * np.sqrt(len(jacobian))].T
    if not basis.size:
        step = np.zeros((jacobian.shape[1], deviations.shape[1]))
        return deviations[deviations[:, 0].argmax()], step

    import scipy.optimize  # slow to import, and most plans never need it

    design = np.column_stack([jacobian @ basis, np.ones(len(jacobian))])
    result = scipy.optimize.linprog(
        np.eye(design.shape[1])[-1],
        -design,
        -deviations[:, 0],
        bounds=[*[(-max_step, max_step)] * basis.shape[1], (None, None)],
    )
    # To first order, only the rows in contact move the solution.
    contact_mask = result.ineqlin.marginals < -1e-9
    solution = np.linalg.pinv(design[contact_mask]) @ deviations[contact_mask]
    solution[:, 0] = result.x
    return solution[-1], basis @ solution[:-1]


def solve_constrained_least_squares(deviations: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """Returns the [parameter, column] least-squares step with `jacobian @ step >= deviations`.

    The arguments are those of `solve_minimax`. Lawson and Hanson's least distance programming
    finds the rows in contact.
    """
    import scipy.optimize

    basis, triangle = np.linalg.qr(jacobian)
    projection = basis.T @ deviations
    residuals = deviations - basis @ projection
    system = np.vstack([basis.T, residuals[:, 0]])
    contact_mask = scipy.optimize.nnls(system, np.eye(len(system))[-1])[0] > 0
    correction = np.linalg.pinv(basis[contact_mask]) @ residuals[contact_mask]
    return np.linalg.solve(triangle, projection + correction)
