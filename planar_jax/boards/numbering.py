"""Gives each printed point the same (i, j) in every photo and camera, where that is determined."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from metrology_core.errors import InputError
from planar_jax.boards.grid_growing import fit_local_geometry
from planar_jax.boards.patterns import (
    Board,
    BoardObservation,
    GridPoints,
    get_grid_points,
    group_by_camera,
)
from planar_jax.boards.poses import estimate_board_poses
from planar_jax.geometry.complex_points import convert_to_complex

type _GridsByPosition = dict[str, GridPoints]

_MIN_NORMAL_SPREAD = 0.1  # the second singular value of the boards' unit normals


def _crop_to_size(grid: GridPoints, size: tuple[int, int]) -> GridPoints:
    """Returns the grid without a few outliers that extend it one line beyond `size`."""
    cells = grid.indices - grid.indices.min(axis=0)
    window_masks = [
        ((cells >= start) & (cells < np.add(start, window_size))).all(axis=1)
        for start in np.ndindex(2, 2)
        for window_size in (size, size[::-1])
    ]
    inlier_mask = max(window_masks, key=np.sum)
    return grid[inlier_mask] if np.sum(~inlier_mask) < min(size) / 2 else grid


def _compute_x_alignment(grid: GridPoints) -> float:
    """Returns the cosine of the angle between the grid's i axis and the image's x axis."""
    i_axis = grid.fit_axes()[0]
    return float(i_axis[0] / np.linalg.norm(i_axis))


def _fit_i_axis(grid: GridPoints) -> np.ndarray:
    """Returns the step along i in pixels, as a complex scalar."""
    return convert_to_complex(grid.fit_axes()[0])


def _get_parity(grid: GridPoints) -> int:
    """Returns the parity of i + j at the leftmost point, which renumbering does not move."""
    return int(grid.indices[convert_to_complex(grid.pixels).argmin()].sum() % 2)


def number_grid(grid: GridPoints, board: Board) -> GridPoints:
    """Returns a grid from `detect_grid`, indexed as if it were the whole board.

    i runs along the first side in `board.size`, or else the longer side, and a chessboard's first
    square is dark. If several rotations satisfy that, i runs to the right.
    """
    grid = _crop_to_size(grid, board.size) if board.size else grid
    detected_parity = _get_parity(grid)
    grid = GridPoints(grid.indices - grid.indices.min(axis=0), grid.pixels)
    is_portrait = board.size is not None and board.size[0] < board.size[1]
    expected_span = tuple(sorted(grid.span, reverse=not is_portrait))
    candidates = {
        rotation: rotated
        for rotation in range(4)
        if (rotated := grid.rotate_indices(rotation)).span == expected_span
    }
    if board.kind == "chessboard":
        # A quarter turn exchanges the dark and the bright diagonal at each corner.
        dark_first = {
            rotation: rotated
            for rotation, rotated in candidates.items()
            if (_get_parity(rotated) + rotation) % 2 == detected_parity
        }
        candidates = dark_first or candidates
    selected = max(candidates, key=lambda rotation: _compute_x_alignment(candidates[rotation]))
    rotations = tuple(sorted((rotation - selected) % 4 for rotation in candidates))
    return dataclasses.replace(candidates[selected].sort_row_major(), ambiguous_rotations=rotations)


def _is_uncropped(observation: BoardObservation) -> bool:
    """Returns whether the grid ends at the board's border, not at the image's."""
    assert observation.grid and observation.image_size
    axes = observation.grid.fit_axes()
    next_pixels = observation.grid.pixels[:, None] + 1.2 * np.vstack([axes, -axes])
    return bool((next_pixels >= 0).all() and (next_pixels < observation.image_size).all())


def _infer_board_size(
    observations: Sequence[BoardObservation], specified_size: tuple[int, int] | None
) -> tuple[int, ...] | None:
    """Returns `specified_size` if the observations support it, or else the observed size."""
    spans = [grid.span for grid in get_grid_points(observations)]
    if specified_size:
        oversized_count = sum((np.array(span) > specified_size).any() for span in spans)
        if spans.count(specified_size) > oversized_count:
            return specified_size
    # Occlusion makes a board appear smaller, never larger.
    max_span = tuple(map(max, zip(*spans, strict=True)))
    for observation in observations:
        if observation.grid and observation.grid.span == max_span and _is_uncropped(observation):
            return max_span
    return None


def apply_board_size(
    observations: Sequence[BoardObservation], board: Board
) -> list[BoardObservation]:
    """Returns the observations, with absolute indices only where the whole board is visible."""
    size = _infer_board_size(observations, board.size)
    noun = "dots" if board.kind == "dots" else "inner corners"
    results = []
    for observation in observations:
        grid = observation.grid
        note = ""
        if grid and size and (np.array(grid.span) > size).any():
            note = "{}x{} {} were detected, on a board of {}x{}".format(*grid.span, noun, *size)
            grid = None
        elif grid and grid.span != size:
            note = "part of the board"
            candidates = map(grid.rotate_indices, range(4))
            grid = max(candidates, key=_compute_x_alignment).centre_indices()
        elif grid and board.size and size != board.size:
            note = "the board has {}x{} {}, not {}x{}".format(*grid.span, noun, *board.size)
        note = "; ".join(filter(None, [note, observation.note]))
        results.append(dataclasses.replace(observation, grid=grid, note=note))
    return results


def _compute_displacements(grids: _GridsByPosition, positions: Sequence[str]) -> np.ndarray:
    """Returns the [position] complex offsets of the board's centroid from its mean, in pixels."""
    centroids = convert_to_complex(np.array([grids[name].pixels.mean(0) for name in positions]))
    return centroids - centroids.mean()


