"""Fits the templates of a rigid object in closed form, and optimises their anchors.

Each template is a ridge regression from the features of slightly displaced patches to their
displacement. It is solved in its dual form, which gives leave-one-out errors at no further cost.
In this module, points and orientations are complex numbers x + iy, in input pixels.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
import scipy.ndimage

from diss_jax.models import Params
from diss_jax.models.precise import templates
from metrology_core.io.row_arrays import Rows, take_rows
from metrology_core.runtime.padding import iterate_padded_indices

_MIN_LABEL_COUNT = 3
_MIN_COMPLETE_FRACTION = 0.8  # of the labels must have every point; the others are excluded
# The cost of solving is cubic in the number of images.
_MAX_NORMAL_MAP_COUNT = 80
_MAX_PHOTO_COUNT = 240

_PATCH_BATCH_SIZE = 32
_PATCH_DISPLACEMENT_PX = 0.6
_PATCH_JITTER_SIGMA = 0.015  # of both the rotation, in radians, and the relative scale

_TEMPLATE_RIDGE = 0.2
# Each window's offset towards the object's centre, and its width. The wide ones reach the outline
# of a part that occludes its anchor.
_WINDOWS_PX = ((-8, 10), (0, 12), (8, 12), (0, 24), (14, 20))
_MAX_SCORE_WINDOW_WIDTH_PX = 12  # a wider window would score the surroundings
_MAX_MIRRORED_IMAGE_COUNT = 60
_MAX_MIRRORED_ERROR_RATIO = 1.1  # to the leave-one-out error without mirror images

_ANCHOR_RIDGE = 1.0
_ANCHOR_WINDOW_WIDTH_PX = 14
_SHIFT_BOUNDS = (-0.1, 0.65)  # as a fraction of the distance to the object's opposite end
_MAX_SHIFT_SUM = 0.7  # two anchors that are closer no longer determine the orientation
_SHIFT_ITERATIONS = 5
_CORRECTION_ITERATIONS = 4
_MAX_RESIDUAL_PX = 3.0  # a template's output is uninformative beyond this distance
_LABEL_TOLERANCE_PX = 0.5  # a label this close to the templates' estimate is not corrected
_MIN_ORIENTATION_RADIUS_PX = 3.0
_MIN_RIGID_CORRELATION = 0.5  # between two images, unless the labels already prove rigidity

_compute_patch_features = jax.jit(jax.vmap(templates.compute_edge_features, (0, None, 0, 0)))


@dataclasses.dataclass(frozen=True)
class TemplateImages:
    """Images of one kind, each with the index of its label."""

    images: Rows  # [image, size, size, 3]
    label_indices: np.ndarray  # [image]
    is_normals: bool

    def select_labels(self, sorted_indices: np.ndarray) -> Self:
        """Returns the images of the labels in `sorted_indices`, re-indexed by position in it."""
        mask = np.isin(self.label_indices, sorted_indices)
        return dataclasses.replace(
            self,
            images=take_rows(self.images, mask),
            label_indices=np.searchsorted(sorted_indices, self.label_indices[mask]),
        )


@dataclasses.dataclass(frozen=True)
class TemplateFit:
    """The result of `fit_templates`.

    Attributes:
        params: The parameters that `templates.refine_keypoints` reads.
        anchors_px: [label, keypoint, 2] corrected anchors; NaN for a label that lacks a point.
    """

    params: Params
    anchors_px: np.ndarray


class _Patches(NamedTuple):
    features: np.ndarray  # [image, patch, feature]
    targets: np.ndarray  # [image, patch, 2]: from the patch's centre to its anchor, in its frame
    label_indices: np.ndarray  # [image]


class _Window(NamedTuple):
    centre: complex
    width_px: float

    def build_variances(self) -> np.ndarray:
        """Returns the [feature] prior variances of the weights: a flat-topped bump of height 1."""
        cells = templates.CELL_CENTRES_PX[None] + 1j * templates.CELL_CENTRES_PX[:, None]
        variances = np.exp(-((np.abs(cells - self.centre) ** 2 / (2 * self.width_px**2)) ** 2))
        return np.tile(variances.ravel(), templates.DIRECTION_COUNT).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Template:
    mean: np.ndarray  # [feature]
    window: np.ndarray  # [feature]: each feature's weight in the template score
    weights: np.ndarray  # [feature, 2]
    residuals: np.ndarray  # [image]: from each anchor to its leave-one-out estimate
    correlation: float  # the median over pairs of images


def convert_to_complex(points: np.ndarray) -> np.ndarray:
    """Returns [...] complex numbers, given [..., 2] coordinates."""
    return points[..., 0] + 1j * points[..., 1]


def convert_to_xy(points: np.ndarray) -> np.ndarray:
    """Returns [..., 2] float32 coordinates, given [...] complex numbers."""
    return np.stack([points.real, points.imag], axis=-1).astype(np.float32)


def estimate_shape_and_orientations(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [keypoint] mean shape of [label, keypoint] points, and [label] unit rotations.

    NaN points are ignored. The shape is zero if it is too small to determine a rotation.
    """
    centred = np.nan_to_num(points - np.nanmean(points, axis=1, keepdims=True))
    shape = centred[np.isfinite(points).sum(axis=1).argmax()]
    for _ in range(3):  # generalised Procrustes analysis
        orientations = np.exp(1j * np.angle(centred @ shape.conj()))
        shape = (centred / orientations[:, None]).mean(axis=0)
    if np.abs(shape).max() < _MIN_ORIENTATION_RADIUS_PX:
        return np.zeros_like(shape), np.ones_like(orientations)
    mean_orientation = np.exp(1j * np.angle(orientations.sum()))
    return shape * mean_orientation, orientations / mean_orientation


