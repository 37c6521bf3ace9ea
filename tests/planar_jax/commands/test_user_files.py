"""Image encodings from cameras and editors, input beyond the limits, and failed writes."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.tables import read_points
from planar_jax.calibration import store
from planar_jax.calibration.calibrate import calibrate
from planar_jax.edges import normalise_brightness
from planar_jax.gauging import circles, plan_file
from planar_jax.gauging.master_sizes import measure_masters
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.studies.loading import read_studies
from planar_jax.inspection.batch import PhotoBatch, gauge_batch
from planar_jax.simulation.silhouettes import make_bracket
from planar_jax.web.editor import PlanEditor
from planar_jax.web.views import View
from tests.helpers import save_image
from tests.planar_jax import rigs
from tests.planar_jax.gauging.test_studies import TABLES
from tests.planar_jax.rigs import SMALL_CAMERA, read_csv_rows, render_backlit_parts, run_command
from tests.planar_jax.test_stored import STORED_DIRECTORY

BOARD_FLAGS = ("--board=chessboard:9x6", "--pitch_mm=10")
CALIBRATION_PATH = STORED_DIRECTORY / "calibration-1/heights-and-masters.npz"
CALIBRATION_FLAG = f"--calibration={CALIBRATION_PATH}"
FLAT_FLAG = "--height_mm=0"
STATION = Station(store.load(CALIBRATION_PATH))


def save_palette_image(path, grey):
    palette = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = PIL.Image.fromarray(np.argsort(palette).astype(np.uint8)[grey])
    image.putpalette(palette.repeat(3))
    image.save(path)


def convert_to_rgba(grey):
    return np.dstack([grey, grey, grey, np.full_like(grey, np.iinfo(grey.dtype).max)])


# Each encoding is the end of a file name, and maps to the function that writes it.
IMAGE_WRITERS = {
    "plain.png": save_image,
    "grey.BMP": save_image,
    "lossy.JPG": lambda path, grey: PIL.Image.fromarray(grey).save(path, quality=98),
    "16 bits.tif": lambda path, grey: save_image(path, grey * np.uint16(257)),
    "12 bits.png": lambda path, grey: save_image(path, np.uint16(np.rint(grey / 255 * 4095))),
    "alpha.png": lambda path, grey: save_image(path, convert_to_rgba(grey * np.uint16(257))),
    "alpha.tiff": lambda path, grey: PIL.Image.fromarray(grey).convert("LA").save(path),
    "palette.png": save_palette_image,
    "palette.bmp": save_palette_image,
}


def save_encoded_images(directory, encoding, *images):
    """Returns `directory`, filled with the images and with operating systems' metadata files."""
    directory.mkdir(parents=True)
    for filename in ("Thumbs.db", "desktop.ini", f"._0 {encoding}"):
        (directory / filename).write_bytes(b"\0\5\26\7")
    for index, image in enumerate(images):
        IMAGE_WRITERS[encoding](directory / f"{index} {encoding}", image)
    return directory


