"""Checks the ratio of the pitches of a board that is not turned between photos.

Such photos cannot separate the board's stretch from the camera's, so they are checked against a
camera with square pixels.
"""

from collections.abc import Sequence

import numpy as np

from metrology_core.errors import InputError
from planar_jax.calibration.pinhole import PinholeProblem
from planar_jax.metric_map.fitting import Fit
from planar_jax.plane_map import PlaneMap

_MIN_ROTATION_SPREAD_RAD = np.radians(3)
_FREE_STRAIN_SIGMA = 0.3
_MAX_STRAIN = 0.005  # one axis 1% longer than the other
_MIN_COST_DIFFERENCE = 16.0  # in chi-squared


def _is_board_turned(fit: Fit) -> bool:
    """Returns whether the photos show the board's stretch, which a half turn does not change."""
    phases = np.exp(2j * fit.problem.get_board_rotations(fit.parameters))
    return bool(fit.problem.is_tilted.any() or phases.std() / 2 > _MIN_ROTATION_SPREAD_RAD)


def check_pitch_ratio(fit: Fit, cameras: Sequence[PlaneMap]) -> None:
    """Raises InputError if the board is not turned, and a map needs non-square pixels."""
    if _is_board_turned(fit):
        return
    for camera in cameras:
        free_problem = PinholeProblem(camera, _FREE_STRAIN_SIGMA)
        prior = free_problem.wide_centre_prior
        free_fit = free_problem.fit_camera(prior, is_cropped=True)
        if free_fit.strain < _MAX_STRAIN:
            continue
        problem = PinholeProblem(camera, _MAX_STRAIN / 4)
        square_fit = problem.fit_camera(prior, 2 * free_fit.residual_px, is_cropped=True)
        if square_fit.cost - free_fit.cost > _MIN_COST_DIFFERENCE:
            reason = (
                f"the board appears {2 * free_fit.strain:.1%} longer in one direction than stated, "
                "and photos in one orientation cannot tell its cells from non-square pixels"
            )
            hint = "Check the pitches, or add overlapping photos turned by 45 and 90 degrees"
            raise InputError("--pitch_mm", reason, hint)
