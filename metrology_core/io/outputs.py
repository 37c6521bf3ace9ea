"""Replaces a command's output files together, and only if they are its own and unedited.

A hidden manifest beside the main output holds the command's name and each file's SHA-256 digest.
An output that no manifest lists may have been edited, so it is backed up before it is replaced.
"""

import contextlib
import datetime
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from metrology_core.errors import InputError
from metrology_core.io import files
from metrology_core.io.output_signatures import has_output_signature

_MAX_NAMED_FILES = 3

_log = logging.getLogger(__name__)


class _Manifest(NamedTuple):
    command: str
    digests: dict[str, list[str]]  # by path, relative to the main output's directory


def _get_manifest_path(output_path: Path) -> Path:
    return output_path.with_name(f".{output_path.name}.manifest")


def _read_manifest(output_path: Path) -> _Manifest:
    """Returns the manifest of `output_path`. A missing or damaged one lists no file."""
    try:
        content = files.read_json(_get_manifest_path(output_path))
        digests = {name: list(values) for name, values in content["sha256"].items()}
        return _Manifest(content["command"], digests)
    except (InputError, AttributeError, KeyError, TypeError):
        return _Manifest("", {})


def _write_manifest(output_path: Path, command: str, digests: Mapping[str, list[str]]) -> None:
    files.write_json(_get_manifest_path(output_path), {"command": command, "sha256": digests})


def _restore_manifest(output_path: Path, manifest: _Manifest) -> None:
    if manifest.digests:
        _write_manifest(output_path, *manifest)
    else:
        _get_manifest_path(output_path).unlink()


def _is_unedited(path: Path, digests: Iterable[str]) -> bool:
    return path.is_file() and files.hash_file(path).hex() in digests


def _find_previous_outputs(
    command: str, output_path: Path, names: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Returns the names of the previous run's unedited files, and of outputs without a digest.

    Raises:
        InputError: If one of `names` holds any other content.
    """
    directory, manifest = output_path.parent, _read_manifest(output_path)
    digests = manifest.digests if manifest.command == command else {}
    own_names = {name for name in digests if _is_unedited(directory / name, digests[name])}
    unlisted_names, conflicts = [], []
    for name in dict.fromkeys(names):
        path = directory / name
        # An empty file holds nothing to lose, and `mktemp` creates one.
        if name in own_names or not path.exists() or (path.is_file() and not path.stat().st_size):
            continue
        is_overlay = path.parent != directory
        if name not in manifest.digests and has_output_signature(command, path, is_overlay):
            unlisted_names.append(name)
        else:
            conflicts.append(path)
    if not conflicts:
        return sorted(own_names), unlisted_names
    name = conflicts[0].relative_to(directory).as_posix()
    if name in digests:
        reason = f"the file was edited after {command} wrote it"
    elif name in manifest.digests:
        reason = f"the file exists, and is the output of {manifest.command}, not of {command}"
    else:
        reason = f"the file exists, and is not an output of {command}"
    listed_paths = ", ".join(map(str, conflicts[:_MAX_NAMED_FILES]))
    if len(conflicts) > _MAX_NAMED_FILES:
        listed_paths += f" and {len(conflicts) - _MAX_NAMED_FILES:,} more"
    hint = f"Choose another name than {output_path.name}, or move or delete {listed_paths}"
    raise InputError(conflicts[0], reason, hint)


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, destination)  # a linked overlay directory may be on another file system


def _back_up_files(output_path: Path, names: Iterable[str], rollback: contextlib.ExitStack) -> Path:
    """Copies the files `names` to a new directory beside `output_path`, which it returns."""
    timestamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
    backup_directory = output_path.with_name(f"{output_path.name}-backup-{timestamp}")
    with files.convert_write_errors(backup_directory):
        backup_directory.mkdir()
        rollback.callback(shutil.rmtree, backup_directory, ignore_errors=True)
        for name in names:
            (backup_directory / name).parent.mkdir(exist_ok=True)
            shutil.copy2(output_path.parent / name, backup_directory / name)
    return backup_directory


def _commit_outputs(
    command: str, output_path: Path, staging_directory: Path, expected_names: Iterable[str]
) -> None:
    """Moves the staged files beside `output_path`, and undoes every move if one fails."""
    directory = output_path.parent
    digests = {
        path.relative_to(staging_directory).as_posix(): [files.hash_file(path).hex()]
        for path in sorted(staging_directory.rglob("*"))
        if path.is_file()
    }
    previous_names, unlisted_names = _find_previous_outputs(
        command, output_path, [*digests, *expected_names]
    )
    previous_manifest = _read_manifest(output_path)
    # Both runs' digests are listed first, so that a run that is killed here can be repeated.
    combined_digests = {name: previous_manifest.digests[name] for name in previous_names}
    for name, values in digests.items():
        combined_digests[name] = combined_digests.get(name, []) + values

    replaced_directory = staging_directory / files.generate_temporary_name()
    moves = [
        (name, source / name, destination / name)
        for names, source, destination in (
            (previous_names + unlisted_names, directory, replaced_directory),
            (digests, staging_directory, directory),
        )
        for name in names
        if name != output_path.name
    ]
    with contextlib.ExitStack() as rollback:
        backup_directory = unlisted_names and _back_up_files(output_path, unlisted_names, rollback)
        _write_manifest(output_path, command, combined_digests)
        rollback.callback(_restore_manifest, output_path, previous_manifest)
        for name, source, destination in moves:
            with files.convert_write_errors(directory / name):
                _move_file(source, destination)
            rollback.callback(_move_file, destination, source)
        with files.convert_write_errors(output_path):
            (staging_directory / output_path.name).replace(output_path)
        rollback.pop_all()
    if backup_directory:
        message = "%s: the previous output may have been edited, so a copy is kept in %s"
        _log.warning(message, output_path, backup_directory)
    with contextlib.suppress(InputError):  # the combined manifest is valid too
        _write_manifest(output_path, command, digests)


@contextlib.contextmanager
def stage_outputs(
    command: str, output_path: Path, companion_paths: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yields a path with the name of `output_path`, in a hidden staging directory.

    When the block ends, that file and all others in the staging directory replace the previous
    run's files beside `output_path`. If the block or a move fails, nothing is changed.

    Args:
        command: The command's name. It never replaces another command's output.
        output_path: The main output, which the block must write.
        companion_paths: Other outputs below the same directory, to check before the block runs.

    Raises:
        InputError: If an output would replace a file that `command` did not write, or that was
            edited since.
    """
    directory = output_path.parent
    if output_path.is_dir():
        raise InputError(output_path, "the path is a directory", "Give a file name")
    paths = (output_path, *companion_paths)
    with files.convert_write_errors(output_path):
        names = [path.relative_to(directory).as_posix() for path in paths]
        _find_previous_outputs(command, output_path, names)  # fails before any work
    staging_directory = directory / files.generate_temporary_name()
    try:
        yield staging_directory / output_path.name
        _commit_outputs(command, output_path, staging_directory, names)
    except InputError as error:
        error.args = tuple(text.replace(staging_directory.name + os.sep, "") for text in error.args)
        raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
