"""The precise recipe with one look at each image, for lines that need the speed.

python -m diss_jax.main --config=configs/fast.py
"""

from ml_collections import ConfigDict

from diss_jax import configs


def get_config() -> ConfigDict:
    return configs.fast()
