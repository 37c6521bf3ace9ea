"""Resident and streamed input: equal results, resuming, transfer counts and damaged data."""

import dataclasses
import itertools
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from metrology_core.runtime.devices import ShardingStrategy
from metrology_core.training import dispatch, input_pipeline
from metrology_core.training.batches import LOADERS, BatchSampler, sample_shuffled_indices
from tests.training_helpers import accumulate_batch, build_sum_stage, inject_signal, run_sum_stage

VALUES = np.arange(7 * 16, dtype="f4").reshape(7, 16) ** 2
BATCH_SIZE = 3
BATCH_BYTES = BATCH_SIZE * VALUES[0].nbytes
DAMAGED_DATA_PROGRAM = """import argparse, dataclasses, os, pathlib, sys
import numpy as np
from metrology_core.cli import application
from metrology_core.io import row_arrays
from metrology_core.training import batches, input_pipeline
from tests.training_helpers import build_sum_stage, run_sum_stage
def train(_):
    input_pipeline.MAX_RESIDENT_BYTES = row_arrays.MAX_IN_MEMORY_BYTES = 0
    rows = row_arrays.stack_rows(np.ones((200, 2), "f4"))
    os.ftruncate(rows.sources[0]._file.fileno(), rows.nbytes // 4)
    stage = build_sum_stage(range(200))
    sampler = dataclasses.replace(stage.sampler, arrays={"x": rows})
    stage = dataclasses.replace(stage, sampler=sampler)
    run_sum_stage(stage, pathlib.Path(sys.argv[1]), batches.load_batches_with_tf_data)
sys.exit(application.run_command(argparse.Namespace(run=train)))"""


def get_indices(step):
    return {"x": sample_shuffled_indices((0,), step, len(VALUES), BATCH_SIZE)}


def build_shuffled_stage(step_count, values=VALUES, step_fn=accumulate_batch):
    stage = build_sum_stage(range(step_count), step_fn)
    return dataclasses.replace(stage, sampler=BatchSampler({"x": values}, get_indices))


def compute_expected_losses(steps):
    return [VALUES[get_indices(step)["x"]].sum() for step in steps]


def start_chunks(stage, start_step, loader, multi_step):
    state = jax.device_get(stage.init_state({"total": np.float32(0)}))
    sharding = ShardingStrategy()
    return dispatch.run_step_chunks(stage, state, start_step, loader, 1000, sharding, multi_step)


@pytest.fixture(params=["resident", *LOADERS])
def loader(request, monkeypatch):
    """A loader that streams, or None for a resident dataset, which must not use one."""
    if request.param != "resident":
        monkeypatch.setattr(input_pipeline, "MAX_RESIDENT_BYTES", 0)
    return LOADERS.get(request.param)


@pytest.mark.parametrize("multi_step", [False, True])
@pytest.mark.parametrize("start_step", [0, 13, 27])
def test_losses_are_those_of_the_samplers_batches(loader, start_step, multi_step):
    chunks = start_chunks(build_shuffled_stage(47), start_step, loader, multi_step)
    losses = [metrics["loss"] for chunk in chunks for metrics in chunk.metrics]
    assert losses == compute_expected_losses(range(start_step, 47))


@pytest.mark.slow
def test_run_resumes_exactly_in_the_middle_of_a_block(loader, tmp_path):
    stage = build_shuffled_stage(26)
    with pytest.raises(KeyboardInterrupt):
        run_sum_stage(inject_signal(stage, signal.SIGINT, first_step=14), tmp_path, loader)
    assert [path.name for path in tmp_path.glob("checkpoints/sum/*")] == ["12"]
    params, _ = run_sum_stage(stage, tmp_path, loader)
    assert params["total"] == sum(compute_expected_losses(range(26)))


@pytest.mark.parametrize(("max_batches", "expected"), [(0, 1), (3, 2), (19, 10), (500, 20)])
def test_streamed_block_fits_its_limit_and_divides_the_chunk(monkeypatch, max_batches, expected):
    monkeypatch.setattr(input_pipeline, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(input_pipeline, "_MAX_CPU_BLOCK_BYTES", max_batches * BATCH_BYTES)
    pipeline = input_pipeline.InputPipeline(
        build_shuffled_stage(50).sampler, 50, 20, ShardingStrategy()
    )
    assert pipeline.block_length == expected


def test_accelerator_chunk_takes_one_transfer_and_20_dispatches(loader, monkeypatch):
    monkeypatch.setattr(dispatch, "is_accelerator", lambda: True)
    compile_steps = dispatch.compile_steps
    dispatch_lengths = []

    def compile_counted_steps(step_fn, length, **options):
        program = compile_steps(step_fn, length, **options)

        def run_steps(*inputs):
            dispatch_lengths.append(length)
            with jax.transfer_guard("disallow_explicit"):
                return program(*inputs)

        run_steps.lower = program.lower
        return run_steps

    monkeypatch.setattr(dispatch, "compile_steps", compile_counted_steps)
    transfer = mock.Mock(wraps=jax.make_array_from_process_local_data)
    monkeypatch.setattr(jax, "make_array_from_process_local_data", transfer)
    chunks = start_chunks(build_shuffled_stage(400), 0, loader, multi_step=True)
    next(chunks)
    transferred_shapes = [call.args[1].shape for call in transfer.call_args_list]
    assert transferred_shapes.count((8, 16)) == (loader is None)  # the padded dataset

    transfer.reset_mock()
    dispatch_lengths.clear()
    with jax.transfer_guard_host_to_device("disallow"):  # only explicit transfers are counted
        assert [chunk.completed_steps for chunk in itertools.islice(chunks, 2)] == [200, 300]
    block_shape = (100, BATCH_SIZE) if loader is None else (100, BATCH_SIZE, 16)
    assert [call.args[1].shape for call in transfer.call_args_list] == [block_shape] * 2
    assert dispatch_lengths == [5] * 40


def test_programs_compiled_in_advance_are_not_compiled_again(monkeypatch):
    compile_program = mock.Mock(wraps=jax._src.compiler.compile_or_get_cached)
    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", compile_program)
    dispatch.compile_steps.cache_clear()
    list(start_chunks(build_shuffled_stage(7), 0, None, multi_step=True))
    assert compile_program.call_count == 2  # of five steps, and of one


def test_resident_datasets_of_similar_sizes_share_one_compilation():
    step_fn = mock.Mock(wraps=accumulate_batch)
    for row_count in (9, 16):
        stage = build_shuffled_stage(3, np.ones((row_count, 2), "f4"), step_fn)
        list(start_chunks(stage, 0, None, multi_step=False))
    assert step_fn.call_count == 1


@pytest.mark.slow
def test_damaged_row_in_tf_data_thread_exits_with_2_and_no_traceback(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", DAMAGED_DATA_PROGRAM, tmp_path],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 2
    assert process.stderr.count("does not match its checksum") == 1
    assert "Traceback" not in process.stderr
