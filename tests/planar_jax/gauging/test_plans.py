"""Teaching a plan, aligning a part with it, and its verdicts."""

import math

import numpy as np
import pytest

from benchmarks.planar import scenes
from metrology_core.measurement.verdicts import compute_verdict, get_worst_verdict
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.measurements import compute_measurement
from planar_jax.geometry.shapes import Pose
from planar_jax.simulation.silhouettes import Part, make_bracket, make_disc, subtract_holes
from planar_jax.web.snapping import snap_click
from tests.planar_jax.gauging.fixtures import (
    get_bracket_plan,
    pick_shape,
    render_shot,
)
from tests.planar_jax.rigs import MEDIUM_CAMERA


def gauge_parts(*parts):
    return get_bracket_plan().gauge(render_shot(*parts, height_mm=2))


@pytest.mark.parametrize("seed", range(8))
def test_plan_measures_a_thick_part_in_any_pose(seed):
    rng = np.random.default_rng(seed)
    position_mm = complex(*rng.uniform(-1, 1, 2) * [30, 12])
    rotation_deg = rng.uniform(0, 360)
    result = gauge_parts(make_bracket(position_mm, rotation_deg, 2), Part(make_disc(5), 3, 72))
    assert result.verdict == "pass"
    *readings, _ = result.readings.values()
    for reading, (*_, expected) in zip(readings, scenes.BRACKET_CHARACTERISTICS, strict=True):
        assert abs(reading.value - expected) < min(0.04, 3 * reading.sigma + 0.01)


def test_edge_points_an_arc_and_an_eccentric_bore_are_measured():
    signed_distance = subtract_holes(
        lambda points: np.maximum(np.abs(points) - 25, points.real - 15), make_disc(10, 0.3j)
    )
    teacher = Teacher(render_shot(Part(signed_distance, 25)))
    arc = pick_shape(teacher, "circle", -25)
    bore = pick_shape(teacher, "circle", 0)
    ends = [pick_shape(teacher, "position", point) for point in (15 + 1j, -24.98 + 1j)]
    assert 200 < arc.shape.span_deg < 254
    assert compute_measurement("radius", [arc]).value == pytest.approx(25, abs=0.01)
    assert compute_measurement("concentricity", [arc, bore]).value == pytest.approx(0.6, abs=0.02)
    assert compute_measurement("distance", ends).value == pytest.approx(39.98, abs=0.03)


@pytest.mark.parametrize("rotation_deg", [31, 100, 188, 290])
def test_one_small_hole_determines_the_rotation_of_a_round_part(rotation_deg):
    flange = subtract_holes(make_disc(70), make_disc(20), make_disc(3, 27))
    plan = Teacher(render_shot(Part(flange, 35))).first_plan(0.2)
    result = plan.gauge(render_shot(Part(flange, 35, 10 - 4j, rotation_deg)))
    assert result.verdict == "pass"
    assert len(plan.characteristics) == 5
    assert np.angle(result.pose.rotation, deg=True) % 360 == pytest.approx(rotation_deg, abs=0.5)


@pytest.mark.parametrize("rotation_deg", [50, 130, 250])
def test_alignment_distinguishes_holes_of_slightly_different_diameter(rotation_deg):
    holes = (
        make_disc(8.5 if index == 0 else 8.0, 24 * np.exp(1j * np.pi * index / 3))
        for index in range(6)
    )
    flange = subtract_holes(make_disc(70), *holes)
    plan = Teacher(render_shot(Part(flange, 35))).first_plan(0.1)
    assert plan.gauge(render_shot(Part(flange, 35, 4j, rotation_deg))).verdict == "pass"


def test_missing_defective_or_ambiguous_part_never_passes():
    def get_outcome(*parts):
        result = gauge_parts(*parts)
        return result.verdict, result.readings["diameter_1"].status

    assert get_outcome() == ("cannot tell", "part_not_found")
    assert get_outcome(Part(make_disc(50), 25)) == ("cannot tell", "part_not_found")
    assert get_outcome(make_bracket(5, 40, 2, bore_mm=-1)) == ("fail", "edge_missing")
    assert get_outcome(make_bracket(5, 40, 2, bore_mm=14.5)) == ("fail", "ok")
    assert get_outcome(make_bracket(5, 40, 2, bore_mm=12.5)) == ("fail", "ok")
    assert get_outcome(make_bracket(5, 40, 2, bore_mm=14.3)) == ("cannot tell", "ok")
    two_parts = (make_bracket(-25, 90, 2), make_bracket(30, 80, 2))
    assert get_outcome(*two_parts) == ("cannot tell", "several_parts")
    assert gauge_parts(make_bracket(75, 0, 2)).verdict == "cannot tell"


def test_verdict_requires_two_sigmas_of_clearance():
    values = (0.7, 0.9, 1.1, 1.25, 1.9, 2.3, math.nan)
    expected = ["fail", "cannot tell", "cannot tell", "pass", "cannot tell", "fail", "cannot tell"]
    assert [compute_verdict(value, 0.1, 1, 2) for value in values] == expected
    assert compute_verdict(5, 1) == ""
    assert get_worst_verdict(["", ""]) == ""
    assert get_worst_verdict(["pass", "cannot tell"]) == "cannot tell"


def test_characteristic_added_on_another_photo_uses_plan_coordinates():
    plan = get_bracket_plan()
    teacher = Teacher(render_shot(make_bracket(10, 90, 2), height_mm=2))
    requests = [("radius", [pick_shape(teacher, "circle", 10 - 15j)])]
    extended_plan = teacher.add_characteristics(plan, requests, plan.gauge(teacher.shot).pose)
    assert extended_plan.characteristics["radius_1"].shape_names == ("circle_1",)
    result = extended_plan.gauge(render_shot(make_bracket(height_mm=2), height_mm=2))
    assert result.verdict == "pass"
    assert result.pose == pytest.approx(Pose(), abs=0.1)


def test_zero_snap_radius_disables_snapping():
    teacher = Teacher(render_shot(make_bracket()))
    pixel_near_edge = complex(*MEDIUM_CAMERA.project(np.array([[0, 18.2]]))[0])
    assert snap_click(teacher, "position", pixel_near_edge, 1).is_snapped
    assert not snap_click(teacher, "position", pixel_near_edge, 0).is_snapped
