import contextlib
import shutil
import threading

import ezdxf
import pytest

from planar_jax.gauging.optics import Body, Station
from planar_jax.simulation import silhouettes
from planar_jax.simulation.silhouettes import make_bracket, make_disc
from planar_jax.web.editor import PlanEditor
from planar_jax.web.server import EditorServer
from planar_jax.web.views import View
from tests.helpers import save_image
from tests.planar_jax.rigs import build_exact_calibration, render_backlit_parts
from tests.planar_jax.web.sessions import GOOD, LARGE_BORE, POSES, SOURCE


@pytest.fixture(scope="package")
def photo_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    source = make_bracket(*POSES[SOURCE], 2)
    parts = {
        "<i>source.png": source,
        "chipped.png": source.cut_out(make_disc(3, 5 + 18.5j)),  # in the same fixture
        "unreadable.png": None,
        "large_bore.png": make_bracket(*POSES[LARGE_BORE], 2, bore_mm=14.3),
        "good.png": make_bracket(*POSES[GOOD], 2),
    }
    for name, part in parts.items():
        if part:
            save_image(directory / name, render_backlit_parts(part))
        else:
            (directory / name).write_text("no image")
    return [directory / name for name in parts]


@pytest.fixture(scope="package")
def drawing_path(tmp_path_factory):
    document = ezdxf.new(units=ezdxf.units.MM)
    corners = [(corner.real, -corner.imag) for corner in silhouettes.BRACKET_CORNERS_MM]
    document.modelspace().add_lwpolyline(corners, close=True)
    for diameter_mm, centre in (silhouettes.BRACKET_BORE_MM, silhouettes.BRACKET_HOLE_MM):
        document.modelspace().add_circle((centre.real, -centre.imag), diameter_mm / 2)
    path = tmp_path_factory.mktemp("drawing") / "bracket.dxf"
    document.saveas(path)
    return path


@pytest.fixture(scope="package")
def taught_plan_path(tmp_path_factory, photo_paths):
    path = tmp_path_factory.mktemp("taught") / "plan.toml"
    editor = PlanEditor(Station(build_exact_calibration()), photo_paths, path, Body(2))
    with contextlib.closing(editor):
        editor.suggest_plan(View(photo_id=SOURCE), "0.15")
        editor.save_plan()
    return path


@pytest.fixture
def plan_path(tmp_path):
    return tmp_path / "plan.toml"


@pytest.fixture
def open_editor(photo_paths, plan_path):
    """Returns a function that closes the last session, and starts another on `plan_path`."""
    with contextlib.ExitStack() as stack:

        def restart_editor(body=None, photos=photo_paths):
            stack.close()
            station = Station(build_exact_calibration())
            editor = PlanEditor(station, photos, plan_path, body or Body())
            return stack.enter_context(contextlib.closing(editor))

        yield restart_editor


@pytest.fixture
def editor(open_editor, taught_plan_path, plan_path):
    """A session on a saved plan that was taught on the photo `SOURCE`."""
    shutil.copy(taught_plan_path, plan_path)
    return open_editor()


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:

        def serve_editor(editor):
            server = stack.enter_context(EditorServer(editor))
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield serve_editor
