"""Estimates how far gamma and clipping shift a photo's edges, from the shape of its edge profile.

In linear light, any blur gives a profile that is point-symmetric about the edge. Gamma and clipping
break that symmetry. Shifts are of the detected edge, in pixels, towards the bright side.
"""

from typing import NamedTuple

import cv2
import numpy as np
import scipy.special

from planar_jax.edges import CLIPPING_LEVEL, find_edges
from planar_jax.geometry.complex_points import dot

_SCANNED_ROW_COUNT = 200
_MAX_PATCHES = 64
_MIN_PATCHES = 4
_TANGENT_OFFSETS_PX = np.arange(-5, 6)
_MAX_PATCH_RESIDUAL_PX = 0.3
_MAX_BLUR_PX = 20.0
_BINS_PER_BLUR = 6
_GAMMAS = np.geomspace(1 / 3, 3, 41)
_LINEAR_INDEX = len(_GAMMAS) // 2
MAX_GAIN = 1.4  # the true step over the visible one; beyond it, the inflection is not seen
_GAINS = np.linspace(MAX_GAIN, 1, 21)
# Two equal ranges of levels, as fractions of the visible step. Clipping narrows the upper one.
_LEVEL_BANDS = np.array([[0.35, 0.6], [0.7, 0.95]])
_MIN_BAND_PIXELS = 30
_MAX_BAND_PIXELS = 50_000
_PHASE_LAG_PX = 12
_MIN_PHASE_DIFFERENCE = 0.03  # of the step
_MIN_CLIPPED_BLUR_PX = 0.36  # a sharper edge reaches white within a pixel, and shows no slope
_SHIFT_PER_GAIN = 1.4  # of the blur, for a Gaussian step
_TAIL_FRACTIONS = np.array([0.05, 0.08, 0.12, 0.16])  # of the step, at which symmetry is tested
_SUBSET_COUNT = 6
_CONFIDENCE_SIGMAS = 3
_MIN_ASYMMETRY_MARGIN = 0.015  # of the blur
_MAX_SILHOUETTE_TEXTURE = 0.04  # the sigma of the dark side, as a fraction of the contrast


class Symmetry(NamedTuple):
    """The profile's asymmetry, after undoing each of a range of gammas.

    Attributes:
        asymmetries: [gamma] the midpoint of the tails minus the half level, in blurs.
        shifts_px: [gamma] the shift that the gamma would have caused.
        margin: The half-width of an asymmetry's confidence interval.
    """

    asymmetries: np.ndarray
    shifts_px: np.ndarray
    margin: float

    @property
    def asymmetry(self) -> float:
        """The asymmetry of the photo as it is."""
        return float(self.asymmetries[_LINEAR_INDEX])

    def estimate_shift_px(self, expected_asymmetry: float) -> tuple[float, float]:
        """Returns the size of the shift that explains an unexpected asymmetry, and a lower bound.

        Under a Gaussian blur a wide range of gammas explains it, so the nearest to 1 is taken.
        """
        errors = self.asymmetries - expected_asymmetry
        excess_errors = np.abs(errors) - np.abs(errors).min()
        excess_errors[errors * errors[_LINEAR_INDEX] <= 0] = 0
        sizes_px = np.abs(self.shifts_px - self.shifts_px[_LINEAR_INDEX])
        min_size_px = float(sizes_px[excess_errors <= self.margin].min())
        size_px = float(sizes_px[excess_errors <= self.margin / _CONFIDENCE_SIGMAS].min())
        return (size_px if min_size_px else 0.0), min_size_px


class EdgeResponse(NamedTuple):
    """What one photo's edge profile implies.

    Attributes:
        blur_px: The median blur.
        dark_level: The dark side's brightness, as a fraction of the bright side's.
        gain: The true step over the visible one, from 1 to `MAX_GAIN`, of the clipped edges.
        clipping_shift_px: The shift of a clipped edge.
        clipped_fraction: The fraction of the edges that are clipped.
        symmetry: Of the unclipped edges; None if most are clipped.
        is_reliable: False if the dark side has texture, or the gain could not be estimated.
    """

    blur_px: float
    dark_level: float
    gain: float
    clipping_shift_px: float
    clipped_fraction: float
    symmetry: Symmetry | None
    is_reliable: bool


class _Patches(NamedTuple):
    """Pixels around isolated edges. They are not interpolated, which would hide the asymmetry."""

    distances_px: np.ndarray  # [patch, pixel] from the detected edge, towards the bright side
    fractions: np.ndarray  # [patch, pixel] brightness, from 0 on the dark side to 1 on the bright
    dark: np.ndarray  # [patch] brightness
    bright: np.ndarray  # [patch] brightness

    def select(self, mask: np.ndarray) -> "_Patches":
        return _Patches(*(array[mask] for array in self))


