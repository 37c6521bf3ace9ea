"""Detects motion between a capture's photos, of the whole scene or of one object in it.

On metal, highlights and shadows leave a larger residual than motion does, so its size says little.
But they move with the lamp, whereas an outline is in the same pixels under most lamps. So the
photos are divided into two groups, and the edges that persist in the larger group are searched for
in the smaller. Motion is a shift that matches them significantly better than no shift does,
without increasing the residual.

An edge is a complex number with twice the gradient's angle, since its polarity varies with the
lamp, and with a length that saturates at 1.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import as_strided

from diss_jax.geometry import Region
from diss_jax.photometry import lambert

_MIN_PHOTO_COUNT = 4  # three photos leave no residual
_MAX_PHOTO_COUNT = 12
_MAX_PIXELS = 2_200_000  # larger photos are downscaled
_MIN_SIDE_PX = 32  # of the coarsest pyramid level
_MAX_SHIFT_PX = 10  # at each level
_WINDOW_PX = 48
_CELL_PX = 8  # the spacing of the windows
_PIXELS_PER_WINDOW = 30_000
_MIN_WINDOW_COUNT = 2
_MAX_SEARCH_POINTS = 250
_EDGE_GRADIENT = 0.04  # the change in log intensity per pixel at which an edge has half its length
_MIN_PERSISTENCE = 0.45  # the length of a group's mean edge
_MIN_SUPPORT = 0.3  # below this, an edge is unmatched
_ALIGNED_WINDOW_SUPPORT = 0.2  # above this, a match without a shift ends the search
_ALIGNED_FRAME_SUPPORT = 0.1
_MIN_GAIN_PX = 13  # the length of outline that the shift must match in addition
_MIN_Z_SCORE = 4.0  # of that gain
_MIN_SINGLE_PHOTO_Z_SCORE = 4.5  # no other photo averages out that one's highlights and shadows
_MIN_FRAME_Z_SCORE = 6
_MIN_OBJECT_SHIFT_PX = 2.2
_MIN_COARSE_SHIFT_PX = 4  # a finer level has tested less, where shading does not pass for an edge
_MIN_ORIENTATION_SPREAD = 0.2  # a straight edge may be a shadow's, which also shifts
_MAX_RESIDUAL_RATIO = 1.15

_SHIFTS_Y, _SHIFTS_X = np.indices((2 * _MAX_SHIFT_PX + 1,) * 2).reshape(2, -1) - _MAX_SHIFT_PX
_SHIFT_LENGTHS = np.hypot(_SHIFTS_X, _SHIFTS_Y)
_ZERO_SHIFTS = np.flatnonzero(_SHIFT_LENGTHS == 0)
_SMALL_SHIFTS = np.flatnonzero(_SHIFT_LENGTHS < 1.5)  # a lamp can displace one object's edges so


class Motion(NamedTuple):
    """A displacement between two groups of photos."""

    moved_indices: tuple[int, ...]  # one photo, or all photos from one on
    distance_px: float
    region: Region | None  # None if the whole scene moved
    z_score: float
    is_at_limit: bool  # of the search, so that the true distance may be larger


def _compute_edges(photos: np.ndarray) -> np.ndarray:
    """Returns [photo, height, width] complex edges, thinned, zero-padded by `_MAX_SHIFT_PX`."""
    smoothing = cv2.getGaussianKernel(3, 0.6).ravel()
    along = np.convolve(smoothing, [-1 / 2, 0, 1 / 2])
    across = np.convolve(smoothing, [3 / 16, 10 / 16, 3 / 16])  # Scharr's
    border = _MAX_SHIFT_PX
    edges = np.zeros(np.add(photos.shape, (0, 2 * border, 2 * border)), np.complex64)
    # The buffers are reused, since allocating costs more than the arithmetic.
    x, y, length, divisor, floor = np.full((5, *photos.shape[1:]), _EDGE_GRADIENT, np.float32)
    gradient = np.empty((*x.shape, 2), np.float32)
    for photo, interior in zip(photos, edges[:, border:-border, border:-border], strict=True):
        log_photo = lambert.compress_intensities(photo)
        cv2.sepFilter2D(log_photo, -1, along, across, x)
        cv2.sepFilter2D(log_photo, -1, across, along, y)
        cv2.dilate(cv2.magnitude(x, y, divisor), np.ones((3, 3), np.uint8), length)
        cv2.magnitude(length, floor, divisor)
        x /= divisor
        y /= divisor
        cv2.merge([x, y], gradient)
        np.square(gradient.view(np.complex64)[..., 0], out=interior)
    return edges


def _subsample_points(point_count: int) -> slice:
    return slice(None, None, point_count // _MAX_SEARCH_POINTS + 1)


def _is_aligned(support: np.ndarray, min_support: float) -> bool:
    """Returns whether edges are too few, or match well and best without a shift.

    Args:
        support: [shift, point] for `_SMALL_SHIFTS`.
        min_support: The mean support of a good match.
    """
    if support.shape[1] < _MIN_GAIN_PX:
        return True
    subset = support[:, _subsample_points(support.shape[1])]
    sums = subset.sum(axis=1)
    index = sums.argmax()
    return bool(index == len(sums) // 2 and sums[index] > min_support * subset.shape[1])


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """The persistent edges of the larger group of photos, and the edges of the smaller.

    Coordinates include the border of `_compute_edges`.
    """

    x: np.ndarray  # [point]
    y: np.ndarray  # [point] ascending
    directions: np.ndarray  # [point] unit edges, conjugated
    other_edges: np.ndarray  # [height, width] the sum over the smaller group
    is_other: np.ndarray  # [photo] whether it is in the smaller group

    def select_points(self, indices: np.ndarray | slice) -> "_Comparison":
        x, y, directions = self.x[indices], self.y[indices], self.directions[indices]
        return _Comparison(x, y, directions, self.other_edges, self.is_other)

    def compute_support(self, shift_indices: np.ndarray) -> np.ndarray:
        """Returns the [shift, point] agreement with the smaller group, from -1 to 1."""
        width = self.other_edges.shape[1]
        offsets = _SHIFTS_Y[shift_indices] * width + _SHIFTS_X[shift_indices]
        edges = self.other_edges.take(offsets[:, None] + (self.y * width + self.x))
        edges *= self.directions
        return edges.real / int(np.count_nonzero(self.is_other))

    def search_shift(self, min_shift_px: float) -> int:
        """Returns the index of the best shift that is at least `min_shift_px` long."""
        subset = self.select_points(_subsample_points(len(self.x)))
        edges = self.other_edges
        size = 2 * _MAX_SHIFT_PX + 1
        patches = as_strided(
            edges, (*np.subtract(edges.shape, size - 1), size, size), edges.strides * 2
        )
        patches = patches[subset.y - _MAX_SHIFT_PX, subset.x - _MAX_SHIFT_PX]
        patches = patches.reshape(len(patches), -1).view(np.float32)
        # NumPy's BLAS would start threads, which cost more than a product this small.
        weights = np.stack([subset.directions.real, subset.directions.imag])
        products = np.einsum("cp,ps->cs", weights, patches)
        scores = products[0, ::2] - products[1, 1::2]  # the real part
        return int(np.where(min_shift_px <= _SHIFT_LENGTHS, scores, -np.inf).argmax())


@dataclasses.dataclass(frozen=True)
class _Level:
    """One level of a capture's image pyramid."""

    photos: np.ndarray  # [photo, height, width] linear intensities, each with a mean of 1
    projector: np.ndarray  # from `lambert.build_residual_projector`
    is_finest: bool

    def _iterate_comparisons(
        self, includes_single_photos: bool
    ) -> Iterator[tuple[_Comparison, bool]]:
        """Yields each division of the photos, and whether it is into earlier and later ones.

        Each is valid until the next, since they share their arrays.
        """
        all_edges = _compute_edges(self.photos)
        photo_count = len(all_edges)
        indices = np.arange(photo_count)
        total = all_edges.sum(axis=0)

        def compare_groups(
            sums: np.ndarray,
            others: np.ndarray,
            is_other: np.ndarray,
            offsets: np.ndarray | None = None,
        ) -> _Comparison:
            """`sums` is for the larger group: at every pixel, or only at the flat `offsets`."""
            lengths = np.abs(sums)
            kept = np.flatnonzero(lengths > _MIN_PERSISTENCE * int(np.count_nonzero(~is_other)))
            y, x = np.divmod(kept if offsets is None else offsets[kept], total.shape[1])
            return _Comparison(x, y, sums.take(kept).conj() / lengths.take(kept), others, is_other)

        # One photo changes a sum's length by at most 1.
        offsets = np.flatnonzero(np.abs(total) > _MIN_PERSISTENCE * (photo_count - 1) - 1)
        earlier, later = np.zeros_like(total), np.empty_like(total)
        for count, edges in enumerate(all_edges[:-1], 1):
            earlier += edges
            np.subtract(total, earlier, out=later)
            if 2 * count >= photo_count:
                yield compare_groups(earlier, later, indices >= count), True
            if 2 * count <= photo_count:
                yield compare_groups(later, earlier, indices < count), True
            if includes_single_photos and count > 1:
                sums = total.take(offsets) - edges.take(offsets)
                yield compare_groups(sums, edges, indices == count - 1, offsets), False

    def _compute_residual(self, points: _Comparison, shift_index: int) -> float:
        """Returns the fit's mean residual around `points`, with the smaller group shifted."""
        photo_count, height, width = self.photos.shape
        x, y = (
            (values + shifts[_SMALL_SHIFTS, None]).ravel()
            + (points.is_other[:, None] * shifts[shift_index] - _MAX_SHIFT_PX)
            for values, shifts in ((points.x, _SHIFTS_X), (points.y, _SHIFTS_Y))
        )
        photo_indices = np.arange(photo_count)[:, None]
        values = self.photos[photo_indices, y.clip(0, height - 1), x.clip(0, width - 1)]
        residuals = self.projector @ lambert.compress_intensities(values)
        return float(np.linalg.norm(residuals, axis=0).mean())

    def _test_shift(self, points: _Comparison, region: Region | None) -> Motion | None:
        """Returns the motion of `points` in `region`, if it is significant."""
        static_shifts = _SMALL_SHIFTS if region else _ZERO_SHIFTS
        min_shift_px = _MIN_OBJECT_SHIFT_PX if region else 1
        shift_index = points.search_shift(min_shift_px if self.is_finest else _MIN_COARSE_SHIFT_PX)
        support = points.compute_support(np.append(static_shifts, shift_index))
        gains = support[-1] - support[support[:-1].sum(axis=1).argmax()]
        z_score = float(gains.sum() / (np.linalg.norm(gains) + 1e-9))
        min_z_score = _MIN_Z_SCORE if points.is_other.sum() > 1 else _MIN_SINGLE_PHOTO_Z_SCORE
        if gains.sum() < _MIN_GAIN_PX or z_score < (min_z_score if region else _MIN_FRAME_Z_SCORE):
            return None
        weights = support[-1].clip(0)
        if abs((weights * points.directions).sum()) > (1 - _MIN_ORIENTATION_SPREAD) * weights.sum():
            return None
        static_residual = self._compute_residual(points, _ZERO_SHIFTS[0])
        if self._compute_residual(points, shift_index) > _MAX_RESIDUAL_RATIO * static_residual:
            return None
        moved_indices = np.flatnonzero(points.is_other != points.is_other[0])
        distance_px = float(_SHIFT_LENGTHS[shift_index])
        is_at_limit = distance_px >= _MAX_SHIFT_PX
        return Motion(tuple(moved_indices.tolist()), distance_px, region, z_score, is_at_limit)

    def _find_windows(self, comparison: _Comparison, support: np.ndarray) -> Iterator[Region]:
        """Yields the windows that have the most edges without [shift, point] `support`."""
        is_unmatched = support.max(axis=0) < _MIN_SUPPORT
        if np.count_nonzero(is_unmatched) < _MIN_GAIN_PX:
            return
        rows, columns = np.floor_divide(comparison.other_edges.shape, _CELL_PX) + 1
        cells = (comparison.y // _CELL_PX * columns + comparison.x // _CELL_PX)[is_unmatched]
        counts: np.ndarray = np.bincount(cells, minlength=rows * columns).reshape(rows, columns)
        cell_count = _WINDOW_PX // _CELL_PX
        counts = cv2.blur(counts.astype(np.float32), (cell_count,) * 2, None, (-1, -1), 0)
        counts = cv2.GaussianBlur(counts, (0, 0), 1) * cell_count**2
        for _ in range(max(self.photos[0].size // _PIXELS_PER_WINDOW, _MIN_WINDOW_COUNT)):
            row, column = divmod(int(counts.argmax()), int(columns))
            if counts[row, column] < _MIN_GAIN_PX:
                return
            radius = cell_count // 2
            cv2.rectangle(
                counts, (column - radius, row - radius), (column + radius, row + radius), 0, -1
            )
            x, y = (index * _CELL_PX - _WINDOW_PX // 2 - _MAX_SHIFT_PX for index in (column, row))
            yield Region("", x, y, _WINDOW_PX, _WINDOW_PX)

    def find_motions(self, tests_frame: bool) -> tuple[list[Motion], bool]:
        """Returns the motions in this level's pixels, and whether the frame may have moved."""
        has_windows = min(self.photos.shape[1:]) >= 2 * _WINDOW_PX
        motions = []
        may_have_moved = False
        for comparison, is_chronological in self._iterate_comparisons(tests_frame):
            tests_windows = has_windows and is_chronological
            subset = slice(None) if tests_windows else _subsample_points(len(comparison.x))
            support = comparison.select_points(subset).compute_support(_SMALL_SHIFTS)
            if tests_frame and not _is_aligned(support, _ALIGNED_FRAME_SUPPORT):
                may_have_moved = True
                motions.append(self._test_shift(comparison, None))
            for window in self._find_windows(comparison, support) if tests_windows else ():
                x, y = window.x + _MAX_SHIFT_PX, window.y + _MAX_SHIFT_PX
                start, stop = comparison.y.searchsorted((y, y + _WINDOW_PX))
                columns = comparison.x[start:stop]
                indices = start + ((columns >= x) & (columns < x + _WINDOW_PX)).nonzero()[0]
                if not _is_aligned(support.take(indices, axis=1), _ALIGNED_WINDOW_SUPPORT):
                    motions.append(self._test_shift(comparison.select_points(indices), window))
        return list(filter(None, motions)), may_have_moved


def _downscale_photo(photo: np.ndarray, factor: int) -> np.ndarray:
    if factor == 1:
        return photo
    height, width = np.floor_divide(photo.shape, factor)
    cropped = photo[: height * factor, : width * factor]
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)


def find_motions(photos: Sequence[np.ndarray], lights: np.ndarray) -> list[Motion]:
    """Returns every significant motion, the best determined first.

    Args:
        photos: Each light's [height, width] linear intensities, in chronological order.
        lights: [light, 3] unit vectors.
    """
    scale = math.ceil(math.sqrt(photos[0].size / _MAX_PIXELS))
    if len(photos) < _MIN_PHOTO_COUNT or min(photos[0].shape) < scale * _MIN_SIDE_PX:
        return []
    indices = np.linspace(0, len(photos) - 1, min(len(photos), _MAX_PHOTO_COUNT)).astype(int)
    projector = lambert.build_residual_projector(lights[indices])
    pyramid = np.empty((len(indices), *np.floor_divide(photos[0].shape, scale)), np.float32)
    for index, normalised in zip(indices, pyramid, strict=True):
        normalised[:] = _downscale_photo(photos[index], scale)
        normalised *= 1 / (cv2.mean(normalised)[0] + 1e-12)
    motions = []
    finest_scale = scale
    tests_frame = True
    while min(pyramid[0].shape) >= (_MIN_SIDE_PX if tests_frame else 2 * _WINDOW_PX):
        level = _Level(pyramid, projector, scale == finest_scale)
        level_motions, may_have_moved = level.find_motions(tests_frame)
        if level.is_finest:  # an aligned frame has no larger shift to find
            tests_frame = may_have_moved or bool(level_motions)
        for motion in level_motions:
            region = motion.region and Region("", *(scale * value for value in motion.region[1:]))
            motions.append(
                motion._replace(
                    moved_indices=tuple(indices[list(motion.moved_indices)].tolist()),
                    distance_px=scale * motion.distance_px,
                    region=region and region.clip(np.array(photos[0].shape[::-1])),
                )
            )
        pyramid = np.array([_downscale_photo(photo, 2) for photo in pyramid])
        scale *= 2
    return sorted(motions, key=lambda motion: (motion.is_at_limit, -motion.z_score))
