"""JAX's persistent compilation cache, as a command configures it."""

import os
import subprocess
import sys

import pytest

PROGRAM = """import argparse
from metrology_core.cli import application
def compile_twice(args):
    import jax
    jax.monitoring.register_event_listener(print)
    for _ in range(2):
        jax.jit(lambda x: x + 1)(1.0)
application.run_command(argparse.Namespace(run=compile_twice))"""


@pytest.mark.slow
def test_command_writes_and_reuses_compilation_cache(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    events = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True)
    assert (events.count("cache_misses"), events.count("cache_hits")) == (1, 1)
    assert list(tmp_path.glob("diss_jax/compiled/jit_*"))
