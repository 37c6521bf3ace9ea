"""Classifies the calipers along shapes as smooth edge, spike, burr or dust.

Lengths are in the unit of the plane.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from planar_jax.gauging.extraction.calipers import MIN_NOISE_PX, estimate_row_sigmas

_SPIKE_LENGTH_PX = 8.0
_SPIKE_LENGTH_FRACTION = 0.025  # of the edge's length; applies if it exceeds _SPIKE_LENGTH_PX
_OUTLIER_SIGMAS = 3.5
_MIN_BURR_SLOPE = 0.02  # height over length


class EdgeTraces(NamedTuple):
    """The edges of one shape at several poses, as distances from their robust fits.

    Attributes:
        distances: [shape, caliper] positive outside the part; valid within `detected_mask`.
        detected_mask, background_mask: [shape, caliper] as in `EdgePoints`.
        is_closed: Whether the last caliper adjoins the first.
        spacings: [shape] the distance between adjacent calipers.
        pixel_sizes: [shape] across the edge.
        blur_px: Of the edges in the image.
    """

    distances: np.ndarray
    detected_mask: np.ndarray
    background_mask: np.ndarray
    is_closed: bool
    spacings: np.ndarray
    pixel_sizes: np.ndarray
    blur_px: float

    @property
    def boundary_mode(self) -> str:
        return "wrap" if self.is_closed else "reflect"

    def compute_blur_margin(self, row: int) -> int:
        """Returns the number of calipers by which blur widens a spike on each side."""
        return round(self.blur_px * self.pixel_sizes[row] / self.spacings[row] + 0.2)


class Spikes(NamedTuple):
    """The detail that a running median does not follow.

    Attributes:
        smooth_mask: [shape, caliper] the detected calipers that are not in a spike.
        heights: [shape, caliper] positive outside the part, and 0 in `smooth_mask`.
        noise_sigmas: [shape] of the smooth edge about the running median.
    """

    smooth_mask: np.ndarray
    heights: np.ndarray
    noise_sigmas: np.ndarray


def interpolate_gaps(values: np.ndarray, valid_mask: np.ndarray, is_closed: bool) -> np.ndarray:
    """Returns [caliper] `values`, linearly interpolated outside `valid_mask`."""
    if valid_mask.all():
        return values
    indices = np.arange(len(values))
    period = len(indices) if is_closed else None
    return np.interp(indices, indices[valid_mask], values[valid_mask], period=period)


def measure_longest_gap(valid_mask: np.ndarray, is_closed: bool) -> int:
    """Returns the length of the longest run of False in the [caliper] `valid_mask`."""
    indices = np.flatnonzero(valid_mask)
    count = len(valid_mask)
    if len(indices) in (0, count):
        return count - len(indices)
    bounds = np.r_[indices, indices[0] + count] if is_closed else np.r_[-1, indices, count]
    return int(np.diff(bounds).max()) - 1


@functools.lru_cache(256)
def _build_padded_indices(count: int, radius: int, is_closed: bool) -> np.ndarray:
    return np.pad(np.arange(count), radius, "wrap" if is_closed else "symmetric")


def _compute_running_medians(traces: EdgeTraces, radii: np.ndarray) -> np.ndarray:
    """Returns [shape, caliper] medians over the [shape] `radii`, in calipers."""
    values = traces.distances.copy()
    for row in np.flatnonzero(~traces.detected_mask.all(axis=1)):
        values[row] = interpolate_gaps(values[row], traces.detected_mask[row], traces.is_closed)
    for radius in set(radii.tolist()):
        row_mask = radii == radius
        indices = _build_padded_indices(values.shape[1], radius, traces.is_closed)
        padded = values[row_mask][:, indices]
        # SciPy's median filter is several times faster on a one-dimensional array.
        medians = scipy.ndimage.median_filter(padded.ravel(), 2 * radius + 1)
        values[row_mask] = medians.reshape(padded.shape)[:, radius:-radius]
    return values


def find_spikes(traces: EdgeTraces) -> Spikes:
    """Returns the detail that is shorter than 8 px, or than 2.5% of the edge."""
    detected_mask, pixel_sizes = traces.detected_mask, traces.pixel_sizes
    count = detected_mask.shape[1]
    spike_counts = np.minimum(_SPIKE_LENGTH_PX * pixel_sizes / traces.spacings, 0.1 * count)
    spike_counts = np.ceil(np.maximum(spike_counts, _SPIKE_LENGTH_FRACTION * count)).astype(int)
    # A running median follows the part's form, but no detail shorter than half its window.
    heights = traces.distances - _compute_running_medians(traces, spike_counts)
    noise_sigmas = estimate_row_sigmas(heights, detected_mask, MIN_NOISE_PX * pixel_sizes)
    sizes, limits = np.abs(heights), _OUTLIER_SIGMAS * noise_sigmas
    smooth_mask = detected_mask & (sizes < np.maximum(limits, 0.25 * pixel_sizes)[:, None])
    peak_mask = detected_mask & (sizes > np.maximum(2 * limits, pixel_sizes)[:, None])
    for row in np.flatnonzero(peak_mask.any(axis=1)).tolist():
        smooth_mask[row] &= ~scipy.ndimage.maximum_filter1d(
            peak_mask[row], 2 * traces.compute_blur_margin(row) + 1, mode=traces.boundary_mode
        )
    return Spikes(smooth_mask, heights * (detected_mask & ~smooth_mask), noise_sigmas)


def select_dust(
    traces: EdgeTraces, spikes: Spikes, row: int, max_length: float, max_height: float
) -> np.ndarray:
    """Returns a [caliper] mask of the outward spikes within `max_length` and `max_height`."""
    smooth_mask = spikes.smooth_mask[row]
    dust_mask = np.zeros_like(smooth_mask)
    if not max_height or smooth_mask.all():
        return dust_mask
    indices = np.roll(np.arange(len(dust_mask)), -smooth_mask.argmax() * traces.is_closed)
    max_count = max_length / traces.spacings[row] + 4 * traces.compute_blur_margin(row) + 1
    run_ids, _ = scipy.ndimage.label(~smooth_mask[indices])
    for (run,) in scipy.ndimage.find_objects(run_ids):
        heights = spikes.heights[row, indices[run]]
        dust_mask[indices[run]] = (
            len(heights) <= max_count
            and heights.max() <= max_height
            and heights.min() > -traces.pixel_sizes[row]
            and not traces.background_mask[row, indices[run]].any()
        )
    return dust_mask


def select_burrs(traces: EdgeTraces) -> np.ndarray:
    """Returns a [shape, caliper] mask of the steep burrs and notches, which do not count as size.

    A shallow bulge counts, as it does on a coordinate measuring machine.
    """
    heights = np.abs(traces.distances)
    min_sigmas = 3 * MIN_NOISE_PX * traces.pixel_sizes
    sigmas = estimate_row_sigmas(heights, traces.detected_mask, min_sigmas)
    outlier_mask = traces.detected_mask & (heights > _OUTLIER_SIGMAS * sigmas[:, None])
    for row in np.flatnonzero(outlier_mask.any(axis=1)):
        run_ids = np.cumsum(np.diff(outlier_mask[row], prepend=False))
        peaks = np.maximum.reduceat(heights[row], np.flatnonzero(np.diff(run_ids, prepend=-1)))
        run_ids -= run_ids[0]
        is_steep = peaks > _MIN_BURR_SLOPE * traces.spacings[row] * np.bincount(run_ids)
        outlier_mask[row] &= is_steep[run_ids]
    return outlier_mask
