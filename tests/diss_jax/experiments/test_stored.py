"""Models and work directories of every released format load, predict and resume unchanged."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from diss_jax.inference import model as models
from metrology_core.errors import InputError
from metrology_core.images import read_image
from metrology_core.io import workdir
from metrology_core.training.batches import load_batches_from_memory
from metrology_core.training.checkpoints import CheckpointStore
from metrology_core.training.loop import run_stage
from tests.helpers import run_command
from tests.training_helpers import assert_close, build_ten_fold_stage

STORED_DIRECTORY = Path(__file__).parents[2] / "stored/diss"
MODEL_PATHS = sorted(STORED_DIRECTORY.glob("model-*/*.npz"))
RUN_PATHS = sorted(STORED_DIRECTORY.glob("run-*/*.zip"))


def format_test_id(path):
    return f"{path.parent.name}/{path.name}"


def read_expected_record(path):
    return json.loads(path.with_suffix(".json").read_text("utf-8"))


def convert_to_json(record):
    return json.loads(json.dumps(record, default=lambda array: array.tolist()))


def build_model_record(model, image):
    """Returns JSON values: exact ones under `words`, and floating-point ones under `numbers`."""
    prediction = model.predict(image)
    if isinstance(model, models.MultiObjectModel):
        (detected,) = model.predict_objects(image).objects
        arrays = [detected.points_px, detected.sigma_px, [detected.score, detected.size_px]]
        exact_values = [model.keypoints, prediction.status, model.classes, detected.class_name]
        return convert_to_json({"words": exact_values, "numbers": arrays})
    exact_values = [
        model.keypoints,
        prediction.status,
        model.input_kind,
        list(model.uncertainty_by_kind),
        model.object_name,
        model.checks_input,
        model.beats_baseline,
        model.image_size,
    ]
    (output,) = model.compute_outputs([model.preprocess_image(image)])
    arrays = [prediction.points_px, prediction.sigma_px, *output]
    if model.stereo:
        photos = [image[..., 0] // 4 * (2 + light % 2) for light in range(len(model.stereo.lights))]
        arrays.append(model.stereo.surfaces(photos)[0].normals[::40, ::40])
    return convert_to_json({"words": exact_values, "numbers": arrays})


def finish_run(directory):
    """Resumes a stored run, and returns the L1 norm of each final parameter."""
    if (flags_path := directory / "flags.txt").exists():
        flags = flags_path.read_text().replace("FOLDER", str(directory)).splitlines()
        assert run_command("train", *flags, "--config.runtime.loader=memory") in (0, 1)
        (model_path,) = directory.rglob("model.npz")
        params = models.load(model_path).params
        params.pop("templates", None)  # templates are refitted, not resumed
    else:
        params, _ = run_stage(build_ten_fold_stage(), {}, directory, load_batches_from_memory, 10)
    return jax.tree.map(lambda leaf: float(np.abs(leaf).sum()), params)


def test_current_format_versions_have_fixtures():
    assert f"model-{models.FORMAT.version}" in {path.parent.name for path in MODEL_PATHS}
    assert f"run-{workdir.FORMAT_VERSION}" in {path.parent.name for path in RUN_PATHS}


@pytest.mark.slow
@pytest.mark.parametrize("path", MODEL_PATHS, ids=format_test_id)
def test_stored_model_matches_record_before_and_after_resaving(path, tmp_path):
    image = read_image(path.with_suffix(".png"))
    expected = read_expected_record(path)
    models.load(path).save(tmp_path / "resaved.npz")
    for model_path in (path, tmp_path / "resaved.npz"):
        record = build_model_record(models.load(model_path), image)
        assert record["words"] == expected["words"] and "ok" in record["words"][1]
        assert_close(record["numbers"], expected["numbers"], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("path", RUN_PATHS, ids=format_test_id)
def test_interrupted_run_resumes_to_recorded_parameters(path, tmp_path, monkeypatch):
    shutil.unpack_archive(path, tmp_path)
    stored_stages = {directory.name for directory in tmp_path.rglob("checkpoints/*")}
    saved_checkpoints = []
    original_save = CheckpointStore.save

    def record_and_save(store, step, *arguments):
        saved_checkpoints.append((store.directory.name, step))
        original_save(store, step, *arguments)

    monkeypatch.setattr(CheckpointStore, "save", record_and_save)
    actual, expected = finish_run(tmp_path), read_expected_record(path)
    for record in (actual, expected):
        record.pop("template_share", None)  # refitted with the templates
    assert_close(actual, expected, 1e-2)
    assert saved_checkpoints
    assert not [name for name, step in saved_checkpoints if name in stored_stages and step == 0]


def test_newer_model_or_workdir_format_is_rejected(tmp_path):
    arrays = dict(np.load(MODEL_PATHS[0]))
    metadata = json.loads(arrays.pop("about").item()) | {
        "format_version": models.FORMAT.version + 1
    }
    np.savez(tmp_path / "new.npz", about=json.dumps(metadata), **arrays)
    with pytest.raises(InputError, match=r"new\.npz.*format.*Upgrade"):
        models.load(tmp_path / "new.npz")
    (tmp_path / "run.json").write_text(json.dumps({"format_version": workdir.FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match=r"format.*Upgrade"), workdir.acquire_workdir(tmp_path, {}):
        pass


def test_12_bit_data_in_uint16_matches_8_bit_prediction():
    model = models.load(STORED_DIRECTORY / "model-1/published.npz")
    image = read_image(STORED_DIRECTORY / "model-1/published.png")
    prediction = model.predict(np.rint(image * (4095 / 255)).astype(np.uint16))
    assert prediction.status == ("ok", "ok")
    assert_close(prediction.points_px, model.predict(image).points_px, 1e-2)
