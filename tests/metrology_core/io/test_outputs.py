"""No command replaces another's output, an edited file, or only a part of its previous output."""

import shutil
from pathlib import Path

import pytest

from metrology_core.errors import InputError
from metrology_core.io import files, outputs
from metrology_core.io.output_signatures import has_output_signature

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
JPEG = b"\xff\xd8\xff"
# The start of each table as release 0.1.0 wrote it, without a manifest.
RELEASED_HEADERS = {
    "gauge": b"image,feature,value_mm,sigma_mm,nominal_mm,lower_mm,upper_mm,status,verdict\r\n",
    "circles": b"image,x,y,diameter_px,roundness_px,sigma_px,status\r\n",
    "measure": b"x1,y1,x2,y2,distance_mm,sigma_mm,status\r\n",
    "predict": b"image,region,keypoint,x,y,sigma_px,status\r\n",
    "inspect": b"part,station,stud,x_mm,y_mm,status,verdict,part_verdict\r\n",
    "calibrate --save_points": b"image,i,j,x,y\r\n",
}


def write_outputs(command, path, content=b"table", overlay_names=("a.jpg",), error=None):
    companion_paths = [path.parent / "out-overlays" / name for name in overlay_names]
    with outputs.stage_outputs(command, path, companion_paths) as staged_path:
        for name in overlay_names:
            files.write_bytes(staged_path.parent / "out-overlays" / name, JPEG + content)
        if error:
            raise error
        files.write_bytes(staged_path, content)


def read_all_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


def test_rerun_replaces_its_outputs_and_keeps_other_files(path):
    write_outputs("gauge", path)
    (path.parent / "out-overlays/mine.jpg").write_bytes(JPEG)
    write_outputs("gauge", path, b"new", ["b.jpg"])
    contents = read_all_files(path.parent)
    del contents[".out.csv.manifest"]
    assert contents == {
        "out.csv": b"new",
        "out-overlays/b.jpg": JPEG + b"new",
        "out-overlays/mine.jpg": JPEG,
    }


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("first_command", RELEASED_HEADERS)
def test_output_of_another_command_is_not_replaced(path, first_command, has_manifest):
    write_outputs(first_command, path, RELEASED_HEADERS[first_command])
    if not has_manifest:
        path.with_name(".out.csv.manifest").unlink()
    expected = read_all_files(path.parent)
    for command in RELEASED_HEADERS.keys() - {first_command}:
        with pytest.raises(InputError, match=f"out.csv: the file exists.* of {command}"):
            write_outputs(command, path, error=AssertionError("the check must precede the work"))
    assert read_all_files(path.parent) == expected


def test_edited_output_is_not_replaced_until_it_is_moved(path):
    header = RELEASED_HEADERS["predict"]
    write_outputs("predict", path, header)
    path.write_bytes(header + b"corrected")
    with pytest.raises(InputError, match="edited after predict wrote it"):
        write_outputs("predict", path)
    assert path.rename(path.with_name("labels.csv")).read_bytes() == header + b"corrected"
    write_outputs("predict", path)
    assert path.read_bytes() == b"table"


def test_file_that_is_saved_during_the_run_is_not_replaced(path):
    with pytest.raises(InputError), outputs.stage_outputs("gauge", path) as staged_path:
        files.write_bytes(staged_path, b"table")
        path.write_bytes(b"notes")
    assert read_all_files(path.parent) == {"out.csv": b"notes"}


@pytest.mark.parametrize("command", RELEASED_HEADERS)
def test_output_without_a_manifest_is_backed_up_once_and_replaced(path, command, caplog):
    write_outputs(command, path, RELEASED_HEADERS[command] + b"perhaps corrected")
    path.with_name(".out.csv.manifest").unlink()
    expected = read_all_files(path.parent)
    for _ in range(2):
        write_outputs(command, path, b"new")
    (backup_directory,) = path.parent.glob("out.csv-backup-*")
    assert read_all_files(backup_directory) == expected
    assert str(backup_directory) in caplog.text
    assert path.read_bytes() == b"new"


def test_released_calibration_is_recognised_but_a_model_or_photo_is_not(tmp_path):
    calibration_path = STORED_DIRECTORY / "planar/calibration-1/points.npz"
    assert has_output_signature("calibrate", calibration_path, is_overlay=False)
    model_path = STORED_DIRECTORY / "diss/model-1/precise.npz"
    assert not has_output_signature("calibrate", model_path, is_overlay=False)
    (tmp_path / "photo.jpg").write_bytes(JPEG)
    with pytest.raises(InputError, match="not an output of rectify"):
        write_outputs("rectify", tmp_path / "photo.jpg")


@pytest.mark.parametrize("error", [InputError("a", "b", "c"), KeyboardInterrupt()])
def test_failed_run_keeps_the_previous_outputs(path, error):
    write_outputs("gauge", path)
    expected = read_all_files(path.parent)
    with pytest.raises(type(error)):
        write_outputs("gauge", path, b"new", ["a.jpg", "b.jpg"], error)
    assert read_all_files(path.parent) == expected


@pytest.mark.parametrize("has_manifest", [True, False])
def test_table_that_is_locked_restores_the_previous_overlays(path, monkeypatch, has_manifest):
    write_outputs("gauge", path, RELEASED_HEADERS["gauge"])
    if not has_manifest:
        path.with_name(".out.csv.manifest").unlink()
    expected = read_all_files(path.parent)
    replace_file = Path.replace

    def replace_unless_locked(source, destination):
        if destination == path:  # as on Windows, while Excel has the table open
            raise PermissionError(13, "Permission denied")
        return replace_file(source, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    with pytest.raises(InputError, match=r"out\.csv: cannot be written"):
        write_outputs("gauge", path, b"new", ["a.jpg", "b.jpg"])
    assert read_all_files(path.parent) == expected


def test_moved_directory_of_outputs_can_be_rerun(tmp_path):
    write_outputs("gauge", tmp_path / "old/out.csv")
    shutil.move(tmp_path / "old", tmp_path / "new")
    write_outputs("gauge", tmp_path / "new/out.csv", b"new")
    assert (tmp_path / "new/out.csv").read_bytes() == b"new"
