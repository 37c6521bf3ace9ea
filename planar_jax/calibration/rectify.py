"""Rectifies a photo to a frontal view of the plane, at a uniform scale."""

import dataclasses
from pathlib import Path

import cv2
import numpy as np
import PIL.Image

from metrology_core.errors import InputError
from metrology_core.images import MAX_PIXELS, read_sensor_image
from metrology_core.io.files import open_atomic_writer
from planar_jax.calibration.distances import Calibration
from planar_jax.edges import MAX_SIDE_PX
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy
from planar_jax.plane_map import PlaneMap, make_grid

_FORMATS_BY_SUFFIX = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF"}
_NODE_SPACING_PX = 8  # between exactly projected output pixels; the others are interpolated
_MM_PER_INCH = 25.4


@dataclasses.dataclass(frozen=True)
class RectifiedImage:
    """An image that is black outside the calibrated area, and its scale."""

    image: np.ndarray  # [height, width] or [height, width, channel]
    mm_per_px: float

    def save_image(self, path: Path) -> None:
        """Writes a PNG or TIFF file with its resolution, so that it prints at true size."""
        image_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower())
        if image_format is None:
            reason = f"the suffix {path.suffix!r} is not that of a supported lossless format"
            raise InputError(path, reason, "Use .png or .tif")
        dpi = _MM_PER_INCH / self.mm_per_px
        with open_atomic_writer(path) as file:
            image = PIL.Image.fromarray(self.image)
            image.save(file, image_format, dpi=(dpi, dpi), compress_level=1)


def rectify(camera: PlaneMap, image: np.ndarray, mm_per_px: float | None = None) -> RectifiedImage:
    """Returns the rectified image, with the photo's x axis horizontal.

    By default, `mm_per_px` is the photo's median pixel size, rounded to two digits.
    """
    grid_shape = tuple(np.add(camera.valid_region_mask.shape, 1))
    valid_pixels = make_grid(camera.low_px, camera.high_px, grid_shape).reshape(-1, 2)
    valid_pixels = valid_pixels[camera.is_in_valid_region(valid_pixels)]
    pixel_size_mm = camera.pixel_size_mm
    if mm_per_px is None:
        mm_per_px = float(f"{pixel_size_mm:.2g}")
    if not pixel_size_mm / 100 < mm_per_px < pixel_size_mm * 20:
        reason = f"{mm_per_px:g} is too far from the photo's pixel size of {pixel_size_mm:.2g} mm"
        raise InputError("--mm_per_px", reason, "Give a value near that, or none")

    # Multiplying by this complex number rotates and scales output pixels to the plane.
    x_steps_mm = convert_to_complex(camera.compute_jacobians(valid_pixels)[:, 0])
    plane_from_output = mm_per_px * np.sign(x_steps_mm.mean())
    plane_points = convert_to_complex(camera.unproject_pixels(valid_pixels))
    output_pixels = convert_to_xy(plane_points / plane_from_output)
    node_counts = np.ceil(np.ptp(output_pixels, axis=0) / _NODE_SPACING_PX).astype(int)
    size = node_counts * _NODE_SPACING_PX
    if size.prod() > MAX_PIXELS or max(*size, *image.shape) > MAX_SIDE_PX:
        reason = (
            f"at {mm_per_px:g}, the rectified image would have {size[0]:,} x {size[1]:,} pixels"
        )
        raise InputError("--mm_per_px", reason, "Give a larger value")

    # Pad by one node on each side, since `cv2.resize` does not extrapolate.
    origin_px = output_pixels.min(axis=0)
    nodes_px = (np.indices(node_counts + 2).T - 0.5) * _NODE_SPACING_PX - 0.5 + origin_px
    nodes_mm = convert_to_xy(convert_to_complex(nodes_px).ravel() * plane_from_output)
    source_pixels = camera.project_points(nodes_mm)

    def upsample_nodes(node_values: np.ndarray) -> np.ndarray:
        coarse = node_values.reshape(nodes_px.shape[:2]).astype(np.float32)
        fine = cv2.resize(coarse, None, fx=_NODE_SPACING_PX, fy=_NODE_SPACING_PX)
        interior = slice(_NODE_SPACING_PX, -_NODE_SPACING_PX)
        return fine[interior, interior].copy()

    map_x, map_y = map(upsample_nodes, np.nan_to_num(source_pixels).T)
    if mm_per_px > 1.5 * pixel_size_mm:  # anti-aliasing
        image = cv2.GaussianBlur(image, (0, 0), 0.4 * mm_per_px / pixel_size_mm)
    rectified = cv2.remap(image, map_x, map_y, cv2.INTER_LINEAR)
    rectified[upsample_nodes(camera.is_in_valid_region(source_pixels)) < 0.999] = 0
    return RectifiedImage(rectified, mm_per_px)


def rectify_file(
    calibration: Calibration, path: Path, mm_per_px: float | None = None, camera: str = ""
) -> RectifiedImage:
    """Returns the rectified photo: 8-bit in its colour, or 16-bit at its depth but in grey."""
    image, _ = read_sensor_image(path, colour=True)
    calibration.check_size(image.shape[1::-1], path, camera)
    if image.dtype == np.uint16 or (image == image[..., :1]).all():
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return rectify(calibration.get_camera(camera), image, mm_per_px)
