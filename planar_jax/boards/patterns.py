"""A board's printed pattern, and the points of it that one photo shows."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from metrology_core.errors import InputError
from metrology_core.io.directories import normalise_name

MAX_POINTS_PER_SIDE = 1000
MAX_POINTS = 200_000  # in one photo
MAX_PHOTOS = 2000
ASYMMETRIC_DOTS = "asymmetric_dots"
_SPEC_EXAMPLES = (
    "chessboard, chessboard:9x6, dots, dots:20x15, asymmetric_dots:4x11 or charuco:5x7:DICT_6X6_250"
)
_SPEC_PATTERN = re.compile(
    r"(?P<kind>chessboard|dots|asymmetric_dots|charuco)"
    r"(:(?P<columns>\d{1,9})[x\N{MULTIPLICATION SIGN}](?P<rows>\d{1,9})"
    r"(:(?P<dictionary>dict_\w+)(:(?P<first_marker_id>\d{1,4}))?)?)?"
)


@dataclasses.dataclass(frozen=True)
class Board:
    """A grid of corners or dots.

    Attributes:
        kind: `chessboard`, `dots`, `asymmetric_dots` or `charuco`.
        size: The number of inner corners or dots along i and j, if known. On an asymmetric grid, i
            counts half steps.
        dictionary: OpenCV's name for a ChArUco board's marker dictionary.
        first_marker_id: The lowest of a ChArUco board's consecutive marker ids.
    """

    kind: str
    size: tuple[int, int] | None = None
    dictionary: str = ""
    first_marker_id: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses `chessboard:9x6` (inner corners), `dots:20x15` or `charuco:5x7:DICT` (squares)."""
        match = _SPEC_PATTERN.fullmatch("".join(text.lower().split()))
        if not match or (match["kind"] == "charuco") != bool(match["dictionary"]):
            raise InputError("--board", f"{text!r} is not a board", f"Give {_SPEC_EXAMPLES}")
        kind = match["kind"]
        dictionary = (match["dictionary"] or "").upper()
        if not match["columns"]:
            if kind == ASYMMETRIC_DOTS:
                hint = f"Give the dots in a row and the number of rows, such as {kind}:4x11"
                raise InputError("--board", f"{text!r} has no size", hint)
            return cls(kind)
        size = int(match["columns"]), int(match["rows"])
        if kind == "charuco":
            size = size[0] - 1, size[1] - 1
        elif kind == ASYMMETRIC_DOTS:
            size = 2 * size[0], size[1]
        if min(size) < 3 or max(size) > MAX_POINTS_PER_SIDE:
            reason = f"{text!r} has {size[0]}x{size[1]} points"
            hint = f"Use a board with 3 to {MAX_POINTS_PER_SIDE} points a side"
            raise InputError("--board", reason, hint)
        if dictionary and not hasattr(cv2.aruco, dictionary):
            hint = "Give one of OpenCV's names, such as DICT_4X4_50 or DICT_6X6_250"
            raise InputError("--board", f"there is no dictionary {dictionary}", hint)
        return cls(kind, size, dictionary, int(match["first_marker_id"] or 0))

    def __str__(self) -> str:
        """Returns the text that `parse` reads."""
        if not self.size:
            return self.kind
        column_count, row_count = self.size
        if self.kind == "charuco":
            suffix = f":{self.first_marker_id}" if self.first_marker_id else ""
            return f"charuco:{column_count + 1}x{row_count + 1}:{self.dictionary}{suffix}"
        if self.kind == ASYMMETRIC_DOTS:
            column_count //= 2
        return f"{self.kind}:{column_count}x{row_count}"

    @property
    def has_dots(self) -> bool:
        return self.kind in ("dots", ASYMMETRIC_DOTS)

    def get_indices(self) -> np.ndarray:
        """Returns the [point, 2] (i, j) of a board of known size, in row-major order."""
        assert self.size
        return np.indices(self.size[::-1]).reshape(2, -1).T[:, ::-1]


