"""Runs a network on labelled images, for scoring."""

from collections.abc import Iterable, Sequence

import numpy as np

from diss_jax import geometry
from diss_jax.datasets.examples import Example, Frame, Split
from diss_jax.evaluation.scoring import Scores
from diss_jax.inference.batching import Network, run_network
from diss_jax.inference.model import Model
from diss_jax.models import Params
from diss_jax.photometry import InputKind

MIN_SCORED_IMAGES = 5  # to judge whether a model beats the mean-position baseline
MIN_SIGMA_IMAGES = 8  # their 16 coordinates determine a standard deviation to within a fifth


def build_scores(
    network: Network,
    params: Params,
    keypoints: Sequence[str],
    split: Split,
    input_points_px: np.ndarray,
) -> Scores:
    """Returns the scores of the network's [example, keypoint, 2] points for `split`."""
    predicted_px = split.input_from_image.invert()(input_points_px)
    letterbox_from_image = geometry.compute_letterbox_transform(split.sizes, network.input_px)
    baseline_px = letterbox_from_image.invert()(np.asarray(params["start_px"]))
    return Scores(split.names.tolist(), keypoints, split.points_px, predicted_px, baseline_px)


def score_network(
    network: Network, params: Params, keypoints: Sequence[str], split: Split, kind: InputKind
) -> Scores:
    """Returns the scores of every image in `split`, whatever status `predict` would give it."""
    input_points_px = run_network(network, params, split.images, kind).points_px
    return build_scores(network, params, keypoints, split, input_points_px)


def preprocess_frames(model: Model, frames: Iterable[Frame], kind: InputKind) -> Split:
    """Returns `frames` cropped as `model` crops them when predicting, without using the labels."""

    def preprocess_frame(frame: Frame) -> Example:
        preprocessed = model.preprocess_image(frame.image, kind)
        return Example.from_crop(frame, preprocessed.image, preprocessed.input_from_image)

    return Split.from_examples(map(preprocess_frame, frames))
