"""Normal maps: their axis convention, their colour encoding, and their detection.

Normals and lights have x right, y up and z towards the camera.
"""

import math
from typing import Any, Literal

import cv2
import numpy as np

from metrology_core.errors import InputError
from metrology_core.images import convert_to_unit_range

InputKind = Literal["normals", "photos"]
AXES = "x right, y up, z towards the camera"
_INTEGRABILITY_SIZE_PX = 256
_MIN_COHERENCE_GAP = 0.4  # real matte objects have about 0.6, and metal 0 to 0.4
_MIN_ALBEDO_FRACTION = 0.05  # of the 99th percentile; a darker pixel has a random normal
_MAX_ROTATION_DEG = 20


def convert_axes(vectors: np.ndarray, axes: str) -> np.ndarray:
    """Returns [..., 3] `vectors` as (x, y, z), given their components, such as `x,-y,z`."""
    components = [component.strip() for component in axes.lower().split(",")]
    letters = [component.removeprefix("-") for component in components]
    if sorted(letters) != list("xyz"):
        reason = f"{axes!r} is not a permutation of x, y and z"
        raise InputError("--axes", reason, "Name each once, such as x,-y,z for y down")
    is_negated = [component.startswith("-") for component in components]
    signs = np.where(is_negated, -1, 1).astype(vectors.dtype)
    return (vectors * signs)[..., np.argsort(letters)]


def is_mirrored(normals: np.ndarray) -> bool:
    """Returns whether [height, width, 3] normals are clearly more integrable with y inverted."""
    stride = math.ceil(len(normals) / 512)
    smoothed = cv2.GaussianBlur(normals[::stride, ::stride], (0, 0), 1.5)
    if min(smoothed.shape[:2]) < 2:
        return False
    gradients = smoothed[..., :2] / np.maximum(smoothed[..., 2:], 0.3)
    row_derivative = np.gradient(gradients[..., 0], axis=0)
    column_derivative = np.gradient(gradients[..., 1], axis=1)
    # The row index increases along -y, so the mixed derivatives of a surface sum to zero.
    curl = np.abs(row_derivative + column_derivative).mean()
    mirrored_curl = np.abs(row_derivative - column_derivative).mean()
    return bool(curl > 1.5 * mirrored_curl)


def find_light_order_fault(normals: np.ndarray, albedo: np.ndarray) -> str:
    """Returns the change of the lights that clearly makes `normals` integrable, or else "".

    Lights that are all one step out of order rotate every normal about z, which leaves no residual
    but turns the slopes' divergence into curl. On metal, highlights hide this.
    """
    stride = math.ceil(len(normals) / _INTEGRABILITY_SIZE_PX)
    brightness = albedo[::stride, ::stride, None]
    is_lit = brightness > _MIN_ALBEDO_FRACTION * np.percentile(brightness, 99)
    sampled = normals[::stride, ::stride] * is_lit
    slopes = cv2.GaussianBlur(sampled[..., :2] / np.maximum(sampled[..., 2:], 0.5), (0, 0), 1)
    along_x, along_y = (
        cv2.Sobel(slopes.astype(np.float32), -1, *orders) @ np.array([1, 1j], np.complex64)
        for orders in ((1, 0), (0, 1))
    )
    # Divergence + i curl, as given and mirrored. The row index increases along -y.
    fields = np.array([along_x + 1j * along_y, along_x - 1j * along_y]).reshape(2, -1)
    energies = np.square(np.abs(fields))
    total = energies.sum(axis=0)
    weights = 1 / (total + np.percentile(total, 98) + 1e-6)  # limits occluding edges
    direct, mirrored = np.square(fields) @ weights / (energies @ weights + 1)
    angle_deg = abs(math.degrees(np.angle(direct))) / 2
    # Straight ridges are coherent both ways, and determine nothing.
    if abs(direct) - abs(mirrored) > _MIN_COHERENCE_GAP and angle_deg > _MAX_ROTATION_DEG:
        return f"rotated by {angle_deg:.0f} degrees about the camera"
    return "in reverse order" if abs(mirrored) - abs(direct) > _MIN_COHERENCE_GAP else ""


def encode_normals(normals: np.ndarray) -> np.ndarray:
    """Returns [..., 3] normals as [..., 3] colours from 0 to 1."""
    return (normals + 1) / 2


def decode_normals(image: np.ndarray) -> np.ndarray:
    """Returns the vectors that the 8- or 16-bit colours of `image` encode, in the same shape."""
    return 2 * convert_to_unit_range(image) - 1


def is_normal_map(image: Any) -> Any:
    """Returns whether most coloured pixels decode to unit vectors. Traceable.

    Args:
        image: [height, width, 3] RGB, uint8 or uint16.
    """
    xp = image.__array_namespace__()
    stride = max(1, min(image.shape[:2]) // 64)
    # Reductions over the short last axis are ten times slower than operations on the channels.
    x, y, z = (decode_normals(image[::stride, ::stride, channel]) for channel in range(3))
    # Masked pixels are grey, white or black, and one shade of grey decodes to unit length.
    is_coloured = xp.maximum(xp.maximum(abs(x - y), abs(y - z)), abs(z - x)) > 0.05
    has_unit_length = abs(xp.sqrt(x * x + y * y + z * z) - 1) < 0.05
    coloured_count = xp.count_nonzero(is_coloured)
    unit_count = xp.count_nonzero(is_coloured & has_unit_length)
    return (coloured_count >= 0.01 * x.size) & (unit_count > 0.7 * coloured_count)


def detect_input_kind(image: np.ndarray) -> InputKind:
    """Returns the kind of a [height, width, 3] RGB image, by `is_normal_map`."""
    return "normals" if is_normal_map(image) else "photos"
