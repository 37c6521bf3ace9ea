"""A file that may hold a part's photos is never skipped by `inspect` or `predict`."""

import types

import numpy as np
import pytest

from diss_jax.inference.media import read_media_frames
from diss_jax.inspection.parts import find_parts
from diss_jax.photometry.stereo import Stereo
from diss_jax.simulation.render import LIGHTS
from tests.helpers import save_image


@pytest.fixture
def unread_paths(tmp_path):
    """Two files beside the capture `00/left`."""
    for index in range(len(LIGHTS)):
        save_image(tmp_path / f"00/left/{index}.png", np.full((16, 16), 99, np.uint8))
    paths = [tmp_path / "01.mp4", tmp_path / "02.zip"]
    for path in (*paths, tmp_path / "00/left/Thumbs.db", tmp_path / "normals.npy"):
        path.write_bytes(bytes(64))
    return paths


@pytest.mark.parametrize("station_names", [["left", "right"], ["only"]])
def test_unread_file_is_a_part_without_photos(tmp_path, unread_paths, station_names):
    parts = find_parts(station_names, [tmp_path])
    assert len(parts) == 3
    assert [path for path, photos in parts.items() if not any(photos.values())] == unread_paths


def test_unread_file_beside_captures_is_an_unreadable_frame(tmp_path, unread_paths):
    model = types.SimpleNamespace(stereo=Stereo(LIGHTS, "least_squares"), input_kind="normals")
    frames = {frame.info.image: frame.pixels for frame in read_media_frames(model, [tmp_path])}
    assert frames.pop(str(tmp_path / "00/left")).shape == (16, 16, 3)
    assert frames == dict.fromkeys(map(str, unread_paths))
