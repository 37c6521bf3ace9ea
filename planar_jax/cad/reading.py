"""Reads a DXF file as the contours of one part, in millimetres."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ezdxf
import numpy as np
import shapely

from metrology_core.console import format_count
from metrology_core.errors import InputError, get_first_line
from metrology_core.io.files import read_bytes
from planar_jax.cad.frames import get_size
from planar_jax.cad.linework import Linework, collect_linework
from planar_jax.cad.loops import COINCIDENCE_MM, Loop, get_points
from planar_jax.cad.selection import PartSelector

MAX_FILE_BYTES = 20_000_000
MM_PER_UNIT = {
    "mm": 1.0,
    "cm": 10.0,
    "m": 1000.0,
    "um": 0.001,
    "inch": 25.4,
    "ft": 304.8,
    "mil": 0.0254,
}
_UNITS_BY_INSUNITS = {1: "inch", 2: "ft", 4: "mm", 5: "cm", 6: "m", 9: "mil", 13: "um"}
_PLAUSIBLE_SIZES_MM = (1.0, 2000.0)
_UNIT_HINT = "Give --drawing_unit, as mm, inch or the millimetres in one unit"


@dataclasses.dataclass(frozen=True)
class Contour:
    """A closed contour with the material on its right, in millimetres with y down.

    Attributes:
        vertices: [vertex] complex; the first is not repeated.
        pieces: The lines, arcs and curves as drawn, in order, each as [vertex] complex.
    """

    vertices: np.ndarray
    pieces: Sequence[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Drawing:
    """One part, as a camera sees it from the side that is drawn.

    Attributes:
        contours: The outer contour, then the holes by decreasing area.
        unit: The drawing's unit.
        layers: The layers of the contours.
        omitted_counts: The number of things that were left out, by description.
        closed_gaps_mm: [gap] the widths of the gaps that were closed.
    """

    contours: Sequence[Contour]
    unit: str
    layers: Sequence[str]
    omitted_counts: Mapping[str, int]
    closed_gaps_mm: np.ndarray

    @property
    def size_mm(self) -> tuple[float, float]:
        """The width and height of the bounding box."""
        vertices = self.contours[0].vertices
        return float(np.ptp(vertices.real)), float(np.ptp(vertices.imag))

    def format_summary(self) -> str:
        """Returns what was read and what was not, for the user to compare with the drawing."""
        width, height = self.size_mm
        lines = [
            f"Part: {width:.3f} x {height:.3f} mm, with "
            f"{format_count(len(self.contours) - 1, 'inner contour')}. "
            f"Drawing unit: {self.unit}. Layers: {', '.join(self.layers)}."
        ]
        if len(gaps_mm := self.closed_gaps_mm):
            lines.append(
                f"Closed {format_count(len(gaps_mm), 'gap')} up to {gaps_mm.max():.3f} mm."
            )
        if self.omitted_counts:
            lines.append(f"Left out: {_format_omissions(self.omitted_counts)}.")
        return "\n".join(lines)


@contextlib.contextmanager
def _convert_parse_errors(path: Path) -> Iterator[None]:
    """Converts ezdxf's errors; it raises most built-in kinds on a damaged file."""
    logging.getLogger("ezdxf").setLevel(logging.ERROR)
    try:
        with np.errstate(all="ignore"):
            yield
    except (
        *(ezdxf.DXFError, OSError, ValueError, ArithmeticError, LookupError),
        *(TypeError, AttributeError, AssertionError, StopIteration),
    ) as error:
        reason = f"the file is not a DXF drawing, or is damaged ({get_first_line(error)})"
        raise InputError(path, reason, "Export it again as DXF") from error


def _parse_unit(unit: str) -> float:
    """Returns the millimetres in `unit`, which is a name or that number."""
    name = unit.strip().lower()
    with contextlib.suppress(ValueError):
        mm_per_unit = MM_PER_UNIT.get("inch" if name in ("in", "inches") else name) or float(name)
        if 1e-6 <= mm_per_unit <= 1e6:
            return mm_per_unit
    hint = f"Give {', '.join(MM_PER_UNIT)}, or the millimetres in one unit"
    raise InputError("drawing_unit", f"{unit!r:.40} is not a unit", hint)


def _get_declared_unit(document: Any) -> str:
    """Returns the unit in the header, or "". $MEASUREMENT is no guide: it selects line patterns."""
    unit = _UNITS_BY_INSUNITS.get(document.header.get("$INSUNITS"), "")
    # ezdxf gives a file without a header its own default, which is metres.
    return "" if unit == "m" and document.dxfversion <= "AC1009" else unit


