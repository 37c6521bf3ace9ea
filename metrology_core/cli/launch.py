"""Starts a training command on one or several hosts, in a local or `gs://` work directory."""

import argparse
import atexit
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from metrology_core.cli.application import AddFlag, get_compilation_cache_directory, parse_count
from metrology_core.errors import ExitCode, InputError, StoppedError, TrainingError, get_first_line
from metrology_core.io import gcs
from metrology_core.io.workdir import get_modification_time
from metrology_core.runtime import signals, slurm


def add_distributed_flags(add_flag: AddFlag) -> None:
    """Adds the flags that `launch_training` reads."""
    add_flag("--distributed", action="store_true", help="on every host of a TPU slice or Slurm job")
    add_flag("--coordinator", metavar="HOST:PORT", help="otherwise: the address of host 0")
    add_flag("--hosts", type=parse_count, metavar="N", help="with --coordinator: the host count")
    add_flag("--host", type=int, metavar="K", help="with --coordinator: this host's index, from 0")


def _initialise_distributed(args: argparse.Namespace) -> None:
    import jax

    is_specified = [value is not None for value in (args.coordinator, args.hosts, args.host)]
    if any(is_specified) and not (all(is_specified) and 0 <= args.host < args.hosts):
        reason = f"the values are {args.coordinator}, {args.hosts} and {args.host}"
        hint = "Give all three; --host counts from 0 and must be below --hosts"
        raise InputError("--coordinator, --hosts and --host", reason, hint)
    local_cache_directory = str(get_compilation_cache_directory())
    is_distributed = all(is_specified) or args.distributed
    if is_distributed and jax.config.jax_compilation_cache_dir == local_cache_directory:
        # Only process 0 writes the cache. If it alone found a program there, the other hosts
        # would wait forever for its share of the autotuning.
        jax.config.update("jax_compilation_cache_dir", None)
    try:
        if all(is_specified):
            # By default, JAX would listen on every interface and query the cloud's metadata server.
            jax.distributed.initialize(
                args.coordinator,
                args.hosts,
                args.host,
                coordinator_bind_address=args.coordinator,
                cluster_detection_method="deactivate",
            )
        elif args.distributed:
            jax.distributed.initialize(local_device_ids=slurm.select_local_gpus(os.environ))
    except ValueError as error:
        reason = f"the other hosts are not known ({error})"
        hint = "Give --coordinator, --hosts and --host"
        raise InputError("--distributed", reason, hint) from error


@contextlib.contextmanager
def _coordinate_shutdown() -> Iterator[None]:
    """Stops all hosts together after SIGTERM, and makes a failed host exit without waiting.

    JAX's exit handler would wait five minutes for the other hosts, which are blocked in training.
    """
    import jax

    try:
        with signals.defer_sigterm():
            yield
    except (StoppedError, TrainingError):  # all hosts raise these at the same step
        raise
    except BaseException as error:
        exit_code = ExitCode.INTERNAL_ERROR
        if isinstance(error, InputError | OSError):
            exit_code = ExitCode.BAD_INPUT
        elif isinstance(error, jax.errors.JaxRuntimeError | KeyboardInterrupt):
            exit_code = ExitCode.STOPPED
        atexit.register(os._exit, exit_code)
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise StoppedError(
                f"A device or another host has failed ({get_first_line(error)}). Read the other "
                "hosts' output, then run the same command on all of them to resume."
            ) from error
        raise


@contextlib.contextmanager
def launch_training(args: argparse.Namespace, workdir: Path) -> Iterator[Path]:
    """Connects to any other hosts, and yields this host's local work directory."""
    import jax

    from metrology_core.runtime import hosts

    _initialise_distributed(args)
    has_other_hosts = jax.process_count() > 1
    # Both contexts replace the SIGTERM handler that `jax.distributed.initialize` installs.
    with _coordinate_shutdown() if has_other_hosts else signals.stop_on_sigterm():
        if has_other_hosts:
            # After a restart, process 0 need not be the machine with the work directory. This is
            # also the first collective, which must run before one host spends long on a dataset.
            hosts.elect_leader(0 if gcs.is_gcs_path(workdir) else get_modification_time(workdir))
        if not hosts.is_leader():
            with tempfile.TemporaryDirectory() as temporary_directory:
                yield Path(temporary_directory, workdir.name)
        elif gcs.is_gcs_path(workdir):
            with gcs.mirror_workdir(workdir) as local_directory:
                yield local_directory
        else:
            yield workdir
