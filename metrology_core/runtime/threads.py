"""A thread pool that does not compete with the BLAS libraries' threads."""

import collections
import concurrent.futures
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

import threadpoolctl

from metrology_core.console import create_progress_bar

_MAX_THREADS = 8  # each holds a few copies of an image


def count_available_cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    # Training also runs on Python 3.12, which lacks `os.process_cpu_count`.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limits BLAS to one thread: NumPy and SciPy each have a pool, and the idle one busy-waits."""
    with threadpoolctl.threadpool_limits(limits=1, user_api="blas"):
        yield


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], label: str = "", unit: str = "photo"
) -> Iterator[Result]:
    """Yields `function(item)` for each item in order, computing at most two a thread in advance.

    A non-empty `label` shows a progress bar that counts in `unit`.
    """
    thread_count = min(count_available_cores(), _MAX_THREADS)
    with (
        limit_blas_threads(),
        concurrent.futures.ThreadPoolExecutor(thread_count) as pool,
        create_progress_bar(label, len(items), unit) as progress_bar,
    ):
        # Equivalent to `pool.map(buffersize=...)`, which Python 3.12 lacks.
        futures = (pool.submit(function, item) for item in items)
        pending_futures = collections.deque(itertools.islice(futures, 2 * thread_count))
        while pending_futures:
            yield pending_futures.popleft().result()
            pending_futures.extend(itertools.islice(futures, 1))
            progress_bar.update()
