"""A small version of the paper's experiment."""

import numpy as np
import scipy.spatial

from planar_jax import configs
from planar_jax.boards.patterns import Board, get_grid_points
from planar_jax.mlp.pairs import Pairs
from planar_jax.simulation import rig
from tests.planar_jax.rigs import simulate_observations

PRINTED_BOARD = rig.PrintedBoard(Board("chessboard", (4, 3)))
CORNERS_MM = PRINTED_BOARD.compute_points_mm()
DISTANCES_MM = scipy.spatial.distance.cdist(CORNERS_MM, CORNERS_MM)
TINY_OVERRIDES = {
    "model.widths": (16, 8),
    "training.batch_size": 64,
    "training.epochs": 5,
    "study.folds": 3,
    "study.position_folds": 1,
    "study.regulariser_folds": 0,
}


def build_tiny_config(overrides=None):
    return configs.parse_config(configs.two_views(), TINY_OVERRIDES | (overrides or {}))


def simulate_pairs():
    """Returns the pairs of 6 board positions in 2 views."""
    views = [simulate_observations(6, rig.Camera(0, angle), PRINTED_BOARD) for angle in (-20, 20)]
    pixels = np.array([[grid.pixels for grid in get_grid_points(view)] for view in views])
    return Pairs.from_positions(pixels.swapaxes(0, 1), DISTANCES_MM)
