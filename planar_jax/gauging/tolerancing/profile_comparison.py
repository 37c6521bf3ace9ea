"""Compares parts' contours with the nominal ones in both directions.

All parts of a photo are compared at once. Deviations are positive where there is excess material.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from planar_jax.gauging.extraction.alignment import Placement, reflect_points
from planar_jax.gauging.extraction.objects import ObjectSet, unproject_rays
from planar_jax.gauging.extraction.segmentation import CORNER_RECESSION
from planar_jax.gauging.tolerancing.profile import Profile, ToleranceZone
from planar_jax.geometry.complex_points import convert_to_xy, dot
from planar_jax.geometry.contours import Contours

RAY_RESOLUTION_PX = 0.1
_MIN_HIDDEN_DEPTH_PX = 0.3
_MAX_OTHER_WALL_COSINE = 0.8
_MAX_HIDDEN_WALLS = 4.0  # a wall hides this many times its width of a notch of 15 degrees
_MIN_MOUTH_DEPTH_PX = 0.25
_MOUTH_NOISE_SIGMAS = 4.0
_MAX_MOUTH_AREA = 1.5  # of the product of the wall's components along and across the edge
_MIN_STRAIGHT_COSINE = 0.9
# Blur lowers a peak narrower than itself by an unknown amount, whose sigma is this fraction of it.
_NARROW_PEAK_SIGMA = 0.28
# The names in tables. From `FAINT_EDGE` on they have no size, since the photo cannot decide them.
DEFECT_NAMES = (
    "missing_material",
    "excess_material",
    "missing_contour",
    "extra_contour",
    "faint_edge",
    "hidden_edge",
    "grey_region",
    "coarse_outline",
    "reflection",
)
MISSING_CONTOUR, EXTRA_CONTOUR, FAINT_EDGE, HIDDEN_EDGE = range(2, 6)
GREY_REGION, COARSE_OUTLINE, REFLECTION = range(6, 9)


class Defects(NamedTuple):
    """[defect] candidates for the worst of each part."""

    part_ids: np.ndarray
    values: np.ndarray
    limits: np.ndarray
    positions: np.ndarray
    kinds: np.ndarray  # indices of `DEFECT_NAMES`
    extra_sigmas: np.ndarray

    @classmethod
    def select(cls, mask: np.ndarray, *fields: np.ndarray | float) -> "Defects":
        return cls(*(np.broadcast_to(field, mask.shape)[mask] for field in fields))


class EdgeDeviations(NamedTuple):
    """One part's measured [vertex] edges in contour order, without dust and extra contours.

    `points` and the template's outward `normals` are in the plan's coordinates. `values` are
    signed.
    """

    points: np.ndarray
    normals: np.ndarray
    values: np.ndarray
    limits: np.ndarray
    contour_ids: np.ndarray


class Comparison:
    """The contours of some placed parts, with their deviations from the template."""

    def __init__(
        self,
        profile: Profile,
        zone: ToleranceZone,
        objects: ObjectSet,
        placements: Sequence[Placement],
    ) -> None:
        self.profile = profile
        self.zone = zone
        self.template = zone.template.contours
        self.objects = objects
        self.pixel_size = objects.optics.pixel_size
        self.blur = objects.blur_px * self.pixel_size
        self._part_count = len(placements)
        self._rotations, self._translations = np.array(
            [part.pose for part in placements], complex
        ).T
        self._mirrored_mask = np.array([part.is_turned_over for part in placements])

        object_part_ids = np.full(len(objects), -1)
        for part_id, placement in enumerate(placements):
            object_part_ids[placement.object_indices] = part_id
        self._noise_sigmas = np.array(
            [np.fmax.reduce(objects.noise_sigmas[part.object_indices]) for part in placements]
        )
        self.lit_mask = np.array([objects.lit_mask[part.object_indices[0]] for part in placements])
        contour_indices = np.flatnonzero(object_part_ids[objects.object_ids] >= 0)
        self._reflection_mask = objects.reflection_mask[contour_indices]
        vertices = objects.silhouette.get_vertex_indices(contour_indices)
        counts = objects.silhouette.counts[contour_indices]
        self.silhouette = Contours(objects.silhouette.points[vertices], counts)
        self._contour_part_ids = object_part_ids[objects.object_ids[contour_indices]]
        self.pixels = objects.pixels[vertices]
        self.part_ids = np.repeat(self._contour_part_ids, counts)
        self._points = self.map_to_plan(objects.edges.points[vertices], self.part_ids)
        far_points = self.map_to_plan(objects.far_points[vertices], self.part_ids)
        self._indices, self._deviations, _ = self.template.project_rays(
            self._points, far_points, RAY_RESOLUTION_PX * self.pixel_size
        )
        self._discount_wall_corners(far_points)
        self._wall_vectors = far_points - self._points
        self.limits = zone.template.tolerances[self._indices]
        self._extra_mask, self._missing_mask = self._pair_contours()
        self.paired_mask = ~self._extra_mask[self.silhouette.contour_ids]
        self._dust_mask = self._find_dust()

    @property
    def can_dust_resemble_gaps(self) -> bool:
        """Dust is dark, so it shows on a part only if that is bright."""
        return self.objects.optics.body.edges in ("bright", "top")

    def compute_clearances(self) -> np.ndarray:
        """Returns each part's least distance of an edge from its limit; negative if beyond it."""
        clearances = np.full(self._part_count, np.inf)
        np.minimum.at(clearances, self.part_ids, self.limits - np.abs(self._deviations))
        return clearances

    def map_to_plan(self, points: np.ndarray, part_ids: np.ndarray) -> np.ndarray:
        offsets = (
            reflect_points(points, self._mirrored_mask[part_ids]) - self._translations[part_ids]
        )
        return offsets * self._rotations[part_ids].conj()

    def _map_to_plane(self, points: np.ndarray, part_ids: np.ndarray) -> np.ndarray:
        posed_points = points * self._rotations[part_ids] + self._translations[part_ids]
        return reflect_points(posed_points, self._mirrored_mask[part_ids])

    def _compute_walls(self, points: np.ndarray) -> np.ndarray:
        """Returns the [point] offsets of the top face's silhouette from the plane's `points`."""
        optics = self.objects.optics
        if not optics.body.height_mm or not len(points):
            return np.zeros_like(points)
        lower, upper = unproject_rays(optics, np.nan_to_num(optics.project_points(points)))
        return lower - upper

    def _discount_wall_corners(self, far_points: np.ndarray) -> None:
        """Removes the apparent excess that walls and blur cause together, but not separately.

        Blur rounds the corner where one wall's top edge crosses another's bottom edge. And a wall
        widens an acute tip, so that blur shortens it less.
        """
        selected = np.flatnonzero(self._deviations > RAY_RESOLUTION_PX * self.pixel_size)
        ends = self.template.project_points(
            np.array([self._points[selected], far_points[selected]])
        )
        half_turn_sines = np.abs(ends.normals[0] - ends.normals[1]) / 2
        proximities = np.exp(-np.abs(ends.distances[0] - ends.distances[1]) / self.blur)
        recessions = CORNER_RECESSION * self.blur * half_turn_sines * proximities
        wall_widths = np.abs(far_points[selected] - self._points[selected])
        recessions += np.minimum(self.zone.tip_recessions[self._indices[selected]], wall_widths)
        self._deviations[selected] = np.maximum(self._deviations[selected] - recessions, 0)

    def _pair_contours(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns masks of the [contour] extra and the [part, nominal contour] missing ones."""
        measured, template = self.silhouette, self.template
        nominal_ids = template.contour_ids[self._indices]
        weights = 1 / (1 + (self._deviations / self.limits) ** 2)
        weights *= (measured.areas > 0)[measured.contour_ids] == (template.areas > 0)[nominal_ids]
        keys, inverse = np.unique(
            measured.contour_ids * len(template) + nominal_ids, return_inverse=True
        )
        scores = np.bincount(inverse, weights)
        keys = keys[np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]]
        # Each contour selects its best nominal one, which selects the best of those contours.
        keys = keys[np.sort(np.unique(keys // len(template), return_index=True)[1])]
        contour_ids, nominal_ids = np.divmod(keys, len(template))
        slots = self._contour_part_ids[contour_ids] * len(template) + nominal_ids
        slots, first_indices = np.unique(slots, return_index=True)
        extra_mask = np.ones(len(measured), bool)
        extra_mask[contour_ids[first_indices]] = False
        missing_mask = np.ones((self._part_count, len(template)), bool)
        missing_mask.flat[slots] = False
        # Noise within an edge's own blur is judged by its distance.
        max_distances = np.maximum.reduceat(np.abs(self._deviations), measured.starts)
        is_separate = (max_distances > self.blur + self.pixel_size) | self._reflection_mask
        return extra_mask & is_separate, missing_mask

    def _find_dust(self) -> np.ndarray:
        """Returns the [vertex] mask of protrusions that are no larger than the dust size."""
        dust_size = self.profile.dust_size
        if not dust_size:
            return np.zeros(len(self._points), bool)
        labels = self.silhouette.label_runs(self._deviations > self.limits / 2)
        values = np.column_stack([convert_to_xy(self._points), self._deviations])
        lows = np.full((labels.max() + 1, 3), np.inf)
        highs = -lows
        np.minimum.at(lows, labels, values)
        np.maximum.at(highs, labels, values)
        is_dust = np.hypot(*(highs - lows).T[:2]) <= dust_size + 2 * self.blur
        is_dust &= highs[:, 2] <= dust_size + self.pixel_size / 2
        return is_dust[labels] & (labels > 0)

    def split_edge_deviations(self) -> list[EdgeDeviations]:
        """Returns the deviations of each part's edges."""
        indices = np.flatnonzero(self.paired_mask & ~self._dust_mask)
        indices = indices[np.argsort(self.part_ids[indices], kind="stable")]
        bounds = np.searchsorted(self.part_ids[indices], np.arange(self._part_count + 1))
        normals = self.template.normals[self._indices]
        fields = self._points, normals, self._deviations, self.limits, self.silhouette.contour_ids
        return [
            EdgeDeviations(*(field[indices[start:end]] for field in fields))
            for start, end in itertools.pairwise(bounds)
        ]

    def measure_edges(self) -> Defects:
        """Returns the distance of each measured vertex from the template."""
        deviations = self._deviations
        lag = max(round(self.objects.blur_px), 1)
        neighbours = sum(deviations[self.silhouette.shift_indices(step)] for step in (-lag, lag))
        peaks = np.maximum((deviations - neighbours / 2) * np.sign(deviations), 0)
        values = np.abs(deviations)
        peaks /= 1 - math.exp(-((lag / self.objects.blur_px) ** 2) / 2)
        extra_sigmas = _NARROW_PEAK_SIGMA * peaks * (values < self.limits)
        mask = self.paired_mask & ~self._dust_mask
        return Defects.select(
            mask, self.part_ids, values, self.limits, self._points, deviations > 0, extra_sigmas
        )

    def find_hidden_cracks(self) -> Defects:
        """Returns the notches whose depth a wall hides, as it does that of a narrower crack.

        Of such a crack only the mouth shows, within the parallelogram of the wall's components.
        """
        deviations, silhouette = self._deviations, self.silhouette
        wall_px = np.abs(self._wall_vectors).max() / self.pixel_size
        lag = math.ceil(wall_px / 2 + 2 * self.objects.blur_px)
        indices = np.flatnonzero(self.paired_mask) if wall_px > 1 else np.zeros(0, int)
        min_depth = _MIN_MOUTH_DEPTH_PX * self.pixel_size
        before, after = (silhouette.shift_indices(step, indices) for step in (-lag, lag))
        rims = np.minimum(deviations[before], deviations[after])
        depths = rims - deviations[indices]
        indices, before, rims, depths = (
            array[depths > min_depth] for array in (indices, before, rims, depths)
        )
        areas = np.zeros(len(indices))
        for _ in range(2 * lag):
            areas += (rims - deviations[before]).clip(0) * np.abs(silhouette.steps[before])
            before = silhouette.next_indices[before]
        normals = self.template.normals[self._indices]
        walls = self._wall_vectors[indices] / normals[indices]
        is_hidden = areas < _MAX_MOUTH_AREA * np.abs(walls.real * walls.imag)
        for step in (-2 * lag, 2 * lag):  # beside a corner, the template itself is less exact
            neighbours = silhouette.shift_indices(step, indices)
            is_hidden &= dot(normals[neighbours], normals[indices]) > _MIN_STRAIGHT_COSINE
        is_hidden &= ~self.lit_mask[self.part_ids[indices]]  # a lit wall has no clear outline
        is_hidden &= depths > _MOUTH_NOISE_SIGMAS * self._noise_sigmas[self.part_ids[indices]]
        return Defects.select(
            is_hidden, self.part_ids[indices], 0, 0, self._points[indices], HIDDEN_EDGE, 0
        )

    def measure_unmatched_template(self) -> Defects:
        """Returns the distance from the silhouette of each template vertex that has no edge."""
        template = self.template
        is_matched = np.zeros((self._part_count, len(template.points)), bool)
        is_matched[self.part_ids[self.paired_mask], self._indices[self.paired_mask]] = True
        is_matched |= (
            is_matched[:, template.next_indices] & is_matched[:, template.previous_indices]
        )
        part_ids, indices = np.nonzero(~is_matched & ~self._missing_mask[:, template.contour_ids])
        positions = template.points[indices]
        points = self._map_to_plane(positions, part_ids)
        walls = self._compute_walls(points)
        # Both ends of a wall must be within the silhouette, and one of them on its edge.
        ends = self.silhouette.project_points(np.array([points, points + walls]))
        deviations = -ends.distances.max(axis=0)
        nearest_indices = np.choose(ends.distances.argmax(axis=0), ends.indices)

        plan_walls = self.map_to_plan(points + walls, part_ids) - positions
        outward_walls = np.copysign(1, dot(plan_walls, template.normals[indices])) * plan_walls
        ray_points = positions + outward_walls * np.array([[0.5], [1]])
        _, clearances, normals = template.project_points(ray_points)
        is_other_wall = dot(normals, template.normals[indices]) < _MAX_OTHER_WALL_COSINE
        min_clearances = np.where(
            is_other_wall, 2 * self.blur, -_MIN_HIDDEN_DEPTH_PX * self.pixel_size
        )
        is_hidden = (clearances < min_clearances).any(axis=0) & (deviations > 0)
        limits = self.zone.template.tolerances[indices]
        is_corner = is_hidden & (deviations < limits + _MAX_HIDDEN_WALLS * np.abs(walls))
        is_under_dust = self._dust_mask[nearest_indices] & (deviations > 0)
        defects = np.where(is_hidden, HIDDEN_EDGE, deviations > 0)
        mask = ~is_corner & ~is_under_dust
        return Defects.select(mask, part_ids, np.abs(deviations), limits, positions, defects, 0)

    def measure_contours(self) -> Iterator[Defects]:
        """Yields the contours that are extra, missing, or too small for the photo."""
        measured = Contours(self._points, self.silhouette.counts)
        template = self.template
        is_hole = self.silhouette.areas <= 0
        is_dust = measured.diameters <= self.profile.dust_size
        if not self.can_dust_resemble_gaps:
            # A fibre may enclose some background beside the part, but makes no hole in it.
            is_dust &= ~is_hole | (measured.sum_by_contour(self._deviations) > 0)
        mask = self._extra_mask & ~is_dust & ~(is_hole & self.profile.ignore_markings)
        part_ids = self._contour_part_ids
        centres = measured.sum_by_contour(self._points) / measured.counts
        defects = np.where(self._reflection_mask, REFLECTION, EXTRA_CONTOUR)
        yield Defects.select(mask, part_ids, measured.diameters, 0, centres, defects, 0)

        part_ids, indices = np.nonzero(self._missing_mask)
        centres = template.centroids[indices]
        walls = self._compute_walls(self._map_to_plane(centres, part_ids))
        widths = 3 * np.abs(template.areas[indices]) / (template.perimeters[indices] + 1e-30)
        is_hidden = widths < np.abs(walls) + 2 * self.blur
        defects = np.where(is_hidden, HIDDEN_EDGE, MISSING_CONTOUR)
        mask = np.ones(len(indices), bool)
        yield Defects.select(mask, part_ids, template.diameters[indices], 0, centres, defects, 0)

        for point in self.zone.unresolved_points[:1]:
            mask = np.ones(self._part_count, bool)
            yield Defects.select(mask, np.arange(len(mask)), 0, 0, point, HIDDEN_EDGE, 0)
