"""The stored keys of `model.npz`, which are independent of the Python names.

The arrays are named by their parameter paths: `extractor/*`, `regressor/*`, `start_px` and
`templates/*` for the DISS network; `encoder/*`, `decoder/*`, `points_from_anchors`,
`template_share` and `templates/*` for the precise network. Flax names layers in creation order.
A multi-object model has `detector/*`, and the arrays of each class's model under `refiners/N/`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.traverse_util

from diss_jax.geometry import CropConfig
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.models import Params
from diss_jax.models.diss import DissNetwork
from diss_jax.models.precise.detector import DetectorNetwork
from diss_jax.models.precise.frame_network import CropRule
from diss_jax.models.precise.network import PreciseNetwork
from diss_jax.photometry import InputKind
from diss_jax.photometry.stereo import Stereo
from metrology_core.io.archives import ArchiveFormat

FORMAT = ArchiveFormat("diss_jax", "model", 2, "Copy or train it again", readable_versions=(1,))
# Version 2 adds only multi-object models, so a version 1 reader can still open the others.
SINGLE_OBJECT_FORMAT = dataclasses.replace(FORMAT, version=1)
MULTI_OBJECT_ARCHITECTURE = "multi_object"

type JsonObject = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """The decoded JSON header: every field of a `Model` except its parameters."""

    network: DissNetwork | PreciseNetwork
    keypoints: tuple[str, ...]
    crop_config: CropConfig
    input_kind: InputKind
    uncertainty_by_kind: Mapping[InputKind, UncertaintyCalibration]
    checks_input: bool
    beats_baseline: bool
    object_name: str
    stereo: Stereo | None
    image_size: tuple[int, int]


def _encode_diss_network(network: DissNetwork) -> JsonObject:
    return {
        "input_px": network.input_px,
        "extractor_widths": network.extractor_widths,
        "regressor_widths": network.regressor_widths,
        "keypoints": network.keypoint_count,
        "dtype": network.dtype,
    }


def _decode_diss_network(fields: JsonObject) -> DissNetwork:
    return DissNetwork(
        input_px=fields["input_px"],
        extractor_widths=tuple(fields["extractor_widths"]),
        regressor_widths=tuple(fields["regressor_widths"]),
        keypoint_count=fields["keypoints"],
        dtype=fields.get("dtype", "float32"),
    )


def _encode_precise_network(network: PreciseNetwork) -> JsonObject:
    return {
        "input_px": network.input_px,
        "window_px": network.window_px,
        "widths": network.widths,
        "depth": network.depth,
        "keypoints": network.keypoint_count,
        "views": network.tta_shift_count,
        "template_steps": network.template_steps,
        "is_centred": network.is_centred,
        "dtype": network.dtype,
    }


def _decode_precise_network(fields: JsonObject) -> PreciseNetwork:
    return PreciseNetwork(
        input_px=fields["input_px"],
        window_px=fields["window_px"],
        widths=tuple(fields["widths"]),
        depth=fields["depth"],
        keypoint_count=fields["keypoints"],
        tta_shift_count=fields["views"],
        template_steps=fields["template_steps"],
        is_centred=fields.get("is_centred", False),
        dtype=fields.get("dtype", "float32"),
    )


def _encode_network(network: DissNetwork | PreciseNetwork) -> tuple[str, JsonObject]:
    """Returns the values of the `architecture` and `network` keys."""
    match network:
        case DissNetwork():
            return "published", _encode_diss_network(network)
        case PreciseNetwork():
            return "precise", _encode_precise_network(network)


def _decode_network(architecture: str, fields: JsonObject) -> DissNetwork | PreciseNetwork:
    match architecture:
        case "published":
            return _decode_diss_network(fields)
        case "precise":
            return _decode_precise_network(fields)
    raise ValueError(f"unknown architecture {architecture!r}")


def _encode_crop_config(crop_config: CropConfig) -> JsonObject:
    return {
        "input_px": crop_config.input_px,
        "scale": crop_config.scale,
        "search_scale": crop_config.search_scale,
    }


def _decode_crop_config(fields: JsonObject) -> CropConfig:
    return CropConfig(
        input_px=fields["input_px"],
        scale=fields.get("scale", 0.0),
        search_scale=fields.get("search_scale", 1.0),
    )


def _encode_uncertainty(uncertainty: UncertaintyCalibration) -> JsonObject:
    return {
        "sigma_input_px": uncertainty.sigma_input_px,
        "least_likeness": uncertainty.min_template_score,
        "tested_likeness": uncertainty.validated_template_score,
        "second_object_ratio": uncertainty.second_object_ratio,
    }


def _decode_uncertainty(fields: JsonObject) -> UncertaintyCalibration:
    return UncertaintyCalibration(
        sigma_input_px=tuple(fields["sigma_input_px"]),
        min_template_score=fields.get("least_likeness", -1.0),
        validated_template_score=fields.get("tested_likeness", -1.0),
        second_object_ratio=fields.get("second_object_ratio", 0.0),
    )


def encode_detector(detector: DetectorNetwork) -> JsonObject:
    return {
        "level": detector.level,
        "stride_px": detector.stride_px,
        "widths": detector.widths,
        "classes": detector.class_count,
        "keypoints": detector.keypoint_count,
    }


def decode_detector(fields: JsonObject) -> DetectorNetwork:
    return DetectorNetwork(
        level=fields["level"],
        stride_px=fields["stride_px"],
        widths=tuple(fields["widths"]),
        class_count=fields["classes"],
        keypoint_count=fields["keypoints"],
    )


def encode_crop_rule(rule: CropRule) -> JsonObject:
    return {
        "keypoint_indices": rule.keypoint_indices,
        "step_px": rule.step_px,
        "reference_size_px": rule.reference_size_px,
    }


def decode_crop_rule(fields: JsonObject) -> CropRule:
    return CropRule(
        keypoint_indices=tuple(fields["keypoint_indices"]),
        step_px=fields["step_px"],
        reference_size_px=fields["reference_size_px"],
    )


def encode_metadata(metadata: ModelMetadata) -> JsonObject:
    """Returns the JSON header."""
    architecture, network_fields = _encode_network(metadata.network)
    return {
        "network": network_fields,
        "keypoints": metadata.keypoints,
        "framing": _encode_crop_config(metadata.crop_config),
        "input_kind": metadata.input_kind,
        "trust": {
            kind: _encode_uncertainty(uncertainty)
            for kind, uncertainty in metadata.uncertainty_by_kind.items()
        },
        "checks_input": metadata.checks_input,
        "learned": metadata.beats_baseline,
        "object_name": metadata.object_name,
        "stereo": metadata.stereo and metadata.stereo.to_json(),
        "image_size": metadata.image_size,
        "architecture": architecture,
    }


def decode_metadata(header: JsonObject) -> ModelMetadata:
    """Returns the decoded header. Raises `LookupError`, `TypeError` or `ValueError` if invalid."""
    return ModelMetadata(
        network=_decode_network(header["architecture"], header["network"]),
        keypoints=tuple(header["keypoints"]),
        crop_config=_decode_crop_config(header["framing"]),
        input_kind=header["input_kind"],
        uncertainty_by_kind={
            kind: _decode_uncertainty(fields) for kind, fields in header["trust"].items()
        },
        checks_input=header.get("checks_input", True),
        beats_baseline=header.get("learned", True),
        object_name=header.get("object_name", ""),
        stereo=header["stereo"] and Stereo.from_json(header["stereo"]),
        image_size=tuple(header.get("image_size", (128, 128))),
    )


def encode_params(params: Params) -> dict[str, Any]:
    """Returns the arrays by parameter path."""
    return flax.traverse_util.flatten_dict(params, sep="/")


def decode_params(arrays: Mapping[str, Any]) -> Params:
    """Returns the nested parameters of arrays that are named by parameter path."""
    return flax.traverse_util.unflatten_dict(arrays, sep="/")