def _estimate_board_axes(
    photos: Sequence[BoardObservation], grids: _GridsByPosition, positions: Sequence[str]
) -> np.ndarray:
    """Returns [position, 3, 3]: as columns, the i axis, j axis and normal in a camera's frame."""
    photos = [
        dataclasses.replace(photo, grid=grids.get(photo.position, photo.grid))
        for photo in photos
        if photo.grid
    ]
    poses = estimate_board_poses(photos, [grid.indices for grid in get_grid_points(photos)])
    all_positions = [photo.position for photo in photos]
    return poses.rotation.as_matrix()[list(map(all_positions.index, positions))]


def _align_by_normals(
    grids: dict[str, _GridsByPosition], photos: Sequence[BoardObservation], *cameras: str
) -> bool:
    """Rotates the first camera's indices, in place, to agree with the second's.

    A board's normal does not depend on its indexing, so tilted boards give the rotation between
    the cameras. Returns False, and changes nothing, if their common normals are all parallel.
    """
    camera_grids, reference_grids = (grids[camera] for camera in cameras)
    positions = [position for position in camera_grids if position in reference_grids]
    if len(positions) < 2:
        return False
    axes, reference_axes = (
        _estimate_board_axes(group_by_camera(photos)[camera], grids[camera], positions)
        for camera in cameras
    )
    if np.linalg.svdvals(axes[..., 2])[1] < _MIN_NORMAL_SPREAD:
        return False
    camera_from_reference, _ = Rotation.align_vectors(axes[..., 2], reference_axes[..., 2])
    expected_axes = np.vecmat(camera_from_reference.apply(reference_axes[..., 0]), axes)
    for position, expected_axis in zip(positions, convert_to_complex(expected_axes), strict=True):
        grid = camera_grids[position]
        alignments = (expected_axis * 1j ** np.array(grid.ambiguous_rotations)).real
        camera_grids[position] = grid.rotate_indices(grid.ambiguous_rotations[alignments.argmax()])
    return True


def _align_by_displacements(
    grids: _GridsByPosition, reference: _GridsByPosition, camera: str
) -> None:
    """Rotates the indices in `grids`, in place, to agree with another camera's `reference`."""
    common_positions = [position for position in grids if position in reference]
    # The board's centroid does not depend on its indexing, so its displacements give the rotation
    # between the two cameras.
    displacements = _compute_displacements(grids, common_positions)
    reference_displacements = _compute_displacements(reference, common_positions)
    first_grid = grids[common_positions[0]]
    if np.abs(displacements).max() < first_grid.fit_pitches().max() / 2:
        angle = np.angle(_fit_i_axis(first_grid) / _fit_i_axis(reference[common_positions[0]]))
        if first_grid.is_user_numbered and abs(angle) < np.pi / 4:
            return
        raise InputError(
            f"camera {camera}",
            "the board looks the same when turned, so its corners cannot be matched with another "
            "camera's from one position",
            "Add a second position that both see, or photograph a board such as chessboard:9x6",
        )
    camera_from_reference = np.vdot(reference_displacements, displacements)
    for position in common_positions:
        expected_axis = camera_from_reference * _fit_i_axis(reference[position])
        grid = grids[position]
        candidates = map(grid.rotate_indices, grid.ambiguous_rotations)
        grids[position] = max(
            candidates, key=lambda rotated: (_fit_i_axis(rotated) * np.conj(expected_axis)).real
        )


