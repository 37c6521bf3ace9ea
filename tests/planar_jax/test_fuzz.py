"""Every mutated file or request is either accepted or rejected with an InputError."""

import io
import itertools
import json
import random
import re
import tomllib
import wsgiref.util

import numpy as np
import pytest
import scipy.spatial
import tomlkit

from metrology_core.errors import InputError
from planar_jax.boards.patterns import Board
from planar_jax.boards.scale import Scale
from planar_jax.boards.tables import read_corners, read_distances, read_points, write_points
from planar_jax.calibration import store
from planar_jax.calibration.pairs import measure_table
from planar_jax.gauging import plan_file
from planar_jax.gauging.master_sizes import measure_masters
from planar_jax.gauging.masters import with_masters
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.studies import analyse
from planar_jax.gauging.studies.loading import read_studies
from planar_jax.reports.study import format_summary
from planar_jax.simulation.silhouettes import Part, make_bracket, make_disc, subtract_holes
from planar_jax.web.document import History
from planar_jax.web.editor import PlanEditor
from planar_jax.web.server import EditorServer
from planar_jax.web.tools import TOOLS
from planar_jax.web.views import View
from tests.helpers import save_image
from tests.planar_jax import rigs
from tests.planar_jax.gauging.test_studies import TABLES, format_lines
from tests.planar_jax.rigs import SMALL_CAMERA, render_backlit_parts
from tests.planar_jax.test_stored import (
    CALIBRATION_PATHS,
    PLAN_PATHS,
    STORED_DIRECTORY,
    format_test_id,
    read_archive,
)

ITERATION_COUNT = 40
TOKENS = ["", " ", "0", "-1", "1", "0.5", "1e-99", "1e99", "999999", "9" * 400, "nan", "inf", "²"]
TOKENS += ["x", "가", "\0", '"', ",", ";", "\t", "\n", "=", "[", "]", "..", "part", "trial"]
VALUES = [None, True, 0, -1, 1e-300, 0.5, 999_999_999, 10**400, "", "x", "\ud800", [], [[]], {}]
VALUES += [[1, 2], [[1, 2], [1, 2]], {"x": 1}, float("nan"), float("inf")]
CALIBRATION_PATH = STORED_DIRECTORY / "calibration-1/heights-and-masters.npz"
GAUGE_RESULTS = format_lines(
    ("image", "feature", "value_mm", "lower_mm", "upper_mm"),
    *(
        (f"{operator}/{part}_{trial}.png", "bore", part + trial / 9, 0, 3)
        for part, operator, trial in np.ndindex(2, 2, 2)
    ),
)


def mutate_text(text, rng):
    """Returns `text` with one to three runs of tokens replaced."""
    tokens = re.findall(r"[\w.]+|.", text, re.DOTALL)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(tokens))
        replacement = rng.choice([*TOKENS, *rng.choices(tokens, k=9)])
        tokens[start : start + rng.choice([0, 1, 1, 1, 5, len(tokens)])] = [replacement]
    return "".join(tokens)


def mutate_tree(tree, rng, values=VALUES):
    """Replaces or removes one entry of `tree`, at any depth, in place."""
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.85:
        mutate_tree(tree[key], rng, values)
    elif rng.random() < 0.2:
        del tree[key]
    else:
        tree[key] = rng.choice(values)


def run_fuzz_trials(run_trial, iteration_factor=1.0):
    """Calls `run_trial` with seeded generators; it may raise only InputError.

    Some trials must succeed, or the mutations never get past the first validation.
    """
    outcomes = set()
    for seed in range(int(iteration_factor * ITERATION_COUNT)):
        try:
            run_trial(random.Random(seed))
            outcomes.add("accepted")
        except InputError:
            outcomes.add("rejected")
    assert outcomes == {"accepted", "rejected"}


def fuzz_table(text, read_table, path, iteration_factor=1.0):
    def run_trial(rng):
        path.write_text(mutate_text(text, rng), "utf-8")
        read_table(path)

    run_fuzz_trials(run_trial, iteration_factor)


def test_fuzz_points_table(tmp_path):
    path = tmp_path / "t.csv"
    views = [rigs.simulate_observations(2, camera_name=name) for name in "ab"]
    write_points(path, list(itertools.chain(*views)))
    fuzz_table(path.read_text(), read_points, path)


