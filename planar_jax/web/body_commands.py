"""Changes the part model. Geometry that was traced on a photo is converted to the new one."""

import dataclasses

from metrology_core.errors import InputError
from planar_jax.gauging.optics import Body, Station
from planar_jax.geometry.shapes import Pose
from planar_jax.web import geometry_commands
from planar_jax.web.document import Document
from planar_jax.web.photos import Photo, PhotoList, get_current_file


def override_body(stored: Body, overrides: Body) -> Body:
    """Returns `stored`, with each field that `overrides` specifies replaced."""
    fields = dataclasses.asdict(overrides).items()
    return dataclasses.replace(
        stored, **{name: value for name, value in fields if value not in (None, "")}
    )


def check_body(station: Station, body: Body) -> None:
    """Raises `InputError` for an invalid thickness, but not for a missing one."""
    if body.height_mm is not None:
        station.check_body(body)


def is_thickness_missing(station: Station, body: Body) -> bool:
    try:
        station.check_body(body)
    except InputError:
        return body.height_mm is None
    return False


def _retrace_source(document: Document, photos: PhotoList) -> Document:
    """Retraces the source photo, if it is unchanged: a wrong thickness distorts traced corners."""
    source = document.source_photo
    if not source or get_current_file(source.path) != source:
        return document
    shot = photos.get_shot(Photo(-1, source.path.name, source), document.body)
    return geometry_commands.retrace_part(document, shot, Pose(), source, source.path.name)


def _describe_conversion(document: Document) -> str:
    message = "The nominal part and its measured nominals follow; typed ones are unchanged."
    characteristics = document.require_plan().characteristics
    names = [
        name
        for name, source in document.features.values()
        if source == "measured" and (characteristics[name].lower or characteristics[name].upper)
    ]
    if names:
        message += f" Lower and Upper are sizes, and stay: check those of {', '.join(names)}."
    return message


def set_body(
    document: Document, station: Station, photos: PhotoList, body: Body
) -> tuple[Document, str]:
    """Returns `document` with `body`, and a message that says what happened to the nominals."""
    plan = document.plan
    if not (plan and station.calibration) or plan.profile.traced_height_mm is None:
        return geometry_commands.replace_body(document, body), ""
    traced_body = dataclasses.replace(plan.body, height_mm=plan.profile.traced_height_mm)
    # The opposite polarity is another lighting, and no correction of the photo that was traced.
    edges = traced_body.edges if geometry_commands.reverses_polarity(plan, body) else body.edges
    corrected_body = dataclasses.replace(traced_body, height_mm=body.height_mm or 0.0, edges=edges)
    if corrected_body == traced_body:
        return geometry_commands.replace_body(document, body), ""
    optics = station.get_calibrated_optics(traced_body)
    document = geometry_commands.convert_traced_geometry(document, optics, corrected_body)
    document = geometry_commands.replace_body(_retrace_source(document, photos), body)
    return document, _describe_conversion(document)
