"""The objects in a photo, as closed contours on the plane. No edge is rejected as an outlier."""

import dataclasses
import functools
import math

import numpy as np

from planar_jax.gauging.extraction import lit_faces, segmentation
from planar_jax.gauging.extraction.calipers import (
    MIN_NOISE_PX,
    EdgePoints,
    compute_row_medians,
    estimate_row_sigmas,
    measure_edge_points,
)
from planar_jax.gauging.optics import MeasurementImage, Optics
from planar_jax.geometry.complex_points import convert_to_xy, dot
from planar_jax.geometry.contours import Contours, concatenate_ranges

_CALIPERS_PER_OBJECT = 32
_CALIPER_RANGE_PX = 4.0
_MAX_SINGLE_PASS_BLUR_PX = 1.5


def unproject_rays(optics: Optics, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [point] ends of each pixel's ray through the part: the lower, then the upper."""
    bottom, top = optics.unproject_to_faces(pixels)
    return (top if optics.body.edges == "top" else bottom), top


@dataclasses.dataclass(frozen=True, eq=False)
class ObjectSet:
    """Every connected object in a photo. An object is an outer contour, which its holes follow.

    Attributes:
        optics: The imaging model.
        coverage: The segmented photo.
        silhouette: The contours, at the lower ends of their rays.
        walls: [vertex] the vector from the lower to the upper end of each ray.
        normals: [vertex] outward, smoothed.
        pixels: [vertex] complex.
        object_ids: [contour] non-decreasing.
        parent_ids: [object] the object in whose hole it lies, or -1.
        lit_mask: [object] whether it is lit from the front, so that its face shows reflections.
        calipers: A sparse measurement of the larger objects' edges, for their errors.
        caliper_object_ids: [caliper].
        noise_sigmas: [object] the independent error of one vertex; NaN if there is no clear edge.
        blur_px: The blur of `coverage`.
    """

    optics: Optics
    coverage: segmentation.Coverage
    silhouette: Contours
    walls: np.ndarray
    normals: np.ndarray
    pixels: np.ndarray
    object_ids: np.ndarray
    parent_ids: np.ndarray
    lit_mask: np.ndarray
    calipers: EdgePoints | None = None
    caliper_object_ids: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    noise_sigmas: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    blur_px: float = 1.0

    def __len__(self) -> int:
        return len(self.parent_ids)

    @functools.cached_property
    def outer_indices(self) -> np.ndarray:
        """[object] the index of the outer contour."""
        return np.searchsorted(self.object_ids, np.arange(len(self)))

    @functools.cached_property
    def vertex_object_ids(self) -> np.ndarray:
        return self.object_ids[self.silhouette.contour_ids]

    @functools.cached_property
    def reflection_mask(self) -> np.ndarray:
        """[contour] whether it is an opening in a lit face that may be a reflection."""
        silhouette = self.silhouette
        mask = self.lit_mask[self.object_ids] & (silhouette.areas <= 0)
        if mask.any():
            object_diameters = silhouette.diameters[self.outer_indices[self.object_ids]]
            mask &= ~lit_faces.select_distinct_holes(silhouette, object_diameters)
        return mask

    @functools.cached_property
    def _is_on_top(self) -> np.ndarray:
        """[vertex] whether the upper end of the ray is the one that grazes the wall."""
        return dot(self.walls, self.normals) < 0

    @functools.cached_property
    def edges(self) -> Contours:
        """The contours on the face that casts them. Only near a corner is the face uncertain."""
        points = self.silhouette.points + self.walls * self._is_on_top
        return Contours(points, self.silhouette.counts)

    @functools.cached_property
    def far_points(self) -> np.ndarray:
        """[vertex] the end of each ray that is not in `edges`."""
        return self.silhouette.points + self.walls * ~self._is_on_top

    @functools.cached_property
    def valid_mask(self) -> np.ndarray:
        """[vertex] whether it is in the calibrated area, and not on the image's border."""
        pixels_xy = convert_to_xy(self.pixels)
        return self.optics.camera.is_in_valid_region(pixels_xy) & ~self._border_mask

    @functools.cached_property
    def _border_mask(self) -> np.ndarray:
        height, width = self.coverage.image.shape
        x, y = self.pixels.real, self.pixels.imag
        return (x < 0.5) | (y < 0.5) | (x > width - 1.5) | (y > height - 1.5)

    @functools.cached_property
    def statuses(self) -> np.ndarray:
        """[object] `ok`, `outside_calibrated_area` or `outside_image`."""
        levels = np.add(~self.valid_mask, self._border_mask, dtype=int)
        worst_levels = np.maximum.reduceat(levels, self.silhouette.starts[self.outer_indices])
        return np.array(["ok", "outside_calibrated_area", "outside_image"])[worst_levels]

    def get_contour_indices(self, object_indices: np.ndarray) -> np.ndarray:
        counts = np.diff(self.outer_indices, append=len(self.object_ids))
        return concatenate_ranges(self.outer_indices[object_indices], counts[object_indices])

    def sample_vertices(self, object_indices: np.ndarray, count: int) -> np.ndarray:
        """Returns [object, count] vertex indices, evenly spaced but denser on short contours.

        A small hole may alone determine the rotation of a round part.
        """
        counts = self.silhouette.counts
        min_weights = np.bincount(self.object_ids, counts)[self.object_ids] * 3 / count
        weights = np.maximum(min_weights / counts, 1)[self.silhouette.contour_ids]
        totals = np.bincount(self.vertex_object_ids, weights)
        offsets = np.cumsum(totals) - totals
        fractions = (np.arange(count) + 0.5) / count
        targets = offsets[object_indices, None] + totals[object_indices, None] * fractions
        return np.searchsorted(np.cumsum(weights), targets)

    def compute_sigmas(self, object_groups: list[np.ndarray]) -> np.ndarray:
        """Returns each group's largest standard deviation of an edge, after a rigid best fit.

        The groups share no object.
        """
        if self.calipers is None:
            return np.full(len(object_groups), np.nan)
        group_ids = np.full(len(self), -1)
        for index, group in enumerate(object_groups):
            group_ids[group] = index
        caliper_group_ids = np.where(
            self.calipers.detected_mask, group_ids[self.caliper_object_ids], -1
        )
        membership = caliper_group_ids == np.arange(len(object_groups))[:, None]
        # Each group's calipers come first in its row, and the mask cancels the padding.
        counts = membership.sum(axis=1)
        indices = np.argsort(~membership, kind="stable")[:, : max(counts.max(), 1)]
        mask = np.take_along_axis(membership, indices, 1)[..., None]
        calipers = self.calipers.map_arrays(lambda array: array[indices])
        errors = calipers.compute_correlated_errors(self.optics) * mask
        normals = calipers.normals
        jacobians = np.stack([normals.real, normals.imag, dot(1j * calipers.points, normals)], -1)
        bases = np.linalg.qr(jacobians * mask).Q
        errors -= bases @ (bases.mT @ errors)
        noise_sigmas = [np.fmax.reduce(self.noise_sigmas[group]) for group in object_groups]
        variances = np.vecdot(errors, errors).max(axis=1) + np.square(noise_sigmas)
        return np.where(counts, np.sqrt(variances), np.nan)


def _correct_edge_bias(
    objects: ObjectSet, shot: MeasurementImage, is_dark: bool, selected: np.ndarray
) -> ObjectSet:
    """Moves the contours of the `selected` objects by their median offset from caliper edges.

    Calipers define the edge for every size, and carry the corrections for masters and exposure.
    """
    pixel_size = shot.optics.pixel_size
    indices = objects.sample_vertices(selected, _CALIPERS_PER_OBJECT).ravel()
    polarity = 1 if is_dark else -1
    normals = objects.normals[indices]
    normals = polarity * np.where(normals, normals, 1)
    measure = functools.partial(measure_edge_points, shot, objects.edges.points[indices], normals)
    calipers = measure(_CALIPER_RANGE_PX * pixel_size)
    if calipers.blur_px > _MAX_SINGLE_PASS_BLUR_PX:
        search_range = (_CALIPER_RANGE_PX + calipers.blur_px) * pixel_size
        calipers = measure(search_range, blur_px=calipers.blur_px)
    blur_px = math.hypot(calipers.blur_px, objects.coverage.smoothing_px)

    offsets = polarity * calipers.offsets.reshape(len(selected), -1)
    is_clear = np.isfinite(offsets).mean(axis=1) > 0.25
    selected, offsets = selected[is_clear], offsets[is_clear]
    finite_mask = np.isfinite(offsets)
    biases = np.zeros(len(objects))
    biases[selected] = compute_row_medians(offsets, finite_mask)
    scatter = estimate_row_sigmas(offsets - biases[selected, None], finite_mask, 0)
    sensor_noise_px = objects.coverage.noise * math.sqrt(2 * math.pi) * blur_px
    noise_px = math.hypot(max(sensor_noise_px, MIN_NOISE_PX), shot.optics.bias.residual_sigma_px)
    noise_sigmas = np.full(len(objects), np.nan)
    noise_sigmas[selected] = np.hypot(scatter, noise_px * pixel_size)
    points = objects.silhouette.points + biases[objects.vertex_object_ids] * objects.normals
    return dataclasses.replace(
        objects,
        silhouette=Contours(points, objects.silhouette.counts),
        calipers=calipers,
        caliper_object_ids=objects.vertex_object_ids[indices],
        noise_sigmas=noise_sigmas,
        blur_px=blur_px,
    )


def extract_objects(shot: MeasurementImage, is_dark: bool, min_diameter: float) -> ObjectSet:
    """Returns the objects of one polarity. Those over `min_diameter` get corrected edges."""
    coverage = segmentation.compute_coverage(shot.image, is_dark, shot.min_contrast)
    filled_image, lit_pixel_mask = lit_faces.fill_lit_faces(coverage)
    traced, object_ids, parent_ids = segmentation.trace_contours(filled_image)
    lit_mask = np.zeros(len(parent_ids), bool)
    if lit_pixel_mask is not None:
        x, y = convert_to_xy(traced.points).round().astype(int).T
        is_lit = lit_pixel_mask.take(y * lit_pixel_mask.shape[1] + x, mode="clip")
        vertex_ids = object_ids[traced.contour_ids]
        lit_mask = np.bincount(vertex_ids, is_lit) > np.bincount(vertex_ids) / 4
    lower, upper = unproject_rays(shot.optics, traced.points)
    tangents = lower[traced.shift_indices(2)] - lower[traced.shift_indices(-2)]
    objects = ObjectSet(
        optics=shot.optics,
        coverage=coverage,
        silhouette=Contours(lower, traced.counts),
        walls=upper - lower,
        normals=-1j * np.sign(tangents),
        pixels=traced.points,
        object_ids=object_ids,
        parent_ids=parent_ids,
        lit_mask=lit_mask,
        noise_sigmas=np.full(len(parent_ids), np.nan),
    )
    selected = np.flatnonzero(objects.silhouette.diameters[objects.outer_indices] > min_diameter)
    return _correct_edge_bias(objects, shot, is_dark, selected) if len(selected) else objects


def get_polarities(optics: Optics) -> tuple[bool, ...]:
    """Returns the values of `is_dark` to try. Marks on a top face may have either polarity."""
    return (True, False) if optics.body.edges == "top" else (optics.body.is_dark,)
