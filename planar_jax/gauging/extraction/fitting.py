"""Fits a shape to its edge points on the plane, and propagates their errors.

The size is that of the edge without its local burrs and notches. The form, and `ShapeFit.edge`,
include them. Only dust of a stated size counts for neither.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from planar_jax.gauging.extraction import edge_outliers
from planar_jax.gauging.extraction.calipers import (
    MIN_NOISE_PX,
    EdgePoints,
    estimate_row_sigmas,
    measure_edge_points,
)
from planar_jax.gauging.extraction.edge_outliers import EdgeTraces, Spikes
from planar_jax.gauging.optics import MeasurementImage, Optics
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.geometry.shape_batches import ShapeBatch
from planar_jax.geometry.shapes import Circle, Line, Point, Shape

ROUNDNESS_UPR = 50  # the Gaussian filter's 50% cutoff, in undulations per revolution
_GAUSSIAN_SIGMA = np.sqrt(np.log(2) / 2) / np.pi  # in cutoff wavelengths
_MIN_COARSE_CALIPERS, _MAX_COARSE_CALIPERS = 16, 48
_MAX_CALIPERS = 720
_CALIPERS_PER_PX = 0.7
_MAX_BATCH_CALIPERS = 8192
_ALIGNED_RANGE_PX = 4.0
_MAX_ALIGNED_DISPLACEMENT_PX = 1.5
_MAX_NOISE_PX = 1.0
_MIN_EDGE_FRACTION = 0.75
_MAX_GAP_FRACTION = 0.125
_NOISE_CORRELATION_LENGTH_PX = 8.0  # the size of a JPEG block
# Up to this height, a spike is as likely a fibre as a burr. It counts as form, and the form's sigma
# allows for its absence.
_MAX_FIBRE_HEIGHT_MM = 0.1
# A silhouette shows the roughness and burrs at every height of its wall, and a probe those at one.
# So what a form owes to waves above this frequency is uncertain, up to this height.
_ROUGHNESS_UPR = 15
_MAX_ROUGHNESS_MM = 0.02
_TANGENTIAL_SIGMA_PX = 0.3
_CLICK_SIGMA_PX = 0.5


class FittedEdge(NamedTuple):
    """Every detected point of a shape's edge, for measurements that depend on extreme points.

    Attributes:
        points: [point] complex, in order along the shape.
        correlated_errors: [point, source] covariance factor along the normals.
        noise: The independent standard deviation of one point.
        is_complete: Whether every caliper found the edge, or was covered by dust.
    """

    points: np.ndarray
    correlated_errors: np.ndarray
    noise: float
    is_complete: bool


@dataclasses.dataclass(frozen=True)
class ShapeFit:
    """A shape fitted to an image. Lengths are in the unit of the plane.

    Attributes:
        shape: The fitted shape or, unless `status` is `ok`, the initial estimate.
        status: `ok`, or the reason why the shape cannot be measured.
        correlated_errors: [parameter, source] covariance factor, for the error sources that are
            common to all shapes in the image.
        independent_errors: [parameter, any] covariance factor, for this shape's other errors.
        measure_form: Computes `form`, which few plans need; None unless the edge is complete.
        roughness: The RMS deviation of the edge, excluding spikes.
        rejected_pixels: [point] complex pixels with a spike or no edge.
        blur_px: The edge's median blur.
        edge_bias_jacobian: [parameter] change per pixel that the edge shifts to its bright side.
        edge: The edge points; None unless `status` is `ok`.
    """

    shape: Shape
    status: str
    correlated_errors: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))
    independent_errors: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))
    measure_form: Callable[[], tuple[float, float]] | None = None
    roughness: float = np.nan
    rejected_pixels: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, complex))
    blur_px: float = np.nan
    edge_bias_jacobian: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    edge: FittedEdge | None = None

    @functools.cached_property
    def form(self) -> tuple[float, float]:
        """The filtered edge's peak-to-valley deviation from the shape, and its sigma, or NaNs."""
        return self.measure_form() if self.measure_form else (np.nan, np.nan)