def test_fuzz_corners_table(tmp_path):
    rows = [(i, j, 10.0 * i, 10.1 * j) for i, j in np.ndindex(3, 3)]
    text = format_lines(("i", "j", "x_mm", "y_mm"), *rows)
    fuzz_table(text, lambda path: Scale(corners_mm=read_corners(path)), tmp_path / "t.csv", 3)


def test_fuzz_distances_table(tmp_path):
    corners_mm = Board("dots", (3, 3)).get_indices() * 10
    nominal_mm = scipy.spatial.distance.cdist(corners_mm, corners_mm)
    rows = [(a, b, nominal_mm[a, b], "") for a, b in itertools.combinations(range(9), 2)]
    text = format_lines(("corner_a", "corner_b", "distance_mm", "note"), *rows)
    fuzz_table(text, lambda path: read_distances(path, nominal_mm), tmp_path / "t.csv", 3)


@pytest.mark.parametrize("name", ["heights-and-masters", "two-cameras"])
def test_fuzz_pairs_table(name, tmp_path):
    calibration = store.load(CALIBRATION_PATH.with_stem(name))
    header = "x1", "y1", "x2", "y2", "right 1 x1", "right 1 y1", "note"
    text = format_lines(header, *[(300.5, 200, 340, 260, 270, 180, "a")] * 4)

    def measure_pairs(path):
        measure_table(calibration, path, tmp_path / "out.csv", 0.5, calibration.camera_names[0])

    fuzz_table(text, measure_pairs, tmp_path / "t.csv", 2)


def test_fuzz_masters_table(tmp_path):
    ring = Part(subtract_holes(make_disc(60), make_disc(25)), 30)
    save_image(tmp_path / "01.png", render_backlit_parts(ring, camera=SMALL_CAMERA))
    station = Station(store.load(CALIBRATION_PATH))
    text = "image,outer_mm,inner_mm,x,y\n01.png,60,25,320,240\n1,60.0,25.0,,\n"

    def apply_masters(path):
        with_masters(station.calibration, measure_masters(path, station, body=Body(0)))

    fuzz_table(text, apply_masters, tmp_path / "t.csv")


@pytest.mark.parametrize("layout", [*TABLES, "gauge results"])
def test_fuzz_study_table(layout, tmp_path):
    def summarise_studies(path):
        for study in read_studies(path, names="{operator}/{part}_{trial}"):
            format_summary(analyse(study))

    fuzz_table(TABLES.get(layout, GAUGE_RESULTS), summarise_studies, tmp_path / "t.csv")


@pytest.mark.parametrize("spec", ["chessboard:9x6", "dots", "charuco:5x7:DICT_6X6_250"])
def test_fuzz_board_spec(spec):
    def run_trial(rng):
        start = rng.randrange(len(spec) + 1)
        board = Board.parse(spec[:start] + rng.choice(TOKENS) + spec[start + rng.randrange(3) :])
        assert Board.parse(str(board)) == board

    run_fuzz_trials(run_trial, 5)


@pytest.mark.parametrize("path", CALIBRATION_PATHS, ids=format_test_id)
def test_fuzz_calibration_archive(path, tmp_path):
    def run_trial(rng):
        metadata, arrays = read_archive(path)
        name = rng.choice(list(arrays))
        array = arrays[name]
        if rng.random() < 0.4:
            arrays[name] = rng.choice(
                [
                    array.T,
                    array.ravel()[:1],
                    array * np.nan,
                    array * 0,
                    array.astype(str),
                    array[None],
                ]
            )
        else:
            mutate_tree(metadata, rng)
        np.savez(tmp_path / "c.npz", about=json.dumps(metadata), **arrays)
        calibration = store.load(tmp_path / "c.npz")
        camera = calibration.camera_names[0]
        calibration.distance({camera: [300, 200]}, {camera: [340, 260]}).format_pair(0)

    run_fuzz_trials(run_trial)


def test_corrupted_calibration_raises_or_loads_unchanged(tmp_path):
    expected_mm = store.load(CALIBRATION_PATH).get_camera().grid_points_mm
    path = tmp_path / "c.npz"

    def run_trial(rng):
        content = bytearray(CALIBRATION_PATH.read_bytes())
        content[rng.choice([rng.randrange(len(content)), rng.randrange(-300, 100)])] ^= 4
        path.write_bytes(content[: rng.choice([None, None, -9, 900])])
        assert np.array_equal(store.load(path).get_camera().grid_points_mm, expected_mm)

    run_fuzz_trials(run_trial, 2)


