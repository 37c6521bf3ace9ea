"""Samples a random scene: the pose of one stud, its weld, the sheet and their materials.

Coordinates are millimetres in the camera frame: x right, y up, and the camera at the origin
looking along -z.
"""

import dataclasses

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from diss_jax.simulation.meshes import Stud

_SPATTER_MESH = trimesh.creation.icosphere(subdivisions=2)
_BEAD_MESH = trimesh.creation.torus(1, 0.1, major_sections=48, minor_sections=10)


@dataclasses.dataclass(frozen=True)
class Camera:
    """A pinhole camera, and its pose relative to the sheet."""

    size_px: int = 128
    mm_per_px: float = 0.25
    view_tilt_deg: float = 30.0
    distance_mm: float = 250.0
    variation: float = 1.0  # above 1, widens the ranges of views, welds, materials and blur

    @property
    def focal_px(self) -> float:
        return self.distance_mm / self.mm_per_px

    def sample_uniform(self, rng: np.random.Generator, low: float, high: float) -> float:
        """Returns a uniform positive sample. `low` decreases as `variation` increases."""
        return rng.uniform(low * (low / high) ** (self.variation - 1), high)

    def project_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Returns the [..., 2] pixels of [..., 3] points."""
        centred_px = self.focal_px * points_mm[..., :2] / -points_mm[..., 2:] * (1, -1)
        return centred_px + (self.size_px - 1) / 2

    def compute_rays(self, supersampling: int) -> np.ndarray:
        """Returns [row, column, 3] unit directions, `supersampling` per pixel along each axis."""
        sample_indices = np.arange(self.size_px * supersampling)
        offsets_px = (sample_indices + 0.5) / supersampling - self.size_px / 2
        x, y = np.meshgrid(offsets_px, -offsets_px)
        rays = np.stack([x, y, np.full_like(x, -self.focal_px)], axis=-1)
        return (rays / np.linalg.norm(rays, axis=-1, keepdims=True)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Material:
    """A reflectance model with a Lambertian term and a GGX specular term."""

    diffuse: float
    specular: float
    roughness: float


@dataclasses.dataclass(frozen=True)
class Scene:
    """A welded stud on an infinite sheet."""

    mesh: trimesh.Trimesh  # the stud, its weld bead and spatter
    points_mm: np.ndarray  # [keypoint, 3]
    sheet_origin_mm: np.ndarray  # [3]
    sheet_axes: np.ndarray  # [3, 3]: rows are the sheet's x, y and normal
    stud_material: Material
    sheet_material: Material


def _sample_weld(
    rng: np.random.Generator, base_radius_mm: float, camera: Camera
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns (vertices, faces) of an irregular bead and of spatter drops, in the sheet frame."""
    angles = np.arctan2(_BEAD_MESH.vertices[:, 1], _BEAD_MESH.vertices[:, 0])
    unit_circle = np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], axis=-1)
    modulation = sum(
        rng.normal(0, 0.2) * np.cos(harmonic * angles + rng.uniform(0, 7))
        for harmonic in range(1, 6)
    )
    thickness_mm = camera.sample_uniform(rng, 0.4, 1.0) * np.clip(1 + modulation, 0.1, None)
    bead_vertices = unit_circle * (base_radius_mm + rng.uniform(0, 0.6))
    bead_vertices += (_BEAD_MESH.vertices - unit_circle) * 10 * thickness_mm[:, None]
    parts = [(bead_vertices, _BEAD_MESH.faces)]
    for _ in range(rng.integers(0, 8)):
        distance_mm = base_radius_mm + rng.uniform(1, 12)
        azimuth = rng.uniform(0, 2 * np.pi)
        radius_mm = rng.uniform(0.25, 0.9)
        centre_mm = (distance_mm * np.cos(azimuth), distance_mm * np.sin(azimuth), 0)
        parts.append((_SPATTER_MESH.vertices * radius_mm + centre_mm, _SPATTER_MESH.faces))
    return parts


def _sample_translation(
    rng: np.random.Generator, vertices_mm: np.ndarray, camera: Camera
) -> np.ndarray:
    """Returns a [3] translation that puts [vertex, 3] points off centre but inside the frame."""
    lower_mm = vertices_mm[:, :2].min(axis=0)
    upper_mm = vertices_mm[:, :2].max(axis=0)
    field_mm = camera.size_px * camera.mm_per_px
    max_offset_mm = np.clip(
        0.47 * field_mm - (upper_mm - lower_mm) / 2, 0.04 * field_mm, 0.22 * field_mm
    )
    depth_mm = camera.distance_mm * rng.uniform(0.975, 1.025)
    offset_mm = rng.uniform(-max_offset_mm, max_offset_mm)
    return np.append(offset_mm - (lower_mm + upper_mm) / 2, -depth_mm)


def build_welded_mesh(
    rng: np.random.Generator, stud: Stud, sheet_from_stud: Rotation, camera: Camera
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices and faces of a stud and a random weld, at the sheet frame's origin."""
    stud_vertices = sheet_from_stud.apply(np.array(stud.mesh.vertices))
    parts = [(stud_vertices, stud.mesh.faces), *_sample_weld(rng, stud.base_radius_mm, camera)]
    return trimesh.util.append_faces(*zip(*parts, strict=True))


def sample_materials(rng: np.random.Generator, camera: Camera) -> tuple[Material, Material]:
    """Returns random materials for the stud and the sheet."""
    stud_material = Material(
        diffuse=camera.sample_uniform(rng, 0.1, 0.45),
        specular=rng.uniform(0.2, 0.7),
        roughness=rng.uniform(0.2, 0.55),
    )
    sheet_material = Material(
        diffuse=camera.sample_uniform(rng, 0.15, 0.6),
        specular=rng.uniform(0.05, 0.5),
        roughness=rng.uniform(0.3, 0.6),
    )
    return stud_material, sheet_material


def sample_scene(rng: np.random.Generator, stud: Stud, camera: Camera) -> Scene:
    """Returns a scene whose stud is tilted by up to 8 degrees and points up the image."""
    view_tilt_deg = camera.view_tilt_deg + camera.variation**0.5 * rng.uniform(-6, 6)
    roll_deg = rng.uniform(-12, 12)
    camera_from_sheet = Rotation.from_euler("xz", [-view_tilt_deg, roll_deg], degrees=True)
    spin_deg = rng.uniform(0, 360)
    tilt_deg = rng.uniform(0, 8)
    azimuth_deg = rng.uniform(0, 360)
    sheet_from_stud = Rotation.from_euler("zxz", [spin_deg, tilt_deg, azimuth_deg], degrees=True)

    camera_from_stud = camera_from_sheet * sheet_from_stud
    rotated_vertices = camera_from_stud.apply(np.array(stud.mesh.vertices))
    origin_mm = _sample_translation(rng, rotated_vertices, camera)
    vertices, faces = build_welded_mesh(rng, stud, sheet_from_stud, camera)
    mesh = trimesh.Trimesh(camera_from_sheet.apply(vertices) + origin_mm, faces, process=False)
    points_mm = camera_from_stud.apply(stud.points_mm) + origin_mm
    sheet_axes = camera_from_sheet.as_matrix().T
    return Scene(mesh, points_mm, origin_mm, sheet_axes, *sample_materials(rng, camera))
