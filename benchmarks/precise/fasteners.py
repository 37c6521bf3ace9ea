"""Compares detection on real photos of bolts and washers with YOLO-pose.

    python -m benchmarks.precise.fasteners --data=DIR --yolo_python=.venv-yolo/bin/python

DIR holds `keypoints/fasteners`. The peer's settings are selected by short runs that are scored on
every fifth training photo. It then trains on all photos for ten minutes of two cores, and its score
threshold is the best one on those photos. Results are cached, so the benchmark resumes.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diss_jax.evaluation import matching
from diss_jax.experiments.evaluate import evaluate
from diss_jax.inference.model import load
from diss_jax.inference.multi_object import MultiObjectModel
from diss_jax.labels import LabelledImage, Labels, read_labels
from metrology_core.console import format_markdown_table
from metrology_core.io.files import read_json, write_json
from metrology_core.runtime.threads import count_available_cores

_CPU_SECONDS = 1200
_TUNING_CPU_SECONDS = 150
_FRAME_SIDE_PX = 1920
_THRESHOLDS = np.arange(0.02, 0.9, 0.02)
_CANDIDATES = {
    "yolo11n-1920": {"model": "yolo11n", "scale": 1.0, "learning_rate": 3e-3},
    "resnet18-1920": {"model": "resnet18", "scale": 1.0, "learning_rate": 3e-3, "frozen_layers": 1},
}

type Photos = dict[str, LabelledImage]  # by absolute path


def _index_photos(labels: Labels) -> Photos:
    return {str(labels.find_image_path(image).resolve()): image for image in labels.images}


def _write_job(directory: Path, training_photos: Photos, **fields: Any) -> None:
    training_images = [
        {
            "path": path,
            "classes": image.class_indices.tolist(),
            "boxes": image.boxes_px.tolist(),
            "centres": image.points_px[:, 0].tolist(),
        }
        for path, image in training_photos.items()
    ]
    write_json(directory / "job.json", {"train": training_images, **fields})


def _run_peer(python: Path, directory: Path, training_photos: Photos, **fields: Any) -> Any:
    """Returns the content of the peer's `detections.json`."""
    if not (directory / "detections.json").exists():
        _write_job(directory, training_photos, thread_count=count_available_cores(), **fields)
        subprocess.run([python, Path(__file__).with_name("yolo_peer.py"), directory], check=True)
    return read_json(directory / "detections.json")


def _score_peer(
    classes: Sequence[str], result: Any, photos: Photos, threshold: float
) -> dict[str, Any]:
    image_matches = []
    for path, image in photos.items():
        rows = np.reshape(result["detections"][path], (-1, 4))
        rows = rows[rows[:, 1] >= threshold]
        names = [classes[int(index)] for index in rows[:, 0]]
        detections = matching.InstanceSet(names, rows[:, None, 2:])
        image_matches.append(matching.match_image(classes, image, _FRAME_SIDE_PX, detections))
    return matching.compute_detection_metrics(image_matches) | {"threshold": threshold}


def _select_threshold(classes: Sequence[str], result: Any, photos: Photos) -> dict[str, Any]:
    """Returns the metrics at the threshold with the best F1."""
    candidates = (_score_peer(classes, result, photos, threshold) for threshold in _THRESHOLDS)
    return max(candidates, key=lambda metrics: metrics["f1"])


def _format_row(name: str, metrics: dict[str, Any], result: Any) -> list[str]:
    counts = [str(metrics[key]) for key in ("misses", "false_detections")]
    return [name, f"{metrics['f1']:.3f}", *counts, f"{result['frames_per_second']:.2f}"]


def _benchmark_peer(python: Path, data: Path, workdir: Path) -> list[list[str]]:
    labels = read_labels(data / "train/labels.json")
    classes = labels.classes
    photos = _index_photos(labels)
    test_photos = _index_photos(read_labels(data / "test/labels.json").reorder_classes(classes))
    validation_photos = dict(list(photos.items())[2::5])
    tuning_photos = {path: image for path, image in photos.items() if path not in validation_photos}
    rows = []
    f1_by_name = {}
    for name, settings in _CANDIDATES.items():
        result = _run_peer(
            python,
            workdir / "tuning" / name,
            tuning_photos,
            classes=classes,
            settings=settings,
            cpu_seconds=_TUNING_CPU_SECONDS,
            predict=list(validation_photos),
        )
        metrics = _select_threshold(classes, result, validation_photos)
        f1_by_name[name] = metrics["f1"]
        rows.append(_format_row(f"{name}, short run, validation photos", metrics, result))
    name = max(f1_by_name, key=f1_by_name.__getitem__)
    result = _run_peer(
        python,
        workdir / name,
        photos,
        classes=classes,
        settings=_CANDIDATES[name],
        cpu_seconds=_CPU_SECONDS,
        predict=[*photos, *test_photos],
    )
    threshold = _select_threshold(classes, result, photos)["threshold"]
    best_metrics = _select_threshold(classes, result, test_photos)
    return [
        *rows,
        _format_row(name, _score_peer(classes, result, test_photos, threshold), result),
        _format_row(f"{name}, at its best test threshold", best_metrics, result),
    ]


def _benchmark_precise(data: Path, directory: Path) -> list[str]:
    if not (directory / "metrics.json").exists():
        flags = [f"--labels={data / 'train/labels.json'}", f"--workdir={directory}"]
        subprocess.run([sys.executable, "-m", "diss_jax.main", "train", *flags], check=True)
    model = load(directory)
    assert isinstance(model, MultiObjectModel)
    evaluation = evaluate(model, data / "test/labels.json")
    durations = []
    for _, image in evaluation.labels.iterate_images():
        start_time = time.perf_counter()
        model.predict_objects(image)
        durations.append(time.perf_counter() - start_time)
    result = {"frames_per_second": 1 / statistics.median(durations)}
    return _format_row("precise", evaluation.compute_metrics(), result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--yolo_python", type=Path, help="a Python interpreter with ultralytics")
    parser.add_argument("--peer_only", action="store_true")
    parser.add_argument("--workdir", type=Path, default="runs/fastener_benchmark")
    args = parser.parse_args()
    data = args.data / "keypoints/fasteners"
    rows = [["Model", "F1", "Misses", "False detections", "Frames a second"]]
    if args.yolo_python:
        rows += _benchmark_peer(args.yolo_python, data, args.workdir)
    if not args.peer_only:
        rows.append(_benchmark_precise(data, args.workdir / "precise"))
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
