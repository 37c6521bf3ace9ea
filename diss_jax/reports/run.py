"""Renders the report of a training run."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from diss_jax.datasets.examples import Split
from diss_jax.evaluation.scoring import Scores
from diss_jax.reports import figures
from diss_jax.reports.evaluation import Metrics, build_score_sections
from metrology_core.reporting.html_report import EmbeddedImage, Section, write_html_report

_MAX_REPORTED_OUTLIERS = 10
_PRETEXT_COLUMNS = ["Puzzles, normals", "Puzzles, photos", "Domain probe", "Whole-image probe"]


def get_sigma_notes(metrics: Metrics) -> list[str]:
    """Returns a warning if `sigma_px` is not calibrated on enough real images."""
    if metrics["sigma_from"] == "held-out renders":
        return [
            "These errors are on renders. For real images, sigma_px also allows for edges that are "
            "half a pixel off. To measure it instead, give --test_labels for 8 or more real images."
        ]
    if not metrics["sigma_calibrated"]:
        return [
            "sigma_px is rough: too few labels could be held out to calibrate it. Add labels, or "
            "give --test_labels for 8 or more images."
        ]
    return []


def get_outlier_notes(metrics: Metrics) -> list[str]:
    """Returns a warning for each of the first probable label errors."""
    outliers = metrics.get("suspect_labels", [])
    notes = [
        f"Check the label of {outlier['keypoint']} in {outlier['image']}: it lies "
        f"{outlier['distance_px']:.1f} px from where the other labels would put it."
        for outlier in outliers[:_MAX_REPORTED_OUTLIERS]
    ]
    if len(outliers) > _MAX_REPORTED_OUTLIERS:
        notes.append(f"metrics.json lists all {len(outliers)} labels that look wrong.")
    return notes


def _format_pretext_cells(pretext: Metrics | None) -> list[str]:
    """Returns one cell for each of `_PRETEXT_COLUMNS`."""
    pretext = pretext or {}
    puzzle_accuracy = pretext.get("puzzle_accuracy", {})
    accuracies = [
        puzzle_accuracy.get("normals"),
        puzzle_accuracy.get("photos"),
        pretext.get("domain_probe_accuracy"),
        pretext.get("whole_image_probe_accuracy"),
    ]
    return ["-" if accuracy is None else f"{accuracy:.0%}" for accuracy in accuracies]


def build_stud_type_table(metrics: Metrics) -> list[list[str]]:
    """Returns a header, and a row for each rendered stud type and for their mean."""
    table = [["Type", "Mean error, px", "Mean position, px", *_PRETEXT_COLUMNS]]
    for name, type_metrics in [*metrics["types"].items(), ("all", metrics)]:
        errors = [f"{type_metrics[key]:.2f}" for key in ("mean_error_px", "mean_position_error_px")]
        table.append([name, *errors, *_format_pretext_cells(type_metrics.get("pretext"))])
    has_pretext = any(type_metrics.get("pretext") for type_metrics in metrics["types"].values())
    return table if has_pretext else [row[: -len(_PRETEXT_COLUMNS)] for row in table]


def build_trust_section(metrics: Metrics, notes: Sequence[str]) -> Section:
    """Returns the source of `sigma_px`, and `notes`."""
    sigma_text = f"sigma_px is calibrated on {metrics['sigma_from']}."
    return Section("Trust", sigma_text if metrics["sigma_calibrated"] else "", items=notes)


def build_training_section(
    metrics: Metrics, histories: figures.StageHistories, training_description: str
) -> Section:
    """Returns the image counts, `training_description` and the training curves."""
    counts = ", ".join(
        f"{count} {split.replace('_', ' ')}" for split, count in metrics["images"].items()
    )
    text = f"Images: {counts}. The labelled ones are {metrics['input_kind']}."
    curves = EmbeddedImage.from_figure(
        figures.plot_training_curves(histories), "Means over the training batches."
    )
    return Section("Training", f"{text} {training_description}".rstrip(), images=[curves])


def _build_pretext_section(
    pretext: Metrics, components: figures.DomainComponents | None
) -> Section:
    images = []
    if components:
        figure = figures.plot_domain_scatters([[("", components)]])
        caption = "The representation's first two principal components."
        images.append(EmbeddedImage.from_figure(figure, caption))
    text = "On test images. A probe at 50% cannot tell normal maps from photos."
    return Section("Pretext", text, [_PRETEXT_COLUMNS, _format_pretext_cells(pretext)], images)


def build_run_sections(
    metrics: Metrics,
    scores: Scores,
    split: Split,
    *,
    histories: figures.StageHistories,
    components: figures.DomainComponents | None,
    training_description: str,
    notes: Sequence[str],
) -> list[Section]:
    """Returns all the report sections of one trained model.

    Args:
        metrics: The content of its `metrics.json`.
        scores: Its predictions beside the labels.
        split: The examples of `scores`.
        histories: The training metrics, by stage name.
        components: The principal components of the pretext's representation, if any.
        training_description: The method's sentences in the Training section.
        notes: Warnings that a user must read before relying on the model.
    """
    sections = build_score_sections(scores, split, f"On {metrics['scored_on']}")
    sections.insert(1, build_trust_section(metrics, notes))
    sections.append(build_training_section(metrics, histories, training_description))
    if metrics.get("pretext") and metrics["pretext"]["puzzle_accuracy"]:
        sections.append(_build_pretext_section(metrics["pretext"], components))
    return sections


def write_run_report(
    path: Path, method_title: str, metrics: Metrics, sections: Sequence[Section]
) -> None:
    """Writes the HTML report of one model."""
    write_html_report(path, f"Training {method_title} on {metrics['data']}", sections)


def write_overview(
    path: Path,
    method_title: str,
    metrics: Metrics,
    sections_by_type: Mapping[str, Sequence[Section]],
) -> None:
    """Writes one HTML report for all the stud types of a run."""
    sections = [Section("All types", "The data is rendered.", build_stud_type_table(metrics))]
    for stud_type, type_sections in sections_by_type.items():
        sections += [
            dataclasses.replace(section, heading=f"Type {stud_type}: {section.heading}")
            for section in type_sections
        ]
    write_html_report(path, f"Training {method_title} on rendered studs", sections)
