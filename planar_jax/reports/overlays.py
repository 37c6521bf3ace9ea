"""Builds the annotations that show measurements over their photo."""

import collections
from collections.abc import Sequence

import numpy as np

from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import Annotation
from planar_jax.gauging.circles import CircleMeasurement
from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.gauging.optics import Optics
from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.tolerancing.characteristics import CharacteristicResult
from planar_jax.gauging.tolerancing.measurements import Estimate
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME, Profile
from planar_jax.gauging.trays import reflect_optics
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.geometry.shapes import Circle, Corner, Line, Pose, Shape

_CIRCLE_VERTICES = 96
_LINE_VERTICES = 16
_MAX_SIDE_PX = 24.0
_MAX_DOTS = 400
_RING_RADIUS_FRACTION = 0.014  # of the image's longer side
_NO_POINTS = np.zeros((0, 2))
_FLAGGED_VERDICTS = verdicts.FAIL, verdicts.CANNOT_TELL
_MAX_AVOIDED_EDGES = 20
_MAX_LABEL_SIZE = (0.25, 0.025)  # width and height, as fractions of the image's longer side


def format_estimate(estimate: Estimate | CharacteristicResult, unit: str) -> str:
    """Returns "value ± sigma unit", or the status if it is not `ok`."""
    if estimate.status != "ok":
        return estimate.status.replace("_", " ")
    return verdicts.format_measurement(estimate.value, estimate.sigma, unit)


def _format_label(name: str, reading: CharacteristicResult, unit: str) -> str:
    """Returns the name and the value, and any verdict but a pass, which colour alone would hide."""
    label = f"{name} {format_estimate(reading, unit)}"
    is_flagged = reading.status == "ok" and reading.verdict in _FLAGGED_VERDICTS
    return f"{label}: {reading.verdict}" if is_flagged else label


def project_shape(optics: Optics, shape: Shape) -> list[np.ndarray]:
    """Returns polylines of [vertex] complex pixels along the edge of `shape`."""
    if isinstance(shape, Corner):
        return project_shape(optics, shape.first) + project_shape(optics, shape.second)
    points = shape.sample_points(_LINE_VERTICES if isinstance(shape, Line) else _CIRCLE_VERTICES)
    if shape.is_closed:
        points = np.append(points, points[0])
    return [optics.project_edges(points, shape.compute_normals(points))[0]]


def _compute_dimension_line(measurement: str, shapes: Sequence[Shape]) -> tuple[complex, complex]:
    """Returns the ends of the dimension line, on the plane."""
    first = shapes[0]
    if isinstance(first, Circle) and measurement in ("diameter", "radius"):
        # Concentric circles get different directions, so that their labels do not collide.
        octant = (5 if first.dark_inside else 7) if first.is_closed else 4
        end = first.sample_points(8)[octant]
        start = first.position if measurement == "radius" else 2 * first.position - end
        return start, end
    if measurement in ("distance", "width") and any(isinstance(shape, Line) for shape in shapes):
        source, line = sorted(shapes, key=lambda shape: (isinstance(shape, Line), shape.length))
        assert isinstance(line, Line)
        distance = line.compute_signed_distances(np.array([source.position]))[0]
        return source.position, source.position - line.normal * distance
    if measurement in ("roundness", "straightness"):
        edge_point = first.sample_points(2)[0]
        return edge_point, edge_point
    return first.position, shapes[-1].position


def build_mark(
    optics: Optics, measurement: str, fits: Sequence[ShapeFit], label: str, verdict: str
) -> Annotation:
    """Returns one measurement's edges, dimension line, rejected pixels and label."""
    shapes = [fit.shape for fit in fits]
    start, end = _compute_dimension_line(measurement, shapes)
    label_fraction = 0.8 if measurement == "diameter" else 0.5
    label_point = start + label_fraction * (end - start)
    *end_pixels, anchor = optics.project_points(np.array([start, end, label_point]))
    polylines = [polyline for shape in shapes for polyline in project_shape(optics, shape)]
    if measurement != "angle":
        polylines.append(np.array(end_pixels))
    return Annotation(
        [convert_to_xy(polyline[np.isfinite(polyline)]) for polyline in polylines],
        convert_to_xy(np.concatenate([fit.rejected_pixels for fit in fits])),
        convert_to_xy(anchor),
        label,
        verdict,
    )


