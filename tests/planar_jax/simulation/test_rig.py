import numpy as np

from tests.planar_jax.rigs import CAMERA, sample_point_pairs


def test_unproject_inverts_project():
    points_mm, _, _ = sample_point_pairs(50, (90, 60))
    assert np.allclose(CAMERA.unproject(CAMERA.project(points_mm)), points_mm, atol=1e-6)
