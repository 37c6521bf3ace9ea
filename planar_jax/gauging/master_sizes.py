"""Reads a table of the known sizes of master parts, and measures each size in its photo."""

import collections
import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from metrology_core.io.directories import find_images, normalise_name, resolve_unicode_path
from metrology_core.io.tables import Table, normalise_column_name, read_table
from metrology_core.runtime.threads import map_in_threads
from planar_jax.edge_response import EdgeResponse, estimate_edge_response
from planar_jax.gauging.circles import CircleMeasurement, measure_circles
from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.gauging.optics import Body, MeasurementImage, Station
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.tolerancing.measurements import (
    MEASUREMENTS,
    compute_gradients,
    compute_measurement,
)
from planar_jax.geometry.complex_points import convert_to_complex

MAX_SIZES = 10_000
_MAX_SIZE_MM = 1e6
_IMAGE_COLUMNS = ("image", "photo", "file", "id", "part")
_CIRCLE_COLUMNS = ("diameter", "outer", "inner")
_COLUMN_SUFFIXES = ("", "_mm", "_diameter", "_diameter_mm")
_CONCENTRIC_TOLERANCE_PX = 10.0


class MasterSize(NamedTuple):
    """One known size and its measurement. `measured` is in the station's unit."""

    image: str
    characteristic: str
    known_mm: float
    measured: float
    edge_bias_derivative: float  # of `measured`, per pixel that all edges shift to the bright side
    blur_px: float
    response: EdgeResponse | None = None


def _normalise_photo_name(name: str) -> str:
    return normalise_name(name).lstrip("0")


def _index_photos(photos: Sequence[Path]) -> dict[str, list[Path]]:
    """Returns `photos` by normalised name and stem, so that `7` matches `007.png`."""
    photos_by_name: dict[str, list[Path]] = {}
    for photo in photos:
        for name in {_normalise_photo_name(photo.name), _normalise_photo_name(photo.stem)}:
            photos_by_name.setdefault(name, []).append(photo)
    return photos_by_name


def _group_rows_by_photo(table: Table, specified_paths: Sequence[Path]) -> dict[Path, list[int]]:
    """Returns the indices of each photo's data rows.

    A row gives a path relative to the table's directory, or the name or number of a photo.
    """
    column = next((name for name in _IMAGE_COLUMNS if name in table.column_names), None)
    photos = find_images(specified_paths) if specified_paths else []
    if column is None:
        if len(photos) == 1:
            return {photos[0]: list(range(len(table.rows) - 1))}
        hint = "Add a column image that names each photo"
        raise InputError(table.path, "the table has no column image", hint)
    photos_by_name = _index_photos(photos)
    rows_by_photo = collections.defaultdict(list)
    for row_index, name in enumerate(table.get_column_cells(column)):
        path = resolve_unicode_path(table.path.parent / name.replace("\\", "/"))
        if os.path.isfile(path):  # noqa: PTH113, since Path raises if a name is too long
            rows_by_photo[path].append(row_index)
            continue
        with contextlib.suppress(InputError):  # if there are no images, the error below is clearer
            photos_by_name = photos_by_name or _index_photos(find_images([table.path.parent]))
        matches = photos_by_name.get(_normalise_photo_name(path.name), [])
        if len(matches) == 1:
            rows_by_photo[matches[0]].append(row_index)
        # If photos are specified, the table may also describe other parts.
        elif matches or not specified_paths:
            location = table.format_location(table.rows[row_index + 1])
            reason = f"{len(matches)} photos are named {name!r:.200}"
            raise InputError(location, reason, "Give the photo's path")
    return rows_by_photo


def _select_circle(
    circles: list[CircleMeasurement], column: str, pixel: complex, is_part_dark: bool
) -> ShapeFit | None:
    """Returns the largest disc (`outer`) or hole (`inner`), or the only circle (`diameter`).

    Unless `pixel` is NaN, only the circles centred nearest to it are considered.
    """
    if np.isfinite(pixel):
        distances_px = np.abs([complex(circle.x, circle.y) - pixel for circle in circles])
        near_mask = distances_px <= distances_px.min(initial=np.inf) + _CONCENTRIC_TOLERANCE_PX
        circles = list(itertools.compress(circles, near_mask))
    fits = [circle.fit for circle in circles]
    if column == "diameter":
        return fits[0] if len(fits) == 1 else None
    dark_inside = is_part_dark if column == "outer" else not is_part_dark
    candidates = [fit for fit in fits if (fit.shape.curvature > 0) == dark_inside]
    return max(candidates, key=lambda fit: fit.shape.length, default=None)


