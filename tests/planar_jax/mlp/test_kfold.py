import dataclasses
import signal

import jax
import numpy as np
import pytest

from metrology_core.errors import TrainingError
from metrology_core.training import input_pipeline
from metrology_core.training.batches import load_batches_from_memory, load_batches_with_tf_data
from metrology_core.training.loop import run_stage
from planar_jax.mlp import training
from planar_jax.mlp.kfold import build_network, build_stage, get_model_params
from planar_jax.mlp.network import predict_distances_mm
from planar_jax.mlp.pairs import split_into_folds
from planar_jax.simulation import rig
from tests.helpers import are_trees_equal
from tests.planar_jax.mlp.tiny_experiment import build_tiny_config, simulate_pairs
from tests.training_helpers import has_full_precision, inject_signal, lower_step

CONFIG = build_tiny_config()


@pytest.fixture(scope="module")
def pairs():
    return simulate_pairs()


@pytest.fixture(scope="module")
def folds(pairs):
    return dict(enumerate(split_into_folds(np.arange(len(pairs)), 3, seed=0), 1))


def train_folds(pairs, folds, workdir, config=CONFIG, loader=load_batches_from_memory):
    return run_stage(build_stage(config, "mlp", pairs, folds), {}, workdir, loader, 10)


def test_each_position_gives_66_pairs_and_folds_partition_the_groups(pairs):
    assert pairs.pixels.shape == (6 * 66, 2, 2, 2)
    points_mm = rig.Camera(0, 20).unproject(pairs.pixels[:, 1].reshape(-1, 2)).reshape(-1, 2, 2)
    lengths_mm = np.linalg.norm(points_mm[:, 0] - points_mm[:, 1], axis=1)
    assert np.allclose(lengths_mm, pairs.distances_mm, atol=0.03)
    for groups in (np.arange(len(pairs)), pairs.positions):
        folds = split_into_folds(groups, 3, seed=0)
        validation_indices = np.concatenate([fold.validation_indices for fold in folds])
        assert sorted(validation_indices) == list(range(len(pairs)))
        for fold in folds:
            assert set(groups[fold.training_indices]).isdisjoint(groups[fold.validation_indices])


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, {"model.dropout": 0.1, "training.l2": 0.01}])
def test_vectorised_folds_equal_sequential_folds(pairs, folds, overrides, tmp_path):
    config = build_tiny_config(overrides)
    vectorised_params, _ = train_folds(pairs, folds, tmp_path, config)
    for index, (fold_number, fold) in enumerate(folds.items()):
        stage = build_stage(config, "sequential", pairs, {fold_number: fold})
        state = get_model_params(stage.init_state({}), 0)
        for step in range(stage.step_count):
            batch = stage.sampler.read_batch(step)
            state, _ = jax.jit(stage.select_step_fn(step))(state, get_model_params(batch, 0))
        is_close = jax.tree.map(
            lambda expected, actual: np.allclose(expected, actual, atol=1e-4),
            state.params,
            get_model_params(vectorised_params, index),
        )
        assert all(jax.tree.leaves(is_close))


@pytest.mark.slow
def test_validation_pairs_do_not_affect_training_or_scaling(pairs, folds, tmp_path):
    corrupted_pairs = pairs[np.arange(len(pairs))]
    corrupted_pairs.pixels[folds[2].validation_indices] += 500
    corrupted_pairs.distances_mm[folds[2].validation_indices] *= 3
    clean, _ = train_folds(pairs, folds, tmp_path / "clean")
    corrupted, _ = train_folds(corrupted_pairs, folds, tmp_path / "corrupted")
    is_unchanged = [
        are_trees_equal(get_model_params(clean, index), get_model_params(corrupted, index))
        for index in range(3)
    ]
    assert is_unchanged == [False, True, False]


@pytest.mark.slow
def test_run_resumed_with_tf_data_equals_uninterrupted_run(pairs, folds, tmp_path, monkeypatch):
    uninterrupted, _ = train_folds(pairs, folds, tmp_path / "b")
    stage = inject_signal(build_stage(CONFIG, "mlp", pairs, folds), signal.SIGINT, first_step=13)
    with pytest.raises(KeyboardInterrupt):
        run_stage(stage, {}, tmp_path / "a", load_batches_from_memory, 10)
    monkeypatch.setattr(input_pipeline, "MAX_RESIDENT_BYTES", 0)
    resumed, history = train_folds(pairs, folds, tmp_path / "a", loader=load_batches_with_tf_data)
    assert are_trees_equal(resumed, uninterrupted)
    assert [step for step, _ in history["validation_error_mm"]] == [10, 20, 25]


@pytest.mark.slow
def test_non_finite_loss_error_names_the_fold(pairs, folds, tmp_path):
    stage = build_stage(CONFIG, "mlp", pairs, folds)
    state = stage.init_state({})
    state.params["scaling"]["mean_mm"] *= np.array([1, np.nan, 1], "f")
    stage = dataclasses.replace(stage, init_state=lambda _: state)
    with pytest.raises(TrainingError, match="loss of fold 2 is not finite at step 1"):
        run_stage(stage, {}, tmp_path, load_batches_from_memory, 10)


@pytest.mark.slow
def test_ensemble_converges_and_averages_one_snapshot_per_cycle(pairs, folds, tmp_path):
    config = build_tiny_config({"model.widths": (64, 32), "training.epochs": 300})
    network = build_network(config)
    stage = build_stage(config, "mlp", pairs, {1: folds[1]})
    stacked_params, _ = run_stage(stage, {}, tmp_path, load_batches_from_memory, 10_000)
    params = get_model_params(stacked_params, 0)
    validation = pairs[folds[1].validation_indices]
    ensemble_mm = predict_distances_mm(network, params, validation.pixels)
    assert np.abs(ensemble_mm - validation.distances_mm).mean() < 0.5
    assert are_trees_equal(get_model_params(params["snapshots"], 4), params["variables"])
    snapshot_mm = []
    for index in range(5):
        single_snapshot = {"snapshots": get_model_params(params["snapshots"], np.array([index]))}
        snapshot_mm.append(
            predict_distances_mm(network, params | single_snapshot, validation.pixels)
        )
    assert np.allclose(np.mean(snapshot_mm, axis=0), ensemble_mm, atol=1e-4)
    assert np.std(snapshot_mm, axis=0).min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("step_fn", [training.train_step, training.train_and_snapshot])
def test_step_lowers_for_accelerators_at_full_precision(pairs, folds, step_fn):
    stage = build_stage(CONFIG, "mlp", pairs, folds)
    batch = stage.sampler.read_batch(0)
    lines = lower_step(step_fn, stage.init_state({}), batch, model_count=3)
    matmul_lines = [line for line in lines if "dot_general" in line]
    assert matmul_lines
    assert all(map(has_full_precision, matmul_lines))
