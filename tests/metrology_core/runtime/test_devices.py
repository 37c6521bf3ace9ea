"""Training on several devices and hosts, compared with one device.

Run as a module, this file is the program of each host.
"""

import argparse
import dataclasses
import pickle
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from metrology_core.cli import application, launch
from metrology_core.errors import InputError, StoppedError
from metrology_core.io.row_arrays import RowArray
from metrology_core.io.workdir import acquire_workdir
from metrology_core.training import dispatch, input_pipeline
from metrology_core.training.batches import BatchSampler, load_batches_from_memory
from metrology_core.training.loop import run_stage
from tests.training_helpers import (
    assert_close,
    build_sum_stage,
    build_ten_fold_stage,
    build_voting_stage,
    inject_signal,
    launch_hosts,
    run_sum_stage,
    wait_for_exit_codes,
)

PROGRAM = ["-m", "tests.metrology_core.runtime.test_devices"]


def train_stage(stage, workdir):
    return run_stage(stage, {}, workdir, load_batches_from_memory, checkpoint_every=10)


def train_on_device_subsets(args):
    all_devices = jax.devices()
    with mock.patch("jax.devices", return_value=all_devices[:4]):
        fold_results = [train_stage(build_ten_fold_stage(), args.workdir / "4")]
        with pytest.raises(StoppedError):
            train_stage(inject_signal(build_ten_fold_stage()), args.workdir / "4-8")
        voting_results = [train_stage(build_voting_stage(), args.workdir / "4")]
    fold_results.append(train_stage(build_ten_fold_stage(), args.workdir / "8"))
    fold_results.append(train_stage(build_ten_fold_stage(), args.workdir / "4-8"))  # resumed on 8
    with mock.patch("jax.devices", return_value=all_devices[:1]):
        voting_results.append(train_stage(build_voting_stage(), args.workdir / "1"))
    results = len(all_devices), fold_results, voting_results
    (args.workdir / "results").write_bytes(pickle.dumps(results))


def terminate_second_host(args):
    with launch.launch_training(args, args.workdir) as workdir:
        if args.host:  # before the stage starts, when the first host cannot yet be notified
            signal.raise_signal(signal.SIGTERM)
        train_stage(build_ten_fold_stage(), workdir)


def raise_on_first_host(args):
    with launch.launch_training(args, args.workdir) as workdir:
        if not args.host:
            raise InputError(workdir, "the directory is invalid", "Choose another directory")
        train_stage(build_ten_fold_stage(), workdir)


def build_indexed_stage():
    """Returns 10 steps, of which step n sums the rows 4n to 4n + 3, each equal to its index."""
    rows = RowArray.from_source(np.arange(40, dtype="f4"))
    sampler = BatchSampler({"x": rows}, lambda step: {"x": 4 * step + np.arange(4)})
    return dataclasses.replace(build_sum_stage(range(10)), sampler=sampler)


def stream_and_record_rows(args):
    with (
        launch.launch_training(args, args.workdir) as workdir,
        mock.patch.object(input_pipeline, "MAX_RESIDENT_BYTES", 0),
        mock.patch.object(
            RowArray, "__getitem__", autospec=True, side_effect=RowArray.__getitem__
        ) as read_rows,
    ):
        params, _ = run_sum_stage(build_indexed_stage(), workdir)
    row_indices = {int(index) for call in read_rows.call_args_list for index in call.args[1]}
    results = float(params["total"]), row_indices
    args.workdir.with_suffix(".pickle").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def single_device_result(tmp_path_factory):
    return train_stage(build_ten_fold_stage(), tmp_path_factory.mktemp("single_device"))


@pytest.mark.slow
def test_padded_and_resharded_training_matches_single_device(single_device_result, tmp_path):
    arguments = [*PROGRAM, "train_on_device_subsets", tmp_path]
    with launch_hosts(arguments, 1, device_count=8) as processes:
        assert wait_for_exit_codes(processes) == [0]
    device_count, fold_results, voting_results = pickle.loads((tmp_path / "results").read_bytes())
    assert (device_count, len(fold_results)) == (8, 3)
    for result in fold_results:
        assert_close(result, single_device_result)
    (sharded_params, sharded_history), (expected_params, expected_history) = voting_results
    assert_close(sharded_history, expected_history)
    assert_close(sharded_params, expected_params, 1e-3)


@pytest.mark.slow
def test_sigterm_on_one_host_saves_all_folds_and_stops_both(single_device_result, tmp_path):
    arguments = [*PROGRAM, "terminate_second_host", tmp_path]
    with launch_hosts(arguments, 2, device_count=2) as processes:
        assert wait_for_exit_codes(processes) == [3, 3]
    assert [path.name for path in tmp_path.glob("checkpoints/mlp/*")] == ["10"]
    assert_close(train_stage(build_ten_fold_stage(), tmp_path), single_device_result)


@pytest.mark.slow
def test_input_error_on_one_host_terminates_both(tmp_path, capfd):
    with launch_hosts([*PROGRAM, "raise_on_first_host", tmp_path], 2, device_count=1) as processes:
        first_exit_code, second_exit_code = wait_for_exit_codes(processes)
    assert first_exit_code == 2
    assert second_exit_code != 0
    assert "the directory is invalid" in capfd.readouterr().err


@pytest.mark.slow
def test_hosts_resume_from_workdir_of_host_1_and_read_only_their_rows(tmp_path):
    with acquire_workdir(tmp_path / "host1", {}), pytest.raises(StoppedError):
        stage = inject_signal(build_indexed_stage())
        run_stage(stage, {"total": np.float32(1000)}, tmp_path / "host1", None, checkpoint_every=4)
    arguments = [*PROGRAM, "stream_and_record_rows", tmp_path / "HOST"]
    with launch_hosts(arguments, 2, device_count=1) as processes:
        assert wait_for_exit_codes(processes) == [0, 0]
    for host in range(2):
        total, row_indices = pickle.loads((tmp_path / f"host{host}.pickle").read_bytes())
        assert total == 1000 + sum(range(40))  # a restart would begin at 0, not at 1000
        assert row_indices == {index for index in range(40) if index % 4 // 2 == host}
    assert [path.name for path in tmp_path.glob("host1/checkpoints/sum/*")] == ["10"]
    assert not (tmp_path / "host0").exists()


@pytest.mark.slow
def test_multi_step_dispatch_matches_single_step(single_device_result, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "is_accelerator", lambda: True)
    assert_close(train_stage(build_ten_fold_stage(), tmp_path), single_device_result)


@pytest.mark.parametrize(
    "flags", [["--hosts=2"], ["--coordinator=127.0.0.1:1", "--hosts=2", "--host=2"]]
)
def test_inconsistent_host_flags_are_rejected(flags, tmp_path, capsys):
    with mock.patch("jax.distributed.initialize") as initialize:
        assert main(["raise_on_first_host", str(tmp_path), *flags]) == 2
    assert "--host counts from 0" in capsys.readouterr().err
    assert not initialize.called


def main(argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=globals().get)
    parser.add_argument("workdir", type=Path)
    launch.add_distributed_flags(parser.add_argument)
    return application.run_command(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
