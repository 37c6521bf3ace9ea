"""Exports a model as a standalone ONNX file for one image size."""

import functools
import importlib.util
import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from diss_jax import geometry
from diss_jax.inference.input_checks import is_blank
from diss_jax.inference.model import STATUSES, AnyModel, Model
from diss_jax.inference.multi_object import MIN_CANDIDATE_SCORE, MultiObjectModel
from diss_jax.inference.predictions import select_status_code
from diss_jax.models import KeypointOutput, Params
from diss_jax.models.convolution import force_xla_convolution
from diss_jax.models.precise.detector import MAX_CANDIDATES
from diss_jax.models.precise.frame_network import RefinedObjects
from diss_jax.models.precise.windows import gather_in_bounds
from diss_jax.photometry import AXES, InputKind
from metrology_core.errors import InputError
from metrology_core.io.files import open_atomic_writer

MAX_PIXELS = 30_000_000
_INPUT_NAME = "image"
_OUTPUT_NAMES = ("points_px", "sigma_px", "status", "class", "score")  # a prefix is used
OPSET = 18
MIN_RUNTIME_VERSION = "1.14"  # of ONNX Runtime: the first with that opset
_IR_VERSION = 8  # that of the opset; a runtime refuses a later one than it knows


def _predict_single_object(
    model: Model, kind: InputKind, image: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns the first three `_OUTPUT_NAMES` arrays, by the same steps as `Model.predict`."""
    image = image.astype(jnp.float32) * geometry.get_16_bit_gain(image)
    preprocessed = model.preprocess_region(image, kind)
    batch_output = model.network.predict_keypoints(
        model.params, preprocessed.image[None], kind == "normals"
    )
    output = KeypointOutput(*(array[0] for array in batch_output))
    points_px, sigma_px, status_codes = model.postprocess_output(preprocessed, output)
    return points_px, sigma_px, status_codes.astype(jnp.int32)


def _predict_multiple_objects(
    model: MultiObjectModel, params: Params, kind: InputKind, row_count: int, image: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns the `_OUTPUT_NAMES` arrays, by the same steps as `predict_objects`.

    The graph has no loop, so every class's refiner runs on all `row_count` candidates.
    """
    network = model.network
    is_normals = kind == "normals"
    image_size = jnp.asarray(geometry.get_image_size(image), jnp.int32)
    padded = geometry.pad_to_multiple(image.astype(jnp.float32), model.detector.size_multiple_px)
    gain = geometry.get_16_bit_gain(image)
    candidates, excess_score, pyramid = network.detect_candidates(
        params, padded, gain, image_size, is_normals, row_count
    )
    refined = network.refine_candidates(0, params, pyramid, is_normals, candidates)
    for index in range(1, len(model.classes)):
        is_class = candidates.class_indices == index
        output = network.refine_candidates(index, params, pyramid, is_normals, candidates)
        refined = RefinedObjects(
            *(
                jnp.where(is_class.reshape(-1, *[1] * (new.ndim - 1)), new, old)
                for new, old in zip(output, refined, strict=True)
            )
        )
    scored = model.score_candidates(candidates, refined, kind, image_size)
    is_object = (scored.scores >= model.min_score) & (excess_score < MIN_CANDIDATE_SCORE)
    keypoint_mask = jnp.asarray(model.class_keypoint_mask, jnp.int32)
    conditions = {
        "blank": is_blank(image.astype(jnp.float32)),
        "too_many_objects": excess_score >= MIN_CANDIDATE_SCORE,
        "no_object": ~is_object[:, None],
        "not_seen": gather_in_bounds(keypoint_mask, scored.class_indices) == 0,
    }
    override_codes = select_status_code(jnp, conditions)
    status_codes = jnp.where(override_codes > 0, override_codes, scored.status_codes)
    return (
        jnp.where(status_codes[..., None] > 0, np.nan, scored.points_px),
        jnp.where(status_codes > 0, np.nan, scored.sigma_px),
        status_codes.astype(jnp.int32),
        jnp.where(is_object, scored.class_indices, -1).astype(jnp.int32),
        jnp.where(is_object, scored.scores, 0),
    )


def _rename_inputs_and_outputs(graph: Any) -> None:
    """Replaces the converter's generated tensor names in an ONNX graph, in place."""
    tensors = [*graph.input, *graph.output]
    old_names = [tensor.name for tensor in tensors]
    new_names = dict(zip(old_names, (_INPUT_NAME, *_OUTPUT_NAMES), strict=False))
    del graph.value_info[:]  # some entries are stale, and runtimes infer them
    for tensor in tensors:
        tensor.name = new_names[tensor.name]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]


