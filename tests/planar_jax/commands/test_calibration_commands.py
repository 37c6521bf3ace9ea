"""The `calibrate` and `measure` commands, from photo files to tables."""

import subprocess
import sys

import numpy as np
import pytest

from planar_jax.boards.detection import detect_photos
from planar_jax.boards.tables import read_points
from planar_jax.calibration import store
from planar_jax.calibration.calibrate import calibrate
from planar_jax.simulation import rig
from tests.helpers import save_image
from tests.planar_jax import rigs
from tests.planar_jax.rigs import BOARD, PRINTED_BOARD, SMALL_CAMERA, read_csv_rows, run_command

CALIBRATE_COMMAND = ("calibrate", "--board=chessboard:9x6", "--pitch_mm=10")


@pytest.fixture(scope="module")
def rig_directory(tmp_path_factory):
    """Holds photos/ (one of them blank), and rig.npz, its report and points.csv."""
    directory = tmp_path_factory.mktemp("rig")
    rigs.save_photos(directory / "photos")
    save_image(directory / "photos/<b>dark.png", np.zeros((480, 640), np.uint8))
    output_flags = (f"--out={directory}/rig.npz", f"--save_points={directory}/points.csv")
    assert run_command(*CALIBRATE_COMMAND, *output_flags, directory / "photos") == 1
    return directory


def run_measure(rig_directory, *arguments):
    return run_command("measure", f"--calibration={rig_directory}/rig.npz", *arguments)


def measure_table_text(rig_directory, output_directory, text):
    """Returns the exit code, and the output rows unless the input was rejected."""
    input_path = output_directory / "in.csv"
    output_path = output_directory / "out.csv"
    input_path.write_bytes(text.encode())
    exit_code = run_measure(rig_directory, f"--pairs={input_path}", f"--out={output_path}")
    return exit_code, read_csv_rows(output_path) if exit_code < 2 else None


def list_imported_modules(*arguments):
    command = [sys.executable, "-Ximporttime", "-m", "planar_jax.main", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.slow
def test_distances_are_accurate_and_sigma_includes_pitch_uncertainty(rig_directory):
    calibration = store.load(rig_directory / "rig.npz")
    errors_mm, _ = rigs.compute_distance_errors(calibration, SMALL_CAMERA)
    assert errors_mm.mean() < 0.003
    distances = calibration.distance(*SMALL_CAMERA.project(np.array([[-30, 0], [20, 0]])))
    assert distances.sigma_mm == pytest.approx(0.1, rel=0.01)
    assert distances.format_pair(0) == f"{distances.distance_mm[0]:.3f} ± 0.100 mm"


@pytest.mark.slow
def test_report_lists_photo_outcomes_and_recommendations(rig_directory):
    html = (rig_directory / "rig-report.html").read_text()
    assert "&lt;b&gt;dark.png" in html
    assert "not used: the image is blank" in html
    assert "--pitch_sigma_mm" in html
    assert "photograph the board around pixel" in html
    assert html.count("<img") == 2


@pytest.mark.slow
def test_saved_points_reproduce_calibration(rig_directory, tmp_path):
    points_path = rig_directory / "points.csv"
    assert list(read_csv_rows(points_path)[0]) == ["image", "i", "j", "x", "y"]
    flags = (f"--points={points_path}", "--pitch_mm=10", f"--out={tmp_path}/rig.npz")
    assert run_command("calibrate", *flags) == 0
    expected_errors_mm, errors_mm = (
        rigs.compute_distance_errors(store.load(directory / "rig.npz"), SMALL_CAMERA)[0]
        for directory in (rig_directory, tmp_path)
    )
    assert np.abs(errors_mm - expected_errors_mm).mean() < 5e-4
    assert run_measure(tmp_path, 300, 200, 320, 220, f"--image={rig_directory}/photos/0.png") == 2


@pytest.mark.slow
def test_invalid_pairs_get_status_and_empty_values(rig_directory, tmp_path):
    text = (
        "name,x1,y1,x2,y2\n=A1,300,200,340,260\nb,300,200,300,200\nc,1,1,300,200\n"
        "d,300,200,-5,200\ne,300,,340,260\n"
    )
    exit_code, rows = measure_table_text(rig_directory, tmp_path, text)
    assert exit_code == 1
    expected_statuses = ["ok", "ok", "outside_calibrated_area", "outside_image", "missing_point"]
    assert [row["status"] for row in rows] == expected_statuses
    has_values = [bool(row["distance_mm"] + row["sigma_mm"]) for row in rows]
    assert has_values == [True, True, False, False, False]
    assert rows[0]["name"] == "'=A1"
    assert rows[1]["distance_mm"] == "0.0"
    assert rows[3]["x2"] == "-5"


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "\ufeffPairs\r\n\r\nX1;Y1;X2;Y2\r\n300,5;200;340;260,25\r\n;;;\r\n",
        "y2\tx2\ty1\tx1\n260.25\t340\t200\t300.5",
        "x1,y1,x2,y2,distance_mm,sigma_mm,status\n300.5,200,340,260.25,1,1,old\n",
    ],
)
def test_pair_table_accepts_spreadsheet_dialects(rig_directory, tmp_path, text):
    expected = store.load(rig_directory / "rig.npz").distance([300.5, 200], [340, 260.25])
    exit_code, (row,) = measure_table_text(rig_directory, tmp_path, text)
    assert exit_code == 0
    assert len(row) == 7
    assert (row.get("x1") or row["X1"]) == "300.5"
    assert float(row["distance_mm"]) == pytest.approx(expected.distance_mm[0], abs=1e-6)


