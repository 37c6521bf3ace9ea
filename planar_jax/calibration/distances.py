"""A calibration, and the distances that it measures."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from metrology_core.errors import InputError
from metrology_core.measurement.verdicts import format_measurement
from metrology_core.runtime.threads import map_in_threads
from planar_jax.calibration.master_response import MasterResponse
from planar_jax.plane_map import PlaneMap

type Pixels = ArrayLike | Mapping[str, ArrayLike]

STATUSES = np.array(
    [
        "ok",
        "missing_point",
        "outside_image",
        "outside_calibrated_area",
        "cameras_disagree",
        "outside_training",
    ],
    dtype=object,
)
(
    OK,
    MISSING_POINT,
    OUTSIDE_IMAGE,
    OUTSIDE_CALIBRATED_AREA,
    CAMERAS_DISAGREE,
    OUTSIDE_TRAINING,
) = range(len(STATUSES))

# In pairs. Larger chunks exceed the CPU cache; with smaller ones, threads contend for the GIL.
_CHUNK_SIZE = 65536
_SIGMA_CHUNK_SIZE = 8192
_CAMERA_TOLERANCE_PX = 3.0  # cameras may differ on a point by as much as two mouse clicks would


@dataclasses.dataclass(frozen=True)
class Distances:
    """Measured pairs. The numbers are NaN where the status is not `ok`."""

    distance_mm: np.ndarray  # [pair]
    sigma_mm: np.ndarray  # [pair]; all NaN if `with_sigma` was false
    status: np.ndarray  # [pair] of STATUSES

    def format_pair(self, index: int) -> str:
        """Returns one pair's distance and standard deviation, or its status, as text."""
        if self.status[index] != "ok":
            return f"no distance: {self.status[index]}"
        return format_measurement(self.distance_mm[index], self.sigma_mm[index], "mm")


@dataclasses.dataclass(frozen=True)
class _FusedPoints:
    points_mm: np.ndarray  # [point, 2]
    weights: np.ndarray  # [camera, point] each camera's weight in `points_mm`
    status_codes: np.ndarray  # [point] indices into STATUSES


