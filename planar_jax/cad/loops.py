"""Joins strokes end to end into closed loops, across small gaps and despite duplicates.

Strokes that merely cross are not joined, so a centre line does not divide a contour.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.sparse.csgraph
import scipy.spatial
import shapely
import shapely.ops

from planar_jax.cad.flattening import CHORD_ERROR_MM
from planar_jax.cad.linework import Stroke
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy

MAX_GAP_MM = 0.2
COINCIDENCE_MM = 3 * CHORD_ERROR_MM
_OVERLAP_PROBE_MM = 0.5
_MAX_NESTING_ROUNDS = 8
_MAX_SLIVER_AREA_MM2 = MAX_GAP_MM**2


def build_line_string(points: np.ndarray) -> shapely.LineString:
    return shapely.LineString(convert_to_xy(points))


def get_points(geometry: shapely.Geometry) -> np.ndarray:
    """Returns the [vertex] complex coordinates of `geometry`."""
    return convert_to_complex(shapely.get_coordinates(geometry))


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A closed sequence of strokes, each of which starts where the previous one ends.

    Attributes:
        strokes: In order.
        gaps: [stroke] the distance as drawn from each stroke's end to the next one's start.
    """

    strokes: Sequence[Stroke]
    gaps: np.ndarray

    @functools.cached_property
    def _regions(self) -> list[shapely.Polygon]:
        """The enclosed regions by decreasing area; several if the loop crosses itself."""
        points = np.concatenate([stroke.points for stroke in self.strokes])
        # Rounding may put a stroke's start slightly behind the previous end.
        points = points[np.abs(points - np.roll(points, 1)) > CHORD_ERROR_MM / 2]
        if len(points) < 3:
            return [shapely.Polygon()]
        polygon = shapely.Polygon(convert_to_xy(points))
        if not polygon.is_valid:
            faces = shapely.polygonize([shapely.node(polygon.exterior)])
            return sorted(faces.geoms, key=lambda face: -face.area) or [shapely.Polygon()]
        return [polygon]

    @property
    def polygon(self) -> shapely.Polygon:
        return self._regions[0]

    @property
    def self_intersection(self) -> complex | None:
        """A point at which the loop crosses itself, other than by a sliver."""
        if len(self._regions) == 1 or self._regions[1].area < _MAX_SLIVER_AREA_MM2:
            return None
        return complex(get_points(shapely.shortest_line(*self._regions[:2]))[0])

    @property
    def has_area(self) -> bool:
        return self.polygon.area > COINCIDENCE_MM * self.polygon.length

    @functools.cached_property
    def layers(self) -> frozenset[str]:
        return frozenset(stroke.layer for stroke in self.strokes)


def _cut_stroke(stroke: Stroke, start: float, end: float) -> Stroke:
    """Returns the part of `stroke` between two arc lengths."""
    line = shapely.ops.substring(build_line_string(stroke.points), start, end)
    return stroke._replace(points=get_points(line))


def _build_loop(strokes: Sequence[Stroke]) -> Loop:
    """Returns the loop of `strokes`, without the ends that overshoot the next stroke."""
    strokes = list(strokes)
    gaps = np.array([abs(a.points[-1] - b.points[0]) for a, b in _pair_cyclically(strokes)])
    for index in np.flatnonzero(gaps > CHORD_ERROR_MM / 2) if len(strokes) > 1 else ():
        next_index = (index + 1) % len(strokes)
        line, next_line = (build_line_string(strokes[i].points) for i in (index, next_index))
        end = line.project(next_line.interpolate(0))
        if line.length - end <= 1.01 * gaps[index] < line.length / 2:
            strokes[index] = _cut_stroke(strokes[index], 0, end)
        start = next_line.project(shapely.Point(convert_to_xy(strokes[index].points[-1])))
        if start <= 1.01 * gaps[index] < next_line.length / 2:
            strokes[next_index] = _cut_stroke(strokes[next_index], start, next_line.length)
    return Loop(strokes, gaps)


def _pair_cyclically[Item](items: Sequence[Item]) -> Iterator[tuple[Item, Item]]:
    return itertools.pairwise([*items, items[0]])


