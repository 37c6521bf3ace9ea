"""The precise method end to end: on small pegs in large frames, and on a mesh."""

import csv
import dataclasses
import json
import shutil

import cv2
import numpy as np
import pytest
import trimesh

from diss_jax.datasets.cad import Cad, CadRenderer
from diss_jax.geometry import CropConfig
from diss_jax.inference.model import load
from metrology_core.errors import InputError
from tests.helpers import (
    SHARED_DATA_DIRECTORY,
    are_trees_equal,
    build_coco_labels,
    check_onnx_predictions,
    run_command,
    save_image,
    save_json,
)

SMALL_MODEL_FLAGS = [
    "--config.precise.rounds=1",
    "--config.precise.views=2",
    "--config.precise.widths=(16,24)",
    "--config.runtime.loader=memory",
]
FRAME_SIZE = (330, 250)
MISLABELLED_INDEX = 3


def render_frame(seed, peg_count=1, is_square=False, size=FRAME_SIZE):
    """Returns a textured sheet with pegs (a bright base, a dark tip), and the last peg's points."""
    rng = np.random.default_rng(seed)
    width, height = size
    y, x = np.indices((height, width))
    grey = 0.45 + 0.03 * cv2.resize(rng.standard_normal((9, 12)), size)
    points_px = None
    for index in range(peg_count):
        max_x = width - 30 if peg_count == 1 else 130 + 160 * index
        base_px = rng.uniform((30 + 160 * index, 60), (max_x, height - 30))
        points_px = np.array([base_px, base_px + rng.uniform((-6, -36), (6, -26))])
        for centre_px, radius_px, contrast in zip(points_px, (10, 6), (0.35, -0.3), strict=True):
            dx = x - centre_px[0]
            dy = y - centre_px[1]
            distance_px = np.abs(dx) + np.abs(dy) - 5 if is_square else np.hypot(dx, dy)
            grey = grey + contrast * np.clip(radius_px - distance_px, 0, 1)
    return np.uint8(255 * np.clip(grey + rng.normal(0, 0.01, x.shape), 0, 1)), points_px


def train_on_directory(data_directory, workdir, step_count=450):
    return run_command(
        "train",
        f"--labels={data_directory / 'labels.json'}",
        f"--unlabelled={data_directory / 'unlabelled'}",
        f"--workdir={workdir}",
        f"--config.precise.steps={step_count}",
        *SMALL_MODEL_FLAGS,
    )


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pegs")
    entries = []
    for index in range(12):
        image, points_px = render_frame(index)
        save_image(directory / f"{index}.png", image)
        if index == MISLABELLED_INDEX:
            points_px[1, 0] += 9
        coco_keypoints = np.c_[points_px + 0.5, (2, 2)].ravel().tolist()
        entries.append((f"{index}.png", *FRAME_SIZE, coco_keypoints))
        unlabelled_image, _ = render_frame(100 + index, peg_count=int(index > 1))
        save_image(directory / f"unlabelled/{index}.png", unlabelled_image)
    save_json(directory / "labels.json", build_coco_labels(entries))
    return directory


@pytest.fixture(scope="module")
def workdir(data_directory):
    assert train_on_directory(data_directory, data_directory / "run") == 0
    return data_directory / "run"


@pytest.fixture(scope="module")
def model(workdir):
    return load(workdir)


@pytest.mark.slow
def test_metrics_report_held_out_error_and_label_outlier(workdir):
    metrics = json.loads((workdir / "metrics.json").read_text())
    assert metrics["method"] == "precise"
    assert metrics["templates"]
    assert metrics["turn_deg"] < 20
    assert metrics["scored_on"] == "held-out training labels"
    assert metrics["sigma_calibrated"]
    assert metrics["median_error_px"] < 0.2
    assert 5 <= metrics["guessed_images"] <= 10
    outliers = [(outlier["image"], outlier["keypoint"]) for outlier in metrics["suspect_labels"]]
    assert outliers == [("3.png", "tip")]
    assert "Check the label of tip in 3.png" in (workdir / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_model_with_templates_uses_no_shifted_windows(model):
    assert "templates" in model.params
    assert model.network.tta_shift_count == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [(100, 110), FRAME_SIZE, (1301, 977)])
