"""Runs independent jobs in parallel processes.

A small network's step is hardly faster on two CPU cores than on one, so one process per core
nearly doubles the throughput.
"""

import concurrent.futures
import multiprocessing
import multiprocessing.queues
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

import jax

from metrology_core.console import show_messages
from metrology_core.errors import ExitCode, StoppedError
from metrology_core.runtime import signals
from metrology_core.runtime.allocator import retain_freed_memory
from metrology_core.runtime.devices import is_accelerator
from metrology_core.runtime.threads import count_available_cores

_MAX_DEFAULT_WORKERS = 4  # each process holds TensorFlow and JAX: about 1.5 GB


def get_default_worker_count() -> int:
    """Returns one worker per core on a single CPU device; otherwise 1, which uses all devices."""
    if is_accelerator() or jax.device_count() > 1:
        return 1
    return min(count_available_cores(), _MAX_DEFAULT_WORKERS)


def _exit_with_parent() -> None:
    # An orphan would keep writing to a work directory that a restarted run has acquired.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _initialise_worker(bar_lines: multiprocessing.queues.SimpleQueue) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    retain_freed_memory()  # before any thread has an arena
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    show_messages(bar_lines.get())


def _run_job[Result](job: Callable[[], Result]) -> Result:
    try:
        with signals.stop_on_sigterm():
            return job()
    except StoppedError:
        os._exit(ExitCode.STOPPED)  # otherwise the pool would assign this worker the next job


def run_jobs[Result](jobs: Sequence[Callable[[], Result]], worker_count: int) -> Iterator[Result]:
    """Yields the results of picklable `jobs` as they complete. The first failure stops them all."""
    worker_count = min(worker_count, len(jobs))
    if worker_count <= 1 or jax.process_count() > 1:
        yield from (job() for job in jobs)
        return
    context = multiprocessing.get_context("spawn")
    bar_lines = context.SimpleQueue()
    for bar_line in range(worker_count):
        bar_lines.put(bar_line)
    existing_children = set(multiprocessing.active_children())
    with concurrent.futures.ProcessPoolExecutor(
        worker_count, context, _initialise_worker, (bar_lines,)
    ) as pool:
        try:
            futures = (pool.submit(_run_job, job) for job in jobs)
            for future in concurrent.futures.as_completed(futures):
                yield future.result()
        except BaseException as error:
            # Equivalent to `pool.terminate_workers()`, which Python 3.12 lacks.
            for worker in set(multiprocessing.active_children()) - existing_children:
                worker.terminate()
            if isinstance(error, concurrent.futures.BrokenExecutor):
                raise StoppedError(
                    "A worker was stopped. Run the same command to resume; if memory ran out, add "
                    "--config.runtime.workers=1."
                ) from error
            raise
