"""Estimates a precise model's error, and finds label outliers, from the training labels alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from diss_jax.datasets.examples import Split
from diss_jax.evaluation.prediction import score_network
from diss_jax.evaluation.scoring import Scores
from diss_jax.inference.model import Model
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.methods.precise.template_fitting import TemplateFit, TemplateImages, fit_templates
from diss_jax.models import Params
from diss_jax.models.precise.templates import refine_keypoints
from diss_jax.photometry import InputKind
from metrology_core.console import create_progress_bar
from metrology_core.runtime.padding import iterate_padded_indices
from metrology_core.runtime.threads import limit_blas_threads

_FOLD_COUNT = 5
_MAX_VALIDATED_LABELS = 100
_REFINEMENT_BATCH_SIZE = 8
_FINAL_VARIANCE_RATIO = 0.4  # the network's variance after the last stage, relative to the first
_SINGLE_PASS_VARIANCE_RATIO = 1.5  # the network's variance in one pass, relative to shifted windows
_PRIOR_IMAGE_COUNT = 2  # the weight of the prior that network and templates have equal variance
# A second copy of a rigid object has about the first one's confidence, and spatter up to 0.55.
_RIGID_SECOND_OBJECT_RATIO = 0.7
# An error is an outlier if it exceeds both this multiple of the median and this distance.
_OUTLIER_MEDIAN_RATIO = 5
_MIN_OUTLIER_INPUT_PX = 1.5


@dataclasses.dataclass(frozen=True)
class ValidationResult:
    """Held-out predictions, and the calibration derived from them.

    Attributes:
        scores: The scores of all labelled images. Labels that were not held out are NaN.
        split: The inputs of those predictions.
        uncertainty_by_kind: The calibration of each kind of image that has labels.
        template_weights: [kind, keypoint], the `template_share` parameter of `PreciseNetwork`.
    """

    scores: Scores
    split: Split
    uncertainty_by_kind: dict[InputKind, UncertaintyCalibration]
    template_weights: np.ndarray

    def compute_single_pass_weights(self) -> np.ndarray:
        """Returns `template_weights` for a network that no longer averages shifted windows."""
        scaled_weights = _SINGLE_PASS_VARIANCE_RATIO * self.template_weights
        return scaled_weights / (scaled_weights + 1 - self.template_weights)

    def select_held_out(self) -> tuple[Scores, Split]:
        """Returns `scores` and `split` for only the images that were held out."""
        indices = np.flatnonzero(np.isfinite(self.scores.labelled_px).any(axis=(1, 2)))
        return self.scores[indices], self.split[indices]


class _Fold(NamedTuple):
    held_out_indices: np.ndarray  # [label]
    template_params: Params  # fitted, anchor shifts included, without those labels


def _mask_labels(scores: Scores, mask: np.ndarray) -> Scores:
    """Returns `scores` with NaN labels where an [image] or [image, keypoint] mask is false."""
    labelled_px = np.where(mask.reshape(len(mask), -1, 1), scores.labelled_px, np.nan)
    return dataclasses.replace(scores, labelled_px=labelled_px)


def _find_error_outliers(errors_px: np.ndarray, split: Split) -> np.ndarray:
    """Returns the mask of [image, keypoint] errors that are too large to be the model's."""
    errors_input_px = np.ma.masked_invalid(errors_px * split.scales.mean(axis=1, keepdims=True))
    median_px = np.ma.maximum(np.ma.median(errors_input_px, axis=0), np.ma.median(errors_input_px))
    threshold_px = np.ma.maximum(_OUTLIER_MEDIAN_RATIO * median_px, _MIN_OUTLIER_INPUT_PX)
    return (errors_input_px > threshold_px).filled(False)


def _estimate_sigma(scores: Scores, split: Split) -> tuple[float, ...]:
    """Returns each keypoint's standard deviation in input pixels, excluding outliers.

    It is inflated by Student's t, so that two sigma cover 95% of errors even for a small sample.
    """
    scores = _mask_labels(scores, ~_find_error_outliers(scores.errors_px, split))
    capture_count = len(set(split.capture_ids[np.isfinite(scores.errors_px).any(axis=1)]))
    inflation = scipy.stats.t.ppf(scipy.stats.norm.cdf(2), 2 * capture_count) / 2
    return tuple(float(inflation * sigma_px) for sigma_px in scores.estimate_sigma(split.scales))


def _compute_score_thresholds(template_scores: np.ndarray) -> tuple[float, float]:
    """Returns the minimum acceptable template score, and the 5% quantile of `template_scores`.

    Other stud types score about half of the median. The quantile lowers the minimum for single
    photos, whose scores vary more than those of normal maps.
    """
    low_quantile = float(np.quantile(template_scores, 0.05))
    return min(0.65 * float(np.median(template_scores)), 0.8 * low_quantile), low_quantile


