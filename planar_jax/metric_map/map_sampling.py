"""Samples a fit on grids that are fast to interpolate: the map, its valid region and covariance."""

import dataclasses

import cv2
import numpy as np
import scipy.ndimage
import scipy.sparse
import scipy.spatial

from metrology_core.errors import InputError
from metrology_core.runtime.threads import limit_blas_threads
from planar_jax.boards.patterns import get_grid_points, group_by_camera
from planar_jax.metric_map import projection
from planar_jax.metric_map.board_motion import add_registration_errors
from planar_jax.metric_map.fitting import Fit
from planar_jax.plane_map import PlaneMap, make_grid

_MAP_CELL_COUNT = 128  # along the domain's long side
_COVARIANCE_CELL_COUNT = 48
_MASK_CELLS_PER_MAP_CELL = 4  # along each axis
_MAX_NEWTON_STEPS = 15

# The valid region extends a margin beyond the points' convex hull, but only up to a maximum
# distance from the nearest point: the larger of the two below.
_HULL_MARGIN_PITCHES = 1.1
_MAX_POINT_DISTANCE_PITCHES = 3.0
_MAX_POINT_DISTANCE_HALF_DIAGONALS = 0.25
_MAX_SPLINE_ERROR_PX = 0.01  # against the fitted model

# About half of the shift that curved grid lines cause, which the detector corrects only in part.
_DETECTOR_BIAS_PX = 0.002
_DETECTOR_BIAS_CUTOFF_FREQUENCY = 1.0
_DETECTOR_BIAS_BASIS_COUNT = 60

_SAMPLED_PAIR_COUNT = 2500
_MAX_COMPONENTS = 160
_RETAINED_VARIANCE_FRACTION = 0.98


