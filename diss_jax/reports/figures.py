"""Training curves, feature scatter plots and keypoint overlays."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metrology_core.images import normalise_brightness

type DomainComponents = Mapping[str, Sequence[Sequence[float]]]  # domain -> [image, 2]
# stage -> metric -> (step, value) pairs
type StageHistories = Mapping[str, Mapping[str, Sequence[tuple[int, float]]]]

_OVERLAY_PX = 256
_FRACTION_BITS = 4  # of OpenCV's fixed-point coordinates, for subpixel drawing
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_ORANGE = (255, 110, 0)


def draw_keypoint_overlay(
    image: np.ndarray, labelled_px: np.ndarray, predicted_px: np.ndarray
) -> np.ndarray:
    """Draws labels as white rings, connected to their predictions as orange dots.

    Args:
        image: [input_px, input_px, 3] uint16.
        labelled_px: [keypoint, 2] in input pixels; NaN where there is no label.
        predicted_px: [keypoint, 2] in input pixels.

    Returns:
        [256, 256, 3] uint8 RGB.
    """
    canvas_size = (_OVERLAY_PX, _OVERLAY_PX)
    canvas = cv2.resize(normalise_brightness(image) * 255, canvas_size).astype(np.uint8)
    zoom = _OVERLAY_PX / len(image)
    line_style = (cv2.LINE_AA, _FRACTION_BITS)
    units_per_px = 2**_FRACTION_BITS

    def convert_to_fixed_point(point_px: np.ndarray) -> list[int]:
        canvas_px = np.clip(point_px + 0.5, -1e3, 1e4) * zoom - 0.5
        return np.round(canvas_px * units_per_px).astype(int).tolist()

    for label_px, prediction_px in zip(labelled_px, predicted_px, strict=True):
        prediction = convert_to_fixed_point(prediction_px)
        if np.isfinite(label_px).all():
            label = convert_to_fixed_point(label_px)
            cv2.line(canvas, label, prediction, _BLACK, 1, *line_style)
            cv2.circle(canvas, label, 5 * units_per_px, _BLACK, 3, *line_style)
            cv2.circle(canvas, label, 5 * units_per_px, _WHITE, 1, *line_style)
        cv2.circle(canvas, prediction, 4 * units_per_px, _BLACK, cv2.FILLED, *line_style)
        cv2.circle(canvas, prediction, 3 * units_per_px, _ORANGE, cv2.FILLED, *line_style)
    return canvas


def _concatenate_histories(histories: StageHistories) -> StageHistories:
    """Returns one history per group of stages with the same metrics, titled "FIRST to LAST"."""
    stages_by_metrics: dict[tuple[str, ...], list[str]] = {}
    for stage, history in histories.items():
        stages_by_metrics.setdefault(tuple(sorted(history)), []).append(stage)

    concatenated = {}
    for stages in stages_by_metrics.values():
        curves: dict[str, list[tuple[int, float]]] = {}
        for stage in stages:
            step_offset = curves["loss"][-1][0] if curves else 0
            for metric, points in histories[stage].items():
                shifted_points = [(step_offset + step, value) for step, value in points]
                curves.setdefault(metric, []).extend(shifted_points)
        title = stages[0] if len(stages) == 1 else f"{stages[0]} to {stages[-1]}"
        concatenated[title] = curves
    return concatenated


def plot_training_curves(histories: StageHistories) -> Figure:
    """Returns a figure with a loss panel per stage, and an accuracy panel where there is one."""
    panels = {}
    for stage, history in _concatenate_histories(histories).items():
        # The total loss is redundant with its terms, and alternating updates mix two objectives.
        loss_terms = {name: points for name, points in history.items() if name.endswith("_loss")}
        panels[stage, "loss"] = loss_terms or {"loss": history["loss"]}
        accuracies = {
            name: points for name, points in history.items() if name.startswith("accuracy")
        }
        if accuracies:
            panels[stage, "accuracy"] = accuracies
    figure = Figure(figsize=(min(3.5 * len(panels), 10.5), 2.9), layout="constrained")
    (axes_row,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, ((stage, quantity), curves) in zip(axes_row, panels.items(), strict=True):
        for name, points in curves.items():
            axes.plot(*np.transpose(points), label=name.replace("_", " "), linewidth=1.2)
        axes.set(title=f"{stage} {quantity}", xlabel="step")
        if len(curves) > 1:
            axes.legend(fontsize="small", frameon=False)
        if quantity == "loss" and all(np.min(points) > 0 for points in curves.values()):
            axes.set_yscale("log")
    return figure


def _plot_scatter(axes: Axes, title: str, components: DomainComponents) -> None:
    for domain, marker in (("normals", "o"), ("photos", "x")):
        x, y = np.transpose(components[domain])
        axes.scatter(x, y, s=9, marker=marker, alpha=0.7, label=domain)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize="medium")


def plot_domain_scatters(rows: Sequence[Sequence[tuple[str, DomainComponents]]]) -> Figure:
    """Returns a grid of titled scatter plots, as in the paper's Figure 6."""
    width = max(2.1 * len(rows[0]), 3.2)
    figure = Figure(figsize=(width, max(2.2 * len(rows), 2.9)), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for axes_row, row in zip(grid, rows, strict=True):
        for axes, (title, components) in zip(axes_row, row, strict=True):
            _plot_scatter(axes, title, components)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
