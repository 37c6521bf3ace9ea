"""Tells a title frame from a rectangular part, and finds its title block."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from planar_jax.cad.linework import Label
from planar_jax.cad.loops import MAX_GAP_MM, Loop
from planar_jax.geometry.complex_points import convert_to_xy

_FRAME_NAME = re.compile("frame|border|title|sheet|format|rahmen|cartouche", re.IGNORECASE)
# ISO A4 to A0, and ANSI A to E.
_PAPER_SIZES_MM = np.array(
    [
        *[(210, 297), (297, 420), (420, 594), (594, 841), (841, 1189)],
        *25.4 * np.array([(8.5, 11), (11, 17), (17, 22), (22, 34), (34, 44)]),
    ]
)
# The sums of opposite margins: equal ones, or with a binding margin as in ISO 5457.
_MARGINS_MM = np.array(
    [
        *[(margin, margin) for margin in (0, 10, 12.7, 14, 20, 25.4, 30, 40, 50.8)],
        *[(20, 30), (30, 20), (10, 25), (25, 10), (10, 30), (30, 10), (20, 35), (35, 20)],
    ]
)
_MAX_CELL_AREA_FRACTION = 0.2
_MAX_TITLE_AREA_FRACTION = 0.5
_MAX_RULES = 500  # their crossings take quadratic time
_MIN_INNER_BORDER_AREA_FRACTION = 0.7


class FrameEvidence(NamedTuple):
    """The properties of a rectangle that a part rarely has. Any two make it a frame.

    Attributes:
        title_block: The cells along its border; empty unless some contain text.
        has_paper_size: It is a standard sheet, less usual margins.
        has_frame_name: Its layer or block is named like a frame's, and holds nothing inside it.
        has_labels: Texts or dimensions lie inside it, outside every contour but a box.
        has_nested_contours: A contour inside it has holes.
    """

    title_block: shapely.Geometry
    has_paper_size: bool
    has_frame_name: bool
    has_labels: bool
    has_nested_contours: bool

    @property
    def score(self) -> int:
        return sum([not self.title_block.is_empty, *self[1:]])


def is_rectangle(polygon: shapely.Polygon) -> bool:
    """Returns whether `polygon` is a rectangle along the drawing's axes."""
    return bool(polygon.area > 0.9995 * polygon.envelope.area)


def get_size(geometry: shapely.Geometry) -> np.ndarray:
    """Returns the [2] width and height of the bounding box."""
    left, bottom, right, top = geometry.bounds
    return np.array([right - left, top - bottom])


def is_inner_border(inner: Loop, outer: Loop) -> bool:
    """Returns whether the rectangle `outer` is only a margin around `inner`."""
    is_large = inner.polygon.area > _MIN_INNER_BORDER_AREA_FRACTION * outer.polygon.area
    return is_large and is_rectangle(inner.polygon)


def build_label_points(labels: Sequence[Label]) -> np.ndarray:
    """Returns a [label] array of points."""
    return shapely.points(convert_to_xy(np.array([label.position for label in labels], complex)))


def _is_ruled(line: shapely.Geometry) -> bool:
    return bool(line.is_closed or get_size(line).min() < MAX_GAP_MM / 10)


def _find_title_block(
    rectangle: shapely.Polygon, lines: Sequence[shapely.Geometry], text_points: np.ndarray
) -> shapely.Geometry:
    """Returns the groups of cells that `lines` form with the border, and that contain text."""
    # A title block is ruled along the axes, and unlike a centre line it stays within the border.
    region = rectangle.buffer(MAX_GAP_MM)
    rules = [line for line in lines if _is_ruled(line) and region.contains(line)]
    if not len(text_points) or len(rules) > _MAX_RULES:
        return shapely.Polygon()
    network = shapely.union_all([rectangle.exterior, *rules], grid_size=0.01)
    faces = shapely.get_parts(shapely.polygonize([network]))
    cells = faces[shapely.area(faces) < _MAX_CELL_AREA_FRACTION * rectangle.area]
    texts = shapely.multipoints(text_points)
    groups = [
        group
        for group in shapely.get_parts(shapely.union_all(cells))
        if group.dwithin(rectangle.exterior, MAX_GAP_MM)
        and group.intersects(texts)
        and group.area < _MAX_TITLE_AREA_FRACTION * rectangle.area
    ]
    return shapely.union_all(groups)


def collect_evidence(
    rectangle: Loop,
    contents: Sequence[Loop],
    has_nested_contours: bool,
    open_lines: np.ndarray,
    labels: Sequence[Label],
) -> FrameEvidence:
    """Returns the evidence that `rectangle`, directly around `contents`, is a frame."""
    polygon = rectangle.polygon
    points = build_label_points(labels)
    inside_mask = shapely.contains(polygon, points)
    text_mask = np.array([label.height > 0 for label in labels], bool)
    boxes = [loop.polygon.exterior for loop in contents if is_rectangle(loop.polygon)]
    title_block = _find_title_block(polygon, [*open_lines, *boxes], points[inside_mask & text_mask])
    contours = [loop for loop in contents if not title_block.covers(loop.polygon.centroid)]
    tree = shapely.STRtree([loop.polygon for loop in contours if not is_rectangle(loop.polygon)])
    inside_mask[tree.query(points, "within")[0]] = False
    margins = _PAPER_SIZES_MM[:, None] - np.sort(get_size(polygon))
    stroke = rectangle.strokes[0]
    is_separate = all(
        (other.layer, other.block) != (stroke.layer, stroke.block)
        for loop in contours
        for other in loop.strokes[:1]
    )
    return FrameEvidence(
        title_block=title_block,
        has_paper_size=bool((np.abs(margins - _MARGINS_MM) < 0.6).all(axis=-1).any()),
        has_frame_name=is_separate and bool(_FRAME_NAME.search(f"{stroke.layer} {stroke.block}")),
        has_labels=bool(inside_mask.any()) or not title_block.is_empty,
        has_nested_contours=has_nested_contours,
    )
