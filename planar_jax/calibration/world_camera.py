"""A calibrated camera in three dimensions. Imports no JAX.

The world frame is right-handed, in mm, and common to a calibration's cameras. The calibrated plane
is z = 0, and z points towards the cameras, so a camera sees x to the right when y is up.

Errors are covariance factors: each `source` column is the change per standard deviation of one
independent error. All cameras share the columns, which are the maps', the scale's and the centres'.
"""

import dataclasses
import functools

import numpy as np

from metrology_core.errors import InputError
from planar_jax.calibration.distances import Calibration
from planar_jax.calibration.pinhole import CentrePrior, PinholeFit, PinholeProblem
from planar_jax.plane_map import PlaneMap

# A half turn about x: between OpenCV's axes, whose y is down, and axes whose y is up.
_HALF_TURN_SIGNS = np.array([1, -1, -1])
_MIN_CENTRE_VARIANCE_MM2 = 1e-8  # keeps an exact centre's covariance invertible


@dataclasses.dataclass(frozen=True)
class WorldCamera:
    """One camera of a calibration that includes the cameras' centres.

    Attributes:
        calibration: The calibration.
        name: The camera's name; it may be empty if there is only one camera.
    """

    calibration: Calibration
    name: str = ""

    def __post_init__(self) -> None:
        if self.plane_map.camera_centre_mm is None:
            hint = "Calibrate with --plane, --camera_height_mm or --raised"
            raise InputError("calibration", "the calibration lacks the camera's position", hint)

    @property
    def plane_map(self) -> PlaneMap:
        return self.calibration.get_camera(self.name)

    @functools.cached_property
    def _world_map(self) -> PlaneMap:
        """The map whose plane coordinates are the world's x and y."""
        camera = self.plane_map
        jacobians = camera.compute_jacobians(camera.sample_pixels(1, np.random.default_rng(0)))
        # An older calibration from a table numbered in mirror image already has y up.
        return camera if np.linalg.det(jacobians[0]) < 0 else camera.negate_y()

    @property
    def centre_mm(self) -> np.ndarray:
        """The [3] optical centre."""
        assert self._world_map.camera_centre_mm is not None
        return self._world_map.camera_centre_mm

    @property
    def _centre_factor_mm(self) -> np.ndarray:
        assert self._world_map.centre_covariance_factor_mm is not None
        return self._world_map.centre_covariance_factor_mm

    @property
    def centre_errors_mm(self) -> np.ndarray:
        """The [3, source] errors of `centre_mm`."""
        map_errors = np.zeros((3, self.plane_map.covariance_factor_mm.shape[-1]))
        scale_errors = self.calibration.scale_sigma * self.centre_mm
        return np.column_stack([map_errors, scale_errors, self._centre_factor_mm])

    @property
    def source_count(self) -> int:
        return self.centre_errors_mm.shape[1]

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the [point, 3] points in mm at which the rays of [point, 2] pixels meet z = 0."""
        return np.insert(self._world_map.unproject_pixels(pixels), 2, 0, axis=1)

    def compute_plane_errors_mm(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the [point, 3, source] errors of `unproject_pixels`."""
        errors_mm = np.zeros((len(pixels), 3, self.source_count))
        map_count = self.plane_map.covariance_factor_mm.shape[-1]
        for axis, direction in enumerate(np.eye(2)):
            errors_mm[:, axis, :map_count] = self._world_map.compute_error_components_mm(
                pixels, np.broadcast_to(direction, pixels.shape)
            )
        errors_mm[..., map_count] = self.calibration.scale_sigma * self.unproject_pixels(pixels)
        return errors_mm

    def compute_plane_jacobians(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the [point, 3, pixel axis] derivatives of `unproject_pixels`, in mm per pixel."""
        return np.insert(self._world_map.compute_jacobians(pixels).mT, 2, 0, axis=1)

    def compute_ray_directions(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [point, 3] unit vectors from the centre through [point, 2] pixels."""
        vectors_mm = self.unproject_pixels(pixels) - self.centre_mm
        return vectors_mm / np.linalg.norm(vectors_mm, axis=1, keepdims=True)

    def project_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Returns the [point, 2] pixels of [point, 3] points, without checking the valid region.

        A pixel is NaN if the point is not below the camera, or the map cannot be inverted there.
        """
        vectors_mm = points_mm - self.centre_mm
        is_below = np.isfinite(vectors_mm).all(axis=1) & (vectors_mm[:, 2] < 0)
        slopes = vectors_mm[is_below, :2] / vectors_mm[is_below, 2:]
        pixels = np.full((len(points_mm), 2), np.nan)
        pixels[is_below] = self._world_map.project_points(
            self.centre_mm[:2] - self.centre_mm[2] * slopes
        )
        return pixels

    def approximate_pixels(self, plane_points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns `PlaneMap.approximate_pixels` of finite [point, 2] world points at z = 0."""
        return self._world_map.approximate_pixels(plane_points_mm)

    @functools.cached_property
    def _pinhole_fit(self) -> PinholeFit:
        camera = self._world_map.negate_y()
        assert camera.camera_centre_mm is not None
        factor_mm = self._centre_factor_mm * [[1], [-1], [1]]
        covariance = factor_mm @ factor_mm.T + _MIN_CENTRE_VARIANCE_MM2 * np.eye(3)
        prior = CentrePrior(camera.camera_centre_mm, np.linalg.inv(np.linalg.cholesky(covariance)))
        board = self.calibration.reference_board
        problem = PinholeProblem(camera, board.strain_sigma if board else 0)
        return problem.fit_camera(prior, is_cropped=True, is_resized=True)

    @property
    def world_from_camera(self) -> np.ndarray:
        """The [3, 3] rotation from the axes of normals: x right, y up, z towards the camera."""
        plane_from_camera = self._pinhole_fit.camera_from_plane.inv().as_matrix()
        return _HALF_TURN_SIGNS[:, None] * plane_from_camera * _HALF_TURN_SIGNS

    @property
    def rotation_errors_rad(self) -> np.ndarray:
        """The [3, 3] covariance factor of `world_from_camera`, as a world-frame rotation vector."""
        return _HALF_TURN_SIGNS[:, None] * self._pinhole_fit.rotation_covariance_factor_rad
