"""Finds where an object in a capture differs from the labelled ones, as by spatter or no thread.

It compares each pixel's *signature*: the unit vector of the roots of its brightness under each
light, which does not depend on albedo. A normal map keeps too little of that. The labelled patches
predict a new one by ridge regression, and its residual is compared with their leave-one-out ones.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, Self

import cv2
import numpy as np

MIN_PATCH_COUNT = 8
MAX_PATCH_COUNT = 48
_PATCH_SIZE = np.array([48, 56])  # width and height; the object's axis is vertical
_MAX_AXIS_PX = 32  # a longer object is downscaled

# The body is where the signature is this far from the background's, relative to the maximum.
_BODY_FRACTION = 0.7
_BACKGROUND_COLUMNS = np.r_[:3, -3:0]
_OUTLINE_MARGIN_PX = 3  # spatter on the body's side protrudes from its outline
_FOOT_MARGIN_PX = 3  # the weld bead differs between good studs

_SHADING_BLUR_PX = 3.0
_SHADING_RIDGE = 3.0
_MAX_SHADING_RATIO = 1.5
_DETAIL_BLUR_PX = 0.7
_DETAIL_HIGH_PASS_PX = 3.0  # along the axis, in which a good shank hardly changes
_DETAIL_POOLING_PX = 1.3
_DETAIL_RIDGE = 0.3
_MAX_DETAIL_RATIO = 2.8
_ADDED_BLURS_PX = (0.7, 2.5)


def _blur_patch(patch: np.ndarray, sigma_x_px: float, sigma_y_px: float) -> np.ndarray:
    return cv2.GaussianBlur(patch, (0, 0), sigmaX=sigma_x_px, sigmaY=sigma_y_px)


def _compute_signatures(patch: np.ndarray, blur_px: float) -> np.ndarray:
    """Returns the [row, column, light] signatures of a float32 patch of that shape."""
    blurred = np.maximum(_blur_patch(patch, blur_px, blur_px), 1e-5)
    return np.sqrt(blurred / np.einsum("rcl->rc", blurred)[..., None])


def _compute_shading(patch: np.ndarray) -> np.ndarray:
    """Returns blurred signatures, at half the resolution."""
    half_size = cv2.resize(patch, (_PATCH_SIZE // 2).tolist(), interpolation=cv2.INTER_LINEAR)
    return _compute_signatures(half_size, _SHADING_BLUR_PX / 2)


def _compute_detail(patch: np.ndarray) -> np.ndarray:
    signatures = _compute_signatures(patch, _DETAIL_BLUR_PX)
    return signatures - _blur_patch(signatures, 0.01, _DETAIL_HIGH_PASS_PX)


def _compute_image_from_patch(axis_px: np.ndarray, length_px: float) -> np.ndarray:
    """Returns the [2, 3] affine map that stretches the [2, 2] axis to a standard length."""
    step_px = max(length_px / _MAX_AXIS_PX, 1)
    down = axis_px[0] - axis_px[1]
    right = np.array([down[1], -down[0]]) / (np.linalg.norm(down) + 1e-9)
    linear = step_px * np.column_stack([right, down / length_px])
    return np.column_stack([linear, axis_px.mean(axis=0) - linear @ (_PATCH_SIZE - 1) / 2])


def sample_patch(photos: np.ndarray, axis_px: np.ndarray, length_px: float) -> np.ndarray:
    """Returns a [row, column, light] float32 patch around an object.

    Args:
        photos: [light, height, width] float32.
        axis_px: [2, 2] the object's first and last keypoint.
        length_px: The median distance between those in the labels.
    """
    factor = max(round(length_px / _MAX_AXIS_PX), 1)  # of supersampling, against aliasing
    image_from_patch = _compute_image_from_patch(axis_px, length_px)
    shift = (1 / factor - 1) / 2
    matrix = image_from_patch @ [[1 / factor, 0, shift], [0, 1 / factor, shift], [0, 0, 1]]
    size = _PATCH_SIZE.tolist()
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    large_size = (factor * _PATCH_SIZE).tolist()
    patches = (
        cv2.warpAffine(photo, matrix, large_size, None, flags, cv2.BORDER_REPLICATE)
        for photo in photos
    )
    return np.dstack([cv2.resize(patch, size, interpolation=cv2.INTER_AREA) for patch in patches])


def _estimate_blur_variance(patch: np.ndarray) -> float:
    """Returns the variance, in squared patch pixels, of the blur across the object's sides.

    A step's squared gradient sums to the inverse of its blur, so two added blurs determine that.
    """
    middle = np.ascontiguousarray(patch[len(patch) // 3 : -len(patch) // 3])
    fine, coarse = (
        np.square(np.diff(_blur_patch(middle, blur_px, 1), axis=1)).sum() + 1e-12
        for blur_px in _ADDED_BLURS_PX
    )
    ratio = max((fine / coarse) ** 2, 1.1)
    return float((_ADDED_BLURS_PX[1] ** 2 - ratio * _ADDED_BLURS_PX[0] ** 2) / (ratio - 1))


class Comparison(NamedTuple):
    """How an object differs from the labelled ones."""

    anomalies_px: np.ndarray = np.zeros((0, 2))  # each significant difference, the largest first
    excess_blur_px: float = 0.0  # beyond that of the most blurred labelled object


class _Regression(NamedTuple):
    """Predicts a patch's features as a combination of the labelled ones."""

    features: np.ndarray  # [patch, row * column * light]
    projection: np.ndarray  # the same shape: from features to the combination's coefficients
    held_out_energies: np.ndarray  # [patch, row, column] squared leave-one-out residuals

    @classmethod
    def from_features(cls, features: np.ndarray, mask: np.ndarray, ridge: float) -> Self:
        masked = (features * mask[..., None]).reshape(len(features), -1).astype(float)
        regulariser = ridge * masked.var(axis=0).sum() + 1e-9
        inverse = np.linalg.inv(masked @ masked.T + regulariser * np.eye(len(features)))
        residuals = np.tensordot(inverse / np.diag(inverse)[:, None], features, 1)
        return cls(
            features.reshape(masked.shape),
            (inverse @ masked).astype(np.float32),
            np.square(residuals).sum(axis=-1).astype(np.float32),
        )

    def compute_energies(self, features: np.ndarray) -> np.ndarray:
        """Returns the [row, column] squared residuals of [row, column, light] features."""
        predicted = self.projection @ features.ravel() @ self.features
        residuals = features - predicted.reshape(features.shape)
        return np.einsum("rcl,rcl->rc", residuals, residuals)


