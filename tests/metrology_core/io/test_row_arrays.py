"""Arrays whose rows are read on demand, compared with NumPy."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from metrology_core.errors import InputError
from metrology_core.io import row_arrays
from metrology_core.io.row_arrays import RowArray, concatenate_rows, stack_rows, take_rows

ARRAY = np.arange(240, dtype="u2").reshape(10, 4, 6)[:, ::-1]


@pytest.fixture
def file_rows(monkeypatch):
    monkeypatch.setattr(row_arrays, "MAX_IN_MEMORY_BYTES", 100)
    return stack_rows(iter(ARRAY))


def sample_selection(rng, row_count):
    """Returns a random mask, slice or array of indices, which may be negative or repeated."""
    selections = [
        rng.random(row_count) < 0.7,
        slice(*rng.integers(-row_count - 1, row_count + 2, 2), rng.choice([-2, -1, 1, 3])),
        rng.integers(-row_count, max(row_count, 1), row_count),
    ]
    return selections[rng.integers(3)]


@pytest.mark.parametrize("max_bytes", [100, ARRAY.nbytes - 1, ARRAY.nbytes])
def test_only_stacks_above_limit_are_file_backed(monkeypatch, max_bytes):
    monkeypatch.setattr(row_arrays, "MAX_IN_MEMORY_BYTES", max_bytes)
    rows = stack_rows(iter(ARRAY))
    np.testing.assert_array_equal(np.asarray(rows), ARRAY, strict=True)
    assert isinstance(rows, RowArray) == (max_bytes < ARRAY.nbytes)


@pytest.mark.parametrize("seed", range(10))
def test_random_compositions_of_views_equal_numpy(file_rows, seed):
    rng = np.random.default_rng(seed)
    pairs = [(file_rows, ARRAY), (ARRAY + 1, ARRAY + 1), (ARRAY[:0], ARRAY[:0])]
    for _ in range(30):
        views, arrays = zip(*(pairs[i] for i in rng.integers(len(pairs), size=2)), strict=True)
        selection = sample_selection(rng, sum(map(len, arrays)))
        view = take_rows(concatenate_rows(views), selection)
        expected = np.concatenate(arrays)[selection]
        assert (view.shape, view.nbytes) == (expected.shape, expected.nbytes)
        keys = [slice(None), sample_selection(rng, len(view))]
        if len(view):
            keys += [-1, rng.integers(len(view)), rng.integers(len(view), size=(3, 2))]
        for key in keys:
            np.testing.assert_array_equal(view[key], expected[key], strict=True)
        pairs.append((view, expected))


def test_views_read_no_rows(file_rows):
    with mock.patch.object(row_arrays.RowFile, "__getitem__", side_effect=AssertionError):
        assert len(take_rows(concatenate_rows([file_rows, file_rows]), slice(5, None))) == 15


def test_concurrent_reads_return_the_requested_rows(file_rows):
    indices = np.random.default_rng(0).integers(10, size=(8, 200))
    with ThreadPoolExecutor(8) as executor:
        np.testing.assert_equal(list(executor.map(file_rows.__getitem__, indices)), ARRAY[indices])


def test_storage_key_is_equal_only_for_the_same_rows(file_rows):
    arrays = [file_rows, take_rows(file_rows, slice(None)), take_rows(file_rows, slice(9)), ARRAY]
    keys = list(map(row_arrays.get_storage_key, arrays))
    assert [key == keys[0] for key in keys] == [True, True, False, False]


def test_truncated_file_raises_only_for_the_damaged_row(file_rows):
    os.ftruncate(file_rows.sources[0]._file.fileno(), ARRAY.nbytes - 1)
    np.testing.assert_array_equal(file_rows[:9], ARRAY[:9])
    with pytest.raises(InputError, match=r"row 9 .* checksum"):
        file_rows[9]


def test_full_disk_raises_input_error(monkeypatch):
    monkeypatch.setattr(row_arrays, "MAX_IN_MEMORY_BYTES", 100)
    with (
        mock.patch("tempfile.TemporaryFile", side_effect=OSError(28, "No space left on device")),
        pytest.raises(InputError, match="No space left"),
    ):
        stack_rows(ARRAY)
