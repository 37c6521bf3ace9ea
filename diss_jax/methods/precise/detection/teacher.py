"""Pseudo-labels unlabelled scenes with a finished model, averaged over several views."""

import dataclasses
import itertools
from typing import NamedTuple

import cv2
import numpy as np

from diss_jax import geometry
from diss_jax.datasets.scenes import IGNORED_CLASS, Scene, build_empty_objects
from diss_jax.inference.multi_object import MultiObjectModel
from diss_jax.methods.precise.detection.mining import MATCH_DISTANCE, find_unmatched
from diss_jax.models.precise.detector import Detections, find_duplicates

_MIN_VIEW_SCORE = 0.02
# A mean score between these two is too uncertain to train on, as an object or as background.
_MIN_OBJECT_SCORE = 0.42
_MAX_BACKGROUND_SCORE = 0.25
_MIN_CLASS_AGREEMENT = 0.7
_ENLARGED_SCALE = 1.5  # resolves small and adjacent objects


class PseudoLabels(NamedTuple):
    """A scene's objects, and the candidates that count as background, by descending score."""

    objects: Detections
    false_candidates: Detections


def merge_views(views: list[Detections], min_radius_px: float) -> Detections:
    """Returns one candidate for each cluster, whose score is the mean over all views.

    A cluster whose views disagree on the class gets `IGNORED_CLASS`.
    """
    view_indices = np.repeat(range(len(views)), [len(view.scores) for view in views])
    candidates = Detections.concatenate(views)
    order = np.argsort(-candidates.scores, kind="stable")
    candidates, view_indices = candidates.select(order), view_indices[order]
    is_free = np.ones(len(order), bool)
    merged = [candidates.select(slice(0))]
    for index in range(len(order)):
        if not is_free[index]:
            continue
        distances_px = np.linalg.norm(candidates.centres_px - candidates.centres_px[index], axis=1)
        radius_px = max(MATCH_DISTANCE * candidates.sizes_px[index], min_radius_px)
        near_indices = np.flatnonzero(is_free & (distances_px < radius_px))
        # A view's further peaks are other objects, and stay free.
        _, first_indices = np.unique(view_indices[near_indices], return_index=True)
        is_free[near_indices[first_indices]] = False
        members = candidates.select(near_indices[first_indices])
        class_scores = np.bincount(members.class_indices, members.scores)
        is_unanimous = class_scores.max() > _MIN_CLASS_AGREEMENT * class_scores.sum()
        class_index = class_scores.argmax() if is_unanimous else IGNORED_CLASS
        weights = members.scores / members.scores.sum()
        means = (np.tensordot(weights, array, 1)[None] for array in members[2:])
        score = members.scores.sum() / len(views)
        merged.append(Detections(np.array([score]), np.array([class_index]), *means))
    return Detections.concatenate(merged)


@dataclasses.dataclass(frozen=True)
class Teacher:
    """A finished model. `allows_inversion` says whether its objects may be upside down."""

    model: MultiObjectModel
    allows_inversion: bool

    def _predict_view(self, scene: Scene, scale: float, is_inverted: bool) -> Detections:
        """Returns the objects in one view of `scene`, in the scene's pixels."""
        model = self.model
        scene_size = geometry.get_image_size(scene.image)
        size = np.rint(scene_size * scale).astype(int)
        image = cv2.resize(scene.image, size.tolist())
        if is_inverted:
            image = image[::-1, ::-1]
            if scene.kind == "normals":
                image = np.dstack([np.invert(image[..., :2]), image[..., 2]])
        prediction = model.predict_objects(image, scene.kind, min_score=_MIN_VIEW_SCORE)
        parts = [build_empty_objects(len(model.keypoints))]
        for detected in prediction.objects:
            class_index = model.classes.index(detected.class_name)
            points_px = np.full((len(model.keypoints), 2), np.nan)
            points_px[model.class_keypoint_mask[class_index]] = detected.points_px
            fields = detected.score, class_index, detected.centre_px, detected.size_px, points_px
            parts.append(Detections(*(np.array([field]) for field in fields)))
        objects = Detections.concatenate(parts)
        if is_inverted:
            objects = objects.transform(geometry.Affine(-np.ones(2), size - 1))
        return objects.transform(geometry.compute_resize_transform(size, scene_size))

    def predict_views(self, scene: Scene) -> Detections:
        """Returns the candidates of all views, merged, by descending mean score."""
        detector = self.model.detector
        is_scalable = all(rule.reference_size_px for rule in self.model.crop_rules)
        scales = (1.0, _ENLARGED_SCALE) if is_scalable else (1.0,)
        inversions = (False, True) if self.allows_inversion else (False,)
        views = [self._predict_view(scene, *view) for view in itertools.product(scales, inversions)]
        merged = merge_views(views, detector.stride_px * 2**detector.level)
        return merged.select(np.argsort(-merged.scores, kind="stable"))

    def label_scene(self, scene: Scene) -> PseudoLabels:
        """Returns the confident objects, and the uncertain ones as `IGNORED_CLASS`.

        A real object is found by detector and refiner in every view, and clutter in few. The mean
        score is therefore more reliable than what either network of the student sees.
        """
        candidates = self.predict_views(scene)
        is_background = (candidates.scores < _MAX_BACKGROUND_SCORE) | find_duplicates(candidates)
        objects = candidates.select(~is_background)
        is_confident = objects.scores > _MIN_OBJECT_SCORE
        objects = objects._replace(
            class_indices=np.where(is_confident, objects.class_indices, IGNORED_CLASS)
        )
        return PseudoLabels(objects, find_unmatched(candidates.select(is_background), objects))