def _build_metadata(model: AnyModel, kind: InputKind) -> dict[str, str]:
    is_normals = kind == "normals"
    classes = model.classes if isinstance(model, MultiObjectModel) else (model.object_name,)
    return {
        "opset": str(OPSET),
        "min_onnxruntime_version": MIN_RUNTIME_VERSION,
        "classes": json.dumps(classes),
        "keypoints": json.dumps(model.keypoints),
        "statuses": json.dumps(STATUSES),
        "image": f"a normal map, RGB = (n + 1) / 2 with {AXES}" if is_normals else "an RGB photo",
        "points_px": "x, y; the first pixel's centre is 0, 0",
    }


def export(
    model: AnyModel,
    size: tuple[int, int],
    kind: InputKind | None = None,
    bits: int = 8,
    max_objects: int = 64,
) -> bytes:
    """Returns the serialised ONNX model.

    Args:
        model: The model to export.
        size: The width and height of the input images, or of the regions cropped from them.
        kind: The kind of the input images; by default, `model.input_kind`.
        bits: The bit depth of the input images, 8 or 16.
        max_objects: The number of rows in a multi-object model's outputs.
    """
    kind = kind or model.input_kind
    width, height = size
    if max_objects > MAX_CANDIDATES:
        reason = f"the value is {max_objects:,}, and the limit is {MAX_CANDIDATES:,}"
        raise InputError("--max_objects", reason, "Export for a region of the frame")
    if isinstance(model, Model) and not model.beats_baseline:
        reason = "the model has learned nothing: it does not beat the mean-position baseline"
        raise InputError("model", reason, "Train it again")
    if kind not in model.input_kinds:
        raise InputError("model", f"the model was not trained on {kind}", "Train it again")
    if not 0 < width * height <= MAX_PIXELS:
        reason = f"the size is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels"
        raise InputError("--size", reason, "Export for a region of the frame")
    if importlib.util.find_spec("jax2onnx") is None:
        hint = "Install this package's extra [export]; in a clone, pip install -e '.[export]'"
        raise InputError("export", "the conversion needs jax2onnx, which is not installed", hint)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the converter imports onnxruntime
    import jax2onnx

    logging.getLogger("jax2onnx").setLevel(logging.ERROR)
    image_spec = jax.ShapeDtypeStruct((height, width, 3), np.dtype(f"uint{bits}"))
    predict = (
        functools.partial(_predict_multiple_objects, model, model.params, kind, max_objects)
        if isinstance(model, MultiObjectModel)
        else functools.partial(_predict_single_object, model, kind)
    )
    # Tracing first reduces the model to plain primitives, which the converter supports best.
    with jax.disable_jit(), force_xla_convolution():
        jaxpr = jax.make_jaxpr(predict)(image_spec)
    with warnings.catch_warnings(action="ignore"):
        onnx_model = jax2onnx.to_onnx(
            jax.extend.core.jaxpr_as_fun(jaxpr), [image_spec], opset=OPSET
        )
    onnx_model.ir_version = _IR_VERSION
    _rename_inputs_and_outputs(onnx_model.graph)
    for key, value in _build_metadata(model, kind).items():
        onnx_model.metadata_props.add(key=key, value=value)
    return onnx_model.SerializeToString()


def write_onnx(
    path: Path,
    model: AnyModel,
    size: tuple[int, int],
    kind: InputKind | None = None,
    bits: int = 8,
    max_objects: int = 64,
) -> None:
    """Writes the result of `export` to `path` atomically."""
    if path.suffix.lower() != ".onnx":
        reason = f"the suffix {path.suffix!r} is not that of an ONNX file"
        raise InputError(path, reason, "End the file name in .onnx")
    content = export(model, size, kind, bits, max_objects)
    with open_atomic_writer(path) as file:
        file.write(content)
