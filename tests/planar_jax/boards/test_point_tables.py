"""Tables of board points, measured corners and measured distances."""

import dataclasses

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.boards.patterns import infer_position_names
from planar_jax.boards.tables import read_corners, read_distances, read_points, write_points
from planar_jax.calibration.calibrate import calibrate
from planar_jax.simulation import rig
from tests.planar_jax.rigs import CAMERA, simulate_observations

NOMINAL_DISTANCES_MM = np.array([[0, 10, 20], [10, 0, 10], [20, 10, 0]])
POINTS_HEADER = "image,i,j,x,y\n"
DISTANCES_HEADER = "corner_a,corner_b,distance_mm\n"


def read_three_distances(path):
    return read_distances(path, NOMINAL_DISTANCES_MM)


def test_camera_names_match_across_case_and_unicode_form(tmp_path):
    path = tmp_path / "points.csv"
    photos = [simulate_observations(1, camera_name=name)[0] for name in ("côté", "b")]
    write_points(path, photos)
    path.write_text(path.read_text("utf-8").replace("côté", "CO\u0302TÉ", 1), "utf-8")
    assert [len(photo.grid) for photo in read_points(path)] == [54, 54]


def test_read_points_detects_swapped_shuffled_and_mirrored_points(tmp_path):
    photos = simulate_observations(4)
    photos[1].grid.pixels[[3, 30]] = photos[1].grid.pixels[[30, 3]]
    np.random.default_rng(0).shuffle(photos[2].grid.pixels)
    photos[3].grid.indices[:, 1] = 5 - photos[3].grid.indices[:, 1]
    write_points(tmp_path / "points.csv", photos)
    unchanged, swapped, shuffled, mirrored = read_points(tmp_path / "points.csv")
    assert np.allclose(unchanged.grid.pixels, photos[0].grid.pixels, rtol=0, atol=1e-5)
    assert len(swapped.grid) == 52
    assert shuffled.grid is None
    assert np.linalg.det(mirrored.grid.fit_axes()) > 0
    assert not mirrored.grid.has_absolute_indices


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_points, POINTS_HEADER + "a,0,0.5,1,1", "line 2: j is '0.5'"),
        (read_points, POINTS_HEADER + "a,0,0,1,", "line 2: y is ''"),
        (read_points, POINTS_HEADER + "a,0,0,1,1\na,0,0,2,2", r"line 3: .*point.* is given twice"),
        (read_points, POINTS_HEADER + "".join(f"a,{i},0,{i},1\n" for i in range(9)), "one line"),
        (read_points, POINTS_HEADER, "no rows"),
        (read_corners, "i,j,x,y\n0,0,0,0", "the columns i,j,x_mm,y_mm"),
        (read_three_distances, DISTANCES_HEADER + "0,1,10\n1,2,10", "corners 0 and 2"),
        (read_three_distances, DISTANCES_HEADER + "0,1,1.0", "line 2: distance_mm is 1,"),
        (read_three_distances, DISTANCES_HEADER + "0,7,10", "no such pair"),
    ],
)
def test_invalid_table_raises_specific_error(reader, text, message, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        reader(path)


def test_read_distances_accepts_one_based_corners_in_either_order(tmp_path):
    path = tmp_path / "distances.csv"
    path.write_text("Corner A;Corner B;Distance (mm)\n2;1;10,1\n2;3;9,9\n1;3;20\n")
    assert read_three_distances(path)[[0, 1, 2], [1, 2, 0]].tolist() == [10.1, 9.9, 20]


@pytest.mark.slow
@pytest.mark.parametrize("position_count", [1, 4])
def test_reversed_numbering_in_one_camera_is_corrected_or_rejected(position_count, tmp_path):
    cameras = {"left": CAMERA, "right": rig.Camera(2, -20, irregular_frequency=1.0)}
    quarter_turns = {"left": 0, "right": 2}
    photos = [
        dataclasses.replace(
            photo, position=photo.name, grid=photo.grid.rotate_indices(quarter_turns[name])
        )
        for name, camera in cameras.items()
        for photo in simulate_observations(position_count, camera, camera_name=name)
    ]
    path = tmp_path / "points.csv"
    write_points(path, photos)
    if position_count == 1:
        with pytest.raises(InputError, match="looks the same when turned"):
            calibrate(read_points(path), 10.0)
        return
    pixels_a = {"left": cameras["left"].project(np.array([[-20, 0.0]]))}
    pixels_b = {"right": cameras["right"].project(np.array([[20, 0.0]]))}
    distances = calibrate(read_points(path), 10.0).calibration.distance(pixels_a, pixels_b)
    assert distances.distance_mm == pytest.approx(40, abs=0.02)


@pytest.mark.parametrize(
    ("names_by_camera", "expected"),
    [
        ({"1": ["1", "2"], "2": ["1", "2"]}, ["1", "2"]),
        ({"a": ["a_board"], "B": ["b_board"]}, ["board"]),
        ({"left": ["7_Left"], "right": ["7_right"]}, ["7"]),
    ],
)
def test_positions_are_matched_by_image_name(names_by_camera, expected):
    assert list(infer_position_names(names_by_camera).values()) == [expected, expected]
