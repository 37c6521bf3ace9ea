"""Applies the camera's height and the board's thickness to a calibration."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from metrology_core.errors import InputError
from planar_jax.boards.patterns import BoardObservation, group_by_camera
from planar_jax.calibration import drift
from planar_jax.calibration.camera_centre import HeightEstimate, add_camera_centre
from planar_jax.calibration.distances import Calibration
from planar_jax.plane_map import PlaneMap

_RELATIVE_HEIGHT_SIGMA = 0.03  # a tape measure cannot locate the entrance pupil inside the lens
_RELATIVE_SPACER_SIGMA = 0.005
_MAX_RELATIVE_SCALE_SIGMA = 0.1  # of a raised board's scale change
_MAX_HEIGHT_MM = 1e6
_MIN_HEIGHT_TO_THICKNESS = 3


def _estimate_height_from_raised_board(
    calibration: Calibration, photo: BoardObservation, spacer_mm: float
) -> HeightEstimate:
    """Returns the camera's height above the calibrated plane, from a raised board's scale."""
    change = drift.check(calibration, photo)
    if not change.scale > change.scale_sigma / _MAX_RELATIVE_SCALE_SIGMA:
        reason = f"the board is {change.scale:+.3%} larger, which does not show the camera's height"
        raise InputError(photo.name, reason, "Raise the board by about a tenth of that height")
    height_mm = spacer_mm * (1 + change.scale) / change.scale
    relative_sigma = float(np.hypot(change.scale_sigma / change.scale, _RELATIVE_SPACER_SIGMA))
    return HeightEstimate(height_mm, height_mm * relative_sigma)


def _separate_centre_errors(cameras: Sequence[PlaneMap]) -> tuple[PlaneMap, ...]:
    """Returns the cameras, with separate components for their independently estimated centres."""
    factor_mm = scipy.linalg.block_diag(*(camera.centre_covariance_factor_mm for camera in cameras))
    return tuple(
        dataclasses.replace(camera, centre_covariance_factor_mm=rows)
        for camera, rows in zip(cameras, np.split(factor_mm, len(cameras)), strict=True)
    )


@dataclasses.dataclass(frozen=True)
class Heights:
    """Specified heights above the surface that parts lie on.

    Attributes:
        camera_mm: The height of the lens: one value for all cameras, or one per camera.
        board_mm: The height of the board's printed face.
        raised: Instead of `camera_mm`, a photo of the board on a spacer, and its height in mm.
    """

    camera_mm: Sequence[float] = ()
    board_mm: float = 0.0
    raised: tuple[BoardObservation, float] | None = None

    def check_inputs(self, photos: Sequence[BoardObservation], model: str) -> None:
        """Raises InputError before the slow fit, if the heights could not be applied after it."""
        camera_count = len(group_by_camera(photos))
        is_specified = {
            "--plane": any(photo.is_tilted for photo in photos),
            "--camera_height_mm": bool(self.camera_mm),
            "--raised": bool(self.raised),
        }
        specified_flags = [flag for flag in is_specified if is_specified[flag]]
        all_flags = "--plane, --camera_height_mm or --raised"
        if len(specified_flags) > 1:
            reason = "the camera's position is given twice"
            raise InputError(" and ".join(specified_flags), reason, f"Give one of {all_flags}")
        if self.board_mm and (not specified_flags or model != "map"):
            reason = f"{self.board_mm:g} needs the camera's position and the default model"
            raise InputError("--board_thickness_mm", reason, f"Add {all_flags}")

        flag = "--raised" if self.raised else "--camera_height_mm"
        heights_mm = [self.raised[1]] if self.raised else self.camera_mm
        if len(self.camera_mm) not in (0, 1, camera_count) or (self.raised and camera_count > 1):
            reason = f"the height count is {len(heights_mm)}, and there are {camera_count} cameras"
            raise InputError(flag, reason, "Give --camera_height_mm for each camera")
        for height_mm in heights_mm:
            if not 0 < height_mm < _MAX_HEIGHT_MM:
                reason = f"{height_mm:g} is not above 0 and below {_MAX_HEIGHT_MM:,.0f}"
                raise InputError(flag, reason, "Give the height in millimetres")
        if not self.board_mm >= 0:
            reason = f"{self.board_mm:g} is not 0 or more"
            raise InputError("--board_thickness_mm", reason, "Give the thickness in millimetres")
        for height_mm in self.camera_mm:
            if height_mm < _MIN_HEIGHT_TO_THICKNESS * self.board_mm:
                reason = (
                    f"{height_mm:g} is under {_MIN_HEIGHT_TO_THICKNESS} times "
                    f"--board_thickness_mm={self.board_mm:g}"
                )
                raise InputError(flag, reason, "Check both values")

    def _estimate_camera_heights(self, calibration: Calibration) -> list[HeightEstimate]:
        """Returns heights above the board's face: none, one for all cameras, or one per camera."""
        if self.raised:
            return [_estimate_height_from_raised_board(calibration, *self.raised)]
        return [
            HeightEstimate(height_mm - self.board_mm, _RELATIVE_HEIGHT_SIGMA * height_mm)
            for height_mm in self.camera_mm
        ]

    def apply_to_calibration(self, calibration: Calibration) -> Calibration:
        """Returns the calibration of the surface under the board, with its camera centres."""
        reference = calibration.reference_board
        assert reference
        cameras = calibration.cameras
        if heights := self._estimate_camera_heights(calibration):
            cameras = _separate_centre_errors(
                [
                    add_camera_centre(camera, heights[index % len(heights)], reference.strain_sigma)
                    for index, camera in enumerate(cameras)
                ]
            )
        reference = dataclasses.replace(reference, thickness_mm=self.board_mm)
        calibration = dataclasses.replace(calibration, cameras=cameras, reference_board=reference)
        calibration = calibration.raised(-self.board_mm)

        description = calibration.plane_description
        if self.board_mm:
            description = f"the surface {self.board_mm:g} mm under the board's printed face"
        metadata = dict(calibration.metadata)
        for camera in calibration.cameras:
            if camera.camera_centre_mm is None or camera.centre_covariance_factor_mm is None:
                continue
            height_mm = camera.camera_centre_mm[2]
            sigma_mm = np.linalg.norm(camera.centre_covariance_factor_mm[2])
            metadata[f"Camera {camera.name}".strip()] = (
                f"{height_mm:.1f} ± {sigma_mm:.1f} mm above the measured plane"
            )
        return dataclasses.replace(calibration, plane_description=description, metadata=metadata)
