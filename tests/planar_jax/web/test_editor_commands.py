"""The editor's commands, its history and its files, without a browser."""

import os
import re
import shutil
import tomllib

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.gauging import plan_file
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.plans import Plan
from planar_jax.simulation.silhouettes import make_bracket
from planar_jax.web.editor import PlanEditor
from planar_jax.web.page_state import build_page_state, build_session_state
from planar_jax.web.server import EditorServer
from planar_jax.web.views import View
from tests.helpers import save_image
from tests.planar_jax.rigs import render_backlit_parts, run_command
from tests.planar_jax.test_stored import STORED_DIRECTORY, format_test_id
from tests.planar_jax.web.sessions import (
    CHIPPED,
    GOOD,
    LARGE_BORE,
    SOURCE,
    get_characteristic,
    get_feature_id,
    get_state,
    project_point,
    use_tool,
)

BORE = "diameter_1"


def edit_bore(editor, field, text):
    editor.edit_feature(get_feature_id(editor, BORE), field, text)


def list_verdicts(editor):
    editor.photos.gauge_pending(editor.document, duration_s=60)
    return [photo["verdict"] for photo in build_session_state(editor)["photos"]]


@pytest.mark.slow
def test_adding_and_deleting_a_feature_on_a_chipped_part_preserves_the_plan(editor, plan_path):
    expected_text = plan_path.read_text()
    feature_id = use_tool(editor, CHIPPED, "Distance", -30 - 18j, 30 - 18j).feature_id
    editor.save_plan()
    assert (
        tomllib.loads(plan_path.read_text())["contours"] == tomllib.loads(expected_text)["contours"]
    )
    editor.delete_feature(feature_id)
    editor.save_plan()
    assert tomllib.loads(plan_path.read_text()) == tomllib.loads(expected_text)
    assert list_verdicts(editor) == ["pass", "fail", "cannot tell", "fail", "pass"]


def test_feature_clicked_on_a_defective_part_gets_the_nominal_size(editor):
    editor.delete_feature(get_feature_id(editor, BORE))
    use_tool(editor, LARGE_BORE, "Diameter", -15)
    assert get_characteristic(editor, BORE).nominal == pytest.approx(14, abs=0.02)


def test_click_selects_its_part_among_several(editor, open_editor, tmp_path):
    parts = make_bracket(-20j, 0, 2), make_bracket(20j, 0, 2, bore_mm=14.3)
    editor = open_editor(photos=[save_image(tmp_path / "tray.png", render_backlit_parts(*parts))])
    assert get_state(editor)["part_verdict"] == "fail"
    outcome = use_tool(editor, SOURCE, "Roundness", -15 - 20j)
    assert outcome.feature_id
    assert build_page_state(editor, outcome.view)["part_verdict"] == "pass"


def test_retrace_replaces_the_contours_and_can_be_undone(editor):
    edit_bore(editor, "nominal", "14")
    editor.save_plan()
    editor.retrace_part(View(photo_id=LARGE_BORE))
    assert editor.document.plan.shapes["circle_1"].diameter == pytest.approx(14.3, abs=0.02)
    assert get_characteristic(editor, BORE).nominal == 14
    assert np.abs(get_state(editor, LARGE_BORE)["canvas"]["deviation"]["ratios"]).max() < 0.7
    editor.undo_command(editor.history.revision)
    assert not editor.has_unsaved_edits


def test_feature_id_survives_renaming_deleting_and_undoing(editor):
    bore_id = get_feature_id(editor, BORE)
    editor.edit_feature(bore_id, "name", "bore")
    expected = editor.document.plan.characteristics
    editor.delete_feature(bore_id)
    with pytest.raises(InputError, match="has been deleted"):
        editor.delete_feature(bore_id)
    with pytest.raises(InputError, match="has been deleted"):
        editor.edit_feature(bore_id, "tolerance", "1")
    editor.undo_command(editor.history.revision)
    assert editor.document.plan.characteristics == expected
    assert get_feature_id(editor, "bore") == bore_id
    editor.redo_command(editor.history.revision)
    assert bore_id not in editor.document.features


