"""A fully convolutional detector of all objects in an image, and its decoder.

As in CenterNet, each output cell has a heatmap logit for an object's centre, and estimates of that
object's centre, size, class and keypoints.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.geometry import Affine
from diss_jax.models import Params, apply_module
from diss_jax.models.precise import windows
from diss_jax.models.precise.voting import apply_conv_layer

MAX_CANDIDATES = 1024  # heatmap peaks per image
_BACKGROUND_LOGIT = -4.0  # nearly every cell is background, so the logits start there
_TYPICAL_SIZE_CELLS = 8.0
_OFFSET_UNIT_CELLS = 2.0
_STEM_DC_GAIN = 0.25
# Two adjacent cells see one object if their estimates of its centre are within either radius.
_PEAK_RADIUS_CELLS = 1.0
_PEAK_RADIUS_FRACTION = 0.25  # of its size
_DUPLICATE_DISTANCE = 0.25  # as a fraction of the size
_CLASS_EXPONENT = 0.3  # damps the class probabilities, which are overconfident
_MIN_SIZE_MULTIPLE_PX = 64  # images of similar sizes share one compiled program
_KERNEL_INIT = nn.initializers.he_normal()


class CellOutput(NamedTuple):
    """The detector's estimates, with cells in the last axis. Lengths are in input pixels."""

    heatmap_logits: jax.Array  # [..., cell]
    offsets_px: jax.Array  # [..., 2, cell]: from the cell's centre to the object's
    log_sizes_px: jax.Array  # [..., cell]
    class_logits: jax.Array  # [..., class, cell]
    point_offsets: jax.Array  # [..., keypoint, 2, cell]: from the object's centre, in its sizes


