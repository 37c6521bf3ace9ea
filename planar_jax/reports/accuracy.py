"""Describes a calibration's expected errors, and the tolerances that it is good enough for."""

import math
from typing import NamedTuple

import numpy as np

from metrology_core.measurement import verdicts
from planar_jax.calibration.distances import Calibration
from planar_jax.calibration.expected_error import estimate_distance_sigmas
from planar_jax.plane_map import PlaneMap

# The 4:1 test uncertainty ratio of ANSI/NCSL Z540.3: two sigmas are a quarter of the tolerance.
_TOLERANCE_SIGMAS = 4 * verdicts.GUARD_SIGMAS
_AREA_QUANTILE = 0.95
_ASSUMED_BLUR_PX = 1.0


class Rating(NamedTuple):
    """Whether a calibration is good enough."""

    verdict: str  # empty without a required tolerance
    headline: str
    text: str


def _format_mm(length_mm: float) -> str:
    return f"{np.format_float_positional(length_mm, 2, fractional=False, trim='-')} mm"


def _format_distance_errors(camera: PlaneMap, scale_sigma: float) -> str:
    errors = " and ".join(
        f"{_format_mm(sigma_mm)} over {length_mm:g} mm"
        for length_mm, sigma_mm in estimate_distance_sigmas(camera, scale_sigma)
    )
    region = f"{camera.name}'s image" if camera.name else "the image"
    if not camera.valid_region_mask.all():
        region = f"the {camera.valid_region_mask.mean():.0%} of {region} that is calibrated"
    return f"{errors}, in {region}"


def describe_scale(calibration: Calibration) -> str:
    """Returns the scale's relative standard deviation, and where that value comes from."""
    origin = {
        True: "from the stated uncertainty of the pitch",
        False: "assumed by default, as for an office printer",
        None: "from a calibration that does not record whether that is a default",
    }[calibration.is_scale_sigma_specified]
    if calibration.edge_bias.blur_px:
        origin = "measured on master parts"
    return f"± {100 * calibration.scale_sigma:.2g}%, {origin}"


def _estimate_edge_sigma_mm(calibration: Calibration, camera: PlaneMap) -> float:
    """Returns what its two edges add to a size; without masters, at `_ASSUMED_BLUR_PX`."""
    bias = calibration.edge_bias
    sigma_px = bias.residual_sigma_px if bias.blur_px else bias.blur_fraction * _ASSUMED_BLUR_PX
    return 2 * camera.pixel_size_mm * sigma_px


def _compute_min_tolerance_mm(sigma_mm: float) -> float:
    """Returns the tolerance, either way, that `sigma_mm` allows, rounded up to two digits."""
    tolerance_mm = max(_TOLERANCE_SIGMAS * sigma_mm, 1e-6)
    step_mm = 10.0 ** (math.floor(math.log10(tolerance_mm)) - 1)
    return round(math.ceil(tolerance_mm / step_mm) * step_mm, 9)


def rate_calibration(calibration: Calibration, tolerance_mm: float | None = None) -> Rating:
    """Rates the worst camera on part sizes, against `tolerance_mm` either way if there is one."""
    if type(calibration) is not Calibration:
        headline = "Not rated for any tolerance: the network's errors are far above the map's."
        return Rating(verdicts.CANNOT_TELL, headline, "To gauge parts, leave out --model=mlp.")
    candidates = []
    for camera in calibration.cameras:
        length_mm, sigma_mm = max(
            estimate_distance_sigmas(camera, calibration.scale_sigma, _AREA_QUANTILE),
            key=lambda estimate: estimate[1],
        )
        size_sigma_mm = math.hypot(sigma_mm, _estimate_edge_sigma_mm(calibration, camera))
        candidates.append((size_sigma_mm, sigma_mm, length_mm))
    size_sigma_mm, sigma_mm, length_mm = max(candidates)
    min_tolerance_mm = _compute_min_tolerance_mm(size_sigma_mm)
    scope = f"±{min_tolerance_mm:g} mm or wider, on sizes up to {length_mm:g} mm."
    if tolerance_mm is None:
        verdict, headline = "", f"Good enough for tolerances of {scope}"
    elif tolerance_mm >= min_tolerance_mm:
        verdict, headline = verdicts.PASS, f"Good enough for ±{tolerance_mm:g} mm: it suits {scope}"
    else:
        verdict = verdicts.FAIL
        headline = f"Not good enough for ±{tolerance_mm:g} mm: it suits only {scope}"
    text = (
        f"Distances between centres, which edge errors leave alone, can be held to "
        f"±{_compute_min_tolerance_mm(sigma_mm):g} mm. Each figure is {_TOLERANCE_SIGMAS:g} "
        f"standard deviations, the 4:1 rule, in {_AREA_QUANTILE:.0%} of the calibrated area. "
        f"The scale is known to {describe_scale(calibration)}."
    )
    if not calibration.edge_bias.blur_px:
        text += f" A blur of {_ASSUMED_BLUR_PX:g} px is assumed for the parts' edges."
    return Rating(verdict, headline, text)


def format_expected_errors(calibration: Calibration) -> str:
    """Returns a paragraph on the expected errors of distances and of part sizes."""
    distance_errors = "; ".join(
        _format_distance_errors(camera, calibration.scale_sigma) for camera in calibration.cameras
    )
    prefix = f"Expect errors of about {distance_errors}. That is one standard deviation"
    if type(calibration) is not Calibration:  # importing the subclass would import Flax
        return f"{prefix} of the metric map; the network's errors are far larger."
    edge_sigma_mm = _estimate_edge_sigma_mm(calibration, calibration.cameras[0])
    if calibration.edge_bias.blur_px:
        edge_error = f"{_format_mm(edge_sigma_mm)}, as the masters showed"
    else:
        edge_error = f"{_format_mm(edge_sigma_mm / _ASSUMED_BLUR_PX)} for each pixel of their blur"
    return f"{prefix}, between exact pixels. To a part's size, its edges add about {edge_error}."
