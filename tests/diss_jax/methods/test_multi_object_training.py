"""Training on labels with several objects an image."""

import json

import numpy as np
import pytest

from diss_jax import configs
from diss_jax.datasets.files import Files
from diss_jax.datasets.scenes import IGNORED_CLASS, SceneDataset
from diss_jax.experiments.loading import load_file_dataset
from diss_jax.methods.precise.detection import class_crops, detector_training
from diss_jax.methods.precise.detection.teacher import merge_views
from diss_jax.models.precise.detector import Detections
from metrology_core.errors import ExitCode, InputError
from tests.diss_jax.multi_object_scenes import write_scenes
from tests.helpers import run_command

CONFIG = configs.parse_config(configs.get_config(), {"runtime.loader": "memory"})


def build_view(*rows):
    """Returns the candidates of rows of score, class index and x."""
    scores, class_indices, x = np.transpose(rows)
    centres_px = np.column_stack([x, 0 * x])
    return Detections(
        scores, class_indices.astype(int), centres_px, 0 * x + 20, centres_px[:, None]
    )


def test_only_classes_of_varied_size_are_size_normalised(tmp_path):
    labels_path = write_scenes(tmp_path, dict.fromkeys(range(6), (0, 0, 1, 1, 1)) | {6: ()})
    dataset = load_file_dataset(CONFIG, Files(labels_path))
    assert isinstance(dataset, SceneDataset)
    assert [len(objects.scores) for objects in dataset.objects] == [5] * 6 + [0]
    peg, ring = (class_crops.measure_class(CONFIG, dataset, index).rule for index in range(2))
    assert (peg.keypoint_indices, peg.step_px, peg.reference_size_px) == ((0, 1), 1, 0)
    np.testing.assert_allclose(ring.compute_steps_px(np.array([24, 96])), [0.5, 2])
    assert detector_training.build_network(CONFIG, dataset).level == 0


def test_class_with_one_object_is_refused(tmp_path):
    labels_path = write_scenes(tmp_path, {0: (0, 1), 1: (1, 1)})
    with pytest.raises(InputError, match="1 objects of the class peg"):
        load_file_dataset(CONFIG, Files(labels_path))


def test_training_image_among_test_labels_is_refused(tmp_path):
    labels_path = write_scenes(tmp_path / "train", {0: (0, 1), 1: (0, 1)})
    test_labels_path = write_scenes(tmp_path / "test", {2: (0, 1), 1: (0, 1)})
    with pytest.raises(InputError, match=r"1\.png is also a training image"):
        load_file_dataset(CONFIG, Files(labels_path, test_labels_path))


def test_background_images_become_negative_examples_of_single_object_model(tmp_path):
    labels_path = write_scenes(tmp_path, dict.fromkeys(range(3), (0,)) | {3: ()})
    dataset = load_file_dataset(CONFIG, Files(labels_path, object_name="peg"))
    negative = dataset.splits["negative"]
    assert set(negative.names) == {"3.png"} and (negative.input_points_px < -500).all()


def test_merged_views_average_scores_and_ignore_disputed_classes():
    views = [
        build_view((0.9, 0, 0), (0.8, 1, 50), (0.6, 0, 100)),
        build_view((0.7, 0, 2), (0.8, 0, 51)),
    ]
    merged = merge_views(views, min_radius_px=4)
    np.testing.assert_allclose(merged.scores, [0.8, 0.8, 0.3])
    assert merged.class_indices.tolist() == [0, IGNORED_CLASS, 0]


@pytest.mark.slow
def test_training_finds_rings_of_any_size_and_pseudo_labels_them(tmp_path):
    labels_path = write_scenes(tmp_path / "train", dict.fromkeys(range(4), (1,) * 5) | {4: ()})
    test_labels_path = write_scenes(tmp_path / "test", dict.fromkeys(range(10, 13), (1,) * 4))
    write_scenes(tmp_path / "unlabelled", dict.fromkeys(range(20, 22), (1,) * 4))
    exit_code = run_command(
        "train",
        f"--labels={labels_path}",
        f"--test_labels={test_labels_path}",
        f"--unlabelled={tmp_path / 'unlabelled'}",
        f"--workdir={tmp_path / 'run'}",
        "--object=ring",
        "--config.precise.steps=160",
        "--config.precise.rounds=1",
        "--config.precise.batch_size=8",
        "--config.precise.widths=(12,12)",
        "--config.precise.depth=1",
        "--config.runtime.loader=memory",
    )
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert exit_code == ExitCode.SUCCESS
    assert metrics["f1"] > 0.9 and metrics["mean_error_px"] < 1.5
    assert 6 <= metrics["pseudo_labelled_objects"] <= 8