class _CameraSampler:
    """Inverts one camera's fitted projection on grids of pixels."""

    def __init__(self, fit: Fit, camera_index: int) -> None:
        problem = fit.problem
        self._name = problem.camera_names[camera_index]
        self._photos = group_by_camera(problem.photos)[self._name]
        self._domain = problem.domains[camera_index]
        self._parameters = fit.parameters
        self._lens_indices = problem.layout.lens[camera_index]
        self._field_indices = problem.layout.field_coefficients[camera_index]
        inlier_mask = (problem.point_cameras == camera_index) & fit.inlier_mask
        self._pixels = problem.pixels[inlier_mask]
        self._plane_points = fit.linearisation.plane_points[inlier_mask]
        self._noise_px = float(fit.prior.noise_px / fit.weights[inlier_mask].max())
        self._pixel_tree = scipy.spatial.KDTree(self._pixels)

    def _make_domain_grid(self, cell_count: int) -> np.ndarray:
        """Returns [column, row, 2] pixels, with `cell_count` cells along the long side."""
        size_px = self._domain.high_px - self._domain.low_px
        shape = np.maximum(np.round(cell_count * size_px / size_px.max()), 4).astype(int) + 1
        return make_grid(self._domain.low_px, self._domain.high_px, tuple(shape))

    @np.errstate(all="ignore")  # Newton's method may diverge far from the observed points
    def _unproject_grid(self, grid_px: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Inverts the projection at [column, row, 2] pixels, by Newton's method.

        Returns:
            [column, row, 2] plane coordinates in pitches, the projection's
            [column, row, 2, PARAMETER_COUNT] Jacobians there, and [column, row] whether the map is
            invertible. Where it is not, the first two are copied from the nearest node where it is.
        """
        domain = self._domain
        pixels = grid_px.reshape(-1, 2)
        shifts_px = domain.compute_shifts_px(pixels, self._parameters[self._field_indices])
        targets = (pixels - shifts_px - domain.centre_px) / domain.half_diagonal_px
        distances_px, nearest = self._pixel_tree.query(pixels)
        # Each node is the origin of a board, whose translation is the unknown.
        parameters = np.zeros((len(pixels), projection.PARAMETER_COUNT))
        parameters[:, projection.LENS] = self._parameters[self._lens_indices]
        parameters[:, projection.TRANSLATION] = self._plane_points[nearest]
        jacobians = np.zeros((len(pixels), 2, projection.PARAMETER_COUNT))
        unconverged = np.arange(len(pixels))
        for _ in range(_MAX_NEWTON_STEPS):
            node_count = len(unconverged)
            image_points, jacobians[unconverged], _ = projection.project_points(
                parameters[unconverged], np.zeros((node_count, 2)), np.ones(node_count)
            )
            residuals = targets[unconverged] - image_points
            has_converged = np.abs(residuals).max(axis=1) < 1e-9
            unconverged = unconverged[~has_converged]
            if not len(unconverged):
                break
            steps = np.linalg.solve(
                jacobians[unconverged][..., projection.TRANSLATION] + 1e-15 * np.eye(2),
                residuals[~has_converged, :, None].clip(-0.2, 0.2),
            )
            steps = np.nan_to_num(steps[..., 0]).clip(-1e4, 1e4)
            parameters[unconverged, projection.TRANSLATION] += steps

        orientations = np.sign(np.linalg.det(jacobians[..., projection.TRANSLATION]))
        is_invertible = orientations == orientations[distances_px.argmin()]
        is_invertible[unconverged] = False
        is_invertible = is_invertible.reshape(grid_px.shape[:2])
        nearest_invertible = scipy.ndimage.distance_transform_edt(
            ~is_invertible, return_distances=False, return_indices=True
        )
        indices = np.ravel_multi_index(nearest_invertible, is_invertible.shape)
        return parameters[indices, projection.TRANSLATION], jacobians[indices], is_invertible

    def _compute_support_mask(self, cell_centres_px: np.ndarray) -> np.ndarray:
        """Returns [column, row] whether each cell is among, or just beyond, the observed points."""
        pitch_px = np.median([grid.fit_pitches() for grid in get_grid_points(self._photos)])
        origin_px = cell_centres_px[0, 0]
        cell_size_px = cell_centres_px[1, 1] - origin_px
        cells = np.round((self._pixels - origin_px) / cell_size_px).astype(np.int32)[:, ::-1]
        cells = cells.clip(0, np.array(cell_centres_px.shape[1::-1]) - 1).astype(np.int32)
        hull_image = np.ones(cell_centres_px.shape[:2], np.uint8)
        cv2.fillConvexPoly(hull_image, cv2.convexHull(cells), (0,))
        point_image = np.ones_like(hull_image)
        point_image[cells[:, 1], cells[:, 0]] = 0
        hull_distances_px, point_distances_px = (
            cv2.distanceTransform(image, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) * cell_size_px.mean()
            for image in (hull_image, point_image)
        )
        margin_px = _HULL_MARGIN_PITCHES * pitch_px + cell_size_px.max()
        max_distance_px = max(
            _MAX_POINT_DISTANCE_PITCHES * pitch_px,
            _MAX_POINT_DISTANCE_HALF_DIAGONALS * self._domain.half_diagonal_px,
        )
        return (hull_distances_px <= margin_px) & (point_distances_px <= max_distance_px)

    def build_plane_map(self, pitch_mm: float) -> PlaneMap:
        """Returns the map and its valid region, with zero covariance."""
        low_px = self._domain.low_px
        high_px = self._domain.high_px
        grid_px = self._make_domain_grid(_MAP_CELL_COUNT)
        covariance_shape = (*self._make_domain_grid(_COVARIANCE_CELL_COUNT).shape, 1)
        plane_map = PlaneMap(
            name=self._name,
            image_size=self._photos[0].image_size,
            low_px=low_px,
            high_px=high_px,
            grid_points_mm=self._unproject_grid(grid_px)[0] * pitch_mm,
            valid_region_mask=np.ones((1, 1), bool),
            covariance_factor_mm=np.zeros(covariance_shape, np.float32),
            noise_px=self._noise_px,
        )

        # Exclude the cells where the projection is not invertible or the spline is inaccurate.
        cell_centres_px = (grid_px[1:, 1:] + grid_px[:-1, :-1]) / 2
        exact_points, jacobians, mask = self._unproject_grid(cell_centres_px)
        errors = plane_map.unproject_pixels(cell_centres_px) / pitch_mm - exact_points
        image_errors = np.matvec(jacobians[..., projection.TRANSLATION], errors)
        errors_px = np.linalg.norm(image_errors * self._domain.half_diagonal_px, axis=-1)
        mask &= errors_px < max(_MAX_SPLINE_ERROR_PX, self._noise_px / 5)

        for axis in (0, 1):
            mask = mask.repeat(_MASK_CELLS_PER_MAP_CELL, axis=axis)
        half_cell_px = (high_px - low_px) / mask.shape / 2
        mask_centres_px = make_grid(low_px + half_cell_px, high_px - half_cell_px, mask.shape)
        mask &= self._compute_support_mask(mask_centres_px)
        if not mask.any():
            reason = "the points detected by this camera give no invertible map"
            raise InputError(self._photos[0].name, reason, "Spread more points over the image")
        return dataclasses.replace(plane_map, valid_region_mask=mask)

    def propagate_covariance(self, factor: np.ndarray) -> np.ndarray:
        """Returns the [column, row, 2, component] plane factor of a [shared, component] one."""
        grid_px = self._make_domain_grid(_COVARIANCE_CELL_COUNT)
        _, jacobians, _ = self._unproject_grid(grid_px)
        jacobians = jacobians.reshape(-1, 2, projection.PARAMETER_COUNT).astype(np.float32)
        basis = self._domain.evaluate_basis(grid_px.reshape(-1, 2)).astype(np.float32)
        basis = basis / self._domain.half_diagonal_px
        image_factor = jacobians[..., projection.LENS] @ factor[self._lens_indices]
        image_factor += (basis @ factor[self._field_indices]).swapaxes(0, 1)
        plane_factor = np.linalg.inv(jacobians[..., projection.TRANSLATION]) @ image_factor
        return plane_factor.reshape(*grid_px.shape, -1)


def _add_camera_centres(maps: list[PlaneMap], fit: Fit, pitch_mm: float) -> list[PlaneMap]:
    """Returns the maps with their camera centres, whose errors share 3 components per camera."""
    indices = fit.problem.layout.camera_centre
    centres_mm = fit.parameters[indices] * pitch_mm
    heights = 1 / fit.parameters[indices[:, 2]]
    centres_mm[:, 2] = heights * pitch_mm
    factor_mm = fit.posterior.covariance_factor[indices] * pitch_mm
    factor_mm[:, 2] *= -(heights[:, None] ** 2)
    square_factor_mm = np.linalg.qr(factor_mm.reshape(indices.size, -1).T).R.T
    return [
        dataclasses.replace(camera, camera_centre_mm=centre_mm, centre_covariance_factor_mm=rows)
        for camera, centre_mm, rows in zip(
            maps, centres_mm, np.split(square_factor_mm, len(maps)), strict=True
        )
    ]


def _sample_distance_errors(maps: list[PlaneMap]) -> np.ndarray:
    """Returns [pair, component] errors of distances of all lengths, each of unit variance."""
    rng = np.random.default_rng(0)
    # Pairs within each camera, and between each camera and the previous one.
    camera_pairs = [*zip(maps, maps, strict=True), *zip(maps[1:], maps, strict=False)]
    pair_count = _SAMPLED_PAIR_COUNT // len(camera_pairs)
    error_blocks = []
    for map_a, map_b in camera_pairs:
        pixels_a = map_a.sample_pixels(pair_count, rng)
        pixels_b = map_b.sample_pixels(pair_count, rng)
        if map_a is map_b:
            length_fractions = np.minimum(10 ** rng.uniform(-1.5, 0.5, (pair_count, 1)), 1)
            pixels_b = pixels_a + (pixels_b - pixels_a) * length_fractions
        directions = map_b.unproject_pixels(pixels_b) - map_a.unproject_pixels(pixels_a)
        errors_a = map_a.compute_error_components_mm(pixels_a, directions)
        errors_b = map_b.compute_error_components_mm(pixels_b, directions)
        error_blocks.append(errors_b - errors_a)
    errors = np.concatenate(error_blocks)
    return errors / (np.linalg.norm(errors, axis=1, keepdims=True) + 1e-30)


def _reduce_covariance_rank(maps: list[PlaneMap]) -> list[PlaneMap]:
    """Returns the maps with only the principal components of short and long distances' errors."""
    errors = _sample_distance_errors(maps)
    # A randomised range finder: the full decomposition would take most of a second.
    basis = errors[:: max(len(errors) // (2 * _MAX_COMPONENTS), 1)].T
    basis = np.linalg.qr(errors.T @ (errors @ basis))[0]
    projected_errors = errors @ basis
    variances, eigenvectors = np.linalg.eigh(projected_errors.T @ projected_errors)
    fractions = np.cumsum(variances[::-1]) / np.square(errors).sum()
    required_rank = int(np.sum(fractions < _RETAINED_VARIANCE_FRACTION)) + 1
    rank = min(required_rank, len(fractions), _MAX_COMPONENTS)
    # The retained components are scaled up to make up for the discarded variance.
    reduction = basis @ eigenvectors[:, ::-1][:, :rank] / np.sqrt(fractions[rank - 1])
    reduction = reduction.astype(np.float32)
    return [
        dataclasses.replace(camera, covariance_factor_mm=camera.covariance_factor_mm @ reduction)
        for camera in maps
    ]


def _build_detector_bias_factor(fit: Fit) -> np.ndarray:
    """Returns the [shared, component] factor of a smooth detector bias, which no residual shows."""
    layout = fit.problem.layout
    sigmas = np.zeros(layout.shared_count)
    lowest_frequencies = slice(_DETECTOR_BIAS_BASIS_COUNT)
    for domain, indices in zip(fit.problem.domains, layout.field_coefficients, strict=True):
        unit_sigmas = domain.compute_prior_sigmas(_DETECTOR_BIAS_CUTOFF_FREQUENCY)
        sigmas[indices[:, lowest_frequencies]] = _DETECTOR_BIAS_PX * unit_sigmas[lowest_frequencies]
    return scipy.sparse.diags_array(sigmas).tocsc()[:, np.flatnonzero(sigmas)].toarray()


@limit_blas_threads()
def build_plane_maps(fit: Fit, pitch_mm: float, with_covariance: bool = True) -> list[PlaneMap]:
    """Returns each camera's map. If `with_covariance` is false, the covariance is zero."""
    samplers = [_CameraSampler(fit, index) for index in range(len(fit.problem.camera_names))]
    maps = [sampler.build_plane_map(pitch_mm) for sampler in samplers]
    if not with_covariance:
        return maps
    factor = np.hstack([fit.posterior.covariance_factor, _build_detector_bias_factor(fit)])
    factor = (factor * pitch_mm).astype(np.float32)
    maps = [
        dataclasses.replace(plane_map, covariance_factor_mm=sampler.propagate_covariance(factor))
        for sampler, plane_map in zip(samplers, maps, strict=True)
    ]
    if fit.problem.is_tilted.any():
        maps = _add_camera_centres(maps, fit, pitch_mm)
    return add_registration_errors(_reduce_covariance_rank(maps), fit, pitch_mm)
