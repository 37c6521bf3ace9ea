"""Evaluates one shape at many poses, with one NumPy call for each step of a method."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from planar_jax.geometry.shapes import Curve, Shape


def _stack_fields(values: Sequence[Any]) -> Any:
    """Returns a dataclass like each of `values`, whose numeric fields are [value, 1] arrays."""
    first = values[0]
    if isinstance(first, bool | np.bool_):
        return first
    if not dataclasses.is_dataclass(first):
        return np.array(values)[:, None]
    constructor: Any = type(first)
    names = [field.name for field in dataclasses.fields(first)]
    return constructor(*(_stack_fields([getattr(row, name) for row in values]) for name in names))


class ShapeBatch:
    """Shapes of one type and polarity. The methods are those of `Shape`, with a leading axis."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = shapes
        is_stackable = len(shapes) > 1 and not isinstance(shapes[0], Curve)
        self._stacked: Shape | None = _stack_fields(shapes) if is_stackable else None

    def _map_shapes(self, function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        """Returns the stacked results of `function` for each shape and its rows of `arrays`."""
        if self._stacked:
            return function(self._stacked, *arrays)
        return np.array(list(map(function, self.shapes, *arrays)))

    def sample_points(self, count: int) -> np.ndarray:
        return self._map_shapes(lambda shape: shape.sample_points(count))

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        return self._map_shapes(type(self.shapes[0]).compute_normals, points)

    def compute_signed_distances(self, points: np.ndarray) -> np.ndarray:
        return self._map_shapes(type(self.shapes[0]).compute_signed_distances, points)

    def compute_jacobians(self, points: np.ndarray) -> np.ndarray:
        return self._map_shapes(type(self.shapes[0]).compute_jacobian, points)

    def apply_steps(self, steps: np.ndarray) -> "ShapeBatch":
        pairs = zip(self.shapes, steps, strict=True)
        return ShapeBatch([shape.apply_step(step) for shape, step in pairs])
