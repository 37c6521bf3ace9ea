"""The shapes that are fitted to edges. Points are complex; normals point from dark to bright.

Every shape is parametrised by a few lengths, and has these methods:

- `sample_points(count)`: [count] evenly spaced points on the edge.
- `compute_normals(points)`: [point] unit normals of the edge nearest to `points`.
- `compute_signed_distances(points)`: [point] distances from the edge, positive on the bright side.
- `compute_jacobian(points)`: [point, parameter] derivatives of the edge along its normal.
- `apply_step(step)`: the shape with the [parameter] `step` added to its parameters.
- `apply_pose(pose)`: the shape after a rigid motion.
- `trim_ends(margin)`: the shape without `margin` at each end, if it has `sharp_ends`.

A shape from a drawing has `sharp_ends`: it extends into its corners, where a photo is blurred.
`ShapeBatch` relies on the first four methods to broadcast over arrays of fields, except a curve's.
"""

import dataclasses
import functools
import math
from typing import ClassVar, NamedTuple

import numpy as np
import scipy.spatial

from planar_jax.geometry.complex_points import convert_to_xy, dot

_MAX_TRIM_FRACTION = 0.25  # of the length, at each end
_CURVE_INDEX_POINTS = 4096


class Pose(NamedTuple):
    """A rotation about the origin, as a unit complex number, followed by a translation."""

    rotation: complex = 1
    translation: complex = 0

    def __call__(self, point: complex) -> complex:
        return point * self.rotation + self.translation

    def compute_inverse(self) -> "Pose":
        return Pose(1 / self.rotation, -self.translation / self.rotation)


def _compute_bin_centres(count: int) -> np.ndarray:
    """Returns the [count] centres of equal bins that divide the unit interval."""
    return (np.arange(count) + 0.5) / count


@dataclasses.dataclass(frozen=True)
class Circle:
    """A circle, or an arc that runs clockwise in the image from `start_deg`.

    The parameters are the x and y of the centre, `position`, and the diameter.
    """

    position: complex
    diameter: float
    dark_inside: bool
    start_deg: float = 0.0
    span_deg: float = 360.0
    sharp_ends: bool = False

    @property
    def length(self) -> float:
        return math.radians(self.span_deg) * self.diameter / 2

    @property
    def is_closed(self) -> bool:
        return self.span_deg >= 360

    @property
    def _normal_sign(self) -> int:
        """+1 if normals point outwards, else -1."""
        return 1 if self.dark_inside else -1

    @property
    def curvature(self) -> float:
        """The signed curvature, positive if the edge bends towards the dark side."""
        return 2 * self._normal_sign / self.diameter

    def sample_points(self, count: int) -> np.ndarray:
        angles = np.radians(self.start_deg + self.span_deg * _compute_bin_centres(count))
        return self.position + self.diameter / 2 * np.exp(1j * angles)

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        return self._normal_sign * np.sign(points - self.position)

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        return self._normal_sign * (np.abs(points - self.position) - self.diameter / 2)

    def compute_jacobian(self, points: np.ndarray) -> np.ndarray:
        normals = self.compute_normals(points)
        diameter_column = np.full(points.shape, self._normal_sign / 2)
        return np.stack([normals.real, normals.imag, diameter_column], axis=-1)

    def apply_step(self, step: np.ndarray) -> "Circle":
        x, y, diameter = step.tolist()
        arc = self.start_deg, self.span_deg, self.sharp_ends
        return Circle(
            self.position + complex(x, y), self.diameter + diameter, self.dark_inside, *arc
        )

    def apply_pose(self, pose: Pose) -> "Circle":
        start_deg = 0.0
        if not self.is_closed:
            start_deg = float((self.start_deg + np.angle(pose.rotation, deg=True)) % 360)
        arc = start_deg, self.span_deg, self.sharp_ends
        return Circle(pose(self.position), self.diameter, self.dark_inside, *arc)

    def trim_ends(self, margin: float) -> "Circle":
        if self.is_closed or not self.sharp_ends:
            return self
        trim_deg = self.span_deg * min(margin / self.length, _MAX_TRIM_FRACTION)
        return dataclasses.replace(
            self,
            start_deg=self.start_deg + trim_deg,
            span_deg=self.span_deg - 2 * trim_deg,
            sharp_ends=False,
        )


