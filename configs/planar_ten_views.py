"""The published distance network on ten views: 44 positions, Adam and 300,000 epochs.

python -m planar_jax.main --config=configs/planar_ten_views.py
python -m planar_jax.main --config=planar_ten_views_short  # minutes on two cores
"""

from ml_collections import ConfigDict

from planar_jax import configs


def get_config() -> ConfigDict:
    return configs.ten_views()
