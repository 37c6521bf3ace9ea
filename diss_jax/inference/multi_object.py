"""A model of any number of objects and classes per image."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np

from diss_jax import geometry
from diss_jax.geometry import Region
from diss_jax.inference import model_schema
from diss_jax.inference.appearance import Appearance
from diss_jax.inference.input_checks import convert_to_rgb_input, is_blank
from diss_jax.inference.predictions import (
    STATUSES,
    DetectedObject,
    ImagePrediction,
    Prediction,
    select_status_code,
)
from diss_jax.inference.single_object import Model
from diss_jax.models import Params
from diss_jax.models.precise.detector import (
    MAX_CANDIDATES,
    Detections,
    DetectorNetwork,
    find_duplicates,
)
from diss_jax.models.precise.frame_network import CropRule, FrameNetwork, RefinedObjects
from diss_jax.models.precise.network import PreciseNetwork
from diss_jax.photometry import InputKind
from diss_jax.photometry.stereo import Stereo
from metrology_core.runtime.devices import COMPILER_OPTIONS, is_accelerator

MIN_SCORE = 0.4
MIN_CANDIDATE_SCORE = 0.15  # of the detector alone; a weaker peak is not refined
_DETECTOR_WEIGHT = 0.7  # in the geometric mean of the detector's and the refiner's confidence
_MIN_KEYPOINT_CONFIDENCE = 0.1
_CPU_CHUNK_SIZE = 2
_ACCELERATOR_CHUNK_SIZE = 32
_SHIFT_MARGIN_PX = 16  # around a crop's central window, for shifted windows


class ScoredCandidates(NamedTuple):
    """Refined candidates with their statuses. Arrays are NumPy's or JAX's."""

    scores: Any  # [candidate]; 0 for a duplicate
    class_indices: Any  # [candidate]
    sizes_px: Any  # [candidate]
    points_px: Any  # [candidate, keypoint, 2]
    sigma_px: Any  # [candidate, keypoint]
    status_codes: Any  # [candidate, keypoint]
    template_scores: Any  # [candidate]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=COMPILER_OPTIONS)
def _predict_frame(
    network: FrameNetwork,
    is_normals: bool,
    chunk_size: int,
    params: Params,
    image: jax.Array,
    image_size: jax.Array,
) -> tuple[Detections, RefinedObjects, jax.Array]:
    """Returns a padded image's candidates, their refinements and the best unlisted score."""
    candidates, excess_score, pyramid = network.detect_candidates(
        params, image, geometry.get_16_bit_gain(image), image_size, is_normals, MAX_CANDIDATES
    )
    is_selected = candidates.scores >= MIN_CANDIDATE_SCORE
    refined = network.refine_selected(
        params, pyramid, is_normals, candidates, is_selected, chunk_size
    )
    return candidates, refined, excess_score


def _trim_input(refiner: Model) -> PreciseNetwork:
    """Returns the refiner's network with the smallest input that contains all that it reads."""
    network = cast(PreciseNetwork, refiner.network)
    if "templates" in refiner.params:
        return network
    margin_px = _SHIFT_MARGIN_PX if network.tta_shift_count else 0
    return dataclasses.replace(network, input_px=network.window_px + margin_px)