@pytest.mark.slow
def test_input_distance_column_is_preserved(rig_directory, tmp_path):
    text = "x1,y1,x2,y2,distance_mm\n300,200,340,260,7\n"
    _, (row,) = measure_table_text(rig_directory, tmp_path, text)
    assert row["given_distance_mm"] == "7" != row["distance_mm"]


@pytest.mark.slow
def test_invalid_input_is_reported_and_overwrites_nothing(rig_directory, tmp_path, capsys):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("x1,y1,x2,y2\n300,200,340,260\n")
    typo = tmp_path / "typo.csv"
    typo.write_text("x1,y1,x2,y2\n300,2OO,340,260\n")
    photo = rig_directory / "photos/0.png"
    small_photo = save_image(tmp_path / "small.png", np.zeros((240, 320), np.uint8))
    original_contents = (pairs.read_bytes(), photo.read_bytes())
    measure_command = ("measure", f"--calibration={rig_directory}/rig.npz")
    output_flag = f"--out={tmp_path}/a.npz"
    for arguments, message in [
        ((*measure_command, f"--pairs={pairs}", f"--out={pairs}"), "pairs.csv: the file exists"),
        ((*measure_command, f"--pairs={typo}", f"--out={tmp_path}/o.csv"), "line 2: y1"),
        ((*measure_command, 300, 200, 340), "one pair or one table"),
        (
            (*measure_command, 300, 200, 340, 260, f"--image={small_photo}"),
            "small.png: the image has 320x240",
        ),
        (("measure", f"--calibration={pairs}", 1, 2, 3, 4), "pairs.csv: the file is damaged"),
        ((*CALIBRATE_COMMAND, f"--points={pairs}", f"--save_points={pairs}", "--out=a.npz"), "too"),
        ((*CALIBRATE_COMMAND, f"--out={photo}", photo), "0.png: the file exists"),
        ((*CALIBRATE_COMMAND, output_flag, small_photo), "small.png: the image is blank"),
        ((*CALIBRATE_COMMAND, output_flag), "one source of points"),
        ((*CALIBRATE_COMMAND, "--steps=9", output_flag, photo), "--model=mlp"),
        (("circles", "--camera=left", f"--out={tmp_path}/c.csv", photo), "Add --calibration"),
        (
            ("calibrate", "--board=chessboard:9x6", output_flag, photo),
            "--pitch_mm: no pitch is specified",
        ),
    ]:
        assert run_command(*arguments) == 2
        assert message in capsys.readouterr().err
    assert (pairs.read_bytes(), photo.read_bytes()) == original_contents
    with pytest.raises(SystemExit):
        run_command("calibrate", "--pitch_mm=10,5", "--out=a.npz")
    assert "write 10.5 for one" in capsys.readouterr().err


