"""A training stage, and the combination of similar stages into one vectorised stage."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import flax.struct
import jax
import numpy as np

from metrology_core.io.row_arrays import Rows, concatenate_rows, get_storage_key
from metrology_core.training.batches import Batch, BatchSampler

Params = dict[str, Any]
Metrics = Mapping[str, jax.Array]


class TrainState(flax.struct.PyTreeNode):
    """All inputs of a step other than its batch.

    The names `step`, `key`, `params` and `opt_state` are keys in checkpoints: renaming one
    prevents resuming. `step_config` is static and compared by value, so runs with equal
    configs share one compiled step.
    """

    step: jax.Array
    key: jax.Array
    params: Params
    opt_state: Any
    step_config: Any = flax.struct.field(pytree_node=False)


StepFn = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


class StateMigration(Protocol):
    """Converts the state of a version 1 checkpoint, whose optimiser had another structure."""

    def build_target(self, initial_state: TrainState) -> TrainState:
        """Returns a state with the stored structure, shapes and dtypes."""

    def upgrade(self, stored_state: TrainState, initial_state: TrainState) -> TrainState:
        """Returns the values of `stored_state` in the structure of `initial_state`."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """One phase of a training method.

    Attributes:
        name: The name of its checkpoint directory, summaries and progress bar.
        init_state: Returns the initial state, given the previous stage's parameters.
        select_step_fn: Returns the pure function that runs a given step. Selecting on the host
            keeps branches out of the compiled code, where convolutions run five times slower on
            the CPU. The function's metrics include `loss`, which must stay finite.
        sampler: Defines each step's batch.
        step_count: The total number of steps.
        model_names: The names of independent models, such as folds, that train together; empty
            for a single model. The state and each batch then have a leading `model` axis, over
            which the loop maps the step.
        compute_validation_metrics: Returns metrics that are too expensive for every step. It is
            called once for each history record.
        memory_setting: The setting to lower if the device runs out of memory.
        migration: For version 1 checkpoints; None if the state's structure has not changed.
    """

    name: str
    init_state: Callable[[Params], TrainState]
    select_step_fn: Callable[[int], StepFn]
    sampler: BatchSampler
    step_count: int
    model_names: tuple[str, ...] = ()
    compute_validation_metrics: Callable[[TrainState], Metrics] | None = None
    memory_setting: str = "the batch size"
    migration: StateMigration | None = None


def _stack_trees(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(trees))


def _concatenate_unique_arrays(arrays: Sequence[Rows]) -> tuple[Rows, np.ndarray]:
    """Returns the concatenation of `arrays`, and the [array, 1] row offset of each within it.

    Arrays with the same storage, as those of runs that differ only in seed, are included once.
    """
    storage_keys = [get_storage_key(array) for array in arrays]
    unique_arrays = dict(zip(storage_keys, arrays, strict=True))
    boundaries = np.cumsum([0, *map(len, unique_arrays.values())])
    offset_by_key = dict(zip(unique_arrays, boundaries[:-1], strict=True))
    offsets = np.array([[offset_by_key[key]] for key in storage_keys])
    return concatenate_rows(unique_arrays.values()), offsets


def vectorise_stages(stages: Mapping[str, Stage], params: Sequence[Params]) -> Stage:
    """Returns one stage that trains all of `stages`, which differ only in data and seed.

    Args:
        stages: The stages, by model name.
        params: Each stage's initial parameters. The result's `init_state` ignores its argument.
    """
    first_stage = next(iter(stages.values()))
    samplers = [stage.sampler for stage in stages.values()]
    arrays = {}
    offsets = {}
    for name in first_stage.sampler.arrays:
        model_arrays = [sampler.arrays[name] for sampler in samplers]
        arrays[name], offsets[name] = _concatenate_unique_arrays(model_arrays)

    def get_indices(step: int) -> dict[str, np.ndarray]:
        model_indices = [sampler.get_indices(step) for sampler in samplers]
        return {
            name: np.array([indices[name] for indices in model_indices]) + offsets[name]
            for name in arrays
        }

    def init_state(_: Params) -> TrainState:
        pairs = zip(stages.values(), params, strict=True)
        return _stack_trees([stage.init_state(model_params) for stage, model_params in pairs])

    return dataclasses.replace(
        first_stage,
        init_state=init_state,
        sampler=BatchSampler(arrays, get_indices),
        model_names=tuple(stages),
        memory_setting=f"--config.runtime.members to under {len(stages)}",
    )
