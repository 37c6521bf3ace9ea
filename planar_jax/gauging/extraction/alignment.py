"""Finds every instance of nominal contours among a photo's objects, on either side.

An object of the right size gets rotations from a polar correlation about its centroid. What is
left, such as parts that touch, gets poses from a generalised Hough transform. Iterative closest
point (ICP) refines both, for all parts at once.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from planar_jax.gauging.extraction.objects import ObjectSet
from planar_jax.gauging.extraction.pose_proposals import PolarCorrelator, propose_hough_poses
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.contours import Contours
from planar_jax.geometry.shapes import Pose

_AREA_RATIO_RANGE = (0.6, 1.5)
_SAMPLE_SPACING_PX = 8
_SAMPLE_COUNT_RANGE = (48, 256)
_WORST_SAMPLE_COUNT = 16
# The least scale of the robust loss in each ICP iteration, in radii of the part.
_FAST_SCALES = (0.03, 0.0, 0.0)
_FULL_SCALES = (0.1, 0.04, 0.015, 0.0, 0.0, 0.0)
_DEFECT_SCALES = (0.03, 0.03, 0.03, 0.0, 0.0, 0.0)
_HUBER_FRACTION = 0.6  # of the tolerance
_MIN_SCALE_PX = 0.3
_EXACT_FIT_PX = 0.6  # a pose with no larger deviation is accepted without trying others
_RAY_RESOLUTION_PX = 0.2
_MAX_MIRRORED_COST_RATIO = 0.5
_MIN_NORMAL_COSINE = math.cos(math.radians(40))
# The distance in radii within which a vertex matches, and the fraction of vertices that must.
_OBJECT_GATE_RANGE, _MIN_OBJECT_SCORE = (0.06, 0.12), 0.6
_CLUTTER_GATE, _MIN_CLUTTER_SCORE = 0.03, 0.7
_OBJECT_GATE_TOLERANCES = 6.0
_MIN_GATE_PX = 2.0
_CLUTTER_SAMPLE_COUNT = 160


@dataclasses.dataclass(frozen=True, eq=False)
class OutlineTemplate:
    """A part's contours as a photo shows them, with a vertex about every `pixel_size`.

    Attributes:
        tolerances: [vertex] the allowed deviations, which are the scales of the best fit.
    """

    contours: Contours
    tolerances: np.ndarray
    pixel_size: float

    @functools.cached_property
    def centre(self) -> complex:
        """The centroid of the outer contours, which a missing hole does not move."""
        return complex(np.average(self.contours.centroids, weights=self.contours.areas.clip(0)))

    @functools.cached_property
    def radius(self) -> float:
        return float(np.abs(self.contours.points - self.centre).max())

    @functools.cached_property
    def correlator(self) -> PolarCorrelator:
        return PolarCorrelator(self.contours, self.centre, self.radius, self.pixel_size)

    @functools.cached_property
    def object_gate(self) -> float:
        """The distance within which an edge of a separate object matches."""
        min_gate, max_gate = self.radius * np.array(_OBJECT_GATE_RANGE)
        gate = np.clip(_OBJECT_GATE_TOLERANCES * self.tolerances.min(), min_gate, max_gate)
        return max(float(gate), self.clutter_gate)

    @property
    def clutter_gate(self) -> float:
        return max(_CLUTTER_GATE * self.radius, _MIN_GATE_PX * self.pixel_size)


class Placement(NamedTuple):
    """One part in a photo.

    Attributes:
        pose: Maps the plan's coordinates to the plane, whose y is negated if `is_turned_over`.
        object_indices: [object] the objects that show the part.
    """

    pose: Pose
    is_turned_over: bool
    object_indices: np.ndarray

    def map_to_plane(self, points: np.ndarray) -> np.ndarray:
        posed_points = points * self.pose.rotation + self.pose.translation
        return posed_points.conj() if self.is_turned_over else posed_points


def reflect_points(points: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns `points` with y negated where `mask` is set."""
    return np.where(mask, np.conj(points), points)