@dataclasses.dataclass(frozen=True)
class MultiObjectModel:
    """A detector, and one refiner for each class.

    Attributes:
        detector: The detector's architecture.
        detector_params: Its parameters.
        keypoints: The keypoint names of all classes.
        refiners: For each class, a model of one centred object; `object_name` is the class name.
        crop_rules: For each class, how its objects are cropped.
        stereo: The photometric stereo settings of the training normal maps, if they are known.
        image_size: The width and height of the first labelled image.
        training_signatures: [image, value], which identify the labelled images by content.
        min_score: The lowest score of an object.
        appearances: By class name, for the classes that were labelled on enough captures.
    """

    detector: DetectorNetwork
    detector_params: Params
    keypoints: tuple[str, ...]
    refiners: tuple[Model, ...]
    crop_rules: tuple[CropRule, ...]
    stereo: Stereo | None
    image_size: tuple[int, int]
    training_signatures: np.ndarray
    min_score: float = MIN_SCORE
    appearances: Mapping[str, Appearance] = dataclasses.field(default_factory=dict)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(refiner.object_name for refiner in self.refiners)

    @functools.cached_property
    def class_keypoint_mask(self) -> np.ndarray:
        """[class, keypoint], the keypoints that each class has."""
        return np.array([np.isin(self.keypoints, refiner.keypoints) for refiner in self.refiners])

    @property
    def input_kind(self) -> InputKind:
        """The kind of the labelled images."""
        return self.refiners[0].input_kind

    @property
    def input_kinds(self) -> tuple[InputKind, ...]:
        """The kinds of image that the model accepts."""
        return self.refiners[0].input_kinds

    @property
    def checks_input(self) -> bool:
        return self.refiners[0].checks_input

    def infer_input_kind(self, image: np.ndarray) -> InputKind:
        """Returns the kind that the model assigns to a [height, width, 3] image."""
        return self.refiners[0].infer_input_kind(image)

    @functools.cached_property
    def network(self) -> FrameNetwork:
        return FrameNetwork(self.detector, tuple(map(_trim_input, self.refiners)), self.crop_rules)

    @functools.cached_property
    def params(self) -> Params:
        """The parameters of `network`, on the device."""
        refiner_params = [refiner.params for refiner in self.refiners]
        return jax.device_put({"detector": self.detector_params, "refiners": refiner_params})

    def score_candidates(
        self, candidates: Detections, refined: RefinedObjects, kind: InputKind, image_size: Any
    ) -> ScoredCandidates:
        """Returns each candidate's score, standard deviations and statuses. Traceable."""
        xp = candidates.scores.__array_namespace__()
        sigma_px = confidence = centres_px = xp.zeros((1, 1), np.float32)
        is_unfamiliar = candidates.scores < 0
        for index, (refiner, rule) in enumerate(zip(self.refiners, self.crop_rules, strict=True)):
            is_class = candidates.class_indices == index
            uncertainty = refiner.uncertainty_by_kind[kind]
            keypoint_indices = np.array(rule.keypoint_indices)
            class_sigma_px = np.zeros((1, len(self.keypoints)), np.float32)
            class_sigma_px[0, keypoint_indices] = uncertainty.sigma_input_px
            factors = rule.compute_steps_px(candidates.sizes_px)
            factors = factors * uncertainty.compute_sigma_inflation(refined.template_score, xp)
            class_sigma_px = xp.maximum(class_sigma_px, refined.ensemble_sigma_px)
            sigma_px = xp.where(is_class[:, None], class_sigma_px * factors[:, None], sigma_px)
            class_confidence = refined.confidence[:, keypoint_indices].mean(axis=1, keepdims=True)
            confidence = xp.where(is_class[:, None], class_confidence, confidence)
            class_centres_px = refined.points_px[:, keypoint_indices].mean(axis=1)
            centres_px = xp.where(is_class[:, None], class_centres_px, centres_px)
            is_unfamiliar |= is_class & (refined.template_score < uncertainty.min_template_score)

        scores = candidates.scores**_DETECTOR_WEIGHT * confidence[:, 0] ** (1 - _DETECTOR_WEIGHT)
        scores = xp.where(candidates.scores >= MIN_CANDIDATE_SCORE, scores, 0)
        is_duplicate = find_duplicates(candidates._replace(scores=scores, centres_px=centres_px))
        conditions = {
            "unfamiliar": is_unfamiliar[:, None],
            "not_seen": refined.confidence < _MIN_KEYPOINT_CONFIDENCE,
            "outside_image": ~geometry.is_inside(refined.points_px, image_size[None, None]),
        }
        return ScoredCandidates(
            scores=xp.where(is_duplicate, 0, scores),
            class_indices=candidates.class_indices,
            sizes_px=candidates.sizes_px,
            points_px=refined.points_px,
            sigma_px=sigma_px,
            status_codes=select_status_code(xp, conditions),
            template_scores=refined.template_score,
        )

    def _build_object(self, scored: ScoredCandidates, index: int) -> DetectedObject:
        class_index = scored.class_indices[index]
        rows = index, list(self.crop_rules[class_index].keypoint_indices)
        is_ok = scored.status_codes[rows] == 0
        points_px = scored.points_px[rows].astype(np.float64)
        return DetectedObject(
            points_px=np.where(is_ok[:, None], points_px, np.nan),
            sigma_px=np.where(is_ok, scored.sigma_px[rows].astype(np.float64), np.nan),
            status=tuple(STATUSES[code] for code in scored.status_codes[rows]),
            keypoints=self.refiners[class_index].keypoints,
            class_name=self.refiners[class_index].object_name,
            score=float(scored.scores[index]),
            size_px=float(scored.sizes_px[index]),
            estimated_points_px=points_px,
            template_score=float(scored.template_scores[index]),
        )

    def predict_objects(
        self,
        image: np.ndarray,
        kind: InputKind | None = None,
        region: Region | None = None,
        min_score: float | None = None,
    ) -> ImagePrediction:
        """Returns all objects of a [height, width, 3] RGB or [height, width] grey image.

        The first call for each image size compiles the network. The method is thread-safe.

        Args:
            image: uint8 or uint16.
            kind: The kind of the image; by default, it is inferred.
            region: The part to search. Points stay in the whole image's pixels.
            min_score: Replaces the model's; above 0.
        """
        image = convert_to_rgb_input(image, region)
        kind = kind or self.infer_input_kind(image)
        # The first row nearly always decides, which saves a pass over a large frame.
        if is_blank(image[:1]) and is_blank(image):
            return ImagePrediction((), "blank")
        if kind not in self.input_kinds:
            return ImagePrediction((), f"expected_{self.input_kind}")
        image_size = geometry.get_image_size(image)
        chunk_size = _ACCELERATOR_CHUNK_SIZE if is_accelerator() else _CPU_CHUNK_SIZE
        padded = geometry.pad_to_multiple(image, self.detector.size_multiple_px)
        outputs = _predict_frame(
            self.network, kind == "normals", chunk_size, self.params, padded, image_size
        )
        candidates, refined, excess_score = jax.device_get(outputs)
        if excess_score >= MIN_CANDIDATE_SCORE:
            return ImagePrediction((), "too_many_objects")
        is_refined = candidates.scores >= MIN_CANDIDATE_SCORE
        refined = RefinedObjects(*(array[is_refined] for array in refined))
        scored = self.score_candidates(candidates.select(is_refined), refined, kind, image_size)
        object_count = (scored.scores >= (min_score or self.min_score)).sum()
        indices = np.argsort(-scored.scores, kind="stable")[:object_count]
        objects = tuple(self._build_object(scored, index) for index in indices)
        if region:
            objects = tuple(detected.translate(region.origin) for detected in objects)
        return ImagePrediction(objects, "ok" if objects else "no_object")

    def predict(
        self, image: np.ndarray, region: Region | None = None, kind: InputKind | None = None
    ) -> Prediction:
        """Returns the keypoints of the only object in `image` or `region`, as `Model.predict`."""
        prediction = self.predict_objects(image, kind, region)
        if len(prediction.objects) == 1:
            return prediction.objects[0].expand_keypoints(self.keypoints)
        status = "several_objects" if prediction.objects else prediction.status
        return Prediction.from_status(status, len(self.keypoints))

    def predict_all(self, images: Iterable[np.ndarray]) -> list[Prediction]:
        """Returns `predict` of each image."""
        return list(map(self.predict, images))

    def save(self, path: Path) -> None:
        """Writes the model file atomically."""
        refiner_headers, refiner_arrays = zip(*map(Model.encode, self.refiners), strict=True)
        header = {
            "architecture": model_schema.MULTI_OBJECT_ARCHITECTURE,
            "detector": model_schema.encode_detector(self.detector),
            "keypoints": self.keypoints,
            "refiners": refiner_headers,
            "crop_rules": list(map(model_schema.encode_crop_rule, self.crop_rules)),
            "stereo": self.stereo and self.stereo.to_json(),
            "image_size": self.image_size,
            "min_score": self.min_score,
        }
        arrays = {
            "detector": self.detector_params,
            "refiners": {str(index): arrays for index, arrays in enumerate(refiner_arrays)},
            "training_signatures": self.training_signatures,
            "appearances": {
                str(self.classes.index(name)): appearance.encode()
                for name, appearance in self.appearances.items()
            },
        }
        model_schema.FORMAT.write_archive(path, header, model_schema.encode_params(arrays))

    @classmethod
    def decode(cls, header: model_schema.JsonObject, arrays: Mapping[str, Any]) -> Self:
        """Returns the model whose file `save` wrote `header` and `arrays` to."""
        tree = model_schema.decode_params(arrays)
        refiners = tuple(
            Model.decode(refiner_header, model_schema.encode_params(tree["refiners"][str(index)]))
            for index, refiner_header in zip(itertools.count(), header["refiners"])
        )
        return cls(
            detector=model_schema.decode_detector(header["detector"]),
            detector_params=tree["detector"],
            keypoints=tuple(header["keypoints"]),
            refiners=refiners,
            crop_rules=tuple(map(model_schema.decode_crop_rule, header["crop_rules"])),
            stereo=header["stereo"] and Stereo.from_json(header["stereo"]),
            image_size=tuple(header["image_size"]),
            min_score=header.get("min_score", MIN_SCORE),
            training_signatures=tree["training_signatures"],
            appearances={
                refiners[int(index)].object_name: Appearance.decode(arrays)
                for index, arrays in tree.get("appearances", {}).items()
            },
        )
