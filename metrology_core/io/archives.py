"""The file format of models and calibrations: NumPy arrays and JSON, with no pickle or code."""

import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from metrology_core.errors import InputError, check_version
from metrology_core.io.files import open_atomic_writer, read_bytes

MAX_BYTES = 2_000_000_000
_METADATA_KEY = "about"


@dataclasses.dataclass(frozen=True)
class ArchiveFormat:
    """One kind of `.npz` file.

    Attributes:
        package: The package that reads the file.
        kind: The content, in one word.
        version: Incremented whenever an older package could not read the file.
        hint: The hint of the error for a damaged file.
        readable_versions: The earlier versions that are still read, unchanged.
    """

    package: str
    kind: str
    version: int
    hint: str
    readable_versions: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.package} {self.kind}"

    def write_archive(
        self, path: Path, metadata: Mapping[str, Any], arrays: Mapping[str, Any]
    ) -> None:
        """Writes `arrays` and the JSON values in `metadata` atomically."""
        header = {"format": self.name, "format_version": self.version, **metadata}
        header_json = json.dumps(header, allow_nan=False)
        entries: dict[str, Any] = {_METADATA_KEY: header_json.encode(), **arrays}
        with open_atomic_writer(path) as file:
            np.savez(file, **entries)

    @contextlib.contextmanager
    def read_archive(self, path: Path) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
        """Yields the metadata and the arrays that `write_archive` wrote.

        An attribute, lookup, type or value error in the block is reported as a damaged file.
        """
        damaged_error = InputError(path, f"the file is damaged or not a {self.kind}", self.hint)
        content = read_bytes(path, MAX_BYTES)
        try:
            archive = np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False)
            members = archive.zip.infolist() if archive.zip else []
            if (size := sum(member.file_size for member in members)) > MAX_BYTES:
                raise ValueError(f"the uncompressed size {size:,} exceeds {MAX_BYTES:,} bytes")
            arrays = dict(archive)
            metadata = json.loads(arrays.pop(_METADATA_KEY).item())
            stored_name = metadata.pop("format")
            stored_version = metadata.pop("format_version")
        except Exception as error:  # on a damaged file, zipfile and NumPy raise errors of any type
            raise damaged_error from error
        if stored_name != self.name:
            raise damaged_error
        if stored_version not in self.readable_versions:
            check_version(path, stored_version, self.version, self.package)
        try:
            yield metadata, arrays
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise damaged_error from error
