"""A `normals.json` of every released format still loads, and reproduces its normal map."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from diss_jax.photometry import captures, manifest
from diss_jax.photometry.batch import write_normals
from metrology_core.images import read_image

STORED_DIRECTORIES = sorted((Path(__file__).parents[2] / "stored/diss").glob("normals-*"))

for_each_format = pytest.mark.parametrize(
    "directory", STORED_DIRECTORIES, ids=lambda directory: directory.name
)


def test_current_format_has_a_stored_manifest():
    directory_names = {directory.name for directory in STORED_DIRECTORIES}
    assert f"normals-{manifest.FORMAT_VERSION}" in directory_names


@for_each_format
def test_stored_settings_reproduce_stored_map(directory):
    map_path = directory / "maps/capture.png"
    stereo = manifest.load_recorded_stereo(map_path)
    (surface,) = stereo.read(captures.photos_in(directory / "capture"))
    np.testing.assert_allclose(surface.image.astype(int), read_image(map_path), atol=2)


@for_each_format
def test_adding_a_map_preserves_stored_settings(directory, tmp_path):
    maps_directory = shutil.copytree(directory / "maps", tmp_path / "maps")
    expected = json.loads((maps_directory / "normals.json").read_text())
    stereo = manifest.load_recorded_stereo(maps_directory / "capture.png")
    capture_directory = shutil.copytree(directory / "capture", tmp_path / "other")
    write_normals(stereo, captures.find_captures([capture_directory]), maps_directory)
    actual = json.loads((maps_directory / "normals.json").read_text())
    assert list(actual.pop("sha256")) == ["other.png"]
    assert actual == expected | {"maps": ["capture.png", "other.png"]}
