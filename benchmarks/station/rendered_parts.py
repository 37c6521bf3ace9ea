"""Renders parts with known defects at the tutorial's station, inspects them and scores the results.

    python -m benchmarks.station.rendered_parts STUD_DEMO [--parts=70]

STUD_DEMO is the directory in which the stud tutorial ran.
"""

import argparse
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.station.verdicts import inspect_and_score
from diss_jax.inspection import demo
from diss_jax.simulation import meshes

_DEFECTS = (
    *("", "shifted", "leaning", "short", "short_leaning", "missing", "raised_shifted"),
    *("no_thread", "spatter", "doubled"),
)
_SPATTER_RADIUS_MM = 0.75
_THREAD_RADIUS_MM = 3.0


def build_defective_mesh(defect: str, *positions_mm: np.ndarray) -> trimesh.Trimesh:
    """Returns the standard stud with `no_thread`, or with `spatter` or `doubled` at [3] points."""
    mesh = meshes.build_stud("S").mesh.copy()
    if defect == "spatter":
        drop = trimesh.creation.icosphere(2, _SPATTER_RADIUS_MM)
        return sum((drop.copy().apply_translation(item) for item in positions_mm), mesh)
    if defect == "doubled":
        return sum((mesh.copy().apply_translation(item * [2, 2, 0]) for item in positions_mm), mesh)
    vertices = mesh.vertices.copy()
    radii_mm = np.hypot(*vertices[:, :2].T)
    is_thread = (radii_mm > 0) & (radii_mm < _THREAD_RADIUS_MM) & (vertices[:, 2] < demo.LENGTH_MM)
    vertices[is_thread, :2] *= _THREAD_RADIUS_MM / radii_mm[is_thread, None]
    return trimesh.Trimesh(vertices, mesh.faces, process=False)


def _sample_part(rng: np.random.Generator, defect: str) -> dict[str, demo.StudGroundTruth]:
    """Returns good studs, of which one has `defect`. Its size is that in `studs/panels`."""
    studs = demo.sample_studs(rng, 0.35, 2, 0.1, 0.1)
    name = str(rng.choice(list(studs)))
    stud, nominal_mm = studs[name], np.array(demo.NOMINALS_MM[name])
    angle = rng.uniform(0, 2 * np.pi)
    direction = np.array([np.cos(angle), np.sin(angle)])
    match defect:
        case "shifted":
            stud = stud._replace(position_mm=nominal_mm + 1.6 * direction)
        case "leaning":
            stud = stud._replace(tilt_deg=7 * direction)
        case "short":
            stud = stud._replace(length_mm=demo.LENGTH_MM - 1.5)
        case "short_leaning":
            stud = stud._replace(length_mm=demo.LENGTH_MM - 2.5, tilt_deg=np.array([0, 7.0]))
        case "missing":  # only the weld bead is left above the sheet
            stud = stud._replace(
                mesh=meshes.build_stud("S").mesh.copy().apply_translation([0, 0, -20])
            )
        case "raised_shifted":
            studs = {key: item._replace(sheet_height_mm=1.2) for key, item in studs.items()}
            stud = studs[name]._replace(position_mm=nominal_mm - [0, 1.35])
        case "no_thread" | "spatter" | "doubled":
            position_mm = np.append((_THREAD_RADIUS_MM + 0.1) * direction, rng.uniform(3, 14))
            stud = stud._replace(mesh=build_defective_mesh(defect, position_mm))
    return studs | {name: stud._replace(defect=defect)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo_directory", type=Path)
    parser.add_argument("--parts", type=int, default=70)
    parser.add_argument("--seed", type=int, default=1000, help="lower seeds were used for tuning")
    args = parser.parse_args()
    directory = args.demo_directory / f"seed{args.seed}"
    if not (directory / "truth.csv").exists():
        rng = np.random.default_rng(args.seed)
        parts = [_sample_part(rng, _DEFECTS[index % len(_DEFECTS)]) for index in range(args.parts)]
        demo.write_parts(directory, parts, args.seed)
    two_cameras = demo.format_stations_file()
    for count, text in {2: two_cameras, 1: two_cameras.partition("[stations.right]")[0]}.items():
        stations_path = args.demo_directory / f"cameras{count}.toml"
        stations_path.write_text(text)
        results_path = args.demo_directory / f"{directory.name}-{count}.csv"
        inspect_and_score(stations_path, directory, directory / "truth.csv", results_path)


if __name__ == "__main__":
    main()
