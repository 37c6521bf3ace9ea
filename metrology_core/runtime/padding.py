"""Chunks of a fixed size, so that a jitted function compiles once for any row count."""

from collections.abc import Iterator

import numpy as np


def iterate_padded_indices(row_count: int, chunk_size: int) -> Iterator[np.ndarray]:
    """Yields [chunk_size] indices that cover `row_count` rows, padded with the last index."""
    for start in range(0, row_count, chunk_size):
        yield np.minimum(np.arange(start, start + chunk_size), row_count - 1)
