"""Closed polygons, packed into one array so that an operation covers all of them at once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.spatial

from planar_jax.geometry.complex_points import convert_to_xy, dot

_MAX_RAY_SAMPLES = 16


class Projection(NamedTuple):
    """The nearest contour position of each query point. Arrays have the shape of the query."""

    indices: np.ndarray  # of the nearest vertex
    distances: np.ndarray  # positive outside the material
    normals: np.ndarray  # complex, outward


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `range(start, start + count)` for each pair, concatenated."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


@dataclasses.dataclass(frozen=True, eq=False)
class Contours:
    """Closed polygons that have the material on their right in the image, as a `Line` does.

    Attributes:
        points: [vertex] complex, one polygon after another.
        counts: [contour] the number of vertices of each polygon, at least 1.
    """

    points: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_polygons(cls, polygons: Sequence[np.ndarray]) -> Self:
        points = np.concatenate([np.zeros(0, complex), *polygons])
        return cls(points, np.array(list(map(len, polygons)), int))

    def __len__(self) -> int:
        return len(self.counts)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """[contour] the index of the first vertex."""
        return np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def contour_ids(self) -> np.ndarray:
        """[vertex]."""
        return np.repeat(np.arange(len(self)), self.counts)

    def shift_indices(self, offset: int, indices: np.ndarray | None = None) -> np.ndarray:
        """Returns the vertex `offset` further along its polygon, for `indices` or every vertex."""
        if indices is None:
            indices = np.arange(len(self.points))
        contour_ids = self.contour_ids[indices]
        starts = self.starts[contour_ids]
        return starts + (indices - starts + offset) % self.counts[contour_ids]

    @functools.cached_property
    def next_indices(self) -> np.ndarray:
        return self.shift_indices(1)

    @functools.cached_property
    def previous_indices(self) -> np.ndarray:
        return self.shift_indices(-1)

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """[vertex] the vector to the next vertex."""
        return self.points[self.next_indices] - self.points

    @functools.cached_property
    def normals(self) -> np.ndarray:
        """[vertex] outward unit normals, which bisect the corners."""
        directions = np.sign(self.steps)
        return -1j * np.sign(directions + directions[self.previous_indices])

    def sum_by_contour(self, values: np.ndarray) -> np.ndarray:
        """Returns the [contour] sums of [vertex] `values`."""
        return np.add.reduceat(values, self.starts)

    @functools.cached_property
    def areas(self) -> np.ndarray:
        """[contour] signed areas, negative for a hole."""
        return self.sum_by_contour(dot(self.steps, 1j * self.points)) / 2

    @functools.cached_property
    def perimeters(self) -> np.ndarray:
        return self.sum_by_contour(np.abs(self.steps))

    @functools.cached_property
    def centroids(self) -> np.ndarray:
        """[contour] the centroid of the enclosed area, or the first vertex if there is no area."""
        origins = self.points[self.starts]
        offsets = self.points - origins[self.contour_ids]
        moments = dot(self.steps, 1j * offsets) * (2 * offsets + self.steps)
        return origins + self.sum_by_contour(moments) / (
            6 * np.where(self.areas, self.areas, np.inf)
        )

    @functools.cached_property
    def diameters(self) -> np.ndarray:
        """[contour] twice the largest distance of a vertex from the centroid."""
        radii = np.abs(self.points - self.centroids[self.contour_ids])
        return 2 * np.maximum.reduceat(radii, self.starts)

    def split_polygons(self) -> list[np.ndarray]:
        return np.split(self.points, self.starts[1:]) if len(self) else []

    def get_vertex_indices(self, contour_indices: np.ndarray) -> np.ndarray:
        return concatenate_ranges(self.starts[contour_indices], self.counts[contour_indices])

    def subdivide(self, max_step: float) -> tuple["Contours", np.ndarray]:
        """Returns the polygons with no side over `max_step`, and each vertex's original side."""
        step_counts = np.ceil(np.abs(self.steps) / max_step).astype(int).clip(1)
        sides = np.repeat(np.arange(len(step_counts)), step_counts)
        fractions = concatenate_ranges(np.zeros_like(step_counts), step_counts) / step_counts[sides]
        points = self.points[sides] + fractions * self.steps[sides]
        return Contours(points, self.sum_by_contour(step_counts)), sides

    def label_runs(self, mask: np.ndarray) -> np.ndarray:
        """Returns [vertex] labels from 1 for the cyclic runs of True in `mask`, and 0 elsewhere."""
        is_start = mask & ~mask[self.previous_indices]
        is_start[self.starts] = True
        labels = np.cumsum(is_start)
        ends = self.previous_indices[self.starts]
        is_wrapped = mask[self.starts] & mask[ends]
        merged_labels = np.arange(labels.max(initial=0) + 1)
        merged_labels[labels[ends[is_wrapped]]] = labels[self.starts[is_wrapped]]
        return merged_labels[labels] * mask

    def grow_runs(self, seed_mask: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Returns the [vertex] mask of the runs in `mask` that contain a vertex of `seed_mask`."""
        labels = self.label_runs(mask)
        return np.isin(labels, labels[seed_mask & mask])

    @functools.cached_property
    def _tree(self) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(convert_to_xy(self.points), balanced_tree=False)

    def project_points(self, points: np.ndarray) -> Projection:
        """Projects [...] `points` onto a side of the nearest vertex; the sides must be short."""
        if not points.size:  # spares the construction of the tree
            return Projection(*(np.zeros(points.shape, dtype) for dtype in (int, float, complex)))
        indices = self._tree.query(convert_to_xy(points))[1]
        is_ahead = dot(points - self.points[indices], 1j * self.normals[indices]) > 0
        sides = np.where(is_ahead, indices, self.previous_indices[indices])
        steps = self.steps[sides]
        offsets = points - self.points[sides]
        fractions = (dot(offsets, steps) / (dot(steps, steps) + 1e-300)).clip(0, 1)
        offsets -= fractions * steps
        normals = self.normals[sides]
        normals += fractions * (self.normals[self.next_indices[sides]] - normals)
        return Projection(indices, np.copysign(np.abs(offsets), dot(offsets, normals)), normals)

    def project_rays(self, starts: np.ndarray, ends: np.ndarray, resolution: float) -> Projection:
        """Returns the projection of each segment's point with the least signed distance.

        A viewing ray crosses a prism between its two faces, and grazes it if that distance is 0.
        A segment whose start is less than `resolution` outside the material is not searched.
        """
        projection = self.project_points(starts)
        selected = np.flatnonzero(projection.distances > resolution)
        spans = ends[selected] - starts[selected]
        sample_count = min(np.ceil(np.abs(spans).max(initial=0) / resolution / 4), _MAX_RAY_SAMPLES)
        if sample_count:
            fractions = np.linspace(0, 1, int(sample_count) + 1)
            samples = self.project_points(starts[selected, None] + spans[:, None] * fractions)
            nearest = np.arange(len(selected)), samples.distances.argmin(axis=1)
            for field, values in zip(projection, samples, strict=True):
                field[selected] = values[nearest]
        return projection