@pytest.mark.slow
def test_measure_and_help_import_no_heavy_modules(rig_directory):
    calibration_flag = f"--calibration={rig_directory}/rig.npz"
    modules = list_imported_modules("measure", calibration_flag, "300", "200", "340", "260")
    assert "numpy" in modules
    heavy_modules = {"jax", "tensorflow", "cv2", "matplotlib", "PIL", "ml_collections", "pydantic"}
    assert not modules & heavy_modules
    modules = list_imported_modules("--help")
    assert "argparse" in modules
    assert "numpy" not in modules


@pytest.mark.slow
def test_two_camera_directories_give_fused_distances(tmp_path):
    cameras = {"left": SMALL_CAMERA, "Right": rig.Camera(2, -20, irregular_px=0, size=(560, 420))}
    endpoints_mm = np.array([[-20.0, 0], [20, 30]])
    header = []
    cells = []
    for name, camera in cameras.items():
        for path in rigs.save_photos(tmp_path / name, 3, camera=camera):
            path.rename(path.with_stem(f"{name}_{path.stem}"))
        header += [f"{name}_{column}" for column in ("x1", "y1", "x2", "y2")]
        cells += map(str, camera.project(endpoints_mm).ravel())
    camera_flags = [f"--camera={name}:{tmp_path / name}" for name in cameras]
    output_flags = (f"--out={tmp_path}/rig.npz", f"--save_points={tmp_path}/points.csv")
    assert run_command(*CALIBRATE_COMMAND, *camera_flags, *output_flags) == 0
    _, (row,) = measure_table_text(tmp_path, tmp_path, f"{','.join(header)}\n{','.join(cells)}")
    assert float(row["distance_mm"]) == pytest.approx(50, abs=0.01)
    assert run_measure(tmp_path, "--camera=Right", 280, 200, 300, 220) == 0
    assert run_measure(tmp_path, 280, 200, 300, 220) == 2
    photos = read_points(tmp_path / "points.csv")
    expected = [(name, position) for name in cameras for position in "012"]
    assert [(photo.camera, photo.position) for photo in photos] == expected


@pytest.mark.slow
def test_network_round_trips_and_flags_pairs_outside_training_range(rig_directory, tmp_path):
    photos = detect_photos([rig_directory / "photos/0.png"], BOARD)
    calibration = calibrate(photos, 10.0, "mlp", steps=5).calibration
    store.save(calibration, tmp_path / "mlp.npz")
    pose = PRINTED_BOARD.sample_poses(5, np.random.default_rng(0))[0]
    corners_px = SMALL_CAMERA.project(PRINTED_BOARD.compute_points_mm(pose))
    beyond_board_px = corners_px[53] + (corners_px[53] - corners_px[43]) / 2
    pixels_a = corners_px[[0, 0, 0]]
    pixels_b = [corners_px[20], corners_px[0] + 5, beyond_board_px]
    expected = calibration.distance(pixels_a, pixels_b)
    distances = store.load(tmp_path / "mlp.npz").distance(pixels_a, pixels_b)
    assert distances.status.tolist() == ["ok", "outside_training", "outside_training"]
    assert distances.distance_mm[0] == expected.distance_mm[0]
    assert abs(distances.distance_mm[0] - np.hypot(20, 20)) < 1.1 * distances.sigma_mm[0] + 0.1
