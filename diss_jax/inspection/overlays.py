"""Draws a station's results on its captures."""

from collections.abc import Mapping

import numpy as np

from diss_jax.inspection.measuring import StationReading, StudStation
from diss_jax.inspection.results import StudResult, StudSpecification
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import Annotation

_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(25) / 24).view(float).reshape(-1, 2)
_ANOMALY_RADIUS = 0.3  # of the stud's length in the image
_LABEL_OFFSET = 1.0  # below the base, likewise


def _format_caption(name: str, stud: StudSpecification | None, result: StudResult) -> str:
    """Returns the verdict, after the values and the status that did not pass."""
    phrases = [
        f"{item.name} {item.value:.2f} {item.unit}"
        for item in (stud.get_characteristics(result) if stud else ())
        if item.verdict in (verdicts.FAIL, verdicts.CANNOT_TELL)
    ]
    if result.status != "ok":
        phrases.append(result.status.replace("_", " "))
    return f"{name}: {', '.join([*phrases, result.verdict])}"


def compute_background(photos: np.ndarray) -> np.ndarray:
    """Returns a [height, width] image from 0 to 1 that shows the studs and all their shadows."""
    levels = np.median(photos[:, ::8, ::8], axis=(1, 2))
    weights = 0.5 / (len(photos) * np.maximum(levels, 1e-3))
    return np.minimum(np.tensordot(weights.astype(np.float32), photos, 1), 1)


def annotate_studs(
    station: StudStation, reading: StationReading, camera_index: int
) -> Mapping[str, Annotation]:
    """Returns each stud's axis, caption and any anomaly, in one camera's pixels.

    The points are the stud's ends and the shadow edges that its fit used.
    """
    observation = reading.observations[camera_index]
    expected_points_px = station.cameras[camera_index].expected_points_px
    annotations = {}
    for name, detection in observation.detections.items():
        is_found = np.isfinite(detection.points_px).all()
        if not is_found and name not in expected_points_px:
            continue
        axis_px = detection.points_px if is_found else expected_points_px[name]
        length_px = np.linalg.norm(axis_px[1] - axis_px[0])
        polylines, points_px = [axis_px], [axis_px]
        if not is_found:
            polylines, points_px = [axis_px.mean(axis=0) + length_px * _UNIT_CIRCLE], [axis_px[:0]]
        if len(detection.anomalies_px):
            polylines = [detection.anomalies_px[0] + _ANOMALY_RADIUS * length_px * _UNIT_CIRCLE]
        if name in reading.fits:
            points_px.append(reading.fits[name].edges_px[camera_index])
        result = reading.results[name]
        anchor_px = axis_px[0] + [0, _LABEL_OFFSET * length_px]
        annotations[name] = Annotation(
            polylines,
            np.vstack(points_px),
            anchor_px,
            _format_caption(name, station.studs.get(name), result),
            result.verdict,
        )
    return annotations


def annotate_faults(reading: StationReading, camera_index: int) -> list[Annotation]:
    """Returns the description of each of the capture's faults, and the outline of a local one."""
    capture = reading.observations[camera_index].capture
    assert capture
    annotations = []
    for fault in capture.faults:
        outlines = [fault.region.outline] if fault.region else []
        anchor_px = outlines[0][0] if outlines else np.divide(capture.photos.shape[:0:-1], 2)
        annotations.append(
            Annotation(
                outlines, np.zeros((0, 2)), anchor_px, fault.description, verdicts.CANNOT_TELL
            )
        )
    return annotations
