"""The published distance network on two views: 119 positions, RMSprop and 5,000 epochs.

    python -m planar_jax.main --config=configs/planar_two_views.py
    python -m planar_jax.main --config=planar_two_views_short  # minutes on two cores

Expected mean absolute error on held-out pairs: about 0.021 mm, measured on one fold of the tuning
rig, and 0.25 mm in the short form. The paper reports 0.0125 ± 0.0018 mm. The ten folds of each
study take 2.4 hours on two CPU cores. See docs/results/papers.md.

docs/differences.md gives the reasons for our choices.
"""

from ml_collections import ConfigDict

from planar_jax import configs


def get_config() -> ConfigDict:
    config = configs.ExperimentConfig().to_config_dict()

    # Data
    config.seed = 0  # our choice
    config.data.board = "chessboard:4x3"  # paper: Table 2
    config.data.pitch_mm = 10.0  # paper: section 3.1
    config.data.labels = "measured"  # paper: section 3.1
    config.corners.half_window_px = 1  # paper: Table 3
    config.corners.iterations = 30  # paper: Table 3
    config.corners.epsilon = 1e-9  # paper: Table 3

    # The simulated rig
    config.rig.positions = 119  # paper: section 3.1.1
    config.rig.tilts_deg = (0.0,)  # paper: section 3.1.1
    config.rig.irregular_px = 0.5  # our choice
    config.rig.misprint_mm = 0.02  # our choice
    config.rig.blur_px = 0.6  # our choice

    # Network
    config.model.widths = (1024, 512, 256, 128, 64, 32)  # paper: Table 2
    config.model.dropout = 0.0  # paper: Table 2
    config.model.batch_norm = False  # paper: section 3.2

    # Training
    config.training.epochs = 5000  # paper: Table 2
    config.training.optimiser = "rmsprop"  # paper: Table 2
    config.training.batch_size = 1024  # paper: Table 2
    config.training.snapshots = 5  # paper: Table 2
    config.training.l2 = 0.0  # paper: Table 2
    config.training.learning_rate = 6e-3  # our choice: the first cosine cycle's peak
    config.training.restart_factor = 1.0  # our choice: each cycle's peak over the previous one

    # Cross-validation, and the side studies
    config.study.folds = 10  # paper: Table 2
    config.study.random_folds = 10  # paper: every fold is trained
    config.study.position_folds = 10  # our choice: a split whose test pairs share no photo
    config.study.regulariser_folds = 10  # our choice
    config.study.regulariser_epochs = 0  # our choice: 0 means training.epochs
    config.study.dropout = 0.1  # our choice
    config.study.l2 = 1e-4  # our choice
    return config
