"""Our side of the inference rows, with random weights, on which the time does not depend."""

import jax
import numpy as np

from benchmarks.speed.jax_support import (
    count_flops,
    generate_dataset,
    generate_images,
    jit_for_checking,
    perturb_params,
    rng,
    save_peer_inputs,
    time_call,
)
from benchmarks.speed.jobs import Job, Result
from diss_jax import configs
from diss_jax.inference.batching import run_network
from diss_jax.inference.model import Model
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.methods.diss import stages as diss_stages
from diss_jax.methods.precise import stages as precise_stages
from diss_jax.models.precise import templates
from diss_jax.photometry import encode_normals
from metrology_core.runtime.devices import is_accelerator

_ACCELERATOR_BATCH_SIZE = 1024


def _select_batch_size(cpu_batch_size: int) -> int:
    return _ACCELERATOR_BATCH_SIZE if cpu_batch_size > 1 and is_accelerator() else cpu_batch_size


def _time_diss(job: Job, batch_size: int) -> Result:
    config = configs.parse_diss_config(configs.get_config("alpha05"))
    network = diss_stages.build_network(config, keypoint_count=2)
    params = perturb_params(diss_stages.init_params(config, keypoint_count=2))
    images = generate_images(_select_batch_size(batch_size), network.input_px)
    save_peer_inputs(job, params | {"batch": {"images": images}, "dtype": network.dtype})
    values = np.ravel(jit_for_checking(network.regress_keypoints)(params, images)).tolist()
    flops = count_flops(network.regress_keypoints, params, images) / len(images)
    device_params = jax.device_put(params)

    def predict() -> np.ndarray:
        return run_network(network, device_params, images, "normals").points_px

    return time_call(job, predict, len(images)) | {"flops": flops, "values": values}


def build_untrained_model(base: str) -> Model:
    """Returns a rigid stud's model, with the architecture of the packaged config `base`."""
    config = configs.parse_config(configs.get_config(base))
    assert isinstance(config, configs.PreciseConfig)
    dataset = generate_dataset(config)
    shape = (2, 2, templates.DIRECTION_COUNT * templates.CELL_COUNT**2)  # [kind, keypoint, feature]
    identity = np.eye(2, dtype="f")
    anchor_maps = {"anchors_from_points": identity, "points_from_anchors": identity}
    template_params = {
        "mean": rng.random(shape, "f") / 1e4,
        "window": rng.random(shape, "f") / 1e4,
        "weights": rng.random((*shape, 2), "f"),
        "shape": identity,
        **anchor_maps,
    }
    params = perturb_params(precise_stages.init_params(config, dataset)) | anchor_maps
    params |= {"templates": template_params, "template_share": np.full(2, 0.5, "f")}
    network = precise_stages.build_network(config, dataset, has_templates=True)
    uncertainty = UncertaintyCalibration((0.1, 0.1))
    return dataset.metadata.build_model(network, jax.device_put(params), {"normals": uncertainty})


def _time_precise(job: Job, base: str, batch_size: int) -> Result:
    """Times the public interface, from 8-bit normal maps to points and statuses."""
    model = build_untrained_model(base)
    size_px = model.network.input_px
    vectors = rng.standard_normal((_select_batch_size(batch_size), size_px, size_px, 3), "f")
    normals = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    images = np.rint(255 * encode_normals(normals)).astype(np.uint8)
    save_peer_inputs(job, {"images": images})
    flops = count_flops(model.network.predict_keypoints, model.params, images[:1], True)
    return time_call(job, lambda: model.predict_all(images), len(images)) | {"flops": flops}


def run_job(job: Job) -> Result:
    time_workload = _time_diss if job.workload == "diss" else _time_precise
    return time_workload(job, **job.options)
