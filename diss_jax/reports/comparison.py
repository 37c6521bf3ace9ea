"""Renders the paper's Tables 2 and 3 and Figure 6 from our runs, beside the published values."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diss_jax.reports import figures
from metrology_core.console import format_markdown_table
from metrology_core.io.files import write_bytes, write_json, write_text
from metrology_core.io.tables import write_table
from metrology_core.reporting.html_report import EmbeddedImage, Section, write_html_report

type _MetricGetter = Callable[[dict[str, Any]], float]

_METHODS = ("diss", "sl", "rss", "nrss")
_BASELINE = "sl"  # the denominator of the error ratios
_PRETEXT_METHODS = ("rss", "nrss", "diss")
_PRETEXT_METRICS: dict[str, _MetricGetter] = {
    "Puzzles, normals": lambda metrics: metrics["pretext"]["puzzle_accuracy"]["normals"],
    "Puzzles, photos": lambda metrics: metrics["pretext"]["puzzle_accuracy"]["photos"],
    "Domain probe": lambda metrics: metrics["pretext"]["domain_probe_accuracy"],
    "Whole-image probe": lambda metrics: metrics["pretext"]["whole_image_probe_accuracy"],
}

# Mean errors in pixels, in the order of _METHODS: Liu et al. (2022), Tables 2 and 3.
_PUBLISHED_BY_TYPE = {
    ("N", 0.05): (9.22, 11.88, 10.82, 11.12),
    ("P", 0.05): (9.87, 12.42, 10.61, 10.79),
    ("S", 0.05): (8.23, 9.33, 8.88, 8.94),
    ("T", 0.05): (8.55, 8.87, 8.75, 8.76),
    ("B", 0.05): (7.43, 7.42, 7.44, 7.56),
}
_PUBLISHED_BY_ALPHA = {
    0.05: (8.66, 9.98, 9.30, 9.43),
    0.1: (7.69, 9.07, 8.23, 8.20),
    0.2: (5.88, 6.38, 6.40, 6.48),
    0.4: (4.52, 4.68, 6.62, 6.59),
}


@dataclasses.dataclass(frozen=True)
class ComparisonResult:
    """One run of the comparison, with its `metrics.json` and `components.json`."""

    stud_type: str
    seed: int
    method: str
    alpha: float
    metrics: dict[str, Any]
    components: figures.DomainComponents | None


def _filter_results(
    results: Sequence[ComparisonResult], **field_values: object
) -> list[ComparisonResult]:
    return [
        result
        for result in results
        if all(getattr(result, field) == value for field, value in field_values.items())
    ]


def _average_by_seed(results: Sequence[ComparisonResult], get_metric: _MetricGetter) -> np.ndarray:
    """Returns [seed] means of a metric over the stud types."""
    seeds = dict.fromkeys(result.seed for result in results)
    groups = (_filter_results(results, seed=seed) for seed in seeds)
    return np.array([np.mean([get_metric(result.metrics) for result in group]) for group in groups])


def _format_mean_and_sigma(values: np.ndarray) -> str:
    mean = f"{values.mean():.2f}"
    return f"{mean} ± {values.std(ddof=1):.2f}" if len(values) > 1 else mean


def _build_error_row(
    heading: str, results: Sequence[ComparisonResult], published_px: Sequence[float] | None
) -> list[str]:
    """Returns `heading`, each method's error, and each ratio to the baseline's error."""
    get_error_px = operator.itemgetter("mean_error_px")
    errors_px = [
        _average_by_seed(_filter_results(results, method=method), get_error_px)
        for method in _METHODS
    ]
    row = [heading, *map(_format_mean_and_sigma, errors_px)]
    baseline_index = _METHODS.index(_BASELINE)
    for index in range(len(_METHODS)):
        if index == baseline_index:
            continue
        cell = _format_mean_and_sigma(errors_px[index] / errors_px[baseline_index])
        if published_px:
            cell += f" ({published_px[index] / published_px[baseline_index]:.2f})"
        row.append(cell)
    return row


def _build_pretext_row(method: str, results: Sequence[ComparisonResult]) -> list[str]:
    method_results = _filter_results(results, method=method)
    accuracies = (_average_by_seed(method_results, getter) for getter in _PRETEXT_METRICS.values())
    return [method.upper(), *map(_format_mean_and_sigma, accuracies)]


def build_table_sections(results: Sequence[ComparisonResult]) -> list[Section]:
    """Returns Table 2 at the first alpha, Table 3, and the pretext's accuracies."""
    first_alpha = results[0].alpha
    first_alpha_results = _filter_results(results, alpha=first_alpha)
    stud_types = list(dict.fromkeys(result.stud_type for result in results))
    # The published means are over all five types.
    published_means = _PUBLISHED_BY_ALPHA if len(stud_types) == len(_PUBLISHED_BY_TYPE) else {}
    columns = [method.upper() for method in _METHODS]
    columns += [f"{method.upper()} / SL" for method in _METHODS if method != _BASELINE]

    table_2 = [["Type", *columns]]
    for stud_type in stud_types:
        type_results = _filter_results(first_alpha_results, stud_type=stud_type)
        published_px = _PUBLISHED_BY_TYPE.get((stud_type, first_alpha))
        table_2.append(_build_error_row(stud_type, type_results, published_px))
    table_2.append(_build_error_row("Mean", first_alpha_results, published_means.get(first_alpha)))

    table_3 = [["Alpha", *columns]]
    for alpha in dict.fromkeys(result.alpha for result in results):
        alpha_results = _filter_results(results, alpha=alpha)
        published_px = published_means.get(alpha)
        table_3.append(_build_error_row(f"{100 * alpha:g}%", alpha_results, published_px))

    pretext_table = [["Method", *_PRETEXT_METRICS]]
    for method in _PRETEXT_METHODS:
        pretext_table.append(_build_pretext_row(method, first_alpha_results))

    scope = f"over types {', '.join(stud_types)}"
    table_2_text = (
        "Mean test error in pixels on rendered studs, ± the standard deviation over seeds where "
        "there are several. Published ratios are in brackets."
    )
    pretext_text = f"Held-out accuracies {scope}. A probe at 0.5 cannot tell the domains apart."
    return [
        Section(f"Table 2: stud types at alpha {100 * first_alpha:g}%", table_2_text, table_2),
        Section("Table 3: alphas", f"The same, {scope}.", table_3),
        Section("The pretext", pretext_text, pretext_table),
    ]


