"""Fits each stud's base, tip and sheet in 3D to its keypoints and shadow edges in all views.

The lamps' errors and the sheet's curvature are nuisance parameters. Their prior variances are
estimated from the residuals, so a rig that departs from its description gets larger sigmas.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diss_jax.inspection import stud_model
from diss_jax.inspection.shadow_edges import View, locate_edges, search_shadows
from diss_jax.inspection.shadow_sides import ShadowSides, SpatterScores
from diss_jax.inspection.stud_model import (
    BASE,
    CURVATURE,
    INVERSE_DISTANCE,
    POSE,
    PROFILE,
    SLOPE,
    TIP,
    Lighting,
    ShadowOutline,
    normalise_vectors,
)

_TIP_HEIGHT_FRACTIONS = np.linspace(0.4, 1.4, 26)  # searched along the ray of a single view
_STEP_FRACTIONS = (1 / 7, 1 / 14, 1 / 24)  # each pass's caliper step, in radii
_SIDE_STEP_FRACTION = 1 / 11
_MIN_STEP_PX = 0.5
_REWEIGHTING_COUNT = 3  # per pass
# Nearer to the base than its radius plus this fraction of its length, a shadow may fall on the
# flange or the weld bead.
_FOOT_MARGIN = 0.25
_OCCLUSION_MARGIN_PX = 3.0
_MIN_EDGE_SIGMA_PX = 0.1
_SHADOW_SIGMA_PX = 0.1  # of a whole shadow's position, from the sheet's roughness
_OUTLIER_SIGMAS = 4.0
_MAX_EDGE_SIGMA_STEPS = 2.0  # edges at random within a caliper give about 5
_MIN_SHADOW_EDGES = 4
MIN_SHADOW_COUNT = 3  # one for the length, and one for each of the sheet's slopes
_SLOPE_SIGMA = 0.15

# The nuisance parameters' initial sigmas, and those that the estimates shrink towards.
_CURVATURE_SIGMAS_PER_MM = (3e-4, 2e-5)
_INVERSE_DISTANCE_SIGMAS_PER_MM = (1 / 400, 1 / 20_000)
_ROTATION_SIGMAS_RAD = (0.02, 0.003)
_ANGLE_SIGMAS_RAD = (0.01, 0.003)
# The studs share their lamps, so their variance has only about eight degrees of freedom. This is
# the squared ratio of Student's to the normal 95% quantile for those.
_LAMP_VARIANCE_FACTOR = 1.4


class StudPriors(NamedTuple):
    """What the stations file states. Each array is [stud]."""

    lengths_mm: np.ndarray  # only the scale of the search
    heights_mm: np.ndarray
    height_sigmas_mm: np.ndarray  # used only for a stud that a single view shows


@dataclasses.dataclass(frozen=True)
class StudFit:
    """One stud's solution, in the world frame.

    Attributes:
        pose: [8] the base and tip in mm, and the sheet's dz/dx and dz/dy.
        correlated_errors: [8, source] from the calibration.
        independent_errors: [8, 8] a factor of the remaining covariance.
        keypoint_residual: The largest residual of a keypoint, in standard deviations.
        has_shadows: Whether at least `MIN_SHADOW_COUNT` shadows match. Otherwise none is used.
        edges_px: Each view's [edge, 2] shadow edges that the fit used.
        spatter: What the shadows' sides show of spatter at each point of the stud's surface.
        spatter_mm: The [3] position of the spatter, if they show any.
    """

    pose: np.ndarray
    correlated_errors: np.ndarray
    independent_errors: np.ndarray
    keypoint_residual: float
    has_shadows: bool
    edges_px: list[np.ndarray]
    spatter: SpatterScores
    spatter_mm: np.ndarray | None


class _KeypointRays:
    """The rays of the observed keypoints. The leading axes are [stud, view, keypoint]."""

    def __init__(self, views: Sequence[View]) -> None:
        self.mask = np.stack([view.stud_mask for view in views], axis=1)  # [stud, view]
        self._centres_mm = np.array([view.camera.centre_mm for view in views])[:, None]
        self._centre_errors_mm = np.array([view.camera.centre_errors_mm for view in views])[:, None]
        self._plane_mm = np.stack([view.unproject_pixels(view.points_px) for view in views], 1)
        self._plane_errors_mm = np.stack([view.compute_errors(view.points_px) for view in views], 1)
        jacobians = np.stack([view.compute_jacobians(view.points_px) for view in views], 1)
        sigma_px = np.stack([view.sigma_px for view in views], 1)
        weights = np.where(self.mask[..., None], 1 / np.maximum(sigma_px, 1e-3), 0)
        self._whitening = np.linalg.inv(jacobians) * weights[..., None, None]

    def triangulate_points(self, heights_mm: np.ndarray) -> np.ndarray:
        """Returns [stud, keypoint, 3] points; on a single ray, those at `heights_mm`."""
        rays = normalise_vectors(self._plane_mm - self._centres_mm)
        projectors = np.eye(3) - rays[..., None] * rays[..., None, :]
        projectors *= self.mask[..., None, None, None]
        height_weights = np.diag([0, 0, 1e-6])
        targets = np.matvec(projectors, self._plane_mm).sum(axis=1)
        targets += heights_mm[..., None] * height_weights[2]
        return np.linalg.solve(projectors.sum(axis=1) + height_weights, targets[..., None])[..., 0]

    def linearise_keypoints(self, parameters: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns whitened [stud, row] residuals, and their derivatives by parameter and source."""
        stud_count, parameter_count = parameters.shape
        rays = parameters[:, None, : TIP.stop].reshape(-1, 1, 2, 3) - self._centres_mm
        fractions = -rays[..., 2:] / self._centres_mm[..., 2:]  # of the way to the plane
        residuals_mm = self._centres_mm + rays / fractions - self._plane_mm
        along_ray = np.eye(2, 3) - (rays[..., :2] / rays[..., 2:])[..., None] * [0, 0, 1]
        by_point = self._whitening @ along_ray / fractions[..., None]
        jacobian = np.zeros((*by_point.shape[:-1], parameter_count))
        jacobian[:, :, 0, :, BASE] = by_point[:, :, 0]
        jacobian[:, :, 1, :, TIP] = by_point[:, :, 1]
        ray_errors_mm = self._plane_errors_mm - self._centre_errors_mm
        ray_errors_mm = self._centre_errors_mm + fractions[..., None] * ray_errors_mm
        residuals = np.matvec(self._whitening, residuals_mm[..., :2]).reshape(stud_count, -1)
        return (
            residuals,
            jacobian.reshape(*residuals.shape, -1),
            (-by_point @ ray_errors_mm).reshape(*residuals.shape, -1),
        )


