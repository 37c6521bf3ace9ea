"""Finds keypoints on normal maps or photos. With no command, it trains."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from absl import app

from diss_jax import commands
from metrology_core.cli import application, launch
from metrology_core.cli.application import AddCommand, AddFlag, parse_count, parse_size

_PROGRAM = "python -m diss_jax.main"
_LABEL_FORMATS = "COCO, CVAT, LabelMe, Label Studio, YOLO or a table"
_EXAMPLE = "--config=configs/alpha05.py"


def _parse_alphas(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0.05,0.1") from None


def _parse_mesh_points(text: str) -> dict[str, tuple[float, ...]]:
    """Returns the (x, y, z) of each keypoint, by name."""
    with contextlib.suppress(ValueError):
        entries = [entry.split(":") for entry in text.split("/")]
        points = {name.strip(): tuple(map(float, xyz.split(","))) for name, xyz in entries}
        has_unique_names = len(points) == len(entries)
        if has_unique_names and all(name and len(xyz) == 3 for name, xyz in points.items()):
            return points
    raise argparse.ArgumentTypeError(f"{text!r} is not like base:0,0,0/tip:0,0,16")


def _parse_region(text: str) -> tuple[str, int, int, int, int]:
    """Returns a region's name, and its x, y, width and height in pixels."""
    name, _, numbers = text.rpartition(":")
    parts = [part.strip() for part in numbers.split(",")]
    if not (name and len(parts) == 4 and all(part.isdecimal() and len(part) < 7 for part in parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like left:40,60,128,128")
    x, y, width, height = map(int, parts)
    return name, x, y, width, height


def _add_stereo_flags(
    add_flag: AddFlag, help_prefix: str = "", axes_help: str = "the axes of the light directions"
) -> None:
    """Adds the flags of photometric stereo, with `help_prefix` before each description."""

    def add_stereo_flag(name: str, help_text: str, **options: Any) -> None:
        add_flag(name, help=help_prefix + help_text, **options)

    add_stereo_flag("--lights", "one line for each light's direction", type=Path, metavar="FILE")
    methods = ("robust", "least_squares")
    add_stereo_flag(
        "--method", "robust (default) or least_squares (train's)", choices=methods, metavar="NAME"
    )
    add_stereo_flag(
        "--intensities", "one value, or R G B, for each light", type=Path, metavar="FILE"
    )
    add_stereo_flag("--dark", "a photo with no light on", type=Path, metavar="PHOTO")
    add_stereo_flag(
        "--flat", "a capture of a matte card, for near lights", type=Path, metavar="DIR"
    )
    add_stereo_flag("--gamma", "2.2 for a consumer camera (default: 1)", type=float, metavar="G")
    add_stereo_flag("--axes", axes_help, metavar="x,-y,z")


def _add_model_flag(add_flag: AddFlag) -> None:
    add_flag(
        "--model", type=Path, required=True, metavar="DIR", help="a work directory or a model.npz"
    )


def _add_config_flag(add_flag: AddFlag, default: str) -> None:
    help_text = "a file, precise, fast, or alpha05, 10, 20 or 40"
    add_flag("--config", default=default, metavar="FILE", help=help_text)


def _add_input_flag(add_flag: AddFlag, default: str) -> None:
    help_text = f"normals or photos (default: {default})"
    add_flag("--input", choices=("normals", "photos"), metavar="KIND", help=help_text)


def _add_label_flags(add_flag: AddFlag, required: bool = True) -> None:
    add_flag("--labels", type=Path, required=required, metavar="FILE", help=_LABEL_FORMATS)
    help_text = "(0, 0) is the first pixel's centre, or its corner"
    add_flag("--label_origin", choices=("centre", "corner"), metavar="WHERE", help=help_text)
    add_flag("--object", metavar="NAME", help="use only this class of the labels")


def _add_train_command(add_command: AddCommand) -> None:
    example = "--labels=labels.json --workdir=runs/mine"
    add_flag = add_command(
        "train", "train on your labels or mesh, or else on rendered studs", example
    )
    _add_config_flag(add_flag, "default")
    add_flag(
        "--workdir", type=Path, metavar="DIR", help="resumed if it exists (default: under runs/)"
    )

    add_image_flag = add_flag.add_group("from your images")
    _add_label_flags(add_image_flag, required=False)
    add_image_flag(
        "--test_labels", type=Path, metavar="FILE", help="labels of other images, to score on"
    )
    add_image_flag(
        "--photos", type=Path, metavar="DIR", help="a directory of photos for each labelled map"
    )
    help_text = "a directory, image or video; may be repeated"
    add_image_flag(
        "--unlabelled", type=Path, action="append", default=[], metavar="PATH", help=help_text
    )
    add_image_flag(
        "--max_labels", type=parse_count, metavar="N", help="use only the first N labelled images"
    )
    add_image_flag(
        "--flip_pairs", metavar="PAIRS", help="mirror images too, swapping left:right,a:b"
    )
    _add_input_flag(add_image_flag, "inferred")
    _add_stereo_flags(add_image_flag, help_prefix="stereo: ")

    add_mesh_flag = add_flag.add_group("from a mesh")
    add_mesh_flag("--mesh", type=Path, metavar="F.stl", help="the part, in mm, standing along z")
    add_mesh_flag(
        "--mesh_points", type=_parse_mesh_points, metavar="LIST", help="as base:0,0,0/tip:0,0,16"
    )
    add_mesh_flag("--mm_per_px", type=float, metavar="MM", help="of your images, at the sheet")
    add_mesh_flag(
        "--view_tilt_deg", type=float, metavar="DEG", help="of the camera from the sheet's normal"
    )
    launch.add_distributed_flags(add_flag.add_group("on several hosts"))


def _add_inference_commands(add_command: AddCommand) -> None:
    example = "--model=runs/mine --out=points.csv images"
    add_flag = add_command("predict", "find the keypoints of images, captures and videos", example)
    _add_model_flag(add_flag)
    add_flag("--out", type=Path, required=True, metavar="F.csv", help="a table, or .json for COCO")
    add_flag(
        "paths",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="images, captures, directories or videos",
    )
    help_text = "look for one object here; may be repeated"
    add_flag(
        "--region",
        type=_parse_region,
        action="append",
        default=[],
        metavar="NAME:X,Y,W,H",
        help=help_text,
    )
    help_text = "all, doubtful or none (default: all if the model finds several objects)"
    add_flag("--overlays", choices=("all", "doubtful", "none"), metavar="FOR", help=help_text)
    help_text = "captures or images (default: inferred)"
    add_flag("--folders", choices=("captures", "images"), metavar="KIND", help=help_text)
    _add_stereo_flags(add_flag.add_group("for captures from another rig than the model's"))

    example = "--model=runs/mine --labels=test.json --out=check"
    add_flag = add_command("evaluate", "a model's errors, bias and worst cases", example)
    _add_model_flag(add_flag)
    _add_label_flags(add_flag)
    add_flag("--out", type=Path, metavar="DIR", help="for evaluation.json and evaluation.html")

    example = "--model=runs/mine --count=3 images"
    add_flag = add_command("suggest", "list the images most worth labelling next", example)
    _add_model_flag(add_flag)
    add_flag("--count", type=parse_count, default=10, metavar="N", help="default: %(default)s")
    add_flag("paths", type=Path, nargs="+", metavar="PATH", help="images, directories or videos")

    example = "--model=runs/mine --size=128x128 --out=mine.onnx"
    add_flag = add_command("export", "write a model as ONNX", example)
    _add_model_flag(add_flag)
    add_flag(
        "--size",
        type=parse_size,
        metavar="WxH",
        help="of an image or region (default: as labelled)",
    )
    add_flag("--bits", type=int, choices=(8, 16), default=8, help="of its pixels (default: 8)")
    _add_input_flag(add_flag, "as labelled")
    help_text = "rows of a multi-object model (default: %(default)s)"
    add_flag("--max_objects", type=parse_count, default=64, metavar="N", help=help_text)
    add_flag(
        "--out", type=Path, required=True, metavar="F.onnx", help="runs with onnxruntime alone"
    )

    example = "--labels=labelled/labels.json --out=labels.html"
    add_flag = add_command("labels", "show how a label file is read", example)
    _add_label_flags(add_flag)
    add_flag("--out", type=Path, metavar="F.html", help="check every image, and draw the first few")


def _add_station_commands(add_command: AddCommand) -> None:
    add_flag = add_command(
        "lights", "find light directions from a mirror ball", "--out=lights.txt ball"
    )
    add_flag("--mask", type=Path, metavar="IMAGE", help="white on the ball, if it cannot be found")
    add_flag("--out", type=Path, required=True, metavar="F.txt", help="a line for each light")
    add_flag("directory", type=Path, metavar="DIR", help="one photo for each light")

    example = "--lights=lights.txt --method=least_squares --out=normals labelled"
    add_flag = add_command("normals", "make normal maps by photometric stereo", example)
    _add_stereo_flags(add_flag, axes_help="of the lights; without --lights, of maps to convert")
    add_flag("--mask", type=Path, metavar="IMAGE", help="white where normals are to be computed")
    add_flag(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="a .npy, .png or .tif, or a directory",
    )
    add_flag(
        "paths", type=Path, nargs="+", metavar="DIR", help="a capture, or a directory of captures"
    )

    example = "--stations=stations.toml --out=studs.csv parts"
    add_flag = add_command("inspect", "pass or fail each stud's position and lean", example)
    add_flag(
        "--stations", type=Path, required=True, metavar="F.toml", help="nominals and tolerances"
    )
    add_flag(
        "--out", type=Path, required=True, metavar="F.csv", help="overlays are saved beside it"
    )
    add_flag(
        "paths",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="parts, with a directory for each station",
    )

    add_flag = add_command("demo", "render a station's photos, for the tutorial", "--out=stud_demo")
    add_flag("--out", type=Path, required=True, metavar="DIR", help="a new directory")
    add_flag("--labelled", type=parse_count, default=20, metavar="N", help="captures (default: 20)")
    add_flag("--parts", type=parse_count, default=6, metavar="N", help="to inspect (default: 6)")


def _add_compare_command(add_command: AddCommand) -> None:
    example = "--types=N,B --alphas=0.05 --seeds=1"
    add_flag = add_command("compare", "make the DISS paper's Tables 2 and 3 and Figure 6", example)
    _add_config_flag(add_flag, "alpha05")
    add_flag(
        "--workdir", type=Path, default="runs/compare", metavar="DIR", help="default: %(default)s"
    )
    add_flag("--types", metavar="LIST", help="of stud (default: N,P,S,T,B)")
    help_text = "Table 2's first (default: %(default)s)"
    add_flag(
        "--alphas", type=_parse_alphas, default="0.05,0.1,0.2,0.4", metavar="LIST", help=help_text
    )
    add_flag(
        "--seeds", type=parse_count, default=3, metavar="N", help="at the first alpha (default: 3)"
    )
    add_flag(
        "--table3_seeds",
        type=parse_count,
        default=1,
        metavar="N",
        help="at the others (default: 1)",
    )
    launch.add_distributed_flags(add_flag.add_group("on several hosts"))


def _build_parser() -> argparse.ArgumentParser:
    parser, add_command = application.build_parser(_PROGRAM, __doc__, _EXAMPLE, commands)
    _add_train_command(add_command)
    _add_inference_commands(add_command)
    _add_station_commands(add_command)
    _add_compare_command(add_command)
    return parser


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Returns the parsed `argv`, with any `--config.key=value` flags unparsed in `overrides`."""
    return application.parse_arguments(_build_parser(), argv, default_command="train")


if __name__ == "__main__":
    app.run(application.run_command, flags_parser=parse_arguments)
