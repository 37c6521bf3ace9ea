"""Datums and callouts on exact edge points, against values worked by hand.

The nominal part is a dark 60 x 36 plate with its corner at the origin, and y down. Its bore has a
keyway towards +x.
"""

import dataclasses
import math

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.gauging.extraction.fitting import FittedEdge, ShapeFit
from planar_jax.gauging.tolerancing.schema import CharacteristicSchema, serialise_characteristic
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.shapes import Circle, Curve, Line, Pose

SHAPES = {
    "top": Line(0, 60),
    "right": Line(60, 60 + 24j),
    "chamfer": Line(60 + 24j, 48 + 36j),
    "bottom": Line(48 + 36j, 36j),
    "left": Line(36j, 0),
    "bore": Circle(15 + 18j, 14, dark_inside=False),
    "hole": Circle(45 + 18j, 8, dark_inside=False),
    "pin": Circle(30 + 8j, 6, dark_inside=True),
    "key_1": Line(27 + 16j, 23 + 16j),
    "key_2": Line(23 + 20j, 27 + 20j),
    "wave": Curve(np.linspace(0, 20, 400) + 30j + 2j * np.sin(np.linspace(0, 6, 400))),
}
KEYWAY = ["key_1", "key_2"]
TRUE_POSE = Pose(np.exp(2.1j), 70 - 30j)
# Alignment is only approximate, and no result may depend on it.
ALIGNED_POSE = Pose(np.exp(2.104j), 70.2 - 30.1j)


def get_points(name):
    shape = SHAPES[name]
    if isinstance(shape, Line):
        return np.linspace(shape.start, shape.end, 241)
    if isinstance(shape, Circle):
        return shape.position + shape.diameter / 2 * np.exp(2j * np.pi * np.arange(720) / 720)
    return shape.sample_points(200)


def make_circle(centre, diameter):
    return centre + diameter / 2 * np.exp(2j * np.pi * np.arange(720) / 720)


def build_fit(name, points, scale_sigma, is_dark):
    nominal = SHAPES[name]
    errors = scale_sigma * dot(points, nominal.compute_normals(points))[:, None]
    points = TRUE_POSE(points)
    shape = nominal.apply_pose(TRUE_POSE)
    if isinstance(shape, Line):
        shape = Line(*points[[0, -1]][:: 1 if is_dark else -1])
        points = points[:: 1 if is_dark else -1]
    edge = FittedEdge(points, errors, 0.0, True)
    parameter_count = 2 if isinstance(shape, Line) else 3
    return ShapeFit(shape, "ok", independent_errors=np.zeros((parameter_count, 5)), edge=edge)


def define(measure, of, shapes=SHAPES, **keys):
    table = {"measure": measure, "of": of, "tolerance": 0.1, **keys}
    if "diameter" in measure:
        table["nominal"] = 14
    characteristic = CharacteristicSchema.model_validate(table).build_characteristic()
    characteristic.check_definition("feature", shapes)
    return characteristic


def evaluate(characteristic, shapes=SHAPES, scale_sigma=0.0, is_dark=True, **actual_points):
    fits = {
        name: build_fit(name, actual_points.get(name, get_points(name)), scale_sigma, is_dark)
        for name in SHAPES
    }
    return characteristic.evaluate(fits, shapes, ALIGNED_POSE, is_dark)


def assert_value(characteristic, expected, **options):
    assert evaluate(characteristic, **options).value == pytest.approx(expected, abs=2e-4)


def test_position_is_twice_the_distance_from_true_position():
    position = define("position", "bore", datums=["top", "left"])
    assert_value(position, 0)
    assert_value(position, 2 * math.hypot(0.03, 0.04), bore=make_circle(15.03 + 18.04j, 14.3))
    assert evaluate(position, bore=make_circle(15.04 + 18j, 14)).verdict == "pass"
    assert evaluate(position, bore=make_circle(15.06 + 18j, 14)).verdict == "fail"


def test_a_datum_contacts_the_high_points_and_ignores_a_dent():
    position = define("position", "bore", datums=["top", "left"])
    top = get_points("top")
    assert_value(position, 2 * 0.05, top=top - 0.05j * (abs(top - 30) < 1))
    assert_value(position, 0, top=top + 0.05j * (abs(top - 30) < 1))


