"""Detects a dead lamp, swapped lamps and motion in a capture, and names the photos concerned."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from diss_jax.geometry import Region
from diss_jax.photometry import lambert, motion

_DEAD_BRIGHTNESS = 0.1  # of the median photo's, at the 99.9th percentile
_DIM_BRIGHTNESS = 0.6
_MIN_DIRECT_LIGHT = 0.08  # likewise, after subtracting the ambient light
_MIN_SWAP_LIGHT_COUNT = 4  # three photos leave no residual
_MAX_SWAP_RESIDUAL_RATIO = 0.95
_MAX_UNEXPLAINED_FRACTION = 0.85  # of what a fit to pure noise would leave
_CERTAIN_Z_SCORE = 10  # of motion; swapped lamps cause less


class CaptureFault(NamedTuple):
    """A reason for which a capture's normal map is wrong."""

    kind: Literal["dead_lamp", "swapped_lamps", "motion"]
    description: str
    region: Region | None = None  # where it is most evident, if that is at a single object
    extent: Region | None = None  # of all the evidence; None if the whole frame may be affected


def _find_dead_lamps(grids: np.ndarray) -> list[int]:
    """Returns the indices of the [light, row, column] `grids` that have only ambient light."""
    pixels = grids.reshape(len(grids), -1)
    rank = int(0.999 * (pixels.shape[1] - 1))
    # Where its lamp is dead, a photo is the darkest at every pixel, even in the others' shadows.
    brightness, direct_light = (
        np.partition(values, rank, axis=1)[:, rank]
        for values in (pixels, pixels - pixels.min(axis=0))
    )
    reference = np.median(brightness)
    is_ambient = (direct_light < _MIN_DIRECT_LIGHT * np.median(direct_light)) & (
        brightness < _DIM_BRIGHTNESS * reference
    )
    is_dark = brightness <= _DEAD_BRIGHTNESS * np.percentile(brightness, 75)
    return np.flatnonzero(is_ambient | is_dark).tolist()


def _find_swapped_lamps(samples: np.ndarray, lights: np.ndarray) -> list[int]:
    """Returns the indices of the photos whose exchange reduces the residual of `samples`."""
    light_count = len(lights)
    if light_count < _MIN_SWAP_LIGHT_COUNT or not samples.size:
        return []
    # Centring each light's logarithms makes the test independent of the lamps' intensities.
    relative = samples / (samples.mean(axis=1, keepdims=True) + 1e-12)
    values = lambert.compress_intensities(relative / relative.mean(axis=0))
    values -= values.mean(axis=1, keepdims=True)
    values -= values.mean(axis=0)
    variances = np.square(values).mean(axis=0)
    values /= np.sqrt(variances + 0.3 * variances.mean() + 1e-6)
    moments = values @ values.T
    projector = lambert.build_residual_projector(lights)

    def compute_distances(matrix: np.ndarray) -> np.ndarray:
        return matrix.diagonal()[:, None] + matrix.diagonal() - matrix - matrix.T

    # The sum of squared residuals is trace(projector @ moments); `changes` is for each exchange.
    order = np.arange(light_count)
    for _ in range(light_count):
        ordered = moments[np.ix_(order, order)]
        product = projector @ ordered
        changes = compute_distances(projector) * compute_distances(ordered)
        changes -= 2 * compute_distances(product)
        if changes.min() >= (_MAX_SWAP_RESIDUAL_RATIO - 1) * product.trace():
            break
        pair = np.array(np.unravel_index(changes.argmin(), changes.shape))
        order[pair] = order[pair[::-1]]
    noise_residual = moments.trace() * (light_count - 3) / (light_count - 1)
    if not product.trace() < _MAX_UNEXPLAINED_FRACTION * noise_residual:
        return []
    return np.flatnonzero(order != np.arange(light_count)).tolist()


def _describe_motion(motions: Sequence[motion.Motion], names: Sequence[str]) -> CaptureFault:
    moved_indices, distance_px, region, *_ = motions[0]
    first_index = moved_indices[0]
    if len(moved_indices) == 1:
        interval = f"in {names[first_index]}"
    else:
        interval = f"between {names[first_index - 1]} and {names[first_index]}"
    subject = "the part or the camera"
    if region:
        x, y = region.origin + region.size // 2
        subject = f"something near ({x}, {y})"
    description = f"{subject} moved by about {distance_px:.0f} px {interval}"
    is_single_object = region and all(
        other.region and np.abs(other.region.origin - region.origin).max() < region.size.max()
        for other in motions
        if other.region
    )
    return CaptureFault("motion", description, region if is_single_object else None)


def _compute_extent(motions: Sequence[motion.Motion]) -> Region | None:
    """Returns the bounding box of `motions`, or None if one is of the whole scene."""
    regions = [item.region for item in motions if item.region]
    if len(regions) < len(motions):
        return None
    start = np.min([region.origin for region in regions], axis=0)
    stop = np.max([region.origin + region.size for region in regions], axis=0)
    return Region("", *start.tolist(), *(stop - start).tolist())


def find_faults(
    photos: Sequence[np.ndarray],
    grids: np.ndarray,
    samples: np.ndarray,
    lights: np.ndarray,
    names: Sequence[str],
) -> tuple[CaptureFault, ...]:
    """Returns the faults of the most certain kind, since one kind can mimic another.

    Args:
        photos: Each light's [height, width] linear intensities, at any scale.
        grids: [light, row, column] from `lambert.subsample_photo`, divided by known intensities.
        samples: [light, sample] from `lambert.select_samples`.
        lights: [light, 3] unit vectors.
        names: Each photo's name, for the descriptions.
    """
    if dead_indices := _find_dead_lamps(grids):
        descriptions = (f"the lamp of {names[index]} is dead" for index in dead_indices)
        return tuple(CaptureFault("dead_lamp", description) for description in descriptions)
    motions = motion.find_motions(photos, lights)
    swapped_indices = _find_swapped_lamps(samples, lights)
    if motions and (
        max(item.z_score for item in motions) > _CERTAIN_Z_SCORE or not swapped_indices
    ):
        fault = _describe_motion(motions, names)
        is_local = fault.region and not swapped_indices
        return (fault._replace(extent=_compute_extent(motions) if is_local else None),)
    if swapped_indices:
        *first_names, last_name = (names[index] for index in swapped_indices)
        description = f"the lamps of {', '.join(first_names)} and {last_name} are swapped"
        return (CaptureFault("swapped_lamps", description),)
    return ()
