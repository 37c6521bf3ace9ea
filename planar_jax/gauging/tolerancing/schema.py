"""The stored form of a plan's shapes and characteristics. Field names are the stored keys."""

from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from metrology_core.validation import (
    LOWER_CASE,
    ArrayShape,
    CaseInsensitiveSchema,
    Expected,
    Names,
    Number,
    PositiveNumber,
)
from planar_jax.gauging.tolerancing.callouts import Modifiers
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.geometry.complex_points import convert_to_complex
from planar_jax.geometry.shapes import Circle, Corner, Curve, Line, Point, Shape

_MIN_CORNER_SINE = 0.1
_MAX_DATUMS = 3


def _check_distinct_ends(ends: np.ndarray) -> np.ndarray:
    if (ends[0] == ends[1]).all():
        raise ValueError("two different ends, or teach the shape again")
    return ends


def _build_line(ends: np.ndarray) -> Line:
    return Line(*convert_to_complex(ends).tolist())


_Pair = Annotated[np.ndarray, ArrayShape((2,))]
_LineEnds = Annotated[np.ndarray, ArrayShape((2, 2)), pydantic.AfterValidator(_check_distinct_ends)]


class _LineSchema(CaseInsensitiveSchema):
    line: _LineEnds
    sharp_ends: bool = False

    def build_shape(self) -> Line:
        start, end = convert_to_complex(self.line).tolist()
        return Line(start, end, self.sharp_ends)


class _CurveSchema(CaseInsensitiveSchema):
    curve: Annotated[np.ndarray, ArrayShape((-1, 2))]
    sharp_ends: bool = False

    @pydantic.field_validator("curve")
    @classmethod
    def _remove_repeated_vertices(cls, curve: np.ndarray) -> np.ndarray:
        curve = curve[np.diff(curve, axis=0, prepend=np.nan).any(axis=1)]
        if len(curve) < 2:
            raise ValueError("at least two different vertices")
        return curve

    def build_shape(self) -> Curve:
        return Curve(convert_to_complex(self.curve), self.sharp_ends)


class _CornerSchema(CaseInsensitiveSchema):
    first: _LineEnds
    second: _LineEnds

    @pydantic.field_validator("second")
    @classmethod
    def _check_intersection(cls, second: np.ndarray, info: pydantic.ValidationInfo) -> np.ndarray:
        if "first" in info.data:
            rotation = _build_line(info.data["first"]).normal / _build_line(second).normal
            if abs(rotation.imag) < _MIN_CORNER_SINE:
                raise ValueError("a line that intersects the first, or teach the shape again")
        return second

    def build_shape(self) -> Corner:
        return Corner(_build_line(self.first), _build_line(self.second))


class _PointSchema(CaseInsensitiveSchema):
    point: _Pair
    bright_deg: Number
    length: PositiveNumber

    def build_shape(self) -> Point:
        return Point(complex(*self.point), np.exp(1j * np.radians(self.bright_deg)), self.length)


class _CircleSchema(CaseInsensitiveSchema):
    centre: _Pair
    diameter: PositiveNumber
    inside: Annotated[Literal["dark", "bright"], LOWER_CASE]
    arc_deg: _Pair | None = None
    sharp_ends: bool = False

    @pydantic.field_validator("arc_deg")
    @classmethod
    def _check_span(cls, arc_deg: np.ndarray) -> np.ndarray:
        if not 0 < arc_deg[1] <= 360:
            raise ValueError("a start angle, then a span of 1 to 360 degrees")
        return arc_deg

    def build_shape(self) -> Circle:
        start_deg, span_deg = (0.0, 360.0) if self.arc_deg is None else self.arc_deg.tolist()
        dark_inside = self.inside == "dark"
        centre = complex(*self.centre)
        return Circle(centre, self.diameter, dark_inside, start_deg, span_deg, self.sharp_ends)


