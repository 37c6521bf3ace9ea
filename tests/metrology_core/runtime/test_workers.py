"""Jobs in worker processes."""

import functools

import pytest

from metrology_core.errors import InputError
from metrology_core.io.files import read_bytes
from metrology_core.runtime.workers import run_jobs


@pytest.mark.slow
def test_run_jobs_returns_results_and_propagates_errors(tmp_path):
    jobs = [functools.partial(pow, 2, exponent) for exponent in range(3)]
    assert sorted(run_jobs(jobs, worker_count=2)) == [1, 2, 4]
    failing_job = functools.partial(read_bytes, tmp_path / "absent", 1)
    with pytest.raises(InputError, match="absent: cannot be read"):
        list(run_jobs([*jobs, failing_job], worker_count=2))