def _sample_patches(
    image_set: TemplateImages, anchors: np.ndarray, orientations: np.ndarray
) -> _Patches:
    """Returns slightly displaced patches around [label] anchors."""
    rng = np.random.default_rng(0)
    image_count = len(image_set.images)
    patch_count = int(np.clip(160 // image_count, 3, 12))
    phases = rng.random((image_count, 1)) + np.arange(patch_count) / patch_count
    targets = _PATCH_DISPLACEMENT_PX * np.exp(2j * np.pi * phases)
    jitter = convert_to_complex(rng.normal(0, _PATCH_JITTER_SIGMA, (image_count, patch_count, 2)))
    jitter -= jitter.mean(axis=1, keepdims=True)
    patch_orientations = orientations[image_set.label_indices, None] * np.exp(jitter)
    centres = anchors[image_set.label_indices, None] - patch_orientations * targets
    centres_xy = convert_to_xy(centres.ravel())
    orientations_xy = convert_to_xy(patch_orientations.ravel())
    feature_batches = [
        _compute_patch_features(
            image_set.images[indices // patch_count],
            image_set.is_normals,
            centres_xy[indices],
            orientations_xy[indices],
        )
        for indices in iterate_padded_indices(targets.size, _PATCH_BATCH_SIZE)
    ]
    features = np.concatenate(feature_batches)[: targets.size]
    features = features.reshape(image_count, patch_count, -1)
    return _Patches(features, convert_to_xy(targets), image_set.label_indices)


def _sample_mirrored_patches(
    image_set: TemplateImages, anchors: np.ndarray, orientations: np.ndarray, axis: complex
) -> _Patches:
    """Like `_sample_patches`, for the object mirrored about its `axis`, given in its own frame."""
    images = np.asarray(image_set.images)[:, :, ::-1]
    return _sample_patches(
        dataclasses.replace(image_set, images=images),
        images.shape[2] - 1 - anchors.conj(),
        -np.conj(orientations * axis) / axis,
    )


def _solve_ridge_regression(
    features: np.ndarray,
    targets: np.ndarray,
    label_indices: np.ndarray,
    prior_variances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Regresses [image, patch, 2] targets on [image, patch, feature] features.

    Returns:
        The [feature, 2] weights, and the [image, 2] residuals: the mean prediction for each image
        when all the images of its label are left out.
    """
    feature_mask = prior_variances > 0
    design = features.reshape(-1, len(prior_variances))[:, feature_mask]
    flat_targets = targets.reshape(-1, 2)
    weighted_design = design * prior_variances[feature_mask]
    # The constant 1 is an intercept, which refits the mean when a label is left out.
    inverse = np.linalg.inv(weighted_design @ design.T + 1 + np.eye(len(design)))
    dual_weights = inverse @ flat_targets
    predictions = np.empty_like(flat_targets)
    for label_index in np.unique(label_indices):
        indices = np.flatnonzero(np.repeat(label_indices == label_index, targets.shape[1]))
        errors = np.linalg.solve(inverse[np.ix_(indices, indices)], dual_weights[indices])
        predictions[indices] = flat_targets[indices] - errors
    # Regularisation shrinks every prediction; dividing by the gain makes one step reach the anchor.
    gain = (predictions * flat_targets).sum(axis=0) / (flat_targets**2).sum(axis=0)
    gain = np.maximum(gain, 0.05)
    weights = np.zeros((len(prior_variances), 2), np.float32)
    weights[feature_mask] = weighted_design.T @ dual_weights.astype(np.float32) / gain
    return weights, predictions.reshape(targets.shape).mean(axis=1) / gain


def _estimate_feature_weights(patches: _Patches) -> np.ndarray:
    """Returns [feature] factors of the prior variance, for features that follow a displacement.

    Features that differ between images, as on a weld bead, get less. A few labels are too few for
    the regression to learn that of each feature, but enough after pooling adjacent features.
    """

    def pool_cells(values: np.ndarray, sigma_cells: float) -> np.ndarray:
        cells = values.reshape(-1, templates.CELL_COUNT, templates.CELL_COUNT)
        return scipy.ndimage.gaussian_filter(cells, (0, sigma_cells, sigma_cells)).ravel() + 1e-12

    features = patches.features
    noise = pool_cells(features.mean(axis=1).var(axis=0), 1.5)
    jacobian = patches.targets.reshape(-1, 2).T @ features.reshape(-1, features.shape[-1])
    signal = pool_cells((jacobian**2).sum(axis=0), 1.0)
    return np.sqrt(signal / signal.mean() + 0.1) / (noise / np.median(noise) + 0.3)


def _fit_template(patches: _Patches, windows: Sequence[_Window], ridge: float) -> _Template:
    """Returns an ensemble of one regression per window, weighted by leave-one-out error."""
    mean = patches.features.mean(axis=(0, 1))
    features = patches.features - mean
    feature_weights = _estimate_feature_weights(patches)
    weighted_energies = feature_weights * np.einsum("ipf,ipf->f", features, features)
    window_variances = np.stack([window.build_variances() for window in windows])
    solutions = []
    for variances in window_variances:
        penalty = ridge * np.average(weighted_energies, weights=variances) + 1e-12
        prior_variances = np.where(variances > 0.01, variances * feature_weights / penalty, 0)
        solutions.append(
            _solve_ridge_regression(
                features, patches.targets, patches.label_indices, prior_variances
            )
        )
    weights, residuals = map(np.stack, zip(*solutions, strict=True))
    # Few labels barely discriminate between windows; the cap stops many from selecting only one.
    exponent = min(len(set(patches.label_indices)) - 1, 12) / 4
    ensemble_weights = (np.mean(np.minimum(residuals**2, 4), axis=1) + 0.003) ** -exponent
    ensemble_weights /= ensemble_weights.sum(axis=0)  # [window, 2]
    window = ensemble_weights.mean(axis=1) @ np.stack(
        [
            _Window(centre, min(width_px, _MAX_SCORE_WINDOW_WIDTH_PX)).build_variances()
            for centre, width_px in windows
        ]
    )
    image_features = (features.mean(axis=1) + mean)[:, window > window.max() / 2]
    with np.errstate(invalid="ignore"):  # the correlation of a blank patch is undefined
        correlations = np.nan_to_num(np.corrcoef(image_features))
    return _Template(
        mean=mean,
        window=window / window.sum(),
        weights=(weights * ensemble_weights[:, None]).sum(axis=0),
        residuals=convert_to_complex((residuals * ensemble_weights[:, None]).sum(axis=0)),
        correlation=float(np.median(correlations[np.triu_indices(len(correlations), 1)])),
    )


def _build_anchor_matrix(shifts: np.ndarray) -> np.ndarray:
    """Returns the [keypoint, keypoint] matrix from points to anchors.

    It moves each point by its shift times twice its offset to the centroid.
    """
    identity = np.eye(len(shifts))
    return identity + 2 * shifts[:, None] * (1 / len(shifts) - identity)


def _find_inliers(values: np.ndarray, min_threshold: float) -> np.ndarray:
    """Returns the mask of complex `values` within 5 median deviations, or `min_threshold`."""
    deviations = np.abs(values - np.median(values.real) - 1j * np.median(values.imag))
    return deviations <= max(5 * np.median(deviations), min_threshold)


class _AnchorOptimiser:
    """Estimates the anchors: a shift for each keypoint, and a correction for each label."""

    def __init__(
        self, image_set: TemplateImages, points: np.ndarray, shift_partners: Sequence[int]
    ) -> None:
        self._image_set = image_set
        self._points = points  # [label, keypoint]
        self._shift_partners = list(shift_partners)
        self._corrections = np.zeros_like(points)
        self.shifts = np.zeros(points.shape[1])

    @property
    def anchors(self) -> np.ndarray:
        """The current [label, keypoint] anchors."""
        return self._points @ _build_anchor_matrix(self.shifts).T + self._corrections

    def _run_iteration(self, correct_labels: bool) -> list[_Template]:
        """Updates the anchors once, and returns each keypoint's template from before the update.

        The templates are strongly regularised, and their windows stay on the keypoints wherever
        the anchors move. If an anchor is not fixed relative to the visible features, its residuals
        grow with the object's length in the image, and their slope is the remaining shift. With
        `correct_labels`, the rest of a large residual is attributed to the label, and moves only
        that label's anchor.
        """
        anchors = self.anchors
        shape, orientations = estimate_shape_and_orientations(anchors)
        centroids = self._points.mean(axis=1, keepdims=True)
        # The derivative of each anchor with respect to its shift, in the object's frame.
        jacobians = 2 * (centroids - self._points) / orientations[:, None]
        keypoint_templates = []
        for index, jacobian in enumerate(jacobians.T):
            window = _Window(-self.shifts[index] * jacobian.mean(), _ANCHOR_WINDOW_WIDTH_PX)
            patches = _sample_patches(self._image_set, anchors[:, index], orientations)
            template = _fit_template(patches, [window], _ANCHOR_RIDGE)
            keypoint_templates.append(template)
            offsets = template.residuals / np.maximum(abs(template.residuals) / _MAX_RESIDUAL_PX, 1)
            if correct_labels:
                update = 0.8 * offsets * (abs(offsets) > _LABEL_TOLERANCE_PX)
                offsets = self._corrections[:, index] / orientations + update
            inlier_mask = _find_inliers(jacobian, 2.0) & _find_inliers(offsets, 3.0)
            centred_jacobian = jacobian - jacobian[inlier_mask].mean()
            shift_change = 0.0
            if self._shift_partners and shape.any():
                regressor = centred_jacobian[inlier_mask]
                covariance = np.vdot(regressor, offsets[inlier_mask]).real
                slope = covariance / (sum(abs(regressor) ** 2) + 2)
                new_shift = np.clip(self.shifts[index] + slope, *_SHIFT_BOUNDS)
                shift_change = new_shift - self.shifts[index]
                self.shifts[index] += shift_change
            if correct_labels:
                remainder = offsets - offsets[inlier_mask].mean() - shift_change * centred_jacobian
                self._corrections[:, index] = remainder * orientations
        if self._shift_partners:
            self.shifts = (self.shifts + self.shifts[self._shift_partners]) / 2
            self.shifts *= _MAX_SHIFT_SUM / max(np.sort(self.shifts)[-2:].sum(), _MAX_SHIFT_SUM)
        return keypoint_templates

    def optimise_anchors(self) -> bool:
        """Runs all iterations, and returns whether the object is rigid."""
        for _ in range(_SHIFT_ITERATIONS):
            keypoint_templates = self._run_iteration(correct_labels=False)
        # Label noise affects both axes of every point, so the smallest residual scale bounds it.
        residuals = convert_to_xy(np.array([template.residuals for template in keypoint_templates]))
        if np.quantile(np.abs(residuals), 0.68, axis=1).min() < _LABEL_TOLERANCE_PX / 2:
            return True
        for _ in range(_CORRECTION_ITERATIONS):
            keypoint_templates = self._run_iteration(correct_labels=True)
        min_correlation = min(template.correlation for template in keypoint_templates)
        return min_correlation >= _MIN_RIGID_CORRELATION


def _subsample_images(image_set: TemplateImages) -> TemplateImages:
    max_count = _MAX_NORMAL_MAP_COUNT if image_set.is_normals else _MAX_PHOTO_COUNT
    indices = np.sort(np.random.default_rng(0).permutation(len(image_set.images))[:max_count])
    return TemplateImages(
        image_set.images[indices], image_set.label_indices[indices], image_set.is_normals
    )


def _fit_keypoint_templates(image_set: TemplateImages, anchors: np.ndarray) -> list[_Template]:
    """Returns the final template of each keypoint, given [label, keypoint] anchors.

    An object with two keypoints may be symmetric about the line through them, as a stud is. Its
    mirror images then double a small training set, unless they raise the leave-one-out error.
    """
    shape, orientations = estimate_shape_and_orientations(anchors)
    image_count = len(image_set.images)
    may_be_symmetric = len(shape) == 2 and shape.any() and image_count <= _MAX_MIRRORED_IMAGE_COUNT
    keypoint_templates = []
    for position, keypoint_anchors in zip(shape, anchors.T, strict=True):
        inward_direction = -position / max(abs(position), 1)
        windows = [_Window(offset * inward_direction, width) for offset, width in _WINDOWS_PX]
        patches = _sample_patches(image_set, keypoint_anchors, orientations)
        template = _fit_template(patches, windows, _TEMPLATE_RIDGE)
        if may_be_symmetric:
            mirrored = _sample_mirrored_patches(image_set, keypoint_anchors, orientations, position)
            all_patches = _Patches(*map(np.concatenate, zip(patches, mirrored, strict=True)))
            symmetric = _fit_template(all_patches, windows, _TEMPLATE_RIDGE)
            max_error_px = _MAX_MIRRORED_ERROR_RATIO * np.abs(template.residuals).mean()
            if np.abs(symmetric.residuals[:image_count]).mean() <= max_error_px:
                template = symmetric
        keypoint_templates.append(template)
    return keypoint_templates


def fit_templates(
    image_sets: Sequence[TemplateImages], points_px: np.ndarray, shift_partners: Sequence[int]
) -> TemplateFit | None:
    """Returns the templates, or None if there are too few labels or the object is not rigid.

    Args:
        image_sets: The labelled images, one per label, then optionally photos aligned with them.
        points_px: [label, keypoint, 2].
        shift_partners: For each keypoint, the keypoint that must have the same anchor shift: its
            mirror image, or itself. If this is empty, the anchors are the keypoints.
    """
    complete_indices = np.flatnonzero(np.isfinite(points_px).all(axis=(1, 2)))
    if len(complete_indices) < max(_MIN_LABEL_COUNT, _MIN_COMPLETE_FRACTION * len(points_px)):
        return None
    label_indices = complete_indices[:_MAX_NORMAL_MAP_COUNT]
    points = convert_to_complex(points_px)
    image_sets = [_subsample_images(images.select_labels(label_indices)) for images in image_sets]
    optimiser = _AnchorOptimiser(image_sets[0], points[label_indices], shift_partners)
    is_rigid = optimiser.optimise_anchors()
    if not is_rigid:
        return None

    anchors = optimiser.anchors
    by_kind = {images.is_normals: _fit_keypoint_templates(images, anchors) for images in image_sets}
    # A kind with no images uses the templates of the labelled kind.
    default_templates = by_kind[image_sets[0].is_normals]
    template_table = [by_kind.get(is_normals, default_templates) for is_normals in (False, True)]
    anchors_from_points = _build_anchor_matrix(optimiser.shifts)

    # The keys are stored in model.npz.
    params = {
        "mean": [[template.mean for template in row] for row in template_table],
        "window": [[template.window for template in row] for row in template_table],
        "weights": [[template.weights for template in row] for row in template_table],
        "shape": convert_to_xy(estimate_shape_and_orientations(anchors)[0]),
        "anchors_from_points": anchors_from_points,
        "points_from_anchors": np.linalg.inv(anchors_from_points),
    }
    all_anchors = points @ anchors_from_points.T
    all_anchors[label_indices] = anchors
    return TemplateFit(
        {name: np.array(values, np.float32) for name, values in params.items()},
        convert_to_xy(all_anchors),
    )
