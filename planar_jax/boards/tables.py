"""Tables about a board: its points in photos, its measured corners and its measured distances."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metrology_core.errors import InputError
from metrology_core.io.directories import normalise_name
from metrology_core.io.tables import Table, read_columns, write_table
from planar_jax.boards.grid_growing import remove_outliers
from planar_jax.boards.patterns import (
    MAX_POINTS,
    MAX_POINTS_PER_SIDE,
    BoardObservation,
    GridPoints,
    check_photo_count,
    get_grid_points,
    group_by_camera,
    infer_position_names,
)

_POINT_COLUMNS = ("image", "i", "j", "x", "y")
_CORNER_COLUMNS = ("i", "j", "x_mm", "y_mm")
_DISTANCE_COLUMNS = ("corner_a", "corner_b", "distance_mm")
_INDEX_COLUMN_COUNT = 2  # the leading numeric columns of each table hold integers
_MIN_POINTS = 5  # one more than a homography needs


def _parse_required_columns(table: Table, names: Sequence[str]) -> np.ndarray:
    """Returns [row, name] values. None may be missing, and the index columns hold integers."""
    values = table.parse_columns(names)
    indices = values[:, :_INDEX_COLUMN_COUNT]
    is_invalid = np.isnan(values)
    is_invalid[:, :_INDEX_COLUMN_COUNT] |= indices != np.round(indices)
    is_invalid |= np.abs(values) > 1e6
    if is_invalid.any():
        row_index, column_index = np.argwhere(is_invalid)[0]
        row = table.rows[row_index + 1]
        name = names[column_index]
        reason = f"{name} is {row.cells[table.get_column_index(name)]!r}"
        expected = "whole number" if column_index < _INDEX_COLUMN_COUNT else "number"
        raise InputError(table.format_location(row), reason, f"Give a {expected} under a million")
    return values


def _check_unique(table: Table, row_indices: np.ndarray, keys: np.ndarray, noun: str) -> None:
    """Raises InputError at the first of the [row, 2] `keys` that repeats an earlier key."""
    _, first_indices = np.unique(keys, axis=0, return_index=True)
    if len(first_indices) < len(keys):
        duplicate_index = np.setdiff1d(np.arange(len(keys)), first_indices)[0]
        location = table.format_location(table.rows[row_indices[duplicate_index] + 1])
        reason = "{} ({:g}, {:g}) is given twice".format(noun, *keys[duplicate_index])
        raise InputError(location, reason, "Keep one row for it")


def _compute_handedness(grid: GridPoints) -> float:
    """Returns 1 if (i, j) has the handedness of (x, y), -1 if mirrored, and 0 if collinear."""
    return float(np.sign(np.round(np.linalg.det(grid.fit_axes()), 6)))


def _verify_grid(
    observation: BoardObservation, grid: GridPoints, expected_handedness: float
) -> BoardObservation:
    """Returns `observation` with the inliers of `grid`, or with the reason for rejecting it."""
    if len(grid) < _MIN_POINTS or not _compute_handedness(grid):
        note = f"the image needs {_MIN_POINTS} points, not in one line"
        return dataclasses.replace(observation, note=note)
    notes = []
    if _compute_handedness(grid) != expected_handedness:
        grid = GridPoints(grid.indices * [1, -1], grid.pixels).centre_indices()
        notes.append("numbered as the mirror image of the others")
    inliers = remove_outliers(grid)
    if len(inliers) < max(0.7 * len(grid), _MIN_POINTS):
        note = "the points' x and y are inconsistent with their i and j"
        return dataclasses.replace(observation, note=note)
    if len(inliers) < len(grid):
        notes.append(f"{len(grid) - len(inliers)} misplaced points dropped")
    return dataclasses.replace(observation, grid=inliers, note="; ".join(notes))


def _group_rows(table: Table) -> dict[tuple[str, str], list[int]]:
    """Returns row indices by (camera, image), using each camera name's first spelling."""
    images = table.get_column_cells("image")
    has_cameras = "camera" in table.column_names
    cameras = table.get_column_cells("camera") if has_cameras else [""] * len(images)
    spellings: dict[str, str] = {}
    canonical_names = {
        name: spellings.setdefault(normalise_name(name), name) for name in dict.fromkeys(cameras)
    }
    groups: dict[tuple[str, str], list[int]] = {}
    for row_index, (camera, image) in enumerate(zip(cameras, images, strict=True)):
        groups.setdefault((canonical_names[camera], image), []).append(row_index)
    return groups


def _parse_grids(
    table: Table, image_size: tuple[int, int] | None
) -> dict[tuple[str, str], GridPoints]:
    """Returns the unverified grids by (camera, image)."""
    groups = _group_rows(table)
    check_photo_count(groups, table.path)
    values = _parse_required_columns(table, _POINT_COLUMNS[1:])
    grids = {}
    for (camera, image), row_indices in groups.items():
        location = f"{table.path}, image {image}"
        if len(row_indices) > MAX_POINTS:
            reason = f"the image has {len(row_indices):,} points, and the limit is {MAX_POINTS:,}"
            raise InputError(location, reason, "Give every second row and column of them")
        indices = values[row_indices, :2].astype(int)
        pixels = values[row_indices, 2:]
        _check_unique(table, np.array(row_indices), indices, "point")
        if (index_range := np.ptp(indices, axis=0).max()) >= 2 * MAX_POINTS_PER_SIDE:
            reason = f"i or j spans too much: {index_range:,} points"
            raise InputError(location, reason, "Count points, not millimetres")
        if image_size and ((pixels < -0.5) | (pixels > np.array(image_size) - 0.5)).any():
            reason = "there are points outside the image, of {}x{} pixels".format(*image_size)
            raise InputError(location, reason, "Check --image_size")
        grid = GridPoints(indices, pixels)
        grids[camera, image] = grid if grid.has_absolute_indices else grid.centre_indices()
    return grids


