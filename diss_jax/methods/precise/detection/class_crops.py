"""Builds each class's dataset of centred crops, on which its refiner is trained."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from diss_jax import geometry
from diss_jax.configs import PreciseConfig
from diss_jax.datasets.examples import FAR_AWAY_PX, Dataset, DatasetMetadata, Example, Split
from diss_jax.datasets.scenes import Scene, SceneDataset
from diss_jax.geometry import CropConfig
from diss_jax.methods.precise.detection.mining import TrainedDetector, find_unmatched
from diss_jax.methods.precise.detection.pseudo_labels import PseudoLabelledScenes
from diss_jax.models.precise.detector import Detections
from diss_jax.models.precise.frame_network import CropRule
from diss_jax.models.precise.pyramid import Pyramid, build_levels
from diss_jax.photometry import InputKind
from metrology_core.console import create_progress_bar

_MAX_UNIFORM_SIZE_RATIO = 1.8  # between the 90% and the 10% quantile of a class's sizes
_NORMALISED_SIZE_PX = 48  # in a crop, of an object with one keypoint
_MAX_CROPS_PER_SPLIT = 1500  # of all classes together
_MIN_CROPS_PER_SPLIT = 200
_MAX_PHOTO_COUNT = 400
_PHOTOS_PER_RENDERED_CAPTURE = 2


@dataclasses.dataclass(frozen=True)
class ClassGeometry:
    """How the objects of one class are cropped, in prediction and in training."""

    rule: CropRule
    crop_config: CropConfig


def measure_class(config: PreciseConfig, dataset: SceneDataset, class_index: int) -> ClassGeometry:
    """Returns a fixed scale if the class's objects share their size, and else one for each size."""
    objects = dataset.all_objects.select(dataset.all_objects.class_indices == class_index)
    keypoint_indices = np.flatnonzero(dataset.labels.class_keypoint_mask[class_index])
    points_px = objects.points_px[:, keypoint_indices]
    small_px, median_px, large_px = np.quantile(objects.sizes_px, [0.1, 0.5, 0.9])
    varies_in_size = large_px > _MAX_UNIFORM_SIZE_RATIO * small_px
    scale = config.precise.scale
    if varies_in_size:
        points_px = points_px * (median_px / objects.sizes_px)[:, None, None]
    if len(keypoint_indices) == 1 and not scale:
        scale = _NORMALISED_SIZE_PX / median_px
        scale = scale if varies_in_size else min(2 * scale, 1)
    crop_config = CropConfig.from_keypoints(
        points_px, np.array(dataset.image_size), config.data.input_px, float(scale)
    )
    reference_size_px = float(median_px) if varies_in_size else 0.0
    rule = CropRule(tuple(keypoint_indices.tolist()), 1 / crop_config.scale, reference_size_px)
    return ClassGeometry(rule, dataclasses.replace(crop_config, search_scale=1.0))


