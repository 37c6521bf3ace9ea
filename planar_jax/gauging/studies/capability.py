"""Process capability and performance indices: Cp, Cpk, Pp and Ppk."""

import math
from typing import NamedTuple

import numpy as np


class Capability(NamedTuple):
    """The statistics of a run of parts. An index is NaN if a limit that it needs is missing."""

    mean: float
    sigma: float  # overall
    cp: float
    cpk: float
    pp: float
    ppk: float


def _compute_index(margin: float, sigma: float) -> float:
    return margin / (3 * sigma) if sigma and math.isfinite(margin) else math.nan


def compute_capability(values: np.ndarray, lower: float, upper: float) -> Capability:
    """Returns the capability of [part] values, in production order, between two limits.

    Cp and Cpk estimate sigma from the mean moving range; Pp and Ppk use the overall sigma.
    """
    if len(values) < 2:
        return Capability(float(values.mean()) if len(values) else math.nan, *[math.nan] * 5)
    mean = float(values.mean())
    overall_sigma = float(values.std(ddof=1))
    within_sigma = float(np.abs(np.diff(values)).mean()) * math.sqrt(math.pi) / 2
    half_tolerance = (upper - lower) / 2
    nearest_margin = min(upper - mean, mean - lower)
    return Capability(
        mean,
        overall_sigma,
        cp=_compute_index(half_tolerance, within_sigma),
        cpk=_compute_index(nearest_margin, within_sigma),
        pp=_compute_index(half_tolerance, overall_sigma),
        ppk=_compute_index(nearest_margin, overall_sigma),
    )
