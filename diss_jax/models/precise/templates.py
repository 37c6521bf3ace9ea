"""Refines a rigid object's keypoints by linear regression on the edge features around each.

A template tracks an *anchor*: a keypoint shifted along the line to the object's centre, to the
position whose appearance depends least on the view. A stud's base is occluded, and moves relative
to the visible foot as the stud tilts; a point a fifth of the way up its axis does not.

The parameters are `shape` [keypoint, 2], `anchors_from_points` and `points_from_anchors`
[keypoint, keypoint], and for each kind of image `mean` and `window` [kind, keypoint, feature]
and `weights` [kind, keypoint, feature, 2]. Kind 0 is photos, and kind 1 normal maps.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.models import Params
from diss_jax.models.precise import windows
from diss_jax.models.precise.windows import HIGHEST

PATCH_PX = 72
CELL_COUNT = 52  # along each side of a patch
DIRECTION_COUNT = 4
CELL_CENTRES_PX = (np.arange(CELL_COUNT) - (CELL_COUNT - 1) / 2) * PATCH_PX / CELL_COUNT
MAX_STEP_PX = 1.5  # the features are linear in a displacement only up to about this length

_PIXEL_CENTRES_PX = np.arange(PATCH_PX) - (PATCH_PX - 1) / 2


def _build_gaussian_filter(centres_px: np.ndarray, sigma_px: float) -> np.ndarray:
    """Returns [centre, pixel] normalised Gaussian weights along one side of a patch."""
    weights = np.exp(-((centres_px[:, None] - _PIXEL_CENTRES_PX) ** 2) / (2 * sigma_px**2))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


_CONTRAST_FILTER = _build_gaussian_filter(_PIXEL_CENTRES_PX, 2.0)
_POOLING_FILTER = _build_gaussian_filter(CELL_CENTRES_PX, PATCH_PX / CELL_COUNT / 2)
_POOLING_TAP_COUNT = 7  # the other weights of a cell sum to less than 1e-5


def _blur_patch(patch: jax.Array) -> jax.Array:
    """Returns a [pixel, pixel] patch filtered by `_CONTRAST_FILTER` along both axes."""
    filtered_rows = jnp.matmul(patch, _CONTRAST_FILTER.T, precision=HIGHEST)
    return jnp.matmul(_CONTRAST_FILTER, filtered_rows, precision=HIGHEST)


def _pool_patches(patches: jax.Array) -> jax.Array:
    """Returns [direction, cell, cell] values, given [direction, pixel, pixel] patches."""
    # The filter is banded, so summing its taps is faster than a matmul and its two transposes.
    tap_indices = np.argsort(-_POOLING_FILTER, axis=1)[:, :_POOLING_TAP_COUNT]
    tap_weights = np.take_along_axis(_POOLING_FILTER, tap_indices, axis=1)
    pooled_rows = sum(
        windows.gather_in_bounds(patches, np.s_[:, indices]) * weights[None, :, None]
        for indices, weights in zip(tap_indices.T, tap_weights.T, strict=True)
    )
    # On the CPU, the matmul is twice as fast if its columns fill whole vector registers.
    padded_filter = np.pad(_POOLING_FILTER.T, [(0, 0), (0, -CELL_COUNT % 16)])
    return jnp.matmul(pooled_rows, padded_filter, precision=HIGHEST)[..., :CELL_COUNT]


def compute_edge_features(
    image: jax.Array, is_normals: jax.Array, centre_px: jax.Array, orientation: jax.Array
) -> jax.Array:
    """Measures a patch's edge strength in each direction, invariant to polarity and colour.

    Args:
        image: [size, size, 3].
        is_normals: Whether `image` is a normal map.
        centre_px: [2], the patch's centre.
        orientation: [2], the image displacement of one pixel along the patch's x axis.

    Returns:
        [direction, cell, cell] features. A template stores them flattened.
    """
    rotation = windows.build_rotation_matrix(orientation[0], orientation[1])
    grid_px = windows.build_sampling_grid(PATCH_PX + 2, rotation, centre_px)
    patch = windows.standardise_window(windows.sample_bilinear(image, grid_px), is_normals)
    # Sobel gradients, and their structure tensor summed over the channels.
    x_differences = patch[:, :, 2:] - patch[:, :, :-2]
    y_differences = patch[:, 2:] - patch[:, :-2]
    dx = x_differences[:, :-2] + 2 * x_differences[:, 1:-1] + x_differences[:, 2:]
    dy = y_differences[:, :, :-2] + 2 * y_differences[:, :, 1:-1] + y_differences[:, :, 2:]
    xx, yy, xy = (product[0] + product[1] + product[2] for product in (dx * dx, dy * dy, dx * dy))
    # Normalise the local contrast, which varies between parts.
    magnitude = jnp.sqrt(xx + yy)
    contrast = _blur_patch(magnitude) + 0.3 * magnitude.mean() + 1e-6
    half_trace = (xx + yy) / 2
    energies = (xx, half_trace + xy, yy, half_trace - xy)
    # Stacking comes last, since XLA would otherwise repeat the division for every pooling tap.
    edges = windows.stack_arrays(*(jnp.sqrt(jnp.maximum(e, 0)) / contrast for e in energies))
    pooled = _pool_patches(edges)
    # The isotropic component is mostly noise and texture.
    isotropic = (pooled[0] + pooled[1] + pooled[2] + pooled[3]) / DIRECTION_COUNT
    return pooled - 0.7 * isotropic[None]


def estimate_orientation(shape: jax.Array, points_px: jax.Array) -> jax.Array:
    """Returns (cos, sin) of the rotation from a centred [keypoint, 2] `shape` to `points_px`.

    An object too small to define a rotation has a `shape` of zeros, which gives (1, 0).
    """
    centred_px = points_px - points_px.mean(axis=0, keepdims=True)
    cos = (shape * centred_px).sum() + 1e-6
    sin = (shape[:, 0] * centred_px[:, 1] - shape[:, 1] * centred_px[:, 0]).sum()
    return windows.stack_arrays(cos, sin) / jnp.sqrt(cos**2 + sin**2)


def _sum_features(values: jax.Array) -> jax.Array:
    """Returns the [keypoint] sums of [keypoint, direction, cell, cell] values."""
    return values.sum(axis=(1, 2, 3))


def _compute_weighted_correlation(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the [keypoint] correlation of two sets of features; `weights` sum to 1."""
    x = x - _sum_features(weights * x).reshape(-1, 1, 1, 1)
    y = y - _sum_features(weights * y).reshape(-1, 1, 1, 1)
    xy, xx, yy = (_sum_features(weights * product) for product in (x * y, x * x, y * y))
    return xy / jnp.sqrt(xx * yy + 1e-20)


