"""Labelled examples rendered from the user's mesh."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import trimesh
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from diss_jax.datasets import rendered_source
from diss_jax.datasets.examples import Example, ExampleGenerator, Frame
from diss_jax.geometry import CropConfig
from diss_jax.simulation.meshes import Stud
from diss_jax.simulation.scenes import Camera
from diss_jax.simulation.stl import read_stl
from metrology_core.errors import InputError

# Limits on the mesh's bounding box diagonal in the user's images.
_MIN_DIAGONAL_PX = 12
_MAX_DIAGONAL_PX = 4000
_MAX_RENDERED_DIAGONAL_PX = 96  # for a finer camera, the render is upscaled
_MAX_VIEW_TILT_DEG = 60
_MAX_HULL_DISTANCE = 0.05  # of a keypoint outside the mesh, as a fraction of its extents
_RENDER_SIZE_PX = 128
_FOCAL_LENGTH_PX = 1000
_SCENE_VARIATION = 2.5


@dataclasses.dataclass(frozen=True)
class Cad:
    """The mesh of a part that stands on a sheet, and the camera's view of it.

    Attributes:
        mesh: An STL file in millimetres, with z pointing away from the sheet.
        points_mm: Each keypoint's x, y and z in the coordinates of `mesh`.
        mm_per_px: The image scale at the sheet.
        view_tilt_deg: The camera's angle from the sheet normal. The part points up the image.
    """

    mesh: Path
    points_mm: Mapping[str, Sequence[float]]
    mm_per_px: float
    view_tilt_deg: float

    def format_render_settings(self) -> str:
        """Returns every input of the renderer except the mesh content, for the fingerprint."""
        version = rendered_source.RENDERER_VERSION
        return repr((self.points_mm, self.mm_per_px, self.view_tilt_deg, version))


def _check_settings(cad: Cad, keypoints: Sequence[str]) -> None:
    if sorted(keypoints) != sorted(cad.points_mm):
        reason = (
            f"the keypoints {', '.join(cad.points_mm)} differ from those of the labels, "
            f"{', '.join(keypoints)}"
        )
        raise InputError("--mesh_points", reason, "Use the names of the labels")
    if not 0 <= cad.view_tilt_deg <= _MAX_VIEW_TILT_DEG:
        reason = f"a tilt of {cad.view_tilt_deg:g} degrees cannot be rendered"
        raise InputError("--view_tilt_deg", reason, f"Give 0 to {_MAX_VIEW_TILT_DEG} degrees")


def _check_mesh_size(cad: Cad, diagonal_mm: float) -> None:
    if not _MIN_DIAGONAL_PX * cad.mm_per_px <= diagonal_mm <= _MAX_DIAGONAL_PX * cad.mm_per_px:
        reason = (
            f"the mesh is {diagonal_mm:.3g} mm across, which at {cad.mm_per_px:g} mm per pixel "
            f"is not {_MIN_DIAGONAL_PX} to {_MAX_DIAGONAL_PX:,} px"
        )
        raise InputError(cad.mesh, reason, "Export the mesh in millimetres, and check --mm_per_px")


def _check_points(cad: Cad, mesh: trimesh.Trimesh, diagonal_mm: float) -> None:
    """Rejects keypoints that are in other coordinates than the mesh.

    CAD programs can move a mesh until a corner of its bounding box is the origin. Points on the
    part's axis then lie on an edge of that box, so the test uses the convex hull.
    """
    scale_mm = np.maximum(mesh.extents, diagonal_mm / 100)
    vertices = (mesh.vertices - mesh.bounds[0]) / scale_mm
    points = (np.array(list(cad.points_mm.values()), float) - mesh.bounds[0]) / scale_mm
    # The added vertices give a flat mesh a volume.
    vertices = np.vstack([vertices, vertices[:1] + 1e-3 * np.eye(3)])
    planes = ConvexHull(vertices).equations
    distances = (points @ planes[:, :3].T + planes[:, 3]).max(axis=1)
    is_inside = distances <= _MAX_HULL_DISTANCE
    # That edge belongs to the hull of a cuboid.
    is_on_z_axis = not any(x or y for x, y, _ in cad.points_mm.values())
    is_moved = is_on_z_axis and (np.abs(points[:, :2]) <= _MAX_HULL_DISTANCE).all()
    if is_moved or not is_inside.all():
        lower, upper = (", ".join(f"{value:g}" for value in bound) for bound in mesh.bounds)
        name = list(cad.points_mm)[is_inside.argmin()]
        reason = f"{name} lies away from the mesh, which spans ({lower}) to ({upper})"
        x_mm, y_mm, _ = mesh.bounds.mean(axis=0).round(3)
        hint = f"Give points in the mesh file's coordinates; its centre has x={x_mm:g}, y={y_mm:g}"
        raise InputError("--mesh_points", reason, hint)


@dataclasses.dataclass(frozen=True)
class CadRenderer:
    """Renders examples from a validated mesh."""

    cad: Cad
    keypoints: tuple[str, ...]
    stud: Stud
    camera: Camera

    @classmethod
    def from_cad(cls, cad: Cad, keypoints: Sequence[str] | None = None) -> Self:
        """Reads and validates the mesh. `keypoints` are those of the labels, if there are any."""
        keypoints = tuple(keypoints or cad.points_mm)
        _check_settings(cad, keypoints)
        mesh = read_stl(cad.mesh)
        diagonal_mm = float(np.linalg.norm(mesh.extents))
        _check_mesh_size(cad, diagonal_mm)
        _check_points(cad, mesh, diagonal_mm)

        points_mm = np.array([cad.points_mm[name] for name in keypoints], float)
        origin_mm = np.append(mesh.bounds.mean(axis=0)[:2], mesh.bounds[0, 2])
        stud = Stud(mesh.apply_translation(-origin_mm), points_mm - origin_mm)
        mm_per_px = max(cad.mm_per_px, diagonal_mm / _MAX_RENDERED_DIAGONAL_PX)
        # The focal length is fixed, so the camera is farther from a larger part.
        distance_mm = _FOCAL_LENGTH_PX * mm_per_px
        camera = Camera(
            _RENDER_SIZE_PX, mm_per_px, cad.view_tilt_deg, distance_mm, _SCENE_VARIATION
        )
        return cls(cad, keypoints, stud, camera)

    @property
    def upright_points_px(self) -> np.ndarray:
        """The [keypoint, 2] points of the untilted part in the user's pixels, up to a shift."""
        camera_from_sheet = Rotation.from_euler("x", -self.cad.view_tilt_deg, degrees=True)
        return camera_from_sheet.apply(self.stud.points_mm)[:, :2] / self.cad.mm_per_px

    @property
    def image_size(self) -> np.ndarray:
        """The [2] width and height of a render, in the user's pixels."""
        return np.full(2, round(self.camera.size_px * self.camera.mm_per_px / self.cad.mm_per_px))

    def _upscale_frame(self, frame: Frame) -> Frame:
        """Returns a rendered frame at the scale of the user's images."""
        side_px = int(self.image_size[0])
        return frame._replace(
            image=cv2.resize(frame.image, (side_px, side_px), interpolation=cv2.INTER_CUBIC),
            points_px=(frame.points_px + 0.5) * side_px / self.camera.size_px - 0.5,
        )

    def _render_examples(
        self, photo_count: int, crop_config: CropConfig, capture_index: int
    ) -> list[Example]:
        light_count = len(rendered_source.ALL_LIGHTS)
        light_indices = [(capture_index + 3 * index) % light_count for index in range(photo_count)]
        frames = rendered_source.render_stud_frames(
            self.stud,
            seed=0,
            camera=self.camera,
            capture_id=f"render/{capture_index:04}",
            light_indices=light_indices or None,
        )
        return [Example.from_frame(self._upscale_frame(frame), crop_config) for frame in frames]

    def create_generator(
        self, capture_count: int, photo_count: int, crop_config: CropConfig
    ) -> tuple[int, ExampleGenerator]:
        """Returns the number of examples, and a generator of them.

        Each capture gives `photo_count` photos or, if that is 0, one normal map.
        """
        render_examples = functools.partial(self._render_examples, photo_count, crop_config)
        generator = functools.partial(
            rendered_source.generate_in_threads, render_examples, capture_count
        )
        return capture_count * max(photo_count, 1), generator
