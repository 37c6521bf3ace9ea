"""Plans from a drawing and from a photo of the same plate, on rendered parts."""

import dataclasses
import math

import ezdxf
import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.cad.reading import read_drawing
from planar_jax.gauging import plan_file
from planar_jax.gauging.drawing_plans import build_drawing_plan
from planar_jax.gauging.optics import Body
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.callouts import Modifiers
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.geometry.shapes import Curve
from planar_jax.simulation.silhouettes import Part, make_bracket, make_disc, subtract_holes
from tests.planar_jax.gauging.fixtures import create_station, render_shot
from tests.planar_jax.rigs import render_backlit_parts, run_command

NOMINALS = {
    "diameter_1": 8,
    "width_1": 40,
    "width_2": 80,
    "slot_width_1": 8,
    "slot_length_1": 24,
    "window_width_1": 10,
    "window_width_2": 12,
    **{f"radius_{number}": 8 for number in range(1, 5)},
}
CALLOUTS = """
[features.hole_position]
measure = "position"
of = "circle_1"
datums = ["line_2", "line_1"]
tolerance = 0.4

[features.sides_parallel]
measure = "parallelism"
of = "line_4"
datums = "line_2"
tolerance = 0.2

[features.pin]
measure = "inscribed_diameter"
of = "circle_1"
lower = 7.7
"""


def make_box(centre, width, height, radius=0.0):
    def compute_distances(points):
        x = np.abs(points.real - centre.real) - width / 2 + radius
        y = np.abs(points.imag - centre.imag) - height / 2 + radius
        return np.hypot(x.clip(0), y.clip(0)) + np.maximum(x, y).clip(None, 0) - radius

    return compute_distances


def render_plate(hole_centre=-26 + 8j, slot_length=24):
    holes = make_box(-8j, slot_length, 8, 4), make_box(24 + 6j, 12, 10), make_disc(8, hole_centre)
    plate = subtract_holes(make_box(0j, 80, 40, 8), *holes)
    return render_shot(Part(plate, 45, 3 - 2j, 160, 2), height_mm=2)


@pytest.fixture
def drawing_path(tmp_path):
    document = ezdxf.new(units=4)
    space = document.modelspace()
    bulge = math.tan(math.pi / 8)
    half = [(-32, -20, 0), (32, -20, bulge), (40, -12, 0), (40, 12, bulge)]
    space.add_lwpolyline([*half, *((-x, -y, b) for x, y, b in half)], "xyb", close=True)
    space.add_lwpolyline([(-8, 4, 0), (8, 4, 1), (8, 12, 0), (-8, 12, 1)], "xyb", close=True)
    space.add_lwpolyline([(18, -1), (30, -1), (30, -11), (18, -11)], close=True)
    space.add_circle((-26, -8), 4)
    document.saveas(tmp_path / "plate.dxf")
    return tmp_path / "plate.dxf"


def get_nominals(plan):
    return {name: plan.characteristics[name].nominal for name in NOMINALS}


@pytest.mark.slow
def test_a_drawing_gives_a_plan_whose_callouts_judge_parts(drawing_path):
    path = drawing_path.with_name("plan.toml")
    flags = f"--drawing={drawing_path}", "--height_mm=2", "--tolerance=0.3", f"--out={path}"
    assert run_command("teach", *flags, "--either_side") == 0
    assert (path.parent / "plan-overlays/taught.jpg").exists()
    path.write_text(path.read_text() + CALLOUTS)
    plan = plan_file.load(path)
    assert plan.either_side
    assert get_nominals(plan) == NOMINALS

    good = plan.gauge(render_plate())
    assert good.verdict == "pass"
    assert {name: good.readings[name].value for name in NOMINALS} == pytest.approx(
        NOMINALS, abs=0.1
    )
    assert good.readings["pin"].value == pytest.approx(8, abs=0.06)
    assert good.readings["sides_parallel"].value < 0.06

    bad = plan.gauge(render_plate(hole_centre=-26.3 + 8.4j, slot_length=25))
    assert bad.readings["hole_position"].value == pytest.approx(2 * 0.5, abs=0.06)
    assert bad.readings["slot_length_1"].value == pytest.approx(25, abs=0.06)
    assert bad.readings["hole_position"].verdict == bad.readings["slot_length_1"].verdict == "fail"


def test_a_photo_gives_the_same_slot_window_and_radii():
    assert get_nominals(Teacher(render_plate()).first_plan(0.5)) == pytest.approx(NOMINALS, abs=0.1)


def test_a_bright_part_has_the_same_dimensions_and_opposite_normals(drawing_path):
    plan = build_drawing_plan(read_drawing(drawing_path), Body(2.0, "bright"), 0.3)
    assert get_nominals(plan) == NOMINALS
    assert plan.shapes["circle_1"].dark_inside


def test_a_hole_in_a_bright_part_is_not_taught_as_a_dark_part():
    image = 255 - render_backlit_parts(make_bracket())
    with pytest.raises(InputError, match="edges as bright or dark"):
        Teacher(create_station().shot(image, Body(0.0))).first_plan()


@pytest.mark.parametrize("edges", ["bright", "top"])
def test_a_hole_in_a_bright_part_gains_its_bonus_as_a_hole(edges):
    shot = create_station().shot(255 - render_backlit_parts(make_bracket()), Body(0.0, edges))
    plan = Teacher(shot).first_plan(0.3)
    assert plan.characteristics["width_2"].nominal == pytest.approx(60, abs=0.05)
    position = Characteristic("position", ("circle_1",), modifiers=Modifiers((("line_1",),), 13.5))
    result = dataclasses.replace(plan, characteristics={"position": position}).gauge(shot)
    assert result.readings["position"].value == pytest.approx(-0.5, abs=0.08)


def test_a_part_without_dimensions_has_only_its_profile_and_a_named_curve(tmp_path):
    document = ezdxf.new(units=4)
    document.modelspace().add_ellipse((0, 0), (20, 0), 0.5)
    document.saveas(tmp_path / "cam.dxf")
    plan = build_drawing_plan(read_drawing(tmp_path / "cam.dxf"), Body(0.0), 0.2)
    plan_file.save(plan, tmp_path / "cam.toml")
    plan = plan_file.load(tmp_path / "cam.toml")
    assert not plan.characteristics
    assert isinstance(plan.shapes["curve_1"], Curve)
    assert plan.shapes["curve_1"].is_closed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tolerance=0.1"], "one of --drawing and PHOTO"),
        (["--drawing=a.dxf", "--tolerance=0.1", "a.png"], "one of --drawing and PHOTO"),
        (["--drawing=a.dxf"], "Give the general tolerance"),
        (["--drawing=a.dxf", "--tolerance=-1"], "not a length"),
        (["--layer=cut", "a.png"], "Add --drawing"),
        (["a.DXF"], "Give it as --drawing"),
        (["--drawing=missing.dxf", "--tolerance=0.1"], "cannot be read"),
    ],
)
def test_teach_refuses_inconsistent_flags(tmp_path, capsys, flags, message):
    assert run_command("teach", f"--out={tmp_path / 'plan.toml'}", *flags) == 2
    assert message in capsys.readouterr().err
