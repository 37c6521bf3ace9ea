"""Coordinates the hosts of a distributed run, of which only the leader writes results."""

import pickle
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

_leader_index = 0


def elect_leader(priority: int) -> None:
    """Makes the host with the highest `priority` the leader; of equal ones, the lowest index."""
    global _leader_index
    if jax.process_count() > 1:
        priorities = multihost_utils.process_allgather(np.uint32(priority))
        _leader_index = int(np.argmax(priorities))


def is_leader() -> bool:
    """Returns whether this host reads and writes the work directory."""
    return jax.process_index() == _leader_index


def broadcast_from_leader[T](compute_value: Callable[[], T]) -> T:
    """Calls `compute_value` on the leader only, and returns its result on every host."""
    if jax.process_count() == 1:
        return compute_value()
    value = compute_value() if is_leader() else None
    payload = np.frombuffer(pickle.dumps(value), np.uint8)
    byte_count = int(multihost_utils.broadcast_one_to_all(np.int32(len(payload)), is_leader()))
    payload = multihost_utils.broadcast_one_to_all(np.resize(payload, byte_count), is_leader())
    return pickle.loads(payload.tobytes())


def is_true_on_any_host(flag: bool) -> bool:
    """Returns the logical OR of `flag` over all hosts. Blocks until every host has called it."""
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(flag).any())


def run_on_leader_then_others[T](function: Callable[[], T]) -> T:
    """Returns `function()`, which the leader runs first so that it can fill a shared cache."""
    results = [function()] if is_leader() else []
    is_true_on_any_host(False)  # a barrier
    return results[0] if results else function()
