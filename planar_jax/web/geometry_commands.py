"""The only commands that create or change a plan's nominal geometry."""

import dataclasses

from metrology_core.errors import InputError
from planar_jax.cad.reading import Drawing
from planar_jax.gauging.drawing_plans import build_drawing_plan
from planar_jax.gauging.optics import Body, MeasurementImage, Optics
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.proposals import Proposal, add_proposals
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.measurements import MEASUREMENTS
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.geometry.shapes import Point, Pose, Shape
from planar_jax.web import nominal_shapes
from planar_jax.web.document import Document, PhotoFile

_NOMINAL_ROUNDING_PX = 0.011
_NOMINAL_ROUNDING_DEG = 0.011


def start_from_photo(plan: Plan, photo: PhotoFile) -> Document:
    """Returns a new document for `plan`, which was taught on `photo`."""
    return Document(plan.body, source_photo=photo).replace_plan(plan, "measured")


def start_from_drawing(
    document: Document, drawing: Drawing, tolerance: float, pixel_size: float | None
) -> Document:
    """Returns a new document for `drawing`, which keeps only the settings of `document`."""
    plan = build_drawing_plan(drawing, document.body, tolerance, pixel_size)
    if document.plan and document.plan.unit == plan.unit:
        profile = dataclasses.replace(
            document.plan.profile,
            contours=plan.profile.contours,
            margins=(),
            traced_height_mm=None,
            tolerance=tolerance,
        )
        plan = dataclasses.replace(plan, profile=profile, either_side=document.plan.either_side)
    return Document(plan.body).replace_plan(plan, "typed")


def compute_nominal(
    plan: Plan, measurement: str, shape_names: tuple[str, ...], pixel_size: float
) -> float | None:
    """Returns the rounded size that the plan's shapes have, or None for a form or a position."""
    if measurement not in MEASUREMENTS:
        if not measurement.endswith("diameter"):
            return None
        measurement = "diameter"
    proposal = Proposal(measurement, [plan.shapes[name] for name in shape_names])
    empty_plan = dataclasses.replace(plan, shapes={}, characteristics={})
    proposed_plan = add_proposals(empty_plan, [proposal], None, pixel_size)
    return next(iter(proposed_plan.characteristics.values())).nominal


def _trace_profile(plan: Plan, shot: MeasurementImage, pose: Pose, location: str) -> Profile:
    """Returns the profile, on the plane, of the objects in `shot` that have the plan's edges."""
    shapes = [Point(complex(plan.profile.contours[0][0]), 1, shot.optics.pixel_size)]
    measured_shapes = [
        plan.shapes[name]
        for characteristic in plan.characteristics.values()
        for name in characteristic.required_shape_names
    ]
    posed_shapes = [shape.apply_pose(pose) for shape in measured_shapes or shapes]
    return Teacher(shot, location).trace_profile(posed_shapes, Pose(), None)


def _refit_shapes(plan: Plan, shot: MeasurementImage, location: str) -> dict[str, Shape]:
    """Returns the plan's shapes fitted to `shot`, without the spare ones that it does not show."""
    pixel_size = shot.optics.pixel_size
    fits = plan.gauge(shot, Pose()).fits
    datum_names = {name for names in plan.datum_labels.values() for name in names}
    shapes = {}
    for name, shape in plan.shapes.items():
        if name in fits:
            new_shape = fits[name].shape if fits[name].status == "ok" else None
        else:
            new_shape = nominal_shapes.fit_to_contours(shape, plan.profile, pixel_size)
        if new_shape:
            shapes[name] = new_shape
        elif name in fits or name in datum_names:
            reason = f"the photo does not show the edge {name} clearly"
            hint = "Use another photo, or delete the features and datums of that edge"
            raise InputError(location, reason, hint)
    return shapes


