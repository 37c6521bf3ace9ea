"""Measures gauging accuracy on rendered parts and, given the data, on real ones.

python -m benchmarks.planar.gauging [--data=DIR]
"""

import argparse
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.planar import scenes
from metrology_core.console import format_markdown_table
from metrology_core.io.tables import read_columns
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.patterns import Board, BoardObservation
from planar_jax.boards.scale import Scale
from planar_jax.calibration import drift
from planar_jax.calibration.calibrate import calibrate, with_plane
from planar_jax.calibration.distances import Calibration
from planar_jax.calibration.heights import Heights
from planar_jax.gauging.circles import CircleMeasurement, measure_circles
from planar_jax.gauging.master_sizes import measure_masters
from planar_jax.gauging.masters import with_masters
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.tolerancing.measurements import compute_measurement
from planar_jax.geometry.complex_points import convert_to_complex
from planar_jax.simulation import rig, silhouettes

type Metrics = dict[str, float]


class _Coin(NamedTuple):
    x_px: int
    y_px: int
    diameter_mm: float
    height_mm: float


BOARD = Board("chessboard", (9, 6))
# The camera's angle_deg and tilt_deg for each photo of a tilted board.
_TILTS_DEG = ((-25, 0), (35, 5), (0, 30), (5, -30), (-20, 20), (25, 25), (-15, -25), (30, -20))
_COINS = (_Coin(500, 386, 19.75, 1.93), _Coin(756, 582, 19.75, 1.93), _Coin(288, 613, 24.25, 2.38))
_SICK_PITCH_MM = 166 / 11


def _summarise_errors(
    errors_mm: np.ndarray | list[float], sigmas_mm: np.ndarray | list[float]
) -> Metrics:
    absolute_errors_mm = np.abs(errors_mm)
    z_scores = absolute_errors_mm / sigmas_mm
    return {
        "sizes": len(absolute_errors_mm),
        "mean_mm": float(absolute_errors_mm.mean()),
        "rms_mm": float(np.sqrt(np.mean(absolute_errors_mm**2))),
        "worst_mm": float(absolute_errors_mm.max()),
        "sigma_mm": float(np.median(sigmas_mm)),
        "worst_sigmas": float(z_scores.max()),
        "beyond_2_sigmas": int((z_scores > 2).sum()),
    }


def _summarise_diameter_errors(
    circles: Sequence[CircleMeasurement], expected_mm: Sequence[float] | np.ndarray
) -> Metrics:
    errors_mm = np.subtract([circle.diameter for circle in circles], expected_mm)
    return _summarise_errors(errors_mm.tolist(), [circle.sigma for circle in circles])


def _find_nearest_circle(
    circles: Sequence[CircleMeasurement], x_px: float, y_px: float
) -> CircleMeasurement:
    return min(circles, key=lambda circle: np.hypot(circle.x - x_px, circle.y - y_px))


def _detect_boards(images: Sequence[np.ndarray]) -> list[BoardObservation]:
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(images):
            cv2.imwrite(f"{directory}/{index}.bmp", image)
        return detect_photos([directory], BOARD)


def _measure_washers(calibration: Calibration, image: np.ndarray, height_mm: float) -> Metrics:
    circles = measure_circles(Station(calibration).shot(image, Body(height_mm)))
    circles = [circle for circle in circles if circle.status == "ok"]
    errors_mm = [
        min(np.subtract(circle.diameter, scenes.WASHER_DIAMETERS_MM), key=abs) for circle in circles
    ]
    return _summarise_errors(errors_mm, [circle.sigma for circle in circles])


