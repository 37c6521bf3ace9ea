"""The comparison of all contours with the profile, and trays of parts."""

import dataclasses

import cv2
import numpy as np
import pytest

from benchmarks.planar import defect_sweep
from planar_jax.gauging.optics import Body
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.callouts import Modifiers
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.geometry.shapes import Circle, Line
from planar_jax.inspection.batch import PhotoBatch, gauge_batch
from planar_jax.simulation.silhouettes import (
    BRACKET_CORNERS_MM,
    Part,
    add_solids,
    make_box,
    make_bracket,
    make_disc,
    subtract_holes,
)
from tests.helpers import save_image
from tests.planar_jax.gauging.fixtures import create_station, render_shot
from tests.planar_jax.rigs import MEDIUM_CAMERA, read_csv_rows, render_backlit_parts

UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(200) / 200)
CONTOURS = [7 * UNIT_CIRCLE - 15, np.array(BRACKET_CORNERS_MM), 4 * UNIT_CIRCLE + 15 - 5j]
SHAPES = {
    "bore": Circle(-15, 14, dark_inside=False),
    "top": Line(-20 - 18j, 20 - 18j),
    "bottom": Line(10 + 18j, -20 + 18j),
}
PLAN = Plan("mm", Body(2), Profile(CONTOURS, 0.3), SHAPES)
BRACKET = make_bracket(5 - 3j, 130, 2)


def add_material(part, solid):
    return dataclasses.replace(part, signed_distance=add_solids(part.signed_distance, solid))


def gauge_part(part, plan=PLAN, **options):
    return plan.gauge(render_shot(part, height_mm=2, **options))


def replace_profile(**changes):
    return dataclasses.replace(PLAN, profile=dataclasses.replace(PLAN.profile, **changes))


@pytest.mark.parametrize("options", [{}, {"blur_px": 2.5}, {"noise": 8}])
def test_good_part_passes_with_a_small_deviation(options):
    result = gauge_part(BRACKET, **options)
    assert result.verdict == "pass"
    assert result.profile.value < 0.15


@pytest.mark.parametrize(
    ("part", "defect", "size_mm", "position_mm"),
    [
        (BRACKET.cut_out(make_box(2 + 1.2j, -18j)), "missing_material", 0.6, -17.4j),
        (add_material(BRACKET, make_box(2 + 2j, -15 + 7j)), "excess_material", 1.0, -15 + 6j),
        (BRACKET.cut_out(make_disc(5, 2 + 8j)), "extra_contour", 5.0, 2 + 8j),
        (add_material(BRACKET, make_disc(9, 15 - 5j)), "missing_contour", 8.0, 15 - 5j),
        (add_material(BRACKET, make_disc(2, -15)), "extra_contour", 2.0, -15),
    ],
    ids=["nick", "tab", "extra hole", "missing hole", "slug"],
)
def test_defect_fails_with_its_size_and_position(part, defect, size_mm, position_mm):
    result = gauge_part(part)
    assert (result.verdict, result.profile.defect) == ("fail", defect)
    assert result.profile.value == pytest.approx(size_mm, abs=0.05, rel=0.08)
    assert abs(result.profile.position - position_mm) < 1.1
    assert result.profile.sigma < 0.04


@pytest.mark.parametrize("modify", [Part.cut_out, add_material], ids=["crack", "sliver"])
def test_feature_narrower_than_a_pixel_fails(modify):
    part = modify(make_bracket(5, 130), make_box(0.13 + 8j, -18j))
    result = dataclasses.replace(PLAN, body=Body(0)).gauge(render_shot(part))
    assert result.verdict == "fail"
    assert result.profile.value == pytest.approx(4, abs=0.4)


def test_missing_pin_narrower_than_the_tolerance_zone_fails():
    outline = np.insert(CONTOURS[1], 1, [-0.25 - 18j, -0.25 - 21j, 0.25 - 21j, 0.25 - 18j])
    plan = replace_profile(contours=[outline, CONTOURS[0], CONTOURS[2]], margins=())
    assert gauge_part(add_material(BRACKET, make_box(0.5 + 6j, -18j)), plan).verdict == "pass"
    result = gauge_part(BRACKET, plan)
    assert result.verdict == "fail"
    assert result.profile.value == pytest.approx(3, abs=0.25)


