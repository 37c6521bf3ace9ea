"""Mean absolute errors (the paper's equation 5) of any distance predictor."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from planar_jax.experiments.dataset import Dataset
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.mlp.pairs import Fold, Pairs
from planar_jax.simulation.rig import WORKING_AREA_MM

type Predictor = Callable[[np.ndarray], np.ndarray]  # [pair, view, 2, 2] pixels -> [pair] mm

_PAIRS_PER_LENGTH_BIN = 1000
_LONG_BIN_EDGES_MM = 80, 180


def _compute_error_mm(predict: Predictor, pixels: np.ndarray, distances_mm: np.ndarray) -> float:
    return float(np.abs(predict(pixels) - distances_mm).mean())


def compute_fold_errors(
    pairs: Pairs, folds: Mapping[int, Fold], predictors: Mapping[int, Predictor]
) -> list[float]:
    """Returns each fold's error in mm on its validation pairs, as in Tables 4 and 5."""
    errors_mm = []
    for fold_number, fold in folds.items():
        subset = pairs[fold.validation_indices]
        predict = predictors[fold_number]
        errors_mm.append(_compute_error_mm(predict, subset.pixels, subset.distances_mm))
    return errors_mm


def _sample_endpoints_mm(min_mm: float, max_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Returns [pair, 2, 2] points in the working area, from `min_mm` to `max_mm` apart."""
    candidate_count = 100 * _PAIRS_PER_LENGTH_BIN
    angles = rng.uniform(0, 2 * np.pi, candidate_count)
    lengths = rng.uniform(min_mm, max_mm, (candidate_count, 1))
    starts = rng.uniform(-0.5, 0.5, (candidate_count, 2)) * WORKING_AREA_MM
    ends = starts + lengths * convert_to_xy(np.exp(1j * angles))
    is_inside = (np.abs(ends) < WORKING_AREA_MM / 2).all(axis=1)
    return np.stack([starts, ends], axis=1)[is_inside][:_PAIRS_PER_LENGTH_BIN]


def compute_errors_by_length(
    dataset: Dataset, predictors: Mapping[str, Predictor]
) -> dict[str, dict[str, float]]:
    """Returns errors in mm by length bin and predictor, on exact pixels of a simulated rig."""
    shortest_mm = round(dataset.pairs.distances_mm.min())
    longest_mm = round(dataset.pairs.distances_mm.max())
    long_edges_mm = [edge for edge in _LONG_BIN_EDGES_MM if edge > longest_mm]
    bin_edges_mm = sorted({0, shortest_mm, longest_mm, *long_edges_mm})
    rng = np.random.default_rng(0)
    errors_mm = {}
    for min_mm, max_mm in itertools.pairwise(bin_edges_mm):
        endpoints_mm = _sample_endpoints_mm(min_mm, max_mm, rng)
        views = [camera.project(endpoints_mm.reshape(-1, 2)) for camera in dataset.cameras]
        pixels = np.stack([view.reshape(endpoints_mm.shape) for view in views], axis=1)
        true_mm = np.linalg.norm(endpoints_mm[:, 0] - endpoints_mm[:, 1], axis=1)
        errors_mm[f"{min_mm} to {max_mm}"] = {
            name: _compute_error_mm(predict, pixels, true_mm)
            for name, predict in predictors.items()
        }
    return errors_mm