def measure_thick_washers(
    camera: rig.Camera, use_tilted_boards: bool, specified_height_mm: float = 2.0
) -> Metrics:
    """Returns the diameter errors of washers that are 2 mm thick.

    The camera's height is estimated from tilted boards, or else specified with a 1% error.
    """
    printed_board = rig.PrintedBoard(BOARD, seed=camera.seed, stretch=0.003)
    rng = np.random.default_rng(0)
    images = scenes.render_board_photos(camera, printed_board, 12)
    if use_tilted_boards:
        poses = printed_board.sample_poses(len(_TILTS_DEG), rng, 15)
        del images[1:]
        for (angle_deg, tilt_deg), pose in zip(_TILTS_DEG, poses, strict=True):
            tilted_camera = dataclasses.replace(camera, angle_deg=angle_deg, tilt_deg=tilt_deg)
            images.append(rig.render_board(tilted_camera, printed_board, pose, rng))
        observations = _detect_boards(images)
        result = calibrate(with_plane(observations, [observations[0].name]), Scale(10, 0))
    else:
        heights = Heights([1.01 * camera.centre_mm[2]])
        result = calibrate(_detect_boards(images), Scale(10, 0), heights=heights)
    image = silhouettes.render_parts(camera, scenes.make_washers(2), rng)
    return _measure_washers(result.calibration, image, specified_height_mm)


def measure_webcam_rig(camera: rig.Camera) -> dict[str, Metrics]:
    """Returns errors under gamma, sharpening and JPEG compression.

    `plain` and `master` are without and with a master washer; `drift` has the scale errors that
    `check` reports for an unchanged camera, and for one that is 0.3% nearer.
    """
    printed_board = rig.PrintedBoard(BOARD, seed=camera.seed)
    rng = np.random.default_rng(0)
    board_images = scenes.render_board_photos(camera, printed_board, 10, webcam=True)
    calibration = calibrate(_detect_boards(board_images), Scale(10, 0)).calibration
    washers = scenes.make_washers(0)
    image = silhouettes.apply_webcam_processing(silhouettes.render_parts(camera, washers, rng))
    master_image = silhouettes.render_parts(camera, washers[4:5], rng)
    with tempfile.TemporaryDirectory() as directory:
        cv2.imwrite(f"{directory}/master.png", silhouettes.apply_webcam_processing(master_image))
        table = Path(directory, "masters.csv")
        table.write_text("image,outer_mm,inner_mm\nmaster.png,24,10")
        corrected, _ = with_masters(
            calibration, measure_masters(table, Station(calibration), body=Body(0))
        )
    nearer_camera = dataclasses.replace(camera, distance_mm=camera.distance_mm / 1.003)
    check_images = [
        silhouettes.apply_webcam_processing(
            rig.render_board(check_camera, printed_board, np.array([3, -2, 0.4]), rng)
        )
        for check_camera in (camera, nearer_camera)
    ]
    unchanged, nearer = (
        drift.check(calibration, observation) for observation in _detect_boards(check_images)
    )
    return {
        "plain": _measure_washers(calibration, image, 0),
        "master": _measure_washers(corrected, image, 0),
        "drift": {"steady": unchanged.scale, "nearer": nearer.scale, "sigma": nearer.scale_sigma},
    }


def measure_discs(data_directory: Path) -> Metrics:
    """Returns the diameter errors of discs from an independent renderer."""
    directory = data_directory / "rendered-rig"
    calibration = calibrate(detect_photos([directory / "board"], BOARD), Scale(10, 0)).calibration
    circles = measure_circles(Station(calibration).shot(directory / "discs.png", Body(0)))
    columns = ("x", "y", "diameter_mm")
    expected = read_columns(directory / "discs.csv", columns).parse_columns(columns)
    matches = [_find_nearest_circle(circles, x_px, y_px) for x_px, y_px, _ in expected]
    return _summarise_diameter_errors(matches, expected[:, 2]) | {"circles": len(circles)}


def _measure_held_out_error_px(flat: BoardObservation, tilted: Sequence[BoardObservation]) -> float:
    """Returns the RMS error at the odd corners of `flat`, after calibrating on its even ones."""
    assert flat.grid
    odd_mask = flat.grid.indices.sum(axis=1) % 2 == 1
    training_grid = flat.grid[~odd_mask]
    held_out_grid = flat.grid[odd_mask]
    observations = [dataclasses.replace(flat, grid=training_grid), *tilted]
    camera = calibrate(observations, _SICK_PITCH_MM).calibration.get_camera()
    plane_from_indices = np.linalg.lstsq(
        np.insert(training_grid.indices, 2, 1, axis=1),
        camera.unproject_pixels(training_grid.pixels),
    )[0]
    points_mm = np.insert(held_out_grid.indices, 2, 1, axis=1) @ plane_from_indices
    errors_px = np.abs(convert_to_complex(camera.project_points(points_mm) - held_out_grid.pixels))
    return float(np.sqrt(np.mean(errors_px**2)))


