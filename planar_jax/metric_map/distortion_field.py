"""Residual (non-parametric) distortion: a smooth field of pixel shifts in a cosine basis."""

import dataclasses
from typing import Self

import numpy as np

_MARGIN_FRACTION = 0.25  # of the long side; the cosines have zero slope at the margin's outer edge
_SPECTRAL_DECAY = 16  # the exponent by which the prior variance falls beyond the cutoff frequency
_ORDER_COUNT = 64  # candidate orders along each axis


@dataclasses.dataclass(frozen=True)
class FieldDomain:
    """The rectangle of pixels on which a camera's map is defined, and its basis functions.

    Attributes:
        low_px, high_px: [2] opposite corners.
        orders: [basis, 2] half-periods along x and y, by increasing frequency.
        mean_gradients: [2, basis] each cosine's mean gradient over the points, which is subtracted.
    """

    low_px: np.ndarray
    high_px: np.ndarray
    orders: np.ndarray
    mean_gradients: np.ndarray

    @classmethod
    def from_points(
        cls, low_px: np.ndarray, high_px: np.ndarray, basis_count: int, pixels: np.ndarray
    ) -> Self:
        """Returns a domain with the lowest frequencies, detrended over the [point, 2] `pixels`.

        Without detrending, the fit would shrink the whole image, and with it the residuals.
        """
        all_orders = np.indices((_ORDER_COUNT, _ORDER_COUNT)).reshape(2, -1).T
        candidates = cls(low_px, high_px, all_orders, np.zeros((2, 1)))
        orders = all_orders[np.argsort(candidates.frequencies, kind="stable")[:basis_count]]
        angles = candidates._compute_angles(pixels, _ORDER_COUNT)
        extent_px = candidates._extent_px[:, None, None]
        derivatives = -np.sin(angles) * np.pi * np.arange(_ORDER_COUNT) / extent_px
        gradient_sums = np.array(
            [derivatives[0].T @ np.cos(angles[1]), np.cos(angles[0]).T @ derivatives[1]]
        )
        return cls(low_px, high_px, orders, gradient_sums[:, *orders.T] / len(pixels))

    @property
    def centre_px(self) -> np.ndarray:
        return (self.low_px + self.high_px) / 2

    @property
    def half_diagonal_px(self) -> float:
        return float(np.linalg.norm(self.high_px - self.low_px) / 2)

    @property
    def _extent_px(self) -> np.ndarray:
        """[2] the rectangle's size, margins included."""
        size_px = self.high_px - self.low_px
        return size_px + 2 * _MARGIN_FRACTION * size_px.max()

    @property
    def frequencies(self) -> np.ndarray:
        """[basis] periods across the rectangle's long side."""
        periods_per_px = np.linalg.norm(self.orders / (2 * self._extent_px), axis=1)
        return periods_per_px * (self.high_px - self.low_px).max()

    def _compute_angles(self, pixels: np.ndarray, order_count: int) -> np.ndarray:
        """Returns the [2, point, order] arguments of the cosines along x and y."""
        phases = np.pi * ((pixels - self.centre_px) / self._extent_px + 0.5)
        return phases.T[..., None] * np.arange(order_count)

    def evaluate_basis(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the [point, basis] values of the basis functions at [point, 2] pixels."""
        order_count = self.orders.max(initial=0) + 1
        cos_x, cos_y = np.cos(self._compute_angles(pixels, order_count))
        products = cos_x[:, self.orders[:, 0]] * cos_y[:, self.orders[:, 1]]
        return products - (pixels - self.centre_px) @ self.mean_gradients

    def compute_shifts_px(self, pixels: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Returns the [point, 2] field for [2, basis] coefficients.

        The basis is separable, so the [point, basis] matrix is never formed.
        """
        order_count = self.orders.max(initial=0) + 1
        cos_x, cos_y = np.cos(self._compute_angles(pixels, order_count))
        coefficient_grid = np.zeros((2, order_count, order_count))
        coefficient_grid[:, *self.orders.T] = coefficients
        trend_px = (pixels - self.centre_px) @ (self.mean_gradients @ coefficients.T)
        return np.vecdot(cos_x @ coefficient_grid, cos_y).T - trend_px

    def compute_prior_sigmas(self, cutoff_frequency: float) -> np.ndarray:
        """Returns the [basis] prior standard deviations of a Matérn field of unit RMS."""
        relative_frequencies = self.frequencies / cutoff_frequency
        power = (1 + relative_frequencies**2 / _SPECTRAL_DECAY) ** -_SPECTRAL_DECAY
        mean_squares = np.where(self.orders > 0, 0.5, 1).prod(axis=1)
        return np.sqrt(power / mean_squares**2 / (power / mean_squares).sum())
