"""The `inspect` job: a result for each stud, an overlay for each capture, and a report."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from diss_jax.inspection import overlays, report
from diss_jax.inspection.measuring import StationReading, StudStation
from diss_jax.inspection.parts import find_parts
from diss_jax.inspection.results import StudResult
from metrology_core.console import format_count
from metrology_core.errors import InputError
from metrology_core.io import tables
from metrology_core.io.directories import flatten_paths, get_overlay_directory, get_report_path
from metrology_core.io.files import hash_file
from metrology_core.io.outputs import stage_outputs
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import save_overlay
from metrology_core.reporting.html_report import Header, Source
from metrology_core.reporting.records import Finding, open_record
from metrology_core.runtime.threads import map_in_threads

_COLUMNS = ("part", "station", "stud", *StudResult._fields, "part_verdict")
_RESERVED_FILE_NAME_CHARACTER = re.compile(r'[\x00-\x1f\\/:*?"<>|%]')


class _PartOutput(NamedTuple):
    part: Path
    results_by_station: dict[str, dict[str, StudResult]]
    findings: list[Finding]


def _escape_file_name(name: str) -> str:
    return _RESERVED_FILE_NAME_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", name)


def _draw_reading(
    station: StudStation, reading: StationReading, part: Path, overlay_paths: Sequence[Path]
) -> list[Finding]:
    """Writes each camera's overlay, and returns a finding for each stud that did not pass."""
    verdict = verdicts.get_worst_verdict(result.verdict for result in reading.results.values())
    drawings = {}
    for index, (observation, path) in enumerate(
        zip(reading.observations, overlay_paths, strict=True)
    ):
        if observation.capture:
            background = overlays.compute_background(observation.capture.photos)
            by_stud = overlays.annotate_studs(station, reading, index)
            annotations = [*by_stud.values(), *overlays.annotate_faults(reading, index)]
            save_overlay(path, background, annotations, f"{path.stem}: {verdict}", verdict)
            drawings[index] = background, by_stud, path.relative_to(path.parents[1])
    findings = []
    for name, result in reading.results.items():
        if result.verdict == verdicts.PASS:
            continue
        picture = link = None
        if drawing := drawings.get(report.select_camera(reading, name)):
            background, by_stud, link = drawing
            picture = report.draw_stud(background, by_stud[name]) if name in by_stud else None
        subject = f"{part}, station {station.cameras[0].name}, stud {name}"
        checks = report.list_checks(station.studs.get(name), result)
        findings.append(Finding(subject, result.verdict, checks, picture, link))
    return findings


def _inspect_parts(
    stations: Mapping[str, StudStation], paths: Sequence[Path], overlay_directory: Path | None
) -> Iterator[_PartOutput]:
    """Yields each part's results and, with an `overlay_directory`, its findings."""
    camera_names = [camera.name for station in stations.values() for camera in station.cameras]
    parts = find_parts(camera_names, paths)
    part_names = dict(zip(parts, flatten_paths(list(parts)), strict=True))

    def run_job(job: tuple[Path, str]) -> tuple[dict[str, StudResult], list[Finding]]:
        part, station_name = job
        station = stations[station_name]
        reading = station.inspect_part(parts[part])
        if not overlay_directory:
            return reading.results, []
        overlay_paths = [
            overlay_directory / f"{part_names[part]}-{_escape_file_name(camera.name)}.jpg"
            for camera in station.cameras
        ]
        return reading.results, _draw_reading(station, reading, part, overlay_paths)

    jobs = [(part, station_name) for part in parts for station_name in stations]
    job_outputs = map_in_threads(run_job, jobs, "Inspecting", "station")
    results_by_station, findings = {}, []
    for (part, station_name), (results, station_findings) in zip(jobs, job_outputs, strict=True):
        results_by_station[station_name] = results
        findings += station_findings
        if len(results_by_station) == len(stations):
            yield _PartOutput(part, results_by_station, findings)
            results_by_station, findings = {}, []


def inspect(
    stations: Mapping[str, StudStation],
    paths: Sequence[Path],
    overlay_directory: Path | None = None,
) -> Iterator[tuple[Path, dict[str, dict[str, StudResult]]]]:
    """Yields each part's directory, and its results by station name and stud name."""
    for output in _inspect_parts(stations, paths, overlay_directory):
        yield output.part, output.results_by_station


def format_summary(verdict_counts: collections.Counter[str]) -> str:
    """Returns text such as "6 parts: 1 fail, 5 pass."."""
    counts_text = verdicts.format_verdict_counts(verdict_counts, worst_first=True)
    return f"{format_count(verdict_counts.total(), 'part')}: {counts_text}."


def write_inspection(
    stations: Mapping[str, StudStation], paths: Sequence[Path], output_path: Path
) -> collections.Counter[str]:
    """Writes a CSV row per stud, the overlays and the report. Returns the parts per verdict."""
    if output_path.suffix.lower() != ".csv":
        raise InputError(output_path, "results are written as CSV", "Give a name that ends in .csv")
    verdict_counts = collections.Counter[str]()
    sources = report.list_sources(stations)
    with (
        stage_outputs("inspect", output_path, [get_report_path(output_path)]) as staged_path,
        open_record() as record,
    ):

        def generate_rows() -> Iterator[list[tables.Cell]]:
            overlay_directory = get_overlay_directory(staged_path)
            for part, by_station, findings in _inspect_parts(stations, paths, overlay_directory):
                part_verdict = verdicts.get_worst_verdict(
                    result.verdict for results in by_station.values() for result in results.values()
                )
                verdict_counts[part_verdict] += 1
                for finding in findings:
                    record.add_finding(finding)
                for station_name, results in by_station.items():
                    for stud_name, result in results.items():
                        yield [str(part), station_name, stud_name, *result, part_verdict]

        tables.write_table(staged_path, _COLUMNS, generate_rows())
        header = Header(
            verdicts.get_worst_verdict(verdict_counts),
            format_summary(verdict_counts),
            [*sources, Source("Results", str(output_path), hash_file(staged_path).hex())],
            " ".join(report.list_assumptions(stations)),
        )
        sections = report.build_sections(stations)
        record.write_report(get_report_path(staged_path), "Inspected studs", header, sections)
    return verdict_counts
