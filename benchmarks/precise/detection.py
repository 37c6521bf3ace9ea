"""Measures multi-object models: on panels of studs, with unlabelled photos, and by object count.

    python -m benchmarks.precise.detection --data=DIR

DIR holds `studs/panels` and `keypoints/fasteners`. Finished runs are reused.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from diss_jax.experiments.evaluate import evaluate
from diss_jax.inference.model import MultiObjectModel, load
from diss_jax.photometry.captures import photos_in
from metrology_core.console import format_markdown_table

_LABELLED_PHOTO_COUNT = 3
_MAX_MATCH_DISTANCE_PX = 5.0
_FRAME_SHAPE = (1080, 1920, 3)
_CELL_PX = 96

type Table = list[list[str]]


def _train_model(workdir: Path, flags: Sequence[str]) -> MultiObjectModel:
    if not (workdir / "metrics.json").exists():
        command = [sys.executable, "-m", "diss_jax.main", "train", f"--workdir={workdir}", *flags]
        subprocess.run(command, check=False)  # a poor held-out score exits with 1
    model = load(workdir)
    assert isinstance(model, MultiObjectModel)
    return model


def _read_normal_map(model: MultiObjectModel, directory: Path) -> np.ndarray:
    assert model.stereo
    return model.stereo.read(photos_in(directory))[0].image


def _score_panels(model: MultiObjectModel, data: Path) -> Table:
    """Returns the counts and errors on camera `a`'s parts, without regions."""
    rows = list(csv.DictReader((data / "truth.csv").read_text().splitlines()))
    rows = [row for row in rows if row["defect"] != "missing"]
    errors_px = []
    detection_count = 0
    for directory in sorted((data / "parts").iterdir()):
        objects = model.predict_objects(_read_normal_map(model, directory / "a")).objects
        detection_count += len(objects)
        for row in (row for row in rows if row["part"] == directory.name):
            true_px = [
                [float(row[f"{name}_{axis}_a"]) for axis in "xy"] for name in model.keypoints
            ]
            distances_px = [np.linalg.norm(item.points_px - true_px, axis=1) for item in objects]
            errors_px += [item for item in distances_px if item.mean() < _MAX_MATCH_DISTANCE_PX][:1]
    counts = [len(rows), len(errors_px), detection_count - len(errors_px)]
    means_px = [np.mean(errors_px), *np.mean(errors_px, axis=0)]
    return [
        ["Studs", "Found", "Invented", "Mean error, px", *model.keypoints],
        [*map(str, counts), *(f"{mean_px:.3f}" for mean_px in means_px)],
    ]


def _time_object_counts(model: MultiObjectModel, data: Path) -> Table:
    """Returns the time of a 1920 x 1080 frame that holds copies of one stud."""
    normal_map = _read_normal_map(model, data / "parts/00/a")
    x, y = model.predict_objects(normal_map).objects[0].centre_px.astype(int) - _CELL_PX // 2
    stud = np.pad(normal_map, [(_CELL_PX,) * 2] * 2 + [(0, 0)], "edge")[
        y + _CELL_PX :, x + _CELL_PX :
    ]
    table = [["Studs", "Found", "Time, ms"]]
    for count in (1, 10, 50, 200):
        frame = np.full(_FRAME_SHAPE, np.median(normal_map, axis=(0, 1)), normal_map.dtype)
        for row, column in (divmod(index, _FRAME_SHAPE[1] // _CELL_PX) for index in range(count)):
            cell = frame[row * _CELL_PX :, column * _CELL_PX :][:_CELL_PX, :_CELL_PX]
            cell[:] = stud[:_CELL_PX, :_CELL_PX]
        durations = []
        for _ in range(5):
            start_time = time.perf_counter()
            found_count = len(model.predict_objects(frame).objects)
            durations.append(time.perf_counter() - start_time)
        table.append([str(count), str(found_count), f"{1e3 * statistics.median(durations):.0f}"])
    return table


def _compare_unlabelled(data: Path, workdir: Path, seed_count: int, steps: int | None) -> Table:
    """Returns the misses plus false detections on the test photos."""
    unlabelled_paths = sorted((data / "train").glob("*.jpg"))[_LABELLED_PHOTO_COUNT:]
    flags_by_name = {
        "alone": [],
        "unlabelled": [f"--unlabelled={path}" for path in unlabelled_paths],
    }
    shared_flags = [
        f"--labels={data / 'train/labels.json'}",
        f"--max_labels={_LABELLED_PHOTO_COUNT}",
    ]
    shared_flags += [f"--config.precise.steps={steps}"] if steps else []
    table = [["Seed", "Errors, labelled photos alone", "With the unlabelled ones"]]
    for seed in range(seed_count):
        row = [str(seed)]
        for name, flags in flags_by_name.items():
            all_flags = [*shared_flags, *flags, f"--config.seed={seed}"]
            model = _train_model(workdir / f"{name}{seed}", all_flags)
            metrics = evaluate(model, data / "test/labels.json").compute_metrics()
            row.append(str(metrics["misses"] + metrics["false_detections"]))
        table.append(row)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, default="runs/detection_benchmark")
    parser.add_argument("--seeds", type=int, default=3, help="of the runs on fasteners")
    parser.add_argument("--steps", type=int, help="precise.steps of the runs on fasteners")
    args = parser.parse_args()
    panels = args.data / "studs/panels"
    flags = [f"--labels={panels / 'train/labels_a.json'}", f"--lights={panels / 'lights_a.txt'}"]
    model = _train_model(args.workdir / "panels", flags)
    print(format_markdown_table(_score_panels(model, panels)), end="\n\n")
    print(format_markdown_table(_time_object_counts(model, panels)), end="\n\n")
    fasteners = args.data / "keypoints/fasteners"
    print(
        format_markdown_table(_compare_unlabelled(fasteners, args.workdir, args.seeds, args.steps))
    )


if __name__ == "__main__":
    main()
