"""The commands that create, apply and check a calibration."""

import argparse
import concurrent.futures
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

from metrology_core.cli.application import report_table_statuses
from metrology_core.console import format_markdown_table
from metrology_core.errors import ExitCode, InputError
from metrology_core.io.directories import find_possible_photos, get_report_path
from metrology_core.io.files import hash_file
from metrology_core.io.outputs import stage_outputs
from metrology_core.measurement import verdicts
from planar_jax.commands.body_flags import parse_body

if TYPE_CHECKING:
    from metrology_core.reporting.html_report import Section
    from planar_jax.boards.patterns import BoardObservation
    from planar_jax.calibration.calibrate import CalibrationResult
    from planar_jax.calibration.distances import Calibration

_BOARD_FLAGS = (
    "pitch_mm",
    "pitch_sigma_mm",
    "corners",
    "camera",
    "image_size",
    "save_points",
    "plane",
    "camera_height_mm",
    "raised",
    "board_thickness_mm",
)
_MASTER_FLAGS = ("plan", "height_mm", "height_sigma_mm", "edges")
_REPORT_ONLY_METADATA = ("Model", "Smoothness")


def board(args: argparse.Namespace) -> ExitCode:
    """Writes a printable calibration board."""
    from planar_jax.boards.printing import write_board

    with stage_outputs("board", args.out) as staged_path:
        write_board(staged_path, args.board, args.pitch_mm, args.paper)
    print(f"{args.out}: print it at 100%, then measure its pitch.")
    return ExitCode.SUCCESS


def _load_observations(args: argparse.Namespace) -> "list[BoardObservation]":
    """Returns the board points that are detected in the photos or read from `--points`."""
    from planar_jax.boards.detection import detect_photos
    from planar_jax.boards.tables import read_points

    source_count = sum(map(bool, (args.photos, args.camera, args.points)))
    if source_count != 1:
        reason = f"the command needs one source of points, and has {source_count}"
        hint = "Give photos, or --camera for each camera, or --points"
        raise InputError("calibrate", reason, hint)
    if args.points:
        return read_points(args.points, args.image_size)
    if args.image_size:
        hint = "Leave it out; the size is read from the photos"
        raise InputError("--image_size", "the flag is for --points", hint)
    if not args.board:
        raise InputError("--board", "the flag is missing", "Name the board, such as chessboard:9x6")
    paths_by_camera: dict[str, list[Path]] = {}
    for camera_name, path in args.camera:
        paths_by_camera.setdefault(camera_name, []).append(path)
    raised_paths = [args.raised[1]] if args.raised else []
    paths = paths_by_camera or [*args.plane, *raised_paths, *args.photos]
    return detect_photos(paths, args.board, match_cameras=not args.plane)


def _calibrate_from_board(args: argparse.Namespace) -> "CalibrationResult":
    from planar_jax.boards.patterns import find_observation
    from planar_jax.boards.scale import Scale
    from planar_jax.boards.tables import read_corners, write_points
    from planar_jax.calibration.calibrate import DEFAULT_MLP_STEPS, calibrate, with_plane
    from planar_jax.calibration.heights import Heights
    from planar_jax.metric_map.projection import precompile_projection

    scale = Scale(args.pitch_mm, args.pitch_sigma_mm, args.corners and read_corners(args.corners))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(precompile_projection)  # on another core, during board detection
        observations = _load_observations(args)
    if args.save_points:  # before the fit, so that the points can be inspected if it fails
        with stage_outputs("calibrate --save_points", args.save_points) as staged_path:
            write_points(staged_path, observations)
    raised_board = None
    if args.raised:
        spacer_mm, raised_path = args.raised
        raised_observation = find_observation(observations, raised_path)
        raised_board = (raised_observation, spacer_mm)
        observations = [
            observation for observation in observations if observation is not raised_observation
        ]
    if args.plane:
        observations = with_plane(observations, args.plane)
    heights = Heights(args.camera_height_mm, args.board_thickness_mm, raised_board)
    return calibrate(observations, scale, args.model, args.steps or DEFAULT_MLP_STEPS, heights)


def _calibrate_from_masters(
    args: argparse.Namespace, board_calibration: "Calibration | None"
) -> "tuple[Calibration, Section]":
    """Returns the calibration fitted to the master parts, and the report section of its errors."""
    from metrology_core.reporting.html_report import Section
    from planar_jax.gauging import plan_file
    from planar_jax.gauging.master_sizes import measure_masters
    from planar_jax.gauging.masters import with_masters
    from planar_jax.gauging.optics import Station

    body = parse_body(args)
    plan = args.plan and plan_file.load(args.plan)
    photo_paths = () if board_calibration else args.photos
    sizes = measure_masters(args.masters, Station(board_calibration), photo_paths, plan, body)
    calibration, errors_mm = with_masters(board_calibration, sizes)
    rows = [
        [size.image, size.characteristic, f"{size.known_mm:.4f}", f"{error_mm:+.4f}"]
        for size, error_mm in zip(sizes, errors_mm, strict=True)
    ]
    header = ["Photo", "Size", "Known, mm", "Error, mm"]
    return calibration, Section("Masters", table=[header, *rows])


