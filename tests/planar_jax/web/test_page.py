"""The editor's page, in a real browser."""

import itertools
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from planar_jax.gauging import plan_file
from tests.planar_jax.web.sessions import (
    LARGE_BORE,
    SOURCE,
    get_characteristic,
    project_point,
)

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)("no chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium_path) as browser,
    ):
        yield browser


@pytest.fixture
def open_page(start_server, browser):
    """Returns a function that opens a tab. A script error or an external request fails the test."""
    errors = []
    urls_by_editor = {}

    def open_tab(editor):
        url = urls_by_editor[editor] = urls_by_editor.get(editor) or start_server(editor).url
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request))
        page.goto(url)
        wait_until_idle(page)
        return page

    with browser.new_context(viewport={"width": 1366, "height": 700}) as context:
        yield open_tab
    assert not errors


def wait_until_idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def read_export(page, module, name):
    return page.evaluate(
        "async ([url, name]) => (await import(url))[name]", [f"./{module}.js", name]
    )


def convert_to_screen(page, pixels):
    viewport = read_export(page, "viewport", "viewport")
    return (np.array(pixels) + 0.5) * viewport["scale"] + [viewport["x"], viewport["y"]]


def click_points(page, editor, photo_id, *points_mm):
    for point_mm in points_mm:
        x, y = convert_to_screen(page, project_point(editor, photo_id, point_mm))
        page.locator("canvas").click(position={"x": x, "y": y})
        wait_until_idle(page)


def click_buttons(page, *names):
    for name in names:
        page.get_by_role("button", name=name, exact=True).click()
        wait_until_idle(page)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    wait_until_idle(page)


def get_box(page, feature_name, label):
    return page.get_by_role("region", name=feature_name, exact=True).get_by_label(label).first


def test_refused_text_stays_blocks_saving_and_spares_the_next_box(editor, open_page, plan_path):
    page = open_page(editor)
    expected_text = plan_path.read_text()
    tolerance_box, lower_box = (
        get_box(page, "diameter_1", name) for name in ("Tolerance", "Lower")
    )
    tolerance_box.fill("0.o2")
    page.keyboard.press("Tab")
    page.keyboard.type("13.")
    wait_until_idle(page)
    expect(lower_box).to_have_value("13.")
    page.keyboard.type("9")
    click_buttons(page, "Save")
    expect(tolerance_box).to_have_value("0.o2")
    expect(tolerance_box).to_be_focused()
    expect(page.locator(".card .error")).to_contain_text("'0.o2' is not a number")
    expect(page.locator(".card .error")).to_be_in_viewport()
    expect(page.locator("#message")).to_contain_text("Not saved")
    assert plan_path.read_text() == expected_text

    press_keys(page, "Escape")
    expect(page.locator(".card .error")).to_have_count(0)
    get_box(page, "diameter_2", "Tolerance").fill("9")
    press_keys(page, "Escape", "Control+s")
    characteristics = plan_file.load(plan_path).characteristics
    assert (characteristics["diameter_1"].lower, characteristics["diameter_2"].tolerance) == (
        13.9,
        0.15,
    )

    get_box(page, "diameter_2", "Tolerance").fill("+/-0,05 mm")
    click_buttons(page, "Save")  # one click both commits the box and saves
    expect(page.locator("#save-status")).to_have_text("✓ Saved")
    assert plan_file.load(plan_path).characteristics["diameter_2"].tolerance == 0.05

    lower_box.fill("14.5")  # above the upper limit, until that is typed too
    press_keys(page, "Tab", *"14.6")
    expect(lower_box).to_have_attribute("aria-invalid", "true")
    click_buttons(page, "Save")
    assert plan_file.load(plan_path).characteristics["diameter_1"].limits == (14.5, 14.6)

    page.set_viewport_size({"width": 1024, "height": 768})
    lower_box.fill("14")  # the longest badge must not truncate the name
    press_keys(page, "Enter")
    expect(page.locator(".feature .badge").first).to_have_text("? cannot tell")
    name_box = get_box(page, "diameter_1", "Name")
    assert name_box.evaluate("(box) => box.scrollWidth <= box.clientWidth")


