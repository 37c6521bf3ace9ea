"""The vectorised path of `predict_all` agrees with preprocessing each image on the host."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

from diss_jax.inference import batching
from diss_jax.inference.model import Model, load
from metrology_core.images import read_image

MODEL_DIRECTORY = Path(__file__).parents[2] / "stored/diss/model-1"


def load_model_and_inputs(name):
    """Returns a stored model, and uint8 inputs: its image at 7 shifts, then 3 other images."""
    model = load(MODEL_DIRECTORY / f"{name}.npz")
    image = model.preprocess_image(read_image(MODEL_DIRECTORY / f"{name}.png")).image // 257
    vectors = np.random.default_rng(0).standard_normal(image.shape)
    normal_map = 127.5 * (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True) + 1)
    grey_noise = 100 + vectors[..., [0, 0, 0]]
    blank = np.broadcast_to((10, 20, 30), image.shape)
    shifted = [np.roll(image, shift, axis=1) for shift in range(7)]
    return model, np.stack([*shifted, normal_map, grey_noise, blank]).astype(np.uint8)


def check_against_host_path(model, images, predictions):
    expected = model.predict_preprocessed([model.preprocess_image(image) for image in images])
    for actual, reference in zip(predictions, expected, strict=True):
        assert actual.status == reference.status
        np.testing.assert_allclose(actual.points_px, reference.points_px, rtol=0, atol=1e-3)
        np.testing.assert_allclose(actual.sigma_px, reference.sigma_px, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["precise", "published"])
def test_array_of_mixed_kinds_matches_host_path(name):
    model, images = load_model_and_inputs(name)
    predictions = model.predict_all(images)
    check_against_host_path(model, images, predictions)
    statuses = [prediction.status[0] for prediction in predictions]
    assert set(statuses[:7]) == {"ok"}
    assert statuses[-1] == "blank"


@pytest.mark.slow
def test_unchecked_and_unsupported_kinds_match_host_path():
    model, images = load_model_and_inputs("published")
    uncertainty = model.uncertainty_by_kind[model.input_kind]
    model = dataclasses.replace(
        model, input_kind="normals", uncertainty_by_kind={"normals": uncertainty}
    )
    for checks_input, expected_status in ((True, "expected_normals"), (False, "ok")):
        model = dataclasses.replace(model, checks_input=checks_input)
        predictions = model.predict_all(images)
        check_against_host_path(model, images, predictions)
        assert predictions[-2].status[0] == expected_status
        assert predictions[-3].status[0] == "ok"


@pytest.mark.slow
def test_mixed_sizes_and_bit_depths_keep_their_order():
    model, inputs = load_model_and_inputs("published")
    twelve_bit = np.rint(inputs[2] * (4095 / 255)).astype(np.uint16)
    images = [inputs[0], inputs[1][:-9], twelve_bit, inputs[3], inputs[4][..., 0], inputs[-1]]
    check_against_host_path(model, images, model.predict_all(images))
    assert model.predict_all([]) == model.predict_all(inputs[:0]) == []


def test_iterator_may_reuse_its_buffer():
    model, images = load_model_and_inputs("published")
    buffer = np.empty_like(images[0])

    def generate_frames():
        for image in images:
            buffer[:] = image
            yield buffer

    check_against_host_path(model, images, model.predict_all(generate_frames()))


def test_each_chunk_is_one_dispatch_with_one_transfer_each_way(monkeypatch):
    model, images = load_model_and_inputs("published")
    model = dataclasses.replace(model, params=jax.device_get(model.params))
    images = np.concatenate([images, images])
    predict_chunk = batching._check_and_predict_chunk
    calls = []

    def record_call(network, classifier, *arguments):
        result = predict_chunk(network, classifier, *arguments)
        leaves = jax.tree.leaves(arguments)
        host_dtypes = [leaf.dtype for leaf in leaves if not isinstance(leaf, jax.Array)]
        calls.append((host_dtypes, len(jax.tree.leaves(result))))
        return result

    monkeypatch.setattr(batching, "_check_and_predict_chunk", record_call)
    monkeypatch.delattr(Model, "preprocess_image")
    monkeypatch.setattr(batching, "is_accelerator", lambda: False)
    assert len(model.predict_all(images)) == 20
    assert calls == [([np.uint8], 1)] * 3
