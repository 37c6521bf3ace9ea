"""Renders a gauge study's tables and its six standard charts."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metrology_core.console import format_count
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import VERDICT_COLOURS
from metrology_core.reporting.html_report import (
    EmbeddedImage,
    Header,
    Section,
    Source,
    write_html_report,
)
from planar_jax.gauging.studies import MIN_RESOLUTION_STEPS, Analysis, Study
from planar_jax.gauging.studies.control_charts import ControlChart, compute_control_charts

TITLE = "Gauge study"
_MAX_LABELS = 15
_VERDICTS_BY_JUDGEMENT = {
    "acceptable": verdicts.PASS,
    "marginal": verdicts.CANNOT_TELL,
    "unacceptable": verdicts.FAIL,
}
_POOLING_NOTE = "The interaction is not significant, and is pooled with the repeatability."
_CHART_TITLES = (  # in row-major order
    "Components",
    "By part",
    "Ranges by operator",
    "By operator",
    "Means by operator",
    "Part and operator",
)


def _format_names(names: Sequence[str]) -> str:
    abbreviated = names if len(names) < 5 else [*names[:2], "...", names[-1]]
    return f" ({'; '.join(abbreviated)})" if any(names) else ""


def format_design(analysis: Analysis) -> str:
    """Returns a sentence with the parts, operators and trials that were read from the table."""
    study = analysis.study
    part_count, operator_count, trial_count = study.values.shape
    return (
        f"{study.name}: {part_count} parts{_format_names(study.parts)}, "
        f"{format_count(operator_count, 'operator')}{_format_names(study.operators)}, "
        f"{trial_count} trials."
    )


def _format_resolution_note(analysis: Analysis) -> str:
    resolution = f"{analysis.study.resolution:.3g}"
    note = ""
    if analysis.resolution_step_count < MIN_RESOLUTION_STEPS:
        note += (
            f" The resolution, {resolution}, is too coarse whatever %GRR is: the "
            f"{'tolerance' if analysis.study.tolerance else 'total variation'} spans "
            f"{analysis.resolution_step_count:.2g} steps, and needs {MIN_RESOLUTION_STEPS}."
        )
    if analysis.is_limited_by_resolution:
        note += (
            f" The repeatability is the error of rounding to {resolution}, which hides the "
            "gauge's own variation. Record more decimals, or use a finer gauge."
        )
    return note


def format_summary(analysis: Analysis) -> str:
    """Returns a paragraph with %GRR, its rating and ndc."""
    tolerance_percent = analysis.compute_percent_of_tolerance(analysis.gauge_sigma)
    tolerance_text = f" and {tolerance_percent:.2f}% of the tolerance" if tolerance_percent else ""
    return (
        f"%GRR is {analysis.percent_grr:.2f}% of the total variation{tolerance_text}: "
        f"{analysis.judgement}. "
        f"ndc is {math.floor(analysis.ndc)} ({analysis.ndc:.2f}), and should be at least 5."
        f"{_format_resolution_note(analysis)}"
    )


def _get_component_sigmas(analysis: Analysis) -> dict[str, float]:
    return {
        "Gauge (GRR)": analysis.gauge_sigma,
        "Repeatability (EV)": analysis.repeatability_sigma,
        "Reproducibility (AV)": analysis.reproducibility_sigma,
        "Part (PV)": analysis.part_sigma,
    }


def build_components_table(analysis: Analysis) -> list[list[str]]:
    """Returns a header row, then one row per variance component."""
    rows = [["Source", "Deviation", "% of variation", "% of variance", "% of tolerance"]]
    for name, sigma in (_get_component_sigmas(analysis) | {"Total": analysis.total_sigma}).items():
        fraction = sigma / analysis.total_sigma
        tolerance_percent = analysis.compute_percent_of_tolerance(sigma) or 0
        percents = 100 * fraction, 100 * fraction**2, tolerance_percent
        rows.append([name, f"{sigma:.5g}", *(f"{percent:.2f}" for percent in percents)])
    return rows if analysis.study.tolerance else [row[:-1] for row in rows]


def _build_anova_table(analysis: Analysis) -> list[list[str]]:
    rows = [["Source", "Degrees", "Sum of squares", "Mean square", "p"]]
    for name, source in analysis.sources.items():
        if source.degrees_of_freedom:
            square_cells = f"{source.sum_of_squares:.6g}", f"{source.mean_square:.6g}"
            p_cell = "" if math.isnan(source.p_value) else f"{source.p_value:.3f}"
            rows.append([name, str(source.degrees_of_freedom), *square_cells, p_cell])
    return rows


def _plot_components(axes: Axes, analysis: Analysis) -> None:
    sigmas = _get_component_sigmas(analysis)
    fractions = np.array([*sigmas.values()]) / analysis.total_sigma
    positions = np.arange(len(sigmas))
    axes.bar(positions - 0.2, 100 * fractions**2, 0.4, label="% of variance")
    axes.bar(positions + 0.2, 100 * fractions, 0.4, label="% of variation")
    axes.set_xticks(positions, [name.split()[0] for name in sigmas])
    axes.legend()


def _plot_control_chart(axes: Axes, chart: ControlChart, operators: Sequence[str]) -> None:
    """Plots the operators' values side by side, with the centre line and the control limits."""
    part_count = len(chart.values)
    offsets = np.arange(len(operators)) * (part_count + 1)
    for offset, operator_values in zip(offsets, chart.values.T, strict=True):
        axes.plot(offset + np.arange(part_count), operator_values, ".-", lw=0.8)
    axes.axhline(chart.centre, color="k", lw=0.8)
    for limit in (chart.centre - chart.half_width, chart.centre + chart.half_width):
        axes.axhline(limit, color=VERDICT_COLOURS[verdicts.FAIL], lw=0.8, ls="--")
    axes.set_xticks(offsets + (part_count - 1) / 2, operators)


