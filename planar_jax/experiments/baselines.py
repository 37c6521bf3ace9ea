"""Geometric baselines: the paper's classical lens models (section 2.1), and the metric map."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from metrology_core.console import create_progress_bar
from planar_jax.boards.scale import Scale
from planar_jax.calibration.distances import Calibration
from planar_jax.experiments.dataset import Dataset
from planar_jax.experiments.scoring import Predictor, compute_fold_errors
from planar_jax.metric_map.map_sampling import build_plane_maps
from planar_jax.metric_map.solver import solve_lens_model, solve_metric_map
from planar_jax.mlp.pairs import Fold

BASELINE_NAMES = ("brown", "division", "map")


def _embed_corners_mm(distances_mm: np.ndarray) -> np.ndarray:
    """Returns [corner, 2] points with these distances, by classical multidimensional scaling."""
    squares = distances_mm**2
    gram = squares.mean(axis=0) + squares.mean(axis=1, keepdims=True) - squares.mean() - squares
    eigenvalues, eigenvectors = np.linalg.eigh(gram / 2)
    return eigenvectors[:, -2:] * np.sqrt(eigenvalues[-2:])


class Baselines:
    """Fits the geometric models to the corners in a fold's training pairs, and caches the fits."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._cache: dict[tuple[str, bytes], Predictor] = {}

    def get_predictor(self, name: str, fold: Fold) -> Predictor:
        """Returns the baseline `name` for `fold`, fitting it unless it is cached."""
        dataset = self._dataset
        training_pairs = dataset.pairs[fold.training_indices]
        training_mask = np.zeros((len(dataset.observations), len(dataset.distances_mm)), bool)
        training_mask[training_pairs.positions[:, None], training_pairs.corners] = True
        # Under the random split every fold contains every corner, so all folds share one fit.
        key = name, training_mask.tobytes()
        if key not in self._cache:
            self._cache[key] = self._fit_predictor(name, training_mask)
        return self._cache[key]

    def compute_errors(self, folds: Mapping[int, Fold]) -> dict[str, list[float]]:
        """Returns each baseline's mean absolute error in mm in each fold."""
        errors_mm = {}
        for name in BASELINE_NAMES:
            predictors = {}
            with create_progress_bar(f"fitting {name}", len(folds), "fold") as progress:
                for fold_number, fold in folds.items():
                    predictors[fold_number] = self.get_predictor(name, fold)
                    progress.update()
            errors_mm[name] = compute_fold_errors(self._dataset.pairs, folds, predictors)
        return errors_mm

    def _fit_predictor(self, name: str, training_mask: np.ndarray) -> Predictor:
        """Returns a baseline fitted to the corners in the [position, corner] `training_mask`."""
        dataset = self._dataset
        grid = dataset.observations[0][0].grid
        assert grid
        corner_keys = map(tuple, grid.indices.tolist())
        corners_mm = _embed_corners_mm(dataset.distances_mm)
        scale = Scale(corners_mm=dict(zip(corner_keys, corners_mm, strict=True)))
        observations = [
            dataclasses.replace(view, grid=view.grid[corner_mask])
            for views, corner_mask in zip(dataset.observations, training_mask, strict=True)
            for view in views
            if view.grid and corner_mask.sum() > 4
        ]
        if name == "map":
            fit = solve_metric_map(observations, scale)
        else:
            fit = solve_lens_model(observations, scale, name)
        # Disable the checks that reject pairs, so that all methods are scored on the same pairs.
        plane_maps = tuple(
            dataclasses.replace(plane_map, valid_region_mask=np.ones((1, 1), bool), noise_px=1e3)
            for plane_map in build_plane_maps(fit, scale.mean_pitch_mm, with_covariance=False)
        )
        calibration = Calibration(plane_maps, 0, "", {})

        def predict_distances_mm(pixels: np.ndarray) -> np.ndarray:
            starts, ends = (
                dict(zip(dataset.view_names, endpoint, strict=True))
                for endpoint in pixels.transpose(2, 1, 0, 3)
            )
            return calibration.distance(starts, ends, with_sigma=False).distance_mm

        return predict_distances_mm