@dataclasses.dataclass(frozen=True)
class GridPoints:
    """The indexed board points in one photo.

    Attributes:
        indices: [point, 2] integer (i, j), with the same handedness as (x, y).
        pixels: [point, 2] (x, y).
        ambiguous_rotations: The rotations of `indices`, in quarter turns, that fit the photo
            equally well.
        is_user_numbered: Whether the user supplied `indices`, which are then trusted unless the
            points contradict them.
    """

    indices: np.ndarray
    pixels: np.ndarray
    ambiguous_rotations: tuple[int, ...] = (0,)
    is_user_numbered: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: np.ndarray) -> Self:
        return dataclasses.replace(
            self, indices=self.indices[selection], pixels=self.pixels[selection]
        )

    @property
    def span(self) -> tuple[int, int]:
        """The number of columns and rows in the bounding box of `indices`."""
        column_count, row_count = np.ptp(self.indices, axis=0) + 1
        return int(column_count), int(row_count)

    @property
    def has_absolute_indices(self) -> bool:
        """Whether (i, j) count from the board's first point, not from an arbitrary point."""
        return bool(self.indices.min() >= 0)

    def fit_axes(self) -> np.ndarray:
        """Returns [2, 2]: the least-squares step in pixels along i, and along j."""
        centred_indices = self.indices - self.indices.mean(axis=0)
        return np.linalg.lstsq(centred_indices, self.pixels - self.pixels.mean(axis=0))[0]

    def fit_pitches(self) -> np.ndarray:
        """Returns the [2] lengths of those steps, in pixels."""
        return np.linalg.norm(self.fit_axes(), axis=1)

    def rotate_indices(self, quarter_turns: int) -> Self:
        """Returns the points with rotated indices. Absolute indices still start at (0, 0)."""
        indices = self.indices @ np.linalg.matrix_power([[0, 1], [-1, 0]], quarter_turns % 4)
        if self.has_absolute_indices and quarter_turns % 4:
            indices -= indices.min(axis=0)
        return dataclasses.replace(self, indices=indices).sort_row_major()

    def sort_row_major(self) -> Self:
        """Returns the points sorted by j, then by i."""
        return self[np.lexsort(self.indices.T)]

    def centre_indices(self) -> "GridPoints":
        """Returns the points indexed from the centre, which marks the board's origin as unknown."""
        centre = (self.indices.min(axis=0) + self.indices.max(axis=0) + 1) // 2
        return GridPoints(self.indices - centre, self.pixels, (0, 1, 2, 3))


@dataclasses.dataclass(frozen=True)
class DotSize:
    """The dots' radius, negative if they are bright, and their blur, both in dot spacings."""

    radius: float
    blur: float


@dataclasses.dataclass(frozen=True)
class BoardObservation:
    """The result of detecting the board in one photo.

    Attributes:
        name: The photo's path, or its name in a table of points.
        camera: The camera's name; empty if there is only one camera.
        position: Observations with the same position show the board in the same pose.
        image_size: (width, height) in pixels, if known.
        grid: The detected points; None if the photo is unusable.
        note: The reason why `grid` is None, or other remarks for the user, separated by "; ".
        board: The specification that `Board.parse` reads, if known.
        edge_shift: The offset of the board's edges towards their bright side, as a fraction of
            their blur, if known.
        is_tilted: Whether the board was held out of the plane, to constrain the lens model.
        dot_size: Of a board of dots, whose edges have no known position.
    """

    name: str
    camera: str
    position: str
    image_size: tuple[int, int] | None
    grid: GridPoints | None
    note: str = ""
    board: str = ""
    edge_shift: float | None = None
    is_tilted: bool = False
    dot_size: DotSize | None = None

    @property
    def has_absolute_indices(self) -> bool:
        """Whether there are points, indexed from the board's first point."""
        return bool(self.grid and self.grid.has_absolute_indices)

    @property
    def has_quarter_turn_ambiguity(self) -> bool:
        """Whether the indices may be rotated by a quarter turn from the board's."""
        return bool(self.grid and 1 in self.grid.ambiguous_rotations)


def get_grid_points(observations: Iterable[BoardObservation]) -> list[GridPoints]:
    """Returns the grids of the observations that have one."""
    return [observation.grid for observation in observations if observation.grid]


def group_by_camera(observations: Iterable[BoardObservation]) -> dict[str, list[BoardObservation]]:
    """Returns the observations by camera name, in order of first appearance."""
    groups: dict[str, list[BoardObservation]] = {}
    for observation in observations:
        groups.setdefault(observation.camera, []).append(observation)
    return groups


def check_photo_count(photos: Sized, location: object = "the photos") -> None:
    """Raises InputError if there are more than `MAX_PHOTOS` photos."""
    if len(photos) > MAX_PHOTOS:
        reason = f"there are {len(photos):,} photos, and the limit is {MAX_PHOTOS:,}"
        raise InputError(location, reason, "Give fewer; a few dozen are enough")


def find_observation(
    observations: Sequence[BoardObservation], name: Path | str
) -> BoardObservation:
    """Returns an observation with points, by its path, its name in a table or its position."""
    path = Path(name).resolve()
    matches = [item for item in observations if Path(item.name).resolve() == path]
    matches = matches or [
        item for item in observations if item.position == normalise_name(str(name))
    ]
    if not matches:
        reason = "this name is not among the images"
        raise InputError(name, reason, "Give one photo, spelt as it is there")
    for observation in matches:
        if observation.grid:
            return observation
    raise InputError(name, matches[0].note, "Photograph the board there again")


def infer_position_names(image_names: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns each image's position, by camera: `left_07` and `right_07` both give `07`."""
    if len(image_names) == 1:
        return {camera: list(names) for camera, names in image_names.items()}
    positions = {camera: list(map(normalise_name, names)) for camera, names in image_names.items()}
    if set.intersection(*map(set, positions.values())):
        return positions
    for camera, names in positions.items():
        camera_text = normalise_name(camera)
        if all(camera_text in name for name in names):
            positions[camera] = [name.replace(camera_text, "", 1).strip("_-. /") for name in names]
    return positions
