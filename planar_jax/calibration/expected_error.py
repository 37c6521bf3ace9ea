"""The typical uncertainty of distances measured with one camera's map."""

import numpy as np

from planar_jax.calibration.distances import Calibration
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy
from planar_jax.plane_map import PlaneMap

_PAIR_COUNT = 400


def estimate_distance_sigmas(
    camera: PlaneMap, scale_sigma: float, quantile: float = 0.5
) -> list[tuple[float, float]]:
    """Returns (length, sigma) in mm for a long and a short distance.

    Each sigma is that `quantile` over the positions in the valid region.
    """
    start_pixels = camera.sample_pixels(_PAIR_COUNT, np.random.default_rng(0))
    starts_mm = convert_to_complex(camera.unproject_pixels(start_pixels))
    offsets_mm = np.roll(starts_mm, 1) - starts_mm
    long_mm = float(f"{np.quantile(np.abs(offsets_mm), 0.7):.1g}")  # one significant digit
    calibration = Calibration((camera,), scale_sigma, "", {})
    estimates = []
    for length_mm in (long_mm, long_mm / 10):
        ends_mm = starts_mm + length_mm * np.sign(offsets_mm)
        end_pixels = camera.project_points(convert_to_xy(ends_mm))
        sigmas_mm = calibration.distance(start_pixels, end_pixels).sigma_mm
        estimates.append((length_mm, float(np.nanquantile(sigmas_mm, quantile))))
    return estimates
