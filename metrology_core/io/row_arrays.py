"""Arrays whose rows are read on demand, so that memory does not grow with the dataset.

A memory map would not do: every page that training has touched stays in the resident set.
"""

import dataclasses
import itertools
import math
import tempfile
import threading
import weakref
import zlib
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from metrology_core.errors import InputError
from metrology_core.io.files import get_cache_directory

MAX_IN_MEMORY_BYTES = 32_000_000  # of one array that `stack_rows` returns


class RowFile:
    """Uncompressed rows at known byte offsets in a file, which this object owns and closes.

    Attributes:
        shape: That of all the rows as one array.
        dtype: The type of their elements.
    """

    def __init__(
        self,
        file: IO[bytes],
        location: Path,
        offsets: Sequence[int],
        checksums: Sequence[int],
        row_shape: Sequence[int],
        dtype: np.typing.DTypeLike,
    ) -> None:
        """Takes each row's offset and CRC-32, and the `location` that errors are to name."""
        self.shape = (len(offsets), *row_shape)
        self.dtype = np.dtype(dtype)
        self._file = file
        self._location = location
        self._offsets = offsets
        self._checksums = checksums
        self._lock = threading.Lock()  # of the file's position
        weakref.finalize(self, file.close)

    def __getitem__(self, index: int) -> np.ndarray:
        with self._lock:
            self._file.seek(self._offsets[index])
            content = self._file.read(math.prod(self.shape[1:]) * self.dtype.itemsize)
        if zlib.crc32(content) != self._checksums[index]:
            reason = f"row {index} of the cached data does not match its checksum"
            raise InputError(self._location, reason, "Delete this directory, and run again")
        return np.frombuffer(content, self.dtype).reshape(self.shape[1:])


@dataclasses.dataclass(frozen=True, eq=False)
class RowArray:
    """A read-only [row, ...] array that refers to rows of files and of other arrays.

    Indexing its first axis reads those rows into a NumPy array. `take_rows` and
    `concatenate_rows` read nothing.

    Attributes:
        sources: Files and arrays with one row shape and dtype.
        addresses: [row, 2]: the index of each row's source, and its index within that source.
    """

    sources: tuple[np.ndarray | RowFile, ...]
    addresses: np.ndarray

    @classmethod
    def from_source(cls, source: "Rows | RowFile") -> "RowArray":
        """Returns a view of all rows of `source`."""
        if isinstance(source, RowArray):
            return source
        row_indices = np.arange(source.shape[0])
        return cls((source,), np.column_stack([np.zeros_like(row_indices), row_indices]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.sources[0].shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.sources[0].dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, indices: int | np.integer | slice | np.ndarray) -> np.ndarray:
        addresses = self.addresses[indices]
        row_shape = self.shape[1:]
        rows = np.empty((addresses.size // 2, *row_shape), self.dtype)
        for index, (source_index, row_index) in enumerate(addresses.reshape(-1, 2).tolist()):
            rows[index] = self.sources[source_index][row_index]
        return rows.reshape((*addresses.shape[:-1], *row_shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


type Rows = np.ndarray | RowArray


def stack_rows(rows: Iterable[np.ndarray]) -> Rows:
    """Returns `np.stack` of one or more rows; above `MAX_IN_MEMORY_BYTES`, backed by a file."""
    row_iterator = iter(rows)
    buffered_rows = []
    for row in row_iterator:
        buffered_rows.append(row)
        if len(buffered_rows) * row.nbytes > MAX_IN_MEMORY_BYTES:
            break
    else:
        return np.stack(buffered_rows)
    # The default temporary directory is often in memory. The file is anonymous, and its space is
    # released with the array.
    directory = get_cache_directory()
    checksums = []
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (RowFile closes it)
        for row in itertools.chain(buffered_rows, row_iterator):
            content = row.tobytes()
            file.write(content)
            checksums.append(zlib.crc32(content))
        file.flush()
    except OSError as error:
        reason = f"the dataset cannot be written to this directory ({error.strerror})"
        raise InputError(directory, reason, "Free some space") from error
    offsets = range(0, len(checksums) * row.nbytes, row.nbytes)
    return RowArray.from_source(RowFile(file, directory, offsets, checksums, row.shape, row.dtype))


def concatenate_rows(arrays: Iterable[Rows | RowFile]) -> RowArray:
    """Returns a view that equals `np.concatenate(arrays)`."""
    sources: list[np.ndarray | RowFile] = []
    addresses = []
    for view in map(RowArray.from_source, arrays):
        addresses.append(view.addresses + np.array([len(sources), 0]))
        sources += view.sources
    return RowArray(tuple(sources), np.concatenate(addresses))


def take_rows(array: Rows, indices: np.ndarray | slice) -> RowArray:
    """Returns a view that equals `array[indices]`, for a slice, a mask or [row] indices."""
    view = RowArray.from_source(array)
    return RowArray(view.sources, view.addresses[indices])


def get_storage_key(array: Rows) -> Hashable:
    """Returns a key that is equal for views of the same rows of the same sources."""
    view = RowArray.from_source(array)
    return tuple(map(id, view.sources)), view.addresses.tobytes()
