"""The division of a Slurm node's GPUs among its tasks."""

import pytest

from metrology_core.errors import InputError
from metrology_core.runtime.slurm import select_local_gpus

ENVIRONMENT = {
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_GPUS_ON_NODE": "4",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "0",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_LOCALID": "3"}, [3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_LOCALID": "1"}, [2, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_NODEID": "3"}, [0, 1, 2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_LOCALID": "1"}, [0, 1]),
        ({"JAX_LOCAL_DEVICE_IDS": "1"}, None),
    ],
)
def test_task_gets_its_share_of_the_gpus(overrides, expected):
    assert select_local_gpus(ENVIRONMENT | overrides) == expected


@pytest.mark.parametrize("environment", [{}, {"SLURM_STEP_TASKS_PER_NODE": "2"}])
def test_jax_selects_devices_outside_a_slurm_step_with_gpus(environment):
    assert select_local_gpus(environment) is None


@pytest.mark.parametrize("task_count", [3, 8])
def test_indivisible_gpu_count_is_rejected(task_count):
    with pytest.raises(InputError, match=f"4 GPUs .* {task_count} tasks"):
        select_local_gpus(ENVIRONMENT | {"SLURM_STEP_TASKS_PER_NODE": f"{task_count}(x2)"})
