"""Converts validation errors into the standard deviation of a prediction."""

import dataclasses
import math
from types import ModuleType
from typing import Any, Self

import numpy as np

_MAX_SIGMA_INFLATION = 10
_RENDERED_EDGE_SIGMA_PX = 1 / math.sqrt(12)  # of a uniform distribution that is one pixel wide


@dataclasses.dataclass(frozen=True)
class UncertaintyCalibration:
    """Statistics of the validation labels, for one input kind.

    Attributes:
        sigma_input_px: Each keypoint's RMS error along one axis, in input pixels.
        min_template_score: Below this score, the object differs from the labelled one.
        validated_template_score: Below this score, an image is worse than nearly all of the
            images on which `sigma_input_px` was measured.
        second_object_ratio: A second object's confidence must be this fraction of the first's.
    """

    sigma_input_px: tuple[float, ...]
    min_template_score: float = -1.0
    validated_template_score: float = -1.0
    second_object_ratio: float = 0.0

    def add_rendering_error(self, points_from_anchors: np.ndarray) -> Self:
        """Returns a calibration for real images, given this one from renders of a mesh.

        Renders cannot show where real optics, shading and the part's own tolerances put an edge.
        As in a type B evaluation of the GUM, each anchor is taken to be off by up to half a pixel,
        which the [keypoint, keypoint] matrix propagates to the points.
        """
        added_px = _RENDERED_EDGE_SIGMA_PX * np.linalg.norm(points_from_anchors, axis=1)
        sigma_px = np.hypot(self.sigma_input_px, added_px)
        return dataclasses.replace(self, sigma_input_px=tuple(sigma_px.tolist()))

    def compute_sigma_inflation(self, template_score: Any, xp: ModuleType) -> Any:
        """Returns a factor for sigma: 1 at the validated score, rising to 10 at the minimum score.

        Without it, a blurred image or a displaced part would get the sigma of a good image.
        """
        score_range = max(self.validated_template_score - self.min_template_score, 1e-3)
        deficit = (self.validated_template_score - template_score) / score_range
        return xp.exp(xp.minimum(xp.maximum(deficit, 0), 1) * math.log(_MAX_SIGMA_INFLATION))
