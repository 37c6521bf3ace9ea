"""Times training, inference and commands beside their peers, and rewrites docs/speed.md.

    python -m benchmarks.speed --torch_python=PYTHON --sleap_python=PYTHON

A peer's times count only if its losses or points agree with ours. Results are kept for each kind
of device, so a run on a GPU fills that column and leaves the CPU's.
"""

import argparse
import concurrent.futures
import dataclasses
import importlib.util
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.speed import commands, report
from benchmarks.speed.jobs import Job, Result
from benchmarks.speed.rows import PEERS, ROWS
from metrology_core.io.files import read_json, write_json
from metrology_core.runtime.threads import count_available_cores

_NAMES = (*ROWS, "commands")
_TOLERANCES = {"float32": 2e-3, "highest": 2e-3, "bfloat16": 1e-2}
_HARDWARE_KEYS = ("kind", "devices", "cores", "processor")
_POLL_INTERVAL_S = 0.5

type _NamedJob = tuple[str, str, Job]  # the row's name, the interpreter and the job


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_flag = parser.add_argument
    add_flag("--only", nargs="*", metavar="ROW", help=f"prefixes among {', '.join(_NAMES)}")
    for flag, package in (("--torch_python", "torch"), ("--sleap_python", "sleap_nn")):
        default = sys.executable if importlib.util.find_spec(package) else None
        add_flag(flag, dest=package, default=default, metavar="PYTHON", help=f"with {package}")
    add_flag("--seconds", type=float, default=2, help="how long to time each side for")
    add_flag("--out", type=Path, default="docs", help="the directory of speed.json, .md and .png")
    add_flag("--profile", nargs="?", const="runs/traces", metavar="DIR", help="write JAX traces")
    args = parser.parse_args()
    for prefix in args.only or ():
        if not any(name.startswith(prefix) for name in _NAMES):
            parser.error(f"no row starts with {prefix!r}; choose among {', '.join(_NAMES)}")
    return args


def _list_peer_jobs(name: str, job: Job, args: argparse.Namespace) -> Iterator[_NamedJob]:
    """Yields each peer's job in each of its modes, given our side's `job`."""
    modes = ("eager", "compiled" if job.platform == "cpu" else "graphs")
    for side in ROWS[name].peer_targets if job.platform != "tpu" else ():
        peer = PEERS[side]
        if python := vars(args)[peer.package]:
            for mode in modes:
                peer_job = dataclasses.replace(job, module=peer.module, side=side, mode=mode)
                yield name, python, peer_job
        else:
            print(f"{name}: {peer.title} is left out, since no interpreter with it was specified")


def _check_result(name: str, job: Job, result: Result, rows: Result) -> None:
    """Raises AssertionError unless a peer's values agree with ours."""
    if job.side != "jax":
        assert name in rows, "our side has no result to compare with"
        expected = rows[name]["jax"]["default"].get("values", [])
        np.testing.assert_allclose(result["values"], expected, _TOLERANCES[ROWS[name].precision])


def _measure_rows(
    jobs: Mapping[str, Job], args: argparse.Namespace, is_concurrent: bool
) -> tuple[Result, list[str]]:
    """Returns the results by row, side and mode, and the labels of the jobs that failed."""
    named_jobs = [(name, sys.executable, job) for name, job in jobs.items()]
    named_jobs += [peer for name, job in jobs.items() for peer in _list_peer_jobs(name, job, args)]
    futures: list[concurrent.futures.Future[Result]] = []

    def run_job(name: str, python: str, job: Job) -> Result:
        while job.side != "jax" and not job.has_inputs():
            if futures[list(jobs).index(name)].done():
                break
            time.sleep(_POLL_INTERVAL_S)
        result = job.run(python)
        rate = report.compute_rate(result)
        print(f"{name}, {job.side}, {job.mode}: {rate:,.1f} a second", flush=True)
        return result

    with concurrent.futures.ThreadPoolExecutor(len(named_jobs) if is_concurrent else 1) as executor:
        for named_job in named_jobs:
            futures.append(executor.submit(run_job, *named_job))
    rows: Result = {}
    failures = []
    for (name, _, job), future in zip(named_jobs, futures, strict=True):
        try:
            _check_result(name, job, future.result(), rows)
        except (subprocess.CalledProcessError, AssertionError) as error:
            failures.append(f"{name}, {job.side}, {job.mode}")
            print(f"{failures[-1]} failed: {error}", flush=True)
        else:
            rows.setdefault(name, {}).setdefault(job.side, {})[job.mode] = future.result()
    for sides in rows.values():
        for result in (result for modes in sides.values() for result in modes.values()):
            result.pop("values", None)
    return rows, failures


def _measure(names: Sequence[str], args: argparse.Namespace, directory: Path) -> list[str]:
    """Updates speed.json with the rows `names`, and returns the labels of the jobs that failed."""
    path = args.out / "speed.json"
    results = read_json(path) if path.exists() else {}
    lock_path = str(directory / "lock")
    device = Job("jax_device", "", {}, str(directory), lock_path, args.seconds).run(sys.executable)
    platform = device.pop("platform")
    del device["peak_bytes"]
    device |= {"cores": count_available_cores(), "processor": report.get_processor_name()}
    column = results.setdefault(platform, {"rows": {}})
    if any(column.get(key) != device[key] for key in _HARDWARE_KEYS):
        column |= {"rows": {}, "commands": {}}  # one column never mixes machines
    column |= device

    jobs = {}
    for name in names:
        if name in ROWS and (name != "compare" or platform != "cpu"):
            row = ROWS[name]
            (directory / name).mkdir()
            trace_directory = str(Path(args.profile, name)) if args.profile else ""
            jobs[name] = Job(
                *(row.module, row.workload, row.options, str(directory / name), lock_path),
                *(args.seconds, platform, trace_directory),
            )
    # On a CPU, each row's sides run back to back, since a virtual machine's speed drifts. A GPU's
    # jobs spend most of their time compiling, on cores that would otherwise be idle.
    is_concurrent = platform == "gpu"
    groups = map(dict, itertools.batched(jobs.items(), device["cores"] if is_concurrent else 1))
    failures = []
    for group in groups:
        rows, group_failures = _measure_rows(group, args, is_concurrent)
        column["rows"] |= rows
        failures += group_failures
        write_json(path, results)
    if "commands" in names and platform == "cpu":
        column["commands"] = commands.measure_commands(directory)
        write_json(path, results)
    return failures


def main() -> None:
    args = _parse_arguments()
    start_s = time.monotonic()
    failures = []
    if names := [name for name in _NAMES if args.only is None or name.startswith(tuple(args.only))]:
        with tempfile.TemporaryDirectory() as directory:
            failures = _measure(names, args, Path(directory))
    print(report.write_report(read_json(args.out / "speed.json"), args.out))
    print(f"The benchmark took {time.monotonic() - start_s:.0f} s.")
    if failures:
        sys.exit(f"These jobs failed, and their rows are incomplete: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
