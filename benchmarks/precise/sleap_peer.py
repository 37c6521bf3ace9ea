"""Trains and scores sleap-nn's single-instance U-Net, in an environment that has sleap-nn.

    python sleap_peer.py DIRECTORY

`DIRECTORY/job.json` holds the keypoints, each split's images and points, and the settings that
differ between data sets. The result is written to `DIRECTORY/result.json`.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import sleap_io
from omegaconf import OmegaConf
from sleap_nn.inference.run import predict

_SLEAP_EXECUTABLE = Path(sys.executable).with_name("sleap-nn")
_PATCH_SIZES = (5, 7, 9, 11)
UNET = {"filters": 16, "max_stride": 16, "output_stride": 2}


def _build_overrides(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Returns overrides for sleap-nn's generated config: on a CPU it is far slower, no better."""
    geometric = "data_config.augmentation_config.geometric"
    return {
        "data_config.data_pipeline_fw": "torch_dataset_cache_img_memory",
        "data_config.use_same_data_for_val": True,
        "data_config.preprocessing.scale": settings["scale"],
        f"{geometric}.rotation_min": -settings["rotation_deg"],
        f"{geometric}.rotation_max": settings["rotation_deg"],
        f"{geometric}.translate_width": 0.1,
        f"{geometric}.translate_height": 0.1,
        f"{geometric}.translate_p": 1.0,
        "model_config.init_weights": settings["init"],
        "model_config.backbone_config.unet": UNET,
        "model_config.head_configs.single_instance.confmaps": {
            "sigma": settings["sigma"],
            "output_stride": UNET["output_stride"],
        },
        "trainer_config": {
            "train_data_loader": {"batch_size": 4},
            "val_data_loader": {"batch_size": 4},
            "enable_progress_bar": False,
            "visualize_preds_during_training": False,
            "min_train_steps_per_epoch": settings["epoch_steps"],
            "max_epochs": settings["epochs"],
            "ckpt_dir": str(directory),
            "run_name": "model",
            "zmq": {"controller_port": None, "publish_port": None},
            "optimizer": {"lr": settings["lr"]},
            "early_stopping": {"stop_training_on_plateau": False},
            "lr_scheduler": {
                "reduce_lr_on_plateau": None,
                "cosine_annealing_warmup": {
                    "warmup_epochs": 1,
                    "warmup_start_lr": settings["warmup_lr"],
                    "eta_min": 1e-5,
                },
            },
        },
    }


def _save_labels(split: dict[str, Any], keypoints: list[str], path: Path) -> None:
    video = sleap_io.Video.from_filename(split["images"])
    skeleton = sleap_io.Skeleton(keypoints)
    frames = [
        sleap_io.LabeledFrame(video, index, [sleap_io.Instance.from_numpy(points_px, skeleton)])
        for index, points_px in enumerate(map(np.array, split["points"]))
    ]
    sleap_io.Labels(frames).save(str(path))


def _train_model(job: dict[str, Any], directory: Path) -> float:
    """Trains the model of `job` in `directory`, and returns the training time in seconds."""
    labels_path = directory / "train.slp"
    config_path = directory / "config.yaml"
    _save_labels(job["train"], job["keypoints"], labels_path)
    command = [_SLEAP_EXECUTABLE, "config", labels_path, "--auto", "-o", config_path]
    subprocess.run(list(map(str, command)), check=True)
    config = OmegaConf.load(config_path)
    for key, value in _build_overrides(job["settings"], directory).items():
        OmegaConf.update(config, key, value)
    OmegaConf.save(config, config_path)
    start_time = time.monotonic()
    subprocess.run([_SLEAP_EXECUTABLE, "train", "--config", config_path], check=True)
    return time.monotonic() - start_time


def _measure_error_px(split: dict[str, Any], directory: Path, patch_size: int) -> float:
    # With no threshold every point gets a prediction, as when our models are scored.
    frames = predict(
        sleap_io.Video.from_filename(split["images"]),
        model_paths=[str(directory / "model")],
        backbone_ckpt_path=str(directory / "model/last.ckpt"),
        head_ckpt_path=str(directory / "model/last.ckpt"),
        peak_threshold=-1.0,
        integral_patch_size=patch_size,
    )
    predicted_px = np.array([frame.instances[0].numpy() for frame in frames])
    return float(np.nanmean(np.linalg.norm(predicted_px - np.array(split["points"]), axis=-1)))


def main(directory: Path) -> None:
    job = json.loads((directory / "job.json").read_text(encoding="utf-8"))
    timing_path = directory / "seconds.json"
    if not timing_path.exists():
        timing_path.write_text(json.dumps(_train_model(job, directory)))
    patch_size = min(
        _PATCH_SIZES, key=lambda size: _measure_error_px(job["train"], directory, size)
    )
    result = {
        "seconds": json.loads(timing_path.read_text()),
        "mean_error_px": _measure_error_px(job["test"], directory, patch_size),
    }
    (directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
