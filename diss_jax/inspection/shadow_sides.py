"""Finds spatter on a stud from the sides of its shadows, which show what the cameras cannot see.

Each candidate is a sphere on the stud's surface, and predicts a protrusion in several shadows.
Spatter on the sheet distorts only the shadow that touches it, so either two lamps must agree, or
the other lamps' photos must show plain sheet there.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from diss_jax.inspection import stud_model
from diss_jax.inspection.shadow_edges import View
from diss_jax.inspection.stud_model import BASE, TIP, Lighting, normalise_vectors

_HEIGHT_FRACTIONS = np.linspace(0, 1, 33)  # of the calipers and the candidates, from base to tip
_AZIMUTHS = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_KERNEL_RADIUS = 10  # in calipers
_MIN_SIDE_EDGES = 12  # for a side's own baseline
_SPATTER_RADIUS = 0.27  # relative to the stud's
# A score is a reduction in the squared residual. One shadow of a whole sphere gives 1.
_MIN_SCORE = 0.6
_MIN_CONFIRMED_SCORE = 0.25
_MAX_CLEARED_SCORE = -0.25
_SHEET_GRID = np.mgrid[-1.5:1.5:9j, -1.5:1.5:9j, :1].reshape(3, -1).T  # in the spatter's radii
_MAX_SHEET_CONTRAST = 0.12


def _compute_medians(values: np.ndarray, min_count: int = 1) -> np.ndarray:
    """Returns the [..., 1] medians without NaNs, or 0 for fewer than `min_count` values."""
    counts = np.isfinite(values).sum(axis=-1, keepdims=True)
    medians = np.take_along_axis(np.sort(values), counts // 2, axis=-1)
    return np.where(counts >= min_count, medians, 0)


def _measure_contrast(view: View, points_mm: np.ndarray) -> float:
    """Returns the photos' median coefficient of variation at [1, point, 3] points, or NaN."""
    pixels = view.approximate_pixels(points_mm)[0]
    (samples,) = view.sample_photos(pixels[:, None].repeat(len(view.lights), axis=1))
    return float(np.median(samples.std(axis=1) / (samples.mean(axis=1) + 1e-9)))


class SpatterScores(NamedTuple):
    """One stud's candidates. The leading axes are [height, azimuth]."""

    centres_mm: np.ndarray  # [..., 3]
    scores: np.ndarray  # negative where the shadows contradict the candidate
    confirmed_scores: np.ndarray  # without the lamp that supports it most
    lights: np.ndarray  # [..., 3] towards that lamp
    stud_radius_mm: float

    def locate_spatter(self, views: Sequence[View], parameters: np.ndarray) -> np.ndarray | None:
        """Returns the [3] centre of a significant candidate, given the stud's `parameters`."""
        index = np.unravel_index(self.confirmed_scores.argmax(), self.scores.shape)
        if self.confirmed_scores[index] > _MIN_CONFIRMED_SCORE:
            return self.centres_mm[index]
        index = np.unravel_index(self.scores.argmax(), self.scores.shape)
        if not self.scores[index] > _MIN_SCORE:
            return None
        centre_mm = self.centres_mm[index]
        origin_mm = centre_mm.reshape(1, 1, 1, 3)
        shadow_mm = stud_model.intersect_sheet(parameters[None], origin_mm, self.lights[index])
        points_mm = shadow_mm[0] + _SPATTER_RADIUS * self.stud_radius_mm * _SHEET_GRID
        contrasts = [_measure_contrast(view, points_mm) for view in views]
        return centre_mm if any(item < _MAX_SHEET_CONTRAST for item in contrasts) else None

    def is_background(self, origin_mm: np.ndarray, target_mm: np.ndarray) -> bool:
        """Returns whether a ray misses the stud, and the shadows exclude spatter along it."""
        offsets_mm = np.cross(self.centres_mm - origin_mm, normalise_vectors(target_mm - origin_mm))
        axis_mm = offsets_mm.mean(axis=1)
        if np.linalg.norm(axis_mm, axis=-1).min() < self.stud_radius_mm:
            return False
        distances_mm = np.linalg.norm(offsets_mm, axis=-1)
        is_near = distances_mm < distances_mm.min() + _SPATTER_RADIUS * self.stud_radius_mm / 2
        return bool(self.scores[is_near].max() < _MAX_CLEARED_SCORE)


