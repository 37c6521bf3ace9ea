"""The commands that measure parts."""

import argparse
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from metrology_core.cli.application import report_table_statuses
from metrology_core.console import format_markdown_table
from metrology_core.errors import ExitCode, InputError
from metrology_core.io.directories import get_overlay_directory, get_report_path
from metrology_core.io.outputs import stage_outputs
from metrology_core.measurement import verdicts
from planar_jax.commands.body_flags import parse_body

if TYPE_CHECKING:
    from planar_jax.gauging.optics import Station
    from planar_jax.gauging.plans import Plan


def _load_station(args: argparse.Namespace) -> "Station":
    from planar_jax.calibration.store import load
    from planar_jax.gauging.optics import Station

    return Station(args.calibration and load(args.calibration), args.camera)


def _check_dust_size(dust_size: float) -> None:
    if not 0 <= dust_size < math.inf:
        raise InputError("--dust_size", f"{dust_size:g} is not a length", "Give 0 or more")


def circles(args: argparse.Namespace) -> ExitCode:
    """Writes a table of every circle in the photos."""
    from planar_jax.inspection.batch import PhotoBatch, measure_circle_batch

    station = _load_station(args)
    body = parse_body(args)
    station.check_body(body)
    _check_dust_size(args.dust_size)
    batch = PhotoBatch(station, args.photos, args.out, args.overlays)
    exit_code = report_table_statuses(args.out, measure_circle_batch(batch, body, args.dust_size))
    if batch.overlay_directory.is_dir():
        print(f"Overlays: {batch.overlay_directory}")
    return exit_code


def _check_teach_flags(args: argparse.Namespace) -> None:
    if bool(args.drawing) == bool(args.photo):
        reason = "the nominals come from either a drawing or a photo"
        raise InputError("teach", reason, "Give one of --drawing and PHOTO")
    if args.photo and args.photo.suffix.lower() in (".dxf", ".dwg"):
        raise InputError(args.photo, "the file is not a photo", "Give it as --drawing")
    for flag in ("drawing_unit", "layer"):
        if getattr(args, flag) and not args.drawing:
            raise InputError(f"--{flag}", "the flag describes a drawing", "Add --drawing")
    if args.drawing and args.tolerance is None:
        reason = "the drawing's own tolerances are not read"
        raise InputError("--tolerance", reason, "Give the general tolerance, in mm")
    if args.tolerance is not None and not 0 < args.tolerance < math.inf:
        raise InputError("--tolerance", f"{args.tolerance:g} is not a length", "Give one above 0")
    _check_dust_size(args.dust_size)


def _apply_plan_flags(plan: "Plan", args: argparse.Namespace) -> "Plan":
    profile = dataclasses.replace(
        plan.profile, dust_size=args.dust_size, ignore_markings=args.ignore_markings
    )
    return dataclasses.replace(plan, profile=profile, either_side=args.either_side)


def _print_features(plan: "Plan", heading: str, values: Mapping[str, str]) -> None:
    """Prints a table of the plan's features, with `values` by name under `heading`."""
    rows = [["Feature", "Of", heading]]
    for name, value in values.items():
        characteristic = plan.characteristics.get(name)
        shape_names = characteristic.shape_names if characteristic else ["every contour"]
        rows.append([name, ", ".join(shape_names), value])
    print(format_markdown_table(rows), end="\n\n")
    if plan.names_without_limits:
        print(f"No limits, so gauge will not judge: {', '.join(plan.names_without_limits)}.")


def _get_picture_path(plan_path: Path) -> Path:
    return get_overlay_directory(plan_path) / "taught.jpg"


def _teach_from_drawing(args: argparse.Namespace, picture_path: Path) -> ExitCode:
    from planar_jax.cad.reading import read_drawing
    from planar_jax.gauging import plan_file
    from planar_jax.gauging.drawing_plans import build_drawing_plan
    from planar_jax.gauging.tolerancing.profile import PROFILE_NAME
    from planar_jax.reports.nominal import save_nominal_picture

    body = parse_body(args)
    pixel_size = None
    station = _load_station(args)
    if station.calibration:
        station.check_body(body)
        pixel_size = station.calibration.get_camera(args.camera).pixel_size_mm
    drawing = read_drawing(args.drawing, args.drawing_unit, args.layer, body.height_mm)
    plan = _apply_plan_flags(build_drawing_plan(drawing, body, args.tolerance, pixel_size), args)
    with stage_outputs("teach", args.out) as plan_path:
        plan_file.save(plan, plan_path)
        save_nominal_picture(_get_picture_path(plan_path), plan, args.drawing.name)

    print(drawing.format_summary(), end="\n\n")
    nominals = {
        name: f"{characteristic.nominal or 0:.3f} {plan.get_unit(name)}"
        for name, characteristic in plan.characteristics.items()
    }
    _print_features(plan, "Nominal", nominals | {PROFILE_NAME: f"within {args.tolerance:g} mm"})
    if body.height_mm is None:
        print("No thickness is stated: add height_mm, unless the lens is telecentric.")
    print(f"Put any other tolerances and callouts in {args.out}.\nPicture: {picture_path}")
    return ExitCode.SUCCESS


