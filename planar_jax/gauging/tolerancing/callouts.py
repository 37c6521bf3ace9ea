"""Geometric tolerances (ISO 1101, ASME Y14.5) and envelope sizes, from a shape's edge points.

Each is the narrowest zone about the nominal geometry that contains the measured feature, over the
motions that its datums leave free. A new callout is an entry in `CALLOUTS`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.gauging.tolerancing import datums
from planar_jax.gauging.tolerancing.deviations import (
    Deviations,
    Edge,
    LocalFrame,
    add_opposites,
    build_edges,
    stack_deviations,
)
from planar_jax.gauging.tolerancing.measurements import MEASUREMENTS, Estimate
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.minimax import solve_minimax
from planar_jax.geometry.shapes import Circle, Curve, Line, Pose, Shape

_ZONE_DIRECTIONS = np.exp(2j * np.pi * np.arange(180) / 180)  # a polygon within 0.02% of a circle
_MAX_ITERATIONS = 6
_CONVERGED_STEP = 3e-4  # of the radius; the linearisation's error is the square of this
_MAX_NOMINAL_SKEW_DEG = 2.0
_MAX_RELATIVE_SIZE_OFFSET = 0.25
# Noise shifts the extreme of hundreds of points by about 2.5 sigma, on both sides of a zone.
_EXTREME_NOISE_FACTOR = 3.0


@dataclasses.dataclass(frozen=True)
class Modifiers:
    """The rest of a feature control frame, after its symbol and tolerance.

    Attributes:
        datums: In order of precedence; each is one shape's name, or two for a width.
        mmc, lmc: The feature's maximum or least material size, if a position applies at it.
        standard: `iso`, the default, or `asme`, which locates a feature by its mating envelope and
            fits a straight datum by constrained least squares.
    """

    datums: tuple[tuple[str, ...], ...] = ()
    mmc: float | None = None
    lmc: float | None = None
    standard: str = ""

    @property
    def is_asme(self) -> bool:
        return self.standard == "asme"


class _Zone(NamedTuple):
    """A callout's value is `offset + factor * max(deviations)`, at the best free motion.

    A zone that `is_floating` may also translate, whatever the datums constrain.
    """

    deviations: Deviations
    offset: float = 0.0
    factor: float = 2.0
    is_floating: bool = False


class _Context(NamedTuple):
    """The inputs of a zone, other than the toleranced edges."""

    frame: LocalFrame
    modifiers: Modifiers
    datum_shapes: Sequence[Sequence[Shape]]


def _compute_size(shapes: Sequence[Shape]) -> float:
    """Returns the nominal width of two lines, or the diameter of the first circle."""
    if isinstance(shapes[0], Circle):
        return shapes[0].diameter
    compute_width = MEASUREMENTS["width"].compute
    assert compute_width
    return compute_width(*shapes)


def _is_internal(edges: Sequence[Edge]) -> bool:
    """Returns whether a feature of size is a hole or a slot."""
    first = edges[0]
    centre = np.mean([edge.nominal.position for edge in edges])
    return first.material_sign * first.nominal.compute_signed_distances(np.array([centre]))[0] > 0


def _stack_edges(edges: Sequence[Edge], frame: LocalFrame) -> Deviations:
    return stack_deviations([edge.compute_deviations(frame) for edge in edges])


def _compute_median_line(edges: Sequence[Edge], frame: LocalFrame) -> Deviations:
    """Returns the deviations of one line, or of the midpoints between the two sides of a width."""
    if len(edges) == 1:
        return edges[0].compute_deviations(frame)
    short, long = sorted(edges, key=lambda edge: edge.nominal.length)
    assert isinstance(long.nominal, Line)
    short_abscissae, long_abscissae = (
        dot(edge.points, 1j * long.nominal.normal) for edge in (short, long)
    )
    distances = np.abs(short_abscissae[:, None] - long_abscissae)
    opposed_mask = distances.min(axis=1) <= distances.min() + np.diff(long_abscissae).max()
    opposite_indices = distances.argmin(axis=1)[opposed_mask]
    pairs = zip(short.compute_deviations(frame), long.compute_deviations(frame), strict=True)
    return Deviations(*((near[opposed_mask] - far[opposite_indices]) / 2 for near, far in pairs))


def _associate_envelope(edges: Sequence[Edge], frame: LocalFrame) -> np.ndarray:
    """Returns the [3, column] motion onto a feature's unrelated actual mating envelope."""
    reference = datums.DatumReferenceFrame.create_unconstrained(edges[0].errors.shape[1] + 1)
    return datums.associate_feature(edges, frame, reference, is_asme=True)


