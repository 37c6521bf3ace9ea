"""Asymmetric circle grids, and ChArUco boards that are renumbered or mirrored."""

import cv2
import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.scale import Scale
from planar_jax.calibration import drift
from planar_jax.calibration.calibrate import calibrate
from tests.helpers import save_image

MM_PER_PX = 0.4
STEP_MM = 8.0
ASYMMETRIC_CELLS = [(2 * column + row % 2, row) for row in range(11) for column in range(4)]


def save_dot_photo(path, angle_deg, cells=ASYMMETRIC_CELLS, shape=(320, 360), step_mm=STEP_MM):
    """Saves a frontal photo with a dot at each (i, j) of `cells`, and returns its path."""
    y, x = np.indices(shape) - np.reshape(shape, (2, 1, 1)) / 2
    points_mm = (x + 1j * y) * MM_PER_PX * np.exp(1j * np.radians(angle_deg))
    centres_mm = step_mm * (np.array(cells) @ [1, 1j])
    distances_mm = np.abs(points_mm[..., None] - centres_mm + centres_mm.mean()).min(axis=-1)
    image = cv2.GaussianBlur(
        20 + 180 * np.clip(0.5 + (distances_mm - 3) / MM_PER_PX, 0, 1), (0, 0), 0.8
    )
    return save_image(path, image.round().astype(np.uint8))


@pytest.fixture(scope="module")
def asymmetric_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("asymmetric")
    return [save_dot_photo(directory / f"{angle}.png", angle) for angle in (3, 140, 265)]


@pytest.mark.parametrize("spec", ["asymmetric_dots:4x11", "dots:4x11", "dots:11x4"])
def test_asymmetric_grid_has_opencv_numbering_at_any_rotation(asymmetric_paths, spec):
    for photo in detect_photos(asymmetric_paths, spec):
        assert photo.board == "asymmetric_dots:4x11"
        assert np.array_equal(photo.grid.indices, ASYMMETRIC_CELLS)
        assert photo.grid.ambiguous_rotations == (0,)
        assert np.linalg.det(photo.grid.fit_axes()) == pytest.approx(400, rel=1e-3)


@pytest.mark.slow
def test_asymmetric_grid_measures_true_lengths_and_needs_both_pitches(asymmetric_paths, tmp_path):
    photos = detect_photos(asymmetric_paths, "dots:4x11")
    calibration = calibrate(photos, Scale((16, 8))).calibration
    distances = calibration.distance([130, 160], [230, 160])
    assert distances.distance_mm[0] == pytest.approx(40, abs=0.02)
    cropped_path = save_dot_photo(tmp_path / "cropped.png", 20, ASYMMETRIC_CELLS[:28])
    (cropped_photo,) = detect_photos([cropped_path], calibration.reference_board.board)
    assert abs(drift.check(calibration, cropped_photo).scale) < 1e-3
    for pitch_mm in (8, 11.31, 16, (8, 8)):
        with pytest.raises(InputError, match=r"--pitch_mm: .* needs two pitches"):
            calibrate(photos, Scale(pitch_mm))


@pytest.mark.parametrize("spec", ["dots", "dots:3x5", "asymmetric_dots:3x9"])
def test_asymmetric_grid_of_unknown_size_is_rejected(asymmetric_paths, spec):
    with pytest.raises(InputError, match=r"3\.png: the dots form an asymmetric grid"):
        detect_photos(asymmetric_paths[:1], spec)


def test_square_grid_is_not_asymmetric_when_cropped_along_its_diagonals(tmp_path):
    path = save_dot_photo(tmp_path / "a.png", 45, list(np.ndindex(12, 12)), (200, 220), 12)
    assert detect_photos([path], "dots")[0].board == "dots"
    path = save_dot_photo(tmp_path / "b.png", 5, list(np.ndindex(7, 6)), step_mm=12)
    with pytest.raises(InputError, match="extend beyond asymmetric_dots:4x11"):
        detect_photos([path], "asymmetric_dots:4x11")


def render_charuco_page(first_marker_id):
    dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_100)
    board = cv2.aruco.CharucoBoard((5, 9), 20, 14, dictionary, np.arange(22) + first_marker_id)
    page = np.pad(board.generateImage((300, 540)), 30, constant_values=255)
    return cv2.GaussianBlur(page, (0, 0), 0.8)


@pytest.mark.parametrize(("first_marker_id", "suffix"), [(1, ""), (48, ""), (48, ":48")])
def test_charuco_first_marker_id_is_found_for_all_photos(first_marker_id, suffix, tmp_path):
    page = render_charuco_page(first_marker_id)
    # Alone, the upper rows fit a lower first id just as well.
    save_image(tmp_path / "upper.png", np.where(np.arange(600)[:, None] < 340, page, 255))
    save_image(tmp_path / "whole.png", page)
    for photo in detect_photos([tmp_path], f"charuco:5x9:DICT_4X4_100{suffix}"):
        assert photo.board == f"charuco:5x9:DICT_4X4_100:{first_marker_id}"
        assert len(photo.grid) >= 16
        assert np.abs(photo.grid.pixels - (60 * photo.grid.indices + 89.5)).max() < 0.05


@pytest.mark.parametrize(
    ("column_step", "size", "message"), [(-1, "5x9", "is mirrored"), (1, "7x8", "ids 0 to 21")]
)
def test_mirrored_or_wrongly_sized_charuco_board_is_rejected(column_step, size, message, tmp_path):
    path = save_image(tmp_path / "a.png", render_charuco_page(0)[:, ::column_step])
    with pytest.raises(InputError, match=message):
        detect_photos([path], f"charuco:{size}:DICT_4X4_100")