@pytest.mark.slow
@pytest.mark.parametrize("path", PLAN_PATHS, ids=format_test_id)
def test_fuzz_plan_file(path, tmp_path):
    document = tomllib.loads(path.read_text("utf-8"))
    if "outline" in document:
        document["outline"]["points"] = document["outline"]["points"][::4]
    text = tomlkit.dumps(document)
    toml_values = [value for value in VALUES if value not in (None, "\ud800")]
    station = Station(store.load(CALIBRATION_PATH) if document["unit"] == "mm" else None)
    camera = SMALL_CAMERA if station.calibration else rigs.MEDIUM_CAMERA
    photo = render_backlit_parts(make_bracket(), camera=camera)

    def run_trial(rng):
        tree = tomllib.loads(text)
        mutate_tree(tree, rng, toml_values)
        mutated_text = rng.choice([tomlkit.dumps(tree), mutate_text(text, rng)])
        (tmp_path / "p.toml").write_text(mutated_text, "utf-8")
        plan = plan_file.load(tmp_path / "p.toml")
        plan.gauge(station.shot(photo, plan.body))
        plan_file.save(plan, tmp_path / "p.toml")

    run_fuzz_trials(run_trial)


def post_request(server, action, body):
    """Calls the server's WSGI application, and returns its JSON reply or the error status."""
    environ = {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": f"/{server.url.split('/')[-2]}/{action}",
        "CONTENT_TYPE": "application/json",
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.input": io.BytesIO(body),
    }
    wsgiref.util.setup_testing_defaults(environ)
    statuses = []
    reply = b"".join(server.get_app()(environ, lambda status, *_: statuses.append(status)))
    assert statuses[0][:3] in ("200", "400"), environ["wsgi.errors"].getvalue()
    return json.loads(reply) if statuses[0].startswith("200") else {"error": statuses[0]}


@pytest.mark.slow
def test_fuzz_editor_requests(tmp_path):
    image = render_backlit_parts(make_bracket(), camera=SMALL_CAMERA)
    photo_path = save_image(tmp_path / "a.png", image)
    targets_mm = np.array([[-30, -18], [0, 18], [-15, 7], [15, -5], [0, -18.0]])
    targets_px = SMALL_CAMERA.project(targets_mm).tolist()

    def run_trial(rng):
        clicks = [{"x": x, "y": y, "radius_px": 6} for x, y in rng.sample(targets_px, 2)]
        tool = rng.choice(list(TOOLS))
        view = {
            "photo_id": rng.choice([0, 0, None]),
            "tool": tool,
            "clicks": clicks[: rng.randint(0, 1)],
        }
        feature = {"feature_id": rng.choice([*editor.document.features, "x"])}
        field = rng.choice(
            ["name", "nominal", "tolerance", "lower", "upper", "datums", "mmc", "of"]
        )
        text = rng.choice(TOKENS)
        action, command_arguments = rng.choice(
            [
                *[("add_click", {"click": clicks[1]})] * 4,
                *[("edit_feature", feature | {"field": field, "text": text})] * 3,
                ("edit_body", {"field": rng.choice(["thickness", "edges"]), "text": text}),
                ("edit_profile", {"field": rng.choice(["tolerance", "dust_size"]), "text": text}),
                ("delete_feature", feature),
                ("delete_datum", {"label": "A"}),
                ("suggest_plan", {"tolerance": text}),
                ("undo_command", {"revision": editor.history.revision}),
                *((name, {}) for name in ("finish_tool", "save_plan", "retrace_part")),
                *((name, {}) for name in ("upload_photo", "load_drawing", "poll")),
            ]
        )
        arguments = {"view": view, "arguments": command_arguments}
        # The enclosing list lets a mutation replace or remove the whole body.
        wrapped_arguments = [arguments]
        if rng.random() < 0.4:
            mutate_tree(wrapped_arguments, rng)
        body = json.dumps(wrapped_arguments)[1:-1].encode()
        if error := post_request(server, action, body).get("error"):
            raise InputError(action, error, "")

    station = Station(store.load(CALIBRATION_PATH))
    editor = PlanEditor(station, [photo_path], tmp_path / "plan.toml", Body(0))
    with EditorServer(editor) as server:
        editor.suggest_plan(View(photo_id=0), "")
        editor.save_plan()
        editor.history = History(editor.document)  # undoing must not remove the plan
        run_fuzz_trials(run_trial, 3)
        editor.save_plan()
    saved_plan = plan_file.load(tmp_path / "plan.toml")
    assert saved_plan.characteristics == editor.document.plan.characteristics