class Detections(NamedTuple):
    """Candidate or labelled objects in image pixels. Arrays are NumPy's or JAX's."""

    scores: Any  # [candidate]
    class_indices: Any  # [candidate]
    centres_px: Any  # [candidate, 2]
    sizes_px: Any  # [candidate]
    points_px: Any  # [candidate, keypoint, 2]

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> "Detections":
        """Returns the candidates of all `parts`, as NumPy arrays."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def transform(self, affine: Affine) -> "Detections":
        """Returns the candidates in other pixel coordinates."""
        return self._replace(
            centres_px=affine(self.centres_px),
            sizes_px=self.sizes_px * np.abs(affine.scale).mean(),
            points_px=affine(self.points_px),
        )

    def select(self, indices: Any) -> "Detections":
        """Returns the candidates that an index array, a mask or a slice selects."""
        return Detections(*(array[indices] for array in self))


def find_duplicates(candidates: Detections) -> Any:
    """Returns the mask of candidates that lie on one with a higher score. Traceable."""
    scores, class_indices, centres_px, sizes_px, _ = candidates
    xp = scores.__array_namespace__()
    dx, dy = (centres_px[:, None, axis] - centres_px[None, :, axis] for axis in range(2))
    # A second peak on an elongated object has its class, but underestimates its size.
    squared_sizes = xp.where(
        class_indices[:, None] == class_indices[None],
        sizes_px[:, None] * sizes_px[None],
        xp.minimum(sizes_px[:, None], sizes_px[None]) ** 2,
    )
    is_close = dx**2 + dy**2 < _DUPLICATE_DISTANCE**2 * squared_sizes
    is_earlier = np.tri(len(scores), k=-1, dtype=bool)
    is_better = (scores[None] > scores[:, None]) | ((scores[None] == scores[:, None]) & is_earlier)
    return xp.where(is_close & is_better, 1, 0).sum(axis=1) > 0


def standardise_pixels(pixels: jax.Array, is_normals: jax.Array | bool) -> jax.Array:
    """Returns the network's input, given float32 pixels in the 16-bit range.

    The logarithm turns a photo's exposure and white balance into offsets, which the stem damps.
    """
    values = pixels / 65535
    return jnp.where(is_normals, 5 * values - 2.5, 2.4 * jnp.log(values + 0.1) + 1.8)


def _merge_cells(features: jax.Array, width: int) -> jax.Array:
    """Halves the resolution by a dense layer on 2 x 2 cells, whose gradient is fast on a CPU."""
    batch_size, row_count, column_count, _ = features.shape
    shape = (batch_size, row_count // 2, column_count // 2, -1)
    merged = jnp.concatenate([features[:, row::2].reshape(shape) for row in range(2)], axis=-1)
    dense = nn.Dense(width, dtype=features.dtype, kernel_init=_KERNEL_INIT)
    return nn.leaky_relu(dense(merged), 0.1)


class _Stem(nn.Module):
    """A strided convolution, twice as wide as its stride, that damps each channel's local mean."""

    width: int
    stride_px: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        stride_px = self.stride_px
        kernel = self.param("kernel", _KERNEL_INIT, (2 * stride_px, 2 * stride_px, 3, self.width))
        kernel -= (1 - _STEM_DC_GAIN) * kernel.mean(axis=(0, 1), keepdims=True)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        margins = (stride_px // 2, stride_px - stride_px // 2)
        padded = jnp.pad(images, [(0, 0), margins, margins, (0, 0)])
        # Adjacent columns become channels, since kernels with 3 channels are slow.
        outputs = jax.lax.conv_general_dilated(
            padded.reshape(*padded.shape[:2], -1, 3 * stride_px),
            kernel.reshape(2 * stride_px, 2, 3 * stride_px, -1).astype(images.dtype),
            (stride_px, 1),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return nn.leaky_relu(outputs + bias.reshape(1, 1, 1, -1).astype(images.dtype), 0.1)


class _Encoder(nn.Module):
    """Computes one feature map for each of `widths`, each at half the last one's resolution."""

    widths: tuple[int, ...]
    stride_px: int

    @nn.compact
    def __call__(self, images: jax.Array) -> list[jax.Array]:
        features = _Stem(self.widths[0], self.stride_px, name="stem")(images)
        feature_maps = []
        for index, width in enumerate(self.widths):
            if index:
                features = _merge_cells(features, width)
            features += apply_conv_layer(features, width) / 2
            feature_maps.append(features)
        return feature_maps


class _Decoder(nn.Module):
    """Merges the feature maps from coarse to fine, and computes each cell's raw outputs."""

    output_count: int

    @nn.compact
    def __call__(self, feature_maps: list[jax.Array]) -> jax.Array:
        *finer_maps, features = feature_maps
        for fine in reversed(finer_maps):
            subpixels = nn.Dense(4 * fine.shape[-1], dtype=fine.dtype)(features)
            subpixels = subpixels.reshape(*features.shape[:3], 2, -1).transpose(0, 1, 3, 2, 4)
            features = fine + subpixels.reshape(fine.shape)
            features += apply_conv_layer(features, fine.shape[-1])
        head = nn.Dense(self.output_count, kernel_init=nn.initializers.zeros, name="head")
        return head(features)


def _find_peaks(heatmap: jax.Array, x: jax.Array, y: jax.Array, radii: jax.Array) -> jax.Array:
    """Returns the mask of [row, column] cells that no higher neighbour shares a centre with.

    Unlike a 3 x 3 maximum, this keeps two small objects in adjacent cells, whose estimates (`x`,
    `y`) of the centre are over `radii` apart.
    """
    row_count, column_count = heatmap.shape
    padded = [jnp.pad(array, 1) for array in (heatmap, x, y)]
    is_peak = heatmap > 0
    for row, column in itertools.product(range(3), repeat=2):
        if (row, column) != (1, 1):
            window = np.s_[row : row + row_count, column : column + column_count]
            other_heatmap, other_x, other_y = (array[window] for array in padded)
            is_distant = (other_x - x) ** 2 + (other_y - y) ** 2 > radii**2
            is_peak &= (heatmap >= other_heatmap) | is_distant
    return is_peak


def _add_second_classes(detections: Detections, class_logits: jax.Array) -> Detections:
    """Returns each candidate with its most probable class, then each with its second."""
    probabilities, class_indices = jax.lax.top_k(jax.nn.softmax(class_logits), 2)
    doubled = Detections(*(jnp.concatenate([array, array]) for array in detections))
    return doubled._replace(
        scores=doubled.scores * probabilities.T.reshape(-1) ** _CLASS_EXPONENT,
        class_indices=class_indices.T.reshape(-1),
    )


@dataclasses.dataclass(frozen=True)
class DetectorNetwork:
    """A U-Net on one level of the image pyramid. Its parameters are `encoder` and `decoder`.

    Attributes:
        level: The pyramid level of the input.
        stride_px: The side of an output cell, in input pixels.
        widths: The channel count at each resolution.
        class_count: The number of object classes.
        keypoint_count: The number of distinct keypoints of all classes.
        dtype: The type of the arithmetic before the head.
    """

    level: int
    stride_px: int
    widths: tuple[int, ...]
    class_count: int
    keypoint_count: int
    dtype: str = "float32"

    @property
    def max_stride_px(self) -> int:
        """The coarsest feature map's stride in input pixels, which must divide the input size."""
        return self.stride_px * 2 ** (len(self.widths) - 1)

    @property
    def size_multiple_px(self) -> int:
        """The multiple to which an image's width and height are padded."""
        return max(self.max_stride_px * 2**self.level, _MIN_SIZE_MULTIPLE_PX)

    @property
    def _encoder(self) -> _Encoder:
        return _Encoder(self.widths, self.stride_px)

    @property
    def _decoder(self) -> _Decoder:
        return _Decoder(4 + self.class_count + 2 * self.keypoint_count)

    @functools.partial(jax.jit, static_argnums=0)
    def init_params(self, key: jax.Array) -> Params:
        """Returns random parameters."""
        encoder_key, decoder_key = jax.random.split(key)
        inputs = jnp.zeros((1, self.max_stride_px, self.max_stride_px, 3))
        features, encoder = self._encoder.init_with_output(encoder_key, inputs)
        decoder = self._decoder.init(decoder_key, features)
        return {"encoder": encoder["params"], "decoder": decoder["params"]}

    def compute_raw_outputs(self, params: Params, inputs: jax.Array) -> jax.Array:
        """Maps standardised [batch, height, width, 3] inputs to [batch, row, column, output]."""
        features = apply_module(self._encoder, params["encoder"], inputs.astype(self.dtype))
        return apply_module(self._decoder, params["decoder"], features)

    def unpack_outputs(self, raw_outputs: jax.Array) -> CellOutput:
        """Returns the estimates in [..., output, cell] raw outputs."""
        *batch_shape, _, cell_count = raw_outputs.shape
        points_start = 4 + self.class_count
        point_offsets = raw_outputs[..., points_start:, :].reshape(*batch_shape, -1, 2, cell_count)
        return CellOutput(
            heatmap_logits=raw_outputs[..., 0, :] + _BACKGROUND_LOGIT,
            offsets_px=raw_outputs[..., 1:3, :] * (_OFFSET_UNIT_CELLS * self.stride_px),
            log_sizes_px=raw_outputs[..., 3, :] + np.log(_TYPICAL_SIZE_CELLS * self.stride_px),
            class_logits=raw_outputs[..., 4:points_start, :],
            point_offsets=point_offsets,
        )

    def get_cell_centres_px(self, row_count: int, column_count: int) -> np.ndarray:
        """Returns the [2, cell] centres (x, y) of a grid of cells, in input pixels."""
        indices = np.indices((row_count, column_count), np.float32)[::-1].reshape(2, -1)
        return self.stride_px * indices + (self.stride_px - 1) / 2

    def detect_candidates(
        self,
        params: Params,
        pixels: jax.Array,
        is_normals: bool,
        image_size: jax.Array,
        max_count: int = MAX_CANDIDATES,
        lists_second_classes: bool = False,
    ) -> tuple[Detections, jax.Array]:
        """Returns up to `max_count` heatmap peaks, by descending score, and the next peak's score.

        Args:
            params: The parameters.
            pixels: The [height, width, 3] pyramid level, as float32 in the 16-bit range.
            is_normals: Whether the image is a normal map.
            image_size: The [2] width and height of level 0 without its padding.
            max_count: The maximum number of candidates.
            lists_second_classes: Whether a peak is also listed with its second most probable
                class, so that the refiners can decide between the two.
        """
        # Whole rows vectorise, unless XLA fuses them into the stem's padding.
        rows = standardise_pixels(pixels.reshape(len(pixels), -1), is_normals)
        inputs = jax.lax.optimization_barrier(rows).reshape(pixels.shape)
        raw_outputs = self.compute_raw_outputs(params, inputs[None])[0]
        row_count, column_count, _ = raw_outputs.shape
        pixel_pitch = 2**self.level
        cell_px = self.stride_px * pixel_pitch
        is_in_image = (cell_px * jnp.arange(row_count) < image_size[1])[:, None] & (
            cell_px * jnp.arange(column_count) < image_size[0]
        )[None]
        output = self.unpack_outputs(raw_outputs.reshape(row_count * column_count, -1).T)
        shape = (row_count, column_count)
        heatmap = jnp.where(is_in_image, nn.sigmoid(output.heatmap_logits).reshape(shape), 0)
        level_px = self.get_cell_centres_px(*shape) + output.offsets_px
        sizes_px = jnp.exp(output.log_sizes_px)
        radii_px = jnp.maximum(
            _PEAK_RADIUS_FRACTION * sizes_px, _PEAK_RADIUS_CELLS * self.stride_px
        )
        maps = (array.reshape(shape) for array in (level_px[0], level_px[1], radii_px))
        peak_scores = jnp.where(_find_peaks(heatmap, *maps), heatmap, 0).reshape(-1)
        count = min(max_count + 1, len(peak_scores))
        scores, indices = jax.lax.top_k(peak_scores, count)

        def gather_peaks(array: jax.Array) -> jax.Array:
            return windows.gather_in_bounds(jnp.moveaxis(array, -1, 0), indices)

        centres_px = pixel_pitch * (gather_peaks(level_px) + 0.5) - 0.5
        sizes_px = pixel_pitch * gather_peaks(sizes_px)
        class_logits = gather_peaks(output.class_logits)
        point_offsets_px = gather_peaks(output.point_offsets) * sizes_px[:, None, None]
        points_px = centres_px[:, None] + point_offsets_px
        detections = Detections(
            scores, class_logits.argmax(axis=1), centres_px, sizes_px, points_px
        )
        if lists_second_classes and self.class_count > 1:
            detections = _add_second_classes(detections, class_logits)
            _, indices = jax.lax.top_k(detections.scores, count)
            detections = Detections(
                *(windows.gather_in_bounds(array, indices) for array in detections)
            )
        return detections.select(slice(-1)), detections.scores[-1]
