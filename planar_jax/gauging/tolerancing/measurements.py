"""The quantities that can be measured on one or two fitted shapes, with their uncertainty.

A new quantity is an entry in `MEASUREMENTS`; its uncertainty follows by numerical differentiation.
The formulas run many times a part, so they avoid NumPy, which is slow on scalars.
"""

import cmath
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.geometry.shapes import Circle, Corner, Line, Point, Shape

_MAX_SKEW_DEG = 10.0
_POINT_TYPES = (Circle, Corner, Point)


class Estimate(NamedTuple):
    """A measured value and its standard deviation; both are NaN unless `status` is `ok`."""

    value: float
    sigma: float
    status: str = "ok"


def _compute_distance(first: Shape, second: Shape) -> float:
    """Returns the distance between two positions, or from a position perpendicular to a line."""
    reference, target = (first, second) if isinstance(first, Line) else (second, first)
    offset = target.position - reference.position
    return abs((offset / reference.normal).real) if isinstance(reference, Line) else abs(offset)


def _compute_width(first: Line, second: Line) -> float:
    # Inverse-variance weights: a line's direction has a variance proportional to 1 / length**3.
    first_normal, second_normal = first.normal * first.length**3, second.normal * second.length**3
    is_opposed = (first_normal / second_normal).real < 0
    mean_normal = first_normal - second_normal if is_opposed else first_normal + second_normal
    return abs(((first.position - second.position) / mean_normal).real * abs(mean_normal))


def _compute_length(first: Circle, second: Circle) -> float:
    """Returns the overall length of a slot, given the arcs at its ends."""
    return abs(first.position - second.position) + (first.diameter + second.diameter) / 2


def _compute_angle_deg(first: Line, second: Line) -> float:
    return abs(math.degrees(cmath.phase(-first.normal / second.normal)))


def _compute_concentricity(first: Circle, second: Circle) -> float:
    return 2 * _compute_distance(first, second)


def are_parallel(first: Line, second: Line) -> bool:
    return abs(_compute_angle_deg(first, second) - 90) > 90 - _MAX_SKEW_DEG


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The definition of one measurable quantity.

    Attributes:
        shape_description: The required shapes, for error messages.
        shape_types: The allowed types of each shape; the shapes may come in either order.
        compute: Returns the value, given the shapes; None if the value is the shape's form error.
        ideal_is_zero: Whether a tolerance alone is an upper limit.
        precondition: Returns whether shapes of the allowed types are suitable, if not all are.
    """

    shape_description: str
    shape_types: tuple[tuple[type, ...], ...]
    compute: Callable[..., float] | None = None
    ideal_is_zero: bool = False
    precondition: Callable[..., bool] | None = None

    def accepts_shapes(self, shapes: Sequence[Shape]) -> bool:
        if len(shapes) != len(self.shape_types):
            return False
        has_types = any(
            all(map(isinstance, ordering, self.shape_types)) for ordering in (shapes, shapes[::-1])
        )
        return has_types and (self.precondition is None or self.precondition(*shapes))


MEASUREMENTS = {
    "diameter": Measurement("one circle", ((Circle,),), lambda circle: circle.diameter),
    "radius": Measurement("one circle", ((Circle,),), lambda circle: circle.diameter / 2),
    "roundness": Measurement("one circle", ((Circle,),), ideal_is_zero=True),
    "straightness": Measurement("one line", ((Line,),), ideal_is_zero=True),
    "distance": Measurement(
        "two shapes, at most one a line", (_POINT_TYPES, (*_POINT_TYPES, Line)), _compute_distance
    ),
    "width": Measurement(
        "two parallel lines", ((Line,), (Line,)), _compute_width, precondition=are_parallel
    ),
    "length": Measurement("two arcs or circles", ((Circle,), (Circle,)), _compute_length),
    "angle": Measurement("two lines", ((Line,), (Line,)), _compute_angle_deg),
    "concentricity": Measurement(
        "two circles", ((Circle,), (Circle,)), _compute_concentricity, ideal_is_zero=True
    ),
}


def compute_gradients(name: str, fits: Sequence[ShapeFit]) -> list[np.ndarray]:
    """Returns each fit's [parameter] gradient of measurement `name`, by forward differences."""
    compute = MEASUREMENTS[name].compute
    assert compute
    shapes = [fit.shape for fit in fits]
    value = compute(*shapes)
    gradients = []
    for index, fit in enumerate(fits):
        step_size = 1e-7 * fit.shape.length
        parameter_count = len(fit.correlated_errors)
        perturbed_shapes = list(shapes)
        gradient = []
        for parameter in range(parameter_count):
            step = np.zeros(parameter_count)
            step[parameter] = step_size
            perturbed_shapes[index] = fit.shape.apply_step(step)
            gradient.append((compute(*perturbed_shapes) - value) / step_size)
        gradients.append(np.array(gradient))
    return gradients


def compute_measurement(name: str, fits: Sequence[ShapeFit]) -> Estimate:
    """Returns the estimate of `MEASUREMENTS[name]`, for `fits` from one image."""
    for fit in fits:
        if fit.status != "ok":
            return Estimate(np.nan, np.nan, fit.status)
    compute = MEASUREMENTS[name].compute
    if compute is None:
        form_error, sigma = fits[0].form
        return Estimate(form_error, sigma, "edge_incomplete" if np.isnan(form_error) else "ok")
    pairs = list(zip(compute_gradients(name, fits), fits, strict=True))
    correlated_errors = sum(gradient @ fit.correlated_errors for gradient, fit in pairs)
    independent_errors = [gradient @ fit.independent_errors for gradient, fit in pairs]
    errors = np.concatenate([correlated_errors, *independent_errors], axis=None)
    return Estimate(compute(*(fit.shape for fit in fits)), math.sqrt(errors @ errors))
