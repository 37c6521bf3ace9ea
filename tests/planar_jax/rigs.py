"""Simulated observations and photos with known ground truth."""

import csv
import dataclasses
import functools

import numpy as np

from metrology_core.cli import application
from planar_jax.boards.patterns import Board, BoardObservation, GridPoints
from planar_jax.boards.scale import Scale
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.distances import EdgeBias
from planar_jax.calibration.heights import Heights
from planar_jax.main import parse_arguments
from planar_jax.simulation import rig, silhouettes
from tests.helpers import SHARED_DATA_DIRECTORY, save_image

SHARED_PLANAR = SHARED_DATA_DIRECTORY / "planar"
BOARD = Board("chessboard", (9, 6))
CAMERA = rig.Camera(seed=1, irregular_frequency=1.0)
MEDIUM_CAMERA = rig.Camera(seed=2, irregular_px=0.2, irregular_frequency=0.7, size=(1024, 768))
SMALL_CAMERA = rig.Camera(seed=1, irregular_px=0.1, irregular_frequency=0.7, size=(640, 480))
PRINTED_BOARD = rig.PrintedBoard(BOARD, seed=1)


def run_command(*arguments):
    """Runs a command line in this process and returns its exit code."""
    return application.run_command(parse_arguments(["planar_jax", *map(str, arguments)]))


def simulate_observations(
    count=8,
    camera=CAMERA,
    printed_board=PRINTED_BOARD,
    noise_px=0.03,
    camera_name="",
    seed=0,
    height_functions=None,
):
    """Returns observations of noisy projected points, without rendering or detection.

    `height_functions` maps an observation's index to a function from [point, 2] board
    coordinates to heights above the plane, both in mm.
    """
    poses = printed_board.sample_poses(count, np.random.default_rng(seed), overhang_mm=5)
    rng = np.random.default_rng([seed, camera.seed])
    observations = []
    for index, pose in enumerate(poses):
        compute_height_mm = (height_functions or {}).get(index, lambda _: 0)
        height_mm = compute_height_mm(printed_board.compute_points_mm())
        pixels = camera.project(printed_board.compute_points_mm(pose), height_mm)
        noisy_pixels = pixels + rng.normal(0, noise_px, pixels.shape)
        grid = GridPoints(printed_board.board.get_indices(), noisy_pixels)
        name = f"{camera_name}{index}.png"
        observations.append(BoardObservation(name, camera_name, str(index), camera.size, grid))
    return observations


def render_board_photo(pose, printed_board=PRINTED_BOARD, camera=SMALL_CAMERA):
    return rig.render_board(camera, printed_board, np.array(pose, float), np.random.default_rng(0))


def save_photos(directory, count=5, printed_board=PRINTED_BOARD, camera=SMALL_CAMERA):
    poses = printed_board.sample_poses(count, np.random.default_rng(0))
    return [
        save_image(directory / f"{index}.png", render_board_photo(pose, printed_board, camera))
        for index, pose in enumerate(poses)
    ]


def sample_point_pairs(count=500, half_extent_mm=(60, 40)):
    """Returns [pair, 2] start points, [pair, 2] end points and [pair] distances, in mm."""
    starts, ends = np.random.default_rng(5).uniform(-1, 1, (2, count, 2)) * half_extent_mm
    return starts, ends, np.linalg.norm(starts - ends, axis=1)


def compute_distance_errors(calibration, camera=CAMERA):
    """Returns the absolute errors of the `ok` pairs, in mm and in reported sigmas."""
    starts, ends, true_mm = sample_point_pairs()
    measured = calibration.distance(camera.project(starts), camera.project(ends))
    is_ok = measured.status == "ok"
    assert is_ok.mean() > 0.3
    error_mm = np.abs(measured.distance_mm - true_mm)[is_ok]
    return error_mm, error_mm / measured.sigma_mm[is_ok]


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@functools.cache
def build_exact_calibration(camera=MEDIUM_CAMERA):
    """Returns a calibration with exact pitch and camera height, for a camera with no gamma."""
    heights = Heights([camera.centre_mm[2]])
    result = calibrate(simulate_observations(16, camera), Scale(10, 0), heights=heights)
    return dataclasses.replace(result.calibration, edge_bias=EdgeBias(0.05))


def render_backlit_parts(*parts, camera=MEDIUM_CAMERA, seed=0, **options):
    return silhouettes.render_parts(camera, parts, np.random.default_rng(seed), **options)
