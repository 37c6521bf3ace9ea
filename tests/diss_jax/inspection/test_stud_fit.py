"""The 3D fit on independently rendered panels, from true keypoints with noise."""

import dataclasses

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from diss_jax.inspection.measuring import convert_fit
from diss_jax.inspection.reference_frame import DatumReferenceFrame
from diss_jax.inspection.shadow_edges import View
from diss_jax.inspection.stud_fit import StudPriors, fit_studs
from metrology_core.images import read_photo
from planar_jax.boards.scale import Scale
from planar_jax.boards.tables import read_points
from planar_jax.calibration.calibrate import calibrate, with_plane
from planar_jax.calibration.world_camera import WorldCamera
from tests.helpers import SHARED_DATA_DIRECTORY
from tests.planar_jax.rigs import read_csv_rows

pytestmark = [pytest.mark.slow, pytest.mark.shared_data]
PANELS = SHARED_DATA_DIRECTORY / "studs/panels"
KEYPOINT_SIGMA_PX = 0.15
PRIORS = StudPriors(np.full(5, 16.0), np.zeros(5), np.full(5, 0.2))


@pytest.fixture(scope="module")
def calibration():
    observations = with_plane(read_points(PANELS / "board.csv", (400, 304)), ["flat"])
    return calibrate(observations, Scale(7, 0.001)).calibration


def read_view(camera, part):
    """Returns the view of a part with its true keypoints, and the part's rows of `truth.csv`."""
    rows = [row for row in read_csv_rows(PANELS / "truth.csv") if row["part"] == part]
    name = camera.name
    photos = [read_photo(PANELS / f"parts/{part}/{name}/{index}.png") for index in range(8)]
    lights = np.loadtxt(PANELS / f"lights_{name}.txt") @ camera.world_from_camera.T
    columns = [f"{end}_{axis}_{name}" for end in ("base", "tip") for axis in "xy"]
    points_px = np.array([[row[column] for column in columns] for row in rows], float)
    sigma_px = np.full((5, 2), KEYPOINT_SIGMA_PX)
    return View(camera, np.float32(photos), lights, points_px.reshape(5, 2, 2), sigma_px), rows


def measure_errors(calibration, camera_names, light_error_deg):
    """Returns [stud, (length, lean)] errors and sigmas, on parts with every kind of lean."""
    rng = np.random.default_rng(0)
    cameras = {name: WorldCamera(calibration, name) for name in camera_names}
    frame = DatumReferenceFrame.from_image_axes(cameras["a"])
    errors, sigmas = [], []
    for part in ("03", "04", "05", "08", "14", "17"):
        rotations = Rotation.from_rotvec(rng.normal(0, light_error_deg, (8, 3)), degrees=True)
        views = []
        for camera in cameras.values():
            view, rows = read_view(camera, part)
            points_px = rng.normal(view.points_px, KEYPOINT_SIGMA_PX)
            lights = rotations.apply(view.lights)
            views.append(dataclasses.replace(view, lights=lights, points_px=points_px))
        fits = fit_studs(views, PRIORS)
        for row, fit in zip(rows, fits, strict=True):
            measurement = convert_fit(fit, frame, len(views))
            values = np.array([measurement.length_mm, measurement.tilt_deg.length_and_sigma])
            errors.append(values[:, 0] - [float(row["length_mm"]), float(row["lean_deg"])])
            sigmas.append(values[:, 1])
    return np.abs(errors), np.array(sigmas)


@pytest.mark.parametrize(("camera_names", "max_errors"), [("a", (0.2, 0.5)), ("ab", (0.1, 0.3))])
def test_length_and_lean_from_a_tilted_sheet_meet_targets(calibration, camera_names, max_errors):
    errors, sigmas = measure_errors(calibration, camera_names, 0)
    assert (errors.mean(axis=0) < max_errors).all()
    assert (errors <= 2 * sigmas).mean() > 0.88


@pytest.mark.parametrize("camera_names", ["a", "ab"])
def test_sigmas_cover_wrong_light_directions(calibration, camera_names):
    errors, sigmas = measure_errors(calibration, camera_names, 0.7)
    assert (errors <= 2 * sigmas).mean() > 0.88


def draw_sphere_shadows(view, centre_mm, radius_mm=0.75):
    """Adds a sphere's shadows on the plane to the view's photos."""
    directions = Rotation.random(500, rng=0).apply([0, 0, 1])
    points_mm = centre_mm + radius_mm * directions
    for photo, light in zip(view.photos, view.lights, strict=True):
        pixels = view.camera.project_points(points_mm - points_mm[:, 2:] * light / light[2])
        hull = cv2.convexHull(pixels.round().astype(np.int32))
        cv2.fillConvexPoly(photo, hull, 0.15 * float(np.median(photo)))


def locate_surface_point(camera, fit, azimuth_deg):
    """Returns a [3] point at 3/4 of the shank's height. Azimuth 0 faces away from `camera`."""
    axis_mm = (fit.pose[:3] + 3 * fit.pose[3:6]) / 4
    away = (axis_mm - camera.centre_mm) * [1, 1, 0]
    rotation = Rotation.from_euler("z", azimuth_deg, degrees=True)
    return axis_mm + 3.1 * rotation.apply(away / np.linalg.norm(away))


@pytest.mark.parametrize("azimuth_deg", [-45, 45])
def test_shadows_show_spatter_behind_the_stud(calibration, azimuth_deg):
    camera = WorldCamera(calibration, "a")
    view, _ = read_view(camera, "00")
    fits = fit_studs([view], PRIORS)
    assert all(fit.spatter_mm is None for fit in fits)
    centre_mm = locate_surface_point(camera, fits[1], azimuth_deg)
    draw_sphere_shadows(view, centre_mm)
    fits = fit_studs([view], PRIORS)
    assert [fit.spatter_mm is not None for fit in fits] == [False, True, False, False, False]
    assert np.linalg.norm(fits[1].spatter_mm - centre_mm) < 1


def test_anomaly_beside_a_stud_is_background_only_if_the_shadows_are_straight(calibration):
    camera = WorldCamera(calibration, "a")
    view, _ = read_view(camera, "00")
    fit = fit_studs([view], PRIORS)[1]
    side_mm, front_mm = (locate_surface_point(camera, fit, angle) for angle in (90, 180))
    assert fit.spatter.is_background(camera.centre_mm, side_mm)
    assert not fit.spatter.is_background(camera.centre_mm, front_mm)
    draw_sphere_shadows(view, side_mm)
    assert not fit_studs([view], PRIORS)[1].spatter.is_background(camera.centre_mm, side_mm)
