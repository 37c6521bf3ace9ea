"""Measures a batch of photos, streaming table rows and overlays to disk."""

import cmath
import collections
import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from metrology_core.console import format_count
from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from metrology_core.io import tables
from metrology_core.io.directories import (
    find_possible_photos,
    flatten_paths,
    get_overlay_directory,
    get_report_path,
)
from metrology_core.io.files import hash_file
from metrology_core.io.outputs import stage_outputs
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import Annotation, save_overlay
from metrology_core.reporting.html_report import Source
from metrology_core.reporting.records import Finding, open_record
from metrology_core.runtime.threads import map_in_threads
from planar_jax.gauging.circles import CircleMeasurement, measure_circles
from planar_jax.gauging.optics import Body, MeasurementImage, Station
from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.results import BatchResult
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME
from planar_jax.reports import capability, overlays
from planar_jax.reports.findings import build_findings

_DECIMALS = 6
_NUMERIC_COLUMNS = ("value", "sigma", "nominal", "lower", "upper")

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _PhotoFailure:
    status: str
    error: InputError


class PhotoBatch:
    """The photos to measure, and the table and overlays that receive their results.

    `overlay_mode` selects the photos that get an overlay: `all`, `doubtful` or `none`.
    """

    def __init__(
        self, station: Station, paths: Sequence[Path], output_path: Path, overlay_mode: str = "all"
    ) -> None:
        if output_path.suffix.lower() != ".csv":
            hint = "Give a name that ends in .csv"
            raise InputError(output_path, "results are written as CSV", hint)
        self.station = station
        self.output_path = output_path
        self.overlay_directory = get_overlay_directory(output_path)
        self.photos = find_possible_photos(paths)
        self._overlay_mode = overlay_mode
        self._overlay_names = dict(zip(self.photos, flatten_paths(self.photos), strict=True))

    def get_overlay_path(self, photo: Path, table_path: Path) -> Path:
        """Returns the path of the overlay of `photo` beside `table_path`."""
        return get_overlay_directory(table_path) / f"{self._overlay_names[photo]}.jpg"

    def stage_outputs(
        self, command: str, *other_paths: Path
    ) -> contextlib.AbstractContextManager[Path]:
        """Returns the context that yields the staged table's path, as `outputs.stage_outputs`."""
        photos = self.photos if self._overlay_mode != "none" else []
        overlay_paths = [self.get_overlay_path(photo, self.output_path) for photo in photos]
        return stage_outputs(command, self.output_path, [*other_paths, *overlay_paths])

    def needs_overlay(self, verdict: str) -> bool:
        """Returns whether a photo with `verdict` gets an overlay."""
        needs_review = verdict not in ("", verdicts.PASS)
        return self._overlay_mode == "all" or (needs_review and self._overlay_mode == "doubtful")

    def write_overlay(
        self,
        table_path: Path,
        photo: Path,
        shot: MeasurementImage,
        marks: Sequence[Annotation],
        summary: str,
        verdict: str,
    ) -> None:
        heading = f"{photo.name}: {summary.replace('_', ' ')}"
        save_overlay(self.get_overlay_path(photo, table_path), shot.image, marks, heading, verdict)

    def measure_photos[Result, Output](
        self,
        body: Body,
        measure_image: Callable[[MeasurementImage], Result],
        render_result: Callable[[Path, MeasurementImage, Result], Output],
    ) -> Iterator[tuple[Path, Output | str]]:
        """Yields each photo with the output of `render_result` or, if unusable, with a status.

        Raises:
            InputError: If every photo is unusable.
        """

        def process_photo(photo: Path) -> Output | _PhotoFailure:
            try:
                image = read_sensor_image(photo)[0]
            except InputError as error:
                return _PhotoFailure("unreadable", error)
            try:
                shot = self.station.shot(image, body)
                result = measure_image(shot)
            except InputError as error:
                return _PhotoFailure("unsuitable_photo", InputError(photo, *error.args[1:]))
            return render_result(photo, shot, result)

        results = map_in_threads(process_photo, self.photos, "measuring")
        failure_count = 0
        for photo, result in zip(self.photos, results, strict=True):
            if not isinstance(result, _PhotoFailure):
                yield photo, result
                continue
            failure_count += 1
            if failure_count == len(self.photos):
                raise result.error
            _logger.warning("%s", result.error)
            yield photo, result.status


def _write_table(path: Path, header: Sequence[str], rows: Generator[list[tables.Cell]]) -> None:
    with contextlib.closing(rows):  # after a failure, no thread may go on writing overlays
        tables.write_table(path, header, rows, _DECIMALS)


