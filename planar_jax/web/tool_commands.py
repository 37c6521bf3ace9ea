"""The commands that add a feature or a datum from clicks."""

import dataclasses
import itertools
from collections.abc import Sequence

from metrology_core.errors import InputError
from planar_jax.gauging.extraction.tracing import trace_part_contours
from planar_jax.gauging.plans import MAX_CHARACTERISTICS, Plan
from planar_jax.gauging.proposals import generate_unique_name, register_shape
from planar_jax.gauging.tolerancing.callouts import CALLOUTS, Modifiers
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.gauging.tolerancing.datums import is_datum_feature
from planar_jax.geometry.shapes import Pose, Shape
from planar_jax.web import datum_labels, geometry_commands
from planar_jax.web.document import Document
from planar_jax.web.scenes import Scene
from planar_jax.web.targets import Target
from planar_jax.web.tools import DATUM

_MAX_DEFAULT_DATUM_CANDIDATES = 4


def _start_plan(scene: Scene, targets: Sequence[Target]) -> tuple[Document, list[Shape]] | None:
    """Returns a document with the contours of the part that has `targets`, and their shapes."""
    selections = [target.selection for target in targets if target.selection]
    if not (scene.photo and all(selection.is_snapped for selection in selections)):
        return None
    teacher = scene.require_teacher()
    shapes = [selection.fit.shape for selection in selections]
    if not trace_part_contours(teacher.shot, shapes):  # an open outline cannot be found again
        return None
    optics = teacher.shot.optics
    plan = Plan(optics.unit, optics.body, teacher.trace_profile(shapes, Pose(), None))
    return geometry_commands.start_from_photo(plan, scene.photo.file), shapes


def _select_default_datums(plan: Plan, name: str, callout: Characteristic) -> Characteristic:
    """Returns `callout` with the first valid frame: the fewest datums for an orientation."""
    candidates = [
        datum
        for datum in datum_labels.get_labels(plan).values()
        if set(datum).isdisjoint(callout.shape_names)
    ][:_MAX_DEFAULT_DATUM_CANDIDATES]
    counts = (1, 2) if CALLOUTS[callout.measurement].is_orientation else (3, 2, 1, 0)
    errors = []
    for count in counts:
        for datums in itertools.combinations(candidates, count):
            callout = dataclasses.replace(callout, modifiers=Modifiers(datums))
            try:
                callout.check_definition(name, plan.shapes)
                return callout
            except InputError as error:
                errors.append(error)
    if candidates:
        raise errors[0]
    reason = f"this {callout.measurement} needs a datum on another edge"
    raise InputError(name, reason, "Set one with the Datum tool first")


def _add_characteristic(
    plan: Plan, measurement: str, shape_names: tuple[str, ...], pixel_size: float
) -> tuple[Plan, str]:
    """Returns `plan` with a new characteristic, and its name. A size gets the general tolerance."""
    if len(plan.characteristics) >= MAX_CHARACTERISTICS:
        reason = f"it has the maximum of {MAX_CHARACTERISTICS:,} features"
        raise InputError("The plan", reason, "Delete one first")
    name = generate_unique_name(measurement, plan.characteristics)
    characteristic = Characteristic(measurement, shape_names)
    is_callout = measurement in CALLOUTS and characteristic.ideal_is_zero
    if is_callout and CALLOUTS[measurement].accepts_shapes([plan.shapes[n] for n in shape_names]):
        characteristic = _select_default_datums(plan, name, characteristic)
    characteristic.check_definition(name, plan.shapes)
    if not characteristic.ideal_is_zero:
        characteristic = dataclasses.replace(
            characteristic,
            nominal=geometry_commands.compute_nominal(plan, measurement, shape_names, pixel_size),
            tolerance=None if measurement == "angle" else plan.profile.tolerance,
        )
    characteristics = {**plan.characteristics, name: characteristic}
    return dataclasses.replace(plan, characteristics=characteristics), name


def _add_datum(plan: Plan, shape_names: tuple[str, ...]) -> tuple[Plan, str]:
    if not is_datum_feature([plan.shapes[name] for name in shape_names]):
        reason = "it must be a line, a complete circle or two opposite lines"
        raise InputError("Datum", reason, "Click another edge")
    plan, label = datum_labels.add_datum(plan, shape_names)
    return plan, f"datum {label}"


def add_to_plan(
    scene: Scene, measurement: str, targets: Sequence[Target]
) -> tuple[Document, str] | None:
    """Returns the document with a new feature or datum, and its name.

    The result is None unless all `targets` are on the plan's part or, without a plan, on a part.
    """
    document = scene.document
    shapes = [target.nominal for target in targets if target.nominal]
    if not document.plan and (started := _start_plan(scene, targets)):
        document, shapes = started
    if len(shapes) < len(targets):
        return None
    plan = document.require_plan()
    pixel_size = scene.part_optics.pixel_size
    shapes_by_name = dict(plan.shapes)
    shape_names = tuple(register_shape(shapes_by_name, shape, pixel_size) for shape in shapes)
    if len(set(shape_names)) < len(shape_names):
        raise InputError("The clicks", "two of them select one edge", "Click different edges")
    clicked_names = document.clicked_shape_names | (shapes_by_name.keys() - plan.shapes.keys())
    plan = dataclasses.replace(plan, shapes=shapes_by_name)
    if measurement == DATUM:
        plan, name = _add_datum(plan, shape_names)
    else:
        plan, name = _add_characteristic(plan, measurement, shape_names, pixel_size)
    document = dataclasses.replace(document, clicked_shape_names=clicked_names)
    is_traced = plan.profile.traced_height_mm is not None
    return document.replace_plan(plan, "measured" if is_traced else "unknown"), name
