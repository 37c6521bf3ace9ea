"""Proposes coarse poses of a template, for `alignment` to refine."""

import math

import cv2
import numpy as np

from planar_jax.geometry.complex_points import convert_to_xy, dot
from planar_jax.geometry.contours import Contours

_RING_COUNT = 8
_ANGLE_BIN_RANGE = (64, 512)
_ANGLE_SMOOTHING_BINS = 1.0
_MIN_PEAK_FRACTION = 0.7  # of the highest peak
_MAX_PEAKS_PER_SIDE = 64
_HOUGH_ROTATION_BINS = 120
_HOUGH_CELLS_PER_RADIUS = 8
_MAX_HOUGH_CELLS_PER_SIDE = 160
_MAX_VOTING_POINTS = 100
_VOTES_PER_CHUNK = 500_000
_MAX_HOUGH_PEAKS = 16


class PolarCorrelator:
    """Scores every rotation of a template about an object's centroid, by circular correlation.

    The descriptor is the contours' change of radius in each ring and sector. It is 0 on a
    concentric circle, so that a small key or hole determines the rotation of a round part.
    """

    def __init__(
        self, contours: Contours, centre: complex, radius: float, pixel_size: float
    ) -> None:
        self._radius = radius
        bin_count = 2 ** round(math.log2(math.pi * radius / pixel_size))
        self._bin_count = int(np.clip(bin_count, *_ANGLE_BIN_RANGE))
        owners = np.zeros(len(contours.points), int)
        spectrum = self._compute_spectra(contours.points - centre, contours.steps, owners)
        frequencies = 2 * np.pi * np.fft.rfftfreq(self._bin_count)
        self._filter = spectrum.conj() * np.exp(-((frequencies * _ANGLE_SMOOTHING_BINS) ** 2))

    def _compute_spectra(
        self, offsets: np.ndarray, steps: np.ndarray, owners: np.ndarray
    ) -> np.ndarray:
        """Returns [object, ring, frequency] descriptors."""
        bin_count = self._bin_count
        midpoints = offsets + steps / 2
        radii = np.abs(midpoints) + 1e-30
        radial_steps = dot(steps, midpoints) / radii
        rings = np.minimum(radii / self._radius * (_RING_COUNT - 2), _RING_COUNT - 2)
        sectors = np.rint(np.angle(midpoints) * bin_count / (2 * np.pi)).astype(int) % bin_count
        bins = (owners * _RING_COUNT + rings.astype(int)) * bin_count + sectors
        size = (owners[-1] + 1) * _RING_COUNT * bin_count
        outer_weights = radial_steps * (rings % 1)
        histograms = np.bincount(bins, radial_steps - outer_weights, size)
        histograms += np.bincount(bins + bin_count, outer_weights, size)
        return np.fft.rfft(histograms.reshape(-1, _RING_COUNT, bin_count))

    def correlate_objects(
        self, offsets: np.ndarray, steps: np.ndarray, owners: np.ndarray
    ) -> np.ndarray:
        """Returns [object, side, rotation] scores; side 1 is the object with y negated.

        Args:
            offsets, steps: [vertex] from the object's centroid, and to the next vertex.
            owners: [vertex] non-decreasing object indices.
        """
        spectra = self._compute_spectra(offsets, steps, owners)
        # Mirroring reverses the angle and, as the material stays on the right, every step.
        sides = np.stack([spectra, -spectra.conj()], axis=1)
        return np.fft.irfft((sides * self._filter).sum(axis=2))

    def _convert_to_rotations(self, bins: np.ndarray) -> np.ndarray:
        return np.exp(2j * np.pi * bins / self._bin_count)

    def find_best_rotations(self, scores: np.ndarray) -> np.ndarray:
        """Returns the [object] best rotation without mirroring."""
        return self._convert_to_rotations(scores[:, 0].argmax(axis=1))

    def find_peak_rotations(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the [peak] object index, rotation and mirroring of each side's best peaks."""
        is_peak = (scores > np.roll(scores, 1, -1)) & (scores >= np.roll(scores, -1, -1))
        is_peak &= scores >= _MIN_PEAK_FRACTION * scores.max(axis=(1, 2), keepdims=True)
        peak_scores = np.where(is_peak, scores, -np.inf)
        is_peak &= scores >= np.sort(peak_scores)[..., -_MAX_PEAKS_PER_SIDE, None]
        np.put_along_axis(is_peak, scores.argmax(axis=-1, keepdims=True), True, -1)
        rows, sides, bins = np.nonzero(is_peak)
        return rows, self._convert_to_rotations(bins), sides == 1


def propose_hough_poses(
    template_offsets: np.ndarray,
    template_normals: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    spacing: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [peak] complex rotations and centres of a generalised Hough transform.

    Each pair of a template point and one of `points`, about `spacing` apart, votes for one pose.
    """
    radius = np.abs(template_offsets).max()
    points_xy = convert_to_xy(points)
    origin = complex(*points_xy.min(axis=0)) - radius * (1 + 1j)
    extent = np.ptp(points_xy, axis=0) + 2 * radius
    cell_size = max(radius / _HOUGH_CELLS_PER_RADIUS, extent.max() / _MAX_HOUGH_CELLS_PER_SIDE)
    column_count, row_count = (extent // cell_size).astype(int) + 2

    template_stride = math.ceil(len(template_offsets) / _MAX_VOTING_POINTS)
    template_normals = template_normals[::template_stride]
    # From the centre to each point, in cells, in the frame of that point's normal.
    offsets = template_offsets[::template_stride] * template_normals.conj() / cell_size
    stride = max(int(cell_size / spacing / 4), 1)
    points, normals = points[::stride, None], normals[::stride, None]
    votes = np.zeros(row_count * column_count * _HOUGH_ROTATION_BINS, np.float32)
    chunk_size = _VOTES_PER_CHUNK // len(offsets)
    for start in range(0, len(points), chunk_size):
        chunk = slice(start, start + chunk_size)
        turns = (np.angle(normals[chunk]) - np.angle(template_normals)) / (2 * np.pi)
        bins = np.rint(turns * _HOUGH_ROTATION_BINS).astype(int) % _HOUGH_ROTATION_BINS
        cells = (points[chunk] - origin) / cell_size - normals[chunk] * offsets
        indices = (bins * row_count + cells.imag.astype(int)) * column_count
        indices += cells.real.astype(int)
        votes += np.bincount(indices.ravel(), minlength=len(votes))

    scores = votes.reshape(_HOUGH_ROTATION_BINS, -1)
    scores = scores + np.roll(scores, 1, axis=0) + np.roll(scores, -1, axis=0)
    # The 2x2 filter merges each cell with its upper and left neighbours.
    scores = cv2.blur(scores.reshape(-1, column_count), (2, 2))
    is_local_max = scores == cv2.dilate(scores, np.ones((3, 3)))
    volume = scores.reshape(_HOUGH_ROTATION_BINS, -1)
    is_best_rotation = (volume >= np.roll(volume, 1, 0)) & (volume >= np.roll(volume, -1, 0))
    peaks = np.flatnonzero(
        is_local_max.ravel() & is_best_rotation.ravel() & (volume.ravel() > volume.max() / 2)
    )
    peaks = peaks[np.argsort(-scores.ravel()[peaks], kind="stable")[:_MAX_HOUGH_PEAKS]]
    shape = _HOUGH_ROTATION_BINS, row_count, column_count
    peak_bins, rows, columns = np.unravel_index(peaks, shape)
    rotations = np.exp(2j * np.pi * peak_bins / _HOUGH_ROTATION_BINS)
    return rotations, origin + cell_size * (columns + 1j * rows)
