"""Selects the exemplars of `models.exemplars`, and the score below which no object is present."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.datasets.examples import Split
from diss_jax.models import Params, exemplars

_MAX_EXEMPLAR_COUNT = 16
_MAX_SCORED_COUNT = 64
_MARGIN_PX = 10  # around the keypoints
_SIDE_RANGE_CELLS = (8, 20)
# The minimum score is the lower of these ratios to these quantiles of the labelled images' scores.
# A weld bead without its stud scores about half the median.
_SCORE_QUANTILES = (0.5, 0.1)
_MIN_SCORE_RATIOS = (0.75, 0.9)


@functools.partial(jax.jit, static_argnums=0)
def _build_exemplars(side_cells: int, images: jax.Array, centres_px: jax.Array) -> Params:
    """Returns the first images' exemplars, and every image's best score with another's."""
    count = min(len(images), _MAX_EXEMPLAR_COUNT)
    edge_maps = jax.vmap(exemplars.compute_edge_map)(images[:count])
    crop = functools.partial(exemplars.crop_edge_map, side_cells=side_cells)
    patches = jax.vmap(crop)(edge_maps, centres_px[:count])
    patches -= patches.mean(axis=(1, 2, 3), keepdims=True)
    patches /= jnp.sqrt((patches**2).sum(axis=(1, 2, 3), keepdims=True) + 1e-12)
    scores = exemplars.correlate_exemplars(patches, images, centres_px)
    is_own_image = np.eye(scores.shape[0], scores.shape[1])
    return {"patches": patches, "scores": jnp.where(is_own_image, 0, scores).max(axis=1)}


def fit_exemplars(labelled: Split) -> Params:
    """Returns `patches` and `min_score`, the `templates` parameters of a `DissNetwork`."""
    sample = labelled[np.random.default_rng(0).permutation(len(labelled))[:_MAX_SCORED_COUNT]]
    points_px = sample.input_points_px
    span_px = np.median((np.nanmax(points_px, axis=1) - np.nanmin(points_px, axis=1)).max(axis=1))
    side_cells = np.clip((span_px + 2 * _MARGIN_PX) // exemplars.CELL_PX, *_SIDE_RANGE_CELLS)
    images = np.asarray(sample.images)
    fit = jax.device_get(_build_exemplars(int(side_cells), images, np.nanmean(points_px, axis=1)))
    min_score = (np.quantile(fit["scores"], _SCORE_QUANTILES) * _MIN_SCORE_RATIOS).min()
    return {"patches": fit["patches"], "min_score": np.float32(min_score)}