class _Check(NamedTuple):
    regression: _Regression
    mask: np.ndarray  # [row, column]
    usual_energies: np.ndarray  # [row, column]


@dataclasses.dataclass(frozen=True)
class Appearance:
    """The labelled objects of one class, as the training rig's lights show them.

    Attributes:
        patches: [patch, row, column, light] float16 results of `sample_patch`.
        length_px: Its argument.
    """

    patches: np.ndarray
    length_px: float

    def encode(self) -> dict[str, np.ndarray]:
        """Returns the stored arrays. The keys are a file format."""
        return {"patches": self.patches, "length_px": np.array(self.length_px)}

    @classmethod
    def decode(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Inverts `encode`. Raises ValueError, TypeError or LookupError if `arrays` is invalid."""
        patches = np.reshape(arrays["patches"], (len(arrays["patches"]), *_PATCH_SIZE[::-1], -1))
        return cls(patches, float(arrays["length_px"]))

    @functools.cached_property
    def _checks(self) -> tuple[_Check, _Check]:
        """The checks of the body's shading and of its details."""
        patches = self.patches.astype(np.float32)
        signatures = np.array([_compute_signatures(patch, 1) for patch in patches])
        backgrounds = np.median(signatures[:, :, _BACKGROUND_COLUMNS], (1, 2), keepdims=True)
        distances = np.quantile(np.linalg.norm(signatures - backgrounds, axis=-1), 0.15, axis=0)
        distances = np.minimum(distances, distances[:, ::-1])  # shadows are not symmetric
        body_mask = distances >= _BODY_FRACTION * distances.max()
        # Near the foot, the shadows of opposite lights are, so the upper third limits the width.
        row_indices = np.flatnonzero(body_mask.any(axis=1))
        body_mask &= body_mask[row_indices[: len(row_indices) // 3 + 1]].any(axis=0)
        kernel = np.ones((1, 2 * _OUTLINE_MARGIN_PX + 1))
        outline_mask = cv2.dilate(body_mask.astype(np.uint8), kernel) > 0

        features = np.array(list(map(_compute_shading, patches)))
        body_mask = body_mask.reshape(len(body_mask) // 2, 2, -1, 2).any(axis=(1, 3))
        shading = _Regression.from_features(features, body_mask, _SHADING_RIDGE)
        shading_energies = _blur_patch(np.median(shading.held_out_energies, axis=0), 0.5, 0.5)
        features = np.array(list(map(_compute_detail, patches)))
        detail = _Regression.from_features(features, outline_mask, _DETAIL_RIDGE)
        blur_px = float(np.hypot(_DETAIL_POOLING_PX, 1))
        detail_energies = _blur_patch(detail.held_out_energies.mean(axis=0), blur_px, blur_px)
        foot_kernel = np.ones((_FOOT_MARGIN_PX + 1, 1))
        shank_mask = cv2.erode(outline_mask.astype(np.uint8), foot_kernel, anchor=(0, 0)) > 0
        return (
            _Check(shading, body_mask, shading_energies + 1e-12),
            _Check(
                detail, shank_mask if shank_mask.any() else outline_mask, detail_energies + 1e-12
            ),
        )

    def compute_scores(self, patch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns [score] values, of which over 1 is an anomaly, and their [score, 2] patch pixels.

        The first is the shading's, and the others are the local maxima of the details'.
        """
        shading, detail = self._checks
        ratios = shading.regression.compute_energies(_compute_shading(patch))
        ratios = (ratios / shading.usual_energies)[shading.mask]
        shading_score = np.sqrt(np.median(ratios)) / _MAX_SHADING_RATIO
        shading_index = 2 * ratios @ np.argwhere(shading.mask) / (ratios.sum() + 1e-12)

        energies = detail.regression.compute_energies(_compute_detail(patch))
        energies = _blur_patch(energies, _DETAIL_POOLING_PX, _DETAIL_POOLING_PX)
        ratios = energies / detail.usual_energies * detail.mask
        is_peak = detail.mask & (ratios >= cv2.dilate(ratios, np.ones((3, 3), np.uint8)))
        # Relative to the median, since the noise differs between parts.
        peak_ratios = ratios[is_peak] / (np.median(ratios[detail.mask]) + 1e-12)
        scores = np.append(shading_score, np.sqrt(peak_ratios) / _MAX_DETAIL_RATIO)
        return scores, np.fliplr(np.vstack([shading_index, np.argwhere(is_peak)]))

    @functools.cached_property
    def _max_blur_variance_px2(self) -> float:
        return max(map(_estimate_blur_variance, self.patches.astype(np.float32)))

    def compare_object(self, photos: np.ndarray, axis_px: np.ndarray) -> Comparison:
        """Returns how an object differs from the labelled ones. See `sample_patch`."""
        patch = sample_patch(photos, axis_px, self.length_px)
        scores, patch_pixels = self.compute_scores(patch)
        image_from_patch = _compute_image_from_patch(axis_px, self.length_px)
        indices = np.argsort(-scores)[: np.count_nonzero(~(scores <= 1))]
        anomalies_px = np.insert(patch_pixels[indices], 2, 1, axis=1) @ image_from_patch.T
        excess_variance_px2 = max(_estimate_blur_variance(patch) - self._max_blur_variance_px2, 0)
        step_px = np.linalg.norm(image_from_patch[:, 0])
        return Comparison(anomalies_px, float(step_px * np.sqrt(excess_variance_px2)))