def test_undo_from_a_stale_tab_is_refused(editor):
    edit_bore(editor, "tolerance", "0.1")
    stale_revision = editor.history.revision
    edit_bore(editor, "tolerance", "0.2")
    with pytest.raises(InputError, match="another tab"):
        editor.undo_command(stale_revision)
    assert get_characteristic(editor, BORE).tolerance == 0.2


@pytest.mark.parametrize(
    ("field", "text", "expected_limits"),
    [
        ("upper", "14.2", (13.95, 14.2)),
        ("lower", "13,9 mm", (13.9, 14.05)),
        ("upper", "+0.1", (13.95, 14.1)),
        ("lower", "0", (14, 14.05)),
        ("upper", "0,0", (13.95, 14)),
        ("tolerance", "+0.1/-0", (14, 14.1)),
    ],
)
def test_one_limit_changes_and_the_other_stays(editor, field, text, expected_limits):
    edit_bore(editor, "nominal", "⌀14 +/-0.05")
    edit_bore(editor, field, text)
    assert get_characteristic(editor, BORE).limits == expected_limits


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("tolerance", "0.o2"),
        ("tolerance", "14.1/13.9"),
        ("upper", "13"),
        ("nominal", ""),
        ("name", "diameter_2"),
        ("name", " "),
    ],
)
def test_refused_edit_changes_nothing(editor, field, text):
    document = editor.document
    with pytest.raises(InputError, match=BORE):
        edit_bore(editor, field, text)
    assert editor.document is document
    assert not editor.storage.draft_path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_restarted", [False, True])
def test_measured_nominals_follow_the_thickness_and_typed_ones_stay(open_editor, is_restarted):
    editor = open_editor(Body(0))
    use_tool(editor, SOURCE, "Width", -30, 30 - 5j)
    use_tool(editor, SOURCE, "Diameter", -15)
    edit_bore(editor, "nominal", "14.01")
    assert get_characteristic(editor, "width_1").nominal > 60.2
    if is_restarted:  # the plan's file does not record which nominals were typed
        editor.save_plan()
        editor = open_editor(photos=[])
    editor.edit_body("thickness", "2 mm")
    assert get_characteristic(editor, "width_1").nominal == pytest.approx(60, abs=0.03)
    assert get_characteristic(editor, BORE).nominal == 14.01
    editor.edit_profile("tolerance", "0.1")
    assert get_state(open_editor(), GOOD)["part_verdict"] == "pass"


def test_thickness_that_is_edited_in_the_file_is_reported_until_the_nominals_follow(
    open_editor, plan_path, caplog
):
    editor = open_editor(Body(0))
    use_tool(editor, SOURCE, "Width", -30, 30 - 5j)
    editor.save_plan()
    plan_path.write_text(plan_path.read_text().replace("\nheight_mm = 0", "\nheight_mm = 2"))
    editor = open_editor(photos=[])
    assert "measured for a thickness of 0 mm, but height_mm is 2" in caplog.text
    assert "measured for a thickness of 0 mm" in get_state(editor, None)["notice"]
    editor.edit_body("thickness", "2")
    assert get_characteristic(editor, "width_1").nominal == pytest.approx(60, abs=0.03)
    assert not get_state(editor, None)["notice"]


def test_thickness_names_the_limits_that_do_not_follow_their_nominal(editor):
    edit_bore(editor, "tolerance", "+0.1/-0")
    assert editor.edit_body("thickness", "3").message.endswith(f"check those of {BORE}.")


def test_thickness_does_not_change_a_drawing(editor, drawing_path):
    editor.load_drawing("bracket.dxf", drawing_path.read_bytes(), "0.15")
    expected = editor.document.plan
    editor.edit_body("thickness", "5")
    plan = editor.document.plan
    assert (plan.profile, plan.characteristics) == (expected.profile, expected.characteristics)
    assert not plan.describe_stale_nominals()


def test_nominal_that_differs_from_the_nominal_part_is_noted(editor):
    edit_bore(editor, "nominal", "14.5")
    notes = [feature["note"] for feature in get_state(editor)["plan"]["features"]]
    assert re.fullmatch(r"The nominal part measures 1(3\.9|4\.0)\d\d mm here\.", "".join(notes))


