"""The JSON from which the page renders its forms and lists."""

import math

from planar_jax.gauging.plans import Plan
from planar_jax.gauging.tolerancing.callouts import CALLOUTS
from planar_jax.gauging.tolerancing.characteristics import CharacteristicResult
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME
from planar_jax.reports import overlays
from planar_jax.web import body_commands, datum_labels
from planar_jax.web.canvas_state import Json, build_canvas_state
from planar_jax.web.editor import PlanEditor
from planar_jax.web.geometry_commands import compute_nominal
from planar_jax.web.photos import Photo
from planar_jax.web.quantities import format_number
from planar_jax.web.scenes import Scene
from planar_jax.web.tools import PROMPTS, TOOLS
from planar_jax.web.views import View

_MIN_NOTED_DIFFERENCE_PX = 0.2


def _serialise_reading(reading: CharacteristicResult | None, unit: str) -> Json:
    if not reading:
        return {"value": "", "verdict": ""}
    return {"value": overlays.format_estimate(reading, unit), "verdict": reading.verdict}


def _compute_zone_fraction(value: float, lower: float, upper: float) -> float | None:
    """Returns 0 for a `value` at the lower limit, which defaults to 0, and 1 at the upper."""
    lower = lower if math.isfinite(lower) else 0.0
    is_defined = math.isfinite(value) and lower < upper < math.inf
    return (value - lower) / (upper - lower) if is_defined else None


def _describe_nominal_part(plan: Plan, name: str, pixel_size: float) -> str:
    """Returns the nominal geometry's size if the length `name` has another nominal, or else ""."""
    characteristic = plan.characteristics[name]
    if not characteristic.nominal or plan.get_unit(name) != plan.unit:
        return ""
    size = compute_nominal(plan, characteristic.measurement, characteristic.shape_names, pixel_size)
    if size is None or abs(size - characteristic.nominal) < _MIN_NOTED_DIFFERENCE_PX * pixel_size:
        return ""
    return f"The nominal part measures {size:.3f} {plan.unit} here."


def _serialise_feature(
    plan: Plan,
    name: str,
    labels: dict[str, datum_labels.Datum],
    reading: CharacteristicResult | None,
) -> Json:
    """Returns a feature's reading, and the text of each box that applies to it."""
    characteristic = plan.characteristics[name]
    modifiers = characteristic.modifiers
    fields = {"name": name, "tolerance": format_number(characteristic.tolerance)}
    is_zone = characteristic.ideal_is_zero and not characteristic.nominal
    if is_zone and characteristic.lower is None:
        upper = characteristic.limits[1]
        fields["tolerance"] = format_number(upper if math.isfinite(upper) else None)
    else:
        for field in ("nominal", "lower", "upper"):
            fields[field] = format_number(getattr(characteristic, field))
    if characteristic.measurement in CALLOUTS and characteristic.ideal_is_zero:
        fields["datums"] = datum_labels.format_frame(labels, modifiers.datums)
        fields["standard"] = "asme" if modifiers.is_asme else ""
    if characteristic.measurement == "position":
        fields |= {"mmc": format_number(modifiers.mmc), "lmc": format_number(modifiers.lmc)}
    limits = [limit if math.isfinite(limit) else None for limit in characteristic.limits]
    return _serialise_reading(reading, plan.get_unit(name)) | {
        "measurement": characteristic.measurement.replace("_", " "),
        "is_zone": is_zone,
        "has_limits": limits != [None, None],
        "zone_fraction": reading and _compute_zone_fraction(reading.value, *characteristic.limits),
        "fields": fields,
        "placeholders": dict(zip(("lower", "upper"), map(format_number, limits), strict=True)),
    }


