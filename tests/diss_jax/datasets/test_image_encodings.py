"""Training examples are independent of the encoding of their image files."""

import numpy as np
import pytest

from diss_jax import configs
from diss_jax.datasets.file_source import build_file_source
from diss_jax.datasets.files import Files
from diss_jax.methods.registry import get_method
from diss_jax.photometry import encode_normals
from diss_jax.simulation.render import LIGHTS
from metrology_core.images import convert_to_uint16, convert_to_unit_range
from tests.diss_jax.image_encodings import ENCODINGS, reencode_images
from tests.helpers import render_blob, save_image


def load_split_images(directory):
    """Returns the input kind, and the labelled, aligned and unlabelled images from 0 to 1."""
    # The image names have no suffix, so they match any encoding.
    rows = "".join(f"maps/{name},tip,30,25\n" for name in "ab")
    labels_path = directory / "labels.csv"
    labels_path.write_text(f"image,keypoint,x,y\n{rows}")
    files = Files(labels_path, photos=directory / "photos", unlabelled=[directory / "photos"])
    config = configs.parse_config(configs.get_config())
    source = build_file_source(files, config.data, get_method(config).get_data_requirements(config))
    splits = [
        source.generate_examples("labelled"),
        source.generate_examples("aligned"),
        source.streams["unlabelled"](),
    ]
    images = [np.array([example.image for example in split]) for split in splits]
    return source.metadata.input_kind, list(map(convert_to_unit_range, images))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_examples_are_independent_of_image_encoding(tmp_path, encoding):
    original = tmp_path / "original"
    reencoded = tmp_path / "스터드 é"
    for name, centre in {"a": (30, 25), "b": (33, 20)}.items():
        y_gradient, x_gradient = np.gradient(6 * render_blob(64, 48, centre, 0.15))
        normals = np.dstack([-x_gradient, y_gradient, np.ones_like(y_gradient)])
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
        save_image(original / f"maps/{name}.png", convert_to_uint16(encode_normals(normals)))
        capture_directory = original / "photos" / name
        for index, light in enumerate(LIGHTS[:3]):
            save_image(capture_directory / f"{index}.png", np.uint8(250 * normals @ light))
        reencode_images(encoding, capture_directory.iterdir(), reencoded / "photos" / name)
    map_encoding = "bmp" if encoding == "palette" else encoding
    reencode_images(map_encoding, (original / "maps").iterdir(), reencoded / "maps")

    _, expected_splits = load_split_images(original)
    input_kind, actual_splits = load_split_images(reencoded)
    assert input_kind == "normals"
    for expected, actual in zip(expected_splits, actual_splits, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.02 if encoding == "jpeg" else 0.002)
