"""Letterboxing and its coordinate transform."""

import numpy as np
import pytest

from diss_jax import geometry
from metrology_core.images import convert_to_uint16
from tests.helpers import render_blob


@pytest.mark.parametrize("seed", range(20))
def test_letterbox_transform_matches_resampled_pixels(seed):
    rng = np.random.default_rng(seed)
    width = rng.integers(50, 700)
    size = np.array([width, round(width * rng.uniform(0.6, 1.7))])
    centre = rng.uniform(0.4, 0.6, 2) * size
    image = convert_to_uint16(np.dstack([render_blob(*size, centre, 0.04)] * 3))
    letterboxed = geometry.letterbox_image(image, 128)

    # A high power suppresses the padding, which has the image's mean brightness.
    weights = (letterboxed[..., 0] / 65535) ** 4
    centroid = [np.average(axis, weights=weights) for axis in np.meshgrid(*[np.arange(128)] * 2)]
    input_from_image = geometry.compute_letterbox_transform(size, 128)
    input_points = input_from_image(centre[None])
    np.testing.assert_allclose(input_points[0], centroid, atol=0.05)
    np.testing.assert_allclose(input_from_image.invert()(input_points)[0], centre)


def test_letterbox_preserves_16_bit_image_of_input_size():
    image = np.random.default_rng(0).integers(0, 65536, (128, 128, 3), np.uint16)
    np.testing.assert_array_equal(geometry.letterbox_image(image, 128), image)


def test_letterbox_keeps_one_row_at_extreme_aspect_ratio():
    assert (geometry.letterbox_image(np.full((1, 900, 3), 255, np.uint8), 128) == 65535).all()
