"""Detects drift by comparing a new photo of the board with the calibrated board."""

import dataclasses

import numpy as np

from metrology_core.errors import InputError
from metrology_core.measurement import verdicts
from planar_jax.boards.patterns import BoardObservation, GridPoints
from planar_jax.calibration.distances import Calibration, EdgeBias, ReferenceBoard
from planar_jax.geometry.complex_points import convert_to_complex, dot
from planar_jax.plane_map import PlaneMap

DEFAULT_TOLERANCE = 1e-3
ADVICE_BY_VERDICT = {
    verdicts.PASS: "The rig has not drifted.",
    verdicts.FAIL: "The rig has drifted, or the board does not lie as it did. Calibrate again.",
    verdicts.CANNOT_TELL: "Cannot tell. Photograph all of the board in the middle of the field.",
}
EDGE_ADVICE = (
    "The edges have shifted, so gamma, exposure or focus has changed. Restore the camera's "
    "settings, or calibrate again."
)
BACKLIT_BIAS_FACTOR = 1.5  # gamma shifts a backlit edge further than a printed one
_MAX_EDGE_SHIFT_CHANGE = 0.15  # of the blur; gamma 2.2 gives about 0.45
_MIN_POINTS = 12
_MIN_SPAN = 3  # rows and columns


@dataclasses.dataclass(frozen=True)
class Drift:
    """The measured board's errors, as fractions of length.

    Attributes:
        scale: The scale error; positive if the camera has moved nearer.
        scale_sigma: The standard deviation of `scale`.
        shape: The RMS deviation from the true shape, as caused by a tilt of the camera.
        shape_noise: The expected RMS of `shape` from the calibration's errors alone.
        edge_shift: The change of the edges' offset, as a fraction of the blur; None if unknown.
    """

    scale: float
    scale_sigma: float
    shape: float
    shape_noise: float
    edge_shift: float | None = None

    @property
    def edge_verdict(self) -> str:
        """The verdict on the camera's gamma and exposure, or "" if the board cannot show them."""
        if self.edge_shift is None:
            return ""
        return verdicts.compute_verdict(abs(self.edge_shift), 0, upper=_MAX_EDGE_SHIFT_CHANGE)

    def compute_verdicts(self, tolerance: float = DEFAULT_TOLERANCE) -> tuple[str, str]:
        """Returns the verdicts on scale and on shape. A shape passes if noise can explain it."""
        max_shape_error = tolerance / 2 + 2.5 * self.shape_noise
        return (
            verdicts.compute_verdict(self.scale, self.scale_sigma, -tolerance, tolerance),
            verdicts.compute_verdict(self.shape, 0, upper=max_shape_error),
        )


def _measure_drift(camera: PlaneMap, grid: GridPoints, reference: ReferenceBoard) -> Drift:
    expected = convert_to_complex(grid.indices @ reference.axes_mm)
    expected = expected - expected.mean()
    observed = convert_to_complex(camera.unproject_pixels(grid.pixels))
    observed = observed - observed.mean()
    similarity = np.vdot(expected, observed) / np.vdot(expected, expected)
    second_moment = np.vdot(expected, expected).real
    rotated = expected * np.sign(similarity)

    # Only terms up to second order count as drift; the remainder is print error and noise.
    similarity_terms = [np.ones_like(expected), rotated]
    shape_terms = [expected.conj(), expected**2, np.abs(expected) ** 2, expected.conj() ** 2]
    basis = np.linalg.qr(np.column_stack([*similarity_terms, *shape_terms]))[0]
    coefficients = basis.conj().T @ observed
    residual_dof = 2 * (len(observed) - len(coefficients))
    noise_variance = np.sum(np.abs(observed - basis @ coefficients) ** 2) / residual_dof

    errors_x, errors_y = (
        camera.compute_error_components_mm(grid.pixels, np.tile(axis, (len(grid), 1)))
        for axis in np.eye(2)
    )
    map_errors = errors_x + 1j * errors_y
    scale_errors = dot(map_errors, rotated[:, None]).sum(axis=0) / second_moment
    shape_errors = basis[:, 2:].conj().T @ map_errors
    shape_squares = np.sum(np.abs(shape_errors) ** 2) + 2 * len(shape_terms) * noise_variance
    return Drift(
        scale=float(abs(similarity) - 1),
        scale_sigma=float(np.sqrt(np.sum(scale_errors**2) + noise_variance / second_moment)),
        shape=float(np.linalg.norm(coefficients[2:]) / np.sqrt(second_moment)),
        shape_noise=float(np.sqrt(shape_squares / second_moment + 2 * reference.strain_sigma**2)),
    )


def _compute_edge_shift_change(calibration: Calibration, photo: BoardObservation) -> float | None:
    expected_radius = get_reference_board(calibration).dot_radius
    if photo.dot_size and expected_radius is not None:
        return (photo.dot_size.radius - expected_radius) / photo.dot_size.blur
    if photo.edge_shift is None:
        return None
    expected = get_reference_board(calibration).edge_shift
    if expected is not None:
        return photo.edge_shift - expected
    bias = calibration.edge_bias
    if bias.blur_fraction == EdgeBias().blur_fraction:
        return None
    # The calibration holds only the size of its board's shift.
    max_shift = bias.blur_fraction / BACKLIT_BIAS_FACTOR
    return photo.edge_shift - float(np.clip(photo.edge_shift, -max_shift, max_shift))


def get_reference_board(calibration: Calibration) -> ReferenceBoard:
    """Returns the calibration's board, or raises InputError if it has none."""
    if calibration.reference_board is None:
        reason = "drift cannot be checked, as the calibration was made without a board"
        raise InputError("calibration", reason, "Gauge a master part instead")
    return calibration.reference_board


def check(calibration: Calibration, photo: BoardObservation, camera: str = "") -> Drift:
    """Returns the drift shown by a photo of the calibration board, anywhere in the valid region."""
    reference = get_reference_board(calibration)
    if not photo.grid:
        raise InputError(photo.name, photo.note, "Photograph the board again")
    if photo.image_size and calibration.get_camera(camera).image_size:
        calibration.check_size(photo.image_size, photo.name, camera)
    board_face_map = calibration.raised(reference.thickness_mm).get_camera(camera)
    grid = photo.grid[board_face_map.is_in_valid_region(photo.grid.pixels)]
    if len(grid) < _MIN_POINTS or min(grid.span) < _MIN_SPAN:
        reason = (
            f"{len(grid)} of the board's points are in the calibrated area, and the minimum is "
            f"{_MIN_POINTS}, spanning {_MIN_SPAN} rows and columns"
        )
        raise InputError(photo.name, reason, "Lay the board in the centre of that area")
    # The board's orientation may be ambiguous, and its stretch rotates with it.
    quarter_turns = (0, 1) if 1 in grid.ambiguous_rotations else (0,)
    drifts = [
        _measure_drift(board_face_map, grid.rotate_indices(count), reference)
        for count in quarter_turns
    ]
    best_drift = min(drifts, key=lambda drift: drift.shape)
    edge_shift = _compute_edge_shift_change(calibration, photo)
    return dataclasses.replace(best_drift, edge_shift=edge_shift)