def match_numbering_between_cameras(
    observations: Sequence[BoardObservation],
) -> list[BoardObservation]:
    """Returns the observations, with all cameras' indices agreeing at each common position."""
    grids: dict[str, _GridsByPosition] = {observation.camera: {} for observation in observations}
    for observation in observations:
        if observation.grid and observation.grid.has_absolute_indices:
            grids[observation.camera][observation.position] = observation.grid
    matched_cameras = list(grids)[:1]
    pending_cameras = list(grids)[1:]
    has_tilted_boards = any(observation.is_tilted for observation in observations)
    while pending_cameras:
        overlaps = [
            (len(grids[pending].keys() & grids[matched].keys()), pending, matched)
            for pending in pending_cameras
            for matched in matched_cameras
        ]
        max_count, camera, _ = max(overlaps, key=lambda overlap: overlap[0])
        if not max_count:
            raise InputError(
                f"camera {camera}",
                f"no position of the board is shared with camera {matched_cameras[0]}",
                "Give photos of one position the same file name, and show both cameras the whole "
                "board or use a ChArUco board",
            )
        for count, pending, reference in sorted(overlaps):
            is_ambiguous = any(
                len(grids[pending][position].ambiguous_rotations) > 1
                for position in grids[pending].keys() & grids[reference].keys()
            )
            if pending != camera or not is_ambiguous or count < min(max_count, 3):
                continue
            if not (
                has_tilted_boards and _align_by_normals(grids, observations, camera, reference)
            ):
                _align_by_displacements(grids[camera], grids[reference], camera)
        matched_cameras.append(camera)
        pending_cameras.remove(camera)
    return [
        dataclasses.replace(
            observation, grid=grids[observation.camera].get(observation.position, observation.grid)
        )
        for observation in observations
    ]


def _compute_print_signature(grid: GridPoints) -> np.ndarray:
    """Returns [column * row] complex residuals of a polynomial fit, with norm 1; 0 if missing."""
    axes = fit_local_geometry(grid).axes
    degree = 3 if min(grid.span) > 4 else 2
    powers = [power for power in np.ndindex(degree + 1, degree + 1) if sum(power) <= degree]
    basis = ((grid.indices / grid.span - 0.5)[:, None] ** powers).prod(axis=-1)
    residuals = grid.pixels - basis @ np.linalg.lstsq(basis, grid.pixels)[0]
    offsets = np.zeros(grid.span, complex)
    offsets[*grid.indices.T] = convert_to_complex((residuals[:, None] @ np.linalg.inv(axes))[:, 0])
    return (offsets / (np.linalg.norm(offsets) + 1e-300)).ravel()


def _select_consistent_rotations(signatures: np.ndarray) -> np.ndarray | None:
    """Returns the [position] rotation indices that align [position, rotation, point] signatures.

    Returns None if the aligned signatures correlate no better than noise would.
    """
    signatures = signatures / (np.linalg.norm(signatures, axis=-1, keepdims=True) + 1e-300)
    template = signatures[0, 0]
    for _ in range(3):
        selected = (signatures @ template.conj()).real.argmax(axis=1)
        aligned = signatures[np.arange(len(signatures)), selected]
        template = aligned.sum(axis=0)
    leave_one_out = template - aligned
    leave_one_out /= np.linalg.norm(leave_one_out, axis=1, keepdims=True) + 1e-300
    correlations = np.vecdot(leave_one_out, aligned).real
    # Noise alone gives a correlation of about 1 / sqrt(coordinate count).
    min_correlation = min(4 / np.sqrt(2 * signatures.shape[-1]), 0.7)
    return None if np.median(correlations) < min_correlation else selected


def match_numbering_by_print_error(
    observations: Sequence[BoardObservation],
) -> list[BoardObservation]:
    """Returns the observations, with a symmetric board's rotation resolved by its print errors."""
    signatures: dict[str, np.ndarray] = {}  # by position: [rotation, column * row]
    for observation in observations:
        grid = observation.grid
        if grid and grid.has_absolute_indices and len(grid.ambiguous_rotations) > 1:
            rotations = grid.ambiguous_rotations
            candidates = map(grid.rotate_indices, rotations)
            signature = np.array([_compute_print_signature(rotated) for rotated in candidates])
            signatures[observation.position] = signatures.get(observation.position, 0) + signature
    # A partial view cannot be renumbered, so the other cameras' views of its position must not be.
    for observation in observations:
        grid = observation.grid
        if grid and grid.has_absolute_indices and len(grid.ambiguous_rotations) == 1:
            signatures.pop(observation.position, None)
    if len(signatures) < 2:
        return list(observations)
    selected = _select_consistent_rotations(np.array(list(signatures.values())))
    if selected is None:
        return list(observations)
    relative_rotations = np.array(rotations)[(selected - selected[0]) % len(rotations)]
    rotation_by_position = dict(zip(signatures, relative_rotations, strict=True))

    def apply_rotation(observation: BoardObservation) -> BoardObservation:
        grid = observation.grid
        if not (grid and grid.has_absolute_indices and observation.position in signatures):
            return observation
        rotated = grid.rotate_indices(rotation_by_position[observation.position])
        resolved = dataclasses.replace(rotated, ambiguous_rotations=(0,))
        return dataclasses.replace(observation, grid=resolved)

    return [apply_rotation(observation) for observation in observations]
