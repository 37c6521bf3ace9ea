"""sleap-nn's inference, from arrays to refined peaks. It runs in sleap-nn's own environment.

The U-Net is the batch that `benchmarks.precise.sleap_peer` trains. Its time does not depend on its
weights, so they are left random.
"""

import functools

import numpy as np
import torch
from omegaconf import OmegaConf
from sleap_nn.architectures.model import Model
from sleap_nn.config.model_config import SingleInstanceConfMapsConfig, UNetConfig
from sleap_nn.inference.layers.backends.torch_backend import TorchBackend
from sleap_nn.inference.layers.configs import PostprocessConfig
from sleap_nn.inference.layers.single_instance import SingleInstanceLayer

from benchmarks.precise.sleap_peer import UNET
from benchmarks.speed.jobs import Job, Result
from benchmarks.speed.torch_peer import Workload, compile_for_mode, get_device, time_workload

_CPU_BATCH_SIZE = 16  # its fastest on a CPU


class _HeatmapModel(torch.nn.Module):
    """What sleap-nn's Lightning module does, but channels last."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        head = SingleInstanceConfMapsConfig(["tip", "base"], output_stride=UNET["output_stride"])
        backbone = OmegaConf.structured(UNetConfig(in_channels=3, **UNET))
        model = Model("unet", backbone, OmegaConf.create({"confmaps": head}), "single_instance")
        # Its pools work out their padding in their first call, which would break a compiled graph.
        model(torch.zeros(1, 3, UNET["max_stride"], UNET["max_stride"]))
        self.model = compile_for_mode(
            job, model.to(memory_format=torch.channels_last), cuda_graphs=True, freezing=True
        )

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.model((images.squeeze(1) / 255).contiguous(memory_format=torch.channels_last))


def _prepare_inference(job: Job) -> Workload:
    images = np.load(job.list_input_files()[0])["images"]
    layer = SingleInstanceLayer(
        TorchBackend(_HeatmapModel(job), get_device(job)),
        UNET["output_stride"],
        UNET["max_stride"],
        postprocess_config=PostprocessConfig(peak_threshold=-1e9),  # or no peak would be refined
    )
    size = _CPU_BATCH_SIZE if job.platform == "cpu" else len(images)
    batches = np.split(images, range(size, len(images), size))

    def predict_all() -> list[np.ndarray]:
        return [layer.predict(batch).pred_keypoints.cpu().numpy() for batch in batches]

    return predict_all, len(images), []


def run_job(job: Job) -> Result:
    return time_workload(job, functools.partial(_prepare_inference, job))
