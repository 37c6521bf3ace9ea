"""The K-fold cross-validation of section 3.1, with all folds trained in one vectorised stage.

Every state leaf and batch array has a leading fold axis. The training loop applies `jax.vmap` to
`training.train_step` over that axis, so one K-fold step updates every fold's model.
"""

import functools
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np

from metrology_core.training.batches import BatchSampler, sample_shuffled_indices
from metrology_core.training.stages import Metrics, Stage, TrainState
from planar_jax.configs import ExperimentConfig
from planar_jax.mlp import training
from planar_jax.mlp.network import DistanceNetwork, Params
from planar_jax.mlp.pairs import Fold, Pairs
from planar_jax.mlp.scaling import Scaling, fit_scaling

_validate_folds = jax.jit(jax.vmap(training.compute_validation_metrics))


def build_network(config: ExperimentConfig) -> DistanceNetwork:
    """Returns the network that `config.model` describes."""
    model = config.model
    return DistanceNetwork(tuple(model.widths), model.dropout, model.batch_norm)


def build_stage(
    config: ExperimentConfig,
    name: str,
    pairs: Pairs,
    folds: Mapping[int, Fold],
    steps: int | None = None,
) -> Stage:
    """Returns the stage that trains one model per fold.

    Args:
        config: The hyperparameters (Table 2).
        name: The stage's name in logs and checkpoints.
        pairs: All examples.
        folds: The folds by number. A fold's initialisation and batches are seeded by its number,
            so its result does not depend on which other folds are trained with it.
        steps: An approximate step count that replaces `config.training.epochs`.
    """
    step_config = _build_step_config(config, len(pairs), steps)
    arrays = {"pixels": pairs.pixels.astype("f"), "distances_mm": pairs.distances_mm.astype("f")}

    def init_state(_: Params) -> TrainState:
        training_sets = [pairs[fold.training_indices] for fold in folds.values()]
        scalings = [fit_scaling(subset.pixels, subset.distances_mm) for subset in training_sets]
        stacked_scalings = jax.tree.map(lambda *leaves: np.stack(leaves), *scalings)
        return _init_folds(step_config, config.seed, np.array(list(folds)), stacked_scalings)

    def sample_batch_indices(step: int) -> dict[str, np.ndarray]:
        indices_by_fold = []
        for fold_number, fold in folds.items():
            seed = config.seed, fold_number
            pair_count = len(fold.training_indices)
            sample = sample_shuffled_indices(seed, step, pair_count, config.training.batch_size)
            indices_by_fold.append(fold.training_indices[sample])
        return dict.fromkeys(arrays, np.stack(indices_by_fold))  # [fold, pair]

    return Stage(
        name=name,
        init_state=init_state,
        select_step_fn=functools.partial(training.select_step_fn, step_config),
        sampler=BatchSampler(arrays, sample_batch_indices),
        step_count=step_config.steps_per_cycle * step_config.snapshot_count,
        model_names=tuple(f"fold {fold_number}" for fold_number in folds),
        compute_validation_metrics=_build_validation_fn(arrays, folds),
        memory_setting="--config.training.batch_size",
    )


def get_model_params(params: Params, index: int) -> Params:
    """Returns the parameters at `index` along the leading fold axis."""
    return jax.tree.map(lambda leaf: leaf[index], params)


def _build_step_config(
    config: ExperimentConfig, pair_count: int, steps: int | None
) -> training.StepConfig:
    section = config.training
    # All folds take the same number of steps, so an epoch is that of the average fold.
    steps_per_epoch = math.ceil(pair_count * (1 - 1 / config.study.folds) / section.batch_size)
    step_count = steps or section.epochs * steps_per_epoch
    return training.StepConfig(
        network=build_network(config),
        optimiser_name=section.optimiser,
        learning_rate=section.learning_rate,
        restart_factor=section.restart_factor,
        l2=section.l2,
        snapshot_count=section.snapshots,
        steps_per_cycle=math.ceil(step_count / section.snapshots),
    )


@functools.partial(jax.jit, static_argnums=0)
def _init_folds(
    step_config: training.StepConfig, seed: int, fold_numbers: jax.Array, scalings: Scaling
) -> TrainState:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.PRNGKey(seed), fold_numbers)
    return jax.vmap(functools.partial(training.init_state, step_config))(keys, scalings)


def _build_validation_fn(
    arrays: Mapping[str, np.ndarray], folds: Mapping[int, Fold]
) -> Callable[[TrainState], Metrics] | None:
    """Returns the function for the validation curve, or None if a fold has no validation pairs."""
    # Vectorising needs equal sizes, so each validation set is truncated to the smallest.
    pair_count = min(len(fold.validation_indices) for fold in folds.values())
    if not pair_count:
        return None
    indices = np.stack([fold.validation_indices[:pair_count] for fold in folds.values()])
    batch = {key: array[indices] for key, array in arrays.items()}
    return lambda state: _validate_folds(state, batch)
