"""A work directory belongs to one run: it is resumed, never overwritten."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from metrology_core.errors import InputError, check_version
from metrology_core.io.files import read_json, write_json

# Of the directory and its checkpoints. In version 1, the identity also held the unused method's
# keys, and a checkpoint held an optimiser state for each network; `Stage.migration` converts it.
FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)
_IDENTITY_FILE_NAME = "run.json"
_MAX_REPORTED_CHANGES = 5


def flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of a nested `mapping` under dotted keys that start with `prefix`."""
    leaves: dict[str, Any] = {}
    for name, value in mapping.items():
        key = prefix + name
        leaves |= flatten_mapping(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return leaves


def _check_identity(
    workdir: Path,
    stored_record: Mapping[str, Any],
    identity: Mapping[str, Any],
    ignored_keys: Collection[str],
) -> None:
    stored = flatten_mapping(stored_record)
    stored_version = stored.pop("format_version", None)
    if stored_version not in _READABLE_VERSIONS:
        check_version(workdir, stored_version, FORMAT_VERSION, "diss-jax")
    expected = flatten_mapping(json.loads(json.dumps(identity)))
    if stored_version != FORMAT_VERSION:
        # An older record lacks the settings that were added to a section since.
        stored = {key: value for key, value in expected.items() if "." in key} | stored
    changes = [
        f"{key} was {stored.get(key)} and is now {expected.get(key)}"
        for key in sorted(stored | expected)
        if key not in ignored_keys and stored.get(key) != expected.get(key)
    ]
    if changes:
        listed_changes = "; ".join(changes[:_MAX_REPORTED_CHANGES])
        reason = f"the directory holds a different run: {listed_changes}"
        raise InputError(workdir, reason, "Choose another --workdir, or delete this one")


def get_modification_time(workdir: Path) -> int:
    """Returns the Unix time at which the run in `workdir` last wrote, or 0 if it holds no run."""
    if not (workdir / _IDENTITY_FILE_NAME).exists():
        return 0
    paths = [workdir / _IDENTITY_FILE_NAME, *workdir.glob("**/checkpoints/*")]
    return int(max(path.stat().st_mtime for path in paths))


def lock_directory(directory: Path, location: object) -> filelock.AcquireReturnProxy:
    """Returns a context that locks `directory` against this machine's other runs.

    Raises:
        InputError: Naming `location`, if the lock is already held.
    """
    try:
        return filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        reason = "another run is using the directory"
        raise InputError(location, reason, "Wait for that run to end") from error


@contextlib.contextmanager
def acquire_workdir(
    workdir: Path, identity: Mapping[str, Any], ignored_keys: Collection[str] = ()
) -> Iterator[None]:
    """Locks a directory that is new, empty, or left by a run with the same `identity`.

    Args:
        workdir: The directory; created if it does not exist.
        identity: Everything that determines the run's result, as JSON values.
        ignored_keys: Dotted keys that the comparison with the stored identity skips.
    """
    record = {"format_version": FORMAT_VERSION, **identity}
    if not (workdir / _IDENTITY_FILE_NAME).exists():
        if workdir.is_dir() and any(not path.name.startswith(".") for path in workdir.iterdir()):
            reason = "the directory holds files but no run"
            raise InputError(workdir, reason, "Choose a new or empty directory")
        write_json(workdir / _IDENTITY_FILE_NAME, record)
    with lock_directory(workdir, workdir):
        stored_record = read_json(workdir / _IDENTITY_FILE_NAME)
        _check_identity(workdir, stored_record, identity, ignored_keys)
        if stored_record["format_version"] != FORMAT_VERSION:
            write_json(workdir / _IDENTITY_FILE_NAME, record)  # new checkpoints will follow
        yield