def test_hole_too_small_for_the_camera_cannot_be_told():
    plan = replace_profile(contours=[*CONTOURS, 0.05 * UNIT_CIRCLE + 8j], margins=())
    result = gauge_part(BRACKET, plan)
    assert (result.verdict, result.profile.status) == ("cannot tell", "hidden_edge")


def test_wide_tolerance_loosens_only_its_own_edges():
    characteristics = {
        "bore": Characteristic("diameter", ("bore",), 14, 2),
        "width": Characteristic("width", ("top", "bottom"), 36, 1.5),
    }
    plan = dataclasses.replace(PLAN, characteristics=characteristics)
    loose_part = make_bracket(5, 40, 2, bore_mm=15.5).cut_out(make_box(70 + 2j, -18j))
    assert gauge_part(loose_part).verdict == "fail"
    assert gauge_part(loose_part, plan).verdict == "pass"
    result = gauge_part(loose_part.cut_out(make_box(1.2 + 2j, -30)), plan)
    assert (result.verdict, result.profile.limit) == ("fail", 0.3)


def test_dust_is_ignored_only_up_to_its_stated_size():
    plan = replace_profile(dust_size=1.0)
    speck = add_material(BRACKET, make_disc(0.9, -18.3j))
    assert gauge_part(speck).verdict == "fail"
    assert gauge_part(speck, plan).verdict == "pass"
    assert gauge_part(add_material(BRACKET, make_box(3 + 1.4j, -18j)), plan).verdict == "fail"
    assert gauge_part(BRACKET.cut_out(make_disc(0.9, -17.7j)), plan).verdict == "fail"


def test_dust_does_not_excuse_a_hole_in_a_dark_part():
    result = gauge_part(BRACKET.cut_out(make_disc(1.6, 8j)), replace_profile(dust_size=2.5))
    assert (result.verdict, result.profile.defect) == ("fail", "extra_contour")


def gauge_translucent(parts, contrast):
    """Returns the results if the difference of `parts` from the bracket has `contrast`."""
    images = render_backlit_parts(*parts), render_backlit_parts(BRACKET, seed=1)
    image = cv2.addWeighted(images[0], contrast, images[1], 1 - contrast, 0)
    return PLAN.gauge_parts(create_station().shot(image, PLAN.body))


@pytest.mark.parametrize("modify", [Part.cut_out, add_material], ids=["thin spot", "flash"])
def test_translucent_defect_does_not_pass(modify):
    (result,) = gauge_translucent([modify(BRACKET, make_box(5 + 3j, -18j))], 0.4)
    assert result.verdict in ("fail", "cannot tell")
    assert abs(result.profile.position + 18j) < 3


def test_translucent_defect_in_a_tray_affects_only_its_own_part():
    parts = [make_bracket(position_mm, 0, 2) for position_mm in (-37 - 23j, 37 - 23j, 23j)]
    flawed_parts = [*parts[:2], add_material(parts[2], make_box(5 + 3j, -18j))]
    images = render_backlit_parts(*flawed_parts), render_backlit_parts(*parts, seed=1)
    image = cv2.addWeighted(images[0], 0.3, images[1], 0.7, 0)
    results = PLAN.gauge_parts(create_station().shot(image, PLAN.body))
    assert [result.verdict for result in results] == ["pass", "pass", "cannot tell"]


def test_translucent_object_is_reported():
    results = gauge_translucent([BRACKET, Part(make_disc(15), 8, 55 + 20j)], 0.2)
    assert [result.summary for result in results] == ["pass", "cannot tell, unknown object"]


def test_crack_that_a_wall_hides_does_not_pass():
    part = make_bracket(0, 45, 2).cut_out(make_box(0.4 + 10j, -18j))
    assert gauge_part(part).summary == "cannot tell, profile (hidden edge)"


