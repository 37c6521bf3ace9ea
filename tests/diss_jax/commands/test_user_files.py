"""Runs `train`, `predict` and `evaluate` on blob images of mixed sizes and formats."""

import csv
import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from diss_jax.inference.model import load
from diss_jax.labels import read_labels
from metrology_core.errors import InputError
from tests.helpers import (
    build_coco_labels,
    build_tiny_flags,
    check_onnx_predictions,
    render_blob,
    run_command,
    save_image,
    save_json,
    save_video,
)

KEYPOINTS = ("spot", "<b>=left", "below")
CONFIG_OVERRIDES = {
    "regression.epochs": 40,
    "regression.batch_size": 8,
    "regression.learning_rate": 0.003,
    "regression.weight_decay": 1.0,
}


def write_labelled_images(directory, split, image_count, seed):
    """Writes images of mixed sizes, bit depths and channel counts; returns the label file's path.

    The last keypoint is unlabelled in every third image.
    """
    rng = np.random.default_rng(seed)
    entries = []
    for index in range(image_count):
        size = rng.integers(15, 50) * np.array([4, 3])
        centre = rng.uniform(0.25, 0.75, 2) * size
        grey = render_blob(*size, centre)
        pixels = np.dstack([grey] * 3) if index % 2 else grey
        pixels = (pixels * 4095).astype(np.uint16) if index % 3 else (pixels * 255).astype(np.uint8)
        save_image(directory / split / f"{index}.png", pixels)
        points = centre + 0.5 + size * [(0, 0), (-0.1, 0), (0, 0.1)]
        visibility = (2, 2, index % 3)
        coco_keypoints = np.c_[points, visibility].ravel().tolist()
        entries.append((f"{split}/{index}.png", *size.tolist(), coco_keypoints))
    return save_json(directory / f"{split}.json", build_coco_labels(entries, KEYPOINTS))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with `train.json`, `test.json`, `video.avi` and the work directory `run`."""
    directory = tmp_path_factory.mktemp("스터드 é")
    frames = [(255 * render_blob(96, 72, (30 + index, 36))).astype(np.uint8) for index in range(35)]
    flags = [
        f"--labels={write_labelled_images(directory, 'train', 32, seed=0)}",
        f"--test_labels={write_labelled_images(directory, 'test', 9, seed=1)}",
        f"--unlabelled={save_video(directory / 'video.avi', frames)}",
        f"--workdir={directory / 'run'}",
    ]
    assert run_command("train", *flags, *build_tiny_flags(CONFIG_OVERRIDES)) == 0
    return directory


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def run_predict(project, output_path, *paths):
    """Returns the exit code and the CSV rows."""
    exit_code = run_command("predict", f"--model={project / 'run'}", f"--out={output_path}", *paths)
    return exit_code, list(csv.DictReader(output_path.read_text("utf-8-sig").splitlines()))


@pytest.mark.slow
def test_training_on_photos_beats_baseline_and_writes_report(project):
    metrics = read_json(project / "run/metrics.json")
    assert metrics["mean_error_px"] < metrics["mean_position_error_px"] / 2
    assert metrics["scored_points"] == 24
    assert (metrics["input_kind"], metrics["adversary"]) == ("photos", False)
    html = (project / "run/report.html").read_text(encoding="utf-8")
    assert "Worst cases" in html and "&lt;b&gt;=left" in html and "<b>" not in html
    assert html.count("src=") == html.count('src="data:image/') > 10


@pytest.mark.slow
def test_predict_and_evaluate_reproduce_training_metrics(project, tmp_path):
    expected_error_px = read_json(project / "run/metrics.json")["mean_error_px"]
    flags = [f"--model={project / 'run'}", f"--labels={project / 'test.json'}", f"--out={tmp_path}"]
    assert run_command("evaluate", *flags) == 0
    evaluation = read_json(tmp_path / "evaluation.json")
    assert evaluation["mean_error_px"] == pytest.approx(expected_error_px)

    exit_code, rows = run_predict(project, tmp_path / "p.csv", project / "test")
    assert exit_code == 0
    assert list(rows[0]) == ["image", "keypoint", "x", "y", "sigma_px", "status"]
    annotations = read_json(project / "test.json")["annotations"]
    labels = np.reshape([annotation["keypoints"] for annotation in annotations], (-1, 3))
    is_labelled = labels[:, 2] > 0
    predictions = np.array([[row["x"], row["y"], row["sigma_px"]] for row in rows], float)
    offsets_px = (predictions[:, :2] + 0.5 - labels[:, :2])[is_labelled]
    sigmas_px = predictions[is_labelled, 2:]
    assert np.linalg.norm(offsets_px, axis=-1).mean() == pytest.approx(expected_error_px, abs=1e-3)
    assert np.mean((offsets_px / sigmas_px) ** 2) == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_evaluate_keeps_renamed_training_images_out_of_the_headline(project, tmp_path, capsys):
    flags = [f"--model={project / 'run'}", f"--out={tmp_path / 'out'}"]
    rows = [["image", "keypoint", "x", "y"]]
    for split in ("train", "test"):
        labels = read_labels(project / f"{split}.json")
        for index, (label, image) in enumerate(labels.iterate_images()):
            save_image(tmp_path / f"{split[1]}{index}.tif", image)
            points = zip(KEYPOINTS, label.points_px[0], strict=True)
            rows += [[f"{split[1]}{index}.tif", name, *xy] for name, xy in points if xy[0] >= 0]
    (tmp_path / "all.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    assert run_command("evaluate", *flags, f"--labels={tmp_path / 'all.csv'}") == 0
    metrics = read_json(tmp_path / "out/evaluation.json")
    expected_error_px = read_json(project / "run/metrics.json")["mean_error_px"]
    assert metrics["mean_error_px"] == pytest.approx(expected_error_px)
    assert (metrics["scored_images"], metrics["training_images"]["scored_images"]) == (9, 32)
    assert metrics["labels"] == 9 and metrics["misses"] == metrics["false_detections"] < 4
    assert "Left out 32 training images" in capsys.readouterr().out

    assert run_command("evaluate", *flags, f"--labels={project / 'train.json'}") == 1
    assert "mean_error_px" not in read_json(tmp_path / "out/evaluation.json")


@pytest.mark.slow
def test_video_gives_one_row_per_frame_and_keypoint(project, tmp_path):
    exit_code, rows = run_predict(project, tmp_path / "p.csv", project / "video.avi")
    assert exit_code == 0 and len(rows) == 35 * 3 and rows[-1]["image"].endswith("video.avi#34")
    assert float(rows[-3]["x"]) - float(rows[0]["x"]) == pytest.approx(34, abs=10)


@pytest.mark.slow
def test_invalid_images_get_a_status_and_no_coordinates(project, tmp_path):
    (tmp_path / "a.png").write_text("no image")
    save_image(tmp_path / "b.png", np.zeros((30, 40), np.uint8))
    normal_map = np.dstack(np.broadcast_arrays(np.arange(110, 150), np.full((30, 1), 128), 255))
    save_image(tmp_path / "c.png", normal_map.astype(np.uint8))
    exit_code, rows = run_predict(project, tmp_path / "p.csv", tmp_path, project / "test/0.png")
    assert exit_code == 1
    assert [row["status"] for row in rows[::3]] == ["unreadable", "blank", "expected_photos", "ok"]
    assert [bool(row["x"]) for row in rows[::3]] == [False, False, False, True]


@pytest.mark.slow
def test_predict_does_not_overwrite_an_unrelated_file(project, tmp_path):
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("scorer,me,me\n")
    flags = [f"--model={project / 'run'}", f"--out={labels_path}"]
    assert run_command("predict", *flags, project / "test") == 2
    assert labels_path.read_text() == "scorer,me,me\n"


@pytest.mark.slow
def test_prediction_is_independent_of_channel_count_and_bit_depth(project):
    model = load(project / "run")
    grey = (255 * render_blob(80, 60, (40, 30))).astype(np.uint8)
    for image in (np.dstack([grey] * 3), np.dstack([grey] * 4), grey.astype(np.uint16) * 257):
        np.testing.assert_allclose(model.predict(image).points_px, model.predict(grey).points_px)
    failed_model = dataclasses.replace(model, beats_baseline=False)
    assert failed_model.predict(grey).status[0] == "model_not_learned"
    with pytest.raises(InputError, match="float64"):
        model.predict(grey / 255)


@pytest.mark.slow
def test_truncated_or_newer_model_file_is_rejected(project, tmp_path):
    path = tmp_path / "model.npz"
    path.write_bytes((project / "run/model.npz").read_bytes()[:500])
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path)
    np.savez(path, about=json.dumps({"format": "diss_jax model", "format_version": 99}))
    with pytest.raises(InputError, match="format 99"):
        load(tmp_path)


@pytest.mark.slow
def test_predict_does_not_import_tensorflow(project, tmp_path):
    python = [sys.executable, "-X", "importtime", "-m", "diss_jax.main"]
    flags = [f"--model={project / 'run'}", f"--out={tmp_path / 'p.csv'}"]
    command = [*python, "predict", *flags, project / "test"]
    import_log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    modules = {line.split("|")[-1].strip() for line in import_log.splitlines()}
    assert "jax" in modules and "tensorflow" not in modules


@pytest.mark.slow
def test_error_comes_from_held_out_labels_without_test_labels(project, tmp_path, capsys):
    flags = [f"--labels={project / 'train.json'}", "--max_labels=10", f"--workdir={tmp_path}"]
    assert run_command("train", *flags, *build_tiny_flags({"regression.learning_rate": 0.0})) == 1
    metrics = read_json(tmp_path / "metrics.json")
    assert set(metrics["worst"]) == {f"train/{index}.png" for index in range(4, 10)}
    assert metrics["mean_error_px"] == pytest.approx(metrics["mean_position_error_px"])
    messages = capsys.readouterr().err
    assert "no pretext" in messages and "learned nothing" in messages


@pytest.mark.slow
def test_workdir_trained_on_different_files_is_rejected(project, capsys):
    flags = [f"--labels={project / 'test.json'}", f"--workdir={project / 'run'}"]
    assert run_command("train", *flags, *build_tiny_flags(CONFIG_OVERRIDES)) == 2
    assert "holds a different run: files was" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("size", [(50, 41), (203, 150)])
def test_onnx_export_of_diss_network_includes_letterboxing(project, size):
    image = np.uint8(255 * render_blob(*size, np.multiply(size, 0.45)))
    assert check_onnx_predictions(load(project / "run"), [image]) == {"ok"}
