"""Circle detection, outlier rejection, form errors and uncertainty."""

import dataclasses
import math

import cv2
import numpy as np
import pytest

from planar_jax.calibration.distances import EdgeBias
from planar_jax.gauging.circles import measure_circles
from planar_jax.gauging.extraction.fitting import fit_shape, fit_shapes
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.tolerancing.measurements import compute_measurement
from planar_jax.simulation.silhouettes import (
    Part,
    add_solids,
    make_disc,
    make_polygon,
    subtract_holes,
)
from tests.planar_jax.gauging.fixtures import create_station, render_shot
from tests.planar_jax.rigs import MEDIUM_CAMERA, build_exact_calibration, render_backlit_parts


def create_left_half_station():
    calibration = build_exact_calibration()
    mask = calibration.get_camera().valid_region_mask
    left_mask = np.arange(len(mask))[:, None] < 0.55 * len(mask)
    camera = dataclasses.replace(calibration.get_camera(), valid_region_mask=mask & left_mask)
    return Station(dataclasses.replace(calibration, cameras=(camera,)))


def make_lobed_disc(radius_mm, amplitude_mm, lobe_count):
    return lambda points: (
        np.abs(points) - radius_mm - amplitude_mm * np.cos(lobe_count * np.angle(points))
    )


def test_spikes_count_as_form_unless_within_the_stated_dust_size():
    disc = Part(make_disc(40), 20)
    dust = [Part(make_disc(1.0), 1, 20.2 * np.exp(1j * angle)) for angle in (0.3, 1.5, 2, 4, 5.5)]
    (clean,) = measure_circles(render_shot(disc))
    dusty_shot = render_shot(disc, *dust)
    (dusty,) = measure_circles(dusty_shot)
    assert abs(dusty.diameter - 40) < 0.005
    assert dusty.roundness > 0.3 + 2 * dusty.fit.form[1]
    assert len(dusty.fit.rejected_pixels) >= 10

    def measure_roundness_mm(dust_size_mm):
        return fit_shape(dusty_shot, clean.fit.shape, 1.5, dust_size_mm).form[0]

    assert measure_roundness_mm(1.0) == pytest.approx(clean.roundness, abs=0.02)
    assert measure_roundness_mm(0.3) > 0.3


def test_batched_fits_match_separate_fits():
    positions_mm = (-30, 10)
    shot = render_shot(*(Part(make_disc(20), 10, position) for position in positions_mm))
    first, second = (circle.fit.shape for circle in measure_circles(shot))
    shapes = [first, dataclasses.replace(first, position=first.position + 25j), second]
    fits = fit_shapes(shot, shapes, 1.0)
    assert [fit.status for fit in fits] == ["ok", "edge_missing", "ok"]
    for shape, fit in zip(shapes[::2], fits[::2], strict=True):
        expected = compute_measurement("diameter", [fit_shape(shot, shape, 1.0)])
        assert compute_measurement("diameter", [fit])[:2] == pytest.approx(expected[:2], abs=0.002)


@pytest.mark.parametrize("lobe_count", [2, 3, 7])
def test_form_error_counts_as_form_and_not_as_sigma(lobe_count):
    (circle,) = measure_circles(render_shot(Part(make_lobed_disc(20, 0.2, lobe_count), 21)))
    assert circle.roundness == pytest.approx(0.4, abs=0.03)
    assert circle.diameter == pytest.approx(40, abs=0.01)
    (round_circle,) = measure_circles(render_shot(Part(make_disc(40), 21)))
    assert circle.sigma == pytest.approx(round_circle.sigma, rel=0.1)


def test_diameter_includes_a_shallow_bulge_but_not_a_long_burr():
    def measure_increase_mm(profile):
        part = Part(lambda points: np.abs(points) - 30 - profile(np.angle(points)), 31)
        (circle,) = measure_circles(render_shot(part))
        return circle.diameter - 60

    bulge_increase_mm = measure_increase_mm(lambda angle: 0.15 * np.exp(-(angle**2) / 0.18))
    burr_increase_mm = measure_increase_mm(lambda angle: 0.6 * (np.abs(angle) < 0.15))
    assert bulge_increase_mm == pytest.approx(0.036, abs=0.008)
    assert burr_increase_mm == pytest.approx(0, abs=0.008)


def test_disc_with_a_flat_has_large_or_missing_roundness():
    part = Part(lambda points: np.maximum(np.abs(points) - 20, points.real - 19.3), 21)
    (circle,) = measure_circles(render_shot(part))
    assert not circle.roundness < 0.5


def test_disc_with_a_slit_or_notch_has_large_or_missing_roundness():
    slit = make_polygon([-0.5j, 30 - 0.5j, 30 + 0.5j, 0.5j])
    slit_ring = subtract_holes(make_disc(50), make_disc(25), slit)
    notched_disc = subtract_holes(make_disc(50), make_disc(1.6, 25))
    for signed_distance in (slit_ring, notched_disc):
        circles = measure_circles(render_shot(Part(signed_distance, 25)))
        assert not any(circle.roundness < 0.5 for circle in circles)


