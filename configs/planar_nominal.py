"""The published two-view experiment, with a perfect board's distances as labels.

python -m planar_jax.main --config=configs/planar_nominal.py
python -m planar_jax.main --config=planar_nominal_short  # minutes on two cores
"""

from ml_collections import ConfigDict

from planar_jax import configs


def get_config() -> ConfigDict:
    return configs.nominal()
