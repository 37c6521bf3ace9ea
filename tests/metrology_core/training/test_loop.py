"""The training loop: sampling, resuming, termination, failures and vectorised stages."""

import dataclasses
import os
import signal
import sys
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from metrology_core.errors import InputError, StoppedError, TrainingError
from metrology_core.runtime import signals
from metrology_core.training import dispatch
from metrology_core.training.batches import (
    import_tensorflow,
    load_batches_from_memory,
    sample_shuffled_indices,
)
from metrology_core.training.loop import (
    count_remaining_steps,
    measure_step_seconds,
    run_stages_vectorised,
)
from tests.training_helpers import (
    accumulate_batch,
    build_sum_stage,
    inject_signal,
    run_sum_stage,
)

INITIAL_PARAMS = {"total": np.float32(0)}


def accumulate_with_zero_loss(state, batch):
    return accumulate_batch(state, batch)[0], {"loss": 0.0}


@pytest.mark.parametrize(("example_count", "batch_size"), [(7, 3), (3, 7), (4, 4), (1, 2)])
def test_each_epoch_contains_every_example_once(example_count, batch_size):
    steps = range(example_count)
    batches = [sample_shuffled_indices((1,), step, example_count, batch_size) for step in steps]
    epochs = np.concatenate(batches).reshape(batch_size, example_count)
    assert (np.sort(epochs) == np.arange(example_count)).all()


def test_interrupted_stage_resumes_from_checkpoint(tmp_path):
    stage = build_sum_stage(range(10))
    select_step_fn = mock.Mock(wraps=stage.select_step_fn)
    recording_stage = dataclasses.replace(stage, select_step_fn=select_step_fn)

    with pytest.raises(KeyboardInterrupt):
        run_sum_stage(inject_signal(stage, signal.SIGINT, first_step=6), tmp_path)
    for _ in range(2):
        params, history = run_sum_stage(recording_stage, tmp_path)
        assert params["total"] == 45
        assert np.array_equal(history["loss"], [(4, 1.5), (8, 5.5), (10, 8.5)])
    assert select_step_fn.call_args_list == [mock.call(step) for step in range(4, 10)]
    event_files = (tmp_path / "tensorboard" / "sum").iterdir()
    assert any(b"sum/loss" in path.read_bytes() for path in event_files)


@pytest.mark.parametrize(
    ("step_fn", "message"),
    [
        (accumulate_batch, "loss is not finite at step 6"),
        (accumulate_with_zero_loss, "parameter is not"),
    ],
)
def test_non_finite_value_raises_and_keeps_last_finite_checkpoint(tmp_path, step_fn, message):
    with pytest.raises(TrainingError, match=message):
        run_sum_stage(build_sum_stage([1, 1, 1, 1, 1, np.nan, 1, 1, 1], step_fn), tmp_path)
    with ocp.CheckpointManager(tmp_path / "checkpoints" / "sum") as checkpoints:
        assert list(checkpoints.all_steps()) == [4]
    assert run_sum_stage(build_sum_stage([9] * 4), tmp_path)[0]["total"] == 4


def test_corrupt_checkpoint_error_names_its_directory(tmp_path):
    run_sum_stage(build_sum_stage([1, 2]), tmp_path)
    for path in (tmp_path / "checkpoints/sum/2/state").rglob("*"):
        if path.is_file():
            path.write_bytes(b"x")
    with pytest.raises(InputError, match="checkpoints/sum: the checkpoint is damaged"):
        run_sum_stage(build_sum_stage([1, 2]), tmp_path)


@pytest.mark.parametrize("multi_step", [False, True])
def test_sigterm_saves_between_checkpoints_and_resumes_exactly(tmp_path, monkeypatch, multi_step):
    monkeypatch.setattr(dispatch, "is_accelerator", lambda: multi_step)
    monkeypatch.setattr(dispatch, "get_chunk_steps", lambda: 3)
    stage = build_sum_stage(range(10))
    original_handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(StoppedError, match="Run the same command again"):
        run_sum_stage(inject_signal(stage), tmp_path)
    assert count_remaining_steps(stage, tmp_path) == 7
    assert signal.getsignal(signal.SIGTERM) is original_handler
    params, history = run_sum_stage(stage, tmp_path)
    assert params["total"] == 45
    assert history["loss"] == [(3, 1), (4, 3), (8, 5.5), (10, 8.5)]