def _move_label_off_edges(
    mark: Annotation, edges: Sequence[np.ndarray], optics: Optics
) -> Annotation:
    """Returns `mark` with its label below any small [point, 2] edge that it would occlude."""
    label_size = np.array(_MAX_LABEL_SIZE) * np.max(optics.camera.high_px - optics.camera.low_px)
    small_edges = [
        edge for edge in edges if len(edge) and np.ptp(edge, axis=0).max() < label_size[0]
    ]
    anchor = mark.anchor
    for edge in sorted(small_edges, key=lambda edge: edge[:, 1].min()):
        low = edge.min(axis=0) - label_size / 2
        high = edge.max(axis=0) + label_size / 2
        if ((low < anchor) & (anchor < high)).all():
            anchor = np.array([anchor[0], high[1]])
    return mark._replace(anchor=anchor)


def project_contours(
    optics: Optics, profile: Profile, poses: Sequence[Pose]
) -> list[list[np.ndarray]]:
    """Returns, for each pose, closed [vertex, 2] polylines of the nominal contours in pixels."""
    # Lens distortion bends a straight side, so long sides get more vertices.
    contours, _ = profile.polygons.subdivide(_MAX_SIDE_PX * optics.pixel_size)
    rotations, translations = np.array(poses, complex).T[..., None]
    normals = contours.normals * rotations * (1 if optics.body.is_dark else -1)
    points = contours.points * rotations + translations
    pixels = optics.project_edges(points.ravel(), normals.ravel())[0].reshape(points.shape)
    return [
        [
            convert_to_xy(np.append(polyline, polyline[:1]))
            for polyline in (
                piece[np.isfinite(piece)] for piece in np.split(row, contours.starts[1:])
            )
        ]
        for row in pixels
    ]