@pytest.mark.parametrize(
    ("field", "text", "expected_gauging_count"),
    [("tolerance", "0.001", 0), ("name", "bore", 0), ("tolerance", "0.5", 1)],
)
def test_edit_measures_again_only_if_it_widens_the_profile(
    editor, monkeypatch, field, text, expected_gauging_count
):
    view, plans, gauge_parts = View(photo_id=LARGE_BORE), [], Plan.gauge_parts
    editor.build_scene(view)
    monkeypatch.setattr(
        Plan, "gauge_parts", lambda plan, shot: plans.append(plan) or gauge_parts(plan, shot)
    )
    edit_bore(editor, field, text)
    scene = editor.build_scene(view)
    assert len(plans) == expected_gauging_count
    shot = editor.photos.get_shot(scene.photo, editor.document.body)
    assert scene.result.readings == gauge_parts(editor.document.plan, shot)[0].readings


def test_thickness_never_retraces_a_chipped_part_in_the_same_fixture(
    editor, open_editor, photo_paths
):
    editor = open_editor(photos=[photo_paths[CHIPPED]])
    expected_points = editor.document.plan.profile.polygons.points
    editor.edit_body("thickness", "2.05")
    assert editor.document.plan.profile.polygons.points == pytest.approx(expected_points, abs=0.05)
    assert get_state(editor)["part_verdict"] == "fail"


def test_overwritten_photo_is_gauged_again_and_is_no_longer_the_source(
    open_editor, photo_paths, tmp_path
):
    path = shutil.copy(photo_paths[SOURCE], tmp_path / "camera.png")
    editor = open_editor(Body(2), [path])
    use_tool(editor, SOURCE, "Diameter", -15)
    editor.edit_profile("tolerance", "0.15")
    assert get_state(editor)["part_verdict"] == "pass"
    shutil.copy(photo_paths[CHIPPED], path)
    os.utime(path, (1, 1))
    editor.edit_body("thickness", "2.05")
    assert get_state(editor)["part_verdict"] == "fail"


def test_draft_restores_unsaved_edits_until_they_are_saved(editor, open_editor, plan_path):
    expected_text = plan_path.read_text()
    edit_bore(editor, "tolerance", "0.07")
    editor = open_editor()
    assert plan_path.read_text() == expected_text
    assert get_characteristic(editor, BORE).tolerance == 0.07
    assert "restored" in editor.notice
    editor.undo_command(editor.history.revision)
    assert not editor.has_unsaved_edits
    editor.redo_command(editor.history.revision)
    editor.save_plan()
    assert plan_file.load(plan_path).characteristics[BORE].tolerance == 0.07
    assert list(plan_path.parent.iterdir()) == [plan_path]


@pytest.mark.parametrize(
    "path", sorted(STORED_DIRECTORY.glob("draft-*/*.draft")), ids=format_test_id
)
def test_stored_draft_is_restored(open_editor, plan_path, path):
    shutil.copy(path, plan_path.parent)
    editor = open_editor(photos=[])
    assert get_characteristic(editor, BORE).limits == (19.85, 20.15)
    assert editor.document.features[get_feature_id(editor, BORE)].nominal_source == "typed"


def test_interrupt_reports_the_draft(photo_paths, plan_path, monkeypatch, capsys):
    def edit_and_interrupt(server):
        server._editor.suggest_plan(View(photo_id=0), "1")
        raise KeyboardInterrupt

    monkeypatch.setattr(EditorServer, "serve_forever", edit_and_interrupt)
    assert run_command("view", "--no_browser", f"--plan={plan_path}", photo_paths[SOURCE]) == 0
    assert f"{plan_path}.draft" in capsys.readouterr().out
    editor = PlanEditor(Station(), [], plan_path, Body())
    editor.close()
    assert editor.document.plan.profile.tolerance == 1


def test_second_session_on_one_plan_is_refused(editor, plan_path):
    with pytest.raises(InputError, match="another view command"):
        PlanEditor(editor.station, [], plan_path, Body())


def test_damaged_draft_is_reported_and_kept(editor, open_editor):
    editor.storage.draft_path.write_text("{")
    with pytest.raises(InputError, match=r"plan.toml.draft: the file is damaged"):
        open_editor()
    assert editor.storage.draft_path.read_text() == "{"


