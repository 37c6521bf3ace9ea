"""Approximate 3D poses of a board in one camera's photos, by OpenCV's calibration."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.spatial.transform import RigidTransform, Rotation

from metrology_core.errors import InputError
from planar_jax.boards.patterns import BoardObservation, get_grid_points

_MAX_VIEWS = 20  # the run time of `calibrateCamera` is cubic in the number of views
_LENS_FLAGS = cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_K3
# A free aspect ratio is poorly determined by few views, so it must reduce the residual this much.
_MAX_FREE_ASPECT_RESIDUAL_RATIO = 0.5


def estimate_board_poses(
    photos: Sequence[BoardObservation], board_points: Sequence[np.ndarray]
) -> RigidTransform:
    """Returns the [photo] camera-from-board transforms, in the unit of `board_points`.

    Args:
        photos: One camera's observations, all with points, at several tilts.
        board_points: Each photo's [point, 2] coordinates on the board.
    """
    object_points = [np.insert(xy, 2, 0, axis=1).astype(np.float32) for xy in board_points]
    image_points = [grid.pixels.astype(np.float32) for grid in get_grid_points(photos)]
    width, height = photos[0].image_size or np.concatenate(image_points).max(axis=0) + 1
    stride = math.ceil(len(photos) / _MAX_VIEWS)
    views = object_points[::stride], image_points[::stride], (int(width), int(height))
    try:
        square_fit, free_fit = (
            cv2.calibrateCamera(*views, np.eye(3), np.zeros(5), flags=_LENS_FLAGS | aspect_flag)
            for aspect_flag in (cv2.CALIB_FIX_ASPECT_RATIO, 0)
        )
        is_non_square = free_fit[0] < _MAX_FREE_ASPECT_RESIDUAL_RATIO * square_fit[0]
        _, camera_matrix, distortion, _, _ = free_fit if is_non_square else square_fit
        poses = np.array(
            [
                cv2.solvePnP(*correspondences, camera_matrix, distortion)[1:]
                for correspondences in zip(object_points, image_points, strict=True)
            ]
        )
        rotations = Rotation.from_rotvec(poses[:, 0, :, 0])
        return RigidTransform.from_components(poses[:, 1, :, 0], rotations)
    except (cv2.error, ValueError) as error:
        reason = "OpenCV finds no camera model that fits the detected points"
        hint = "Use sharp photos of one flat board, tilted by 20 to 40 degrees in several ways"
        raise InputError(f"{photos[0].name} and the others", reason, hint) from error