def _update_measured_nominals(document: Document, plan: Plan, pixel_size: float) -> Document:
    """Returns `document` with `plan`, whose shapes give the `measured` nominals."""
    characteristics = dict(plan.characteristics)
    for feature in document.features.values():
        characteristic = characteristics[feature.name]
        if feature.nominal_source == "measured":
            nominal = compute_nominal(
                plan, characteristic.measurement, characteristic.shape_names, pixel_size
            )
            characteristic = dataclasses.replace(characteristic, nominal=nominal)
        characteristic.check_definition(feature.name, plan.shapes)
        characteristics[feature.name] = characteristic
    return document.replace_plan(dataclasses.replace(plan, characteristics=characteristics))


def retrace_part(
    document: Document, shot: MeasurementImage, pose: Pose, photo: PhotoFile, photo_name: str
) -> Document:
    """Returns `document` with the contours and shapes of the part at `pose` in `shot`."""
    plan = document.require_plan()
    traced = _trace_profile(plan, shot, pose, photo_name)
    profile = dataclasses.replace(
        plan.profile, contours=traced.contours, margins=(), traced_height_mm=traced.traced_height_mm
    )
    shapes = {name: shape.apply_pose(pose) for name, shape in plan.shapes.items()}
    plan = dataclasses.replace(plan, profile=profile, shapes=shapes)
    plan = dataclasses.replace(plan, shapes=_refit_shapes(plan, shot, photo_name))
    document = _update_measured_nominals(document, plan, shot.optics.pixel_size)
    return dataclasses.replace(document, source_photo=photo)


def _identify_measured_nominals(document: Document, pixel_size: float) -> Document:
    """Marks each nominal of unknown source as `measured` if it is its shapes' size.

    A multiple of 0.5 was more probably typed.
    """
    plan = document.require_plan()
    for feature_id, feature in document.features.items():
        characteristic = plan.characteristics[feature.name]
        nominal = characteristic.nominal
        if feature.nominal_source != "unknown" or nominal is None or nominal % 0.5 == 0:
            continue
        measurement = characteristic.measurement
        size = compute_nominal(plan, measurement, characteristic.shape_names, pixel_size)
        is_angle = measurement == "angle"
        rounding = _NOMINAL_ROUNDING_DEG if is_angle else _NOMINAL_ROUNDING_PX * pixel_size
        if size is not None and abs(size - nominal) < rounding:
            feature = feature._replace(nominal_source="measured")
            document = document.replace_feature(feature_id, feature)
    return document


def convert_traced_geometry(document: Document, traced_optics: Optics, body: Body) -> Document:
    """Returns `document` as if it had been taught with `body`, and not with `traced_optics`.

    The plan's coordinates are where the part lay, so they give its pixels without the photo.
    """
    document = _identify_measured_nominals(document, traced_optics.pixel_size)
    plan = document.require_plan()
    contours = nominal_shapes.convert_contours(
        plan.profile, plan.is_material_dark, traced_optics, body
    )
    profile = dataclasses.replace(
        plan.profile, contours=contours, traced_height_mm=body.height_mm or 0.0
    )
    shapes = {
        name: nominal_shapes.convert_shape(shape, traced_optics, body)
        for name, shape in plan.shapes.items()
    }
    plan = dataclasses.replace(plan, body=body, profile=profile, shapes=shapes)
    return _update_measured_nominals(document, plan, traced_optics.pixel_size)


def reverses_polarity(plan: Plan, body: Body) -> bool:
    return body.edges not in (plan.body.edges, "top") and body.is_dark != plan.is_material_dark


def replace_body(document: Document, body: Body) -> Document:
    """Returns `document` with `body`. Every edge keeps its position."""
    if not (plan := document.plan):
        return dataclasses.replace(document, body=body)
    shapes = plan.shapes
    if reverses_polarity(plan, body):
        shapes = {name: nominal_shapes.reverse_polarity(shape) for name, shape in shapes.items()}
    return document.replace_plan(dataclasses.replace(plan, body=body, shapes=shapes))
