"""Compares the precise method's errors and training times with those of sleap-nn.

    python -m benchmarks.precise.accuracy --data=DIR --sleap_python=.venv-sleap/bin/python

DIR holds `studs/threaded`, `keypoints/dlc-openfield` and `keypoints/lp-mirror-mouse`. Each run is
the `train` command with default settings and no test labels, timed including start-up.
Results are cached, so the benchmark resumes.
"""

import argparse
import dataclasses
import functools
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.precise.uncertainty import evaluate_uncertainty, render_invalid_images
from diss_jax import configs
from diss_jax.datasets.files import read_labelled_frames
from diss_jax.evaluation.prediction import preprocess_frames, score_network
from diss_jax.experiments.evaluate import evaluate
from diss_jax.inference.model import Model, load
from diss_jax.labels import read_labels
from metrology_core.console import format_markdown_table
from metrology_core.images import read_image
from metrology_core.io.directories import find_media
from metrology_core.io.files import read_json, write_json

type Result = dict[str, float]

_SEEDS = range(3)
_LABEL_NOISE_PX = 1.0
# sleap-nn's settings, tuned on the first two data sets. The third reuses those of the second, with
# a small rotation range.
_SLEAP_STUD = {"scale": 1.0, "init": "default", "sigma": 1.5, "lr": 1e-3, "warmup_lr": 3e-4}
_SLEAP_MOUSE = {"scale": 0.5, "init": "xavier", "sigma": 2.5, "lr": 5e-4, "warmup_lr": 1e-4}
_SLEAP_SETTINGS = {
    "studs": _SLEAP_STUD | {"rotation_deg": 15.0, "epoch_steps": 200, "epochs": 35},
    "dlc-openfield": _SLEAP_MOUSE | {"rotation_deg": 180.0, "epoch_steps": 100, "epochs": 34},
    "lp-mirror-mouse": _SLEAP_MOUSE | {"rotation_deg": 15.0, "epoch_steps": 100, "epochs": 60},
}

_get_invalid_images = functools.cache(render_invalid_images)


@dataclasses.dataclass(frozen=True)
class DatasetPaths:
    """A data set's two label files, and its directory of unlabelled images or videos."""

    train: Path
    test: Path
    unlabelled: Path

    @classmethod
    def from_name(cls, root: Path, name: str) -> Self:
        if name == "studs":
            directory = root / "studs/threaded"
            return cls(
                directory / "train/labels.json",
                directory / "test/labels.json",
                directory / "unlabelled",
            )
        directory = root / "keypoints" / name
        return cls(directory / "train.csv", directory / "test.csv", directory / "videos")


def _time_training(directory: Path, flags: list[str]) -> float:
    """Runs `train` unless `directory` holds its timing, and returns its duration in seconds."""
    timing_path = directory / "seconds.json"
    if not timing_path.exists():
        command = [sys.executable, "-m", "diss_jax.main", "train", f"--workdir={directory / 'run'}"]
        start_time = time.monotonic()
        subprocess.run(command + flags, check=True)
        write_json(timing_path, {"seconds": time.monotonic() - start_time})
    return read_json(timing_path)["seconds"]


def _measure_photo_error_px(model: Model, labels_path: Path) -> float:
    """Returns the mean error on the single photos of the labelled normal maps."""
    frames = [
        frame._replace(image=read_image(path))
        for frame in read_labelled_frames(read_labels(labels_path), "normals")
        if (photo_directory := labels_path.parent / "photos" / Path(frame.name).stem).is_dir()
        for path in find_media(photo_directory)
    ]
    split = preprocess_frames(model, frames, "photos")
    scores = score_network(model.network, model.params, model.keypoints, split, "photos")
    return scores.compute_metrics()["mean_error_px"]


def _benchmark_files(paths: DatasetPaths, flags: list[str], directory: Path) -> Result:
    result = {"seconds": _time_training(directory, flags)}
    model = load(directory / "run")
    assert isinstance(model, Model)
    result["mean_error_px"] = evaluate(model, paths.test).compute_metrics()["mean_error_px"]
    result["estimated_px"] = read_json(directory / "run/metrics.json")["mean_error_px"]
    test_frames = list(read_labelled_frames(read_labels(paths.test), model.input_kind))
    if model.input_kind == "photos":
        return result | evaluate_uncertainty(model, test_frames, {})
    result["photo_error_px"] = _measure_photo_error_px(model, paths.test)
    return result | evaluate_uncertainty(model, test_frames, _get_invalid_images())


def _benchmark_noisy_labels(paths: DatasetPaths, flags: list[str], directory: Path) -> Result:
    """Returns the result of training on labels with Gaussian noise in x and y."""
    coco = read_json(paths.train)
    rng = np.random.default_rng(0)
    for image in coco["images"]:
        image["file_name"] = str(paths.train.parent.resolve() / image["file_name"])
    for annotation in coco["annotations"]:
        points = np.reshape(annotation["keypoints"], (-1, 3))
        points[:, :2] += rng.normal(0, _LABEL_NOISE_PX, (len(points), 2))
        annotation["keypoints"] = points.ravel().tolist()
    write_json(directory / "labels.json", coco)
    return _benchmark_files(paths, [f"--labels={directory / 'labels.json'}", *flags], directory)


