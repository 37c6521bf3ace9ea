"""Maps between image pixels and the network's square input, by letterboxing or cropping.

Points are (x, y) with y down, and the centre of the first pixel is (0, 0). The image functions
accept NumPy arrays, and also JAX tracers so that an exported model preprocesses identically.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from metrology_core.errors import InputError

# A larger object is downscaled to this extent, unless its keypoints would become too close.
_TARGET_EXTENT_PX = 48
_MIN_KEYPOINT_SPACING_PX = 7
_EXTENT_PER_KEYPOINT_PX = 6
_MAX_EXTENT_PX = 144
_MARGIN_PX = 32  # of a window around the keypoints, and of the input around a window
# A frame whose longer side exceeds this multiple of the input side is searched at half scale.
_LARGE_FRAME_RATIO = 1.5


@dataclasses.dataclass(frozen=True)
class Affine:
    """A per-axis scale and shift. Any leading axes match those of the points."""

    scale: np.ndarray  # [..., 2]
    shift: np.ndarray  # [..., 2]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Returns the transformed [..., keypoint, 2] points."""
        return points * self.scale[..., None, :] + self.shift[..., None, :]

    def invert(self) -> "Affine":
        """Returns the inverse map."""
        return Affine(1 / self.scale, -self.shift / self.scale)

    def translate(self, shift: np.ndarray) -> "Affine":
        """Returns this map followed by a [..., 2] shift."""
        return Affine(self.scale, self.shift + shift)


class Region(NamedTuple):
    """A named rectangle of whole pixels, whose top-left pixel is (x, y)."""

    name: str
    x: int
    y: int
    width: int
    height: int

    @classmethod
    def from_image(cls, image: np.ndarray) -> "Region":
        """Returns the unnamed region that covers `image`."""
        return cls("", 0, 0, image.shape[1], image.shape[0])

    @property
    def origin(self) -> np.ndarray:
        """The [2] top-left pixel."""
        return np.array([self.x, self.y])

    @property
    def size(self) -> np.ndarray:
        """The [2] width and height."""
        return np.array([self.width, self.height])

    @property
    def outline(self) -> np.ndarray:
        """The [5, 2] closed polyline along the outer pixel edges."""
        return self.origin - 0.5 + np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * self.size

    def clip(self, image_size: np.ndarray) -> "Region":
        """Returns the intersection with an image of [2] width and height."""
        start, stop = np.clip([self.origin, self.origin + self.size], 0, image_size)
        return Region(self.name, *start.tolist(), *(stop - start).tolist())

    def crop(self, image: np.ndarray) -> np.ndarray:
        """Returns the region's pixels. The region must be non-empty and inside `image`."""
        image_size = get_image_size(image)
        if self.clip(image_size) != self or min(self.width, self.height) < 1:
            reason = (
                f"{self.width} x {self.height} at ({self.x}, {self.y}) does not lie in "
                f"an image of {image_size[0]} x {image_size[1]}"
            )
            raise InputError(f"region {self.name}", reason, "Give x, y, width and height in pixels")
        return image[self.y : self.y + self.height, self.x : self.x + self.width]


def get_image_size(image: Any) -> np.ndarray:
    """Returns the [2] width and height."""
    return np.array(image.shape[1::-1])


