"""Terminal output: tables, and log messages and progress bars on standard error."""

import io
import logging
import sys
from collections.abc import Sequence

import tqdm

_PACKAGES = ("metrology_core", "diss_jax", "planar_jax")
_bar_line = 0


class _TqdmHandler(logging.Handler):
    """Writes log records above any progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.tqdm.write(self.format(record), file=sys.stderr)


def show_messages(bar_line: int = 0) -> None:
    """Enables this project's log messages, and only the errors of its libraries.

    Args:
        bar_line: The terminal line of this process's progress bars, if processes share a terminal.
    """
    global _bar_line
    _bar_line = bar_line
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack characters of a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("absl").setLevel(logging.ERROR)
    logging.getLogger().setLevel(logging.ERROR)
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [_TqdmHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)


def create_progress_bar(label: str, total: int | None, unit: str, initial: int = 0) -> tqdm.tqdm:
    """Returns a progress bar that appears after a delay, and updates rarely in a log file.

    An empty `label` disables the bar.
    """
    is_terminal = sys.stderr.isatty()
    interval_s = 0.2 if is_terminal else 15
    return tqdm.tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        disable=not label,
        leave=False,
        delay=interval_s,
        mininterval=interval_s,
        maxinterval=10 * interval_s,
        position=_bar_line if is_terminal else 0,
    )


def format_count(count: int, noun: str) -> str:
    """Returns text such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_markdown_table(table: Sequence[Sequence[str]]) -> str:
    """Returns `table`, whose first row is the header, as Markdown with aligned columns."""
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
