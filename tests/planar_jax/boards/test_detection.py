import cv2
import numpy as np
import PIL.Image
import pytest

from metrology_core.errors import InputError
from planar_jax.boards.charuco import build_opencv_board
from planar_jax.boards.detection import detect_board, detect_photos, reconcile_observations
from planar_jax.boards.patterns import Board, BoardObservation
from planar_jax.simulation import rig
from tests.helpers import save_image
from tests.planar_jax import rigs
from tests.planar_jax.rigs import BOARD, PRINTED_BOARD, SMALL_CAMERA, render_board_photo

PRINTED_DOTS = rig.PrintedBoard(Board("dots", (9, 6)), misprint_mm=0)


def detect_images(images, board):
    observations = [
        BoardObservation(str(index), "", str(index), image.shape[::-1], *detect_board(image, board))
        for index, image in enumerate(images)
    ]
    return reconcile_observations(observations, board)


@pytest.mark.parametrize("angle", [0.2, 1.5, 3.3, 4.8])
def test_corners_are_accurate_and_indices_are_rotation_invariant(angle):
    pose = np.array([10, -5, angle])
    grid, _ = detect_board(render_board_photo(pose), BOARD)
    expected_pixels = SMALL_CAMERA.project(PRINTED_BOARD.compute_points_mm(pose))
    assert np.array_equal(grid.indices, BOARD.get_indices())
    assert np.abs(grid.pixels - expected_pixels).max() < 0.03


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda image: image, id="identity"),
        pytest.param(lambda image: 255 - image, id="inverted"),
        pytest.param(lambda image: image.astype("u2") * 16, id="12-bit"),
        pytest.param(lambda image: np.uint8(255 * (image / 255) ** 0.45), id="gamma"),
    ],
)
def test_dots_are_accurate_at_any_polarity_and_bit_depth(transform):
    pose = np.array([0, 0, 0.3])
    grid, _ = detect_board(transform(render_board_photo(pose, PRINTED_DOTS)), Board("dots"))
    expected_pixels = SMALL_CAMERA.project(PRINTED_DOTS.compute_points_mm(pose))
    assert grid.ambiguous_rotations == (0, 2)
    assert np.abs(grid.pixels - expected_pixels).max() < 0.04


def test_other_pattern_and_noise_give_no_detection():
    noise = np.random.default_rng(0).integers(0, 256, (300, 400), np.uint8)
    for kind, other_board in (("dots", PRINTED_BOARD), ("chessboard", PRINTED_DOTS)):
        other_image = render_board_photo([0, 0, 0.3], other_board)
        for image in (other_image, noise, noise[:1], noise[:20, :20]):
            assert detect_board(image, Board(kind))[0] is None
    assert detect_board(noise // 64, BOARD) == (None, "the image is blank")


@pytest.mark.parametrize(
    "spec", ["chessboard", "chessboard:9x6", "chessboard:10x7", "chessboard:8x5"]
)
def test_board_size_is_inferred_and_cropped_board_has_relative_indices(spec):
    images = [render_board_photo([0, 0, 0.1]), render_board_photo([100, 0, 0.1])]
    whole, cropped = detect_images(images, Board.parse(spec))
    assert whole.grid.has_absolute_indices
    assert whole.grid.span == (9, 6)
    assert ("has 9x6 inner corners, not" in whole.note) == spec.endswith(("10x7", "8x5"))
    assert not cropped.grid.has_absolute_indices
    assert 20 < len(cropped.grid) < 54


@pytest.mark.parametrize(
    ("is_legacy", "specified_size"), [(False, "6x8"), (True, "6x8"), (False, "8x6")]
)
def test_cropped_charuco_board_has_absolute_indices(is_legacy, specified_size):
    opencv_board = build_opencv_board(Board.parse("charuco:6x8:DICT_4X4_50"), 0.7, is_legacy)
    page = np.pad(opencv_board.generateImage((480, 640)), 40, constant_values=255)
    image = cv2.GaussianBlur(page, (0, 0), 1)[:, 130:]
    grid, note = detect_board(image, Board.parse(f"charuco:{specified_size}:DICT_4X4_50"))
    assert len(grid) >= 21
    assert np.abs(grid.pixels - (80 * grid.indices + [-10.5, 119.5])).max() < 0.05
    assert ("before 4.6" in note) == is_legacy
    assert ("6x8" in note) == (specified_size != "6x8")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_detect_photos_ignores_exif_rotation_and_accepts_unicode_names(suffix, tmp_path):
    image = PIL.Image.fromarray(render_board_photo([20, 0, 0.2]))
    image.save(tmp_path / f"보정 é{suffix}")
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / f"rotated{suffix}", exif=exif)
    rotated, plain = detect_photos([tmp_path], BOARD)
    assert np.array_equal(rotated.grid.pixels, plain.grid.pixels)
    assert (rotated.note, plain.note) == ("EXIF rotation 6 is ignored", "")


def test_image_size_mismatch_raises_with_file_name(tmp_path):
    rigs.save_photos(tmp_path, 2)
    save_image(tmp_path / "half.png", render_board_photo([0, 0, 0])[::2, ::2])
    with pytest.raises(InputError, match=r"half\.png: the image has 320x240 pixels.* 640x480"):
        detect_photos([tmp_path], BOARD)
