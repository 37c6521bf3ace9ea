"""Detects all edges of an image to the nearest pixel, as input to shape and part detection."""

import dataclasses

import cv2
import numpy as np

from planar_jax.gauging.optics import MeasurementImage
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy, dot

_MIN_CHAIN_POINTS = 12
_SOBEL_GAIN = 2000.0  # scales the Sobel response to the integers that Canny takes
_THRESHOLD_FRACTION_OF_MAX = 0.1
_THRESHOLD_NOISE_FACTOR = 6.0


@dataclasses.dataclass(frozen=True)
class EdgeChains:
    """Edge points in the calibrated area, in chains that have the dark side on their right.

    Attributes:
        pixels: [point] complex.
        points, normals: [point] complex, on the plane.
        strengths: [point] gradient magnitudes, in arbitrary units.
        chain_ids: [point] non-decreasing.
        spacing: The approximate distance between neighbouring points on the plane.
    """

    pixels: np.ndarray
    points: np.ndarray
    normals: np.ndarray
    strengths: np.ndarray
    chain_ids: np.ndarray
    spacing: float

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, indices: np.ndarray | slice) -> "EdgeChains":
        return EdgeChains(
            self.pixels[indices],
            self.points[indices],
            self.normals[indices],
            self.strengths[indices],
            self.chain_ids[indices],
            self.spacing,
        )

    def split_chain_indices(self) -> list[np.ndarray]:
        """Returns the point indices of each chain."""
        starts = np.flatnonzero(np.diff(self.chain_ids)) + 1
        return np.split(np.arange(len(self)), starts) if len(self) else []


def _run_canny(image: np.ndarray, min_contrast: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the edge mask and the gradient's x and y components, each [height, width]."""
    smoothed = cv2.GaussianBlur(image, (5, 5), 1.0)
    gradient_x = cv2.Sobel(smoothed, cv2.CV_32F, 1, 0, scale=_SOBEL_GAIN).astype(np.int16)
    gradient_y = cv2.Sobel(smoothed, cv2.CV_32F, 0, 1, scale=_SOBEL_GAIN).astype(np.int16)
    max_gradient = max(
        np.abs(cv2.minMaxLoc(gradient)[:2]).max() for gradient in (gradient_x, gradient_y)
    )
    noise = np.median(np.hypot(gradient_x[::7, ::7], gradient_y[::7, ::7]))
    threshold = max(
        _THRESHOLD_FRACTION_OF_MAX * max_gradient,
        # The cap applies where edges fill the image, so that the median overestimates the noise.
        min(_THRESHOLD_NOISE_FACTOR * noise, 0.6 * max_gradient),
        _SOBEL_GAIN * min_contrast / 2,
    )
    edge_mask = cv2.Canny(gradient_x, gradient_y, threshold / 2, threshold, L2gradient=True)
    return edge_mask, gradient_x, gradient_y


def _trace_chains(image: np.ndarray, min_contrast: float) -> tuple[np.ndarray, ...]:
    """Returns the [point] complex pixels, complex gradients and chain ids of all edge chains."""
    edge_mask, gradient_x, gradient_y = _run_canny(image, min_contrast)
    chains = [np.zeros(0, complex)]
    chain_gradients = [np.zeros(0, complex)]
    for contour in cv2.findContours(edge_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]:
        if len(contour) <= _MIN_CHAIN_POINTS:
            continue
        columns, rows = contour[:, 0].T
        pixels = convert_to_complex(contour[:, 0])
        gradients = gradient_x[rows, columns] + 1j * gradient_y[rows, columns]
        # The contour of a thin line visits each pixel twice, once in each direction.
        is_forward = dot(np.roll(pixels, -2) - np.roll(pixels, 2), 1j * gradients) > 0
        indices = np.roll(np.arange(len(pixels)), -is_forward.argmin())
        for run in np.split(indices, np.flatnonzero(np.diff(is_forward[indices])) + 1):
            if len(run) >= _MIN_CHAIN_POINTS and is_forward[run[0]]:
                chains.append(pixels[run])
                chain_gradients.append(gradients[run])
    chain_ids = np.repeat(np.arange(len(chains)), list(map(len, chains)))
    return np.concatenate(chains), np.concatenate(chain_gradients), chain_ids


def detect_edge_chains(shot: MeasurementImage, downscale_factor: int = 1) -> EdgeChains:
    """Returns the edge chains of the downscaled image, with pixels at full resolution."""
    image = shot.image
    downscale_factor = min(downscale_factor, min(image.shape) // 16)
    if downscale_factor > 1:
        height, width = np.array(image.shape) // downscale_factor
        cropped = image[: height * downscale_factor, : width * downscale_factor]
        image = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
    pixels, gradients, chain_ids = _trace_chains(image, shot.min_contrast)
    pixels = (pixels + (0.5 + 0.5j)) * downscale_factor - (0.5 + 0.5j)
    valid_mask = shot.optics.camera.is_in_valid_region(convert_to_xy(pixels))
    pixels = pixels[valid_mask]
    gradients = gradients[valid_mask]
    points, normals = shot.optics.unproject_edges(pixels, gradients)
    spacing = shot.optics.pixel_size * downscale_factor
    return EdgeChains(pixels, points, normals, np.abs(gradients), chain_ids[valid_mask], spacing)