class _Edges(NamedTuple):
    """Measured shadow edges. The leading axes are [stud, shadow, caliper]."""

    pixels: np.ndarray  # [..., 2], NaN where there is none
    plane_points_mm: np.ndarray  # [..., 3]
    mm_per_px: np.ndarray  # [...] the residual of an edge that is displaced by one pixel


def _measure_edges(
    view: View,
    levels: np.ndarray,
    points_mm: np.ndarray,
    normals: np.ndarray,
    radii_mm: np.ndarray,
    step_fraction: float,
) -> _Edges:
    """Returns one view's edges near the predicted `points_mm` of a `ShadowOutline`."""
    centres_px, pixel_from_plane = view.approximate_pixels(points_mm)  # only for the calipers
    jacobians = np.linalg.inv(pixel_from_plane[:, :, len(stud_model.CALIPER_AXES) // 2].mT)
    gradients = normals[..., :2] @ jacobians
    radii_px = radii_mm[:, None, None] / np.linalg.norm(jacobians, axis=-2).min(-1, keepdims=True)
    step_lengths_px = np.maximum(step_fraction * radii_px, _MIN_STEP_PX)[..., None]
    pixels = locate_edges(view, levels, centres_px, step_lengths_px * normalise_vectors(gradients))

    base_px, tip_px = view.points_px.swapaxes(0, 1)[:, :, None, None]
    shaft_px = tip_px - base_px
    fractions = np.vecdot(pixels - base_px, shaft_px) / (np.vecdot(shaft_px, shaft_px) + 1e-9)
    from_shaft_px = pixels - base_px - fractions.clip(0, 1)[..., None] * shaft_px
    is_visible = np.linalg.norm(from_shaft_px, axis=-1) > radii_px + _OCCLUSION_MARGIN_PX
    pixels[~is_visible] = np.nan
    return _Edges(pixels, view.unproject_pixels(pixels), np.linalg.norm(gradients, axis=-1) + 1e-9)


class _Solver:
    """Gauss-Newton iterations for a batch of studs, which measure the edges anew in each pass."""

    def __init__(self, views: Sequence[View], priors: StudPriors) -> None:
        self._views = views
        self._rays = _KeypointRays(views)
        self._levels = [view.measure_sheet_levels(priors.lengths_mm) for view in views]
        light_counts = [len(view.lights) for view in views]
        self._view_starts = np.cumsum(light_counts)[:-1]
        self._centres_mm = np.repeat([view.camera.centre_mm for view in views], light_counts, 0)

        has_one_view = self._rays.mask.sum(axis=1) == 1
        height_fractions = _TIP_HEIGHT_FRACTIONS if has_one_view.any() else np.ones(1)
        heights_mm = priors.heights_mm[:, None] + priors.lengths_mm[:, None] * [0, 1]
        bases_mm, tips_mm = self._rays.triangulate_points(heights_mm).swapaxes(0, 1)
        lowest_tips_mm = self._rays.triangulate_points(heights_mm[:, :1])[:, 1:]
        candidates_mm = lowest_tips_mm + height_fractions[:, None] * (
            tips_mm[:, None] - lowest_tips_mm
        )
        tips_mm, radii_mm = search_shadows(
            views, self._levels, bases_mm, candidates_mm, priors.lengths_mm
        )
        self._lighting = lighting = Lighting.from_views(views, tips_mm)
        self._parameters = np.zeros((len(bases_mm), lighting.angles.stop))
        self._parameters[:, BASE] = bases_mm
        self._parameters[:, TIP] = tips_mm
        self._parameters[:, PROFILE.start] = self._radii_mm = radii_mm
        self._foot_margins_mm = _FOOT_MARGIN * priors.lengths_mm

        self._prior_means = self._parameters.copy()
        self._prior_means[has_one_view, 2] = priors.heights_mm[has_one_view]
        sigmas = np.zeros_like(self._parameters)
        sigmas[:, : TIP.stop] = 100 * priors.lengths_mm[:, None]
        sigmas[has_one_view, 2] = np.maximum(priors.height_sigmas_mm[has_one_view], 1e-4)
        sigmas[:, SLOPE] = _SLOPE_SIGMA
        sigmas[:, PROFILE] = radii_mm[:, None] * stud_model.PROFILE_SIGMAS
        self._nuisance_groups = [
            (CURVATURE, _CURVATURE_SIGMAS_PER_MM),
            (INVERSE_DISTANCE, _INVERSE_DISTANCE_SIGMAS_PER_MM),
            (lighting.rotation, _ROTATION_SIGMAS_RAD),
            (lighting.angles, _ANGLE_SIGMAS_RAD),
        ]
        for group, (initial_sigma, _) in self._nuisance_groups:
            sigmas[:, group] = initial_sigma
        self._prior_variances = sigmas**2

    def _split_views(self, array: np.ndarray) -> list[np.ndarray]:
        return np.split(array, self._view_starts, axis=1)

    def _measure_all_edges(
        self, outline: ShadowOutline | ShadowSides, step_fraction: float
    ) -> _Edges:
        edges_by_view = [
            _measure_edges(view, levels, points_mm, normals, self._radii_mm, step_fraction)
            for view, levels, points_mm, normals in zip(
                self._views,
                self._levels,
                self._split_views(outline.points_mm),
                self._split_views(outline.normals),
                strict=True,
            )
        ]
        edges = _Edges(*(np.hstack(arrays) for arrays in zip(*edges_by_view, strict=True)))
        from_base_mm = outline.points_mm - self._parameters[:, None, None, BASE]
        foot_radii_mm = (self._radii_mm + self._foot_margins_mm)[:, None, None]
        edges.pixels[np.linalg.norm(from_base_mm, axis=-1) < foot_radii_mm] = np.nan
        return edges

    def _score_spatter(self, has_shadows: np.ndarray) -> list[SpatterScores]:
        """Returns each stud's scores, which are zero unless it `has_shadows`."""
        sides = ShadowSides.from_parameters(self._parameters, self._lighting)
        # With too small a radius, the stud's own outline would pass for a shadow's side.
        self._radii_mm = np.maximum(self._radii_mm, sides.radii_mm)
        edges = self._measure_all_edges(sides, _SIDE_STEP_FRACTION)
        rays = edges.plane_points_mm - self._centres_mm[:, None]
        points_mm = stud_model.intersect_sheet(self._parameters, edges.plane_points_mm, rays)
        offsets_mm = np.vecdot(sides.normals, points_mm - sides.points_mm)
        offsets_mm[np.isnan(edges.pixels[..., 0]) | ~has_shadows[:, None, None]] = np.nan
        return sides.score_spatter(offsets_mm, self._lighting)

    def _update_prior_variances(self, parameters: np.ndarray, covariance: np.ndarray) -> None:
        """Applies MacKay's evidence update to each nuisance group, pooled over the studs."""
        determined = 1 - np.linalg.diagonal(covariance) / self._prior_variances
        for group, (_, default_sigma) in self._nuisance_groups:
            square_sum = np.square(parameters[:, group]).sum() + default_sigma**2
            self._prior_variances[:, group] = square_sum / (determined[:, group].sum() + 1)

    def run_pass(self, step_fraction: float, is_last: bool) -> list[StudFit]:
        """Updates the parameters, and returns the fits if `is_last`."""
        parameters = self._parameters
        stud_count, parameter_count = parameters.shape
        outline = ShadowOutline.from_parameters(parameters, self._lighting)
        edges = self._measure_all_edges(outline, step_fraction)
        edge_mask = np.isfinite(edges.pixels[..., 0])
        residuals_mm, jacobian = outline.linearise_edges(
            parameters, edges.plane_points_mm, self._centres_mm
        )
        # The columns are the parameters and the residual.
        columns = [jacobian, residuals_mm[..., None]]
        keypoint_residuals, keypoint_jacobian, keypoint_errors = self._rays.linearise_keypoints(
            parameters
        )
        keypoint_columns = np.dstack([keypoint_jacobian, keypoint_residuals])
        columns = np.concatenate(columns, axis=-1) / edges.mm_per_px[..., None]
        columns[~edge_mask] = 0
        shift_columns = stud_model.CALIPER_AXES / edges.mm_per_px[..., None]
        shift_sigmas_mm = _SHADOW_SIGMA_PX * edges.mm_per_px.max(axis=-1)
        shift_precisions = np.eye(2) / shift_sigmas_mm[..., None, None] ** 2

        residuals_px = columns[..., -1]
        max_sigmas_px = np.full(stud_count, np.inf)
        if is_last:
            radii_px = self._radii_mm / np.median(edges.mm_per_px, axis=(1, 2))
            max_sigmas_px = _MAX_EDGE_SIGMA_STEPS * np.maximum(
                step_fraction * radii_px, _MIN_STEP_PX
            )
        for _ in range(_REWEIGHTING_COUNT):
            weights = _compute_edge_weights(residuals_px, edge_mask, max_sigmas_px)[..., None]
            # Each shadow's own shift is eliminated by its Schur complement.
            weighted_shifts = (weights * shift_columns).mT
            shifts = np.linalg.solve(
                weighted_shifts @ shift_columns + shift_precisions, weighted_shifts @ columns
            )
            weighted = weights * (columns - shift_columns @ shifts)
            weighted = weighted.reshape(stud_count, -1, parameter_count + 1)
            system = weighted.mT @ columns.reshape(weighted.shape)
            system += keypoint_columns.mT @ keypoint_columns
            precision = (
                system[:, :-1, :-1] + np.eye(parameter_count) / self._prior_variances[:, None]
            )
            covariance = np.linalg.inv(precision)
            gradient = system[:, :-1, -1] + (parameters - self._prior_means) / self._prior_variances
            step = -np.matvec(covariance, gradient)
            residuals_px = columns[..., -1] + np.vecdot(columns[..., :-1], step[:, None, None])
            self._update_prior_variances(parameters + step, covariance)
        self._parameters = parameters + step
        if not is_last:
            return []

        inlier_mask = weights[..., 0] > 0
        inlier_counts = inlier_mask.sum(axis=-1)
        means_px = np.where(inlier_mask[..., None], edges.pixels, 0).sum(axis=2)
        means_px /= np.maximum(inlier_counts, 1)[..., None]
        shadow_errors_mm = np.hstack(
            list(map(View.compute_errors, self._views, self._split_views(means_px)))
        )
        by_shadow = weighted.reshape(columns.shape)[..., :-1].mT @ (
            outline.normals / edges.mm_per_px[..., None]
        )
        gradient_errors = (by_shadow @ shadow_errors_mm).sum(axis=1)
        gradient_errors += keypoint_jacobian.mT @ keypoint_errors
        correlated_errors = -covariance[:, POSE] @ gradient_errors
        angles = self._lighting.angles
        lamp_errors = covariance[:, POSE, angles] / np.sqrt(self._prior_variances[:, None, angles])
        extra_covariance = (_LAMP_VARIANCE_FACTOR - 1) * lamp_errors @ lamp_errors.mT
        variances, directions = np.linalg.eigh(covariance[:, POSE, POSE] + extra_covariance)
        keypoint_residuals = keypoint_residuals + np.matvec(keypoint_jacobian, step)
        has_shadows = inlier_mask.any(axis=(1, 2))
        return [
            StudFit(
                self._parameters[index, POSE],
                correlated_errors[index],
                directions[index] * np.sqrt(variances[index].clip(0)),
                float(np.abs(keypoint_residuals[index]).max()),
                bool(has_shadows[index]),
                [
                    pixels[index][mask[index]]
                    for pixels, mask in zip(
                        self._split_views(edges.pixels), self._split_views(inlier_mask), strict=True
                    )
                ],
                spatter,
                spatter.locate_spatter(self._views, self._parameters[index]),
            )
            for index, spatter in enumerate(self._score_spatter(has_shadows))
        ]


def _compute_edge_weights(
    residuals_px: np.ndarray, edge_mask: np.ndarray, max_sigmas_px: np.ndarray
) -> np.ndarray:
    """Returns [stud, shadow, caliper] inverse variances: Tukey's, at each stud's robust scale.

    They are zero for a stud whose scale exceeds its `max_sigmas_px`, or that has too few shadows,
    since the sheet's texture also gives some edges.
    """
    magnitudes_px = np.where(edge_mask, np.abs(residuals_px), np.inf)
    ordered_px = np.sort(magnitudes_px.reshape(len(edge_mask), -1))
    medians_px = ordered_px[np.arange(len(edge_mask)), edge_mask.sum(axis=(1, 2)) // 2]
    sigmas_px = np.clip(1.48 * medians_px, _MIN_EDGE_SIGMA_PX, 1e3)
    scales_px = sigmas_px[:, None, None]
    weights = ((1 - (magnitudes_px / (_OUTLIER_SIGMAS * scales_px)) ** 2).clip(0) / scales_px) ** 2
    is_usable = (_count_shadows(weights > 0) >= MIN_SHADOW_COUNT) & (sigmas_px <= max_sigmas_px)
    return weights * is_usable[:, None, None]


def _count_shadows(inlier_mask: np.ndarray) -> np.ndarray:
    """Returns the [stud] number of shadows with enough [stud, shadow, caliper] inliers."""
    return (inlier_mask.sum(axis=-1) >= _MIN_SHADOW_EDGES).sum(axis=-1)


def fit_studs(views: Sequence[View], priors: StudPriors) -> list[StudFit]:
    """Returns each stud's fit. At least one view must show each stud."""
    solver = _Solver(views, priors)
    for step_fraction in _STEP_FRACTIONS[:-1]:
        solver.run_pass(step_fraction, False)
    return solver.run_pass(_STEP_FRACTIONS[-1], True)
