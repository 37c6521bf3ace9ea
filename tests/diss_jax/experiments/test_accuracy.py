"""The published config at full size, on data that our renderer did not make."""

import json

import pytest

from tests.helpers import SHARED_DATA_DIRECTORY, run_command

pytestmark = [pytest.mark.shared_data, pytest.mark.release]


def train_diss(workdir, data_directory, **files):
    flags = [f"--{flag}={data_directory / name}" for flag, name in files.items()]
    assert run_command("train", "--config=alpha05", f"--workdir={workdir}", *flags) == 0
    return json.loads((workdir / "metrics.json").read_text())


@pytest.mark.slow
def test_path_traced_studs_within_6_px(tmp_path):
    metrics = train_diss(
        tmp_path,
        SHARED_DATA_DIRECTORY / "studs/threaded",
        labels="train/labels.json",
        test_labels="test/labels.json",
        photos="train/photos",
        unlabelled="unlabelled",
    )
    assert metrics["adversary"] and metrics["mean_error_px"] <= 6
    assert metrics["pretext"]["puzzle_accuracy"]["normals"] >= 0.6


@pytest.mark.slow
def test_real_photos_within_half_the_error_of_the_mean_position(tmp_path):
    directory = SHARED_DATA_DIRECTORY / "keypoints/dlc-openfield"
    video = "videos/m3v1mp4.mp4"
    output_path = tmp_path / "predictions.csv"
    metrics = train_diss(
        tmp_path, directory, labels="train.csv", test_labels="test.csv", unlabelled=video
    )
    assert metrics["mean_error_px"] <= metrics["mean_position_error_px"] / 2
    run_command("predict", f"--model={tmp_path}", f"--out={output_path}", directory / video)
    assert len(output_path.read_text().splitlines()) == 1 + 2330 * 4
