"""Initial estimates of the homographies, the board poses and the camera centres."""

import cv2
import numpy as np
from scipy.spatial.transform import RigidTransform, Rotation

from planar_jax.boards.poses import estimate_board_poses
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy
from planar_jax.metric_map import projection
from planar_jax.metric_map.problem import Problem


def _chain_board_poses(problem: Problem) -> tuple[np.ndarray, RigidTransform]:
    """Returns [camera, 3] centres and [position] plane-from-board transforms, with z downwards.

    The first position defines the plane. Each camera is located by a position that it shares.
    """
    centres = np.zeros((len(problem.camera_names), 3))
    plane_from_boards = {0: RigidTransform.identity()}
    pending_photos = {
        camera: np.flatnonzero(problem.photo_cameras == camera) for camera in range(len(centres))
    }
    while pending_photos:
        is_located = np.isin(problem.photo_positions, list(plane_from_boards))
        is_located &= np.isin(problem.photo_cameras, list(pending_photos))
        link_photo = np.flatnonzero(is_located)[0]
        camera = problem.photo_cameras[link_photo]
        photo_indices = pending_photos.pop(camera)
        camera_from_boards = estimate_board_poses(
            [problem.photos[index] for index in photo_indices],
            [problem.photo_nominal_points[index] for index in photo_indices],
        )
        board_from_camera = camera_from_boards[photo_indices.tolist().index(link_photo)].inv()
        plane_from_camera = (
            plane_from_boards[problem.photo_positions[link_photo]] * board_from_camera
        )
        centres[camera] = plane_from_camera.translation
        for index, position in enumerate(problem.photo_positions[photo_indices]):
            plane_from_boards.setdefault(position, plane_from_camera * camera_from_boards[index])
    return centres, RigidTransform.concatenate(
        [pose for _, pose in sorted(plane_from_boards.items())]
    )


def _initialise_tilted_boards(problem: Problem) -> np.ndarray:
    """Returns [parameter] with the camera centres and all poses."""
    centres, plane_from_boards = _chain_board_poses(problem)
    board_origins = plane_from_boards.translation
    board_axes = plane_from_boards.rotation.as_matrix()
    normals = board_axes[..., 2]
    tilts = np.cross([0, 0, 1], normals) / (1 + normals[:, 2:])
    tilt_rotations = Rotation.from_quat(np.insert(tilts, 3, 1, axis=1))
    i_axes = tilt_rotations.inv().apply(board_axes[..., 0])
    in_plane_rotations = np.arctan2(i_axes[:, 1], i_axes[:, 0])

    layout = problem.layout
    tilted_indices = layout.tilted_poses[problem.is_tilted]
    tilted_positions = problem.photo_positions[problem.is_tilted]
    parameters = np.zeros(layout.parameter_count)
    parameters[layout.camera_centre] = np.column_stack([centres[:, :2], 1 / np.abs(centres[:, 2])])
    parameters[layout.poses] = np.column_stack([board_origins[:, :2], in_plane_rotations])
    parameters[tilted_indices[:, projection.DEPTH]] = board_origins[tilted_positions, 2:]
    parameters[tilted_indices[:, projection.TILT]] = tilts[tilted_positions, :2]
    return parameters


def _fit_rigid_transform(source: np.ndarray, target: np.ndarray) -> tuple[float, complex]:
    """Returns the rotation in radians and the translation from `source` to `target` (complex)."""
    rotation = np.angle(np.vdot(source - source.mean(), target))
    return rotation, (target - source * np.exp(1j * rotation)).mean()


def initialise_parameters(problem: Problem) -> np.ndarray:
    """Returns [parameter]: homographies and poses chained from the first photo; no distortion."""
    layout = problem.layout
    positions = problem.point_positions
    if problem.is_tilted.any():
        parameters = _initialise_tilted_boards(problem)
        plane_points = problem.linearise_model(parameters).plane_points
    else:
        parameters = np.zeros(layout.parameter_count)
        plane_points = np.full_like(problem.pixels, np.nan)
        plane_points[positions == 0] = problem.nominal_points[positions == 0]
    image_points = problem.normalised_pixels
    nominal_points = convert_to_complex(problem.nominal_points)

    def count_located_points(camera_index: int) -> int:
        return np.isfinite(plane_points[problem.camera_point_indices[camera_index]]).sum()

    pending_cameras = list(range(len(problem.camera_names)))
    while pending_cameras:
        camera_index = max(pending_cameras, key=count_located_points)
        pending_cameras.remove(camera_index)
        indices = problem.camera_point_indices[camera_index]
        for _ in range(2):  # the second pass fits the homography to every photo
            located = indices[np.isfinite(plane_points[indices, 0])]
            image_from_plane = cv2.findHomography(plane_points[located], image_points[located])[0]
            homography_indices = layout.lens[camera_index, projection.HOMOGRAPHY]
            parameters[homography_indices] = image_from_plane.ravel()[:8]
            plane_from_image = np.linalg.inv(image_from_plane)
            unprojected = convert_to_complex(
                cv2.perspectiveTransform(image_points[None, indices], plane_from_image)[0]
            )
            for position in np.setdiff1d(positions[indices], positions[located]):
                is_in_photo = positions[indices] == position
                rotation, translation = _fit_rigid_transform(
                    nominal_points[indices[is_in_photo]], unprojected[is_in_photo]
                )
                parameters[layout.poses[position]] = translation.real, translation.imag, rotation
                is_at_position = positions == position
                rotated = nominal_points[is_at_position] * np.exp(1j * rotation)
                plane_points[is_at_position] = convert_to_xy(rotated + translation)
    return parameters
