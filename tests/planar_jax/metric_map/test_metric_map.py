"""The solver against closed-form references, and against simulated cameras with known truth."""

import dataclasses

import cv2
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

from metrology_core.errors import InputError
from planar_jax.boards.patterns import Board, BoardObservation, GridPoints
from planar_jax.boards.scale import Scale
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.distances import Calibration
from planar_jax.metric_map import projection
from planar_jax.metric_map.map_sampling import build_plane_maps
from planar_jax.metric_map.pose_initialisation import initialise_parameters
from planar_jax.metric_map.posterior import NormalEquations, Posterior
from planar_jax.metric_map.problem import Problem
from planar_jax.metric_map.solver import solve_lens_model
from planar_jax.simulation import rig
from tests.planar_jax.rigs import (
    BOARD,
    CAMERA,
    PRINTED_BOARD,
    compute_distance_errors,
    sample_point_pairs,
    simulate_observations,
)

EXACT_SCALE = Scale(10.0, pitch_sigma_mm=0)
STRETCHED_BOARD = dataclasses.replace(PRINTED_BOARD, stretch=0.005)


def lift_board(points_mm):
    return 1.0


def tilt_board_along_x(points_mm):
    return np.radians(1) * points_mm[:, 0]


def tilt_board_along_y(points_mm):
    return np.radians(1) * points_mm[:, 1]


def compute_mean_error_mm(calibration):
    errors_mm, _ = compute_distance_errors(calibration)
    return errors_mm.mean()


