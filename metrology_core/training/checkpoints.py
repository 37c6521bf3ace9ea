"""Stores a stage's latest finite state with Orbax."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from metrology_core.errors import InputError, get_first_line
from metrology_core.io.workdir import FORMAT_VERSION
from metrology_core.runtime.hosts import is_leader

_OVERHEAD_BYTES = 1_000_000  # a checkpoint's history and index


class CheckpointStore:
    """Keeps one checkpoint in a directory, and deletes it only when its successor is complete.

    Arrays are stored unsharded, so a run can resume on any number of devices. Only the leader host
    reads and writes; on the others the store is always empty.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()  # Orbax fails on a relative path
        self._manager = None
        if is_leader():
            options = ocp.CheckpointManagerOptions(
                max_to_keep=1,
                enable_async_checkpointing=False,
                create=False,
                multiprocessing_options=ocp.options.MultiprocessingOptions(
                    primary_host=jax.process_index(), active_processes={jax.process_index()}
                ),
            )
            with self._convert_write_errors():
                self.directory.mkdir(parents=True, exist_ok=True)
                self._manager = ocp.CheckpointManager(self.directory, options=options)

    @contextlib.contextmanager
    def _convert_errors(self, failure: str, hint: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises storage errors as a bare Exception
            reason = f"the checkpoint {failure} ({get_first_line(error)})"
            raise InputError(self.directory, reason, hint) from error

    def _convert_write_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._convert_errors("cannot be written", "Free disk space, and run again to resume")

    def _convert_read_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._convert_errors("is damaged", "Delete that directory to train the stage again")

    def _check_disk_space(self, state: Any) -> None:
        """Raises OSError early: on a full disk, Orbax's threads print dozens of tracebacks."""
        required_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) + _OVERHEAD_BYTES
        if shutil.disk_usage(self.directory).free < required_bytes:
            raise OSError(f"the disk has less than {required_bytes / 1e6:.0f} MB free")

    def get_latest_step(self) -> int | None:
        """Returns the step of the stored checkpoint, or None if there is no checkpoint."""
        return self._manager.latest_step() if self._manager else None

    def get_format_version(self, step: int) -> int:
        """Returns the format version of the checkpoint of `step`. Version 1 did not store it."""
        assert self._manager
        with self._convert_read_errors():
            metadata = self._manager.metadata(step).custom_metadata or {}
        return metadata.get("format_version", 1)

    def save(self, step: int, state: Any, history: dict[str, Any]) -> None:
        """Replaces the checkpoint by the pytree `state` and the JSON-serialisable `history`."""
        items = {"state": ocp.args.StandardSave(state), "history": ocp.args.JsonSave(history)}
        if self._manager:
            with self._convert_write_errors():
                self._check_disk_space(state)
                self._manager.save(
                    step,
                    args=ocp.args.Composite(**items),
                    force=True,
                    custom_metadata={"format_version": FORMAT_VERSION},
                )

    def restore[Tree](self, step: int, target: Tree) -> tuple[Tree, dict[str, Any]]:
        """Returns the host state of `step`, with the structure of `target`, and its history."""
        assert self._manager
        items = {"state": ocp.args.StandardRestore(target), "history": ocp.args.JsonRestore()}
        with self._convert_read_errors():
            restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        return jax.device_get(restored["state"]), restored["history"]

    def close(self) -> None:
        if self._manager:
            self._manager.close()
