"""A calibration that measures with the paper's network, within the range of its training pairs."""

import dataclasses
import functools
import math
from typing import Self, override

import numpy as np
import scipy.spatial

from metrology_core.errors import InputError
from planar_jax.calibration.distances import MISSING_POINT, OK, OUTSIDE_TRAINING, Calibration
from planar_jax.mlp.network import DistanceNetwork, Params, predict_distances_mm

_RELATIVE_LENGTH_MARGIN = 0.02


@dataclasses.dataclass(frozen=True)
class NetworkCalibration(Calibration):
    """The network gives no uncertainty, so the maps are retained to estimate its error.

    Attributes:
        widths: The network's hidden layer widths.
        params: The network's input and output scaling, and its snapshots.
        training_pairs_mm: [pair, 4] plane coordinates of both endpoints of each training pair.
    """

    widths: tuple[int, ...]
    params: Params
    training_pairs_mm: np.ndarray

    @classmethod
    def from_calibration(
        cls,
        calibration: Calibration,
        widths: tuple[int, ...],
        params: Params,
        training_pairs_mm: np.ndarray,
    ) -> Self:
        """Returns `calibration` with the network added."""
        base_fields = {
            field.name: getattr(calibration, field.name)
            for field in dataclasses.fields(calibration)
        }
        return cls(widths=widths, params=params, training_pairs_mm=training_pairs_mm, **base_fields)

    @functools.cached_property
    def _training_tree(self) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(self.training_pairs_mm)

    @functools.cached_property
    def _max_neighbour_distance_mm(self) -> float:
        """The limit on a measured pair's distance from the nearest training pair."""
        sample = self.training_pairs_mm[:: math.ceil(len(self.training_pairs_mm) / 1000)]
        neighbour_distances_mm = self._training_tree.query(sample, k=2)[0][:, 1]
        return max(1.5 * np.median(neighbour_distances_mm), self._length_range_mm[0])

    @functools.cached_property
    def _length_range_mm(self) -> tuple[float, float]:
        vectors_mm = self.training_pairs_mm[:, :2] - self.training_pairs_mm[:, 2:]
        lengths_mm = np.linalg.norm(vectors_mm, axis=1)
        return (
            (1 - _RELATIVE_LENGTH_MARGIN) * lengths_mm.min(),
            (1 + _RELATIVE_LENGTH_MARGIN) * lengths_mm.max(),
        )

    @override
    def raised(self, height_mm: float) -> Self:
        if height_mm:
            reason = (
                f"{height_mm:g} cannot be applied, as the network measures only in the plane that "
                "it was trained on"
            )
            raise InputError("height_mm", reason, "Calibrate with the default model")
        return self

    @override
    def _measure_chunk(
        self, pixels_a: np.ndarray, pixels_b: np.ndarray, pixel_sigma_px: float, with_sigma: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        map_distance_mm, sigma_mm, codes = super()._measure_chunk(
            pixels_a, pixels_b, pixel_sigma_px, with_sigma
        )
        fused_a = self._fuse_points(pixels_a, pixel_sigma_px)
        fused_b = self._fuse_points(pixels_b, pixel_sigma_px)
        neighbour_distances_mm, _ = self._training_tree.query(
            np.hstack([fused_a.points_mm, fused_b.points_mm]),
            distance_upper_bound=self._max_neighbour_distance_mm,
        )
        min_length_mm, max_length_mm = self._length_range_mm
        is_in_range = np.isfinite(neighbour_distances_mm)
        is_in_range &= (map_distance_mm >= min_length_mm) & (map_distance_mm <= max_length_mm)
        codes = np.where((codes == OK) & ~is_in_range, OUTSIDE_TRAINING, codes)
        is_in_all_cameras = ((fused_a.weights > 0) & (fused_b.weights > 0)).all(axis=0)
        codes = np.where((codes == OK) & ~is_in_all_cameras, MISSING_POINT, codes)

        pixels = np.stack([pixels_a, pixels_b], axis=2).swapaxes(0, 1)  # [pair, camera, 2, 2]
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
        distance_mm = predict_distances_mm(DistanceNetwork(self.widths), self.params, pixels)
        return distance_mm, np.hypot(sigma_mm, distance_mm - map_distance_mm), codes
