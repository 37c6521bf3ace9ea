"""Selects the one part among a drawing's loops, or says why the drawing is ambiguous."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import shapely

from metrology_core.errors import InputError
from planar_jax.cad import frames, open_lines
from planar_jax.cad.linework import Linework, Stroke
from planar_jax.cad.loops import (
    COINCIDENCE_MM,
    MAX_GAP_MM,
    Loop,
    build_line_string,
    find_loops,
    get_points,
)
from planar_jax.geometry.primitives import fit_arc

MAX_CONTOURS = 2000
_MAX_LISTED_PARTS = 4
_MAX_ARROWHEAD_MM = 6.0
_MAX_TEXT_BOX_HEIGHTS = 4  # a box's short side, in heights of the text in it
_LAYER_HINT = "or name the part's layers with --layer"


def _is_circle(loop: Loop) -> bool:
    return fit_arc(get_points(loop.polygon.exterior), 10 * COINCIDENCE_MM) is not None


def _format_layers(layers: Iterable[str]) -> str:
    return f"layer {', '.join(sorted(layers))}"


class PartSelector:
    """Removes annotation from a drawing's loops until one part remains.

    `omitted_counts` has the number of things that were left out, by description.
    """

    def __init__(
        self, linework: Linework, path: Path, mm_per_unit: float, has_layer_filter: bool
    ) -> None:
        self.omitted_counts: collections.Counter[str] = collections.Counter()
        self._path = path
        self._mm_per_unit = mm_per_unit
        self._has_layer_filter = has_layer_filter
        self._labels = linework.labels
        self._loops, self._strokes = find_loops(linework.curves)
        if len(self._loops) > MAX_CONTOURS:
            reason = f"the drawing has {len(self._loops):,} contours, and the limit is "
            raise InputError(path, f"{reason}{MAX_CONTOURS:,}", "Export one part alone")
        self._children: dict[Loop | None, list[Loop]] = {}
        self._remove_loops([], "")

    def _format_point(self, point: complex) -> str:
        """Returns `point` in the drawing's own coordinates."""
        return "({:.6g}, {:.6g})".format(
            *(round(value / self._mm_per_unit, 6) + 0.0 for value in (point.real, point.imag))
        )

    def _describe_loop(self, loop: Loop) -> str:
        width, height = frames.get_size(loop.polygon)
        centre = self._format_point(get_points(loop.polygon.envelope.centroid)[0])
        return f"{width:.4g} x {height:.4g} mm at {centre} on {_format_layers(loop.layers)}"

    def _remove_loops(self, loops: Sequence[Loop], description: str) -> None:
        """Removes `loops`, and assigns each remaining loop to the smallest one around it."""
        if loops and description:
            self.omitted_counts[description] += len(loops)
        remaining = set(self._loops) - set(loops)
        self._loops = [loop for loop in self._loops if loop in remaining]
        self._loops.sort(key=lambda loop: -loop.polygon.area)
        polygons = np.array([loop.polygon for loop in self._loops], object)
        # The margin keeps a title block that shares the frame's border inside that frame.
        regions = shapely.buffer(polygons, 4 * COINCIDENCE_MM, quad_segs=1)
        outer, inner = shapely.STRtree(polygons).query(regions, "contains")
        parents = np.full(len(polygons), -1)
        np.maximum.at(parents, inner[outer < inner], outer[outer < inner])
        self._children = {loop: [] for loop in [None, *self._loops]}
        for loop, parent in zip(self._loops, parents, strict=True):
            self._children[self._loops[parent] if parent >= 0 else None].append(loop)

    def _build_open_lines(self) -> np.ndarray:
        return np.array([build_line_string(stroke.points) for stroke in self._strokes], object)

    def _list_descendants(self, loops: Iterable[Loop]) -> list[Loop]:
        """Returns `loops` and all that are inside them."""
        descendants = list(loops)
        for loop in descendants:
            descendants += self._children[loop]
        return descendants

    def _remove_pitch_circles(self) -> None:
        """Removes each circle that passes through the centres of two or more smaller loops."""
        polygons = np.array([loop.polygon for loop in self._loops], object)
        rings = shapely.get_exterior_ring(polygons)
        tree = shapely.STRtree(shapely.centroid(polygons))
        ring_indices, centre_indices = tree.query(rings, "dwithin", 10 * COINCIDENCE_MM)
        is_smaller = (
            shapely.area(polygons[centre_indices]) < shapely.area(polygons[ring_indices]) / 2
        )
        indices = np.flatnonzero(np.bincount(ring_indices[is_smaller]) >= 2)
        if circles := [self._loops[index] for index in indices if _is_circle(self._loops[index])]:
            self._remove_loops(circles, "pitch circles")

    def _remove_arrowheads(self) -> None:
        """Removes the slender triangles of exploded dimensions, which lie on an open line.

        Unlike a hole on a centre line, an arrowhead points at a line's end or at another curve.
        """
        lines = shapely.STRtree(self._build_open_lines())
        ends = shapely.boundary(lines.geometries)
        rings = [loop.polygon.exterior for loop in self._loops]
        targets = shapely.STRtree([*lines.geometries, *ends, *rings])

        def is_arrowhead(loop: Loop) -> bool:
            if len(loop.strokes) != 3 or any(len(stroke.points) > 2 for stroke in loop.strokes):
                return False
            base = min(loop.strokes, key=lambda stroke: abs(np.diff(stroke.points)[0])).points
            width, *sides = sorted(abs(np.diff(stroke.points)[0]) for stroke in loop.strokes)
            is_slender = 1.8 * width < sides[0] and sides[1] < 1.01 * sides[0] < _MAX_ARROWHEAD_MM
            midpoint = shapely.Point(base.mean().real, base.mean().imag)
            if not (is_slender and len(lines.query(midpoint, "dwithin", COINCIDENCE_MM))):
                return False
            tip = max((s.points[0] for s in loop.strokes), key=lambda p: abs(p - base.mean()))
            # Any triangle's tip touches that triangle, and the line through it.
            return len(targets.query(shapely.Point(tip.real, tip.imag), "dwithin", MAX_GAP_MM)) > 2

        if arrowheads := list(filter(is_arrowhead, self._loops)):
            self._remove_loops(arrowheads, "arrowheads")

    def _has_nested_contours(self, rectangle: Loop) -> bool:
        """Returns whether a loop inside `rectangle` has holes, and is not a counterbore."""
        contents = self._children[rectangle]
        return any(
            self._children[loop]
            and not (len(self._children[loop]) == 1 and _is_circle(loop))
            and not frames.is_inner_border(loop, rectangle)
            for loop in contents
        )

    def _find_frame(self, rectangle: Loop) -> tuple[list[Loop], shapely.Geometry] | None:
        """Returns the borders from `rectangle` inwards and the region that they leave to parts.

        Returns None if `rectangle` is not a frame.
        """
        contents = self._children[rectangle]
        if not (contents and frames.is_rectangle(rectangle.polygon)):
            return None
        has_nested_contours = self._has_nested_contours(rectangle)
        evidence = frames.collect_evidence(
            rectangle, contents, has_nested_contours, self._build_open_lines(), self._labels
        )
        inner = contents[0]
        if frames.is_inner_border(inner, rectangle):
            if frame := self._find_frame(inner):
                return [rectangle, *frame[0]], frame[1]
            if evidence.score and self._has_nested_contours(inner):
                return [rectangle, inner], inner.polygon
        is_sheet = has_nested_contours or not evidence.title_block.is_empty
        # Construction lines and a label can give a plate with round holes a false title block.
        may_be_plate = all(map(_is_circle, contents)) and not (
            evidence.has_paper_size
            or evidence.has_frame_name
            or any(map(self._children.get, contents))
        )
        if evidence.score >= 2 and not may_be_plate and (is_sheet or not self._has_layer_filter):
            return [rectangle], rectangle.polygon.difference(evidence.title_block)
        is_separate = all(rectangle.layers.isdisjoint(loop.layers) for loop in contents)
        # Labels are common on a plate, but a frame around a solid part looks like one with a hole.
        is_doubtful = is_separate and evidence.score > evidence.has_labels
        if len(contents) == 1 and evidence.score and not has_nested_contours:
            is_doubtful = is_separate or evidence.has_paper_size or not _is_circle(inner)
        if is_doubtful and not self._has_layer_filter:
            reason = f"the rectangle of {self._describe_loop(rectangle)} may be a frame or the part"
            hint = "Name the part's layers with --layer, or delete the frame"
            raise InputError(self._path, reason, hint)
        return None

    def _remove_frames(self) -> None:
        for rectangle in list(self._children[None]):
            if not (frame := self._find_frame(rectangle)):
                continue
            borders, drawing_area = frame
            sheet = rectangle.polygon.buffer(MAX_GAP_MM)
            drawing_area = drawing_area.buffer(-MAX_GAP_MM)
            cells = [
                loop
                for border in borders
                for loop in self._children[border]
                if loop not in borders and not drawing_area.intersects(loop.polygon)
            ]
            self.omitted_counts["title frames"] += 1
            self._remove_loops([*borders, *self._list_descendants(cells)], "")
            lines = self._build_open_lines()
            is_on_frame = shapely.intersects(sheet, lines) & ~shapely.contains(drawing_area, lines)
            self._strokes = list(itertools.compress(self._strokes, ~is_on_frame))

    def _remove_text_boxes(self) -> None:
        """Removes top-level rectangles that hold text, such as a note or a table.

        Outside a frame, a labelled rectangle may be a part unless the text fills it.
        """
        points = frames.build_label_points(self._labels)
        heights = np.array([label.height for label in self._labels])

        def is_text_box(loop: Loop) -> bool:
            descendants = self._list_descendants([loop])
            if not all(frames.is_rectangle(member.polygon) for member in descendants):
                return False
            text_height = heights[shapely.contains(loop.polygon, points)].sum()
            if self.omitted_counts["title frames"]:
                return bool(text_height)
            return bool(frames.get_size(loop.polygon).min() < _MAX_TEXT_BOX_HEIGHTS * text_height)

        boxes = list(filter(is_text_box, self._children[None]))
        if 0 < len(boxes) < len(self._children[None]):
            region = shapely.union_all([box.polygon for box in boxes]).buffer(MAX_GAP_MM)
            is_in_box = shapely.contains(region, self._build_open_lines())
            self._strokes = list(itertools.compress(self._strokes, ~is_in_box))
            self._remove_loops(self._list_descendants(boxes), "text boxes")

    def _remove_side_views(self, thickness_mm: float) -> None:
        """Removes rectangles of `thickness_mm` that are projections of the largest loop."""
        front, *others = self._children[None]
        front_bounds = np.reshape(front.polygon.bounds, (2, 2))

        def is_side_view(loop: Loop) -> bool:
            offsets = np.abs(np.reshape(loop.polygon.bounds, (2, 2)) - front_bounds).max(axis=0)
            has_thickness = np.abs(frames.get_size(loop.polygon) - thickness_mm) < 0.05
            is_aligned = ((offsets < 0.05) & has_thickness[::-1]).any()
            return bool(is_aligned and frames.is_rectangle(loop.polygon))

        if views := list(filter(is_side_view, others)):
            self._remove_loops(self._list_descendants(views), "side views")

    def _check_closed(self, chains: Sequence[Stroke]) -> None:
        for start, end, layer in open_lines.find_broken_contours(chains, self._loops):
            reason = (
                f"a contour on layer {layer} is open by {abs(end - start):.3g} mm, from "
                f"{self._format_point(start)} to {self._format_point(end)}; "
                f"only gaps up to {MAX_GAP_MM:g} mm are closed"
            )
            raise InputError(self._path, reason, f"Close it, {_LAYER_HINT}")

    def _check_no_crossings(self, loops: Sequence[Loop]) -> None:
        rings = np.array([loop.polygon.exterior for loop in loops], object)
        first_indices, second_indices = shapely.STRtree(rings).query(rings, "intersects")
        for first, second in zip(first_indices, second_indices, strict=True):
            if first < second:
                point = self._format_point(get_points(rings[first] & rings[second])[0])
                layers = _format_layers(loops[first].layers | loops[second].layers)
                reason = f"two contours on {layers} cross or touch at {point}"
                raise InputError(self._path, reason, f"Trim them into one, {_LAYER_HINT}")
        for loop in loops:
            if (crossing := loop.self_intersection) is not None:
                point = self._format_point(crossing)
                reason = f"a contour on {_format_layers(loop.layers)} crosses itself at {point}"
                raise InputError(self._path, reason, f"Correct it, {_LAYER_HINT}")

    def _check_single_part(self) -> None:
        outlines = self._children[None]
        if len(outlines) > 1:
            descriptions = "; ".join(map(self._describe_loop, outlines[:_MAX_LISTED_PARTS]))
            ellipsis = "; ..." * (len(outlines) > _MAX_LISTED_PARTS)
            reason = f"the drawing has {len(outlines)} parts or views ({descriptions}{ellipsis})"
            raise InputError(self._path, reason, f"Export one alone, {_LAYER_HINT}")
        for hole in self._children[outlines[0]]:
            for island in self._children[hole]:
                reason = (
                    f"the contour of {self._describe_loop(island)} is inside a hole, so the "
                    f"contour of {self._describe_loop(outlines[0])} may be a frame, or that of "
                    f"{self._describe_loop(hole)} a pocket or counterbore"
                )
                hint = f"Keep only the edges that go through the part, {_LAYER_HINT}"
                raise InputError(self._path, reason, hint)

    def select_part(self, thickness_mm: float | None) -> list[Loop]:
        """Returns the part's outer loop, then its holes; none if the drawing has no loop.

        `thickness_mm` identifies a side view.
        """
        self._remove_pitch_circles()
        self._remove_arrowheads()
        self._remove_frames()
        self._remove_text_boxes()
        chains = open_lines.select_unexplained_chains(self._strokes, self._loops)
        if self._loops and thickness_mm:
            self._remove_side_views(thickness_mm)
        self._check_closed(chains)
        if not self._loops:
            return []
        self._check_no_crossings(self._loops)
        self._check_single_part()
        for start, end, layer in open_lines.find_stray_edges(chains, self._loops):
            reason = (
                f"the open line from {self._format_point(start)} to {self._format_point(end)} on "
                f"layer {layer} may be an edge of the part"
            )
            raise InputError(self._path, reason, f"Join it or delete it, {_LAYER_HINT}")
        if self._strokes:
            self.omitted_counts["open lines"] += len(self._strokes)
        return self._loops
