"""Fits a pinhole camera with Brown distortion to a plane map, under priors on its parameters.

Coordinates are the plane's x and y, with the image's handedness, and the height above the plane.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import scipy.optimize
from scipy.spatial.transform import Rotation

from planar_jax.plane_map import PlaneMap

_SAMPLE_COUNT = 300
_EFFECTIVE_SAMPLE_COUNT = 4  # the pinhole model's residuals are smooth, and so highly correlated
_MIN_NOISE_PX = 0.02
_MAX_EVALUATIONS = 100
_DIFFERENCE_STEP = 1e-6
_PRINCIPAL_POINT_SIGMA = 0.015  # about the image centre, in diagonals
_UNKNOWN_SIZE_PRINCIPAL_POINT_SIGMA = 0.075
_CROPPED_PRINCIPAL_POINT_SIGMA = 0.5
_SQUARE_LOG_ASPECT_SIGMA = 1e-4
_RESIZED_LOG_ASPECT_SIGMA = 0.5

# Indices into the parameters. Pixels are in diagonals from the image centre. The distance and the
# magnification, unlike the height and the focal length, are nearly uncorrelated.
_ROTATION = slice(0, 3)  # camera from plane
_CENTROID_PIXEL = slice(3, 5)  # the undistorted image of the sampled points' centroid
_LOG_DISTANCE = 5  # that centroid's depth
_LOG_MAGNIFICATION = 6  # diagonals per mm at that depth
_PRINCIPAL_POINT = slice(7, 9)
_DISTORTION = slice(9, 14)  # OpenCV's k1, k2, p1, p2 and k3
_STRAIN = slice(14, 16)  # the map's stretch and shear
_LOG_ASPECT = 16  # the focal length along y over that along x
_PARAMETER_COUNT = 17


class CentrePrior(NamedTuple):
    """A Gaussian prior on the camera centre, whose cost is |whitening @ (centre - mean_mm)|²."""

    mean_mm: np.ndarray  # [3]
    whitening: np.ndarray  # [constraint, 3]

    @classmethod
    def from_height(cls, height_mm: float, sigma_mm: float) -> Self:
        """Returns the prior that constrains only the height."""
        return cls(np.array([0, 0, height_mm]), np.array([[0, 0, 1 / sigma_mm]]))


@dataclasses.dataclass(frozen=True)
class PinholeFit:
    """A fitted camera.

    Attributes:
        centre_mm: [3] the nadir's x and y, and the height.
        centre_covariance_factor_mm: [3, 3].
        camera_from_plane: To OpenCV's camera axes, from plane axes whose z points down.
        rotation_covariance_factor_rad: [3, 3] of a rotation vector in those plane axes.
        focal_length_diagonals: Along x.
        strain: The length of the vector of the map's stretch and shear.
        cost: The sum of squared normalised residuals, priors included.
        prior_cost: The priors' part of `cost`.
        residual_px: The RMS reprojection error of each coordinate, but at least `_MIN_NOISE_PX`.
    """

    centre_mm: np.ndarray
    centre_covariance_factor_mm: np.ndarray
    camera_from_plane: Rotation
    rotation_covariance_factor_rad: np.ndarray
    focal_length_diagonals: float
    strain: float
    cost: float
    prior_cost: float
    residual_px: float


def _get_axis_scales(parameters: np.ndarray) -> np.ndarray:
    """Returns the [case, 2] magnifications along x and y of [case, parameter] values."""
    log_aspects = parameters[:, _LOG_ASPECT, None] * [0, 1]
    return np.exp(parameters[:, _LOG_MAGNIFICATION, None] + log_aspects)


def _compute_translations_mm(parameters: np.ndarray) -> np.ndarray:
    """Returns the centroid's [case, 3] coordinates in the camera's frame."""
    from_axis = parameters[:, _CENTROID_PIXEL] - parameters[:, _PRINCIPAL_POINT]
    depths_mm = np.exp(parameters[:, _LOG_DISTANCE])
    return np.column_stack([from_axis / _get_axis_scales(parameters), depths_mm])


def _project_points(parameters: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
    """Returns the [case, 2, point] normalised pixels of [2, point] offsets from the centroid."""
    stretch, shear = parameters[:, _STRAIN].T
    strain_matrices = np.array([[1 + stretch, shear], [shear, 1 - stretch]]).T
    plane_axes = Rotation.from_rotvec(parameters[:, _ROTATION]).as_matrix()[..., :2]
    translations_mm = _compute_translations_mm(parameters)[..., None]
    camera_points = plane_axes @ strain_matrices @ points_mm + translations_mm
    rays = camera_points[:, :2] / camera_points[:, 2:]
    k1, k2, p1, p2, k3 = parameters[:, _DISTORTION].T[..., None, None]
    tangential = np.concatenate([p2, p1], axis=1)
    r2 = np.square(rays).sum(axis=1, keepdims=True)
    gains = 1 + r2 * (k1 + r2 * (k2 + r2 * k3)) + 2 * tangential.mT @ rays
    focal_lengths = _get_axis_scales(parameters)[..., None] * translations_mm[:, 2:]
    return parameters[:, _PRINCIPAL_POINT, None] + focal_lengths * (gains * rays + r2 * tangential)


def _perturb_parameters(parameters: np.ndarray) -> np.ndarray:
    """Returns [1 + parameter, parameter] cases: unchanged, then each parameter stepped in turn."""
    return parameters + _DIFFERENCE_STEP * np.eye(_PARAMETER_COUNT + 1, _PARAMETER_COUNT, -1)


def _compute_differences(values: np.ndarray) -> np.ndarray:
    """Returns the [output, parameter] Jacobian from the perturbed cases' [case, output] values."""
    return (values[1:] - values[0]).T / _DIFFERENCE_STEP


