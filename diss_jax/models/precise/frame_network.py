"""The network of a multi-object model: one detector pass, then each class's refinement on crops."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diss_jax.models import KeypointOutput, Params
from diss_jax.models.precise.detector import Detections, DetectorNetwork
from diss_jax.models.precise.network import PreciseNetwork
from diss_jax.models.precise.pyramid import Pyramid, build_levels

_MAX_SIZE_RATIO = 8  # to the reference size; the crop of a larger object is aliased


@dataclasses.dataclass(frozen=True)
class CropRule:
    """How the objects of one class are cropped for refinement.

    Attributes:
        keypoint_indices: The class's keypoints, among those of all classes.
        step_px: The distance between a crop's pixels, in image pixels.
        reference_size_px: If non-zero, `step_px` applies to an object of this size, and other
            objects are scaled to it.
    """

    keypoint_indices: tuple[int, ...]
    step_px: float
    reference_size_px: float = 0.0

    def compute_steps_px(self, sizes_px: Any) -> Any:
        """Returns the [...] sampling steps for objects of [...] `sizes_px`."""
        if not self.reference_size_px:
            return 0 * sizes_px + self.step_px
        return sizes_px * (self.step_px / self.reference_size_px)

    @property
    def level_range(self) -> range:
        """The pyramid levels that crops are sampled from."""
        level = max(math.floor(math.log2(self.step_px)), 0)
        if not self.reference_size_px:
            return range(level, level + 1)
        return range(max(math.floor(math.log2(self.step_px * _MAX_SIZE_RATIO)), 0) + 1)


class RefinedObjects(NamedTuple):
    """Refined candidates in image pixels. Rows of keypoints that a class lacks are arbitrary."""

    points_px: Any  # [candidate, keypoint, 2]
    ensemble_sigma_px: Any  # [candidate, keypoint], in crop pixels
    confidence: Any  # [candidate, keypoint]
    template_score: Any  # [candidate]


@dataclasses.dataclass(frozen=True)
class FrameNetwork:
    """Finds the keypoints of all objects in a frame.

    Its parameters are `detector`, and `refiners` with one entry for each class.
    """

    detector: DetectorNetwork
    refiners: tuple[PreciseNetwork, ...]
    crop_rules: tuple[CropRule, ...]

    def detect_candidates(
        self,
        params: Params,
        image: jax.Array,
        gain: int,
        image_size: jax.Array,
        is_normals: bool,
        count: int,
    ) -> tuple[Detections, jax.Array, Pyramid]:
        """Returns `DetectorNetwork.detect_candidates` of a padded image, and its pyramid.

        `gain` takes the image's whole-numbered values to the 16-bit range.
        """
        level_ranges = [rule.level_range for rule in self.crop_rules]
        start = min(levels.start for levels in level_ranges)
        stop = max(levels.stop for levels in level_ranges)
        levels = build_levels(image, max(stop - 1, self.detector.level))
        pixels = levels[self.detector.level].astype(jnp.float32) * gain
        detections, excess_score = self.detector.detect_candidates(
            params["detector"], pixels, is_normals, image_size, count, lists_second_classes=True
        )
        return detections, excess_score, Pyramid.from_levels(levels, range(start, stop), gain)

    def refine_candidates(
        self,
        class_index: int,
        params: Params,
        pyramid: Pyramid,
        is_normals: bool,
        candidates: Detections,
    ) -> RefinedObjects:
        """Refines all `candidates` as objects of one class."""
        network = self.refiners[class_index]
        rule = self.crop_rules[class_index]
        prior_px = candidates.points_px[:, np.array(rule.keypoint_indices)]
        centres_px = (prior_px.min(axis=1) + prior_px.max(axis=1)) / 2
        steps_px = rule.compute_steps_px(candidates.sizes_px)
        sample_crop = functools.partial(
            pyramid.sample_crop, side_px=network.input_px, level_range=rule.level_range
        )
        crops, origins_px = jax.vmap(sample_crop)(centres_px, steps_px)
        # Without the barrier, XLA repeats the sampling inside every gather from the crops.
        crops = jax.lax.optimization_barrier(crops)
        origins_px, steps_px = origins_px[:, None], steps_px[:, None, None]
        output: KeypointOutput = network.predict_keypoints(
            params["refiners"][class_index], crops, is_normals, (prior_px - origins_px) / steps_px
        )
        rows = np.zeros(self.detector.keypoint_count, np.int32)
        rows[list(rule.keypoint_indices)] = range(len(rule.keypoint_indices))
        return RefinedObjects(
            (origins_px + steps_px * output.points_px)[:, rows],
            output.ensemble_sigma_px[:, rows],
            output.confidence[:, rows],
            output.template_score,
        )

    def refine_selected(
        self,
        params: Params,
        pyramid: Pyramid,
        is_normals: bool,
        candidates: Detections,
        selection_mask: jax.Array,
        chunk_size: int,
    ) -> RefinedObjects:
        """Refines the selected candidates in chunks, in a time proportional to their number."""
        count, keypoint_count, _ = candidates.points_px.shape
        zeros = jnp.zeros((count, keypoint_count))
        refined = RefinedObjects(candidates.points_px, zeros, zeros, jnp.zeros(count))

        def refine_chunk(
            class_index: int, indices: jax.Array, chunk_index: jax.Array, refined: RefinedObjects
        ) -> RefinedObjects:
            indices = jax.lax.dynamic_slice_in_dim(indices, chunk_index * chunk_size, chunk_size)
            chunk = candidates.select(jnp.minimum(indices, count - 1))
            output = self.refine_candidates(class_index, params, pyramid, is_normals, chunk)
            return jax.tree.map(
                lambda array, rows: array.at[indices].set(rows, mode="drop"), refined, output
            )

        for class_index in range(len(self.refiners)):
            mask = selection_mask & (candidates.class_indices == class_index)
            indices = jnp.flatnonzero(mask, size=count + chunk_size, fill_value=count)
            chunk_count = (mask.sum() + chunk_size - 1) // chunk_size
            refine_class_chunk = functools.partial(refine_chunk, class_index, indices)
            refined = jax.lax.fori_loop(0, chunk_count, refine_class_chunk, refined)
        return refined
