"""Rendered parts with known sizes, and plans for them."""

import numpy as np

from planar_jax.gauging.optics import MeasurementImage
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.teaching import Teacher
from planar_jax.geometry.shapes import Pose
from planar_jax.simulation import rig, silhouettes
from planar_jax.simulation.silhouettes import Part, make_disc, subtract_holes
from planar_jax.web.snapping import snap_click

WASHER_DIAMETERS_MM = (24.0, 10.0)

# Each characteristic's measurement, its clicks as (snap kind, x + iy in mm), and its true value.
BRACKET_CHARACTERISTICS: list[tuple[str, list[tuple[str, complex]], float]] = [
    ("diameter", [("circle", -15)], 14.0),
    ("diameter", [("circle", 15 - 5j)], 8.0),
    ("roundness", [("circle", -15)], 0.0),
    ("distance", [("circle", -15), ("circle", 15 - 5j)], abs(30 - 5j)),
    ("width", [("line", -18j), ("line", 18j)], 36.0),
    ("width", [("line", -30), ("line", 30 - 6j)], 60.0),
    ("angle", [("line", 24 + 12j), ("line", 18j)], 135.0),
    ("straightness", [("line", -18j)], 0.0),
    ("distance", [("line", -30), ("circle", -15)], 15.0),
    ("distance", [("position", -30 - 18j), ("position", 30 - 18j)], 60.0),
]


def make_washers(height_mm: float) -> list[Part]:
    """Returns nine washers in a grid across the field."""
    washer = subtract_holes(*map(make_disc, WASHER_DIAMETERS_MM))
    return [
        Part(washer, 12, complex(x, y), 0, height_mm) for x in (-58, 0, 58) for y in (-34, 0, 34)
    ]


def teach_bracket_plan(
    shot: MeasurementImage, camera: rig.Camera, tolerance_mm: float = 0.3
) -> Plan:
    """Returns the plan of `BRACKET_CHARACTERISTICS`, clicked on a bracket at the origin."""
    teacher = Teacher(shot)
    characteristics = []
    for measurement, clicks, _ in BRACKET_CHARACTERISTICS:
        points_mm = np.array([[point.real, point.imag] for _, point in clicks])
        pixels = camera.project(points_mm, (shot.optics.body.height_mm or 0) / 2) @ [1, 1j]
        shape_fits = [
            snap_click(teacher, kind, pixel, 8)[0]
            for (kind, _), pixel in zip(clicks, pixels, strict=True)
        ]
        characteristics.append((measurement, shape_fits))
    return teacher.add_characteristics(None, characteristics, Pose(), tolerance_mm)


def render_board_photos(
    camera: rig.Camera, printed_board: rig.PrintedBoard, count: int, webcam: bool = False
) -> list[np.ndarray]:
    """Returns `count` [height, width] photos of the board, optionally with webcam processing."""
    rng = np.random.default_rng(camera.seed)
    poses = printed_board.sample_poses(count, rng, 5)
    photos = [rig.render_board(camera, printed_board, pose, rng) for pose in poses]
    return [silhouettes.apply_webcam_processing(photo) for photo in photos] if webcam else photos