class PinholeProblem:
    """Samples of one camera's map, to which pinhole models are fitted."""

    def __init__(self, camera: PlaneMap, strain_sigma: float) -> None:
        """Takes an unmirrored map, and the standard deviation of its stretch and shear."""
        pixels = camera.sample_pixels(_SAMPLE_COUNT, np.random.default_rng(0))
        points_mm = camera.unproject_pixels(pixels)
        self._diagonal_px = float(np.linalg.norm(camera.high_px - camera.low_px))
        self._pixels = (pixels - (camera.low_px + camera.high_px) / 2).T / self._diagonal_px
        self._centroid_mm = points_mm.mean(axis=0)
        self._offsets_mm = (points_mm - self._centroid_mm).T
        self._x_step_mm = camera.compute_jacobians(pixels)[:, 0].mean(axis=0)
        self._has_image_size = bool(camera.image_size)
        self._strain_sigma = max(strain_sigma, 1e-6)
        self.field_diagonal_mm = self._diagonal_px * camera.pixel_size_mm

    @property
    def wide_centre_prior(self) -> CentrePrior:
        """A prior that allows any ordinary lens."""
        return CentrePrior.from_height(1.5 * self.field_diagonal_mm, 10 * self.field_diagonal_mm)

    def _compute_centres_mm(self, parameters: np.ndarray) -> np.ndarray:
        """Returns the [case, 3] camera centres of [case, parameter] values."""
        rotations = Rotation.from_rotvec(parameters[:, _ROTATION])
        offsets_mm = rotations.apply(-_compute_translations_mm(parameters), inverse=True)
        return offsets_mm * [1, 1, -1] + [*self._centroid_mm, 0]

    def _build_prior_sigmas(self, is_cropped: bool, is_resized: bool) -> np.ndarray:
        """Returns the [parameter] standard deviations of priors whose mean is zero."""
        sigmas = np.full(_PARAMETER_COUNT, 1e3)
        if is_cropped:
            sigmas[_PRINCIPAL_POINT] = _CROPPED_PRINCIPAL_POINT_SIGMA
        elif self._has_image_size:
            sigmas[_PRINCIPAL_POINT] = _PRINCIPAL_POINT_SIGMA
        else:
            sigmas[_PRINCIPAL_POINT] = _UNKNOWN_SIZE_PRINCIPAL_POINT_SIGMA
        sigmas[_DISTORTION] = 1, 1, 0.003, 0.003, 1
        sigmas[_STRAIN] = self._strain_sigma
        sigmas[_LOG_ASPECT] = _RESIZED_LOG_ASPECT_SIGMA if is_resized else _SQUARE_LOG_ASPECT_SIGMA
        return sigmas

    def _initialise_parameters(self, height_mm: float) -> np.ndarray:
        """Returns the [parameter] values of a frontal camera."""
        parameters = np.zeros(_PARAMETER_COUNT)
        parameters[_ROTATION] = 0, 0, -np.arctan2(self._x_step_mm[1], self._x_step_mm[0])
        parameters[_CENTROID_PIXEL] = self._pixels.mean(axis=1)
        parameters[_LOG_DISTANCE] = np.log(height_mm)
        diagonal_mm = np.linalg.norm(self._x_step_mm) * self._diagonal_px
        parameters[_LOG_MAGNIFICATION] = -np.log(diagonal_mm)
        return parameters

    @np.errstate(all="ignore")  # the optimiser rejects a step that overflows
    def fit_camera(
        self,
        prior: CentrePrior,
        noise_px: float | None = None,
        is_cropped: bool = False,
        is_resized: bool = False,
    ) -> PinholeFit:
        """Returns the maximum a posteriori camera.

        Args:
            prior: On the camera centre.
            noise_px: The expected `residual_px`; by default, it is estimated from this fit.
            is_cropped: Whether the principal point may be far from the image centre.
            is_resized: Whether the pixels may be non-square.
        """
        prior_sigmas = self._build_prior_sigmas(is_cropped, is_resized)

        def compute_residuals(cases: np.ndarray, weight: float) -> np.ndarray:
            errors = (_project_points(cases, self._offsets_mm) - self._pixels) * weight
            centre_residuals = (self._compute_centres_mm(cases) - prior.mean_mm) @ prior.whitening.T
            return np.hstack(
                [errors.reshape(len(cases), -1), centre_residuals, cases / prior_sigmas]
            )

        parameters = self._initialise_parameters(prior.mean_mm[2])
        residual_px = 1.0
        # A loose first pass avoids the narrow curved valleys of the final cost.
        for pass_index in range(2 if noise_px else 3):
            assumed_noise_px = max(
                noise_px if pass_index and noise_px else residual_px, _MIN_NOISE_PX
            )
            weight = np.sqrt(_EFFECTIVE_SAMPLE_COUNT / _SAMPLE_COUNT) / assumed_noise_px
            solution = scipy.optimize.least_squares(
                lambda x, weight: compute_residuals(x[None], weight)[0],
                parameters,
                lambda x, weight: _compute_differences(
                    compute_residuals(_perturb_parameters(x), weight)
                ),
                args=(weight * self._diagonal_px,),
                method="lm",
                ftol=1e-4,
                max_nfev=_MAX_EVALUATIONS,
            )
            parameters = solution.x
            residual_px = float(solution.fun[: self._pixels.size].std() / weight)
        return self._build_fit(parameters, solution.jac, solution.fun, residual_px)

    def _build_fit(
        self,
        parameters: np.ndarray,
        jacobian: np.ndarray,
        residuals: np.ndarray,
        residual_px: float,
    ) -> PinholeFit:
        factor = np.linalg.inv(np.linalg.qr(jacobian).R)
        cases = _perturb_parameters(parameters)
        centres_mm = self._compute_centres_mm(cases)
        rotations = Rotation.from_rotvec(cases[:, _ROTATION])
        centre_factor_mm, rotation_factor_rad = (
            np.linalg.qr((_compute_differences(values) @ factor).T).R.T
            for values in (centres_mm, (rotations[0].inv() * rotations).as_rotvec())
        )
        log_focal_length = parameters[_LOG_DISTANCE] + parameters[_LOG_MAGNIFICATION]
        return PinholeFit(
            centre_mm=centres_mm[0],
            centre_covariance_factor_mm=centre_factor_mm,
            camera_from_plane=rotations[0],
            rotation_covariance_factor_rad=rotation_factor_rad,
            focal_length_diagonals=float(np.exp(log_focal_length)),
            strain=float(np.linalg.norm(parameters[_STRAIN])),
            cost=float(np.square(residuals).sum()),
            prior_cost=float(np.square(residuals[self._pixels.size :]).sum()),
            residual_px=max(residual_px, _MIN_NOISE_PX),
        )
