"""Builds the stages of Algorithms 1 and 2, with their batches, from a config and a data set."""

import dataclasses
import functools
import logging

import flax.linen as nn
import numpy as np

from diss_jax.configs import DissConfig, PretextSection
from diss_jax.datasets.examples import Dataset, Split
from diss_jax.methods.base import derive_key
from diss_jax.methods.diss import pretext, regression
from diss_jax.methods.diss.pretext import PretextStepConfig
from diss_jax.methods.diss.regression import RegressionStepConfig
from diss_jax.methods.diss.variants import VARIANTS
from diss_jax.methods.migration import OptimiserMigration
from diss_jax.models import Params
from diss_jax.models.diss import DissNetwork
from metrology_core.training.batches import BatchSampler, sample_shuffled_indices
from metrology_core.training.stages import Stage

PRETEXT_STAGE_NAME = "pretext"

# Independent random streams of the config's seed.
_NETWORK_STREAM = 0
_PRETEXT_STREAM = 1
_REGRESSION_STREAM = 2
_LABELLED_STREAM = 3
_ALIGNED_STREAM = 4
_UNLABELLED_STREAM = 5

_log = logging.getLogger(__name__)


def build_network(config: DissConfig, keypoint_count: int) -> DissNetwork:
    """Returns the network as it predicts, in float32."""
    model = config.model
    return DissNetwork(
        config.data.input_px, model.extractor_widths, model.regressor_widths, keypoint_count
    )


def _build_training_network(config: DissConfig, keypoint_count: int) -> DissNetwork:
    return dataclasses.replace(build_network(config, keypoint_count), dtype=config.model.precision)


def init_params(config: DissConfig, keypoint_count: int) -> Params:
    """Returns the seed's initial parameters, which are the same for all four variants."""
    key = derive_key(config.seed, _NETWORK_STREAM)
    return build_network(config, keypoint_count).init_params(key)


def build_pretext_step_config(config: DissConfig, adversarial: bool) -> PretextStepConfig:
    """Returns the step config of Algorithm 1."""
    extractor = _build_training_network(config, keypoint_count=1).extractor
    return PretextStepConfig(extractor, config.pretext, adversarial)


def build_regression_step_config(
    config: DissConfig, label_count: int, keypoint_count: int, pretrained: bool
) -> RegressionStepConfig:
    """Returns the step config of Algorithm 2, with no frozen epochs unless E is `pretrained`."""
    hyperparameters = config.regression
    if not pretrained:
        # Freezing a random extractor would only handicap the supervised baseline.
        hyperparameters = hyperparameters.model_copy(update={"frozen_epochs": 0})
    network = _build_training_network(config, keypoint_count)
    return RegressionStepConfig(network, hyperparameters, label_count)


@functools.lru_cache(maxsize=64)  # vectorised runs with one seed all ask for the same step
def _choose_photos(seed: int, step: int, photo_counts: tuple[int, ...]) -> np.ndarray:
    """Returns a random index below each of `photo_counts`."""
    return np.random.default_rng([seed, _ALIGNED_STREAM, step]).integers(photo_counts)


def _build_pretext_sampler(
    seed: int, hyperparameters: PretextSection, splits: dict[str, Split]
) -> BatchSampler:
    """Returns a sampler that pairs each labelled image with a random photo of its capture."""
    if "aligned" in splits:
        photo_indices_by_label = [
            np.flatnonzero(splits["aligned"].capture_ids == capture_id)
            for capture_id in splits["labelled"].capture_ids
        ]
        photo_counts = np.array([len(indices) for indices in photo_indices_by_label])
        first_positions = np.cumsum(photo_counts) - photo_counts
        photo_indices = np.concatenate(photo_indices_by_label)

    def get_indices(step: int) -> dict[str, np.ndarray]:
        indices = {}
        for name, stream, batch_size in (
            ("labelled", _LABELLED_STREAM, hyperparameters.pair_batch_size),
            ("unlabelled", _UNLABELLED_STREAM, hyperparameters.batch_size),
        ):
            if name in splits:
                example_count = len(splits[name])
                indices[name] = sample_shuffled_indices(
                    (seed, stream), step, example_count, batch_size
                )
        if "aligned" in splits:
            label_indices = indices["labelled"]
            choices = _choose_photos(seed, step, tuple(photo_counts[label_indices].tolist()))
            indices["aligned"] = photo_indices[first_positions[label_indices] + choices]
        return indices

    return BatchSampler({name: split.images for name, split in splits.items()}, get_indices)


def build_pretext_stage(
    config: DissConfig, dataset: Dataset, extractor: nn.Module | None = None
) -> Stage | None:
    """Returns Algorithm 1 on those of the variant's splits that exist, or None for no pretext.

    If `extractor` is specified, it is trained instead of the paper's.
    """
    variant = VARIANTS[config.method]
    splits = {
        name: dataset.splits[name] for name in variant.pretext_splits if name in dataset.splits
    }
    if not splits.keys() - {"labelled"}:
        if variant.pretext_splits:
            _log.info("No unlabelled images: training on the labels alone, with no pretext")
        return None
    if variant.adversarial and "aligned" not in splits:
        _log.info(
            "No photos aligned with normal maps, so nothing to discriminate: "
            "training without the adversary"
        )
    step_config = build_pretext_step_config(config, variant.adversarial and "aligned" in splits)
    if extractor is not None:
        step_config = dataclasses.replace(step_config, extractor=extractor)
    key = derive_key(config.seed, _PRETEXT_STREAM)
    return Stage(
        name=PRETEXT_STAGE_NAME,
        init_state=functools.partial(pretext.init_state, step_config, key),
        select_step_fn=functools.partial(pretext.select_step_fn, step_config),
        sampler=_build_pretext_sampler(config.seed, config.pretext, splits),
        step_count=step_config.step_count,
        memory_setting="--config.pretext.batch_size",
        migration=OptimiserMigration(),
    )


def build_regression_stage(
    config: DissConfig, name: str, labelled: Split, pretrained: bool
) -> Stage:
    """Returns Algorithm 2 on the examples of `labelled`."""
    points_px = labelled.input_points_px
    keypoint_count = points_px.shape[1]
    step_config = build_regression_step_config(config, len(labelled), keypoint_count, pretrained)
    arrays = {"images": labelled.images, "points_px": points_px}

    def get_indices(step: int) -> dict[str, np.ndarray]:
        indices = sample_shuffled_indices(
            (config.seed, _REGRESSION_STREAM), step, len(labelled), config.regression.batch_size
        )
        return dict.fromkeys(arrays, indices)

    key = derive_key(config.seed, _REGRESSION_STREAM)
    return Stage(
        name=name,
        init_state=functools.partial(regression.init_state, step_config, key, points_px),
        select_step_fn=functools.partial(regression.select_step_fn, step_config),
        sampler=BatchSampler(arrays, get_indices),
        step_count=step_config.step_count,
        memory_setting="--config.regression.batch_size",
        migration=OptimiserMigration(),
    )
