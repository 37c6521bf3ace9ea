"""Tests on external data: real targets, and an independent rendering."""

import collections
import dataclasses

import numpy as np
import pytest

from benchmarks.planar import gauging
from benchmarks.planar.split_test import run_split_test
from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.scale import Scale
from planar_jax.calibration.calibrate import calibrate
from planar_jax.gauging.master_sizes import measure_masters
from planar_jax.gauging.masters import with_masters
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.studies import analyse
from planar_jax.gauging.studies.loading import read_studies
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.metric_map.solver import solve_lens_model
from tests.planar_jax.rigs import SHARED_PLANAR, read_csv_rows, run_command

pytestmark = pytest.mark.shared_data


@pytest.mark.slow
def test_rendered_rig_error_is_under_one_micrometre_with_calibrated_sigma():
    photos = detect_photos([SHARED_PLANAR / "rendered-rig/board"], "chessboard:9x6")
    pairs = np.loadtxt(SHARED_PLANAR / "rendered-rig/pairs.csv", delimiter=",", skiprows=1)
    distances = calibrate(photos, Scale(10.0, 0)).calibration.distance(pairs[:, :2], pairs[:, 2:4])
    errors_mm = np.abs(distances.distance_mm - pairs[:, 4])
    assert errors_mm.mean() <= 0.001
    assert 0.9 <= np.mean(errors_mm < 2 * distances.sigma_mm) <= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("filename", "board_kind", "point_count", "max_rms_px"),
    [
        ("discorpy/dot_pattern_02.jpg", "dots", 1321, 0.65),
        ("discorpy/dot_pattern_06.jpg", "dots", 1764, 0.79),
        ("discorpy/chessboard.jpg", "chessboard", 900, 0.76),
        ("sick-coins/pose.png", "chessboard", 134, 0.38),
    ],
)
def test_map_error_is_below_brown_model_on_real_targets(
    filename, board_kind, point_count, max_rms_px
):
    result = run_split_test(SHARED_PLANAR / filename, board_kind)
    assert result["points"] >= 0.97 * point_count
    assert result["map"] <= min(result["brown"], max_rms_px)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "board"),
    [
        ("sick-multishot/camera/*", "chessboard"),
        ("opencv-stereo/left*.jpg", "chessboard:9x6"),
        ("opencv-stereo/right*.jpg", "chessboard:9x6"),
    ],
)
def test_opencv_style_photos_are_rejected_as_tilted(pattern, board):
    photos = detect_photos(sorted(SHARED_PLANAR.glob(pattern)), board)
    assert all(photo.grid for photo in photos)
    with pytest.raises(InputError, match="tilted or lifted"):
        calibrate(photos, 10.0)


@pytest.mark.slow
def test_three_cameras_agree_on_numbering_of_symmetric_board():
    paths_by_camera = {
        name: [SHARED_PLANAR / "boofcv-trinocular" / name] for name in ("left", "middle", "right")
    }
    axes_by_position = collections.defaultdict(list)
    for photo in detect_photos(paths_by_camera, "chessboard:13x9"):
        if photo.has_absolute_indices:
            axes = photo.grid.fit_axes()
            axes_by_position[photo.position].append(axes / np.hypot(*axes.T)[:, None])
    unit_axes = np.array([views for views in axes_by_position.values() if len(views) == 3])
    assert len(unit_axes) >= 26
    assert np.vecdot(unit_axes, unit_axes[:, :1]).min() > 0.9


def test_real_charuco_board_is_detected():
    photos = detect_photos([SHARED_PLANAR / "opencv-charuco"], "charuco:5x7:DICT_6X6_250")
    residuals_px = solve_lens_model(photos, Scale(40.0), "homography").residuals_px
    assert len(residuals_px) == 24
    assert np.sqrt(np.square(residuals_px).sum(axis=1).mean()) < 0.22


@pytest.mark.slow
def test_rendered_disc_error_is_under_three_micrometres():
    scores = gauging.measure_discs(SHARED_PLANAR)
    assert scores["circles"] == 12
    assert scores["mean_mm"] <= 0.003