def _compute_centre_deviations(edge: Edge, context: _Context) -> Deviations:
    """Returns the displacement of a circle's centre along each of `_ZONE_DIRECTIONS`."""
    centre = edge.nominal.position
    if context.modifiers.is_asme:
        axes = context.frame.compute_jacobian(centre, np.array([1, 1j]))
        x, y = axes @ _associate_envelope([edge], context.frame)
    else:
        # The least-squares centre is refined first: the displacement need not be small.
        circle = edge.nominal
        for _ in range(3):
            values = np.column_stack([circle.compute_signed_distances(edge.points), edge.errors])
            step = np.linalg.pinv(circle.compute_jacobian(edge.points)) @ values
            circle = circle.apply_step(step[:, 0])
        x, y, _ = step
        x[0], y[0] = (circle.position - centre).real, (circle.position - centre).imag
    directions = _ZONE_DIRECTIONS * np.exp(1j * np.arctan2(y[0], x[0]))
    values = np.outer(directions.real, x) + np.outer(directions.imag, y)
    return Deviations(values, context.frame.compute_jacobian(centre, directions))


def _build_position_zone(edges: Sequence[Edge], context: _Context) -> _Zone:
    frame, modifiers, _ = context
    if material_size := modifiers.mmc or modifiers.lmc:
        # The surface may not cross the virtual condition (ISO 2692), which includes the bonus.
        is_round = isinstance(edges[0].nominal, Circle)
        groups = []
        for feature in [[edge] for edge in edges] if is_round else [edges]:
            size_offset = material_size - _compute_size([edge.nominal for edge in feature])
            groups.append(_stack_edges(feature, frame))
            groups[-1].values[:, 0] += size_offset / (2 if _is_internal(feature) else -2)
        return _Zone(stack_deviations(groups).scale(1 if modifiers.mmc else -1))
    if isinstance(edges[0].nominal, Circle):
        centres = [_compute_centre_deviations(edge, context) for edge in edges]
        return _Zone(stack_deviations(centres))
    median = _compute_median_line(edges, frame)
    if modifiers.is_asme and len(edges) == 2:
        median = median._replace(values=median.jacobian @ _associate_envelope(edges, frame))
    return _Zone(add_opposites(median))


def _build_profile_zone(edges: Sequence[Edge], context: _Context) -> _Zone:
    return _Zone(add_opposites(_stack_edges(edges, context.frame)))


def _get_datum_direction(datum_shapes: Sequence[Sequence[Shape]]) -> complex:
    """Returns the direction of the first straight datum, or else between two circles' centres."""
    for shape, *_ in datum_shapes:
        if isinstance(shape, Line):
            return 1j * shape.normal
    return complex(np.sign(datum_shapes[1][0].position - datum_shapes[0][0].position))


def _compute_skew(line: Shape, datum_shapes: Sequence[Sequence[Shape]], angle_deg: float) -> float:
    """Returns the angle in radians by which `line` misses `angle_deg` to the datums' direction."""
    assert isinstance(line, Line)
    expected = _get_datum_direction(datum_shapes) * np.exp(1j * np.radians(angle_deg))
    return float(np.angle((1j * line.normal / expected) ** 2) / 2)


def _build_orientation_zone(
    edges: Sequence[Edge], context: _Context, angle_deg: float | None
) -> _Zone:
    def remove_skew(edge: Edge) -> Edge:
        # A line that was taught on a photo has that part's own error.
        assert angle_deg is not None
        rotation = np.exp(-1j * _compute_skew(edge.nominal, context.datum_shapes, angle_deg))
        pose = Pose(rotation, edge.nominal.position * (1 - rotation))
        return edge._replace(nominal=edge.nominal.apply_pose(pose))

    if angle_deg is not None:
        edges = list(map(remove_skew, edges))
    return _Zone(add_opposites(_compute_median_line(edges, context.frame)), is_floating=True)


def _build_envelope_zone(edges: Sequence[Edge], context: _Context, side: int) -> _Zone:
    """`side` is +1 for the circumscribed circle, and -1 for the inscribed one."""
    radial_sign = -1 if _is_internal(edges) else 1
    deviations = _stack_edges(edges, context.frame).scale(side * radial_sign)
    return _Zone(deviations, _compute_size([edges[0].nominal]), 2.0 * side)


