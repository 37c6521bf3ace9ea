"""A board's physical dimensions, and the nominal coordinates that they give its points."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from metrology_core.errors import InputError
from planar_jax.boards.patterns import (
    ASYMMETRIC_DOTS,
    BoardObservation,
    GridPoints,
    get_grid_points,
)

# The relative standard deviations of an office printer.
_PRINTER_PITCH_SIGMA = 0.002
_PRINTER_STRETCH_SIGMA = 0.0025  # one axis 0.5% longer than the other
_PRINTER_SHEAR_SIGMA = 0.001
_ASYMMETRIC_PITCH_RATIOS = 1.9, 2.1


@dataclasses.dataclass(frozen=True)
class Scale:
    """The board's dimensions, as specified by the user.

    Attributes:
        pitch_mm: The mean of the x and y pitch, or both pitches.
        pitch_sigma_mm: The pitch's standard deviation; by default 0.2%, as for an office printer.
        corners_mm: Instead of a pitch, the measured [2] coordinates of each point (i, j).
    """

    pitch_mm: float | tuple[float, ...] | None = None
    pitch_sigma_mm: float | None = None
    corners_mm: Mapping[tuple[int, int], np.ndarray] | None = None

    def __post_init__(self) -> None:
        corners = self.corners_mm
        if corners is None and self.pitch_mm is None:
            hint = "Give the distance between points"
            raise InputError("--pitch_mm", "no pitch is specified", hint)
        pitches = np.ravel(1 if self.pitch_mm is None else self.pitch_mm)
        if len(pitches) > 2 or not ((pitches >= 1e-6) & (pitches <= 1e6)).all():
            reason = f"{self.pitch_mm} is not a valid pitch"
            raise InputError("--pitch_mm", reason, "Give a length above 0, or two as X,Y")
        if corners is not None and not (len(corners) >= 3 and self.pitches_mm.min() > 1e-6):
            reason = f"the {len(corners)} corners span no area"
            raise InputError("the measured corners", reason, "Give every corner")
        if corners and self.pitch_mm and abs(self.mean_pitch_mm / pitches.mean() - 1) > 0.05:
            reason = (
                f"the measured pitch is {self.mean_pitch_mm:.5g} mm, "
                f"and --pitch_mm is {pitches.mean():g}"
            )
            raise InputError("the measured corners", reason, "Check both")
        if not 0 <= self.relative_sigma < 0.2:
            reason = f"{self.pitch_sigma_mm} is out of range"
            raise InputError("--pitch_sigma_mm", reason, "Give 0, or a small fraction of the pitch")

    @property
    def pitches_mm(self) -> np.ndarray:
        """The [2] pitches along i and j."""
        if not self.corners_mm:
            return np.broadcast_to(np.array(self.pitch_mm, float), 2)
        indices = np.array(list(self.corners_mm))
        return GridPoints(indices, np.array(list(self.corners_mm.values()))).fit_pitches()

    @property
    def mean_pitch_mm(self) -> float:
        return float(self.pitches_mm.mean())

    @property
    def relative_sigma(self) -> float:
        """The pitch's standard deviation, as a fraction of the pitch."""
        if self.pitch_sigma_mm is None:
            return _PRINTER_PITCH_SIGMA
        return self.pitch_sigma_mm / self.mean_pitch_mm

    @property
    def stretch(self) -> float:
        """The fraction by which the specified x pitch exceeds the mean pitch."""
        return float(self.pitches_mm[0] / self.mean_pitch_mm - 1)

    @property
    def strain_sigmas(self) -> tuple[float, float]:
        """The prior standard deviations of the residual stretch and shear."""
        specified_sigma = self.relative_sigma / np.sqrt(2)
        if self.corners_mm:
            return specified_sigma, specified_sigma
        has_both_pitches = np.size(self.pitch_mm or 0) == 2
        stretch_sigma = specified_sigma if has_both_pitches else _PRINTER_STRETCH_SIGMA
        return stretch_sigma, _PRINTER_SHEAR_SIGMA

    def convert_to_index_steps(self, observations: Sequence[BoardObservation]) -> Self:
        """Returns the scale of one step of i and j, which differs only for an asymmetric grid.

        Makers state that grid's pitch in three ways, which no photo can tell apart. Both pitches
        are therefore required, since their ratio shows which is which.
        """
        board = observations[0].board
        if self.corners_mm or not board.startswith(ASYMMETRIC_DOTS):
            return self
        row_pitch_mm, dot_pitch_mm = sorted(self.pitches_mm.tolist())
        min_ratio, max_ratio = _ASYMMETRIC_PITCH_RATIOS
        if not min_ratio < dot_pitch_mm / row_pitch_mm < max_ratio:
            reason = f"the board is {board}, which needs two pitches in a ratio of about 2 to 1"
            hint = "Give the distance between the dots of one row, and between rows, such as 16,8"
            raise InputError("--pitch_mm", reason, hint)
        return dataclasses.replace(self, pitch_mm=(dot_pitch_mm / 2, row_pitch_mm))

    def _compute_points_mm(self, observation: BoardObservation) -> np.ndarray:
        grid = observation.grid
        assert grid
        if not self.corners_mm:
            return grid.indices * self.pitches_mm
        is_ambiguous = len(grid.ambiguous_rotations) > 1 and not grid.is_user_numbered
        if is_ambiguous or not grid.has_absolute_indices:
            reason = "the detected points cannot be matched to the measured corners"
            hint = "Show the whole of a board such as chessboard:9x6, or use a ChArUco board"
            raise InputError(observation.name, reason, hint)
        try:
            return np.array([self.corners_mm[i, j] for i, j in grid.indices.tolist()])
        except KeyError as missing_key:
            reason = f"corner {missing_key} is missing, which {observation.name} shows"
            hint = "Give every corner, counted from 0"
            raise InputError("the measured corners", reason, hint) from None

    def compute_nominal_points(self, observations: Sequence[BoardObservation]) -> list[np.ndarray]:
        """Returns each observation's [point, 2] centred board coordinates, in mean pitches."""
        located = [
            (observation.position, self._compute_points_mm(observation))
            for observation in observations
        ]
        # A table may be numbered in mirror image. The plane keeps the image's handedness.
        (first_grid,) = get_grid_points(observations[:1])
        if np.linalg.det(GridPoints(located[0][1], first_grid.pixels).fit_axes()) < 0:
            located = [(position, points * [1, -1]) for position, points in located]
        # Observations of one position share a pose, so they need a common origin.
        origins = {position: points.mean(axis=0) for position, points in located}
        return [(points - origins[position]) / self.mean_pitch_mm for position, points in located]
