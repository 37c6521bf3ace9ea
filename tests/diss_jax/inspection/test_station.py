"""Prediction and inspection on the files that the stud tutorial's commands produce."""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import cv2
import jax
import numpy as np
import pytest

from benchmarks.station.verdicts import compute_accuracy, score_studs
from diss_jax.datasets.files import Files, read_training_labels, resolve_stereo
from diss_jax.geometry import Region
from diss_jax.inference import model as models
from diss_jax.inspection import demo, stations
from diss_jax.inspection.reference_frame import DatumReferenceFrame, locate_point
from diss_jax.labels import read_labels
from diss_jax.photometry import captures
from metrology_core.errors import InputError
from metrology_core.images import read_image, read_photo
from metrology_core.io.tables import read_columns
from planar_jax.calibration import store
from planar_jax.calibration.world_camera import WorldCamera
from tests.diss_jax.image_encodings import ENCODINGS, reencode_images
from tests.diss_jax.inspection.stations_files import ONE_CAMERA, TWO_CAMERAS, run_inspect
from tests.docs.pages import get_code_block
from tests.fuzzing import fuzz_reader
from tests.helpers import run_command, save_image
from tests.planar_jax.rigs import read_csv_rows

REGION_FLAG = "--region=B:140,80,112,112"


def read_numeric_columns(path, columns):
    return read_columns(path, columns).parse_columns(columns)


def stack_points(labels):
    return np.array([label.points_px for label in labels.instances])


@pytest.mark.slow
def test_tutorial_fails_only_the_defective_studs(demo_directory):
    studs = score_studs(demo_directory / "studs.csv", demo_directory / "parts/truth.csv", 0.5)
    assert [stud.verdict for stud in studs] == ["pass"] * 15 + ["fail"] * 3
    assert len(list((demo_directory / "studs-overlays").iterdir())) == 12
    accuracy = compute_accuracy(studs)
    assert accuracy["base_mm"] < 0.12
    assert accuracy["length_mm"] < 0.12
    assert accuracy["lean_deg"] < 0.5
    assert accuracy["all within 2 sigma"] > 0.85
    report_text = (demo_directory / "studs-report.html").read_text("utf-8")
    assert "Failures (3)" in report_text
    assert "15.5 to 16.5 mm" in report_text


@pytest.mark.slow
def test_tutorial_program_runs_exported_model_without_jax(demo_directory):
    program = get_code_block("docs/tutorials/studs.md", "python")
    program += "\nimport sys; assert 'jax' not in sys.modules"
    program += "\nimport numpy; numpy.save('points', points_px)"
    subprocess.run([sys.executable, "-c", program], cwd=demo_directory, check=True)
    image = read_image(demo_directory / "normals/00.png")
    objects = models.load(demo_directory / "run").predict_objects(image).objects
    actual_px = np.load(demo_directory / "points.npy")
    expected_px = sorted(item.points_px.tolist() for item in objects)
    np.testing.assert_allclose(sorted(actual_px.tolist()), expected_px, atol=0.01)


@pytest.mark.slow
def test_predictions_agree_across_captures_maps_and_coco_output(demo_directory, tmp_path):
    model_flag = f"--model={demo_directory}/run"
    input_by_output = {"captures.csv": "labelled", "maps.csv": "normals", "coco.json": "labelled"}
    for output_name, input_name in input_by_output.items():
        flags = (model_flag, REGION_FLAG, f"--out={tmp_path / output_name}")
        assert run_command("predict", *flags, demo_directory / input_name) == 0
    capture_labels, map_labels, coco_labels = (
        read_labels(tmp_path / name) for name in input_by_output
    )
    for labels in (map_labels, coco_labels):
        np.testing.assert_allclose(stack_points(capture_labels), stack_points(labels), atol=0.01)
    assert coco_labels.object_name == "stud"
    assert coco_labels.instances[0].image_name == "00/0.png"
    assert coco_labels.instances[0].image_size == demo.IMAGE_SIZE

    overwrite_flag = f"--out={demo_directory}/labelled/labels.json"
    assert run_command("predict", model_flag, overwrite_flag, demo_directory / "parts") == 2
    output_flag = f"--out={tmp_path}/captures.csv"
    assert run_command("predict", model_flag, output_flag, demo_directory / "parts/00/left") == 0
    assert len(read_csv_rows(tmp_path / "captures.csv")) == 2 * len(demo.NOMINALS_MM)


