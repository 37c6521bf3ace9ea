"""Decides whether strokes that form no loop are annotation, or a contour that fails to close.

Leaving out a broken contour would give a plan that passes parts which lack that feature.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.spatial
import shapely

from planar_jax.cad.linework import Stroke
from planar_jax.cad.loops import (
    COINCIDENCE_MM,
    MAX_GAP_MM,
    Loop,
    build_line_string,
    get_points,
    join_strokes,
)
from planar_jax.geometry.complex_points import convert_to_xy, dot
from planar_jax.geometry.primitives import fit_arc

_CENTRE_TOLERANCE_MM = 0.02
_MAX_THREAD_SPAN_DEG = 315.0  # a longer arc is a bore that fails to close
_MAX_BROKEN_GAP_FRACTION = 0.3  # of a chain's length
_MAX_BENT_CHORD_FRACTION = 0.9  # a leader with a shoulder is straighter


class OpenContour(NamedTuple):
    """Two ends that fail to meet, or the ends of an edge that branches off a contour."""

    start: complex
    end: complex
    layer: str


class Centres:
    """The centres of a drawing's loops and arcs, through which centre lines pass."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        arcs = (
            fit_arc(stroke.points, COINCIDENCE_MM)
            for loop in loops
            if len(loop.strokes) > 1
            for stroke in loop.strokes
            if len(stroke.points) > 2
        )
        polygons = [loop.polygon for loop in loops]
        centroids = shapely.centroid([*polygons, *shapely.envelope(polygons)])
        self._points = np.append(get_points(centroids), [arc.position for arc in arcs if arc])
        self._tree = scipy.spatial.KDTree(convert_to_xy(self._points))

    def is_centre_line(self, points: np.ndarray) -> bool:
        """Returns whether [vertex] `points` are straight, and in line with a centre."""
        normal = 1j * np.sign(points[-1] - points[0])
        if not normal or np.abs(dot(points - points[0], normal)).max() > COINCIDENCE_MM:
            return False
        return bool((np.abs(dot(self._points - points[0], normal)) < _CENTRE_TOLERANCE_MM).any())

    def is_concentric_arc(self, points: np.ndarray) -> bool:
        """Returns whether `points` are an arc about a centre, as a thread's symbol is."""
        arc = fit_arc(points, COINCIDENCE_MM) if len(points) > 4 else None
        if not arc or arc.span_deg > _MAX_THREAD_SPAN_DEG:
            return False
        return bool(self._tree.query(convert_to_xy(arc.position))[0] < _CENTRE_TOLERANCE_MM)


def _merge_chains(strokes: Sequence[Stroke]) -> list[Stroke]:
    """Returns the longest unbranched chains of each layer's `strokes`."""
    lines_by_layer = collections.defaultdict(list)
    for stroke in strokes:
        lines_by_layer[stroke.layer].append(build_line_string(stroke.points.round(3)))
    return [
        Stroke(get_points(chain), layer)
        for layer, lines in lines_by_layer.items()
        for chain in shapely.get_parts(shapely.line_merge(shapely.MultiLineString(lines)))
    ]


def select_unexplained_chains(strokes: Sequence[Stroke], loops: Sequence[Loop]) -> list[Stroke]:
    """Returns the chains of `strokes` that are not duplicates of `loops` or centre lines."""
    if not strokes:
        return []
    centres = Centres(loops)
    outlines = shapely.MultiLineString([loop.polygon.exterior.coords for loop in loops])
    shapely.prepare(outlines)

    def is_duplicate(stroke: Stroke) -> bool:
        line = build_line_string(stroke.points)
        samples = shapely.line_interpolate_point(line, np.linspace(0, 1, 7), normalized=True)
        return bool(shapely.dwithin(outlines, samples, 4 * COINCIDENCE_MM).all())

    return [
        chain
        for chain in _merge_chains([stroke for stroke in strokes if not is_duplicate(stroke)])
        if not (centres.is_centre_line(chain.points) or centres.is_concentric_arc(chain.points))
    ]


def _compute_chord_fraction(chain: Stroke) -> float:
    return float(abs(chain.points[-1] - chain.points[0]) / np.abs(np.diff(chain.points)).sum())


def _describe_chain(chain: Stroke) -> OpenContour:
    return OpenContour(chain.points[0], chain.points[-1], chain.layer)


def find_broken_contours(chains: Sequence[Stroke], loops: Sequence[Loop]) -> Iterator[OpenContour]:
    """Yields the widest gap of chains that nearly close, or that bend around one of `loops`."""

    def compute_max_gap(chain: Stroke) -> float:
        return _MAX_BROKEN_GAP_FRACTION * build_line_string(chain.points).length

    for loop in join_strokes(chains, compute_max_gap)[0]:
        index = int(loop.gaps.argmax())
        stroke, next_stroke = loop.strokes[index], loop.strokes[(index + 1) % len(loop.strokes)]
        yield OpenContour(stroke.points[-1], next_stroke.points[0], stroke.layer)
    tree = shapely.STRtree([loop.polygon for loop in loops])
    for chain in chains:
        hull = build_line_string(chain.points).convex_hull
        is_bent = _compute_chord_fraction(chain) < _MAX_BENT_CHORD_FRACTION
        if is_bent and len(tree.query(hull, "contains")):
            yield _describe_chain(chain)


def find_stray_edges(chains: Sequence[Stroke], loops: Sequence[Loop]) -> Iterator[OpenContour]:
    """Yields the chains that may be edges of the part with `loops`, of which the first is outer."""
    layers = frozenset().union(*(loop.layers for loop in loops))
    outlines = shapely.MultiLineString([loop.polygon.exterior.coords for loop in loops])
    region = loops[0].polygon.buffer(MAX_GAP_MM)
    shapely.prepare([outlines, region])
    for chain in chains:
        ends = shapely.points(convert_to_xy(chain.points[[0, -1]]))
        is_chord = chain.layer in layers and shapely.dwithin(outlines, ends, MAX_GAP_MM).all()
        is_bent = _compute_chord_fraction(chain) < _MAX_BENT_CHORD_FRACTION
        if is_chord or (is_bent and region.contains(build_line_string(chain.points))):
            yield _describe_chain(chain)
