"""Section 2.2 and Figure 2: cuts images into shuffled 3 x 3 puzzles, inside the training step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.models.diss import standardise_images

GRID_SIZE = 3
TILE_COUNT = GRID_SIZE * GRID_SIZE
_CANDIDATE_COUNT = 20_000


@functools.cache
def generate_permutations(count: int) -> np.ndarray:
    """Returns [count, tile] permutations, each farthest in Hamming distance from earlier ones."""
    identities = np.tile(np.arange(TILE_COUNT), (_CANDIDATE_COUNT, 1))
    candidates = np.random.default_rng(0).permuted(identities, axis=1)
    min_distances = np.full(len(candidates), TILE_COUNT)
    permutations = []
    for _ in range(count):
        permutation = candidates[min_distances.argmax()]
        permutations.append(permutation)
        min_distances = np.minimum(min_distances, (candidates != permutation).sum(axis=1))
    return np.array(permutations)


def sample_puzzles(
    key: jax.Array, batch_size: int, image_px: int, permutation_count: int, tile_px: int
) -> tuple[jax.Array, jax.Array]:
    """Returns [batch, tile, 2] tile corners as (row, column), and [batch] permutation indices.

    Each tile lies at a random offset in its cell, so that seams do not reveal the permutation.
    `tile_px` is at most `image_px` / 3.
    """
    permutation_key, jitter_key = jax.random.split(key)
    cell_px = image_px // GRID_SIZE
    max_jitter_px = image_px - (GRID_SIZE - 1) * cell_px - tile_px

    targets = jax.random.randint(permutation_key, (batch_size,), 0, permutation_count)
    permutations = jnp.asarray(generate_permutations(permutation_count))[targets]
    cells = jnp.stack(jnp.divmod(permutations, GRID_SIZE), axis=-1)
    corners = cells * cell_px + jax.random.randint(jitter_key, cells.shape, 0, max_jitter_px + 1)
    return corners, targets


def crop_tiles(images: jax.Array, corners: jax.Array, tile_px: int) -> jax.Array:
    """Returns [batch, tile, tile_px, tile_px, 3] tiles of [batch, size, size, 3] uint16 images.

    Each tile has its mean subtracted, so that brightness does not reveal the permutation.
    """

    def crop_tile(rows: jax.Array, corner: jax.Array) -> jax.Array:
        start = (corner[0], 3 * corner[1])
        return jax.lax.dynamic_slice(
            rows, start, (tile_px, 3 * tile_px), allow_negative_indices=False
        )

    rows = images.reshape(*images.shape[:2], -1)
    tiles = jax.vmap(jax.vmap(crop_tile, in_axes=(None, 0)))(rows, corners)
    return standardise_images(tiles.reshape(*tiles.shape[:3], tile_px, 3))


def cut_puzzles(
    key: jax.Array, images: jax.Array, permutation_count: int, tile_px: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the tiles and the permutation index of one random puzzle of each image."""
    batch_size, image_px = images.shape[:2]
    corners, targets = sample_puzzles(key, batch_size, image_px, permutation_count, tile_px)
    return crop_tiles(images, corners, tile_px), targets
