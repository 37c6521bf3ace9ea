"""From photo files to verified grids, with one observation per photo."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from metrology_core.io.directories import find_images
from metrology_core.runtime.threads import map_in_threads
from planar_jax import edges
from planar_jax.boards import numbering
from planar_jax.boards.asymmetric_dots import resolve_dot_layout
from planar_jax.boards.charuco import detect_charuco
from planar_jax.boards.dot_size import measure_dot_size
from planar_jax.boards.grid_detection import detect_grid
from planar_jax.boards.patterns import (
    ASYMMETRIC_DOTS,
    Board,
    BoardObservation,
    GridPoints,
    check_photo_count,
    get_grid_points,
    group_by_camera,
    infer_position_names,
)
from planar_jax.geometry.complex_points import convert_to_complex, dot

_MAX_SAMPLED_SIDES = 400
_PROFILE_MARGIN_PX = 16  # exceeds the half-length of an edge profile


def _detect_layout(image: np.ndarray, board: Board) -> tuple[GridPoints | None, str, Board]:
    """Returns the results of `detect_board`, and `board` with the first marker id that fits."""
    if int(image.max()) - int(image.min()) < 8:
        return None, "the image is blank", board
    if board.kind == "charuco":
        return detect_charuco(image, board)
    lattice = Board("dots") if board.kind == ASYMMETRIC_DOTS else board
    if (grid := detect_grid(image, lattice.kind, lattice.size)) is None:
        return None, f"no {'dot grid' if board.has_dots else board.kind} was found", board
    return numbering.number_grid(grid, lattice), "", board


def detect_board(image: np.ndarray, board: Board) -> tuple[GridPoints | None, str]:
    """Returns the points in a [height, width] grey image and a note, or None and the reason."""
    return _detect_layout(image, board)[:2]


def _estimate_edge_shift(image: np.ndarray, grid: GridPoints) -> float | None:
    """Returns the squares' edge offset from the line between corners, as a fraction of the blur.

    Ink spread, gamma and overexposure all move an edge, but do not move a corner.
    """
    grid = grid.sort_row_major()
    has_next_corner = (np.diff(grid.indices, axis=0) == [1, 0]).all(axis=1)
    start_indices = np.flatnonzero(has_next_corner)[:_MAX_SAMPLED_SIDES]
    if len(start_indices) < 6 or max(image.shape) > edges.MAX_SIDE_PX:
        return None
    left, top = np.maximum(grid.pixels.min(axis=0).astype(int) - _PROFILE_MARGIN_PX, 0)
    right, bottom = grid.pixels.max(axis=0).astype(int) + _PROFILE_MARGIN_PX
    starts = convert_to_complex(grid.pixels[start_indices] - (left, top))
    ends = convert_to_complex(grid.pixels[start_indices + 1] - (left, top))
    midpoints = (starts + ends) / 2
    normals = 1j * np.sign(ends - starts)
    brightness = edges.normalise_brightness(image[top:bottom, left:right])
    search_range_px = min(np.abs(ends - starts).min() / 4, 6)
    directions = np.stack([normals, -normals])
    found = edges.find_edges(brightness, np.tile(midpoints, 2), directions.ravel(), search_range_px)
    offsets_px = dot(found.pixels.reshape(2, -1) - midpoints, directions)
    contrasts = found.contrast.reshape(2, -1)
    # Distortion bends adjacent sides equally and their polarity alternates, so the bend cancels.
    shifts = [
        np.median(relative_offsets[has_polarity])
        for relative_offsets, has_polarity in zip(
            offsets_px / found.blur_px.reshape(2, -1), contrasts > contrasts[::-1], strict=True
        )
        if has_polarity.any()
    ]
    return float(np.mean(shifts)) if len(shifts) == 2 else None


def _read_and_detect(board: Board, observation: BoardObservation) -> BoardObservation:
    image, orientation = read_sensor_image(Path(observation.name))
    grid, note, board = _detect_layout(image, board)
    notes = [note] if note else []
    if orientation != 1:
        notes.append(f"EXIF rotation {orientation} is ignored")
    return dataclasses.replace(
        observation,
        image_size=image.shape[::-1],
        grid=grid,
        note="; ".join(notes),
        board=str(board),
        edge_shift=_estimate_edge_shift(image, grid) if grid and not board.has_dots else None,
        dot_size=measure_dot_size(image, grid) if grid and board.has_dots else None,
    )


def check_image_sizes(observations: Sequence[BoardObservation]) -> None:
    """Raises InputError for a photo whose size differs from its camera's most common size."""
    for camera_observations in group_by_camera(observations).values():
        expected_size = statistics.mode(item.image_size for item in camera_observations)
        for observation in camera_observations:
            size = observation.image_size
            if size and expected_size and size != expected_size:
                reason = "the image has {}x{} pixels, and the camera's other photos have {}x{}"
                hint = "Take all photos at one resolution, and do not crop or rotate them"
                raise InputError(observation.name, reason.format(*size, *expected_size), hint)


