"""Finds and measures every round part and hole, without a plan."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from planar_jax.gauging.extraction.fitting import ShapeFit, fit_shape
from planar_jax.gauging.extraction.outlines import EdgeChains, detect_edge_chains
from planar_jax.gauging.optics import MeasurementImage, Optics
from planar_jax.gauging.polarity import resolve_polarity
from planar_jax.gauging.rims import select_outlines
from planar_jax.gauging.tolerancing.measurements import compute_measurement
from planar_jax.geometry.complex_points import convert_to_xy, dot
from planar_jax.geometry.primitives import fit_circles_algebraically
from planar_jax.geometry.shapes import Circle, Shape

MIN_DIAMETER_PX = 10.0
MAX_CIRCLES = 20_000
_SAMPLES_PER_SEGMENT = 16
_BLURRED_DOWNSCALE_FACTOR = 4
_DOWNSCALE_FACTORS = (1, _BLURRED_DOWNSCALE_FACTOR)
_MIN_UNMEASURED_DIAMETER_PX = 25.0
_MAX_RELATIVE_ROUGHNESS = 0.025  # of the radius, which excludes a hexagon
_MAX_DUPLICATE_DISTANCE = 0.04  # of the circumference
_MIN_ARC_ANGLE = np.radians(70)


class _Arc(NamedTuple):
    """A circular segment of an edge chain: [sample] points, its length, and a coarse circle."""

    points: np.ndarray
    length: float
    circle: Circle


def _sample_chain_segments(edges: EdgeChains) -> np.ndarray:
    """Returns [segment, sample] point indices of overlapping chain segments, longest first."""
    blocks = [np.zeros((0, 2))]
    for chain in edges.split_chain_indices():
        level_count = int(np.log2(len(chain) / _SAMPLES_PER_SEGMENT) + 1)
        for length in len(chain) / 2.0 ** np.arange(level_count):
            starts = chain[0] + np.arange(round(2 * len(chain) / length) - 1) * length / 2
            blocks.append(np.column_stack([starts, np.full(len(starts), length)]))
    segments = np.concatenate(blocks)
    starts, lengths = segments[np.argsort(-segments[:, 1], kind="stable")].T
    offsets = lengths[:, None] * np.arange(_SAMPLES_PER_SEGMENT) / _SAMPLES_PER_SEGMENT
    return (starts[:, None] + offsets).astype(int)


def _find_arcs(edges: EdgeChains) -> Iterator[_Arc]:
    """Yields the chain segments that fit a circle and subtend at least `_MIN_ARC_ANGLE`."""
    indices = _sample_chain_segments(edges)
    points = edges.points[indices]
    centres, radii = fit_circles_algebraically(points)
    radial_vectors = points - centres[:, None]
    residual_sigmas = (np.abs(radial_vectors) - radii[:, None]).std(axis=1)
    normal_cosines = dot(np.sign(radial_vectors), edges.normals[indices]).mean(axis=1)
    angles = np.abs(np.angle(radial_vectors[:, 1:] * radial_vectors[:, :-1].conj()).sum(axis=1))
    max_sigmas = 0.4 * edges.spacing + _MAX_RELATIVE_ROUGHNESS * radii * angles / (2 * np.pi)
    arc_mask = (
        (residual_sigmas < max_sigmas)
        & (np.abs(normal_cosines) > 0.9)
        & (angles > _MIN_ARC_ANGLE)
        & (2 * radii > 0.9 * MIN_DIAMETER_PX * edges.spacing)
    )
    for index in np.flatnonzero(arc_mask):
        dark_inside = bool(normal_cosines[index] > 0)
        circle = Circle(complex(centres[index]), 2 * float(radii[index]), dark_inside)
        # The samples span 15/16 of a segment.
        yield _Arc(points[index], float(1.07 * angles[index] * radii[index]), circle)


def compute_search_range(circle: Circle, pixel_size: float) -> float:
    """Returns the distance from a coarse `circle` within which to search for its edge."""
    return float(np.clip(0.04 * circle.diameter, 3 * pixel_size, 30 * pixel_size))


def _is_reportable(fit: ShapeFit, visible_length_px: float, pixel_size: float) -> bool:
    """Returns whether `fit` is round or, if it failed, is large and more than half visible."""
    length_px = fit.shape.length / pixel_size
    if fit.status != "ok":
        is_large = length_px > np.pi * _MIN_UNMEASURED_DIAMETER_PX
        return is_large and visible_length_px > 0.55 * length_px
    max_roughness_px = 0.05 + _MAX_RELATIVE_ROUGHNESS * length_px / (2 * np.pi)
    return fit.roughness / pixel_size < max_roughness_px and length_px >= np.pi * MIN_DIAMETER_PX


def _fit_arcs(
    shot: MeasurementImage,
    edges: EdgeChains,
    downscaled_edges: EdgeChains,
    *,
    dust_size: float = 0.0,
) -> list[ShapeFit]:
    """Returns a fit for every distinct circle among the edges."""
    pixel_size = edges.spacing
    fits: list[ShapeFit] = []
    accepted = np.zeros(MAX_CIRCLES + 1, [("centre", complex), ("radius", float), ("dark", bool)])

    def is_new(points: np.ndarray, circle: Circle) -> bool:
        previous = accepted[: len(fits)]
        centre_distances = np.abs(previous["centre"] - circle.position)
        overlap_mask = centre_distances < previous["radius"] + circle.diameter / 2
        neighbours = previous[overlap_mask & (previous["dark"] == circle.dark_inside)]
        distances = np.abs(np.abs(points[:, None] - neighbours["centre"]) - neighbours["radius"])
        return bool((np.median(distances, axis=0) > compute_search_range(circle, pixel_size)).all())

    # Noise fragments a blurred edge, which stays connected in a downscaled image. With a length
    # of 0, such an arc is reported only if its fit succeeds.
    blurred_arcs = (arc._replace(length=0.0) for arc in _find_arcs(downscaled_edges))
    for arc in itertools.chain(_find_arcs(edges), blurred_arcs):
        if not is_new(arc.points, arc.circle):
            continue
        fit = fit_shape(shot, arc.circle, compute_search_range(arc.circle, pixel_size), dust_size)
        circle = fit.shape
        assert isinstance(circle, Circle)
        is_reportable = _is_reportable(fit, arc.length / pixel_size, pixel_size)
        if is_reportable and is_new(circle.sample_points(8), circle):
            accepted[len(fits)] = (circle.position, circle.diameter / 2, circle.dark_inside)
            fits.append(fit)
        if len(fits) > MAX_CIRCLES:
            reason = f"the image has over {MAX_CIRCLES:,} circles"
            raise InputError("the photo", reason, "Crop the image")
    return select_outlines(shot, fits)


def find_circles(shot: MeasurementImage, edges: EdgeChains | None = None) -> list[ShapeFit]:
    """Returns a fit for every circle in the calibrated area, or the reason why it has none."""
    edges = detect_edge_chains(shot) if edges is None else edges
    return _fit_arcs(shot, edges, detect_edge_chains(shot, _BLURRED_DOWNSCALE_FACTOR))


def _find_all_circles(
    shot: MeasurementImage, dust_size: float
) -> tuple[list[ShapeFit], np.ndarray]:
    """Returns `find_circles` and those outside the calibrated area, and [circle] centre pixels."""
    optics = shot.optics
    if optics.extrapolated_camera is None:
        inside_edges = [detect_edge_chains(shot, factor) for factor in _DOWNSCALE_FACTORS]
        fits = _fit_arcs(shot, *inside_edges, dust_size=dust_size)
        return fits, _project_centres(optics, fits)
    wide_optics = dataclasses.replace(optics, camera=optics.extrapolated_camera)
    wide_shot = dataclasses.replace(shot, optics=wide_optics)
    inside_edges, outside_edges = [], []
    for downscale_factor in _DOWNSCALE_FACTORS:
        edges = detect_edge_chains(wide_shot, downscale_factor)
        valid_mask = optics.camera.is_in_valid_region(convert_to_xy(edges.pixels))
        spacing = edges.spacing * optics.pixel_size / wide_optics.pixel_size
        inside_edges.append(dataclasses.replace(edges[valid_mask], spacing=spacing))
        outside_edges.append(edges[np.isin(edges.chain_ids, edges.chain_ids[~valid_mask])])
    fits = _fit_arcs(shot, *inside_edges, dust_size=dust_size)
    outside_fits = [
        ShapeFit(fit.shape, "outside_calibrated_area")
        for fit in _fit_arcs(wide_shot, *outside_edges)
        if not any(_is_same_circle(fit.shape, other.shape) for other in fits)
    ]
    centres_px = np.r_[_project_centres(optics, fits), _project_centres(wide_optics, outside_fits)]
    return fits + outside_fits, centres_px


def _is_same_circle(first: Shape, second: Shape) -> bool:
    distances = first.compute_signed_distances(second.sample_points(8))
    has_same_polarity = first.curvature * second.curvature > 0
    return has_same_polarity and np.abs(distances).max() < _MAX_DUPLICATE_DISTANCE * first.length


def _project_centres(optics: Optics, fits: list[ShapeFit]) -> np.ndarray:
    if not fits:
        return np.zeros(0, complex)
    return optics.project_points(np.array([fit.shape.position for fit in fits]))


@dataclasses.dataclass(frozen=True)
class CircleMeasurement:
    """One circle. Lengths are in mm, or in pixels without a calibration, and NaN unless `ok`.

    Attributes:
        x, y: The pixel of the centre, on the part's top face.
        diameter, sigma: The least-squares diameter, and its standard deviation.
        roundness: Also NaN if part of the edge is occluded.
        status: `ok`, or the reason why the circle cannot be measured.
        fit: The underlying fit.
    """

    x: float
    y: float
    diameter: float
    roundness: float
    sigma: float
    status: str
    fit: ShapeFit


def measure_circles(shot: MeasurementImage, dust_size: float = 0.0) -> list[CircleMeasurement]:
    """Returns every round part and hole, from the top of the image down.

    Specks on an edge that are no larger than `dust_size` do not count as roundness.
    """
    fits, centres_px = _find_all_circles(resolve_polarity(shot), dust_size)
    circles = []
    for centre, fit in zip(centres_px.tolist(), fits, strict=True):
        diameter, sigma, status = compute_measurement("diameter", [fit])
        circles.append(
            CircleMeasurement(centre.real, centre.imag, diameter, fit.form[0], sigma, status, fit)
        )
    # Concentric circles stay adjacent, the largest first.
    return sorted(
        circles, key=lambda circle: (circle.y // 8, circle.x // 8, -circle.fit.shape.length)
    )
