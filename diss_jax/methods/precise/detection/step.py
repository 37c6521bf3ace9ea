"""The detector's loss and training step. A batch holds the fields of `tiles.build_sampler`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from diss_jax.methods.precise import voting_step
from diss_jax.methods.precise.detection.augmentation import Window, augment_tile
from diss_jax.models import Params
from diss_jax.models.precise.detector import CellOutput, DetectorNetwork
from metrology_core.training.batches import Batch
from metrology_core.training.stages import Metrics, TrainState

MOSAIC_WINDOW_COUNT = 4
_SIGMA_FRACTION = 0.09  # of an object's size
_MIN_SIGMA_CELLS = 0.65
_IGNORED_RADIUS = 0.4  # as a fraction of an ignored object's size
_FOCAL_EXPONENT = 1
_CLASS_WEIGHT = 3.0
_REGRESSION_WEIGHT = 0.5


class _Targets(NamedTuple):
    """Each cell's training targets: those of the object whose Gaussian is highest there."""

    heatmap: jax.Array  # [cell]
    heatmap_weights: jax.Array  # [cell]
    object_weights: jax.Array  # [cell]; they sum to about 1 over each object
    offsets_px: jax.Array  # [2, cell]
    sizes_px: jax.Array  # [cell]
    class_indices: jax.Array  # [cell]
    point_offsets: jax.Array  # [keypoint, 2, cell]; NaN where unknown


def _build_targets(
    stride_px: int, cell_centres_px: np.ndarray, window: Window, class_indices: jax.Array
) -> _Targets:
    """Returns one window's targets. An object with a negative class index is ignored."""
    offsets_px = window.centres_px[:, :, None] - cell_centres_px[None]
    squared_distances = offsets_px[:, 0] ** 2 + offsets_px[:, 1] ** 2  # [object, cell]
    sigmas_px = jnp.hypot(_SIGMA_FRACTION * window.sizes_px, _MIN_SIGMA_CELLS * stride_px)
    # The nearest cell's target is 1 wherever in it the centre lies.
    peak_distances = jnp.minimum(squared_distances.min(axis=1, keepdims=True), stride_px**2 / 2)
    exponents = (squared_distances - peak_distances) / (2 * sigmas_px[:, None] ** 2)
    is_target = (window.sizes_px > 0) & (class_indices >= 0)
    exponents = jnp.where(is_target[:, None], exponents, 1e6)
    nearest = exponents.argmin(axis=0)
    heatmap = jnp.exp(-exponents.min(axis=0))

    ignored_radii_px = _IGNORED_RADIUS * window.sizes_px * (class_indices < 0)
    is_ignored = (squared_distances < ignored_radii_px[:, None] ** 2).any(axis=0) & (heatmap < 0.1)
    sigmas_cells = sigmas_px[nearest] / stride_px
    # A large object has more cells, and would otherwise outweigh the small ones.
    heatmap_weights = jnp.where(heatmap > 0.02, jnp.minimum(1 / sigmas_cells, 1), 1)
    sizes_px = jnp.maximum(window.sizes_px, 1e-3)
    point_offsets = (window.points_px - window.centres_px[:, None]) / sizes_px[:, None, None]
    return _Targets(
        heatmap=heatmap,
        heatmap_weights=heatmap_weights * (window.is_in_image & ~is_ignored),
        object_weights=window.is_in_image * heatmap / (2 * jnp.pi * sigmas_cells**2),
        offsets_px=window.centres_px[nearest].T - cell_centres_px,
        sizes_px=sizes_px[nearest],
        class_indices=class_indices[nearest],
        point_offsets=point_offsets[nearest].transpose(1, 2, 0),
    )


def _compute_smooth_norm(vectors: jax.Array) -> jax.Array:
    """Returns the norm of [..., 2, cell] vectors, smoothed to be differentiable at zero."""
    return jnp.sqrt(vectors[..., 0, :] ** 2 + vectors[..., 1, :] ** 2 + 1e-4)