def read_points(path: Path | str, size: tuple[int, int] | None = None) -> list[BoardObservation]:
    """Returns the observations in a table of `image,i,j,x,y` and, optionally, `camera`.

    `size` is the images' (width, height) in pixels, if known.
    """
    grids = _parse_grids(read_columns(Path(path), _POINT_COLUMNS), size)
    absolute_indices = [grid.indices for grid in grids.values() if grid.has_absolute_indices]
    board_size = tuple(np.concatenate([*absolute_indices, [[0, 0]]]).max(axis=0) + 1)
    # Detectors often number a board from either end, so a whole board's rotation is ambiguous.
    rotations = (0, 1, 2, 3) if board_size[0] == board_size[1] else (0, 2)
    image_names: dict[str, list[str]] = {}
    for (camera, image), grid in grids.items():
        image_names.setdefault(camera, []).append(image)
        if grid.has_absolute_indices and grid.span == board_size:
            grids[camera, image] = dataclasses.replace(
                grid, ambiguous_rotations=rotations, is_user_numbered=True
            )
    positions = {camera: iter(names) for camera, names in infer_position_names(image_names).items()}
    majority_handedness = 1 if sum(map(_compute_handedness, grids.values())) >= 0 else -1
    observations = []
    for (camera, image), grid in grids.items():
        observation = BoardObservation(image, camera, next(positions[camera]), size, None)
        observations.append(_verify_grid(observation, grid, majority_handedness))
    for camera, camera_observations in group_by_camera(observations).items():
        if not get_grid_points(camera_observations):
            first = camera_observations[0]
            location = f"{path}, image {first.name}" + (f" of camera {camera!r}" if camera else "")
            raise InputError(location, first.note, "Check the names, i, j, x and y")
    return observations


def write_points(path: Path | str, observations: Sequence[BoardObservation]) -> None:
    """Writes the table that `read_points` reads."""
    has_cameras = len(group_by_camera(observations)) > 1
    header = (*_POINT_COLUMNS, "camera") if has_cameras else _POINT_COLUMNS
    rows = (
        [observation.position, *index, *pixel, observation.camera][: len(header)]
        for observation in observations
        if (grid := observation.grid)
        for index, pixel in zip(grid.indices.tolist(), grid.pixels.tolist(), strict=True)
    )
    write_table(Path(path), header, rows, decimals=5)


def read_corners(path: Path | str) -> dict[tuple[int, int], np.ndarray]:
    """Returns the [2] measured coordinates in mm, by (i, j), from a table of `i,j,x_mm,y_mm`."""
    table = read_columns(Path(path), _CORNER_COLUMNS)
    values = _parse_required_columns(table, _CORNER_COLUMNS)
    _check_unique(table, np.arange(len(values)), values[:, :2], "corner")
    return {(int(i), int(j)): np.array(position_mm) for i, j, *position_mm in values}


def read_distances(path: Path | str, nominal_mm: np.ndarray) -> np.ndarray:
    """Returns [corner, corner] distances in mm from a table of `corner_a,corner_b,distance_mm`.

    Every pair must be present, and within 10% of its value in `nominal_mm`.
    """
    corner_count = len(nominal_mm)
    table = read_columns(Path(path), _DISTANCE_COLUMNS)
    values = _parse_required_columns(table, _DISTANCE_COLUMNS)
    corners = np.sort(values[:, :2].astype(int), axis=1)
    _check_unique(table, np.arange(len(values)), corners, "pair")
    if corners.min() == 1:  # every corner must appear, so the table is 1-based
        corners -= 1
    distances_mm = np.where(np.eye(corner_count), 0, np.nan)
    for row, (a, b), distance_mm in zip(table.rows[1:], corners, values[:, 2], strict=True):
        location = table.format_location(row)
        if not 0 <= a < b < corner_count:
            reason = f"the board has no such pair as corners {a} and {b}, counted from 0"
            hint = f"Give two different corners from 0 to {corner_count - 1}"
            raise InputError(location, reason, hint)
        if abs(distance_mm / nominal_mm[a, b] - 1) > 0.1:
            reason = f"distance_mm is {distance_mm:g}, and the pitch gives {nominal_mm[a, b]:.4g}"
            hint = "Number the corners row by row, and check config.data.board and .pitch_mm"
            raise InputError(location, reason, hint)
        distances_mm[[a, b], [b, a]] = distance_mm
    if np.isnan(distances_mm).any():
        a, b = np.argwhere(np.isnan(distances_mm))[0]
        reason = f"corners {a} and {b}, counted from 0, have no distance"
        raise InputError(path, reason, f"Give all {corner_count * (corner_count - 1) // 2} pairs")
    return distances_mm
