"""Measures the single-object error and bias on path-traced panels of any stud shape.

    python -m benchmarks.precise.shapes PANELS...

Each directory is laid out as `studs/panels`, with more than five panels in `train`. Their first 25
studs are the labels, and the others the test set. Each stud is cropped to its own capture of
camera a, and `train` runs with default settings. Runs resume.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from diss_jax.evaluation.scoring import Scores
from diss_jax.experiments.evaluate import evaluate
from diss_jax.inference.model import load
from diss_jax.labels import read_labels
from metrology_core.console import format_markdown_table
from metrology_core.io.tables import write_table

type Stud = tuple[Path, np.ndarray]  # a capture directory, and the [2, 2] base and tip in it

_LABEL_COUNT = 25
_CROP_PX = 104  # the size of the regions in the panels' stations file
_MAX_CROP_OFFSET_PX = 8


def _read_studs(panels: Path) -> Iterator[Stud]:
    for image in read_labels(panels / "train/labels_a.json").images:
        for points_px in image.points_px:
            yield (panels / "train" / image.image_name).parent, points_px


def _write_captures(studs: list[Stud], directory: Path) -> Path:
    """Writes one cropped capture for each stud, and returns the path of their label file."""
    rng = np.random.default_rng(0)
    rows = []
    for index, (capture, points_px) in enumerate(studs):
        offset_px = rng.uniform(-_MAX_CROP_OFFSET_PX, _MAX_CROP_OFFSET_PX, 2)
        x, y = np.round(points_px.mean(axis=0) + offset_px - _CROP_PX / 2).clip(0).astype(int)
        (directory / str(index)).mkdir(parents=True, exist_ok=True)
        for path in capture.iterdir():
            frame = np.asarray(cv2.imread(path, cv2.IMREAD_UNCHANGED))
            photo = frame[y : y + _CROP_PX, x : x + _CROP_PX]
            cv2.imwrite(directory / str(index) / path.name, photo)
        for name, point_px in zip(("base", "tip"), points_px - (x, y), strict=True):
            rows.append([f"{index}/0.png", name, *point_px])
    write_table(directory / "labels.csv", ["image", "keypoint", "x", "y"], rows)
    return directory / "labels.csv"


def _format_errors(scores: Scores) -> list[str]:
    """Returns the mean errors, and each keypoint's bias towards the tip ± its standard error."""
    axes = scores.labelled_px[:, 1:] - scores.labelled_px[:, :1]
    axes /= np.linalg.norm(axes, axis=-1, keepdims=True)
    axial_errors_px = ((scores.predicted_px - scores.labelled_px) * axes).sum(axis=-1)
    return [
        f"{scores.errors_px.mean():.3f}",
        *(f"{error_px:.3f}" for error_px in scores.errors_px.mean(axis=0)),
        *(
            f"{errors.mean():+.2f} ± {errors.std() / len(errors) ** 0.5:.2f}"
            for errors in axial_errors_px.T
        ),
    ]


def _benchmark_shape(panels: Path, directory: Path) -> list[str]:
    studs = list(_read_studs(panels))
    training_labels = _write_captures(studs[:_LABEL_COUNT], directory / "train")
    test_labels = _write_captures(studs[_LABEL_COUNT:], directory / "test")
    flags = [f"--labels={training_labels}", f"--lights={panels / 'lights_a.txt'}"]
    command = [sys.executable, "-m", "diss_jax.main", "train", f"--workdir={directory / 'run'}"]
    subprocess.run(command + flags, check=True)
    evaluation = evaluate(load(directory / "run"), test_labels)
    assert evaluation.scores
    counts = len(evaluation.matches), evaluation.compute_metrics()["misses"]
    return [panels.name, *map(str, counts), *_format_errors(evaluation.scores)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("panels", type=Path, nargs="+")
    parser.add_argument("--workdir", type=Path, default="runs/shape_benchmark")
    args = parser.parse_args()
    header = ["Shape", "Studs", "Refused", "Error, px", "Base", "Tip", "Base bias", "Tip bias"]
    rows = [_benchmark_shape(panels, args.workdir / panels.name) for panels in args.panels]
    print(format_markdown_table([header, *rows]))


if __name__ == "__main__":
    main()
