"""Renders a two-camera station's board, mirror ball and stud photos, with their ground truth."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import trimesh
from scipy.spatial.transform import Rotation

from diss_jax.labels import coco
from diss_jax.simulation import meshes, render, scenes
from metrology_core import images
from metrology_core.io import tables
from metrology_core.io.files import check_directory_empty, write_text
from metrology_core.runtime.threads import map_in_threads
from planar_jax.boards.patterns import Board
from planar_jax.simulation import rig

IMAGE_SIZE = (384, 288)
PRINTED_BOARD = rig.PrintedBoard(Board("chessboard", (11, 6)), pitch_mm=7, misprint_mm=0.01, seed=5)
NOMINALS_MM = {"A": (-27.0, 2.0), "B": (0.0, -4.0), "C": (27.0, 2.0)}
DATUMS_MM = np.array([[-32.0, -14.0], [32.0, -14.0]])
LENGTH_MM = 16.0
# For each tilted board photo: the camera's `angle_deg` and `tilt_deg`, and the board's y in mm.
_BOARD_VIEWS = ((25, 0, 0), (0, 25, -10), (-22, -22, 10), (25, -25, -10), (-20, 22, 10))
_FLAT_BOARD_AZIMUTH_DEG = 25.0  # between the cameras, so that both see all of it
_AXIS_SIGNS = np.array([1, -1, -1])  # converts between OpenCV's axes and those with y up


class DemoCamera(NamedTuple):
    """A camera with its own ring of lights, rotated by `azimuth_deg` about the sheet's normal."""

    optics: rig.Camera
    azimuth_deg: float

    @property
    def drawing_from_plane(self) -> np.ndarray:
        """The [3, 3] rotation from the axes of the unrotated camera's plane, with y up."""
        return Rotation.from_euler("z", self.azimuth_deg, degrees=True).as_matrix()

    def project_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Returns the [point, 2] pixels of [point, 3] points in the drawing."""
        points_mm = points_mm @ self.drawing_from_plane
        return self.optics.project(points_mm[:, :2] * _AXIS_SIGNS[:2], points_mm[:, 2])


CAMERAS = {
    name: DemoCamera(
        rig.Camera(seed, 0, -30, 0.1, 0.7, (-0.2, 0.2, 0, 0, 0), IMAGE_SIZE, 250, 1000 / 384),
        azimuth_deg,
    )
    for name, seed, azimuth_deg in (("left", 5, 0), ("right", 6, 50))
}


class StudGroundTruth(NamedTuple):
    """One stud's true pose and dimensions, in the drawing's axes.

    `mesh` replaces the standard stud, and has the length `LENGTH_MM`.
    """

    position_mm: np.ndarray  # [2]
    tilt_deg: np.ndarray  # [2]
    length_mm: float = LENGTH_MM
    sheet_height_mm: float = 0.0
    defect: str = ""
    mesh: trimesh.Trimesh | None = None

    @property
    def sheet_from_stud(self) -> Rotation:
        return Rotation.from_rotvec([-self.tilt_deg[1], self.tilt_deg[0], 0], degrees=True)

    @property
    def base_mm(self) -> np.ndarray:
        """The [3] point at which the stud's axis meets the sheet."""
        return np.array([*self.position_mm, self.sheet_height_mm])

    @property
    def points_mm(self) -> np.ndarray:
        """The [2, 3] base and tip."""
        return self.sheet_from_stud.apply([[0, 0, 0], [0, 0, self.length_mm]]) + self.base_mm


def _sample_disc(rng: np.random.Generator, radius: float) -> np.ndarray:
    """Returns a [2] point from the uniform distribution on a disc around the origin."""
    angle = rng.uniform(0, 2 * np.pi)
    return radius * np.sqrt(rng.random()) * np.array([np.cos(angle), np.sin(angle)])


def sample_studs(
    rng: np.random.Generator,
    max_offset_mm: float,
    max_tilt_deg: float,
    sheet_tolerance_mm: float = 0,
    length_tolerance_mm: float = 0,
) -> dict[str, StudGroundTruth]:
    """Returns one part's studs, with uniform deviations from nominal up to these limits."""
    sheet_height_mm = rng.uniform(-sheet_tolerance_mm, sheet_tolerance_mm)
    return {
        name: StudGroundTruth(
            nominal_mm + _sample_disc(rng, max_offset_mm),
            _sample_disc(rng, max_tilt_deg),
            LENGTH_MM + rng.uniform(-length_tolerance_mm, length_tolerance_mm),
            sheet_height_mm,
        )
        for name, nominal_mm in NOMINALS_MM.items()
    }


