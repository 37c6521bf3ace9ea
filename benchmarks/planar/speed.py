"""Times calibrating and measuring, as commands and from Python, compared with OpenCV.

python -m benchmarks.planar.speed [--photos=16]
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from benchmarks.planar.accuracy import BOARD, PITCH_MM
from benchmarks.timing import measure_command, measure_median_seconds
from metrology_core.console import format_markdown_table
from metrology_core.runtime.threads import map_in_threads
from planar_jax.boards.detection import detect_photos
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.distances import Calibration
from planar_jax.calibration.store import load
from planar_jax.simulation import rig

_PAIR_COUNT = 1_000_000
_TABLE_PAIR_COUNT = 100_000
_ROUND_COUNT = 5
_OPENCV_CHUNK_SIZE = 32_768  # pairs; the fastest of the powers of two from 16,384 to 65,536


def _time_command(*arguments: object) -> float:
    """Returns the median wall time of three runs, in seconds."""
    return statistics.median(measure_command("planar_jax", *arguments).seconds for _ in range(3))


def _detect_corners_with_opencv(path: Path) -> np.ndarray:
    """Returns [corner, 1, 2] pixels, by OpenCV's fastest accurate method.

    That is a search at quarter size, then sub-pixel refinement in a wide window.
    """
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert image is not None and BOARD.size
    _, corners = cv2.findChessboardCorners(cv2.pyrDown(cv2.pyrDown(image)), BOARD.size)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-3)
    return cv2.cornerSubPix(image, 4 * corners, (20, 20), (-1, -1), criteria)


def _time_calls(*calls: Callable[[], object]) -> tuple[float, ...]:
    """Returns each call's median time. They alternate, so that a change of load affects all."""
    rounds = [[measure_median_seconds(call, 1) for call in calls] for _ in range(_ROUND_COUNT)]
    return tuple(np.median(rounds, axis=0).tolist())


def _time_detection(paths: list[Path]) -> tuple[float, ...]:
    """Returns our time, OpenCV's in a plain loop, and OpenCV's in our thread pool."""
    return _time_calls(
        lambda: detect_photos(paths, BOARD),
        lambda: list(map(_detect_corners_with_opencv, paths)),
        lambda: list(map_in_threads(_detect_corners_with_opencv, paths)),
    )


def _time_distances(
    calibration: Calibration, pixels: np.ndarray, camera_matrix: np.ndarray, distortion: np.ndarray
) -> tuple[float, ...]:
    """Returns the same three times for the distances between [2, pair, 2] pixels."""

    def unproject_with_opencv(points_px: np.ndarray) -> np.ndarray:
        undistorted = cv2.undistortPoints(points_px[:, None], camera_matrix, distortion)
        return cv2.perspectiveTransform(undistorted, camera_matrix).reshape(-1, 2)

    def measure_with_opencv(chunk: np.ndarray) -> np.ndarray:
        return np.hypot(*(unproject_with_opencv(chunk[0]) - unproject_with_opencv(chunk[1])).T)

    chunks = np.array_split(pixels, pixels.shape[1] // _OPENCV_CHUNK_SIZE, axis=1)
    return _time_calls(
        lambda: calibration.distance(pixels[0], pixels[1], with_sigma=False),
        lambda: np.concatenate(list(map(measure_with_opencv, chunks))),
        lambda: np.concatenate(list(map_in_threads(measure_with_opencv, chunks))),
    )


def _time_tasks(directory: Path, photo_count: int) -> dict[str, tuple[float, ...]]:
    """Returns each task's time in seconds, followed by OpenCV's if it has an equivalent."""
    rng = np.random.default_rng(9)
    camera = rig.Camera(9)
    printed_board = rig.PrintedBoard(BOARD, PITCH_MM, seed=9)
    paths = [directory / f"{index}.png" for index in range(photo_count)]
    for path, pose in zip(paths, printed_board.sample_poses(photo_count, rng), strict=True):
        cv2.imwrite(str(path), rig.render_board(camera, printed_board, pose, rng))
    photos = detect_photos(paths, BOARD)
    image_points = [_detect_corners_with_opencv(path) for path in paths]
    object_points = np.insert(BOARD.get_indices() * PITCH_MM, 2, 0, axis=1).astype(np.float32)

    def calibrate_with_opencv() -> tuple:
        all_object_points = [object_points] * photo_count
        return cv2.calibrateCamera(all_object_points, image_points, camera.size, None, None)

    calibration_path = directory / "rig.npz"
    calibrate_flags = (f"--board={BOARD}", f"--pitch_mm={PITCH_MM}", f"--out={calibration_path}")
    measure_command = ("measure", f"--calibration={calibration_path}")
    timings: dict[str, tuple[float, ...]] = {
        "calibrate, whole command": (_time_command("calibrate", *calibrate_flags, *paths),),
        "Reading photos and finding corners": _time_detection(paths),
        "Fitting": _time_calls(lambda: calibrate(photos, PITCH_MM), calibrate_with_opencv),
        "measure, whole command": (_time_command(*measure_command, 900, 700, 1100, 800),),
    }

    calibration = load(calibration_path)
    _, camera_matrix, distortion, _, _ = calibrate_with_opencv()
    pixels = calibration.get_camera().sample_pixels(2 * _PAIR_COUNT, rng).reshape(2, -1, 2)
    pixels_a, pixels_b = pixels
    pairs_path = directory / "pairs.csv"
    pairs = np.hstack([pixels_a, pixels_b])[:_TABLE_PAIR_COUNT]
    np.savetxt(pairs_path, pairs, "%.4f", ",", header="x1,y1,x2,y2", comments="")
    timings[f"measure, a table of {_TABLE_PAIR_COUNT:,} pairs"] = (
        _time_command(*measure_command, f"--pairs={pairs_path}", f"--out={directory}/out.csv"),
    )
    timings["A million distances"] = _time_distances(calibration, pixels, camera_matrix, distortion)
    timings["The same with standard deviations"] = (
        measure_median_seconds(lambda: calibration.distance(pixels_a, pixels_b)),
    )
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=16)
    photo_count = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as directory:
        timings = _time_tasks(Path(directory), photo_count)
    table = [[f"Work, with {photo_count} photos", "Ours, s", "OpenCV, s", "OpenCV in threads, s"]]
    for task, seconds in timings.items():
        table.append([task, *(f"{value:.3f}" for value in seconds), *[""] * (3 - len(seconds))])
    print(format_markdown_table(table))


if __name__ == "__main__":
    main()