def test_a_ramp_at_the_end_of_a_datum_tilts_it_under_iso_but_hardly_under_asme():
    top = get_points("top")
    top = top + 0.15j * (top.real - 58).clip(0)
    # The narrowest zone is parallel to the chord, which drops 0.3 in 60. The 48 of the bottom
    # slope by 0.24 against it. Least squares rocks by about 0.3 * (4 / 3) / (58**3 / 3).
    assert_value(define("parallelism", "bottom", datums="top"), 0.24, top=top)
    parallelism = define("parallelism", "bottom", datums="top", standard="asme")
    assert evaluate(parallelism, top=top).value == pytest.approx(48 * 6.2e-6, abs=1e-4)
    position = define("position", "bore", datums=["top", "left"], standard="asme")
    top = get_points("top")
    assert_value(position, 2 * 0.05, top=top - 0.05j * (abs(top - 30) < 1))


def test_the_order_of_the_datums_matters():
    left = np.linspace(-0.18 + 36j, 0, 241)  # leans out by 0.005 rad
    # The secondary datum is square to the top and touches x = -0.18.
    assert_value(define("position", "bore", datums=["top", "left"]), 2 * 0.18, left=left)
    # As primary it turns the frame by 0.005. The top then touches at x = 60, which is 0.3 out, so
    # the bore is off by 18 * 0.005 in x and by (60 - 15) * 0.005 in y.
    result = evaluate(define("position", "bore", datums=["left", "top"]), left=left)
    assert result.value == pytest.approx(2 * math.hypot(0.09, 0.225), abs=1e-3)


def test_a_single_datum_leaves_the_slide_along_it_free():
    bore = make_circle(15.4 + 18.03j, 14)
    assert_value(define("position", "bore", datums="top"), 2 * 0.03, bore=bore)
    hole = make_circle(45.04 + 18.3j, 8)
    distance_error = math.hypot(30.04, 0.3) - 30
    assert_value(define("position", "hole", datums="bore"), 2 * distance_error, hole=hole)


def test_two_holes_as_datums_give_the_origin_and_the_direction():
    # The second hole turns the frame by 0.3 / 30, which moves the pin by 0.01 of its distance.
    hole = make_circle(15 + 18j + 30.5 * np.exp(0.01j), 8)
    position = define("position", "pin", datums=["bore", "hole"])
    assert_value(position, 2 * 0.01 * math.hypot(15, 10), hole=hole)


def test_a_keyway_as_secondary_datum_sets_the_rotation_by_its_centre():
    # The keyway's centre is 10 from the bore's and 0.02 aside, so the hole at 30 is 0.06 aside.
    sides = {"key_1": get_points("key_1") - 0.08j, "key_2": get_points("key_2") + 0.12j}
    assert_value(define("position", "hole", datums=["bore", KEYWAY]), 2 * 0.06, **sides)
    assert_value(define("position", KEYWAY, datums=["top"]), 2 * 0.02, **sides)


def test_a_pattern_without_datums_is_fitted_as_a_whole():
    # The spacing is 0.2 too long, so each hole is 0.1 from its true position.
    hole = make_circle(15 + 18j + 30.2 * np.exp(0.01j), 8)
    assert_value(define("position", ["bore", "hole"]), 2 * 0.1, hole=hole)


@pytest.mark.parametrize(
    ("name", "diameter", "keys", "bonus"),
    [
        ("bore", 14.05, {"mmc": 13.9}, 0.15),
        ("bore", 14.05, {"lmc": 14.1}, 0.05),
        ("pin", 5.98, {"mmc": 6.1}, 0.12),
        ("pin", 5.98, {"lmc": 5.9}, 0.08),
    ],
)
def test_a_material_condition_subtracts_the_bonus(name, diameter, keys, bonus):
    points = make_circle(SHAPES[name].position + 0.06 + 0.08j, diameter)
    position = define("position", name, datums=["top", "left"], **keys)
    assert_value(position, 0.2 - bonus, **{name: points})


def test_a_slot_at_maximum_material_must_clear_its_gauge():
    # The slot is 4.2 wide and 0.1 aside, with a bonus of 4.2 - 3.95.
    position = define("position", KEYWAY, datums="top", mmc=3.95, tolerance=0)
    assert_value(position, 0.2 - 0.25, key_2=get_points("key_2") + 0.2j)