def measure_circle_batch(
    batch: PhotoBatch, body: Body, dust_size: float = 0.0
) -> collections.Counter[str]:
    """Writes a row for each circle, or for a photo without one, and returns the status counts."""
    length_columns = [f"{name}_{batch.station.unit}" for name in ("diameter", "roundness", "sigma")]
    status_counts: collections.Counter[str] = collections.Counter()

    def draw_overlay(
        photo: Path, shot: MeasurementImage, circles: list[CircleMeasurement]
    ) -> list[CircleMeasurement]:
        verdict = "" if {circle.status for circle in circles} == {"ok"} else verdicts.CANNOT_TELL
        if batch.needs_overlay(verdict):
            marks = overlays.build_circle_marks(shot.optics, circles)
            summary = format_count(len(circles), "circle")
            batch.write_overlay(table_path, photo, shot, marks, summary, verdict)
        return circles

    def generate_rows() -> Generator[list[tables.Cell]]:
        measure_image = functools.partial(measure_circles, dust_size=dust_size)
        for photo, result in batch.measure_photos(body, measure_image, draw_overlay):
            if isinstance(result, str) or not result:
                status = result if isinstance(result, str) else "no_circle"
                status_counts[status] += 1
                yield [str(photo), *[None] * 5, status]
                continue
            for circle in result:
                status_counts[circle.status] += 1
                centre = (round(circle.x, 3), round(circle.y, 3))
                lengths = (circle.diameter, circle.roundness, circle.sigma)
                yield [str(photo), *centre, *lengths, circle.status]

    with batch.stage_outputs("circles") as table_path:
        _write_table(table_path, ["image", "x", "y", *length_columns, "status"], generate_rows())
    return status_counts


def _format_position(position: complex | None, decimals: int) -> list[tables.Cell]:
    if position is None:
        return [None, None]
    return [round(position.real, decimals), round(position.imag, decimals)]


def _build_part_cells(result: InspectionResult) -> list[tables.Cell]:
    """Returns the part's number, pixel, position, rotation and side."""
    if not (detection := result.detection):
        return [None] * 7
    rotation_deg = side = None
    if detection.pose:
        rotation_deg = round(math.degrees(cmath.phase(detection.pose.rotation)), 2)
        side = "turned_over" if detection.is_turned_over else "face_up"
    positions = *_format_position(detection.pixel, 1), *_format_position(detection.position, 3)
    return [detection.number, *positions, rotation_deg, side]


def _build_defect_cells(result: InspectionResult) -> list[tables.Cell]:
    """Returns the kind of the worst deviation, its pixel, and its position in the plan."""
    if not (result.profile and result.profile.defect and result.detection):
        return [None] * 5
    pixel_cells = _format_position(result.detection.deviation_pixel, 1)
    return [result.profile.defect, *pixel_cells, *_format_position(result.profile.position, 3)]


def _build_inspection_rows(
    photo: Path, plan: Plan, result: InspectionResult, units: Sequence[str]
) -> Iterator[list[tables.Cell]]:
    """Yields one part's rows. Each of `units` has its own group of `_NUMERIC_COLUMNS`."""
    part_cells = [result.verdict, *_build_part_cells(result)]
    for name, (value, sigma, status, verdict) in result.readings.items():
        lower, upper = plan.limits_by_name[name]
        nominal = None
        defect_cells: list[tables.Cell] = [None] * 5
        if name != PROFILE_NAME:
            nominal = plan.characteristics[name].nominal
        elif result.profile:
            defect_cells = _build_defect_cells(result)
            upper = result.profile.limit if verdict and status == "ok" else upper
        numbers = (value, sigma, nominal, lower, upper)
        row_unit = plan.get_unit(name)
        cells = [number if unit == row_unit else None for unit in units for number in numbers]
        yield [str(photo), name, *cells, status, verdict, *part_cells, *defect_cells]


def gauge_batch(batch: PhotoBatch, plan: Plan, sources: Sequence[Source] = ()) -> BatchResult:
    """Writes a row for each characteristic of each part, and a report that names `sources`."""
    plan.check_station(batch.station)
    units = list(dict.fromkeys([plan.unit, *map(plan.get_unit, plan.characteristics)]))
    batch_result = BatchResult(plan)

    def render_results(
        photo: Path, shot: MeasurementImage, results: list[InspectionResult]
    ) -> tuple[list[InspectionResult], list[Finding]]:
        verdict = verdicts.get_worst_verdict(result.verdict for result in results)
        overlay_link = None
        if batch.needs_overlay(verdict):
            marks = overlays.build_photo_marks(shot.optics, plan, results)
            summary = overlays.format_heading(results)
            batch.write_overlay(table_path, photo, shot, marks, summary, verdict)
            overlay_link = batch.get_overlay_path(photo, Path(table_path.name))
        return results, build_findings(photo, plan, results, shot, overlay_link)

    def generate_rows() -> Generator[list[tables.Cell]]:
        for photo, output in batch.measure_photos(plan.body, plan.gauge_parts, render_results):
            if isinstance(output, str):
                results = [plan.build_unmeasured_result(output)]
                findings = build_findings(photo, plan, results)
            else:
                results, findings = output
            batch_result.add_photo(results)
            for finding in findings:
                record.add_finding(finding)
            for result in results:
                yield from _build_inspection_rows(photo, plan, result, units)

    def name_position_columns(stem: str) -> list[str]:
        return [f"{stem}_{axis}{suffix}" for suffix in ("", f"_{plan.unit}") for axis in "xy"]

    header = [
        *("image", "feature"),
        *(f"{name}_{unit}" for unit in units for name in _NUMERIC_COLUMNS),
        *("status", "verdict", "part_verdict"),
        *("part_number", *name_position_columns("part"), "part_rotation_deg", "side"),
        *("deviation", *name_position_columns("deviation")),
    ]
    report_path = get_report_path(batch.output_path)
    with batch.stage_outputs("gauge", report_path) as table_path, open_record() as record:
        _write_table(table_path, header, generate_rows())
        table_source = Source("Results", str(batch.output_path), hash_file(table_path).hex())
        capability.write_report(
            get_report_path(table_path),
            batch_result,
            record,
            batch.station,
            [*sources, table_source],
        )
    return batch_result
