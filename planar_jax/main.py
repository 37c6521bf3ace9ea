"""Measures millimetres on a plane. With no command, it runs the paper's experiment."""

import argparse
from pathlib import Path

from absl import app

from metrology_core.cli import application, launch
from metrology_core.cli.application import AddCommand, AddFlag, parse_count, parse_size
from planar_jax import commands

_PROGRAM = "python -m planar_jax.main"
_EXAMPLE = "calibrate --board=chessboard:9x6 --pitch_mm=10 --out=rig.npz board"
_PIXELS_HELP = "without it, everything is in pixels"
_BOARD_KINDS = (
    "chessboard:9x6 (inner corners), dots:20x15, asymmetric_dots:4x11 or "
    "charuco:5x7:DICT_6X6_250 (squares)"
)


def _parse_pitches(text: str) -> tuple[float, ...]:
    """Returns one pitch, or the pitches along x and y, in mm."""
    try:
        pitches = tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a length such as 10.02") from None
    # "10,5" is more likely 10.5 with a decimal comma than two such different pitches.
    if len(pitches) == 2 and "." not in text and pitches[0] != pitches[1]:
        raise argparse.ArgumentTypeError(
            f"{text!r} may be one length or two: write {text.replace(',', '.')} for one, or "
            f"{pitches[0]:.1f},{pitches[1]:.1f} for X and Y"
        )
    return pitches


def _parse_camera(text: str) -> tuple[str, Path]:
    """Returns a camera's name and the path of its photos."""
    name, _, path = text.partition(":")
    if not name.replace("_", "").replace("-", "").isalnum() or not path:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a name and a directory, such as left:photos/left"
        )
    return name, Path(path).expanduser()


def _parse_raised_photo(text: str) -> tuple[float, Path]:
    """Returns a spacer's height in mm and the path of the photo of the board on it."""
    height, _, path = text.partition(":")
    if not (height.replace(".", "", 1).isdecimal() and path):
        raise argparse.ArgumentTypeError(f"{text!r} is not a height and a photo, such as 30:up.png")
    return float(height), Path(path).expanduser()


def _add_calibration_flags(add_flag: AddFlag, optional_help: str = "") -> None:
    """Adds the flags; `--calibration` is required unless there is an `optional_help` for it."""
    help_text = optional_help or "from calibrate"
    add_flag(
        "--calibration", type=Path, required=not optional_help, metavar="F.npz", help=help_text
    )
    add_flag("--camera", default="", metavar="NAME", help="which one, if it has several")


def _add_part_height_flag(add_flag: AddFlag, help_text: str) -> None:
    add_flag("--height_mm", type=float, default=0.0, metavar="MM", help=f"{help_text} (default: 0)")


def _add_body_flags(add_flag: AddFlag, possessive: str = "the part's") -> None:
    help_text = f"{possessive} thickness, or 0; required with a board"
    add_flag("--height_mm", type=float, metavar="MM", help=help_text)
    add_flag(
        "--height_sigma_mm",
        type=float,
        metavar="MM",
        help="its standard deviation (default: 2%% of it)",
    )
    help_text = "a dark or bright silhouette, or all on top"
    add_flag("--edges", choices=("dark", "bright", "top"), default="", help=help_text)


def _add_batch_flags(add_flag: AddFlag) -> None:
    add_flag(
        "--out", type=Path, required=True, metavar="F.csv", help="overlays are saved beside it"
    )
    help_text = "all (default), doubtful (needing review) or none"
    add_flag(
        "--overlays",
        choices=("all", "doubtful", "none"),
        default="all",
        metavar="FOR",
        help=help_text,
    )
    add_flag("photos", type=Path, nargs="+", metavar="PHOTO", help="images or directories")