def render_capture(
    rng: np.random.Generator, studs: dict[str, StudGroundTruth], camera: DemoCamera
) -> np.ndarray:
    """Returns [light, height, width] uint8 photos. Equal `rng` states give equal welds."""
    standard_stud = meshes.build_stud("S")
    settings = scenes.Camera()
    optics = camera.optics
    camera_from_plane = _AXIS_SIGNS[:, None] * optics.camera_from_plane.as_matrix() * _AXIS_SIGNS
    camera_centre_mm = optics.centre_mm * [1, -1, 1]

    def convert_to_camera(points_mm: np.ndarray) -> np.ndarray:
        return (points_mm @ camera.drawing_from_plane - camera_centre_mm) @ camera_from_plane.T

    stud_meshes = []
    for stud in studs.values():
        mesh = standard_stud.mesh if stud.mesh is None else stud.mesh
        scaled_vertices = mesh.vertices * [1, 1, stud.length_mm / LENGTH_MM]
        mesh = trimesh.Trimesh(scaled_vertices, mesh.faces, process=False)
        rotation = stud.sheet_from_stud * Rotation.from_euler("z", rng.uniform(0, 7))
        vertices, faces = scenes.build_welded_mesh(
            rng, dataclasses.replace(standard_stud, mesh=mesh), rotation, settings
        )
        stud_meshes.append((vertices + stud.base_mm, faces))
    vertices, faces = trimesh.util.append_faces(*zip(*stud_meshes, strict=True))
    mesh = trimesh.Trimesh(convert_to_camera(vertices), faces, process=False)
    sheet_origin = convert_to_camera(stud.base_mm)  # any base is on the sheet
    materials = scenes.sample_materials(rng, settings)
    scene = scenes.Scene(mesh, np.zeros((0, 3)), sheet_origin, camera_from_plane.T, *materials)

    zoom = (1, render.SUPERSAMPLING, render.SUPERSAMPLING)
    x, y = scipy.ndimage.zoom(optics.plane_mm, zoom, order=1, mode="nearest", grid_mode=True)
    rays = (np.dstack([x, -y, 0 * x]) - camera_centre_mm) @ camera_from_plane.T
    rays = (rays / np.linalg.norm(rays, axis=-1, keepdims=True)).astype(np.float32)
    light_indices = range(len(render.LIGHTS))
    photos, _ = render.render_scene(rng, scene, rays, settings, light_indices, light_sigma_rad=0)
    return np.rint(255 * photos).astype(np.uint8)


def render_mirror_ball(rng: np.random.Generator, lights: np.ndarray = render.LIGHTS) -> np.ndarray:
    """Returns [light, height, width] uint8 photos of a mirror ball on a dim background."""
    y, x = np.indices(IMAGE_SIZE[::-1])
    radius_px = 90
    normal_x = (x - 200.3) / radius_px
    normal_y = (121.6 - y) / radius_px
    normal_z = np.sqrt(np.maximum(1 - normal_x**2 - normal_y**2, 0))
    normals = np.dstack([normal_x, normal_y, normal_z])
    reflected_rays = 2 * normals[..., 2:] * normals - [0, 0, 1]
    coverage = np.clip((1 - np.hypot(normal_x, normal_y)) * radius_px + 0.5, 0, 1)
    cosines = np.minimum(reflected_rays @ lights.T, 1)
    highlights = 4 * np.exp(600 * (cosines - 1)).transpose(2, 0, 1)
    background = 0.1 + 0.03 * np.sin(x / 23 + y / 40)
    photos = 255 * (coverage * (highlights + 0.02) + (1 - coverage) * background)
    return np.clip(photos + rng.normal(0, 1, photos.shape), 0, 255).astype(np.uint8)


def format_stations_file() -> str:
    """Returns the TOML text of the rendered station."""
    datums_px = CAMERAS["left"].project_points(np.insert(DATUMS_MM, 2, 0, axis=1))
    datums = np.column_stack([datums_px.round(2), DATUMS_MM]).tolist()
    studs = "".join(
        f"studs.{name}.nominal_mm = {list(nominal_mm)}\n"
        for name, nominal_mm in NOMINALS_MM.items()
    )
    return f"""\
format_version = 1
model = "run"
calibration = "rig.npz"
stud_length_mm = {LENGTH_MM}
length_tolerance_mm = 0.5
sheet_tolerance_mm = 0.5
position_tolerance_mm = 1.0
lean_tolerance_deg = 5.0

[stations.left]
camera = "left"
datums = {datums}  # pixel x, pixel y, x_mm, y_mm
{studs}
[stations.right]
camera = "right"
triangulate_with = "left"
"""


