"""Trains and runs YOLO-pose, in an environment that has ultralytics, and no project code.

    python yolo_peer.py DIRECTORY

`DIRECTORY/job.json` holds the classes, the settings, the training images with their objects, and
the images to predict. Their detections and the frame rate are written to `detections.json`.
Training runs on one thread for a given CPU time, so that other processes cannot shorten it.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

DIRECTORY = Path(sys.argv[1]).resolve()
# ultralytics reads these on import. Offline, it sends no analytics and checks for no update.
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(DIRECTORY)}

import cv2  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import torchvision  # noqa: E402
import ultralytics  # noqa: E402
from huggingface_hub import hf_hub_download  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

_TILE_PX = 256  # whole frames are mostly background, and would allow only a few steps
_TILE_COUNT = 960
_OBJECT_TILE_FRACTION = 0.8
_BATCH_SIZE = 8
_WARMUP_FRACTION = 0.05
_MIN_SCORE = 0.02
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
# YOLO11n's neck and pose head, on the first three stages of a ResNet-18.
_RESNET_MODEL = {
    "backbone": [
        [-1, 1, "TorchVision", [256, "resnet18", None, True, 3, True]],
        [0, 1, "Index", [128, 6]],
        [0, 1, "Index", [256, 7]],
    ],
    "head": [
        [-1, 1, "C3k2", [128, False]],
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 1], 1, "Concat", [1]],
        [-1, 1, "C3k2", [64, False]],
        [-1, 1, "Conv", [64, 3, 2]],
        [[-1, 3], 1, "Concat", [1]],
        [-1, 1, "C3k2", [128, False]],
        [[6, 9], 1, "Pose", ["nc", "kpt_shape"]],
    ],
}


def _write_tiles(images: list[dict[str, Any]], scale: float) -> None:
    """Writes random tiles of the scaled training images, with YOLO-pose label files."""
    rng = np.random.default_rng(0)
    for name in ("images", "labels"):
        (DIRECTORY / name).mkdir(exist_ok=True)
    for image_index, image in enumerate(images):
        pixels = cv2.resize(np.asarray(cv2.imread(image["path"])), None, fx=scale, fy=scale)
        size = np.array(pixels.shape[1::-1])
        boxes = scale * (np.reshape(image["boxes"], (-1, 2, 2)) + 0.5)
        centres = scale * (np.array(image["centres"]) + 0.5)
        for tile_index in range(_TILE_COUNT // len(images)):
            corner = rng.uniform(0, size - _TILE_PX)
            if rng.random() < _OBJECT_TILE_FRACTION:
                corner = rng.choice(centres) - rng.uniform(0.2, 0.8, 2) * _TILE_PX
            x, y = corner = corner.clip(0, size - _TILE_PX).astype(int)
            name = f"{image_index}_{tile_index}"
            tile = pixels[y : y + _TILE_PX, x : x + _TILE_PX]
            cv2.imwrite(str(DIRECTORY / f"images/{name}.bmp"), tile)
            tile_boxes = ((boxes - corner) / _TILE_PX).clip(0, 1)
            objects = zip(image["classes"], tile_boxes, (centres - corner) / _TILE_PX, strict=True)
            lines = [
                " ".join(map(str, [class_index, *box.mean(axis=0), *(box[1] - box[0]), *centre]))
                for class_index, box, centre in objects
                if ((centre > 0) & (centre < 1)).all()
            ]
            (DIRECTORY / f"labels/{name}.txt").write_text("\n".join(lines))
    (DIRECTORY / "val.txt").write_text("./images/0_0.bmp")


def _load_imagenet_backbone(trainer: Any) -> None:
    resnet = torchvision.models.resnet18()
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    # ultralytics gives inputs from 0 to 1, so ImageNet's normalisation moves into the first layers.
    with torch.no_grad():
        resnet.conv1.weight /= torch.tensor(_IMAGENET_STD)[:, None, None]
        resnet.bn1.running_mean += resnet.conv1.weight.sum((2, 3)) @ torch.tensor(_IMAGENET_MEAN)
    state = torch.nn.Sequential(*list(resnet.children())[:-3]).state_dict()
    for model in (trainer.model, trainer.ema.ema):
        model.model[0].m.load_state_dict(state)


def _train_model(job: dict[str, Any]) -> None:
    settings = job["settings"]
    _write_tiles(job["train"], settings["scale"])
    data = {"path": str(DIRECTORY), "train": "images", "val": "val.txt", "names": job["classes"]}
    (DIRECTORY / "data.yaml").write_text(json.dumps(data | {"kpt_shape": [1, 2], "flip_idx": [0]}))
    if settings["model"] == "resnet18":
        model_path = DIRECTORY / "resnet18-pose.yaml"
        model_path.write_text(json.dumps(_RESNET_MODEL | {"nc": 2, "kpt_shape": [1, 2]}))
        model = ultralytics.YOLO(model_path, task="pose")
        model.add_callback("on_pretrain_routine_end", _load_imagenet_backbone)
    else:
        model = ultralytics.YOLO(f"{settings['model']}-pose.yaml")
    start_times = []

    def apply_schedule(trainer: Any) -> None:
        """Sets a linear warm-up and decay over `cpu_seconds`, counted from the first step."""
        torch.set_num_threads(1)
        start_times.append(time.process_time())
        progress = (start_times[-1] - start_times[0]) / job["cpu_seconds"]
        factor = max(min(progress / _WARMUP_FRACTION, 1 - progress), 0.01)
        for group in trainer.optimizer.param_groups:
            group["lr"] = factor * settings["learning_rate"]
        trainer.stop = progress >= 1

    model.add_callback("on_train_batch_start", apply_schedule)
    model.train(
        data=DIRECTORY / "data.yaml",
        project=DIRECTORY,
        name="run",
        exist_ok=True,
        device="cpu",
        imgsz=_TILE_PX,
        epochs=10_000,
        batch=_BATCH_SIZE,
        nbs=_BATCH_SIZE,  # no gradient accumulation
        optimizer="AdamW",
        warmup_epochs=0,
        mosaic=0,  # the tiles are already random crops
        scale=0.3,
        flipud=0.5,
        hsv_h=0.1,
        freeze=settings.get("frozen_layers"),
        pretrained=False,
        deterministic=False,
        amp=False,
        val=False,
        plots=False,
    )
    (DIRECTORY / "steps.json").write_text(json.dumps(len(start_times)))


def _predict_images(job: dict[str, Any]) -> dict[str, Any]:
    """Returns each image's [class, score, x, y] rows, and the median rate on decoded frames."""
    model = ultralytics.YOLO(DIRECTORY / "run/weights/last.pt")
    detections = {}
    durations = []
    for path in job["predict"]:
        pixels = np.asarray(cv2.imread(path))
        side_px = 32 * round(job["settings"]["scale"] * max(pixels.shape) / 32)
        options = {"imgsz": side_px, "conf": _MIN_SCORE, "iou": 0.4, "agnostic_nms": True}
        start_time = time.perf_counter()
        (result,) = model.predict(pixels, verbose=False, **options)
        durations.append(time.perf_counter() - start_time)
        # ultralytics limits itself to one thread fewer than the cores, which would halve its rate.
        torch.set_num_threads(job["thread_count"])
        columns = [result.boxes.cls, result.boxes.conf, result.keypoints.xy[:, 0] - 0.5]
        detections[path] = np.column_stack(columns).tolist()
    return {"detections": detections, "frames_per_second": 1 / statistics.median(durations)}


def main() -> None:
    job = json.loads((DIRECTORY / "job.json").read_text(encoding="utf-8"))
    ultralytics.settings.update({"sync": False})
    # With these files present no font is downloaded. Nothing is plotted.
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):
        (ultralytics.utils.USER_CONFIG_DIR / name).touch()
    if not (DIRECTORY / "steps.json").exists():
        _train_model(job)
    (DIRECTORY / "detections.json").write_text(json.dumps(_predict_images(job)))


if __name__ == "__main__":
    main()
