"""Loads a data source as a dataset, through the TFDS cache or, without TensorFlow, directly."""

from pathlib import Path

import filelock

from diss_jax.configs import RuntimeSection
from diss_jax.datasets import record_index
from diss_jax.datasets.examples import Dataset, DataSource, Split
from metrology_core.errors import InputError
from metrology_core.io.files import get_cache_directory
from metrology_core.runtime.hosts import run_on_leader_then_others
from metrology_core.training.batches import load_batches_from_memory, select_loader

_INDEX_VERSION = 1  # raise it with any change to the index, or to the builder's VERSION


def _load_cached_splits(source: DataSource, cache_directory: Path) -> dict[str, Split]:
    """Returns the splits of `source`, building them in `cache_directory` on a cache miss."""
    fingerprint = source.metadata.fingerprint
    # TFDS reuses any existing data, so the directory name must depend on the examples.
    data_directory = cache_directory / fingerprint
    index_paths = {
        split: data_directory / f"{split}-index-{_INDEX_VERSION}.npz" for split in source.generators
    }
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_directory / f"{fingerprint}.lock"):
            if not all(path.exists() for path in index_paths.values()):
                from diss_jax.datasets.builder import build_splits

                build_splits(source, data_directory, index_paths)
    except OSError as error:
        raise _build_cache_error(data_directory, error) from error
    try:
        return {split: record_index.open_split(path) for split, path in index_paths.items()}
    except record_index.READ_ERRORS as error:
        raise _build_cache_error(data_directory, error) from error


def _build_cache_error(data_directory: Path, error: Exception) -> InputError:
    reason = f"the cached data cannot be written or read ({type(error).__name__})"
    hint = "Delete this directory, free some space, or set --config.runtime.cache_dir"
    return InputError(data_directory, reason, hint)


def load_dataset(source: DataSource, runtime: RuntimeSection) -> Dataset:
    """Returns the same examples for either `runtime.loader`; only `tfdata` caches them."""
    if select_loader(runtime.loader) is load_batches_from_memory:
        splits = {
            name: Split.from_examples(source.generate_examples(name)) for name in source.generators
        }
    else:
        cache_directory = Path(runtime.cache_dir or get_cache_directory()).expanduser().resolve()
        splits = run_on_leader_then_others(lambda: _load_cached_splits(source, cache_directory))
    return Dataset(source.metadata, splits, source.streams)
