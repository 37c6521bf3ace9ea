"""Measured edge points as deviations from their nominal shapes, linear in a small rigid motion.

A quantity with a `column` axis has its value in column 0, and its error components in the others.
Every operation on it is linear, so the errors propagate with the value.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.shapes import Line, Pose, Shape


class Deviations(NamedTuple):
    """Distances from nominal geometry, which a motion changes by `-jacobian @ motion`.

    Attributes:
        values: [row, column].
        jacobian: [row, 3], for a motion of the nominal geometry as `LocalFrame` defines it.
    """

    values: np.ndarray
    jacobian: np.ndarray

    def scale(self, factor: float) -> "Deviations":
        return Deviations(factor * self.values, factor * self.jacobian)

    def apply_motion(self, motion: np.ndarray) -> "Deviations":
        """Returns the deviations after the [3, column] `motion`."""
        return Deviations(self.values - self.jacobian @ motion, self.jacobian)


def stack_deviations(groups: Sequence[Deviations]) -> Deviations:
    return Deviations(*map(np.vstack, zip(*groups, strict=True)))


def add_opposites(deviations: Deviations) -> Deviations:
    """Returns rows whose maximum is the largest absolute value of `deviations`."""
    return stack_deviations([deviations, deviations.scale(-1)])


class LocalFrame(NamedTuple):
    """The parametrisation of small motions of the nominal geometry.

    A motion is the x and y of a translation, and a rotation about `origin` as the arc length at
    `radius`, so that all three are comparable lengths.
    """

    origin: complex
    radius: float

    @classmethod
    def enclose_shapes(cls, shapes: Sequence[Shape]) -> "LocalFrame":
        points = np.concatenate([shape.sample_points(16) for shape in shapes])
        return cls(complex(points.mean()), float(np.abs(points - points.mean()).max()))

    def compute_jacobian(self, points: np.ndarray | complex, directions: np.ndarray) -> np.ndarray:
        """Returns [point, 3] derivatives of `points` along `directions`."""
        rotation_column = dot(1j * (points - self.origin), directions) / self.radius
        return np.column_stack([directions.real, directions.imag, rotation_column])

    def update_pose(self, pose: Pose, motion: np.ndarray) -> Pose:
        """Returns `pose` for nominal geometry that has moved by the [3] `motion`."""
        rotation = complex(np.exp(1j * motion[2] / self.radius))
        translation = self.origin * (1 - rotation) + complex(*motion[:2])
        return Pose(pose.rotation * rotation, pose(translation))


class Edge(NamedTuple):
    """One shape's measured edge, in the plan's coordinates.

    Attributes:
        nominal: The plan's shape.
        points: [point] complex.
        errors: [point, column - 1] components along the normal.
        material_sign: +1 if the shape's normals point out of the material, else -1.
    """

    nominal: Shape
    points: np.ndarray
    errors: np.ndarray
    material_sign: int

    def compute_deviations(self, frame: LocalFrame) -> Deviations:
        """Returns each point's distance from the nominal shape, positive for excess material."""
        distances = self.nominal.compute_signed_distances(self.points)
        jacobian = frame.compute_jacobian(self.points, self.nominal.compute_normals(self.points))
        values = np.column_stack([distances, self.errors])
        return Deviations(values, jacobian).scale(self.material_sign)


def _extrapolate_ends(edge: Edge, direction: complex) -> Edge:
    """Returns a straight `edge` continued along `direction` to the ends of its nominal line.

    The points stop short of the corners, and would otherwise understate a taper.
    """
    line = edge.nominal
    assert isinstance(line, Line)
    shortfalls = np.array([line.start, line.end]) - edge.points[[0, -1]]
    start, end = edge.points[[0, -1]] + direction * dot(shortfalls, direction)
    return edge._replace(
        points=np.concatenate([[start], edge.points, [end]]),
        errors=np.pad(edge.errors, [(1, 1), (0, 0)], "edge"),
    )


def build_edges(
    fits: Mapping[str, ShapeFit], shapes: Mapping[str, Shape], pose: Pose, is_dark: bool
) -> dict[str, Edge]:
    """Returns the edges of `fits` with common error columns; `pose` maps the plan to the part."""
    inverse = pose.compute_inverse()
    edges = {}
    for index, (name, fit) in enumerate(fits.items()):
        assert fit.edge
        points, correlated_errors = fit.edge.points, fit.edge.correlated_errors
        # Each shape's independent errors get their own three columns.
        factor = np.linalg.qr(fit.independent_errors.T, mode="r").T
        independent_errors = np.zeros((len(points), len(fits), 3))
        jacobian = fit.shape.compute_jacobian(points)
        independent_errors[:, index, : factor.shape[1]] = jacobian @ factor
        errors = np.hstack([correlated_errors, independent_errors.reshape(len(points), -1)])
        points = points * inverse.rotation + inverse.translation
        nominal = shapes[name]
        edges[name] = Edge(nominal, points, errors, 1 if is_dark else -1)
        if isinstance(nominal, Line) and isinstance(fit.shape, Line) and nominal.sharp_ends:
            edges[name] = _extrapolate_ends(edges[name], 1j * fit.shape.normal * inverse.rotation)
    return edges
