"""Files of every released format still load completely and give the recorded measurements."""

import dataclasses
import json
import shutil
import tomllib
from pathlib import Path

import cv2
import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.calibration import store
from planar_jax.gauging import plan_file
from planar_jax.gauging.optics import Station
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy
from planar_jax.simulation import rig
from planar_jax.simulation.silhouettes import make_bracket, make_disc
from tests.planar_jax import rigs

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/planar"
CALIBRATION_PATHS = sorted(STORED_DIRECTORY.glob("*/*.npz"))
PLAN_PATHS = sorted(STORED_DIRECTORY.glob("*/*.toml"))
CAMERAS = {
    "": rigs.SMALL_CAMERA,
    "left": rigs.SMALL_CAMERA,
    "right.1": rig.Camera(2, -20, irregular_px=0.1, irregular_frequency=0.7, size=(560, 420)),
}
ENDPOINTS_MM = np.array(
    [
        [[-20, -10], [0, 5], [25, 20], [-10, 0], [0, 0]],
        [[20, 15], [30, 0], [-5, -15], [10, 20], [300, 0]],
    ]
)


def format_test_id(path):
    return f"{path.parent.name}/{path.name}"


def build_calibration_record(calibration):
    """Returns the values to compare with a fixture's JSON file, whose keys are fixed."""
    endpoints_px = [
        {name: CAMERAS[name].project(points_mm).round() for name in calibration.camera_names}
        for points_mm in ENDPOINTS_MM
    ]
    calibrations = {"plane": calibration}
    if calibration.cameras[0].camera_centre_mm is not None:
        calibrations["raised"] = calibration.raised(10)
    edge_bias = calibration.edge_bias
    board = calibration.reference_board
    record = {
        "cameras": [
            [camera.name, camera.image_size, camera.noise_px] for camera in calibration.cameras
        ],
        "words": [calibration.plane_description, *calibration.metadata.items()],
        "edges": [
            edge_bias.blur_fraction,
            edge_bias.offset_px,
            *edge_bias.offset_covariance_factor_px,
            edge_bias.residual_sigma_px,
            edge_bias.blur_px,
        ],
        "board": board and [board.board, board.axes_mm, board.strain_sigma, board.thickness_mm],
    }
    for name, plane_calibration in calibrations.items():
        distances = plane_calibration.distance(*endpoints_px)
        is_ok = distances.status == "ok"
        record[name] = [distances.status, distances.distance_mm[is_ok], distances.sigma_mm[is_ok]]
    return record


def build_plan_record(plan):
    """Returns the values to compare with a fixture's JSON file, whose keys are fixed."""
    profile = plan.profile
    characteristic_rows = []
    for name, characteristic in plan.characteristics.items():
        definition = [characteristic.measurement, characteristic.shape_names]
        limits = map(str, characteristic.limits)
        characteristic_rows.append([name, *definition, characteristic.nominal, *limits])
    shape_rows = []
    for name, shape in plan.shapes.items():
        points = shape.sample_points(2)
        normals = shape.compute_normals(points)
        shape_rows.append([name, convert_to_xy(points), convert_to_xy(normals)])
    return {
        "body": [plan.unit, plan.body.height_mm or 0.0, plan.body.edges, plan.body.height_sigma_mm],
        "reaches": [plan.search_range, plan.profile.tolerance],
        "features": characteristic_rows,
        "shapes": shape_rows,
        "profile": [
            plan.either_side,
            profile.dust_size,
            profile.ignore_markings,
            profile.polygons.areas,
            convert_to_xy(profile.polygons.centroids),
        ],
    }


def flatten_tree(tree):
    if isinstance(tree, dict):
        tree = list(tree.items())
    if isinstance(tree, list | tuple | np.ndarray):
        return [leaf for subtree in tree for leaf in flatten_tree(subtree)]
    return [tree]


def read_record(path):
    return json.loads(path.with_suffix(".json").read_text("utf-8"))


def flatten_approximately(record):
    leaves = flatten_tree(record)
    return [pytest.approx(leaf, 1e-5, 1e-5) if type(leaf) is float else leaf for leaf in leaves]


def read_archive(path):
    """Returns a calibration file's JSON header and its arrays."""
    arrays = dict(np.load(path))
    return json.loads(arrays.pop("about").item()), arrays


def test_current_format_versions_have_fixtures():
    assert f"calibration-{store.FORMAT.version}" in {path.parent.name for path in CALIBRATION_PATHS}
    assert f"plan-{plan_file.FORMAT_VERSION}" in {path.parent.name for path in PLAN_PATHS}


