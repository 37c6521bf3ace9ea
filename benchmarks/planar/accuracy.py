"""The mean error of distances between any two pixels, compared with OpenCV and mrcal.

    python -m benchmarks.planar.accuracy [--mrcal_python=/usr/bin/python3] [--rig=DIR]

Every tool receives our detected corners and the pitch, and assumes coplanar boards. The peers also
receive the focal length, and each is scored by its best model against the ground truth.
"""

import argparse
import dataclasses
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.planar import peers
from metrology_core.console import format_markdown_table
from planar_jax.boards import detection
from planar_jax.boards.patterns import Board, BoardObservation, get_grid_points
from planar_jax.boards.scale import Scale
from planar_jax.calibration.calibrate import calibrate
from planar_jax.simulation import rig

BOARD = Board("chessboard", (9, 6))
PITCH_MM = 10.0
_FOCAL_PX = 3200.0


@dataclasses.dataclass(frozen=True)
class _Scene:
    photo_count: int
    irregular_px: float = 0.0
    misprint_mm: float = 0.02
    stretch: float = 0.0


_SCENES = {
    "Irregular lens, 16 photos": _Scene(16, irregular_px=0.5),
    "The same, with an unstated 0.5% stretch": _Scene(16, irregular_px=0.5, stretch=0.005),
    "Irregular lens, 3 photos": _Scene(3, irregular_px=0.5),
    "Brown lens, 16 photos": _Scene(16),
    "Brown lens, 3 photos": _Scene(3),
    "Brown lens, perfect board, 16 photos": _Scene(16, misprint_mm=0.0),
    "Brown lens, perfect board, 3 photos": _Scene(3, misprint_mm=0.0),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """Photos with detected corners, and pixel pairs with known distances."""

    photos: list[BoardObservation]
    pairs_px: np.ndarray  # [pair, 2, 2]
    true_mm: np.ndarray  # [pair]


def _render_case(scene: _Scene, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    camera = rig.Camera(seed, irregular_px=scene.irregular_px)
    printed_board = rig.PrintedBoard(BOARD, PITCH_MM, scene.misprint_mm, scene.stretch, seed)
    photos = []
    for index, pose in enumerate(printed_board.sample_poses(scene.photo_count, rng, 5)):
        image = rig.render_board(camera, printed_board, pose, rng)
        name = str(index)
        photos.append(
            BoardObservation(name, "", name, camera.size, *detection.detect_board(image, BOARD))
        )
    pairs_mm = rng.uniform(-1, 1, (2000, 2, 2)) * [80, 55]
    pairs_px = camera.project(pairs_mm.reshape(-1, 2)).reshape(pairs_mm.shape)
    return Case(photos, pairs_px, np.linalg.norm(pairs_mm[:, 0] - pairs_mm[:, 1], axis=1))


def _load_case(directory: Path) -> Case:
    table = np.loadtxt(directory / "pairs.csv", delimiter=",", skiprows=1)
    photos = detection.detect_photos([directory / "board"], BOARD)
    return Case(photos, table[:, :4].reshape(-1, 2, 2), table[:, 4])


def _run_mrcal(python: str, inputs: dict[str, Any]) -> peers.DistancesByModel:
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "inputs.npz")
        output_path = Path(directory, "distances.npz")
        np.savez(input_path, **inputs)
        command = [python, peers.__file__, str(input_path), str(output_path)]
        subprocess.run(command, check=True, capture_output=True)
        return dict(np.load(output_path))


def _score_case(case: Case, mrcal_python: str | None) -> list[float]:
    """Returns our fractions of valid pairs and within two sigmas, then each tool's error in mm."""
    calibration = calibrate(case.photos, Scale(PITCH_MM, pitch_sigma_mm=0)).calibration
    distances = calibration.distance(*case.pairs_px.swapaxes(0, 1))
    is_valid = distances.status == "ok"
    true_mm = case.true_mm[is_valid]
    errors_mm = np.abs(distances.distance_mm[is_valid] - true_mm)
    grids = get_grid_points(case.photos)
    inputs: dict[str, Any] = {
        "corners_px": np.array([grid.pixels.reshape(6, 9, 2) for grid in grids]),
        "board_mm": np.insert(BOARD.get_indices() * PITCH_MM, 2, 0, axis=1).reshape(6, 9, 3),
        "image_size": np.array(case.photos[0].image_size),
        "focal_px": _FOCAL_PX,
        "pairs_px": case.pairs_px[is_valid],
    }
    peer_results = [peers.measure_with_opencv(**inputs)]
    if mrcal_python:
        peer_results.append(_run_mrcal(mrcal_python, inputs))
    peer_errors_mm = [
        np.nanmin([np.abs(distance_mm - true_mm).mean() for distance_mm in by_model.values()])
        for by_model in peer_results
    ]
    coverage = np.mean(errors_mm < 2 * distances.sigma_mm[is_valid])
    return [is_valid.mean(), coverage, errors_mm.mean(), *peer_errors_mm]


def _generate_cases(
    rig_directory: Path | None, seed_count: int
) -> Iterator[tuple[str, list[Case]]]:
    if rig_directory:
        yield rig_directory.name, [_load_case(rig_directory)]
    for name, scene in _SCENES.items():
        yield name, [_render_case(scene, seed) for seed in range(seed_count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mrcal_python", help="a Python that can import mrcal")
    parser.add_argument("--rig", type=Path, help="holds board/ and pairs.csv (x1,y1,x2,y2,true_mm)")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    header = ["Scene", "Pairs in the area", "Within 2 sigma", "Metric map, µm", "OpenCV, µm"]
    if args.mrcal_python:
        header.append("mrcal, µm")
    table = [[*header, "Worst ratio"]]
    for name, cases in _generate_cases(args.rig, args.seeds):
        scores = np.array([_score_case(case, args.mrcal_python) for case in cases])
        fractions, errors_mm = np.split(scores.mean(axis=0), [2])
        worst_ratio = (scores[:, 2] / scores[:, 3:].min(axis=1)).max()
        fraction_cells = [f"{fraction:.0%}" for fraction in fractions]
        error_cells = [f"{1000 * error_mm:.2f}" for error_mm in errors_mm]
        table.append([name, *fraction_cells, *error_cells, f"{worst_ratio:.2f}"])
    print(format_markdown_table(table))


if __name__ == "__main__":
    main()