def _check_layers(path: Path, linework: Linework, layers: Sequence[str]) -> None:
    existing_names = {name.casefold() for name in linework.layer_names}
    for layer in layers:
        if layer.casefold() not in existing_names:
            hint = f"Give any of {', '.join(sorted(linework.layer_names)):.500}"
            raise InputError(path, f"there are no curves on layer {layer!r}", hint)


def _check_scale(path: Path, linework: Linework, unit: str) -> None:
    """Raises `InputError` unless the header's `unit` gives the part's true size."""
    if not unit:
        points = np.concatenate([stroke.points for curve in linework.curves for stroke in curve])
        size = f"{np.ptp(points.real):.6g} x {np.ptp(points.imag):.6g}"
        reason = f"the drawing declares no unit ($INSUNITS), and its curves span {size} units"
        raise InputError(path, reason, _UNIT_HINT)
    # A factor of 25.4 only shows inches as millimetres, or the reverse.
    conversion = {"inch": 25.4, "mm": 1 / 25.4}.get(unit, MM_PER_UNIT[unit])
    for factor in linework.dimension_factors:
        if not any(math.isclose(factor, value, rel_tol=1e-3) for value in (1, conversion)):
            reason = (
                f"the dimensions show {factor:g} times the drawn lengths in {unit} (DIMLFAC), "
                "so the drawing may not be at full scale"
            )
            raise InputError(path, reason, f"Export it at 1:1. Or: {_UNIT_HINT}")


def _build_contour(loop: Loop, is_outer: bool) -> Contour:
    # Clockwise in the image, which has y down, puts the enclosed region on the right.
    polygon = shapely.orient_polygons(loop.polygon, exterior_cw=is_outer)
    pieces = [stroke.points.conj() for stroke in loop.strokes]
    points = np.concatenate(pieces) - pieces[0][0]
    if ((points.conj() * np.roll(points, -1)).imag.sum() > 0) != is_outer:
        pieces = [piece[::-1] for piece in reversed(pieces)]
    return Contour(get_points(polygon.exterior)[:-1].conj(), pieces)


def _format_omissions(omitted_counts: Mapping[str, int]) -> str:
    """Returns text such as "dimensions (6), dashed (2)"."""
    return ", ".join(f"{description} ({count})" for description, count in omitted_counts.items())


def _build_no_contour_error(path: Path, omitted_counts: Mapping[str, int]) -> InputError:
    reason = "the drawing has no closed contour"
    if omitted_counts:
        reason += f"; left out: {_format_omissions(omitted_counts):.500}"
    hint = "Draw the part with continuous lines, or name its layers with --layer"
    return InputError(path, reason, hint)


def read_drawing(
    path: Path | str, unit: str = "", layers: Sequence[str] = (), thickness_mm: float | None = None
) -> Drawing:
    """Returns the part in the DXF file at `path`, or raises `InputError` if that is ambiguous.

    Args:
        path: An ASCII or binary DXF file.
        unit: Overrides the file's: a key of `MM_PER_UNIT`, or the millimetres in one unit.
        layers: If any, only these are read, even if they are hidden.
        thickness_mm: The part's thickness, by which a side view is recognised.
    """
    path = Path(path)
    if read_bytes(path, MAX_FILE_BYTES).startswith(b"AC10"):
        raise InputError(path, "the file is a DWG drawing", "Export it as DXF")
    with _convert_parse_errors(path):
        document = ezdxf.readfile(path)
        declared_unit = _get_declared_unit(document)
        mm_per_unit = _parse_unit(unit or declared_unit or "mm")
        linework = collect_linework(document, path, mm_per_unit, layers)
    _check_layers(path, linework, layers)
    if not linework.curves:
        raise _build_no_contour_error(path, linework.omitted_counts)
    if not unit:
        _check_scale(path, linework, declared_unit)
    selector = PartSelector(linework, path, mm_per_unit, bool(layers))
    loops = selector.select_part(thickness_mm)
    omitted_counts = linework.omitted_counts + selector.omitted_counts
    if not loops:
        raise _build_no_contour_error(path, omitted_counts)
    size_mm = get_size(loops[0].polygon).max()
    if not unit and not _PLAUSIBLE_SIZES_MM[0] <= size_mm <= _PLAUSIBLE_SIZES_MM[1]:
        reason = f"the declared unit, {declared_unit}, makes the part {size_mm:,.6g} mm long"
        raise InputError(path, reason, _UNIT_HINT)
    gaps_mm = np.concatenate([loop.gaps for loop in loops])
    return Drawing(
        contours=[_build_contour(loop, loop is loops[0]) for loop in loops],
        unit=unit or declared_unit,
        layers=sorted(frozenset().union(*(loop.layers for loop in loops))),
        omitted_counts=omitted_counts,
        closed_gaps_mm=gaps_mm[gaps_mm > COINCIDENCE_MM],
    )
