"""Access to `gs://` paths through local copies: inputs are fetched, work directories mirrored."""

import concurrent.futures
import contextlib
import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metrology_core.errors import InputError
from metrology_core.io.files import get_cache_directory, open_atomic_writer
from metrology_core.io.workdir import lock_directory
from metrology_core.runtime.threads import map_in_threads

type _FileVersions = dict[str, tuple[int, int]]  # (size, mtime in ns) by relative path

_MANIFEST_NAME = "manifest.json"
_UPLOAD_INTERVAL_S = 60.0
_DOWNLOAD_CHUNK_BYTES = 2**24

# epath decides at its first use, for any path, whether buckets go through TensorFlow or gcsfs.
os.environ.setdefault("EPATH_USE_TF", "0")

_log = logging.getLogger(__name__)


def is_gcs_path(path: object) -> bool:
    """Returns whether `path` is a `Path` made from `gs://...`, which drops one of the slashes."""
    return isinstance(path, Path) and path.parts[:1] == ("gs:",)


def format_path(path: Path) -> str:
    """Returns `path` as the user wrote it, with both slashes of `gs://`."""
    return "gs://" + "/".join(path.parts[1:]) if is_gcs_path(path) else str(path)


def _get_remote_path(path: Path) -> Any:
    from etils import epath

    return epath.Path(format_path(path))


def _get_cache_path(path: Path, namespace: str) -> Path:
    """Returns the location of the local copy of `path`.

    With a single namespace, fetching a model would prune the run that is writing it.
    """
    path_hash = hashlib.sha256(path.as_posix().encode()).hexdigest()[:16]
    return get_cache_directory() / "buckets" / namespace / path_hash / path.name


@contextlib.contextmanager
def _convert_remote_errors(remote_path: Any) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each layer under epath has its own exception types
        hint = "Check the path and your credentials, and install this package's extra [gcs]"
        raise InputError(remote_path, f"the path cannot be reached ({error})", hint) from error


def _download_file(remote_path: Any, local_path: Path) -> None:
    with open_atomic_writer(local_path, durable=False) as file, remote_path.open("rb") as source:
        file.writelines(iter(lambda: source.read(_DOWNLOAD_CHUNK_BYTES), b""))


def _download_if_changed(remote_path: Any, local_path: Path) -> None:
    remote_stat = remote_path.stat()
    if local_path.is_file():
        local_stat = local_path.stat()
        local_version = (local_stat.st_size, int(local_stat.st_mtime))
        if local_version == (remote_stat.length, remote_stat.mtime):
            return
    _download_file(remote_path, local_path)
    os.utime(local_path, (remote_stat.mtime, remote_stat.mtime))


def _list_remote_files(remote_directory: Any) -> list[str]:
    """Returns the relative path of every file below `remote_directory`."""
    # gcsfs omits gs:// from these paths, and lists a directory's marker as a file without a name.
    listings = list(remote_directory.walk())
    files = (parent / name for parent, _, names in listings for name in names if name)
    return [file.relative_to(listings[0][0]).as_posix() for file in files]