def save_bracket_photo(path, **dimensions):
    return save_image(path, render_backlit_parts(make_bracket(**dimensions), camera=SMALL_CAMERA))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Holds board/, part.png and plan.toml, under a non-ASCII name."""
    directory = tmp_path_factory.mktemp("사진 é")
    rigs.save_photos(directory / "board", 3)
    photo = save_bracket_photo(directory / "part.png")
    flags = (CALIBRATION_FLAG, FLAT_FLAG, "--tolerance=0.3", f"--out={directory}/plan.toml")
    assert run_command("teach", *flags, photo) == 0
    return directory


def measure_with_all_commands(input_directory, encoding, output_directory):
    """Returns the numeric results of every command that reads photos; lengths are in mm."""
    part_image, _ = read_sensor_image(input_directory / "part.png")
    board_images = [read_sensor_image(path)[0] for path in sorted(input_directory.glob("board/*"))]
    part_directory = save_encoded_images(output_directory / "부품", encoding, part_image)
    board_directory = save_encoded_images(output_directory / "échiquier", encoding, *board_images)
    photo = part_directory / f"0 {encoding}"
    plan_path = input_directory / "plan.toml"
    circles_path = output_directory / "circles.csv"
    rectified_path = output_directory / "rectified.png"
    assert run_command("check", CALIBRATION_FLAG, board_directory) == 0
    assert (
        run_command("circles", CALIBRATION_FLAG, FLAT_FLAG, f"--out={circles_path}", part_directory)
        == 0
    )
    assert run_command("rectify", CALIBRATION_FLAG, f"--out={rectified_path}", photo) == 0
    batch = PhotoBatch(STATION, [part_directory], output_directory / "gauged.csv", "none")
    batch_result = gauge_batch(batch, plan_file.load(plan_path))
    editor = PlanEditor(STATION, [part_directory], plan_path, Body(0))
    editor_readings = editor.build_scene(View(photo_id=0)).result.readings
    editor.close()
    rectified_image = normalise_brightness(read_sensor_image(rectified_path)[0])
    calibration = calibrate(detect_photos([board_directory], rigs.BOARD), 10).calibration
    return [
        *(float(row["diameter_mm"]) for row in read_csv_rows(circles_path)),
        *(values[0] for values in batch_result.values.values()),
        *(editor_readings[name].value for name in editor.document.plan.characteristics),
        *calibration.distance([250, 200], [380, 280]).distance_mm,
        rectified_image.mean(),
    ]


@pytest.fixture(scope="module")
def expected_results(input_directory):
    return measure_with_all_commands(input_directory, "plain.png", input_directory / "plain")


@pytest.mark.slow
@pytest.mark.parametrize("encoding", list(IMAGE_WRITERS)[1:])
def test_results_are_independent_of_encoding(input_directory, expected_results, encoding, tmp_path):
    tolerance = 0.02 if "lossy" in encoding else 0.002
    results = measure_with_all_commands(input_directory, encoding, tmp_path)
    assert results == pytest.approx(expected_results, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["plain.png", "lossy.JPG", "grey.BMP", "16 bits.tif"])
def test_truncated_photo_is_reported_by_name(input_directory, encoding, tmp_path, capsys):
    image, _ = read_sensor_image(input_directory / "board/0.png")
    photo = save_encoded_images(tmp_path / "in", encoding, image) / f"0 {encoding}"
    photo.write_bytes(photo.read_bytes()[: photo.stat().st_size * 9 // 10])
    plan_flag = f"--plan={input_directory}/plan.toml"
    for arguments in [
        ("calibrate", *BOARD_FLAGS, f"--out={tmp_path}/o.npz"),
        ("circles", CALIBRATION_FLAG, FLAT_FLAG, f"--out={tmp_path}/o.csv"),
        ("gauge", CALIBRATION_FLAG, plan_flag, f"--out={tmp_path}/o.csv"),
        ("teach", CALIBRATION_FLAG, FLAT_FLAG, f"--out={tmp_path}/o.toml"),
        ("rectify", CALIBRATION_FLAG, f"--out={tmp_path}/o.png"),
        ("check", CALIBRATION_FLAG),
        ("view", CALIBRATION_FLAG, FLAT_FLAG, "--no_browser", f"--plan={tmp_path}/o.toml"),
    ]:
        assert run_command(*arguments, photo) == 2
        assert f"0 {encoding}: the " in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.slow
def test_full_disk_is_reported_and_preserves_existing_outputs(
    input_directory, tmp_path, monkeypatch, capsys
):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    Path("pairs.csv").write_text("x1,y1,x2,y2\n300,200,340,260\n")
    Path("grr.csv").write_text(TABLES["long"])
    shutil.copy(input_directory / "plan.toml", "plan.toml")
    photo = input_directory / "part.png"
    batch_flags = (CALIBRATION_FLAG, "--overlays=none")
    overwriting_commands = [
        ("board", "--out=board.pdf"),
        ("calibrate", *BOARD_FLAGS, "--out=rig.npz", input_directory / "board"),
        ("measure", CALIBRATION_FLAG, "--pairs=pairs.csv", "--out=measured.csv"),
        ("circles", *batch_flags, FLAT_FLAG, "--out=circles.csv", photo),
        ("gauge", *batch_flags, "--plan=plan.toml", "--out=gauged.csv", photo),
        ("study", "grr.csv"),
    ]
    creating_commands = [
        ("rectify", CALIBRATION_FLAG, "--out=r.png", photo),
        ("teach", "--out=t.toml", photo),
    ]
    for arguments in overwriting_commands:
        assert run_command(*arguments) == 0
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", raise_no_space)
    for arguments in (*overwriting_commands, *creating_commands):
        assert run_command(*arguments) == 2
        assert "No space left" in capsys.readouterr().err
    editor = PlanEditor(STATION, [photo], Path("plan.toml"), Body(0))
    editor.edit_feature(next(iter(editor.document.features)), "name", "bore")
    assert "No space left" in editor.storage.draft_error
    with pytest.raises(InputError, match="No space left"):
        editor.save_plan()
    assert editor.has_unsaved_edits
    editor.close()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_board_command_overwrites_only_board_files(tmp_path):
    drawing_path = tmp_path / "drawing.pdf"
    drawing_path.write_bytes(b"%PDF-1.4 a drawing")
    assert run_command("board", f"--out={drawing_path}") == 2
    assert drawing_path.read_bytes().endswith(b"drawing")
    for filename in ("b.pdf", "b.pdf", "b.svg", "b.svg"):
        assert run_command("board", f"--out={tmp_path / filename}") == 0


@pytest.mark.slow
def test_names_are_escaped_in_csv_and_html(input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = r"=<i>$\x$ 구멍"
    plan_text = (input_directory / "plan.toml").read_text()
    plan_text = plan_text.replace("features.diameter_1", f"features.'{name}'")
    Path("plan.toml").write_text(plan_text, "utf-8")
    save_bracket_photo(Path("@<b>.png"), bore_mm=15)
    flags = (CALIBRATION_FLAG, "--plan=plan.toml", "--out=o.csv")
    assert run_command("gauge", *flags, "@<b>.png") == 1
    row = read_csv_rows(Path("o.csv"))[0]
    assert row["image"] == "'@<b>.png"
    assert row["feature"] == f"'{name}"
    html = Path("o-report.html").read_text("utf-8")
    assert "<i>" not in html
    assert "<b>" not in html
    assert "=&lt;i&gt;$\\x$ 구멍" in html


def read_masters(path):
    return measure_masters(path, Station())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reader", "header", "row_template", "row_count", "message"),
    [
        (read_points, "image,i,j,x,y", "{},0,0,1,1", 2001, "2,001 photos"),
        (read_points, "image,i,j,x,y", "a,{},0,1,1", 200_001, "200,001 points"),
        (read_masters, "image,outer_mm", "{},1", 10_001, "10,001 sizes"),
        (read_studies, "part,operator,trial,value", "1,{},1,2.5", 101, "101 operators"),
        (read_studies, "part,feature,trial,value", "1,{},1,2.5", 101, "101 kinds"),
    ],
)
def test_table_beyond_limit_is_rejected(reader, header, row_template, row_count, message, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("\n".join([header, *map(row_template.format, range(row_count))]))
    with pytest.raises(InputError, match=f"{message}.*limit"):
        reader(path)


def test_oversized_board_is_rejected_before_distances_are_computed(tmp_path, capsys):
    save_encoded_images(tmp_path / "photos/1", "plain.png", np.zeros((20, 20), np.uint8))
    flags = ("--config=planar_nominal", "--config.data.board=chessboard:1000x999")
    assert run_command(*flags, f"--photos={tmp_path}/photos", f"--workdir={tmp_path}/run") == 2
    assert "pairs, and the limit is" in capsys.readouterr().err


@pytest.mark.slow
def test_batch_continues_after_photo_with_too_many_circles(input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(circles, "MAX_CIRCLES", 1)
    photos = (input_directory / "part.png", save_bracket_photo(tmp_path / "one.png", bore_mm=-1))
    assert (
        run_command("circles", f"--out={tmp_path}/o.csv", CALIBRATION_FLAG, FLAT_FLAG, *photos) == 1
    )
    statuses = [row["status"] for row in read_csv_rows(tmp_path / "o.csv")]
    assert statuses == ["unsuitable_photo", "ok"]
