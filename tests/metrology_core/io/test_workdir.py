import pytest

from metrology_core.errors import InputError
from metrology_core.io.workdir import acquire_workdir


def test_workdir_accepts_only_its_stored_identity(tmp_path):
    for _ in range(2):
        with acquire_workdir(tmp_path, {"model": {"widths": (1, 2)}}):
            (tmp_path / "result").touch()
    with (
        pytest.raises(InputError, match=r"model.widths was \[1, 2\] and is now \[1, 3\]"),
        acquire_workdir(tmp_path, {"model": {"widths": (1, 3)}}),
    ):
        pass


def test_identity_comparison_skips_only_ignored_keys(tmp_path):
    with acquire_workdir(tmp_path, {"seed": 0, "unused": {"steps": 5}}):
        pass
    with acquire_workdir(tmp_path, {"seed": 0}, ignored_keys={"unused.steps"}):
        pass
    with (
        pytest.raises(InputError, match=r"run: seed was 0 and is now 1\."),
        acquire_workdir(tmp_path, {"seed": 1}, ignored_keys={"unused.steps"}),
    ):
        pass


def test_version_1_identity_may_lack_a_setting_added_since(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1, "model": {"depth": 2}}')
    with (
        pytest.raises(InputError, match=r"run: model.depth was 2 and is now 3\."),
        acquire_workdir(tmp_path, {"model": {"depth": 3, "added": 0}}),
    ):
        pass
    with acquire_workdir(tmp_path, {"model": {"depth": 2, "added": 0}}):
        pass
    with (
        pytest.raises(InputError, match=r"model.added was 0 and is now 1"),
        acquire_workdir(tmp_path, {"model": {"depth": 2, "added": 1}}),
    ):
        pass


def test_directory_with_unrelated_files_is_not_modified(tmp_path):
    (tmp_path / "report.html").write_text("unrelated")
    with pytest.raises(InputError, match="holds files but no run"), acquire_workdir(tmp_path, {}):
        pass
    assert [file.name for file in tmp_path.iterdir()] == ["report.html"]


def test_workdir_cannot_be_acquired_concurrently(tmp_path):
    with (
        acquire_workdir(tmp_path, {}),
        pytest.raises(InputError, match="another run"),
        acquire_workdir(tmp_path, {}),
    ):
        pass
