"""Draws a board at its true size, as a PDF or SVG page."""

from pathlib import Path

import cv2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path as VectorPath

from metrology_core.errors import InputError
from metrology_core.io.files import open_atomic_writer
from planar_jax.boards.charuco import build_opencv_board
from planar_jax.boards.patterns import ASYMMETRIC_DOTS, Board

PAPER_SIZES_MM = {
    "a4": (297, 210),
    "letter": (279.4, 215.9),
    "a3": (420, 297),
    "tabloid": (431.8, 279.4),
    "a2": (594, 420),
    "a1": (841, 594),
    "a0": (1189, 841),
}
_MARGIN_MM = 10
_CAPTION_MM = 22
_RULER_MM = 100
_DOT_RADIUS = 0.22  # pitches
_MARKER_SIDE = 0.6  # pitches
_MAX_POINTS = 50_000
_CREATOR = "planar_jax board"


def _make_square(x: float, y: float, side: float) -> VectorPath:
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    return VectorPath(unit_square * side + [x, y], closed=True)


def _build_marker_paths(board: Board) -> list[VectorPath]:
    layout = build_opencv_board(board, _MARKER_SIDE)
    dictionary = layout.getDictionary()
    marker_ids = np.ravel(layout.getIds()) + board.first_marker_id
    if marker_ids[-1] >= len(dictionary.bytesList):
        reason = f"{board} needs {marker_ids[-1] + 1} markers, more than {board.dictionary} has"
        raise InputError("--board", reason, "Choose a larger dictionary, or fewer squares")
    bits_per_side = dictionary.markerSize + 2
    paths = []
    for marker_id, corners in zip(marker_ids, layout.getObjPoints(), strict=True):
        bits = cv2.aruco.generateImageMarker(dictionary, int(marker_id), bits_per_side)
        offsets = np.argwhere(bits.T == 0) * _MARKER_SIDE / bits_per_side
        positions = np.array(corners)[0, :2] - 1 + offsets
        paths += [_make_square(x, y, _MARKER_SIDE / bits_per_side) for x, y in positions]
    return paths


def _build_pattern_path(board: Board) -> VectorPath:
    """Returns the black shapes in pitches, with point (i, j) at x = i and y = j."""
    assert board.size
    if board.kind == "dots":
        paths = [VectorPath.circle(centre, _DOT_RADIUS) for centre in board.get_indices()]
    else:
        paths = [
            _make_square(i - 1, j - 1, 1)
            for i, j in np.ndindex(board.size[0] + 1, board.size[1] + 1)
            if (i + j) % 2 == 0
        ]
    if board.kind == "charuco":
        paths += _build_marker_paths(board)
    return VectorPath.make_compound_path(*paths)


def _select_page_size_mm(board_mm: np.ndarray, paper: str) -> np.ndarray:
    """Returns the paper's [2] (width, height), in an orientation that fits the board."""
    if paper not in PAPER_SIZES_MM:
        raise InputError("--paper", f"{paper!r} is not known", f"Give {', '.join(PAPER_SIZES_MM)}")
    required_mm = board_mm + 2 * _MARGIN_MM + [0, _CAPTION_MM]
    suitable_papers = [
        name
        for name, size_mm in PAPER_SIZES_MM.items()
        if (np.sort(required_mm) <= np.sort(size_mm)).all()
    ]
    if paper not in suitable_papers:
        reason = f"the board, of {board_mm[0]:g} x {board_mm[1]:g} mm, does not fit {paper}"
        hint = "Choose a smaller board" + (f", or {suitable_papers[0]}" if suitable_papers else "")
        raise InputError("--paper", reason, hint)
    page_mm = np.array(PAPER_SIZES_MM[paper], float)
    return page_mm if (required_mm <= page_mm).all() else page_mm[::-1]


def _draw_page(board: Board, pitch_mm: float, paper: str) -> Figure:
    size = np.array(board.size)
    page_mm = _select_page_size_mm((size + 1) * pitch_mm, paper)
    extent_mm = (size - 1) * pitch_mm
    origin_mm = (page_mm - [0, _CAPTION_MM] - extent_mm) / 2

    figure = Figure(figsize=tuple(page_mm / 25.4))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, page_mm[0]), ylim=(page_mm[1], 0))
    axes.set_axis_off()
    pattern = _build_pattern_path(board)
    pattern_mm = VectorPath(origin_mm + pitch_mm * np.asarray(pattern.vertices), pattern.codes)
    axes.add_artist(PathPatch(pattern_mm, fc="k", lw=0, snap=False))
    baseline_mm = page_mm[1] - _MARGIN_MM
    ruler_x = _MARGIN_MM + np.repeat([0, _RULER_MM], 2)
    axes.plot(ruler_x, baseline_mm - np.array([2, 0, 0, 2]), "k", lw=0.4)
    axes.text(ruler_x.mean(), baseline_mm - 1, f"{_RULER_MM} mm", ha="center", fontsize=7)
    row_mm, column_mm = extent_mm
    caption = (
        f"--board={board} --pitch_mm={pitch_mm:g}    Points count from the top left, row by row.\n"
        "Print at 100%, not to fit the page, and glue it flat. Measure from the first to the last\n"
        f"point of a row ({row_mm:g} mm) and a column ({column_mm:g} mm), and state that pitch."
    )
    axes.text(_MARGIN_MM, baseline_mm - 5, caption, fontsize=7, linespacing=1.4)
    return figure


def write_board(path: Path | str, board: Board | str, pitch_mm: float, paper: str = "a4") -> None:
    """Writes a `.pdf` or `.svg` page with the board, its specification and a reference length."""
    path = Path(path)
    board = Board.parse(board) if isinstance(board, str) else board
    if (file_format := path.suffix.lower()[1:]) not in ("pdf", "svg"):
        raise InputError(path, "only PDF and SVG keep a true size", "End the name in .pdf or .svg")
    if board.kind == ASYMMETRIC_DOTS:
        hint = "Print a chessboard with one odd and one even count, which is asymmetric too"
        raise InputError("--board", f"{board} can be detected, but not printed", hint)
    if not board.size or np.prod(board.size) > _MAX_POINTS:
        hint = f"Give one, such as chessboard:9x6, with at most {_MAX_POINTS:,} points"
        raise InputError("--board", f"{board} needs a size that can be printed", hint)
    if not 0.05 <= pitch_mm <= 1000:
        raise InputError("--pitch_mm", f"{pitch_mm} cannot be printed", "Give 0.05 to 1000 mm")
    # A PDF's creator is at the end of the file, so the header is not enough.
    figure = _draw_page(board, pitch_mm, paper)
    with open_atomic_writer(path) as file, matplotlib.rc_context({"path.simplify": False}):
        figure.savefig(file, format=file_format, metadata={"Creator": _CREATOR})
