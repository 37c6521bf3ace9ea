"""Resolves a click to a shape of the nominal part, whichever photo it was made on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.gauging.optics import Optics
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.tolerancing.measurements import MEASUREMENTS
from planar_jax.geometry.shapes import Circle, Curve, Line, Pose, Shape
from planar_jax.web import nominal_shapes
from planar_jax.web.scenes import Scene
from planar_jax.web.snapping import Selection, clip_snap_radius, snap_click
from planar_jax.web.tools import TOOLS, Tool
from planar_jax.web.views import Click

_NAMED_SHAPE_TYPES: dict[str, tuple[type, ...]] = {
    "position": (),
    "circle": (Circle,),
    "line": (Line,),
    "edge": (Line, Circle, Curve),
}
_MAX_SHAPE_SAMPLES = 1000


class Target(NamedTuple):
    """What a click selects.

    Attributes:
        nominal: The shape in the plan's coordinates; None if the click is not on the plan's part.
        selection: The shape in the photo; None if `nominal` is one that the plan names already.
    """

    nominal: Shape | None
    selection: Selection | None = None


def _convert_to_plan(optics: Optics, pose: Pose, click: Click) -> complex:
    _, top_points = optics.unproject_to_faces(np.array([click.pixel]))
    return pose.compute_inverse()(top_points[0])


def _find_named_shape(scene: Scene, plan: Plan, kind: str, click: Click) -> Shape | None:
    """Returns the plan's nearest shape of `kind` that is within the click's radius."""
    assert scene.pose
    optics = scene.part_optics
    point = _convert_to_plan(optics, scene.pose, click)

    def measure_distance_px(shape: Shape) -> float:
        sample_count = min(int(shape.length / optics.pixel_size) + 1, _MAX_SHAPE_SAMPLES)
        return np.abs(shape.sample_points(sample_count) - point).min() / optics.pixel_size

    shapes = [
        shape for shape in plan.shapes.values() if isinstance(shape, _NAMED_SHAPE_TYPES[kind])
    ]
    nearest = min(shapes, key=measure_distance_px, default=None)
    is_near = nearest and measure_distance_px(nearest) < clip_snap_radius(click.radius_px)
    return nearest if is_near else None


def _convert_to_nominal(scene: Scene, plan: Plan, selection: Selection) -> Shape | None:
    """Returns the nominal counterpart of a shape in the photo, or None if it has none."""
    assert scene.pose
    if not selection.is_snapped or (scene.result and scene.result.is_turned_over):
        return None
    pixel_size = scene.part_optics.pixel_size
    shape = selection.fit.shape.apply_pose(scene.pose.compute_inverse())
    is_source = bool(scene.photo and scene.photo.file == scene.document.source_photo)
    if nominal := nominal_shapes.fit_to_contours(shape, plan.profile, pixel_size):
        return shape if is_source else nominal
    # A marking on the face has no nominal contour, so the photo is all that defines it.
    has_markings = is_source or plan.body.edges == "top" or plan.profile.ignore_markings
    is_marking = has_markings and nominal_shapes.is_within_material(shape, plan.profile, pixel_size)
    return shape if is_marking else None


def find_clicked_part(scene: Scene, click: Click) -> int | None:
    """Returns the index of the measured part whose contours are nearest to `click`, if any."""
    distances_by_index = {}
    for index, result in enumerate(scene.results):
        if result.pose and result.optics:
            point = _convert_to_plan(result.optics, result.pose, click)
            profile, pixel_size = scene.document.require_plan().profile, result.optics.pixel_size
            distances_by_index[index] = nominal_shapes.measure_distance(point, profile, pixel_size)
    return min(distances_by_index, key=distances_by_index.__getitem__, default=None)


def snap_to_photo(scene: Scene, kind: str, click: Click) -> Selection:
    return snap_click(scene.require_teacher(), kind, click.pixel, click.radius_px)


def resolve_click(scene: Scene, kind: str, click: Click) -> Target:
    """Returns the target of `click`, or raises `InputError` if there is no edge of `kind`."""
    plan = scene.document.plan
    if not (plan and scene.pose):
        return Target(None, snap_to_photo(scene, kind, click))
    if named_shape := _find_named_shape(scene, plan, kind, click):
        return Target(named_shape)
    selection = snap_to_photo(scene, kind, click)
    nominal = _convert_to_nominal(scene, plan, selection)
    if scene.is_nominal and not nominal:
        raise InputError("The nominal part", "no edge is near the click", "Click on one")
    return Target(nominal, selection)


def resolve_clicks(scene: Scene, tool: Tool, clicks: Sequence[Click]) -> list[Target]:
    return [
        resolve_click(scene, tool.get_snap_kind(index), click) for index, click in enumerate(clicks)
    ]


def fit_unattached(scene: Scene, tool_name: str, clicks: Sequence[Click]) -> list[ShapeFit]:
    """Returns the photo's shapes for a tool whose clicks are not all on the plan's part."""
    tool = TOOLS[tool_name]
    if not (scene.photo and tool.measurement in MEASUREMENTS and len(clicks) <= 2):
        reason = "the clicks are not all on the edges of the plan's part"
        raise InputError(tool_name, reason, "Click its edges")
    fits = [
        snap_to_photo(scene, tool.get_snap_kind(index), click).fit
        for index, click in enumerate(clicks)
    ]
    measurement = MEASUREMENTS[tool.measurement]
    if not measurement.accepts_shapes([fit.shape for fit in fits]):
        reason = f"{tool.measurement} needs {measurement.shape_description}"
        raise InputError(tool_name, reason, "Click another edge")
    return fits
