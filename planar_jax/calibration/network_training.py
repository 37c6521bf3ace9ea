"""Trains the paper's network on the points that a map was fitted to."""

import dataclasses
import logging
import tempfile
from pathlib import Path

import numpy as np

from metrology_core.errors import InputError
from metrology_core.training.batches import load_batches_from_memory
from metrology_core.training.loop import measure_step_seconds, run_stage
from planar_jax import configs
from planar_jax.calibration.distances import Calibration
from planar_jax.calibration.network import NetworkCalibration
from planar_jax.metric_map.fitting import Fit
from planar_jax.mlp import kfold
from planar_jax.mlp.pairs import Fold, Pairs

_MAX_PAIRS = 100_000

_logger = logging.getLogger(__name__)


def _sample_training_pairs(fit: Fit, pitch_mm: float) -> tuple[Pairs, np.ndarray]:
    """Returns ordered pairs that every camera observed, and their [pair, 4] plane points in mm."""
    problem = fit.problem
    inliers = np.flatnonzero(fit.weights)
    keys = np.column_stack([problem.point_positions, problem.grid_indices])[inliers]
    unique_keys, key_indices = np.unique(keys, axis=0, return_inverse=True)
    # [board point at a position, camera] indices into the problem's points, sorted by position.
    tracks = np.full((len(unique_keys), len(problem.camera_names)), -1)
    tracks[key_indices, problem.point_cameras[inliers]] = inliers
    tracks = tracks[(tracks >= 0).all(axis=1)]
    positions = problem.point_positions[tracks[:, 0]]
    position_starts = np.searchsorted(positions, positions)
    position_sizes = np.bincount(positions)[positions]
    if not len(tracks) or position_sizes.max() < 3:
        reason = "the network needs every point in every camera, and no position has that"
        raise InputError("--model=mlp", reason, "Use the default model")

    rng = np.random.default_rng(0)
    indices_a = rng.integers(len(tracks), size=2 * _MAX_PAIRS)
    indices_b = position_starts[indices_a] + rng.integers(position_sizes[indices_a])
    endpoints = np.unique(np.column_stack([indices_a, indices_b]), axis=0)
    endpoints = rng.permutation(endpoints[endpoints[:, 0] != endpoints[:, 1]])[:_MAX_PAIRS]
    points_mm = fit.linearisation.plane_points[tracks[endpoints, 0]] * pitch_mm
    lengths_mm = np.linalg.norm(points_mm[:, 0] - points_mm[:, 1], axis=1)
    pixels = problem.pixels[tracks[endpoints]].swapaxes(1, 2)
    pairs = Pairs(pixels, lengths_mm, positions[endpoints[:, 0]], endpoints)
    return pairs, points_mm.reshape(-1, 4)


def train_network(
    calibration: Calibration, fit: Fit, pitch_mm: float, step_count: int
) -> NetworkCalibration:
    """Returns `calibration` with a network trained on `fit` for about `step_count` steps."""
    pairs, pairs_mm = _sample_training_pairs(fit, pitch_mm)
    config = configs.parse_config(configs.two_views(), configs.SHORT_TRAINING_OVERRIDES)
    all_pairs = Fold(training_indices=np.arange(len(pairs)), validation_indices=np.arange(0))
    stage = kfold.build_stage(config, "network", pairs, {1: all_pairs}, step_count)
    minutes = stage.step_count * measure_step_seconds(stage, {}) / 60
    _logger.info(
        "Training the network on %d pairs will take about %.1f minutes", len(pairs), minutes
    )
    with tempfile.TemporaryDirectory() as directory:
        stage_params, _ = run_stage(
            stage, {}, Path(directory, "training"), load_batches_from_memory, stage.step_count
        )
    inference_params = {name: stage_params[name] for name in ("scaling", "snapshots")}
    model_description = f"the published MLP, after {stage.step_count:,} steps"
    metadata = {**calibration.metadata, "Model": model_description}
    return NetworkCalibration.from_calibration(
        dataclasses.replace(calibration, metadata=metadata),
        widths=tuple(config.model.widths),
        params=kfold.get_model_params(inference_params, 0),
        training_pairs_mm=pairs_mm.astype(np.float32),
    )
