"""DISS as published, with 25 labelled captures and 500 unlabelled photos of each stud type.

    python -m diss_jax.main --config=configs/alpha05.py

Expected mean error on the five rendered types: 4.34 ± 0.08 px over three seeds, which is 0.96
of SL's (the paper's ratio is 0.87). It takes 190 s on two CPU cores. See docs/results/papers.md.

The paper is Liu et al. (2022). docs/differences.md gives the reasons for our choices.
"""

from ml_collections import ConfigDict

from diss_jax import configs


def get_config() -> ConfigDict:
    config = configs.DissConfig().to_config_dict()

    # Method
    config.method = "diss"  # paper: Table 1; its baselines are "sl", "rss" and "nrss"
    config.seed = 0  # our choice

    # Data
    config.studs.types = "N,P,S,T,B"  # paper: Table 2
    config.studs.alpha = 0.05  # paper: m_t / m_s, in equation 11 and Table 3
    config.studs.unlabelled = 500  # our choice: m_s
    config.studs.test = 100  # our choice: m_v
    config.studs.mm_per_px = 0.25  # our choice
    config.data.input_px = 128  # our choice

    # Networks: the paper gives E and R three convolutions each, but no widths
    config.model.extractor_widths = (16, 32, 32)  # our choice
    config.model.regressor_widths = (32, 32, 32)  # our choice
    config.model.precision = "float32"  # our choice
    config.pretext.discriminator_width = 64  # our choice

    # Algorithm 1: the jigsaw pretext
    config.pretext.orders = 50  # paper: section 2.3
    config.pretext.adversary = "alternating"  # paper: five updates of C, then five of E and S
    config.pretext.adversary_weight = 1.0  # paper: equations 5 and 7 are added unweighted
    config.pretext.updates = 1000  # our choice
    config.pretext.batch_size = 16  # our choice
    config.pretext.pair_batch_size = 4  # our choice
    config.pretext.tile_px = 39  # our choice: the rest of a cell is for jitter
    config.pretext.optimiser = "adam"  # our choice: the paper prints plain SGD
    config.pretext.learning_rate = 3e-3  # our choice: the peak of λ
    config.pretext.momentum = 0.5  # our choice

    # Algorithm 2: keypoint regression
    config.regression.epochs = 80  # our choice: δ
    config.regression.frozen_epochs = 15  # our choice: δ_f
    config.regression.halving_epochs = 50  # our choice: τ
    config.regression.batch_size = 8  # our choice: the paper updates once an epoch
    config.regression.optimiser = "adam"  # our choice: the paper prints plain SGD
    config.regression.learning_rate = 2e-3  # our choice: λ_r
    config.regression.weight_decay = 20.0  # our choice: the paper names no regulariser
    return config
