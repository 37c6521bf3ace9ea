"""The precise method's training procedure.

1. Fit templates to the labels, if the object is rigid.
2. Train the voting network on all but the last fifth of the labels.
3. Validate the network and the templates on held-out labels, to calibrate the uncertainty.
4. Continue training on all labels, with new pseudo-labels in each self-training round.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from diss_jax import geometry
from diss_jax.configs import PreciseConfig, PreciseSection
from diss_jax.datasets.examples import Dataset, Split
from diss_jax.evaluation.prediction import preprocess_frames
from diss_jax.inference.model import Model
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.methods.base import HELD_OUT_FRACTION, Trainer, TrainingResult
from diss_jax.methods.precise import self_training, stages
from diss_jax.methods.precise.sampling import SAMPLING_WEIGHTS, ExampleSet
from diss_jax.methods.precise.template_fitting import TemplateFit
from diss_jax.methods.precise.validation import (
    CrossValidator,
    ValidationResult,
    find_label_outliers,
)
from diss_jax.models import Params
from diss_jax.photometry import InputKind

_USER_LABELLED_SPLITS = ("labelled", "aligned")
_PHOTO_SIGMA_RATIO = 3  # the worst ratio of the error on photos to that on normal maps

_log = logging.getLogger(__name__)


def _get_split_kind(dataset: Dataset, split_name: str) -> InputKind:
    is_photos = split_name == "aligned" or "photos" in split_name
    return "photos" if is_photos else dataset.metadata.input_kind


def _build_validator(section: PreciseSection, dataset: Dataset) -> CrossValidator:
    keypoints = dataset.metadata.keypoints
    splits = {
        _get_split_kind(dataset, name): dataset.splits[name]
        for name in _USER_LABELLED_SPLITS
        if name in dataset.splits
    }
    shift_partners: Sequence[int] = ()
    if section.anchors:
        shift_partners = section.get_flip_permutation(keypoints) or range(len(keypoints))
    return CrossValidator(splits, shift_partners, section.template_steps)


def _build_example_sets(dataset: Dataset, fit: TemplateFit | None) -> dict[str, ExampleSet]:
    """Returns the labelled examples by split. With a `fit`, their points become anchors."""
    labelled = dataset.splits["labelled"]
    example_sets = {}
    for name in SAMPLING_WEIGHTS:
        if name == "unlabelled" or name not in dataset.splits:
            continue
        split = dataset.splits[name]
        anchors_px = split.input_points_px
        if fit and name in _USER_LABELLED_SPLITS:
            anchors_px = fit.anchors_px[split.find_capture_indices(labelled)]
        elif fit:
            anchors_px = fit.params["anchors_from_points"] @ anchors_px
        is_normals = np.full(len(split), _get_split_kind(dataset, name) == "normals")
        examples = ExampleSet(split.images, anchors_px, split.capture_ids, is_normals)
        example_sets[name] = examples[np.isfinite(anchors_px).any(axis=(1, 2))]
    if excluded_count := len(labelled) - len(example_sets["labelled"].images):
        _log.info(
            "Left out %d labels that lack a point, which a rigid object needs", excluded_count
        )
    return example_sets


def _exclude_captures(
    example_sets: Mapping[str, ExampleSet], capture_ids: np.ndarray
) -> dict[str, ExampleSet]:
    return {
        name: examples[~np.isin(examples.capture_ids, capture_ids)]
        for name, examples in example_sets.items()
    }


def _build_fixed_params(labelled: Split, input_px: int, fit: TemplateFit | None) -> Params:
    """Returns the parameters, other than templates, that gradient descent does not train.

    `start_px` is the [keypoint, 2] mean position in a letterboxed input, as in the DISS network.
    """
    identity = np.eye(labelled.points_px.shape[1], dtype=np.float32)
    input_from_image = geometry.compute_letterbox_transform(labelled.sizes, input_px)
    return {
        "points_from_anchors": fit.params["points_from_anchors"] if fit else identity,
        "start_px": np.nanmean(input_from_image(labelled.points_px), axis=0).astype(np.float32),
    }


def _calibrate_uncertainty(
    validation_result: ValidationResult, model: Model, from_mesh: bool
) -> dict[InputKind, UncertaintyCalibration]:
    """Returns a calibration for every kind of image that `model` accepts.

    A model trained on real normal maps and rendered photos accepts photos, but has no labelled
    photo to validate on. Photos then get a multiple of the normal maps' standard deviation.
    """
    validated = validation_result.uncertainty_by_kind
    if from_mesh:
        points_from_anchors = model.params["points_from_anchors"]
        validated = {
            kind: calibration.add_rendering_error(points_from_anchors)
            for kind, calibration in validated.items()
        }
    sigmas_px = validated[model.input_kind].sigma_input_px
    default = UncertaintyCalibration(tuple(_PHOTO_SIGMA_RATIO * sigma for sigma in sigmas_px))
    return dict.fromkeys(model.uncertainty_by_kind, default) | validated


def train_student(config: PreciseConfig, dataset: Dataset, model: Model, trainer: Trainer) -> Model:
    """Returns `model`, which has no templates, trained further on pseudo-labelled examples.

    The points of the `unlabelled` split are its pseudo-labels. The calibration is kept.
    """
    example_sets = _build_example_sets(dataset, None)
    if unlabelled := dataset.splits.get("unlabelled"):
        is_normals = np.full(len(unlabelled), model.input_kind == "normals")
        columns = unlabelled.images, unlabelled.input_points_px, unlabelled.capture_ids, is_normals
        example_sets["unlabelled"] = ExampleSet(*columns)
    step_config = stages.build_step_config(config, dataset, is_rigid=False)
    steps = stages.get_student_steps(step_config.step_count)
    params = {name: model.params[name] for name in ("encoder", "decoder")}
    stage = stages.build_stage(config, "student", step_config, example_sets, steps)
    params = trainer.run_stage(stage, params | {"average": params})
    return dataclasses.replace(model, params=model.params | params["average"])


def train_model(
    config: PreciseConfig,
    dataset: Dataset,
    trainer: Trainer,
    pretrained_params: Params | None = None,
) -> TrainingResult:
    """Returns the trained model, its held-out scores and the method's metrics.

    Args:
        config: The hyperparameters.
        dataset: The examples.
        trainer: Runs or resumes the stages.
        pretrained_params: An `encoder` or `decoder` that replaces the random initial one.
    """
    metadata = dataset.metadata
    labelled = dataset.splits["labelled"]
    for name in labelled.names[geometry.find_span_outliers(labelled.points_px)]:
        _log.warning("%s: its points lie far wider apart than the others'. Check its label.", name)

    # 1. Templates.
    validator = _build_validator(config.precise, dataset)
    # Templates need the object at its exact scale, which a detector only estimates.
    fit = None if metadata.is_size_normalised else validator.fit_templates()
    step_config = stages.build_step_config(config, dataset, is_rigid=fit is not None)
    example_sets = _build_example_sets(dataset, fit)
    fixed_params = _build_fixed_params(labelled, step_config.network.input_px, fit)

    # 2. Supervised training.
    supervised_steps, *round_steps = stages.compute_step_ranges(
        step_config.step_count, config.precise.rounds
    )
    held_out_ids = labelled.capture_ids[-max(1, round(HELD_OUT_FRACTION * len(labelled))) :]
    training_sets = _exclude_captures(example_sets, held_out_ids)
    params = stages.init_params(config, dataset) | (pretrained_params or {})
    params["average"] = dict(params)
    stage = stages.build_stage(config, "labels", step_config, training_sets, supervised_steps)
    params = trainer.run_stage(stage, params)

    # 3. Validation.
    uncalibrated = UncertaintyCalibration((0.0,) * len(metadata.keypoints))
    model = metadata.build_model(
        stages.build_network(config, dataset),
        params["average"] | fixed_params,
        {_get_split_kind(dataset, name): uncalibrated for name in example_sets},
    )
    detected_split = labelled
    if "labelled" in dataset.streams:
        detected_split = preprocess_frames(model, dataset.streams["labelled"](), model.input_kind)
    use_templates = fit is not None and config.precise.templates
    validation_result = validator.validate_model(model, detected_split, held_out_ids, use_templates)
    if fit and use_templates:
        fixed_params["templates"] = fit.params
        fixed_params["template_share"] = validation_result.template_weights

    # 4. Self-training.
    unlabelled_images = self_training.crop_unlabelled_images(model, dataset)
    for index, steps in enumerate(round_steps, start=1):
        if unlabelled_images:
            teacher = dataclasses.replace(model, params=params["average"] | fixed_params)
            pseudo_labelled = self_training.generate_pseudo_labels(teacher, unlabelled_images)
            example_sets["unlabelled"] = pseudo_labelled
        stage = stages.build_stage(config, f"round{index}", step_config, example_sets, steps)
        params = trainer.run_stage(stage, params)

    if use_templates and config.precise.template_views <= 1 < config.precise.views:
        fixed_params["template_share"] = validation_result.compute_single_pass_weights()
    model = dataclasses.replace(
        model,
        network=stages.build_network(config, dataset, has_templates=use_templates),
        params=params["average"] | fixed_params,
        uncertainty_by_kind=_calibrate_uncertainty(validation_result, model, metadata.from_mesh),
    )
    has_image_labels = not metadata.from_mesh
    metrics = {
        "templates": use_templates,
        "turn_deg": step_config.augmentation.rotation_deg,
        "scale": metadata.crop_config.scale,
        "unlabelled_images": sum(map(len, unlabelled_images.values())),
        "guessed_images": len(example_sets["unlabelled"].images) if unlabelled_images else 0,
        "takes": list(model.uncertainty_by_kind),
        "sigma_scored_on": list(validation_result.uncertainty_by_kind) if has_image_labels else [],
        "suspect_labels": (
            find_label_outliers(model, labelled, validation_result.scores)
            if has_image_labels
            else []
        ),
    }
    return TrainingResult(model, *validation_result.select_held_out(), metrics)