def format_markdown(sections: Sequence[Section]) -> str:
    """Returns the heading, text and table of each section as Markdown."""
    return "\n".join(
        f"## {section.heading}\n\n{section.text}\n\n{format_markdown_table(section.table)}\n"
        for section in sections
    )


def _plot_figure_6(results: Sequence[ComparisonResult]) -> EmbeddedImage:
    plotted_results = _filter_results(results, alpha=results[0].alpha, seed=results[0].seed)
    rows = []
    for method in _PRETEXT_METHODS:
        panels: list[tuple[str, Any]] = []
        for result in _filter_results(plotted_results, method=method):
            accuracy = result.metrics["pretext"]["domain_probe_accuracy"]
            title = f"{method.upper()}, {result.stud_type}: probe {accuracy:.2f}"
            panels.append((title, result.components))
        rows.append(panels)
    caption = "The first two principal components of held-out representations, for the first seed."
    return EmbeddedImage.from_figure(figures.plot_domain_scatters(rows), caption)


def write_comparison(workdir: Path, results: Sequence[ComparisonResult]) -> None:
    """Writes `report.html`, `tables.md`, `figure6.png`, `runs.csv` and `metrics.json`."""
    sections = build_table_sections(results)
    figure = _plot_figure_6(results)
    write_text(workdir / "tables.md", format_markdown(sections))
    write_bytes(workdir / "figure6.png", figure.content)
    sections.append(Section("Figure 6: do the features show their domain?", images=[figure]))
    write_html_report(workdir / "report.html", "SL, RSS, NRSS and DISS on rendered studs", sections)
    runs = [
        {
            "stud_type": result.stud_type,
            "alpha": result.alpha,
            "method": result.method,
            "seed": result.seed,
            **result.metrics,
        }
        for result in results
    ]
    header = ("stud_type", "alpha", "method", "seed", "mean_error_px", "mean_position_error_px")
    write_table(workdir / "runs.csv", header, ([run[key] for key in header] for run in runs))
    write_json(workdir / "metrics.json", {"runs": runs})
