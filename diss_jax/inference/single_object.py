"""A model of one object per image: its preprocessing, and its predictions in image pixels."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import jax
import numpy as np

from diss_jax import geometry
from diss_jax.geometry import Region
from diss_jax.inference import detection, model_schema
from diss_jax.inference.batching import Network, run_network, run_network_with_checks
from diss_jax.inference.input_checks import (
    IMAGE_DTYPES,
    KindClassifier,
    convert_to_rgb_input,
    is_blank,
)
from diss_jax.inference.predictions import STATUSES, Prediction, select_status_code
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.models import KeypointOutput, Params, compute_second_object_score
from diss_jax.photometry import InputKind
from diss_jax.photometry.stereo import Stereo
from metrology_core.images import stretch_bit_depth

# Thresholds on the heatmaps, whose training target is 1 at a keypoint and 0 elsewhere.
_MIN_OBJECT_CONFIDENCE = 0.3
_MIN_KEYPOINT_CONFIDENCE = 0.1
_MAX_SECOND_OBJECT_SCORE = 0.4

_SIGNATURES_KEY = "training_signatures"
_STATUS_NAMES = np.array(STATUSES, object)
_IDENTITY = geometry.Affine(np.ones(2), np.zeros(2))


def _build_predictions(
    points_px: np.ndarray, sigma_px: np.ndarray, status_codes: np.ndarray
) -> list[Prediction]:
    """Returns one prediction for each row of [image, keypoint, ...] arrays."""
    statuses = map(tuple, _STATUS_NAMES[status_codes].tolist())
    return list(map(Prediction, points_px, sigma_px, statuses))


@dataclasses.dataclass(frozen=True)
class PreprocessedImage:
    """A network input and its mapping to the original, which need not stay in memory."""

    image: Any  # [input_px, input_px, 3] uint16
    region: Region  # the searched part of the original image
    input_from_image: geometry.Affine
    kind: InputKind
    status_code: Any  # a scalar array: the index into `STATUSES`

    @property
    def status(self) -> str:
        return STATUSES[self.status_code]


@dataclasses.dataclass(frozen=True)
class Model:
    """A trained keypoint network, with its preprocessing and its uncertainty calibration.

    Attributes:
        network: The architecture.
        params: The network's parameters.
        keypoints: The keypoint names.
        crop_config: How an image is resized and cropped to the network input.
        input_kind: The kind of the labelled images.
        uncertainty_by_kind: One entry for each input kind that the model accepts.
        checks_input: Whether to detect each image's kind. If False, every colour image is assumed
            to be of `input_kind`.
        beats_baseline: False if enough validation labels showed that the model is no better than
            the mean-position baseline.
        object_name: The object class of the labels, if they name one.
        stereo: The photometric stereo settings of the training normal maps, if they are known.
        image_size: The width and height of the first labelled image, or of its region.
        training_signatures: [image, value], which identify the labelled images by content.
    """

    network: Network
    params: Params
    keypoints: tuple[str, ...]
    crop_config: geometry.CropConfig
    input_kind: InputKind
    uncertainty_by_kind: Mapping[InputKind, UncertaintyCalibration]
    checks_input: bool = True
    beats_baseline: bool = True
    object_name: str = ""
    stereo: Stereo | None = None
    image_size: tuple[int, int] = (128, 128)
    training_signatures: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))

    @property
    def input_kinds(self) -> tuple[InputKind, ...]:
        """The kinds of image that the model accepts."""
        return tuple(self.uncertainty_by_kind)

    def predict(
        self, image: np.ndarray, region: Region | None = None, kind: InputKind | None = None
    ) -> Prediction:
        """Returns the keypoints of a [height, width, 3] RGB or [height, width] grey image.

        The first call compiles the network. The method is stateless and thread-safe.
        """
        if region is None and kind is None:
            return self.predict_all([image])[0]
        return self.predict_preprocessed([self.preprocess_image(image, kind, region)])[0]

    def predict_all(self, images: Iterable[np.ndarray]) -> list[Prediction]:
        """Returns `predict` of each image. Batching makes this faster than a loop.

        RGB images of the network's input size are checked on the device. As one uint8 array of
        shape [image, input_px, input_px, 3], they need no work on the host for each image.
        """
        if (
            isinstance(images, np.ndarray)
            and images.dtype == np.uint8
            and self.crop_config.is_identity(images.shape[1:])
        ):
            return self._predict_inputs(images)
        items_by_type: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
        for index, image in enumerate(images):
            if self.crop_config.is_identity(image.shape) and image.dtype in IMAGE_DTYPES:
                # The copy lets an iterator reuse its buffer.
                items_by_type[image.dtype][index] = stretch_bit_depth(image).copy()
            else:
                items_by_type[PreprocessedImage][index] = self.preprocess_image(image)
        prediction_by_index: dict[int, Prediction] = {}
        for item_type, item_by_index in items_by_type.items():
            items = list(item_by_index.values())
            if item_type is PreprocessedImage:
                predictions = self.predict_preprocessed(items)
            else:
                predictions = self._predict_inputs(np.stack(items))
            prediction_by_index.update(zip(item_by_index, predictions, strict=True))
        return [prediction_by_index[index] for index in range(len(prediction_by_index))]

    def _predict_inputs(self, inputs: np.ndarray) -> list[Prediction]:
        """Returns the predictions for [image, input_px, input_px, 3] uint8 or uint16 `inputs`."""
        if not len(inputs):
            return []
        output, normals_mask, blank_mask = run_network_with_checks(
            self.network, self._kind_classifier, self._device_params, inputs
        )
        region = Region.from_image(inputs[0])

        def postprocess_as_kind(kind: InputKind) -> list[Prediction]:
            batch = self._build_preprocessed(inputs, region, _IDENTITY, kind, blank_mask)
            return _build_predictions(*self.postprocess_output(batch, output))

        kinds: list[InputKind] = np.where(normals_mask, "normals", "photos").tolist()
        predictions_by_kind = {kind: postprocess_as_kind(kind) for kind in set(kinds)}
        return [predictions_by_kind[kind][index] for index, kind in enumerate(kinds)]

    @functools.cached_property
    def _device_params(self) -> Params:
        """`params`, which training leaves partly on the host, transferred only once."""
        return jax.device_put(self.params)

    @property
    def _kind_classifier(self) -> KindClassifier:
        accepts_photos = "photos" in self.uncertainty_by_kind
        return KindClassifier(self.checks_input, self.input_kind, accepts_photos)

    def infer_input_kind(self, image: np.ndarray) -> InputKind:
        """Returns the kind that the model assigns to a [height, width, 3] image."""
        return "normals" if self._kind_classifier.is_normals(image) else "photos"

    def preprocess_image(
        self, image: np.ndarray, kind: InputKind | None = None, region: Region | None = None
    ) -> PreprocessedImage:
        """Returns the network input for `predict_preprocessed`. By default, `kind` is inferred."""
        image = convert_to_rgb_input(image, region)
        return self.preprocess_region(image, kind or self.infer_input_kind(image), region)

    def preprocess_region(
        self, image: Any, kind: InputKind, region: Region | None = None
    ) -> PreprocessedImage:
        """Returns the input for an RGB `image` that is already cropped to `region`. Traceable."""
        region = region or Region.from_image(image)
        centre_px, second_object_score = self._locate_object(image, kind)
        crop, input_from_region = self.crop_config(image, centre_px)
        input_from_image = input_from_region.translate(-input_from_region.scale * region.origin)
        return self._build_preprocessed(
            crop, region, input_from_image, kind, is_blank(crop), second_object_score
        )

    def _build_preprocessed(
        self,
        crop: Any,
        region: Region,
        input_from_image: geometry.Affine,
        kind: InputKind,
        blank_mask: Any,
        second_object_score: Any = 0.0,
    ) -> PreprocessedImage:
        """Returns `crop` with its status. `crop` and `blank_mask` may have a batch axis."""
        is_supported_kind = kind in self.uncertainty_by_kind
        # The paper's method has no calibration until its test images are scored.
        uncertainty = self.uncertainty_by_kind.get(kind, UncertaintyCalibration(()))
        # At a coarser search scale, identical objects differ more in confidence.
        min_ratio = uncertainty.second_object_ratio * self.crop_config.search_scale
        conditions = {
            "blank": blank_mask,
            f"expected_{self.input_kind}": not is_supported_kind,
            "model_not_learned": not self.beats_baseline,
            "several_objects": second_object_score > max(_MAX_SECOND_OBJECT_SCORE, min_ratio),
        }
        return PreprocessedImage(
            image=crop,
            region=region,
            input_from_image=input_from_image,
            kind=kind if is_supported_kind else self.input_kind,
            status_code=select_status_code(crop.__array_namespace__(), conditions),
        )

    def _locate_object(self, image: Any, kind: InputKind) -> tuple[Any, Any]:
        """Returns the [2] crop centre in pixels, and the relative score of a second object."""
        image_size = geometry.get_image_size(image)
        if not self.network.can_detect or self.crop_config.covers_image(image_size):
            return image_size / 2, 0.0
        detector = cast(detection.Detector, self.network)
        return detection.detect_object(
            detector, self.params, self.crop_config, image, kind == "normals"
        )

    def compute_outputs(self, images: Sequence[PreprocessedImage]) -> list[KeypointOutput]:
        """Returns each image's network output, in input pixels and without a batch axis."""
        output_by_index: dict[int, KeypointOutput] = {}
        for kind in self.uncertainty_by_kind:
            if indices := [index for index, image in enumerate(images) if image.kind == kind]:
                inputs = np.stack([images[index].image for index in indices])
                output = run_network(self.network, self._device_params, inputs, kind)
                output_by_index.update(zip(indices, output.split_batch(), strict=True))
        return [output_by_index[index] for index in range(len(images))]

    def _compute_object_status_code(self, output: KeypointOutput, kind: InputKind) -> Any:
        second_object_score = compute_second_object_score(output.second_peak_score)
        uncertainty = self.uncertainty_by_kind[kind]
        min_score = uncertainty.second_object_ratio * compute_second_object_score(output.confidence)
        conditions = {
            "no_object": output.confidence.mean(axis=-1) < _MIN_OBJECT_CONFIDENCE,
            "several_objects": (second_object_score > _MAX_SECOND_OBJECT_SCORE)
            & (second_object_score > min_score),
            "unfamiliar": output.template_score < uncertainty.min_template_score,
        }
        return select_status_code(output.confidence.__array_namespace__(), conditions)

    def get_object_status(self, output: KeypointOutput, kind: InputKind) -> str:
        """Returns `ok` if one image's output shows exactly one object like the labelled ones."""
        return STATUSES[self._compute_object_status_code(output, kind)]

    def postprocess_output(
        self, image: PreprocessedImage, output: KeypointOutput
    ) -> tuple[Any, Any, Any]:
        """Converts one image's network output to the fields of a `Prediction`. Traceable.

        Images that share their region, mapping and kind may form a leading batch axis.

        Returns:
            [keypoint, 2] points and [keypoint] sigmas in image pixels, and [keypoint] status codes.
        """
        xp = output.points_px.__array_namespace__()
        image_from_input = image.input_from_image.invert()
        points_px = image_from_input(output.points_px)

        uncertainty = self.uncertainty_by_kind[image.kind]
        sigma_input_px = xp.maximum(np.array(uncertainty.sigma_input_px), output.ensemble_sigma_px)
        inflation = uncertainty.compute_sigma_inflation(output.template_score, xp)
        sigma_px = sigma_input_px * (image_from_input.scale.mean() * inflation[..., None])

        region = image.region
        is_in_region = geometry.is_inside(points_px - region.origin[None], region.size[None])
        conditions = {
            "not_seen": output.confidence < _MIN_KEYPOINT_CONFIDENCE,
            "outside_image": ~is_in_region,
        }
        status_codes = select_status_code(xp, conditions)
        # The object's status overrides the keypoints', and the input's status overrides both.
        object_code = self._compute_object_status_code(output, image.kind)
        for override_code in (object_code, image.status_code):
            status_codes = xp.where(
                override_code[..., None] > 0, override_code[..., None], status_codes
            )
        return (
            xp.where(status_codes[..., None] > 0, np.nan, points_px),
            xp.where(status_codes > 0, np.nan, sigma_px),
            status_codes,
        )

    def predict_preprocessed(self, images: Sequence[PreprocessedImage]) -> list[Prediction]:
        """Returns the prediction for each preprocessed image."""
        outputs = map(self.postprocess_output, images, self.compute_outputs(images))
        return _build_predictions(*map(np.stack, zip(*outputs, strict=True))) if images else []

    def encode(self) -> tuple[model_schema.JsonObject, dict[str, Any]]:
        """Returns the JSON header and the named arrays of the model file."""
        metadata = model_schema.ModelMetadata(
            network=self.network,
            keypoints=self.keypoints,
            crop_config=self.crop_config,
            input_kind=self.input_kind,
            uncertainty_by_kind=self.uncertainty_by_kind,
            checks_input=self.checks_input,
            beats_baseline=self.beats_baseline,
            object_name=self.object_name,
            stereo=self.stereo,
            image_size=self.image_size,
        )
        arrays = model_schema.encode_params(self.params)
        if self.training_signatures.size:
            arrays[_SIGNATURES_KEY] = self.training_signatures
        return model_schema.encode_metadata(metadata), arrays

    @classmethod
    def decode(cls, header: model_schema.JsonObject, arrays: Mapping[str, Any]) -> Self:
        """Returns the model that `encode` gave `header` and `arrays` for."""
        params = model_schema.decode_params(arrays)
        signatures = params.pop(_SIGNATURES_KEY, np.zeros((0, 0)))
        fields = vars(model_schema.decode_metadata(header))
        return cls(params=jax.device_put(params), training_signatures=signatures, **fields)

    def save(self, path: Path) -> None:
        """Writes the model file atomically."""
        model_schema.SINGLE_OBJECT_FORMAT.write_archive(path, *self.encode())
