"""The experiment's data (the paper's section 2.3): board corners in every view, and labels."""

import dataclasses
import functools
import hashlib
import itertools
import logging
from pathlib import Path

import cv2
import numpy as np
import scipy.spatial

from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from metrology_core.io.directories import find_images, get_natural_sort_key, normalise_name
from planar_jax.boards import detection
from planar_jax.boards.patterns import Board, BoardObservation, get_grid_points
from planar_jax.boards.tables import read_distances
from planar_jax.configs import CornersSection, DataSection, ExperimentConfig, RigSection
from planar_jax.mlp.pairs import Pairs
from planar_jax.simulation import rig

MAX_PAIRS = 2_000_000
_CAMERA_ANGLES_DEG = {"left": -20.0, "right": 20.0}  # section 3.1.1

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The board positions at which every view shows the whole board.

    Attributes:
        title: A description of the data's source, for the report.
        observations: [position][view], each with all corners in row-major order.
        distances_mm: [corner, corner] labels.
        failed_observations: The failed detections, whose positions are excluded.
        cameras: The simulated views, which give ground truth; empty for real photos.
    """

    title: str
    observations: list[list[BoardObservation]]
    distances_mm: np.ndarray
    failed_observations: list[BoardObservation]
    cameras: tuple[rig.Camera, ...] = ()

    @functools.cached_property
    def pairs(self) -> Pairs:
        pixels = [[grid.pixels for grid in get_grid_points(views)] for views in self.observations]
        return Pairs.from_positions(np.array(pixels), self.distances_mm)

    @property
    def view_names(self) -> list[str]:
        return [observation.camera for observation in self.observations[0]]

    @property
    def fingerprint(self) -> str:
        """A hash of the data, rounded because the last digits differ between machines."""
        mean_pixels = np.round(self.pairs.pixels.mean(axis=(0, 2)), 2)
        content = mean_pixels.tobytes() + self.distances_mm.round(6).tobytes()
        return hashlib.sha256(content).hexdigest()[:16]


def _parse_board(data: DataSection) -> Board:
    board = Board.parse(data.board)
    if board.kind != "chessboard" or not board.size or sum(board.size) % 2 == 0:
        reason = f"{data.board} is not a chessboard without rotational symmetry"
        hint = "Give one odd and one even count of inner corners, such as chessboard:4x3"
        raise InputError("config.data.board", reason, hint)
    return board


def _compute_distance_matrix(points: np.ndarray) -> np.ndarray:
    return scipy.spatial.distance.cdist(points, points)


def _compute_nominal_distances_mm(data: DataSection) -> np.ndarray:
    """Returns the [corner, corner] distances of a perfect board (section 3.2)."""
    return _compute_distance_matrix(_parse_board(data).get_indices() * data.pitch_mm)


def _check_pair_count(board: Board, position_count: int) -> None:
    corner_count = len(board.get_indices())
    pair_count = position_count * corner_count * (corner_count - 1) // 2
    if pair_count > MAX_PAIRS:
        reason = (
            f"{board} at {position_count:,} positions gives {pair_count:,} pairs, "
            f"and the limit is {MAX_PAIRS:,}"
        )
        raise InputError("config.data.board", reason, "Use fewer corners or fewer positions")


def _detect_corners(
    observation: BoardObservation, image: np.ndarray, board: Board, corners: CornersSection
) -> BoardObservation:
    """Returns `observation` with the whole board's corners, refined as in the paper's Table 3."""
    grid, note = detection.detect_board(image, board)
    if grid and (grid.span != board.size or len(grid) != len(board.get_indices())):
        note = "{} corners were detected, spanning {}x{}".format(len(grid), *grid.span)
        grid = None
    if grid:
        criteria_type = cv2.TERM_CRITERIA_MAX_ITER | cv2.TERM_CRITERIA_EPS
        criteria = criteria_type, corners.iterations, corners.epsilon
        half_window = corners.half_window_px, corners.half_window_px
        initial_pixels = grid.pixels.astype("f")
        pixels = cv2.cornerSubPix(
            image.astype("f"), initial_pixels, half_window, (-1, -1), criteria
        )
        grid = dataclasses.replace(grid, pixels=pixels.reshape(-1, 2).astype(float))
    return dataclasses.replace(observation, image_size=image.shape[::-1], grid=grid, note=note)


def _select_complete_positions(
    config: ExperimentConfig, observations: list[BoardObservation], location: object
) -> tuple[list[list[BoardObservation]], list[BoardObservation]]:
    """Returns the [position][view] observations without failures, and the failed observations."""
    detection.check_image_sizes(observations)
    failed = [observation for observation in observations if not observation.grid]
    for observation in failed:
        _log.warning("%s: %s, so its position is left out", observation.name, observation.note)
    by_position: dict[str, list[BoardObservation]] = {}
    for observation in observations:
        by_position.setdefault(observation.position, []).append(observation)
    complete = [views for views in by_position.values() if all(view.grid for view in views)]
    min_count = config.study.folds if config.study.position_folds else 2
    if len(complete) < min_count:
        reason = (
            f"{len(complete)} positions show the whole board in every view, "
            f"and {min_count} are needed"
        )
        raise InputError(location, reason, "Check config.data.board, or lower config.study.folds")
    return complete, failed


def _build_cameras(section: RigSection) -> dict[str, rig.Camera]:
    """Returns the left and right camera at each table tilt (section 3.1.2), by view name."""
    cameras = {}
    for tilt_deg in section.tilts_deg:
        for index, (side, angle_deg) in enumerate(_CAMERA_ANGLES_DEG.items()):
            view = f"{side}{tilt_deg:+g}" if len(section.tilts_deg) > 1 else side
            seed = 2 * section.seed + index
            cameras[view] = rig.Camera(seed, angle_deg, tilt_deg, section.irregular_px)
    return cameras


def simulate_dataset(config: ExperimentConfig) -> Dataset:
    """Returns the corners detected in rendered photos of the rig, as they are in real photos."""
    seed = config.rig.seed
    board = _parse_board(config.data)
    _check_pair_count(board, config.rig.positions)
    printed_board = rig.PrintedBoard(board, config.data.pitch_mm, config.rig.misprint_mm, seed=seed)
    cameras = _build_cameras(config.rig)
    poses = printed_board.sample_poses(config.rig.positions, np.random.default_rng([seed, 3]))

    def render_and_detect(observation: BoardObservation) -> BoardObservation:
        position = int(observation.position)
        view_index = list(cameras).index(observation.camera)
        rng = np.random.default_rng([seed, 4, position, view_index])
        camera = cameras[observation.camera]
        image = rig.render_board(camera, printed_board, poses[position], rng, config.rig.blur_px)
        return _detect_corners(observation, image, board, config.corners)

    pending = [
        BoardObservation(f"{position}/{view}", view, str(position), None, None)
        for position in range(len(poses))
        for view in cameras
    ]
    observations = detection.map_observations(render_and_detect, pending, "rendering the rig")
    complete, failed = _select_complete_positions(config, observations, "the simulated rig")
    if config.data.labels == "measured":
        labels_mm = _compute_distance_matrix(printed_board.compute_points_mm())
    else:
        labels_mm = _compute_nominal_distances_mm(config.data)
    title = "rendered photos of the simulated rig"
    return Dataset(title, complete, labels_mm, failed, tuple(cameras.values()))


def _list_photos(directory: Path) -> list[BoardObservation]:
    """Returns an empty observation per `POSITION/VIEW.png`, ordered by position and then view."""
    observations: dict[tuple[str, str], BoardObservation] = {}
    for path in find_images([directory]):
        position = path.parent.name
        view = normalise_name(path.stem)
        hint = "Arrange the photos as POSITION/VIEW.png"
        if path.parent.parent != directory:
            raise InputError(path, f"the photo is not one directory below {directory}", hint)
        if (position, view) in observations:
            raise InputError(path, f"position {position} has another photo of view {view}", hint)
        observations[position, view] = BoardObservation(str(path), view, position, None, None)
    views = sorted(
        {view for _, view in observations}, key=lambda view: get_natural_sort_key(Path(view))
    )
    positions = dict.fromkeys(position for position, _ in observations)
    keys = list(itertools.product(positions, views))
    for position, view in keys:
        if (position, view) not in observations:
            reason = f"position {position} has no photo of view {view}"
            hint = "Add it or remove this position; a view has one name in all positions"
            raise InputError(directory / position, reason, hint)
    return [observations[key] for key in keys]


def load_dataset(config: ExperimentConfig, directory: Path, distances_path: Path | None) -> Dataset:
    """Returns the corners in `POSITION/VIEW.png` photos, with measured or nominal labels."""
    if (config.data.labels == "measured") != (distances_path is not None):
        reason = f"config.data.labels is {config.data.labels}"
        hint = "Give measured distances, or none and the planar_nominal config"
        raise InputError("--distances", reason, hint)
    pending = _list_photos(directory)
    board = _parse_board(config.data)
    _check_pair_count(board, len({observation.position for observation in pending}))
    labels_mm = _compute_nominal_distances_mm(config.data)
    if distances_path:
        labels_mm = read_distances(distances_path, labels_mm)

    def read_and_detect(observation: BoardObservation) -> BoardObservation:
        image, _ = read_sensor_image(Path(observation.name))
        return _detect_corners(observation, image, board, config.corners)

    observations = detection.map_observations(read_and_detect, pending)
    complete, failed = _select_complete_positions(config, observations, directory)
    return Dataset(f"the photos in {directory.name}", complete, labels_mm, failed)
