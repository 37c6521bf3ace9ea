"""Converts edges from pixels to part coordinates, and models the errors of that conversion.

Pixels, points and directions are complex numbers, x + iy. Normals point from dark to bright.
Lengths on the plane are in `Optics.unit`.
"""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np

from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from planar_jax.calibration.distances import Calibration, EdgeBias
from planar_jax.edge_response import estimate_edge_response
from planar_jax.edges import MAX_SIDE_PX, compute_grey_range, normalise_brightness
from planar_jax.gauging.response_correction import (
    ERRORS_BY_STATUS,
    ResponseCorrection,
    compute_response_correction,
)
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy, dot
from planar_jax.plane_map import PlaneMap

_EDGE_KINDS = ("dark", "bright", "top")
_MAX_HEIGHT_MM = 1e6
DEFAULT_RELATIVE_HEIGHT_SIGMA = 0.02
_MIN_RELATIVE_CONTRAST = 0.08  # fraction of the image's grey range
_MIN_ABSOLUTE_CONTRAST = 0.015  # fraction of full scale
_MIN_SIDE_PX = 16


@dataclasses.dataclass(frozen=True)
class Body:
    """The part model: a right prism that lies on the plane.

    Attributes:
        height_mm: The part's thickness, or None if it is not stated, which a perspective lens does
            not allow.
        edges: `dark` or `bright` for the silhouette of a part of that polarity, or `top` if all
            edges lie on the top face. If empty, the part is assumed dark on a bright background,
            and under front lighting its walls may resemble either the part or the background.
        height_sigma_mm: The standard deviation of `height_mm`; by default 2% of it.
    """

    height_mm: float | None = None
    edges: str = ""
    height_sigma_mm: float | None = None

    @property
    def is_dark(self) -> bool:
        return self.edges != "bright"

    def __post_init__(self) -> None:
        lengths_mm = {"height_mm": self.height_mm, "height_sigma_mm": self.height_sigma_mm}
        for name, length_mm in lengths_mm.items():
            if length_mm is not None and not 0 <= length_mm < _MAX_HEIGHT_MM:
                hint = f"Give 0 or more, and below {_MAX_HEIGHT_MM:,.0f}"
                raise InputError(name, f"{length_mm:g} is not a length", hint)
        if self.edges not in ("", *_EDGE_KINDS):
            reason = f"{self.edges!r} is not a kind of edge"
            raise InputError("edges", reason, f"Give {' or '.join(_EDGE_KINDS)}")


