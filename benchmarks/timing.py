"""Timers that both sides of a benchmark share."""

import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_ROUND_COUNT = 7
# A child's peak memory starts at its parent's, so a small process starts each command.
_LAUNCHER = """import resource, subprocess, sys, time
start_s = time.perf_counter()
code = subprocess.call(sys.argv[1:])
print(code, time.perf_counter() - start_s, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class CommandCost(NamedTuple):
    seconds: float
    peak_bytes: float


def measure_mean_seconds(
    call: Callable[[], object], synchronise: Callable[[], object], call_count: int = 1
) -> float:
    """Returns the mean duration of `call`; `synchronise` returns once the device has finished."""
    start_s = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronise()
    return (time.perf_counter() - start_s) / call_count


def measure_steady_seconds(
    call: Callable[[], object], synchronise: Callable[[], object], budget_s: float
) -> float:
    """Returns the median over rounds that fill `budget_s`. A longer call is timed only once."""
    call_s = measure_mean_seconds(call, synchronise)
    if call_s >= budget_s:
        return call_s
    call_s = min(call_s, measure_mean_seconds(call, synchronise))
    call_count = max(1, round(budget_s / _ROUND_COUNT / call_s))
    return statistics.median(
        measure_mean_seconds(call, synchronise, call_count) for _ in range(_ROUND_COUNT)
    )


def measure_median_seconds(call: Callable[[], object], repeats: int = 3) -> float:
    """Returns the median duration of work on the host."""
    return statistics.median(timeit.repeat(call, repeat=repeats, number=1))


def measure_command(
    package: str, *arguments: object, directory: Path = Path(), environment: Mapping[str, str] = {}
) -> CommandCost:
    """Returns the cost of a package's command in a new process, which may exit with 0 or 1."""
    command = [sys.executable, "-m", f"{package}.main", *map(str, arguments)]
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *command],
        cwd=directory,
        env={**os.environ, **environment, "PYTHONPATH": str(Path(__file__).parents[1])},
        check=True,
        capture_output=True,
        text=True,
    )
    exit_code, wall_s, peak_rss = map(float, process.stdout.split()[-3:])
    if exit_code not in (0, 1):
        sys.exit(f"{' '.join(command)}\n{process.stderr}")
    return CommandCost(wall_s, peak_rss * RSS_UNIT_BYTES)
