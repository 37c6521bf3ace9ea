"""A batch of poses gives the results of each shape alone."""

import numpy as np
import pytest

from planar_jax.geometry.shape_batches import ShapeBatch
from planar_jax.geometry.shapes import Circle, Corner, Curve, Line, Point, Pose

SHAPES = [
    Circle(1 + 2j, 6, dark_inside=False, start_deg=20, span_deg=100),
    Line(0j, 5 + 1j),
    Corner(Line(0j, 4 + 0j), Line(5 + 1j, 5 + 6j)),
    Point(2 + 1j, 1j, 3),
    Curve(np.array([0, 2 + 1j, 5 + 1j])),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: type(shape).__name__)
def test_batch_matches_separate_shapes(shape):
    shapes = [shape.apply_pose(Pose(np.exp(1j * angle), 7 * angle)) for angle in (0, 1, 4)]
    batch = ShapeBatch(shapes)
    points = batch.sample_points(7)
    np.testing.assert_allclose(points, [posed.sample_points(7) for posed in shapes])
    points += 0.1 + 0.2j
    for batch_method, method in [
        (batch.compute_normals, type(shape).compute_normals),
        (batch.compute_signed_distances, type(shape).compute_signed_distances),
        (batch.compute_jacobians, type(shape).compute_jacobian),
    ]:
        expected = list(map(method, shapes, points))
        np.testing.assert_allclose(batch_method(points), expected, atol=1e-12)
