"""Loads a trained model, and exports the types that its users need."""

from pathlib import Path

from diss_jax.inference.model_schema import FORMAT, MULTI_OBJECT_ARCHITECTURE
from diss_jax.inference.multi_object import MultiObjectModel
from diss_jax.inference.predictions import STATUSES, DetectedObject, ImagePrediction, Prediction
from diss_jax.inference.single_object import Model, PreprocessedImage
from metrology_core.errors import InputError

__all__ = [
    "FILE_NAME",
    "FORMAT",
    "STATUSES",
    "AnyModel",
    "DetectedObject",
    "ImagePrediction",
    "Model",
    "MultiObjectModel",
    "Prediction",
    "PreprocessedImage",
    "find_model_file",
    "load",
]

FILE_NAME = "model.npz"

type AnyModel = Model | MultiObjectModel


def find_model_file(workdir: Path) -> Path:
    """Returns the model file in a work directory. Any other path is returned unchanged."""
    if not workdir.is_dir():
        return workdir
    path = workdir / FILE_NAME
    if not path.exists():
        candidates = ", ".join(str(file.parent) for file in sorted(workdir.glob(f"*/{FILE_NAME}")))
        hint = f"Choose one of {candidates}" if candidates else "Finish training in it first"
        raise InputError(workdir, f"the directory holds no {FILE_NAME}", hint)
    return path


def load(path: Path | str) -> AnyModel:
    """Returns the model in a model file or a work directory."""
    with FORMAT.read_archive(find_model_file(Path(path))) as (header, arrays):
        is_multi_object = header["architecture"] == MULTI_OBJECT_ARCHITECTURE
        return (MultiObjectModel if is_multi_object else Model).decode(header, arrays)