@pytest.mark.parametrize("is_restarted", [False, True])
def test_save_does_not_overwrite_a_concurrent_edit(editor, open_editor, plan_path, is_restarted):
    edit_bore(editor, "tolerance", "0.07")
    edited_text = plan_path.read_text().replace("tolerance = 0.15", "tolerance = 0.5")
    plan_path.write_text(edited_text)
    if is_restarted:
        editor = open_editor()
    with pytest.raises(InputError, match="changed since"):
        editor.save_plan()
    assert plan_path.read_text() == edited_text
    editor.overwrite_plan()
    assert plan_path.with_name("plan.toml.1.bak").read_text() == edited_text
    assert plan_file.load(plan_path).characteristics[BORE].tolerance == 0.07


def test_height_flag_preserves_the_stored_edge_polarity(open_editor, tmp_path):
    photos = [save_image(tmp_path / "a.png", 255 - render_backlit_parts(make_bracket()))]
    editor = open_editor(Body(0, edges="bright"), photos)
    editor.suggest_plan(View(photo_id=0), "")
    editor.save_plan()
    assert get_state(open_editor(Body(1), photos))["body"] == {"thickness": "1", "edges": "bright"}


def test_deviation_peaks_at_the_chip_and_points_into_the_material(editor):
    deviation = get_state(editor, CHIPPED)["canvas"]["deviation"]
    index = np.argmin(deviation["ratios"])
    assert deviation["ratios"][index] == pytest.approx(-1 / 0.15, rel=0.1)
    tip = np.add(deviation["pixels"][index], np.multiply(deviation["vectors"][index], -1 / 0.15))
    assert tip == pytest.approx(project_point(editor, CHIPPED, 5 + 17j), abs=3)
    assert np.abs(get_state(editor, GOOD)["canvas"]["deviation"]["ratios"]).max() < 0.7


@pytest.mark.slow
def test_every_callout_is_set_by_clicking_the_drawing(open_editor, drawing_path, plan_path):
    editor = open_editor(Body(2))
    editor.load_drawing("bracket.dxf", drawing_path.read_bytes(), "0.15")
    with pytest.raises(InputError, match="Datum tool"):
        use_tool(editor, None, "Parallelism", 18j)
    clicks_by_tool = {
        "Datum": [-18j],
        "Width as datum": [-30, 30 - 5j],
        "Position": [15 - 5j],
        "Slot position": [-18j, 18j],
        "Hole pattern": [-15, 15 - 5j],
        "Profile": [24 + 12j, 18j],
        "Parallelism": [18j],
        "Perpendicularity": [-30],
        "Angularity": [24 + 12j],
        "Inscribed diameter": [-15],
        "Circumscribed diameter": [-15],
    }
    for tool, points_mm in clicks_by_tool.items():
        if feature_id := use_tool(editor, None, tool, *points_mm).feature_id:
            editor.edit_feature(feature_id, "tolerance", "0.3")
    editor.edit_feature(get_feature_id(editor, "position_1"), "datums", "b|a")
    editor.edit_feature(get_feature_id(editor, "position_1"), "mmc", "7.85")
    with pytest.raises(InputError, match="refers to it"):
        editor.delete_datum("A")
    editor.save_plan()
    plan = plan_file.load(plan_path)
    assert plan.characteristics["position_1"].modifiers.datums == tuple(
        plan.datum_labels[label] for label in "BA"
    )
    assert plan.characteristics["inscribed_diameter_1"].nominal == 14
    assert get_state(editor, GOOD)["part_verdict"] == "pass"


def test_invalid_drawing_is_reported_by_its_name(editor):
    with pytest.raises(InputError, match=r"^notes.dxf: the file is not a DXF"):
        editor.load_drawing("notes.dxf", b"no drawing", "0.15")
    assert not editor.has_unsaved_edits


def test_points_off_the_edges_are_measured_but_not_planned(editor):
    view = use_tool(editor, SOURCE, "Distance", 8j, 10 + 8j).view
    (mark,) = build_page_state(editor, view)["canvas"]["unattached"]
    assert float(mark["label"].split()[0]) == pytest.approx(10, abs=0.01)
    assert not editor.has_unsaved_edits
