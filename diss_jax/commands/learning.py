"""The commands that train and use a model."""

import argparse
import dataclasses
import functools
from pathlib import Path

from diss_jax.commands.station import build_stereo
from metrology_core.cli.application import report_table_statuses
from metrology_core.cli.launch import launch_training
from metrology_core.console import format_markdown_table
from metrology_core.errors import ExitCode, InputError
from metrology_core.io.directories import get_overlay_directory
from metrology_core.io.gcs import format_path
from metrology_core.io.outputs import stage_outputs

# In the order of the fields of `Files`, after `labels`, and of `Cad`.
_FILE_FLAGS = (
    "test_labels",
    "photos",
    "unlabelled",
    "max_labels",
    "label_origin",
    "input",
    "object",
)
_MESH_FLAGS = ("mesh", "mesh_points", "mm_per_px", "view_tilt_deg")


def _check_train_flags(args: argparse.Namespace) -> None:
    """Raises `InputError` for a flag of `train` that would be ignored, or that needs another."""
    missing_flags = [flag for flag in _MESH_FLAGS if getattr(args, flag) is None]
    if 0 < len(missing_flags) < len(_MESH_FLAGS):
        hint = f"To train on a mesh, give {', '.join(f'--{flag}' for flag in _MESH_FLAGS)}"
        raise InputError(f"--{missing_flags[0]}", "the flag is missing", hint)
    flags_needing_labels = ("photos", "max_labels") if args.mesh else (*_FILE_FLAGS, "lights")
    for flag in flags_needing_labels:
        if getattr(args, flag) and not args.labels:
            reason = "the flag applies only to training on your own files"
            raise InputError(f"--{flag}", reason, "Add --labels")


def train(args: argparse.Namespace) -> ExitCode:
    from diss_jax import configs

    overrides = {"precise.flip_pairs": args.flip_pairs} if args.flip_pairs else {}
    config_dict = configs.load_config_with_flags(args.config, args.overrides)
    config = configs.parse_config(config_dict, overrides)
    _check_train_flags(args)
    workdir = args.workdir or Path("runs", Path(args.labels or args.mesh or args.config).stem)

    from diss_jax.datasets.cad import Cad
    from diss_jax.datasets.files import Files
    from diss_jax.experiments.train import train_on_files, train_on_studs
    from diss_jax.reports.evaluation import build_tables
    from diss_jax.reports.run import build_stud_type_table
    from metrology_core.runtime.workers import get_default_worker_count

    with launch_training(args, workdir) as local_workdir:
        if args.labels or args.mesh:
            cad = Cad(*(getattr(args, flag) for flag in _MESH_FLAGS)) if args.mesh else None
            files = Files(args.labels, *(getattr(args, flag) for flag in _FILE_FLAGS))
            # The robust solver's normals are noisier, which raises keypoint errors by half.
            files = dataclasses.replace(
                files,
                stereo=build_stereo(args),
                cad=cad,
                capture_method=args.method or "least_squares",
            )
            metrics = train_on_files(config, files, local_workdir)
            print(f"On {metrics['scored_on']}:")
            print(*map(format_markdown_table, build_tables(metrics)), sep="\n\n")
        else:
            worker_count = config.runtime.workers or get_default_worker_count()
            metrics = train_on_studs(config, local_workdir, worker_count)
            print(format_markdown_table(build_stud_type_table(metrics)))
    print(f"Report: {format_path(workdir / 'report.html')}")
    return ExitCode.SUCCESS if metrics["learned"] else ExitCode.NEEDS_REVIEW


def compare(args: argparse.Namespace) -> ExitCode:
    from diss_jax import configs

    overrides = {"studs.types": args.types} if args.types else {}
    config_dict = configs.load_config_with_flags(args.config, args.overrides)
    config = configs.parse_diss_config(config_dict, overrides)

    from diss_jax.experiments.compare import compare, plan_runs
    from diss_jax.reports.comparison import build_table_sections, format_markdown
    from metrology_core.runtime.workers import get_default_worker_count

    seeds = range(config.seed, config.seed + args.seeds)
    runs = plan_runs(config.studs.type_names, args.alphas, seeds, args.table3_seeds)
    with launch_training(args, args.workdir) as local_workdir:
        worker_count = config.runtime.workers or get_default_worker_count()
        if results := compare(config, runs, local_workdir, worker_count):
            print(format_markdown(build_table_sections(results)))
    print(f"Report: {format_path(args.workdir / 'report.html')}")
    return ExitCode.SUCCESS


