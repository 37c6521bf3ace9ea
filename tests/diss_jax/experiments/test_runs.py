"""End-to-end runs on the rendered studs, through the command line."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from diss_jax.inference.model import load
from metrology_core.training import dispatch
from metrology_core.training.batches import select_loader
from tests.helpers import are_trees_equal, build_tiny_flags, run_command
from tests.training_helpers import launch_hosts, wait_for_checkpoint, wait_for_exit_codes

FREQUENT_CHECKPOINTS = {"runtime.checkpoint_every": 3}
# A shell starts background jobs with Ctrl-C ignored, and pytest may be such a job.
MAIN_SCRIPT = """import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("diss_jax.main", run_name="__main__")"""


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def assert_runs_close(directory, expected_directory):
    """Compares all recorded losses and the test error, allowing for the order of summation."""
    for stage in ("pretext", "regression"):
        losses = []
        for run_directory in (directory, expected_directory):
            (path,) = run_directory.glob(f"checkpoints/{stage}/*/history/metadata")
            losses.append(np.array(json.loads(path.read_text())["loss"]))
        np.testing.assert_allclose(*losses, rtol=1e-4)
    errors_px = [
        read_metrics(run_directory)["mean_error_px"]
        for run_directory in (directory, expected_directory)
    ]
    np.testing.assert_allclose(*errors_px, atol=0.01)


@pytest.fixture(scope="module")
def reference_workdir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    assert run_command(f"--workdir={directory}", *build_tiny_flags(FREQUENT_CHECKPOINTS)) in (0, 1)
    return directory


@pytest.mark.slow
def test_run_writes_metrics_report_and_scalars(reference_workdir):
    metrics = read_metrics(reference_workdir)["types"]["S"]
    assert metrics["adversary"] and metrics["scored_images"] == 5
    assert set(metrics["pretext"]["puzzle_accuracy"]) == {"normals", "photos"}
    assert "Type S: Worst cases" in (reference_workdir / "report.html").read_text(encoding="utf-8")
    assert {path.parent.name for path in reference_workdir.glob("S/tensorboard/*/events*")} == {
        "pretext",
        "regression",
    }


@pytest.mark.slow
def test_run_killed_in_every_stage_matches_uninterrupted_run(reference_workdir, tmp_path):
    arguments = [f"--workdir={tmp_path}", *build_tiny_flags(FREQUENT_CHECKPOINTS)]
    # The regression's step 3 is frozen, and its step 9 is fine-tuning.
    for stage, step, signal_number in [
        ("pretext", 3, signal.SIGKILL),
        ("pretext", 12, signal.SIGINT),
        ("regression", 3, signal.SIGKILL),
        ("regression", 9, signal.SIGKILL),
    ]:
        with subprocess.Popen([sys.executable, "-c", MAIN_SCRIPT, *arguments]) as process:
            wait_for_checkpoint(process, tmp_path / "S/checkpoints" / stage, step)
            process.send_signal(signal_number)
        assert process.returncode == (3 if signal_number == signal.SIGINT else -signal_number)
        assert not (tmp_path / "metrics.json").exists()
    run_command(*arguments)
    assert are_trees_equal(load(tmp_path / "S").params, load(reference_workdir / "S").params)
    assert read_metrics(tmp_path) == read_metrics(reference_workdir)


@pytest.mark.slow
def test_tf_data_workers_exit_with_parent_and_resume(reference_workdir, tmp_path):
    overrides = {"studs.types": "S,B", "runtime.workers": 2, "runtime.loader": "tfdata"}
    arguments = [f"--workdir={tmp_path}", *build_tiny_flags(FREQUENT_CHECKPOINTS | overrides)]
    python = [sys.executable, "-m", "diss_jax.main"]
    with subprocess.Popen([*python, *arguments], stderr=subprocess.PIPE) as process:
        wait_for_checkpoint(process, tmp_path / "S/checkpoints/pretext", 3)
        process.kill()
        process.communicate(timeout=60)  # the pipe closes once the workers have exited too
    assert not list(tmp_path.glob("*/model.npz"))
    run_command(*arguments)
    assert read_metrics(tmp_path)["types"]["S"] == read_metrics(reference_workdir)["types"]["S"]


@pytest.mark.slow
def test_resuming_across_devices_and_hosts_matches_single_device(reference_workdir, tmp_path):
    # Each host has a separate directory, as on machines that share no disk.
    arguments = [
        "-m",
        "diss_jax.main",
        f"--workdir={tmp_path}/HOST",
        *build_tiny_flags(FREQUENT_CHECKPOINTS),
    ]
    first_workdir = tmp_path / "host0"
    with launch_hosts(arguments, 1, device_count=4) as (single_host,):
        wait_for_checkpoint(single_host, first_workdir / "S/checkpoints/pretext", 9)
        single_host.terminate()
        assert wait_for_exit_codes([single_host]) == [3]
    with launch_hosts(arguments, 2, device_count=1) as (first, second):
        wait_for_checkpoint(first, first_workdir / "S/checkpoints/regression", 3)
        second.kill()
        assert wait_for_exit_codes([first]) not in ([0], [1])
    assert not (first_workdir / "metrics.json").exists()
    with launch_hosts(arguments, 2, device_count=1) as processes:
        assert wait_for_exit_codes(processes) in ([0, 0], [1, 1])
    assert_runs_close(first_workdir / "S", reference_workdir / "S")
    assert (first_workdir / "report.html").exists() and not (tmp_path / "host1").exists()


@pytest.mark.slow
def test_vectorised_multi_step_training_matches_single_run(
    reference_workdir, tmp_path, monkeypatch
):
    monkeypatch.setattr(dispatch, "is_accelerator", lambda: True)
    overrides = {"studs.types": "B,S", "runtime.members": 2}
    assert run_command(
        f"--workdir={tmp_path}", *build_tiny_flags(FREQUENT_CHECKPOINTS | overrides)
    ) in (0, 1)
    assert_runs_close(tmp_path / "S", reference_workdir / "S")
    assert list(tmp_path.glob("together-*/tensorboard/*")) and not list(tmp_path.glob("S/tensorb*"))


@pytest.mark.slow
def test_default_loader_falls_back_without_tensorflow(
    reference_workdir, tmp_path, monkeypatch, capsys, request
):
    for module_name in ("tensorflow", "tensorflow_datasets"):
        monkeypatch.setitem(sys.modules, module_name, None)  # as if it were not installed
    select_loader.cache_clear()
    request.addfinalizer(select_loader.cache_clear)
    flags = [flag for flag in build_tiny_flags(FREQUENT_CHECKPOINTS) if ".loader=" not in flag]
    assert run_command(f"--workdir={tmp_path}", *flags) in (0, 1)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "TensorFlow" in line]
    assert "TensorFlow is not installed: using the memory loader" in line
    assert are_trees_equal(load(tmp_path / "S").params, load(reference_workdir / "S").params)
    assert read_metrics(tmp_path) == read_metrics(reference_workdir)


@pytest.mark.slow
def test_resume_rejects_changed_seed_but_accepts_runtime_changes(reference_workdir, capsys):
    expected_metrics = read_metrics(reference_workdir)
    assert run_command(f"--workdir={reference_workdir}", *build_tiny_flags({"seed": 1})) == 2
    assert "seed was 0 and is now 1" in capsys.readouterr().err
    assert run_command(f"--workdir={reference_workdir}", *build_tiny_flags()) in (0, 1)
    assert read_metrics(reference_workdir) == expected_metrics


@pytest.mark.slow
def test_diverging_run_exits_with_4_and_writes_no_model(tmp_path, capsys):
    overrides = {"method": "sl", "regression.learning_rate": 1e20}
    assert run_command(f"--workdir={tmp_path}", *build_tiny_flags(overrides)) == 4
    assert "not finite" in capsys.readouterr().err
    assert (tmp_path / "S/checkpoints/regression/0").is_dir()
    assert not (tmp_path / "S/model.npz").exists()


@pytest.mark.slow
def test_compare_shares_pretexts_resumes_and_matches_a_single_run(
    reference_workdir, tmp_path, capsys
):
    arguments = ["compare", f"--workdir={tmp_path}", *build_tiny_flags(), "--types=S"]
    assert run_command(*arguments, "--alphas=0.5", "--seeds=1") == 0
    assert "Expected time" in capsys.readouterr().err
    assert run_command(*arguments, "--alphas=0.5,0.75", "--seeds=1") == 0
    captured = capsys.readouterr()
    assert "8 runs, of which 4 are still to do" in captured.err
    assert "Table 2" in captured.out and "| 75%" in captured.out
    assert len(list(tmp_path.glob("*/*/checkpoints/pretext"))) == 5  # RSS's serves both alphas
    assert read_metrics(tmp_path / "runs/S-diss-alpha0.5-seed0") == read_metrics(
        reference_workdir / "S"
    )
    assert (tmp_path / "figure6.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=absent.py", "absent.py: there is no such config"),
        ("--config.pretext.update=3", "update"),
        ("--config.pretext.updates=0.5", "0.5"),
        ("--config=alpha05 --config.pretext.tile_px=60", "from 23 to 42"),
        ("--config.method=best", "one of diss, sl, rss, nrss"),
        ("--config.studs.types=S,X", "some of N,P,S,T,B"),
        ("--photos=somewhere", "Add --labels"),
        ("--labels=absent.csv", "absent.csv: cannot be read"),
    ],
)
def test_invalid_flag_prints_one_line_and_creates_no_workdir(tmp_path, capsys, flags, message):
    assert run_command(*flags.split(), f"--workdir={tmp_path / 'run'}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()