def _is_complete_circle(shapes: Sequence[Shape]) -> bool:
    return len(shapes) == 1 and isinstance(shapes[0], Circle) and shapes[0].is_closed


def _is_straight(shapes: Sequence[Shape]) -> bool:
    return (len(shapes) == 1 and isinstance(shapes[0], Line)) or datums.is_width(shapes)


def _is_locatable(shapes: Sequence[Shape]) -> bool:
    return _is_straight(shapes) or all(isinstance(shape, Circle) for shape in shapes)


@dataclasses.dataclass(frozen=True)
class Callout:
    """The definition of one callout.

    Attributes:
        shape_description: The required shapes, for error messages.
        accepts_shapes: Returns whether the callout applies to the given shapes.
        build_zone: Returns the zone, given the toleranced edges.
        ideal_is_zero: Whether a tolerance alone is an upper limit; false for a size.
        is_orientation: Whether the datums must fix the rotation.
        angle_deg: The required angle to the datum, if the callout implies one.
    """

    shape_description: str
    accepts_shapes: Callable[[Sequence[Shape]], bool]
    build_zone: Callable[[Sequence[Edge], _Context], _Zone]
    ideal_is_zero: bool = True
    is_orientation: bool = False
    angle_deg: float | None = None


def _define_orientation(angle_deg: float | None) -> Callout:
    build_zone = functools.partial(_build_orientation_zone, angle_deg=angle_deg)
    description = "one line, or the two sides of a width"
    return Callout(description, _is_straight, build_zone, is_orientation=True, angle_deg=angle_deg)


def _define_envelope(side: int) -> Callout:
    build_zone = functools.partial(_build_envelope_zone, side=side)
    return Callout("one complete circle", _is_complete_circle, build_zone, ideal_is_zero=False)


CALLOUTS = {
    "position": Callout(
        "circles, one line, or the two sides of a width", _is_locatable, _build_position_zone
    ),
    "profile": Callout(
        "lines, circles or curves",
        lambda shapes: all(isinstance(shape, Line | Circle | Curve) for shape in shapes),
        _build_profile_zone,
    ),
    "parallelism": _define_orientation(0.0),
    "perpendicularity": _define_orientation(90.0),
    "angularity": _define_orientation(None),
    "inscribed_diameter": _define_envelope(-1),
    "circumscribed_diameter": _define_envelope(1),
}


def _check_datums(
    location: str, name: str, targets: Sequence[Shape], datum_shapes: Sequence[Sequence[Shape]]
) -> None:
    for index, shapes in enumerate(datum_shapes):
        if not datums.is_datum_feature(shapes):
            reason = f"datum {index + 1} is not a line, a complete circle or two opposite lines"
            raise InputError(location, reason, "Choose another datum")
    frame = LocalFrame.enclose_shapes([*targets, *(s for group in datum_shapes for s in group)])
    free_counts = datums.count_free_motions(datum_shapes, frame)
    for index in np.flatnonzero(np.diff(free_counts) == 0).tolist():
        reason = f"datum {index + 1} constrains nothing that the datums before it leave free"
        raise InputError(location, reason, "Remove it, or choose another datum")
    callout = CALLOUTS[name]
    if name == "position" and not datum_shapes and (len(targets) == 1 or _is_straight(targets)):
        raise InputError(location, "the position of one feature needs datums", "Add datums")
    has_direction = free_counts[-1] == 0 or any(isinstance(s[0], Line) for s in datum_shapes)
    if callout.is_orientation and not has_direction:
        reason = f"{name} needs datums that give a direction"
        raise InputError(location, reason, 'Add a line or two circles, as datums = ["line_1"]')
    if callout.angle_deg is not None:
        skew_deg = abs(np.degrees(_compute_skew(targets[0], datum_shapes, callout.angle_deg)))
        if skew_deg > _MAX_NOMINAL_SKEW_DEG:
            reason = f"the nominal line is {skew_deg:.1f} degrees from {name} with its datum"
            raise InputError(location, reason, "Choose other shapes, or measure angularity")


