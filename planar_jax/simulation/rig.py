"""A simulation of the paper's rig: oblique cameras, irregular distortion and a misprinted board.

It uses OpenCV's camera model and none of the fitting code, so that it can test that code.
"""

import dataclasses
import functools

import cv2
import numpy as np
import scipy.interpolate
import scipy.ndimage
import scipy.special
from scipy.spatial.transform import Rotation

from planar_jax.boards.patterns import Board

WORKING_AREA_MM = np.array([180.0, 120.0])  # the paper's Table 1
NOISE_SIGMA = 1.5  # grey levels
_SINUSOID_COUNT = 12
_SPLINE_KNOT_COUNT = 48
_PAPER_LEVEL = 200.0
_INK_LEVEL = 30.0
_DOT_RADIUS = 0.22  # pitches


def _build_rotation_matrix(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


@dataclasses.dataclass(frozen=True)
class Camera:
    """A camera aimed at the plane's origin, with about 0.1 mm per pixel at the default size.

    Attributes:
        seed: Seeds the irregular distortion.
        angle_deg: The angle from the plane's normal, about the y axis.
        tilt_deg: The pitch of the table under the board, about the x axis.
        irregular_px: The RMS of the distortion that no radial or tangential term describes.
        irregular_frequency: That distortion's typical frequency, in periods per image width.
        brown_coefficients: OpenCV's k1, k2, p1, p2 and k3.
        size: The image's (width, height) in pixels; the field of view does not depend on it.
        distance_mm: The distance from the plane's origin.
        focal_widths: The focal length, in image widths.
    """

    seed: int = 0
    angle_deg: float = 20.0
    tilt_deg: float = 0.0
    irregular_px: float = 0.5
    irregular_frequency: float = 1.5
    brown_coefficients: tuple[float, ...] = (-0.25, 0.3, 5e-4, -3e-4, 0.0)
    size: tuple[int, int] = (2048, 1536)
    distance_mm: float = 340.0
    focal_widths: float = 3200 / 2048

    @property
    def mm_per_px(self) -> float:
        return self.distance_mm / self._intrinsic_matrix[0, 0]

    @property
    def _intrinsic_matrix(self) -> np.ndarray:
        width, height = self.size
        focal_px = width * self.focal_widths
        return np.array([[focal_px, 0, 0.51 * width], [0, focal_px, 0.49 * height], [0, 0, 1]])

    @property
    def camera_from_plane(self) -> Rotation:
        return Rotation.from_euler("xy", [self.tilt_deg, self.angle_deg], degrees=True)

    @property
    def centre_mm(self) -> np.ndarray:
        """The [3] optical centre: its nadir's (x, y) on the plane, and its height."""
        return self.camera_from_plane.inv().apply([0, 0, -self.distance_mm]) * [1, 1, -1]

    def _compute_irregular_distortion(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [point, 2] displacements in pixels: a sum of random sinusoids."""
        rng = np.random.default_rng([self.seed, 1])
        frequency_sigma = self.irregular_frequency / np.sqrt(2)
        frequencies = rng.normal(0, frequency_sigma, (2, _SINUSOID_COUNT)) / self.size[0]
        phases = rng.random(_SINUSOID_COUNT)
        amplitude_sigma = self.irregular_px / np.sqrt(_SINUSOID_COUNT)
        amplitudes = rng.normal(0, amplitude_sigma, (_SINUSOID_COUNT, 2))
        return np.sin(2 * np.pi * (pixels @ frequencies + phases)) @ amplitudes

    def project(self, points_mm: np.ndarray, height_mm: np.ndarray | float = 0.0) -> np.ndarray:
        """Returns the [point, 2] pixels of [point, 2] points at `height_mm` above the plane."""
        points = np.column_stack([points_mm, np.zeros(len(points_mm)) - height_mm])
        pose = self.camera_from_plane.as_rotvec(), np.array([0.0, 0, self.distance_mm])
        lens = self._intrinsic_matrix, np.array(self.brown_coefficients)
        brown_pixels = cv2.projectPoints(points, *pose, *lens)[0][:, 0]
        # The irregular distortion is a function of the distorted pixel: iterate to a fixed point.
        pixels = brown_pixels
        for _ in range(6):
            pixels = brown_pixels + self._compute_irregular_distortion(pixels)
        return pixels

    def unproject(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the true [point, 2] plane coordinates in mm of [point, 2] pixels."""
        plane_from_camera = self.camera_from_plane.inv()
        camera_from_image = np.linalg.inv(self._intrinsic_matrix)
        centre_mm = self.centre_mm
        undistorted = pixels
        for _ in range(40):
            rays = np.column_stack([undistorted, np.ones(len(pixels))]) @ camera_from_image.T
            rays = plane_from_camera.apply(rays)
            points_mm = centre_mm[:2] + rays[:, :2] * centre_mm[2] / rays[:, 2:]
            residuals_px = pixels - self.project(points_mm)
            if np.abs(residuals_px).max() < 1e-7:
                break
            undistorted = undistorted + residuals_px
        return points_mm

    @functools.cached_property
    def plane_mm(self) -> np.ndarray:
        """The [2, height, width] plane coordinates of every pixel."""
        x, y = (np.linspace(0, side - 1, _SPLINE_KNOT_COUNT) for side in self.size)
        knots_mm = self.unproject(np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2))
        splines = [
            scipy.interpolate.RectBivariateSpline(y, x, values.reshape(len(y), len(x)), kx=5, ky=5)
            for values in knots_mm.T
        ]
        columns, rows = map(np.arange, self.size)
        return np.stack([spline(rows, columns) for spline in splines], dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class PrintedBoard:
    """A board with print errors.

    Attributes:
        board: A chessboard or dot grid of known size.
        pitch_mm: The mean of the x and y pitch of the grid that best fits the printed points.
        misprint_mm: The standard deviation of each point about that grid.
        stretch: The fraction by which the x pitch exceeds the y pitch.
        seed: Seeds the print errors.
    """

    board: Board
    pitch_mm: float = 10.0
    misprint_mm: float = 0.02
    stretch: float = 0.0
    seed: int = 0

    @property
    def _pitches_mm(self) -> np.ndarray:
        return self.pitch_mm * (1 + np.array([self.stretch, -self.stretch]) / 2)

    @functools.cached_property
    def _offsets_mm(self) -> np.ndarray:
        """The [point, 2] print errors, with their affine component removed."""
        indices = self.board.get_indices()
        offsets = np.random.default_rng([self.seed, 2]).normal(0, self.misprint_mm, indices.shape)
        affine_basis = np.column_stack([indices, np.ones(len(indices))])
        return offsets - affine_basis @ np.linalg.lstsq(affine_basis, offsets)[0]

    def compute_points_mm(self, pose: np.ndarray | None = None) -> np.ndarray:
        """Returns [point, 2] row-major points, with the board's centre at `pose` (x, y, angle)."""
        indices = self.board.get_indices()
        points = (indices - indices.mean(axis=0)) * self._pitches_mm + self._offsets_mm
        return points if pose is None else points @ _build_rotation_matrix(pose[2]).T + pose[:2]

    def sample_poses(
        self, count: int, rng: np.random.Generator, overhang_mm: float = 0.0
    ) -> np.ndarray:
        """Returns [pose, 3] (x mm, y mm, radians), at most `overhang_mm` past the working area."""
        poses = np.column_stack([rng.uniform(-1, 1, (count, 2)), rng.uniform(0, 2 * np.pi, count)])
        for pose in poses:
            half_extent_mm = np.abs(self.compute_points_mm(pose * [0, 0, 1])).max(axis=0)
            pose[:2] *= np.maximum(WORKING_AREA_MM / 2 + overhang_mm - half_extent_mm, 0)
        return poses

    def compute_ink_coverage(self, points_mm: np.ndarray, blur_mm: float) -> np.ndarray:
        """Returns [...] coverage from 0 to 1, at [2, ...] points relative to the board's centre."""
        assert self.board.size
        size = np.reshape(self.board.size, (2,) + (1,) * (points_mm.ndim - 1))
        pitches_mm = self._pitches_mm.reshape(size.shape)
        nominal_indices = points_mm / pitches_mm + (size - 1) / 2
        offsets_mm = [
            scipy.ndimage.map_coordinates(field, nominal_indices[::-1], order=1, mode="nearest")
            for field in self._offsets_mm.T.reshape(2, *self.board.size[::-1])
        ]
        indices = (nominal_indices - offsets_mm / pitches_mm).astype(np.float32)
        blur = blur_mm / self.pitch_mm
        if self.board.kind == "dots":
            radii = np.hypot(*(indices - np.clip(np.round(indices), 0, size - 1)))
            return scipy.special.ndtr((_DOT_RADIUS - radii) / blur)
        square_waves = scipy.special.erf(np.sin(np.pi * indices) / (np.pi * np.sqrt(2) * blur))
        border_distances = (size + 1) / 2 - np.abs(indices - (size - 1) / 2)
        board_mask = scipy.special.ndtr(border_distances / blur).prod(axis=0)
        return board_mask * (1 + square_waves.prod(axis=0)) / 2


def compute_illumination(camera: Camera) -> np.ndarray:
    """Returns [height, width] non-uniform illumination, with a maximum of about 1."""
    x, y = (np.linspace(-1, 1, side, dtype="f") for side in camera.size)
    return np.outer(1 - 0.1 * y**2, 1 - 0.15 * x**2 + 0.05 * x)


def render_board(
    camera: Camera,
    printed_board: PrintedBoard,
    pose: np.ndarray,
    rng: np.random.Generator,
    blur_px: float = 0.7,
) -> np.ndarray:
    """Returns a [height, width] uint8 photo. Sensor noise is added only around the board."""
    illumination = compute_illumination(camera)
    image = _PAPER_LEVEL * illumination
    pixels = camera.project(printed_board.compute_points_mm(pose))
    margin_px = 2 * printed_board.pitch_mm / camera.mm_per_px
    left, top = np.clip(pixels.min(axis=0) - margin_px, 0, camera.size).astype(int)
    right, bottom = np.clip(pixels.max(axis=0) + margin_px, 0, camera.size).astype(int)
    window = np.s_[top:bottom, left:right]
    centred_mm = camera.plane_mm[:, *window] - pose[:2, None, None]
    board_points_mm = np.tensordot(_build_rotation_matrix(-pose[2]), centred_mm, 1)
    coverage = printed_board.compute_ink_coverage(board_points_mm, blur_px * camera.mm_per_px)
    noise = rng.normal(0, NOISE_SIGMA, coverage.shape)
    image[window] -= (_PAPER_LEVEL - _INK_LEVEL) * illumination[window] * coverage + noise
    return np.clip(image + 0.5, 0, 255).astype(np.uint8)