def _check_calibrate_flags(args: argparse.Namespace, has_board: bool) -> None:
    """Raises `InputError` for a flag of `calibrate` that would be ignored."""
    for flag in _BOARD_FLAGS:
        if getattr(args, flag) and not has_board:
            raise InputError(f"--{flag}", "the flag is for a board", "Add --board")
    for flag in _MASTER_FLAGS:
        if getattr(args, flag) not in (None, "") and not args.masters:
            raise InputError(f"--{flag}", "the flag describes master parts", "Add --masters")
    if args.tolerance is not None and not 0 < args.tolerance < math.inf:
        raise InputError("--tolerance", f"{args.tolerance:g} is not a length", "Give one above 0")
    if args.steps and args.model != "mlp":
        reason = f"the flag is for the network, and --model is {args.model}"
        raise InputError("--steps", reason, "Add --model=mlp, or leave out --steps")
    if args.masters and (args.camera or args.model != "map"):
        hint = "Leave out --camera or --model"
        raise InputError("--masters", "the flag is for one camera's map", hint)
    if args.masters and has_board and not args.plan and args.height_mm is None:
        reason = "the masters' thickness is not stated"
        raise InputError("--height_mm", reason, "Give it; 0 suits a print or a foil")
    if args.plan and (args.height_mm is not None or args.height_sigma_mm or args.edges):
        hint = "Leave out --height_mm, --height_sigma_mm and --edges"
        raise InputError("--plan", f"{args.plan} has its own height and edges", hint)


def _check_save_points_path(args: argparse.Namespace, report_path: Path) -> None:
    """Raises `InputError` if `--save_points` would overwrite another input or output."""
    paths = (args.points, args.corners, args.out, report_path)
    resolved_paths = {path.resolve() for path in paths if path}
    if args.save_points and args.save_points.resolve() in resolved_paths:
        reason = "--save_points names this file, and another flag names it too"
        raise InputError(args.save_points, reason, "Choose another name")


def _fit_calibration(
    args: argparse.Namespace, has_board: bool
) -> "tuple[Calibration, CalibrationResult | None, list[Section]]":
    """Returns the calibration, any board's result, and any masters' section. Prints the tables."""
    from planar_jax.reports import calibration as report

    result = _calibrate_from_board(args) if has_board else None
    extra_sections = []
    if result:
        calibration = result.calibration
        print(format_markdown_table(report.build_photo_table(result)), end="\n\n")
    if args.masters:
        board_calibration = result.calibration if result else None
        calibration, masters_section = _calibrate_from_masters(args, board_calibration)
        if result:
            result = dataclasses.replace(result, calibration=calibration)
        extra_sections.append(masters_section)
        print(format_markdown_table(masters_section.table), end="\n\n")
    return calibration, result, extra_sections


def calibrate(args: argparse.Namespace) -> ExitCode:
    """Calibrates from a board, master parts or both.

    An unused photo, or errors too large for `--tolerance`, give `NEEDS_REVIEW`.
    """
    from metrology_core.reporting.html_report import Source
    from planar_jax.calibration import store
    from planar_jax.reports import calibration as report
    from planar_jax.reports.accuracy import format_expected_errors, rate_calibration

    has_board = bool(args.board or args.points or not args.masters)
    _check_calibrate_flags(args, has_board)
    report_path = get_report_path(args.out)
    _check_save_points_path(args, report_path)
    with stage_outputs("calibrate", args.out, [report_path]) as staged_path:
        calibration, result, extra_sections = _fit_calibration(args, has_board)
        store.save(calibration, staged_path)
        source = Source("Calibration", str(args.out), hash_file(staged_path).hex())
        report.write_report(
            get_report_path(staged_path),
            result or calibration,
            extra_sections,
            args.tolerance,
            [source],
        )

    rating = rate_calibration(calibration, args.tolerance)
    print(rating.headline, format_expected_errors(calibration), sep="\n", end="\n\n")
    for name, text in calibration.metadata.items():
        if name not in _REPORT_ONLY_METADATA:
            print(f"{name}: {text}")
    print(f"Plane: {calibration.plane_description}.\n")
    if result:
        recommendations = report.build_recommendations(result)
        print("\n".join(f"- {recommendation}" for recommendation in recommendations), end="\n\n")
    print(f"Calibration: {args.out}\nReport: {report_path}")
    has_unused_photo = result and not all(observation.grid for observation in result.photos)
    misses_tolerance = args.tolerance and rating.verdict != verdicts.PASS
    return ExitCode.NEEDS_REVIEW if has_unused_photo or misses_tolerance else ExitCode.SUCCESS