def test_position_may_use_its_size_tolerance_and_bonus():
    modifiers = Modifiers((("top",),), mmc=13.6)
    characteristics = {
        "size": Characteristic("diameter", ("bore",), 14, 0.4),
        "position": Characteristic("position", ("bore",), None, 0.4, modifiers=modifiers),
    }
    plan = dataclasses.replace(PLAN, characteristics=characteristics)
    filled = add_material(BRACKET, make_disc(15, -15))
    # A bore of 14.3 has a bonus of 0.7, and so may move by 0.55.
    assert gauge_part(filled.cut_out(make_disc(14.3, -15 + 0.4j)), plan).verdict == "pass"
    result = gauge_part(filled.cut_out(make_disc(13.7, -15 + 0.4j)), plan)
    assert result.summary == "fail, position"


def test_markings_are_ignored_only_on_request():
    marked = BRACKET.cut_out(make_box(6 + 1j, 8j))
    assert gauge_part(marked).verdict == "fail"
    assert gauge_part(marked, replace_profile(ignore_markings=True)).verdict == "pass"


def test_plan_without_any_tolerance_can_fail_but_not_pass():
    plan = replace_profile(tolerance=None)
    assert gauge_part(BRACKET, plan).verdict == ""
    assert gauge_part(BRACKET.cut_out(make_disc(12, 30 - 18j)), plan).verdict == "fail"


@pytest.mark.parametrize("edges", ["dark", "bright", "top"])
def test_part_passes_under_uneven_light_inside_a_frame(edges):
    image = render_backlit_parts(make_bracket(5, 20)).astype("f")
    image = cv2.rectangle(image, (0, 0), image.shape[::-1], 8, 60)
    image = (image if edges == "dark" else 230 - image) * np.linspace(0.4, 1, image.shape[1])
    plan = dataclasses.replace(PLAN, body=Body(0, edges))
    results = plan.gauge_parts(create_station().shot(image.astype(np.uint8), plan.body))
    assert [result.verdict for result in results] == ["pass"]


@pytest.mark.parametrize("rotation_deg", [17, 200])
def test_one_small_notch_determines_the_rotation_of_a_symmetric_part(rotation_deg):
    holes = (make_disc(5, 22 * np.exp(2j * np.pi * index / 12)) for index in range(12))
    flange = Part(subtract_holes(make_disc(60), *holes, make_disc(1.6, 30)), 30)
    plan = Teacher(render_shot(flange)).first_plan(0.3)
    turned = dataclasses.replace(flange, position_mm=6j, rotation_deg=rotation_deg)
    result = plan.gauge(render_shot(turned))
    assert (result.verdict, result.is_turned_over) == ("pass", False)


@pytest.mark.parametrize("centre_mm", [5 + 18.5j, 5 - 18.5j])
def test_notch_along_the_parallax_is_taught_with_its_depth(centre_mm):
    part = make_bracket(height_mm=2).cut_out(make_disc(3, centre_mm))
    shot = render_shot(part, height_mm=2)
    assert Teacher(shot).first_plan(0.3).gauge(shot).verdict == "pass"


