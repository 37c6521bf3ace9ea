"""Runs the detector alone during training, to find the examples on which it errs."""

import dataclasses
import functools

import jax
import numpy as np

from diss_jax import geometry
from diss_jax.datasets.scenes import IGNORED_CLASS, Scene
from diss_jax.models import Params
from diss_jax.models.precise import pyramid
from diss_jax.models.precise.detector import Detections, DetectorNetwork
from metrology_core.runtime.devices import COMPILER_OPTIONS

MATCH_DISTANCE = 0.3  # as a fraction of an object's size
_MIN_PEAK_SCORE = 0.03
_MIN_HARD_SCORE = 0.1  # of a false candidate
_MAX_HARD_SCORE = 0.55  # of an object


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def _detect_candidates(
    network: DetectorNetwork, is_normals: bool, params: Params, image: jax.Array, size: jax.Array
) -> Detections:
    pixels = image.astype(np.float32) * geometry.get_16_bit_gain(image)
    return network.detect_candidates(params, pixels, is_normals, size)[0]


def find_unmatched(candidates: Detections, objects: Detections) -> Detections:
    """Returns the `candidates` that lie on none of `objects`."""
    distances_px = np.linalg.norm(candidates.centres_px[:, None] - objects.centres_px, axis=-1)
    return candidates.select((distances_px > MATCH_DISTANCE * objects.sizes_px).all(axis=1))


@dataclasses.dataclass(frozen=True)
class TrainedDetector:
    """The detector with its averaged parameters."""

    network: DetectorNetwork
    params: Params

    def detect(self, scene: Scene) -> Detections:
        """Returns the candidates in `scene`, by descending score."""
        network = self.network
        padded = geometry.pad_to_multiple(scene.image, network.size_multiple_px)
        image = pyramid.build_levels(padded, network.level)[-1]
        size = geometry.get_image_size(scene.image)
        output = _detect_candidates(network, scene.kind == "normals", self.params, image, size)
        candidates: Detections = jax.device_get(output)
        return candidates.select(candidates.scores > _MIN_PEAK_SCORE)

    def find_hard_positions(self, scene: Scene) -> np.ndarray:
        """Returns the [point, 2] false candidates of a labelled `scene`, and its missed objects."""
        candidates = self.detect(scene)
        objects = scene.objects
        false = find_unmatched(candidates.select(candidates.scores > _MIN_HARD_SCORE), objects)
        missed = find_unmatched(
            objects.select(objects.class_indices != IGNORED_CLASS),
            candidates.select(candidates.scores > _MAX_HARD_SCORE),
        )
        return np.concatenate([missed.centres_px[: len(false.scores) + 2], false.centres_px])
