"""Large arrays use polynomial tables and threads, and must give the results of small arrays."""

import dataclasses

import numpy as np
import pytest

from planar_jax.calibration.distances import Calibration
from planar_jax.plane_map import PlaneMap, make_grid

IMAGE_SIZE = (640, 480)


def build_camera(grid_shape):
    rng = np.random.default_rng(0)
    identity = PlaneMap.create_identity(IMAGE_SIZE)
    grid_px = make_grid(identity.low_px, identity.high_px, grid_shape)
    return dataclasses.replace(
        identity,
        grid_points_mm=rng.normal(0.1 * grid_px, 0.2),
        valid_region_mask=rng.random((9, 7)) < 0.8,
        covariance_factor_mm=rng.normal(0, 0.01, (5, 4, 2, 3)).astype(np.float32),
    )


@pytest.mark.parametrize("grid_shape", [(4, 4), (33, 25)])
def test_polynomial_table_matches_the_spline_inside_and_outside_the_grid(grid_shape):
    camera = build_camera(grid_shape)
    pixels = np.random.default_rng(1).uniform(-20, np.add(IMAGE_SIZE, 20), (5000, 2))
    pixels[:3] = camera.low_px, camera.high_px, (np.nan, 7)
    expected_mm = np.vstack([camera.unproject_pixels(part) for part in np.split(pixels, 5)])
    np.testing.assert_allclose(camera.unproject_pixels(pixels), expected_mm, rtol=0, atol=1e-9)


@pytest.mark.parametrize("with_sigma", [False, True])
def test_distances_do_not_depend_on_the_pair_count(with_sigma):
    calibration = Calibration((build_camera((33, 25)),), 1e-4, "", {})
    pixels = np.random.default_rng(2).uniform(-20, np.add(IMAGE_SIZE, 20), (2, 70_000, 2))
    pixels[0, ::700, 0] = np.nan
    pixels[1, ::350, 1] = np.inf
    pixels.setflags(write=False)
    measured = calibration.distance(*pixels, with_sigma=with_sigma)
    expected = calibration.distance(*pixels[:, ::50], with_sigma=with_sigma)
    assert {*expected.status} == {"ok", "missing_point", "outside_image", "outside_calibrated_area"}
    np.testing.assert_array_equal(measured.status[::50], expected.status)
    np.testing.assert_array_equal(np.isnan(measured.distance_mm), measured.status != "ok")
    np.testing.assert_allclose(measured.distance_mm[::50], expected.distance_mm, rtol=0, atol=1e-9)
    np.testing.assert_allclose(measured.sigma_mm[::50], expected.sigma_mm, rtol=1e-5)
