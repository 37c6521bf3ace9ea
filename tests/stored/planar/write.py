"""Writes a tiny file of each kind in the current format, and records its measurements.

    python -m tests.stored.planar.write

Run it once for each new format version. The files of earlier versions are never rewritten.
"""

import dataclasses
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import ezdxf
import numpy as np

from benchmarks.planar import scenes
from metrology_core.config import override_config
from planar_jax import configs
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.scale import Scale
from planar_jax.calibration import store
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.heights import Heights
from planar_jax.gauging import plan_file
from planar_jax.gauging.master_sizes import measure_masters
from planar_jax.gauging.masters import with_masters
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.geometry.shapes import Point
from planar_jax.metric_map import map_sampling
from planar_jax.simulation import rig
from planar_jax.simulation.silhouettes import Part, make_bracket, make_disc, subtract_holes
from planar_jax.web.editor import PlanEditor
from planar_jax.web.storage import DRAFT_VERSION
from tests.helpers import save_image
from tests.planar_jax import rigs
from tests.planar_jax.test_stored import (
    CAMERAS,
    STORED_DIRECTORY,
    build_calibration_record,
    build_plan_record,
)


def _calibrate_with_master(directory, camera, calibration):
    washer = Part(subtract_holes(make_disc(60), make_disc(25)), 30)
    save_image(directory / "master.png", rigs.render_backlit_parts(washer, camera=camera))
    table_path = directory / "masters.csv"
    table_path.write_text("image,outer_mm,inner_mm\nmaster.png,60,25")
    return with_masters(
        calibration, measure_masters(table_path, Station(calibration), body=Body(0))
    )[0]


def build_calibrations(directory):
    """Returns the calibrations by file stem. `directory` receives temporary photos."""
    camera = CAMERAS[""]
    photos = detect_photos(rigs.save_photos(directory / "board", 8), rigs.BOARD)
    heights = Heights([camera.centre_mm[2]], board_mm=0.1)
    board_calibration = calibrate(photos, Scale(10, 0.01), heights=heights).calibration
    two_camera_photos = [
        photo
        for name in ("left", "right.1")
        for photo in rigs.simulate_observations(6, CAMERAS[name], camera_name=name)
    ]
    photos_without_size = [
        dataclasses.replace(photo, image_size=None)
        for photo in rigs.simulate_observations(6, camera)
    ]
    small_board = rig.PrintedBoard(dataclasses.replace(rigs.BOARD, size=(4, 3)), 20)
    small_board_photos = rigs.simulate_observations(5, camera, small_board)
    telecentric_camera = rig.Camera(0, 0, 0, 0, brown_coefficients=(0.0,) * 5, size=camera.size)
    return {
        "heights-and-masters": _calibrate_with_master(directory, camera, board_calibration),
        "two-cameras": calibrate(two_camera_photos, 10).calibration,
        "points": calibrate(photos_without_size, 10).calibration,
        "telecentric": _calibrate_with_master(directory, telecentric_camera, None),
        "network": calibrate(small_board_photos, 20, "mlp", steps=2000).calibration,
    }


def build_plans():
    """Returns the plans by file stem."""
    image = rigs.render_backlit_parts(make_bracket(height_mm=2))
    shot = Station(rigs.build_exact_calibration()).shot(image, Body(2, "dark", 0.03))
    plan = scenes.teach_bracket_plan(shot, rigs.MEDIUM_CAMERA)
    line = plan.shapes["line_1"]
    shapes = {
        "arc": dataclasses.replace(plan.shapes["circle_1"], start_deg=20.0, span_deg=200.0),
        "point": Point(line.position, line.normal, 1.5),
    }
    characteristics = {
        "Ø 구멍": Characteristic("radius", ("arc",), lower=6.8, upper=7.2),
        "across": Characteristic("distance", ("point", "line_2"), 36.0, lower=35.5),
        "offset": Characteristic("concentricity", ("circle_1", "arc"), tolerance=0.3),
    }
    plan = dataclasses.replace(
        plan,
        shapes=plan.shapes | shapes,
        characteristics=plan.characteristics | characteristics,
        search_range=1.5,
        profile=dataclasses.replace(plan.profile, dust_size=0.2),
        either_side=True,
    )
    uncalibrated_shot = Station().shot(rigs.render_backlit_parts(make_bracket()))
    return {"millimetres": plan, "pixels": Teacher(uncalibrated_shot).first_plan(2.0)}


def _write_fixtures(directory, suffix, objects_by_stem, format_module, build_record):
    directory.mkdir()
    for stem, stored_object in objects_by_stem.items():
        path = directory / f"{stem}{suffix}"
        format_module.save(stored_object, path)
        record = build_record(format_module.load(path))
        text = json.dumps(record, ensure_ascii=False, default=np.ndarray.tolist)
        path.with_suffix(".json").write_text(text + "\n", "utf-8")


def _write_draft(directory):
    """Writes the draft of a washer's plan that was never saved."""
    document = ezdxf.new(units=ezdxf.units.MM)
    for radius_mm in (10, 4):
        document.modelspace().add_circle((0, 0), radius_mm)
    drawing = io.StringIO()
    document.write(drawing)
    station = Station(rigs.build_exact_calibration())
    editor = PlanEditor(station, [], directory / "plan.toml", Body(2))
    editor.load_drawing("washer.dxf", drawing.getvalue().encode(), "0.15")
    editor.close()


def main():
    if not (draft_directory := STORED_DIRECTORY / f"draft-{DRAFT_VERSION}").exists():
        _write_draft(draft_directory)
    plan_directory = STORED_DIRECTORY / f"plan-{plan_file.FORMAT_VERSION}"
    if not plan_directory.exists():
        _write_fixtures(plan_directory, ".toml", build_plans(), plan_file, build_plan_record)
    calibration_directory = STORED_DIRECTORY / f"calibration-{store.FORMAT.version}"
    if not calibration_directory.exists():
        tiny_config = override_config(configs.two_views(), {"model.widths": (16, 8)})
        with (
            tempfile.TemporaryDirectory() as directory,
            mock.patch.multiple(
                map_sampling, _MAP_CELL_COUNT=20, _COVARIANCE_CELL_COUNT=8, _MAX_COMPONENTS=12
            ),
            mock.patch.object(configs, "two_views", lambda: tiny_config),
        ):
            calibrations = build_calibrations(Path(directory))
        _write_fixtures(
            calibration_directory, ".npz", calibrations, store, build_calibration_record
        )


if __name__ == "__main__":
    main()