@pytest.mark.parametrize("path", CALIBRATION_PATHS, ids=format_test_id)
def test_stored_calibration_matches_record_and_round_trips(path, tmp_path):
    expected = flatten_approximately(read_record(path))
    calibration = store.load(path)
    assert flatten_tree(build_calibration_record(calibration)) == expected
    saved_path = tmp_path / "saved.npz"
    store.save(calibration, saved_path)
    assert flatten_tree(build_calibration_record(store.load(saved_path))) == expected
    if path.parent.name == f"calibration-{store.FORMAT.version}":
        np.testing.assert_equal(read_archive(saved_path), read_archive(path))


@pytest.mark.parametrize("path", PLAN_PATHS, ids=format_test_id)
def test_stored_plan_matches_record_passes_part_and_round_trips(path, tmp_path):
    plan = plan_file.load(path)
    actual, expected = build_plan_record(plan), read_record(path)
    if "outline" in expected:  # format 1, whose points are rounded to pixels
        del actual["profile"]
        points = convert_to_complex(np.array(expected.pop("outline")[1]))
        pixel_size = 0.25 if plan.unit == "mm" else 1
        nominal, _ = plan.profile.polygons.subdivide(pixel_size)
        assert np.abs(nominal.project_points(points).distances).max() < pixel_size
    assert flatten_tree(actual) == flatten_approximately(expected)
    station = Station(rigs.build_exact_calibration() if plan.unit == "mm" else None)
    bracket = make_bracket(2, 3, plan.body.height_mm or 0)
    photo = rigs.render_backlit_parts(bracket, seed=1)
    assert plan.gauge(station.shot(photo, plan.body)).verdict == "pass"
    photo = rigs.render_backlit_parts(bracket.cut_out(make_disc(2, 8j)))
    assert plan.gauge(station.shot(photo, plan.body)).summary == "fail, profile (extra contour)"
    saved_path = Path(shutil.copy(path, tmp_path))
    plan_file.save(plan, saved_path)
    saved_profile = plan_file.load(saved_path).profile
    assert saved_profile.polygons.points == pytest.approx(plan.profile.polygons.points, abs=1e-3)
    assert np.hstack(saved_profile.margins) == pytest.approx(
        np.hstack(plan.profile.margins), abs=1e-3
    )
    if path.parent.name == f"plan-{plan_file.FORMAT_VERSION}":
        expected = tomllib.loads(path.read_text("utf-8"))
        assert tomllib.loads(saved_path.read_text("utf-8")) == expected


def test_outline_of_a_format_1_plan_gets_sharp_corners():
    outline = plan_file.load(STORED_DIRECTORY / "plan-1/millimetres.toml").profile.contours[0]
    hull = cv2.convexHull(convert_to_xy(outline).astype("f"))
    corners = convert_to_complex(cv2.approxPolyDP(hull, 1, True)[:, 0])
    sides_mm = np.sort(np.abs(corners - np.roll(corners, 1)))
    assert sides_mm[[2, 4]] == pytest.approx([36, 60], abs=0.15)


def test_zero_height_of_a_format_1_plan_counts_as_unstated(tmp_path):
    text = (STORED_DIRECTORY / "plan-1/millimetres.toml").read_text("utf-8")
    text = text.replace("height_mm = 2", "height_mm = 0.0").replace("height_sigma_mm = 0.03", "")
    (tmp_path / "plan.toml").write_text(text, "utf-8")
    assert plan_file.load(tmp_path / "plan.toml").body.height_mm is None
    (tmp_path / "plan.toml").write_text("height_sigma_mm = 0\n" + text, "utf-8")
    assert plan_file.load(tmp_path / "plan.toml").body.height_mm == 0


def test_every_calibration_field_is_loaded_from_file(tmp_path):
    """A new field needs a stored key, and possibly a new format version."""
    calibration = store.load(STORED_DIRECTORY / "calibration-1/edge-response.npz")
    assert calibration.is_scale_sigma_specified is None  # an optional key, which the file lacks
    store.save(dataclasses.replace(calibration, is_scale_sigma_specified=False), tmp_path / "a.npz")
    calibration = store.load(tmp_path / "a.npz")
    camera = calibration.get_camera()
    for instance in (calibration, camera, calibration.edge_bias, calibration.reference_board):
        for field in dataclasses.fields(instance):
            if field.name == "dot_radius":  # excludes `edge_shift`; the test of `check` loads it
                continue
            assert getattr(instance, field.name) is not field.default, field.name


def test_newer_calibration_format_is_rejected(tmp_path):
    header, arrays = read_archive(CALIBRATION_PATHS[0])
    header["format_version"] = store.FORMAT.version + 1
    np.savez(tmp_path / "new.npz", about=json.dumps(header), **arrays)
    with pytest.raises(InputError, match=r"new\.npz.*format.*Upgrade"):
        store.load(tmp_path / "new.npz")