class _CropCollector:
    """Accumulates the examples of every class, by split."""

    def __init__(self, geometries: Sequence[ClassGeometry], input_kind: InputKind) -> None:
        self._input_kind = input_kind
        self._geometries = geometries
        self._max_count = max(_MAX_CROPS_PER_SPLIT // len(geometries), _MIN_CROPS_PER_SPLIT)
        self._level_count = max(item.rule.level_range.stop for item in geometries)
        self.examples: list[dict[str, list[Example]]] = [
            collections.defaultdict(list) for _ in geometries
        ]

    def _crop_object(
        self, scene: Scene, pyramid: Pyramid, class_index: int, objects: Detections, index: int
    ) -> Example:
        rule = self._geometries[class_index].rule
        points_px = objects.points_px[index, list(rule.keypoint_indices)]
        has_points = np.isfinite(points_px).any()
        centre_px = geometry.compute_box_centre(points_px)
        step_px = float(rule.compute_steps_px(objects.sizes_px[index]))
        crop, origin_px = pyramid.sample_crop(
            centre_px if has_points else objects.centres_px[index],
            step_px,
            self._geometries[class_index].crop_config.input_px,
            rule.level_range,
        )
        return Example(
            name=f"{scene.name}#{index + 1}",
            capture_id=f"{scene.capture_id}#{index + 1}",
            image=np.rint(crop).astype(np.uint16),
            size=geometry.get_image_size(scene.image),
            points_px=points_px.astype(np.float64),
            scale=np.full(2, 1 / step_px),
            shift=-origin_px / step_px,
        )

    def add_scene(
        self, split: str, scene: Scene, false_candidates: Detections, scene_count: int
    ) -> None:
        """Adds the scene's objects to `split`, and its other candidates as negative examples."""
        levels = build_levels(scene.image, self._level_count - 1)
        pyramid = Pyramid.from_levels(
            levels, range(self._level_count), geometry.get_16_bit_gain(scene.image)
        )
        objects = scene.objects
        quota = math.ceil(self._max_count / scene_count)
        for class_index, examples in enumerate(self.examples):
            is_class = objects.class_indices == class_index
            # A rare class keeps every label, however many scenes there are.
            count = max(self._max_count - len(examples[split]), 0) if split != "aligned" else None
            crops = (
                self._crop_object(scene, pyramid, class_index, objects, index)
                for index in np.flatnonzero(is_class)[:count]
            )
            if split == "aligned":
                capture_ids = {example.capture_id for example in examples["labelled"]}
                crops = (crop for crop in crops if crop.capture_id in capture_ids)
            if split != "unlabelled" or scene.kind == self._input_kind:
                examples[split] += (crop for crop in crops if np.isfinite(crop.points_px).any())

            others = objects.select(~is_class & (objects.class_indices >= 0))
            negatives = Detections.concatenate(
                [
                    false_candidates.select(slice(quota // 3 + 1)),
                    others.select(slice(quota // 2 + 1)),
                ]
            )
            negatives = find_unmatched(negatives, objects.select(is_class))
            negatives = negatives._replace(points_px=np.full_like(negatives.points_px, np.nan))
            negative_split = "negative" if scene.kind == self._input_kind else "negative_photos"
            for index in range(len(negatives.scores)):
                crop = self._crop_object(scene, pyramid, class_index, negatives, index)
                far_px = (np.full_like(crop.points_px, FAR_AWAY_PX) - crop.shift) / crop.scale
                capture_id = f"{scene.name}#negative{index}"
                crop = dataclasses.replace(crop, points_px=far_px, capture_id=capture_id)
                examples[negative_split].append(crop)


def _add_scenes(
    collector: _CropCollector, split: str, scenes: Iterable[tuple[Scene, Detections]], count: int
) -> None:
    with create_progress_bar(f"Cropping {split} objects", count, "image") as progress:
        for scene, false_candidates in scenes:
            collector.add_scene(split, scene, false_candidates, count)
            progress.update()


def _stack_examples(examples: Mapping[str, Sequence[Example]]) -> dict[str, Split]:
    return {split: Split.from_examples(crops) for split, crops in examples.items() if crops}


def build_class_datasets(
    config: PreciseConfig,
    dataset: SceneDataset,
    geometries: Sequence[ClassGeometry],
    detector: TrainedDetector,
) -> list[Dataset]:
    """Returns each class's crops. The false candidates of `detector` are negative examples."""

    def find_false_candidates(scene: Scene) -> tuple[Scene, Detections]:
        return scene, find_unmatched(detector.detect(scene), scene.objects)

    labels = dataset.labels
    collector = _CropCollector(geometries, dataset.input_kind)
    scenes = map(dataset.read_labelled, range(len(labels.images)))
    _add_scenes(collector, "labelled", map(find_false_candidates, scenes), len(labels.images))
    photos = [(index, path) for index, paths in enumerate(dataset.photo_paths) for path in paths]
    photos = photos[:_MAX_PHOTO_COUNT]
    photo_scenes = itertools.starmap(dataset.read_photo, photos)
    _add_scenes(collector, "aligned", map(find_false_candidates, photo_scenes), len(photos))

    datasets = []
    for name, item, examples in zip(labels.classes, geometries, collector.examples, strict=True):
        splits = _stack_examples(examples)
        if dataset.renderer:
            photo_counts = {"rendered": 1}
            if dataset.input_kind == "normals":
                photo_counts = {"rendered": 0, "rendered_photos": _PHOTOS_PER_RENDERED_CAPTURE}
            for split, photo_count in photo_counts.items():
                _, generate = dataset.renderer.create_generator(
                    config.precise.renders, photo_count, item.crop_config
                )
                splits[split] = Split.from_examples(generate())
        metadata = DatasetMetadata(
            title=str(labels.path),
            fingerprint=dataset.fingerprint,
            keypoints=tuple(labels.keypoints[index] for index in item.rule.keypoint_indices),
            input_kind=dataset.input_kind,
            crop_config=item.crop_config,
            checks_input=dataset.checks_input,
            object_name=name,
            is_centred=True,
            is_size_normalised=bool(item.rule.reference_size_px),
        )
        datasets.append(Dataset(metadata, splits))
    return datasets


def add_pseudo_labelled_crops(
    datasets: Sequence[Dataset], geometries: Sequence[ClassGeometry], scenes: PseudoLabelledScenes
) -> list[Dataset]:
    """Returns `datasets` with an `unlabelled` split, and with more negative examples."""
    collector = _CropCollector(geometries, datasets[0].metadata.input_kind)
    _add_scenes(collector, "unlabelled", scenes, len(scenes))
    extended_datasets = []
    for dataset, examples in zip(datasets, collector.examples, strict=True):
        for name in examples.keys() & dataset.splits.keys():
            examples[name] += dataset.splits[name].iterate_examples()
        splits = {**dataset.splits, **_stack_examples(examples)}
        extended_datasets.append(dataclasses.replace(dataset, splits=splits))
    return extended_datasets
