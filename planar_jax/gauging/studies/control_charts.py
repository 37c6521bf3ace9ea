"""The range and mean control charts of a gauge study."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special

from planar_jax.gauging.studies import Study


class ControlChart(NamedTuple):
    """Subgroup statistics, with control limits at `centre` plus and minus `half_width`."""

    values: np.ndarray  # [part, operator]
    centre: float
    half_width: float


def compute_range_constants(sample_size: int) -> tuple[float, float]:
    """Returns d2 and d3: the mean and sigma of the range of `sample_size` standard normals."""
    x, step = np.linspace(-7, 7, 701, retstep=True)
    upper_cdf = scipy.special.ndtr(x)
    lower_cdf = upper_cdf[:, None]
    # [lower, upper]: the probability that the sample extends beyond both bounds.
    probabilities = np.triu(
        1
        - upper_cdf**sample_size
        - (1 - lower_cdf) ** sample_size
        + np.abs(upper_cdf - lower_cdf) ** sample_size
    )
    mean = probabilities.trace() * step
    mean_square = (2 * probabilities.sum() - probabilities.trace()) * step**2
    return float(mean), math.sqrt(mean_square - mean**2)


def compute_control_charts(study: Study) -> tuple[ControlChart, ControlChart]:
    """Returns the range chart and the mean chart, over each operator's trials of each part."""
    trial_count = study.values.shape[2]
    ranges = np.ptp(study.values, axis=2)
    means = study.values.mean(axis=2)
    mean_range = ranges.mean()
    d2, d3 = compute_range_constants(trial_count)
    return (
        ControlChart(ranges, mean_range, 3 * d3 / d2 * mean_range),
        ControlChart(means, means.mean(), 3 * mean_range / d2 / math.sqrt(trial_count)),
    )
