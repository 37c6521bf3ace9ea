"""Checks of a [height, width, 3] image, which may be a NumPy array or a JAX tracer."""

from typing import Any, NamedTuple

import numpy as np

from diss_jax import photometry
from diss_jax.geometry import Region
from diss_jax.photometry import InputKind
from metrology_core.errors import InputError
from metrology_core.images import stretch_bit_depth

IMAGE_DTYPES = (np.uint8, np.uint16)


def convert_to_rgb_input(image: np.ndarray, region: Region | None) -> np.ndarray:
    """Returns `region` of a user's grey or colour array as RGB, at its dtype's full range."""
    if image.ndim == 2:
        image = image[..., None]
    if image.ndim != 3 or not image.size or image.dtype not in IMAGE_DTYPES:
        reason = f"dtype {image.dtype} with shape {image.shape} is not supported"
        raise InputError("image", reason, "Give uint8 or uint16 [height, width, channel]")
    image = stretch_bit_depth(image)
    if region:
        image = region.crop(image)
    return image[..., :3] if image.shape[-1] >= 3 else np.repeat(image[..., :1], 3, axis=-1)


def is_blank(image: Any) -> Any:
    """Returns whether every channel is constant."""
    # One flat reduction is several times faster than one for each channel.
    values = image.reshape(-1)
    return abs(values[3:] - values[:-3]).max() == 0


class KindClassifier(NamedTuple):
    """A model's rule for the kind of an image. It is hashable, and so can be static under `jit`."""

    checks_input: bool  # if False, every colour image is of `input_kind`
    input_kind: InputKind
    accepts_photos: bool

    def is_normals(self, image: Any) -> Any:
        """Returns whether the model treats `image` as a normal map."""
        if self.checks_input:
            return photometry.is_normal_map(image)
        is_photo = (image[..., 0] == image[..., 2]).all() & self.accepts_photos
        return ~is_photo & (self.input_kind == "normals")
