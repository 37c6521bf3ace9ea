"""The camera centre from tilted boards or heights, planes at other heights, and drift."""

import dataclasses
import re

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.boards.scale import Scale
from planar_jax.calibration import drift, store
from planar_jax.calibration.calibrate import calibrate, with_plane
from planar_jax.calibration.heights import Heights
from planar_jax.geometry.complex_points import convert_to_complex
from tests.planar_jax.rigs import (
    CAMERA,
    MEDIUM_CAMERA,
    PRINTED_BOARD,
    build_exact_calibration,
    compute_distance_errors,
    simulate_observations,
)

STRETCHED_BOARD = dataclasses.replace(PRINTED_BOARD, stretch=0.004)
TILTS_DEG = ((-25, 0), (35, 5), (0, 30), (5, -30), (-20, 20), (25, 25), (-15, -25), (30, -20))


def simulate_tilted_photos(tilts_deg):
    photos = []
    for index, (angle_deg, tilt_deg) in enumerate(tilts_deg):
        camera = dataclasses.replace(CAMERA, angle_deg=angle_deg, tilt_deg=tilt_deg)
        (photo,) = simulate_observations(1, camera, STRETCHED_BOARD, seed=index + 1)
        photos.append(dataclasses.replace(photo, name=f"t{index}", position=f"t{index}"))
    return photos


def compute_centre_errors(calibration, camera=CAMERA):
    """Returns the camera centre's [3] absolute errors in mm, and in standard deviations."""
    plane_map = calibration.get_camera()
    x_axis_px = camera.project(np.array([[0, 0], [20.0, 0]]))
    origin, x_axis_point = convert_to_complex(plane_map.unproject_pixels(x_axis_px))
    nadir = origin + (x_axis_point - origin) / 20 * convert_to_complex(camera.centre_mm)
    errors_mm = np.abs(plane_map.camera_centre_mm - [nadir.real, nadir.imag, camera.centre_mm[2]])
    return errors_mm, errors_mm / np.linalg.norm(plane_map.centre_covariance_factor_mm, axis=1)


@pytest.mark.slow
def test_tilted_photos_and_one_flat_photo_give_map_stretch_and_camera_centre(tmp_path):
    flat_photos = simulate_observations(1, printed_board=STRETCHED_BOARD)
    photos = with_plane([*simulate_tilted_photos(TILTS_DEG), *flat_photos], ["0.png"])
    store.save(calibrate(photos, Scale(10, 0)).calibration, tmp_path / "rig.npz")
    calibration = store.load(tmp_path / "rig.npz")
    errors_mm, z_scores = compute_distance_errors(calibration)
    assert len(errors_mm) > 450
    assert errors_mm.mean() < 0.005
    assert np.mean(z_scores < 3) > 0.9
    errors_mm, z_scores = compute_centre_errors(calibration)
    assert errors_mm.max() < 0.5
    assert z_scores.max() < 4


@pytest.mark.slow
@pytest.mark.parametrize("tilts_deg", [[(40, 0)] * 5, [(20, 0)] * 5, TILTS_DEG[:2]])
def test_identical_or_too_few_tilts_are_rejected_with_hint(tilts_deg):
    flat_photos = simulate_observations(1, printed_board=STRETCHED_BOARD)
    photos = [*flat_photos, *simulate_tilted_photos(tilts_deg)]
    with pytest.raises(InputError, match=r"tilted by 20 to 40 degrees|at least 3 other photos"):
        calibrate(with_plane(photos, ["0.png"]), 10)


@pytest.mark.slow
@pytest.mark.parametrize("angle_deg", [0, 20])
def test_specified_height_or_raised_board_gives_camera_centre(angle_deg):
    camera = dataclasses.replace(CAMERA, angle_deg=angle_deg)
    (raised_photo,) = simulate_observations(1, camera, height_functions={0: lambda _: 25})
    for heights in (Heights([camera.centre_mm[2] + 4]), Heights(raised=(raised_photo, 25))):
        calibration = calibrate(simulate_observations(8, camera), 10, heights=heights).calibration
        errors_mm, z_scores = compute_centre_errors(calibration, camera)
        assert errors_mm.max() < 7
        assert z_scores.max() < 3


@pytest.mark.slow
@pytest.mark.parametrize("height_mm", [32, 3200])
def test_height_in_wrong_unit_is_rejected_with_estimated_range(height_mm):
    with pytest.raises(InputError, match=f"no camera {height_mm} mm above") as error:
        calibrate(simulate_observations(5), 10, heights=Heights([height_mm]))
    low_mm, high_mm = map(int, re.search(r"suggest (\d+) to (\d+)", str(error.value)).groups())
    assert 250 < low_mm < CAMERA.centre_mm[2] < high_mm < 400


@pytest.mark.slow
def test_thick_board_calibrates_support_surface_and_parallel_planes():
    photos = simulate_observations(8, height_functions=dict.fromkeys(range(8), lambda _: 5))
    heights = Heights([CAMERA.centre_mm[2]], board_mm=5)
    calibration = calibrate(photos, Scale(10, 0), heights=heights).calibration
    errors_mm, z_scores = compute_distance_errors(calibration)
    assert errors_mm.mean() < 0.02
    assert z_scores.max() < 3
    uncorrected_errors_mm, _ = compute_distance_errors(calibrate(photos, 10).calibration)
    assert uncorrected_errors_mm.mean() > 0.5
    endpoints_px = CAMERA.project(np.array([[-40, 0], [40.0, 0]]), 40)
    distances = calibration.raised(40).distance(*endpoints_px)
    assert abs(distances.distance_mm[0] - 80) < min(0.2, 3 * distances.sigma_mm[0])
    assert drift.check(calibration, photos[0]).compute_verdicts() == ("pass", "pass")


@pytest.mark.parametrize(
    ("heights", "message"),
    [
        (Heights(board_mm=3), "needs the camera's position"),
        (Heights([-300.0]), "--camera_height_mm: -300 is not above 0"),
        (Heights([300.0, 310.0]), "there are 1 cameras"),
        (Heights(raised=(simulate_observations(1)[0], 20)), "does not show the camera's height"),
    ],
)
def test_invalid_heights_are_rejected(heights, message):
    with pytest.raises(InputError, match=message):
        calibrate(simulate_observations(5), 10, heights=heights)


@pytest.mark.parametrize(
    ("camera_changes", "expected"),
    [
        ({}, "pass"),
        ({"distance_mm": 340 / 1.003}, "fail"),
        ({"distance_mm": 340 * 1.003}, "fail"),
        ({"tilt_deg": 1.5}, "fail"),
    ],
)
def test_drift_check_detects_scale_and_tilt(camera_changes, expected):
    camera = dataclasses.replace(MEDIUM_CAMERA, **camera_changes)
    (photo,) = simulate_observations(1, camera, seed=11)
    verdicts = drift.check(build_exact_calibration(), photo).compute_verdicts()
    if expected == "fail":
        assert "fail" in verdicts
    else:
        assert verdicts == (expected, expected)
