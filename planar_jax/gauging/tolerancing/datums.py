"""Datum reference frames, by the default association of ISO 5459 or ASME Y14.5-2018.

A datum is the ideal shape that contacts its feature from outside the material: the line of least
maximum distance (ISO) or least squares (ASME), the largest inscribed or smallest circumscribed
circle, or the centre line of two parallel lines. It keeps its nominal orientation to the datums
before it, and constrains only the degrees of freedom that they leave.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from planar_jax.gauging.tolerancing.deviations import Edge, LocalFrame, stack_deviations
from planar_jax.gauging.tolerancing.measurements import are_parallel
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.minimax import solve_constrained_least_squares, solve_minimax
from planar_jax.geometry.shapes import Circle, Line, Shape

_ROTATION = np.array([[0.0, 0.0, 1.0]])
_MIN_SINGULAR_VALUE = 0.05  # a weaker constraint would amplify errors over 20 times


class DatumReferenceFrame(NamedTuple):
    """The result of aligning nominal geometry with the datums.

    Attributes:
        motion: [3, column] of the nominal geometry.
        free_motions: [3, freedom] orthonormal basis of the motions that are still unconstrained.
    """

    motion: np.ndarray
    free_motions: np.ndarray

    @classmethod
    def create_unconstrained(cls, column_count: int) -> "DatumReferenceFrame":
        return cls(np.zeros((3, column_count)), np.eye(3))

    @property
    def can_rotate(self) -> bool:
        return bool(np.linalg.norm(self.free_motions[2]) > 1e-6)

    def constrain(self, jacobian: np.ndarray, target: np.ndarray) -> "DatumReferenceFrame":
        """Returns the frame whose free motions best match the [3, column] motion `target`.

        `jacobian` [constraint, 3] selects the components of the motion that must match.
        """
        left, singular_values, right = np.linalg.svd(jacobian @ self.free_motions)
        rank = int((singular_values > _MIN_SINGULAR_VALUE).sum())
        inverse = right[:rank].T / singular_values[:rank] @ left[:, :rank].T
        step = self.free_motions @ inverse @ jacobian @ (target - self.motion)
        return DatumReferenceFrame(self.motion + step, self.free_motions @ right[rank:].T)


def is_width(shapes: Sequence[Shape]) -> bool:
    """Returns whether `shapes` are two parallel lines that are opposite each other."""
    match shapes:
        case [Line() as first, Line() as second]:
            offset = abs(dot(first.position - second.position, 1j * first.normal))
            is_overlapping = offset < (first.length + second.length) / 2
            is_opposed = dot(first.normal, second.normal) < 0
            return bool(are_parallel(first, second) and is_opposed and is_overlapping)
    return False


def is_datum_feature(shapes: Sequence[Shape]) -> bool:
    """Returns whether `shapes` are one line, one complete circle, or a width."""
    match shapes:
        case [Line()] | [Circle(is_closed=True)]:
            return True
    return is_width(shapes)


def _list_constraints(shapes: Sequence[Shape], frame: LocalFrame) -> list[np.ndarray]:
    """Returns the [constraint, 3] components of motion that a datum fixes, by precedence."""
    first = shapes[0]
    centre = complex(np.mean([shape.position for shape in shapes]))
    if not isinstance(first, Line):
        return [frame.compute_jacobian(centre, np.array([1, 1j]))]
    location = frame.compute_jacobian(centre, np.array([first.normal]))
    # After a bore, a keyway sets the rotation by where it is, and a flat by its direction.
    return [location, _ROTATION] if len(shapes) == 2 else [_ROTATION, location]


def count_free_motions(datums: Sequence[Sequence[Shape]], frame: LocalFrame) -> list[int]:
    """Returns the number of degrees of freedom before the first datum and after each."""
    reference = DatumReferenceFrame.create_unconstrained(1)
    counts = [3]
    for shapes in datums:
        for jacobian in _list_constraints(shapes, frame):
            reference = reference.constrain(jacobian, reference.motion)
        counts.append(reference.free_motions.shape[1])
    return counts


def associate_feature(
    edges: Sequence[Edge], frame: LocalFrame, reference: DatumReferenceFrame, is_asme: bool
) -> np.ndarray:
    """Returns the [3, column] motion that centres a nominal feature on its contacting shape.

    The shape has the orientation of `reference`, unless that can still rotate.
    """
    deviations = stack_deviations([edge.compute_deviations(frame) for edge in edges])
    values, jacobian = deviations.apply_motion(reference.motion)
    nominal = edges[0].nominal
    constraints = np.vstack(_list_constraints([edge.nominal for edge in edges], frame))
    if isinstance(nominal, Line):
        # The motions that shift and tilt the feature, without sliding it along itself.
        slide = frame.compute_jacobian(nominal.position, np.array([1j * nominal.normal]))
        basis = scipy.linalg.null_space(
            slide if reference.can_rotate else np.vstack([slide, _ROTATION])
        )
    else:
        basis = np.linalg.pinv(constraints)
    jacobian = jacobian @ basis
    if not (isinstance(nominal, Line) and len(edges) == 1):
        return reference.motion + basis @ solve_minimax(values, jacobian, frame.radius)[1]
    if is_asme:
        return reference.motion + basis @ solve_constrained_least_squares(values, jacobian)
    half_width, step = solve_minimax(
        np.vstack([values, -values]), np.vstack([jacobian, -jacobian]), frame.radius
    )
    outward = edges[0].material_sign * nominal.normal
    return reference.motion + basis @ step + np.outer([outward.real, outward.imag, 0], half_width)


def establish_frame(
    datums: Sequence[Sequence[Edge]], frame: LocalFrame, column_count: int, is_asme: bool
) -> DatumReferenceFrame:
    """Returns the frame of `datums`, which are in their order of precedence."""
    reference = DatumReferenceFrame.create_unconstrained(column_count)
    for edges in datums:
        target = associate_feature(edges, frame, reference, is_asme)
        for jacobian in _list_constraints([edge.nominal for edge in edges], frame):
            reference = reference.constrain(jacobian, target)
    return reference
