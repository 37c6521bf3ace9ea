"""Points and directions as complex numbers, x + iy, so that a rotation is a product."""

import numpy as np


def convert_to_complex(points: np.ndarray) -> np.ndarray:
    """Returns [..., 2] real `points` as [...] complex."""
    return points[..., 0] + 1j * points[..., 1]


def convert_to_xy(points: np.ndarray | complex) -> np.ndarray:
    """Returns [...] complex `points` as [..., 2] float64."""
    return np.array(points, complex)[..., None].view(float)


def dot(a: np.ndarray | complex, b: np.ndarray | complex) -> np.ndarray:
    """Returns the elementwise dot product of `a` and `b`, taken as 2D vectors."""
    return np.real(np.multiply(a, np.conj(b)))
