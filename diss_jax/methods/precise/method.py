"""The precise method's implementation of the `Method` protocol."""

from collections.abc import Mapping, Sequence
from typing import Any, override

from diss_jax.configs import PreciseConfig
from diss_jax.datasets.examples import Dataset
from diss_jax.datasets.requirements import DataRequirements
from diss_jax.datasets.scenes import SceneDataset
from diss_jax.methods.base import Method, MultiObjectResult, Trainer, TrainingResult
from diss_jax.methods.precise.detection import training as detection_training
from diss_jax.methods.precise.training import train_model


class PreciseMethod(Method[PreciseConfig]):
    """A self-trained voting network on crops of the object, refined by templates if it is rigid."""

    @override
    def get_title(self, config: PreciseConfig) -> str:
        return "the precise method"

    @override
    def check_config(self, config: PreciseConfig, keypoints: Sequence[str]) -> None:
        config.precise.get_flip_permutation(keypoints)

    @override
    def get_data_requirements(self, config: PreciseConfig) -> DataRequirements:
        return DataRequirements(
            crop_scale=config.precise.scale,
            mesh_render_count=config.precise.renders,
            takes_scenes=True,
        )

    @override
    def train(self, config: PreciseConfig, dataset: Dataset, trainer: Trainer) -> TrainingResult:
        return train_model(config, dataset, trainer)

    @override
    def train_multi_object(
        self, config: PreciseConfig, dataset: SceneDataset, trainer: Trainer
    ) -> MultiObjectResult:
        return detection_training.train_model(config, dataset, trainer)

    @override
    def describe_training(self, metrics: Mapping[str, Any]) -> str:
        refinement = (
            "The object is rigid, so templates refine its points."
            if metrics["templates"]
            else "Held-out errors are the first stage's; the final network is more accurate."
        )
        return (
            f"The network's inputs are scaled to {metrics['scale']:.0%} and rotated by up to "
            f"{metrics['turn_deg']:.0f} degrees. It was also trained on its own predictions for "
            f"{metrics['guessed_images']} unlabelled images. {refinement}"
        )

    @override
    def get_report_notes(self, metrics: Mapping[str, Any]) -> list[str]:
        notes = []
        if set(metrics["takes"]) - {metrics["input_kind"], *metrics["sigma_scored_on"]}:
            notes.append(
                "On single photos sigma_px is not calibrated: that needs --labels and --photos."
            )
        if not metrics["templates"]:
            notes.append(
                "No templates fit, as with an object that bends or has under 3 labels. So a "
                "similar object of another kind may be given the status ok."
            )
        if metrics["guessed_images"] < metrics["unlabelled_images"] / 2:
            notes.append(
                f"One object was found in only {metrics['guessed_images']} of "
                f"{metrics['unlabelled_images']} unlabelled images. Run suggest, and label some."
            )
        return notes
