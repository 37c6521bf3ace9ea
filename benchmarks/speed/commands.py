"""Times each command in a new process, on the tutorials' inputs and on ten times as many."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.speed.jobs import Result
from benchmarks.timing import measure_command
from metrology_core.images import read_image, write_image
from planar_jax.experiments.demo import write_board_photos


class Command(NamedTuple):
    """One row of the table.

    Attributes:
        size: What it usually works on.
        line: After the program's name. `{n}` is 1, and then 10; `{run}` tells repeats apart.
        is_long: Whether it is timed without a run before it to fill the caches.
        max_s: Its target duration.
    """

    size: str
    line: str
    is_long: bool = False
    max_s: float | None = None


_LIGHTS = "--lights=lights1.txt"
_MODEL = "--model=run1"
_LABELS = "--labels=studs{n}/labelled/labels.json"
_RIG = "--calibration=rig1.npz"
_BODY = "--calibration=rig1.npz --height_mm=2"
_BOARD = "--board=chessboard:9x6 --pitch_mm=10"
_HEIGHT = "--camera_height_mm=335"
_GOOD_PHOTO = "plane/good_part.png"

# In an order in which each finds its inputs.
COMMANDS = {
    "diss_jax": (
        Command("", "--help", max_s=1),
        Command("five stud types", "train --config=alpha05 --workdir=alpha05", True),
        Command("32 captures", "demo --labelled={labelled} --parts={parts} --out=studs{n}", True),
        Command("8 photos", "lights --out=lights{n}.txt ball{n}"),
        Command("20 captures", f"normals {_LIGHTS} --out=normals{{n}} studs{{n}}/labelled"),
        Command("20 captures", f"labels {_LABELS} --out=labels.html"),
        Command("20 captures", f"train {_LABELS} {_LIGHTS} --workdir=run{{n}}", True),
        Command("20 captures", f"evaluate {_MODEL} {_LABELS}"),
        Command("one map", f"predict {_MODEL} --out=points.csv maps1/0.png", max_s=4),
        Command("100 maps", f"predict {_MODEL} --out=points.csv maps{{n}}"),
        Command("100 maps", f"suggest {_MODEL} maps{{n}}"),
        Command("112 x 112", f"export {_MODEL} --size={{side}}x{{side}} --out=model.onnx"),
        Command("6 parts", "inspect --stations=stations.toml --out=studs.csv studs{n}/parts"),
    ),
    "planar_jax": (
        Command("", "--help", max_s=1),
        Command("", "demo --out=plane", True),
        Command("", f"board {_BOARD} --out=board{{run}}.pdf"),
        Command("12 photos", f"calibrate {_BOARD} {_HEIGHT} --out=rig{{n}}.npz board{{n}}"),
        Command("one pair", f"measure {_RIG} 300 250 700 500"),
        Command("10,000 pairs", f"measure {_RIG} --pairs=pairs{{n}}.csv --out=distances.csv"),
        Command(
            "one photo", f"teach {_BODY} --tolerance=0.15 --out=plan{{run}}.toml {_GOOD_PHOTO}"
        ),
        Command("20 photos", f"circles {_BODY} --out=circles.csv parts{{n}}"),
        Command("20 photos", f"gauge {_RIG} --plan=plan0.toml --out=results.csv parts{{n}}"),
        Command("90 readings", "study --tolerance=1 readings{n}.csv"),
        Command("one photo", f"check {_RIG} today{{n}}"),
        Command("one photo", f"rectify {_RIG} --out=flat{{run}}.png {_GOOD_PHOTO}"),
    ),
}


def format_title(package: str, command: Command) -> str:
    return f"`{package} {command.line.split()[0]}`" + f", {command.size}" * bool(command.size)


def _time_command(directory: Path, package: str, line: str, n: int = 1, run: int = 0) -> Result:
    line = line.format(n=n, run=run, labelled=20 * n, parts=6 * n, side=round(112 * n**0.5))
    environment = {"XDG_CACHE_HOME": str(directory / "cache")}
    return measure_command(
        package, *line.split(), directory=directory, environment=environment
    )._asdict()


def _link_files(files: Sequence[Path], directory: Path, count: int) -> None:
    directory.mkdir()
    for index in range(count):
        (directory / f"{index}.png").hardlink_to(files[index % len(files)])


def _list_photos(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.png"))


def _prepare_station_inputs(directory: Path) -> None:
    for n in (1, 10):
        _link_files(_list_photos(directory / "studs1/ball"), directory / f"ball{n}", 8 * n)
    board = "--board=chessboard:11x6 --pitch_mm=7 --plane=flat"
    cameras = "--camera=left:studs1/board/left --camera=right:studs1/board/right"
    _time_command(directory, "planar_jax", f"calibrate {board} {cameras} --out=rig.npz")
    stations = (directory / "studs1/stations.toml").read_text(encoding="utf-8")
    (directory / "stations.toml").write_text(stations.replace('"run"', '"run1"'), encoding="utf-8")


def _prepare_map_inputs(directory: Path) -> None:
    for file in _list_photos(directory / "normals10"):
        write_image(directory / "crops" / file.name, read_image(file)[80:192, 140:252])
    for n in (1, 10):
        _link_files(_list_photos(directory / "crops"), directory / f"maps{n}", 100 * n)


def _prepare_planar_inputs(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for n in (1, 10):
        _link_files(_list_photos(directory / "plane/parts"), directory / f"parts{n}", 20 * n)
        _link_files([directory / "plane/board_today.png"], directory / f"today{n}", n)
        write_board_photos(directory / f"board{n}", 12 * n, rng)
        readings = np.indices((10 * n, 3, 3)).reshape(3, -1).T
        tables = {
            "pairs": ("x1,y1,x2,y2", rng.uniform(250, 550, (10_000 * n, 4))),
            "readings": (
                "part,operator,trial,value",
                np.c_[readings, readings[:, 0] % 10 / 20 + rng.normal(10, 0.01, len(readings))],
            ),
        }
        for name, (header, rows) in tables.items():
            np.savetxt(directory / f"{name}{n}.csv", rows, "%.7g", ",", header=header, comments="")


_PREPARATION_BY_COMMAND = {
    ("diss_jax", "demo"): _prepare_station_inputs,
    ("diss_jax", "normals"): _prepare_map_inputs,
    ("planar_jax", "demo"): _prepare_planar_inputs,
}


def measure_commands(directory: Path) -> dict[str, dict[str, Result]]:
    """Returns each command's `first` and `usual` cost and, if it has a size, at `ten` times."""
    costs = {}
    for package, commands in COMMANDS.items():
        for command in commands:
            runs = {"first": _time_command(directory, package, command.line)}
            runs["usual"] = (
                runs["first"]
                if command.is_long
                else _time_command(directory, package, command.line, run=1)
            )
            if "{n}" in command.line or "{side}" in command.line:
                runs["ten"] = _time_command(directory, package, command.line, n=10, run=2)
            if prepare_inputs := _PREPARATION_BY_COMMAND.get((package, command.line.split()[0])):
                prepare_inputs(directory)
            title = format_title(package, command)
            costs[title] = runs
            print(f"{title}: {runs['usual']['seconds']:.1f} s", flush=True)
    return costs