@pytest.mark.slow
def test_evaluate_accepts_labels_on_captures(demo_directory, tmp_path):
    flags = (f"--labels={demo_directory}/labelled/labels.json", f"--out={tmp_path}")
    assert run_command("evaluate", f"--model={demo_directory}/run", *flags) == 1
    metrics = json.loads((tmp_path / "evaluation.json").read_text())
    assert metrics["scored_images"] == 0  # these are the training labels
    assert metrics["training_images"]["mean_error_px"] < 0.3


@pytest.mark.slow
def test_predict_does_not_recompile_for_other_region_sizes(demo_directory, caplog):
    model = models.load(demo_directory / "run")
    image = read_image(demo_directory / "normals/00.png")
    model.predict(image, Region("", 140, 80, 112, 112))
    regions = [Region("", 135 + offset, 80, 100 + offset, 112) for offset in range(10)]
    with jax.log_compiles():
        points_px = [model.predict(image, region).points_px for region in regions]
    assert "ompil" not in caplog.text
    assert np.ptp(points_px, axis=0).max() < 0.3


@pytest.mark.slow
def test_missing_or_unreadable_capture_neither_passes_nor_stops_batch(demo_directory, tmp_path):
    for part in "abcd":
        shutil.copytree(demo_directory / "parts/00", tmp_path / f"in/{part}")
    (tmp_path / "in/a/right").rename(tmp_path / "in/a/Right")
    (tmp_path / "in/b/left/3.png").write_bytes(b"truncated")
    shutil.rmtree(tmp_path / "in/c/right")
    for path in (tmp_path / "in/d/left").iterdir():
        save_image(path, np.full_like(read_photo(path), 90))
    (tmp_path / "in/e").mkdir()
    code, rows = run_inspect(demo_directory, tmp_path, tmp_path / "in")
    assert code == 1
    stud_rows = [row for row in rows if row["stud"] == "B"]
    statuses = [row["status"] for row in stud_rows]
    assert statuses == ["ok", "unreadable", "no_capture", "blank", "no_capture"]
    assert [row["part_verdict"] for row in stud_rows] == ["pass"] + ["cannot tell"] * 4


@pytest.mark.slow
def test_empty_directories_symlinks_and_misnamed_stations_get_verdicts(demo_directory, tmp_path):
    for name in ("a/left", "b/lift"):
        shutil.copytree(demo_directory / "parts/00/left", tmp_path / "in" / name)
    (tmp_path / "in/c").mkdir()
    (tmp_path / "in/c/0.dng").write_text("raw")
    (tmp_path / "in/d").symlink_to(tmp_path / "in/a")
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    code, rows = run_inspect(demo_directory, tmp_path, tmp_path / "in", text=ONE_CAMERA)
    verdicts = {Path(row["part"]).name: row["part_verdict"] for row in rows}
    assert code == 1
    assert verdicts == {"a": "pass", "lift": "cannot tell", "c": "cannot tell", "d": "pass"}


@pytest.mark.slow
def test_sigmas_cover_the_larger_errors_of_blurred_captures(demo_directory, tmp_path):
    parts_directory = demo_directory / "parts"
    for path in parts_directory.glob("*/*/*.png"):
        blurred = cv2.GaussianBlur(read_photo(path), (0, 0), 1.5)
        save_image(tmp_path / "in" / path.relative_to(parts_directory), blurred)
    run_inspect(demo_directory, tmp_path, tmp_path / "in")
    studs = score_studs(tmp_path / "out.csv", parts_directory / "truth.csv", 0.5)
    assert not any(stud.verdict == ("pass" if stud.defect else "fail") for stud in studs)
    assert compute_accuracy(studs)["all within 2 sigma"] > 0.85


