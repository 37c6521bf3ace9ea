"""The keypoint networks of both methods, and the output type that they share."""

from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax

Params = dict[str, Any]  # one entry for each part of a model


class KeypointOutput(NamedTuple):
    """Keypoints in a network's input pixels, with their scores. Arrays are NumPy's or JAX's."""

    points_px: Any  # [batch, keypoint, 2]
    ensemble_sigma_px: Any  # [batch, keypoint]: of independent estimates, along one axis
    confidence: Any  # [batch, keypoint], from 0 to 1
    second_peak_score: Any  # [batch, keypoint]: the confidence of the next best position
    template_score: Any  # [batch]: the normalised correlation with the labelled objects; at most 1

    def split_batch(self) -> list["KeypointOutput"]:
        """Returns one output for each image, with no batch axis."""
        return list(map(KeypointOutput, *self))


def compute_second_object_score(second_peak_score: Any) -> Any:
    """Returns the [...] confidence in a second object, from [..., keypoint] second peaks.

    This is their lower 30% quantile, since a shadow can produce a second peak of one keypoint.
    """
    scores = second_peak_score
    # Ranks come from counting, which ONNX can export.
    ranks = (scores[..., None, :] <= scores[..., None]).sum(axis=-1)
    xp = scores.__array_namespace__()
    return xp.where(ranks > int(0.3 * (scores.shape[-1] - 1)), scores, 1).min(axis=-1)


def apply_module(module: nn.Module, params: Params, inputs: Any) -> jax.Array:
    """Returns the output of `module`, which has no variables but `params`."""
    return cast(jax.Array, module.apply({"params": params}, inputs))
