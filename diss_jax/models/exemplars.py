"""Checks that an image shows an object like the labelled ones, near a network's points.

The paper's regressor gives points for any image. This check is not part of the paper, and changes
no point: it correlates coarse edges with those of some labelled objects, the *exemplars*.
"""

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.models.precise import windows

CELL_PX = 4
SEARCH_RADIUS_CELLS = 4  # around the points, whose error is far larger than a cell's side
_DIRECTIONS_RAD = np.radians([0, 60, 120])


def _pool_cells(values: jax.Array) -> jax.Array:
    """Returns the sums of 2 x 2 blocks of [size, size, ...] `values`."""
    end = len(values) // 2 * 2
    rows = values[0:end:2] + values[1:end:2]
    return rows[:, 0:end:2] + rows[:, 1:end:2]


def compute_edge_map(image: jax.Array) -> jax.Array:
    """Returns the [cell, cell, 3] edge strength in three directions of a [size, size, 3] image."""
    values = jnp.pad(
        _pool_cells(image.astype(jnp.float32) / 65535), [(1, 1), (1, 1), (0, 0)], "edge"
    )
    dx = values[1:-1, 2:] - values[1:-1, :-2]
    dy = values[2:, 1:-1] - values[:-2, 1:-1]
    xx, yy, xy = (
        _pool_cells(product[..., 0] + product[..., 1] + product[..., 2])[..., None]
        for product in (dx * dx, dy * dy, dx * dy)
    )
    cos, sin = (f(_DIRECTIONS_RAD).astype(np.float32)[None, None] for f in (np.cos, np.sin))
    return jnp.sqrt(jnp.maximum(cos**2 * xx + sin**2 * yy + 2 * cos * sin * xy, 0))


def crop_edge_map(edge_map: jax.Array, centre_px: jax.Array, side_cells: int) -> jax.Array:
    """Returns the [3, side_cells, side_cells] cells around a [2] point in input pixels."""
    corner_cells = jnp.round((centre_px + 0.5) / CELL_PX - side_cells / 2)
    return windows.crop_window(edge_map, corner_cells, side_cells)


def correlate_exemplars(
    exemplars: jax.Array, images: jax.Array, centres_px: jax.Array
) -> jax.Array:
    """Returns each image's [batch, exemplar] best normalised correlation near its centre.

    Args:
        exemplars: [exemplar, 3, cell, cell], each with zero mean and unit norm.
        images: [batch, size, size, 3].
        centres_px: [batch, 2].
    """
    side_cells = exemplars.shape[-1] + 2 * SEARCH_RADIUS_CELLS

    def crop_image(image: jax.Array, centre_px: jax.Array) -> jax.Array:
        return crop_edge_map(compute_edge_map(image), centre_px, side_cells)

    crops = jax.vmap(crop_image)(images, centres_px)
    ones = jnp.ones_like(exemplars[:1])
    products = jax.lax.conv(crops, jnp.concatenate([exemplars, ones]), (1, 1), "VALID")
    square_sums = jax.lax.conv(crops**2, ones, (1, 1), "VALID")
    # The offset keeps rounding errors from scoring in a uniform patch.
    energies = jnp.maximum(square_sums - products[:, -1:] ** 2 / ones.size, 0) + 1e-3 * square_sums
    return (products[:, :-1] / jnp.sqrt(energies + 1e-12)).max(axis=(2, 3))
