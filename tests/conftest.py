import os

import jax
import pytest

from tests.helpers import SHARED_DATA_DIRECTORY


@pytest.fixture(autouse=True, scope="session")
def isolated_caches(tmp_path_factory):
    """Keeps the tests out of the user's cache, and lets their subprocesses share compilations."""
    cache_directory = tmp_path_factory.mktemp("cache")
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the parent is common to all workers
        run_directory = run_directory.parent
    jax_options = {
        "compilation_cache_dir": str(run_directory / "compiled"),
        "persistent_cache_min_compile_time_secs": 0.2,
        "compilation_cache_max_size": -1,  # processes that share a cache must agree on its size
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
        for name, value in jax_options.items():
            jax.config.update(f"jax_{name}", value)
            monkeypatch.setenv(f"JAX_{name.upper()}", str(value))
        yield


def pytest_collection_modifyitems(items):
    """Runs the files with slow tests first, so that the workers finish at about the same time."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared_data") and not SHARED_DATA_DIRECTORY.is_dir():
        end_test = pytest.fail if os.environ.get("REQUIRE_SHARED_DATA") else pytest.skip
        end_test(f"the directory {SHARED_DATA_DIRECTORY} does not exist")