def _check_material_size(location: str, modifiers: Modifiers, targets: Sequence[Shape]) -> None:
    if modifiers.mmc and modifiers.lmc:
        raise InputError(location, "mmc conflicts with lmc", "Give one of them")
    sizes = [_compute_size(targets)] if datums.is_width(targets) else []
    if all(_is_complete_circle([shape]) for shape in targets):
        sizes = [_compute_size([shape]) for shape in targets]
    if not sizes:
        reason = "mmc and lmc apply only to complete circles and widths"
        raise InputError(location, reason, "Remove the key")
    material_size = modifiers.mmc or modifiers.lmc or 0.0
    if abs(material_size / sizes[0] - 1) > _MAX_RELATIVE_SIZE_OFFSET:
        reason = f"the material size {material_size:g} is far from the size {sizes[0]:g}"
        raise InputError(location, reason, "Give the feature's limit of size")
    if np.ptp(sizes) > 0.01 * sizes[0] or len({np.sign(s.curvature) for s in targets}) > 1:
        reason = "one material size cannot apply to circles of different sizes or kinds"
        raise InputError(location, reason, "Give each size its own feature")


def check_modifiers(
    location: str,
    name: str,
    shape_names: Sequence[str],
    modifiers: Modifiers,
    shapes: Mapping[str, Shape],
) -> None:
    """Raises `InputError` if `modifiers` do not suit the measurement or callout `name`."""
    targets = [shapes[shape_name] for shape_name in shape_names]
    if modifiers.mmc or modifiers.lmc:
        if name != "position":
            reason = f"mmc and lmc apply to position, not to {name}"
            raise InputError(location, reason, "Remove the key")
        _check_material_size(location, modifiers, targets)
    if name in CALLOUTS and CALLOUTS[name].ideal_is_zero:
        datum_shapes = [[shapes[shape_name] for shape_name in datum] for datum in modifiers.datums]
        _check_datums(location, name, targets, datum_shapes)
    elif modifiers.datums or modifiers.standard:
        raise InputError(location, f"{name} takes no datums or standard", "Remove the key")


def compute_callout(
    name: str,
    shape_names: Sequence[str],
    modifiers: Modifiers,
    fits: Mapping[str, ShapeFit],
    shapes: Mapping[str, Shape],
    pose: Pose,
    is_dark: bool,
) -> Estimate:
    """Returns the estimate of `CALLOUTS[name]`.

    Args:
        name, shape_names, modifiers: The callout.
        fits: Of the toleranced shapes and the datums, by name.
        shapes: The nominal shapes, by name.
        pose: Maps the plan's coordinates approximately to the part.
        is_dark: Whether the material is on the shapes' dark side.
    """
    for fit in fits.values():
        if fit.status != "ok":
            return Estimate(np.nan, np.nan, fit.status)
        if not (fit.edge and fit.edge.is_complete):  # the hidden point may be the extreme one
            return Estimate(np.nan, np.nan, "edge_incomplete")
    frame = LocalFrame.enclose_shapes([shapes[shape_name] for shape_name in fits])
    datum_shapes = [[shapes[shape_name] for shape_name in datum] for datum in modifiers.datums]
    context = _Context(frame, modifiers, datum_shapes)
    for _ in range(_MAX_ITERATIONS):
        edges = build_edges(fits, shapes, pose, is_dark)
        targets = [edges[shape_name] for shape_name in shape_names]
        zone = CALLOUTS[name].build_zone(targets, context)
        datum_edges = [[edges[shape_name] for shape_name in datum] for datum in modifiers.datums]
        motion, free_motions = datums.establish_frame(
            datum_edges, frame, zone.deviations.values.shape[1], modifiers.is_asme
        )
        if zone.is_floating:
            free_motions = np.eye(3)[:, :2]
        values, jacobian = zone.deviations.apply_motion(motion)
        maximum, step = solve_minimax(values, jacobian @ free_motions, frame.radius / 4)
        pose_step = motion[:, 0] + (0 if zone.is_floating else free_motions @ step[:, 0])
        if np.abs(pose_step).max() < _CONVERGED_STEP * frame.radius:
            break
        pose = frame.update_pose(pose, pose_step)
    noise = _EXTREME_NOISE_FACTOR * max(fit.edge.noise for fit in fits.values() if fit.edge)
    sigma = np.hypot(zone.factor * np.linalg.norm(maximum[1:]), noise)
    return Estimate(float(zone.offset + zone.factor * maximum[0]), float(sigma))