def _find_strong_edges(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns [edge] complex pixels and unit normals of strong edges on a subset of the rows."""
    stride = max(len(image) // _SCANNED_ROW_COUNT, 1)
    steps = cv2.absdiff(image[4:-4:stride, 7:-1], image[4:-4:stride, 1:-7])
    rows, columns = np.divmod(np.flatnonzero(steps > 0.5 * steps.max()), steps.shape[1])
    # One pixel of each run, so that the profiles are independent.
    starts = np.flatnonzero(np.diff(rows * (steps.shape[1] + 1) + columns, prepend=-2) > 1)
    middles = (starts + np.append(starts[1:], len(rows))[: len(starts)] - 1) // 2
    count = min(len(middles), _MAX_PATCHES)
    indices = np.random.default_rng(0).choice(middles, count, replace=False)
    x, y = columns[indices] + 4, rows[indices] * stride + 4
    offset_y, offset_x = np.mgrid[-4:5, -4:5].reshape(2, -1)
    offsets = offset_x + 1j * offset_y
    patches = image[y[:, None] + offset_y, x[:, None] + offset_x]
    gradients = (patches * offsets * np.exp(-(np.abs(offsets) ** 2) / 5)).sum(axis=1)
    return x + 1j * y, np.exp(1j * np.angle(gradients))


def _sample_patches(image: np.ndarray) -> tuple[_Patches, float] | None:
    """Returns patches of smooth and isolated edges and their blur, or None if there are few."""
    pixels, normals = _find_strong_edges(image)
    if len(pixels) < _MIN_PATCHES:
        return None
    edges = find_edges(image, pixels, normals, 3)
    blur_px = min(float(np.median(edges.blur_px)), _MAX_BLUR_PX)
    normals = normals[:, None]
    centres = edges.pixels[:, None] + 1j * normals * _TANGENT_OFFSETS_PX
    directions = np.broadcast_to(normals, centres.shape)
    edges = find_edges(image, centres.ravel(), directions.ravel(), 2 + blur_px, max(blur_px, 1))
    # A parabola along the edge averages out the errors that depend on the pixel phase.
    offsets_px = dot(edges.pixels.reshape(centres.shape) - centres, normals)
    coefficients = np.polyfit(_TANGENT_OFFSETS_PX, offsets_px.T, 2)[..., None]
    residuals_px = offsets_px - np.polyval(coefficients, _TANGENT_OFFSETS_PX)
    mask = (edges.contrast > 0).reshape(centres.shape).all(axis=1)
    mask &= residuals_px.std(axis=1) < _MAX_PATCH_RESIDUAL_PX * max(blur_px, 1)
    if mask.sum() < _MIN_PATCHES:
        return None
    blur_px = min(float(np.median(edges.blur_px.reshape(centres.shape)[mask])), _MAX_BLUR_PX)

    half_length = int(np.ceil(4 * blur_px + 2))
    normal_offsets_px = np.arange(-half_length, half_length + 1)
    samples = np.round(centres[:, None] + normals[..., None] * normal_offsets_px[:, None])
    rows = samples.imag.astype(int).clip(0, image.shape[0] - 1)
    values = image[rows, samples.real.astype(int).clip(0, image.shape[1] - 1)].astype(float)
    dark = values[:, :2].mean(axis=(1, 2))
    bright = values[:, -2:].mean(axis=(1, 2))
    contrasts = np.maximum(bright - dark, 1e-9)
    # A second edge or a highlight adds to the total variation.
    variations = np.abs(np.diff(values.mean(axis=2))).sum(axis=1) / contrasts
    mask &= variations < 1.15 * min(np.median(variations[mask]), 2)
    if mask.sum() < _MIN_PATCHES:
        return None
    local = (samples.reshape(len(mask), -1) - centres.mean(axis=1, keepdims=True)) / normals
    slopes = 2 * coefficients[0] * local.imag + coefficients[1]
    distances_px = (local.real - np.polyval(coefficients, local.imag)) / np.hypot(1, slopes)
    fractions = (values.reshape(len(mask), -1) - dark[:, None]) / contrasts[:, None]
    return _Patches(distances_px, fractions, dark, bright).select(mask), blur_px


def _compute_asymmetries(patches: _Patches, blur_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Symmetry.asymmetries` and `Symmetry.shifts_px` of the mean profile."""
    distances_px = patches.distances_px.ravel()
    bins = ((distances_px - distances_px.min()) * _BINS_PER_BLUR / max(blur_px, 0.5)).astype(int)
    counts = np.bincount(bins)
    distances_px, fractions = (
        np.bincount(bins, values)[counts > 0] / counts[counts > 0]
        for values in (distances_px, patches.fractions.ravel())
    )
    # The probit of a profile is nearly linear, so it interpolates well between sparse bins.
    middle = np.abs(distances_px).argmin()
    fractions[middle:] = np.maximum.accumulate(fractions[middle:])
    fractions[middle::-1] = np.minimum.accumulate(fractions[middle::-1])
    probits = scipy.special.ndtri(fractions.clip(1e-3, 1 - 1e-3))
    dark_level = np.mean(patches.dark / patches.bright)
    linear_dark = dark_level ** _GAMMAS[:, None]
    linear_fractions = np.r_[0.5, _TAIL_FRACTIONS, 1 - _TAIL_FRACTIONS]
    levels = (linear_dark + (1 - linear_dark) * linear_fractions) ** (1 / _GAMMAS[:, None])
    level_probits = scipy.special.ndtri((levels - dark_level) / (1 - dark_level))
    crossings_px = np.interp(level_probits, probits, distances_px)
    asymmetries_px = crossings_px[:, 1:].mean(axis=1) - crossings_px[:, 0]
    return asymmetries_px / max(blur_px, 0.5), -crossings_px[:, 0]


def _estimate_symmetry(patches: _Patches, blur_px: float) -> Symmetry:
    """Returns the symmetry of `patches`, with a margin from the scatter between subsets."""
    count = min(_SUBSET_COUNT, len(patches.dark))
    subset_ids = np.arange(len(patches.dark)) % count
    subset_asymmetries = [
        _compute_asymmetries(patches.select(subset_ids == index), blur_px)[0][_LINEAR_INDEX]
        for index in range(count)
    ]
    margin = _CONFIDENCE_SIGMAS * np.std(subset_asymmetries, ddof=1) / np.sqrt(count)
    asymmetries, shifts_px = _compute_asymmetries(patches, blur_px)
    return Symmetry(asymmetries, shifts_px, float(np.hypot(margin, _MIN_ASYMMETRY_MARGIN)))


def _estimate_gain(image: np.ndarray, dark: float, blur_px: float) -> float | None:
    """Returns the gain of the clipped edges, or None if they have too few sub-pixel phases.

    The count of edge pixels in a range of levels is inversely proportional to the profile's slope
    there. It needs no edge position, whose errors would round the clipped corner.
    """
    if blur_px < _MIN_CLIPPED_BLUR_PX:
        return MAX_GAIN
    bands = dark + (1 - dark) * _LEVEL_BANDS
    indices = np.flatnonzero((image > float(bands.min())) & (image < float(bands.max())))
    indices = indices[:: len(indices) // _MAX_BAND_PIXELS + 1, None]
    width = image.shape[1]
    steps = np.outer([-1, 1], [1, width, width - 1, width + 1]).ravel()
    levels = image.take(indices)
    across = image.take(indices + steps * int(np.ceil(3 * blur_px + 2)), mode="clip")
    is_on_edge = (across.max(axis=1) > CLIPPING_LEVEL) & (across.min(axis=1) < bands.min())
    # An edge along a pixel axis or a diagonal repeats one phase, which would dominate the counts.
    differences = np.abs(image.take(indices + steps * _PHASE_LAG_PX, mode="clip") - levels)
    has_own_phase = differences.min(axis=1) > _MIN_PHASE_DIFFERENCE * (1 - dark)
    lower_count, _, upper_count = np.histogram(levels[is_on_edge & has_own_phase], bands.ravel())[0]
    if lower_count < _MIN_BAND_PIXELS:
        return None
    widths = np.diff(scipy.special.ndtri(_LEVEL_BANDS / _GAINS[:, None, None]))[..., 0]
    # The allowance keeps the counting error of a short edge from rejecting a mild overexposure.
    ratio = (upper_count + np.sqrt(upper_count) / 2) / lower_count
    return float(np.interp(ratio, widths[:, 1] / widths[:, 0], _GAINS))


def estimate_edge_response(image: np.ndarray) -> EdgeResponse | None:
    """Returns the response of `image` from `normalise_brightness`, or None if it has few edges."""
    sampled = _sample_patches(image)
    if sampled is None:
        return None
    patches, blur_px = sampled
    dark_levels = patches.dark / patches.bright
    dark_level = float(np.median(dark_levels))
    texture = 1.48 * np.median(np.abs(dark_levels - dark_level)) / (1 - dark_level)
    clipped_mask = patches.bright > CLIPPING_LEVEL
    gain: float | None = 1.0
    if clipped_mask.sum() >= _MIN_PATCHES:
        gain = _estimate_gain(image, float(np.median(patches.dark[clipped_mask])), blur_px)
    symmetry = None
    if clipped_mask.mean() < 0.5:
        symmetry = _estimate_symmetry(patches.select(~clipped_mask), blur_px)
    return EdgeResponse(
        blur_px=blur_px,
        dark_level=dark_level,
        gain=gain or 1.0,
        clipping_shift_px=_SHIFT_PER_GAIN * (1 - (gain or 1.0)) * blur_px,
        clipped_fraction=float(clipped_mask.mean()),
        symmetry=symmetry,
        is_reliable=bool(gain and texture < _MAX_SILHOUETTE_TEXTURE),
    )