def _refine_image_keypoints(
    step_count: int, params: Params, image: jax.Array, is_normals: jax.Array, points_px: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns one image's refined [keypoint, 2] points and its template score."""

    def select_kind(array: jax.Array) -> jax.Array:
        # Flattening the features instead would stop XLA from vectorising their last operations.
        array = array.reshape(2, -1, DIRECTION_COUNT, CELL_COUNT, CELL_COUNT)
        return jnp.where(is_normals, array[1], array[0])

    mean = select_kind(params["mean"])
    window = select_kind(params["window"])
    xy_weights = [select_kind(params["weights"][..., axis]) for axis in range(2)]
    compute_anchor_features = jax.vmap(compute_edge_features, (None, None, 0, None))
    anchors_px = jnp.matmul(params["anchors_from_points"], points_px, precision=HIGHEST)
    for _ in range(step_count):
        orientation = estimate_orientation(params["shape"], anchors_px)
        features = compute_anchor_features(image, is_normals, anchors_px, orientation)
        # On the CPU, two reductions are several times faster than a matmul with two columns.
        xy_steps_px = (_sum_features((features - mean) * weights) for weights in xy_weights)
        step_px = windows.stack_arrays(*xy_steps_px).T
        step_px /= jnp.maximum(jnp.sqrt((step_px**2).sum(axis=1, keepdims=True)) / MAX_STEP_PX, 1)
        patch_from_image = windows.build_rotation_matrix(orientation[0], -orientation[1])
        anchors_px += jnp.matmul(step_px, patch_from_image, precision=HIGHEST)
    template_score = _compute_weighted_correlation(window, features, mean).min()
    return jnp.matmul(params["points_from_anchors"], anchors_px, precision=HIGHEST), template_score


@functools.partial(jax.jit, static_argnums=0)
def refine_keypoints(
    step_count: int, params: Params, images: jax.Array, is_normals: jax.Array, points_px: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Applies `step_count` regression steps to the points of [batch, size, size, 3] images.

    Returns:
        The refined [batch, keypoint, 2] points in pixels, and the [batch] template scores: each
        image's minimum correlation with a template.
    """
    refine_image = functools.partial(_refine_image_keypoints, step_count)
    is_normals = jnp.broadcast_to(is_normals, len(images))
    return jax.vmap(refine_image, (None, 0, 0, 0))(params, images, is_normals, points_px)
