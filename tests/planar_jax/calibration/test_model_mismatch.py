"""A board, camera or set of views that contradicts the model is solved correctly or rejected."""

import dataclasses

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.boards.patterns import Board, BoardObservation, GridPoints
from planar_jax.boards.scale import Scale
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.camera_centre import HeightEstimate, add_camera_centre
from planar_jax.simulation import rig
from tests.planar_jax.rigs import MEDIUM_CAMERA, build_exact_calibration, simulate_observations

pytestmark = pytest.mark.slow

FRONTAL_CAMERA = rig.Camera(4, 0, irregular_px=0)
SMALL_BOARD = rig.PrintedBoard(Board("chessboard", (6, 5)), misprint_mm=0)
TURNED_POSES = np.array([[-9, 0, 0], [9, 4, 0.8], [0, -7, 1.6], [3, 8, 2.3]])
PARALLEL_POSES = TURNED_POSES * [1, 1, 0]


def observe_points(camera, index, points_mm, heights_mm=0.0, camera_name=""):
    """Returns the observation of `SMALL_BOARD`'s points, wherever they lie."""
    pixels = camera.project(points_mm, heights_mm)
    pixels += np.random.default_rng([index, camera.seed]).normal(0, 0.03, pixels.shape)
    grid = GridPoints(SMALL_BOARD.board.get_indices(), pixels)
    return BoardObservation(f"{index}.png", camera_name, str(index), camera.size, grid)


def observe_sheared_board(axes, poses):
    """Returns observations of a board whose steps along i and j are the complex `axes`."""
    points_mm = SMALL_BOARD.compute_points_mm() @ axes
    observations = []
    for index, (x, y, angle) in enumerate(poses):
        moved_mm = points_mm * np.exp(1j * angle) + complex(x, y)
        observations.append(observe_points(FRONTAL_CAMERA, index, moved_mm[:, None].view(float)))
    return observations


@pytest.mark.parametrize(
    ("axes", "scale", "poses", "message"),
    [
        ((1, 1.03j), Scale(10), TURNED_POSES, r"ratio of 0\.97\d to 1"),
        ((1.004, 0.996j), Scale((9.96, 10.04), 0.002), TURNED_POSES, "stated ratio is 0.992"),
        ((1, np.exp(1j * np.pi / 3)), Scale(10), TURNED_POSES, r"angle of about (5[7-9]|6[0-2])"),
        ((1, 1.2j), Scale(10), PARALLEL_POSES, "--pitch_mm"),
        ((1, 1.2j), Scale((12, 10)), PARALLEL_POSES[:1], "--pitch_mm"),
    ],
)
def test_pitches_that_contradict_the_board_are_rejected(axes, scale, poses, message):
    with pytest.raises(InputError, match=message):
        calibrate(observe_sheared_board(axes, poses), scale)


@pytest.mark.parametrize("poses", [TURNED_POSES, PARALLEL_POSES])
def test_rectangular_cells_measure_correctly_with_both_pitches(poses):
    calibration = calibrate(observe_sheared_board((1, 1.2j), poses), Scale((10, 12))).calibration
    starts_px, ends_px = (FRONTAL_CAMERA.project(sign * 20 * np.eye(2)) for sign in (-1, 1))
    assert calibration.distance(starts_px, ends_px).distance_mm == pytest.approx(40, abs=0.02)


@pytest.mark.parametrize("y_scale", [0.68, 1.01])
def test_non_square_pixels_give_camera_centre_within_its_sigma(y_scale):
    calibration = build_exact_calibration()
    camera = calibration.get_camera()
    resized_camera = dataclasses.replace(
        camera, low_px=camera.low_px * [1, y_scale], high_px=camera.high_px * [1, y_scale]
    )
    height_mm = MEDIUM_CAMERA.centre_mm[2]
    result = add_camera_centre(resized_camera, HeightEstimate(height_mm, 0.03 * height_mm), 1e-5)
    sigmas_mm = np.linalg.norm(result.centre_covariance_factor_mm, axis=1)
    assert (np.abs(result.camera_centre_mm - camera.camera_centre_mm) < 3 * sigmas_mm).all()
    assert sigmas_mm.max() < 11