class ShadowSides(NamedTuple):
    """The predicted sides of a cylinder's shadows. A caliper's index is side * height."""

    points_mm: np.ndarray  # [stud, shadow, caliper, 3] on the sheet
    normals: np.ndarray  # the same shape: out of the shadow, and perpendicular to the light
    lights: np.ndarray  # [stud, shadow, 3]
    axis_points_mm: np.ndarray  # [stud, height, 3]
    radii_mm: np.ndarray  # [stud]

    @classmethod
    def from_parameters(cls, parameters: np.ndarray, lighting: Lighting) -> Self:
        lights = lighting.compute_directions(parameters)
        shafts_mm = parameters[:, None, TIP] - parameters[:, None, BASE]
        axis_points_mm = parameters[:, None, BASE] + _HEIGHT_FRACTIONS[:, None] * shafts_mm
        radii_mm = stud_model.compute_radii(parameters).clip(1e-3)
        signs = np.repeat([1, -1], len(_HEIGHT_FRACTIONS))[:, None]
        normals = signs * normalise_vectors(np.cross(lights, shafts_mm))[:, :, None]
        contacts_mm = np.tile(axis_points_mm, (2, 1))[:, None]
        contacts_mm = contacts_mm + radii_mm[:, None, None, None] * normals
        points_mm = stud_model.intersect_sheet(parameters, contacts_mm, lights[:, :, None])
        return cls(points_mm, normals, lights, axis_points_mm, radii_mm)

    def score_spatter(self, offsets_mm: np.ndarray, lighting: Lighting) -> list[SpatterScores]:
        """Returns each stud's scores, given the edges' offsets along `normals`, or NaN for none."""
        stud_count, height_count, _ = self.axis_points_mm.shape
        lamp_mask = lighting.lamp_mask.T.astype(float)
        shadow_indices = lamp_mask.argmax(axis=1)
        with np.errstate(invalid="ignore"):  # 0 / 0 where no view has the edge
            offsets_mm = (
                lamp_mask @ np.nan_to_num(offsets_mm) / (lamp_mask @ np.isfinite(offsets_mm))
            )
        # From here on, lengths are in stud radii, and the axes are [stud, lamp, side, ...].
        radii_mm = self.radii_mm[:, None, None, None]
        widths = 1 + offsets_mm.reshape(stud_count, -1, 2, height_count) / radii_mm
        steps_mm = (self.axis_points_mm[:, 1] - self.axis_points_mm[:, 0])[:, None, None]
        axes = normalise_vectors(steps_mm)
        lights = self.lights[:, shadow_indices, None]
        normals = self.normals[:, shadow_indices, ::height_count]
        sines = np.vecdot(lights, axes)[..., None].clip(0.01, 0.99)
        steps = np.sqrt(1 - sines**2) * np.vecdot(steps_mm, axes)[..., None] / radii_mm
        distances = steps * np.arange(-_KERNEL_RADIUS, _KERNEL_RADIUS + 1)  # across the light

        # A head or a collar widens all shadows, by the envelope of its cross-sections' ellipses.
        profiles = _compute_medians(widths.reshape(stud_count, -1, height_count).mT)[..., 0]
        squares = (
            _slide_kernel(profiles[:, None, None] ** 2) - (distances / sines)[..., None, :] ** 2
        )
        protrusions = widths - np.sqrt(squares.max(axis=-1))
        protrusions -= _compute_medians(protrusions, _MIN_SIDE_EDGES)

        first_axes = normalise_vectors(np.cross([0, 1, 0], axes))
        radials = np.cos(_AZIMUTHS)[:, None] * first_axes
        radials += np.sin(_AZIMUTHS)[:, None] * np.cross(axes, first_axes)  # [stud, 1, azimuth, 3]
        shifts = sines * (np.cross(axes, normals[:, :, :1]) @ radials.mT)
        squares = _SPATTER_RADIUS**2 - (distances[..., None] + shifts[..., None, :]) ** 2
        kernels = (np.sqrt(squares.clip(0)) + (normals @ radials.mT)[..., None, :] - 1).clip(0)
        observed = _slide_kernel(np.nan_to_num(protrusions).clip(0, _SPATTER_RADIUS))
        scores = 2 * observed @ kernels - _slide_kernel(np.isfinite(protrusions)) @ kernels**2
        scores = scores.sum(axis=2) * steps / (4 / 3 * _SPATTER_RADIUS**3)
        totals = scores.sum(axis=1)
        return list(
            map(
                SpatterScores,
                self.axis_points_mm[:, :, None] + radii_mm * radials,
                totals,
                totals - scores.max(axis=1).clip(0),
                lights[np.arange(stud_count)[:, None, None], scores.argmax(axis=1), 0],
                self.radii_mm.tolist(),
            )
        )


def _slide_kernel(values: np.ndarray) -> np.ndarray:
    """Returns the zero-padded [..., height, kernel] windows of [..., height] `values`."""
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(_KERNEL_RADIUS, _KERNEL_RADIUS)])
    return sliding_window_view(padded, 2 * _KERNEL_RADIUS + 1, axis=-1)