def _check_source_image(path: Path, calibration: "Calibration", camera_name: str) -> None:
    """Raises `InputError` if pixels read from the image are not in the calibration's frame."""
    from metrology_core.images import read_sensor_image

    image, orientation = read_sensor_image(path)
    calibration.check_size(image.shape[::-1], path, camera_name)
    if orientation != 1:
        reason = (
            f"viewers rotate the image by its EXIF tag (orientation {orientation}), "
            "but pixels are measured in sensor coordinates"
        )
        raise InputError(path, reason, "Remove the tag, and read the pixels again")


def measure(args: argparse.Namespace) -> ExitCode:
    """Prints the distance of one pair of pixels, or writes the distances of a table of pairs."""
    from planar_jax.calibration.store import load

    is_single_pair = len(args.pair) == 4 and not (args.pairs or args.out)
    is_table = not args.pair and args.pairs and args.out
    if not (is_single_pair or is_table):
        hint = "Give X1 Y1 X2 Y2, or --pairs and --out"
        raise InputError("measure", "the command needs one pair or one table", hint)
    calibration = load(args.calibration).raised(args.height_mm)
    if args.image:
        _check_source_image(args.image, calibration, args.camera)
    if is_table:
        from planar_jax.calibration.pairs import measure_table

        statuses = measure_table(
            calibration, args.pairs, args.out, args.pixel_sigma_px, args.camera
        )
        return report_table_statuses(args.out, statuses)
    start_px = {args.camera: args.pair[:2]}
    end_px = {args.camera: args.pair[2:]}
    distances = calibration.distance(start_px, end_px, args.pixel_sigma_px)
    print(distances.format_pair(0))
    return ExitCode.SUCCESS if distances.status[0] == "ok" else ExitCode.NEEDS_REVIEW


def check(args: argparse.Namespace) -> ExitCode:
    """Prints the drift in scale, shape and edge position that each new photo of the board shows."""
    from planar_jax.boards.detection import detect_photos
    from planar_jax.calibration import drift
    from planar_jax.calibration.store import load

    calibration = load(args.calibration)
    tolerance = args.tolerance_percent / 100
    if not 0 < tolerance < 1:
        reason = f"{args.tolerance_percent:g} is not between 0 and 100"
        raise InputError("--tolerance_percent", reason, "Give a percentage such as 0.1")
    board = args.board or drift.get_reference_board(calibration).board
    if not board:
        raise InputError(args.calibration, "the calibration does not name its board", "Add --board")
    rows = [["Photo", "Scale", "Verdict", "Shape", "Verdict", "Edge shift", "Verdict"]]
    all_verdicts = []
    edge_verdicts = []
    for observation in detect_photos(args.photos, board):
        if not observation.grid:
            rows.append([observation.name, observation.note, verdicts.CANNOT_TELL, *[""] * 4])
            all_verdicts.append(verdicts.CANNOT_TELL)
            continue
        result = drift.check(calibration, observation, args.camera)
        scale_verdict, shape_verdict = result.compute_verdicts(tolerance)
        all_verdicts += [scale_verdict, shape_verdict]
        scale_text = f"{result.scale:+.3%} ± {result.scale_sigma:.3%}"
        shape_text = f"{result.shape:.3%}"
        edge_text = "" if result.edge_shift is None else f"{result.edge_shift:+.2f} of the blur"
        edge_verdicts.append(result.edge_verdict)
        geometry_cells = [scale_text, scale_verdict, shape_text, shape_verdict]
        rows.append([observation.name, *geometry_cells, edge_text, result.edge_verdict])
    checked_names = {row[0] for row in rows}
    for name in map(str, find_possible_photos(args.photos)):
        if name not in checked_names:
            rows.append([name, "not a supported image", verdicts.CANNOT_TELL, *[""] * 4])
            all_verdicts.append(verdicts.CANNOT_TELL)
    geometry_verdict = verdicts.get_worst_verdict(all_verdicts)
    advice = drift.ADVICE_BY_VERDICT[geometry_verdict]
    if verdicts.FAIL in edge_verdicts:
        all_verdicts.append(verdicts.FAIL)
        is_geometry_unchanged = geometry_verdict == verdicts.PASS
        advice = drift.EDGE_ADVICE if is_geometry_unchanged else f"{advice} {drift.EDGE_ADVICE}"
    print(format_markdown_table(rows), advice, sep="\n\n")
    return verdicts.get_exit_code(all_verdicts)


def rectify(args: argparse.Namespace) -> ExitCode:
    """Writes a photo resampled to a constant scale on the plane."""
    from planar_jax.calibration.rectify import rectify_file
    from planar_jax.calibration.store import load

    calibration = load(args.calibration).raised(args.height_mm)
    with stage_outputs("rectify", args.out) as staged_path:
        rectified = rectify_file(calibration, args.photo, args.mm_per_px, args.camera)
        rectified.save_image(staged_path)
    height, width = rectified.image.shape[:2]
    print(f"{args.out}: {width}x{height} pixels of {rectified.mm_per_px:g} mm")
    return ExitCode.SUCCESS
