"""Finds the shadows that studs cast on the sheet: a coarse search, and sub-pixel edge calipers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from planar_jax.calibration.world_camera import WorldCamera

_RADIUS_FRACTIONS = 0.06 * 1.35 ** np.arange(10)  # candidate radii, relative to the stud's length
# Offsets from the tip's shadow, along and across the shadow, in radii.
_DARK_OFFSETS = np.array([(-0.2, 0), (-1, 0.65), (-1, -0.65)])
_LIT_OFFSETS = np.array([(1.5, 0), (1.5, 0), (-1, 1.35), (-1, -1.35)])
_LEVEL_GRID = np.indices((9, 9)).reshape(2, -1).T / 4 - 1

SEARCH_SAMPLES = 7  # a caliper finds edges up to this many samples from its centre
_EDGE_SAMPLES = 5  # on each side of an edge; the outer two give the dark and the lit level
_CALIPER_OFFSETS = np.arange(-SEARCH_SAMPLES - _EDGE_SAMPLES, SEARCH_SAMPLES + _EDGE_SAMPLES + 1)
_EDGE_KERNEL = np.array([-1, -2, -3, -4, -4, 0, 4, 4, 3, 2, 1], np.float32)
_LIT_RANGE = (0.4, 2.0)  # relative to the sheet's level; other values are not the sheet
_MAX_DARK_FRACTION = 0.7  # of the lit level


@dataclasses.dataclass(frozen=True)
class View:
    """One camera's capture of a batch of studs.

    Attributes:
        photos: [light, height, width] float32, linear.
        lights: [light, 3] unit vectors towards the lights, in the world frame.
        points_px: [stud, 2, 2] bases and tips; NaN for a stud that this view does not show.
        sigma_px: [stud, 2] their standard deviations.
    """

    camera: WorldCamera
    photos: np.ndarray
    lights: np.ndarray
    points_px: np.ndarray
    sigma_px: np.ndarray

    @property
    def stud_mask(self) -> np.ndarray:
        """[stud] whether this view shows the stud."""
        return np.isfinite(self.points_px).all(axis=(1, 2))

    def sample_photos(self, pixels: np.ndarray) -> np.ndarray:
        """Interpolates each photo at [stud, light, ..., 2] pixels; NaN outside the photo."""
        maps = np.fmax(pixels, -9, dtype=np.float32).reshape(*pixels.shape[:2], -1, 2)
        samples = [
            cv2.remap(photo, maps[:, index], None, cv2.INTER_LINEAR, borderValue=np.nan)
            for index, photo in enumerate(self.photos)
        ]
        return np.stack(samples, axis=1).reshape(pixels.shape[:-1])

    @functools.cached_property
    def field_centre_mm(self) -> np.ndarray:
        """The [3] point of the plane at the photos' centre, where the lights were measured."""
        return self.unproject_pixels(np.divide(self.photos[0].shape[::-1], 2))

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the plane's [..., 3] points at [..., 2] pixels. A NaN pixel counts as (0, 0)."""
        points_mm = self.camera.unproject_pixels(np.nan_to_num(pixels).reshape(-1, 2))
        return points_mm.reshape(*pixels.shape[:-1], 3)

    def approximate_pixels(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns roughly the [..., 2] pixels of [..., 3] points, and their derivatives.

        Those are [..., plane axis, pixel axis], by the ray's position on the calibrated plane.
        """
        centre_mm = self.camera.centre_mm
        rays = points_mm - centre_mm
        plane_points_mm = centre_mm[:2] - rays[..., :2] * (centre_mm[2] / rays[..., 2:])
        plane_points_mm = np.fmin(np.fmax(plane_points_mm, -1e6), 1e6).reshape(-1, 2)
        pixels, jacobians = self.camera.approximate_pixels(plane_points_mm)
        return pixels.reshape(*rays.shape[:-1], 2), jacobians.reshape(*rays.shape[:-1], 2, 2)

    def compute_errors(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the [..., 3, source] calibration errors of `unproject_pixels`."""
        errors_mm = self.camera.compute_plane_errors_mm(np.nan_to_num(pixels).reshape(-1, 2))
        return errors_mm.reshape(*pixels.shape[:-1], 3, -1)

    def compute_jacobians(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [..., plane axis, pixel axis] derivatives of `unproject_pixels`."""
        jacobians = self.camera.compute_plane_jacobians(np.nan_to_num(pixels).reshape(-1, 2))
        return jacobians[:, :2].reshape(*pixels.shape, 2)

    def measure_sheet_levels(self, lengths_mm: np.ndarray) -> np.ndarray:
        """Returns the [stud, light] median brightness within a stud's length of each base."""
        bases_px = self.points_px[:, 0]
        pixel_from_plane = np.linalg.inv(self.compute_jacobians(bases_px))
        pixels = bases_px[:, None] + lengths_mm[:, None, None] * _LEVEL_GRID @ pixel_from_plane.mT
        pixels = np.nan_to_num(pixels).clip(0, np.subtract(self.photos[0].shape[::-1], 2))
        samples = self.sample_photos(pixels[:, None].repeat(len(self.lights), axis=1))
        return np.maximum(np.median(samples, axis=-1), 1e-9)


class ShadowMatch(NamedTuple):
    """The best candidates of `search_shadows`."""

    tips_mm: np.ndarray  # [stud, 3]
    radii_mm: np.ndarray  # [stud]


def _score_candidates(
    view: View, levels: np.ndarray, bases_mm: np.ndarray, tips_mm: np.ndarray, radii_mm: np.ndarray
) -> np.ndarray:
    """Returns the [stud, tip, radius] contrast between each candidate's shadows and the sheet."""
    heights_mm = (tips_mm - bases_mm[:, None])[:, None, :, 2:]
    slopes = (view.lights / view.lights[:, 2:])[None, :, None]
    shadows_mm = tips_mm[:, None] - heights_mm * slopes  # [stud, light, tip, 3]
    shadows_px = view.approximate_pixels(shadows_mm)[0][:, :, :, None, None]
    directions = np.exp(1j * np.angle(-view.lights[:, :2] @ [1, 1j]))
    offsets = directions[:, None] * (np.vstack([_DARK_OFFSETS, _LIT_OFFSETS]) @ [1, 1j])
    pixel_from_plane = np.linalg.inv(view.compute_jacobians(view.points_px[:, 0]))
    offsets_px = np.stack([offsets.real, offsets.imag], axis=-1) @ pixel_from_plane[:, None].mT
    offsets_px = offsets_px[:, :, None, None] * radii_mm[:, None, None, :, None, None]
    samples = view.sample_photos(shadows_px + offsets_px)
    samples = np.minimum(samples / levels[..., None, None, None], 1)
    dark, lit = np.split(samples, [len(_DARK_OFFSETS)], axis=-1)
    contrasts = np.nan_to_num(lit.mean(axis=-1) - dark.mean(axis=-1))
    return contrasts.clip(0).sum(axis=1) * view.stud_mask[:, None, None]


def search_shadows(
    views: Sequence[View],
    levels: Sequence[np.ndarray],
    bases_mm: np.ndarray,
    tips_mm: np.ndarray,
    lengths_mm: np.ndarray,
) -> ShadowMatch:
    """Returns the tip and the radius whose shadows on a level sheet best match the photos.

    Args:
        views: The captures.
        levels: Each view's `measure_sheet_levels`.
        bases_mm: [stud, 3].
        tips_mm: [stud, candidate, 3].
        lengths_mm: [stud] nominal lengths.
    """
    radii_mm = lengths_mm[:, None] * _RADIUS_FRACTIONS
    scores = sum(
        _score_candidates(view, view_levels, bases_mm, tips_mm, radii_mm)
        for view, view_levels in zip(views, levels, strict=True)
    )
    best_indices = np.reshape(scores, (len(bases_mm), -1)).argmax(axis=1)
    tip_indices, radius_indices = np.divmod(best_indices, len(_RADIUS_FRACTIONS))
    stud_indices = np.arange(len(bases_mm))
    return ShadowMatch(tips_mm[stud_indices, tip_indices], radii_mm[stud_indices, radius_indices])


def locate_edges(
    view: View, levels: np.ndarray, centres_px: np.ndarray, steps_px: np.ndarray
) -> np.ndarray:
    """Returns each caliper's strongest edge from shadow to lit sheet, or NaN.

    Args:
        view: The capture.
        levels: Its `measure_sheet_levels`.
        centres_px: [stud, light, caliper, 2].
        steps_px: The same shape: the step between samples, pointing out of the shadow.
    """
    # As complex numbers, the products run along the samples, which is several times faster.
    centres, steps = (
        array.astype(np.float32).view(np.complex64) for array in (centres_px, steps_px)
    )
    pixels = (centres + steps * _CALIPER_OFFSETS.astype(np.float32))[..., None].view(np.float32)
    profiles = view.sample_photos(pixels) / levels[..., None, None].astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(profiles, len(_EDGE_KERNEL), axis=-1)
    # The cap stops a highlight from outscoring the shadow's edge.
    capped = np.minimum(profiles, 1).reshape(-1, len(_CALIPER_OFFSETS))
    responses = cv2.filter2D(capped, -1, _EDGE_KERNEL[None])[:, _EDGE_SAMPLES:-_EDGE_SAMPLES]
    indices = np.fmax(responses, 0).argmax(axis=1).reshape(profiles.shape[:-1])
    window = windows[*np.indices(indices.shape, sparse=True), indices]
    dark = (window[..., 0] + window[..., 1]) / 2
    lit = (window[..., -1] + window[..., -2]) / 2
    is_edge = (lit > _LIT_RANGE[0]) & (lit < _LIT_RANGE[1]) & (dark < _MAX_DARK_FRACTION * lit)
    is_edge &= (indices > 0) & (indices < 2 * SEARCH_SAMPLES)
    # The edge is where a step between the two levels has the same integral as the profile.
    contrast = np.where(is_edge, lit - dark, np.nan)
    lit_fractions = (window[..., 2:-2] - dark[..., None]) / contrast[..., None]
    offsets = indices - SEARCH_SAMPLES + (0.5 - lit_fractions.clip(0, 1)).sum(axis=-1)
    return centres_px + offsets[..., None] * steps_px