def _prune_directory(directory: Path, remote_names: set[str]) -> None:
    """Deletes the files whose relative paths are not in `remote_names`, and empty directories."""
    for path in sorted(directory.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
        elif path.is_file() and path.relative_to(directory).as_posix() not in remote_names:
            path.unlink()


def fetch_path(path: Path, include_siblings: bool = False) -> Path:
    """Returns a cached local copy of a `gs://` file or directory, downloading only what changed.

    With `include_siblings`, a file's whole directory is copied.
    """
    if include_siblings and path.suffix:
        return fetch_path(path.parent) / path.name
    remote_path = _get_remote_path(path)
    local_path = _get_cache_path(path, "read")

    def fetch_file(name: str) -> None:
        _download_if_changed(remote_path / name if name else remote_path, local_path / name)

    with _convert_remote_errors(remote_path):
        names = [""]  # a single file
        if remote_path.is_dir():
            names = _list_remote_files(remote_path)
            _prune_directory(local_path, set(names))
        list(map_in_threads(fetch_file, names, f"Fetching {path.name}", "file"))
    return local_path


class _Mirror:
    """Downloads a remote work directory, then uploads the changes to the local copy.

    A bucket has no atomic directory rename, so a manifest, written last, lists the valid files.
    """

    def __init__(self, remote_directory: Any, local_directory: Path) -> None:
        self._remote_directory = remote_directory
        self._local_directory = local_directory
        manifest = remote_directory / _MANIFEST_NAME
        if not manifest.exists() and remote_directory.exists() and any(remote_directory.iterdir()):
            reason = "the directory holds files but no run"
            raise InputError(remote_directory, reason, "Choose a new directory")
        names = json.loads(manifest.read_text()) if manifest.exists() else []
        remote_directory.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps(names))
        _prune_directory(local_directory, set(names))

        def fetch_file(name: str) -> None:
            _download_file(remote_directory / name, local_directory / name)

        list(map_in_threads(fetch_file, names, "Fetching", "file"))
        self._uploaded_versions = self._list_files()

    def _list_files(self) -> _FileVersions:
        """Returns the local files, except hidden ones and Orbax's incomplete checkpoints."""
        versions = {}
        for path in list(self._local_directory.rglob("[!.]*")):
            name = path.relative_to(self._local_directory).as_posix()
            if path.is_file() and "checkpoint-tmp" not in name:
                stat = path.stat()
                versions[name] = (stat.st_size, stat.st_mtime_ns)
        return versions

    def _snapshot_changes(self) -> tuple[_FileVersions, dict[str, bytes]]:
        """Returns a consistent listing of the local files, and the content of the changed ones.

        The content is held in memory, since a checkpoint may be replaced during its upload.
        """
        while True:
            with contextlib.suppress(FileNotFoundError):
                versions = self._list_files()
                contents = {
                    name: (self._local_directory / name).read_bytes()
                    for name, version in versions.items()
                    if version != self._uploaded_versions.get(name)
                }
                if self._list_files().keys() == versions.keys():
                    return versions, contents

    def upload_changes(self) -> None:
        """Uploads the changed files, then the manifest, then deletes the obsolete files."""
        versions, contents = self._snapshot_changes()

        def upload_file(name: str) -> None:
            remote_path = self._remote_directory / name
            remote_path.parent.mkdir(parents=True, exist_ok=True)
            remote_path.write_bytes(contents[name])

        # Not `map_in_threads`: its process-wide BLAS limit would slow the concurrent training.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(upload_file, contents))
        (self._remote_directory / _MANIFEST_NAME).write_text(json.dumps(sorted(versions)))
        for name in self._uploaded_versions.keys() - versions.keys():
            (self._remote_directory / name).unlink(missing_ok=True)
        self._uploaded_versions = versions

    def upload_periodically(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_UPLOAD_INTERVAL_S):
            try:
                with _convert_remote_errors(self._remote_directory):
                    self.upload_changes()
            except InputError as error:
                _log.warning("%s Trying again in a minute.", error)


@contextlib.contextmanager
def mirror_workdir(path: Path) -> Iterator[Path]:
    """Yields a local copy of a `gs://` work directory, uploaded every minute and on exit."""
    remote_directory = _get_remote_path(path)
    local_directory = _get_cache_path(path, "work")
    stop_event = threading.Event()
    with lock_directory(local_directory.parent, remote_directory):
        with _convert_remote_errors(remote_directory):
            mirror = _Mirror(remote_directory, local_directory)
        uploader = threading.Thread(
            target=mirror.upload_periodically, args=(stop_event,), daemon=True
        )
        uploader.start()
        try:
            yield local_directory
        finally:
            stop_event.set()
            uploader.join()
            with _convert_remote_errors(remote_directory):
                mirror.upload_changes()
