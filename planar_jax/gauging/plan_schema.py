"""The schema of a plan file. Field names are the stored keys."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from metrology_core.errors import InputError
from metrology_core.validation import (
    LOWER_CASE,
    ArrayShape,
    CaseInsensitiveSchema,
    Names,
    Number,
    PositiveNumber,
    check_format_version,
    validate_mapping,
)
from planar_jax.gauging.optics import Body
from planar_jax.gauging.outline_upgrade import upgrade_outline
from planar_jax.gauging.plans import MAX_CHARACTERISTICS, Plan
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME, Profile
from planar_jax.gauging.tolerancing.schema import CharacteristicSchema, ShapeSchema
from planar_jax.geometry.complex_points import convert_to_complex
from planar_jax.geometry.contours import Contours
from planar_jax.geometry.shapes import Shape

FORMAT_VERSION = 2
_MIN_OUTLINE_POINTS = 8
_MAX_OUTLINE_POINTS = 5000
_MAX_CONTOURS = 2000
_MAX_VERTICES = 200_000
_MAX_COORDINATE = 1e9
_MIN_RELATIVE_AREA = 1e-6  # of a contour, over the square of its perimeter
_TEACH_HINT = "Teach the plan again"


def _build_profile(
    location: str, contours: list[np.ndarray], margins: list[np.ndarray], **settings: Any
) -> Profile:
    """Returns the profile, or raises `InputError` if a contour encloses no area."""
    polygons = Contours.from_polygons(contours)
    if not len(polygons):
        raise InputError(location, "the plan has no closed contour", _TEACH_HINT)
    if len(polygons.points) > _MAX_VERTICES:
        reason = f"the contours have {len(polygons.points):,} vertices, over {_MAX_VERTICES:,}"
        raise InputError(location, reason, _TEACH_HINT)
    is_flat = np.abs(polygons.areas) <= _MIN_RELATIVE_AREA * polygons.perimeters**2
    if is_flat.any():
        raise InputError(location, f"contour {is_flat.argmax() + 1} has no area", _TEACH_HINT)
    return Profile(contours, margins=margins, **settings)


def _parse_vertices(location: str, text: str) -> np.ndarray:
    """Returns the [vertex, 3] x, y and margin of a list such as "0,0 10,0 10,5,0.1"."""
    rows = []
    for token in text.split():
        try:
            row = list(map(float, token.split(",")))
        except ValueError:
            row = []
        is_bounded = all(abs(value) < _MAX_COORDINATE for value in row)
        if len(row) not in (2, 3) or not is_bounded or min([0, *row[2:]]) < 0:
            reason = f"the vertex {token!r:.60} is not x,y or x,y,margin"
            raise InputError(location, reason, _TEACH_HINT)
        rows.append([*row, 0][:3])
    if len(rows) < 3:
        raise InputError(location, f"the contour has {len(rows)} vertices, under 3", _TEACH_HINT)
    return np.array(rows)


class _OutlineSchema(CaseInsensitiveSchema):
    points: Annotated[np.ndarray, ArrayShape((-1, 3))]  # x, y, and the normal's angle in degrees


class _ProfileSchema(CaseInsensitiveSchema):
    tolerance: PositiveNumber | None = None
    dust_size: Annotated[Number, pydantic.Field(ge=0)] = 0.0
    ignore_markings: pydantic.StrictBool = False


class _ContoursSchema(CaseInsensitiveSchema):
    traced_height_mm: Annotated[Number, pydantic.Field(ge=0)] | None = None
    vertices: Annotated[list[str], pydantic.Field(min_length=1, max_length=_MAX_CONTOURS)]


class _CommonSchema(CaseInsensitiveSchema):
    format_version: int | float
    unit: Annotated[Literal["mm", "px"], LOWER_CASE]
    height_mm: Number | None = None
    height_sigma_mm: Number | None = None
    edges: Annotated[str, LOWER_CASE] = ""
    search: PositiveNumber | None = None
    either_side: pydantic.StrictBool = False
    profile: _ProfileSchema = _ProfileSchema()
    datum_labels: dict[str, Names] = pydantic.Field({}, max_length=MAX_CHARACTERISTICS)
    shapes: dict[str, ShapeSchema] = pydantic.Field({}, max_length=2 * MAX_CHARACTERISTICS)
    features: dict[str, CharacteristicSchema] = pydantic.Field({}, max_length=MAX_CHARACTERISTICS)


class _PlanSchema(_CommonSchema):
    contours: _ContoursSchema

    def build_profile(self, location: str, shapes: list[Shape]) -> Profile:
        tables = [
            _parse_vertices(f"{location}, contour {number}", text)
            for number, text in enumerate(self.contours.vertices, 1)
        ]
        contours = list(map(convert_to_complex, tables))
        margins = [table[:, 2] for table in tables]
        settings = dict(self.profile, traced_height_mm=self.contours.traced_height_mm)
        return _build_profile(location, contours, margins, **settings)


class _Version1Schema(_CommonSchema):
    outline_tolerance: PositiveNumber | None = None
    outline: _OutlineSchema

    def build_profile(self, location: str, shapes: list[Shape]) -> Profile:
        rows = self.outline.points
        if not _MIN_OUTLINE_POINTS <= len(rows) <= _MAX_OUTLINE_POINTS:
            reason = (
                f"outline.points has {len(rows):,} points, "
                f"not {_MIN_OUTLINE_POINTS} to {_MAX_OUTLINE_POINTS:,}"
            )
            raise InputError(location, reason, _TEACH_HINT)
        if not np.ptp(rows[:, :2], axis=0).any():
            raise InputError(location, f"all {len(rows):,} outline.points coincide", _TEACH_HINT)
        normals = np.exp(1j * np.radians(rows[:, 2]))
        min_cell_size = 1.0 if self.unit == "px" else 0.0
        contours, margins = upgrade_outline(
            convert_to_complex(rows), normals, shapes, min_cell_size
        )
        settings = dict(self.profile) | {
            "tolerance": self.profile.tolerance or self.outline_tolerance,
            "traced_height_mm": self.height_mm or 0.0,
        }
        return _build_profile(location, contours, margins, **settings)


def _is_version_1(values: Mapping[str, Any]) -> bool:
    return any(key.lower() == "format_version" and value == 1 for key, value in values.items())


def parse_plan(values: Mapping[str, Any], location: str) -> Plan:
    """Returns the plan in the TOML document `values`, or raises `InputError` at `location`."""
    schema: _PlanSchema | _Version1Schema
    if _is_version_1(values):
        schema = validate_mapping(_Version1Schema, values, location)
    else:
        check_format_version(values, location, FORMAT_VERSION, "planar_jax")
        schema = validate_mapping(_PlanSchema, values, location)
    height_mm = schema.height_mm
    if isinstance(schema, _Version1Schema) and height_mm == 0 and schema.height_sigma_mm is None:
        height_mm = None  # format 1 stored 0 where no thickness was stated
    try:
        body = Body(height_mm, schema.edges, schema.height_sigma_mm)
    except InputError as error:
        key, reason, hint = error.args
        raise InputError(f"{location}, {key}", reason, hint) from error
    shapes: dict[str, Shape] = {name: table.build_shape() for name, table in schema.shapes.items()}
    for label, names in schema.datum_labels.items():
        if not names or not shapes.keys() >= set(names):
            reason = f"{list(names)!r:.200} are not all shapes of the plan"
            raise InputError(f"{location}, datum_labels.{label}", reason, "Name one under [shapes]")
    characteristics = {}
    for name, table in schema.features.items():
        characteristic = table.build_characteristic()
        characteristic.check_definition(f"{location}, features.{name}", shapes)
        if name == PROFILE_NAME and isinstance(schema, _PlanSchema):
            reason = f"{name!r} is the name of the check of the whole part"
            raise InputError(f"{location}, features.{name}", reason, "Give another name")
        while name == PROFILE_NAME or name in characteristics:
            name += "_"
        characteristics[name] = characteristic
    return Plan(
        unit=schema.unit,
        body=body,
        profile=schema.build_profile(location, list(shapes.values())),
        shapes=shapes,
        characteristics=characteristics,
        search_range=schema.search,
        either_side=schema.either_side,
        datum_labels=schema.datum_labels,
    )
