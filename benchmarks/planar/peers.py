"""OpenCV and mrcal as planar measuring tools. This module imports nothing else from the project.

Run as a script, by a Python that has mrcal, it measures one set of inputs:

    python3 peers.py INPUTS.npz DISTANCES.npz
"""

import sys

import numpy as np

# Not a `type` statement: mrcal's Python is the system's, which may be older than the project's.
DistancesByModel = dict[str, np.ndarray]  # model name -> [pair] mm


def _measure_on_fitted_plane(rays: np.ndarray, board_points: np.ndarray) -> np.ndarray:
    """Returns [pair] distances of [pair, 2, 3] rays, on the plane fitted to [point, 3] points."""
    centroid = board_points.mean(axis=0)
    normal = np.linalg.svd(board_points - centroid, full_matrices=False)[2][2]
    endpoints = rays * (centroid @ normal / (rays @ normal))[..., None]
    return np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1)


def measure_with_opencv(
    corners_px: np.ndarray,
    board_mm: np.ndarray,
    image_size: np.ndarray,
    focal_px: float,
    pairs_px: np.ndarray,
) -> DistancesByModel:
    """Returns the distances by OpenCV's 5-term and 14-term models, with a fixed and a free board.

    Args:
        corners_px: [photo, row, column, 2] detected corners.
        board_mm: [row, column, 3] nominal corners.
        image_size: [2] width and height.
        focal_px: The initial focal length.
        pairs_px: [pair, 2, 2] the endpoints to measure.
    """
    import cv2

    image_points = list(corners_px.reshape(len(corners_px), -1, 2).astype(np.float32))
    nominal_points = board_mm.reshape(-1, 3).astype(np.float32)
    full_model = cv2.CALIB_RATIONAL_MODEL | cv2.CALIB_THIN_PRISM_MODEL | cv2.CALIB_TILTED_MODEL
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-12)
    cx, cy = image_size / 2
    distances_by_model = {}
    for term_count, model_flags in ((5, 0), (14, full_model)):
        for is_board_free in (False, True):
            flags = model_flags | cv2.CALIB_USE_INTRINSIC_GUESS
            fixed_point_index = -1
            if is_board_free:  # a valid fixed point makes OpenCV estimate the print errors too
                flags |= cv2.CALIB_DISABLE_SCHUR_COMPLEMENT
                fixed_point_index = len(board_mm[0]) - 1
            _, camera_matrix, distortion, rotations, translations, refined_points = (
                cv2.calibrateCameraRO(
                    [nominal_points] * len(image_points),
                    image_points,
                    image_size.tolist(),
                    fixed_point_index,
                    np.array([[focal_px, 0, cx], [0, focal_px, cy], [0, 0, 1]]),
                    np.zeros(term_count),
                    flags=flags,
                    criteria=criteria,
                )
            )
            points = refined_points.reshape(-1, 3) if is_board_free else nominal_points
            camera_points = [
                points @ cv2.Rodrigues(rotation)[0].T + translation.T
                for rotation, translation in zip(rotations, translations, strict=True)
            ]
            undistorted = cv2.undistortPoints(
                pairs_px.reshape(-1, 1, 2), camera_matrix, distortion, criteria=criteria
            )
            rays = np.insert(undistorted.reshape(-1, 2, 2), 2, 1, axis=-1)
            # As in the metric map, the pitch is the mean over the whole board.
            scale = np.sqrt(nominal_points.var(axis=0).sum() / points.var(axis=0).sum())
            name = f"{term_count} terms" + (", free board" if is_board_free else "")
            distances_mm = _measure_on_fitted_plane(rays, np.concatenate(camera_points))
            distances_by_model[name] = scale * distances_mm
    return distances_by_model


def measure_with_mrcal(
    corners_px: np.ndarray,
    board_mm: np.ndarray,
    image_size: np.ndarray,
    focal_px: float,
    pairs_px: np.ndarray,
) -> DistancesByModel:
    """Returns the distances by mrcal's splined model at several sizes, staged as in its command.

    The arguments are those of `measure_with_opencv`.
    """
    import mrcal

    imager_sizes = image_size[None].astype(np.int32)
    pitch_mm = float(board_mm[0, 1, 0])
    observations = np.ascontiguousarray(np.insert(corners_px, 2, 1, axis=-1))
    indices = np.array([[index, 0, -1] for index in range(len(corners_px))], np.int32)
    core_intrinsics, _, initial_poses = mrcal.seed_stereographic(
        imager_sizes, float(focal_px), indices[:, :2], observations, pitch_mm
    )

    def optimise_in_place(
        intrinsics: np.ndarray, poses: np.ndarray, lens_model: str, with_distortion: bool
    ) -> None:
        mrcal.optimize(
            intrinsics, None, poses, None, observations.copy(), indices, None, None, lens_model,
            imagersizes=imager_sizes,
            calibration_object_spacing=pitch_mm,
            do_optimize_intrinsics_core=False,
            do_optimize_intrinsics_distortions=with_distortion,
            do_optimize_calobject_warp=False,
            do_apply_outlier_rejection=False,
        )  # fmt: skip

    optimise_in_place(
        core_intrinsics, initial_poses, "LENSMODEL_STEREOGRAPHIC", with_distortion=False
    )
    fov_deg = round(1.1 * np.degrees(2 * np.arctan(image_size[0] / 2 / focal_px)))
    distances_by_model = {}
    for column_count, row_count in ((8, 7), (12, 10), (16, 13), (24, 19)):
        lens_model = (
            "LENSMODEL_SPLINED_STEREOGRAPHIC_order=3"
            f"_Nx={column_count}_Ny={row_count}_fov_x_deg={fov_deg}"
        )
        intrinsics = np.hstack([core_intrinsics, np.zeros((1, 2 * column_count * row_count))])
        poses = initial_poses.copy()
        optimise_in_place(intrinsics, poses, lens_model, with_distortion=True)
        camera_points = mrcal.transform_point_rt(poses[:, None], board_mm.reshape(-1, 3))
        rays = mrcal.unproject(np.ascontiguousarray(pairs_px), lens_model, intrinsics[0])
        distances_mm = _measure_on_fitted_plane(rays, camera_points.reshape(-1, 3))
        distances_by_model[f"{column_count}x{row_count} knots"] = distances_mm
    return distances_by_model


if __name__ == "__main__":
    results: dict = measure_with_mrcal(**np.load(sys.argv[1]))
    np.savez(sys.argv[2], **results)