@dataclasses.dataclass(frozen=True)
class Optics:
    """The imaging model of one camera and one part model.

    Attributes:
        camera: The map from pixels to the plane.
        unit: `mm`, or `px` if there is no calibration.
        body: The part model.
        bias: The edge bias and its uncertainty.
        scale_sigma: The relative standard deviation of all lengths.
        extrapolated_camera: `camera` with no invalid region, only to detect what lies there.
        correction: For one photo's exposure and gamma.
    """

    camera: PlaneMap
    unit: str
    body: Body
    bias: EdgeBias
    scale_sigma: float
    extrapolated_camera: PlaneMap | None = None
    correction: ResponseCorrection = dataclasses.field(default_factory=ResponseCorrection)

    @property
    def pixel_size(self) -> float:
        return self.camera.pixel_size_mm

    @functools.cached_property
    def _nadir(self) -> complex:
        centre_mm = self.camera.camera_centre_mm
        return 0j if centre_mm is None else complex(*centre_mm[:2])

    @functools.cached_property
    def _inverse_camera_height(self) -> float:
        """In 1/mm, or 0 if the camera's height is unknown."""
        centre_mm = self.camera.camera_centre_mm
        return 0.0 if centre_mm is None else 1 / centre_mm[2]

    @property
    def _relative_height(self) -> float:
        """The part's height as a fraction of the camera's."""
        return (self.body.height_mm or 0) * self._inverse_camera_height

    def _unproject_to_plane(self, pixels: np.ndarray) -> np.ndarray:
        return convert_to_complex(self.camera.unproject_pixels(convert_to_xy(pixels)))

    def _compute_pixel_axes(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [point, 2] displacements on the plane for a step of one pixel in x, and in y."""
        return convert_to_complex(self.camera.compute_jacobians(convert_to_xy(pixels)))

    def is_top_edge(self, top_offsets: np.ndarray) -> np.ndarray:
        """Returns a [point] mask of the edges that belong to the top face.

        A silhouette shows whichever of the top and bottom edges extends further from the part.

        Args:
            top_offsets: [point] unprojected top minus bottom position, along the normal.
        """
        if self.body.edges == "top":
            return np.ones(len(top_offsets), bool)
        return top_offsets < 0 if self.body.is_dark else top_offsets > 0

    def unproject_to_faces(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [point] positions of `pixels` on the bottom face, and on the top face."""
        bottom = self._unproject_to_plane(pixels)
        return bottom, bottom - self._relative_height * (bottom - self._nadir)

    def unproject_edges(
        self, pixels: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns [point] positions and normals of the edges with image gradients `directions`."""
        bottom, top = self.unproject_to_faces(pixels)
        x_axes, y_axes = self._compute_pixel_axes(pixels).T
        normals = np.sign(1j * (directions.imag * x_axes - directions.real * y_axes))
        return np.where(self.is_top_edge(dot(top - bottom, normals)), top, bottom), normals

    def _project_to_plane(self, points: np.ndarray, on_top: np.ndarray | bool) -> np.ndarray:
        """Returns the [point, 2] shadows on the plane of `points` on the top or bottom face."""
        inverse_magnification = 1 - self._relative_height * on_top
        return convert_to_xy(self._nadir + (points - self._nadir) / inverse_magnification)

    def project_points(self, points: np.ndarray, on_top: np.ndarray | bool = True) -> np.ndarray:
        """Returns the [point] pixels of `points` on the top or bottom face; NaN outside the map."""
        return convert_to_complex(
            self.camera.project_points(self._project_to_plane(points, on_top))
        )

    def project_edges(
        self, points: np.ndarray, normals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns [point] pixels and `compute_normal_gradients`, for calipers and overlays.

        It inverts `unproject_edges` to a fraction of a pixel.
        """
        on_top = self.is_top_edge(dot(self._nadir - points, normals))
        pixels, inverse_jacobians = self.camera.approximate_pixels(
            self._project_to_plane(points, on_top)
        )
        x_steps, y_steps = convert_to_complex(inverse_jacobians).T
        gradients = 1j * (normals.imag * x_steps - normals.real * y_steps)
        return convert_to_complex(pixels), gradients / dot(y_steps, 1j * x_steps)

    def convert_edges(self, points: np.ndarray, normals: np.ndarray, body: Body) -> np.ndarray:
        """Returns the [point] positions at which the same pixels put these edges for `body`."""
        depths = dot(self._nadir - points, normals)
        bottom = convert_to_complex(self._project_to_plane(points, self.is_top_edge(depths)))
        optics = dataclasses.replace(self, body=body)
        relative_heights = optics._relative_height * optics.is_top_edge(depths)
        return bottom - relative_heights * (bottom - self._nadir)

    def compute_normal_gradients(self, pixels: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Returns the [point] image gradient of the plane coordinate along `normals`.

        The gradient's magnitude is the size of a pixel across the edge.
        """
        return convert_to_complex(dot(self._compute_pixel_axes(pixels), normals[:, None]))

    def compute_correlated_errors(
        self,
        pixels: np.ndarray,
        normals: np.ndarray,
        on_top: np.ndarray,
        bias_errors: np.ndarray | float = 0.0,
        wall_errors: np.ndarray | float = 0.0,
        plane_points: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns [point, source] displacements along `normals`, for one sigma of each source.

        The error sources are common to all shapes in an image.

        Args:
            pixels, normals, on_top: [point].
            bias_errors: [point, 3] `compute_bias_errors_px` on the plane, for points on an edge.
            wall_errors: [point] standard deviations that a wall's appearance causes.
            plane_points: [point] `pixels` on the bottom face, if they are known already.
        """
        bias_errors = np.broadcast_to(bias_errors, (len(pixels), 3))
        points = self._unproject_to_plane(pixels) if plane_points is None else plane_points
        normals_xy = convert_to_xy(normals)
        height_derivatives = self._inverse_camera_height * dot(points - self._nadir, normals)
        centre_jacobian = np.column_stack([normals_xy, height_derivatives]) * self._relative_height
        centre_factor_mm = self.camera.centre_covariance_factor_mm
        if centre_factor_mm is None:
            centre_factor_mm = np.zeros((3, 3))
        height_sigma_mm = self.body.height_sigma_mm
        if height_sigma_mm is None:
            height_sigma_mm = DEFAULT_RELATIVE_HEIGHT_SIGMA * (self.body.height_mm or 0)
        return np.column_stack(
            [
                self.camera.compute_error_components_mm(convert_to_xy(pixels), normals_xy),
                on_top[:, None] * centre_jacobian @ centre_factor_mm,
                on_top * height_derivatives * height_sigma_mm,
                self.scale_sigma * dot(points, normals) + bias_errors[:, 0],
                bias_errors[:, 1:],
                np.broadcast_to(wall_errors, len(pixels)),
            ]
        )

    def compute_bias_errors_px(self, blur_px: float, clipped_fraction: float) -> np.ndarray:
        """Returns the [3] bias errors of an edge of which `clipped_fraction` is overexposed.

        The components are the masters' offset error that correlates with the scale, its
        independent remainder, and the error from a blur, exposure or gamma unlike the masters'.
        """
        correction = self.correction
        blur_change_px = blur_px - self.bias.blur_px if self.unit == "mm" else 0.0
        error_px = math.hypot(
            self.bias.blur_fraction * blur_change_px,
            correction.clipping_blur_fraction * blur_change_px * clipped_fraction,
            correction.clipping_sigma_px * clipped_fraction,
            correction.sigma_px,
        )
        return np.array([*self.bias.offset_covariance_factor_px, error_px])


@dataclasses.dataclass(frozen=True)
class MeasurementImage:
    """A photo that is prepared for measurement.

    Attributes:
        image: [height, width] from `normalise_brightness`.
        optics: The imaging model.
        min_contrast: The contrast threshold for an edge, as a fraction of full scale.
    """

    image: np.ndarray
    optics: Optics
    min_contrast: float

    @property
    def status(self) -> str:
        """`ok`, or the reason why no edge in the photo can be measured."""
        return self.optics.correction.status

    def check_status(self, location: object) -> None:
        """Raises `InputError` at `location` unless `status` is `ok`."""
        if self.status != "ok":
            raise InputError(location, *ERRORS_BY_STATUS[self.status])


def _check_bright_background(grey: np.ndarray, dark_threshold: float, location: object) -> None:
    """Raises `InputError` if the background of `grey` [height, width] is dark.

    A bright part on a dark background is indistinguishable from a hole, whose walls occlude the
    opposite edges.
    """
    border = np.concatenate([grey[[0, -1], ::4].ravel(), grey[::4, [0, -1]].ravel()])
    for region, values in (("the image border", border), ("most of the image", grey[::16, ::16])):
        if np.median(values) < dark_threshold:
            reason = f"{region} is dark, so the part cannot be distinguished from the background"
            raise InputError(location, reason, "Give the edges as dark or bright, as the part is")


class Station:
    """A camera that measures in mm with a calibration, or in pixels without one."""

    def __init__(self, calibration: Calibration | None = None, camera: str = "") -> None:
        self.calibration = calibration
        self.unit = "mm" if calibration else "px"
        self._camera_name = camera
        self._get_optics = functools.lru_cache(8)(self._build_optics)
        if calibration:
            calibration.get_camera(camera)  # raises if there is no such camera
        elif camera:
            raise InputError("--camera", f"{camera!r} needs a calibration", "Add --calibration")

    @property
    def pixel_size(self) -> float:
        """In `unit`, on the plane."""
        calibration = self.calibration
        return calibration.get_camera(self._camera_name).pixel_size_mm if calibration else 1.0

    def check_body(self, body: Body) -> None:
        """Raises `InputError` if `body.height_mm` is needed and missing, or cannot be applied."""
        if not self.calibration:
            if body.height_mm:
                reason = f"{body.height_mm:g} needs a calibration"
                raise InputError("height_mm", reason, "Add --calibration")
        elif body.height_mm is not None:
            self.calibration.check_height(body.height_mm)
        elif self.calibration.reference_board:  # without a board, the lens is telecentric
            centre_mm = self.calibration.get_camera(self._camera_name).camera_centre_mm
            reason = "the part's thickness is not stated, and perspective enlarges its top face"
            if centre_mm is not None:
                reason += f" by {1 / centre_mm[2]:.2%} for each mm"
            hint = (
                "Give --height_mm, or height_mm in the plan. 0 suits a print, a foil or a "
                "telecentric lens"
            )
            raise InputError("height_mm", reason, hint)

    def _build_optics(self, image_size: tuple[int, int], body: Body) -> Optics:
        self.check_body(body)
        calibration = self.calibration
        if not calibration:
            return Optics(PlaneMap.create_identity(image_size), "px", body, EdgeBias(), 0.0)
        camera = calibration.get_camera(self._camera_name)
        extrapolated_camera = None
        if not camera.valid_region_mask.all():
            full_mask = np.ones_like(camera.valid_region_mask)
            extrapolated_camera = dataclasses.replace(camera, valid_region_mask=full_mask)
        bias = calibration.edge_bias
        return Optics(camera, "mm", body, bias, calibration.scale_sigma, extrapolated_camera)

    def get_calibrated_optics(self, body: Body) -> Optics:
        """Returns the imaging model without a photo. The station must have a calibration."""
        return self._get_optics((0, 0), body)

    def shot(
        self, photo: np.ndarray | Path, body: Body | None = None, name: object = None
    ) -> MeasurementImage:
        """Returns `photo` prepared for measurement.

        Args:
            photo: A file, or a [height, width] uint8 or uint16 image in the sensor's orientation.
            body: The part model; by default with no stated thickness.
            name: Identifies the photo in error messages.
        """
        shot = self.prepare_image(photo, body, name)
        if not self.calibration:  # sizes in pixels are those of the image
            return shot
        response = estimate_edge_response(shot.image)
        correction = compute_response_correction(response, shot.optics.bias)
        optics = dataclasses.replace(shot.optics, correction=correction)
        return dataclasses.replace(shot, optics=optics)

    def prepare_image(
        self, photo: np.ndarray | Path, body: Body | None = None, name: object = None
    ) -> MeasurementImage:
        """Returns what `shot` does, with no correction or check of exposure and gamma."""
        location = name or (photo if isinstance(photo, Path) else "photo")
        body = body or Body()
        image = read_sensor_image(photo)[0] if isinstance(photo, Path) else photo
        if image.ndim != 2 or image.dtype not in (np.uint8, np.uint16):
            reason = f"the image is {image.dtype} of shape {image.shape}"
            raise InputError(location, reason, "Give a grey uint8 or uint16 image")
        height, width = image.shape
        if not _MIN_SIDE_PX <= min(height, width) <= max(height, width) <= MAX_SIDE_PX:
            hint = f"Give an image of {_MIN_SIDE_PX} to {MAX_SIDE_PX:,} pixels a side"
            raise InputError(location, f"the image has {width}x{height} pixels", hint)
        if self.calibration:
            self.calibration.check_size((width, height), location, self._camera_name)
        grey = normalise_brightness(image)
        darkest, brightest = compute_grey_range(grey[::2, ::2])
        if body.height_mm and not body.edges:
            _check_bright_background(grey, (2 * darkest + brightest) / 3, location)
        min_contrast = max(_MIN_RELATIVE_CONTRAST * (brightest - darkest), _MIN_ABSOLUTE_CONTRAST)
        return MeasurementImage(grey, self._get_optics((width, height), body), min_contrast)
