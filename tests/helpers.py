"""Small configs and synthetic data for the tests."""

import json
from pathlib import Path

import cv2
import jax
import numpy as np

from diss_jax import configs
from diss_jax.inference.export import export
from diss_jax.main import parse_arguments
from metrology_core.cli import application

SHARED_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"

TINY_OVERRIDES = {
    "method": "diss",
    "data.input_px": 72,
    "studs.types": "S",
    "studs.mm_per_px": 0.45,
    "studs.unlabelled": 8,
    "studs.alpha": 0.5,
    "studs.test": 5,
    "model.extractor_widths": (4, 8, 8),
    "model.regressor_widths": (8, 8, 8),
    "pretext.updates": 10,
    "pretext.batch_size": 2,
    "pretext.pair_batch_size": 2,
    "pretext.tile_px": 23,
    "regression.epochs": 6,
    "regression.frozen_epochs": 3,
    "regression.batch_size": 2,
    "runtime.loader": "memory",
    "runtime.workers": 1,
}


def build_tiny_config(overrides=None):
    """Returns a typed config that trains in seconds; of DISS, unless `overrides` sets `method`."""
    return configs.parse_config(configs.get_config(), TINY_OVERRIDES | (overrides or {}))


def build_tiny_flags(overrides=None):
    """Returns the flags that give the config of `build_tiny_config`."""
    values = TINY_OVERRIDES | (overrides or {})
    return [f"--config.{key}={value}" for key, value in values.items()]


def run_command(*arguments):
    """Runs a command line in this process and returns its exit code."""
    return application.run_command(parse_arguments(["diss_jax", *map(str, arguments)]))


def are_trees_equal(first, second):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, first, second)))


def save_image(path, rgb):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = rgb if rgb.ndim == 2 else rgb[..., [2, 1, 0, 3][: rgb.shape[-1]]]
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1].tobytes())
    return path


def render_blob(width, height, centre, sigma=0.08):
    """Returns a [height, width] Gaussian with a peak of 1; `sigma` is a fraction of `width`."""
    x, y = np.meshgrid(np.arange(width), np.arange(height))
    return np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * (sigma * width) ** 2))


def save_video(path, frames):
    height, width = frames[0].shape
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (width, height))
    for frame in frames:
        video.write(cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR))
    video.release()
    return path


def build_coco_labels(entries, keypoints=("base", "tip")):
    """Returns COCO content from (file name, width, height, x y visibility ...) entries."""
    return {
        "images": [
            {"id": index, "file_name": name, "width": width, "height": height}
            for index, (name, width, height, _) in enumerate(entries)
        ],
        "annotations": [
            {"image_id": index, "category_id": 7, "keypoints": list(entry[3])}
            for index, entry in enumerate(entries)
        ],
        "categories": [{"id": 7, "name": "stud", "keypoints": list(keypoints)}],
    }


def save_json(path, content):
    path.write_text(json.dumps(content))
    return path


def check_onnx_predictions(model, images):
    """Asserts that the ONNX export matches `predict` on grey images; returns the status set."""
    content = export(model, images[0].shape[::-1])
    import onnxruntime  # after `export`, which disables its telemetry

    session = onnxruntime.InferenceSession(content)
    statuses = set()
    status_names = json.loads(session.get_modelmeta().custom_metadata_map["statuses"])
    for image in images:
        points_px, sigma_px, codes = session.run(None, {"image": np.dstack([image] * 3)})
        expected = model.predict(image)
        assert tuple(status_names[code] for code in codes) == expected.status
        np.testing.assert_allclose(points_px, expected.points_px, rtol=0, atol=0.01)
        np.testing.assert_allclose(sigma_px, expected.sigma_px, rtol=0, atol=0.01)
        statuses.update(expected.status)
    return statuses
