"""Ray-casts photos of a stud under a ring of lights.

Vectors are stored by component, as [3, ray]. The number of rays that hit the stud determines how
many random numbers are drawn, so a change in the rounding of depths can change a whole image.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from diss_jax.simulation.meshes import Stud
from diss_jax.simulation.ray_casting import RayCaster
from diss_jax.simulation.scenes import Camera, Scene, sample_scene

type _GridSize = tuple[int, int]  # columns and rows of rays

SUPERSAMPLING = 2  # rays per pixel along each axis
_LIGHT_AZIMUTHS = np.radians(np.arange(0, 360, 45))
_LIGHT_ZENITH = np.radians(35)

# [light, 3] nominal directions. Each capture's true directions are randomly perturbed.
LIGHTS = np.stack(
    [
        np.sin(_LIGHT_ZENITH) * np.cos(_LIGHT_AZIMUTHS),
        np.sin(_LIGHT_ZENITH) * np.sin(_LIGHT_AZIMUTHS),
        np.full_like(_LIGHT_AZIMUTHS, np.cos(_LIGHT_ZENITH)),
    ],
    axis=-1,
)


@dataclasses.dataclass(frozen=True)
class Capture:
    """Photos of one stud under several lights, with their ground truth."""

    photos: np.ndarray  # [light, height, width], linear, 0 to 1 in 8-bit steps
    points_px: np.ndarray  # [keypoint, 2]
    normals: np.ndarray  # [height, width, 3]: the mean true normal of each pixel


@dataclasses.dataclass(frozen=True)
class _RayHits:
    """The first surface point on each camera ray."""

    positions_mm: np.ndarray  # [3, ray]
    normals: np.ndarray  # [3, ray]
    materials: np.ndarray  # [3, ray]: the fields of `Material`
    sheet_view_factors: np.ndarray  # [ray]: the fraction of the hemisphere that the sheet fills


def _dot_vectors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("i...,i...->...", first, second)


def _normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(_dot_vectors(vectors, vectors))


def _sample_smooth_noise(
    rng: np.random.Generator, grid_size: _GridSize, cell_count: float
) -> np.ndarray:
    """Returns [ray] noise of about unit variance, correlated over 1 / `cell_count` of the frame."""
    coarse_noise = rng.standard_normal((int(cell_count) + 2,) * 2, dtype=np.float32)
    return cv2.resize(coarse_noise, grid_size, interpolation=cv2.INTER_CUBIC).ravel()


def _sample_sheet_gradients(
    rng: np.random.Generator, sheet_points_mm: np.ndarray, grid_size: _GridSize
) -> np.ndarray:
    """Returns [2, ray] height gradients at [2, ray] points: grain, waviness, and often a crease."""
    field_mm = np.ptp(sheet_points_mm[0])
    gradients = np.zeros_like(sheet_points_mm)
    grain_length_mm = rng.uniform(0.5, 1.2)
    for length_mm, max_amplitude in ((grain_length_mm, 0.1), (12.0, 0.04)):
        noise = [_sample_smooth_noise(rng, grid_size, field_mm / length_mm) for _ in "xy"]
        gradients += rng.uniform(0.2, 1) * max_amplitude * np.stack(noise)
    if rng.random() < 0.6:
        crease_normal = _normalise_vectors(rng.standard_normal(2, dtype=np.float32))
        offset_mm = rng.uniform(6, 14)
        width_mm = rng.uniform(0.5, 2.0)
        distances = (crease_normal @ sheet_points_mm - offset_mm) / width_mm
        profile = np.exp(-np.minimum(distances**2, 30))
        gradients += rng.uniform(-0.6, 0.6) * profile * crease_normal[:, None]
    return gradients


def _intersect_mesh(
    caster: RayCaster, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the [hit] ray indices, [hit] depths in mm and [3, hit] normals on the mesh."""
    hit_indices, hit_faces = caster.find_first_hits(rays)
    hit_rays = rays.take(hit_indices, axis=1).astype(np.float64)
    first, second, third = caster.get_triangles().swapaxes(0, 1)
    area_vectors = np.cross(second - first, third - second, axis=0)
    normals = _normalise_vectors(area_vectors.take(hit_faces, axis=1))
    # A user's mesh may have faces with reversed winding.
    normals *= -np.sign(_dot_vectors(hit_rays, normals))
    face_offsets_mm = _dot_vectors(first.take(hit_faces, axis=1), normals)
    depths_mm = face_offsets_mm / np.minimum(_dot_vectors(hit_rays, normals), -1e-6)
    return hit_indices, depths_mm, normals


