"""Trains a multi-object model: the detector, one refiner for each class, then self-training."""

import dataclasses
import math

import numpy as np

from diss_jax.configs import PreciseConfig
from diss_jax.datasets.examples import Dataset
from diss_jax.datasets.scenes import SceneDataset
from diss_jax.evaluation import matching
from diss_jax.inference.model import Model
from diss_jax.inference.multi_object import MIN_SCORE, MultiObjectModel
from diss_jax.methods.base import MultiObjectResult, Trainer
from diss_jax.methods.precise import training as refiner_training
from diss_jax.methods.precise.detection import class_crops
from diss_jax.methods.precise.detection.appearances import collect_appearance
from diss_jax.methods.precise.detection.detector_training import DetectorTrainer
from diss_jax.methods.precise.detection.mining import TrainedDetector
from diss_jax.methods.precise.detection.pseudo_labels import PseudoLabelledScenes
from diss_jax.methods.precise.detection.teacher import Teacher
from diss_jax.models.precise.detector import find_duplicates

_SIZE_NORMALISED_STEP_RATIO = 0.5  # offsets the doubling for an object without templates
_STUDENT_MIN_SCORE = 0.5  # training on confident pseudo-labels raises all scores
_FULL_LENGTH_CLASS_COUNT = 2  # with more classes, each refiner trains for fewer steps


def _build_refiner_config(config: PreciseConfig, dataset: Dataset, count: int) -> PreciseConfig:
    """Returns the settings for the class of `dataset`, which is one of `count`."""
    section = config.precise
    keypoints = dataset.metadata.keypoints
    step_ratio = min(math.sqrt(_FULL_LENGTH_CLASS_COUNT / count), 1)
    if dataset.metadata.is_size_normalised:
        step_ratio *= _SIZE_NORMALISED_STEP_RATIO
    pairs = [
        pair
        for pair in section.flip_pairs.split(",")
        if {name.strip() for name in pair.split(":")} <= set(keypoints)
    ]
    flip_pairs = ",".join(pairs) or f"{keypoints[0]}:{keypoints[0]}"
    is_position_only = dataset.metadata.is_size_normalised and len(keypoints) == 1
    changes = {
        "steps": max(round(step_ratio * section.steps), 10),
        "flip_pairs": flip_pairs if section.flip_pairs.strip() else "",
        # Shifted windows would multiply the time of a frame, to refine what is only a position.
        "views": 0 if is_position_only else section.views,
    }
    return config.model_copy(update={"precise": section.model_copy(update=changes)})


def _train_student(
    config: PreciseConfig, dataset: Dataset, refiner: Model, trainer: Trainer
) -> Model:
    """Returns the refiner after self-training. A rigid class's labels are more precise."""
    is_rigid = "templates" in refiner.params or not np.array_equal(
        refiner.params["points_from_anchors"], np.eye(len(refiner.keypoints))
    )
    return (
        refiner if is_rigid else refiner_training.train_student(config, dataset, refiner, trainer)
    )


def _match_image(
    dataset: SceneDataset, detector: TrainedDetector, index: int
) -> matching.ImageMatches:
    """Returns the matches of the detector alone in one labelled image."""
    labels = dataset.labels
    image = labels.images[index]
    scene = dataset.read_labelled(index)
    candidates = detector.detect(scene)
    candidates = candidates.select((candidates.scores >= MIN_SCORE) & ~find_duplicates(candidates))
    has_keypoint = labels.class_keypoint_mask[candidates.class_indices][..., None]
    detections = matching.InstanceSet(
        [labels.classes[class_index] for class_index in candidates.class_indices],
        np.where(has_keypoint, candidates.points_px, np.nan),
    )
    return matching.match_image(labels.classes, image, max(scene.image.shape), detections)


def train_model(
    config: PreciseConfig, dataset: SceneDataset, trainer: Trainer
) -> MultiObjectResult:
    """Returns the trained model, and the held-out results of its detector and refiners."""
    class_count = len(dataset.labels.classes)
    geometries = [class_crops.measure_class(config, dataset, index) for index in range(class_count)]
    crop_rules = tuple(item.rule for item in geometries)
    detector_trainer = DetectorTrainer(config, dataset, crop_rules, trainer)
    first_detector = detector_trainer.train_on_labels()
    detector = detector_trainer.detector
    class_datasets = class_crops.build_class_datasets(config, dataset, geometries, detector)
    class_configs = [_build_refiner_config(config, item, class_count) for item in class_datasets]
    class_trainers = [
        dataclasses.replace(trainer, stage_prefix=f"class{index + 1}_")
        for index in range(class_count)
    ]
    class_results = list(
        map(refiner_training.train_model, class_configs, class_datasets, class_trainers)
    )
    model = MultiObjectModel(
        detector=detector.network,
        detector_params=detector.params,
        keypoints=dataset.labels.keypoints,
        refiners=tuple(result.model for result in class_results),
        crop_rules=crop_rules,
        stereo=dataset.stereo,
        image_size=dataset.image_size,
        appearances={
            name: appearance
            for index, name in enumerate(dataset.labels.classes)
            if (appearance := collect_appearance(dataset, index))
        },
        training_signatures=np.zeros((0, 0), np.uint8),
    )

    teacher = Teacher(model, allows_inversion=detector_trainer.rotation_deg == 180)
    scenes = PseudoLabelledScenes.from_teacher(config, dataset, teacher)
    if len(scenes):
        detector_trainer.train_on_pseudo_labels(scenes)
        class_datasets = class_crops.add_pseudo_labelled_crops(class_datasets, geometries, scenes)
        students = map(
            _train_student, class_configs, class_datasets, model.refiners, class_trainers
        )
        model = dataclasses.replace(
            model,
            detector_params=detector_trainer.detector.params,
            refiners=tuple(students),
            min_score=_STUDENT_MIN_SCORE,
        )

    held_out_matches = [
        _match_image(dataset, first_detector, index) for index in detector_trainer.held_out_indices
    ]
    metrics = {
        "detector_scale": 0.5**detector.network.level,
        "turn_deg": detector_trainer.rotation_deg,
        "unlabelled_images": len(scenes),
        "pseudo_labelled_objects": scenes.object_count,
    }
    return MultiObjectResult(model, held_out_matches, class_results, metrics)
