"""Saving, editing and validating plan files."""

import dataclasses

import pytest

from metrology_core.errors import InputError
from planar_jax.gauging import plan_file
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.simulation.silhouettes import make_bracket
from tests.planar_jax.gauging.fixtures import get_bracket_plan, render_shot


@pytest.fixture
def plan():
    return get_bracket_plan()


@pytest.fixture
def path(plan, tmp_path):
    path = tmp_path / "plan.toml"
    plan_file.save(plan, path)
    return path


def save_characteristics(plan, characteristics, path):
    plan_file.save(dataclasses.replace(plan, characteristics=characteristics), path)


@pytest.mark.slow
def test_loaded_plan_measures_the_same_values(plan, path):
    shot = render_shot(make_bracket(9j, 200, 2), height_mm=2)
    expected = [reading.value for reading in plan.gauge(shot).readings.values()]
    actual = [reading.value for reading in plan_file.load(path).gauge(shot).readings.values()]
    assert actual == pytest.approx(expected, abs=0.005)


def test_comments_survive_a_save_and_key_case_and_encoding_are_ignored(plan, path):
    path.write_text(path.read_text().replace("[features.width_1]", "[features.width_1]  # rev. B"))
    characteristics = dict(plan.characteristics)
    characteristics["Ø =1"] = Characteristic("diameter", ("circle_1",), lower=13)
    del characteristics["angle_1"]
    save_characteristics(plan, characteristics, path)
    assert "# rev. B" in path.read_text("utf-8")
    assert plan_file.load(path).characteristics == characteristics
    path.write_bytes(path.read_text("utf-8").replace("nominal", "Nominal").encode("utf-16"))
    assert plan_file.load(path).characteristics == characteristics


@pytest.mark.parametrize("suffix", ["", '[features.late]\nmeasure = "radius"\nof = ["circle_1"]\n'])
def test_renamed_characteristic_keeps_its_index_and_comment(path, suffix):
    path.write_text(path.read_text().replace("diameter_1]", "diameter_1] # rev. B") + suffix)
    stored_plan = plan_file.load(path)
    characteristics = {
        name.replace("diameter_1", "bore"): characteristic
        for name, characteristic in stored_plan.characteristics.items()
    }
    save_characteristics(stored_plan, characteristics, path)
    assert list(plan_file.load(path).characteristics.items()) == list(characteristics.items())
    assert "[features.bore] # rev. B" in path.read_text()


def test_table_appended_by_the_user_can_be_updated_and_removed(plan, path):
    path.write_text(path.read_text() + '\n[features.late]\nmeasure = "radius"\nof = "circle_1"\n')
    for additions in (
        {"late": Characteristic("radius", ("circle_1",), 7, 0.1)},
        {"new": plan.characteristics["width_1"]},
    ):
        save_characteristics(plan, plan.characteristics | additions, path)
        assert plan_file.load(path).characteristics == plan.characteristics | additions


def test_invalid_plan_does_not_replace_a_valid_file(plan, path):
    characteristics = {"bore": Characteristic("diameter", ("circle_1",), upper=1e99)}
    with pytest.raises(InputError, match="upper"):
        save_characteristics(plan, characteristics, path)
    assert plan_file.load(path).characteristics == plan.characteristics


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("tolerance = 0.3", "tolerence = 0.3", r"diameter_1\.tolerence is not a known.*tolerance"),
        ("tolerance = 0.3", "tolerance = 0,3", "not valid TOML.*line.*decimal point"),
        ("tolerance = 0.3", 'tolerance = "0.3"', "with no quotes"),
        ("tolerance = 0.3", "tolerance = nan", "Give a number"),
        ("tolerance = 0.3", "lower = -0.1\nupper = 0.1", "deviations"),
        ("tolerance = 0.3", "tolerance = 0.3\nupper = 15", "tolerance 0.3 conflicts with upper 15"),
        ("tolerance = 0.3", "lower = -0.1", "deviations"),
        ('["circle_1"]', '["circle_9"]', "no shape 'circle_9'"),
        ('["circle_1"]', '["line_1"]', "needs one circle"),
        ('"diameter"', '"size"', "no measure 'size'"),
        ("format_version = 2", "format_version = 3", "Upgrade"),
        ("height_mm = 2", "height_mm = -2", "plan.toml, height_mm: -2 is not a length"),
        ("vertices = [", 'vertices = ["0,0 1,0 1;1", ', "contour 1: the vertex '1;1' is not x,y"),
        ("vertices = [", 'vertices = ["0,0 1,nan 1,1", ', "the vertex '1,nan'"),
        ("vertices = [", 'vertices = ["0,0 1,0", ', "2 vertices"),
        ("vertices = [", 'vertices = ["0,0 1,1 2,2", ', "contour 1 has no area"),
        ("dust_size = 0.0", "dust_size = -1", r"profile\.dust_size"),
        ("either_side = false", 'either_side = "no"', "either_side"),
        ("features.width_1", "features.profile", "check of the whole part"),
        ('"bright"', '"grey"', r"shapes\.circle_1\.inside is 'grey'"),
        ('"bright"', '"bright", arc_deg = [0, 400]', r"circle_1\.arc_deg is .*span of 1 to 360"),
        ("[shapes]", "[shapes]\nx = {line = [[1, 2], [1, 2]]}\n#", r"x\.line is .*different ends"),
        (
            "[shapes]",
            "[shapes]\nx = {first = [[0, 0], [1, 0]], second = [[0, 1], [1, 1]]}\n#",
            r"shapes\.x\.second is .*intersects",
        ),
    ],
)
def test_invalid_plan_raises_with_its_cause(path, original, replacement, message):
    text = path.read_text().replace("tolerance = 0.3", "tolerance = 0.4", 1)  # the profile's
    path.write_text(text.replace(original, replacement, 1))
    with pytest.raises(InputError, match=message):
        plan_file.load(path)