def _compute_losses(output: CellOutput, targets: _Targets) -> dict[str, jax.Array]:
    """Returns the scalar losses of a batch, per window."""
    # Quality focal loss: the many easy background cells contribute almost nothing.
    difficulty = jnp.abs(jax.nn.sigmoid(output.heatmap_logits) - targets.heatmap)
    cross_entropy = optax.sigmoid_binary_cross_entropy(output.heatmap_logits, targets.heatmap)
    heatmap_loss = targets.heatmap_weights * difficulty**_FOCAL_EXPONENT * cross_entropy

    class_range = jnp.arange(output.class_logits.shape[1])[None, :, None]
    log_probabilities = jax.nn.log_softmax(output.class_logits, axis=1)
    class_loss = -log_probabilities.sum(axis=1, where=class_range == targets.class_indices[:, None])

    centre_errors = (output.offsets_px - targets.offsets_px) / targets.sizes_px[:, None]
    size_errors = jnp.abs(output.log_sizes_px - jnp.log(targets.sizes_px))
    is_labelled = ~jnp.isnan(targets.point_offsets[:, :, 0])
    point_errors = _compute_smooth_norm(
        output.point_offsets - jnp.nan_to_num(targets.point_offsets)
    )
    point_errors = point_errors.sum(1, where=is_labelled) / jnp.maximum(is_labelled.sum(1), 1)
    regression_loss = 4 * _compute_smooth_norm(centre_errors) + 2 * size_errors + 4 * point_errors
    losses = {
        "heatmap_loss": heatmap_loss,
        "class_loss": _CLASS_WEIGHT * targets.object_weights * class_loss,
        "regression_loss": _REGRESSION_WEIGHT * targets.object_weights * regression_loss,
    }
    return {name: loss.sum(axis=1).mean() for name, loss in losses.items()}


def _compute_mosaic_outputs(
    network: DetectorNetwork, params: Params, pixels: jax.Array
) -> CellOutput:
    """Returns the outputs for [batch, 3, size, size] windows, which run as 2 x 2 mosaics.

    In a single small window, the coarse layers would see mostly padding, unlike in a whole frame.
    """
    batch_size, _, size_px, _ = pixels.shape
    # Without the barrier, XLA fuses the augmentation into the stem's padding, and runs it slowly.
    pixels = jax.lax.optimization_barrier(pixels).transpose(0, 2, 3, 1)
    mosaics = pixels.reshape(-1, 2, 2, size_px, 3 * size_px).transpose(0, 1, 3, 2, 4)
    raw_outputs = network.compute_raw_outputs(
        params, mosaics.reshape(-1, 2 * size_px, 2 * size_px, 3)
    )
    side_cells = size_px // network.stride_px
    raw_outputs = raw_outputs.reshape(len(mosaics), 2, side_cells, 2, side_cells, -1)
    raw_outputs = raw_outputs.transpose(0, 1, 3, 5, 2, 4).reshape(batch_size, -1, side_cells**2)
    return network.unpack_outputs(raw_outputs)


def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """Returns the state after one update on an augmented `batch`, and the losses before it."""
    config = state.step_config
    network = config.network
    side_cells = config.augmentation.window_px // network.stride_px
    cell_centres_px = network.get_cell_centres_px(side_cells, side_cells)
    keys = jax.random.split(jax.random.fold_in(state.key, state.step), len(batch["images"]))
    augment_batch = jax.vmap(functools.partial(augment_tile, config.augmentation, cell_centres_px))
    windows = augment_batch(keys, dict(batch))
    build_targets = jax.vmap(functools.partial(_build_targets, network.stride_px, cell_centres_px))
    targets = build_targets(windows, batch["class_indices"])

    def compute_losses(params: Params) -> Metrics:
        return _compute_losses(_compute_mosaic_outputs(network, params, windows.pixels), targets)

    return voting_step.minimise_losses(state, compute_losses)
