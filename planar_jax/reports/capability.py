"""Renders the record of gauged parts: verdicts, assumptions, capability and run charts."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from metrology_core.console import format_count
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import VERDICT_COLOURS
from metrology_core.reporting.html_report import EmbeddedImage, Header, Section, Source
from metrology_core.reporting.records import Record
from planar_jax.gauging.optics import Station
from planar_jax.gauging.results import BatchResult
from planar_jax.gauging.studies.capability import compute_capability
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME
from planar_jax.reports.settings import list_settings

_TITLE = "Gauged parts"
_RECOMMENDED_PART_COUNT = 25
_MAX_CHARTS = 24
_VERDICTS = verdicts.PASS, verdicts.FAIL, verdicts.CANNOT_TELL
_INDEX_NAMES = "Cp", "Cpk", "Pp", "Ppk"
_VERDICT_NOTE = "A value passes or fails only if it is two standard deviations clear of a limit."
_CAPABILITY_NOTE = (
    "Cp and Cpk use the mean range of consecutive parts, and Pp and Ppk the deviation of all."
)


def _format_finite(value: float, format_spec: str) -> str:
    return format(value, format_spec) if math.isfinite(value) else ""


def build_table(result: BatchResult) -> list[list[str]]:
    """Returns a header row, then each characteristic's limits, capability and verdict counts."""
    header = ["Feature", "Unit", "Lower", "Upper", "Mean", "Deviation", *_INDEX_NAMES]
    rows = [header + [verdict.capitalize() for verdict in _VERDICTS]]
    names_without_limits = set(result.plan.names_without_limits)
    for name, limits in result.plan.limits_by_name.items():
        values = np.array(result.values[name])
        mean, sigma, *indices = compute_capability(values[np.isfinite(values)], *limits)
        size_cells = [_format_finite(round(size, 5), ".6g") for size in (*limits, mean)]
        sigma_cell = _format_finite(sigma, ".2g")
        index_cells = [_format_finite(index, ".2f") for index in indices]
        count_cells = [str(result.verdict_counts[name][verdict]) for verdict in _VERDICTS]
        if name in names_without_limits:
            size_cells[:2] = "no limits", ""
            count_cells[:2] = "not judged", ""
        unit = result.plan.get_unit(name)
        rows.append([name, unit, *size_cells, sigma_cell, *index_cells, *count_cells])
    return rows


def _format_counts(result: BatchResult, worst_first: bool = False) -> str:
    counts = result.part_verdict_counts
    subject = format_count(result.photo_count, "photo")
    if counts.total() > result.photo_count:
        subject = f"{format_count(counts.total(), 'object')} in {subject}"
    return f"{subject}: {verdicts.format_verdict_counts(counts, worst_first)}."


def _format_caveats(result: BatchResult) -> str:
    text = ""
    if result.turned_over_count:
        remedy = "" if result.plan.either_side else " (measured only with either_side = true)"
        text += f" Turned over: {result.turned_over_count}{remedy}."
    if result.unknown_object_count:
        text += f" Objects that match no part: {result.unknown_object_count}."
    if names := result.plan.names_without_limits:
        text += f" No limits, not judged: {', '.join(names)}."
    if warning := result.plan.describe_stale_nominals():
        text += f" {warning}"
    return text


def _format_sample_note(result: BatchResult) -> str:
    is_small = result.part_verdict_counts.total() < _RECOMMENDED_PART_COUNT
    return f" Cp and Cpk need about {_RECOMMENDED_PART_COUNT} parts." if is_small else ""


def format_summary(result: BatchResult) -> str:
    """Returns a paragraph with the verdict counts and any caveats."""
    return _format_counts(result) + _format_caveats(result) + _format_sample_note(result)


def _plot_run_charts(result: BatchResult) -> EmbeddedImage:
    names = sorted(
        [PROFILE_NAME, *result.plan.characteristics],
        key=lambda name: not result.verdict_counts[name][verdicts.FAIL],
    )[:_MAX_CHARTS]
    column_count = min(len(names), 3)
    row_count = math.ceil(len(names) / 3)
    height = 2.2 * row_count + 0.1
    figure = Figure(figsize=(3.6 * column_count, height))
    figure.subplots_adjust(0.2 / column_count, 0.3 / height, 0.99, 1 - 0.3 / height, 0.3, 0.45)
    for index, name in enumerate(names):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        values = np.array(result.values[name])
        axes.plot(np.arange(len(values)) + 1, values, ".-", lw=0.5, ms=4, color=VERDICT_COLOURS[""])
        for limit in filter(math.isfinite, result.plan.limits_by_name[name]):
            axes.axhline(limit, color=VERDICT_COLOURS[verdicts.FAIL], lw=1)
        title = f"{name}, {result.plan.get_unit(name)}"
        axes.set_title(title, y=1, fontsize=10, parse_math=False)
        axes.ticklabel_format(useOffset=False)
        axes.locator_params(nbins=4)
        axes.locator_params("x", integer=True)
    caption = "Each feature in the order of the parts, between its limits."
    return EmbeddedImage.from_figure(figure, caption)


def _build_header(result: BatchResult, sources: Sequence[Source]) -> Header:
    failures = [
        f"{name} ({counts[verdicts.FAIL]:,})"
        for name, counts in result.verdict_counts.items()
        if counts[verdicts.FAIL]
    ]
    text = f"Features that fail: {', '.join(failures)}." if failures else ""
    verdict = verdicts.get_worst_verdict(result.part_verdict_counts)
    headline = _format_counts(result, worst_first=True)
    return Header(verdict, headline, sources, text + _format_caveats(result))


def write_report(
    path: Path, result: BatchResult, record: Record, station: Station, sources: Sequence[Source]
) -> None:
    """Writes the HTML report, which names `sources` and opens with the findings in `record`."""
    # As one table, the verdict counts would lie beyond the edge of a tablet's screen.
    table = build_table(result)
    start = table[0].index(_INDEX_NAMES[0])
    stop = start + len(_INDEX_NAMES)
    capability_table = [[row[0], *row[start:stop]] for row in table]
    capability_note = _CAPABILITY_NOTE + _format_sample_note(result)
    sections = [
        Section("Features", _VERDICT_NOTE, [row[:start] + row[stop:] for row in table]),
        Section("Capability", capability_note, capability_table, [_plot_run_charts(result)]),
        Section("Settings", facts=list_settings(result.plan, station)),
    ]
    record.write_report(path, _TITLE, _build_header(result, sources), sections)
