"""The precise method, which is also what `train` uses on your own files when given no config.

    python -m diss_jax.main --config=configs/precise.py

Expected mean errors on the rendered types N, P, S, T and B, with one seed and
`precise.template_views=4`: 0.27, 0.20, 0.16, 0.19 and 0.24 px. Each type takes about 90 s on one
CPU core. See docs/results/studs.md.

The method is not from a paper, so every value is our choice.
"""

from ml_collections import ConfigDict

from diss_jax import configs


def get_config() -> ConfigDict:
    config = configs.precise()

    # Method
    config.method = "precise"  # docs/methods/studs.md
    config.seed = 0  # initial weights and batches

    # Data
    config.studs.types = "N,P,S,T,B"  # one model each
    config.studs.alpha = 0.05  # labelled captures for each unlabelled photo
    config.studs.unlabelled = 500  # photos of each type
    config.studs.test = 100  # normal maps of each type
    config.studs.mm_per_px = 0.25  # of the renders
    config.data.input_px = 128  # widened for a large object
    config.data.max_unlabelled = 600  # of your own images
    config.precise.scale = 0.0  # input pixels per image pixel; 0 chooses it from the labels
    config.precise.renders = 300  # captures rendered from --mesh

    # Network
    config.precise.widths = (32, 48)  # channels at strides 4 and 8
    config.precise.depth = 2  # residual layers at stride 8
    config.model.precision = "float32"  # of the convolutions in training

    # Training
    config.precise.steps = 2000  # of all stages; doubled for an object that is not rigid
    config.precise.rounds = 3  # of self-training
    config.precise.batch_size = 12  # windows of 64 px
    config.precise.optimiser = "muon"  # or "adam", at about a fifth of the learning rate
    config.precise.learning_rate = 0.02  # the peak, which decays linearly
    config.precise.weight_decay = 0.1  # decoupled
    config.precise.averaging = 0.99  # the decay of the weights' moving average
    config.precise.augmentation = 1.0  # multiplies the ranges of warps and colours
    config.precise.flip_pairs = ""  # no flips

    # Prediction
    config.precise.views = 4  # shifted windows averaged in training, and without templates
    config.precise.anchors = True  # for a rigid object
    config.precise.templates = True  # for a rigid object
    config.precise.template_views = 0  # shifted windows averaged by a model with templates
    config.precise.template_steps = 3  # refinements of each anchor
    return config
