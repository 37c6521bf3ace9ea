"""Accounts for every object in a photo: as a part with its profile result, or as something else."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from planar_jax.gauging.extraction.alignment import Placement, locate_parts
from planar_jax.gauging.extraction.faint_features import compute_window, find_faint_objects
from planar_jax.gauging.extraction.objects import ObjectSet, extract_objects, get_polarities
from planar_jax.gauging.extraction.segmentation import HALF_COVERAGE
from planar_jax.gauging.optics import MeasurementImage, Optics
from planar_jax.gauging.tolerancing.profile import Profile, ToleranceZone
from planar_jax.gauging.tolerancing.profile_check import ProfileResult, check_profiles
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.geometry.shapes import Pose

_BLUR_RATIO = 1.08  # between the blurs for which a tolerance zone is built
_MIN_PART_FRACTION = 0.3  # of the diameter of the smallest outer contour
# Sizes of the unmatched objects that are reported, in diameters of the part.
_MIN_OBJECT_FRACTION = 0.02
_MIN_OUTSIDE_OBJECT_FRACTION = 0.1  # if it leaves the calibrated area
_MIN_SURROUNDINGS_FRACTION = 1.5  # if it also spans the photo, as a rail or a frame does
_MIN_SPAN_FRACTION = 0.9  # of the photo's width or height
_MAX_WEDGE_FRACTION = 0.04  # likewise
_MIN_OBJECT_DIAMETER_PX = 4.0
_MAX_UNKNOWN_OBJECTS = 200


class Detection(NamedTuple):
    """One object in a photo.

    Attributes:
        number: From 1; the parts in reading order, and then the other objects.
        position, pixel: The centroid of the outer contour, on the plane and in the photo.
        profile: The worst deviation, or the status that explains why there is none.
        pose: Maps the plan's coordinates to the plane, whose y is negated if `is_turned_over`;
            None if the object is no part.
        deviation_pixel: The worst deviation in the photo.
        outline_pixels: [vertex] the outer contour of an object that is no part.
        blur_px: The blur of a part whose profile is within its limit; otherwise None.
    """

    number: int
    position: complex
    pixel: complex
    profile: ProfileResult
    pose: Pose | None = None
    is_turned_over: bool = False
    deviation_pixel: complex | None = None
    outline_pixels: np.ndarray = np.zeros(0, complex)
    blur_px: float | None = None


def reflect_optics(optics: Optics) -> Optics:
    """Returns `optics` with the plane's y axis negated, so that a turned-over part is upright."""
    return dataclasses.replace(optics, camera=optics.camera.negate_y())


def _sort_in_reading_order(
    detections: Sequence[Detection], row_height_px: float
) -> list[Detection]:
    """Returns `detections` in rows from the top of the photo, each from the left."""
    rows: list[list[Detection]] = []
    for detection in sorted(detections, key=lambda detection: detection.pixel.imag):
        if not rows or detection.pixel.imag - rows[-1][-1].pixel.imag > row_height_px:
            rows.append([])
        rows[-1].append(detection)
    return [entry for row in rows for entry in sorted(row, key=lambda entry: entry.pixel.real)]


def _add_enclosed_objects(
    objects: ObjectSet, placements: Sequence[Placement], min_diameter: float
) -> list[Placement]:
    """Returns `placements` with the objects that lie in their holes and are no parts."""
    is_loose = objects.silhouette.diameters[objects.outer_indices] > min_diameter
    for placement in placements:
        is_loose[placement.object_indices] = False
    loose = np.flatnonzero(is_loose & (objects.parent_ids >= 0))
    extended = []
    for placement in placements:
        is_enclosed = (objects.parent_ids[loose, None] == placement.object_indices).any(axis=1)
        indices = np.append(placement.object_indices, loose[is_enclosed])
        extended.append(placement._replace(object_indices=indices))
    return extended


def _check_parts(
    profile: Profile,
    zone: ToleranceZone,
    objects: ObjectSet,
    placements: Sequence[Placement],
    either_side: bool,
) -> list[Detection]:
    """Returns a detection for each of `placements`, with its profile result."""
    claim_counts = np.bincount(np.concatenate([part.object_indices for part in placements]))
    statuses = []
    for placement in placements:
        status = max(objects.statuses[placement.object_indices].tolist())  # `ok` sorts first
        if claim_counts[placement.object_indices].max() > 1:
            status = "parts_touch"
        statuses.append("turned_over" if placement.is_turned_over and not either_side else status)
    pairs = list(zip(placements, statuses, strict=True))
    checked = [placement for placement, status in pairs if status == "ok"]
    checked_results = iter(check_profiles(profile, zone, objects, checked))
    results = [
        next(checked_results) if status == "ok" else ProfileResult(math.nan, math.nan, status)
        for status in statuses
    ]
    positions = np.array(
        [
            part.map_to_plane(np.array([profile.centroid, np.nan_to_num(result.position)]))
            for part, result in zip(placements, results, strict=True)
        ]
    )
    blur_px = objects.calipers.blur_px if objects.calipers else None
    pixels = objects.optics.project_points(positions.ravel()).reshape(-1, 2).tolist()
    return [
        Detection(
            *(0, position, pixel, result, part.pose, part.is_turned_over, deviation_pixel),
            blur_px=blur_px if result.value < result.limit else None,
        )
        for part, result, position, (pixel, deviation_pixel) in zip(
            placements, results, positions[:, 0].tolist(), pixels, strict=True
        )
    ]