def _build_deviation_mark(optics: Optics, plan: Plan, result: InspectionResult) -> Annotation:
    """Returns a ring around the worst deviation, its label, and dots on every other one."""
    assert result.pose and result.profile and result.detection
    profile, reading = result.profile, result.readings[PROFILE_NAME]
    flagged_points = profile.flagged_points[:: len(profile.flagged_points) // _MAX_DOTS + 1]
    dots = optics.project_points(flagged_points * result.pose.rotation + result.pose.translation)
    image_size = np.max(optics.camera.high_px - optics.camera.low_px)
    pixel = result.detection.deviation_pixel or 0j
    ring_radius = _RING_RADIUS_FRACTION * image_size
    ring = pixel + ring_radius * np.exp(2j * np.pi * np.linspace(0, 1, _LINE_VERTICES + 1))
    anchor = pixel - 1j * (ring_radius + _MAX_LABEL_SIZE[1] * image_size / 2)
    label = profile.defect.replace("_", " ")
    if reading.status == "ok":
        label = _format_label(label, reading, plan.unit)
    return Annotation(
        [convert_to_xy(ring)], convert_to_xy(dots), convert_to_xy(anchor), label, reading.verdict
    )


def _has_deviation(result: InspectionResult) -> bool:
    is_flagged = result.readings[PROFILE_NAME].verdict in _FLAGGED_VERDICTS
    return is_flagged and bool(result.profile and result.profile.defect)


def _build_feature_marks(optics: Optics, plan: Plan, result: InspectionResult) -> list[Annotation]:
    # An edge that anything rejects is never drawn in the colour of a feature that it passes.
    rejected_shape_names = {
        shape_name
        for name, characteristic in plan.characteristics.items()
        if result.readings[name].verdict in _FLAGGED_VERDICTS
        for shape_name in characteristic.shape_names
    }
    if result.readings[PROFILE_NAME].verdict in _FLAGGED_VERDICTS:
        rejected_shape_names = set(plan.shapes)
    marks = []
    for name, characteristic in plan.characteristics.items():
        reading = result.readings[name]
        fits = [result.fits[shape_name] for shape_name in characteristic.shape_names]
        label = _format_label(name, reading, characteristic.get_unit(plan.unit))
        mark = build_mark(optics, characteristic.measurement, fits, label, reading.verdict)
        is_flagged = reading.verdict in _FLAGGED_VERDICTS
        if not is_flagged and rejected_shape_names.intersection(characteristic.shape_names):
            dimension_lines = [polyline for polyline in mark.polylines if len(polyline) <= 2]
            mark = mark._replace(polylines=dimension_lines)
        marks.append(mark)
    flagged_edges = [
        polyline
        for mark in marks
        if mark.verdict in _FLAGGED_VERDICTS
        for polyline in mark.polylines
        if len(polyline) > 2
    ][:_MAX_AVOIDED_EDGES]
    return [_move_label_off_edges(mark, flagged_edges, optics) for mark in marks]


def build_inspection_marks(
    optics: Optics, plan: Plan, result: InspectionResult
) -> list[Annotation]:
    """Returns annotations for one part's profile and characteristics; none if it was not found."""
    if not result.pose:
        return []
    optics = result.optics or optics
    reading = result.readings[PROFILE_NAME]
    (polylines,) = project_contours(optics, plan.profile, [result.pose])
    vertices = np.vstack([*polylines, np.zeros((0, 2))])
    anchor = vertices[vertices[:, 1].argmax()] if len(vertices) else np.zeros(2)
    label = _format_label(PROFILE_NAME, reading, plan.unit)
    outline = Annotation(polylines, _NO_POINTS, anchor, label, reading.verdict)
    marks = _build_feature_marks(optics, plan, result)
    # The nominal contours get a neutral colour, so that only what is rejected stands out.
    neutral_outline = outline._replace(label="", verdict="")
    if _has_deviation(result):
        deviation = _build_deviation_mark(optics, plan, result)
        return [neutral_outline._replace(label="nominal"), *marks, deviation]
    if reading.verdict != result.verdict and result.verdict in _FLAGGED_VERDICTS:
        return [neutral_outline, outline._replace(polylines=[]), *marks]
    return [outline, *marks]


def _build_tray_marks(
    optics: Optics, plan: Plan, results: Sequence[InspectionResult]
) -> list[Annotation]:
    """Returns the numbered contours of `results`, which lie on the same side, and their defects."""
    detections = [result.detection for result in results if result.detection]
    poses = [detection.pose for detection in detections if detection.pose]
    if detections[0].is_turned_over:
        optics = reflect_optics(optics)
    marks = []
    for result, detection, polylines in zip(
        results, detections, project_contours(optics, plan.profile, poses), strict=True
    ):
        reason = result.failure_reason or ("turned over" if detection.is_turned_over else "")
        label = f"{detection.number} {reason}".strip()
        anchor = convert_to_xy(detection.pixel)
        if _has_deviation(result):
            deviation = _build_deviation_mark(optics, plan, result)
            polylines += deviation.polylines
            label, anchor = f"{detection.number} {deviation.label}", deviation.anchor
        marks.append(Annotation(polylines, _NO_POINTS, anchor, label, result.verdict))
    return marks


def build_photo_marks(
    optics: Optics, plan: Plan, results: Sequence[InspectionResult]
) -> list[Annotation]:
    """Returns the annotations of a photo: every value of a single part, or else each verdict."""
    marks = []
    parts = [result for result in results if result.detection and result.detection.pose]
    if len(parts) == 1 and parts[0].pose:
        marks += build_inspection_marks(optics, plan, parts[0])
    else:
        for is_turned_over in (False, True):
            if group := [part for part in parts if part.is_turned_over == is_turned_over]:
                marks += _build_tray_marks(optics, plan, group)
    for result in results:
        if (detection := result.detection) and not detection.pose:
            outline = convert_to_xy(detection.outline_pixels)
            label = f"{detection.number} {result.failure_reason}"
            anchor = np.array([detection.pixel.real, outline[:, 1].max()])
            marks.append(Annotation([outline], _NO_POINTS, anchor, label, result.verdict))
    return marks


def build_finding_marks(optics: Optics, plan: Plan, result: InspectionResult) -> list[Annotation]:
    """Returns one object's contours, and the annotations of only what did not pass."""
    return [
        mark if mark.verdict in _FLAGGED_VERDICTS else mark._replace(label="")
        for mark in build_photo_marks(optics, plan, [result])
        if mark.verdict != verdicts.PASS
    ]


def format_heading(results: Sequence[InspectionResult]) -> str:
    """Returns the summary of a photo's only result, or else the count of each verdict."""
    if len(results) > 1:
        return verdicts.format_verdict_counts(collections.Counter(part.verdict for part in results))
    side = ", turned over" if results[0].is_turned_over and results[0].pose else ""
    return (results[0].summary or "no limits") + side


def build_circle_marks(optics: Optics, circles: Sequence[CircleMeasurement]) -> list[Annotation]:
    """Returns a diameter annotation for each circle."""
    marks = []
    for circle in circles:
        label = format_estimate(Estimate(circle.diameter, circle.sigma, circle.status), optics.unit)
        verdict = verdicts.compute_verdict(circle.diameter, circle.sigma)
        marks.append(build_mark(optics, "diameter", [circle.fit], label, verdict))
    return marks