def _split_overlaps(strokes: Sequence[Stroke]) -> list[Stroke]:
    """Returns `strokes`, cut where another that runs along them ends, so as to form duplicates."""
    lines = np.array([build_line_string(stroke.points) for stroke in strokes])
    lengths = shapely.length(lines)
    probe_lengths = np.minimum(lengths / 2, _OVERLAP_PROBE_MM)
    tree = shapely.STRtree(lines)
    cuts = collections.defaultdict(set)
    for end_index, sign in ((0, 1), (-1, -1)):
        ends = shapely.get_point(lines, end_index)
        sources, targets = tree.query(ends, "dwithin", COINCIDENCE_MM)
        positions = shapely.line_locate_point(lines[targets], ends[sources])
        remainders = np.minimum(positions, lengths[targets] - positions)
        probes = shapely.line_interpolate_point(
            lines[sources], sign * np.minimum(probe_lengths[sources], remainders)
        )
        mask = remainders > MAX_GAP_MM / 2
        mask &= shapely.dwithin(probes, lines[targets], COINCIDENCE_MM)
        for target, position in zip(targets[mask], positions[mask].round(4), strict=True):
            cuts[target].add(position)
    pieces = []
    for index, stroke in enumerate(strokes):
        if index not in cuts:
            pieces.append(stroke)
            continue
        bounds = itertools.pairwise([0, *sorted(cuts[index]), lengths[index]])
        pieces += [_cut_stroke(stroke, start, end) for start, end in bounds]
    return pieces


