"""Measures a table of pixel pairs."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metrology_core.errors import InputError
from metrology_core.io.outputs import stage_outputs
from metrology_core.io.tables import (
    Table,
    normalise_column_name,
    read_table,
    write_table,
)
from planar_jax.calibration.distances import Calibration, Distances

_COORDINATE_COLUMNS = ("x1", "y1", "x2", "y2")
_ENDPOINT_SLICES = (slice(0, 2), slice(2, 4))  # of _COORDINATE_COLUMNS
_RESULT_COLUMNS = ("distance_mm", "sigma_mm", "status")
_DECIMALS = 7  # a tenth of a nanometre: below any standard deviation, even under a microscope


def _write_results(table: Table, distances: Distances, output_path: Path) -> None:
    """Writes `table` with the result columns appended."""
    # The results of an earlier run are replaced. A user's `distance_mm` is kept, with a prefix.
    has_results = set(_RESULT_COLUMNS) <= set(table.column_names)
    copied_columns = {
        index: name
        for index, name in enumerate(table.column_names)
        if not (has_results and name in _RESULT_COLUMNS)
    }
    header = [
        f"given_{name}" if name in _RESULT_COLUMNS else table.rows[0].cells[index]
        for index, name in copied_columns.items()
    ]
    results = zip(
        distances.distance_mm.tolist(), distances.sigma_mm.tolist(), distances.status, strict=True
    )
    rows = (
        [*(table.normalise_decimal_mark(row.cells[index]) for index in copied_columns), *result]
        for row, result in zip(table.rows[1:], results, strict=True)
    )
    with stage_outputs("measure", output_path) as staged_path:
        write_table(staged_path, [*header, *_RESULT_COLUMNS], rows, _DECIMALS)


def measure_table(
    calibration: Calibration,
    pairs_path: Path,
    output_path: Path,
    pixel_sigma_px: float = 0,
    camera: str = "",
) -> collections.Counter[str]:
    """Copies a table, adding `distance_mm`, `sigma_mm` and `status`; returns the status counts.

    Args:
        calibration: The calibration to measure with.
        pairs_path: A table with `x1,y1,x2,y2`, or `NAME_x1` and so on for each of several cameras.
        output_path: The table to write.
        pixel_sigma_px: The standard deviation of each x and y.
        camera: The camera of the columns without a prefix, if there are several cameras.
    """
    columns_by_camera = {camera: list(_COORDINATE_COLUMNS)} | {
        name: [normalise_column_name(f"{name} {column}") for column in _COORDINATE_COLUMNS]
        for name in calibration.camera_names
        if name and name != camera
    }
    x_columns = {column for columns in columns_by_camera.values() for column in columns[::2]}
    expected_header = "the columns " + " or ".join(map(",".join, columns_by_camera.values()))

    def is_header(cells: Sequence[str]) -> bool:
        return not x_columns.isdisjoint(map(normalise_column_name, cells))

    table = read_table(pairs_path, is_header, expected_header)
    if len(table.rows) < 2:
        raise InputError(pairs_path, "the table has a header but no rows", "Add a row per pair")
    endpoints: tuple[dict[str, np.ndarray], ...] = ({}, {})
    for name, columns in columns_by_camera.items():
        for pixels_by_camera, xy in zip(endpoints, _ENDPOINT_SLICES, strict=True):
            if not set(columns[xy]).isdisjoint(table.column_names):
                pixels_by_camera[name] = table.parse_columns(columns[xy])
    for pixels_by_camera, xy in zip(endpoints, _ENDPOINT_SLICES, strict=True):
        if not pixels_by_camera:
            reason = f"the table has no columns {','.join(_COORDINATE_COLUMNS[xy])}"
            raise InputError(pairs_path, reason, f"Give {expected_header}")
    distances = calibration.distance(endpoints[0], endpoints[1], pixel_sigma_px)
    _write_results(table, distances, output_path)
    return collections.Counter(distances.status)
