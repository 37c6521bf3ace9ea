"""Section 2.4: the pretext task of Algorithm 1, if the variant has one, and then Algorithm 2."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, override

import numpy as np

from diss_jax.configs import DissConfig
from diss_jax.datasets.examples import Dataset, Split
from diss_jax.datasets.requirements import DataRequirements
from diss_jax.evaluation.prediction import MIN_SCORED_IMAGES, score_network
from diss_jax.evaluation.scoring import Scores
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.methods.base import HELD_OUT_FRACTION, Method, Trainer, TrainingResult, TrainingRun
from diss_jax.methods.diss import stages
from diss_jax.methods.diss.domain_probes import evaluate_pretext
from diss_jax.methods.diss.exemplar_fitting import fit_exemplars
from diss_jax.methods.diss.stages import PRETEXT_STAGE_NAME
from diss_jax.models import Params
from metrology_core.runtime.devices import is_accelerator
from metrology_core.training.batches import select_loader
from metrology_core.training.loop import run_stages_vectorised

_MAX_VECTORISED_RUNS = 64


def _select_held_out_folds(label_count: int) -> np.ndarray:
    """Returns [fold, label] indices: the last fifth, and earlier fifths while that is too few.

    Folds are contiguous, since neighbouring video frames are nearly identical.
    """
    fold_size = max(1, round(HELD_OUT_FRACTION * label_count))
    fold_count = min(math.ceil(MIN_SCORED_IMAGES / fold_size), label_count // fold_size)
    first_index = label_count - fold_count * fold_size
    return np.arange(first_index, label_count).reshape(fold_count, fold_size)


def _score_held_out_folds(
    config: DissConfig, dataset: Dataset, trainer: Trainer, initial_params: Params, pretrained: bool
) -> tuple[Scores, Split]:
    """Returns the scores and examples of held-out folds, each by a regression without that fold."""
    metadata = dataset.metadata
    labelled = dataset.splits["labelled"]
    network = stages.build_network(config, len(metadata.keypoints))
    folds = _select_held_out_folds(len(labelled))
    fold_scores = []
    for fold_index, indices in enumerate(folds):
        training_split = labelled[np.setdiff1d(np.arange(len(labelled)), indices)]
        name = f"holdout{fold_index}"
        stage = stages.build_regression_stage(config, name, training_split, pretrained)
        params = trainer.run_stage(stage, initial_params)
        del trainer.histories[name]  # the report plots only the final model's stages
        fold_scores.append(
            score_network(
                network, params, metadata.keypoints, labelled[indices], metadata.input_kind
            )
        )
    return Scores.concatenate(fold_scores), labelled[folds.ravel()]


class DissMethod(Method[DissConfig]):
    """DISS, or the baseline that `config.method` names."""

    @override
    def get_title(self, config: DissConfig) -> str:
        return config.method.upper()

    @override
    def check_config(self, config: DissConfig, keypoints: Sequence[str]) -> None:
        """Accepts any keypoints, since no setting refers to them."""

    @override
    def get_data_requirements(self, config: DissConfig) -> DataRequirements:
        return DataRequirements()

    @override
    def train(self, config: DissConfig, dataset: Dataset, trainer: Trainer) -> TrainingResult:
        """Without test labels, also trains further regressors that each hold out some labels."""
        metadata = dataset.metadata
        network = stages.build_network(config, len(metadata.keypoints))
        initial_params = stages.init_params(config, network.keypoint_count)
        metrics: dict[str, Any] = {"pretext": None, "adversary": False}

        pretext_stage = stages.build_pretext_stage(config, dataset)
        pretrained = pretext_stage is not None
        if pretext_stage is not None:
            initial_params = trainer.run_stage(pretext_stage, initial_params)
            step_config = stages.build_pretext_step_config(config, adversarial=False)
            metrics["pretext"] = evaluate_pretext(step_config, network, initial_params, dataset)
            metrics["adversary"] = "discriminator_loss" in trainer.histories[PRETEXT_STAGE_NAME]

        labelled = dataset.splits["labelled"]
        regression_stage = stages.build_regression_stage(config, "regression", labelled, pretrained)
        final_params = trainer.run_stage(regression_stage, initial_params)
        params = {name: final_params[name] for name in ("extractor", "regressor", "start_px")}
        params["templates"] = fit_exemplars(labelled)
        if "test" in dataset.splits:
            return TrainingResult(metadata.build_model(network, params, {}), None, None, metrics)

        scores, split = _score_held_out_folds(config, dataset, trainer, initial_params, pretrained)
        uncertainty = UncertaintyCalibration(scores.estimate_sigma(split.scales))
        model = metadata.build_model(network, params, {metadata.input_kind: uncertainty})
        return TrainingResult(model, scores, split, metrics)

    @override
    def describe_training(self, metrics: Mapping[str, Any]) -> str:
        if metrics["pretext"] is None:
            return "There was no pretext."
        return "" if metrics["adversary"] else "The pretext had no adversary."

    @override
    def get_report_notes(self, metrics: Mapping[str, Any]) -> list[str]:
        return []

    @override
    def get_vectorised_run_count(self, config: DissConfig) -> int:
        # On the CPU, vectorised convolutions are slower than sequential ones.
        return config.runtime.members or (_MAX_VECTORISED_RUNS if is_accelerator() else 1)

    @override
    def train_together(self, runs: Sequence[TrainingRun[DissConfig]], workdir: Path) -> None:
        runtime = runs[0].config.runtime
        loop_options = select_loader(runtime.loader), runtime.checkpoint_every
        initial_params = [
            stages.init_params(run.config, len(run.dataset.metadata.keypoints)) for run in runs
        ]
        pretext_directories = [
            run.stage_directories.get(PRETEXT_STAGE_NAME, run.workdir) for run in runs
        ]
        pretexts = {}
        for run, params, directory in zip(runs, initial_params, pretext_directories, strict=True):
            if stage := stages.build_pretext_stage(run.config, run.dataset):
                pretexts[directory] = stage, params
        pretext_results = run_stages_vectorised(pretexts, workdir, *loop_options)

        regressions = {}
        for run, params, directory in zip(runs, initial_params, pretext_directories, strict=True):
            if pretexts:
                pretrained_params, _ = pretext_results[directory]
                params = params | pretrained_params
            labelled = run.dataset.splits["labelled"]
            stage = stages.build_regression_stage(
                run.config, "regression", labelled, pretrained=bool(pretexts)
            )
            regressions[run.workdir] = stage, params
        run_stages_vectorised(regressions, workdir, *loop_options)
