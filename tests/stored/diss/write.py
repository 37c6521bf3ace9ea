"""Writes a tiny model and an interrupted run of each kind, with their expected results.

    python -m tests.stored.diss.write

Run it once for each new format version. The files of earlier ones stay as they are.
"""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from diss_jax.datasets.rendered_source import render_stud_frames
from diss_jax.inference import model as models
from diss_jax.photometry.stereo import Stereo
from diss_jax.simulation import meshes, render
from diss_jax.simulation.scenes import Camera
from metrology_core.images import read_image
from metrology_core.io import workdir
from metrology_core.training.checkpoints import CheckpointStore
from tests.diss_jax.experiments.test_stored import STORED_DIRECTORY, build_model_record, finish_run
from tests.diss_jax.methods.test_precise_training import render_frame
from tests.diss_jax.multi_object_scenes import render_scene, write_scenes
from tests.helpers import build_coco_labels, build_tiny_flags, run_command, save_image, save_json

IMAGE_SIZE = (72, 96)


class SimulatedInterrupt(BaseException):
    """Ends a run just after a checkpoint, bypassing the handlers of `Exception`."""


def write_flags(directory, flags):
    (directory / "flags.txt").write_text("\n".join([*flags, "--workdir=FOLDER/run"]))


def write_diss_inputs(directory):
    flags = build_tiny_flags({"runtime.checkpoint_every": 3, "regression.epochs": 20})
    write_flags(directory, flags)


def write_precise_inputs(directory):
    entries = []
    for index in range(6):
        image, points_px = render_frame(index, size=IMAGE_SIZE)
        save_image(directory / f"{index}.png", image)
        entries.append(
            (f"{index}.png", *IMAGE_SIZE, np.c_[points_px + 0.5, (2, 2)].ravel().tolist())
        )
    save_json(directory / "labels.json", build_coco_labels(entries, ("발", "tête")))
    overrides = {
        "steps": 600,
        "rounds": 1,
        "views": 1,
        "template_steps": 1,
        "widths": (8, 8),
        "depth": 0,
    }
    flags = [f"--config.precise.{key}={value}" for key, value in overrides.items()]
    flags += ["--config.runtime.checkpoint_every=385", "--labels=FOLDER/labels.json"]
    write_flags(directory, flags)


def archive_interrupted_run(directory, stage_name, step, archive_path):
    """Archives `directory` just after the checkpoint of `step`, and records the finished run."""
    original_save = CheckpointStore.save

    def save_and_interrupt(store, saved_step, *arguments):
        original_save(store, saved_step, *arguments)
        if (store.directory.name, saved_step) == (stage_name, step):
            raise SimulatedInterrupt

    with (
        mock.patch.object(CheckpointStore, "save", save_and_interrupt),
        contextlib.suppress(SimulatedInterrupt),
    ):
        finish_run(directory)
    for scalars_directory in list(directory.rglob("tensorboard")):  # file names hold the host name
        shutil.rmtree(scalars_directory)
    for marker_path in directory.rglob("commit_success.txt"):  # each holds an absolute path
        marker_path.write_text("")
    shutil.make_archive(archive_path, "zip", directory)
    save_json(archive_path.with_suffix(".json"), finish_run(directory))


def write_model_fixture(path, model, image):
    model.save(path)
    arrays = dict(np.load(path))
    for name in arrays:  # quantised values compress to a fraction of the size
        if name.endswith(("templates/mean", "templates/window", "templates/weights")):
            quantum = np.abs(arrays[name]).max() / 15
            arrays[name] = np.round(arrays[name] / quantum) * quantum
    np.savez_compressed(path, **arrays)
    image = read_image(save_image(path.with_suffix(".png"), image))
    save_json(path.with_suffix(".json"), build_model_record(models.load(path), image))


def write_multi_object_fixture(path, directory):
    labels_path = write_scenes(directory, dict.fromkeys(range(8), (0, 0, 1, 1, 1)) | {8: ()})
    overrides = {"steps": 400, "rounds": 1, "template_steps": 2, "widths": (12, 16), "depth": 1}
    flags = [f"--config.precise.{key}={value}" for key, value in overrides.items()]
    flags += [f"--labels={labels_path}", "--config.runtime.loader=memory"]
    assert run_command("train", *flags, f"--workdir={directory / 'run'}") == 0
    write_model_fixture(path, models.load(directory / "run"), render_scene(9, (0,))[0])


def write_model_fixtures(output_directory, runs_directory):
    precise_model = models.load(runs_directory / "precise/run")
    write_model_fixture(
        output_directory / "precise.npz", precise_model, render_frame(9, size=IMAGE_SIZE)[0]
    )
    (stud,) = render_stud_frames(meshes.build_stud("S"), 0, Camera(72, 0.45), "stored", None)
    light_count = len(render.LIGHTS)
    gains = np.linspace(0.8, 1.2, 3 * light_count).reshape(-1, 3)
    flat_field = np.full((light_count, 24, 24), 1.1)
    stereo = Stereo(render.LIGHTS, "robust", gains, 1.2, np.full((72, 72), 3, "u1"), flat_field)
    model = models.load(runs_directory / "published/run/S")
    model = dataclasses.replace(model, stereo=stereo, beats_baseline=True)
    write_model_fixture(output_directory / "published.npz", model, (stud.image >> 8).astype("u1"))


def write_fixtures(temporary_directory):
    archive_directory = STORED_DIRECTORY / f"run-{workdir.FORMAT_VERSION}"
    if archive_directory.exists():
        archive_directory = temporary_directory
    archive_directory.mkdir(exist_ok=True)
    for name, write_inputs, stage_name, step in [
        ("published", write_diss_inputs, "regression", 30),
        ("precise", write_precise_inputs, "round1", 385),
        ("folds", None, "mlp", 20),
    ]:
        run_directory = temporary_directory / name
        run_directory.mkdir()
        if write_inputs:
            write_inputs(run_directory)
        archive_interrupted_run(run_directory, stage_name, step, archive_directory / name)
    model_directory = STORED_DIRECTORY / f"model-{models.FORMAT.version}"
    if not model_directory.exists():
        model_directory.mkdir()
        write_model_fixtures(model_directory, temporary_directory)
        write_multi_object_fixture(
            model_directory / "multi_object.npz", temporary_directory / "all"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name:
        write_fixtures(Path(directory_name))
