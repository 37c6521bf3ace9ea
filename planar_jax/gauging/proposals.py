"""Proposes the dimensions that a drawing of a part would usually state, and adds them."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from planar_jax.gauging.plans import MAX_CHARACTERISTICS, Plan
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.gauging.tolerancing.measurements import MEASUREMENTS
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.shapes import Circle, Line, Shape

MIN_SIGMAS_PER_TOLERANCE = 4.0  # with fewer, a good part would often be `cannot tell`
# The profile checks whatever these limits leave out.
_MAX_DIAMETERS = 100
_MAX_PER_KIND = 20
_MAX_OUTER_WIDTHS = 4
_MAX_PAIRED_LINES = 40
_MIN_DIAMETER_PX = 10
_MIN_LINE_LENGTH_PX = 10
_MIN_GAP_PX = 8
_MIN_ARC_LENGTH_PX = 25
_MIN_SIDE_FRACTION = 0.25  # of the part's radius
_MIN_RADIUS_SPAN_DEG = 40.0
_MIN_SLOT_END_SPAN_DEG = 110.0
_MIN_DIAMETER_SPAN_DEG = 200.0


class Proposal(NamedTuple):
    """A key of `MEASUREMENTS`, its shapes, and what precedes that key in the feature's name."""

    measurement: str
    shapes: Sequence[Shape]
    name_prefix: str = ""


def _are_opposite_sides(first: Line, second: Line) -> bool:
    """Returns whether two lines have opposite normals and overlap along their direction."""
    lateral_offset = abs(dot(first.position - second.position, 1j * first.normal))
    return bool(dot(first.normal, second.normal) < -0.998 and lateral_offset < first.length / 2)


def _pair_sides(lines: Sequence[Line]) -> list[tuple[Line, Line]]:
    pairs = itertools.combinations(lines[:_MAX_PAIRED_LINES], 2)
    return [pair for pair in pairs if _are_opposite_sides(*pair)]


def _find_gaps(lines: Sequence[Line], min_gap: float, is_dark: bool) -> Iterator[tuple[Line, Line]]:
    """Yields the pairs of sides that face each other across a void, each side once."""

    def measure_gap(pair: tuple[Line, Line]) -> float:
        distance = dot(pair[1].position - pair[0].position, pair[0].normal)
        return float(distance if is_dark else -distance)

    paired: set[Line] = set()
    for pair in sorted(_pair_sides(lines), key=measure_gap):
        if measure_gap(pair) > 0 and paired.isdisjoint(pair):
            paired.update(pair)
            if measure_gap(pair) >= min_gap:
                yield pair


def _find_slot_ends(arcs: Sequence[Circle]) -> Sequence[Circle]:
    """Returns the arcs of a hole if they are two equal ends that bulge apart, or else none."""
    if len(arcs) != 2 or abs(arcs[0].diameter / arcs[1].diameter - 1) > 0.1:
        return ()
    for arc, other in itertools.permutations(arcs):
        direction = np.sign(arc.sample_points(1)[0] - arc.position)
        is_outward = dot(direction, np.sign(arc.position - other.position)) > 0.9
        if not (is_outward and arc.span_deg > _MIN_SLOT_END_SPAN_DEG):
            return ()
    return arcs


def _propose_overall_dimensions(circles: Sequence[Circle], sides: Sequence[Line]) -> list[Proposal]:
    """Returns diameters, hole positions, widths and an angle. Both inputs are longest first."""
    proposals = [Proposal("diameter", [circle]) for circle in circles[:_MAX_DIAMETERS]]
    for circle in circles[1:_MAX_PER_KIND]:
        is_concentric = abs(circle.position - circles[0].position) < 0.05 * circle.diameter
        measurement = "concentricity" if is_concentric else "distance"
        proposals.append(Proposal(measurement, [circles[0], circle]))
    proposals += [Proposal("width", pair) for pair in _pair_sides(sides)[:_MAX_OUTER_WIDTHS]]
    transverse_sides = [side for side in sides if abs(dot(side.normal, sides[0].normal)) < 0.7]
    for side in [*sides[:1], *transverse_sides[:1]] if circles else ():
        if abs(dot(circles[0].position - side.position, side.normal)) > circles[0].diameter / 10:
            proposals.append(Proposal("distance", [circles[0], side]))
    if transverse_sides:
        proposals.append(Proposal("angle", [sides[0], transverse_sides[0]]))
    return proposals


