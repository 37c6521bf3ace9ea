"""The paper's five stud types as meshes, in millimetres, standing on z = 0 along +z.

The paper names the types but gives no sizes. These follow its description: N, P and S are
large and detailed, T and B small and plain.
"""

import dataclasses
import functools

import numpy as np
import trimesh

KEYPOINT_NAMES = ("base", "tip")

type _Profile = list[tuple[float, float]]  # (radius, height) in mm, from the sheet upwards


@dataclasses.dataclass(frozen=True)
class Stud:
    """A mesh that stands on z = 0, and its keypoints."""

    mesh: trimesh.Trimesh
    points_mm: np.ndarray  # [keypoint, 3]

    @property
    def base_radius_mm(self) -> float:
        """The largest distance from the z axis within 0.5 mm of the sheet."""
        vertices = self.mesh.vertices
        base_vertices = vertices[vertices[:, 2] < vertices[:, 2].min() + 0.5]
        return float(np.linalg.norm(base_vertices[:, :2], axis=-1).max())


def _build_flange(radius: float, height: float) -> _Profile:
    return [(radius, 0), (radius, height - 0.3), (radius - 0.3, height)]


def _build_thread(radius: float, pitch: float, start: float, end: float) -> _Profile:
    """Returns a threaded shank with a chamfered end. Rings approximate the helix."""
    heights = np.arange(start, end - 1, pitch / 2)
    rings = [(radius - 0.55 * pitch * (index % 2), float(z)) for index, z in enumerate(heights)]
    return [*rings, (radius, end - 0.8), (radius - 0.8, end)]


def _build_ball(radius: float, centre_height: float) -> _Profile:
    angles = np.radians(np.linspace(-55, 85, 15))
    return [(radius * np.cos(angle), centre_height + radius * np.sin(angle)) for angle in angles]


def _revolve_profile(profile: _Profile, side_count: int = 48) -> trimesh.Trimesh:
    closed_profile = [(0, profile[0][1]), *profile, (0, profile[-1][1])]
    return trimesh.creation.revolve(np.array(closed_profile), sections=side_count)


@functools.cache
def build_stud(stud_type: str) -> Stud:
    """Returns type N (nut bolt), P (flat bolt), S (standard bolt), T (T-bolt) or B (ball stud)."""
    profiles: dict[str, _Profile] = {
        "N": _build_flange(7.5, 1.2) + _build_thread(4, 1.25, 1.2, 18),
        "P": _build_flange(8, 1.8) + _build_thread(4, 1.25, 1.8, 14),
        "S": _build_flange(4.5, 1) + _build_thread(3, 1, 1, 16),
        "T": [*_build_flange(4, 1), (2.2, 1), (2.2, 11), (4, 11), (4, 12.6), (3.5, 13)],
        "B": [*_build_flange(4.5, 1), (2.8, 1.5), (2.2, 6), *_build_ball(4, 10)],
    }
    mesh = _revolve_profile(profiles[stud_type])
    if stud_type == "N":
        nut = _revolve_profile([(7, 1.2), (7, 6.4), (6, 7.2)], side_count=6)
        mesh = mesh + nut
    return Stud(mesh, np.array([[0, 0, 0], [0, 0, mesh.bounds[1, 2]]]))