def _write_capture(directory: Path, photos: np.ndarray) -> None:
    for index, photo in enumerate(photos):
        images.write_image(directory / f"{index}.png", photo, durable=False)


def _write_captures(
    captures: list[tuple[Path, list[int], dict[str, StudGroundTruth], str]], description: str
) -> None:
    """Renders each (directory, seed, studs, camera name)."""

    def write_capture(index: int) -> None:
        directory, seed, studs, camera_name = captures[index]
        photos = render_capture(np.random.default_rng(seed), studs, CAMERAS[camera_name])
        _write_capture(directory, photos)

    list(map_in_threads(write_capture, range(len(captures)), description, "capture"))


def write_parts(output_directory: Path, parts: list[dict[str, StudGroundTruth]], seed: int) -> None:
    """Writes each part's captures, in `00/left/`, `00/right/` and so on, and `truth.csv`."""
    captures = [
        (output_directory / f"{index:02}" / camera_name, [seed, index], studs, camera_name)
        for index, studs in enumerate(parts)
        for camera_name in CAMERAS
    ]
    _write_captures(captures, "Rendering parts")
    rows = (
        [f"{index:02}", name, stud.defect, *stud.base_mm, stud.length_mm, np.hypot(*stud.tilt_deg)]
        for index, studs in enumerate(parts)
        for name, stud in studs.items()
    )
    header = ["part", "stud", "defect", "x_mm", "y_mm", "z_mm", "length_mm", "lean_deg"]
    tables.write_table(output_directory / "truth.csv", header, rows)


def _write_board_photos(directory: Path, rng: np.random.Generator) -> None:
    """Writes both cameras' photos of one flat board, and each one's own tilted boards."""
    for name, camera in CAMERAS.items():
        angle_rad = np.radians(camera.azimuth_deg - _FLAT_BOARD_AZIMUTH_DEG)  # y is down
        photo = rig.render_board(camera.optics, PRINTED_BOARD, np.array([0, 0, angle_rad]), rng)
        images.write_image(directory / name / "flat.png", photo)
    views = itertools.product(CAMERAS.items(), _BOARD_VIEWS)
    for index, ((name, camera), (angle_deg, tilt_deg, y_mm)) in enumerate(views):
        optics = dataclasses.replace(camera.optics, angle_deg=angle_deg, tilt_deg=tilt_deg)
        pose = rng.uniform(-1, 1, 3) * [3, 2, 0.1] + [0, y_mm, 0]
        photo = rig.render_board(optics, PRINTED_BOARD, pose, rng)
        images.write_image(directory / name / f"tilted{index}.png", photo)


def _write_labelled_captures(directory: Path, rng: np.random.Generator, count: int) -> None:
    """Writes captures from the cameras in turn, and their labels."""
    captures = [
        (directory / f"{index:02}", [1, index], sample_studs(rng, 2.5, 8), camera_name)
        for index, camera_name in zip(range(count), itertools.cycle(CAMERAS), strict=False)
    ]
    _write_captures(captures, "Rendering labelled captures")
    instances = [
        (f"{path.name}/0.png", IMAGE_SIZE, CAMERAS[camera_name].project_points(stud.points_mm))
        for path, _, studs, camera_name in captures
        for stud in studs.values()
    ]
    coco.write_coco(directory / "labels.json", "stud", meshes.KEYPOINT_NAMES, instances, "Rendered")


def _write_inspected_parts(directory: Path, rng: np.random.Generator, part_count: int) -> None:
    """Writes parts that are in tolerance, except for the last one."""
    parts = [sample_studs(rng, 0.5, 3, 0.1, 0.1) for _ in range(part_count)]
    last_part = parts[-1]
    shifted_mm = np.add(NOMINALS_MM["B"], [1.3, 0.7])
    last_part["A"] = last_part["A"]._replace(length_mm=LENGTH_MM - 1.5, defect="short")
    last_part["B"] = last_part["B"]._replace(position_mm=shifted_mm, defect="shifted")
    last_part["C"] = last_part["C"]._replace(tilt_deg=np.array([-6.5, 2.5]), defect="leaning")
    write_parts(directory, parts, seed=2)


def write_demo(output_directory: Path, labelled_count: int = 20, part_count: int = 6) -> None:
    """Writes board and ball photos, labelled captures, parts to inspect, and a stations file."""
    check_directory_empty(output_directory)
    rng = np.random.default_rng(0)
    _write_board_photos(output_directory / "board", rng)
    _write_capture(output_directory / "ball", render_mirror_ball(rng))
    _write_labelled_captures(output_directory / "labelled", rng, labelled_count)
    _write_inspected_parts(output_directory / "parts", rng, part_count)
    write_text(output_directory / "stations.toml", format_stations_file())
