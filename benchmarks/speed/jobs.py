"""Runs one measurement in a process of its own, which isolates its compilation and its memory.

Several jobs may start and compile at once. A lock then times each while the others wait.
"""

import dataclasses
import fcntl
import functools
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from benchmarks.timing import RSS_UNIT_BYTES, measure_mean_seconds, measure_steady_seconds
from metrology_core.runtime.allocator import retain_freed_memory

type Result = dict[str, Any]

# By default JAX takes most of a GPU's memory, and PyTorch starts a compiler process for each core.
_SHARED_DEVICE_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
_INPUTS_MARKER = "inputs_saved"


@functools.cache
def _open_lock_file(path: str) -> IO[str]:
    return Path(path).open("a")


@dataclasses.dataclass(frozen=True)
class Job:
    """What to measure.

    Attributes:
        module: The module of this package whose `run_job` measures it.
        workload: The name of the workload in that module.
        options: The workload's keyword arguments.
        directory: Shared by all sides of a row.
        lock_path: Shared by all jobs.
        budget_s: The approximate duration of the timing.
        platform: JAX's name for the kind of device.
        trace_directory: Receives a JAX trace, unless it is empty.
        side: `jax`, or the name of a peer.
        mode: The peer's execution mode.
    """

    module: str
    workload: str
    options: Mapping[str, Any]
    directory: str
    lock_path: str
    budget_s: float
    platform: str = ""
    trace_directory: str = ""
    side: str = "jax"
    mode: str = "default"

    def list_input_files(self) -> list[Path]:
        """Returns the files in which our side has saved its weights and batches for the peers."""
        return sorted(Path(self.directory).glob("inputs*.npz"))

    def has_inputs(self) -> bool:
        """Returns whether our side has saved all of `list_input_files()`."""
        return Path(self.directory, _INPUTS_MARKER).exists()

    def publish_inputs(self) -> None:
        """Lets the peers start, so that they compile while our side does."""
        Path(self.directory, _INPUTS_MARKER).touch()

    def run(self, python: str) -> Result:
        """Returns the result of this job, run by the interpreter `python`."""
        with tempfile.NamedTemporaryFile("r", encoding="utf-8") as result_file:
            subprocess.run(
                [python, "-m", "benchmarks.speed.jobs", json.dumps(vars(self)), result_file.name],
                check=True,
                env=os.environ | _SHARED_DEVICE_ENVIRONMENT,
            )
            return json.load(result_file)

    def lock(self, operation: int) -> None:
        """Waits for the `fcntl.flock` `operation`, which holds until the next or until exit."""
        fcntl.flock(_open_lock_file(self.lock_path), fcntl.LOCK_UN)
        fcntl.flock(_open_lock_file(self.lock_path), operation)

    def time_call(self, call: Callable[[], object], synchronise: Callable[[], object]) -> Result:
        """Returns the seconds of the first call, which compiles, and of a later one."""
        first_call_s = measure_mean_seconds(call, synchronise)
        self.lock(fcntl.LOCK_EX)
        call_s = measure_steady_seconds(call, synchronise, self.budget_s)
        return {"first_call_s": first_call_s, "call_s": call_s}


def get_peak_rss_bytes() -> int:
    """Returns the most memory that this process has held, its libraries included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT_BYTES


def _serve_job(job: Job, result_path: Path) -> None:
    job.lock(fcntl.LOCK_SH)
    retain_freed_memory()  # every side has the same allocator settings
    result = importlib.import_module(f"benchmarks.speed.{job.module}").run_job(job)
    result_path.write_text(json.dumps({"peak_bytes": get_peak_rss_bytes()} | result), "utf-8")
    job.lock(fcntl.LOCK_UN)


if __name__ == "__main__":
    _serve_job(Job(**json.loads(sys.argv[1])), Path(sys.argv[2]))
