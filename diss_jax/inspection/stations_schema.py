"""The schema of the stations file. Field names are the file's keys, and must not be renamed.

A stud inherits the keys of `StudDefaults` from its station, and a station those of
`StationDefaults` from the top level. So every such key is optional in any one table.
"""

import math
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import pydantic

from diss_jax.photometry.solver import Method
from metrology_core.errors import InputError
from metrology_core.io.toml_files import read_toml
from metrology_core.validation import (
    LOWER_CASE,
    ArrayShape,
    CaseInsensitiveSchema,
    Names,
    NonNegativeNumber,
    Number,
    PositiveNumber,
    Text,
    check_format_version,
    validate_mapping,
)

FORMAT_VERSION = 1
MAX_STATIONS = 500
MAX_STUDS = 500  # per station


def _check_printable(text: str) -> str:
    if not text.isprintable():  # as when TOML reads the \n of "C:\new" as a line break
        raise ValueError("a path written with /")
    return text


PathText = Annotated[Text, pydantic.AfterValidator(_check_printable)]


class StudDefaults(CaseInsensitiveSchema):
    """The stud keys that may also be in a station's table, or at the top level."""

    stud_length_mm: PositiveNumber | None = None
    length_tolerance_mm: NonNegativeNumber | None = None
    sheet_tolerance_mm: NonNegativeNumber | None = None
    sheet_height_mm: Number = 0.0
    position_tolerance_mm: NonNegativeNumber = math.inf
    lean_tolerance_deg: NonNegativeNumber = math.inf
    stud_class: Text | None = None

    def inherit_keys(self, parent: "StudDefaults") -> Self:
        """Returns a copy with the values of `parent` for the keys that this table omits."""
        omitted_keys = type(self).model_fields.keys() - self.model_fields_set
        inherited = {key: getattr(parent, key) for key in omitted_keys & parent.model_fields_set}
        return self.model_copy(update=inherited)


class StationDefaults(StudDefaults):
    """The station keys that may also be at the top level."""

    model: PathText | None = None
    keypoints: Names = ("base", "tip")
    calibration: PathText | None = None
    camera: Text = ""
    lights: PathText | None = None
    intensities: PathText | None = None
    dark: PathText | None = None
    flat: PathText | None = None
    gamma: NonNegativeNumber | None = None
    method: Annotated[Method, LOWER_CASE] | None = None
    datums: Annotated[np.ndarray, ArrayShape((-1, 4))] | None = None  # x_px, y_px, x_mm, y_mm
    datum_sigma_px: NonNegativeNumber = 0.3
    master: PathText | None = None


class StudTable(StudDefaults):
    """`[stations.STATION.studs.STUD]`."""

    region: Annotated[np.ndarray, ArrayShape((4,))] | None = None  # x, y, width, height in pixels
    nominal_mm: Annotated[np.ndarray, ArrayShape((2,))] | None = None


class StationTable(StationDefaults):
    """`[stations.STATION]`."""

    studs: dict[str, StudTable] = pydantic.Field(default_factory=dict, max_length=MAX_STUDS)
    triangulate_with: Text | None = None


class StationsFile(StationDefaults):
    """The top level."""

    format_version: int | float
    stations: Annotated[
        dict[str, StationTable], pydantic.Field(min_length=1, max_length=MAX_STATIONS)
    ]


def _check_further_view(path: Path, name: str, stations: dict[str, StationTable]) -> None:
    """Raises `InputError` unless station `name` is a valid further view of another's studs."""
    table = stations[name]
    location = f"{path}, stations.{name}"
    primary_names = [key for key, other in stations.items() if other.triangulate_with is None]
    if table.triangulate_with not in primary_names:
        reason = f"triangulate_with is {table.triangulate_with!r}, which is no station with studs"
        raise InputError(location, reason, f"Give {' or '.join(primary_names) or 'such a station'}")
    if keys := table.model_fields_set & {"studs", "datums", "master", *StudDefaults.model_fields}:
        reason = f"{min(keys)} does not apply to a station with triangulate_with"
        raise InputError(location, reason, f"Move it to stations.{table.triangulate_with}")


def read_station_tables(path: Path) -> dict[str, StationTable]:
    """Returns the validated stations by name, with inherited keys filled in at every level."""
    values = read_toml(path).unwrap()
    check_format_version(values, path, FORMAT_VERSION, "diss_jax")
    top_level = validate_mapping(StationsFile, values, path)
    tables = {}
    for station_name, table in top_level.stations.items():
        if table.triangulate_with is not None:
            _check_further_view(path, station_name, top_level.stations)
        station = table.inherit_keys(top_level)
        studs = {name: stud.inherit_keys(station) for name, stud in station.studs.items()}
        tables[station_name] = station.model_copy(update={"studs": studs})
    return tables
