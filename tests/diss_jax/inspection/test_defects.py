"""No defective stud passes at the tutorial's station, with one camera or with two."""

import dataclasses
import shutil

import cv2
import numpy as np
import pytest

from benchmarks.station.capture_faults import draw_stud_mask, shift_photos
from benchmarks.station.rendered_parts import build_defective_mesh
from diss_jax.inference import model as models
from diss_jax.inspection import demo, report, stations
from diss_jax.photometry import captures
from metrology_core.images import read_photo
from tests.diss_jax.inspection.stations_files import ONE_CAMERA, TWO_CAMERAS, run_inspect
from tests.helpers import save_image

pytestmark = pytest.mark.slow
# The renderer spins each stud at random, and one of these faces any camera.
SPATTER_POSITIONS_MM = np.array([[3.1, 0, 6], [0, 3.1, 8], [-3.1, 0, 10], [0, -3.1, 8]])


def build_stud(name, offset_mm=(0, 0), tilt_deg=(0, 0), **fields):
    position_mm = np.add(demo.NOMINALS_MM[name], offset_mm)
    return demo.StudGroundTruth(position_mm, np.array(tilt_deg, float), **fields)


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("defects")
    parts = [
        {
            "A": build_stud("A", tilt_deg=(0, 8), length_mm=13.5),  # the left tip hardly moves
            "B": build_stud("B"),
            "extra": build_stud("B", offset_mm=(12, 17)),
        },
        {
            "A": build_stud("A", mesh=build_defective_mesh("no_thread")),
            "B": build_stud("B", mesh=build_defective_mesh("spatter", *SPATTER_POSITIONS_MM)),
            "C": build_stud("C"),
        },
        # The left camera sees B's base at its nominal pixel.
        {name: build_stud(name, (0, -1.2), sheet_height_mm=2.0) for name in "ABC"},
    ]
    demo.write_parts(directory, parts, seed=3)
    return directory


def load_station(demo_directory, text):
    (demo_directory / "defects.toml").write_text(text)
    return stations.load(demo_directory / "defects.toml")["left"]


@pytest.fixture(scope="module")
def stations_by_count(demo_directory):
    return {
        1: load_station(demo_directory, ONE_CAMERA),
        2: load_station(demo_directory, TWO_CAMERAS),
    }


def inspect_part(station, directory):
    return station.inspect_part(
        {name: captures.photos_in(directory / name) for name in demo.CAMERAS}
    )


@pytest.mark.parametrize("camera_count", [1, 2])
def test_short_leaning_missing_and_extra_studs_fail(
    stations_by_count, parts_directory, camera_count
):
    results = inspect_part(stations_by_count[camera_count], parts_directory / "00").results
    assert {name: (result.status, result.verdict) for name, result in results.items()} == {
        "A": (results["A"].status, "fail"),
        "B": ("ok", "pass"),
        "C": ("missing", "fail"),
        "extra 1": ("extra_stud", "fail"),
    }
    assert results["A"].length_mm == pytest.approx(13.5, abs=0.4)
    assert results["A"].lean_deg == pytest.approx(8, abs=1.2)
    assert (results["extra 1"].x_mm, results["extra 1"].y_mm) == pytest.approx((12, 13), abs=0.3)


@pytest.mark.parametrize("camera_count", [1, 2])
def test_missing_thread_and_spatter_do_not_pass(stations_by_count, parts_directory, camera_count):
    reading = inspect_part(stations_by_count[camera_count], parts_directory / "01")
    assert [result.status for result in reading.results.values()] == ["unfamiliar"] * 2 + ["ok"]
    assert [result.verdict for result in reading.results.values()] == ["cannot tell"] * 2 + ["pass"]


def test_two_cameras_measure_the_sheet_height_that_one_assumes(stations_by_count, parts_directory):
    assumed, measured = (
        inspect_part(station, parts_directory / "02").results["B"]
        for station in stations_by_count.values()
    )
    assert np.isnan(assumed.z_mm)
    assert (measured.z_mm, measured.offset_mm) == pytest.approx((2.0, 1.2), abs=0.15)
    assert measured.verdict == "fail"
    (assumption,) = report.list_assumptions({"left": stations_by_count[1]})
    assert "sheet's height is not measured" in assumption
    assert not report.list_assumptions({"left": stations_by_count[2]})


def test_views_that_disagree_give_no_value(stations_by_count, demo_directory, tmp_path):
    part = shutil.copytree(demo_directory / "parts/00", tmp_path / "part")
    for path in (part / "right").iterdir():
        save_image(path, np.roll(read_photo(path), 5, axis=0))  # as after a knock to the camera
    for result in inspect_part(stations_by_count[2], part).results.values():
        assert (result.status, result.verdict) == ("views_disagree", "cannot tell")
        assert np.isnan([result.x_mm, result.length_mm, result.lean_deg]).all()