def observe_moving_board(motion_mm, moved_count):
    """Returns two cameras' observations, where the first boards slid before the second exposure."""
    cameras = {"a": FRONTAL_CAMERA, "b": rig.Camera(5, 15, irregular_px=0)}
    observations = []
    for index, pose in enumerate(SMALL_BOARD.sample_poses(6, np.random.default_rng(0), -40)):
        points_mm = SMALL_BOARD.compute_points_mm(pose)
        for name, camera in cameras.items():
            shift_mm = motion_mm * (name == "b" and index < moved_count)
            moved_mm = np.add(points_mm, (shift_mm, 0))
            observations.append(observe_points(camera, index, moved_mm, camera_name=name))
    return observations, cameras


def test_board_motion_between_exposures_is_rejected():
    with pytest.raises(InputError, match=r"cameras a and b disagree by 0\.\d+ mm"):
        calibrate(observe_moving_board(1.0, 3)[0], 10)


def test_small_board_motion_is_covered_by_cross_camera_sigma():
    observations, cameras = observe_moving_board(0.1, 5)
    calibration = calibrate(observations, Scale(10, 0)).calibration
    start_px = cameras["a"].project(np.array([[-20.0, 0]]))
    ends_px = {name: camera.project(np.array([[20.0, 0]])) for name, camera in cameras.items()}
    across = calibration.distance({"a": start_px}, {"b": ends_px["b"]})
    assert 0.05 < abs(across.distance_mm[0] - 40) < 2 * across.sigma_mm[0] < 0.2
    assert calibration.distance({"a": start_px}, {"a": ends_px["a"]}).sigma_mm[0] < 0.01


def test_one_mirrored_camera_is_rejected():
    observations, _ = observe_moving_board(0, 0)
    for index, photo in enumerate(observations):
        if photo.camera == "b":  # the detector numbers a board with the image's handedness
            grid = GridPoints(
                photo.grid.indices * [1, -1] + [0, 4], photo.grid.pixels * [-1, 1] + [2047, 0]
            )
            observations[index] = dataclasses.replace(photo, grid=grid)
    with pytest.raises(InputError, match="mirrors its frames"):
        calibrate(observations, 10)


def test_one_mirrored_frame_is_rejected():
    observations = simulate_observations(4)
    grid = observations[2].grid
    grid = GridPoints(grid.indices * [1, -1] + [0, 5], grid.pixels * [-1, 1] + [2047, 0])
    observations[2] = dataclasses.replace(observations[2], grid=grid)
    with pytest.raises(InputError, match=r"2\.png"):
        calibrate(observations, 10)


@pytest.mark.parametrize(("irregular_px", "tilt_deg"), [(0, 0.2), (1, 0.7)])
def test_tilt_hidden_by_boards_that_do_not_overlap_is_covered_by_sigma(irregular_px, tilt_deg):
    camera = rig.Camera(2, 0, irregular_px=irregular_px)
    x_mm = SMALL_BOARD.compute_points_mm()[:, 0]
    observations = [
        observe_points(
            camera,
            index,
            SMALL_BOARD.compute_points_mm(np.array([centre_x_mm, -31, 0])),
            index * np.radians(tilt_deg) * (x_mm - x_mm.min()),
        )
        for index, centre_x_mm in enumerate((-50, 50))
    ]
    result = calibrate(observations, Scale((10, 10), 0))
    assert result.fit.problem.is_isolated.all()
    pixels = result.calibration.get_camera().sample_pixels(600, np.random.default_rng(0))
    starts_px, ends_px = pixels.reshape(2, -1, 2)
    expected_mm = np.linalg.norm(camera.unproject(starts_px) - camera.unproject(ends_px), axis=1)
    distances = result.calibration.distance(starts_px, ends_px)
    assert np.mean(np.abs(distances.distance_mm - expected_mm) < 2 * distances.sigma_mm) > 0.9
