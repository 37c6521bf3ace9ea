"""The precise method's network: detect the object, vote on shifted windows, refine by templates."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.models import KeypointOutput, Params, apply_module
from diss_jax.models.precise import priors, templates, voting, windows
from diss_jax.models.precise.windows import HIGHEST

# The window shifts of test-time augmentation (TTA). Each has a different phase on the grids of
# strides 4 and 8, so that the periodic errors of those grids average out.
TTA_SHIFTS_PX = np.array([(0, 0), (-3, 2), (2, 3), (-1, -3), (3, -2), (1, 1), (-2, -1), (4, 4)])


@dataclasses.dataclass(frozen=True)
class PreciseNetwork:
    """A fully convolutional network that votes for anchors, with optional template refinement.

    Its parameters are `encoder`, `decoder` and `points_from_anchors`. For a rigid object they also
    include `templates`, and `template_share`, their estimate's [kind, keypoint] weight.

    Attributes:
        input_px: The side length of the input.
        window_px: The side length of the windows for training and test-time augmentation.
        widths: The encoder's channel counts at strides 4 and 8.
        depth: The number of residual layers at stride 8.
        keypoint_count: The number of keypoints.
        tta_shift_count: How many of `TTA_SHIFTS_PX` to average over; 0 uses the detection alone.
        template_steps: The number of refinement steps.
        dtype: The type of the arithmetic before the head.
        is_centred: Whether a detector has centred each input on its object. Only the central
            window is then searched, and other objects in it are ignored.
    """

    can_detect: ClassVar[bool] = True

    input_px: int
    window_px: int
    widths: tuple[int, ...]
    depth: int
    keypoint_count: int
    tta_shift_count: int
    template_steps: int
    dtype: str = "float32"
    is_centred: bool = False

    @property
    def encoder(self) -> voting.Encoder:
        return voting.Encoder(self.widths, self.depth)

    @property
    def decoder(self) -> voting.Decoder:
        return voting.Decoder(self.keypoint_count)

    @functools.partial(jax.jit, static_argnums=0)
    def init_params(self, key: jax.Array) -> Params:
        """Returns random `encoder` and `decoder` parameters, which gradient descent trains."""
        encoder_key, decoder_key = jax.random.split(key)
        features, encoder = self.encoder.init_with_output(encoder_key, jnp.zeros((1, 8, 8, 3)))
        decoder = self.decoder.init(decoder_key, features)
        return {"encoder": encoder["params"], "decoder": decoder["params"]}

    def compute_votes(self, params: Params, inputs: jax.Array) -> jax.Array:
        """Maps standardised [batch, 3, size, size] inputs to [batch, keypoint, 3, cell] votes."""
        images = inputs.transpose(0, 2, 3, 1).astype(self.dtype)
        features = apply_module(self.encoder, params["encoder"], images)
        return apply_module(self.decoder, params["decoder"], features)

    @functools.partial(jax.jit, static_argnums=0)
    def detect_anchors(
        self, params: Params, images: jax.Array, is_normals: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns `voting.decode_votes` for one pass over [batch, input_px, input_px, 3] images."""
        inputs = images.astype(jnp.float32).transpose(0, 3, 1, 2)
        inputs = jax.vmap(windows.standardise_window)(
            inputs, jnp.broadcast_to(is_normals, len(images))
        )
        return voting.decode_votes(self.compute_votes(params, inputs))

    def _detect_central_anchors(
        self, params: Params, images: jax.Array, is_normals: jax.Array, prior_px: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Like `detect_anchors`, for the object at `prior_px` in each input's central window."""
        start = (self.input_px - self.window_px) // 2
        inputs = images[:, start : start + self.window_px, start : start + self.window_px]
        inputs = inputs.astype(jnp.float32).transpose(0, 3, 1, 2)
        votes = self.compute_votes(params, jax.vmap(windows.standardise_window)(inputs, is_normals))
        tolerance = priors.CENTRE_TOLERANCE if prior_px is None else priors.DETECTED_TOLERANCE
        if prior_px is None:
            prior_px = jnp.full((len(images), self.keypoint_count, 2), (self.input_px - 1) / 2)
        selected_votes = priors.suppress_other_peaks(votes, prior_px - start, tolerance)
        anchors_px, confidence, _ = voting.decode_votes(selected_votes)
        return anchors_px + start, confidence, voting.decode_votes(votes)[2]

    def _predict_shifted_windows(
        self,
        params: Params,
        images: jax.Array,
        is_normals: jax.Array,
        anchors_px: jax.Array,
        confidence: jax.Array,
    ) -> jax.Array:
        """Returns [batch, shift, keypoint, 2] anchors from windows around the detected anchors."""
        # An absent keypoint is detected at an arbitrary position, and must not move the window.
        is_confident = (confidence >= confidence.max(axis=1, keepdims=True) / 2)[..., None]
        min_px = jnp.where(is_confident, anchors_px, 1e6).min(axis=1)
        max_px = jnp.where(is_confident, anchors_px, -1e6).max(axis=1)
        box_centre_px = jnp.floor((min_px + max_px) / 2) + 0.5
        shifts_px = TTA_SHIFTS_PX[None, : self.tta_shift_count].astype(np.float32)
        centres_px = box_centre_px[:, None] + shifts_px
        corners_px = centres_px - (self.window_px - 1) / 2

        def extract_window(
            image: jax.Array, is_normals: jax.Array, corner_px: jax.Array
        ) -> jax.Array:
            window = windows.crop_window(image, corner_px, self.window_px)
            return windows.standardise_window(window, is_normals)

        inputs = jax.vmap(jax.vmap(extract_window, (None, None, 0)))(images, is_normals, corners_px)
        votes = self.compute_votes(params, inputs.reshape(-1, *inputs.shape[2:]))
        if self.is_centred:
            prior_px = anchors_px[:, None] - corners_px[:, :, None]
            votes = priors.suppress_other_peaks(votes, prior_px.reshape(len(votes), -1, 2))
        estimates_px, _, _ = voting.decode_votes(votes)
        estimates_px = estimates_px.reshape(len(images), self.tta_shift_count, -1, 2)
        estimates_px += corners_px[:, :, None]
        offsets_px = anchors_px[:, None] - centres_px[:, :, None]
        is_inside = jnp.abs(offsets_px).max(axis=-1, keepdims=True) < self.window_px / 2 - 4
        return jnp.where(is_inside, estimates_px, anchors_px[:, None])

    @functools.partial(jax.jit, static_argnums=0)
    def predict_keypoints(
        self,
        params: Params,
        images: jax.Array,
        is_normals: jax.Array,
        prior_px: jax.Array | None = None,
    ) -> KeypointOutput:
        """Returns the keypoints of [batch, input_px, input_px, 3] images.

        `is_normals` is a scalar, or has shape [batch]. If `is_centred`, `prior_px` may hold the
        detector's [batch, keypoint, 2] estimates.
        """
        is_normals = jnp.broadcast_to(is_normals, len(images))
        anchors_px, confidence, second_peak_score = (
            self._detect_central_anchors(params, images, is_normals, prior_px)
            if self.is_centred
            else self.detect_anchors(params, images, is_normals)
        )
        estimates_px = anchors_px[:, None]  # [batch, shift, keypoint, 2]
        if self.tta_shift_count:
            estimates_px = self._predict_shifted_windows(
                params, images, is_normals, anchors_px, confidence
            )
        estimates_px = jnp.einsum(
            "jk,bskc->bsjc", params["points_from_anchors"], estimates_px, precision=HIGHEST
        )
        points_px = estimates_px.mean(axis=1)
        mean_square = ((estimates_px - points_px[:, None]) ** 2).mean(axis=(1, 3))
        variance = mean_square / max(self.tta_shift_count - 1, 1)
        template_score = jnp.ones(len(images))
        if "templates" in params:
            refined_px, template_score = templates.refine_keypoints(
                self.template_steps, params["templates"], images, is_normals, points_px
            )
            weights = params["template_share"].reshape(2, 1, -1)  # older models have one a kind
            weights = jnp.where(is_normals[:, None], weights[1], weights[0])
            variance += ((refined_px - points_px) ** 2).mean(axis=-1) / 4
            points_px += weights[..., None] * (refined_px - points_px)
        return KeypointOutput(
            points_px, jnp.sqrt(variance), confidence, second_peak_score, template_score
        )