def test_stud_without_shadows_has_no_length(stations_by_count, demo_directory):
    station = stations_by_count[1]
    observation = station.cameras[0].observe_capture(
        captures.photos_in(demo_directory / "parts/00/left")
    )
    texture = cv2.blur(np.random.default_rng(0).random(demo.IMAGE_SIZE[::-1], np.float32), (2, 2))
    capture = dataclasses.replace(observation.capture, unscaled_photos=[texture] * 8)
    measurements, *_ = station.measure_studs([dataclasses.replace(observation, capture=capture)])
    for name, measurement in measurements.items():
        result = station.studs[name].evaluate_measurement(measurement)
        assert (result.status, result.verdict) == ("no_shadow", "cannot tell")
        assert np.isnan([result.length_mm, result.lean_deg]).all()
        assert result.offset_mm < 0.8


def test_dead_lamp_in_the_second_camera_is_named(stations_by_count, demo_directory, tmp_path):
    part = shutil.copytree(demo_directory / "parts/00", tmp_path / "part")
    save_image(part / "right/3.png", read_photo(part / "right/3.png") // 50)
    for result in inspect_part(stations_by_count[2], part).results.values():
        assert (result.status, result.verdict) == ("dead_lamp", "cannot tell")
        assert result.note.startswith("right: ") and "3.png" in result.note


def test_missing_stud_fails_despite_a_fault_in_the_other_camera(
    stations_by_count, parts_directory, tmp_path
):
    part = shutil.copytree(parts_directory / "00", tmp_path / "part")
    save_image(part / "right/3.png", read_photo(part / "right/3.png") // 50)
    results = inspect_part(stations_by_count[2], part).results
    assert (results["B"].status, results["B"].verdict) == ("dead_lamp", "cannot tell")
    assert (results["C"].status, results["C"].verdict) == ("missing", "fail")


@pytest.mark.parametrize("camera_count", [1, 2])
@pytest.mark.parametrize(
    ("position_mm", "expected_statuses"),
    [
        (demo.NOMINALS_MM["B"], {"B": "motion", "C": "missing", "extra 1": "extra_stud"}),
        ((12, 13), {"B": "motion"}),  # no nominal is there, so the whole capture is withheld
    ],
)
def test_local_motion_withholds_only_the_stud_that_moved(
    stations_by_count, parts_directory, tmp_path, camera_count, position_mm, expected_statuses
):
    part = shutil.copytree(parts_directory / "00", tmp_path / "part")
    paths = captures.photos_in(part / "left")
    photos = np.array(list(map(read_photo, paths)))
    stud = demo.StudGroundTruth(np.array(position_mm), np.zeros(2))
    mask = draw_stud_mask(photos.shape[1:], demo.CAMERAS["left"].project_points(stud.points_mm))
    for path, photo in zip(paths, shift_photos(photos, range(4, 8), 6 + 0j, mask), strict=True):
        save_image(path, photo)
    results = inspect_part(stations_by_count[camera_count], part).results
    assert {name: results[name].status for name in expected_statuses} == expected_statuses
    assert results["B"].verdict == "cannot tell"
    assert results["B"].note.startswith("left: something near")
    assert np.isfinite(results["A"].length_mm) == ("C" in expected_statuses)


@pytest.mark.parametrize("camera_count", [1, 2])
def test_stud_of_another_class_fails(stations_by_count, demo_directory, camera_count):
    station = stations_by_count[camera_count]
    (model_class,) = station.cameras[0].model.classes
    class_by_name = {"A": "nut", "B": model_class, "C": None}
    studs = {
        name: dataclasses.replace(stud, class_name=class_by_name[name])
        for name, stud in station.studs.items()
    }
    results = inspect_part(station.replace_studs(studs), demo_directory / "parts/00").results
    assert [result.status for result in results.values()] == ["wrong_class", "ok", "ok"]
    assert results["A"].verdict == "fail"
    assert results["A"].note == f"the class is {model_class}, not nut"


def test_another_stations_stud_is_not_extra(demo_directory, tmp_path):
    header, _, station_text = ONE_CAMERA.partition("[stations.left]")
    *common_lines, line_a, line_b, line_c = station_text.strip().splitlines()
    text = "\n".join([header, "[stations.left]", *common_lines, line_a, line_b, ""])
    capture = demo_directory / "parts/00/left"
    _, rows = run_inspect(demo_directory, tmp_path, capture, text=text)
    assert [row["status"] for row in rows] == ["ok", "ok", "extra_stud"]
    assert "extra stud" in (tmp_path / "out-report.html").read_text("utf-8")
    text += "\n".join(["[stations.other]", *common_lines, line_b, line_c])
    _, rows = run_inspect(demo_directory, tmp_path, capture, text=text)
    assert [row["status"] for row in rows] == ["ok", "ok", "no_capture", "no_capture"]


def test_single_object_model_needs_no_regions(stations_by_count, demo_directory, parts_directory):
    model = models.load(demo_directory / "run")
    refiner = dataclasses.replace(model.refiners[0], stereo=model.stereo)
    station = stations_by_count[2]
    cameras = [dataclasses.replace(camera, model=refiner) for camera in station.cameras]
    results = inspect_part(dataclasses.replace(station, cameras=cameras), parts_directory / "02")
    assert results.results["B"].z_mm == pytest.approx(2.0, abs=0.2)
