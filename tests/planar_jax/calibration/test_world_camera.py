"""Several cameras calibrated in three dimensions, against simulated and independent truth."""

import dataclasses

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from metrology_core.errors import InputError
from planar_jax.boards.patterns import BoardObservation, GridPoints
from planar_jax.boards.scale import Scale
from planar_jax.boards.tables import read_points
from planar_jax.calibration import store
from planar_jax.calibration.calibrate import calibrate, with_plane
from planar_jax.calibration.distances import Calibration
from planar_jax.calibration.world_camera import WorldCamera
from planar_jax.plane_map import PlaneMap
from planar_jax.simulation import rig
from tests.helpers import SHARED_DATA_DIRECTORY
from tests.planar_jax.rigs import BOARD, read_csv_rows

pytestmark = pytest.mark.slow

CAMERAS = {
    "a": rig.Camera(1, 20, irregular_px=0, size=(800, 600)),
    "b": rig.Camera(2, -20, 10, irregular_px=0, size=(800, 600)),
}
# Rotation vectors in degrees. The first board lies in the plane, and defines the world's axes.
ROTATIONS_DEG = ((0, 0, 0), (25, 0, 10), (-25, 5, 60), (0, 25, 100), (5, -25, 150), (18, 18, -40))
WORLD_FROM_RIG = np.array([1, -1, 1])  # the simulated plane's y is down


def simulate_photos(flat_motion_mm=0.0, tilted_motion_mm=0.0, turned_indices=()):
    """Returns both cameras' observations. Motions happen before camera b's exposure."""
    rng = np.random.default_rng(0)
    board_mm = np.insert(rig.PrintedBoard(BOARD).compute_points_mm(), 2, 0, axis=1)
    photos = []
    for index, rotation_deg in enumerate(ROTATIONS_DEG):
        points_mm = Rotation.from_rotvec(rotation_deg, degrees=True).apply(board_mm)
        points_mm += rng.uniform(-10, 10, 3) * bool(index)
        motion_mm = rng.normal(0, tilted_motion_mm, 3) if index else [flat_motion_mm, 0, 0]
        for name, camera in CAMERAS.items():
            moved_mm = points_mm + np.multiply(motion_mm, name == "b")
            pixels = camera.project(moved_mm[:, :2], moved_mm[:, 2])
            pixels += rng.normal(0, 0.03, pixels.shape)
            grid = GridPoints(BOARD.get_indices(), pixels, ambiguous_rotations=(0, 2))
            if name == "b" and index in turned_indices:
                grid = grid.rotate_indices(2)
            photos.append(BoardObservation(f"{name}{index}", name, str(index), camera.size, grid))
    return with_plane(photos, ["0"])


def triangulate_pixels(cameras, pixels):
    """Returns the [point, 3] least-squares intersections of each camera's [point, 2] pixels."""
    directions = np.array(list(map(WorldCamera.compute_ray_directions, cameras, pixels)))
    projectors = np.eye(3) - directions[..., None] * directions[..., None, :]
    centres_mm = np.array([camera.centre_mm for camera in cameras])[:, None, :, None]
    return np.linalg.solve(projectors.sum(axis=0), (projectors @ centres_mm).sum(axis=0))[..., 0]


@pytest.mark.parametrize(
    "options", [{"turned_indices": (0, 2, 3)}, {"tilted_motion_mm": 1.0}], ids=["turned", "moving"]
)
def test_two_cameras_triangulate_in_one_right_handed_frame(options, tmp_path):
    store.save(calibrate(simulate_photos(**options), Scale(10, 0)).calibration, tmp_path / "a.npz")
    calibration = store.load(tmp_path / "a.npz")
    cameras = [WorldCamera(calibration, name) for name in CAMERAS]
    points_mm = np.random.default_rng(1).uniform((-25, -20, 0), (25, 20, 16), (50, 3))
    pixels = [camera.project(points_mm[:, :2], points_mm[:, 2]) for camera in CAMERAS.values()]
    expected_mm = points_mm * WORLD_FROM_RIG
    assert np.abs(triangulate_pixels(cameras, pixels) - expected_mm).max() < 0.06
    for camera, true_camera, true_pixels in zip(cameras, CAMERAS.values(), pixels, strict=True):
        assert np.abs(camera.project_points(expected_mm) - true_pixels).max() < 0.15
        errors_mm = camera.centre_mm - true_camera.centre_mm * WORLD_FROM_RIG
        assert (np.abs(errors_mm) < 3.5 * np.linalg.norm(camera.centre_errors_mm, axis=1)).all()
        assert camera.compute_plane_errors_mm(true_pixels).shape == (50, 3, cameras[0].source_count)
        half_turn = Rotation.from_euler("x", np.pi)
        expected_rotation = half_turn * true_camera.camera_from_plane.inv() * half_turn
        rotation_error = Rotation.from_matrix(camera.world_from_camera) * expected_rotation.inv()
        assert rotation_error.magnitude() < 3 * np.linalg.norm(camera.rotation_errors_rad) < 0.03


def test_flat_board_motion_is_detected_by_tilted_boards():
    with pytest.raises(InputError, match=r"b0: cameras a and b disagree by (1|0\.9\d) mm"):
        calibrate(simulate_photos(flat_motion_mm=1.0), 10)


def test_mismatched_tilted_positions_are_rejected():
    photos = simulate_photos()
    photos[3], photos[5] = (
        dataclasses.replace(photos[3], grid=photos[5].grid),
        dataclasses.replace(photos[5], grid=photos[3].grid),
    )
    with pytest.raises(InputError, match="cameras disagree"):
        calibrate(photos, 10)


def test_calibration_without_camera_centre_is_rejected():
    with pytest.raises(InputError, match="lacks the camera's position"):
        WorldCamera(Calibration((PlaneMap.create_identity((4, 4)),), 0, "", {}))


@pytest.mark.shared_data
def test_independently_rendered_stud_lengths_are_within_ten_micrometres():
    directory = SHARED_DATA_DIRECTORY / "studs/panels"
    photos = with_plane(read_points(directory / "board.csv"), ["flat"])
    calibration = calibrate(photos, 7).calibration
    cameras = [WorldCamera(calibration, name) for name in "ab"]
    rows = [row for row in read_csv_rows(directory / "truth.csv") if row["defect"] != "missing"]

    def get_columns(*names):
        return np.array([[row[name] for name in names] for row in rows], float)

    bases_mm, tips_mm = (
        triangulate_pixels(cameras, [get_columns(f"{end}_x_{c}", f"{end}_y_{c}") for c in "ab"])
        for end in ("base", "tip")
    )
    measured_mm = np.column_stack([bases_mm[:, 2], np.linalg.norm(tips_mm - bases_mm, axis=1)])
    assert np.abs(measured_mm - get_columns("z_mm", "length_mm")).max() < 0.01
