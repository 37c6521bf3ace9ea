"""An image pyramid, from which crops are sampled at any scale without aliasing.

These functions accept NumPy arrays and JAX tracers, so that training and prediction agree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from diss_jax.geometry import Affine, pad_to_multiple


def _halve_image(image: Any) -> Any:
    """Returns the rounded 2 x 2 means of an even-sized [height, width, 3] image, in its dtype."""
    xp = image.__array_namespace__()
    height, width = (side_px // 2 for side_px in image.shape[:2])
    rows = image.reshape(height, 2, -1)
    row_sums = rows[:, 0].astype(np.float32) + rows[:, 1].astype(np.float32)
    pairs = row_sums.reshape(height, width, 6)
    return xp.floor((pairs[..., :3] + pairs[..., 3:]) / 4 + 0.5).astype(image.dtype)


def build_levels(image: Any, max_level: int) -> list[Any]:
    """Returns levels 0 to `max_level` of a [height, width, 3] image; each halves the last."""
    levels = [image]
    for _ in range(max_level):
        levels.append(_halve_image(pad_to_multiple(levels[-1], 2)))
    return levels


def get_level_transform(level: int) -> Affine:
    """Returns the map from image pixels to the pixels of a pyramid level."""
    scale = np.full(2, 0.5**level)
    return Affine(scale, (scale - 1) / 2)


class Pyramid(NamedTuple):
    """Consecutive levels in one flat array, so that a traced index can select among them."""

    values: Any  # [value]
    layout: np.ndarray  # [level, 4]: the offset in `values`, width, height and pixel pitch
    gain: int  # multiplies the values of a crop

    @classmethod
    def from_levels(cls, levels: Sequence[Any], level_range: range, gain: int) -> Self:
        """Returns the part of `build_levels`' result that `level_range` selects."""
        selected = [levels[level] for level in level_range]
        offsets = np.cumsum([0, *(image.size for image in selected)])
        layout = [
            (offset, image.shape[1], image.shape[0], 2**level)
            for offset, image, level in zip(offsets, selected, level_range, strict=False)
        ]
        xp = selected[0].__array_namespace__()
        values = xp.concatenate([image.reshape(-1) for image in selected])
        return cls(values, np.array(layout, np.int32), gain)

    def sample_crop(
        self, centre_px: Any, step_px: Any, side_px: int, level_range: range
    ) -> tuple[Any, Any]:
        """Samples a square bilinearly, with edge padding.

        Args:
            centre_px: [2] in image pixels.
            step_px: The scalar distance between samples, in image pixels.
            side_px: The number of samples along each side.
            level_range: The levels to choose from; the coarsest that resolves `step_px` is used.

        Returns:
            The float32 [side_px, side_px, 3] crop, and the [2] position of its first sample. For
            a step of 1, that is a whole pixel, so that pixels are copied without interpolation.
        """
        xp = self.values.__array_namespace__()
        layouts = self.layout[np.isin(self.layout[:, 3], 2 ** np.array(level_range))]
        layout = xp.asarray(layouts[0])
        for coarser_layout in layouts[1:]:
            layout = xp.where(step_px >= coarser_layout[3], coarser_layout, layout)
        size = layout[1:3, None]
        origin_px = centre_px - step_px * (side_px - 1) / 2
        origin_px = xp.where(step_px == 1, xp.floor(origin_px + 0.5), origin_px)
        image_px = origin_px[:, None] + step_px * xp.arange(side_px, dtype=np.float32)[None]
        level_px = (image_px + 0.5) / layout[3].astype(np.float32) - 0.5
        level_px = xp.minimum(xp.maximum(level_px, 0), (size - 1).astype(np.float32))
        fractions = (level_px - xp.floor(level_px)).astype(np.float32)
        lower = xp.floor(level_px).astype(np.int32)
        upper = xp.minimum(lower + 1, size - 1)

        # Columns and channels form one axis, which is long enough to vectorise.
        channels = xp.arange(3, dtype=np.int32)[None]
        left, right = ((3 * x[0][:, None] + channels).reshape(1, -1) for x in (lower, upper))
        x_fractions = xp.broadcast_to(fractions[0][:, None], (side_px, 3)).reshape(1, -1)

        def interpolate_rows(y: Any) -> Any:
            starts = layout[0] + 3 * layout[1] * y[:, None]
            first = xp.take(self.values, starts + left, mode="clip").astype(np.float32)
            second = xp.take(self.values, starts + right, mode="clip").astype(np.float32)
            return first + (second - first) * x_fractions

        top = interpolate_rows(lower[1])
        crop = top + (interpolate_rows(upper[1]) - top) * fractions[1][:, None]
        return self.gain * crop.reshape(side_px, side_px, 3), origin_px