def test_sigterm_during_initial_save_is_not_reported_as_write_error(tmp_path, monkeypatch):
    monkeypatch.setattr(
        ocp.CheckpointManager, "save", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(StoppedError), signals.stop_on_sigterm():
        run_sum_stage(build_sum_stage([1, 2]), tmp_path)


@pytest.mark.parametrize(
    ("target", "side_effect"),
    [
        ("shutil.disk_usage", lambda _: mock.Mock(free=1000)),
        ("orbax.checkpoint.CheckpointManager.save", OSError(28, "No space left on device")),
        ("tensorboardX.record_writer.RecordWriter.write", OSError(28, "No space left on device")),
    ],
)
def test_full_disk_loses_only_steps_since_last_checkpoint(tmp_path, target, side_effect):
    stage = build_sum_stage(range(10))
    with pytest.raises(StoppedError):
        run_sum_stage(inject_signal(stage), tmp_path)
    with mock.patch(target, side_effect=side_effect), pytest.raises(InputError, match="space"):
        run_sum_stage(stage, tmp_path)
    assert count_remaining_steps(stage, tmp_path) == 6
    assert run_sum_stage(stage, tmp_path)[0]["total"] == 45


def test_vectorised_models_keep_separate_data_and_params_and_resume(tmp_path):
    shared_values = np.arange(6, dtype="f4")
    runs = {
        tmp_path / name: (build_sum_stage(values), {"total": np.float32(initial_total)})
        for name, values, initial_total in [
            ("a", shared_values, 0),
            ("b", np.full(6, 7, "f4"), 100),
            ("c", shared_values, 200),
        ]
    }
    stopped_runs = {path: (inject_signal(stage), params) for path, (stage, params) in runs.items()}
    with pytest.raises(StoppedError):
        run_stages_vectorised(stopped_runs, tmp_path, load_batches_from_memory, 4)
    results = run_stages_vectorised(runs, tmp_path, load_batches_from_memory, 4)
    restored = [run_sum_stage(stage, workdir, loader=None) for workdir, (stage, _) in runs.items()]
    assert [params["total"] for params, _ in restored] == [15, 142, 215]
    assert [history["loss"][-1] for _, history in restored] == [(6, 4.5), (6, 7), (6, 4.5)]
    assert results == dict(zip(runs, restored, strict=True))
    assert not list(tmp_path.glob("together-*/checkpoints"))


def test_vectorised_results_include_finished_and_single_unfinished_runs(tmp_path):
    stage = build_sum_stage([1, 2])
    run_sum_stage(stage, tmp_path / "finished")
    runs = {tmp_path / name: (stage, {"total": np.float32(10)}) for name in ("finished", "new")}
    results = run_stages_vectorised(runs, tmp_path, load_batches_from_memory, 4)
    assert [params["total"] for params, _ in results.values()] == [3, 13]


def test_out_of_memory_error_names_setting_to_lower(tmp_path):
    memory_error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: allocating 9 GiB\nBuffers: ...")
    stage = build_sum_stage([1, 2], mock.Mock(side_effect=memory_error))
    with pytest.raises(InputError, match=r"out of memory \(.*9 GiB\)\. Lower the batch size"):
        run_sum_stage(stage, tmp_path)
    with pytest.raises(InputError, match="out of memory"):
        measure_step_seconds(stage, INITIAL_PARAMS)
    runs = {tmp_path / name: (stage, INITIAL_PARAMS) for name in "ab"}
    with pytest.raises(InputError, match=r"Lower --config\.runtime\.members to under 2"):
        run_stages_vectorised(runs, tmp_path, load_batches_from_memory, 4)
    failing_step_fn = mock.Mock(side_effect=jax.errors.JaxRuntimeError("INTERNAL: another fault"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="another fault"):
        run_sum_stage(build_sum_stage([1, 2], failing_step_fn), tmp_path)


@pytest.mark.parametrize(("level", "expected"), [("1", "2"), ("0", "0")])
def test_import_tensorflow_overrides_only_jaxs_default_log_level(monkeypatch, level, expected):
    monkeypatch.setitem(sys.modules, "tensorflow", mock.Mock(__spec__=mock.Mock()))
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", level)
    import_tensorflow()
    assert os.environ["TF_CPP_MIN_LOG_LEVEL"] == expected


def test_import_tensorflow_hides_gpus(monkeypatch):
    tf = mock.Mock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "tensorflow", tf)
    assert import_tensorflow() is tf
    tf.config.set_visible_devices.assert_called_once_with([], "GPU")
