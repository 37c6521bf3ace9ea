"""Detects a ChArUco board's corners, which its markers index even when most are occluded."""

import dataclasses
import itertools
from typing import NamedTuple

import cv2
import numpy as np

from planar_jax.boards.grid_detection import CORNER_WINDOW, MIN_POINTS, refine_grid
from planar_jax.boards.patterns import Board, GridPoints

_MAX_SEARCH_SIDE_PX = 2600
_MIN_MARKERS = 4
_MAX_RESIDUAL = 0.25  # pitches
_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def build_opencv_board(
    board: Board, marker_side: float, legacy: bool = False
) -> cv2.aruco.CharucoBoard:
    """Returns OpenCV's board, with lengths (`marker_side` too) in pitches."""
    assert board.size
    dictionary = cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, board.dictionary))
    square_counts = board.size[0] + 1, board.size[1] + 1
    opencv_board = cv2.aruco.CharucoBoard(square_counts, 1.0, marker_side, dictionary)
    opencv_board.setLegacyPattern(legacy)
    return opencv_board


class _LayoutFit(NamedTuple):
    board: Board
    is_legacy: bool
    marker_count: int  # of the detected markers that are on this board
    residual: float  # the mean over their corners, in pitches
    marker_side: float  # pitches


def _fit_markers(corners: np.ndarray, centres: np.ndarray) -> tuple[float, float]:
    """Returns the mean residual and the marker side of [marker, 4, 2] corners, in pitches."""
    board_from_image, _ = cv2.findHomography(corners.mean(axis=1), centres)
    if board_from_image is None:
        return np.inf, 0
    offsets = cv2.perspectiveTransform(corners, board_from_image) - centres[:, None]
    marker_side = float(np.median((offsets * _UNIT_SQUARE).sum(axis=(1, 2))) / 2)
    residuals = np.linalg.norm(offsets - marker_side * _UNIT_SQUARE, axis=-1)
    return float(residuals.mean()), marker_side


def _fit_layout(
    board: Board, is_legacy: bool, corners: np.ndarray, marker_ids: np.ndarray
) -> _LayoutFit | None:
    """Returns the fit with the most markers, and then the lowest first id from `board`'s on."""
    centres = np.mean(build_opencv_board(board, 0.5, is_legacy).getObjPoints(), axis=1)[:, :2]
    first_ids = np.arange(board.first_marker_id, marker_ids.max() + 1)
    marker_indices = marker_ids - first_ids[:, None]
    is_on_board = (marker_indices >= 0) & (marker_indices < len(centres))
    counts = is_on_board.sum(axis=1)
    for index in np.argsort(-counts, stable=True):
        # Under another id, a few markers of a board of the wrong size could fit by chance.
        if counts[index] < max(_MIN_MARKERS, counts.max() / 2):
            break
        mask = is_on_board[index]
        residual, marker_side = _fit_markers(corners[mask], centres[marker_indices[index, mask]])
        if residual <= _MAX_RESIDUAL and 0.2 < marker_side < 0.98:
            fitted_board = dataclasses.replace(board, first_marker_id=int(first_ids[index]))
            return _LayoutFit(fitted_board, is_legacy, int(counts[index]), residual, marker_side)
    return None


def _detect_layout(
    image: np.ndarray, board: Board
) -> tuple[_LayoutFit | None, np.ndarray, np.ndarray]:
    """Returns the best layout, if any fits, with [marker, 4, 2] corners and [marker] ids."""
    assert board.size
    dictionary = build_opencv_board(board, 0.5).getDictionary()
    marker_corners, marker_ids, _ = cv2.aruco.ArucoDetector(dictionary).detectMarkers(image)
    if marker_ids is None:
        return None, np.zeros((0, 4, 2)), np.zeros(0, int)
    markers = np.reshape(marker_corners, (-1, 4, 2)), marker_ids.ravel()
    # OpenCV 4.6 changed the layout of boards with an even number of rows.
    boards = board, dataclasses.replace(board, size=board.size[::-1])
    fits = [_fit_layout(*layout, *markers) for layout in itertools.product(boards, (False, True))]
    best_fit = min(
        filter(None, fits),
        # Layouts that differ by a shift have the same residual.
        key=lambda fit: (-fit.marker_count, round(fit.residual, 3), fit.board.first_marker_id),
        default=None,
    )
    return best_fit, *markers


def detect_charuco(image: np.ndarray, board: Board) -> tuple[GridPoints | None, str, Board]:
    """Returns the corners and a note on any unexpected layout, or None and the reason.

    The last result is `board`, with the lowest first marker id that fits the image.
    """
    search_image = image
    scale = 1
    while max(search_image.shape) > _MAX_SEARCH_SIDE_PX:
        search_image = cv2.pyrDown(search_image)
        scale *= 2
    search_image = cv2.normalize(
        search_image, search_image.astype("u1"), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U
    )
    fit, marker_corners, marker_ids = _detect_layout(search_image, board)
    if fit is None:
        if _detect_layout(cv2.flip(search_image, 1), board)[0]:
            return None, "the image is mirrored, so turn off the camera's mirroring", board
        if not len(marker_ids):
            return None, f"no marker of {board.dictionary} was found", board
        markers = f"{len(marker_ids)} markers with ids {marker_ids.min()} to {marker_ids.max()}"
        return None, f"the {markers} do not fit {board}", board

    first_marker_id = fit.board.first_marker_id
    is_selected = marker_ids >= first_marker_id
    layout = build_opencv_board(fit.board, fit.marker_side, fit.is_legacy)
    corners, corner_ids, _, _ = cv2.aruco.CharucoDetector(layout).detectBoard(
        search_image,
        markerCorners=list(marker_corners[is_selected, None]),
        markerIds=marker_ids[is_selected] - first_marker_id,
    )
    if corner_ids is None or len(corner_ids) < MIN_POINTS:
        return None, f"fewer than {MIN_POINTS} corners are visible", board
    indices = fit.board.get_indices()[corner_ids.ravel().astype(int)]
    grid = GridPoints(indices, corners.reshape(-1, 2).astype(float) * scale)
    # The window's diagonal may extend to the markers' corners.
    grid = refine_grid(image, grid, min(0.6 * (1 - fit.marker_side), CORNER_WINDOW))
    if len(grid) < MIN_POINTS:
        return None, f"fewer than {MIN_POINTS} corners are clear", board
    notes = []
    if fit.board.size != board.size or first_marker_id:
        notes.append(f"the board's layout is {fit.board}")
    if fit.is_legacy:
        notes.append("the board has the layout of OpenCV before 4.6")
    return grid, "; ".join(notes), dataclasses.replace(board, first_marker_id=first_marker_id)
