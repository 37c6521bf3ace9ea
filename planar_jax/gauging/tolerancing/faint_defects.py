"""Judges the features of less than half contrast against the tolerance zone."""

import math
from collections.abc import Iterator

import numpy as np

from planar_jax.gauging.extraction.faint_features import (
    FaintFeatures,
    FeatureFinder,
    compute_window,
    find_grey_pixels,
)
from planar_jax.gauging.extraction.objects import unproject_rays
from planar_jax.gauging.tolerancing.profile_comparison import (
    EXTRA_CONTOUR,
    FAINT_EDGE,
    GREY_REGION,
    RAY_RESOLUTION_PX,
    REFLECTION,
    Comparison,
    Defects,
)

_MAX_SLIVER_PX = 40.0  # beyond the tolerance; a longer sliver is reported with this length
_MIN_SLIVER_WIDTH = 0.2  # in tolerances; applies only to a sliver too faint to have a contour
_MIN_DISTINCT_CONTRAST = 0.3


def _measure_diameters(comparison: Comparison, features: FaintFeatures) -> np.ndarray:
    """Returns the [pixel] sizes of `features` before blur, which spreads them by about a sigma."""
    return features.diameters_px * comparison.pixel_size - 2 * comparison.blur


def _select_non_dust(comparison: Comparison, diameters: np.ndarray, is_gap: bool) -> np.ndarray:
    dust_size = comparison.profile.dust_size
    may_be_dust = dust_size > 0 and (comparison.can_dust_resemble_gaps or not is_gap)
    return (diameters > dust_size + comparison.blur) | (not may_be_dust)


def _get_limits(comparison: Comparison, positions: np.ndarray) -> np.ndarray:
    return comparison.zone.template.tolerances[
        comparison.template.project_points(positions).indices
    ]


def _measure_thin_features(
    comparison: Comparison, features: FaintFeatures, is_gap: bool
) -> Defects:
    """Returns the cracks and pinholes if `is_gap`, or else the slivers."""
    blur, zone = comparison.blur, comparison.zone
    lower, upper = unproject_rays(comparison.objects.optics, features.pixels)
    vertices, distances, _ = comparison.silhouette.project_points(lower)
    mask = features.attached_mask | (is_gap & (distances < 2 * blur))
    mask &= comparison.paired_mask[vertices] | (distances < -3 * blur)  # not reported twice
    diameters = _measure_diameters(comparison, features)
    mask &= _select_non_dust(comparison, diameters, is_gap)
    part_ids = comparison.part_ids[vertices[mask]]
    positions = comparison.map_to_plan(upper[mask], part_ids)
    far_points = comparison.map_to_plan(lower[mask], part_ids)
    resolution = RAY_RESOLUTION_PX * comparison.pixel_size
    distances = zone.nominal.project_rays(positions, far_points, resolution).distances
    values = (-distances if is_gap else distances) - blur
    limits = _get_limits(comparison, positions)
    is_defect = values > limits
    contrasts = features.contrasts[mask]
    if not is_gap:
        widths = contrasts * math.sqrt(2 * math.pi) * blur
        is_defect &= widths > _MIN_SLIVER_WIDTH * zone.template.tolerances.min()
    is_extra = ~features.attached_mask[mask]
    values = np.where(is_extra, diameters[mask].clip(comparison.pixel_size), values)
    kinds = np.where(is_extra, EXTRA_CONTOUR, not is_gap)
    kinds[contrasts < _MIN_DISTINCT_CONTRAST] = FAINT_EDGE
    kinds[comparison.lit_mask[part_ids]] = REFLECTION
    limits = np.where(is_extra, 0, limits)
    return Defects.select(is_defect, part_ids, values, limits, positions, kinds, 0)


