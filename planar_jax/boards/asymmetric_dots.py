"""OpenCV's asymmetric circle grid: a square lattice whose borders run along its diagonals.

It is detected as that lattice, and then indexed in half steps along a row (i) and in rows (j), so
that i + j is even.
"""

import dataclasses
from collections.abc import Sequence

import cv2
import numpy as np

from metrology_core.errors import InputError
from planar_jax.boards.patterns import (
    ASYMMETRIC_DOTS,
    Board,
    BoardObservation,
    GridPoints,
    get_grid_points,
)

_DIAGONAL_FROM_LATTICE = np.array([[1, -1], [1, 1]])  # for row vectors; it keeps the handedness
_MIN_MISSING_DOTS = 4  # in the other layout's bounding box
_MAX_MISSING_RATIO = 0.25


def _count_missing_dots(
    grid: GridPoints, image_size: tuple[int, int], box_from_lattice: np.ndarray
) -> int:
    """Returns the number of undetected cells in the image, within the grid's box in given axes."""
    image_from_lattice, _ = cv2.findHomography(grid.indices.astype(float), grid.pixels)
    if image_from_lattice is None:
        return 0
    box_indices = grid.indices @ box_from_lattice
    origin = box_indices.min(axis=0)
    is_empty = np.ones(np.ptp(box_indices, axis=0) + 1, bool)
    is_empty[*(box_indices - origin).T] = False
    cells = (np.argwhere(is_empty) + origin) @ np.linalg.inv(box_from_lattice)
    cells = cells[(np.abs(cells - cells.round()) < 0.1).all(axis=1)]
    if not len(cells):
        return 0
    pixels = cv2.perspectiveTransform(cells[None], image_from_lattice)[0]
    margins_px = np.minimum(pixels, np.subtract(image_size, pixels)).min(axis=1)
    return int(np.sum(margins_px > grid.fit_pitches().max() / 2))


def has_diagonal_borders(grid: GridPoints, image_size: tuple[int, int]) -> bool:
    """Returns whether a lattice of dots visibly ends along its diagonals."""
    square_count = _count_missing_dots(grid, image_size, np.eye(2, dtype=int))
    if square_count < _MIN_MISSING_DOTS:
        return False
    diagonal_count = _count_missing_dots(grid, image_size, _DIAGONAL_FROM_LATTICE)
    return diagonal_count <= _MAX_MISSING_RATIO * square_count


def _convert_indices(grid: GridPoints) -> GridPoints:
    indices = grid.indices @ _DIAGONAL_FROM_LATTICE
    return GridPoints(indices - indices.min(axis=0), grid.pixels)


def _fits_size(grids: Sequence[GridPoints], size: tuple[int, int]) -> bool:
    """Returns whether all of `grids` lie within `size`, in either orientation."""
    return all((np.sort(grid.span) <= np.sort(size)).all() for grid in grids)


def _number_grid(grid: GridPoints, size: tuple[int, int]) -> GridPoints:
    """Returns a lattice with diagonal indices, where (0, 0) is a dot if the board is whole."""
    grid = _convert_indices(grid)
    candidates = {
        rotation: rotated
        for rotation in range(4)
        if (rotated := grid.rotate_indices(rotation)).span == size
        and rotated.indices[0].sum() % 2 == 0
    }
    if not candidates:
        return grid.centre_indices()
    selected = min(candidates)
    rotations = tuple(rotation - selected for rotation in candidates)
    return dataclasses.replace(candidates[selected].sort_row_major(), ambiguous_rotations=rotations)


def _select_board(observations: Sequence[BoardObservation], board: Board) -> Board:
    """Returns the dot board that the detections fit, or raises InputError."""
    grids = get_grid_points(observations)
    sizes = []
    if board.size and board.kind == ASYMMETRIC_DOTS:
        sizes = [board.size, (2 * board.size[1], board.size[0] // 2)]
    elif board.size:
        if _fits_size(grids, board.size):
            return board
        sizes = [(2 * columns, rows) for columns, rows in (board.size, board.size[::-1])]
    diagonal_grids = list(map(_convert_indices, grids))
    for size in sorted(sizes, key=np.prod):
        if _fits_size(diagonal_grids, size):
            return Board(ASYMMETRIC_DOTS, size)

    diagonal_names = [
        item.name
        for item in observations
        if item.grid and item.image_size and has_diagonal_borders(item.grid, item.image_size)
    ]
    if diagonal_names:
        reason = f"the dots form an asymmetric grid, which does not fit --board={board}"
        hint = f"Give the dots in a row and the number of rows, such as {ASYMMETRIC_DOTS}:4x11"
        raise InputError(diagonal_names[0], reason, hint)
    if board.kind == ASYMMETRIC_DOTS:
        reason = f"the detected dots extend beyond {board}"
        raise InputError("--board", reason, "Check the size, or give dots for a square grid")
    return board


def resolve_dot_layout(
    observations: Sequence[BoardObservation], board: Board
) -> list[BoardObservation] | None:
    """Returns the renumbered observations of an asymmetric grid, or None for a square grid."""
    board = _select_board(observations, board)
    if board.kind != ASYMMETRIC_DOTS:
        return None
    assert board.size
    results = []
    for observation in observations:
        grid = observation.grid and _number_grid(observation.grid, board.size)
        notes = ["part of the board"] if grid and not grid.has_absolute_indices else []
        note = "; ".join(filter(None, [*notes, observation.note]))
        results.append(dataclasses.replace(observation, grid=grid, note=note, board=str(board)))
    return results
