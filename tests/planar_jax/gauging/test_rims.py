"""Front-lit round parts with a raised rim and a shadow."""

import dataclasses

import cv2
import numpy as np
import pytest

from planar_jax.gauging.circles import measure_circles
from planar_jax.gauging.extraction.fitting import fit_shapes
from planar_jax.gauging.optics import Station
from planar_jax.gauging.rims import move_to_outlines
from planar_jax.gauging.teaching import Teacher
from planar_jax.geometry.shapes import Circle

RADIUS_PX = 90


def render_coin(face, rim, paper, shadow_offset_px, bore_radius_px=0):
    """Returns a photo of a coin with relief; the first three arguments are brightness levels."""
    rng = np.random.default_rng(0)
    y, x = np.indices((360, 360))
    points = x + 1j * y - (180.3 + 180.1j)

    def compute_coverage(radius_px, centre=0):
        return (0.5 + radius_px - np.abs(points - centre)).clip(0, 1)

    shadow = compute_coverage(RADIUS_PX, shadow_offset_px * np.exp(0.7j))
    image = paper * (1 - 0.6 * (shadow_offset_px > 0) * cv2.GaussianBlur(shadow, (0, 0), 1.5))
    relief = cv2.GaussianBlur(rng.standard_normal(image.shape), (0, 0), 3)
    for radius_px, level in (
        (RADIUS_PX, rim * (1 + 0.2 * np.cos(2 * np.angle(points)))),
        (0.926 * RADIUS_PX, face * (1 + 0.25 * relief / relief.std())),
        (bore_radius_px - 0.5 * (not bore_radius_px), paper),
    ):
        image += (level - image) * compute_coverage(radius_px)
    image = 255 * cv2.GaussianBlur(image, (0, 0), 0.8) + rng.normal(0, 1.5, image.shape)
    return image.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("shadow_offset_px", "tolerance_px"), [(0, 1), (10, 1.5), (0.1, 6)])
@pytest.mark.parametrize(
    "levels", [(0.25, 0.6, 0.85), (0.3, 0.75, 0.6), (0.5, 0.2, 0.85), (0.5, 0.8, 0.2)]
)
def test_coin_is_measured_once_at_its_outer_edge(levels, shadow_offset_px, tolerance_px):
    (circle,) = measure_circles(Station().shot(render_coin(*levels, shadow_offset_px)))
    assert circle.diameter == pytest.approx(2 * RADIUS_PX, abs=min(tolerance_px, 3 * circle.sigma))


def test_nominal_circle_that_snaps_to_the_rim_is_moved_to_the_outline():
    shot = Station().shot(render_coin(0.25, 0.7, 0.85, 0))
    fits = fit_shapes(shot, [Circle(180 + 180j, 2 * RADIUS_PX, True)], 12)
    assert fits[0].shape.diameter < 1.9 * RADIUS_PX
    assert move_to_outlines(shot, fits)[0].shape.diameter == pytest.approx(2 * RADIUS_PX, abs=1)


@pytest.mark.parametrize("shadow_offset_px", [0, 10])
@pytest.mark.parametrize("levels", [(0.25, 0.6, 0.85), (0.3, 0.75, 0.6), (0.5, 0.2, 0.85)])
def test_teaching_proposes_the_outer_diameter_and_no_radius_of_the_rim(levels, shadow_offset_px):
    plan = Teacher(Station().shot(render_coin(*levels, shadow_offset_px))).first_plan(2)
    nominals = {name: feature.nominal for name, feature in plan.characteristics.items()}
    assert nominals == pytest.approx({"diameter_1": 2 * RADIUS_PX}, abs=1)


@pytest.mark.parametrize("face", [0.5, 0.6])
def test_bright_face_within_a_dark_rim_is_not_taught_as_a_part_on_a_mat(face):
    plan = Teacher(Station().shot(render_coin(face, 0.2, 0.85, 0))).first_plan(2)
    assert plan.body.is_dark
    assert plan.profile.polygons.diameters.max() == pytest.approx(2 * RADIUS_PX, abs=2)


def test_front_lit_part_passes_only_if_markings_are_ignored_and_still_fails_for_a_nick():
    image = render_coin(0.25, 0.6, 0.85, 0)
    shot = Station().shot(image)
    plan = Teacher(shot).first_plan(4)
    assert plan.gauge(shot).summary == "cannot tell, profile (reflection)"
    plan = dataclasses.replace(
        plan, profile=dataclasses.replace(plan.profile, ignore_markings=True)
    )
    assert plan.gauge(shot).verdict == "pass"
    nicked = cv2.circle(image, (180 + RADIUS_PX, 180), 12, 217, cv2.FILLED)
    assert plan.gauge(Station().shot(nicked)).summary == "fail, profile (missing material)"


def test_wide_bore_of_a_front_lit_washer_is_kept():
    circles = measure_circles(Station().shot(render_coin(0.25, 0.6, 0.85, 10, bore_radius_px=60)))
    diameters_px = sorted(circle.diameter for circle in circles)
    assert diameters_px == pytest.approx([120, 2 * RADIUS_PX], abs=2.5)


@pytest.mark.parametrize("amount", [0.8, 2])
def test_ringing_from_sharpening_is_not_taken_for_the_outline(amount):
    image = render_coin(0.4, 0.4, 0.75, 0).astype(float)
    image += amount * (image - cv2.GaussianBlur(image, (0, 0), 1.2))
    (circle,) = measure_circles(Station().shot(image.clip(0, 255).astype(np.uint8)))
    assert circle.diameter == pytest.approx(2 * RADIUS_PX, abs=0.5)