def _add_calibrate_command(add_command: AddCommand) -> None:
    example = _EXAMPLE.partition(" ")[2]
    add_flag = add_command("calibrate", "calibrate from photos of a board in the plane", example)
    add_flag("--board", metavar="KIND", help=f"{_BOARD_KINDS}; size optional")
    add_flag(
        "--pitch_mm", type=_parse_pitches, metavar="MM", help="between points, as measured; or X,Y"
    )
    add_flag(
        "--pitch_sigma_mm",
        type=float,
        metavar="MM",
        help="its standard deviation (default: 0.2%% of it)",
    )
    add_flag(
        "--corners", type=Path, metavar="F.csv", help="or the board as measured: i,j,x_mm,y_mm"
    )
    add_flag("--model", choices=("map", "mlp"), default="map", help="mlp is the paper's network")
    add_flag("--steps", type=parse_count, metavar="N", help="training steps of mlp (default: 5000)")
    help_text = "of your parts, either way: is the rig good enough?"
    add_flag("--tolerance", type=float, metavar="MM", help=help_text)
    add_flag("--save_points", type=Path, metavar="F.csv", help="write the detected points")
    add_flag(
        "--out", type=Path, required=True, metavar="F.npz", help="the report is saved beside it"
    )

    add_source_flag = add_flag.add_group("from one of")
    add_source_flag(
        "photos", type=Path, nargs="*", metavar="PHOTO...", help="images or directories"
    )
    help_text = "one of several cameras; repeat it"
    add_source_flag(
        "--camera",
        type=_parse_camera,
        action="append",
        default=[],
        metavar="NAME:DIR",
        help=help_text,
    )
    add_source_flag(
        "--points", type=Path, metavar="F.csv", help="points detected earlier: image,i,j,x,y"
    )
    add_source_flag(
        "--image_size", type=parse_size, metavar="WxH", help="of the images behind --points"
    )

    add_height_flag = add_flag.add_group("for thick parts, one of the first three")
    help_text = "lies in the plane, and the others are tilted"
    add_height_flag(
        "--plane", type=Path, action="append", default=[], metavar="PHOTO", help=help_text
    )
    help_text = "of the lens above the parts' surface"
    add_height_flag(
        "--camera_height_mm", type=float, action="append", default=[], metavar="MM", help=help_text
    )
    add_height_flag(
        "--raised",
        type=_parse_raised_photo,
        metavar="MM:PHOTO",
        help="the board on a spacer of that height",
    )
    help_text = "to measure on the surface under the board"
    add_height_flag("--board_thickness_mm", type=float, default=0.0, metavar="MM", help=help_text)

    add_master_flag = add_flag.add_group("with parts of known size")
    add_master_flag(
        "--masters", type=Path, metavar="F.csv", help="a table of their photos and sizes"
    )
    add_master_flag(
        "--plan", type=Path, metavar="F.toml", help="whose features the masters' columns name"
    )
    _add_body_flags(add_master_flag, "the masters'")


def _add_measurement_commands(add_command: AddCommand) -> None:
    example = "--calibration=rig.npz 300 250 700 500"
    add_flag = add_command("measure", "the distance between two pixels, or many pairs", example)
    _add_calibration_flags(add_flag)
    _add_part_height_flag(add_flag, "of the points above the plane")
    add_flag("--pairs", type=Path, metavar="F.csv", help="a table with the columns x1,y1,x2,y2")
    add_flag(
        "--out", type=Path, metavar="F.csv", help="that table, with distance_mm,sigma_mm,status"
    )
    help_text = "the pixels' sigma (default: 0; by mouse: 0.5)"
    add_flag("--pixel_sigma_px", type=float, default=0, metavar="PX", help=help_text)
    add_flag("--image", type=Path, metavar="PHOTO", help="the pixels' photo; its size is checked")
    help_text = "one pair; the first pixel's centre is 0 0"
    add_flag("pair", type=float, nargs="*", metavar="X1 Y1 X2 Y2", help=help_text)

    example = "--calibration=rig.npz board_today.png"
    add_flag = add_command("check", "check whether the rig has drifted", example)
    _add_calibration_flags(add_flag)
    add_flag("--board", metavar="KIND", help="only if the calibration came from --points")
    help_text = "the allowed change of scale (default: %(default)s)"
    add_flag("--tolerance_percent", type=float, default=0.1, metavar="P", help=help_text)
    add_flag(
        "photos", type=Path, nargs="+", metavar="PHOTO", help="of the same board, in the plane"
    )

    example = "--calibration=rig.npz --out=flat.png good_part.png"
    add_flag = add_command("rectify", "redraw a photo true to scale", example)
    _add_calibration_flags(add_flag)
    _add_part_height_flag(add_flag, "of the face to be true to scale")
    add_flag("--mm_per_px", type=float, metavar="MM", help="default: about the photo's")
    add_flag("--out", type=Path, required=True, metavar="F.png", help="a .png or .tif")
    add_flag("photo", type=Path, metavar="PHOTO", help="from the calibrated camera")


def _add_dust_flag(add_flag: AddFlag) -> None:
    help_text = "ignore specks up to this size (default: 0)"
    add_flag("--dust_size", type=float, default=0.0, metavar="SIZE", help=help_text)


def _add_teach_command(add_command: AddCommand) -> None:
    example = "--drawing=part.dxf --height_mm=2 --tolerance=0.15 --out=part.toml"
    add_flag = add_command("teach", "write a plan from a drawing, or from a photo", example)
    add_flag("--drawing", type=Path, metavar="F.dxf", help="of one flat part")
    help_text = "mm, inch, cm, m, or the mm in one unit (default: the file's)"
    add_flag("--drawing_unit", default="", metavar="UNIT", help=help_text)
    help_text = "read only this layer; repeat it"
    add_flag("--layer", action="append", default=[], metavar="NAME", help=help_text)
    help_text = "either way, for each edge and size; in mm or pixels"
    add_flag("--tolerance", type=float, metavar="T", help=help_text)
    _add_dust_flag(add_flag)
    help_text = "ignore print and reflections on the part's face, and so extra holes"
    add_flag("--ignore_markings", action="store_true", help=help_text)
    add_flag("--either_side", action="store_true", help="measure parts that lie turned over too")
    _add_body_flags(add_flag)
    _add_calibration_flags(add_flag, "optional with a drawing; without it, a photo is in pixels")
    add_flag("--out", type=Path, required=True, metavar="F.toml", help="the plan")
    add_flag("photo", type=Path, nargs="?", metavar="PHOTO", help="of a good part, if no drawing")


