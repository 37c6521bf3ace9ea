"""The accuracy of photometric stereo, and its speed relative to least squares in NumPy.

python -m benchmarks.station.normals [--data=DIR]
"""

import argparse
import functools
import resource
from pathlib import Path

import numpy as np

from benchmarks.timing import measure_median_seconds
from diss_jax.photometry import ball, captures
from diss_jax.photometry.lights import read_lights
from diss_jax.photometry.solver import METHODS, solve_normals
from diss_jax.photometry.stereo import Stereo
from diss_jax.simulation import meshes, render, scenes
from metrology_core.console import format_markdown_table


def compute_angles_deg(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the [...] angles between [..., 3] unit vectors."""
    return np.degrees(np.arccos(np.vecdot(first, second).clip(-1, 1)))


def evaluate_on_studs(capture_count: int) -> list[float]:
    """Returns each method's mean error in degrees, over whole frames of all five stud types."""
    renders = []
    for index in range(capture_count):
        rng = np.random.default_rng([100, index])
        stud = meshes.build_stud("NPSTB"[index % 5])
        renders.append(render.render_capture(rng, stud, scenes.Camera(), range(8)))
    photos = np.hstack([capture.photos for capture in renders])
    true_normals = np.vstack([capture.normals for capture in renders])
    errors_deg = []
    for method in METHODS:
        normals = solve_normals(photos, render.LIGHTS, method)[0]
        errors_deg.append(float(compute_angles_deg(normals, true_normals).mean()))
    return errors_deg


def evaluate_on_diligent(directory: Path, has_intensities: bool = True) -> list[float]:
    """Returns each method's mean error in degrees, over the mask of a DiLiGenT object."""
    true_normals = np.load(directory / "normal_gt.npy")
    object_mask = true_normals.any(axis=-1)
    errors_deg = []
    for method in METHODS:
        intensities_path = directory / "light_intensities.txt" if has_intensities else None
        stereo = Stereo.of_files(directory / "light_directions.txt", method, intensities_path)
        (surface,) = stereo.read(captures.photos_in(directory))
        angles_deg = compute_angles_deg(surface.normals, true_normals)
        errors_deg.append(float(angles_deg[object_mask].mean()))
    return errors_deg


def compute_light_errors_deg(directory: Path) -> np.ndarray:
    """Returns the [light] angles between the mirror ball's estimates and the measured lights."""
    lights = ball.find_lights(captures.photos_in(directory / "chrome")).lights
    return compute_angles_deg(lights, read_lights(directory / "light_directions_measured.txt"))


def _solve_with_numpy(photos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the normals and albedo of [light, height, width] uint8 photos."""
    pseudoinverse = np.linalg.pinv(render.LIGHTS).astype(np.float32) / 255
    normals = np.tensordot(photos.astype(np.float32), pseudoinverse, axes=(0, 1))
    albedo = np.sqrt(np.einsum("...c,...c->...", normals, normals))
    normals /= np.maximum(albedo, 1e-12)[..., None]
    return normals, albedo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of the real datasets")
    data_directory = parser.parse_args().data
    photos = np.random.default_rng(0).integers(0, 255, (8, 2048, 2448), np.uint8)
    solvers = [
        functools.partial(Stereo(render.LIGHTS, method).surfaces, photos) for method in METHODS
    ]
    rows = {"Seconds, 8 x 5 MP": [measure_median_seconds(solver, 9) for solver in solvers]}
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
    numpy_s = measure_median_seconds(lambda: _solve_with_numpy(photos), 9)
    print(f"NumPy's least squares: {numpy_s:.3f} s")
    rows["Rendered studs, degrees"] = evaluate_on_studs(40)
    if data_directory:
        for name in ("diligent-ball", "diligent-cat-8"):
            rows[f"{name}, degrees"] = evaluate_on_diligent(data_directory / name)
            rows[f"{name}, intensities solved"] = evaluate_on_diligent(data_directory / name, False)
        errors = compute_light_errors_deg(data_directory / "psm-uw")
        print(f"Lights: {errors.mean():.2f} degrees on average, and {errors.max():.2f} at most")
    cells = ([name, *(f"{value:.3f}" for value in row)] for name, row in rows.items())
    print(format_markdown_table([["", *METHODS], *cells]))


if __name__ == "__main__":
    main()