def test_double_click_deletes_once_and_a_stale_tab_edits_its_own_feature(editor, open_page):
    page, stale_page = open_page(editor), open_page(editor)
    stale_page.route("**/poll", lambda route: None)  # an unanswered poll keeps the tab stale
    names = list(editor.document.plan.characteristics)
    button = page.get_by_label("Delete diameter_1").bounding_box()
    page.mouse.move(button["x"] + 10, button["y"] + 10)
    for click_count in (1, 2):  # the neighbour moves under the pointer between the clicks
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        wait_until_idle(page)
    assert list(editor.document.plan.characteristics) == names[1:]
    press_keys(page, "Control+z")
    assert list(editor.document.plan.characteristics) == names
    press_keys(page, "Control+Shift+z")

    expect(stale_page.locator(".feature")).to_have_count(len(names))
    get_box(stale_page, "diameter_2", "Tolerance").fill("0.07")
    press_keys(stale_page, "Enter")
    characteristics = editor.document.plan.characteristics
    assert [name for name in names[1:] if characteristics[name].tolerance == 0.07] == ["diameter_2"]
    expect(get_box(page, "diameter_2", "Tolerance")).to_have_value("0.07")


def test_keys_step_past_an_unreadable_photo_to_a_red_bore_with_clear_labels(editor, open_page):
    page = open_page(editor)
    expect(page.locator("#photo-counts")).to_have_text("2 fail, 1 cannot tell, 2 pass")
    expect(page.locator(f"#photo-{SOURCE}")).to_have_text("<i>source.png✓ pass")
    press_keys(page, "ArrowRight", "ArrowRight")
    expect(page.locator("#stage-message")).to_contain_text("unreadable.png: the file is damaged")
    press_keys(page, "n")
    expect(page.locator("#verdict")).to_have_text("✕ fail")
    expect(page.locator("#failures button").first).to_have_text("✕ diameter_1")

    for width, height in [(1366, 700), (820, 1100)]:
        page.set_viewport_size({"width": width, "height": height})
        wait_until_idle(page)
        canvas_box = page.locator("canvas").bounding_box()
        state = read_export(page, "session", "state")
        outline = convert_to_screen(page, state["canvas"]["objects"][0]["edges"][0])
        fractions = outline / [canvas_box["width"], canvas_box["height"]]
        assert 0 < fractions.min() < 0.15
        assert 0.85 < fractions.max() < 1

        labels = read_export(page, "canvas_view", "labels")
        assert len(labels) >= len(editor.document.features)
        assert labels[0]["text"].startswith("✕")
        for first, second in itertools.combinations([label["box"] for label in labels], 2):
            assert any(
                first[start] + first[size] <= second[start]
                or second[start] + second[size] <= first[start]
                for start, size in [("x", "width"), ("y", "height")]
            )

        assert state["view"]["photo_id"] == LARGE_BORE
        colours = page.evaluate(
            "(points) => points.map(([x, y]) => "
            "[...document.querySelector('canvas').getContext('2d').getImageData(x, y, 1, 1).data])",
            convert_to_screen(page, state["canvas"]["features"][0]["edges"][0]).tolist(),
        )
        red, green, _, _ = np.array(colours).T
        assert np.mean((red > 200) & (green < 80)) > 0.9
        expect(page.locator("#save")).to_be_in_viewport(ratio=1)


def test_drawing_datums_and_a_callout_by_mouse_and_keyboard(
    open_editor, open_page, drawing_path, photo_paths, plan_path
):
    editor = open_editor(photos=[])
    page = open_page(editor)
    page.keyboard.type("2 mm\n")  # the missing thickness has the focus
    click_buttons(page, "Load drawing")
    page.get_by_label("DXF file").set_input_files(drawing_path)
    page.locator("#drawing-dialog").get_by_label("General tolerance").fill("+/-0.15")
    page.keyboard.press("Enter")
    expect(page.locator("#message")).to_contain_text("60.000 x 36.000 mm")
    click_buttons(page, "Datums", "Datum")
    click_points(page, editor, None, -18j, -30)
    expect(page.locator("#datums")).to_contain_text("Datum B")

    click_buttons(page, "Callouts", "Hole pattern")
    click_points(page, editor, None, -15)
    press_keys(page, "Escape")
    expect(page.locator("#cancel")).to_be_hidden()
    press_keys(page, "c", "Shift+E", "Enter", "Shift+E", "Enter", "Shift+Enter")
    expect(get_box(page, "position_1", "Datums")).to_have_value("A B")
    assert set(get_characteristic(editor, "position_1").shape_names) == {"circle_1", "circle_2"}
    get_box(page, "position_1", "Name").fill("<b>holes")
    press_keys(page, "Tab", *"0,2", "Control+s")
    assert plan_file.load(plan_path).characteristics["<b>holes"].tolerance == 0.2

    page.locator("#photo-files").set_input_files(photo_paths[2:])
    expect(page.locator("#photo-counts")).to_have_text("1 fail, 1 cannot tell, 1 pass")