def test_touching_discs_are_detected_and_a_hexagon_is_not():
    hexagon = Part(make_polygon(12 * np.exp(1j * np.pi * np.arange(6) / 3)), 12, -40)
    touching_discs = (Part(make_disc(20), 10, 5), Part(make_disc(14), 7, 22))
    circles = measure_circles(render_shot(hexagon, *touching_discs))
    assert sorted(circle.diameter for circle in circles) == pytest.approx([14, 20], abs=0.01)


def test_circle_outside_the_image_or_valid_region_gets_a_status_and_no_value():
    image = render_backlit_parts(Part(make_disc(30), 15))
    (circle,) = measure_circles(Station().shot(cv2.resize(image[:, :560], None, fx=1.06, fy=1)))
    assert circle.status == "outside_image"
    assert math.isnan(circle.diameter)

    (circle,) = measure_circles(create_left_half_station().shot(image, Body(0)))
    assert circle.status == "outside_calibrated_area"


def test_every_round_part_beside_the_calibrated_area_is_reported_once():
    discs = [
        Part(make_disc(20), 10, -40),
        Part(make_disc(20), 10, 45),
        Part(make_disc(4), 2, 45 + 30j),
    ]
    hexagon = Part(make_polygon(12 * np.exp(1j * np.pi * np.arange(6) / 3)), 12, 45 - 30j)
    image = render_backlit_parts(*discs, hexagon)
    circles = measure_circles(create_left_half_station().shot(image, Body(0)))
    circles.sort(key=lambda circle: (circle.x > 512, circle.y))
    assert [circle.status for circle in circles] == ["ok", *["outside_calibrated_area"] * 2]
    expected_px = MEDIUM_CAMERA.project(np.array([[-40.0, 0], [45, 0], [45, 30]]))
    assert np.abs([[circle.x, circle.y] for circle in circles] - expected_px).max() < 1


def test_noise_and_blank_images_have_no_circles():
    noise = np.random.default_rng(0).integers(0, 255, (300, 400), np.uint8)
    for image in (noise, 0 * noise, render_backlit_parts()):
        assert measure_circles(Station().shot(image)) == []


def test_independent_errors_match_the_empirical_sigma_under_noise():
    disc = Part(make_disc(6), 3)
    fits = [measure_circles(render_shot(disc, seed=seed, noise=8))[0].fit for seed in range(8)]
    empirical_sigma = np.std([fit.shape.diameter for fit in fits], ddof=1)
    assert 0.2 < empirical_sigma / np.linalg.norm(fits[0].independent_errors[2]) < 1.5


def test_circle_is_measured_despite_blur_and_a_hot_pixel():
    image = render_backlit_parts(Part(make_disc(60), 30), blur_px=7).astype(np.uint16) * 4
    image[5, 5] = 65535
    (circle,) = measure_circles(create_station().shot(image, Body(0)))
    assert circle.diameter == pytest.approx(60, abs=0.05)


def test_sigma_covers_the_bias_of_a_thin_wall():
    ring = Part(subtract_holes(make_disc(60), make_disc(59)), 30)
    outer, _ = measure_circles(render_shot(ring, blur_px=1.5))
    assert 0.1 < outer.diameter - 60 < 2 * outer.sigma


def test_concentricity_sigma_includes_master_residuals_but_not_form_error():
    def measure_sigma_mm(lobe_amplitude_mm, residual_sigma_px):
        edge_bias = EdgeBias(0, residual_sigma_px=residual_sigma_px)
        station = Station(dataclasses.replace(build_exact_calibration(), edge_bias=edge_bias))
        ring = subtract_holes(make_disc(60), make_lobed_disc(15, lobe_amplitude_mm, 3))
        circles = measure_circles(station.shot(render_backlit_parts(Part(ring, 30)), Body(0)))
        return compute_measurement("concentricity", [circle.fit for circle in circles]).sigma

    assert measure_sigma_mm(0, 0) < 0.01
    assert measure_sigma_mm(0.1, 0) == pytest.approx(measure_sigma_mm(0, 0), rel=0.1)
    pixel_size_mm = build_exact_calibration().get_camera().pixel_size_mm
    assert measure_sigma_mm(0, 0.3) == pytest.approx(2 * 0.3 * pixel_size_mm, rel=0.15)


def test_dust_of_a_stated_size_does_not_count_as_roundness():
    part = Part(add_solids(make_disc(30), make_disc(0.8, 15.1)), 16)
    shot = render_shot(part)
    assert measure_circles(shot)[0].roundness > 0.1
    assert measure_circles(shot, dust_size=1.0)[0].roundness < 0.03