def _measure_grey_regions(comparison: Comparison, features: FaintFeatures, is_gap: bool) -> Defects:
    """Returns the thin spots if `is_gap`, or else the flash and films, beyond the tolerance.

    They cannot fail a part, since a reflection or a shadow looks the same.
    """
    silhouette = comparison.silhouette
    rays = np.array(unproject_rays(comparison.objects.optics, features.pixels))
    vertices, distances, _ = silhouette.project_points(rays[0])
    is_in_hole = silhouette.areas[silhouette.contour_ids[vertices]] < 0
    mask = distances < 0 if is_gap else (features.attached_mask | is_in_hole) & (distances > 0)
    mask &= _select_non_dust(comparison, _measure_diameters(comparison, features), is_gap)
    part_ids = comparison.part_ids[vertices[mask]]
    positions = comparison.map_to_plan(rays[:, mask], part_ids)
    distances = comparison.zone.nominal.project_points(positions).distances
    # A wall may reflect the light, so both ends of a ray must be beyond the tolerance.
    values = (-distances if is_gap else distances).min(axis=0)
    values -= comparison.blur + comparison.pixel_size / 2
    limits = _get_limits(comparison, positions[1])
    is_lit = comparison.lit_mask[part_ids]
    is_defect = (values > limits) & ~(is_lit & comparison.profile.ignore_markings)
    kinds = np.where(is_lit, REFLECTION, GREY_REGION)
    return Defects.select(is_defect, part_ids, values, limits, positions[1], kinds, 0)


def _compute_search_window(comparison: Comparison, part_mask: np.ndarray) -> tuple[slice, slice]:
    """Returns the window that holds the features of the parts in the [part] `part_mask`."""
    pixels = comparison.pixels[comparison.paired_mask & part_mask[comparison.part_ids]]
    max_tolerance_px = comparison.zone.template.tolerances.max() / comparison.pixel_size
    return compute_window(pixels, _MAX_SLIVER_PX + max_tolerance_px)


def _select_grey_parts(comparison: Comparison) -> np.ndarray:
    """Returns the [part] mask of those with a grey pixel that may be beyond the tolerance."""
    objects, blur, pixel_size = comparison.objects, comparison.blur, comparison.pixel_size
    clearances = comparison.compute_clearances()
    has_edges = np.zeros(len(clearances), bool)
    has_edges[comparison.part_ids[comparison.paired_mask]] = True
    # A feature this near to a contour is within the tolerance.
    max_distances = blur + np.minimum(clearances, 2 * blur + pixel_size)
    grey_mask = max_distances < pixel_size
    if (tested_mask := has_edges & ~grey_mask).any():
        window = _compute_search_window(comparison, tested_mask)
        radius_px = max_distances[tested_mask].min() / pixel_size
        pixels = find_grey_pixels(objects.coverage, window, radius_px)
        if len(pixels):
            points = unproject_rays(objects.optics, pixels)[0]
            vertices, distances, _ = comparison.silhouette.project_points(points)
            part_ids = comparison.part_ids[vertices]
            grey_mask[part_ids[np.abs(distances) > max_distances[part_ids]]] = True
    return grey_mask & has_edges


def measure_faint_defects(comparison: Comparison) -> Iterator[Defects]:
    """Yields the faint defects outside the material and, unless they are ignored, within it."""
    objects = comparison.objects
    part_mask = _select_grey_parts(comparison)
    if not part_mask.any():
        return
    pixels = comparison.pixels[comparison.paired_mask]
    tolerances_px = comparison.zone.template.tolerances / comparison.pixel_size
    window = _compute_search_window(comparison, part_mask)
    for is_gap in (False,) if comparison.profile.ignore_markings else (False, True):
        finder = FeatureFinder(objects.coverage, pixels, window, objects.blur_px, is_gap)
        if features := finder.find_thin_features():
            yield _measure_thin_features(comparison, features, is_gap)
        if features := finder.find_grey_regions(tolerances_px.min()):
            yield _measure_grey_regions(comparison, features, is_gap)
