"""The JSON that the page draws over a scene. Coordinates are the scene's pixels."""

import contextlib
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from metrology_core.errors import InputError
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import Annotation
from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.gauging.optics import Optics
from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.gauging.tolerancing.measurements import compute_measurement
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME
from planar_jax.gauging.trays import reflect_optics
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.geometry.shapes import Circle, Line, Pose, Shape
from planar_jax.plane_map import PlaneMap
from planar_jax.reports import overlays
from planar_jax.web import datum_labels, targets
from planar_jax.web.scenes import Scene
from planar_jax.web.tools import TOOLS
from planar_jax.web.views import View

type Json = dict[str, Any]

_FLAGGED_VERDICTS = verdicts.FAIL, verdicts.CANNOT_TELL
_MAX_DEVIATION_POINTS = 3000
_MAX_FLAGGED_POINTS = 400
_LIST_KEYS = (
    "valid_region",
    "objects",
    "features",
    "datums",
    "edge_pixels",
    "unattached",
    "selections",
)


def _serialise_pixels(pixels: np.ndarray) -> list:
    """Returns complex or [..., 2] `pixels` as nested lists, with 0 for NaN."""
    coordinates = convert_to_xy(pixels) if np.iscomplexobj(pixels) else pixels
    return np.round(np.nan_to_num(coordinates), 2).tolist()


def _project_points(optics: Optics, pose: Pose, points: np.ndarray) -> np.ndarray:
    return optics.project_points(points * pose.rotation + pose.translation)


def _project_shape(optics: Optics, shape: Shape) -> list:
    polylines = overlays.project_shape(optics, shape)
    return [_serialise_pixels(polyline[np.isfinite(polyline)]) for polyline in polylines]


def _serialise_mark(mark: Annotation) -> Json:
    return {
        "edges": [_serialise_pixels(line) for line in mark.polylines if len(line) > 2],
        "dimensions": [_serialise_pixels(line) for line in mark.polylines if len(line) == 2],
        "dots": _serialise_pixels(mark.points),
        "anchor": _serialise_pixels(mark.anchor),
        "label": mark.label,
        "verdict": mark.verdict,
    }


def _build_feature_marks(scene: Scene, plan: Plan) -> list[Json]:
    """Returns a mark for each feature. An edge that any feature rejects is drawn only by those."""
    result = scene.result
    readings = result.readings if result else {}
    fits = result.fits if result else {name: ShapeFit(s, "ok") for name, s in plan.shapes.items()}
    flagged_names = {name for name in readings if readings[name].verdict in _FLAGGED_VERDICTS}
    rejected_shape_names = {
        shape_name
        for name in flagged_names - {PROFILE_NAME}
        for shape_name in plan.characteristics[name].shape_names
    }
    marks = []
    for feature_id, (name, _) in scene.document.features.items():
        characteristic = plan.characteristics[name]
        reading = readings.get(name)
        value = reading.value if reading else characteristic.nominal
        label = name if value is None or np.isnan(value) else f"{name} {value:.3f}"
        mark = overlays.build_mark(
            scene.part_optics,
            characteristic.measurement,
            [fits[shape_name] for shape_name in characteristic.shape_names],
            label,
            reading.verdict if reading else "",
        )
        has_edges = name in flagged_names or (
            PROFILE_NAME not in flagged_names
            and rejected_shape_names.isdisjoint(characteristic.shape_names)
        )
        marks.append(_serialise_mark(mark) | {"id": feature_id, "draws_edges": has_edges})
    return marks


