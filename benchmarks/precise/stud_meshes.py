"""Writes the meshes of the shape benchmark as STL files, for a path tracer to render.

    python -m benchmarks.precise.stud_meshes DIRECTORY

Each is in millimetres, with its base at the origin and its axis along +z.
"""

import argparse
from pathlib import Path

import trimesh

# (radius, height) pairs from the foot to the tip.
_PROFILES_MM = {
    # The flange stands clear of the sheet, and occludes the foot and the weld bead.
    "flanged": [(2, 0), (2, 1.6), (5.5, 1.6), (5.5, 2.6), (2.5, 3), (2.5, 13.4), (1.9, 14)],
    # The head occludes the base from 30 degrees off the axis.
    "headed": [(2.2, 0), (2.2, 6.5), (5.5, 6.5), (5.5, 8.2), (4.7, 9)],
    "ball": [
        *[(3.4, 0), (3.4, 1), (1.8, 2.4), (1.8, 6.4), (2.9, 7.2), (3.7, 8.5)],
        *[(4, 10), (3.7, 11.5), (2.8, 12.8), (1.5, 13.7), (0.5, 14)],
    ],
    "hexagon": [(2.5, 0), (2.5, 14.4), (2, 15)],
}
_NUT_PROFILE_MM = [(4.8, 0.6), (4.8, 4.2)]


def _revolve_profile(profile_mm: list, section_count: int) -> trimesh.Trimesh:
    closed_profile_mm = [(0, profile_mm[0][1]), *profile_mm, (0, profile_mm[-1][1])]
    return trimesh.creation.revolve(closed_profile_mm, sections=section_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    meshes = {name: _revolve_profile(profile, 64) for name, profile in _PROFILES_MM.items()}
    meshes["hexagon"] += _revolve_profile(_NUT_PROFILE_MM, 6)
    for name, mesh in meshes.items():
        mesh.export(output_directory / f"{name}.stl")


if __name__ == "__main__":
    main()