def _add_gauging_commands(add_command: AddCommand) -> None:
    example = "--calibration=rig.npz --height_mm=2 --out=circles.csv parts"
    add_flag = add_command("circles", "measure every round part and hole", example)
    _add_calibration_flags(add_flag, _PIXELS_HELP)
    _add_body_flags(add_flag)
    _add_dust_flag(add_flag)
    _add_batch_flags(add_flag)

    _add_teach_command(add_command)

    example = "--calibration=rig.npz --plan=plan.toml good_part.png"
    add_flag = add_command("view", "measure by clicking, and edit a plan, in a browser", example)
    _add_calibration_flags(add_flag, _PIXELS_HELP)
    _add_body_flags(add_flag)
    help_text = "to open and to save to (default: %(default)s)"
    add_flag("--plan", type=Path, default="plan.toml", metavar="F.toml", help=help_text)
    add_flag("--port", type=parse_count, default=0, metavar="N", help="default: any free port")
    add_flag("--no_browser", action="store_true", help="only print the address")
    add_flag("photos", type=Path, nargs="*", metavar="PHOTO...", help="images or directories")

    example = "--calibration=rig.npz --plan=plan.toml --out=results.csv parts"
    add_flag = add_command("gauge", "pass or fail each part in the photos by a plan", example)
    _add_calibration_flags(add_flag, _PIXELS_HELP)
    add_flag("--plan", type=Path, required=True, metavar="F.toml", help="from teach or view")
    _add_batch_flags(add_flag)

    example = "--tolerance=0.4 readings.csv"
    add_flag = add_command("study", "analyse repeatability and reproducibility", example)
    add_flag("--tolerance", type=float, metavar="T", help="the upper limit less the lower")
    help_text = "of photos in gauge's table: {operator}/{part}_{trial}"
    add_flag("--names", metavar="PATTERN", help=help_text)
    add_flag("--parts", choices=("rows", "columns"), help="if a wide table's headings do not say")
    add_flag(
        "--out", type=Path, metavar="F.html", help="default: the table's name with -study.html"
    )
    add_flag("table", type=Path, metavar="F.csv", help="long, wide, or as gauge wrote it")


def _add_board_command(add_command: AddCommand) -> None:
    example = "--board=chessboard:9x6 --pitch_mm=10 --out=board.pdf"
    add_flag = add_command("board", "draw a board to print", example)
    add_flag(
        "--board",
        default="chessboard:9x6",
        metavar="KIND",
        help=f"{_BOARD_KINDS}; default: the first",
    )
    add_flag(
        "--pitch_mm", type=float, default=10, metavar="MM", help="between points (default: 10)"
    )
    add_flag("--paper", type=str.lower, default="a4", help="a4 (default) to a0, letter or tabloid")
    help_text = "a .pdf or .svg (default: %(default)s)"
    add_flag("--out", type=Path, default="board.pdf", metavar="FILE", help=help_text)


def _add_simulation_commands(add_command: AddCommand) -> None:
    add_flag = add_command("demo", "render a rig's photos, for the tutorial", "--out=plane_demo")
    add_flag("--out", type=Path, required=True, metavar="DIR", help="a new directory")

    example = "--config=planar_two_views_short"
    add_flag = add_command("experiment", "cross-validate the paper's distance network", example)
    help_text = (
        "a file, or planar_two_views, planar_ten_views or planar_nominal, each also with _short "
        "(default: %(default)s)"
    )
    add_flag("--config", default="planar_two_views_short", metavar="FILE", help=help_text)
    add_flag(
        "--workdir", type=Path, metavar="DIR", help="resumed if it exists (default: under runs/)"
    )
    add_photo_flag = add_flag.add_group("on your photos, instead of the simulated rig")
    add_photo_flag("--photos", type=Path, metavar="DIR", help="as POSITION/VIEW.png")
    add_photo_flag("--distances", type=Path, metavar="F.csv", help="corner_a,corner_b,distance_mm")
    launch.add_distributed_flags(add_flag.add_group("on several hosts"))


def _build_parser() -> argparse.ArgumentParser:
    parser, add_command = application.build_parser(_PROGRAM, __doc__, _EXAMPLE, commands)
    _add_board_command(add_command)
    _add_calibrate_command(add_command)
    _add_measurement_commands(add_command)
    _add_gauging_commands(add_command)
    _add_simulation_commands(add_command)
    return parser


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Returns the parsed `argv`, with any `--config.key=value` flags unparsed in `overrides`."""
    return application.parse_arguments(_build_parser(), argv, default_command="experiment")


if __name__ == "__main__":
    app.run(application.run_command, flags_parser=parse_arguments)