def _unproject_with_status(camera: PlaneMap, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns [point, 2] mm and [point] status codes. A point is meaningless unless it is OK."""
    is_valid = camera.is_in_valid_region(pixels)
    status_codes = np.zeros(len(pixels), np.int8)
    if not is_valid.all():
        status_codes[~is_valid] = OUTSIDE_CALIBRATED_AREA
        if camera.image_size:
            is_outside = (pixels < camera.low_px) | (pixels > camera.high_px)
            status_codes[is_outside.any(axis=1)] = OUTSIDE_IMAGE
        status_codes[np.isnan(pixels).any(axis=1)] = MISSING_POINT
        pixels = np.where(is_valid[:, None], pixels, camera.low_px)
    return camera.unproject_pixels(pixels), status_codes


@dataclasses.dataclass(frozen=True)
class EdgeBias:
    """The offset of a detected edge from the true edge, towards the bright side.

    Attributes:
        blur_fraction: The offset's standard deviation, as a fraction of the edge's blur. The
            default allows for a consumer camera's gamma.
        offset_px: The offset measured on master parts.
        offset_covariance_factor_px: The errors of `offset_px`: the component that is correlated
            with the scale, and the independent one.
        residual_sigma_px: The standard deviation of the masters' residuals, per edge.
        blur_px: The blur of the masters' edges, or 0. `blur_fraction` applies to changes from it.
        core_sigma_px: `residual_sigma_px` without its allowance for heavy tails, if known.
        master_response: The masters' exposure and gamma, if known.
    """

    blur_fraction: float = 0.7
    offset_px: float = 0.0
    offset_covariance_factor_px: tuple[float, float] = (0.0, 0.0)
    residual_sigma_px: float = 0.0
    blur_px: float = 0.0
    core_sigma_px: float | None = None
    master_response: MasterResponse | None = None


@dataclasses.dataclass(frozen=True)
class ReferenceBoard:
    """The board as calibrated, against which a later photo of it is checked for drift.

    Attributes:
        board: In the syntax of `Board.parse`; empty if the points came from a table.
        axes_mm: [2, 2] the step along i, and the step along j.
        strain_sigma: The standard deviation of the board's stretch and shear.
        thickness_mm: The height of the board's face above the plane.
        edge_shift: The median `BoardObservation.edge_shift`, if known.
        dot_radius: The median `DotSize.radius`, if known.
    """

    board: str
    axes_mm: np.ndarray
    strain_sigma: float
    thickness_mm: float = 0.0
    edge_shift: float | None = None
    dot_radius: float | None = None


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Measures on one plane, through the maps of one or more cameras.

    Attributes:
        cameras: The maps, which share the plane's axes.
        scale_sigma: The relative standard deviation of all lengths, from that of the pitch.
        plane_description: Which plane is measured, as text.
        metadata: A human-readable summary of how the calibration was made.
        edge_bias: The bias of detected edges.
        reference_board: The calibration board, if one was used.
        is_scale_sigma_specified: Whether the pitch's standard deviation was specified, as opposed
            to the default; None if that is unknown or there is no board.
    """

    cameras: tuple[PlaneMap, ...]
    scale_sigma: float
    plane_description: str
    metadata: Mapping[str, str]
    _: dataclasses.KW_ONLY
    edge_bias: EdgeBias = dataclasses.field(default_factory=EdgeBias)
    reference_board: ReferenceBoard | None = None
    is_scale_sigma_specified: bool | None = None

    @property
    def camera_names(self) -> list[str]:
        return [camera.name for camera in self.cameras]

    def _get_camera_index(self, name: str) -> int:
        if len(self.cameras) == 1 and not name:
            return 0
        names = self.camera_names
        if name not in names:
            if name:
                reason = f"the calibration has no camera {name!r}"
            else:
                reason = "no name is specified, and the calibration has several cameras"
            hint = f"Name one of {', '.join(names)}" if any(names) else "Leave out the name"
            raise InputError("camera", reason, hint)
        return names.index(name)

    def get_camera(self, name: str = "") -> PlaneMap:
        """Returns one camera's map. `name` may be omitted if there is only one camera."""
        return self.cameras[self._get_camera_index(name)]

    def check_height(self, height_mm: float) -> None:
        """Raises InputError if the plane cannot be offset by `height_mm`."""
        if not height_mm:
            return
        for camera in self.cameras:
            if camera.camera_centre_mm is None:
                reason = (
                    f"{height_mm:g} cannot be applied, as the calibration does not know where the "
                    "camera is"
                )
                hint = (
                    "Calibrate with --plane, --camera_height_mm or --raised. A telecentric lens "
                    "needs no height"
                )
                raise InputError("height_mm", reason, hint)
            camera_height_mm = camera.camera_centre_mm[2]
            if not abs(height_mm) < camera_height_mm / 2:
                reason = (
                    f"{height_mm:g} is out of range for camera height {camera_height_mm:.0f} mm"
                )
                hint = f"Use an absolute value below {camera_height_mm / 2:.0f}"
                raise InputError("height_mm", reason, hint)

    def raised(self, height_mm: float) -> Self:
        """Returns the calibration of a parallel plane, such as a part's top face."""
        self.check_height(height_mm)
        if not height_mm:
            return self
        cameras = tuple(camera.offset_plane(height_mm) for camera in self.cameras)
        return dataclasses.replace(self, cameras=cameras)

    def scale_lengths(self, factor: float) -> Self:
        """Returns the calibration with all lengths multiplied, as for a corrected pitch."""
        cameras = tuple(camera.scale_lengths(float(factor)) for camera in self.cameras)
        board = self.reference_board
        if board:
            board = dataclasses.replace(board, axes_mm=board.axes_mm * factor)
        return dataclasses.replace(self, cameras=cameras, reference_board=board)

    def check_size(self, size: Sequence[int], location: object, camera: str = "") -> None:
        """Raises InputError at `location` unless `size` is the calibrated (width, height)."""
        expected_size = self.get_camera(camera).image_size
        if expected_size is None:
            reason = "the calibration does not know its images' size"
            raise InputError(location, reason, "Calibrate again with --image_size")
        if tuple(size) != expected_size:
            template = "the image has {}x{} pixels, and the calibration is for {}x{}"
            hint = "Use the camera settings of the board's photos, or calibrate again"
            raise InputError(location, template.format(*size, *expected_size), hint)

    def _stack_pixels(self, pixels: Pixels, parameter_name: str) -> np.ndarray:
        """Returns [camera, point, 2] pixels, with NaN for each camera that is not specified."""
        pixels_by_name = pixels if isinstance(pixels, Mapping) else {"": pixels}
        arrays = {
            self._get_camera_index(name): np.atleast_2d(values).astype(float, copy=False)
            for name, values in pixels_by_name.items()
        }
        shapes = [array.shape for array in arrays.values()]
        if len(set(shapes)) != 1 or shapes[0][1:] != (2,):
            reason = f"the shape is {' and '.join(map(str, shapes))}"
            raise InputError(parameter_name, reason, "Give [point, 2] arrays of x and y")
        if len(self.cameras) == 1:
            return arrays[0][None]  # a view, where `np.stack` would copy
        missing = np.broadcast_to(np.nan, shapes[0])
        return np.stack([arrays.get(index, missing) for index in range(len(self.cameras))])

    def _fuse_points(self, pixels: np.ndarray, pixel_sigma_px: float) -> _FusedPoints:
        """Returns the inverse-variance weighted mean on the plane of [camera, point, 2] pixels."""
        if len(self.cameras) == 1:
            points_mm, status_codes = _unproject_with_status(self.cameras[0], pixels[0])
            return _FusedPoints(points_mm, status_codes[None] == OK, status_codes)
        results = map(_unproject_with_status, self.cameras, pixels)
        points_mm, status_codes = map(np.array, zip(*results, strict=True))
        is_valid = status_codes == OK
        valid_pixels = np.where(is_valid[..., None], pixels, 0)
        jacobians = np.array(list(map(PlaneMap.compute_jacobians, self.cameras, valid_pixels)))
        mm_per_px = np.sqrt(np.square(jacobians).sum(axis=(2, 3)) / 2) + 1e-30
        noise_px = np.hypot([camera.noise_px for camera in self.cameras], pixel_sigma_px)
        is_observed = is_valid.any(axis=0)
        weights = is_valid / (mm_per_px * noise_px[:, None]) ** 2
        weights /= np.where(is_observed, weights.sum(axis=0), 1)
        fused_mm = (weights[..., None] * points_mm).sum(axis=0)
        tolerance_mm = mm_per_px * (_CAMERA_TOLERANCE_PX + 4 * noise_px[:, None])
        disagrees = is_valid & (np.linalg.norm(points_mm - fused_mm, axis=-1) > tolerance_mm)
        observed_codes = np.where(disagrees.any(axis=0), CAMERAS_DISAGREE, OK)
        fused_codes = np.where(is_observed, observed_codes, status_codes.max(axis=0))
        return _FusedPoints(fused_mm, weights, fused_codes)

    def _compute_variance(
        self,
        endpoints: Sequence[tuple[np.ndarray, _FusedPoints]],
        directions: np.ndarray,
        pixel_sigma_px: float,
    ) -> np.ndarray:
        """Returns the distances' [pair] variance in mm², from the maps and from the pixels.

        The maps' errors are correlated between the two endpoints; the pixels' are independent.
        """
        map_errors = np.float32(0)
        pixel_variance = np.zeros(len(directions))
        for sign, (all_pixels, fused) in zip((-1, 1), endpoints, strict=True):
            for camera, pixels, weights in zip(
                self.cameras, all_pixels, fused.weights, strict=True
            ):
                if not weights.any():
                    continue
                valid_pixels = np.where(weights[:, None] > 0, pixels, camera.low_px)
                gradients = sign * weights[:, None] * directions
                errors = camera.compute_error_components_mm(valid_pixels, gradients)
                map_errors = map_errors + errors
                if pixel_sigma_px:
                    mm_per_px = np.matvec(camera.compute_jacobians(valid_pixels), gradients)
                    pixel_variance += pixel_sigma_px**2 * np.square(mm_per_px).sum(axis=1)
        return pixel_variance + (np.vecdot(map_errors, map_errors) if map_errors.ndim else 0)

    def _measure_chunk(
        self, pixels_a: np.ndarray, pixels_b: np.ndarray, pixel_sigma_px: float, with_sigma: bool
    ) -> tuple[np.ndarray, np.ndarray | float, np.ndarray]:
        """Returns [pair] distances, sigmas (mm) and status codes for [camera, pair, 2] pixels."""
        fused_a = self._fuse_points(pixels_a, pixel_sigma_px)
        fused_b = self._fuse_points(pixels_b, pixel_sigma_px)
        vectors_mm = fused_b.points_mm - fused_a.points_mm
        distance_mm = np.abs(np.ascontiguousarray(vectors_mm).view(complex)[:, 0])
        codes = np.where(fused_a.status_codes == OK, fused_b.status_codes, fused_a.status_codes)
        if not with_sigma:
            return distance_mm, np.nan, codes
        # Coincident points define no direction, so the x axis is used.
        is_distinct = distance_mm[:, None] > 0
        directions = np.where(is_distinct, vectors_mm, [1, 0])
        directions /= np.where(is_distinct, distance_mm[:, None], 1)
        endpoints = [(pixels_a, fused_a), (pixels_b, fused_b)]
        variance = self._compute_variance(endpoints, directions, pixel_sigma_px)
        return distance_mm, np.sqrt(variance + (self.scale_sigma * distance_mm) ** 2), codes

    def distance(
        self, pixels_a: Pixels, pixels_b: Pixels, pixel_sigma_px: float = 0, with_sigma: bool = True
    ) -> Distances:
        """Returns the distances in mm between pairs of points on the plane.

        Args:
            pixels_a: [pair, 2] (x, y); with several cameras, such arrays by camera name, NaN where
                a camera does not see a point. A point specified in several cameras is fused.
            pixels_b: The second endpoints, in the same form.
            pixel_sigma_px: The standard deviation of each x and y; 0 treats them as exact.
            with_sigma: False skips the standard deviations, which take most of the time.
        """
        stacked_a = self._stack_pixels(pixels_a, "pixels_a")
        stacked_b = self._stack_pixels(pixels_b, "pixels_b")
        pair_count = stacked_a.shape[1]
        if stacked_b.shape[1] != pair_count:
            reason = f"the point count is {stacked_b.shape[1]}, and {pair_count} in pixels_a"
            raise InputError("pixels_b", reason, "Give the same number of points in both")
        if not 0 <= pixel_sigma_px < 1e3:
            reason = f"{pixel_sigma_px} is out of range"
            raise InputError("pixel_sigma_px", reason, "Give 0 or a few pixels")
        distance_mm = np.empty(pair_count)
        sigma_mm = np.empty(pair_count)
        codes = np.empty(pair_count, np.int8)

        def fill_chunk(chunk: slice) -> None:
            distance_mm[chunk], sigma_mm[chunk], codes[chunk] = self._measure_chunk(
                stacked_a[:, chunk], stacked_b[:, chunk], pixel_sigma_px, with_sigma
            )

        chunk_size = _SIGMA_CHUNK_SIZE if with_sigma else _CHUNK_SIZE
        chunks = [slice(start, start + chunk_size) for start in range(0, pair_count, chunk_size)]
        list(map_in_threads(fill_chunk, chunks) if len(chunks) > 1 else map(fill_chunk, chunks))
        invalid_indices = np.flatnonzero(codes != OK)
        distance_mm[invalid_indices] = sigma_mm[invalid_indices] = np.nan
        statuses = np.empty(pair_count, object)
        statuses.fill(STATUSES[OK])
        statuses[invalid_indices] = STATUSES[codes[invalid_indices]]
        return Distances(distance_mm, sigma_mm, statuses)