def _cast_rays(
    rng: np.random.Generator,
    scene: Scene,
    caster: RayCaster,
    rays: np.ndarray,
    grid_size: _GridSize,
) -> _RayHits:
    """Returns the first intersections of [3, ray] directions with the sheet or the mesh."""
    sheet_axes = scene.sheet_axes.astype(np.float32)
    sheet_normal = sheet_axes[2]
    origin_mm = scene.sheet_origin_mm.astype(np.float32)
    depths_mm = (origin_mm @ sheet_normal) / (sheet_normal @ rays)
    sheet_points_mm = sheet_axes[:2] @ (rays * depths_mm - origin_mm[:, None])
    gradients = _sample_sheet_gradients(rng, sheet_points_mm, grid_size)
    normals = _normalise_vectors(sheet_normal[:, None] - sheet_axes[:2].T @ gradients)

    hit_indices, hit_depths_mm, face_normals = _intersect_mesh(caster, rays)
    is_above_sheet = hit_depths_mm < depths_mm[hit_indices]
    stud_indices = hit_indices[is_above_sheet]
    depths_mm[stud_indices] = hit_depths_mm[is_above_sheet]
    stud_normals = face_normals.compress(is_above_sheet, axis=1)
    stud_normals += rng.normal(0, 0.04, (len(stud_indices), 3)).T
    normals[:, stud_indices] = _normalise_vectors(stud_normals)

    materials = np.empty_like(rays)
    materials.T[:] = dataclasses.astuple(scene.sheet_material)
    materials.T[stud_indices] = dataclasses.astuple(scene.stud_material)
    stains = np.exp(rng.uniform(0, 0.12) * _sample_smooth_noise(rng, grid_size, 6))
    soot_opacity = rng.uniform(0, 0.5)
    soot_radius_mm = rng.uniform(5, 9)
    squared_radii = _dot_vectors(sheet_points_mm, sheet_points_mm)
    soot = soot_opacity * np.exp(-squared_radii / soot_radius_mm**2)
    soot[stud_indices] = 0
    materials[:2] *= stains * (1 - soot)
    sheet_view_factors = (1 - sheet_normal @ normals) / 2
    return _RayHits(rays * depths_mm, normals, materials, sheet_view_factors)


def _build_shader(
    scene: Scene, caster: RayCaster, hits: _RayHits, rays: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the function from a distant light's [3] direction to [ray] radiance.

    It models Lambert and GGX reflection, shadows, and one bounce from the sheet.
    """
    diffuse, specular, roughness = hits.materials
    half_roughness = roughness / 2
    distribution_slope = roughness**2 - 1
    cos_view = np.maximum(-_dot_vectors(hits.normals, rays), 0.1)
    view_masking = cos_view + half_roughness * (1 - cos_view)
    bounce_factors = (diffuse + specular) * hits.sheet_view_factors * 0.5
    # The offset along the normal prevents self-shadowing.
    shadow_origins_mm = hits.positions_mm + 0.02 * hits.normals

    def compute_radiance(light: np.ndarray) -> np.ndarray:
        cos_light = (light @ hits.normals).clip(0, np.inf)
        cos_halfway = _dot_vectors(hits.normals, _normalise_vectors(light[:, None] - rays))
        distribution = (roughness / (cos_halfway**2 * distribution_slope + 1)) ** 2
        light_masking = cos_light + half_roughness * (1 - cos_light)
        visibility = 1 / (light_masking * view_masking)
        direct = cos_light * (diffuse + specular * distribution * visibility / 4)
        direct[caster.find_occluded(shadow_origins_mm, light, cos_light > 0)] = 0
        sheet_radiance = scene.sheet_material.diffuse * max(float(scene.sheet_axes[2] @ light), 0)
        return direct + bounce_factors * sheet_radiance

    return compute_radiance


def render_scene(
    rng: np.random.Generator,
    scene: Scene,
    rays: np.ndarray,
    camera: Camera,
    light_indices: Sequence[int],
    light_sigma_rad: float = 0.02,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns [light, height, width] photos and [height, width, 3] true normals.

    `rays` is [row, column, 3], with `SUPERSAMPLING` rays per pixel along each axis.
    """
    row_count, column_count, _ = rays.shape
    rays = np.ascontiguousarray(rays.reshape(-1, 3).T)

    def downsample_to_pixels(samples: np.ndarray) -> np.ndarray:
        image_size = (column_count // SUPERSAMPLING, row_count // SUPERSAMPLING)
        return cv2.resize(samples, image_size, interpolation=cv2.INTER_AREA)

    caster = RayCaster(scene.mesh)
    hits = _cast_rays(rng, scene, caster, rays, (column_count, row_count))
    compute_radiance = _build_shader(scene, caster, hits, rays)
    exposure = rng.uniform(0.5, 1.2)
    ambient = rng.uniform(0, 0.04)
    blur_px = camera.sample_uniform(rng, 0.2, 0.7)
    read_noise = camera.sample_uniform(rng, 0.002, 0.008)

    photos = []
    for index in light_indices:
        light = LIGHTS[index] + rng.normal(0, light_sigma_rad, 3)
        light = _normalise_vectors(light).astype(np.float32)
        radiance = compute_radiance(light) * rng.normal(1, 0.03)
        radiance += ambient * hits.materials[0]
        radiance = radiance.reshape(row_count, column_count)
        blurred = cv2.GaussianBlur(radiance, (0, 0), blur_px * SUPERSAMPLING)
        photo = exposure * downsample_to_pixels(blurred)
        photo += rng.standard_normal(photo.shape) * np.sqrt(read_noise**2 + photo / 4000)
        photos.append(np.round(np.clip(photo, 0, 1) * 255) / 255)
    normals = hits.normals.reshape(3, row_count, column_count)
    mean_normals = _normalise_vectors(np.stack(list(map(downsample_to_pixels, normals))))
    return np.stack(photos), np.moveaxis(mean_normals, 0, -1)


@functools.lru_cache(maxsize=1)
def _get_camera_rays(camera: Camera) -> np.ndarray:
    return camera.compute_rays(SUPERSAMPLING)


def render_capture(
    rng: np.random.Generator, stud: Stud, camera: Camera, light_indices: Sequence[int]
) -> Capture:
    """Returns a capture of the stud in a random scene, with one photo per index into `LIGHTS`."""
    scene = sample_scene(rng, stud, camera)
    photos, normals = render_scene(rng, scene, _get_camera_rays(camera), camera, light_indices)
    return Capture(photos, camera.project_points(scene.points_mm), normals)