def _build_datum_marks(optics: Optics, plan: Plan, pose: Pose) -> list[Json]:
    marks = []
    for label, names in datum_labels.get_labels(plan).items():
        shapes = [plan.shapes[name].apply_pose(pose) for name in names]
        edges = [edge for shape in shapes for edge in _project_shape(optics, shape) if edge]
        if edges:
            marks.append({"label": label, "edges": edges, "anchor": edges[0][len(edges[0]) // 3]})
    return marks


def _select_peaks(ratios: np.ndarray, max_count: int) -> np.ndarray:
    """Returns the index of the largest of each run of `ratios`, so that no defect is skipped."""
    run_length = len(ratios) // max_count + 1
    runs = np.pad(ratios, (0, -len(ratios) % run_length), constant_values=-1)
    return runs.reshape(-1, run_length).argmax(axis=1) + np.arange(0, len(runs), run_length)


def _build_deviation(optics: Optics, plan: Plan, result: InspectionResult) -> Json | None:
    """Returns the nominal `pixels`, and the image `vectors` of a deviation equal to each limit."""
    if not (result.pose and result.profile and (edges := result.profile.edges)):
        return None
    ratios = edges.values / edges.limits
    indices = _select_peaks(np.nan_to_num(np.abs(ratios)), _MAX_DEVIATION_POINTS)
    rotation, translation = result.pose
    normals = np.sign(edges.normals[indices]) * rotation
    points = edges.points[indices] * rotation + translation - normals * edges.values[indices]
    polarity = 1 if plan.is_material_dark else -1
    pixels, gradients = optics.project_edges(points, polarity * normals)
    vectors = polarity * edges.limits[indices] / gradients.conj()
    is_valid = np.isfinite(pixels + vectors + ratios[indices])
    if not is_valid.any():
        return None
    return {
        "pixels": _serialise_pixels(pixels[is_valid]),
        "vectors": np.round(convert_to_xy(vectors[is_valid]), 4).tolist(),
        "ratios": np.round(ratios[indices][is_valid], 3).tolist(),
        "limit_px": float(np.median(np.abs(vectors[is_valid]))),
        "has_tolerance": plan.profile_tolerance is not None,
    }


def _build_defect_mark(optics: Optics, result: InspectionResult) -> Json | None:
    """Returns the worst deviation from the profile, and every other point that does not pass."""
    profile, reading = result.profile, result.readings[PROFILE_NAME]
    if not (result.pose and profile and profile.defect and reading.verdict in _FLAGGED_VERDICTS):
        return None
    points = profile.flagged_points[:: len(profile.flagged_points) // _MAX_FLAGGED_POINTS + 1]
    label = profile.defect.replace("_", " ")
    anchor = _project_points(optics, result.pose, np.array([profile.position]))[0]
    return {
        "dots": _serialise_pixels(_project_points(optics, result.pose, points)),
        "anchor": _serialise_pixels(np.array(anchor)),
        "label": f"{label} {reading.value:.3f}" if reading.status == "ok" else label,
        "verdict": reading.verdict,
    }


def _build_object_marks(scene: Scene, plan: Plan) -> list[Json]:
    """Returns the outline of each object in the photo, or of the nominal part."""
    optics = scene.require_optics()
    if scene.is_nominal:
        (polylines,) = overlays.project_contours(optics, plan.profile, [Pose()])
        return [{"index": 0, "edges": list(map(_serialise_pixels, polylines)), "verdict": ""}]
    marks = []
    for index, result in enumerate(scene.results):
        if not (detection := result.detection):
            continue
        description = result.verdict if result.pose else result.failure_reason
        polylines = [convert_to_xy(detection.outline_pixels)]
        if detection.pose:
            part_optics = reflect_optics(optics) if detection.is_turned_over else optics
            (polylines,) = overlays.project_contours(part_optics, plan.profile, [detection.pose])
        marks.append(
            {
                "index": index,
                "edges": list(map(_serialise_pixels, polylines)),
                "anchor": _serialise_pixels(np.array(detection.pixel, complex)),
                "label": f"{detection.number} {description}",
                "is_pinned": bool(result.pose),
                "verdict": result.verdict,
            }
        )
    return marks


def serialise_target(scene: Scene, target: targets.Target) -> Json:
    """Returns the target's edge and, unless it is a line, a cross at its position."""
    selection = target.selection
    if selection:
        optics, shape = scene.require_optics(), selection.fit.shape
    else:
        assert target.nominal
        optics, shape = scene.part_optics, target.nominal.apply_pose(scene.pose or Pose())
    is_snapped = not selection or selection.is_snapped
    points = np.array([shape.position])
    if not is_snapped or isinstance(shape, Circle | Line):
        pixels = optics.project_points(points)
    else:
        pixels, _ = optics.project_edges(points, shape.compute_normals(points))
    return {
        "edges": _project_shape(optics, shape) if is_snapped else [],
        "crosses": [] if isinstance(shape, Line) else _serialise_pixels(pixels),
    }


def _build_unattached_marks(scene: Scene, view: View) -> list[Json]:
    marks = []
    optics = scene.require_optics()
    for entry in view.unattached:
        with contextlib.suppress(InputError):  # the photo or the part model has changed
            fits = targets.fit_unattached(scene, entry.tool, entry.clicks)
            measurement = TOOLS[entry.tool].measurement
            unit = Characteristic(measurement, ()).get_unit(optics.unit)
            label = overlays.format_estimate(compute_measurement(measurement, fits), unit)
            mark = overlays.build_mark(optics, measurement, fits, label, "")
            marks.append(_serialise_mark(mark) | {"draws_edges": True, "tool": entry.tool})
    return marks


def _build_selections(scene: Scene, view: View) -> list[Json]:
    try:
        clicked = targets.resolve_clicks(scene, TOOLS[view.tool], view.clicks) if view.tool else []
    except InputError:  # the photo or the plan has changed; the next click reports that
        return []
    return [serialise_target(scene, target) for target in clicked]


def _serialise_valid_region(camera: PlaneMap) -> list:
    """Returns the contours of the calibrated area, or none if it covers the image."""
    if camera.valid_region_mask.all():
        return []
    mask = camera.valid_region_mask.T.astype(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cell_size_px = (camera.high_px - camera.low_px) / camera.valid_region_mask.shape
    return [
        _serialise_pixels(camera.low_px + (contour[:, 0] + 0.5) * cell_size_px)
        for contour in contours
    ]


def _list_edge_pixels(optics: Optics, shapes: Sequence[Shape], pose: Pose) -> list:
    """Returns a pixel on each of `shapes`, between which the keyboard steps."""
    points = np.array([shape.sample_points(1)[0] for shape in shapes], complex)
    return _serialise_pixels(_project_points(optics, pose, points)) if shapes else []


def build_canvas_state(scene: Scene, view: View) -> Json:
    """Returns what is drawn on `scene`; only empty lists if it cannot be measured."""
    state: Json = dict.fromkeys(_LIST_KEYS, ()) | {"deviation": None, "defect": None}
    if not scene.optics:
        return state
    state |= {
        "is_measurable": True,
        "valid_region": _serialise_valid_region(scene.optics.camera),
        "unattached": _build_unattached_marks(scene, view),
        "selections": _build_selections(scene, view),
    }
    plan, pose, optics = scene.document.plan, scene.pose, scene.part_optics
    if plan:
        state["objects"] = _build_object_marks(scene, plan)
    if plan and pose:
        state["features"] = _build_feature_marks(scene, plan)
        state["datums"] = _build_datum_marks(optics, plan, pose)
        state["edge_pixels"] = _list_edge_pixels(optics, list(plan.shapes.values()), pose)
    if plan and scene.result:
        state["deviation"] = _build_deviation(optics, plan, scene.result)
        state["defect"] = _build_defect_mark(optics, scene.result)
    return state
