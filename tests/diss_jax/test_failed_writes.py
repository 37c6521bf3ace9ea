"""A full disk or SIGKILL during any write leaves the previous results intact."""

import contextlib
import itertools
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from diss_jax.inspection.demo import render_mirror_ball
from diss_jax.labels import coco
from diss_jax.photometry.lights import write_lights
from diss_jax.photometry.manifest import load_recorded_stereo
from diss_jax.simulation.render import LIGHTS
from metrology_core.errors import InputError
from metrology_core.io import tables
from metrology_core.io.archives import ArchiveFormat
from metrology_core.training.summary_writer import open_summary_writer
from tests.helpers import run_command, save_image

NORMALS_ARGUMENTS = ["normals", "--lights=lights.txt", "--method=least_squares"]
COMMANDS = [
    ["lights", "--out=calibrated.txt", "in/a"],
    [*NORMALS_ARGUMENTS, "--out=n.npy", "in/a"],
    [*NORMALS_ARGUMENTS, "--out=maps", "in"],
    ["labels", "--labels=labels.csv", "--out=labels.html"],
]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, photo in enumerate(render_mirror_ball(np.random.default_rng(0))[:, ::3, ::3]):
        for name in "ab":
            save_image(tmp_path / f"in/{name}/{index}.png", photo)
    write_lights(tmp_path / "lights.txt", LIGHTS)
    (tmp_path / "labels.csv").write_text("image,keypoint,x,y\nin/a/0.png,p,5,5")
    return tmp_path


def read_all_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@contextlib.contextmanager
def simulate_full_disk():
    """Limits every file to 150 bytes."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("arguments", COMMANDS, ids=" ".join)
def test_command_reports_full_disk_and_modifies_no_file(working_directory, arguments, capsys):
    assert run_command(*arguments) < 2
    original_files = read_all_files(working_directory)
    with simulate_full_disk():
        exit_code = run_command(*arguments)
    message = capsys.readouterr().err
    assert exit_code == 2 and "cannot be written" in message and "free space" in message
    assert "(None)" not in message and ".partial" not in message
    assert read_all_files(working_directory) == original_files


@pytest.mark.parametrize(
    ("arguments", "name"),
    list(zip(COMMANDS, ["calibrated.txt", "n.npy", "maps/a.png", "labels.html"], strict=True)),
)
def test_command_does_not_replace_its_edited_output(working_directory, arguments, name, capsys):
    assert run_command(*arguments) < 2
    Path(name).write_bytes(Path(name).read_bytes() + b"\n")
    original_files = read_all_files(working_directory)
    assert run_command(*arguments) == 2
    assert f"{name}: the file was edited" in capsys.readouterr().err
    assert read_all_files(working_directory) == original_files


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: tables.write_table(path, ["a"], [[1.5]] * 5000),
        lambda path: coco.write_coco(path, "stud", ["tip"], [("a.png", (9, 9), np.ones((1, 2)))]),
        lambda path: ArchiveFormat("a", "model", 1, "").write_archive(
            path, {}, {"a": np.ones(5000)}
        ),
    ],
)
def test_existing_file_is_preserved_on_full_disk(tmp_path, write_file):
    path = tmp_path / "old"
    path.write_text("old")
    with pytest.raises(InputError, match=r"old: [\w ]*cannot be written"), simulate_full_disk():
        write_file(path)
    assert read_all_files(tmp_path) == {path: b"old"}


# Runs the command in argv[2:], and kills itself at rename number argv[1] into `maps`.
KILL_SCRIPT = """
import itertools, os, signal, sys
from diss_jax.main import parse_arguments
from metrology_core.cli.application import run_command

rename_counter = itertools.count()

def kill_at_rename(event, args):
    is_result = event == "os.rename" and os.path.dirname(args[1]) == "maps"
    if is_result and next(rename_counter) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_rename)
run_command(parse_arguments(sys.argv[1:]))
"""


@pytest.mark.slow
def test_maps_and_manifest_stay_consistent_when_normals_is_killed(working_directory):
    arguments = [*NORMALS_ARGUMENTS, "--out=maps", "in"]
    gamma_by_content = {}
    for gamma in (2, 1):
        assert run_command(*arguments, f"--gamma={gamma}") < 2
        gamma_by_content[Path("maps/a.png").read_bytes()] = gamma
    for rename_index in itertools.count():
        command = [sys.executable, "-c", KILL_SCRIPT, str(rename_index), *arguments, "--gamma=2"]
        exit_code = subprocess.run(command, check=False).returncode
        if exit_code == 0:
            break
        assert exit_code == -signal.SIGKILL
        for path in (Path("maps/a.png"), Path("maps/b.png")):
            gamma = gamma_by_content[path.read_bytes()]
            stereo = load_recorded_stereo(path)
            assert stereo is None or stereo.gamma == gamma
        assert run_command(*arguments) < 2 and load_recorded_stereo(path).gamma == 1
    assert rename_index == 4
    assert load_recorded_stereo(path).gamma == gamma_by_content[path.read_bytes()] == 2


def test_summary_writer_raises_on_full_disk_without_blocking(tmp_path):
    with open_summary_writer(tmp_path / "curves", 1) as write_scalars:
        write_scalars(1, {"stage/loss": 0.5})
        assert b"stage/loss" in b"".join(read_all_files(tmp_path).values())
        with (
            pytest.raises(InputError, match=r"curves: [\w ]*cannot be written"),
            simulate_full_disk(),
        ):
            for step in range(100):
                write_scalars(step, {"stage/loss": 0.5})
