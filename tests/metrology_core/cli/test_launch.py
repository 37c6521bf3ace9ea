"""What a training command passes to JAX before it connects to other hosts, which is mocked."""

import argparse
from unittest import mock

import jax
import pytest

from metrology_core.cli import launch
from metrology_core.cli.application import get_compilation_cache_directory

COORDINATOR_FLAGS = ["--coordinator=127.0.0.1:1", "--hosts=2", "--host=0"]


@pytest.fixture(autouse=True)
def initialize():
    cache_directory = jax.config.jax_compilation_cache_dir
    with mock.patch("jax.distributed.initialize") as initialize_mock:
        yield initialize_mock
    jax.config.update("jax_compilation_cache_dir", cache_directory)


def launch_with_flags(flags, workdir):
    parser = argparse.ArgumentParser()
    launch.add_distributed_flags(parser.add_argument)
    with launch.launch_training(parser.parse_args(flags), workdir) as local_workdir:
        assert local_workdir == workdir


@pytest.mark.parametrize("flags", [[], ["--distributed"], COORDINATOR_FLAGS])
@pytest.mark.parametrize("is_default_directory", [True, False])
def test_only_default_compilation_cache_is_disabled_on_several_hosts(
    flags, is_default_directory, tmp_path
):
    directory = str(get_compilation_cache_directory() if is_default_directory else tmp_path)
    jax.config.update("jax_compilation_cache_dir", directory)
    launch_with_flags(flags, tmp_path)
    expected = None if flags and is_default_directory else directory
    assert jax.config.jax_compilation_cache_dir == expected


def test_single_slurm_task_uses_all_gpus_of_its_node(initialize, monkeypatch, tmp_path):
    variables = {"STEP_TASKS_PER_NODE": "1(x2)", "GPUS_ON_NODE": "2", "NODEID": "1", "LOCALID": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    launch_with_flags(["--distributed"], tmp_path)
    initialize.assert_called_once_with(local_device_ids=[0, 1])