def _serialise_profile(plan: Plan, reading: CharacteristicResult | None) -> Json:
    profile = plan.profile
    return _serialise_reading(reading, plan.unit) | {
        "has_limits": plan.profile_tolerance is not None,
        "fields": {
            "tolerance": format_number(profile.tolerance),
            "dust_size": format_number(profile.dust_size or None),
            "ignore_markings": profile.ignore_markings,
            "either_side": plan.either_side,
        },
        "placeholders": {"tolerance": format_number(plan.profile_tolerance)},
    }


def _serialise_plan(scene: Scene, plan: Plan, pixel_size: float) -> Json:
    readings = scene.result.readings if scene.result else {}
    labels = datum_labels.get_labels(plan)
    defect = scene.result.profile.defect if scene.result and scene.result.profile else ""
    profile = _serialise_profile(plan, readings.get(PROFILE_NAME))
    return {
        "profile": profile | {"defect": defect.replace("_", " ")},
        "datums": [{"label": label, "shapes": ", ".join(names)} for label, names in labels.items()],
        "features": [
            {"id": feature_id, "note": _describe_nominal_part(plan, name, pixel_size)}
            | _serialise_feature(plan, name, labels, readings.get(name))
            for feature_id, (name, _) in scene.document.features.items()
        ],
    }


def _get_photo_url(photo: Photo) -> str:
    return f"photo/{photo.id}?{photo.file.modified_ns}"


def build_session_state(editor: PlanEditor) -> Json:
    """Returns what tabs poll for. A photo that is still to be gauged has no `verdict`."""
    revision, document = editor.history.revision, editor.document
    photos = []
    for photo in editor.photos.list_photos():
        entry = {"id": photo.id, "name": photo.name, "url": _get_photo_url(photo)}
        if summary := editor.photos.get_summary(photo, document):
            entry |= {"verdict": summary.verdict, "description": summary.description}
        photos.append(entry)
    return {
        "revision": revision,
        "is_unsaved": editor.storage.has_unsaved_edits(document),
        "has_conflict": editor.storage.has_conflict(),
        "photos": photos,
    }


def _format_prompt(view: View) -> str:
    if not view.tool:
        return ""
    tool, click_count = TOOLS[view.tool], len(view.clicks)
    prompt = f"{view.tool}: click {PROMPTS[tool.get_snap_kind(click_count)]}"
    if tool.is_repeating:
        return f"{prompt}, for each in turn. Then press Finish."
    return f"{prompt}, {click_count + 1} of 2." if len(tool.snap_kinds) > 1 else f"{prompt}."


def build_page_state(editor: PlanEditor, view: View) -> Json:
    """Returns everything that a tab shows."""
    scene = editor.build_scene(view)
    document, result = scene.document, scene.result
    tool = TOOLS[view.tool] if view.tool else None
    return build_session_state(editor) | {
        # The part stays selected, even if an edit makes another one the worst.
        "view": view.model_dump()
        | {"part_index": scene.part_index if result and result.pose else view.part_index},
        "tools": [{"name": name, "group": entry.group} for name, entry in TOOLS.items()],
        "prompt": _format_prompt(view),
        "can_finish": bool(tool and len(view.clicks) >= len(tool.snap_kinds)),
        "unit": editor.station.unit,
        "plan_path": str(editor.storage.path),
        "notice": editor.notice or (document.plan and document.plan.describe_stale_nominals()),
        "draft_error": editor.storage.draft_error,
        "undo_label": editor.history.undo_label,
        "redo_label": editor.history.redo_label,
        "body": {"thickness": format_number(document.body.height_mm), "edges": document.body.edges},
        "is_thickness_missing": body_commands.is_thickness_missing(editor.station, document.body),
        "plan": document.plan and _serialise_plan(scene, document.plan, editor.station.pixel_size),
        "photo_url": scene.photo and _get_photo_url(scene.photo),
        "photo_error": str(scene.error or ""),
        "part_index": scene.part_index,
        "part_verdict": result.verdict if result else "",
        "failure_reason": result.failure_reason if result else "",
        "is_part_measured": bool(result and result.pose),
        "canvas": build_canvas_state(scene, view),
    }