def propose_dimensions(
    contours: Sequence[Sequence[Shape]], part_radius: float, pixel_size: float, is_dark: bool
) -> list[Proposal]:
    """Returns the dimensions of a part that are large enough to measure at `pixel_size`.

    Args:
        contours: The shapes of the outer contour, then those of each hole.
        part_radius: The largest distance of an edge from the part's centroid.
        pixel_size: On the plane.
        is_dark: Whether the material is on the shapes' dark side.
    """
    min_arc_length = _MIN_ARC_LENGTH_PX * pixel_size
    min_gap = _MIN_GAP_PX * pixel_size
    circles: list[Circle] = []
    sides: list[Line] = []
    corner_arcs: list[Circle] = []
    openings: list[Proposal] = []
    for index, contour in enumerate(contours):
        shapes = sorted(contour, key=lambda shape: -shape.length)
        lines = [
            shape
            for shape in shapes
            if isinstance(shape, Line) and shape.length >= _MIN_LINE_LENGTH_PX * pixel_size
        ]
        arcs = [
            shape
            for shape in shapes
            if isinstance(shape, Circle) and shape.diameter >= _MIN_DIAMETER_PX * pixel_size
        ]
        slot_ends = _find_slot_ends(arcs) if index else ()
        if not index:
            sides = [line for line in lines if line.length > _MIN_SIDE_FRACTION * part_radius]
            outer_widths = _pair_sides(sides)[:_MAX_OUTER_WIDTHS]
        gaps = [pair for pair in _find_gaps(lines, min_gap, is_dark) if pair not in outer_widths]
        prefix = "window_" if index and len(gaps) > 1 else "slot_"
        openings += [Proposal("width", pair, prefix) for pair in gaps[:_MAX_OUTER_WIDTHS]]
        if slot_ends:
            openings.append(Proposal("length", slot_ends, "slot_"))
            continue
        for arc in arcs:
            if arc.span_deg >= _MIN_DIAMETER_SPAN_DEG:
                circles.append(arc)
            elif arc.span_deg >= _MIN_RADIUS_SPAN_DEG and arc.length >= min_arc_length:
                corner_arcs.append(arc)
    circles.sort(key=lambda circle: -circle.length)
    return [
        *_propose_overall_dimensions(circles, sides),
        *openings[: 2 * _MAX_PER_KIND],
        *(Proposal("radius", [arc]) for arc in corner_arcs[:_MAX_PER_KIND]),
    ]


def generate_unique_name(stem: str, existing_names: Container[str]) -> str:
    names = (f"{stem}_{suffix}" for suffix in itertools.count(1))
    return next(name for name in names if name not in existing_names)


def generate_shape_name(shape: Shape, existing_names: Container[str]) -> str:
    is_arc = isinstance(shape, Circle) and not shape.is_closed
    return generate_unique_name("arc" if is_arc else type(shape).__name__.lower(), existing_names)


def register_shape(shapes: dict[str, Shape], shape: Shape, resolution: float) -> str:
    """Returns the name of the entry in `shapes` that matches `shape`, adding one if needed."""
    points = shape.sample_points(4)
    for name, existing in shapes.items():
        is_similar = type(existing) is type(shape) and abs(existing.length / shape.length - 1) < 0.5
        if is_similar and np.abs(existing.sample_points(4) - points).max() < 3 * resolution:
            return name
    name = generate_shape_name(shape, shapes)
    shapes[name] = shape
    return name


def add_proposals(
    plan: Plan, proposals: Sequence[Proposal], tolerance: float | None, resolution: float
) -> Plan:
    """Returns `plan` with a characteristic for each proposal, whose shapes give its nominal.

    Args:
        plan: The plan so far.
        proposals: In the plan's coordinates.
        tolerance: Applies to the sizes and distances.
        resolution: The pixel size or rounding error of the shapes; nominals get two more decimals.
    """
    shapes = dict(plan.shapes)
    characteristics = dict(plan.characteristics)
    if (count := len(characteristics) + len(proposals)) > MAX_CHARACTERISTICS:
        reason = f"{count:,} features exceed the limit of {MAX_CHARACTERISTICS:,}"
        raise InputError("the plan", reason, "Start another plan")
    length_decimals = 2 - math.floor(math.log10(resolution))
    for measurement, new_shapes, prefix in proposals:
        shape_names = tuple(register_shape(shapes, shape, resolution) for shape in new_shapes)
        characteristic = Characteristic(measurement, shape_names)
        if (compute := MEASUREMENTS[measurement].compute) and not characteristic.ideal_is_zero:
            is_angle = measurement == "angle"
            characteristic = dataclasses.replace(
                characteristic,
                nominal=round(compute(*new_shapes), 2 if is_angle else length_decimals),
                tolerance=None if is_angle else tolerance,
            )
        name = generate_unique_name(prefix + measurement, characteristics)
        characteristic.check_definition(name, shapes)
        characteristics[name] = characteristic
    return dataclasses.replace(plan, shapes=shapes, characteristics=characteristics)
