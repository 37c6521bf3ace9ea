"""Section 2.3 and Figure 3 of the DISS paper: extractor E, sorter S, discriminator C, regressor R.

Flax names each layer's parameters by creation order, and stored models depend on those names.
"""

import dataclasses
import functools
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from diss_jax.models import KeypointOutput, Params, apply_module, exemplars
from diss_jax.models.convolution import convolve

_HE_NORMAL = nn.initializers.he_normal()


def standardise_images(examples: jax.Array) -> jax.Array:
    """Returns [batch, ..., height, width, channel] images in 16-bit counts as float32.

    Each image loses its channels' means, and each example is then scaled to unit mean square.
    """
    *batch_shape, height, width, channel_count = examples.shape
    # Loops over whole rows vectorise, unlike those over a short last axis. The barriers stop XLA
    # from restoring that axis.
    rows = examples.reshape(*batch_shape, height, width * channel_count)
    rows = jax.lax.optimization_barrier(rows).astype(jnp.float32)
    column_means = rows.mean(axis=-2).reshape(*batch_shape, 1, width, channel_count)
    row_means = jnp.tile(column_means.mean(axis=-2), width)
    rows -= jax.lax.optimization_barrier(row_means)
    mean_squares = jnp.mean(rows**2, axis=tuple(range(1, rows.ndim)), keepdims=True)
    return (rows * jax.lax.rsqrt(mean_squares + 1)).reshape(examples.shape)


class Extractor(nn.Module):
    """The feature extractor E: three 3 x 3 convolutions and a max-pool.

    Nothing is padded, so a tile gives the same kind of features as a whole image.
    """

    widths: tuple[int, ...]
    dtype: str = "float32"  # of the arithmetic; parameters and features are always float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """[batch, height, width, 3] -> [batch, about height / 16, about width / 16, feature]."""
        # The pooled features depend on only this much of the image.
        stride = 2 ** len(self.widths)
        used_height, used_width = (
            size - (size - stride + 1) % (2 * stride) for size in images.shape[1:3]
        )
        rows = images.reshape(*images.shape[:2], -1)[:, :used_height, : 3 * used_width]
        x = rows.reshape(len(images), used_height, used_width, 3)
        for width in self.widths:
            x = nn.Conv(
                width,
                (3, 3),
                strides=2,
                padding="VALID",
                dtype=self.dtype,
                kernel_init=_HE_NORMAL,
                conv_general_dilated=convolve,
            )(x)
            x = nn.leaky_relu(x, 0.1)
        # On the CPU, the gradient of this max-pool is four times faster than nn.max_pool's.
        row_count = x.shape[1] // 2
        column_count = x.shape[2] // 2
        blocks = x.reshape(x.shape[0], row_count, 2, column_count, 2, -1)
        return blocks.max((2, 4)).astype(jnp.float32)


class PermutationClassifier(nn.Module):
    """The sorter S: one dense layer. Its softmax is part of the loss."""

    permutation_count: int

    @nn.compact
    def __call__(self, representation: jax.Array) -> jax.Array:
        """[batch, feature] -> [batch, permutation] logits of p in equation 3."""
        return nn.Dense(self.permutation_count, kernel_init=nn.initializers.zeros)(representation)


class Discriminator(nn.Module):
    """The domain discriminator C, whose output q is the probability of a normal map."""

    width: int

    @nn.compact
    def __call__(self, representation: jax.Array) -> jax.Array:
        """[batch, feature] -> [batch] logits of q in equation 4."""
        output_layer = nn.Dense(1)  # created first, so checkpoints hold it as Dense_0
        hidden = nn.leaky_relu(nn.Dense(self.width)(representation), 0.2)
        return output_layer(hidden)[:, 0]


class Regressor(nn.Module):
    """The regressor R: three 3 x 3 convolutions and a dense layer."""

    widths: tuple[int, ...]
    keypoint_count: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """[batch, height, width, feature] -> [batch, keypoint, 2], in eighths of the image."""
        x = features
        for index, width in enumerate(self.widths):
            strides = 2 if index else 1
            x = nn.relu(nn.Conv(width, (3, 3), strides, padding=1, kernel_init=_HE_NORMAL)(x))
        # A few labels cannot undo a random initialisation, which would remain as prediction noise.
        output_layer = nn.Dense(
            2 * self.keypoint_count,
            kernel_init=nn.initializers.zeros,
            precision=jax.lax.Precision.HIGHEST,
            name="points",
        )
        return output_layer(x.reshape(len(x), -1)).reshape(len(x), self.keypoint_count, 2)


@dataclasses.dataclass(frozen=True)
class DissNetwork:
    """The keypoint network: E followed by R. Images are [batch, input_px, input_px, 3] uint16."""

    can_detect: ClassVar[bool] = False  # it cannot search a frame larger than its input

    input_px: int
    extractor_widths: tuple[int, ...]
    regressor_widths: tuple[int, ...]
    keypoint_count: int
    dtype: str = "float32"

    @property
    def extractor(self) -> Extractor:
        return Extractor(self.extractor_widths, self.dtype)

    @property
    def regressor(self) -> Regressor:
        return Regressor(self.regressor_widths, self.keypoint_count)

    @property
    def unit_px(self) -> float:
        """The length in input pixels of one unit of the regressor's output."""
        return self.input_px / 8

    @functools.partial(jax.jit, static_argnums=0)
    def init_params(self, key: jax.Array) -> Params:
        """Returns parameters that predict `start_px`, initially the centre, for every image."""
        extractor_key, regressor_key = jax.random.split(key)
        images = jnp.zeros((1, self.input_px, self.input_px, 3))
        features, extractor_variables = self.extractor.init_with_output(extractor_key, images)
        return {
            "extractor": extractor_variables["params"],
            "regressor": self.regressor.init(regressor_key, features)["params"],
            # Separate from the regressor's bias, so that weight decay pulls predictions to it.
            "start_px": jnp.full((self.keypoint_count, 2), (self.input_px - 1) / 2, jnp.float32),
        }

    @functools.partial(jax.jit, static_argnums=0)
    def extract_features(self, params: Params, images: jax.Array) -> jax.Array:
        """Equation 8: returns [batch, height, width, feature] features."""
        standardised = standardise_images(images)
        return apply_module(self.extractor, params["extractor"], standardised)

    @functools.partial(jax.jit, static_argnums=0)
    def regress_keypoints(self, params: Params, images: jax.Array) -> jax.Array:
        """Equation 9: returns [batch, keypoint, 2] points in input pixels."""
        features = self.extract_features(params, images)
        offsets = apply_module(self.regressor, params["regressor"], features)
        return params["start_px"][None] + self.unit_px * offsets

    @functools.partial(jax.jit, static_argnums=0)
    def predict_keypoints(
        self, params: Params, images: jax.Array, is_normals: jax.Array
    ) -> KeypointOutput:
        """Returns the points for either input kind. R estimates no scores.

        The confidence is 0 if no exemplar in `params["templates"]` matches, and otherwise 1.
        """
        points_px = self.regress_keypoints(params, images)
        zeros = jnp.zeros(points_px.shape[:2])
        confidence = zeros + 1
        if fit := params.get("templates"):
            scores = exemplars.correlate_exemplars(fit["patches"], images, points_px.mean(axis=1))
            confidence *= scores.max(axis=1, keepdims=True) >= fit["min_score"]
        return KeypointOutput(
            points_px,
            ensemble_sigma_px=zeros,
            confidence=confidence,
            second_peak_score=zeros,
            template_score=jnp.ones(len(images)),
        )