@pytest.mark.slow
def test_master_part_supplies_studs_and_nominals(demo_directory, tmp_path):
    text = re.sub(r"datums.*", 'master = "parts/00"', TWO_CAMERAS)
    text = re.sub(r".*nominal_mm.*\n", "", text)
    code, rows = run_inspect(demo_directory, tmp_path, demo_directory / "parts", text=text)
    assert code == 1
    assert [row["stud"] for row in rows[:3]] == ["1", "2", "3"]
    positions_mm = read_numeric_columns(demo_directory / "parts/truth.csv", ("x_mm", "y_mm"))
    expected_mm = positions_mm - np.tile(positions_mm[:3], (6, 1))
    actual_mm = read_numeric_columns(tmp_path / "out.csv", ("dx_mm", "dy_mm"))
    assert np.abs(actual_mm - expected_mm).max() < 0.35


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "lean_tolerance_deg",
            "lean_tolerence_deg",
            "lean_tolerence_deg is not a known key. Write lean_tolerance_deg",
        ),
        ("sheet_tolerance_mm = 0.5", "", "studs.A: sheet_tolerance_mm is missing"),
        ('model = "run"', "", "stations.left: model is missing"),
        ("= 16.0", '= "16"', "stud_length_mm is '16'. Give a number"),
        ("= 5.0", "= -5.0", "lean_tolerance_deg is -5.0. Give 0 or more"),
        ('"run"', r'"C:\new"', "model is .*written with /"),
        ('"run"', '"run"\nmethod = "fast"', "method is 'fast'.*least_squares"),
        ("datums", "region = [1, 1, 9, 9]\ndatums", "left.region is not a known key"),
        ("studs.A", 'studs.A.model = "run"\nstuds.A', "studs.A.model is not a known key"),
        ("format_version = 1", "format_version = 2\nnew_key = 1", "format 2.*Upgrade"),
        ("32.0, -14.0]]", "35.0, -14.0]]", "datums do not match the drawing"),
        ("datums", "# datums", "no datums define the drawing's axes"),
        ("nominal_mm = [-27.0, 2.0]", "region = [30, 70, 99, 99]", "tolerance but no nominal"),
        ("nominal_mm = [-27.0, 2.0]", "sheet_height_mm = 0", "studs.A: nominal_mm is missing"),
        ("studs.A", "studs.A.region = [0, 0, 9, 500]\nstuds.A", r"500\] is not in the image"),
        ("studs.A", 'stud_class = "nut"\nstuds.A', "'nut', which is no class"),
        ('with = "left"', 'with = "lift"', "'lift', which is no station with studs. Give left"),
        ('with = "left"', 'with = "right"', "no station with studs"),
        ('triangulate_with = "left"', "", "stations.right: studs is missing"),
        ('camera = "right"', 'camera = "left"', "the camera is that of station left"),
        ('"right"', '"right"\ncalibration = "copy.npz"', "not that of station left"),
        ('"right"', '"right"\nstud_length_mm = 9', "stud_length_mm does not apply"),
        ('"run"', '"run"\ngamma = 2.2', "that rig's lights too"),
        ('"rig.npz"', '"flat.npz"', "lacks the camera's position"),
        ('"run"', '"run"\nkeypoints = ["foot", "tip"]', "the model finds base, tip"),
    ],
)
def test_invalid_stations_file_is_rejected_with_reason(demo_directory, old, new, message):
    calibration = store.load(demo_directory / "rig.npz")
    cameras = [dataclasses.replace(item, camera_centre_mm=None) for item in calibration.cameras]
    if "flat.npz" in new:
        store.save(dataclasses.replace(calibration, cameras=cameras), demo_directory / "flat.npz")
    shutil.copy(demo_directory / "rig.npz", demo_directory / "copy.npz")
    path = demo_directory / "invalid.toml"
    path.write_text(TWO_CAMERAS.replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        stations.load(path)


@pytest.mark.slow
def test_datum_errors_propagate_to_positions_as_in_monte_carlo(demo_directory):
    camera = WorldCamera(store.load(demo_directory / "rig.npz"), "left")
    rng = np.random.default_rng(0)
    points_mm = np.insert(np.vstack([demo.DATUMS_MM, [25, 20]]), 2, 0, axis=1)
    pixels = demo.CAMERAS["left"].project_points(points_mm)

    def simulate_measurement(noise_px):
        """Returns the [2] errors and sigmas of a position."""
        *datums, point = (
            locate_point(camera, rng.normal(pixel, noise_px), noise_px + 0.01) for pixel in pixels
        )
        frame = DatumReferenceFrame.from_datums("", datums, demo.DATUMS_MM @ [1, 1j])
        position = frame.transform_position(point)
        assert frame.locate_nominals(position.value) == pytest.approx(point.value)
        return position.xy - points_mm[2, :2], position.sigmas

    assert simulate_measurement(0)[0] == pytest.approx([0, 0], abs=0.04)
    errors, sigmas = np.swapaxes([simulate_measurement(0.3) for _ in range(200)], 0, 1)
    assert (errors / sigmas).std(axis=0) == pytest.approx([1, 1], abs=0.15)


@pytest.mark.slow
def test_stereo_settings_are_resolved_for_labels_on_normal_maps(demo_directory, tmp_path):
    parts_directory = demo_directory / "labelled"
    stereo = models.load(demo_directory / "run").stereo
    assert stereo.method == "least_squares"
    assert len(captures.photos_in(parts_directory / "00")) == len(stereo.lights)
    flags = (f"--lights={demo_directory}/lights.txt", "--method=least_squares")
    assert run_command("normals", *flags, f"--out={tmp_path}/maps", parts_directory) == 0
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("image,keypoint,x,y\nmaps/00.png,p,9,9\nmaps/01.png,p,9,9")
    for files in (Files(labels_path), Files(labels_path, photos=parts_directory, stereo=stereo)):
        labels = read_training_labels(labels_path, files)
        assert resolve_stereo(labels, files).method == "least_squares"
    reversed_stereo = dataclasses.replace(stereo, lights=stereo.lights[::-1])
    with pytest.raises(InputError, match="lights do not reproduce"):
        resolve_stereo(labels, dataclasses.replace(files, stereo=reversed_stereo))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_inspect_and_predict_do_not_depend_on_image_encoding(demo_directory, tmp_path, encoding):
    for name in demo.CAMERAS:
        photo_paths = (demo_directory / "parts/05" / name).iterdir()
        reencode_images(encoding, photo_paths, tmp_path / "부품é/05" / name)
    _, rows = run_inspect(demo_directory, tmp_path, tmp_path / "부품é")
    assert [row["verdict"] for row in rows] == ["fail"] * 3
    columns = ("x_mm", "y_mm", "lean_x_deg", "lean_y_deg")
    expected = read_numeric_columns(demo_directory / "studs.csv", columns)[-3:]
    actual = read_numeric_columns(tmp_path / "out.csv", columns)
    assert np.abs(actual - expected).max() < (0.15 if encoding == "jpeg" else 0.01)

    original_part, reencoded_part = demo_directory / "parts/05/left", tmp_path / "부품é/05/left"
    original_paths = [original_part, original_part / "0.png"]
    reencoded_paths = [reencoded_part, next(reencoded_part.glob("0.*"))]
    if encoding != "palette":
        map_path = demo_directory / "normals/04.png"
        original_paths.append(map_path)
        reencoded_paths.append(reencode_images(encoding, [map_path], tmp_path / "maps"))
    flags = (f"--model={demo_directory}/run", REGION_FLAG, f"--out={tmp_path}/points.csv")
    points_px = []
    for paths in (original_paths, reencoded_paths):
        assert run_command("predict", *flags, *paths) == 0
        points_px.append(read_numeric_columns(tmp_path / "points.csv", ("x", "y")))
    np.testing.assert_allclose(*points_px, atol=0.15 if encoding == "jpeg" else 0.02)


@pytest.mark.slow
def test_windows_stations_file_resolves_macos_file_names(demo_directory, tmp_path):
    decomposed_name = unicodedata.normalize("NFD", "왼쪽")
    shutil.copytree(demo_directory / "parts/00/left", tmp_path / "in/=1+1" / decomposed_name)
    shutil.copy(demo_directory / "rig.npz", tmp_path / f"{decomposed_name}.npz")
    text = ONE_CAMERA.replace("stations.left", 'stations."왼쪽"')
    text = text.replace('"rig.npz"', r"'.\왼쪽.npz'").replace("datums", "Datums")
    text = text.replace('"run"', f"'{demo_directory}/run'")
    (tmp_path / "stations.toml").write_text(text, "utf-16", newline="\r\n")
    with contextlib.chdir(tmp_path / "in"):
        code = run_command("inspect", "--stations=../stations.toml", "--out=../out.csv", "=1+1")
    assert code == 0
    rows = read_csv_rows(tmp_path / "out.csv")
    assert {(row["part"], row["station"]) for row in rows} == {("'=1+1", "왼쪽")}


@pytest.mark.slow
def test_mutated_stations_file_is_read_or_rejected(demo_directory, monkeypatch):
    for module in (models, store):
        monkeypatch.setattr(module, "load", functools.cache(module.load))

    def project_studs(path):
        for station in stations.load(path).values():
            assert all(station.count_views(name) <= 2 for name in station.studs)

    (demo_directory / "fuzzed.toml").write_text(TWO_CAMERAS)
    fuzz_reader(demo_directory / "fuzzed.toml", project_studs)