def test_error_is_independent_of_frame_size(model, size):
    frames = [render_frame(200 + index, size=size) for index in range(6)]
    images, expected_px = zip(*frames, strict=True)
    predictions = model.predict_all(images)
    assert {prediction.status for prediction in predictions} == {("ok", "ok")}
    predicted_px = np.array([prediction.points_px for prediction in predictions])
    assert np.linalg.norm(predicted_px - np.array(expected_px), axis=-1).mean() < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "scale", "shift_count"), [(FRAME_SIZE, 1.0, 0), ((151, 120), 0.9, 2)]
)
def test_onnx_detection_and_refinement_match_predict(model, size, scale, shift_count):
    network = dataclasses.replace(model.network, tta_shift_count=shift_count)
    crop_config = dataclasses.replace(model.crop_config, scale=scale)
    model = dataclasses.replace(model, network=network, crop_config=crop_config)
    peg_counts = (1, 1, 1, 0, 2 if size == FRAME_SIZE else 1)
    images = [
        render_frame(300 + index, peg_count, size=size)[0]
        for index, peg_count in enumerate(peg_counts)
    ]
    statuses = check_onnx_predictions(model, [*images, np.zeros_like(images[0])])
    assert {"ok", "no_object", "blank"} <= statuses


@pytest.mark.slow
def test_predict_omits_coordinates_for_absent_multiple_or_different_objects(workdir, tmp_path):
    for index, options in enumerate([{}, {"peg_count": 0}, {"peg_count": 2}, {"is_square": True}]):
        save_image(tmp_path / f"{index}.png", render_frame(300, **options)[0])
    output_path = tmp_path / "predictions.csv"
    assert run_command("predict", f"--model={workdir}", f"--out={output_path}", tmp_path) == 1
    rows = list(csv.DictReader(output_path.read_text().splitlines()))[::2]
    assert [row["status"] for row in rows[:3]] == ["ok", "no_object", "several_objects"]
    assert [bool(row["x"]) for row in rows] == [True, False, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("second_score", "expected"), [(0.55, "ok"), (0.85, "several_objects")])
def test_weak_second_peaks_of_spatter_are_no_second_object(model, second_score, expected):
    (output,) = model.compute_outputs([model.preprocess_image(render_frame(300)[0])])
    output = output._replace(confidence=np.full(2, 0.9), second_peak_score=np.full(2, second_score))
    assert model.get_object_status(output, "photos") == expected


@pytest.mark.slow
def test_suggest_ranks_outlier_high_and_skips_duplicates_and_blanks(workdir, tmp_path, capsys):
    for index in range(6):
        save_image(tmp_path / f"typical{index}.png", render_frame(400 + index % 3)[0])
    save_image(tmp_path / "outlier.png", render_frame(410, is_square=True)[0])
    save_image(tmp_path / "blank.png", np.zeros((99, 99), np.uint8))
    assert run_command("suggest", f"--model={workdir}", "--count=9", tmp_path) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    assert len(lines) == 4
    assert "outlier.png" in lines[0] + lines[1]
    assert "blank.png" not in str(lines)


