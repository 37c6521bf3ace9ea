"""Divides a Slurm node's GPUs among its tasks.

JAX gives each task only the GPU numbered SLURM_LOCALID, so with one task a node the others idle.
"""

import re
from collections.abc import Mapping

from metrology_core.errors import InputError


def _count_node_tasks(environment: Mapping[str, str]) -> int:
    """Returns this node's entry in a list such as `2(x3),1`, which stands for 2, 2, 2, 1."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return task_counts[int(environment["SLURM_NODEID"])]


def select_local_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's indices among its visible GPUs, or None to leave the choice to JAX.

    None is returned outside a Slurm step with GPUs, and if JAX_LOCAL_DEVICE_IDS is set.
    """
    required_names = {"SLURM_STEP_TASKS_PER_NODE", "SLURM_GPUS_ON_NODE"}
    if not required_names <= environment.keys() or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    node_gpu_count = int(environment["SLURM_GPUS_ON_NODE"])
    if visible_gpus := environment.get("CUDA_VISIBLE_DEVICES"):
        visible_count = len(visible_gpus.split(","))
        if visible_count < node_gpu_count:  # Slurm has already bound GPUs to this task
            return list(range(visible_count))
    task_count = _count_node_tasks(environment)
    gpus_per_task, remainder = divmod(node_gpu_count, task_count)
    if remainder:
        reason = f"{node_gpu_count} GPUs cannot be divided among this node's {task_count} tasks"
        raise InputError("--distributed", reason, "Start srun with --ntasks-per-node=1")
    first_index = gpus_per_task * int(environment["SLURM_LOCALID"])
    return list(range(first_index, first_index + gpus_per_task))