def _set_part_ticks(axes: Axes, parts: Sequence[str]) -> None:
    selection = slice(0, None, math.ceil(len(parts) / _MAX_LABELS))
    labels = parts if max(map(len, parts)) < 5 else [str(index + 1) for index in range(len(parts))]
    axes.set_xticks(range(len(parts))[selection], labels[selection])


def _plot_by_part(axes: Axes, study: Study) -> None:
    part_indices = np.arange(len(study.parts)).repeat(study.values[0].size)
    axes.plot(part_indices, study.values.ravel(), ".", color="#999")
    axes.plot(study.values.mean(axis=2).mean(axis=1), "ko-", lw=0.8, ms=4)
    _set_part_ticks(axes, study.parts)


def _plot_interaction(axes: Axes, study: Study) -> None:
    for operator, part_means in zip(study.operators, study.values.mean(axis=2).T, strict=True):
        # Matplotlib omits labels that start with an underscore from the legend.
        axes.plot(part_means, ".-", lw=0.8, label=operator.lstrip("_"))
    if 1 < len(study.operators) <= _MAX_LABELS:
        axes.legend()
    _set_part_ticks(axes, study.parts)


@matplotlib.rc_context(
    {"text.parse_math": False, "axes.formatter.useoffset": False, "font.size": 9}
)
def _plot_charts(analysis: Analysis) -> EmbeddedImage:
    study = analysis.study
    figure = Figure(figsize=(10.8, 8.4))
    figure.subplots_adjust(0.06, 0.05, 0.99, 0.96, 0.16, 0.35)
    panels = figure.subplots(3, 2).ravel()
    component_axes, part_axes, range_axes, operator_axes, mean_axes, interaction_axes = panels
    range_chart, mean_chart = compute_control_charts(study)
    _plot_components(component_axes, analysis)
    _plot_control_chart(range_axes, range_chart, study.operators)
    range_axes.set_ylim(bottom=0)
    _plot_control_chart(mean_axes, mean_chart, study.operators)
    _plot_by_part(part_axes, study)
    values_by_operator = study.values.swapaxes(0, 1).reshape(len(study.operators), -1)
    operator_axes.boxplot(values_by_operator.T, tick_labels=study.operators)
    _plot_interaction(interaction_axes, study)
    for axes, title in zip(panels, _CHART_TITLES, strict=True):
        axes.set_title(title, loc="left")
    caption = (
        "Ranges should stay within their limits. Most means should lie outside theirs, which show "
        "the gauge's own variation. The operators' lines should lie on one another."
    )
    return EmbeddedImage.from_figure(figure, caption)


def _build_header(analyses: Sequence[Analysis], sources: Sequence[Source]) -> Header:
    sentences = [
        f"{judgement.capitalize()}: {', '.join(names)}."
        for judgement in reversed(_VERDICTS_BY_JUDGEMENT)
        if (names := [item.study.name for item in analyses if item.judgement == judgement])
    ]
    verdict = verdicts.get_worst_verdict(
        _VERDICTS_BY_JUDGEMENT[analysis.judgement] for analysis in analyses
    )
    return Header(verdict, sentences[0], sources, " ".join(sentences[1:]))


def write_report(path: Path, analyses: Sequence[Analysis], sources: Sequence[Source] = ()) -> None:
    """Writes the HTML report, which names `sources` and has two sections per analysis."""
    sections = []
    for analysis in analyses:
        name = analysis.study.name
        text = f"{format_design(analysis)} {format_summary(analysis)}"
        note = _POOLING_NOTE if analysis.is_pooled else ""
        sections += [
            Section(name, text, build_components_table(analysis), [_plot_charts(analysis)]),
            Section(f"Analysis of variance: {name}", note, _build_anova_table(analysis)),
        ]
    write_html_report(path, TITLE, sections, _build_header(analyses, sources))
