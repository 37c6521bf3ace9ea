"""The contents of the inspection report: each stud that did not pass, and what was assumed."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from diss_jax.inspection.measuring import StationReading, StudStation
from diss_jax.inspection.results import StudResult, StudSpecification
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import Annotation, draw_detail
from metrology_core.reporting.html_report import Section, Source
from metrology_core.reporting.records import PICTURE_SIDE_PX, Check, format_limits
from planar_jax.reports.accuracy import describe_scale

_DETAIL_MARGIN_PX = 30
_ONE_VIEW_TEXT = (
    "where only one camera sees a stud, the sheet's height is not measured, but assumed to be "
    "within sheet_tolerance_mm."
)
_REGIONS_TEXT = "a single-object model does not look for extra studs outside the regions."
_APPEARANCE_TEXT = (
    "spatter and missing threads are not checked. That needs a model trained on captures of "
    "several studs each, under this camera's lights."
)


def list_checks(stud: StudSpecification | None, result: StudResult) -> list[Check]:
    """Returns the status and the values that did not pass. An extra stud has no specification."""
    checks = [
        Check(
            item.name,
            verdicts.format_measurement(item.value, item.sigma, item.unit),
            format_limits(item.lower, item.upper, item.unit),
            item.verdict,
        )
        for item in (stud.get_characteristics(result) if stud else ())
        if item.verdict in (verdicts.FAIL, verdicts.CANNOT_TELL)
    ]
    if result.status == "ok":
        return checks
    description = ": ".join(filter(None, [result.status.replace("_", " "), result.note]))
    verdict = verdicts.CANNOT_TELL if checks else result.verdict
    return [*checks, Check("status", description, "ok", verdict)]


def select_camera(reading: StationReading, stud_name: str) -> int:
    """Returns the index of the camera whose capture best shows why a stud did not pass."""

    def rank_camera(index: int) -> tuple[bool, ...]:
        observation = reading.observations[index]
        detection = observation.detections.get(stud_name)
        is_flagged = detection is not None and detection.status != "ok"
        return observation.status != "ok", is_flagged, detection is not None

    return max(range(len(reading.observations)), key=rank_camera)


def draw_stud(background: np.ndarray, annotation: Annotation) -> np.ndarray:
    """Returns an RGB picture of one stud and its surroundings."""
    vertices_px = np.vstack([*annotation.polylines, annotation.points])
    corners_px = (vertices_px.min(0) - _DETAIL_MARGIN_PX, vertices_px.max(0) + _DETAIL_MARGIN_PX)
    # A polyline of one vertex draws nothing, but extends the picture.
    polylines = [*annotation.polylines, *(corner[None] for corner in corners_px)]
    return draw_detail(
        background, [annotation._replace(polylines=polylines, label="")], PICTURE_SIDE_PX
    )


def list_assumptions(stations: Mapping[str, StudStation]) -> list[str]:
    """Returns a sentence for each thing that the stations' verdicts rest on, but do not check."""
    names_by_text = collections.defaultdict(list)
    for name, station in stations.items():
        if any(station.count_views(stud_name) == 1 for stud_name in station.studs):
            names_by_text[_ONE_VIEW_TEXT].append(name)
        if not any(camera.searches_whole_frame for camera in station.cameras):
            names_by_text[_REGIONS_TEXT].append(name)
        for camera in station.cameras:
            if not camera.appearances:
                names_by_text[_APPEARANCE_TEXT].append(camera.name)
    return [f"Station {', '.join(names)}: {text}" for text, names in names_by_text.items()]


def list_sources(stations: Mapping[str, StudStation]) -> list[Source]:
    """Returns each file that the stations were loaded from, once."""
    paths: dict[tuple[str, Path], None] = {}
    for station in stations.values():
        paths |= dict.fromkeys(station.source_paths)
    return [Source.from_file(role, path) for role, path in paths]


def build_sections(stations: Mapping[str, StudStation]) -> list[Section]:
    """Returns the sections on each stud's limits and on the calibrations' scales."""
    rows: list[Sequence[str]] = [["Station", "Stud", "Offset", "Lean", "Length", "Sheet height"]]
    all_measured = StudResult(offset_mm=0, lean_deg=0, length_mm=0, z_mm=0)
    scales = []
    for station_name, station in stations.items():
        scales.append((station_name, describe_scale(station.cameras[0].world_camera.calibration)))
        for stud_name, stud in station.studs.items():
            characteristics = stud.get_characteristics(all_measured)
            limits = [format_limits(item.lower, item.upper, item.unit) for item in characteristics]
            if station.count_views(stud_name) < 2:
                limits[-1] += " (assumed, not measured)"
            rows.append([station_name, stud_name, *limits])
    text = "From the stations file. Without sheet_height_mm, the sheet's height is 0 by default."
    return [Section("Limits", text, rows), Section("Scale of each station", facts=scales)]
