"""The commands that teach plans and measure parts, end to end."""

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

from benchmarks.planar import gauging, scenes
from planar_jax.calibration import store
from planar_jax.calibration.rectify import rectify_file
from planar_jax.gauging import plan_file
from planar_jax.gauging.circles import measure_circles
from planar_jax.gauging.optics import Station
from planar_jax.simulation import rig
from planar_jax.simulation.silhouettes import Part, make_bracket, make_disc, subtract_holes
from tests.helpers import save_image
from tests.planar_jax import rigs
from tests.planar_jax.rigs import (
    MEDIUM_CAMERA,
    PRINTED_BOARD,
    read_csv_rows,
    render_backlit_parts,
    run_command,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds `rig.npz`, calibrated with `--plane`, and `plan.toml`, taught on `good.png`."""
    directory = tmp_path_factory.mktemp("station")
    rng = np.random.default_rng(0)
    orientations_deg = ((20, 0), (-25, 0), (35, 5), (0, 30), (5, -30), (-20, 20), (25, 25))
    for index, pose in enumerate(PRINTED_BOARD.sample_poses(len(orientations_deg), rng, 10)):
        angle_deg, tilt_deg = orientations_deg[index]
        camera = dataclasses.replace(MEDIUM_CAMERA, angle_deg=angle_deg, tilt_deg=tilt_deg)
        image = rig.render_board(camera, PRINTED_BOARD, pose, rng)
        save_image(directory / f"board/{index}.png", image)
    board_flags = ("--board=chessboard:9x6", "--pitch_mm=10", "--pitch_sigma_mm=0.001")
    flags = (f"--plane={directory}/board/0.png", f"--out={directory}/rig.npz")
    assert run_command("calibrate", *board_flags, *flags, directory / "board") == 0
    photo = save_image(directory / "good.png", render_backlit_parts(make_bracket(height_mm=2)))
    flags = ("--height_mm=2", "--tolerance=0.2", f"--out={directory}/plan.toml")
    assert run_calibrated(directory, "teach", *flags, photo) == 0
    return directory


def run_calibrated(directory, command, *arguments):
    return run_command(command, f"--calibration={directory}/rig.npz", *arguments)


def run_gauge(directory, output_path, *arguments):
    flags = (f"--plan={directory}/plan.toml", f"--out={output_path}")
    return run_calibrated(directory, "gauge", *flags, *arguments)


def load_nominal_sizes(directory):
    """Returns the nominal of each diameter and width in the plan, by name."""
    return {
        name: characteristic.nominal
        for name, characteristic in plan_file.load(directory / "plan.toml").characteristics.items()
        if characteristic.measurement in ("diameter", "width")
    }


@pytest.mark.slow
def test_teach_proposes_true_sizes_and_does_not_overwrite_a_plan(directory):
    nominals = sorted(load_nominal_sizes(directory).values())
    assert nominals == pytest.approx([8, 14, 36, 60], abs=0.02)
    assert (directory / "plan-overlays/taught.jpg").exists()
    output_flag = f"--out={directory}/plan.toml"
    assert run_calibrated(directory, "teach", output_flag, directory / "good.png") == 2


@pytest.mark.slow
def test_batch_continues_after_unusable_photos_and_passes_only_conforming_parts(
    directory, tmp_path, capsys
):
    save_image(tmp_path / "1 좋음.png", render_backlit_parts(make_bracket(10, 77, 2)))
    save_image(tmp_path / "2<b>.png", render_backlit_parts(make_bracket(-5j, 200, 2, bore_mm=14.6)))
    save_image(tmp_path / "3.png", render_backlit_parts())
    save_image(tmp_path / "4.png", render_backlit_parts()[:500])
    (tmp_path / "5.png").write_bytes((directory / "good.png").read_bytes()[:5000])
    for _ in range(2):  # the second run must not read the first run's overlays as photos
        assert run_gauge(directory, tmp_path / "out.csv", tmp_path) == 1
    rows = [row for row in read_csv_rows(tmp_path / "out.csv") if row["feature"] == "diameter_1"]
    assert [row["part_verdict"] for row in rows] == ["pass", "fail", *["cannot tell"] * 3]
    statuses = [row["status"] for row in rows[2:]]
    assert statuses == ["part_not_found", "unsuitable_photo", "unreadable"]
    assert float(rows[1]["value_mm"]) == pytest.approx(14.6, abs=0.02)
    assert not rows[2]["value_mm"]
    assert len(list((tmp_path / "out-overlays").iterdir())) == 3
    report = (tmp_path / "out-report.html").read_text("utf-8")
    assert "Cpk" in report
    assert "2&lt;b&gt;.png" in report
    assert "calibration is for 1024x768" in capsys.readouterr().err
    assert run_gauge(directory, tmp_path / "single.csv", tmp_path / "1 좋음.png") == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["part.mp4", "parts.zip"])
def test_file_that_may_hold_a_photo_gets_a_row_and_withholds_the_pass(
    directory, tmp_path, capsys, name
):
    for subdirectory, photo in (("parts", "good.png"), ("board", "board/0.png")):
        (tmp_path / subdirectory).mkdir()
        shutil.copy(directory / photo, tmp_path / subdirectory)
        (tmp_path / subdirectory / name).write_bytes(bytes(64))
    assert run_gauge(directory, tmp_path / "out.csv", tmp_path / "parts") == 1
    flags = ("--height_mm=2", f"--out={tmp_path}/c.csv")
    assert run_calibrated(directory, "circles", *flags, tmp_path / "parts") == 1
    for table_name in ("out.csv", "c.csv"):
        row = read_csv_rows(tmp_path / table_name)[-1]
        assert (row["image"], row["status"]) == (str(tmp_path / "parts" / name), "unreadable")
    capsys.readouterr()
    assert run_calibrated(directory, "check", tmp_path / "board") == 1
    assert name in capsys.readouterr().out


@pytest.mark.slow
def test_new_batch_removes_only_the_overlays_of_the_previous_table(directory, tmp_path, capsys):
    for name in ("old/a/1.png", "old/b/1.png", "new/2.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copyfile(directory / "good.png", tmp_path / name)
    (tmp_path / "bad.png").write_text("no image")
    output_path = tmp_path / "out.csv"
    overlay_directory = tmp_path / "out-overlays"
    assert run_gauge(directory, output_path, tmp_path / "old") == 0
    (overlay_directory / "user.png.jpg").write_text("a user's file")
    assert run_gauge(directory, output_path, tmp_path / "bad.png") == 2
    assert len(list(overlay_directory.iterdir())) == 3
    for _ in range(2):
        assert run_gauge(directory, output_path, tmp_path / "new") == 0
        assert {path.name for path in overlay_directory.iterdir()} == {"2.png.jpg", "user.png.jpg"}
    for text in (capsys.readouterr().out, (tmp_path / "out-report.html").read_text("utf-8")):
        assert "1 photo: 1 pass." in text and "No limits, not judged: angle_1." in text


@pytest.mark.slow
def test_report_name_collision_is_reported_against_the_output_path(directory, capsys):
    assert "Expect errors of about 0.01" in (directory / "rig-report.html").read_text("utf-8")
    assert run_gauge(directory, directory / "rig.csv", directory / "good.png") == 2
    message = capsys.readouterr().err
    assert "rig-report.html: the file exists" in message and "another name than rig.csv" in message


@pytest.mark.slow
def test_study_reads_the_output_table_of_gauge(directory, tmp_path, capsys):
    for index, (operator, part, trial) in enumerate(np.ndindex(2, 2, 2)):
        bracket = make_bracket(index, 40 * index, 2, 13.9 + 0.2 * part)
        image = render_backlit_parts(bracket, seed=index)
        save_image(tmp_path / f"{'AB'[operator]}/p{part}_{trial}.bmp", image)
    table = tmp_path / "out.csv"
    assert run_gauge(directory, table, "--overlays=none", tmp_path) == 0
    output_flag = f"--out={tmp_path}/study.html"
    assert run_command("study", output_flag, table) == 2
    header, *lines = table.read_text().splitlines(keepends=True)
    table.write_text(header + "".join(line for line in lines if "diameter_1" in line))
    assert run_command("study", output_flag, "--names={operator}/{part}_{trial}", table) == 0
    stdout = capsys.readouterr().out
    assert "diameter_1: 2 parts (p0; p1), 2 operators (A; B), 2 trials" in stdout
    assert "of the tolerance: acceptable" in stdout


@pytest.mark.slow
def test_circles_column_names_include_the_unit(directory, tmp_path):
    output_path = tmp_path / "out.csv"
    flags = ("--height_mm=2", f"--out={output_path}")
    assert run_calibrated(directory, "circles", *flags, directory / "good.png") == 0
    rows = read_csv_rows(output_path)
    assert ",".join(rows[0]) == "image,x,y,diameter_mm,roundness_mm,sigma_mm,status"
    assert sorted(float(row["diameter_mm"]) for row in rows) == pytest.approx([8, 14], abs=0.02)

    blank_photo = save_image(tmp_path / "blank.png", render_backlit_parts())
    assert run_command("circles", f"--out={output_path}", blank_photo) == 1
    row = read_csv_rows(output_path)[0]
    assert row["status"] == "no_circle"
    assert row["diameter_px"] == ""


@pytest.mark.slow
def test_invalid_input_exits_with_code_2_and_replaces_no_file(directory, tmp_path, capsys):
    photo = directory / "good.png"
    small_photo = save_image(tmp_path / "small.png", render_backlit_parts()[::2, ::2])
    user_table = tmp_path / "user.csv"
    user_table.write_text("a,b\n1,2\n")
    output_flag = f"--out={tmp_path}/out.csv"
    rig_flag = f"--calibration={directory}/rig.npz"
    plan_flag = f"--plan={directory}/plan.toml"
    for arguments, message in [
        (("circles", "--height_mm=2", output_flag, photo), "needs a calibration"),
        (("gauge", plan_flag, output_flag, photo), "unit is mm, but the station measures in px"),
        (("circles", rig_flag, "--height_mm=300", output_flag, photo), "camera height"),
        (("circles", rig_flag, "--height_mm=0", output_flag, small_photo), "512x384 pixels"),
        (("gauge", rig_flag, plan_flag, f"--out={user_table}", photo), "not an output of gauge"),
        (("rectify", rig_flag, f"--out={photo}", photo), "not an output of rectify"),
    ]:
        assert run_command(*arguments) == 2
        assert message in capsys.readouterr().err
    assert user_table.read_text() == "a,b\n1,2\n"
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.slow
def test_rectified_image_has_the_requested_scale_and_matching_dpi(directory, tmp_path):
    image = render_backlit_parts(*scenes.make_washers(0))
    photo = save_image(tmp_path / "in.png", np.dstack([image, image, image // 2]))
    flags = ("--mm_per_px=0.2", f"--out={tmp_path}/flat.png")
    assert run_calibrated(directory, "rectify", *flags, photo) == 0
    with PIL.Image.open(tmp_path / "flat.png") as rectified:
        assert rectified.mode == "RGB"
        assert rectified.info["dpi"] == pytest.approx((127, 127), abs=0.1)
        circles = measure_circles(Station().shot(np.array(rectified)[..., 0]))
    outer_circles = [circle for circle in circles if circle.diameter > 80]
    assert len(outer_circles) >= 7
    for circle in outer_circles:
        assert circle.diameter == pytest.approx(120, abs=0.1)
    assert max(circle.roundness for circle in outer_circles) < 0.3


def test_photo_with_only_a_green_channel_is_rectified_in_colour(tmp_path):
    photo = save_image(tmp_path / "in.png", render_backlit_parts()[..., None] * np.uint8([0, 1, 0]))
    assert rectify_file(rigs.build_exact_calibration(), photo, 1.0).image.ndim == 3


@pytest.mark.slow
def test_check_passes_an_unchanged_rig_and_fails_a_nearer_camera(directory, tmp_path):
    for distance_mm, expected_exit_code in ((340, 0), (339, 1)):
        camera = dataclasses.replace(MEDIUM_CAMERA, distance_mm=distance_mm)
        image = rigs.render_board_photo((5, 0, 0.5), camera=camera)
        photo = save_image(tmp_path / "check.png", image)
        assert run_calibrated(directory, "check", photo) == expected_exit_code


def test_masters_set_a_telecentric_scale_and_remove_the_edge_bias(tmp_path, capsys):
    camera = rig.Camera(0, 0, 0, 0, brown_coefficients=(0.0,) * 5, size=(640, 480))

    def save_overexposed_ring(name, outer_mm, inner_mm):
        ring = Part(subtract_holes(make_disc(outer_mm), make_disc(inner_mm)), 50)
        image = render_backlit_parts(ring, camera=camera, blur_px=1.5)
        return save_image(tmp_path / name, np.minimum(2.5 * image, 255).astype(np.uint8))

    def calibrate_with_masters(table_text):
        table = tmp_path / "masters.csv"
        table.write_text(table_text)
        return run_command("calibrate", f"--masters={table}", f"--out={tmp_path}/rig.npz")

    save_overexposed_ring("01.png", 80, 40)
    save_overexposed_ring("02.png", 70, 45)
    assert calibrate_with_masters("ID;Outer (mm);Inner (mm)\n1;80,0;40\n2;70;45,0\n") == 0
    calibration = store.load(tmp_path / "rig.npz")
    circles = measure_circles(Station(calibration).shot(save_overexposed_ring("new.png", 90, 20)))
    assert [circle.diameter for circle in circles] == pytest.approx([90, 20], abs=0.02)
    assert calibration.edge_bias.offset_px < -0.5
    assert max(circle.sigma for circle in circles) < 0.15

    assert calibrate_with_masters("image,outer_mm,inner_mm\n01.png,80,40\n02.png,77,45\n") == 2
    assert "02.png: outer of 77 mm does not fit" in capsys.readouterr().err
    assert calibrate_with_masters(f"image,outer_mm\n{'x' * 400},80\n") == 2
    assert "line 2: 0 photos are named" in capsys.readouterr().err


@pytest.mark.slow
def test_plan_characteristics_as_masters_correct_a_wrong_pitch(directory, tmp_path):
    nominals = load_nominal_sizes(directory)
    sizes = ",".join(str(round(nominal)) for nominal in nominals.values())
    table = tmp_path / "masters.csv"
    table.write_text(f"image,{','.join(nominals)}\n{directory}/good.png,{sizes}")
    board_flags = ("--board=chessboard:9x6", "--pitch_mm=10.03", f"--plane={directory}/board/0.png")
    flags = (f"--masters={table}", f"--plan={directory}/plan.toml", f"--out={tmp_path}/rig.npz")
    assert run_command("calibrate", *board_flags, *flags, directory / "board") == 0
    calibration = store.load(tmp_path / "rig.npz")
    errors_mm, z_scores = rigs.compute_distance_errors(calibration, MEDIUM_CAMERA)
    assert errors_mm.mean() < 0.04
    assert z_scores.max() < 3


@pytest.mark.slow
def test_webcam_errors_are_within_two_sigmas_and_drift_is_detected():
    metrics = gauging.measure_webcam_rig(rig.Camera(3, 10, size=(960, 720)))
    assert metrics["plain"]["sizes"] >= 14
    assert 0.2 < metrics["plain"]["worst_sigmas"] < 2
    assert metrics["master"]["worst_mm"] < metrics["plain"]["mean_mm"] / 3
    assert metrics["master"]["worst_sigmas"] < 2
    assert abs(metrics["drift"]["steady"]) < 3e-4
    assert metrics["drift"]["nearer"] > 0.0025


@pytest.mark.slow
def test_gauge_does_not_import_jax(directory, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "planar_jax.main", "gauge"]
    arguments = [
        f"--calibration={directory}/rig.npz",
        f"--plan={directory}/plan.toml",
        f"--out={tmp_path}/out.csv",
        directory / "good.png",
    ]
    process = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
    assert " jax\n" not in process.stderr
    assert " numpy\n" in process.stderr