def test_brown_projection_matches_opencv():
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.7, 0.7, (20, 2))
    distortion = rng.normal(0, 0.05, 5)
    k1, k2, p1, p2, k3 = distortion
    parameters = np.zeros((20, projection.PARAMETER_COUNT))
    parameters[:, projection.LENS] = 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, k1, k2, k3, p1, p2
    object_points = np.column_stack([points, np.ones(20)])
    expected, _ = cv2.projectPoints(object_points, np.zeros(3), np.zeros(3), np.eye(3), distortion)
    image_points, _, _ = projection.project_points(parameters, points, np.ones(20))
    assert np.allclose(image_points, expected[:, 0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_schur_complement_posterior_equals_dense_solution(seed):
    rng = np.random.default_rng(seed)
    local_jacobian = scipy.linalg.block_diag(*rng.normal(size=(4, 10, 3)))
    jacobian = np.hstack([rng.normal(size=(40, 5)), local_jacobian])
    residuals = rng.normal(size=40)
    parameters = rng.normal(size=17)
    prior_sigmas = rng.uniform(0.1, 3, 17)
    prior_sigmas[[1, 6]] = 0
    noise_sigma = 0.7
    hessian = jacobian.T @ jacobian
    local_blocks = [hessian[start : start + 3, start : start + 3] for start in range(5, 17, 3)]
    equations = NormalEquations(
        parameters=parameters,
        shared_block=hessian[:5, :5],
        cross_block=hessian[:5, 5:],
        local_blocks=np.array(local_blocks),
        gradient=residuals @ jacobian,
        residual_sum_of_squares=residuals @ residuals,
        residual_count=40,
        constraints=np.zeros((5, 0)),
    )
    posterior = Posterior(equations, prior_sigmas, noise_sigma)

    data = residuals + jacobian @ parameters
    prior_covariance = np.diag(prior_sigmas**2)
    data_covariance = jacobian @ prior_covariance @ jacobian.T + noise_sigma**2 * np.eye(40)
    gain = prior_covariance @ jacobian.T @ np.linalg.inv(data_covariance)
    covariance = prior_covariance - gain @ jacobian @ prior_covariance
    assert np.allclose(posterior.mean, gain @ data)
    factor = posterior.covariance_factor
    assert np.allclose(factor @ factor.T, covariance[:5, :5])
    assert np.allclose(posterior.effective_dof, np.diag(gain @ jacobian))
    leverages = posterior.compute_leverages(
        jacobian[:, posterior.active_shared_indices], scipy.sparse.csr_array(local_jacobian)
    )
    assert np.allclose(leverages, np.diag(jacobian @ gain))
    _, log_determinant = np.linalg.slogdet(data_covariance)
    expected_cost = data @ np.linalg.solve(data_covariance, data) + log_determinant
    assert np.isclose(posterior.compute_negative_log_evidence(), expected_cost)


def test_fit_recovers_distortion_print_errors_and_unspecified_stretch():
    result = calibrate(simulate_observations(12, printed_board=STRETCHED_BOARD), EXACT_SCALE)
    errors_mm, z_scores = compute_distance_errors(result.calibration)
    assert errors_mm.mean() < 0.002
    assert np.mean(z_scores < 2) > 0.85
    assert np.median(z_scores) > 0.3
    problem = result.fit.problem
    stretch = 2 * result.fit.parameters[problem.layout.board_strain[0]]
    assert stretch == pytest.approx(0.005, abs=1e-4)
    true_offsets_mm = PRINTED_BOARD.compute_points_mm() - 10 * (BOARD.get_indices() - [4, 2.5])
    offsets_mm = 10 * result.fit.parameters[problem.layout.board_point_offsets]
    assert np.abs(offsets_mm - true_offsets_mm[problem.board_points @ [1, 9]]).mean() < 0.002


@pytest.mark.slow
@pytest.mark.parametrize(("photo_count", "irregular_px"), [(8, 0), (3, 0), (3, 0.5), (1, 0.5)])
def test_map_error_is_below_brown_model_and_within_sigma(photo_count, irregular_px):
    camera = dataclasses.replace(CAMERA, irregular_px=irregular_px)
    photos = simulate_observations(photo_count, camera, seed=2)
    (metric_map,) = calibrate(photos, EXACT_SCALE).calibration.cameras
    brown_fit = solve_lens_model(photos, EXACT_SCALE, "brown")
    (brown_map,) = build_plane_maps(brown_fit, 10, with_covariance=False)
    pixels_a, pixels_b = metric_map.sample_pixels(1000, np.random.default_rng(0)).reshape(2, -1, 2)
    true_mm = np.linalg.norm(camera.unproject(pixels_a) - camera.unproject(pixels_b), axis=1)
    map_distances = Calibration((metric_map,), 0, "", {}).distance(pixels_a, pixels_b)
    brown_distances = Calibration((brown_map,), 0, "", {}).distance(pixels_a, pixels_b)
    errors_mm = np.abs(map_distances.distance_mm - true_mm)
    assert errors_mm.mean() < np.nanmean(np.abs(brown_distances.distance_mm - true_mm))
    # A calibration's errors are correlated, so the two-sigma coverage varies too much to test.
    assert np.mean(errors_mm < 3 * map_distances.sigma_mm) > 0.9


def test_classical_models_rank_by_residual_on_brown_lens():
    camera = dataclasses.replace(CAMERA, irregular_px=0)
    photos = simulate_observations(4, camera, rig.PrintedBoard(BOARD, misprint_mm=0), noise_px=0)
    max_errors_px = {
        model: np.abs(solve_lens_model(photos, EXACT_SCALE, model).residuals_px).max()
        for model in ("homography", "division", "brown")
    }
    assert max_errors_px["brown"] < 0.01
    assert 0.01 < max_errors_px["division"] < max_errors_px["homography"] / 3


@pytest.mark.slow
def test_map_fits_fisheye_lens():
    indices = Board("dots", (31, 31)).get_indices()
    points = (indices - 15.2) / 6
    radii = np.linalg.norm(points, axis=1, keepdims=True)
    pixels = 500 + 380 * np.arctan(radii) * points / radii  # equidistant, up to 74 degrees
    photo = BoardObservation("a", "", "a", (1000, 1000), GridPoints(indices, pixels))
    distances = calibrate([photo], 1.0).calibration.distance(pixels[:-31], pixels[31:])
    assert np.mean(distances.status == "ok") > 0.98
    assert np.nanmax(np.abs(distances.distance_mm - 1)) < 0.002


@pytest.mark.slow
def test_outliers_get_zero_weight():
    photos = simulate_observations()
    photos[1].grid.pixels[7] += 12
    photos[4].grid.pixels[[20, 31]] -= 0.7
    result = calibrate(photos, EXACT_SCALE)
    assert np.flatnonzero(result.fit.weights == 0).tolist() == [54 + 7, 4 * 54 + 20, 4 * 54 + 31]
    assert compute_mean_error_mm(result.calibration) < 0.003


@pytest.mark.slow
@pytest.mark.parametrize("angle_deg", [0, 20])
@pytest.mark.parametrize("height_function", [lift_board, tilt_board_along_x, tilt_board_along_y])
def test_lift_of_1_mm_or_tilt_of_1_degree_is_rejected_with_photo_name(height_function, angle_deg):
    camera = dataclasses.replace(CAMERA, angle_deg=angle_deg)
    photos = simulate_observations(6, camera, height_functions={3: height_function})
    with pytest.raises(InputError, match=r"^3\.png: the board was tilted or lifted.*Lay it flat"):
        calibrate(photos, 10.0)


@pytest.mark.slow
@pytest.mark.parametrize(("photo_count", "lifted_indices"), [(2, [1]), (6, [0]), (6, [0, 1, 2])])
def test_lift_is_rejected_in_any_fraction_of_photos(photo_count, lifted_indices):
    height_functions = dict.fromkeys(lifted_indices, lift_board)
    photos = simulate_observations(photo_count, height_functions=height_functions)
    with pytest.raises(InputError, match="tilted or lifted"):
        calibrate(photos, 10.0)


@pytest.mark.slow
def test_paper_unevenness_is_accepted_and_covered_by_sigma():
    heights_mm = np.random.default_rng(0).normal(0, 0.03, 8)
    height_functions = {
        index: lambda points_mm, height_mm=height_mm: height_mm * (1 + points_mm[:, 0] / 40)
        for index, height_mm in enumerate(heights_mm)
    }
    photos = simulate_observations(height_functions=height_functions)
    calibration = calibrate(photos, EXACT_SCALE).calibration
    _, z_scores = compute_distance_errors(calibration)
    assert np.mean(z_scores < 3) > 0.85
    assert "a lift in all of them" in calibration.plane_description


@pytest.mark.slow
def test_partial_views_of_stretched_board_accept_any_rotation_of_indices():
    printed_board = dataclasses.replace(STRETCHED_BOARD, misprint_mm=0)
    photos = [
        dataclasses.replace(photo, grid=photo.grid.rotate_indices(index).centre_indices())
        for index, photo in enumerate(simulate_observations(8, printed_board=printed_board))
    ]
    assert compute_mean_error_mm(calibrate(photos, EXACT_SCALE).calibration) < 0.003


@pytest.mark.slow
def test_full_and_partial_views_can_be_combined():
    photos = simulate_observations(10)
    photos[:3] = [
        dataclasses.replace(photo, grid=photo.grid[np.arange(36)].centre_indices())
        for photo in photos[:3]
    ]
    result = calibrate(photos, EXACT_SCALE)
    assert result.fit.inlier_mask.all()
    assert compute_mean_error_mm(result.calibration) < 0.003


@pytest.mark.slow
def test_single_photo_uses_specified_stretch_or_measured_corners():
    printed_board = rig.PrintedBoard(Board("chessboard", (15, 10)), stretch=0.005)
    photos = simulate_observations(1, printed_board=printed_board, seed=4)
    grid_indices = map(tuple, printed_board.board.get_indices().tolist())
    corners_mm = dict(zip(grid_indices, printed_board.compute_points_mm(), strict=True))
    scales = (
        EXACT_SCALE,
        Scale((10.025, 9.975), 0),
        Scale(corners_mm=corners_mm, pitch_sigma_mm=0),
    )
    calibrations = [calibrate(photos, scale).calibration for scale in scales]
    pitch_error_mm, stretch_error_mm, corners_error_mm = map(compute_mean_error_mm, calibrations)
    assert pitch_error_mm > 5 * stretch_error_mm > 5 * corners_error_mm
    _, z_scores = compute_distance_errors(calibrations[0])
    assert np.mean(z_scores < 2) > 0.9


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"pitch_mm": 0},
        {"pitch_mm": np.nan},
        {"pitch_mm": (1, 2, 3)},
        {"pitch_mm": 1, "pitch_sigma_mm": -1},
    ],
)
def test_invalid_scale_is_rejected(arguments):
    with pytest.raises(InputError, match="--pitch"):
        Scale(**arguments)


