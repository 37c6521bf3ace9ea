"""Plane vectors with uncertainty, and the transform from the world frame to the drawing's.

A position or a tilt is a complex number x + iy. Both frames have y up as the cameras see the sheet.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from metrology_core.errors import InputError
from planar_jax.calibration.world_camera import WorldCamera

_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
# A datum's residual may be up to the sum of these two allowances.
_MAX_DATUM_SIGMAS = 4.0
_MAX_DATUM_SCALE_ERROR = 0.002


class UncertainVector(NamedTuple):
    """A complex value, and its change per standard deviation of each independent error source.

    Attributes:
        value: x + iy.
        correlated_errors: [source] complex, for the calibration's error sources, which all of a
            station's values share.
        independent_errors: [any] complex, for the sources that affect only this value.
    """

    value: complex
    correlated_errors: np.ndarray
    independent_errors: np.ndarray

    @classmethod
    def from_rows(
        cls, values: np.ndarray, correlated_errors: np.ndarray, independent_errors: np.ndarray
    ) -> Self:
        """Returns the vector whose x and y are the first two rows of each array."""
        errors = (rows[0] + 1j * rows[1] for rows in (correlated_errors, independent_errors))
        return cls(complex(*values[:2]), *errors)

    def __sub__(self, other: "UncertainVector") -> "UncertainVector":
        return UncertainVector(
            self.value - other.value,
            self.correlated_errors - other.correlated_errors,
            np.append(self.independent_errors, other.independent_errors),
        )

    @property
    def xy(self) -> tuple[float, float]:
        return self.value.real, self.value.imag

    def rotate_vector(self, rotation: complex) -> "UncertainVector":
        """Returns the value and its errors multiplied by the unit complex number `rotation`."""
        return UncertainVector(
            self.value * rotation,
            self.correlated_errors * rotation,
            self.independent_errors * rotation,
        )

    def _compute_sigmas(self, directions: np.ndarray) -> np.ndarray:
        """Returns the [direction] standard deviations along complex unit `directions`."""
        errors = np.append(self.correlated_errors, self.independent_errors)
        return np.linalg.norm((errors * directions[:, None].conj()).real, axis=1)

    @property
    def sigmas(self) -> tuple[float, float]:
        """The standard deviations of x and y."""
        sigma_x, sigma_y = self._compute_sigmas(np.array([1, 1j]))
        return float(sigma_x), float(sigma_y)

    @property
    def length_and_sigma(self) -> tuple[float, float]:
        """The length, and a sigma such that length + 2 sigma reaches the error ellipse's far side.

        The sigma along the vector would suit a long one, but a short one may err in any direction.
        """
        projections = (self.value * _UNIT_CIRCLE.conj()).real
        max_length = (projections + 2 * self._compute_sigmas(_UNIT_CIRCLE)).max()
        return abs(self.value), max(float(max_length) - abs(self.value), 0) / 2


def locate_point(camera: WorldCamera, pixel: np.ndarray, sigma_px: float) -> UncertainVector:
    """Returns the position, in mm, of the point of the calibrated plane at [2] `pixel`."""
    return UncertainVector.from_rows(
        camera.unproject_pixels(pixel[None])[0],
        camera.compute_plane_errors_mm(pixel[None])[0],
        camera.compute_plane_jacobians(pixel[None])[0] * sigma_px,
    )


@dataclasses.dataclass(frozen=True)
class DatumReferenceFrame:
    """The drawing's coordinate system, as datum points locate it on the plane.

    Attributes:
        measured_mm: Each datum's position on the plane.
        nominal_mm: [datum] complex positions in the drawing.
        rotation: The direction of the drawing's x axis on the plane, as a unit complex number.
    """

    measured_mm: list[UncertainVector]
    nominal_mm: np.ndarray
    rotation: complex

    @classmethod
    def from_datums(
        cls, location: str, measured_mm: list[UncertainVector], nominal_mm: np.ndarray
    ) -> Self:
        """Fits a rigid transform, and raises `InputError` if its residuals are too large."""
        positions_mm = np.array([datum.value for datum in measured_mm])
        centred_positions_mm = positions_mm - positions_mm.mean()
        centred_nominals_mm = nominal_mm - nominal_mm.mean()
        rotation = np.sign(np.vdot(centred_nominals_mm, centred_positions_mm))
        sigma_mm = max(max((datum - measured_mm[0]).sigmas) for datum in measured_mm)
        extent_mm = np.abs(nominal_mm - nominal_mm[0]).max()
        tolerance_mm = _MAX_DATUM_SIGMAS * sigma_mm + _MAX_DATUM_SCALE_ERROR * extent_mm
        max_residual_mm = np.abs(centred_positions_mm - centred_nominals_mm * rotation).max()
        if not rotation or max_residual_mm > tolerance_mm:
            reason = f"the datums do not match the drawing, by up to {max_residual_mm:.2g} mm"
            hint = "Give two or more as [pixel x, pixel y, x_mm, y_mm], with y_mm up"
            raise InputError(location, reason, hint)
        return cls(measured_mm, nominal_mm, rotation)

    @classmethod
    def from_image_axes(cls, camera: WorldCamera) -> Self:
        """Returns a frame with the image's x axis, and its origin at the valid region's centre."""
        centre_px = camera.plane_map.sample_pixels(500, np.random.default_rng(0)).mean(axis=0)
        origin = locate_point(camera, centre_px, 0.0)
        x_axis_point = locate_point(camera, centre_px + np.array([1, 0]), 0.0)
        return cls([origin], np.zeros(1), np.sign(x_axis_point.value - origin.value))

    def locate_nominals(self, nominals_mm: np.ndarray) -> np.ndarray:
        """Returns the positions on the plane of [...] complex points in the drawing."""
        centroid_mm = np.mean([datum.value for datum in self.measured_mm])
        return centroid_mm + (nominals_mm - self.nominal_mm.mean()) * self.rotation

    def transform_position(self, position_mm: UncertainVector) -> UncertainVector:
        """Returns a position on the plane in the drawing's coordinates.

        The datums' errors translate it, and rotate it about their centroid.
        """
        datum_offsets = (self.nominal_mm - self.nominal_mm.mean()) * self.rotation
        offset = position_mm.value - np.mean([datum.value for datum in self.measured_mm])
        rotation_weights = datum_offsets.conj() / (np.vdot(datum_offsets, datum_offsets).real or 1)

        def propagate_errors(errors: np.ndarray, rotation_weight: complex) -> np.ndarray:
            return errors / len(datum_offsets) + 1j * offset * (errors * rotation_weight).imag

        correlated = position_mm.correlated_errors
        independent = [position_mm.independent_errors]
        for datum, weight in zip(self.measured_mm, rotation_weights, strict=True):
            correlated = correlated - propagate_errors(datum.correlated_errors, weight)
            independent.append(propagate_errors(datum.independent_errors, weight))
        centred = UncertainVector(complex(offset), correlated, np.concatenate(independent))
        rotated = centred.rotate_vector(1 / self.rotation)
        return rotated._replace(value=complex(rotated.value + self.nominal_mm.mean()))
