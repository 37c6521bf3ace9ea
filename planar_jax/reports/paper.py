"""Renders the paper's tables and training curves from an experiment's metrics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from metrology_core.reporting.html_report import EmbeddedImage, Section, write_html_report

type _Histories = Mapping[str, Mapping[str, list]]  # by study and metric: (step, value) pairs

_DISPLAY_NAMES = {
    "mlp": "MLP",
    "brown": "Brown",
    "division": "Division",
    "map": "Metric map",
    "none": "None",
    "dropout": "Dropout",
    "l2": "L2",
    "batch_norm": "Batch normalisation",
}
_UNDERFIT_NOTE = " A fold has learned next to nothing: train longer, or lower the learning rate."
_SPLIT_DESCRIPTIONS = {  # heading and text
    "random": (
        "Pairs split at random",
        "The paper's Tables 4 and 5 give means of 0.0125 with two views and 0.0124 with ten, on "
        "its own rig. Held-out pairs share their photos with training pairs.",
    ),
    "position": ("Split by position", "Held-out pairs come from photos that training never saw."),
}


def _build_table(label_heading: str, rows: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    first_row = next(iter(rows.values()))
    table = [[label_heading, *(_DISPLAY_NAMES[name] for name in first_row)]]
    table += [[label, *(f"{value:.3g}" for value in row.values())] for label, row in rows.items()]
    return table


def _build_fold_table(errors: Mapping[str, list[float]]) -> list[list[str]]:
    """Returns a table like the paper's Tables 4 and 5, with one column per key of `errors`."""
    rows = {
        str(fold_number): dict(zip(errors, fold_errors, strict=True))
        for fold_number, fold_errors in enumerate(zip(*errors.values(), strict=True), 1)
    }
    if len(rows) > 1:
        for label, statistic in (("Mean", np.mean), ("Population standard deviation", np.std)):
            rows[label] = {name: statistic(values) for name, values in errors.items()}
    return _build_table("Fold", rows)


def build_sections(metrics: Mapping[str, Any]) -> list[Section]:
    """Returns the result tables, whose values are mean absolute errors in mm."""
    sections = [
        Section(*_SPLIT_DESCRIPTIONS[split], _build_fold_table(split_errors))
        for split, split_errors in metrics["fold_errors_mm"].items()
    ]
    if errors := metrics["regulariser_errors_mm"]:
        epoch_count = metrics["regulariser_epochs"]
        text = f"The MLP after {epoch_count:,} epochs, with pairs split at random."
        sections.append(Section("Regularisers", text, _build_fold_table(errors)))
    if errors := metrics["errors_by_length_mm"]:
        text = "The first fold's models, on exact pixels anywhere in the working area."
        sections.append(Section("Arbitrary pairs", text, _build_table("Length, mm", errors)))
    return sections


def format_summary(metrics: Mapping[str, Any]) -> str:
    """Returns a paragraph on the data and the training length."""
    return (
        "Mean absolute errors in mm on {data}: {positions} positions, {views} views and {pairs:,} "
        "pairs with {labels} distances. The MLP trained for {epochs:,} epochs."
    ).format(**metrics) + ("" if metrics["learned"] else _UNDERFIT_NOTE)


def _plot_curves(histories: _Histories, metrics: Mapping[str, Any]) -> EmbeddedImage:
    figure = Figure(figsize=(10.5, 4), layout="constrained")
    has_regularisers = bool(histories.keys() - _SPLIT_DESCRIPTIONS)
    panels = figure.subplots(1, 1 + has_regularisers, sharey=True, squeeze=False)[0]
    for index, (name, history) in enumerate(histories.items()):
        is_split = name in _SPLIT_DESCRIPTIONS
        axes = panels[0 if is_split else 1]
        epoch_count = metrics["epochs" if is_split else "regulariser_epochs"]
        display_name = _DISPLAY_NAMES.get(name, f"{name.capitalize()} split")
        for subset, line_style in (("validation", "-"), ("training", ":")):
            steps, errors_mm = np.transpose(history[f"{subset}_error_mm"])
            epochs = steps / steps[-1] * epoch_count
            label = f"{display_name}, {subset}"
            axes.semilogy(epochs, errors_mm, line_style, color=f"C{index}", label=label)
        axes.set_xlabel("epoch")
        axes.legend(fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    panels[0].set_ylabel("mean absolute error, mm")
    caption = (
        "Means over folds, of the network as it was at each step. The tables score the mean answer "
        "of the snapshots that end each cycle of the rate, which differs most in a short run."
    )
    return EmbeddedImage.from_figure(figure, caption)


def write_report(path: Path, metrics: Mapping[str, Any], histories: _Histories) -> None:
    """Writes the HTML report."""
    sections = [
        Section("Summary", format_summary(metrics)),
        *build_sections(metrics),
        Section("Training and validation", images=[_plot_curves(histories, metrics)]),
    ]
    if pending_studies := metrics["pending_studies"]:
        text = f"These studies have not finished yet: {', '.join(pending_studies)}."
        sections.insert(1, Section("Still training", text))
    if skipped := metrics["skipped"]:
        sections.append(Section("Photos left out", table=[["Photo", "Why"], *skipped.items()]))
    write_html_report(path, "Distances by the published MLP", sections)
