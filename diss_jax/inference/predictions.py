"""The results of all keypoint models, and their statuses."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np

# A status code is an index into this tuple.
STATUSES = (
    "ok",
    "no_object",
    "several_objects",
    "unfamiliar",
    "not_seen",
    "outside_image",
    "blank",
    "expected_normals",
    "expected_photos",
    "model_not_learned",
    "unreadable",
    "too_many_objects",
)


def select_status_code(xp: ModuleType, conditions: Mapping[str, Any]) -> Any:
    """Returns the code of the first status whose condition is true, or 0 (`ok`), elementwise."""
    status_code = 0
    for status, condition in reversed(list(conditions.items())):
        status_code = xp.where(condition, STATUSES.index(status), status_code)
    return status_code


@dataclasses.dataclass(frozen=True)
class Prediction:
    """One image's keypoints. Where the status is not `ok`, the numbers are NaN."""

    points_px: np.ndarray  # [keypoint, 2]
    sigma_px: np.ndarray  # [keypoint]: the standard deviation of x and of y
    status: tuple[str, ...]  # [keypoint]

    @staticmethod
    def from_status(status: str, keypoint_count: int) -> "Prediction":
        """Returns a prediction without numbers."""
        sigma_px = np.full(keypoint_count, np.nan)
        return Prediction(np.column_stack([sigma_px] * 2), sigma_px, (status,) * keypoint_count)


@dataclasses.dataclass(frozen=True)
class DetectedObject(Prediction):
    """One of an image's objects. Its arrays have a row for each keypoint of its class.

    Attributes:
        keypoints: The keypoint names of its class.
        class_name: The class in the labels, or "" if they name none.
        score: The confidence that it is an object of this class, from 0 to 1.
        size_px: The approximate diagonal of the bounding box.
        estimated_points_px: [keypoint, 2], which are finite whatever the status.
        template_score: The correlation with the labelled objects; 1 for a class without templates.
    """

    keypoints: tuple[str, ...]
    class_name: str
    score: float
    size_px: float
    estimated_points_px: np.ndarray
    template_score: float

    @property
    def centre_px(self) -> np.ndarray:
        """The [2] mean of `estimated_points_px`."""
        return self.estimated_points_px.mean(axis=0)

    @property
    def box_px(self) -> np.ndarray:
        """The points' min x, min y, max x and max y, widened to a diagonal of `size_px`."""
        lower, upper = self.estimated_points_px.min(axis=0), self.estimated_points_px.max(axis=0)
        width, height = upper - lower
        side_sum_px = math.sqrt(max(2 * self.size_px**2 - (width - height) ** 2, 0))
        margin_px = max(side_sum_px - width - height, 0) / 4
        return np.concatenate([lower - margin_px, upper + margin_px])

    def translate(self, shift_px: np.ndarray) -> Self:
        """Returns the object moved by [2] `shift_px`."""
        return dataclasses.replace(
            self,
            points_px=self.points_px + shift_px,
            estimated_points_px=self.estimated_points_px + shift_px,
        )

    def expand_keypoints(self, keypoints: Sequence[str]) -> Prediction:
        """Returns a row for each of `keypoints`. Those of other classes are `not_seen`."""
        expanded = Prediction.from_status("not_seen", len(keypoints))
        rows = list(map(keypoints.index, self.keypoints))
        expanded.points_px[rows] = self.points_px
        expanded.sigma_px[rows] = self.sigma_px
        statuses = dict(enumerate(expanded.status)) | dict(zip(rows, self.status, strict=True))
        return dataclasses.replace(expanded, status=tuple(statuses.values()))


@dataclasses.dataclass(frozen=True)
class ImagePrediction:
    """All objects of one image, by descending score.

    The status is `ok` if there are any, and otherwise `no_object` or the reason for not searching.
    """

    objects: tuple[DetectedObject, ...]
    status: str
