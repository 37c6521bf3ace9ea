"""Overlays: measurements drawn on a resized photo, coloured by their verdicts."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from metrology_core.images import convert_to_rgb, write_image
from metrology_core.measurement import verdicts
from metrology_core.reporting import fonts

# Distinguishable with any colour vision deficiency, on both black and white.
VERDICT_COLOURS = {
    verdicts.PASS: "#009e73",
    verdicts.FAIL: "#e0301e",
    verdicts.CANNOT_TELL: "#e69f00",
    "": "#2b8cee",
}
# Failures are drawn last, on top, since measurements share edges.
_Z_ORDER = {verdicts.CANNOT_TELL: 1, verdicts.FAIL: 2}
_TARGET_LONG_SIDE_PX = 1024
_FONT_SIZE_PX = 15
_LABEL_HEIGHT_PX = 19
_LABEL_STEP_PX = 4
_MAX_LABELS = 60
_DETAIL_MARGIN_FRACTION = 0.1  # of the longer side
_SUBPIXEL_BITS = 4


class Annotation(NamedTuple):
    """One measurement, in the photo's pixel coordinates."""

    polylines: Sequence[np.ndarray]  # each [point, 2]
    points: np.ndarray  # [point, 2]
    anchor: np.ndarray  # [2]: the centre of the label
    label: str  # empty for none
    verdict: str


class _Label(NamedTuple):
    text: str
    box: np.ndarray  # [2, 2]: the top-left and bottom-right corners on the canvas
    verdict: str


def _get_verdict_rgb(verdict: str) -> tuple[int, ...]:
    return tuple(bytes.fromhex(VERDICT_COLOURS[verdict][1:]))


def _get_z_order(item: Annotation | _Label) -> int:
    return _Z_ORDER.get(item.verdict, 0)


def _lay_out_label(
    text: str, centre: np.ndarray, verdict: str, canvas_size: np.ndarray, labels: Sequence[_Label]
) -> _Label:
    """Returns a label at `centre`, or else at the first free row below or above it."""
    text = fonts.normalise_label(text)
    _, _, text_width, _ = cv2.getTextSize(
        (0, 0), text, (0, 0), fonts.load_opencv_font(), _FONT_SIZE_PX
    )
    size = np.array([text_width + 8, _LABEL_HEIGHT_PX])
    max_top_left = (canvas_size - size).clip(0)
    left, top = (centre - size / 2).clip(0, max_top_left).astype(int)
    tops = np.r_[top : max_top_left[1] + 1 : _LABEL_STEP_PX, top:-1:-_LABEL_STEP_PX]
    boxes = np.array([label.box for label in labels]).reshape(-1, 2, 2)
    top_lefts = np.stack([np.full_like(tops, left), tops], axis=1)[:, None]  # [candidate, 1, 2]
    overlaps = ((top_lefts < boxes[:, 1]) & (top_lefts + size > boxes[:, 0])).all(axis=2)
    (top_left,) = top_lefts[overlaps.any(axis=1).argmin()]
    return _Label(text, np.array([top_left, top_left + size]), verdict)


def _draw_label(canvas: np.ndarray, label: _Label) -> None:
    top_left, bottom_right = label.box
    colour = _get_verdict_rgb(label.verdict)
    cv2.rectangle(canvas, top_left.tolist(), (bottom_right - 1).tolist(), colour, cv2.FILLED)
    text_colour = (0, 0, 0) if label.verdict == verdicts.CANNOT_TELL else (255, 255, 255)
    origin = np.add(top_left, [4, 14]).tolist()
    cv2.putText(canvas, label.text, origin, text_colour, fonts.load_opencv_font(), _FONT_SIZE_PX)