@dataclasses.dataclass(frozen=True)
class CrossValidator:
    """Fits templates, and validates them and the network on held-out labels.

    Attributes:
        splits: The labelled images by kind. The first split has one image per label.
        shift_partners: As for `template_fitting.fit_templates`.
        template_steps: The number of refinement steps.
    """

    splits: Mapping[InputKind, Split]
    shift_partners: Sequence[int]
    template_steps: int

    @property
    def _labelled(self) -> Split:
        return next(iter(self.splits.values()))

    def fit_templates(self, label_indices: np.ndarray | None = None) -> TemplateFit | None:
        """Returns the templates of the sorted `label_indices`; by default, of all labels."""
        labelled = self._labelled
        if label_indices is None:
            label_indices = np.arange(len(labelled))
        image_sets = [
            TemplateImages(split.images, split.find_capture_indices(labelled), kind == "normals")
            for kind, split in self.splits.items()
        ]
        image_sets = [image_set.select_labels(label_indices) for image_set in image_sets]
        points_px = labelled.input_points_px[label_indices]
        with limit_blas_threads():
            return fit_templates(image_sets, points_px, self.shift_partners)

    def _fit_folds(self) -> list[_Fold]:
        """Returns the folds for which templates can be fitted.

        Folds are contiguous, since adjacent video frames are nearly identical. They cover the last
        labels, since those were held out from the network.
        """
        label_indices = np.arange(len(self._labelled))[-_MAX_VALIDATED_LABELS:]
        blocks = np.array_split(label_indices, min(_FOLD_COUNT, len(label_indices)))
        folds = []
        with create_progress_bar("Cross-validating", len(blocks), "fold") as progress:
            for held_out_indices in blocks:
                if fit := self.fit_templates(np.setdiff1d(label_indices, held_out_indices)):
                    folds.append(_Fold(held_out_indices, fit.params))
                progress.update()
        return folds

    def _refine_out_of_fold(
        self, folds: Sequence[_Fold], network_scores: Scores, split: Split, kind: InputKind
    ) -> tuple[Scores, np.ndarray]:
        """Refines each image's points with the templates that were fitted without its label.

        Returns:
            The scores, with NaN labels for images in no fold, and the template scores of the rest.
        """
        initial_px = split.input_from_image(network_scores.predicted_px).astype(np.float32)
        refined_px = initial_px.copy()
        template_scores = np.full(len(split), np.nan)
        label_indices = split.find_capture_indices(self._labelled)
        for fold in folds:
            image_indices = np.flatnonzero(np.isin(label_indices, fold.held_out_indices))
            for batch_indices in iterate_padded_indices(len(image_indices), _REFINEMENT_BATCH_SIZE):
                indices = image_indices[batch_indices]
                refined_px[indices], template_scores[indices] = refine_keypoints(
                    self.template_steps,
                    fold.template_params,
                    split.images[indices],
                    kind == "normals",
                    initial_px[indices],
                )
        predicted_px = split.input_from_image.invert()(refined_px)
        scores = dataclasses.replace(network_scores, predicted_px=predicted_px)
        is_refined = np.isfinite(template_scores)
        return _mask_labels(scores, is_refined), template_scores[is_refined]

    def validate_model(
        self, model: Model, detected_split: Split, held_out_ids: np.ndarray, use_templates: bool
    ) -> ValidationResult:
        """Returns held-out scores: of the templates if `use_templates`, else of the network.

        Args:
            model: The network without templates, trained without the held-out captures.
            detected_split: The labelled images, cropped where that network detects the object.
            held_out_ids: The capture ids that were held out from the network.
            use_templates: Whether the final model will have templates.
        """
        folds = self._fit_folds() if use_templates else []
        scores_by_kind = {}
        uncertainty_by_kind = {}
        template_weights = np.zeros((2, len(model.keypoints)), np.float32)
        for kind, split in {**self.splits, model.input_kind: detected_split}.items():
            network_scores = score_network(
                model.network, model.params, model.keypoints, split, kind
            )
            scores = _mask_labels(network_scores, np.isin(split.capture_ids, held_out_ids))
            calibration = UncertaintyCalibration(_estimate_sigma(scores, split))
            network_variance = _FINAL_VARIANCE_RATIO * np.square(calibration.sigma_input_px)
            template_variance = network_variance
            if folds:
                scores, template_scores = self._refine_out_of_fold(
                    folds, network_scores, split, kind
                )
                calibration = UncertaintyCalibration(
                    _estimate_sigma(scores, split),
                    *_compute_score_thresholds(template_scores),
                    second_object_ratio=_RIGID_SECOND_OBJECT_RATIO,
                )
                template_variance = np.square(calibration.sigma_input_px)
                # Shrink the network's variance, estimated from few images, towards the templates'.
                difference = template_variance - network_variance
                total_count = _PRIOR_IMAGE_COUNT + len(held_out_ids)
                network_variance += difference * _PRIOR_IMAGE_COUNT / total_count
            scores_by_kind[kind] = scores
            uncertainty_by_kind[kind] = calibration
            total_variance = network_variance + template_variance + 1e-12
            template_weights[int(kind == "normals")] = network_variance / total_variance
        return ValidationResult(
            scores_by_kind[model.input_kind], detected_split, uncertainty_by_kind, template_weights
        )


def find_label_outliers(
    model: Model, labelled: Split, held_out_scores: Scores
) -> list[dict[str, Any]]:
    """Returns the probable label errors, largest first, as `image`, `keypoint` and `distance_px`.

    These are the labels that the final model does not fit although it was trained on them. With
    templates, they also include the outliers of `held_out_scores`.
    """
    scores = score_network(model.network, model.params, model.keypoints, labelled, model.input_kind)
    errors_px = scores.errors_px
    outlier_mask = _find_error_outliers(errors_px, labelled)
    if "templates" in model.params:
        outlier_mask |= _find_error_outliers(held_out_scores.errors_px, labelled)
        errors_px = np.fmax(errors_px, held_out_scores.errors_px)
    order = np.argsort(-errors_px[outlier_mask], kind="stable")
    return [
        {
            "image": scores.names[image_index],
            "keypoint": model.keypoints[keypoint_index],
            "distance_px": float(errors_px[image_index, keypoint_index]),
        }
        for image_index, keypoint_index in np.argwhere(outlier_mask)[order]
    ]
