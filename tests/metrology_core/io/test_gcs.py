"""`gs://` paths, with a local directory behind epath instead of gcsfs."""

import argparse
import contextlib
import json
import shutil
import threading
from pathlib import Path

import pytest
from etils.epath import backend, gpath
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from metrology_core.cli import application
from metrology_core.cli.launch import launch_training
from metrology_core.errors import InputError, StoppedError
from metrology_core.io import gcs
from tests.training_helpers import build_sum_stage, inject_signal, run_sum_stage

WORKDIR = Path("gs://bucket/run")
SINGLE_HOST = argparse.Namespace(coordinator=None, hosts=None, host=None, distributed=False)


class FakeGcsFileSystem(DirFileSystem):
    """Like gcsfs, accepts paths with gs:// and lists them without."""

    def _join(self, path):
        return super()._join(str(path).removeprefix("gs://"))


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    file_system = FakeGcsFileSystem(str(tmp_path), LocalFileSystem())
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: file_system)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


def write_files(directory, text_by_name):
    for name, text in text_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {file.relative_to(directory).as_posix(): file.read_text() for file in files}


def run_recording_command(**flags):
    """Returns the exit code, and the flags that the command's handler received."""
    received_flags = {}
    args = argparse.Namespace(run=lambda args: received_flags.update(vars(args)), **flags)
    return application.run_command(args), received_flags


def test_labels_are_fetched_with_siblings_and_refetched_incrementally(bucket):
    write_files(
        bucket, {"set/labels.csv": "1", "set/maps/a.png": "2", "set/old/b.png": "3", "c.png": "4"}
    )
    flags = {"labels": Path("gs://bucket/set/labels.csv"), "paths": [Path("gs://bucket/c.png")]}
    _, received_flags = run_recording_command(**flags)
    local_copy = received_flags["labels"].parent
    assert read_files(local_copy) == read_files(bucket / "set")
    assert received_flags["paths"][0].read_text() == "4"

    original_inode = (local_copy / "maps/a.png").stat().st_ino
    shutil.rmtree(bucket / "set/old")
    write_files(bucket, {"set/labels.csv": "longer"})
    run_recording_command(**flags)
    assert read_files(local_copy) == read_files(bucket / "set")
    assert not (local_copy / "old").exists()
    assert (local_copy / "maps/a.png").stat().st_ino == original_inode


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("model", "gs://bucket/no: the path cannot be reached"),
        ("out", "--out: gs://bucket/no is in a bucket"),
    ],
)
def test_missing_input_and_remote_output_are_rejected(flag, message, capsys):
    assert run_recording_command(**{flag: Path("gs://bucket/no")}) == (2, {})
    assert message in capsys.readouterr().err


def test_preempted_run_resumes_without_local_cache(bucket, tmp_path):
    with pytest.raises(StoppedError), launch_training(SINGLE_HOST, WORKDIR) as directory:
        run_sum_stage(inject_signal(build_sum_stage(range(10))), directory)
    shutil.rmtree(tmp_path / "cache")
    with launch_training(SINGLE_HOST, WORKDIR) as directory:
        params, _ = run_sum_stage(build_sum_stage([99] * 4 + [*range(4, 10)]), directory)
    assert params["total"] == 45
    stage_directory = bucket / "run/checkpoints/sum"
    files = (path for path in stage_directory.rglob("*") if path.is_file())
    assert {file.relative_to(stage_directory).parts[0] for file in files} == {"10"}


def test_checkpoint_replaced_during_upload_is_uploaded_completely(bucket, monkeypatch):
    manifest_written = threading.Event()
    rename_lock = threading.Lock()
    original_write_bytes = gpath.PosixGPath.write_bytes
    manifests = []

    def replace_checkpoint_and_write(path, content):
        if rename_lock.acquire(blocking=False):  # only on the first upload
            (directory / "1").rename(directory / "2")
        return original_write_bytes(path, content)

    def record_manifest(path, text):
        if names := json.loads(text):
            manifests.append(names)
            manifest_written.set()

    monkeypatch.setattr(gcs, "_UPLOAD_INTERVAL_S", 0.01)
    with gcs.mirror_workdir(WORKDIR) as directory:
        monkeypatch.setattr(gpath.PosixGPath, "write_bytes", replace_checkpoint_and_write)
        monkeypatch.setattr(gpath.PosixGPath, "write_text", record_manifest)
        write_files(directory, {"1.orbax-checkpoint-tmp/a": "1", "1.orbax-checkpoint-tmp/b": "2"})
        (directory / "1.orbax-checkpoint-tmp").rename(directory / "1")
        assert manifest_written.wait(60)
    assert (manifests[0], manifests[-1]) == (["1/a", "1/b"], ["2/a", "2/b"])
    assert read_files(bucket / "run") == {"2/a": "1", "2/b": "2", "manifest.json": "[]"}


def test_active_mirror_is_unaffected_by_fetch_and_second_run():
    with gcs.mirror_workdir(WORKDIR) as directory:
        write_files(directory, {"pending": "1"})
        gcs.fetch_path(WORKDIR)
        with pytest.raises(InputError, match="gs://bucket/run: another run is using the directory"):
            contextlib.ExitStack().enter_context(gcs.mirror_workdir(WORKDIR))
        assert read_files(directory) == {"pending": "1"}


def test_directory_with_unrelated_files_is_not_modified(bucket):
    write_files(bucket, {"run/photo.png": "1"})
    with pytest.raises(InputError, match="holds files but no run"), gcs.mirror_workdir(WORKDIR):
        pass
    assert read_files(bucket) == {"run/photo.png": "1"}
