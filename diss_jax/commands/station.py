"""Handlers of the commands `lights`, `normals`, `inspect` and `demo`."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from metrology_core.console import format_count
from metrology_core.errors import ExitCode, InputError
from metrology_core.io.outputs import stage_outputs
from metrology_core.measurement import verdicts

if TYPE_CHECKING:
    from diss_jax.photometry.stereo import Stereo

_STEREO_FLAGS = ("method", "intensities", "dark", "flat", "gamma")


def _get_light_options(args: argparse.Namespace, flags: Sequence[str]) -> dict[str, Any]:
    """Returns the specified values of `flags`, each of which requires `--lights`."""
    options = {flag: getattr(args, flag) for flag in flags if getattr(args, flag) is not None}
    if options and not args.lights:
        reason = "the flag applies only to normal maps that are solved from photos"
        raise InputError(f"--{min(options)}", reason, "Add --lights")
    return options


def build_stereo(args: argparse.Namespace, model_stereo: "Stereo | None" = None) -> "Stereo | None":
    """Returns the flags' photometric stereo settings, or None without `--lights`.

    The method and gamma default to those of `model_stereo`.
    """
    from diss_jax.photometry.stereo import Stereo

    options = _get_light_options(args, (*_STEREO_FLAGS, "axes"))
    return Stereo.of_files(args.lights, defaults=model_stereo, **options) if args.lights else None


def lights(args: argparse.Namespace) -> ExitCode:
    from diss_jax.photometry import AXES, captures
    from diss_jax.photometry.ball import find_lights
    from diss_jax.photometry.lights import write_lights
    from diss_jax.reports.ball import write_ball_overlay
    from metrology_core.io.directories import get_overlay_directory

    photo_paths = captures.photos_in(args.directory, exclude=[args.mask])
    ball = find_lights(photo_paths, args.mask)
    with stage_outputs("lights", args.out) as staged_path:
        write_lights(staged_path, ball.lights)
        write_ball_overlay(get_overlay_directory(staged_path) / "ball.jpg", ball)
    overlay_path = get_overlay_directory(args.out) / "ball.jpg"
    for path, (x, y, z) in zip(photo_paths, ball.lights, strict=True):
        print(f"{path.name}: {x:+.3f} {y:+.3f} {z:+.3f}")
    print(f"{args.out}: {len(photo_paths)} lights, with {AXES}.")
    print(f"Check the ball's outline in {overlay_path}")
    return ExitCode.SUCCESS


def normals(args: argparse.Namespace) -> ExitCode:
    from diss_jax.photometry import AXES, captures
    from diss_jax.photometry.batch import convert_normals, write_normals
    from metrology_core.io.directories import (
        find_images,
        find_possible_photos,
        get_overlay_directory,
    )

    if args.axes and not args.lights:
        _get_light_options(args, (*_STEREO_FLAGS, "mask"))  # raises if any is specified
        result = convert_normals(find_images(args.paths), args.axes, args.out)
    elif stereo := build_stereo(args):
        excluded_paths = [args.mask, args.dark, args.flat, args.out]
        photos_by_capture = captures.find_captures(args.paths, exclude=excluded_paths)
        result = write_normals(stereo, photos_by_capture, args.out, args.mask)
        print(f"{len(stereo.lights)} photos a capture; {stereo.method}.")
        if result.unknown_intensities_count:
            print(
                f"{format_count(result.unknown_intensities_count, 'capture')}: too glossy or flat, "
                "or too few lights, to solve for the lamps' intensities. They are taken as equal; "
                "if they are not, give --flat."
            )
    else:
        hint = "Give --lights or, to convert maps, --axes"
        raise InputError("--lights", "the flag is missing", hint)
    print(f"{args.out}: {format_count(result.written_count, 'normal map')}, with {AXES}.")
    print(f"Albedo and previews: {get_overlay_directory(args.out)}")
    is_mirrored = 2 * result.mirrored_count > result.written_count
    if is_mirrored:
        print("The maps fit no surface, and would with x or y inverted. Try --axes=x,-y,z.")
    unread_paths = captures.select_unread_files(find_possible_photos(args.paths))
    for path in unread_paths:
        print(f"{path}: not read, though it may hold photos. Save them as PNG, or remove it.")
    needs_review = is_mirrored or unread_paths or result.rejected_count or result.faulty_count
    return ExitCode.NEEDS_REVIEW if needs_review else ExitCode.SUCCESS


def inspect(args: argparse.Namespace) -> ExitCode:
    from diss_jax.inspection import batch, report, stations
    from metrology_core.io.directories import get_overlay_directory, get_report_path

    stud_stations = stations.load(args.stations)
    verdict_counts = batch.write_inspection(stud_stations, args.paths, args.out)
    print(batch.format_summary(verdict_counts), *report.list_assumptions(stud_stations), sep="\n")
    print(f"Results: {args.out}\nOverlays: {get_overlay_directory(args.out)}")
    print(f"Report: {get_report_path(args.out)}")
    return verdicts.get_exit_code(verdict_counts)


def demo(args: argparse.Namespace) -> ExitCode:
    from diss_jax.inspection.demo import write_demo

    write_demo(args.out, args.labelled, args.parts)
    print(f"{args.out}: rendered photos of a board, a mirror ball, labelled studs and parts.")
    return ExitCode.SUCCESS