def test_excessive_noise_is_rejected():
    with pytest.raises(InputError, match="any smooth map"):
        calibrate(simulate_observations(2, noise_px=9), 10.0)


def test_singular_system_raises_input_error(monkeypatch):
    def raise_linalg_error(*args, **kwargs):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(scipy.linalg, "cholesky", raise_linalg_error)
    with pytest.raises(InputError, match=r"0\.png and the others: the detected points scatter"):
        calibrate(simulate_observations(3), 10)


def test_subsampling_keeps_all_points_of_sparse_photo(monkeypatch):
    monkeypatch.setattr("planar_jax.metric_map.problem._MAX_POINTS", 100)
    photos = simulate_observations(8)
    grid = photos[0].grid
    photos[0] = dataclasses.replace(photos[0], grid=grid[(grid.indices < [3, 2]).all(axis=1)])
    problem = Problem(photos, Scale(10).compute_nominal_points(photos))
    assert np.sum(problem.point_photos == 0) == 6
    assert np.isfinite(initialise_parameters(problem)).all()


@pytest.mark.slow
def test_two_cameras_are_fused_or_used_per_endpoint():
    cameras = {"left": CAMERA, "right": rig.Camera(2, -20, irregular_frequency=1.0)}

    def simulate_both_cameras(photo_count, **options):
        return [
            photo
            for name, camera in cameras.items()
            for photo in simulate_observations(photo_count, camera, camera_name=name, **options)
        ]

    calibration = calibrate(simulate_both_cameras(8), EXACT_SCALE).calibration
    points_a_mm, points_b_mm, true_mm = sample_point_pairs(half_extent_mm=(45, 30))
    rng = np.random.default_rng(0)

    def project_with_noise(points_mm):
        return {
            name: camera.project(points_mm) + rng.normal(0, 0.3, points_mm.shape)
            for name, camera in cameras.items()
        }

    pixels_a = project_with_noise(points_a_mm)
    pixels_b = project_with_noise(points_b_mm)
    fused = calibration.distance(pixels_a, pixels_b, pixel_sigma_px=0.3)
    cross_camera = calibration.distance(
        {"left": pixels_a["left"]}, {"right": pixels_b["right"]}, pixel_sigma_px=0.3
    )
    assert np.mean(fused.sigma_mm / cross_camera.sigma_mm) == pytest.approx(0.7, abs=0.05)
    for distances in (fused, cross_camera):
        z_scores = (distances.distance_mm - true_mm) / distances.sigma_mm
        assert np.std(z_scores) == pytest.approx(1, abs=0.12)
    pixels_a["right"] = cameras["right"].project(points_a_mm, height_mm=5)
    assert set(calibration.distance(pixels_a, pixels_b).status) == {"cameras_disagree"}
    with pytest.raises(InputError, match="Name one of left, right"):
        calibration.distance(pixels_a["left"], pixels_b["left"])
    with pytest.raises(InputError, match=r"2\.png: the board was tilted or lifted"):
        calibrate(simulate_both_cameras(5, height_functions={2: lift_board}), EXACT_SCALE)


@pytest.mark.slow
def test_duplicate_position_is_excluded_but_checked_for_lift():
    photos = simulate_observations(3)
    duplicate = simulate_observations(3, noise_px=0.02)[1]
    duplicate = dataclasses.replace(duplicate, name="duplicate", position="duplicate")
    expected_errors_mm, _ = compute_distance_errors(calibrate(photos, EXACT_SCALE).calibration)
    result = calibrate([*photos, duplicate], EXACT_SCALE)
    assert "lies as in 1.png" in result.photos[3].note
    errors_mm, _ = compute_distance_errors(result.calibration)
    assert np.array_equal(errors_mm, expected_errors_mm)
    lifted = simulate_observations(3, height_functions={1: lift_board})[1]
    with pytest.raises(InputError, match="tilted or lifted"):
        calibrate([*photos, dataclasses.replace(lifted, position="duplicate")], EXACT_SCALE)


def test_mismatched_board_positions_between_cameras_are_rejected():
    left_photos = simulate_observations(5, camera_name="left")
    right_photos = simulate_observations(5, rig.Camera(2, -20), camera_name="right", seed=1)
    with pytest.raises(InputError, match="cameras disagree about where the board lay"):
        calibrate(left_photos + right_photos, EXACT_SCALE)
