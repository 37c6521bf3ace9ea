"""Shards a stage's state and batches over all devices, on one host or several."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_MESH_AXIS = "data"
# XLA's default leaves half of AVX-512 unused. Other backends ignore the option.
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def is_accelerator() -> bool:
    """Returns whether JAX's default backend is a GPU or TPU."""
    return jax.default_backend() != "cpu"


@dataclasses.dataclass(frozen=True)
class ShardingStrategy:
    """Shards the batch axis of a single model, or the model axis of vectorised models.

    The sharded axis is padded to a multiple of the device count. Padding never affects a result.

    Attributes:
        model_count: The number of vectorised models, or 0 for a single model with no model axis.
        devices: The devices to use; by default, those of all hosts.
    """

    model_count: int = 0
    devices: tuple[Any, ...] = dataclasses.field(default_factory=lambda: tuple(jax.devices()))

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (_MESH_AXIS,))

    def _build_sharding(self, *axes: str | None) -> NamedSharding:
        """Returns the sharding with these partitioned `axes`; with none, it replicates."""
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    @property
    def state_sharding(self) -> NamedSharding:
        return self._build_sharding(_MESH_AXIS) if self.model_count else self._build_sharding()

    @property
    def replicated_sharding(self) -> NamedSharding:
        return self._build_sharding()

    def replicate[Tree](self, tree: Tree) -> Tree:
        """Returns the host arrays of `tree`, which all hosts must hold, on every device."""
        return jax.tree.map(
            lambda leaf: jax.make_array_from_process_local_data(
                self.replicated_sharding, np.asarray(leaf)
            ),
            tree,
        )

    def select_local_rows(self, array: np.ndarray) -> np.ndarray:
        """Returns this host's rows of `array`, whose first axis is padded by wrapping around."""
        rows_per_device = math.ceil(len(array) / len(self.devices))
        local_device_indices = np.flatnonzero(
            [device.process_index == jax.process_index() for device in self.devices]
        )
        indices = local_device_indices[:, None] * rows_per_device + np.arange(rows_per_device)
        return array[indices.ravel() % len(array)]

    def shard_state[Tree](self, state: Tree) -> Tree:
        """Returns a copy of the host `state` on the devices."""

        def shard_leaf(leaf: Any) -> jax.Array:
            local = self.select_local_rows(np.asarray(leaf)) if self.model_count else np.array(leaf)
            return jax.make_array_from_process_local_data(self.state_sharding, local)

        return jax.tree.map(shard_leaf, state)

    def gather_state[Tree](self, state: Tree) -> Tree:
        """Returns a complete, unpadded copy of the sharded `state` on this host."""
        replicated_state = self.compile_state_reader()(state) if self.model_count else state
        return jax.tree.map(np.array, replicated_state)

    def shard_batches(self, batches: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
        """Returns global [step, row, ...] device arrays, given this host's rows of each."""
        sharding = self._build_sharding(None, _MESH_AXIS)
        return {
            name: jax.make_array_from_process_local_data(sharding, array)
            for name, array in batches.items()
        }

    def remove_padding[Tree](self, tree: Tree) -> Tree:
        """Returns `tree` without the models that pad its leading axis."""
        if not self.model_count:
            return tree
        return jax.tree.map(lambda leaf: leaf[: self.model_count], tree)

    @functools.lru_cache(maxsize=16)  # noqa: B019 (instances are few, small and compared by value)
    def compile_state_reader(
        self, transform: Callable[[Any], Any] | None = None
    ) -> Callable[[Any], Any]:
        """Returns a function that replicates the unpadded state, or `transform` of that state."""

        def read_state(state: Any) -> Any:
            state = self.remove_padding(state)
            return transform(state) if transform else state

        return jax.jit(read_state, out_shardings=self._build_sharding())

    def map_over_models(self, step_fn: Callable, use_vmap: bool) -> Callable:
        """Returns `step_fn(state, batch)` mapped over each device's models.

        Without `use_vmap` the models run sequentially, which keeps each in the CPU's cache.
        """

        def step_sequentially(state: Any, batch: Any) -> Any:
            return jax.lax.map(lambda arguments: step_fn(*arguments), (state, batch))

        mapped_step_fn = jax.vmap(step_fn) if use_vmap else step_sequentially
        spec = PartitionSpec(_MESH_AXIS)
        return jax.shard_map(
            mapped_step_fn, mesh=self._mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
