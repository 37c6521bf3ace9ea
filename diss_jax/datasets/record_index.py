"""An index of a TFDS split, for random access to its images in the record files.

It holds each example's annotations, and the file, offset and checksum of its pixels. Opening a
cached split therefore reads no image, and needs no TensorFlow.
"""

import itertools
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diss_jax.datasets.examples import Example, Split
from metrology_core.io.files import open_atomic_writer
from metrology_core.io.row_arrays import RowFile, concatenate_rows, take_rows

READ_ERRORS = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)


class StoredExample(NamedTuple):
    """An example, its index in its source, and the position of its pixels in a record file."""

    example: Example
    source_index: int
    path: Path
    offset: int


def write_index(path: Path, stored_examples: Iterable[StoredExample]) -> None:
    """Writes the index of `stored_examples`, in storage order from files below its directory."""
    entries = [
        {
            "source_indices": source_index,
            "files": record_path.relative_to(path.parent).as_posix(),
            "offsets": offset,
            "checksums": zlib.crc32(example.image.tobytes()),
            "image_shapes": example.image.shape,
            "names": example.name,
            "capture_ids": example.capture_id,
            # Copies, since these may be views of the whole record.
            "sizes": example.size.copy(),
            "points_px": example.points_px.copy(),
            "scales": example.scale.copy(),
            "shifts": example.shift.copy(),
        }
        for example, source_index, record_path, offset in stored_examples
    ]
    columns: dict = {key: np.array([entry[key] for entry in entries]) for key in entries[0]}
    with open_atomic_writer(path) as file:
        np.savez(file, **columns)


def open_split(path: Path) -> Split:
    """Returns the split that the index at `path` describes, in source order."""
    with np.load(path) as archive:
        columns = dict(archive)
    row_files = []
    for name, group in itertools.groupby(range(len(columns["files"])), columns["files"].item):
        indices = list(group)
        row_files.append(
            RowFile(
                (path.parent / name).open("rb"),
                location=path.parent,
                offsets=columns["offsets"][indices].tolist(),
                checksums=columns["checksums"][indices].tolist(),
                row_shape=columns["image_shapes"][0].tolist(),
                dtype=np.uint16,
            )
        )
    order = np.argsort(columns["source_indices"])
    return Split(
        names=columns["names"][order],
        capture_ids=columns["capture_ids"][order],
        images=take_rows(concatenate_rows(row_files), order),
        sizes=columns["sizes"][order],
        points_px=columns["points_px"][order],
        scales=columns["scales"][order],
        shifts=columns["shifts"][order],
    )