def _compute_pseudo_inverse(jacobian: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the [..., parameter, caliper] solver of a weighted least-squares problem."""
    weighted_transpose = jacobian.mT * weights[..., None, :]
    normal_matrix = weighted_transpose @ jacobian
    # The damping leaves a parameter that the edge does not constrain unchanged.
    damping = 1e-12 * normal_matrix.trace(axis1=-2, axis2=-1)[..., None, None] + 1e-30
    return np.linalg.inv(normal_matrix + damping * np.eye(jacobian.shape[-1])) @ weighted_transpose


def _fit_robustly(
    batch: ShapeBatch, points: np.ndarray, mask: np.ndarray, min_sigma: float, use_l1: bool
) -> ShapeBatch:
    """Returns `batch` fitted to [shape, caliper] `points`, with L1 or Tukey's biweight."""
    jacobians = batch.compute_jacobians(points)
    residuals = distances = batch.compute_signed_distances(points)
    for _ in range(3):
        z_scores = np.abs(residuals) / estimate_row_sigmas(residuals, mask, min_sigma)[:, None]
        weights = 1 / (z_scores + 0.1) if use_l1 else np.maximum(1 - (z_scores / 4) ** 2, 0) ** 2
        steps = np.matvec(_compute_pseudo_inverse(jacobians, weights * mask), distances)
        residuals = distances - np.matvec(jacobians, steps)
    return batch.apply_steps(steps)


@functools.lru_cache(64)
def _build_form_kernel(sigma: float) -> np.ndarray:
    """Returns the weights of a Gaussian filter whose `sigma` is in calipers."""
    radius = int(4 * sigma + 0.5)
    weights = np.exp(-((np.arange(-radius, radius + 1) / sigma) ** 2) / 2)
    return weights / weights.sum()


def _measure_form_error(
    optics: Optics,
    shape: Shape,
    correlated_errors: np.ndarray,
    jacobian: np.ndarray,
    traces: EdgeTraces,
    spikes: Spikes,
    row: int,
    edge_mask: np.ndarray,
    point_errors: np.ndarray,
) -> tuple[float, float]:
    """Returns the filtered edge's range about its least-squares shape, and the range's sigma.

    `jacobian` is [caliper, parameter], `edge_mask` [caliper] and `point_errors` [caliper, source].
    `row` is the shape's index in `traces` and `spikes`.
    """
    span_deg = shape.span_deg if isinstance(shape, Circle) else 360
    kernel, smooth_kernel = (
        _build_form_kernel(_GAUSSIAN_SIGMA * len(edge_mask) / cutoff_upr * 360 / span_deg)
        for cutoff_upr in (ROUNDNESS_UPR, _ROUGHNESS_UPR)
    )
    pseudo_inverse = _compute_pseudo_inverse(jacobian, np.ones(len(jacobian)))

    def filter_edge(mask: np.ndarray, weights: np.ndarray = kernel) -> np.ndarray:
        distances = edge_outliers.interpolate_gaps(traces.distances[row], mask, traces.is_closed)
        filtered = scipy.ndimage.correlate1d(distances, weights, mode=traces.boundary_mode)
        return filtered - jacobian @ (pseudo_inverse @ filtered)

    deviations = filter_edge(edge_mask)
    extremes = [deviations.argmax(), deviations.argmin()]
    peak_errors, valley_errors = point_errors[extremes] - jacobian[extremes] @ correlated_errors
    form_error = float(np.ptp(deviations))
    max_height = _MAX_FIBRE_HEIGHT_MM if optics.unit == "mm" else 0.0
    ambiguous_mask = edge_outliers.select_dust(traces, spikes, row, math.inf, max_height)
    detail_sigma = 0.0
    if optics.unit == "mm":
        roughness = form_error - np.ptp(filter_edge(edge_mask, smooth_kernel))
        detail_sigma = np.clip(roughness, 0, _MAX_ROUGHNESS_MM)
    if ambiguous_mask.any():
        fibre_height = form_error - np.ptp(filter_edge(edge_mask & ~ambiguous_mask))
        detail_sigma = max(detail_sigma, fibre_height / math.sqrt(3))
    # A silhouette is the envelope of its wall. Like a master's size, a range has two such edges.
    wall_sigma = 2 * optics.bias.residual_sigma_px * traces.pixel_sizes[row]
    # Noise can only increase a range, by about five of its standard deviations.
    noise_sigma = 3 * spikes.noise_sigmas[row] * np.linalg.norm(kernel)
    correlated_sigma = np.linalg.norm(peak_errors - valley_errors)
    return form_error, math.hypot(correlated_sigma, noise_sigma, wall_sigma, detail_sigma)


def _compute_independent_errors(
    optics: Optics,
    shape: Shape,
    pseudo_inverses: np.ndarray,
    pixel_steps: np.ndarray,
    traces: EdgeTraces,
    spikes: Spikes,
) -> np.ndarray:
    """Returns the [shape, parameter, any] covariance factors of shapes of the type of `shape`.

    `pseudo_inverses` are [shape, parameter, caliper], and the [shape, caliper] complex
    `pixel_steps` are one pixel along the normals.
    """
    calipers_per_block = _NOISE_CORRELATION_LENGTH_PX * traces.pixel_sizes / traces.spacings
    noise_sigmas = spikes.noise_sigmas * np.sqrt(np.maximum(calipers_per_block, 1))
    bias_sigma_px = optics.bias.residual_sigma_px
    errors = [
        pseudo_inverses * noise_sigmas[:, None, None],
        pseudo_inverses @ np.abs(pixel_steps)[..., None] * bias_sigma_px,
    ]
    if isinstance(shape, Circle):
        # Oblique light shifts opposite sides in the same direction, which leaves no residual. The
        # centre is the mean of two edges, each with the residual sigma of the masters.
        shift_sigma_px = optics.bias.core_sigma_px or bias_sigma_px
        shift_jacobians = pseudo_inverses @ convert_to_xy(pixel_steps)
        errors.append(shift_jacobians * (shift_sigma_px / math.sqrt(2)))
    if isinstance(shape, Point):
        errors.append(traces.pixel_sizes[:, None, None] * [[0], [_TANGENTIAL_SIGMA_PX]])
    return np.concatenate(errors, axis=-1)


def _check_traces(traces: EdgeTraces, spikes: Spikes, inlier_mask: np.ndarray) -> np.ndarray:
    """Returns the [shape] statuses of edges that may be too rough or too sparse for a fit."""
    caliper_count = inlier_mask.shape[1]
    statuses = np.full(len(inlier_mask), "ok", object)
    smooth_counts = spikes.smooth_mask.sum(axis=1)
    max_gap = _MAX_GAP_FRACTION * caliper_count + 1
    for row in np.flatnonzero(caliper_count - smooth_counts > max_gap):
        if edge_outliers.measure_longest_gap(spikes.smooth_mask[row], traces.is_closed) > max_gap:
            statuses[row] = "edge_incomplete"
    statuses[smooth_counts < _MIN_EDGE_FRACTION * caliper_count] = "edge_incomplete"
    is_rough = spikes.noise_sigmas > _MAX_NOISE_PX * traces.pixel_sizes * max(traces.blur_px, 1)
    statuses[is_rough | (inlier_mask.sum(axis=1) < caliper_count / 2)] = "edge_missing"
    return statuses


def _fit_inliers(
    optics: Optics, batch: ShapeBatch, samples: EdgePoints, dust_size: float
) -> Iterator[ShapeFit | str]:
    """Yields each least-squares fit to the edge without its spikes and burrs, or a status.

    The arrays of `samples` are [shape, caliper].
    """
    first_shape, detected_mask = batch.shapes[0], samples.detected_mask
    distances = batch.compute_signed_distances(samples.points)
    traces = EdgeTraces(
        distances=distances if optics.body.is_dark else -distances,
        detected_mask=detected_mask,
        background_mask=samples.background_mask,
        is_closed=first_shape.is_closed,
        spacings=np.array([shape.length for shape in batch.shapes]) / distances.shape[1],
        pixel_sizes=np.vecdot(samples.pixel_sizes, detected_mask) / detected_mask.sum(axis=1),
        blur_px=samples.blur_px,
    )
    spikes = edge_outliers.find_spikes(traces)
    smooth_mask = spikes.smooth_mask
    inlier_mask = smooth_mask & ~edge_outliers.select_burrs(traces)

    # The robust fit is so near that one linear step reaches the least-squares shape.
    jacobians = batch.compute_jacobians(samples.points)
    pseudo_inverses = _compute_pseudo_inverse(jacobians, inlier_mask)
    steps = np.matvec(pseudo_inverses, distances)
    residuals = (distances - np.matvec(jacobians, steps)) * smooth_mask
    roughnesses = np.sqrt(np.vecdot(residuals, residuals) / np.maximum(smooth_mask.sum(axis=1), 1))
    point_errors = samples.compute_correlated_errors(optics)
    correlated_errors = pseudo_inverses @ point_errors
    independent_errors = _compute_independent_errors(
        optics, first_shape, pseudo_inverses, samples.pixel_sizes * samples.normals, traces, spikes
    )
    edge_bias_jacobians = np.matvec(pseudo_inverses, samples.pixel_sizes)
    dust_mask = np.zeros_like(smooth_mask)
    for row in range(len(dust_mask) if dust_size else 0):
        dust_mask[row] = edge_outliers.select_dust(traces, spikes, row, dust_size, dust_size)
    edge_mask = detected_mask & ~dust_mask
    is_complete = (edge_mask | dust_mask).all(axis=1).tolist()
    has_all_points = edge_mask.all(axis=1)
    rejected_mask = ~smooth_mask & samples.valid_mask

    for row, status in enumerate(_check_traces(traces, spikes, inlier_mask)):
        if status != "ok":
            yield status
            continue
        shape = batch.shapes[row].apply_step(steps[row])
        if isinstance(shape, Point):
            detected = row, detected_mask[row]
            correlated_errors[row, 1] = optics.compute_correlated_errors(
                samples.pixels[detected], 1j * samples.normals[detected], samples.on_top[detected]
            ).mean(axis=0)
        measure_form = None
        if isinstance(shape, Circle | Line) and is_complete[row]:
            measure_form = functools.partial(
                _measure_form_error,
                optics,
                shape,
                correlated_errors[row],
                jacobians[row],
                traces,
                spikes,
                row,
                edge_mask[row],
                point_errors[row],
            )
        kept = row, np.s_[:] if has_all_points[row] else edge_mask[row]  # a slice needs no copy
        noise_sigma = spikes.noise_sigmas.item(row)
        yield ShapeFit(
            shape,
            "ok",
            correlated_errors[row],
            independent_errors[row],
            measure_form,
            roughness=roughnesses.item(row),
            rejected_pixels=samples.pixels[row][rejected_mask[row]],
            blur_px=samples.blur_px,
            edge_bias_jacobian=edge_bias_jacobians[row],
            edge=FittedEdge(
                samples.points[kept], point_errors[kept], noise_sigma, is_complete[row]
            ),
        )


def _get_outside_status(optics: Optics, points: np.ndarray, normals: np.ndarray) -> str:
    """Returns the status of an edge whose [caliper] `points` leave the calibrated area."""
    pixels_xy = convert_to_xy(optics.project_edges(points, normals)[0])
    is_in_image = ((pixels_xy > optics.camera.low_px) & (pixels_xy < optics.camera.high_px)).all()
    return "outside_calibrated_area" if is_in_image else "outside_image"


def _refine_shapes(
    shot: MeasurementImage,
    batch: ShapeBatch,
    statuses: np.ndarray,
    caliper_count: int,
    search_range: float,
    blur_px: float | None,
) -> tuple[ShapeBatch, EdgePoints]:
    """Returns robust fits and their [shape, caliper] samples. Records failures in `statuses`.

    `blur_px` is None in the coarse pass, whose shapes may be far from their edges.
    """
    centres = batch.sample_points(caliper_count)
    normals = batch.compute_normals(centres)
    curvatures = np.repeat([shape.curvature for shape in batch.shapes], caliper_count)
    samples = measure_edge_points(
        shot, centres.ravel(), normals.ravel(), search_range, curvatures, blur_px or 1.0
    ).map_arrays(lambda array: array.reshape(centres.shape))
    is_outside = samples.valid_mask.sum(axis=1) < (1 - _MAX_GAP_FRACTION) * caliper_count
    for index in np.flatnonzero(is_outside & (statuses == "ok")):
        statuses[index] = _get_outside_status(shot.optics, centres[index], normals[index])
    is_missing = samples.detected_mask.sum(axis=1) < caliper_count / 2
    statuses[is_missing & (statuses == "ok")] = (
        "edge_missing" if shot.status == "ok" else shot.status
    )
    if "ok" in statuses:
        points = np.where(samples.detected_mask, samples.points, centres)
        mask = samples.detected_mask & (statuses == "ok")[:, None]
        min_sigma = MIN_NOISE_PX * shot.optics.pixel_size
        for use_l1 in (False,) if blur_px else (True, True, False):
            batch = _fit_robustly(batch, points, mask, min_sigma, use_l1)
    return batch, samples


def _fit_batch(
    shot: MeasurementImage,
    expected: Sequence[Shape],
    caliper_count: int,
    search_range: float,
    dust_size: float,
    blur_px: float | None,
) -> list[ShapeFit]:
    """Returns the fits, after a coarse pass unless `blur_px` is known."""
    optics = shot.optics
    statuses = np.full(len(expected), "ok", object)
    batch = ShapeBatch(expected)
    expected_points = batch.sample_points(8)
    max_displacement = 1.5 * search_range + 2 * optics.pixel_size
    coarse_count = min(max(caliper_count // 3, _MIN_COARSE_CALIPERS), _MAX_COARSE_CALIPERS)
    if blur_px:
        max_displacement = _MAX_ALIGNED_DISPLACEMENT_PX * optics.pixel_size
    for count in (min(coarse_count, caliper_count), caliper_count)[bool(blur_px) :]:
        batch, samples = _refine_shapes(shot, batch, statuses, count, search_range, blur_px)
        blur_px = samples.blur_px
        displacements = np.abs(batch.compute_signed_distances(expected_points)).max(axis=1)
        is_displaced = ~(displacements < max_displacement) & (statuses == "ok")
        if is_displaced.any():
            statuses[is_displaced] = "edge_missing"
            shapes = np.where(is_displaced, np.array(expected), np.array(batch.shapes))
            batch = ShapeBatch(shapes.tolist())
        if "ok" not in statuses:
            return list(map(ShapeFit, expected, statuses))
    is_ok = statuses == "ok"
    if not is_ok.all():
        batch = ShapeBatch(list(itertools.compress(batch.shapes, is_ok)))
        samples = samples.map_arrays(lambda array: array[is_ok])
    fits = _fit_inliers(optics, batch, samples, dust_size)
    results = [next(fits) if status == "ok" else status for status in statuses]
    return [
        ShapeFit(shape, result) if isinstance(result, str) else result
        for shape, result in zip(expected, results, strict=True)
    ]


def fit_shapes(
    shot: MeasurementImage,
    expected: Sequence[Shape],
    search_range: float,
    dust_size: float = 0.0,
    aligned_blur_px: float | None = None,
) -> list[ShapeFit]:
    """Returns `fit_shape` of one shape at several poses, in a fraction of the time.

    The poses share their estimates of blur and contrast. `aligned_blur_px` is the photo's blur, if
    most of the shapes lie on their edges already, which saves those the search.
    """
    if not expected:
        return []
    length_px = expected[0].length / shot.optics.pixel_size
    caliper_count = int(np.clip(length_px * _CALIPERS_PER_PX, 8, _MAX_CALIPERS))

    def fit_batches(
        shapes: Iterable[Shape], max_distance: float, blur_px: float | None
    ) -> Iterator[ShapeFit]:
        for batch in itertools.batched(shapes, _MAX_BATCH_CALIPERS // caliper_count):
            yield from _fit_batch(shot, batch, caliper_count, max_distance, dust_size, blur_px)

    if not aligned_blur_px:
        return list(fit_batches(expected, search_range, None))
    aligned_range = min(_ALIGNED_RANGE_PX * shot.optics.pixel_size, search_range)
    fits = list(fit_batches(expected, aligned_range, aligned_blur_px))
    indices = [index for index, fit in enumerate(fits) if not (fit.edge and fit.edge.is_complete)]
    refits = fit_batches((expected[index] for index in indices), search_range, None)
    for index, fit in zip(indices, refits, strict=True):
        fits[index] = fit
    return fits


def fit_shape(
    shot: MeasurementImage, expected: Shape, search_range: float, dust_size: float = 0.0
) -> ShapeFit:
    """Returns the fit to the edge that is within `search_range` of `expected`, on the plane.

    An outward spike that is at most `dust_size` long and high is not part of the edge.
    """
    return fit_shapes(shot, [expected], search_range, dust_size)[0]


def locate_clicked_point(optics: Optics, pixel: complex) -> ShapeFit:
    """Returns the point at `pixel` on the top face, for a click that is not on an edge."""
    pixels = np.full(2, pixel)
    axes = np.array([1, 1j])
    _, top = optics.unproject_to_faces(pixels)
    point = Point(complex(top[0]), 1, optics.pixel_size)
    if not optics.camera.is_in_valid_region(convert_to_xy(pixels)).all():
        return ShapeFit(point, "outside_calibrated_area")
    correlated_errors = optics.compute_correlated_errors(pixels, axes, np.ones(2, bool))
    pixel_sizes = np.abs(optics.compute_normal_gradients(pixels, axes))
    return ShapeFit(point, "ok", correlated_errors, _CLICK_SIGMA_PX * np.diag(pixel_sizes))
