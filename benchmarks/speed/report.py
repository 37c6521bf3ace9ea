"""The tables and the chart, from results of the form platform -> rows -> side -> mode."""

import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed.commands import COMMANDS, format_title
from benchmarks.speed.jobs import Result
from benchmarks.speed.rows import PEERS, ROWS, Targets
from metrology_core.console import format_markdown_table
from metrology_core.io.files import write_text

type Table = list[list[str]]

_START = "<!-- Written by python -m benchmarks.speed -->"
_END = "<!-- End of what it writes -->"
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
_UNMEASURED = "not measured"


class Figure(NamedTuple):
    title: str
    number_format: str
    is_minimum: bool = False


FIGURES = {
    "rate": Figure("maps a second", "{:,.0f}", is_minimum=True),
    "whole_s": Figure("5,000 epochs, extrapolated", "{:,.0f} s"),
    "waiting": Figure("waiting for input", "{:.1%}"),
}
_RATIO = Figure("", "{:.2f}x", is_minimum=True)
_SECONDS = Figure("", "{:.1f}")


def get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return match[1] if match else platform.machine()


def compute_rate(result: Result) -> float:
    return result["examples"] / result["call_s"]


def _compute_figure(sides: Result | None, key: str) -> float | None:
    """Returns one of `FIGURES`, or our throughput over a peer's best; None if not measured."""
    if not sides or (key in PEERS and key not in sides):
        return None
    ours = sides["jax"]["default"]
    if key in PEERS:
        return compute_rate(ours) / max(map(compute_rate, sides[key].values()))
    return compute_rate(ours) if key == "rate" else ours[key]


def _get_target(targets: Targets, kind: str) -> float | None:
    return targets[kind != "cpu"]


def _format_with_verdict(value: float | None, target: float | None, figure: Figure) -> str:
    text = _UNMEASURED if value is None else figure.number_format.format(value)
    if value is not None and target is not None:
        is_met = value >= target if figure.is_minimum else value <= target
        text += ", met" if is_met else ", **missed**"
    return text


def _format_cell(sides: Result | None, key: str, target: float | None) -> str:
    """Returns the figure `key` with its target, and with our rate if it is a ratio."""
    value = _compute_figure(sides, key)
    figure = FIGURES.get(key, _RATIO)
    text = _format_with_verdict(value, target, figure)
    if target is None:
        text = "" if value is None else text
    else:
        text += f" ({'≥' if figure.is_minimum else '≤'}{figure.number_format.format(target)})"
    if value is not None and key in PEERS:
        rate = _compute_figure(sides, "rate") or 0
        text += f"; {rate:,.{0 if rate >= 100 else 1}f}/s"
    return text


def _build_summary_table(results: Result) -> Table:
    kinds = list(dict.fromkeys(["cpu", "gpu", *results]))
    table = [["Work", *(kind.upper() for kind in kinds)]]
    for name, row in ROWS.items():
        for key, targets in {**row.peer_targets, **row.figure_targets}.items():
            title = FIGURES[key].title if key in FIGURES else f"over {PEERS[key].title}"
            cells = [f"{row.title}: {title}"]
            for kind in kinds:
                sides = results.get(kind, {}).get("rows", {}).get(name)
                cells.append(_format_cell(sides, key, _get_target(targets, kind)))
            table.append(cells)
    return table


def _build_command_table(measured: Result) -> Table:
    table = [["Command", "Seconds", "First run", "At ten times", "Peak MB", "MB at ten times"]]
    for package, commands in COMMANDS.items():
        for command in commands:
            if runs := measured.get(name := format_title(package, command)):
                first, warm, ten = map(runs.get, ("first", "usual", "ten"))
                table.append(
                    [
                        name + f" (≤ {command.max_s} s)" * bool(command.max_s),
                        _format_with_verdict(warm["seconds"], command.max_s, _SECONDS),
                        "" if command.is_long else f"{first['seconds']:.1f}",
                        f"{ten['seconds']:.1f}" if ten else "",
                        *(
                            f"{cost['peak_bytes'] / 1e6:,.0f}" if cost else ""
                            for cost in (warm, ten)
                        ),
                    ]
                )
    return table


def _describe_machine(kind: str, column: Result) -> str:
    rows = [(ROWS[name], column["rows"][name]) for name in ROWS if name in column["rows"]]
    versions = {
        PEERS[side].package: result["version"]
        for _, sides in rows
        for side in PEERS
        for result in sides.get(side, {}).values()
    }
    device = "" if kind == "cpu" else f"{column['devices']} x {column['kind']}; "
    libraries = "".join(
        f"; PyTorch {version}{'' if package == 'torch' else ' under sleap-nn'}"
        for package, version in versions.items()
    )
    processor = f"{column['processor']}; cores: {column['cores']}"
    return f"{kind.upper()}: {device}{processor}; jax {column['jax']}{libraries}."


def _draw_chart(results: Result, file: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    panels = {
        kind: [
            (f"{row.title}\nover {PEERS[peer].title}", ratio, _get_target(targets, kind))
            for name, row in ROWS.items()
            for peer, targets in row.peer_targets.items()
            if (ratio := _compute_figure(column["rows"].get(name), peer))
        ]
        for kind, column in results.items()
    }
    if not (panels := {kind: bars for kind, bars in panels.items() if bars}):
        return
    height = 1.4 + 0.5 * max(map(len, panels.values()))
    canvas = Canvas((8 * len(panels), height), layout="constrained")
    for panel_number, (kind, bars) in enumerate(panels.items(), start=1):
        axes = canvas.add_subplot(1, len(panels), panel_number)
        legend_handles: dict[str, Any] = {}
        for bar_index, (_, ratio, target) in enumerate(bars):
            legend_handles["JAX"] = axes.barh(bar_index, ratio, 0.6, color="#0072b2")
            axes.bar_label(
                legend_handles["JAX"], fmt="%.2f", label_type="center", size=9, bbox=_LABEL_BOX
            )
            if target:
                legend_handles["Target"] = axes.vlines(
                    target, bar_index - 0.45, bar_index + 0.45, "#d55e00", lw=2
                )
        axes.axvline(1, color="grey", lw=0.8, zorder=0)
        axes.set_yticks(range(len(bars)), [title.replace("`", "") for title, _, _ in bars], size=9)
        axes.invert_yaxis()
        axes.set_xlabel(f"Throughput over the peer's best mode, on the {kind.upper()}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(legend_handles.values(), legend_handles, frameon=False, loc=(0, 1), ncols=3)
    canvas.savefig(file, dpi=100)


def write_report(results: Result, directory: Path) -> str:
    """Draws the chart, and replaces and returns the page's measured part."""
    parts = [
        format_markdown_table(_build_summary_table(results)),
        "\n".join(f"- {_describe_machine(kind, column)}" for kind, column in results.items()),
    ]
    for kind, column in results.items():
        if column.get("commands"):
            parts += [
                f"### Commands on the {kind.upper()}",
                format_markdown_table(_build_command_table(column["commands"])),
            ]
    text = "\n\n".join(parts)
    page = directory / "speed.md"
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    before = old.partition(_START)[0]
    after = old.partition(_END)[2]
    write_text(page, f"{before}{_START}\n\n{text}\n\n{_END}{after or chr(10)}")
    _draw_chart(results, directory / "speed.png")
    return text
