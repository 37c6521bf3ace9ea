"""The `Method` protocol, with the arguments and the result of its `train`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax

from diss_jax.configs import RuntimeSection
from diss_jax.datasets.examples import Dataset, Split
from diss_jax.datasets.requirements import DataRequirements
from diss_jax.datasets.scenes import SceneDataset
from diss_jax.evaluation.matching import ImageMatches
from diss_jax.evaluation.scoring import Scores
from diss_jax.inference.model import Model, MultiObjectModel
from diss_jax.models import Params
from metrology_core.training.batches import select_loader
from metrology_core.training.loop import History, run_stage
from metrology_core.training.stages import Stage

HELD_OUT_FRACTION = 0.2  # of the training labels


def derive_key(seed: int, stream: int) -> jax.Array:
    """Returns the PRNG key of one numbered random stream of `seed`."""
    # Raw key data, unlike a typed key, is a plain array wherever the state goes.
    return jax.random.fold_in(jax.random.PRNGKey(seed), stream)


@dataclasses.dataclass
class Trainer:
    """Trains or resumes stages in a work directory, and records their histories.

    Attributes:
        runtime: The loader and the checkpoint interval.
        workdir: Receives the checkpoints and the scalars.
        stage_directories: By stage name, a directory that replaces `workdir` so that several
            runs can share the stage.
        histories: The metrics of each finished stage, by its name.
        stage_prefix: Precedes each stage's name, so that one run can repeat a sequence of stages.
    """

    runtime: RuntimeSection
    workdir: Path
    stage_directories: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    histories: dict[str, History] = dataclasses.field(default_factory=dict)
    stage_prefix: str = ""

    def run_stage(self, stage: Stage, initial_params: Params) -> Params:
        """Returns `initial_params`, updated with the parameters that `stage` trained."""
        stage = dataclasses.replace(stage, name=self.stage_prefix + stage.name)
        directory = self.stage_directories.get(stage.name, self.workdir)
        loader = select_loader(self.runtime.loader)
        trained_params, history = run_stage(
            stage, initial_params, directory, loader, self.runtime.checkpoint_every
        )
        self.histories[stage.name] = history
        return initial_params | trained_params


@dataclasses.dataclass(frozen=True)
class TrainingRun[ConfigT]:
    """One model to train. `workdir` and `stage_directories` are as in `Trainer`."""

    config: ConfigT
    dataset: Dataset
    workdir: Path
    stage_directories: Mapping[str, Path] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """The result of `Method.train`.

    Attributes:
        model: The trained model.
        held_out_scores: Predictions for training labels that the predictor was not fitted to. May
            be None if the data set has test labels.
        held_out_split: The examples of `held_out_scores`.
        metrics: The method's entries in `metrics.json`.
    """

    model: Model
    held_out_scores: Scores | None
    held_out_split: Split | None
    metrics: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class MultiObjectResult:
    """The result of `Method.train_multi_object`.

    Attributes:
        model: The trained model.
        held_out_matches: Detections in training images that the detector was not fitted to.
        class_results: The result of each class's refiner.
        metrics: The method's entries in `metrics.json`.
    """

    model: MultiObjectModel
    held_out_matches: Sequence[ImageMatches]
    class_results: Sequence[TrainingResult]
    metrics: dict[str, Any]


class Method[ConfigT](Protocol):
    """A stateless training procedure for keypoint models, whose config schema is `ConfigT`."""

    def get_title(self, config: ConfigT) -> str:
        """Returns the method's name as messages and reports show it."""

    def check_config(self, config: ConfigT, keypoints: Sequence[str]) -> None:
        """Raises `InputError` if `config` does not suit a data set with these `keypoints`."""

    def get_data_requirements(self, config: ConfigT) -> DataRequirements:
        """Returns how a data source must prepare the examples."""

    def train(self, config: ConfigT, dataset: Dataset, trainer: Trainer) -> TrainingResult:
        """Trains or resumes one model, running each stage through `trainer`."""

    def train_multi_object(
        self, config: ConfigT, dataset: SceneDataset, trainer: Trainer
    ) -> MultiObjectResult:
        """Trains a model of all objects in a frame, if `DataRequirements.takes_scenes` is true."""
        raise TypeError(f"{type(self).__name__} trains only models of one object")

    def describe_training(self, metrics: Mapping[str, Any]) -> str:
        """Returns the method's sentences in the report's Training section; may be empty."""

    def get_report_notes(self, metrics: Mapping[str, Any]) -> list[str]:
        """Returns the method's warnings about the model that `metrics` describes."""

    def get_vectorised_run_count(self, config: ConfigT) -> int:
        """Returns the maximum number of runs for `train_together`; 1 if it is not supported."""
        return 1

    def train_together(self, runs: Sequence[TrainingRun[ConfigT]], workdir: Path) -> None:
        """Trains runs that differ only in data and seed in one vectorised program.

        `train` then finds each run's stages finished. `workdir` receives the joint checkpoints.
        By default nothing is done here, and `train` makes all the steps.
        """
        return None