def _draw_edges(canvas: np.ndarray, annotation: Annotation) -> None:
    """Draws the polylines and points of `annotation`, which are in canvas coordinates."""
    polylines = [
        np.rint(polyline * 2**_SUBPIXEL_BITS).astype(np.int32)
        for polyline in annotation.polylines
        if len(polyline)
    ]
    thickness = 3 if annotation.verdict == verdicts.FAIL else 2
    colour = _get_verdict_rgb(annotation.verdict)
    cv2.polylines(canvas, polylines, False, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    for point in np.rint(annotation.points).astype(int).tolist():
        cv2.circle(canvas, point, 2, (255, 0, 255), cv2.FILLED)


def _render_canvas(
    image: np.ndarray,
    origin_px: np.ndarray,
    canvas_size: np.ndarray,
    annotations: Sequence[Annotation],
    heading: tuple[str, str] | None = None,
) -> np.ndarray:
    """Returns `image`, whose first pixel is [2] `origin_px` of the photo, resized and annotated.

    `heading` is the text and the verdict of a label in the top-left corner.
    """
    canvas = cv2.convertScaleAbs(image, alpha=255)
    canvas = convert_to_rgb(cv2.resize(canvas, canvas_size.tolist(), interpolation=cv2.INTER_AREA))

    def map_to_canvas(points_px: np.ndarray) -> np.ndarray:
        scale = canvas_size / image.shape[1::-1]
        return (np.nan_to_num(points_px) - origin_px + 0.5) * scale - 0.5

    annotations = sorted(annotations, key=_get_z_order)
    labels: list[_Label] = []
    if heading:
        labels.append(_lay_out_label(heading[0], np.zeros(2), heading[1], canvas_size, labels))
    labelled = [annotation for annotation in annotations if annotation.label][-_MAX_LABELS:]
    # Failures take their positions first.
    for _, _, anchor, text, verdict in sorted(labelled, key=_get_z_order, reverse=True):
        labels.append(_lay_out_label(text, map_to_canvas(anchor), verdict, canvas_size, labels))
    items: list[Annotation | _Label] = [*annotations, *labels]
    for item in sorted(items, key=_get_z_order):
        if isinstance(item, _Label):
            _draw_label(canvas, item)
        else:
            polylines = list(map(map_to_canvas, item.polylines))
            _draw_edges(
                canvas, item._replace(polylines=polylines, points=map_to_canvas(item.points))
            )
    return canvas


def _compute_canvas_size(image: np.ndarray) -> np.ndarray:
    """Returns the [2] width and height of `image`, scaled by an integer or its reciprocal."""
    long_side_px = max(image.shape)
    if long_side_px > _TARGET_LONG_SIDE_PX:
        scale = 1 / (long_side_px // _TARGET_LONG_SIDE_PX)
    else:
        scale = _TARGET_LONG_SIDE_PX // long_side_px
    return np.maximum(np.multiply(image.shape[1::-1], scale), 1).astype(int)


def draw_overlay(
    image: np.ndarray, annotations: Sequence[Annotation], heading: str, verdict: str = ""
) -> np.ndarray:
    """Returns a resized [height, width, 3] uint8 RGB copy of `image` with `annotations` drawn.

    Args:
        image: A grey or RGB photo with values from 0 to 1.
        annotations: The measurements.
        heading: The text in the top-left corner.
        verdict: Selects the colour of `heading`.
    """
    canvas_size = _compute_canvas_size(image)
    return _render_canvas(image, np.zeros(2), canvas_size, annotations, (heading, verdict))


def draw_detail(image: np.ndarray, annotations: Sequence[Annotation], side_px: int) -> np.ndarray:
    """Returns the region around `annotations`, or all of `image` without any, as `draw_overlay`.

    The longer side is `side_px`, or down to half of that if the region is small.
    """
    image_size = np.array(image.shape[1::-1])
    low, high = np.zeros(2, int), image_size
    polylines = [polyline for annotation in annotations for polyline in annotation.polylines]
    if len(vertices := np.nan_to_num(np.vstack([np.zeros((0, 2)), *polylines]))):
        extent = np.ptp(vertices, axis=0)
        # A slender part leaves room for its labels.
        margin = np.maximum(
            _DETAIL_MARGIN_FRACTION * extent.max(), (0.8 * extent.max() - extent) / 2
        )
        low = (vertices.min(axis=0) - margin).clip(0, image_size - 1).astype(int)
        high = (vertices.max(axis=0) + margin + 1).clip(low + 1, image_size).astype(int)
    long_side_px = (high - low).max()
    scale = np.clip(2 * long_side_px, side_px / 2, side_px) / long_side_px
    canvas_size = np.rint((high - low) * scale).clip(1).astype(int)
    return _render_canvas(image[low[1] : high[1], low[0] : high[0]], low, canvas_size, annotations)


def save_overlay(
    path: Path,
    image: np.ndarray,
    annotations: Sequence[Annotation],
    heading: str,
    verdict: str = "",
) -> None:
    """Writes the result of `draw_overlay`, without `fsync`, since it can be regenerated."""
    write_image(path, draw_overlay(image, annotations, heading, verdict), durable=False)
