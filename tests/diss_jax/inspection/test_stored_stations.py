"""A stations file of every released format still loads, and gives the positions that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from diss_jax.inspection import batch, stations, stations_schema
from metrology_core.images import read_image
from tests.helpers import save_image

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
STATIONS_PATHS = sorted(STORED_DIRECTORY.glob("diss/stations-*/stations.toml"))
IMAGE_SHAPE = (480, 640)  # that of the stored calibration


def write_capture(directory, lights, shift_px):
    """Writes Lambertian photos of the stored model's normal map, in both stud regions."""
    stud_map = read_image(STORED_DIRECTORY / "diss/model-1/published.png") / 127.5 - 1
    normals = np.tile([0.0, 0.0, 1.0], (*IMAGE_SHAPE, 1))
    for x, y in ((200 + shift_px, 150), (300, 220 + shift_px)):
        normals[y : y + 72, x : x + 72] = stud_map
    for index, light in enumerate(lights):
        photo = np.rint(40_000 * np.maximum(normals @ light, 0)).astype(np.uint16)
        save_image(directory / f"{index}.png", photo)


def inspect_rendered_part(stations_path):
    """Returns the result fields by `STATION/STUD`. Writes captures beside `stations_path`."""
    directory = stations_path.parent
    lights = np.loadtxt(directory / "lights.txt")
    write_capture(directory / "master", lights, 0)
    loaded_stations = stations.load(stations_path)
    for name in loaded_stations:
        write_capture(directory / "part" / name, lights, 3)
    ((_, results_by_station),) = batch.inspect(loaded_stations, [directory / "part"])
    return {
        f"{station_name}/{stud_name}": result._asdict()
        for station_name, results in results_by_station.items()
        for stud_name, result in results.items()
    }


def test_current_format_has_a_stored_file():
    directory_names = {path.parent.name for path in STATIONS_PATHS}
    assert f"stations-{stations_schema.FORMAT_VERSION}" in directory_names


@pytest.mark.parametrize("path", STATIONS_PATHS, ids=lambda path: path.parent.name)
def test_stored_stations_file_gives_recorded_positions(path, tmp_path):
    copy_directory = shutil.copytree(STORED_DIRECTORY, tmp_path / "stored")
    actual = inspect_rendered_part(copy_directory / path.relative_to(STORED_DIRECTORY))
    expected = json.loads(path.with_suffix(".json").read_text("utf-8"))
    assert list(actual) == list(expected)
    for key, fields in expected.items():
        # JSON has no NaN, so a value that does not apply is stored as null.
        positions = {
            name: np.nan if value is None else value
            for name, value in fields.items()
            if name.endswith("_mm")
        }
        actual_positions = {name: actual[key][name] for name in positions}
        assert actual_positions == pytest.approx(positions, abs=1e-3, nan_ok=True)
        # The recorded lean assumed the length, which these photos have no shadows to show.
        assert (actual[key]["status"], actual[key]["verdict"]) == ("no_shadow", "cannot tell")
