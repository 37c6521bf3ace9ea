"""DISS as published, with 100 labelled captures and 500 unlabelled photos of each stud type.

python -m diss_jax.main --config=configs/alpha20.py
"""

from ml_collections import ConfigDict

from diss_jax import configs


def get_config() -> ConfigDict:
    return configs.published(alpha=0.20)
