"""The uncertainty of a calibration from master parts."""

import numpy as np
import pytest
import scipy.special

from planar_jax.gauging.master_sizes import MasterSize
from planar_jax.gauging.masters import with_masters
from tests.planar_jax.rigs import build_exact_calibration


@pytest.mark.slow
def test_guard_band_from_three_masters_has_two_sigma_coverage():
    rng = np.random.default_rng(0)
    calibration = build_exact_calibration()
    pixel_size_mm = calibration.get_camera().pixel_size_mm
    coverages = []
    for sigma_px in 0.1 * np.sqrt(3 / rng.chisquare(3, 400)).clip(0, 3):
        diameters_mm = 20 + 2 * pixel_size_mm * rng.normal(0, sigma_px, 3)
        sizes = [
            MasterSize("", "outer", 20, diameter_mm, 2 * pixel_size_mm, 1)
            for diameter_mm in diameters_mm
        ]
        bias = with_masters(calibration, sizes)[0].edge_bias
        guard_px = 2 * np.linalg.norm([bias.residual_sigma_px, *bias.offset_covariance_factor_px])
        bounds_px = np.array([-1, 1]) * guard_px + bias.offset_px
        lower_probability, upper_probability = scipy.special.ndtr(bounds_px / sigma_px)
        coverages.append(upper_probability - lower_probability)
    assert 0.94 < np.mean(coverages) < 0.975


def test_guard_band_covers_masters_with_heavy_tailed_residuals():
    calibration = build_exact_calibration()
    pixel_size_mm = calibration.get_camera().pixel_size_mm
    errors_px = np.r_[np.tile([0.02, -0.02], 11), 1.2, -0.8]
    sizes = [
        MasterSize("", "inner", 20, 20 + error_px * pixel_size_mm, 2 * pixel_size_mm, 1)
        for error_px in errors_px
    ]
    diameter_sigma_px = 2 * with_masters(calibration, sizes)[0].edge_bias.residual_sigma_px
    assert 1.15 < 2 * diameter_sigma_px < 1.3
