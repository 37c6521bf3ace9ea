"""A calibration's observations and parameters, with their residuals and normal equations."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.linalg
import scipy.sparse

from planar_jax.boards.patterns import BoardObservation, get_grid_points, group_by_camera
from planar_jax.metric_map import projection
from planar_jax.metric_map.distortion_field import FieldDomain
from planar_jax.metric_map.overlap import find_isolated_photos
from planar_jax.metric_map.posterior import NormalEquations

_MAX_POINTS = 40_000  # more cost time and memory, and add almost no accuracy
_MIN_POINTS_PER_PHOTO = 9  # a photo that has fewer in the subsample keeps all of its points
_MAX_SOLVED_BOARD_POINTS = 1200  # on a denser board the print errors average out instead
_TOTAL_BASIS_COUNT = 800  # over all cameras
_MIN_BASIS_COUNT = 80  # per camera
_MAX_BASIS_COUNT = 700


@dataclasses.dataclass(frozen=True)
class Linearisation:
    """The residuals at a parameter vector, and their Jacobian without the field coefficients."""

    parameters: np.ndarray  # [parameter]
    residuals_px: np.ndarray  # [point, 2] observed - predicted
    jacobian: scipy.sparse.csr_array  # [point * 2, parameter]
    plane_points: np.ndarray  # [point, 2] in pitches


class ParameterLayout:
    """Indices into the parameter vector: the shared parameters, then a block for each position.

    Attributes:
        lens: [camera, 16].
        camera_centre: [camera, 3].
        board_strain: [2].
        board_point_offsets: [board point, 2].
        padded_point_offsets: [board point + 1, 2] the same, and a last row that is fixed at zero.
        field_coefficients: [camera, 2, basis].
        local_blocks: [position, local] all parameters of each position.
        poses: [position, 3].
        out_of_plane: [photo, 8].
        tilted_poses: [photo, 8] equal for the photos of one position. If no board is tilted, all
            are the index of a parameter that is fixed at zero.
        shared_count: The number of parameters before `local_blocks`.
        parameter_count: The length of the vector.
    """

    def __init__(
        self,
        photo_cameras: np.ndarray,
        photo_positions: np.ndarray,
        board_point_count: int,
        basis_count: int,
        has_tilted_boards: bool,
    ) -> None:
        """Takes the [photo] camera index and position index of each photo."""
        camera_count = photo_cameras.max() + 1
        position_count = photo_positions.max() + 1
        self.parameter_count = 0
        self.lens = self._allocate_indices(camera_count, projection.LENS.stop)
        self.camera_centre = self._allocate_indices(camera_count, 3)
        self.board_strain = self._allocate_indices(2)
        self.padded_point_offsets = self._allocate_indices(board_point_count + 1, 2)
        self.board_point_offsets = self.padded_point_offsets[:-1]
        self.field_coefficients = self._allocate_indices(camera_count, 2, basis_count)
        self.shared_count = self.parameter_count
        tilted_start = 3 + 8 * camera_count
        block_size = tilted_start + 8 * has_tilted_boards
        self.local_blocks = self._allocate_indices(position_count, block_size)
        self.poses = self.local_blocks[:, :3]
        out_of_plane = self.local_blocks[:, 3:tilted_start].reshape(position_count, camera_count, 8)
        self.out_of_plane = out_of_plane[photo_positions, photo_cameras]
        if has_tilted_boards:
            self.tilted_poses = self.local_blocks[photo_positions, tilted_start:]
        else:
            self.tilted_poses = np.full_like(self.out_of_plane, self.padded_point_offsets[-1, 0])

    def _allocate_indices(self, *shape: int) -> np.ndarray:
        start = self.parameter_count
        self.parameter_count += int(np.prod(shape))
        return np.arange(start, self.parameter_count).reshape(shape)


def _build_domain(photos: Sequence[BoardObservation], basis_count: int) -> FieldDomain:
    """Returns one camera's domain: the image if its size is known, else the points' bounds."""
    grids = get_grid_points(photos)
    pixels = np.concatenate([grid.pixels for grid in grids])
    if image_size := photos[0].image_size:
        low_px = np.full(2, -0.5)
        high_px = np.array(image_size) - 0.5
    else:
        margin_px = 1.5 * max(grid.fit_pitches().max() for grid in grids)
        low_px = pixels.min(axis=0) - margin_px
        high_px = pixels.max(axis=0) + margin_px
    stride = math.ceil(len(pixels) / _MAX_POINTS)
    return FieldDomain.from_points(low_px, high_px, basis_count, pixels[::stride])


def _subsample_points(point_photos: np.ndarray) -> np.ndarray:
    """Returns the indices of the points to fit, given [point] photo indices. No photo is lost."""
    is_sampled = np.zeros(len(point_photos), bool)
    is_sampled[np.random.default_rng(0).permutation(len(point_photos))[:_MAX_POINTS]] = True
    is_undersampled = np.bincount(point_photos, is_sampled) < _MIN_POINTS_PER_PHOTO
    return np.flatnonzero(is_sampled | is_undersampled[point_photos])


def _encode_keys(keys: Sequence[object]) -> np.ndarray:
    """Returns an integer code for each key, counting distinct keys in order of appearance."""
    codes: dict[object, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys])


def assign_position_indices(photos: Sequence[BoardObservation]) -> np.ndarray:
    """Returns [photo] indices. Cameras share a position only if their grid indices are absolute."""
    keys = [
        photo.position if photo.has_absolute_indices else index
        for index, photo in enumerate(photos)
    ]
    return _encode_keys(keys)


class Problem:
    """The observed points of a calibration, and the layout of its parameters.

    Attributes:
        photos: The observations, all of which have points.
        camera_names: In order of first appearance.
        domains: Each camera's field domain.
        is_tilted: [photo] whether the board is deliberately held out of the plane.
        photo_cameras, photo_positions: [photo] indices.
        is_isolated: [photo] whether a flat board overlaps too few others to show its tilt.
        board_radii: [photo] the RMS length of the nominal points, in pitches.
        photo_nominal_points: For each photo, `nominal_points` of all its points, sampled or not.
        pixels: [point, 2] detected coordinates.
        grid_indices: [point, 2] (i, j) on the board.
        nominal_points: [point, 2] coordinates on an error-free board, in pitches.
        point_photos, point_cameras, point_positions: [point] indices.
        camera_point_indices: For each camera, the indices of its points.
        pitch_px: The median distance between neighbouring points.
        board_points: [board point, 2] (i, j) of the points whose print error is estimated.
        board_point_indices: [point] the row of `board_points`, or -1.
        layout: Indices into the parameter vector.
    """

    def __init__(
        self,
        photos: Sequence[BoardObservation],
        nominal_points: Sequence[np.ndarray],
        with_field: bool = True,
    ) -> None:
        """Takes photos that all have points, and each photo's [point, 2] nominal coordinates."""
        photos_by_camera = group_by_camera(photos)
        grids = get_grid_points(photos)
        self.photos = list(photos)
        self.camera_names = list(photos_by_camera)
        self.is_tilted = np.array([photo.is_tilted for photo in photos])
        self.pitch_px = float(np.median([grid.fit_pitches() for grid in grids]))
        self.photo_cameras = _encode_keys([photo.camera for photo in photos])
        self.photo_positions = assign_position_indices(photos)
        self.photo_nominal_points = list(nominal_points)
        self.board_radii = np.sqrt([np.square(xy).sum(axis=1).mean() for xy in nominal_points])
        # Tilted boards determine the lens, which then shows any flat board's tilt.
        self.is_isolated = find_isolated_photos(grids, self.photo_cameras, self.photo_positions)
        self.is_isolated &= ~self.is_tilted.any()

        all_point_photos = np.repeat(np.arange(len(photos)), list(map(len, grids)))
        sample = _subsample_points(all_point_photos)
        self.point_photos = all_point_photos[sample]
        self.point_cameras = self.photo_cameras[self.point_photos]
        self.point_positions = self.photo_positions[self.point_photos]
        self.pixels = np.concatenate([grid.pixels for grid in grids])[sample]
        self.grid_indices = np.concatenate([grid.indices for grid in grids])[sample]
        self.nominal_points = np.concatenate(nominal_points)[sample]
        self.camera_point_indices = [
            np.flatnonzero(self.point_cameras == index) for index in range(len(self.camera_names))
        ]
        self.board_points, self.board_point_indices = self._select_board_points()

        basis_count = self._select_basis_count() if with_field else 0
        self.domains = [_build_domain(group, basis_count) for group in photos_by_camera.values()]
        self._basis_matrices = [
            domain.evaluate_basis(self.pixels[indices])
            for domain, indices in zip(self.domains, self.camera_point_indices, strict=True)
        ]
        centres_px = np.array([domain.centre_px for domain in self.domains])
        half_diagonals_px = np.array([domain.half_diagonal_px for domain in self.domains])
        self._centres_px = centres_px[self.point_cameras]
        self._half_diagonals_px = half_diagonals_px[self.point_cameras, None]

        self.layout = ParameterLayout(
            self.photo_cameras,
            self.photo_positions,
            len(self.board_points),
            basis_count,
            has_tilted_boards=bool(self.is_tilted.any()),
        )
        self._parameter_indices = self._gather_parameter_indices()
        self._constraints = self._build_gauge_constraints()

    def _select_board_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `board_points` and `board_point_indices`."""
        has_absolute_indices = np.array([photo.has_absolute_indices for photo in self.photos])
        is_identified = has_absolute_indices[self.point_photos]
        board_points, inverse = np.unique(
            self.grid_indices[is_identified], axis=0, return_inverse=True
        )
        view_count = np.unique([inverse, self.point_positions[is_identified]], axis=1).shape[1]
        indices = np.full(len(is_identified), -1)
        # A print error that is observed in only one position is indistinguishable from noise.
        if len(board_points) > _MAX_SOLVED_BOARD_POINTS or view_count <= 1.3 * len(board_points):
            return board_points[:0], indices
        indices[is_identified] = inverse
        return board_points, indices

    def _select_basis_count(self) -> int:
        """Returns the number of basis functions per camera and axis."""
        camera_budget = max(_TOTAL_BASIS_COUNT // len(self.camera_names), _MIN_BASIS_COUNT)
        supported_by_points = _MIN_BASIS_COUNT + int(np.bincount(self.point_cameras).max()) // 2
        return min(camera_budget, _MAX_BASIS_COUNT, supported_by_points)

    def _gather_parameter_indices(self) -> np.ndarray:
        """Returns [point, PARAMETER_COUNT] indices, in the order that `projection` defines."""
        layout = self.layout
        return np.hstack(
            [
                layout.lens[self.point_cameras],
                layout.camera_centre[self.point_cameras],
                np.broadcast_to(layout.board_strain, self.pixels.shape),
                layout.padded_point_offsets[self.board_point_indices],
                layout.poses[self.point_positions],
                layout.out_of_plane[self.point_photos],
                layout.tilted_poses[self.point_photos],
            ]
        )

    def _build_gauge_constraints(self) -> np.ndarray:
        """Returns a [shared, constraint] orthonormal basis of the affine board point offsets.

        An affine offset is indistinguishable from a change of pose, pitch or strain.
        """
        homogeneous_points = np.column_stack([self.board_points, np.ones(len(self.board_points))])
        affine_basis = scipy.linalg.orth(homogeneous_points)
        constraints = np.zeros((self.layout.shared_count, 2 * affine_basis.shape[1]))
        constraints[self.layout.board_point_offsets.ravel()] = np.kron(affine_basis, np.eye(2))
        return constraints

    @property
    def flat_position_count(self) -> int:
        """The number of positions in which the board lay in the plane."""
        return len(np.unique(self.photo_positions[~self.is_tilted]))

    @property
    def first_view_indices(self) -> np.ndarray:
        """[photo] the index of the first photo that shows the same position."""
        return np.unique(self.photo_positions, return_index=True)[1][self.photo_positions]

    @property
    def is_repeated_view(self) -> np.ndarray:
        """[photo] whether an earlier photo, by another camera, shows the same position."""
        return self.first_view_indices != np.arange(len(self.photos))

    @property
    def normalised_pixels(self) -> np.ndarray:
        """[point, 2] in half-diagonals from the centre of each camera's domain."""
        return (self.pixels - self._centres_px) / self._half_diagonals_px

    def get_board_rotations(self, parameters: np.ndarray) -> np.ndarray:
        """Returns each board's [photo] rotation in the plane, in radians."""
        return parameters[self.layout.poses[self.photo_positions, 2]]

    def _iterate_cameras(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields point indices, their [point, basis] matrix and [2, basis] coefficient indices."""
        return zip(
            self.camera_point_indices,
            self._basis_matrices,
            self.layout.field_coefficients,
            strict=True,
        )

    def _compute_field_shifts_px(self, parameters: np.ndarray) -> np.ndarray:
        """Returns the [point, 2] residual distortion."""
        shifts_px = np.zeros_like(self.pixels)
        for point_indices, basis, coefficient_indices in self._iterate_cameras():
            shifts_px[point_indices] = basis @ parameters[coefficient_indices].T
        return shifts_px

    def linearise_model(self, parameters: np.ndarray) -> Linearisation:
        """Returns the residuals and their Jacobian at the [parameter] vector."""
        image_points, point_jacobians, plane_points = projection.project_points(
            parameters[self._parameter_indices],
            self.nominal_points,
            self.board_radii[self.point_photos],
            self.is_tilted[self.point_photos],
        )
        residuals_px = self.pixels - self._centres_px - image_points * self._half_diagonals_px
        residuals_px -= self._compute_field_shifts_px(parameters)
        entries = (point_jacobians * self._half_diagonals_px[..., None]).ravel()
        columns = self._parameter_indices.repeat(2, axis=0).ravel()
        row_starts = np.arange(0, point_jacobians.size + 1, projection.PARAMETER_COUNT)
        jacobian = scipy.sparse.csr_array(
            (entries, columns, row_starts), shape=(residuals_px.size, self.layout.parameter_count)
        )
        jacobian.eliminate_zeros()  # the terms of the other kind of board: flat or tilted
        return Linearisation(parameters, residuals_px, jacobian, plane_points)

    def extrapolate_residuals_px(
        self, linearisation: Linearisation, parameters: np.ndarray
    ) -> np.ndarray:
        """Returns the [point, 2] residuals at `parameters`, to first order."""
        step = parameters - linearisation.parameters
        shifts_px = (linearisation.jacobian @ step).reshape(-1, 2)
        return linearisation.residuals_px - shifts_px - self._compute_field_shifts_px(step)

    def build_normal_equations(
        self, linearisation: Linearisation, weights: np.ndarray
    ) -> NormalEquations:
        """Returns the normal equations of the residuals multiplied by [point] `weights`."""
        jacobian = linearisation.jacobian
        shared_count = self.layout.shared_count
        weighted_jacobian = scipy.sparse.diags_array(weights.repeat(2) ** 2) @ jacobian
        weighted_residuals = linearisation.residuals_px * weights[:, None] ** 2
        hessian = (jacobian.T @ weighted_jacobian).tocsr()
        shared_rows = hessian[:shared_count].toarray()
        gradient = weighted_residuals.ravel() @ jacobian

        # The field's columns are dense, so the sparse Jacobian omits them.
        for point_indices, basis, coefficient_indices in self._iterate_cameras():
            weighted_basis = basis * weights[point_indices, None]
            gram_matrix = weighted_basis.T @ weighted_basis
            for axis, indices in enumerate(coefficient_indices):
                shared_rows[indices] = (weighted_jacobian[2 * point_indices + axis].T @ basis).T
                shared_rows[:, indices] = shared_rows[indices, :shared_count].T
                shared_rows[np.ix_(indices, indices)] = gram_matrix
                gradient[indices] = weighted_residuals[point_indices, axis] @ basis

        position_count, block_size = self.layout.local_blocks.shape
        local_entries = hessian[shared_count:, shared_count:].tocoo()
        local_blocks = np.zeros((position_count * block_size, block_size))
        local_blocks[local_entries.row, local_entries.col % block_size] = local_entries.data
        return NormalEquations(
            parameters=linearisation.parameters,
            shared_block=shared_rows[:, :shared_count].copy(),
            cross_block=shared_rows[:, shared_count:].copy(),
            local_blocks=local_blocks.reshape(-1, block_size, block_size),
            gradient=gradient,
            residual_sum_of_squares=float((weighted_residuals * linearisation.residuals_px).sum()),
            residual_count=2 * int(np.count_nonzero(weights)),
            constraints=self._constraints,
        )

    def extract_jacobian_rows(
        self, linearisation: Linearisation, point_indices: np.ndarray, shared_indices: np.ndarray
    ) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """Returns the full Jacobian's rows for `point_indices`, field coefficients included.

        Returns:
            The [point * 2, shared] columns at `shared_indices`, and the
            [point * 2, position * local] columns of the local parameters.
        """
        rows = linearisation.jacobian[(2 * point_indices[:, None] + [0, 1]).ravel()]
        shared_jacobian = rows[:, shared_indices].toarray()
        for camera_index, camera in enumerate(self._iterate_cameras()):
            camera_points, basis, coefficient_indices = camera
            selected = np.flatnonzero(self.point_cameras[point_indices] == camera_index)
            basis_rows = basis[np.searchsorted(camera_points, point_indices[selected])]
            for axis, indices in enumerate(coefficient_indices):
                _, columns, basis_columns = np.intersect1d(
                    shared_indices, indices, return_indices=True
                )
                shared_jacobian[np.ix_(2 * selected + axis, columns)] = basis_rows[:, basis_columns]
        return shared_jacobian, rows[:, self.layout.shared_count :]
