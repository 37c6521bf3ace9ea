"""The same networks and steps in PyTorch: channels last, fused optimisers, eager or compiled.

It needs only PyTorch and NumPy, and starts from the weights and batches that our side saved.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.jobs import Job, Result

type Arrays = Mapping[str, np.ndarray]
type Puzzles = tuple[list[Tensor], list[Tensor]]
type Workload = tuple[
    Callable[[], object], int, list[float]
]  # a call, its examples, and values to check


def _build_layer(arrays: Arrays, name: str, **options: Any) -> nn.Module:
    """Returns a convolution or dense layer with the Flax layer's weights."""
    kernel = torch.tensor(arrays[f"{name}/kernel"])
    is_dense = kernel.ndim == 2
    layer = nn.Linear(*kernel.shape) if is_dense else nn.Conv2d(*kernel.shape[2:], 3, **options)
    weight = kernel.T if is_dense else kernel.permute(3, 2, 0, 1)
    layer.load_state_dict({"weight": weight, "bias": torch.tensor(arrays[f"{name}/bias"])})
    return layer


class Extractor(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for index in range(3):
            convolution = _build_layer(arrays, f"extractor/Conv_{index}", stride=2)
            layers += [convolution, nn.LeakyReLU(0.1, inplace=True)]
        self.layers = nn.Sequential(*layers, nn.MaxPool2d(2))
        self.is_mixed_precision = str(arrays["dtype"]) == "bfloat16"

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.is_mixed_precision):
            return self.layers(x).float()


def _standardise_images(images: Tensor) -> Tensor:
    """[batch, ..., height, width, 3] -> [batch * ..., 3, height, width], stored channels last."""
    rows = images.float().flatten(-2)
    means = rows.mean(-2).unflatten(-1, (-1, 3)).mean(-2)
    x = (rows - means.tile(images.shape[-2]).unsqueeze(-2)).flatten(1)
    x = x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1)
    return x.view(-1, *images.shape[-3:]).permute(0, 3, 1, 2)


