"""Rendered photos with known dimensions, for trying every command without a camera."""

from pathlib import Path

import ezdxf
import numpy as np

from metrology_core.images import write_image
from metrology_core.io.files import check_directory_empty
from metrology_core.io.tables import write_table
from planar_jax.boards.patterns import Board
from planar_jax.simulation import rig, silhouettes

CAMERA = rig.Camera(
    seed=2, angle_deg=10, irregular_px=0.2, irregular_frequency=0.7, size=(1024, 768)
)
_PRINTED_BOARD = rig.PrintedBoard(Board("chessboard", (9, 6)), pitch_mm=10, seed=1)
_BOARD_PHOTO_COUNT = 12
_PAIR_COUNT = 5
_THICKNESS_MM = 2.0
_BORES_MM = 14.01, 13.98, 14.02, 14.0, 13.99, 14.01, 14.3
_TRAY_POSES = (-42 - 28j, 4), (31 - 28j, -5), (-24 + 18j, 177), (46 + 18j, 6)
_STUDY_BORES_MM = 13.9, 14.0, 14.1


def write_board_photos(directory: Path, count: int, rng: np.random.Generator) -> None:
    """Writes `count` photos of the board, at random poses over the whole field of view."""
    poses = _PRINTED_BOARD.sample_poses(count, rng, overhang_mm=5)
    for photo_number, pose in enumerate(poses, 1):
        image = rig.render_board(CAMERA, _PRINTED_BOARD, pose, rng)
        write_image(directory / f"{photo_number}.png", image)


def _write_pairs(path: Path, rng: np.random.Generator) -> None:
    starts_mm, ends_mm = rng.uniform(-1, 1, (2, _PAIR_COUNT, 2)) * [60, 40]
    true_mm = np.linalg.norm(starts_mm - ends_mm, axis=1)
    rows = np.column_stack([CAMERA.project(starts_mm), CAMERA.project(ends_mm), true_mm])
    write_table(path, ["x1", "y1", "x2", "y2", "true_mm"], rows.tolist())


def _write_bracket(path: Path, bore_mm: float, rng: np.random.Generator) -> None:
    position_mm = complex(*rng.uniform(-1, 1, 2) * [25, 10])
    rotation_deg = rng.uniform(0, 360)
    part = silhouettes.make_bracket(position_mm, rotation_deg, _THICKNESS_MM, bore_mm)
    write_image(path, silhouettes.render_parts(CAMERA, [part], rng))


def _write_drawing(path: Path) -> None:
    """Writes the bracket's drawing, whose y axis points up."""
    document = ezdxf.new(units=ezdxf.units.MM)
    model_space = document.modelspace()
    corners = [(corner.real, -corner.imag) for corner in silhouettes.BRACKET_CORNERS_MM]
    model_space.add_lwpolyline(corners, close=True)
    for diameter_mm, centre in (silhouettes.BRACKET_BORE_MM, silhouettes.BRACKET_HOLE_MM):
        model_space.add_circle((centre.real, -centre.imag), diameter_mm / 2)
    document.saveas(path)


def _write_tray(path: Path, rng: np.random.Generator) -> None:
    """Writes a photo of a good bracket, one turned over, two defective ones, and a washer."""
    good, turned, nicked, drilled = (
        silhouettes.make_bracket(position_mm, rotation_deg, _THICKNESS_MM)
        for position_mm, rotation_deg in _TRAY_POSES
    )
    washer = silhouettes.subtract_holes(silhouettes.make_disc(9), silhouettes.make_disc(4))
    parts = [
        good,
        turned.turn_over(),
        nicked.cut_out(silhouettes.make_box(2 + 1j, 18j)),
        drilled.cut_out(silhouettes.make_disc(2, 2 + 8j)),
        silhouettes.Part(washer, 5, -68 + 5j, height_mm=_THICKNESS_MM),
    ]
    write_image(path, silhouettes.render_parts(CAMERA, parts, rng))


def write_demo(directory: Path) -> None:
    """Writes board photos, pixel pairs, a drawing, brackets, a tray and a gauge study."""
    check_directory_empty(directory)
    rng = np.random.default_rng(0)
    write_board_photos(directory / "board", _BOARD_PHOTO_COUNT, rng)
    drift_check_image = rig.render_board(CAMERA, _PRINTED_BOARD, np.array([3, -2, 0.4]), rng)
    write_image(directory / "board_today.png", drift_check_image)
    _write_pairs(directory / "pairs.csv", rng)
    nominal_part = silhouettes.make_bracket(height_mm=_THICKNESS_MM)
    write_image(directory / "good_part.png", silhouettes.render_parts(CAMERA, [nominal_part], rng))
    for part_number, bore_mm in enumerate(_BORES_MM, 1):
        _write_bracket(directory / f"parts/{part_number}.png", bore_mm, rng)
    for operator in "AB":
        for part_number, bore_mm in enumerate(_STUDY_BORES_MM, 1):
            for trial in (1, 2):
                path = directory / f"study/{operator}/{part_number}_{trial}.png"
                _write_bracket(path, bore_mm, rng)
    _write_drawing(directory / "bracket.dxf")
    _write_tray(directory / "tray.png", rng)
