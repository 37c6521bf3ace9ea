"""Samples the detector's random windows from tiles, inside the training step."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.methods.precise.augmentation import (
    RandomPool,
    add_noise,
    build_normal_rotation,
    mix_channels,
)
from diss_jax.models.precise import detector, windows
from diss_jax.models.precise.windows import HIGHEST

_RANDOM_POOL_SIZE = 128
_EDGE_COUNT = 2
_MAX_SHIFT = 0.35  # of the window from the tile's centre, as a fraction of its side


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """The size of a window, and the range of each random transform.

    Attributes:
        window_px: The window's side length.
        rotation_deg: The maximum rotation in either direction.
        upright_probability: The probability of a tenth of that range instead.
        log_scale: The maximum absolute logarithm of the scale factor.
        log_aspect: The same for the ratio of the two axes' scales.
        colour_strength: The strength of changes of contrast, colour and illumination.
        hue_deg: The maximum rotation of a photo's hue.
        flip_permutation: The keypoint that each becomes in a horizontal flip; empty disables flips.
    """

    window_px: int
    rotation_deg: float
    upright_probability: float
    log_scale: float
    log_aspect: float
    colour_strength: float
    hue_deg: float
    flip_permutation: tuple[int, ...] = ()


class Window(NamedTuple):
    """A network input and its labels, in its pixels."""

    pixels: jax.Array  # [3, size, size], standardised
    centres_px: jax.Array  # [object, 2]
    sizes_px: jax.Array  # [object]; 0 for padding
    points_px: jax.Array  # [object, keypoint, 2]; NaN where unknown
    is_in_image: jax.Array  # [cell]


def _build_hue_rotation(angle: jax.Array) -> jax.Array:
    """Returns the [3, 3] rotation of RGB about the grey axis."""
    grey = np.full((3, 3), 1 / 3)
    cross = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return grey + jnp.cos(angle) * (np.eye(3) - grey) + jnp.sin(angle) * cross


def _jitter_colours(
    config: AugmentationConfig,
    rng: RandomPool,
    window: jax.Array,
    rotation: jax.Array,
    is_normals: jax.Array,
) -> jax.Array:
    """Returns a [3, size, size] window with other colours, shading and shadow edges."""
    strength = config.colour_strength
    grey = np.full((3, 3), 1 / 3)
    hue_angle = math.radians(config.hue_deg) * rng.draw_uniform() * (rng.draw_uniform() > 0)
    saturation = jnp.exp(0.5 * strength * rng.draw_uniform())
    photo_mixing = grey + saturation * (_build_hue_rotation(hue_angle) - grey)
    mixing = jnp.where(is_normals, build_normal_rotation(rotation), photo_mixing)
    mixing += 0.1 * strength * rng.draw_uniform(3, 3)
    mixing *= jnp.exp(0.4 * strength * rng.draw_uniform())
    window = mix_channels(window, mixing)
    window += 0.25 * strength * rng.draw_smooth_field(3, 3, config.window_px)
    window += strength * (rng.draw_uniform() + 0.3 * rng.draw_uniform(3, 1, 1))
    coordinates = np.linspace(-1, 1, config.window_px, dtype=np.float32)
    for _ in range(_EDGE_COUNT):
        angle = math.pi * rng.draw_uniform()
        distances = jnp.cos(angle) * coordinates[None] + jnp.sin(angle) * coordinates[:, None]
        mask = jnp.clip((distances - 3 * rng.draw_uniform()) * config.window_px / 4, 0, 1)
        window += 0.4 * strength * mask[None] * (rng.draw_uniform() + rng.draw_uniform(3, 1, 1))
    return window


def augment_tile(
    config: AugmentationConfig,
    cell_centres_px: np.ndarray,
    key: jax.Array,
    example: dict[str, jax.Array],
) -> Window:
    """Returns a random window of one tile.

    Args:
        config: The ranges of the transforms.
        cell_centres_px: The [2, cell] centres of the window's output cells.
        key: The source of all randomness.
        example: The fields of `tiles.build_sampler`, without a batch axis.
    """
    size_px = config.window_px
    pool_key, noise_key = jax.random.split(key)
    rng = RandomPool(pool_key, _RANDOM_POOL_SIZE)
    is_upright = rng.draw_uniform() < 2 * config.upright_probability - 1
    angle = math.radians(config.rotation_deg) * rng.draw_uniform() * jnp.where(is_upright, 0.1, 1)
    rotation = windows.build_rotation_matrix(jnp.cos(angle), jnp.sin(angle))
    points_px = example["points_px"]
    if config.flip_permutation:
        is_flipped = rng.draw_uniform() > 0
        rotation = jnp.where(is_flipped, rotation * np.array([[-1, 1]]), rotation)
        flipped_px = points_px[:, np.array(config.flip_permutation)]
        points_px = jnp.where(is_flipped, flipped_px, points_px)
    scale = jnp.exp(config.log_scale * rng.draw_uniform())
    scales = scale * jnp.exp(config.log_aspect * rng.draw_uniform() * np.array([0.5, -0.5]))
    tile_from_window = rotation * scales[None]
    centre_px = (len(example["images"]) - 1) / 2 + _MAX_SHIFT * size_px * rng.draw_uniform(2)

    def map_to_window(tile_px: jax.Array) -> jax.Array:
        offsets_px = tile_px.reshape(-1, 2) - centre_px[None]
        window_px = jnp.matmul(offsets_px, rotation, precision=HIGHEST) / scales[None]
        return window_px.reshape(tile_px.shape) + (size_px - 1) / 2

    grid_px = windows.build_sampling_grid(size_px, tile_from_window, centre_px)
    is_normals = example["is_normals"]
    pixels = 257 * windows.sample_bilinear(example["images"], grid_px)
    pixels = detector.standardise_pixels(pixels, is_normals)
    pixels = add_noise(noise_key, rng, _jitter_colours(config, rng, pixels, rotation, is_normals))

    cells_px = jnp.matmul(tile_from_window, cell_centres_px - (size_px - 1) / 2, precision=HIGHEST)
    cells_px += centre_px[:, None]
    lower_px, upper_px = example["bounds_px"][:, :, None]
    return Window(
        pixels=pixels,
        centres_px=map_to_window(example["centres_px"]),
        sizes_px=example["sizes_px"] / scale,
        points_px=map_to_window(points_px),
        is_in_image=((cells_px >= lower_px) & (cells_px <= upper_px)).all(axis=0),
    )
