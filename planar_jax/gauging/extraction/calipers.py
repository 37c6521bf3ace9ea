"""Measures subpixel edge points on the plane. It rejects no point as an outlier.

A caliper is a grey-level profile across the edge, which yields one edge point.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from planar_jax.edges import CLIPPING_LEVEL, find_edges
from planar_jax.gauging.optics import MeasurementImage, Optics
from planar_jax.geometry.complex_points import convert_to_xy

MIN_NOISE_PX = 0.03
_SIGMA_PER_MEDIAN = 1.48  # of the absolute values of a normal distribution
_MIN_CONTRAST_FRACTION = 0.3  # of the median over the calipers
# The dark side's sigma over the contrast, from backlit (sensor noise only) to front-lit.
_FRONT_LIT_TEXTURE_RANGE = (0.02, 0.04)


@dataclasses.dataclass(frozen=True)
class EdgePoints:
    """The results of calipers. Arrays are [point], and lengths are in the unit of the plane.

    Attributes:
        valid_mask: The calipers in the calibrated area.
        detected_mask: The calipers that found an edge; only their points are valid.
        background_mask: The calipers that found no edge because the part is absent there.
        pixels, points: The edge points in the image, and on the plane.
        bottom_points: `pixels` on the bottom face.
        normals: The expected normals.
        offsets: The detected minus the expected position, along the normal; NaN if undetected.
        on_top: Whether the edge belongs to the top face.
        pixel_sizes: The size of a pixel across the edge.
        wall_errors: The standard deviation along the normal that a lit or thin wall causes.
        noise_sigmas: The independent standard deviation of each point.
        blur_px: The median blur.
        clipped_fraction: The fraction of the edge that is overexposed.
    """

    valid_mask: np.ndarray
    detected_mask: np.ndarray
    background_mask: np.ndarray
    pixels: np.ndarray
    points: np.ndarray
    bottom_points: np.ndarray
    normals: np.ndarray
    offsets: np.ndarray
    on_top: np.ndarray
    pixel_sizes: np.ndarray
    wall_errors: np.ndarray
    noise_sigmas: np.ndarray
    blur_px: float
    clipped_fraction: float

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> "EdgePoints":
        """Returns the results with `function` applied to each array, to select or reshape them."""
        fields: dict[str, Any] = {
            name: function(value) if isinstance(value, np.ndarray) else value
            for name, value in vars(self).items()
        }
        return EdgePoints(**fields)

    def compute_correlated_errors(self, optics: Optics) -> np.ndarray:
        """Returns the [..., source] covariance factor of the points along their normals."""
        bias_errors_px = optics.compute_bias_errors_px(self.blur_px, self.clipped_fraction)
        errors = optics.compute_correlated_errors(
            *(self.pixels.ravel(), self.normals.ravel(), self.on_top.ravel()),
            bias_errors=self.pixel_sizes.reshape(-1, 1) * bias_errors_px,
            wall_errors=self.wall_errors.ravel(),
            plane_points=self.bottom_points.ravel(),
        )
        return errors.reshape(*self.pixels.shape, errors.shape[1])


def compute_upper_median(values: np.ndarray) -> float:
    """Returns the upper median, or 0 of no values, in a fifth of the time of `np.median`."""
    index = len(values) // 2
    return float(np.partition(values, index)[index]) if len(values) else 0.0


def compute_row_medians(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the [row] upper medians of [row, column] `values` in `mask`; infinite if empty."""
    return np.sort(np.where(mask, values, np.inf))[np.arange(len(mask)), mask.sum(axis=1) // 2]


def estimate_row_sigmas(
    residuals: np.ndarray, mask: np.ndarray, min_sigmas: np.ndarray | float
) -> np.ndarray:
    """Returns `estimate_robust_sigma` of each row of `residuals`, within `mask`."""
    return np.maximum(_SIGMA_PER_MEDIAN * compute_row_medians(np.abs(residuals), mask), min_sigmas)


def estimate_robust_sigma(residuals: np.ndarray, min_sigma: float) -> float:
    """Returns the standard deviation implied by the median absolute residual."""
    return max(_SIGMA_PER_MEDIAN * compute_upper_median(np.abs(residuals)), min_sigma)


def measure_edge_points(
    shot: MeasurementImage,
    points: np.ndarray,
    normals: np.ndarray,
    search_range: float,
    curvatures: np.ndarray | float = 0.0,
    blur_px: float = 1.0,
) -> EdgePoints:
    """Returns the edge within `search_range` of each expected point, along its normal.

    Args:
        shot: Unless its status is `ok`, no edge is detected.
        points, normals: [point] complex, on the plane. Normals point from dark to bright.
        search_range: In the unit of the plane.
        curvatures: [point] signed as `Shape.curvature`.
        blur_px: The expected blur, which sets the smoothing.
    """
    optics = shot.optics
    pixels, normal_gradients = optics.project_edges(points, normals)
    valid_mask = optics.camera.is_in_valid_region(convert_to_xy(pixels))
    pixels = np.where(valid_mask, pixels, 0)
    normal_gradients = np.where(valid_mask, normal_gradients, optics.pixel_size)
    directions = np.sign(normal_gradients)
    pixel_sizes = np.abs(normal_gradients)

    search_range_px = max(search_range / optics.pixel_size, 2)
    edges = find_edges(shot.image, pixels, directions, search_range_px, max(blur_px, 1))
    median_contrast = max(compute_upper_median(edges.contrast[valid_mask]), shot.min_contrast)
    min_contrast = max(shot.min_contrast, _MIN_CONTRAST_FRACTION * median_contrast)
    detected_mask = valid_mask & (edges.contrast > min_contrast) & (shot.status == "ok")
    detected_count = max(int(np.count_nonzero(detected_mask)), 1)
    blur_px = compute_upper_median(edges.blur_px[detected_mask]) or blur_px
    clipped_mask = detected_mask & (edges.dark_level + edges.contrast > CLIPPING_LEVEL)
    # Blur shifts a curved edge towards its centre of curvature.
    curvature_shifts_px = (blur_px**2 + 1 / 6) * curvatures * pixel_sizes / 2
    response_shifts_px = (
        optics.correction.shift_px + optics.correction.clipping_shift_px * clipped_mask
    )
    corrections_px = curvature_shifts_px - optics.bias.offset_px - response_shifts_px
    pixels = np.where(detected_mask, edges.pixels + corrections_px * directions, pixels)

    bottom, top = optics.unproject_to_faces(pixels)

    def compute_offsets(face_points: np.ndarray) -> np.ndarray:
        # Parallax also moves a point along the edge, which matters where the edge is curved.
        local = (face_points - points) * normals.conj()
        return local.real + curvatures * local.imag**2 / 2

    wall_widths = compute_offsets(top) - compute_offsets(bottom)
    on_top = optics.is_top_edge(wall_widths)
    # A lit wall resembles the background, so the detected edge may lie at any height on it.
    dark_levels = edges.dark_level[detected_mask]
    median_dark_level = compute_upper_median(dark_levels)
    texture = estimate_robust_sigma(dark_levels - median_dark_level, 0) / median_contrast
    front_lit_weight = (
        0.0 if optics.body.edges else float(np.interp(texture, _FRONT_LIT_TEXTURE_RANGE, [0, 1]))
    )
    edge_points = bottom + (top - bottom) * np.where(on_top, 1, front_lit_weight / 2)
    lit_wall_errors = front_lit_weight / np.sqrt(12) * ~on_top * wall_widths
    thin_wall_errors = pixel_sizes * edges.neighbour_bias_px[detected_mask].sum() / detected_count

    offsets = np.where(detected_mask, compute_offsets(edge_points), np.nan)
    # Third differences of adjacent calipers cancel the part's form, and have 20 times the variance.
    differences_px = np.diff(offsets / pixel_sizes, 3) / np.sqrt(20)
    noise_px = estimate_robust_sigma(differences_px[np.isfinite(differences_px)], MIN_NOISE_PX)
    is_bright = edges.dark_level > median_dark_level + median_contrast / 2
    return EdgePoints(
        valid_mask=valid_mask,
        detected_mask=detected_mask,
        background_mask=valid_mask & ~detected_mask & (is_bright == optics.body.is_dark),
        pixels=pixels,
        points=edge_points,
        bottom_points=bottom,
        normals=normals,
        offsets=offsets,
        on_top=on_top,
        pixel_sizes=pixel_sizes,
        wall_errors=np.hypot(lit_wall_errors, thin_wall_errors),
        noise_sigmas=pixel_sizes * np.hypot(noise_px, optics.bias.residual_sigma_px),
        blur_px=blur_px,
        clipped_fraction=int(np.count_nonzero(clipped_mask)) / detected_count,
    )