@pytest.mark.slow
def test_resuming_after_first_stage_gives_identical_model(data_directory, workdir, model, tmp_path):
    shutil.copytree(workdir, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints/round1")
    (tmp_path / "model.npz").unlink()
    assert train_on_directory(data_directory, tmp_path) == 0
    assert are_trees_equal(load(tmp_path).params, model.params)


@pytest.mark.slow
def test_training_succeeds_with_two_single_point_labels_and_blank_image(tmp_path, capsys):
    entries = []
    for index in range(2):
        image, points_px = render_frame(index, size=(90, 100))
        save_image(tmp_path / f"{index}.png", image)
        entries.append((f"{index}.png", 90, 100, [*points_px[0].tolist(), 2]))
    save_json(tmp_path / "labels.json", build_coco_labels(entries, ["base"]))
    save_image(tmp_path / "unlabelled/0.png", np.full((50, 50), 9, np.uint8))
    assert train_on_directory(tmp_path, tmp_path / "run", step_count=60) == 0
    stderr = capsys.readouterr().err
    assert "sigma_px is rough" in stderr
    assert "No templates fit" in stderr
    assert "only 0 of 1 unlabelled" in stderr


@pytest.fixture
def mesh_path(tmp_path):
    """A cylinder far from the origin, with inverted face winding."""
    cylinder = trimesh.creation.cylinder(3, 14).apply_translation((100, -40, 27))
    cylinder.invert()
    cylinder.export(tmp_path / "pin.stl")
    return tmp_path / "pin.stl"


@pytest.mark.parametrize("mm_per_px", [0.25, 0.04])
def test_rendered_tip_is_centred_on_end_face(mesh_path, mm_per_px):
    cad = Cad(mesh_path, {"base": (100, -40, 20), "tip": (100, -40, 34)}, mm_per_px, 30)
    renderer = CadRenderer.from_cad(cad)
    crop_config = CropConfig.from_keypoints(
        renderer.upright_points_px[None], renderer.image_size, 128
    )
    _, generate_examples = renderer.create_generator(3, 0, crop_config)
    for example in generate_examples():
        base_px, tip_px = example.points_px * example.scale + example.shift
        assert base_px[1] > tip_px[1]
        assert 3 < np.linalg.norm(example.points_px[0] - example.points_px[1]) * mm_per_px < 11
        normals = cv2.GaussianBlur(example.image / 65535, (0, 0), 1)
        x, y = np.round(tip_px).astype(int)
        radius_px = round(0.55 * 3 / mm_per_px * crop_config.scale)
        face_normals = normals[y - radius_px : y + radius_px, x - radius_px : x + radius_px]
        assert face_normals.reshape(-1, 3).std(axis=0).max() < 0.03


@pytest.mark.parametrize("section_count", [4, 6, 64])
def test_points_on_axis_are_rejected_for_mesh_moved_to_positive_coordinates(
    tmp_path, section_count
):
    mesh = trimesh.creation.cylinder(3, 14, sections=section_count)
    mesh.apply_translation(-mesh.bounds[0]).export(tmp_path / "pin.stl")
    cad = Cad(tmp_path / "pin.stl", {"base": (0, 0, 0), "tip": (0, 0, 14)}, 0.25, 30)
    with pytest.raises(InputError, match=r"base lies away from the mesh.*centre has x=3,"):
        CadRenderer.from_cad(cad)
    x_mm, y_mm, _ = mesh.bounds.mean(axis=0)
    points_mm = {"base": (x_mm, y_mm, 0), "tip": (x_mm, y_mm, 14)}
    renderer = CadRenderer.from_cad(dataclasses.replace(cad, points_mm=points_mm))
    np.testing.assert_allclose(renderer.stud.points_mm, [(0, 0, 0), (0, 0, 14)], atol=1e-5)


def build_mesh_flags(mesh_path, **overrides):
    """Returns valid mesh flags, with `overrides`; a value of None removes its flag."""
    values = {
        "mesh": mesh_path,
        "mesh_points": "base:100,-40,20/tip:100,-40,34",
        "mm_per_px": 0.25,
        "view_tilt_deg": 30,
    }
    return [
        f"--{name}={value}" for name, value in (values | overrides).items() if value is not None
    ]


@pytest.mark.slow
def test_mesh_only_training_reports_uncalibrated_sigma(mesh_path, tmp_path, capsys):
    flags = [
        *build_mesh_flags(mesh_path),
        *SMALL_MODEL_FLAGS,
        "--config.precise.steps=200",
        "--config.precise.renders=10",
        "--config.precise.templates=False",
    ]
    assert run_command("train", f"--workdir={tmp_path / 'run'}", *flags) == 0
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["scored_on"] == "held-out renders"
    assert not metrics["sigma_calibrated"]
    assert min(load(tmp_path / "run").uncertainty_by_kind["normals"].sigma_input_px) > 12**-0.5
    assert metrics["mean_error_px"] < metrics["mean_position_error_px"] / 2
    assert "errors are on renders" in capsys.readouterr().err
    assert set(load(tmp_path / "run").uncertainty_by_kind) == {"normals", "photos"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mm_per_px": None}, "--mm_per_px: the flag is missing"),
        ({"mm_per_px": 250}, "Export the mesh in millimetres"),
        ({"mm_per_px": "nan"}, "check --mm_per_px"),
        ({"view_tilt_deg": 85}, "0 to 60"),
        ({"mesh_points": "base:0,0,0/tip:0,0,14"}, "base lies away from the mesh"),
        ({"mesh": __file__}, "not an STL file"),
        ({"config": "alpha05"}, "only the precise method"),
        ({"photos": "somewhere"}, "Add --labels"),
    ],
)
def test_invalid_mesh_flag_gives_single_line_error(mesh_path, tmp_path, capsys, overrides, message):
    flags = build_mesh_flags(mesh_path, **overrides)
    assert run_command("train", *flags, f"--workdir={tmp_path / 'run'}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.shared_data
def test_path_traced_studs_reach_subpixel_error_with_five_labels(tmp_path):
    studs_directory = SHARED_DATA_DIRECTORY / "studs/threaded"
    flags = [
        f"--labels={studs_directory / 'train/labels.json'}",
        f"--test_labels={studs_directory / 'test/labels.json'}",
        f"--photos={studs_directory / 'train/photos'}",
        "--max_labels=5",
        "--config.precise.steps=750",
    ]
    assert run_command("train", *flags, f"--workdir={tmp_path}") == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["mean_error_px"] < 0.3