def reconcile_observations(
    observations: Sequence[BoardObservation], board: Board, match_cameras: bool = True
) -> list[BoardObservation]:
    """Returns independent detections, checked against each other and numbered consistently."""
    check_image_sizes(observations)
    if board.has_dots and (renumbered := resolve_dot_layout(observations, board)):
        observations = renumbered
    elif board.kind != "charuco":
        observations = numbering.apply_board_size(observations, board)
    for first, *others in group_by_camera(observations).values():
        if not get_grid_points([first, *others]):
            location = f"{first.name} and {len(others)} more" if others else first.name
            hint = "Check --board, and show at least 3x3 points in focus and evenly lit"
            raise InputError(location, first.note, hint)
    if match_cameras:
        return numbering.match_numbering_between_cameras(observations)
    return list(observations)


def map_observations(
    function: Callable[[BoardObservation], BoardObservation],
    observations: Sequence[BoardObservation],
    label: str = "finding the board",
) -> list[BoardObservation]:
    """Returns `function` applied to each observation, in threads; `label` is the progress bar's."""
    check_photo_count(observations)
    return list(map_in_threads(function, observations, label))


def detect_photos(
    paths: Sequence[Path | str] | Mapping[str, Sequence[Path | str]],
    board: Board | str,
    match_cameras: bool = True,
) -> list[BoardObservation]:
    """Detects the board in image files and directories.

    Args:
        paths: One camera's paths, or each camera's paths by name.
        board: The board, such as `chessboard:9x6`.
        match_cameras: False leaves a symmetric board's numbering for `calibrate` to match between
            cameras, which it does by the tilts once `with_plane` has marked them.

    Returns:
        One observation per photo, including the photos in which detection failed.
    """
    board = Board.parse(board) if isinstance(board, str) else board
    paths_by_camera = paths if isinstance(paths, Mapping) else {"": paths}
    files_by_camera = {camera: find_images(roots) for camera, roots in paths_by_camera.items()}
    image_names = {
        camera: [file.stem if len(files_by_camera) > 1 else str(file) for file in files]
        for camera, files in files_by_camera.items()
    }
    pending: dict[tuple[str, str], BoardObservation] = {}
    for camera, positions in infer_position_names(image_names).items():
        for file, position in zip(files_by_camera[camera], positions, strict=True):
            if (camera, position) in pending:
                reason = f"camera {camera} has another photo of position {position!r}"
                raise InputError(file, reason, "Give each position its own name")
            pending[camera, position] = BoardObservation(str(file), camera, position, None, None)
    observations = map_observations(functools.partial(_read_and_detect, board), [*pending.values()])
    # Part of a ChArUco board gives only a lower bound on its first marker id.
    boards = [Board.parse(observation.board) for observation in observations]
    board = max(boards, key=lambda item: item.first_marker_id, default=board)
    if len(set(boards)) > 1:
        observations = map_observations(functools.partial(_read_and_detect, board), observations)
    return reconcile_observations(observations, board, match_cameras)