def _label_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Returns the [count] component labels of the graph with [edge, 2] `pairs`."""
    adjacency = scipy.sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(count, count))
    return scipy.sparse.csgraph.connected_components(adjacency, directed=False)[1]


def _measure_length(stroke: Stroke) -> float:
    return float(np.abs(np.diff(stroke.points)).sum())


def _index_nodes(strokes: Sequence[Stroke]) -> tuple[list[Stroke], np.ndarray]:
    """Returns `strokes` without duplicates, and the [stroke, 2] node index of each end."""
    ends = np.array([stroke.points[[0, -1]] for stroke in strokes])
    positions, inverse = np.unique(ends.round(4), return_inverse=True)
    tree = scipy.spatial.KDTree(convert_to_xy(positions))
    pairs = tree.query_pairs(COINCIDENCE_MM, output_type="ndarray")
    nodes = _label_components(len(positions), pairs)[inverse].reshape(-1, 2)
    lines_by_ends: dict[tuple[int, int], list[shapely.LineString]] = collections.defaultdict(list)
    indices = []
    for index, (stroke, (start, end)) in enumerate(zip(strokes, nodes.tolist(), strict=True)):
        if start == end and _measure_length(stroke) < 4 * COINCIDENCE_MM:
            continue
        line = build_line_string(stroke.points)
        siblings = lines_by_ends[min(start, end), max(start, end)]
        if all(line.hausdorff_distance(sibling) > 2 * COINCIDENCE_MM for sibling in siblings):
            siblings.append(line)
            indices.append(index)
    return [strokes[index] for index in indices], nodes[indices]


def _close_gaps(strokes: Sequence[Stroke], nodes: np.ndarray, max_gaps: np.ndarray) -> np.ndarray:
    """Returns [stroke, 2] `nodes`, with each free end merged into the nearest other end.

    Two free ends are preferred, and must be within both strokes' [stroke] `max_gaps`.
    """
    nodes = nodes.ravel().copy()
    ends = convert_to_xy(np.concatenate([stroke.points[[0, -1]] for stroke in strokes]))
    free_mask = np.bincount(nodes)[nodes] == 1
    free_indices = np.flatnonzero(free_mask).tolist()
    distances, neighbours = scipy.spatial.KDTree(ends).query(ends[free_indices], 6)
    candidates = [
        (not free_mask[other], distance, index, other)
        for index, row_distances, row in zip(free_indices, distances, neighbours, strict=True)
        for distance, other in zip(row_distances, row, strict=True)
        if other != index and distance <= max_gaps[index // 2] and distance <= max_gaps[other // 2]
    ]
    for is_to_junction, distance, index, other in sorted(candidates):
        is_along_stroke = is_to_junction or index // 2 == other // 2
        if is_along_stroke and distance > _measure_length(strokes[index // 2]) / 2:
            continue
        if free_mask[index] and (is_to_junction or free_mask[other]):
            nodes[index] = nodes[other]
            free_mask[[index, other]] = False
    return nodes.reshape(-1, 2)


def _trace_outer_faces(strokes: Sequence[Stroke], nodes: np.ndarray) -> list[list[int]]:
    """Returns the walk around each connected component, as half-edges.

    Half-edge `2 * i` is stroke `i` forwards, and `2 * i + 1` is that stroke backwards.
    """
    origins = nodes.ravel()
    directions = np.concatenate([s.points[[1, -2]] - s.points[[0, -1]] for s in strokes])
    order = np.lexsort((np.angle(directions), origins))
    successors = np.empty(len(origins), int)
    for fan in np.split(order, np.flatnonzero(np.diff(origins[order])) + 1):
        successors[fan ^ 1] = np.roll(fan, -1)  # the sharpest right turn
    # Twice the area that each half-edge sweeps about a common point.
    centred = [stroke.points - strokes[0].points[0] for stroke in strokes]
    areas = np.outer([(p[:-1].conj() * p[1:]).imag.sum() for p in centred], [1, -1]).ravel()
    starts = np.concatenate([points[[0, -1]] for points in centred])
    areas += (starts[np.arange(len(starts)) ^ 1].conj() * starts[successors]).imag
    components = _label_components(origins.max() + 1, nodes)[origins]
    outer_faces: dict[int, tuple[float, list[int]]] = {}
    visited_mask = np.zeros(len(origins), bool)
    for first in range(len(origins)):
        face = []
        half_edge = first
        while not visited_mask[half_edge]:
            visited_mask[half_edge] = True
            face.append(half_edge)
            half_edge = successors[half_edge]
        if face and areas[face].sum() > outer_faces.get(components[first], (-np.inf,))[0]:
            outer_faces[components[first]] = areas[face].sum(), face
    return [face for _, face in outer_faces.values()]


def _split_walk(walk: Sequence[int], origins: np.ndarray) -> Iterator[list[int]]:
    """Yields the simple cycles of a closed walk, except a stroke that is walked there and back."""
    path: list[int] = []
    path_indices: dict[int, int] = {}
    for half_edge in walk:
        path_indices[origins[half_edge]] = len(path)
        path.append(half_edge)
        start_index = path_indices.get(origins[half_edge ^ 1])
        if start_index is not None:
            cycle = path[start_index:]
            del path[start_index:]
            for member in cycle:
                del path_indices[origins[member]]
            if len(cycle) != 2 or cycle[0] ^ 1 != cycle[1]:
                yield cycle


def join_strokes(
    strokes: Sequence[Stroke], compute_max_gap: Callable[[Stroke], float]
) -> tuple[list[Loop], list[Stroke]]:
    """Returns the loops that `strokes` form, and the strokes that are in none.

    Where strokes branch, the loop is the outermost path.
    """
    if strokes:
        strokes, nodes = _index_nodes(_split_overlaps(strokes))
    if not strokes:
        return [], []
    nodes = _close_gaps(strokes, nodes, np.array(list(map(compute_max_gap, strokes))))
    loops = []
    for _ in range(_MAX_NESTING_ROUNDS):
        unused_mask = np.ones(len(strokes), bool)
        for walk in _trace_outer_faces(strokes, nodes):
            for cycle in _split_walk(walk, nodes.ravel()):
                members = [(strokes[edge // 2], -1 if edge % 2 else 1) for edge in cycle]
                loop = _build_loop([s._replace(points=s.points[::step]) for s, step in members])
                if loop.has_area:
                    loops.append(loop)
                    unused_mask[np.array(cycle) // 2] = False
        strokes, nodes = list(itertools.compress(strokes, unused_mask)), nodes[unused_mask]
        if unused_mask.all() or not strokes:
            break
    return loops, list(strokes)


def _remove_duplicate_loops(loops: Sequence[Loop]) -> list[Loop]:
    bounds = np.array([loop.polygon.bounds for loop in loops]).reshape(-1, 4)
    candidates = scipy.spatial.KDTree(bounds).query_ball_point(bounds, 4 * COINCIDENCE_MM)
    distinct: dict[int, Loop] = {}
    for index, loop in enumerate(loops):
        distances = (
            loop.polygon.hausdorff_distance(distinct[other].polygon)
            for other in candidates[index]
            if other in distinct
        )
        if all(distance > 2 * COINCIDENCE_MM for distance in distances):
            distinct[index] = loop
    return list(distinct.values())


def find_loops(curves: Sequence[Sequence[Stroke]]) -> tuple[list[Loop], list[Stroke]]:
    """Returns the distinct loops among `curves`, and the strokes that are in none."""
    loops = []
    open_strokes: list[Stroke] = []
    for strokes in curves:
        is_closed = abs(strokes[0].points[0] - strokes[-1].points[-1]) < COINCIDENCE_MM
        if is_closed and (loop := _build_loop(strokes)).has_area:
            loops.append(loop)
        else:
            open_strokes += strokes
    joined_loops, open_strokes = join_strokes(open_strokes, lambda _: MAX_GAP_MM)
    return _remove_duplicate_loops(loops + joined_loops), open_strokes