def _get_shape_tag(table: object) -> str:
    """Returns the type of a shape's table, which its keys determine."""
    keys = {key.lower() for key in table} if isinstance(table, dict) else set()
    tags = {"line": "Line", "curve": "Curve", "first": "Corner", "point": "Point"}
    return next((tag for key, tag in tags.items() if key in keys), "Circle")


# Tags are capitalised so that an error's location cannot confuse a tag with a key.
ShapeSchema = Annotated[
    Annotated[_LineSchema, pydantic.Tag("Line")]
    | Annotated[_CurveSchema, pydantic.Tag("Curve")]
    | Annotated[_CornerSchema, pydantic.Tag("Corner")]
    | Annotated[_PointSchema, pydantic.Tag("Point")]
    | Annotated[_CircleSchema, pydantic.Tag("Circle")],
    pydantic.Discriminator(_get_shape_tag),
]


_Datums = Annotated[
    list[Names],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    pydantic.Field(max_length=_MAX_DATUMS),
    Expected('up to three shapes by precedence, such as ["line_1", "line_2"]'),
]


class CharacteristicSchema(CaseInsensitiveSchema):
    measure: Annotated[str, LOWER_CASE]
    of: Names
    nominal: Number | None = None
    tolerance: Number | None = None
    lower: Number | None = None
    upper: Number | None = None
    datums: _Datums = pydantic.Field(default_factory=list)
    mmc: PositiveNumber | None = None
    lmc: PositiveNumber | None = None
    standard: Annotated[Literal["iso", "asme"], LOWER_CASE] | None = None

    def build_characteristic(self) -> Characteristic:
        return Characteristic(
            measurement=self.measure,
            shape_names=self.of,
            nominal=self.nominal,
            tolerance=self.tolerance,
            lower=self.lower,
            upper=self.upper,
            modifiers=Modifiers(tuple(self.datums), self.mmc, self.lmc, self.standard or ""),
        )


def serialise_characteristic(characteristic: Characteristic) -> dict[str, Any]:
    """Returns the characteristic by its stored keys; the value None omits a key."""
    modifiers = characteristic.modifiers
    datums = [datum[0] if len(datum) == 1 else list(datum) for datum in modifiers.datums]
    return {
        "measure": characteristic.measurement,
        "of": list(characteristic.shape_names),
        "datums": datums or None,
        "mmc": modifiers.mmc,
        "lmc": modifiers.lmc,
        "standard": modifiers.standard or None,
        "nominal": characteristic.nominal,
        "tolerance": characteristic.tolerance,
        "lower": characteristic.lower,
        "upper": characteristic.upper,
    }


def serialise_shape(shape: Shape, decimals: int) -> dict[str, Any]:
    """Returns the shape by its stored keys; the value None omits a key."""

    def serialise_point(point: complex) -> list[float]:
        return [round(float(point.real), decimals), round(float(point.imag), decimals)]

    def serialise_line(line: Line) -> list[list[float]]:
        return [serialise_point(line.start), serialise_point(line.end)]

    match shape:
        case Line():
            return {"line": serialise_line(shape), "sharp_ends": shape.sharp_ends or None}
        case Curve():
            vertices = list(map(serialise_point, shape.vertices))
            return {"curve": vertices, "sharp_ends": shape.sharp_ends or None}
        case Corner():
            return {"first": serialise_line(shape.first), "second": serialise_line(shape.second)}
        case Point():
            return {
                "point": serialise_point(shape.position),
                "bright_deg": round(float(np.angle(shape.normal, deg=True)), 1),
                "length": round(float(shape.length), decimals),
            }
        case Circle():
            arc_deg = [round(shape.start_deg, 1), round(shape.span_deg, 1)]
            return {
                "centre": serialise_point(shape.position),
                "diameter": round(shape.diameter, decimals),
                "inside": "dark" if shape.dark_inside else "bright",
                "arc_deg": None if shape.is_closed else arc_deg,
                "sharp_ends": shape.sharp_ends or None,
            }