def _get_length_names(plan: Plan) -> list[str]:
    """Returns the names of the characteristics that can determine a scale."""
    return [
        name
        for name, characteristic in plan.characteristics.items()
        if characteristic.measurement in MEASUREMENTS.keys() - {"angle"}
        and not MEASUREMENTS[characteristic.measurement].ideal_is_zero
    ]


class _MasterTable:
    """A table of known sizes, with a column for each characteristic or kind of circle."""

    def __init__(self, path: Path, plan: Plan | None) -> None:
        self._plan = plan
        names = _get_length_names(plan) if plan else _CIRCLE_COLUMNS
        names_by_column = {
            normalise_column_name(name) + suffix: name
            for name in names
            for suffix in _COLUMN_SUFFIXES
        }
        self.table = read_table(
            path,
            lambda cells: any(normalise_column_name(cell) in names_by_column for cell in cells),
            f"a column image, and any of {', '.join(f'{name}_mm' for name in names)}",
        )
        columns = [column for column in self.table.column_names if column in names_by_column]
        size_count = (len(self.table.rows) - 1) * len(columns)
        if size_count > MAX_SIZES:
            reason = f"the table has {size_count:,} sizes, and the limit is {MAX_SIZES:,}"
            raise InputError(path, reason, "Give fewer; a few dozen are enough")
        self._names = [names_by_column[column] for column in columns]
        self._known_mm = self.table.parse_columns(columns, "mm").reshape(-1, len(columns))
        invalid_mm = self._known_mm[(self._known_mm <= 0) | (self._known_mm > _MAX_SIZE_MM)]
        if len(invalid_mm):
            reason = f"the size {invalid_mm[0]:g} is not between 0 and {_MAX_SIZE_MM:,.0f}"
            raise InputError(path, reason, "Give sizes in millimetres")
        self._pixels = np.full(len(self._known_mm), np.nan)
        if {"x", "y"} <= set(self.table.column_names):
            self._pixels = convert_to_complex(self.table.parse_columns(["x", "y"]).reshape(-1, 2))

    def measure_sizes(
        self, photo: Path, shot: MeasurementImage, row_indices: list[int]
    ) -> list[MasterSize]:
        """Returns a measurement in `shot` for every non-empty cell of the rows."""
        result = self._plan.gauge(shot) if self._plan else None
        circles = [] if result else measure_circles(shot)
        is_dark = shot.optics.body.is_dark
        response = estimate_edge_response(shot.image)
        sizes = []
        for local_index, column_index in np.argwhere(np.isfinite(self._known_mm[row_indices])):
            row_index = row_indices[local_index]
            name = self._names[column_index]
            measurement = "diameter"
            fits = []
            if self._plan and result and result.pose:
                characteristic = self._plan.characteristics[name]
                measurement = characteristic.measurement
                fits = [result.fits[shape_name] for shape_name in characteristic.shape_names]
            elif circle := _select_circle(circles, name, self._pixels[row_index], is_dark):
                fits = [circle]
            if not fits or (estimate := compute_measurement(measurement, fits)).status != "ok":
                hint = "Use a clean photo, and identify its circles as outer and inner, or by x,y"
                raise InputError(photo, f"{name} cannot be measured", hint)
            gradients = compute_gradients(measurement, fits)
            size = MasterSize(
                image=str(photo),
                characteristic=name,
                known_mm=self._known_mm[row_index, column_index],
                measured=estimate.value,
                edge_bias_derivative=sum(
                    gradient @ fit.edge_bias_jacobian
                    for gradient, fit in zip(gradients, fits, strict=True)
                ),
                blur_px=fits[0].blur_px,
                response=response,
            )
            sizes.append(size)
        return sizes


def measure_masters(
    table: Path,
    station: Station,
    photos: Sequence[Path] = (),
    plan: Plan | None = None,
    body: Body | None = None,
) -> list[MasterSize]:
    """Returns every known size in `table`, with its measurement.

    Args:
        table: Has `image`, and the plan's features or else `diameter_mm`, `outer_mm` or `inner_mm`.
        station: With the board's calibration, or without one for a telecentric lens.
        photos: The masters; by default all that the table names, in the table's directory.
        plan: For masters that are not round.
        body: The masters' part model, if there is no plan.
    """
    if plan:
        plan.check_station(station)
    master_table = _MasterTable(table, plan)
    rows_by_photo = _group_rows_by_photo(master_table.table, photos)

    def measure_photo(photo: Path) -> list[MasterSize]:
        shot = station.prepare_image(photo, plan.body if plan else body)
        return master_table.measure_sizes(photo, shot, rows_by_photo[photo])

    sizes_by_photo = map_in_threads(measure_photo, list(rows_by_photo), "measuring masters")
    sizes = list(itertools.chain.from_iterable(sizes_by_photo))
    if not sizes:
        reason = "the table gives no size for any of the photos"
        raise InputError(table, reason, "Check its image column")
    return sizes
