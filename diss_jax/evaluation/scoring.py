"""Error metrics of predicted keypoints against labels."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

_WORST_CASE_COUNT = 8
_MAX_BASELINE_RATIO = 0.9  # a model beats the baseline if its error ratio is below this


@dataclasses.dataclass(frozen=True)
class Scores:
    """Predictions and labels, in the pixels of each original image.

    The baseline predicts the mean position of the training labels for every image.
    """

    names: Sequence[str]  # [image]
    keypoints: Sequence[str]  # [keypoint]
    labelled_px: np.ndarray  # [image, keypoint, 2]; NaN where there is no label
    predicted_px: np.ndarray  # [image, keypoint, 2]
    baseline_px: np.ndarray  # [image, keypoint, 2]

    @classmethod
    def concatenate(cls, parts: Sequence["Scores"]) -> Self:
        """Returns `parts` concatenated along the image axis."""
        return cls(
            names=[name for part in parts for name in part.names],
            keypoints=parts[0].keypoints,
            labelled_px=np.concatenate([part.labelled_px for part in parts]),
            predicted_px=np.concatenate([part.predicted_px for part in parts]),
            baseline_px=np.concatenate([part.baseline_px for part in parts]),
        )

    def __getitem__(self, indices: np.ndarray) -> "Scores":
        return Scores(
            names=[self.names[index] for index in indices],
            keypoints=self.keypoints,
            labelled_px=self.labelled_px[indices],
            predicted_px=self.predicted_px[indices],
            baseline_px=self.baseline_px[indices],
        )

    @property
    def errors_px(self) -> np.ndarray:
        """The [image, keypoint] distances to the labels; NaN where there is no label."""
        return np.linalg.norm(self.predicted_px - self.labelled_px, axis=-1)

    @property
    def image_errors_px(self) -> np.ndarray:
        """The [image] mean distances to the labels."""
        return np.nanmean(self.errors_px, axis=1)

    @property
    def worst_indices(self) -> np.ndarray:
        """The indices of the images with the largest errors, in descending order of error."""
        return np.argsort(-self.image_errors_px)[:_WORST_CASE_COUNT]

    def estimate_sigma(self, scales: np.ndarray) -> tuple[float, ...]:
        """Returns each keypoint's RMS error along one axis, in input pixels.

        `scales` [image, 2] is input pixels per image pixel. A keypoint without labels gets the
        RMS over all keypoints.
        """
        input_errors_px = self.errors_px * scales.mean(axis=1, keepdims=True)
        variances = np.ma.masked_invalid(input_errors_px**2 / 2)
        return tuple(np.sqrt(variances.mean(axis=0).filled(variances.mean())).tolist())

    def compute_metrics(self) -> dict[str, Any]:
        """Returns the error metrics of `metrics.json`."""
        offsets_px = self.predicted_px - self.labelled_px
        metrics = compute_error_metrics(self.names, self.keypoints, offsets_px)
        baseline_error_px = _summarise_offsets(self.baseline_px - self.labelled_px)["mean_error_px"]
        return metrics | {
            "mean_position_error_px": baseline_error_px,
            "learned": metrics["mean_error_px"] < _MAX_BASELINE_RATIO * baseline_error_px,
            "scored_images": len(self.names),
        }


def compute_error_metrics(
    names: Sequence[str], keypoints: Sequence[str], offsets_px: np.ndarray
) -> dict[str, Any]:
    """Returns the errors of all points, of each keypoint, and of the worst of `names`.

    `offsets_px` is [name, keypoint, 2], with NaN where there is no label.
    """
    errors_px = np.nanmean(np.linalg.norm(offsets_px, axis=-1), axis=1)
    worst_indices = np.argsort(-errors_px)[:_WORST_CASE_COUNT]
    return _summarise_offsets(offsets_px) | {
        "keypoints": {
            name: _summarise_offsets(offsets_px[:, index])
            for index, name in enumerate(keypoints)
            if np.isfinite(offsets_px[:, index]).any()
        },
        "worst": {names[index]: float(errors_px[index]) for index in worst_indices},
    }


def _summarise_offsets(offsets_px: np.ndarray) -> dict[str, Any]:
    """Returns the error statistics and the signed bias of [..., 2] offsets, ignoring NaN."""
    valid_offsets_px = offsets_px[np.isfinite(offsets_px).all(axis=-1)]
    errors_px = np.linalg.norm(valid_offsets_px, axis=-1)
    return {
        "mean_error_px": float(errors_px.mean()),
        "median_error_px": float(np.median(errors_px)),
        "max_error_px": float(errors_px.max()),
        "bias_x_px": float(valid_offsets_px[:, 0].mean()),
        "bias_y_px": float(valid_offsets_px[:, 1].mean()),
        "scored_points": len(valid_offsets_px),
    }