def test_tray_reports_each_part_and_object_in_reading_order(tmp_path):
    parts = [
        make_bracket(-37 - 23j, 4, 2),
        make_bracket(37 - 24j, -5, 2, bore_mm=14.1).turn_over(),
        make_bracket(-37 + 23j, 177, 2).cut_out(make_box(2 + 1.2j, 18j)),
        Part(make_disc(20), 10, 37 + 23j),
    ]
    photo = save_image(tmp_path / "tray.png", render_backlit_parts(*parts))
    bore = Characteristic("diameter", ("bore",), 14, 0.3)

    def gauge_tray(either_side):
        plan = dataclasses.replace(PLAN, characteristics={"bore": bore}, either_side=either_side)
        gauge_batch(PhotoBatch(create_station(), [photo], tmp_path / "out.csv"), plan)
        rows = read_csv_rows(tmp_path / "out.csv")
        return {(int(row["part_number"]), row["feature"]): row for row in rows}

    rows = gauge_tray(either_side=False)
    profile_rows = [rows[number, "profile"] for number in (1, 2, 3, 4)]
    assert [(row["status"], row["part_verdict"], row["side"]) for row in profile_rows] == [
        ("ok", "pass", "face_up"),
        ("turned_over", "cannot tell", "turned_over"),
        ("ok", "fail", "face_up"),
        ("unknown_object", "cannot tell", ""),
    ]
    for row, part in zip(profile_rows, parts, strict=True):
        expected = MEDIUM_CAMERA.project(convert_to_xy(np.array([part.position_mm])))[0]
        pixel = [float(row["part_x"]), float(row["part_y"])]
        assert pixel == pytest.approx(expected, abs=10)  # the centroid is 1 mm off the origin
    assert float(rows[3, "profile"]["deviation_y_mm"]) == pytest.approx(17.4, abs=0.1)

    turned_row = gauge_tray(either_side=True)[2, "bore"]
    assert (turned_row["part_verdict"], turned_row["side"]) == ("pass", "turned_over")
    assert float(turned_row["value_mm"]) == pytest.approx(14.1, abs=0.02)


def test_parts_that_touch_or_leave_the_photo_are_reported_and_never_pass():
    def get_outcomes(*parts):
        results = PLAN.gauge_parts(render_shot(*parts, height_mm=2))
        return [(result.verdict, result.readings["profile"].status) for result in results]

    touching = make_bracket(-17.9j, 0, 2), make_bracket(20 + 18j, 0, 2)
    assert get_outcomes(*touching) == [("cannot tell", "parts_touch")] * 2
    assert get_outcomes(make_bracket(0, 0, 2), make_bracket(110, 0, 2)) == [
        ("pass", "ok"),
        ("cannot tell", "outside_image"),
    ]


def fill_corner(image):
    return cv2.rectangle(image, (0, 0), (120, 90), 8, cv2.FILLED)


def cut_corner(image):
    return cv2.fillConvexPoly(image, np.array([[0, 0], [120, 0], [0, 90]]), 8)


def fill_corner_of_frame(image):
    return cv2.rectangle(fill_corner(image), (0, 0), image.shape[::-1], 8, 60)


def draw_long_object(image):
    return cv2.rectangle(image, (60, 0), (image.shape[1] - 60, 40), 8, cv2.FILLED)


def draw_rail(image):
    return cv2.rectangle(image, (0, 20), (image.shape[1], 50), 8, cv2.FILLED)


def draw_round_frame(image):
    height, width = image.shape
    return cv2.circle(image, (width // 2, height // 2), width // 2 + 140, 8, 400)


def draw_tangent_round_frame(image):
    height, width = image.shape
    return cv2.circle(image, (width // 2, height // 2), height // 2 + 200, 8, 400)


@pytest.mark.parametrize(
    ("draw", "object_count"),
    [
        (fill_corner, 1),
        (cut_corner, 1),
        (fill_corner_of_frame, 1),
        (draw_long_object, 1),
        (draw_rail, 0),
        (draw_round_frame, 0),
        (draw_tangent_round_frame, 0),
    ],
)
def test_object_at_the_border_is_reported_but_surroundings_are_not(draw, object_count):
    shot = create_station().shot(draw(render_backlit_parts(BRACKET).copy()), Body(2, "dark"))
    verdicts = [result.verdict for result in PLAN.gauge_parts(shot)]
    assert verdicts == ["pass"] + ["cannot tell"] * object_count


@pytest.mark.slow
def test_random_defects_never_pass_and_good_parts_do():
    station = defect_sweep.create_station()
    for is_taught in (False, True):
        results = defect_sweep.run_sweep(station, 9, int(is_taught), is_taught)
        assert [result.verdict == "pass" for _, result in results] == [False, True] * 9
