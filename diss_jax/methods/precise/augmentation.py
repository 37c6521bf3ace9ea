"""Samples random windows inside the training step, transforming points and normals to match."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.models.precise import windows
from diss_jax.models.precise.windows import HIGHEST

_ELASTIC_GRID_SIZE = 6
_RIGID_RADIUS_PX = 12  # no elastic deformation is applied this close to a point
_OCCLUSION_COUNT = 4
_RANDOM_POOL_SIZE = 256  # excludes the jitter of the points, which depends on their number


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """The size of a window, and the range of each random transform.

    Attributes:
        window_px: The window's side length.
        rotation_deg: The maximum rotation in either direction.
        log_scale: The maximum absolute logarithm of the scale factor.
        shift_px: The maximum offset of the object from the window's centre.
        point_jitter_px: The maximum independent displacement of each point and its neighbourhood.
        elastic_px: The scale of the elastic deformation far from all points, which makes the
            network rely more on nearby features.
        colour_strength: The strength of random channel mixing and of uneven illumination.
        flip_permutation: The keypoint that each becomes in a horizontal flip; empty disables flips.
        is_centred: Whether every window lies near its image's centre, as a detector would crop it.
    """

    window_px: int
    rotation_deg: float
    log_scale: float
    shift_px: float
    point_jitter_px: float
    elastic_px: float
    colour_strength: float
    flip_permutation: tuple[int, ...] = ()
    is_centred: bool = False


class RandomPool:
    """Uniform samples in [-1, 1), generated in one call, which compiles far faster than many."""

    def __init__(self, key: jax.Array, size: int) -> None:
        self._remaining = jax.random.uniform(key, (size,), minval=-1)

    def draw_uniform(self, *shape: int) -> jax.Array:
        """Returns the next samples, as an array of `shape`."""
        samples, self._remaining = jnp.split(self._remaining, [math.prod(shape)])
        return samples.reshape(shape)

    def draw_smooth_field(self, channel_count: int, grid_size: int, size_px: int) -> jax.Array:
        """Returns [channel, size_px, size_px] values interpolated from a square grid of samples."""
        grid = self.draw_uniform(channel_count, grid_size, grid_size)
        return jax.image.resize(grid, (channel_count, size_px, size_px), "linear")


def _compute_squared_distances(size_px: int, points_px: jax.Array) -> jax.Array:
    """Returns [point, size_px, size_px] squared distances from [point, 2] points to each pixel."""
    dx, dy = (jnp.arange(size_px)[None] - points_px[:, axis, None] for axis in (0, 1))
    return dx[:, None, :] ** 2 + dy[:, :, None] ** 2


def _sample_deformation(
    config: AugmentationConfig, rng: RandomPool, points_px: jax.Array, jitter_px: jax.Array
) -> jax.Array:
    """Returns [2, size, size] displacements that equal `jitter_px` at the window's `points_px`."""
    points_px = jnp.nan_to_num(points_px, nan=1e3)
    squared_distances = _compute_squared_distances(config.window_px, points_px) + 1e-2
    min_squared_distance = squared_distances.min(axis=0, keepdims=True)
    weights = (min_squared_distance / squared_distances) ** 3
    weighted_jitter_px = (weights[:, None] * jitter_px[:, :, None, None]).sum(axis=0)
    ramp = jnp.clip((jnp.sqrt(min_squared_distance) - _RIGID_RADIUS_PX) / 10, 0, 2)
    field = rng.draw_smooth_field(2, _ELASTIC_GRID_SIZE, config.window_px)
    elastic_px = config.elastic_px * ramp * field
    return weighted_jitter_px / weights.sum(axis=0, keepdims=True) + elastic_px


def build_normal_rotation(rotation: jax.Array) -> jax.Array:
    """Returns the [3, 3] channel mixing that makes normals follow a window's [2, 2] `rotation`."""
    # The y axis points up for normals, and down for pixels.
    return jnp.eye(3).at[:2, :2].set(rotation * np.array([[1, -1], [-1, 1]]))


def mix_channels(window: jax.Array, mixing: jax.Array) -> jax.Array:
    """Returns a [3, size, size] window times an [input channel, output channel] matrix."""
    red, green, blue = (window[index][None] * mixing[index, :, None, None] for index in range(3))
    return red + green + blue


def add_noise(key: jax.Array, rng: RandomPool, window: jax.Array) -> jax.Array:
    """Returns a standardised [3, size, size] window with uniform noise of random strength."""
    # Generating one random byte per value is ten times faster than generating a float.
    noise = jax.lax.bitcast_convert_type(jax.random.bits(key, window.shape[1:]), jnp.int8)
    return window + 0.1 / 128 * rng.draw_uniform() * noise.transpose(2, 0, 1)[:3]