def make_bore_with_flat():
    """Returns the bore with a flat that takes 1 off its diameter."""
    points = get_points("bore")
    return np.minimum(points.real, 21) + 1j * points.imag


def test_asme_locates_the_mating_envelope_and_iso_the_least_squares_centre():
    keys = {"datums": ["top", "left"]}
    assert_value(define("position", "bore", standard="asme", **keys), 1, bore=make_bore_with_flat())
    # The centre moves by the flat's first harmonic: 2/3 of its depth over 1.08 rad, over pi.
    iso_result = evaluate(define("position", "bore", **keys), bore=make_bore_with_flat())
    assert iso_result.value == pytest.approx(2 * 0.23, rel=0.1)


def test_profile_is_twice_the_largest_deviation_after_the_free_motions():
    bottom = get_points("bottom") + 0.1j
    assert_value(define("profile", "bottom", datums="top"), 2 * 0.1, bottom=bottom)
    assert_value(define("profile", ["top", "bottom"]), 2 * 0.05, bottom=bottom)
    assert_value(define("profile", "bottom"), 0, bottom=bottom)
    assert_value(define("profile", "bore"), 0.3, bore=make_circle(15.2 + 18j, 14.3))


def test_the_profile_of_a_curve_is_measured_along_its_normal():
    points = get_points("wave")
    points = points + 0.07 * SHAPES["wave"].compute_normals(points) * (abs(points.real - 9) < 1)
    assert_value(define("profile", "wave", datums=["top", "left"]), 2 * 0.07, wave=points)


def test_parallelism_is_the_range_of_distances_from_the_datum():
    parallelism = define("parallelism", "bottom", datums="top")
    assert_value(parallelism, 0, bottom=get_points("bottom") + 0.5j)
    assert_value(parallelism, 0.12, bottom=np.linspace(48 + 36.42j, 36.3j, 241))
    bottom = get_points("bottom")
    assert_value(parallelism, 0.07, bottom=bottom + 0.07j * (abs(bottom.real - 10) < 1))
    # A datum that slopes by 0.1 in 60 makes 48 of a true edge slope by 0.08.
    assert_value(parallelism, 0.08, top=np.linspace(0, 60 + 0.1j, 241))


def test_orientation_is_exact_even_if_the_taught_part_was_not():
    taught_shapes = SHAPES | {"bottom": Line(48 + 36.2j, 36j)}
    assert_value(define("parallelism", "bottom", datums="top"), 0, shapes=taught_shapes)


def test_a_taper_is_extrapolated_into_the_corners_of_a_drawn_line():
    drawn_shapes = SHAPES | {"left": Line(36j, 0, sharp_ends=True)}
    left = np.linspace(-0.18 + 36j, 0, 241)[20:-20]
    perpendicularity = define("perpendicularity", "left", datums="top")
    assert_value(perpendicularity, 0.18, shapes=drawn_shapes, left=left)


def test_perpendicularity_and_angularity():
    left = np.linspace(-0.18 + 36j, 0, 241)
    assert_value(define("perpendicularity", "left", datums="top"), 0.18, left=left)
    assert_value(define("perpendicularity", "left", datums=["bore", "hole"]), 0.18, left=left)
    # One side of the keyway slopes by 0.1, so its median line slopes by half of that.
    key_2 = np.linspace(23 + 20j, 27 + 20.1j, 241)
    assert_value(define("perpendicularity", KEYWAY, datums="right"), 0.05, key_2=key_2)
    chamfer = np.linspace(60 + 24j, 48.2 + 36j, 241)
    assert_value(define("angularity", "chamfer", datums="top"), 0.2 / 2**0.5, chamfer=chamfer)


def test_a_bright_part_is_contacted_from_its_own_outside():
    shapes = SHAPES | {"top": Line(60, 0), "bottom": Line(36j, 48 + 36j)}
    top = get_points("top")
    top = top - 0.05j * (abs(top - 30) < 1)
    profile = define("profile", "bottom", datums="top")
    assert_value(profile, 2 * 0.05, shapes=shapes, is_dark=False, top=top)


