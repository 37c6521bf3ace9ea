"""An ablation study of the precise method, on validation studs.

    python -m benchmarks.precise.ablation --labels=5

It also tests the paper's jigsaw and discriminator as a pretext for the voting network's encoder.
Results are cached, so the study resumes.
"""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from benchmarks.pretext_study import VALIDATION_SEED
from diss_jax import configs
from diss_jax.configs import PreciseConfig
from diss_jax.datasets.examples import Dataset, Example, Split
from diss_jax.datasets.rendered_source import render_stud_frames
from diss_jax.evaluation.prediction import score_network
from diss_jax.experiments.loading import load_stud_dataset
from diss_jax.inference.model import Model
from diss_jax.methods.base import Trainer
from diss_jax.methods.diss.stages import build_pretext_stage
from diss_jax.methods.precise.stages import init_params
from diss_jax.methods.precise.training import train_model
from diss_jax.models import Params
from diss_jax.models.precise import voting
from diss_jax.models.precise.network import PreciseNetwork
from diss_jax.photometry import InputKind
from diss_jax.simulation import meshes
from diss_jax.simulation.scenes import Camera
from metrology_core.console import format_markdown_table, show_messages
from metrology_core.io.files import read_json, write_json

_BASE_OVERRIDES = {
    "studs.seed": VALIDATION_SEED,
    "precise.steps": 1200,
    "precise.template_views": 4,  # the row "No shifted views" removes them
}
_PRETEXT_METHODS = {"With the jigsaw": "nrss", "With the jigsaw and discriminator": "diss"}
_OVERRIDES_BY_VARIANT: dict[str, dict[str, Any]] = {
    "Default": {},
    "No unlabelled photos": {},
    "No anchors": {"precise.anchors": False},
    "No augmentation": {"precise.augmentation": 0.0},
    "No weight averaging": {"precise.averaging": 0.0},
    "Adam, not Muon": {"precise.optimiser": "adam", "precise.learning_rate": 0.004},
    "With flips": {"precise.flip_pairs": "tip:tip"},
    **{variant: {} for variant in _PRETEXT_METHODS},
}


class _CoarseEncoder(voting.Encoder):
    """The encoder with only its coarse output, as the pretext's feature extractor."""

    def __call__(self, images: jax.Array) -> jax.Array:  # type: ignore[override]
        return super().__call__(images)[1]


def _build_config(overrides: Mapping[str, Any]) -> PreciseConfig:
    config = configs.parse_config(configs.get_config(), {**_BASE_OVERRIDES, **overrides})
    assert isinstance(config, PreciseConfig)
    return config


def _pretrain_encoder(
    config: PreciseConfig, dataset: Dataset, trainer: Trainer, method: str
) -> Params:
    """Returns the `encoder` parameters after the pretext of `method`."""
    overrides = {"method": method, "pretext.tile_px": 32, "pretext.updates": 500}
    encoder = _CoarseEncoder(tuple(config.precise.widths), config.precise.depth)
    stage = build_pretext_stage(configs.parse_diss_config(config, overrides), dataset, encoder)
    assert stage is not None
    initial_params = {"extractor": init_params(config, dataset)["encoder"]}
    return {"encoder": trainer.run_stage(stage, initial_params)["extractor"]}


def _render_test_photos(dataset: Dataset) -> Split:
    """Returns one photo of each test stud."""
    stud = meshes.build_stud("S")
    return Split.from_examples(
        Example.from_frame(frame, dataset.metadata.crop_config)
        for index, capture_id in enumerate(dataset.splits["test"].capture_ids)
        for frame in render_stud_frames(stud, VALIDATION_SEED, Camera(), capture_id, [index % 8])
    )


def _measure_errors_px(
    model: Model, test_splits: Mapping[InputKind, Split], use_tta: bool = True
) -> list[float]:
    """Returns the mean error on each of `test_splits`, first with templates and then without."""
    network = model.network
    assert isinstance(network, PreciseNetwork)
    if not use_tta:
        network = dataclasses.replace(network, tta_shift_count=0)
    network_params = {name: tree for name, tree in model.params.items() if "template" not in name}
    all_scores = [
        score_network(network, params, model.keypoints, split, kind)
        for params in (model.params, network_params)
        for kind, split in test_splits.items()
    ]
    return [scores.compute_metrics()["mean_error_px"] for scores in all_scores]


def _evaluate_variant(
    variant: str, dataset: Dataset, test_splits: Mapping[InputKind, Split], workdir: Path
) -> dict[str, list[float]]:
    """Trains `variant`, and returns the errors for its table rows."""
    config = _build_config(_OVERRIDES_BY_VARIANT[variant])
    trainer = Trainer(config.runtime, workdir)
    pretrained_params = None
    if variant in _PRETEXT_METHODS:
        pretrained_params = _pretrain_encoder(config, dataset, trainer, _PRETEXT_METHODS[variant])
    if variant == "No unlabelled photos":
        splits = {name: split for name, split in dataset.splits.items() if name != "unlabelled"}
        dataset = dataclasses.replace(dataset, splits=splits)
    model = train_model(config, dataset, trainer, pretrained_params).model
    errors_by_row = {variant: _measure_errors_px(model, test_splits)}
    if variant == "Default":
        errors_by_row["No shifted views"] = _measure_errors_px(model, test_splits, use_tta=False)
    return errors_by_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default="runs/precise_ablation")
    parser.add_argument("--labels", type=int, default=5, help="the number of labels, at most 25")
    parser.add_argument("--only", default="", help="a regular expression that selects variants")
    args = parser.parse_args()
    show_messages()
    dataset = load_stud_dataset(_build_config({}), "S").select_labels(slice(args.labels))
    test_splits: dict[InputKind, Split] = {
        "normals": dataset.splits["test"],
        "photos": _render_test_photos(dataset),
    }
    table = [["Change", "Maps", "Photos", "Maps, no templates", "Photos, no templates"]]
    for variant in _OVERRIDES_BY_VARIANT:
        if not re.search(args.only, variant):
            continue
        workdir = args.workdir / f"{args.labels}-labels" / variant.lower().replace(" ", "-")
        result_path = workdir / "result.json"
        if not result_path.exists():
            write_json(result_path, _evaluate_variant(variant, dataset, test_splits, workdir))
        for row, errors_px in read_json(result_path).items():
            table.append([row, *(f"{error_px:.2f}" for error_px in errors_px)])
    print(format_markdown_table(table))


if __name__ == "__main__":
    main()
