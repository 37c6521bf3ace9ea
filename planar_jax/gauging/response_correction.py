"""Compares a photo's exposure and gamma with the calibration's, and corrects or rejects it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metrology_core.measurement.verdicts import GUARD_SIGMAS
from planar_jax.calibration.distances import EdgeBias
from planar_jax.calibration.master_response import MasterResponse
from planar_jax.edge_response import MAX_GAIN, EdgeResponse

ERRORS_BY_STATUS = {
    "overexposed": (
        "the photo is overexposed, or exposed unlike the masters, which shifts every edge",
        "Reduce the exposure until the background is below white, or use that of the masters",
    ),
    "gamma_changed": (
        "the edges show another gamma than the calibration's, which shifts every edge",
        "Use the camera settings of the calibration, or calibrate again",
    ),
}
# Fractions of the blur.
_UNCORRECTED_CLIPPING_SIGMA = 1.2  # at twice the correct exposure; clipping also hides some blur
_MIN_SIGNIFICANT_SHIFT = 0.15
_SIGMA_PER_LOG_DARK_RATIO = 0.4

_RELATIVE_CORRECTION_SIGMA = 0.6
_MIN_CORRECTION_SIGMA_PX = 0.1
_OVEREXPOSED_SIGMA_PX = 1.0
_MIN_SIMILAR_GAIN = 1.2  # the estimate of a gain beyond `MAX_GAIN` may be as low as this
_MAX_LOG_DARK_RATIO = math.log(1.5)
_DARK_LEVEL_OFFSET = 0.01  # keeps the ratio of two nearly black levels finite
_MIN_GAMMA_DARK_LEVEL = 0.08  # gamma 2.2 lifts 0.4% of glare to this level


class ResponseCorrection(NamedTuple):
    """The shifts of one photo's edges, towards the bright side, that the masters did not have.

    Attributes:
        status: `ok`, or a key of `ERRORS_BY_STATUS`.
        shift_px, sigma_px: The shift of every edge, and its standard deviation.
        clipping_shift_px, clipping_sigma_px: The further shift of a clipped edge, likewise.
        clipping_blur_fraction: If that shift is unknown, its sigma as a fraction of the blur.
    """

    status: str = "ok"
    shift_px: float = 0.0
    sigma_px: float = 0.0
    clipping_shift_px: float = 0.0
    clipping_sigma_px: float = 0.0
    clipping_blur_fraction: float = 0.0


def summarise_responses(responses: Sequence[EdgeResponse | None]) -> MasterResponse | None:
    """Returns the medians of the masters' `responses`, or None if none is reliable."""
    usable = [response for response in responses if response and response.is_reliable]
    if not usable:
        return None
    names = ("dark_level", "gain", "clipping_shift_px", "clipped_fraction")
    medians = {name: float(np.median([getattr(item, name) for item in usable])) for name in names}
    asymmetries = [item.symmetry.asymmetry for item in usable if item.symmetry]
    asymmetry = float(np.median(asymmetries)) if asymmetries else None
    return MasterResponse(**medians, asymmetry=asymmetry)


def _get_reference(bias: EdgeBias) -> MasterResponse | None:
    """Returns the response under which `bias` holds, or None if it is unknown."""
    if bias.master_response:
        return bias.master_response
    # Masters that needed no offset were neither clipped nor gamma-encoded.
    is_linear = abs(bias.offset_px) <= _MIN_SIGNIFICANT_SHIFT * bias.blur_px
    return MasterResponse() if is_linear else None


def compute_response_correction(
    response: EdgeResponse | None, bias: EdgeBias
) -> ResponseCorrection:
    """Returns the correction of a photo with `response`, for a calibration with `bias`."""
    reference = _get_reference(bias)
    if not (response and reference and response.is_reliable):
        is_overexposed = response and response.gain >= MAX_GAIN and not bias.blur_px
        return ResponseCorrection(
            clipping_sigma_px=_OVEREXPOSED_SIGMA_PX if is_overexposed else 0.0,
            clipping_blur_fraction=_UNCORRECTED_CLIPPING_SIGMA,
        )
    blur_px = response.blur_px

    # Exposure and gamma both lift the dark side, which shows them where the profile cannot.
    log_dark_ratio = math.log(
        (response.dark_level + _DARK_LEVEL_OFFSET) / (reference.dark_level + _DARK_LEVEL_OFFSET)
    )
    if bias.master_response:
        log_dark_ratio = abs(log_dark_ratio)
    elif response.symmetry:
        log_dark_ratio = 0.0
    dark_excess = max(log_dark_ratio - _MAX_LOG_DARK_RATIO, 0.0)
    lower_gain, upper_gain = sorted([response.gain, reference.gain])
    if upper_gain >= MAX_GAIN and (lower_gain < _MIN_SIMILAR_GAIN or dark_excess):
        return ResponseCorrection("overexposed")

    gamma_shift_px = 0.0
    # Without masters, the calibration's sigma already allows for the gamma that its board showed.
    allowed_px = 0.0 if bias.blur_px else bias.blur_fraction * blur_px
    if response.symmetry and reference.asymmetry is not None:
        gamma_shift_px, min_shift_px = response.symmetry.estimate_shift_px(reference.asymmetry)
        is_gamma_plausible = max(response.dark_level, reference.dark_level) > _MIN_GAMMA_DARK_LEVEL
        max_shift_px = max(GUARD_SIGMAS * allowed_px, _MIN_SIGNIFICANT_SHIFT * blur_px)
        if min_shift_px > max_shift_px and is_gamma_plausible:
            return ResponseCorrection("gamma_changed")
    sigma_px = max(
        gamma_shift_px,
        _SIGMA_PER_LOG_DARK_RATIO * dark_excess * blur_px,
    )
    unallowed_sigma_px = math.sqrt(max(sigma_px**2 - allowed_px**2, 0))

    change_px = abs(response.clipping_shift_px - reference.clipping_shift_px)
    is_like_masters = reference.clipped_fraction and change_px < _MIN_SIGNIFICANT_SHIFT * blur_px
    # The masters' median is less noisy than one photo's estimate.
    clipping_shift_px = (reference if is_like_masters else response).clipping_shift_px
    min_sigma_px = 0.0 if is_like_masters else _MIN_CORRECTION_SIGMA_PX
    master_shift_px = reference.clipping_shift_px * reference.clipped_fraction
    # An edge that is clipped in the masters and not here is as uncertain as the converse.
    removed_px = master_shift_px * (1 - response.clipped_fraction)
    return ResponseCorrection(
        shift_px=-master_shift_px,
        sigma_px=math.hypot(unallowed_sigma_px, _RELATIVE_CORRECTION_SIGMA * removed_px),
        clipping_shift_px=clipping_shift_px,
        clipping_sigma_px=math.hypot(_RELATIVE_CORRECTION_SIGMA * change_px, min_sigma_px),
    )