ANGLES = 2 * np.pi * np.arange(720) / 720


@pytest.mark.parametrize(
    ("points", "inscribed", "circumscribed"),
    [
        (15.1 + 18j + 7.4 * np.cos(ANGLES) + 6.6j * np.sin(ANGLES), 13.2, 14.8),
        (15 + 18.2j + (7 + 0.05 * np.cos(3 * ANGLES)) * np.exp(1j * ANGLES), 13.9, 14.1),
        (make_bore_with_flat(), 13, 14),
    ],
    ids=["ellipse", "three lobes", "flat"],
)
def test_inscribed_and_circumscribed_diameters(points, inscribed, circumscribed):
    assert_value(define("inscribed_diameter", "bore"), inscribed, bore=points)
    assert_value(define("circumscribed_diameter", "bore"), circumscribed, bore=points)
    disc_shapes = SHAPES | {"bore": Circle(15 + 18j, 14, dark_inside=True)}
    assert_value(define("inscribed_diameter", "bore"), inscribed, shapes=disc_shapes, bore=points)


def test_the_length_of_a_slot_is_over_its_ends():
    length = define("length", ["bore", "hole"], nominal=41)
    assert length.compute_edge_allowance(SHAPES) == pytest.approx(0.1)  # 7 + 30 + 4 is nominal


def test_a_scale_error_propagates_through_the_datums():
    # A scale error of 0.1% moves the bore by 0.018 from the top, and changes its size by 0.014.
    bore = make_circle(15 + 18.04j, 14)
    position = define("position", "bore", datums=["top", "left"])
    assert evaluate(position, scale_sigma=1e-3, bore=bore).sigma == pytest.approx(0.036, rel=0.02)
    inscribed = evaluate(define("inscribed_diameter", "bore"), scale_sigma=1e-3)
    assert inscribed.sigma == pytest.approx(0.014, rel=0.02)
    parallelism = define("parallelism", "bottom", datums="top")
    assert evaluate(parallelism, scale_sigma=1e-3).sigma < 1e-4


def test_a_hidden_part_of_a_datum_gives_no_value():
    position = define("position", "bore", datums="top")
    fits = {name: build_fit(name, get_points(name), 0, True) for name in ("bore", "top")}
    edge = fits["top"].edge._replace(is_complete=False)
    fits["top"] = dataclasses.replace(fits["top"], edge=edge)
    result = position.evaluate(fits, SHAPES, ALIGNED_POSE)
    assert (result.status, result.verdict) == ("edge_incomplete", "cannot tell")


@pytest.mark.parametrize(
    ("measure", "of", "keys", "message"),
    [
        ("position", "bore", {}, "needs datums"),
        ("position", "bore", {"datums": ["top", "bottom"]}, "datum 2 constrains nothing"),
        ("position", "bore", {"datums": ["top", "left", "hole"]}, "datum 3 constrains nothing"),
        ("position", "bore", {"datums": ["wave"]}, "datum 1 is not a line"),
        ("position", "bore", {"datums": ["side"]}, "no shape 'side'"),
        ("position", "bore", {"datums": "top", "mmc": 0.1}, "far from the size 14"),
        ("position", "bottom", {"datums": "top", "mmc": 36}, "only to complete circles"),
        ("position", ["bore", "hole"], {"mmc": 14}, "different sizes"),
        ("position", "bore", {"datums": "top", "nominal": 18}, "its ideal is 0"),
        ("parallelism", "left", {"datums": "top"}, "90.0 degrees from parallelism"),
        ("parallelism", "bottom", {"datums": "bore"}, "give a direction"),
        ("profile", [], {}, "needs lines"),
        ("profile", "bore", {"mmc": 14}, "apply to position"),
        ("diameter", "bore", {"datums": "top"}, "takes no datums"),
    ],
)
def test_a_callout_that_cannot_be_measured_is_refused(measure, of, keys, message):
    with pytest.raises(InputError, match=message):
        define(measure, of, **keys)


def test_modifiers_survive_serialisation():
    position = define("position", "hole", datums=["bore", KEYWAY], mmc=7.9)
    table = {key: value for key, value in serialise_characteristic(position).items() if value}
    assert CharacteristicSchema.model_validate(table).build_characteristic() == position