def _is_tip_of_surroundings(image: np.ndarray, coverage: np.ndarray, pixels: np.ndarray) -> bool:
    """Returns whether the outline `pixels` is a wedge where a round light meets the photo's border.

    Segmentation removes the dark surroundings, except where they are thinner than its cells.
    """
    depth_px = min(np.ptp(pixels.real), np.ptp(pixels.imag))
    if depth_px > _MAX_WEDGE_FRACTION * min(image.shape):
        return False
    window = compute_window(pixels, depth_px)
    levels, is_covered = image[window], coverage[window] > HALF_COVERAGE
    # Outside any other object, no pixel is nearly as dark as the object.
    differences = np.abs(levels[~is_covered] - np.median(levels[is_covered]))
    return bool((differences < np.ptp(levels) / 8).any())


def _describe_unknown_objects(
    shot: MeasurementImage, profile: Profile, objects: ObjectSet, placements: Sequence[Placement]
) -> list[Detection]:
    """Returns the largest objects that belong to none of `placements`."""
    silhouette = objects.silhouette
    diameters = silhouette.diameters[objects.outer_indices]
    fractions = diameters / (2 * profile.radius)
    min_diameter = max(profile.dust_size, _MIN_OBJECT_DIAMETER_PX * objects.optics.pixel_size)
    mask = (diameters > min_diameter) & (fractions > _MIN_OBJECT_FRACTION)
    mask &= (objects.statuses == "ok") | (fractions > _MIN_OUTSIDE_OBJECT_FRACTION)
    for placement in placements:
        mask[placement.object_indices] = False
        mask[np.isin(objects.parent_ids, placement.object_indices) if mask.any() else []] = False
    detections = []
    for index in np.flatnonzero(mask)[np.argsort(-diameters[mask])[:_MAX_UNKNOWN_OBJECTS]]:
        contour_index = objects.outer_indices[index]
        pixels = objects.pixels[silhouette.get_vertex_indices(contour_index[None])]
        status = str(objects.statuses[index])
        spans = np.divide([np.ptp(pixels.imag), np.ptp(pixels.real)], objects.coverage.image.shape)
        is_large = fractions[index] > _MIN_SURROUNDINGS_FRACTION
        if status != "ok" and is_large and spans.max() > _MIN_SPAN_FRACTION:
            continue
        is_at_border = status == "outside_image"
        if is_at_border and _is_tip_of_surroundings(shot.image, objects.coverage.image, pixels):
            continue
        result = ProfileResult(math.nan, math.nan, "unknown_object" if status == "ok" else status)
        position = complex(objects.edges.centroids[contour_index])
        detections.append(
            Detection(0, position, complex(pixels.mean()), result, outline_pixels=pixels)
        )
    return detections


def _describe_faint_objects(profile: Profile, objects: ObjectSet) -> list[Detection]:
    """Returns the objects in the calibrated area that are too translucent to have a contour."""
    optics = objects.optics
    min_diameter = max(profile.dust_size, _MIN_OBJECT_FRACTION * 2 * profile.radius)
    min_diameter_px = min_diameter / optics.pixel_size
    detections = []
    for pixels in find_faint_objects(objects.coverage, min_diameter_px)[:_MAX_UNKNOWN_OBJECTS]:
        centre = pixels.mean(keepdims=True)
        is_large = 2 * np.abs(pixels - centre).max() > min_diameter_px
        if is_large and optics.camera.is_in_valid_region(convert_to_xy(centre)).all():
            position = optics.unproject_to_faces(centre)[0].item()
            result = ProfileResult(math.nan, math.nan, "unknown_object")
            detections.append(Detection(0, position, centre.item(), result, outline_pixels=pixels))
    return detections


def _detect_one_polarity(
    shot: MeasurementImage,
    is_dark: bool,
    profile: Profile,
    get_zone: Callable[[float, float], ToleranceZone | None],
    either_side: bool,
) -> tuple[list[Detection], list[Detection]]:
    """Returns the parts and the other objects."""
    pixel_size = shot.optics.pixel_size
    polygons = profile.polygons
    min_diameter = _MIN_PART_FRACTION * polygons.diameters[polygons.areas > 0].min()
    objects = extract_objects(shot, is_dark, min_diameter)
    parts: list[Detection] = []
    placements: list[Placement] = []
    fits_photo = profile.radius < math.hypot(*shot.image.shape) * pixel_size
    blur_px = _BLUR_RATIO ** round(math.log(objects.blur_px, _BLUR_RATIO))
    if fits_photo and objects.calipers and (zone := get_zone(pixel_size, blur_px)):
        placements = locate_parts(zone.template, objects, either_side)
        if placements:
            # A loose speck in a hole is a flaw only if it exceeds the tolerance.
            placements = _add_enclosed_objects(objects, placements, zone.template.tolerances.min())
            parts = _check_parts(profile, zone, objects, placements, either_side)
    others = _describe_unknown_objects(shot, profile, objects, placements)
    if shot.optics.body.edges != "top":
        others += _describe_faint_objects(profile, objects)
    return parts, others


def detect_objects(
    shot: MeasurementImage,
    profile: Profile,
    get_zone: Callable[[float, float], ToleranceZone | None],
    either_side: bool,
) -> list[Detection]:
    """Returns the parts in reading order, and then the objects that match no part.

    Args:
        shot: The photo.
        profile: The nominal contours.
        get_zone: Returns the profile's zone for a pixel size and a blur in pixels.
        either_side: Whether a part that lies turned over is checked.
    """
    alternatives = [
        _detect_one_polarity(shot, is_dark, profile, get_zone, either_side)
        for is_dark in get_polarities(shot.optics)
    ]
    groups = max(alternatives, key=lambda alternative: len(alternative[0]))
    row_height_px = math.sqrt(profile.polygons.areas.max()) / 3 / shot.optics.pixel_size
    detections = [
        entry for group in groups for entry in _sort_in_reading_order(group, row_height_px)
    ]
    return [detection._replace(number=number) for number, detection in enumerate(detections, 1)]
