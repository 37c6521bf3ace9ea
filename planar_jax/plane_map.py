"""A camera's fitted map from pixels to the plane, in its stored form. Imports no JAX."""

import dataclasses
import functools
from typing import Self

import numpy as np
import scipy.interpolate
import scipy.sparse
import scipy.spatial

_MIN_TABULATED_POINTS = 4096  # for fewer, SciPy's single call is faster than many NumPy calls
_MAX_NEWTON_STEPS = 6
_NEWTON_TOLERANCE_PX = 0.5  # on the last step; the error that remains after it is far smaller


def make_grid(low_px: np.ndarray, high_px: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the [column, row, 2] pixels of a regular grid from `low_px` to `high_px`."""
    coordinates = map(np.linspace, low_px, high_px, shape[:2])
    return np.stack(np.meshgrid(*coordinates, indexing="ij"), axis=-1)


def _find_cells(coordinates: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nearest cell of a grid to each of the [2, point] `coordinates`, in cells.

    The results are the [2, point] column and row, as floats, and the [point] flat indices.
    """
    cells = np.floor(coordinates)
    for indices, count in zip(cells, shape, strict=True):
        if not 0 <= indices.min(initial=0) <= indices.max(initial=0) < count:
            np.nan_to_num(indices.clip(0, count - 1, out=indices), copy=False)
    flat_cells = cells[0] * shape[1]
    flat_cells += cells[1]
    return cells, flat_cells.astype(np.intp)


@dataclasses.dataclass(frozen=True)
class PlaneMap:
    """Three grids over one rectangle of pixels, each indexed by x first.

    A covariance factor is a matrix F whose product F F' is the covariance. Each of its components
    (columns) is an independent error of one standard deviation.

    Attributes:
        name: The camera's name; empty if there is only one camera.
        image_size: (width, height) in pixels, if known.
        low_px, high_px: [2] opposite corners of the rectangle.
        grid_points_mm: [column, row, 2] plane coordinates, interpolated by a cubic spline.
        valid_region_mask: [column, row] whether each cell lies in the calibrated area.
        covariance_factor_mm: [column, row, 2, component] of the plane coordinates, interpolated
            bilinearly. All cameras of a calibration share their components.
        noise_px: The standard deviation of the board points detected by this camera.
        camera_centre_mm: [3] the optical centre's nadir (x, y) and its height, if known.
        centre_covariance_factor_mm: [3, component] of `camera_centre_mm`. All cameras of a
            calibration share these components too, which are independent of the maps'.
    """

    name: str
    image_size: tuple[int, int] | None
    low_px: np.ndarray
    high_px: np.ndarray
    grid_points_mm: np.ndarray
    valid_region_mask: np.ndarray
    covariance_factor_mm: np.ndarray
    noise_px: float
    camera_centre_mm: np.ndarray | None = None
    centre_covariance_factor_mm: np.ndarray | None = None

    @classmethod
    def create_identity(cls, image_size: tuple[int, int]) -> Self:
        """Returns the exact map whose plane coordinates equal the pixel coordinates."""
        low_px = np.full(2, -0.5)
        high_px = np.array(image_size) - 0.5
        return cls(
            name="",
            image_size=image_size,
            low_px=low_px,
            high_px=high_px,
            grid_points_mm=make_grid(low_px, high_px, (4, 4)),
            valid_region_mask=np.ones((4, 4), bool),
            covariance_factor_mm=np.zeros((2, 2, 2, 1), np.float32),
            noise_px=0.0,
        )

    def scale_lengths(self, factor: float) -> Self:
        """Returns the map with every length in millimetres multiplied by `factor`."""
        centre_mm = self.camera_centre_mm
        centre_factor_mm = self.centre_covariance_factor_mm
        return dataclasses.replace(
            self,
            grid_points_mm=self.grid_points_mm * factor,
            covariance_factor_mm=self.covariance_factor_mm * factor,
            camera_centre_mm=None if centre_mm is None else centre_mm * factor,
            centre_covariance_factor_mm=(
                None if centre_factor_mm is None else centre_factor_mm * factor
            ),
        )

    def negate_y(self) -> Self:
        """Returns the map with the plane's y axis reversed."""
        signs = np.array([1, -1, 1], np.float32)
        centre_mm = self.camera_centre_mm
        centre_factor_mm = self.centre_covariance_factor_mm
        return dataclasses.replace(
            self,
            grid_points_mm=self.grid_points_mm * signs[:2],
            covariance_factor_mm=self.covariance_factor_mm * signs[:2, None],
            camera_centre_mm=None if centre_mm is None else centre_mm * signs,
            centre_covariance_factor_mm=(
                None if centre_factor_mm is None else centre_factor_mm * signs[:, None]
            ),
        )

    def offset_plane(self, height_mm: float) -> Self:
        """Returns the map of the parallel plane `height_mm` nearer to the camera.

        Requires the camera centre, whose errors become additional components.
        """
        assert self.camera_centre_mm is not None and self.centre_covariance_factor_mm is not None
        nadir_mm = self.camera_centre_mm[:2]
        camera_height_mm = self.camera_centre_mm[2]
        nadir_errors_mm = self.centre_covariance_factor_mm[:2]
        height_errors_mm = self.centre_covariance_factor_mm[2]
        fraction = height_mm / camera_height_mm
        grid_px = make_grid(self.low_px, self.high_px, self.covariance_factor_mm.shape)
        from_nadir_mm = self.unproject_pixels(grid_px) - nadir_mm
        centre_errors_mm = fraction * (
            nadir_errors_mm + from_nadir_mm[..., None] / camera_height_mm * height_errors_mm
        )
        map_errors_mm = (1 - fraction) * self.covariance_factor_mm
        return dataclasses.replace(
            self,
            grid_points_mm=self.grid_points_mm - fraction * (self.grid_points_mm - nadir_mm),
            covariance_factor_mm=np.concatenate(
                [map_errors_mm, centre_errors_mm], axis=-1, dtype=np.float32
            ),
            camera_centre_mm=self.camera_centre_mm - [0, 0, height_mm],
        )

    @functools.cached_property
    def _spline(self) -> scipy.interpolate.NdBSpline:
        x, y = map(np.linspace, self.low_px, self.high_px, self.grid_points_mm.shape)
        spline_x = scipy.interpolate.make_interp_spline(x, self.grid_points_mm)
        spline_y = scipy.interpolate.make_interp_spline(y, spline_x.c.swapaxes(0, 1))
        return scipy.interpolate.NdBSpline((spline_x.t, spline_y.t), spline_y.c.swapaxes(0, 1), 3)

    @functools.cached_property
    def _cell_polynomials(self) -> np.ndarray:
        """The spline as [x power, y power, cell, 2] coefficients, highest powers first.

        The variables run from 0 to 1 across each cell.
        """
        x, y = map(np.arange, self.grid_points_mm.shape[:2])
        along_y = scipy.interpolate.CubicSpline(y, self.grid_points_mm, axis=1).c
        along_both = scipy.interpolate.CubicSpline(x, along_y, axis=2).c
        return np.ascontiguousarray(along_both.swapaxes(1, 2)).reshape(4, 4, -1, 2)

    def _evaluate_cell_polynomials(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the spline's [point, 2] values at [point, 2] pixels."""
        cell_counts = tuple(count - 1 for count in self.grid_points_mm.shape[:2])
        coordinates = self._scale_pixels(pixels, cell_counts)
        cells, flat_cells = _find_cells(coordinates, cell_counts)
        coordinates -= cells
        # Multiplying by 1 + i repeats each value for both plane axes, faster than `np.repeat`.
        x, y = (coordinates * (1 + 1j)).view(float).reshape(2, -1, 2)
        # Horner's rule in both variables. Reusing the buffers keeps them in the CPU cache.
        term = cells.reshape(x.shape)

        def evaluate_in_y(coefficients: np.ndarray, out: np.ndarray) -> np.ndarray:
            coefficients[0].take(flat_cells, axis=0, out=out, mode="clip")
            for terms in coefficients[1:]:
                out *= y
                out += terms.take(flat_cells, axis=0, out=term, mode="clip")
            return out

        result = evaluate_in_y(self._cell_polynomials[0], np.empty_like(x))
        for coefficients in self._cell_polynomials[1:]:
            result *= x
            result += evaluate_in_y(coefficients, coordinates.reshape(x.shape))
        return result

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [point, 2] mm for [point, 2] pixels, without checking the valid region."""
        if np.ndim(pixels) == 2 and len(pixels) >= _MIN_TABULATED_POINTS:
            return self._evaluate_cell_polynomials(pixels)
        return self._spline(pixels)

    def compute_jacobians(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [point, pixel axis, plane axis] derivatives of the map, in mm per pixel."""
        return np.stack([self._spline(pixels, nu=order) for order in ((1, 0), (0, 1))], axis=1)

    @functools.cached_property
    def pixel_size_mm(self) -> float:
        """The median size of a pixel in the valid region."""
        jacobians = self.compute_jacobians(self.sample_pixels(200, np.random.default_rng(0)))
        return float(np.sqrt(np.median(np.abs(np.linalg.det(jacobians)))))

    def _compute_inverse_jacobians(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [point, plane axis, pixel axis] derivatives, in pixels per mm."""
        (a, b), (c, d) = np.moveaxis(self.compute_jacobians(pixels), 0, -1)
        return np.array([[d, -c], [-b, a]]).T / (a * d - b * c + 1e-300)[:, None, None]

    @functools.cached_property
    def _newton_seeds(self) -> tuple[scipy.spatial.KDTree, np.ndarray, np.ndarray]:
        """Plane points in the valid region, their pixels, and the inverse Jacobians there."""
        grid_px = make_grid(self.low_px, self.high_px, (65, 49)).reshape(-1, 2)
        sampled_px = self.sample_pixels(9, np.random.default_rng(0))
        pixels = np.vstack([grid_px[self.is_in_valid_region(grid_px)], sampled_px])
        tree = scipy.spatial.KDTree(self.unproject_pixels(pixels))
        return tree, pixels, self._compute_inverse_jacobians(pixels)

    def approximate_pixels(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns [point, 2] pixels and [point, plane axis, pixel axis] derivatives, quickly.

        Both come from the map's linearisation at the nearest seed. In the valid region, the
        pixels are accurate to a fraction of a pixel.
        """
        tree, seed_pixels, inverse_jacobians = self._newton_seeds
        nearest = tree.query(points_mm)[1]
        from_seed_mm = points_mm - tree.data[nearest]
        inverse_jacobians = inverse_jacobians[nearest]
        return seed_pixels[nearest] + np.vecmat(from_seed_mm, inverse_jacobians), inverse_jacobians

    def project_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Returns [point, 2] pixels for [point, 2] mm; NaN where Newton's method fails."""
        pixels, _ = self.approximate_pixels(points_mm)
        for _ in range(_MAX_NEWTON_STEPS):
            pixels = pixels.clip(self.low_px - 1, self.high_px + 1)
            residuals_mm = points_mm - self.unproject_pixels(pixels)
            steps_px = np.vecmat(residuals_mm, self._compute_inverse_jacobians(pixels))
            pixels += steps_px
            has_converged = np.abs(steps_px).max(axis=1) < _NEWTON_TOLERANCE_PX
            if has_converged.all():
                break
        return np.where(has_converged[:, None], pixels, np.nan)

    def _scale_pixels(self, pixels: np.ndarray, cell_counts: tuple[int, ...]) -> np.ndarray:
        """Returns [2, point] coordinates from 0 at `low_px` to `cell_counts` at `high_px`."""
        coordinates = np.subtract(
            np.transpose(pixels), self.low_px[:, None], dtype=float, order="C"
        )
        coordinates *= (cell_counts / (self.high_px - self.low_px))[:, None]
        return coordinates

    @functools.cached_property
    def _padded_mask(self) -> np.ndarray:
        """`valid_region_mask` with its last column and row repeated, for pixels at `high_px`."""
        return np.pad(self.valid_region_mask, (0, 1), mode="edge")

    def is_in_valid_region(self, pixels: np.ndarray) -> np.ndarray:
        """Returns [point] whether each of the [point, 2] pixels is in the calibrated area."""
        shape = self.valid_region_mask.shape
        coordinates = self._scale_pixels(pixels, shape)
        limits = self._scale_pixels(self.high_px[None], shape)
        is_inside = (coordinates >= 0) & (coordinates <= limits)
        with np.errstate(invalid="ignore"):  # the cell of a pixel that is not inside is irrelevant
            cells = coordinates.astype(np.int32)
        flat_cells = cells[0] * self._padded_mask.shape[1] + cells[1]
        return self._padded_mask.take(flat_cells, mode="clip") & is_inside[0] & is_inside[1]

    def sample_pixels(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns [count, 2] pixels drawn uniformly from the valid region."""
        cells = rng.choice(np.argwhere(self.valid_region_mask), count) + rng.random((count, 2))
        return self.low_px + cells / self.valid_region_mask.shape * (self.high_px - self.low_px)

    def _build_interpolation_matrix(
        self, pixels: np.ndarray, directions: np.ndarray
    ) -> scipy.sparse.csr_array:
        """Returns [point, node * 2] bilinear weights on the covariance grid, times `directions`."""
        last_node = np.array(self.covariance_factor_mm.shape[:2]) - 1
        row_count = last_node[1] + 1
        coordinates = self._scale_pixels(pixels, tuple(last_node)).T.clip(0, last_node)
        cells = np.minimum(coordinates.astype(np.int32), last_node - 1)
        x, y = (coordinates - cells).T.astype(np.float32)
        weights = np.column_stack([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y])
        entries = weights[:, :, None] * directions[:, None].astype(np.float32)
        corner_offsets = (2 * np.array([0, 1, row_count, row_count + 1])[:, None] + [0, 1]).ravel()
        columns = 2 * (cells[:, 0] * row_count + cells[:, 1])[:, None] + corner_offsets
        row_starts = np.arange(0, entries.size + 1, 8)
        return scipy.sparse.csr_array(
            (entries.ravel(), columns.ravel(), row_starts),
            shape=(len(pixels), 2 * (last_node + 1).prod()),
        )

    def compute_error_components_mm(self, pixels: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Returns the [point, component] covariance factor along [point, 2] plane directions."""
        factor = self.covariance_factor_mm.reshape(-1, self.covariance_factor_mm.shape[-1])
        return self._build_interpolation_matrix(pixels, directions) @ factor
