"""Converts a command line to a command's arguments, and the command's outcome to an exit code."""

import argparse
import collections
import functools
import gc
import logging
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags

from metrology_core.console import format_count, show_messages
from metrology_core.errors import ExitCode, InputError, MetrologyError
from metrology_core.io import gcs
from metrology_core.io.files import get_cache_directory
from metrology_core.runtime import signals

type AddFlag = Callable[..., object]  # the signature of `ArgumentParser.add_argument`

_COMPILATION_CACHE_VARIABLES = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**30),
}
_OUTPUT_FLAGS = ("out", "save_points")

_log = logging.getLogger(__name__)


def parse_count(text: str) -> int:
    """Returns the positive integer in a flag's value."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count: give an integer from 1")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    """Returns the width and height in a flag's value such as `2048x1536`."""
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal() and 0 < int(width) * int(height) < 10**12):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 2048x1536")
    return int(width), int(height)


class CommandFlags:
    """Adds a command's arguments when called.

    The usage line lists only positional arguments, required flags and config overrides.
    """

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parser = parser

    def __call__(self, name: str, **options: Any) -> None:
        metavar = self._parser.add_argument(name, **options).metavar
        if not name.startswith("-"):
            template = {"+": "{}...", "*": "[{}]", "?": "[{}]"}.get(options.get("nargs", ""), "{}")
            self._extend_usage(template.format(metavar))
        elif options.get("required"):
            self._extend_usage(f"{name}={metavar}")
        elif name == "--config":
            self._extend_usage("[--config.KEY=VALUE...]")

    def _extend_usage(self, text: str) -> None:
        self._parser.usage = f"{self._parser.usage} {text}"

    def add_group(self, title: str) -> AddFlag:
        """Returns a function that adds optional flags under the heading `title`."""
        return self._parser.add_argument_group(title).add_argument


type AddCommand = Callable[[str, str, str], CommandFlags]  # takes a name, summary and example


def build_parser(
    program: str, description: str | None, example: str, commands: ModuleType
) -> tuple[argparse.ArgumentParser, AddCommand]:
    """Returns the root parser, and a function that adds a handler of `commands` as a subcommand."""
    formatter_class = functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=28)
    root_parser = argparse.ArgumentParser(
        program,
        usage="%(prog)s [COMMAND] [FLAGS]",
        description=description,
        epilog=f"example: {program} {example}\nEach command has its own --help.",
        formatter_class=formatter_class,
    )
    subparsers = root_parser.add_subparsers(
        prog=program, title="commands", metavar="COMMAND", required=True
    )

    def add_command(name: str, summary: str, example: str) -> CommandFlags:
        parser = subparsers.add_parser(
            name,
            usage="%(prog)s [FLAGS]",
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example: {program} {name} {example}",
            formatter_class=formatter_class,
            allow_abbrev=False,
        )
        parser.set_defaults(run=getattr(commands, name), parser=parser)
        return CommandFlags(parser)

    return root_parser, add_command


def parse_arguments(
    root_parser: argparse.ArgumentParser, argv: list[str], default_command: str
) -> argparse.Namespace:
    """Returns the parsed `argv`, with any `--config.key=value` flags unparsed in `overrides`."""
    flags.FLAGS.mark_as_parsed()
    arguments = argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help")):
        arguments = [default_command, *arguments]
    args, unparsed_arguments = root_parser.parse_known_args(arguments)
    for argument in unparsed_arguments:
        is_unknown_flag = argument.startswith("-") and not argument.startswith("--config.")
        if "config" not in args or is_unknown_flag:
            args.parser.error(f"unrecognized argument: {argument}")
    args.overrides = unparsed_arguments
    return args


def report_table_statuses(path: Path, statuses: collections.Counter[str]) -> ExitCode:
    """Prints a table's row count by status. Returns `SUCCESS` only if every status is `ok`."""
    counts = ", ".join(f"{row_count} {status}" for status, row_count in statuses.most_common())
    print(f"{path}: {format_count(statuses.total(), 'row')} ({counts})")
    return ExitCode.SUCCESS if set(statuses) == {"ok"} else ExitCode.NEEDS_REVIEW


def _fetch_gcs_value(flag: str, value: object) -> object:
    """Returns the `value` of `flag`, with each `gs://` input replaced by a local copy."""
    if isinstance(value, list):
        return [_fetch_gcs_value(flag, element) for element in value]
    if not gcs.is_gcs_path(value) or flag == "workdir":  # `launch_training` mirrors the workdir
        return value
    assert isinstance(value, Path)
    if flag in _OUTPUT_FLAGS:
        reason = f"{gcs.format_path(value)} is in a bucket"
        raise InputError(f"--{flag}", reason, "Give a local path, then copy the output there")
    # A label file refers to the images in its directory.
    return gcs.fetch_path(value, include_siblings=flag.endswith("labels"))


def _fetch_gcs_arguments(args: argparse.Namespace) -> argparse.Namespace:
    local_values = {flag: _fetch_gcs_value(flag, value) for flag, value in vars(args).items()}
    return argparse.Namespace(**local_values)


def get_compilation_cache_directory() -> Path:
    """Returns the default directory of JAX's persistent cache, which is local to this host."""
    return get_cache_directory() / "compiled"


def _enable_compilation_cache() -> None:
    """Sets environment variables that JAX reads if and when it is imported."""
    cache_directory = get_compilation_cache_directory()
    variables = _COMPILATION_CACHE_VARIABLES | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)}
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Runs a command and returns its exit code. Only an internal error prints a traceback."""
    show_messages()
    gc.set_threshold(100_000)  # at the default, importing the libraries spends a second collecting
    _enable_compilation_cache()
    try:
        with signals.stop_on_sigterm():
            return args.run(_fetch_gcs_arguments(args))
    except MetrologyError as error:
        _log.error("error: %s", error)
        return error.exit_code
    except OSError as error:
        _log.error("error: %s. Check the path, its permissions and the free space.", error)
        return ExitCode.BAD_INPUT
    except KeyboardInterrupt:
        resume_hint = " Run the same command again to resume." if "workdir" in args else ""
        _log.error("Stopped.%s", resume_hint)
        return ExitCode.STOPPED
    except Exception:
        _log.exception("Internal error: the command gave no result. Please report this traceback.")
        return ExitCode.INTERNAL_ERROR
