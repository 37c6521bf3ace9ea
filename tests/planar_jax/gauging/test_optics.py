"""Subpixel edges, and their conversion to part coordinates."""

import dataclasses
import math

import cv2
import numpy as np
import pytest
import scipy.special

from benchmarks.planar import scenes
from metrology_core.errors import InputError
from planar_jax.edges import find_edges, normalise_brightness
from planar_jax.gauging.circles import measure_circles
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.polarity import resolve_polarity
from planar_jax.geometry.complex_points import convert_to_complex, dot
from planar_jax.simulation.silhouettes import Part, make_disc, make_polygon, subtract_holes
from tests.planar_jax.gauging.fixtures import create_station
from tests.planar_jax.rigs import build_exact_calibration, render_backlit_parts


@pytest.mark.parametrize("seed", range(6))
def test_edge_position_and_blur_are_recovered_at_any_angle_and_phase(seed):
    rng = np.random.default_rng(seed)
    normal = np.exp(1j * np.pi * (rng.random() * 2 if seed else 0))
    blur_px = rng.uniform(0.7, 2.5)
    centre = 40 + 40j + rng.random()
    y, x = np.indices((80, 80))
    ramp = scipy.special.ndtr(dot(x + 1j * y - centre, normal) / blur_px)
    image = normalise_brightness((300 + 3000 * ramp).astype(np.uint16))
    calipers = centre + 1j * normal * np.arange(-10, 10) + normal * rng.uniform(-3, 3, 20)
    edges = find_edges(image, calipers, np.full(20, normal), 5, blur_px)
    assert np.abs(dot(edges.pixels - centre, normal)).max() < 0.03
    assert np.median(edges.blur_px) == pytest.approx(blur_px, rel=0.1)
    assert not find_edges(image, calipers, np.full(20, -normal), 5).contrast.any()


@pytest.mark.parametrize("edges", ["dark", "bright", "top"])
def test_project_edges_inverts_unproject_edges(edges):
    optics = create_station().shot(render_backlit_parts(), Body(5, edges)).optics
    rng = np.random.default_rng(0)
    pixels = convert_to_complex(optics.camera.sample_pixels(200, rng))
    directions = np.exp(7j * rng.random(200))
    points, normals = optics.unproject_edges(pixels, directions)
    on_top = points != optics.unproject_to_faces(pixels)[0]
    assert np.abs(optics.project_points(points, on_top) - pixels).max() < 1e-3
    # This only positions a caliper; the edge that it detects is unprojected exactly.
    reprojected, gradients = optics.project_edges(points, normals)
    assert np.abs(reprojected - pixels).max() < 0.05
    assert np.abs(np.sign(gradients) - directions).max() < 0.01


def test_height_correction_uses_top_and_bottom_edges_of_a_silhouette():
    image = render_backlit_parts(*scenes.make_washers(2))

    def measure_errors_mm(body):
        diameters = [
            circle.diameter for circle in measure_circles(create_station().shot(image, body))
        ]
        return np.abs(np.subtract.outer(diameters, scenes.WASHER_DIAMETERS_MM)).min(axis=1)

    errors_mm = measure_errors_mm(Body(2))
    assert len(errors_mm) == 18
    assert errors_mm.max() < 0.02
    assert measure_errors_mm(Body(2, "top")).max() > 0.3
    assert measure_errors_mm(Body(0)).max() > 0.3


def test_perspective_lens_requires_a_stated_thickness():
    image = render_backlit_parts(Part(make_disc(60), 30, height_mm=5))
    with pytest.raises(InputError, match=r"height_mm.*not stated.*0\.3\d% for each mm"):
        create_station().shot(image)
    (circle,) = measure_circles(create_station().shot(image, Body(5)))
    assert circle.diameter == pytest.approx(60, abs=0.02)
    telecentric = dataclasses.replace(build_exact_calibration(), reference_board=None)
    for station in (Station(telecentric), Station()):
        assert station.shot(image).status == "ok"


def render_on_mat(part, level_ratio=1.0):
    """Returns a photo of a bright `part` on a dark mat, which lies on a bright table."""
    mat = make_polygon([-5 - 25j, 55 - 25j, 55 + 25j, -5 + 25j])
    table = render_backlit_parts(Part(mat, 65))
    return np.maximum(
        table, level_ratio * (225 - render_backlit_parts(part, seed=1).clip(0, 225)) * (table < 30)
    ).astype(np.uint8)


def test_bright_washer_on_a_small_dark_mat_gets_the_right_polarity():
    washer = Part(subtract_holes(make_disc(24), make_disc(10)), 12, 25, height_mm=2)
    circles = measure_circles(create_station().shot(render_on_mat(washer), Body(2)))
    assert [circle.diameter for circle in circles] == pytest.approx([24, 10], abs=0.03)


def test_plain_bright_disc_on_a_mat_is_recognised_by_its_brightness():
    image = render_on_mat(Part(make_disc(24), 12, 25, height_mm=2), level_ratio=0.7)
    (circle,) = measure_circles(create_station().shot(image, Body(2)))
    assert circle.diameter == pytest.approx(24, abs=0.03)


def test_dark_parts_keep_their_polarity_even_if_nested():
    ring = Part(subtract_holes(make_disc(70), make_disc(40)), 35)
    washer = Part(subtract_holes(make_disc(24), make_disc(10)), 12)
    speck = Part(make_disc(1.5), 1)
    for parts in ([ring], [ring, washer], [ring, speck], scenes.make_washers(2), []):
        shot = create_station().shot(render_backlit_parts(*parts), Body(2))
        assert resolve_polarity(shot).optics.body.edges == ""


def test_dark_background_requires_an_explicit_edge_polarity():
    image = 255 - render_backlit_parts(scenes.make_washers(2)[1])
    station = create_station()
    with pytest.raises(InputError, match="border is dark"):
        station.shot(image, Body(2))
    with_bright_border = np.pad(image[60:-60, 60:-60], 60, constant_values=200)
    with pytest.raises(InputError, match="most of the image is dark"):
        station.shot(with_bright_border, Body(2))
    diameters = [
        circle.diameter for circle in measure_circles(station.shot(image, Body(2, "bright")))
    ]
    assert diameters == pytest.approx(scenes.WASHER_DIAMETERS_MM, abs=0.02)


def test_sigma_covers_the_wall_ambiguity_of_a_front_lit_part():
    image = render_backlit_parts(Part(make_disc(24), 12, height_mm=3))
    texture = cv2.GaussianBlur(np.random.default_rng(0).uniform(-150, 250, image.shape), (0, 0), 2)
    front_lit = np.maximum(image, texture.clip(0, 255) * (image < 60)).astype(np.uint8)
    (specified,) = measure_circles(create_station().shot(front_lit, Body(3, "dark")))
    (inferred,) = measure_circles(create_station().shot(front_lit, Body(3)))
    assert 0.1 < inferred.diameter - specified.diameter < 2 * inferred.sigma
    # On this textured face, a rim may shift each of the two edges by half a pixel.
    rim_sigma_mm = 2 * 0.5 * create_station().calibration.get_camera().pixel_size_mm
    assert specified.sigma < math.hypot(0.1, rim_sigma_mm)
    assert specified.sigma < inferred.sigma