def is_inside(points_px: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """Returns whether each of [..., 2] points lies in an image of [2] width and height."""
    return ((points_px >= -0.5) & (points_px <= image_size - 0.5)).all(axis=-1)


def compute_resize_transform(image_size: np.ndarray, target_size: np.ndarray) -> Affine:
    """Returns the pixel map of resizing between two [..., 2] widths and heights."""
    scale = target_size / image_size
    # Resizing fixes the image's outer edge, which is at -0.5.
    return Affine(scale, (scale - 1) / 2)


def _compute_letterbox_layout(
    image_size: np.ndarray, input_px: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [..., 2] size of the resized image, and its [..., 2] left and top padding."""
    longer_side_px = image_size.max(axis=-1, keepdims=True)
    target_size = np.maximum(np.round(image_size * input_px / longer_side_px), 1)
    return target_size.astype(int), ((input_px - target_size) // 2).astype(int)


def compute_letterbox_transform(image_size: np.ndarray, input_px: int) -> Affine:
    """Returns the map that `letterbox_image` applies to images of [..., 2] width and height."""
    target_size, padding = _compute_letterbox_layout(image_size, input_px)
    return compute_resize_transform(image_size, target_size).translate(padding)


def _resize_image(image: Any, target_size: np.ndarray, interpolation: int) -> Any:
    """Resizes a NumPy image with OpenCV, or a JAX tracer with OpenCV's interpolation weights."""
    if isinstance(image, np.ndarray):
        return cv2.resize(image, target_size.tolist(), interpolation=interpolation)
    for side_px in target_size[::-1]:
        identity = np.eye(len(image), dtype=np.float32)
        weights = cv2.resize(identity, (len(image), side_px), interpolation=interpolation)
        tap_count = np.count_nonzero(weights, axis=1).max()
        tap_indices = np.argsort(-weights, axis=1)[:, :tap_count]
        tap_weights = np.take_along_axis(weights, tap_indices, axis=1)[..., None, None]
        image = (image[tap_indices] * tap_weights).sum(axis=1).swapaxes(0, 1)
    return image


def get_16_bit_gain(image: Any) -> int:
    """Returns the factor that takes a uint8 or uint16 `image` to the 16-bit range."""
    return 257 if image.dtype == np.uint8 else 1


def promote_to_16_bits(image: Any) -> Any:
    """Returns a uint8 `image` rescaled to uint16, and any other unchanged."""
    return image * np.uint16(257) if image.dtype == np.uint8 else image


def letterbox_image(image: Any, input_px: int) -> Any:
    """Resizes an image to fit a square, and pads it with its mean colour.

    The aspect ratio is preserved, so the vectors of a normal map need no correction.

    Args:
        image: [height, width, 3] uint8 or uint16, or traced float32 in the uint16 range.
        input_px: The side of the square.

    Returns:
        [input_px, input_px, 3] uint16, or traced float32.
    """
    xp = image.__array_namespace__()
    target_size, padding = _compute_letterbox_layout(get_image_size(image), input_px)
    interpolation = cv2.INTER_AREA if max(image.shape[:2]) > input_px else cv2.INTER_LINEAR
    image = promote_to_16_bits(image)
    resized = _resize_image(image, target_size, interpolation).astype(np.float32)
    x_padding, y_padding = np.column_stack([padding, input_px - target_size - padding]).tolist()
    mean = resized.mean(axis=0, keepdims=True).mean(axis=1, keepdims=True)
    padded = xp.pad(resized - mean, [y_padding, x_padding, [0, 0]]) + mean
    return xp.floor(padded + 0.5).astype(image.dtype)


def downscale_image(image: Any, scale: float) -> tuple[Any, Affine]:
    """Returns a [height, width, 3] image resized by about `scale`, and the exact pixel map."""
    image_size = get_image_size(image)
    target_size = np.maximum(np.round(image_size * scale), 1).astype(int)
    if (target_size != image_size).any():
        # In 8 bits, the area means would be rounded.
        image = _resize_image(promote_to_16_bits(image), target_size, cv2.INTER_AREA)
    return image, compute_resize_transform(image_size, target_size)


def crop_image(image: Any, centre_px: Any, side_px: int) -> tuple[Any, Any]:
    """Crops squares around [..., 2] centres, shifted if necessary to stay inside the image.

    An image smaller than the square is centred in it, with its border replicated.

    Returns:
        The [..., side_px, side_px, 3] crops, with uint8 promoted to uint16, and their [..., 2]
        top-left pixels in `image`.
    """
    xp = centre_px.__array_namespace__()
    image_size = get_image_size(image)
    excess_px = image_size - side_px
    if centre_px.ndim == 1 and not excess_px.any():
        return promote_to_16_bits(image), excess_px
    min_origin_px = np.minimum(excess_px // 2, 0)
    max_origin_px = np.where(excess_px < 0, excess_px // 2, excess_px)
    origin_px = xp.floor(centre_px - side_px / 2 + 1)
    origin_px = xp.minimum(xp.maximum(origin_px, min_origin_px), max_origin_px).astype(int)
    offsets_px = np.arange(side_px)
    x = xp.clip(origin_px[..., 0, None] + offsets_px, 0, image_size[0] - 1)
    y = xp.clip(origin_px[..., 1, None] + offsets_px, 0, image_size[1] - 1)
    return promote_to_16_bits(image[y[..., None], x[..., None, :]]), origin_px


def pad_to_multiple(image: Any, multiple_px: int) -> Any:
    """Returns a [height, width, 3] image whose last row and column repeat up to a multiple."""
    bottom, right = (-side_px % multiple_px for side_px in image.shape[:2])
    if not bottom and not right:
        return image
    if isinstance(image, np.ndarray):
        return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    # jax2onnx converts edge padding wrongly, but not the repetition of a slice.
    xp = image.__array_namespace__()
    image = xp.concatenate([image, *[image[-1:]] * bottom])
    return xp.concatenate([image, *[image[:, -1:]] * right], axis=1)


def compute_tile_centres(image_size: np.ndarray, tile_px: int, overlap_px: float) -> np.ndarray:
    """Returns the [tile, 2] centres of a grid of overlapping tiles that covers the image."""
    centres_by_axis = []
    for excess_px in np.maximum(image_size - tile_px, 0):
        tile_count = 1 + int(np.ceil(excess_px / (tile_px - overlap_px)))
        centres_by_axis.append(np.linspace(0, excess_px, tile_count) + (tile_px - 1) / 2)
    return np.array(list(itertools.product(*centres_by_axis)))


def compute_box_centre(points_px: np.ndarray) -> np.ndarray:
    """Returns the [2] centre of the bounding box of [keypoint, 2] points, ignoring NaN."""
    return np.nan_to_num(np.fmin.reduce(points_px) + np.fmax.reduce(points_px)) / 2


def estimate_extent_px(points_px: np.ndarray) -> tuple[float, float]:
    """Returns the median diameter and nearest-neighbour distance of [label, keypoint, 2] points.

    Both are 0 for a single keypoint. Medians make them robust to outlier labels.
    """
    stride = math.ceil(len(points_px) / 100)
    sample_px = points_px[::stride, :100]
    distances_px = np.linalg.norm(sample_px[:, :, None] - sample_px[:, None], axis=-1)
    distances_px = np.ma.masked_equal(np.ma.masked_invalid(distances_px), 0)
    if not distances_px.count():
        return 0.0, 0.0
    diameters_px = distances_px.max(axis=(1, 2))
    spacings_px = distances_px.min(axis=2)
    return float(np.ma.median(diameters_px)), float(np.ma.median(spacings_px))


def find_span_outliers(points_px: np.ndarray) -> np.ndarray:
    """Returns the [label] mask of [label, keypoint, 2] points that span over 3 times the median."""
    valid_points_px = np.ma.masked_invalid(points_px)
    box_sizes_px = valid_points_px.max(axis=1) - valid_points_px.min(axis=1)
    spans_px = np.ma.hypot(*box_sizes_px.T)
    return (spans_px > 3 * np.ma.median(np.ma.masked_equal(spans_px, 0))).filled(False)


def compute_window_px(points_px: np.ndarray) -> int:
    """Returns the side of a window that contains an object with [label, keypoint, 2] points."""
    diameter_px, _ = estimate_extent_px(points_px)
    return max(64, 16 * round((diameter_px + _MARGIN_PX) / 16))


@dataclasses.dataclass(frozen=True)
class CropConfig:
    """How an image is resized and cropped to the network input.

    Attributes:
        input_px: The side of the input.
        scale: Input pixels per image pixel; the input is then a crop around the object.
            0 letterboxes the whole image instead.
        search_scale: The additional scale factor for detection in a frame that exceeds the input.
    """

    input_px: int
    scale: float = 0.0
    search_scale: float = 1.0

    @classmethod
    def from_keypoints(
        cls, points_px: np.ndarray, image_size: np.ndarray, min_input_px: int, scale: float = 0.0
    ) -> Self:
        """Returns a crop that fits the labelled object, for any frame size.

        Args:
            points_px: [label, keypoint, 2] in image pixels.
            image_size: The [2] width and height of a typical image.
            min_input_px: The lower bound of `input_px`.
            scale: If non-zero, overrides the scale that is derived from `points_px`.
        """
        diameter_px, spacing_px = np.maximum(estimate_extent_px(points_px), 1)
        target_extent_px = max(_TARGET_EXTENT_PX, _EXTENT_PER_KEYPOINT_PX * points_px.shape[1])
        target_scale = max(target_extent_px / diameter_px, _MIN_KEYPOINT_SPACING_PX / spacing_px)
        scale = scale or float(min(1, target_scale, _MAX_EXTENT_PX / diameter_px))
        required_px = compute_window_px(points_px * scale) + _MARGIN_PX
        frame_side_px = image_size.max() * scale
        input_px = 8 * math.ceil(max(min_input_px, min(required_px, frame_side_px)) / 8)
        search_scale = 0.5 if frame_side_px > _LARGE_FRAME_RATIO * input_px else 1.0
        return cls(input_px, scale, search_scale)

    def covers_image(self, image_size: np.ndarray) -> bool:
        """Returns whether the input contains all of an image of [2] width and height."""
        return bool(np.round(image_size * self.scale).max() <= self.input_px)

    def is_identity(self, image_shape: tuple[int, ...]) -> bool:
        """Returns whether an image of `image_shape` is its own network input."""
        return image_shape == (self.input_px, self.input_px, 3) and self.scale in (0, 1)

    def __call__(self, image: np.ndarray, centre_px: np.ndarray) -> tuple[np.ndarray, Affine]:
        """Returns the uint16 input around the [2] `centre_px`, and `input_from_image`."""
        if not self.scale:
            input_from_image = compute_letterbox_transform(get_image_size(image), self.input_px)
            return letterbox_image(image, self.input_px), input_from_image
        scaled, scaled_from_image = downscale_image(image, self.scale)
        crop, origin_px = crop_image(scaled, scaled_from_image(centre_px[None])[0], self.input_px)
        return crop, scaled_from_image.translate(-origin_px)