def measure_coins(data_directory: Path) -> tuple[Metrics, float]:
    """Returns the diameter errors of real coins, and the RMS error of held-out corners in px."""
    plane_photo = data_directory / "sick-multishot/pose.png"
    flat, *tilted = with_plane(detect_photos([plane_photo.parent], "chessboard"), [plane_photo])
    station = Station(calibrate([flat, *tilted], _SICK_PITCH_MM).calibration)
    matches = []
    circle_count = 0
    for coin in _COINS:
        shot = station.shot(data_directory / "sick-coins/coins.png", Body(coin.height_mm))
        circles = measure_circles(shot)
        matches.append(_find_nearest_circle(circles, coin.x_px, coin.y_px))
        circle_count = max(circle_count, len(circles))
    metrics = _summarise_diameter_errors(matches, [coin.diameter_mm for coin in _COINS])
    return metrics | {"circles": circle_count}, _measure_held_out_error_px(flat, tilted)


def measure_real_washers(
    data_directory: Path, master_indices: range = range(12)
) -> dict[str, Metrics]:
    """Returns errors of the washers that are not masters, against a coordinate machine."""
    table = data_directory / "washers-cmm/cmm.csv"
    photos = sorted(table.parent.glob("*.png"))
    master_photos = [photos[index] for index in master_indices]
    test_indices = [index for index in range(len(photos)) if index not in master_indices]
    calibration, _ = with_masters(None, measure_masters(table, Station(), master_photos))
    station = Station(calibration)
    washers = [measure_circles(station.shot(photos[index])) for index in test_indices]

    def read_reference_mm(*columns: str) -> np.ndarray:
        return read_columns(table, columns).parse_columns(columns)[test_indices].T

    metrics = {}
    for name, select in (("inner", min), ("outer", max)):
        diameters_mm, cmm_roundness_mm = read_reference_mm(f"{name}_mm", f"{name}_roundness_mm")
        circles = [select(washer, key=lambda circle: circle.diameter) for washer in washers]
        metrics[name] = _summarise_diameter_errors(circles, diameters_mm)
        roundness_mm, sigmas_mm = np.transpose([circle.fit.form for circle in circles])
        metrics[f"{name} roundness"] = _summarise_errors(roundness_mm - cmm_roundness_mm, sigmas_mm)
    estimates = [
        compute_measurement("concentricity", [circle.fit for circle in washer])
        for washer in washers
    ]
    (concentricities_mm,) = read_reference_mm("concentricity_mm")
    values_mm, sigmas_mm = np.transpose([estimate[:2] for estimate in estimates])
    return metrics | {"concentricity": _summarise_errors(values_mm - concentricities_mm, sigmas_mm)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of the real and independent data sets")
    data_directory = parser.parse_args().data
    metrics_by_scene = {}
    for angle_deg in (0, 20):
        camera = rig.Camera(21 + angle_deg, angle_deg)
        for name, height_mm in (("--plane", 2), ("height", 2), ("flat", 0)):
            metrics = measure_thick_washers(camera, name == "--plane", height_mm)
            metrics_by_scene[f"washers, {angle_deg} degrees, {name}"] = metrics
    for name, metrics in measure_webcam_rig(rig.Camera(23, 10, size=(1280, 960))).items():
        metrics_by_scene[f"webcam, {name}"] = metrics
    if data_directory:
        metrics_by_scene["discs"] = measure_discs(data_directory)
        metrics_by_scene["coins"], held_out_error_px = measure_coins(data_directory)
        metrics_by_scene["--plane, held-out corners"] = {"rms_px": held_out_error_px}
        for indices in (range(12), range(12, 24), range(5)):
            masters = f"masters {indices.start + 1} to {indices.stop}"
            for name, metrics in measure_real_washers(data_directory, indices).items():
                metrics_by_scene[f"real washers, {masters}, {name}"] = metrics
    rows = [
        [scene, ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())]
        for scene, metrics in metrics_by_scene.items()
    ]
    print(format_markdown_table([["Scene", "Errors"], *rows]))


if __name__ == "__main__":
    main()