def _teach_from_photo(args: argparse.Namespace, picture_path: Path) -> ExitCode:
    from metrology_core.reporting.drawing import save_overlay
    from planar_jax.gauging import plan_file
    from planar_jax.gauging.teaching import Teacher
    from planar_jax.geometry.shapes import Pose
    from planar_jax.reports import overlays

    station = _load_station(args)
    teacher = Teacher(station.shot(args.photo, parse_body(args)), args.photo)
    plan = _apply_plan_flags(teacher.first_plan(args.tolerance), args)
    result = plan.gauge(teacher.shot, Pose())
    annotations = overlays.build_inspection_marks(teacher.shot.optics, plan, result)
    with stage_outputs("teach", args.out) as plan_path:
        plan_file.save(plan, plan_path)
        save_overlay(_get_picture_path(plan_path), teacher.shot.image, annotations, args.out.name)

    estimates = {
        name: overlays.format_estimate(reading, plan.get_unit(name))
        for name, reading in result.readings.items()
    }
    _print_features(plan, "Here", estimates)
    if result.failure_reason:
        print(f"This photo itself does not pass: {result.verdict} ({result.failure_reason}).")
    if result.profile and result.profile.status == "reflection":
        print(
            "The part is lit from the front, so a crack or a hole looks like a reflection. Light "
            "it from behind, or give --ignore_markings to check only its outline and known holes."
        )
    print(f"Put the drawing's nominals and tolerances in {args.out}.\nPicture: {picture_path}")
    return ExitCode.NEEDS_REVIEW if result.failure_reason else ExitCode.SUCCESS


def teach(args: argparse.Namespace) -> ExitCode:
    """Writes an initial plan from a drawing, or from a photo of a good part."""
    _check_teach_flags(args)
    if args.out.exists():  # even an unedited plan is the reference that parts are judged by
        raise InputError(args.out, "the file exists", "Choose another name, or edit it with view")
    write_plan = _teach_from_drawing if args.drawing else _teach_from_photo
    return write_plan(args, _get_picture_path(args.out))


def view(args: argparse.Namespace) -> ExitCode:
    """Serves the plan editor until Ctrl-C."""
    import webbrowser

    from planar_jax.web.editor import PlanEditor
    from planar_jax.web.server import EditorServer

    station = _load_station(args)
    body_flags = parse_body(args)  # the plan has the rest
    editor = PlanEditor(station, args.photos, args.plan, body_flags)
    with EditorServer(editor, args.port) as server:
        print(f"Open {server.url}\nPress Ctrl-C here when you have finished.", flush=True)
        if not args.no_browser:
            webbrowser.open(server.url)
        server.serve_until_interrupted()
    if editor.has_unsaved_edits:
        print(editor.keep_draft())
    return ExitCode.SUCCESS


def gauge(args: argparse.Namespace) -> ExitCode:
    """Gauges each photo with a plan, and writes the results and a capability report."""
    from metrology_core.reporting.html_report import Source
    from planar_jax.gauging import plan_file
    from planar_jax.inspection.batch import PhotoBatch, gauge_batch
    from planar_jax.reports import capability

    station = _load_station(args)
    plan = plan_file.load(args.plan)
    plan.check_station(station, args.plan)
    sources = [Source.from_file("Plan", args.plan), Source("Calibration", "none: sizes are in px")]
    if args.calibration:
        sources[1] = Source.from_file("Calibration", args.calibration)
    if args.camera:
        sources.append(Source("Camera", args.camera))
    result = gauge_batch(PhotoBatch(station, args.photos, args.out, args.overlays), plan, sources)
    print(format_markdown_table(capability.build_table(result)), end="\n\n")
    print(capability.format_summary(result))
    print(f"Results: {args.out}\nReport: {get_report_path(args.out)}")
    return verdicts.get_exit_code(result.part_verdict_counts)


def study(args: argparse.Namespace) -> ExitCode:
    """Analyses the repeatability and reproducibility of a table of readings."""
    from metrology_core.reporting.html_report import Source
    from planar_jax.gauging.studies import analyse
    from planar_jax.gauging.studies.loading import read_studies
    from planar_jax.reports import study as report

    report_path = args.out or Path(f"{args.table.stem}-study.html")
    with stage_outputs("study", report_path) as staged_path:
        studies = read_studies(args.table, args.tolerance, args.names, args.parts)
        analyses = list(map(analyse, studies))
        report.write_report(staged_path, analyses, [Source.from_file("Readings", args.table)])
    for analysis in analyses:
        print(report.format_design(analysis), end="\n\n")
        print(format_markdown_table(report.build_components_table(analysis)), end="\n\n")
        print(report.format_summary(analysis), end="\n\n")
    print(f"Report: {report_path}")
    return ExitCode.SUCCESS