class PretextNetwork(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.extractor = Extractor(arrays)
        self.sorter = _build_layer(arrays, "sorter/Dense_0")
        last, hidden = (_build_layer(arrays, f"discriminator/Dense_{i}") for i in range(2))
        self.discriminator = nn.Sequential(hidden, nn.LeakyReLU(0.2), last)
        self.is_adversarial = bool(arrays["is_adversarial"])

    def extract_representation(self, tiles: list[Tensor]) -> Tensor:
        all_tiles = torch.cat(tiles)
        features = self.extractor(_standardise_images(all_tiles))
        return features.permute(0, 2, 3, 1).reshape(len(all_tiles), -1)

    def compute_sorting_loss(self, tiles: list[Tensor], targets: list[Tensor]) -> Tensor:
        features = self.extract_representation(tiles)
        sizes = [len(tensor) for tensor in tiles]
        losses = [*map(functional.cross_entropy, self.sorter(features).split(sizes), targets)]
        if self.is_adversarial:
            losses.append(functional.softplus(self.discriminator(features[: sizes[0]])).mean())
        return torch.stack(losses).sum()

    def compute_discriminator_loss(self, tiles: list[Tensor], _: list[Tensor]) -> Tensor:
        with torch.no_grad():
            features = self.extract_representation(tiles)
        normals, photos = self.discriminator(features).chunk(2)
        return (functional.softplus(photos) + functional.softplus(-normals)).mean()


class KeypointNetwork(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        layers: list[nn.Module] = [Extractor(arrays)]
        for index, stride in enumerate((1, 2, 2)):
            name = f"regressor/Conv_{index}"
            layers += [_build_layer(arrays, name, stride=stride, padding=1), nn.ReLU(inplace=True)]
        self.convolutions = nn.Sequential(*layers)
        self.points = _build_layer(arrays, "regressor/points")
        self.start_px = nn.Buffer(torch.tensor(arrays["start_px"]))
        self.unit_px = arrays["batch/images"].shape[1] / 8

    def forward(self, images: Tensor) -> Tensor:
        features = self.convolutions(_standardise_images(images)).permute(0, 2, 3, 1).flatten(1)
        return self.start_px + self.unit_px * self.points(features).view(len(images), -1, 2)

    def compute_loss(self, images: Tensor, points_px: Tensor) -> Tensor:
        return functional.mse_loss(self(images), points_px) / self.unit_px**2


class DistanceNetwork(nn.Module):
    """One fold's network, or with a slice those of several, batched by `bmm`."""

    def __init__(self, arrays: Arrays, folds: int | slice) -> None:
        super().__init__()

        def select_folds(name: str) -> Tensor:
            return torch.tensor(arrays[name][folds])

        layers = [f"Dense_{n}" for n in range(sum(name.endswith("/bias") for name in arrays))]
        self.kernels = nn.ParameterList(select_folds(f"{layer}/kernel") for layer in layers)
        self.biases = nn.ParameterList(
            select_folds(f"{layer}/bias").unsqueeze(-2) for layer in layers
        )
        self.pixels = nn.Buffer(select_folds("pixels").flatten(-3))
        self.distances_mm = nn.Buffer(select_folds("distances_mm"))
        self.mean_px = nn.Buffer(select_folds("mean_px").unsqueeze(-2))
        self.scaled_from_px = nn.Buffer(select_folds("scaled_from_px"))
        self.mean_mm = nn.Buffer(select_folds("mean_mm").unsqueeze(-1))
        self.spread_mm = nn.Buffer(select_folds("spread_mm").unsqueeze(-1))

    def compute_loss(self) -> Tensor:
        x = (self.pixels - self.mean_px) @ self.scaled_from_px
        dense = torch.addmm if x.ndim == 2 else torch.baddbmm
        for index, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
            x = dense(bias, functional.elu(x, inplace=True) if index else x, kernel)
        errors_mm = self.mean_mm + self.spread_mm * x[..., 0] - self.distances_mm
        return errors_mm.abs().mean(-1).sum()


def _cut_puzzles(images: list[Tensor], permutations: Tensor, tile_px: int) -> Puzzles:
    """Returns jittered, shuffled tiles. The first two splits are pairs, and are cut alike."""
    tiles = []
    targets = []
    size = images[0].shape[1]
    for index, tensor in enumerate(images):
        if index != 1:
            target = torch.randint(len(permutations), (len(tensor),), device=permutations.device)
            cells = torch.stack([permutations[target] // 3, permutations[target] % 3])
            max_jitter_px = size - 2 * (size // 3) - tile_px
            top, left = cells * (size // 3) + torch.randint_like(cells, max_jitter_px + 1)
        windows = tensor.unfold(1, tile_px, 1).unfold(2, tile_px, 1).permute(0, 1, 2, 4, 5, 3)
        tiles.append(
            windows[torch.arange(len(tensor), device=permutations.device)[:, None], top, left]
        )
        targets.append(target)
    return tiles, targets


def get_device(job: Job) -> str:
    return "cuda" if job.platform == "gpu" else "cpu"


def compile_for_mode(
    job: Job, function: Callable, cuda_graphs: bool = False, **options: bool
) -> Callable:
    """Returns `function` as the job's mode runs it; `cuda_graphs` applies only in mode `graphs`."""
    if job.mode == "eager":
        return function
    options["triton.cudagraphs"] = cuda_graphs and job.mode == "graphs"
    return torch.compile(function, dynamic=False, options=options)


def _capture_graph(step: Callable[[], object]) -> Callable[[], object]:
    """Returns a function that replays all of `step`, optimiser included, as one CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(_: object = step) -> None:  # the reference keeps the captured tensors allocated
        graph.replay()

    return replay


@contextlib.contextmanager
def _use_full_precision() -> Iterator[None]:
    """Disables TF32, for the values that are compared with ours."""
    allows_matmul_tf32 = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = allows_matmul_tf32


def _move_to_device(job: Job, model: nn.Module) -> Any:
    return model.to(get_device(job), memory_format=torch.channels_last)


def _build_train_step(
    job: Job,
    loss: Callable[..., Tensor],
    optimiser: torch.optim.Optimizer,
    inputs: Callable[[], tuple] = tuple,
    known_inputs: Callable[[], tuple] | None = None,
) -> tuple[Callable[[], object], list[float]]:
    """Returns a step, and the loss before and after one update on `known_inputs`."""

    def run_step(
        compute_loss: Callable, update: Callable, get_inputs: Callable[[], tuple]
    ) -> Tensor:
        optimiser.zero_grad()
        value = compute_loss(*get_inputs())
        value.backward()
        update()
        return value.detach()

    with _use_full_precision():
        values = [float(run_step(loss, optimiser.step, known_inputs or inputs)) for _ in range(2)]
    is_fused = optimiser.defaults.get("fused")
    update = optimiser.step if is_fused else compile_for_mode(job, optimiser.step)
    step = functools.partial(run_step, compile_for_mode(job, loss), update, inputs)
    return _capture_graph(step) if job.mode == "graphs" else step, values


def _prepare_step(job: Job, arrays: Arrays) -> tuple[Callable[[], object], list[float]]:
    device = get_device(job)
    name = str(arrays["step"])
    options: dict[str, Any] = {
        "lr": float(arrays["learning_rate"]),
        "fused": True,
        "capturable": job.mode == "graphs",
    }

    def load_tensors(*names: str) -> list[Tensor]:
        return [torch.from_numpy(arrays[name]).to(device) for name in names]

    if name in ("frozen", "fine_tuning"):
        model = _move_to_device(job, KeypointNetwork(arrays))
        model.convolutions[0].requires_grad_(name != "frozen")
        weight_decay = float(arrays["weight_decay"])
        adamw = torch.optim.AdamW(model.parameters(), weight_decay=weight_decay, **options)
        batch = tuple(load_tensors("batch/images", "batch/points_px"))
        return _build_train_step(job, model.compute_loss, adamw, lambda: batch)

    model = _move_to_device(job, PretextNetwork(arrays))
    splits = arrays["splits"].tolist()
    model.discriminator.requires_grad_(name == "discriminator")
    (permutations,) = load_tensors("permutations")
    tile_px = arrays[f"tiles/{splits[0]}"].shape[2]
    # Indexing takes no uint16, and reading the same bytes as signed changes no time.
    pixels = [torch.from_numpy(arrays[f"batch/{split}"].view("i2")).to(device) for split in splits]
    return _build_train_step(
        job,
        getattr(model, f"compute_{name}_loss"),
        torch.optim.Adam(model.parameters(), betas=(float(arrays["momentum"]), 0.999), **options),
        lambda: _cut_puzzles(pixels, permutations, tile_px),
        # Our tiles come standardised: enlarged, they pass through it again unchanged.
        lambda: (
            [1e4 * tensor for tensor in load_tensors(*(f"tiles/{split}" for split in splits))],
            [tensor.long() for tensor in load_tensors(*(f"targets/{split}" for split in splits))],
        ),
    )


def _prepare_steps(job: Job, inputs: list[Arrays]) -> Workload:
    """Returns a call that repeats each input file's step `count` times."""
    steps, values = zip(*(_prepare_step(job, arrays) for arrays in inputs), strict=True)

    def run_steps() -> None:
        for step, arrays in zip(steps, inputs, strict=True):
            for _ in range(arrays["count"]):
                step()

    return run_steps, sum(int(arrays["examples"]) for arrays in inputs), [*itertools.chain(*values)]


def _prepare_folds(job: Job, inputs: list[Arrays]) -> Workload:
    (arrays,) = inputs
    steps: list[Callable[[], object]] = []
    values = []
    folds, pairs = arrays["distances_mm"].shape
    is_batched = job.side == "bmm"
    for fold_indices in [slice(None)] if is_batched else range(folds):
        model = DistanceNetwork(arrays, fold_indices).to(get_device(job))
        rmsprop = torch.optim.RMSprop(
            model.parameters(),
            float(arrays["learning_rate"]),
            0.9,
            1e-7,
            capturable=job.mode == "graphs",
        )
        # Only the first fold is timed, so the others need no compilation.
        fold_job = dataclasses.replace(job, mode="eager") if steps else job
        step, losses = _build_train_step(fold_job, model.compute_loss, rmsprop)
        steps.append(step)
        values.append(losses)
    # One after another, a fold makes all its steps in a row, and its weights stay in the cache.
    return steps[0], pairs * (folds if is_batched else 1), np.sum(values, axis=0).tolist()


def _prepare_inference(job: Job, inputs: list[Arrays]) -> Workload:
    model = _move_to_device(job, KeypointNetwork(inputs[0])).eval()
    images = inputs[0]["batch/images"]

    @torch.inference_mode()
    def predict(run: Callable[[Tensor], Tensor]) -> np.ndarray:
        return run(torch.from_numpy(images).to(get_device(job))).cpu().numpy()

    call = functools.partial(predict, compile_for_mode(job, model, cuda_graphs=True, freezing=True))
    with _use_full_precision():
        values = predict(model).ravel().tolist()
    return call, len(images), values


def time_workload(job: Job, prepare: Callable[[], Workload]) -> Result:
    """Returns the timing of the prepared call, in the precision that JAX uses: TF32 on a GPU."""
    torch.set_flush_denormal(True)  # as XLA does
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # beyond it, steps would run eagerly
    torch.backends.cuda.matmul.allow_tf32 = job.workload != "folds"
    call, example_count, values = prepare()
    is_gpu = job.platform == "gpu"
    result = job.time_call(call, torch.cuda.synchronize if is_gpu else lambda: None)
    if is_gpu:
        result["peak_bytes"] = torch.cuda.max_memory_allocated()
    return result | {"examples": example_count, "values": values, "version": torch.__version__}


def run_job(job: Job) -> Result:
    prepare = {"folds": _prepare_folds, "diss": _prepare_inference}.get(
        job.workload, _prepare_steps
    )
    inputs: list[Arrays] = [dict(np.load(path)) for path in job.list_input_files()]
    return time_workload(job, functools.partial(prepare, job, inputs))