@dataclasses.dataclass(frozen=True)
class Line:
    """A straight edge. From `start` to `end` in the image, the dark side is on the right.

    The parameters are the displacements of both ends along the normal.
    """

    start: complex
    end: complex
    sharp_ends: bool = False
    curvature: ClassVar[float] = 0.0
    is_closed: ClassVar[bool] = False

    @property
    def position(self) -> complex:
        """The midpoint."""
        return (self.start + self.end) / 2

    @property
    def length(self) -> float:
        return abs(self.end - self.start)

    @property
    def normal(self) -> complex:
        return -1j * (self.end - self.start) / self.length

    def sample_points(self, count: int) -> np.ndarray:
        return self.start + (self.end - self.start) * _compute_bin_centres(count)

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        return np.full(points.shape, self.normal)

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        return dot(points - self.start, self.normal)

    def compute_jacobian(self, points: np.ndarray) -> np.ndarray:
        fractions = ((points - self.start) / (self.end - self.start)).real
        return np.stack([1 - fractions, fractions], axis=-1)

    def apply_step(self, step: np.ndarray) -> "Line":
        normal, (start_step, end_step) = self.normal, step.tolist()
        start, end = self.start + normal * start_step, self.end + normal * end_step
        return Line(complex(start), complex(end), self.sharp_ends)

    def apply_pose(self, pose: Pose) -> "Line":
        return Line(pose(self.start), pose(self.end), self.sharp_ends)

    def trim_ends(self, margin: float) -> "Line":
        if not self.sharp_ends:
            return self
        trim = (self.end - self.start) * min(margin / self.length, _MAX_TRIM_FRACTION)
        return Line(self.start + trim, self.end - trim)


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """A free-form edge through [vertex] `vertices`, with the dark side on its right.

    A closed curve repeats its first vertex. The parameters are a translation, and a rotation about
    `position` as an arc length at the distance `length`.
    """

    vertices: np.ndarray
    sharp_ends: bool = False
    curvature: ClassVar[float] = 0.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Curve) and np.array_equal(self.vertices, other.vertices)

    @functools.cached_property
    def _arc_lengths(self) -> np.ndarray:
        return np.append(0, np.cumsum(np.abs(np.diff(self.vertices))))

    @functools.cached_property
    def _tree(self) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(convert_to_xy(self.sample_points(_CURVE_INDEX_POINTS)))

    @functools.cached_property
    def position(self) -> complex:
        """The centroid of the edge."""
        return complex(self.sample_points(256).mean())

    @property
    def length(self) -> float:
        return float(self._arc_lengths[-1])

    @property
    def is_closed(self) -> bool:
        return bool(self.vertices[0] == self.vertices[-1])

    def _find_nearest_chords(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [point] start and unit normal of the chord nearest to each of `points`."""
        sample_indices = self._tree.query(convert_to_xy(np.nan_to_num(points)))[1]
        arc_lengths = (sample_indices + 0.5) / _CURVE_INDEX_POINTS * self.length
        indices = np.searchsorted(self._arc_lengths, arc_lengths) - 1
        starts = self.vertices[indices]
        return starts, -1j * np.sign(self.vertices[indices + 1] - starts)

    def sample_points(self, count: int) -> np.ndarray:
        arc_lengths = self.length * _compute_bin_centres(count)
        return np.interp(arc_lengths, self._arc_lengths, self.vertices)

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        return self._find_nearest_chords(points)[1]

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        starts, normals = self._find_nearest_chords(points)
        return dot(points - starts, normals)

    def compute_jacobian(self, points: np.ndarray) -> np.ndarray:
        normals = self.compute_normals(points)
        rotation_column = dot(1j * (points - self.position), normals) / self.length
        return np.column_stack([normals.real, normals.imag, rotation_column])

    def apply_step(self, step: np.ndarray) -> "Curve":
        rotation = np.exp(1j * step[2] / self.length)
        return self.apply_pose(Pose(rotation, self.position * (1 - rotation) + complex(*step[:2])))

    def apply_pose(self, pose: Pose) -> "Curve":
        return Curve(self.vertices * pose.rotation + pose.translation, self.sharp_ends)

    def trim_ends(self, margin: float) -> "Curve":
        if self.is_closed or not self.sharp_ends:
            return self
        trim = min(margin, _MAX_TRIM_FRACTION * self.length)
        arc_lengths = np.unique(self._arc_lengths.clip(trim, self.length - trim))
        return Curve(np.interp(arc_lengths, self._arc_lengths, self.vertices))


@dataclasses.dataclass(frozen=True)
class Corner:
    """The intersection of two straight edges, extended if the corner is rounded.

    The parameters are those of `first`, then those of `second`.
    """

    first: Line
    second: Line
    curvature: ClassVar[float] = 0.0
    is_closed: ClassVar[bool] = False

    @property
    def position(self) -> complex:
        """The intersection."""
        direction = self.first.end - self.first.start
        offset = self.first.start - self.second.start
        normal = self.second.normal
        return complex(self.first.start - direction * dot(offset, normal) / dot(direction, normal))

    @property
    def length(self) -> float:
        return self.first.length + self.second.length

    def _is_nearer_to_first(self, points: np.ndarray) -> np.ndarray:
        first_distances = np.abs(self.first.compute_signed_distances(points))
        return first_distances < np.abs(self.second.compute_signed_distances(points))

    def sample_points(self, count: int) -> np.ndarray:
        first_count = count // 2
        return np.hstack(
            [self.first.sample_points(first_count), self.second.sample_points(count - first_count)]
        )

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        return np.where(self._is_nearer_to_first(points), self.first.normal, self.second.normal)

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        return np.where(
            self._is_nearer_to_first(points),
            self.first.compute_signed_distances(points),
            self.second.compute_signed_distances(points),
        )

    def compute_jacobian(self, points: np.ndarray) -> np.ndarray:
        first_mask = self._is_nearer_to_first(points)[..., None]
        first_columns = self.first.compute_jacobian(points) * first_mask
        second_columns = self.second.compute_jacobian(points) * ~first_mask
        return np.concatenate([first_columns, second_columns], axis=-1)

    def apply_step(self, step: np.ndarray) -> "Corner":
        return Corner(self.first.apply_step(step[:2]), self.second.apply_step(step[2:]))

    def apply_pose(self, pose: Pose) -> "Corner":
        return Corner(self.first.apply_pose(pose), self.second.apply_pose(pose))

    def trim_ends(self, margin: float) -> "Corner":
        return self


@dataclasses.dataclass(frozen=True)
class Point:
    """A point on an edge, averaged over `length` of that edge.

    The parameters are the normal and tangential displacements; the edge constrains only the first.
    """

    position: complex
    normal: complex
    length: float
    curvature: ClassVar[float] = 0.0
    is_closed: ClassVar[bool] = False

    def sample_points(self, count: int) -> np.ndarray:
        return self.position + 1j * self.normal * self.length * (_compute_bin_centres(count) - 0.5)

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        return np.full(points.shape, self.normal)

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        return dot(points - self.position, self.normal)

    def compute_jacobian(self, points: np.ndarray) -> np.ndarray:
        return np.full((*points.shape, 2), [1.0, 0.0])

    def apply_step(self, step: np.ndarray) -> "Point":
        return dataclasses.replace(self, position=self.position + self.normal * complex(*step))

    def apply_pose(self, pose: Pose) -> "Point":
        return Point(pose(self.position), self.normal * pose.rotation, self.length)

    def trim_ends(self, margin: float) -> "Point":
        return self


type Shape = Circle | Line | Curve | Corner | Point