def predict(args: argparse.Namespace) -> ExitCode:
    from diss_jax.geometry import Region
    from diss_jax.inference.model import MultiObjectModel, load
    from diss_jax.inference.predict import write_predictions
    from diss_jax.reports.predictions import write_overlay

    model = load(args.model)
    if stereo := build_stereo(args, model.stereo):
        model = dataclasses.replace(model, stereo=stereo)
    regions = [Region(*fields) for fields in args.region]
    as_captures = args.folders and args.folders == "captures"
    finds_all = isinstance(model, MultiObjectModel) and not regions
    overlay_mode = args.overlays or ("all" if finds_all else "none")
    with stage_outputs("predict", args.out) as staged_path:
        draw = functools.partial(write_overlay, get_overlay_directory(staged_path), overlay_mode)
        statuses = write_predictions(model, args.paths, staged_path, regions, as_captures, draw)
    if overlay_mode == "all":
        print(f"Overlays: {get_overlay_directory(args.out)}")
    if statuses["expected_normals"]:
        print("This model takes normal maps. Give those, or a capture's directory and --lights.")
    return report_table_statuses(args.out, statuses)


def suggest(args: argparse.Namespace) -> ExitCode:
    from diss_jax.inference.model import load
    from diss_jax.inference.suggest import suggest

    if not (suggestions := suggest(load(args.model), args.paths, args.count)):
        reason = "none of these images is of a kind that the model takes"
        raise InputError(args.paths[0], reason, "Run predict on them to see why")
    print(format_markdown_table([["Label next", "Why"], *suggestions]))
    return ExitCode.SUCCESS


def evaluate(args: argparse.Namespace) -> ExitCode:
    from diss_jax.experiments.evaluate import evaluate
    from diss_jax.inference.model import load
    from diss_jax.reports.evaluation import build_tables, describe_training_images, format_summary

    evaluation = evaluate(load(args.model), args.labels, args.label_origin, args.out, args.object)
    metrics = evaluation.compute_metrics()
    tables = build_tables(metrics)
    if "worst" in metrics:
        worst_rows = [[name, f"{error_px:.2f}"] for name, error_px in metrics["worst"].items()]
        tables.append([["Worst cases", "Mean, px"], *worst_rows])
    print(
        f"{args.labels}: {format_summary(metrics)}",
        *map(format_markdown_table, tables),
        *describe_training_images(metrics),
        sep="\n\n",
    )
    if args.out:
        print(f"Report: {args.out / 'evaluation.html'}")
    return ExitCode.SUCCESS if metrics["learned"] else ExitCode.NEEDS_REVIEW


def labels(args: argparse.Namespace) -> ExitCode:
    from diss_jax.labels import read_labels
    from diss_jax.reports.labels import build_summary_table, describe_images, write_report

    label_set = read_labels(args.labels, args.label_origin, args.object)
    print(
        describe_images(label_set), format_markdown_table(build_summary_table(label_set)), sep="\n"
    )
    if args.out:
        with stage_outputs("labels", args.out) as staged_path:
            write_report(staged_path, label_set)
        print(f"Every image fits its labels. Pictures: {args.out}")
    return ExitCode.SUCCESS


def export(args: argparse.Namespace) -> ExitCode:
    from diss_jax.inference.export import MIN_RUNTIME_VERSION, OPSET, write_onnx
    from diss_jax.inference.model import load

    model = load(args.model)
    width, height = args.size or model.image_size
    with stage_outputs("export", args.out) as staged_path:
        write_onnx(staged_path, model, (width, height), args.input, args.bits, args.max_objects)
    kind = args.input or model.input_kind
    print(f"{args.out}: takes {kind} as uint{args.bits} [{height}, {width}, 3].")
    print(f"It uses opset {OPSET}, and needs ONNX Runtime {MIN_RUNTIME_VERSION} or later.")
    return ExitCode.SUCCESS
