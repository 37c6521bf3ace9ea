"""Prediction of every object in a frame, with the stored model of pegs and rings."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from diss_jax.geometry import Region
from diss_jax.inference.export import export
from diss_jax.inference.model import load
from diss_jax.inference.suggest import suggest
from diss_jax.labels import read_labels
from diss_jax.models.precise.detector import Detections, find_duplicates
from diss_jax.models.precise.pyramid import Pyramid, build_levels
from metrology_core.errors import ExitCode
from tests.diss_jax.multi_object_scenes import CLASSES, FRAME_SIZE, KEYPOINTS, render_scene
from tests.helpers import run_command, save_image

MODEL_PATH = Path(__file__).parents[2] / "stored/diss/model-2/multi_object.npz"
CLASS_INDICES = (0, 1, 0, 1, 1)


@pytest.fixture(scope="module")
def model():
    return load(MODEL_PATH)


@pytest.fixture
def image_directory(tmp_path):
    save_image(tmp_path / "images/full.png", render_scene(100, CLASS_INDICES)[0])
    save_image(tmp_path / "images/empty.png", render_scene(101, ())[0])
    return tmp_path / "images"


def run_predict(output_path, *arguments):
    return run_command("predict", f"--model={MODEL_PATH}", f"--out={output_path}", *arguments)


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("step_px", [0.5, 1.0, 2.7, 9.0])
def test_pyramid_crop_samples_stated_positions_at_any_step(step_px):
    y, x = np.indices((301, 400))
    image = np.dstack([100 * x, 100 * y, 0 * x]).astype(np.uint16)
    pyramid = Pyramid.from_levels(build_levels(image, 3), range(4), gain=1)
    crop, origin_px = pyramid.sample_crop(np.array([200.3, 150.6]), step_px, 16, range(4))
    expected_px = origin_px + step_px * np.indices((16, 16)).T
    np.testing.assert_allclose(crop[..., :2] / 100, expected_px, atol=0.01)


def test_duplicates_exclude_small_object_of_other_class_on_large_one():
    candidates = Detections(
        scores=np.array([0.9, 0.6, 0.7, 0.8]),
        class_indices=np.array([0, 0, 1, 0]),
        centres_px=np.array([[0.0, 0], [25, 0], [0, 20], [150, 0]]),
        sizes_px=np.array([200.0, 100, 20, 200]),
        points_px=None,
    )
    assert find_duplicates(candidates).tolist() == [False, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 104))
def test_every_object_is_found_with_its_class_and_keypoints(model, seed):
    image, label = render_scene(seed, CLASS_INDICES)
    objects = model.predict_objects(image).objects
    scores = [detected.score for detected in objects]
    assert len(objects) == len(CLASS_INDICES) and scores == sorted(scores, reverse=True)
    for class_index, points_px in zip(label.class_indices, label.points_px, strict=True):
        expected_px = points_px[model.class_keypoint_mask[class_index]]
        detected = min(
            objects, key=lambda item: np.linalg.norm(item.centre_px - expected_px.mean(0))
        )
        assert detected.class_name == CLASSES[class_index]
        np.testing.assert_allclose(
            detected.points_px, expected_px, atol=1.0 if class_index else 0.3
        )


@pytest.mark.slow
def test_single_object_interface_reports_object_count(model):
    image, label = render_scene(100, CLASS_INDICES)
    assert set(model.predict(image).status) == {"several_objects"}
    assert set(model.predict(render_scene(101, ())[0]).status) == {"no_object"}
    assert set(model.predict(np.full_like(image, 90)).status) == {"blank"}
    image, label = render_scene(102, (0,))
    shifted = np.pad(image, [(7, 0), (20, 0)])
    prediction = model.predict(shifted, Region("all", 20, 7, *FRAME_SIZE))
    assert prediction.status == ("ok", "ok", "not_seen")
    np.testing.assert_allclose(prediction.points_px, label.points_px[0] + (20, 7), atol=0.3)


@pytest.mark.slow
def test_table_has_object_columns_and_overlays(image_directory, tmp_path):
    (image_directory / "damaged.png").write_bytes(b"not an image")
    assert run_predict(tmp_path / "points.csv", image_directory) == ExitCode.NEEDS_REVIEW
    rows = read_rows(tmp_path / "points.csv")
    assert list(rows[0])[-3:] == ["instance", "class", "score"]
    statuses = {Path(row["image"]).stem: row["status"] for row in rows}
    assert statuses == {"damaged": "unreadable", "empty": "no_object", "full": "ok"}
    class_by_instance = {row["instance"]: row["class"] for row in rows if row["instance"]}
    assert sorted(class_by_instance) == list("12345")
    assert sorted(class_by_instance.values()) == ["peg", "peg", "ring", "ring", "ring"]
    overlay_names = sorted(path.name for path in (tmp_path / "points-overlays").iterdir())
    assert overlay_names == ["empty.png.jpg", "full.png.jpg"]


@pytest.mark.slow
def test_region_holds_one_object(image_directory, tmp_path):
    run_predict(tmp_path / "points.csv", "--region=all:0,0,190,128", image_directory / "full.png")
    rows = read_rows(tmp_path / "points.csv")
    assert {(row["region"], row["status"]) for row in rows} == {("all", "several_objects")}
    assert not (tmp_path / "points-overlays").exists()


@pytest.mark.slow
def test_coco_predictions_read_back_as_labels(image_directory):
    run_predict(image_directory / "points.json", "--overlays=none", image_directory)
    labels = read_labels(image_directory / "points.json")
    empty, full = labels.reorder_classes(CLASSES).reorder_keypoints(KEYPOINTS).images
    expected = render_scene(100, CLASS_INDICES)[1]
    assert not len(empty.points_px)
    np.testing.assert_allclose(np.sort(full.points_px, 0), np.sort(expected.points_px, 0), atol=1)
    widths_px = [
        np.sort((image.boxes_px[:, 2] - image.boxes_px[:, 0])[image.class_indices == 1])
        for image in (full, expected)
    ]
    np.testing.assert_allclose(*widths_px, rtol=0.3)


@pytest.mark.slow
def test_suggest_omits_blank_and_repeated_images(model, image_directory):
    save_image(image_directory / "same.png", render_scene(100, CLASS_INDICES)[0])
    save_image(image_directory / "blank.png", np.full(FRAME_SIZE[::-1], 90, np.uint8))
    suggestions = suggest(model, [image_directory], 4)
    assert sorted(Path(item.image).stem for item in suggestions) == ["empty", "full"]


@pytest.mark.slow
def test_onnx_export_matches_prediction_and_reports_overflow(model):
    content = export(model, FRAME_SIZE, max_objects=12)
    import onnx
    import onnxruntime  # after `export`, which disables its telemetry

    session = onnxruntime.InferenceSession(content)
    metadata = session.get_modelmeta().custom_metadata_map
    assert onnx.load_from_string(content).opset_import[0].version == int(metadata["opset"]) == 18
    assert json.loads(metadata["classes"]) == list(CLASSES)
    image = render_scene(100, CLASS_INDICES[:3])[0]
    points_px, sigma_px, _, classes, scores = session.run(None, {"image": np.dstack([image] * 3)})
    rows = np.argsort(-scores)[: (classes >= 0).sum()]
    for row, detected in zip(rows, model.predict_objects(image).objects, strict=True):
        expected = detected.expand_keypoints(model.keypoints)
        assert CLASSES[classes[row]] == detected.class_name
        np.testing.assert_allclose(points_px[row], expected.points_px, rtol=0, atol=0.01)
        np.testing.assert_allclose(sigma_px[row], expected.sigma_px, rtol=0, atol=0.01)

    y, x = np.indices(FRAME_SIZE[::-1]) % 26 - 13
    crowded = np.where(abs(np.hypot(x, y) - 6) < 2, 40, 115).astype(np.uint8)
    status_codes = session.run(["status"], {"image": np.dstack([crowded] * 3)})[0]
    assert {json.loads(metadata["statuses"])[code] for code in status_codes.flat} == {
        "too_many_objects"
    }
