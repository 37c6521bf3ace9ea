"""Simulated photos of backlit prismatic parts with exact dimensions, for the rig's cameras."""

import dataclasses
from collections.abc import Callable, Sequence

import cv2
import numpy as np
import scipy.special

from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy, dot
from planar_jax.simulation import rig

# From complex points in mm to their distance from the outline, which is negative inside the part.
type SignedDistance = Callable[[np.ndarray], np.ndarray]

_HEIGHT_SAMPLE_COUNT = 9
_SUPERSAMPLING_FACTOR = 2
BRACKET_CORNERS_MM = (-30 - 18j, 30 - 18j, 30 + 6j, 18 + 18j, -30 + 18j)
BRACKET_BORE_MM = 14, -15  # diameter and centre
BRACKET_HOLE_MM = 8, 15 - 5j


def make_disc(diameter_mm: float, centre: complex = 0) -> SignedDistance:
    """Returns the signed distance function of a disc."""
    return lambda points: np.abs(points - centre) - diameter_mm / 2


def make_polygon(corners: Sequence[complex]) -> SignedDistance:
    """Returns the signed distance function of a convex polygon, clockwise in the image."""
    starts = np.array(corners)
    normals = -1j * np.sign(np.roll(starts, -1) - starts)
    sides = list(zip(starts.tolist(), normals.tolist(), strict=True))
    return lambda points: np.max([dot(points - start, normal) for start, normal in sides], axis=0)


def add_solids(*solids: SignedDistance) -> SignedDistance:
    """Returns the signed distance function of the union of `solids`."""
    return lambda points: np.min([solid(points) for solid in solids], axis=0)


def make_box(size_mm: complex, centre: complex = 0, direction: complex = 1) -> SignedDistance:
    """Returns the signed distance function of a rectangle, whose x axis is `direction`."""
    corners = np.array([-size_mm, size_mm.conjugate(), size_mm, -size_mm.conjugate()]) / 2
    return make_polygon((centre + direction * corners).tolist())


def subtract_holes(solid: SignedDistance, *holes: SignedDistance) -> SignedDistance:
    """Returns the signed distance function of `solid` minus `holes`."""
    return lambda points: np.max([solid(points), *(-hole(points) for hole in holes)], axis=0)


@dataclasses.dataclass(frozen=True)
class Part:
    """A right prism on the plane, whose outline lies within `radius_mm` of its origin."""

    signed_distance: SignedDistance
    radius_mm: float
    position_mm: complex = 0
    rotation_deg: float = 0.0
    height_mm: float = 0.0

    def turn_over(self) -> "Part":
        """Returns the part mirrored in its own x axis."""
        return dataclasses.replace(
            self, signed_distance=lambda points: self.signed_distance(points.conj())
        )

    def cut_out(self, hole: SignedDistance) -> "Part":
        """Returns the part without the material in `hole`."""
        return dataclasses.replace(self, signed_distance=subtract_holes(self.signed_distance, hole))

    def scale_outline(self, factor: float) -> "Part":
        """Returns the part with its outline, but not its thickness, scaled by `factor`."""
        return dataclasses.replace(
            self,
            signed_distance=lambda points: factor * self.signed_distance(points / factor),
            radius_mm=factor * self.radius_mm,
        )


def make_bracket(
    position_mm: complex = 0,
    rotation_deg: float = 0,
    height_mm: float = 0,
    bore_mm: float = BRACKET_BORE_MM[0],
) -> Part:
    """Returns a 60 x 36 mm plate with a chamfered corner and two holes."""
    holes = make_disc(bore_mm, BRACKET_BORE_MM[1]), make_disc(*BRACKET_HOLE_MM)
    signed_distance = subtract_holes(make_polygon(BRACKET_CORNERS_MM), *holes)
    return Part(signed_distance, 36, position_mm, rotation_deg, height_mm)


def _render_coverage(camera: rig.Camera, part: Part) -> tuple[tuple[slice, slice], np.ndarray]:
    """Returns a window of the image, and the fraction of each of its pixels that `part` covers."""
    unit_circle = np.exp(1j * np.linspace(0, 2 * np.pi, 40))
    boundary_mm = convert_to_xy(part.position_mm + (part.radius_mm + 1) * unit_circle)
    pixels = np.vstack([camera.project(boundary_mm), camera.project(boundary_mm, part.height_mm)])
    left, top = np.clip(pixels.min(axis=0), 0, camera.size).astype(int)
    right, bottom = np.clip(pixels.max(axis=0), 0, camera.size).astype(int)
    window = np.s_[top:bottom, left:right]
    plane_mm = np.moveaxis(camera.plane_mm[:, *window], 0, -1)
    plane_mm = cv2.resize(plane_mm, None, fx=_SUPERSAMPLING_FACTOR, fy=_SUPERSAMPLING_FACTOR)
    points_mm = convert_to_complex(plane_mm).astype(np.complex64)
    nadir_mm = complex(*camera.centre_mm[:2])
    camera_height_mm = float(camera.centre_mm[2])
    part_from_plane = complex(np.exp(-1j * np.radians(part.rotation_deg)))

    def compute_distances(ray_ends_mm: np.ndarray, height_mm: float) -> np.ndarray:
        ray_points_mm = nadir_mm + (ray_ends_mm - nadir_mm) * (1 - height_mm / camera_height_mm)
        return part.signed_distance((ray_points_mm - part.position_mm) * part_from_plane)

    distances_mm = compute_distances(points_mm, 0)
    sample_spacing_mm = np.abs(np.gradient(points_mm, axis=0))
    if part.height_mm:
        # A ray is blocked if it is inside the outline at any height, which matters near an edge.
        wall_mm = np.abs(points_mm - nadir_mm) * part.height_mm / camera_height_mm
        band = np.abs(distances_mm) < 2 * wall_mm + 4 * sample_spacing_mm
        heights_mm = np.linspace(0, part.height_mm, _HEIGHT_SAMPLE_COUNT).tolist()
        layers_mm = [compute_distances(points_mm[band], height_mm) for height_mm in heights_mm]
        distances_mm[band] = np.min(layers_mm, axis=0)
    coverage = scipy.special.ndtr(-distances_mm / (0.5 * sample_spacing_mm)).astype("f")
    return window, cv2.resize(coverage, (right - left, bottom - top), interpolation=cv2.INTER_AREA)


def render_parts(
    camera: rig.Camera,
    parts: Sequence[Part],
    rng: np.random.Generator,
    blur_px: float = 0.7,
    noise: float = rig.NOISE_SIGMA,
) -> np.ndarray:
    """Returns a [height, width] uint8 photo in linear light; `noise` is a sigma in grey levels."""
    transmittance = np.ones(camera.size[::-1], "f")
    for part in parts:
        window, coverage = _render_coverage(camera, part)
        transmittance[window] *= 1 - coverage
    blurred = cv2.GaussianBlur(transmittance, (0, 0), blur_px)
    image = rig.compute_illumination(camera) * (8 + 210 * blurred)
    image += noise * rng.standard_normal(image.shape, "f")
    return np.clip(image + 0.5, 0, 255).astype(np.uint8)


def apply_webcam_processing(image: np.ndarray) -> np.ndarray:
    """Returns a linear uint8 photo after gamma encoding, sharpening and JPEG compression."""
    encoded = 255 * (image.astype("f") / 255) ** (1 / 2.2)
    encoded += 0.8 * (encoded - cv2.GaussianBlur(encoded, (0, 0), 1.2))
    quantised = np.clip(encoded + 0.5, 0, 255).astype(np.uint8)
    jpeg = cv2.imencode(".jpg", quantised, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
