"""The split test on real targets: fits the points with even i + j, and scores the odd ones.

python -m benchmarks.planar.split_test dots:IMAGE chessboard:IMAGE ...
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np

from metrology_core.console import format_markdown_table
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.patterns import GridPoints
from planar_jax.boards.scale import Scale
from planar_jax.metric_map.fitting import Fit
from planar_jax.metric_map.map_sampling import build_plane_maps
from planar_jax.metric_map.solver import solve_lens_model, solve_metric_map


def _compute_held_out_rms_px(fit: Fit, held_out: GridPoints) -> float:
    """Returns the RMS error through the sampled map, inside or outside its valid region."""
    (camera,) = build_plane_maps(fit, pitch_mm=1, with_covariance=False)
    board_points = np.insert(fit.problem.grid_indices[fit.inlier_mask], 2, 1, axis=1)
    plane_points = fit.linearisation.plane_points[fit.inlier_mask]
    plane_from_board = np.linalg.lstsq(board_points, plane_points)[0]
    expected_points = np.insert(held_out.indices, 2, 1, axis=1) @ plane_from_board
    residuals = camera.unproject_pixels(held_out.pixels) - expected_points
    residuals_px = np.vecmat(residuals, np.linalg.inv(camera.compute_jacobians(held_out.pixels)))
    return float(np.sqrt(np.mean(np.linalg.norm(residuals_px, axis=1) ** 2)))


def run_split_test(path: Path, board_kind: str) -> dict[str, float]:
    """Returns the detected point count, and each model's RMS error on the odd ones in pixels."""
    (photo,) = detect_photos([path], board_kind)
    assert photo.grid
    is_odd = photo.grid.indices.sum(axis=1) % 2 == 1
    photos = [dataclasses.replace(photo, grid=photo.grid[~is_odd])]
    scale = Scale(1.0)
    fits = {model: solve_lens_model(photos, scale, model) for model in ("homography", "brown")}
    fits["map"] = solve_metric_map(photos, scale)
    rms_px = {name: _compute_held_out_rms_px(fit, photo.grid[is_odd]) for name, fit in fits.items()}
    return {"points": len(photo.grid), **rms_px}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", metavar="KIND:IMAGE")
    table = [["Image", "Points", "Homography, px", "Brown, px", "Metric map, px"]]
    for target in parser.parse_args().targets:
        board_kind, _, filename = target.partition(":")
        path = Path(filename)
        point_count, *errors_px = run_split_test(path, board_kind).values()
        table.append([path.name, str(point_count), *(f"{rms_px:.3f}" for rms_px in errors_px)])
    print(format_markdown_table(table))


if __name__ == "__main__":
    main()
