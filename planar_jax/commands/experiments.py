"""The commands that need no camera: the paper's experiment, and the tutorial's rendered files."""

import argparse
from pathlib import Path

from metrology_core.cli.launch import launch_training
from metrology_core.console import format_markdown_table
from metrology_core.errors import ExitCode, InputError
from metrology_core.io.gcs import format_path


def experiment(args: argparse.Namespace) -> ExitCode:
    """Cross-validates the distance network. A model that did not learn gives `NEEDS_REVIEW`."""
    from metrology_core.config import load_config
    from planar_jax import configs

    config = load_config(args.config, args.overrides, configs.get_config, configs.BASES)
    if args.distances and not args.photos:
        raise InputError("--distances", "the flag is for your own photos", "Add --photos")
    workdir = args.workdir or Path("runs", Path(args.config).stem)

    from planar_jax.experiments.paper import run
    from planar_jax.reports.paper import build_sections, format_summary

    with launch_training(args, workdir) as local_workdir:
        metrics = run(config, local_workdir, args.photos, args.distances)
    print(format_summary(metrics))
    for section in build_sections(metrics):
        print(f"\n{section.heading}\n{format_markdown_table(section.table)}")
    print(f"\nReport: {format_path(workdir / 'report.html')}")
    return ExitCode.SUCCESS if metrics["learned"] else ExitCode.NEEDS_REVIEW


def demo(args: argparse.Namespace) -> ExitCode:
    """Renders the photos of the plane tutorial."""
    from planar_jax.experiments.demo import CAMERA, write_demo

    write_demo(args.out)
    print(
        f"{args.out}: rendered photos of a board and of brackets 2 mm thick, "
        f"by a camera {CAMERA.centre_mm[2]:.0f} mm above them."
    )
    return ExitCode.SUCCESS
