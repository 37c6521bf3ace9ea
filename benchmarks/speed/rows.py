"""The workloads, their peers and their targets."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple


class Peer(NamedTuple):
    title: str
    module: str
    package: str  # that its interpreter must have


PEERS = {
    "torch": Peer("PyTorch", "torch_peer", "torch"),
    "bmm": Peer("PyTorch, by `bmm`", "torch_peer", "torch"),
    "sleap": Peer("sleap-nn", "sleap_peer", "sleap_nn"),
}

type Targets = tuple[float | None, float | None]  # on the CPU, and on an accelerator


@dataclasses.dataclass(frozen=True)
class Row:
    """One workload.

    Attributes:
        title: For the tables.
        module: The module that runs our side.
        workload: Its name there, and in the peers' modules.
        options: Its keyword arguments.
        peer_targets: By peer, the minimum ratio of our throughput to that peer's.
        precision: Selects the tolerance within which a peer's values must agree with ours.
        figure_targets: Other targets, by their name in `report.FIGURES`.
    """

    title: str
    module: str
    workload: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    peer_targets: Mapping[str, Targets] = dataclasses.field(default_factory=dict)
    precision: str = "float32"
    figure_targets: Mapping[str, Targets] = dataclasses.field(default_factory=dict)


def _build_step_row(title: str, name: str, dtype: str = "float32") -> Row:
    options = {"name": name, "dtype": dtype}
    return Row(title, "jax_training", "step", options, {"torch": (1.2, 2)}, precision=dtype)


def _build_precise_row(title: str, base: str, batch_size: int) -> Row:
    options = {"base": base, "batch_size": batch_size}
    figure_targets: dict[str, Targets] = {"rate": (None, 50_000)} if batch_size > 1 else {}
    row = Row(title, "jax_inference", "precise", options, {"sleap": (2, 2)})
    return dataclasses.replace(row, figure_targets=figure_targets)


def _build_diss_row(title: str, batch_size: int, targets: Targets) -> Row:
    return Row(title, "jax_inference", "diss", {"batch_size": batch_size}, {"torch": targets})


def _build_streaming_row(title: str, name: str) -> Row:
    targets: dict[str, Targets] = {"waiting": (0.05, None)}
    return Row(title, "jax_training", "streaming", {"name": name}, figure_targets=targets)


ROWS = {
    "sorting": _build_step_row("Pretext, sorting step", "sorting"),
    "discriminator": _build_step_row("Pretext, discriminator step", "discriminator"),
    "regression": _build_step_row("Regression step", "fine_tuning"),
    "sorting-bfloat16": _build_step_row("Sorting step in bfloat16", "sorting", "bfloat16"),
    "compare": Row("One alpha's 60 runs", "jax_training", "compare", {}, {"torch": (None, 5)}),
    "folds": Row(
        "Distance MLP, ten folds",
        "jax_training",
        "folds",
        peer_targets={"torch": (1.57, 3), "bmm": (1.2, 1)},
        precision="highest",
        figure_targets={"whole_s": (None, 90)},
    ),
    "precise-batched": _build_precise_row("Precise inference, batched", "precise", 64),
    "precise-single": _build_precise_row("Precise inference, batch 1", "precise", 1),
    "fast-batched": _build_precise_row("Precise inference, `fast`, batched", "fast", 64),
    "fast-single": _build_precise_row("Precise inference, `fast`, batch 1", "fast", 1),
    "diss-batched": _build_diss_row("DISS inference, batched", 32, (1, 2)),
    "diss-single": _build_diss_row("DISS inference, batch 1", 1, (None, None)),
    "streaming-pretext": _build_streaming_row("Streamed pretext stage", "pretext"),
    "streaming-regression": _build_streaming_row("Streamed regression stage", "regression"),
    "streaming-precise": _build_streaming_row("Streamed precise stage", "labels"),
}
