import cv2
import numpy as np
import pytest

from planar_jax.boards.grid_growing import grow_grids, remove_outliers
from planar_jax.boards.patterns import Board
from planar_jax.simulation import rig
from tests.planar_jax import rigs


@pytest.mark.parametrize("seed", range(6))
def test_grow_grids_tolerates_missing_points_clutter_and_perspective(seed):
    rng = np.random.default_rng(seed)
    indices = Board("dots", (25, 18)).get_indices()
    indices = indices[rng.random(len(indices)) > 0.05]
    camera = rig.Camera(seed, angle_deg=rng.uniform(-35, 35), brown_coefficients=(-0.6, 0, 0, 0, 0))
    plane_from_indices = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 6)[:, :2]
    pixels = camera.project((indices - [12, 9]) @ plane_from_indices)
    points = np.vstack([pixels, rng.uniform(0, 1500, (40, 2))])
    strengths = np.append(rng.uniform(0.8, 1, len(pixels)), np.full(40, 0.15))
    grid = max(grow_grids(points, strengths), key=len)
    assert len(grid) == len(indices)
    true_indices = indices[np.linalg.norm(grid.pixels[:, None] - pixels, axis=-1).argmin(axis=1)]
    affine_basis = np.column_stack([true_indices, np.ones(len(true_indices))])
    assert np.allclose(affine_basis @ np.linalg.lstsq(affine_basis, grid.indices)[0], grid.indices)


def test_remove_outliers_keeps_the_outliers_neighbours():
    grid = rigs.simulate_observations(1)[0].grid
    grid.pixels[[0, 22]] += 70
    inliers = remove_outliers(grid)
    assert len(inliers) == 52
    assert not {(0, 0), (4, 2)} & set(map(tuple, inliers.indices))