def _benchmark_rendered_studs(stud_type: str, directory: Path) -> Result:
    seconds = _time_training(directory, ["--config=precise", f"--config.studs.types={stud_type}"])
    return {
        "seconds": seconds,
        "mean_error_px": read_json(directory / "run/metrics.json")["mean_error_px"],
    }


def _benchmark_sleap(python: Path, name: str, paths: DatasetPaths, directory: Path) -> Result:
    job: dict[str, Any] = {"settings": _SLEAP_SETTINGS[name]}
    for split_name, path in (("train", paths.train), ("test", paths.test)):
        labels = read_labels(path)
        job["keypoints"] = labels.keypoints
        job[split_name] = {
            "images": [str(labels.find_image_path(label)) for label in labels.instances],
            "points": [label.points_px.tolist() for label in labels.instances],
        }
    directory.mkdir(parents=True, exist_ok=True)
    # `json.dumps` keeps the NaN of missing points.
    (directory / "job.json").write_text(json.dumps(job), encoding="utf-8")
    subprocess.run([python, Path(__file__).with_name("sleap_peer.py"), directory], check=True)
    return read_json(directory / "result.json")


def _define_runs(root: Path, sleap_python: Path | None) -> dict[str, Callable[[Path], Result]]:
    """Returns each run by its directory, `ROW/VARIANT`. A table row averages its variants."""
    studs = DatasetPaths.from_name(root, "studs")
    photos_flag = f"--photos={studs.train.parent / 'photos'}"
    unlabelled_flag = f"--unlabelled={studs.unlabelled}"
    label_flags = [f"--labels={studs.train}", photos_flag]
    mesh_flags = [
        f"--mesh={studs.unlabelled.parent / 'stud.stl'}",
        "--mesh_points=base:0,0,0/tip:0,0,16",
        "--mm_per_px=0.25",
        "--view_tilt_deg=30",
    ]
    flags_by_row = {
        "25-labels": [*label_flags, unlabelled_flag],
        "25-labels-fast": [*label_flags, unlabelled_flag, "--config=fast"],
        "5-labels": [*label_flags, "--max_labels=5", unlabelled_flag],
        "5-labels-alone": [*label_flags, "--max_labels=5"],
        "mesh": [*mesh_flags, unlabelled_flag],
    }
    runs: dict[str, Callable[[Path], Result]] = {}
    for seed in _SEEDS:
        for row, row_flags in flags_by_row.items():
            flags = [*row_flags, f"--config.seed={seed}"]
            runs[f"{row}/{seed}"] = functools.partial(_benchmark_files, studs, flags)
    flags = [photos_flag, unlabelled_flag]
    runs["25-clicked/0"] = functools.partial(_benchmark_noisy_labels, studs, flags)
    for stud_type in configs.STUD_TYPES:
        runs[f"type-{stud_type}/0"] = functools.partial(_benchmark_rendered_studs, stud_type)
    for name in _SLEAP_SETTINGS:
        paths = DatasetPaths.from_name(root, name)
        if name != "studs":
            flags = [f"--labels={paths.train}", f"--unlabelled={paths.unlabelled}"]
            runs[f"{name}/0"] = functools.partial(_benchmark_files, paths, flags)
        if sleap_python:
            runs[f"sleap-{name}/0"] = functools.partial(_benchmark_sleap, sleap_python, name, paths)
    return runs


def _format_cell(results: list[Result], key: str) -> str:
    """Returns the mean and standard deviation of `key`, over the results that have it."""
    values = [result[key] for result in results if key in result]
    deviation = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.4g}{deviation}" if values else ""


def _build_table(workdir: Path) -> list[list[str]]:
    results_by_row: dict[str, list[Result]] = {}
    for path in sorted(workdir.glob("*/*/result.json")):
        results_by_row.setdefault(path.parts[-3], []).append(read_json(path))
    keys = list(dict.fromkeys(key for results in results_by_row.values() for key in results[0]))
    rows = [
        [row, *(_format_cell(results, key) for key in keys)]
        for row, results in results_by_row.items()
    ]
    return [["run", *keys], *rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sleap_python", type=Path, help="a Python interpreter with sleap-nn")
    parser.add_argument("--only", default="", help="a regular expression that selects runs")
    parser.add_argument("--workdir", type=Path, default="runs/precise_benchmark")
    args = parser.parse_args()
    for name, run_benchmark in _define_runs(args.data, args.sleap_python).items():
        result_path = args.workdir / name / "result.json"
        if re.search(args.only, name) and not result_path.exists():
            write_json(result_path, run_benchmark(result_path.parent))
    print(format_markdown_table(_build_table(args.workdir)))


if __name__ == "__main__":
    main()