class _Candidates(NamedTuple):
    """[candidate, 1] poses, as the template's rotation and the position of its centre."""

    rotations: np.ndarray
    centres: np.ndarray
    mirrored_mask: np.ndarray

    def select(self, indices: np.ndarray) -> "_Candidates":
        return _Candidates(*(field[indices] for field in self))

    def map_to_template(self, template: OutlineTemplate, points: np.ndarray) -> np.ndarray:
        offsets = reflect_points(points, self.mirrored_mask) - self.centres
        return offsets * self.rotations.conj() + template.centre

    def build_placement(
        self, template: OutlineTemplate, index: int, object_indices: np.ndarray
    ) -> Placement:
        rotation, centre, is_mirrored = (field[index].item() for field in self)
        pose = Pose(rotation, centre - rotation * template.centre)
        return Placement(pose, is_mirrored, object_indices)


class _IcpMatcher:
    """Fits poses to [candidate, sample] vertex indices of the objects."""

    def __init__(self, template: OutlineTemplate, objects: ObjectSet) -> None:
        self.template = template
        self.objects = objects

    def _match_normals(
        self, candidates: _Candidates, samples: np.ndarray, template_normals: np.ndarray
    ) -> np.ndarray:
        normals = reflect_points(self.objects.normals[samples], candidates.mirrored_mask)
        return dot(normals, template_normals * candidates.rotations) > _MIN_NORMAL_COSINE

    def refine_poses(
        self, candidates: _Candidates, samples: np.ndarray, min_scales: tuple[float, ...]
    ) -> _Candidates:
        """Minimises the Huber loss: least squares for a good part, which a defect hardly moves."""
        template = self.template
        for min_scale in min_scales:
            points = candidates.map_to_template(template, self.objects.edges.points[samples])
            indices, distances, normals = template.contours.project_points(points)
            scales = (_HUBER_FRACTION * template.tolerances[indices]).clip(
                max(min_scale * template.radius, _MIN_SCALE_PX * template.pixel_size)
            )
            # An edge with a wide tolerance has little weight, and one of another object has none.
            weights = scales.min(axis=1, keepdims=True) ** 2 / scales
            weights /= np.maximum(scales, np.abs(distances))
            weights *= np.abs(distances) < np.maximum(3 * scales, template.object_gate)
            weights *= self._match_normals(candidates, samples, normals)
            torques = dot(1j * (points - template.centre), normals) / template.radius
            jacobians = np.stack([normals.real, normals.imag, torques], axis=1)
            weighted_jacobians = jacobians * weights[:, None]
            # Damping keeps the unconstrained rotation of a round part at its initial value.
            normal_matrices = weighted_jacobians @ jacobians.mT + 0.02 * np.eye(3)
            steps = np.linalg.solve(normal_matrices, weighted_jacobians @ distances[..., None])
            step_x, step_y, step_arc = steps.swapaxes(0, 1)
            candidates = candidates._replace(
                rotations=candidates.rotations * np.exp(1j * step_arc / template.radius),
                centres=candidates.centres + candidates.rotations * (step_x + 1j * step_y),
            )
        return candidates

    def measure_deviations(
        self, candidates: _Candidates, samples: np.ndarray, gate: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the absolute deviations, their tolerances, and whether they match in `gate`."""
        template = self.template
        starts, ends = (
            candidates.map_to_template(template, points[samples]).ravel()
            for points in (self.objects.edges.points, self.objects.far_points)
        )
        projection = template.contours.project_rays(
            starts, ends, _RAY_RESOLUTION_PX * template.pixel_size
        )
        indices, distances, normals = (field.reshape(-1, samples.shape[1]) for field in projection)
        deviations = np.abs(distances)
        tolerances = template.tolerances[indices]
        is_near = deviations < np.maximum(gate, tolerances)
        return deviations, tolerances, is_near & self._match_normals(candidates, samples, normals)


def _select_candidate(
    deviations: np.ndarray, tolerances: np.ndarray, mirrored_mask: np.ndarray, either_side: bool
) -> int:
    """Returns the best of one object's [candidate, sample] fits, mirrored only if clearly so."""
    ratios = deviations / tolerances
    costs = np.log1p(ratios**2).mean(axis=1)
    direct = int(np.where(mirrored_mask, np.inf, costs).argmin())
    best = int(costs.argmin())
    is_direct_acceptable = ratios[direct].max() < (0.5 if either_side else 1)
    is_mirrored = (
        costs[best] < _MAX_MIRRORED_COST_RATIO * costs[direct] and not is_direct_acceptable
    )
    return best if is_mirrored else direct


def _match_whole_objects(matcher: _IcpMatcher, either_side: bool) -> list[Placement]:
    """Returns the parts that are each one object of about the nominal area."""
    template, objects = matcher.template, matcher.objects
    edges = objects.edges
    areas = template.contours.areas
    area_ratios = edges.areas[objects.outer_indices] / areas.max()
    selected = np.flatnonzero(np.clip(area_ratios, *_AREA_RATIO_RANGE) == area_ratios)
    if not len(selected) or np.count_nonzero(areas > 0) > 1:
        return []
    centres = edges.centroids[objects.outer_indices[selected], None]
    vertices = edges.get_vertex_indices(objects.get_contour_indices(selected))
    owners = np.searchsorted(selected, objects.vertex_object_ids[vertices])
    scores = template.correlator.correlate_objects(
        edges.points[vertices] - centres[owners, 0], edges.steps[vertices], owners
    )
    sample_count = np.clip(
        len(template.contours.points) // _SAMPLE_SPACING_PX, *_SAMPLE_COUNT_RANGE
    )
    samples = objects.sample_vertices(selected, int(sample_count))
    rotations = template.correlator.find_best_rotations(scores)[:, None]
    candidates = _Candidates(rotations, centres, np.zeros(centres.shape, bool))
    candidates = matcher.refine_poses(candidates, samples, _FAST_SCALES)

    vertices, owners = vertices[::2, None], owners[::2]
    deviations, tolerances, _ = matcher.measure_deviations(candidates.select(owners), vertices, 0)
    ratios = (deviations / np.minimum(tolerances / 2, _EXACT_FIT_PX * template.pixel_size))[:, 0]
    inexact = np.unique(owners[ratios > 1])
    placements = [
        candidates.build_placement(template, index, selected[index : index + 1])
        for index in np.setdiff1d(np.arange(len(selected)), inexact)
    ]
    if not len(inexact):
        return placements

    # A notch that alone tells two poses apart may lie between samples, but is among the worst.
    order = np.lexsort([-ratios, owners])
    first_rows = np.searchsorted(owners, inexact)[:, None]
    last_rows = np.searchsorted(owners, inexact, "right")[:, None] - 1
    worst_samples = vertices[
        order[np.minimum(first_rows + range(_WORST_SAMPLE_COUNT), last_rows)], 0
    ]
    rows, rotations, mirrored_mask = template.correlator.find_peak_rotations(scores[inexact])
    mirrored_mask = mirrored_mask[:, None]
    centres = reflect_points(centres[inexact[rows]], mirrored_mask)
    samples = samples[inexact[rows]]
    candidates = _Candidates(rotations[:, None], centres, mirrored_mask)
    candidates = matcher.refine_poses(candidates, samples, _FULL_SCALES)
    deviations, tolerances, matched_mask = matcher.measure_deviations(
        candidates, np.hstack([samples, worst_samples[rows]]), template.object_gate
    )
    for row, index in enumerate(inexact):
        own = np.flatnonzero(rows == row)
        best = own[
            _select_candidate(deviations[own], tolerances[own], mirrored_mask[own, 0], either_side)
        ]
        is_outer = edges.contour_ids[samples[best]] == objects.outer_indices[selected[index]]
        matched_count = matched_mask[best, : len(is_outer)][is_outer].sum()
        if matched_count < max(_MIN_OBJECT_SCORE * is_outer.sum(), 1):
            continue
        candidate = candidates.select(best[None])
        if (deviations[best] > tolerances[best]).any():
            # If a defect alone holds the rotation, sparse samples would favour one of its sides.
            dense_samples = objects.sample_vertices(selected[[index]], 6 * samples.shape[1])
            candidate = matcher.refine_poses(candidate, dense_samples, _DEFECT_SCALES)
        placements.append(candidate.build_placement(template, 0, selected[[index]]))
    return placements


def _find_part_in_clutter(matcher: _IcpMatcher, vertices: np.ndarray) -> _Candidates | None:
    """Returns the pose at which `vertices` cover most of the template, if they cover enough."""
    template, objects = matcher.template, matcher.objects
    points, normals = objects.edges.points[vertices], objects.normals[vertices]
    offsets = template.contours.points - template.centre
    proposals = [
        propose_hough_poses(offsets, template.contours.normals, *side, template.pixel_size)
        for side in ((points, normals), (points.conj(), normals.conj()))
    ]
    rotations, centres = np.hstack(proposals)[..., None]
    mirrored_mask = np.arange(len(centres))[:, None] >= len(proposals[0][0])
    samples = np.zeros((len(centres), _CLUTTER_SAMPLE_COUNT), int)
    lengths = np.zeros(len(centres))
    for index, centre in enumerate(reflect_points(centres, mirrored_mask)):
        nearby = vertices[np.abs(points - centre) < 1.15 * template.radius]
        if len(nearby):
            samples[index] = nearby[np.arange(samples.shape[1]) * len(nearby) // samples.shape[1]]
            lengths[index] = np.abs(objects.silhouette.steps[nearby]).sum()
    candidates = _Candidates(rotations, centres, mirrored_mask)
    candidates = matcher.refine_poses(candidates, samples, _FULL_SCALES)
    deviations, tolerances, matched_mask = matcher.measure_deviations(
        candidates, samples, template.clutter_gate
    )
    weights = lengths / template.contours.perimeters.sum()
    is_found = matched_mask.mean(axis=1) * weights > _MIN_CLUTTER_SCORE
    if not is_found.any():
        return None
    scores = np.mean(matched_mask / (1 + (deviations / tolerances) ** 2), axis=1) * weights
    # The margin keeps a symmetric part from being called turned over.
    scores *= is_found * np.where(mirrored_mask[:, 0], 0.95, 1)
    return candidates.select(scores.argmax(keepdims=True))


def _match_clutter(matcher: _IcpMatcher, vertices: np.ndarray) -> list[Placement]:
    """Returns the parts among `vertices` that touch something, or consist of several objects."""
    template, objects = matcher.template, matcher.objects
    vertex_count = len(template.contours.points)
    object_sizes = np.bincount(objects.vertex_object_ids)
    placements = []
    while len(vertices) > _MIN_CLUTTER_SCORE / 2 * vertex_count:
        candidate = _find_part_in_clutter(matcher, vertices)
        if candidate is None:
            break
        matched_mask = matcher.measure_deviations(candidate, vertices[None], template.clutter_gate)[
            2
        ][0]
        counts = np.bincount(objects.vertex_object_ids[vertices], matched_mask, len(objects))
        object_indices = np.flatnonzero(counts > np.minimum(object_sizes / 2, vertex_count / 10))
        if not len(object_indices):
            break
        placements.append(candidate.build_placement(template, 0, object_indices))
        vertices = vertices[~matched_mask]
    return placements


def locate_parts(
    template: OutlineTemplate, objects: ObjectSet, either_side: bool
) -> list[Placement]:
    """Returns every part among `objects`. Parts that touch share an object."""
    matcher = _IcpMatcher(template, objects)
    placements = _match_whole_objects(matcher, either_side)
    is_available = np.isfinite(objects.noise_sigmas)
    for placement in placements:
        is_available[placement.object_indices] = False
    vertices = np.flatnonzero(is_available[objects.vertex_object_ids] & objects.valid_mask)
    return placements + _match_clutter(matcher, vertices)