def _jitter_colours(
    config: AugmentationConfig,
    rng: RandomPool,
    window: jax.Array,
    rotation: jax.Array,
    is_normals: jax.Array,
) -> jax.Array:
    """Returns a [3, size, size] window with mixed channels. Normals first follow `rotation`."""
    normal_rotation = build_normal_rotation(rotation)
    strength = config.colour_strength * jnp.where(is_normals, 1, 1.7 * (rng.draw_uniform() > -0.4))
    mixing = jnp.where(is_normals, normal_rotation, jnp.eye(3)) + strength * rng.draw_uniform(3, 3)
    mixing *= jnp.exp(0.6 * config.colour_strength * rng.draw_uniform())
    mixed = mix_channels(window, mixing)
    return mixed + 0.4 * config.colour_strength * rng.draw_smooth_field(3, 4, config.window_px)


def _occlude_discs(rng: RandomPool, window: jax.Array, strength: jax.Array) -> jax.Array:
    """Returns `window` with random discs altered, so that no single detail is reliable."""
    size_px = window.shape[-1]
    centres_px = (rng.draw_uniform(_OCCLUSION_COUNT, 2) + 1) * size_px / 2
    for squared_distances in _compute_squared_distances(size_px, centres_px):
        radius_px = 5 + 4 * rng.draw_uniform()
        is_inside = squared_distances < strength * radius_px**2
        keeps_texture = rng.draw_uniform() > 0
        fill = window * keeps_texture + rng.draw_uniform(3, 1, 1)
        window = jnp.where(is_inside[None], fill, window)
    return window


def augment_example(
    config: AugmentationConfig, key: jax.Array, example: dict[str, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Returns a standardised [3, size, size] window, and the [keypoint, 2] points in its pixels.

    Args:
        config: The ranges of the transforms.
        key: The source of all randomness.
        example: `images` [2, size, size, 3], one scene under two lights or one image twice;
            `points_px` [keypoint, 2]; `is_normals`; `is_random_crop`, whether the window's position
            is independent of the object; and `is_pseudo_labelled`, which adds occlusions so that
            the student's input is harder than the teacher's.
    """
    images = example["images"]
    points_px = example["points_px"]
    is_normals = example["is_normals"]
    size_px = config.window_px
    pool_key, noise_key = jax.random.split(key)
    rng = RandomPool(pool_key, _RANDOM_POOL_SIZE + points_px.size)

    angle = math.radians(config.rotation_deg) * rng.draw_uniform()
    rotation = windows.build_rotation_matrix(jnp.cos(angle), jnp.sin(angle))
    scale = jnp.exp(config.log_scale * rng.draw_uniform())
    if config.flip_permutation:
        is_flipped = rng.draw_uniform() > 0
        rotation = jnp.where(is_flipped, rotation * np.array([[-1, 1]]), rotation)
        points_px = jnp.where(is_flipped, points_px[np.array(config.flip_permutation)], points_px)
    box_centre_px = (jnp.nanmin(points_px, axis=0) + jnp.nanmax(points_px, axis=0)) / 2
    centre_px = jnp.where(
        example["is_random_crop"],
        (1 + 0.8 * rng.draw_uniform(2)) * images.shape[1] / 2,
        box_centre_px + config.shift_px * rng.draw_uniform(2),
    )
    if config.is_centred:
        centre_px = (images.shape[1] - 1) / 2 + config.shift_px * rng.draw_uniform(2)
    jitter_px = config.point_jitter_px * rng.draw_uniform(*points_px.shape)
    offsets_px = points_px - centre_px[None] - jitter_px
    window_points_px = jnp.matmul(offsets_px, rotation, precision=HIGHEST) / scale
    window_points_px += (size_px - 1) / 2
    grid_px = windows.build_sampling_grid(size_px, scale * rotation, centre_px)
    grid_px += _sample_deformation(config, rng, window_points_px, jitter_px)

    # Light is additive, so a blend of two photos is the photo under a blend of their lights.
    blend_weight = (rng.draw_uniform() > 0) * (rng.draw_uniform(1, 1, 3) + 1) / 2
    image = images[0] * (1 - blend_weight) + images[1] * blend_weight
    window = windows.standardise_window(windows.sample_bilinear(image, grid_px), is_normals)
    window = _jitter_colours(config, rng, window, rotation, is_normals)
    window = _occlude_discs(rng, window, example["is_pseudo_labelled"])
    return add_noise(noise_key, rng, window), window_points_px