@pytest.mark.slow
def test_real_tilted_boards_calibrate_plane_for_coin_diameters():
    scores, held_out_px = gauging.measure_coins(SHARED_PLANAR)
    assert held_out_px <= 0.6
    assert scores["circles"] == 3
    assert scores["worst_mm"] <= 0.2
    assert scores["worst_sigmas"] <= 3


@pytest.mark.slow
def test_real_washers_match_coordinate_measuring_machine():
    scores = gauging.measure_real_washers(SHARED_PLANAR)
    assert scores["inner"]["rms_mm"] <= 0.006
    assert scores["outer"]["rms_mm"] <= 0.0075
    assert scores["concentricity"]["rms_mm"] <= 0.005
    for name in ("inner", "outer", "inner roundness", "outer roundness"):
        assert scores[name]["beyond_2_sigmas"] <= 0.1 * scores[name]["sizes"]
        assert scores[name]["sigma_mm"] < 3 * scores[name]["rms_mm"]
    assert 0.7 < scores["concentricity"]["worst_sigmas"] < 2


def test_real_front_lit_coins_never_fail_their_own_profile():
    image = read_sensor_image(SHARED_PLANAR / "sick-coins/coins.png")[0]
    for x, y in ((288, 613), (756, 582), (500, 386)):
        shot = Station().shot(image[y - 90 : y + 90, x - 90 : x + 90])
        profile = Teacher(shot).first_plan(1).profile
        for ignore_markings, verdict in ((False, "cannot tell"), (True, "pass")):
            profile = dataclasses.replace(profile, ignore_markings=ignore_markings)
            assert Plan("px", Body(), profile).gauge(shot).verdict == verdict


def test_plan_taught_on_real_part_fails_only_defective_part(tmp_path):
    directory = SHARED_PLANAR / "sick-backlit-part"
    plan_path = tmp_path / "plan.toml"
    output_path = tmp_path / "out.csv"
    assert run_command("teach", "--tolerance=1", f"--out={plan_path}", directory / "teach.png") == 0
    assert run_command("gauge", f"--plan={plan_path}", f"--out={output_path}", directory) == 1
    verdicts = {row["image"]: row["part_verdict"] for row in read_csv_rows(output_path)}
    assert list(verdicts.values()) == ["fail", "pass", "pass", "pass"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("aiag-gauge-study/grr", (0.19993, 0.22684, 1.04233, 27.86, 4.86)),
        ("oring-gauge-study/*Data_In", (0.04394, 0.05389, 0.02721, 93.12, 0.55)),
        ("oring-gauge-study/*Data_Out", (0.06249, 0.04735, 0.04235, 87.98, 0.76)),
        ("oring-gauge-study/*Thick", (0.00703, 0, 0.02267, 29.60, 4.55)),
        ("oring-gauge-study/*Automated_In", (0.10353, 0, 0.08372, 77.76, 1.14)),
        ("oring-gauge-study/*Automated_Out", (0.10564, 0, 0.06176, 86.33, 0.82)),
    ],
)
def test_gauge_studies_match_reference_values(pattern, expected):
    (study,) = read_studies(next(SHARED_PLANAR.glob(f"{pattern}.csv")))
    analysis = analyse(study)
    sigmas = (analysis.repeatability_sigma, analysis.reproducibility_sigma, analysis.part_sigma)
    assert sigmas == pytest.approx(expected[:3], abs=5e-6)
    assert (analysis.percent_grr, analysis.ndc) == pytest.approx(expected[3:], abs=5e-3)


def test_real_washers_pass_their_drawing_unless_a_particle_exceeds_the_tolerance():
    directory = SHARED_PLANAR / "washers-cmm"
    photos = sorted(directory.glob("*.png"))
    masters = measure_masters(directory / "cmm.csv", Station(), photos[:4])
    station = Station(with_masters(None, masters)[0])
    circle = np.exp(2j * np.pi * np.arange(720) / 720)
    plan = Plan("mm", Body(), Profile([circle * 23.7 / 2, circle * 19 / 2], 0.15))
    verdicts = {photo.name: plan.gauge(station.shot(photo)).verdict for photo in photos}
    assert verdicts.pop("0012.png") == "fail"
    assert set(verdicts.values()) == {"pass"}
