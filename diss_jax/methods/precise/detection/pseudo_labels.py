"""The pseudo-labels of the unlabelled scenes, on which a finished model continues training.

The teacher must be finished: an earlier one passes on its false detections, which then multiply.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from diss_jax.configs import PreciseConfig
from diss_jax.datasets.scenes import IGNORED_CLASS, Scene, SceneDataset
from diss_jax.methods.precise.detection import tiles
from diss_jax.methods.precise.detection.teacher import PseudoLabels, Teacher
from diss_jax.models.precise.detector import Detections
from metrology_core.console import create_progress_bar

_MAX_PIXELS = 20_000_000  # at the detector's level; limits the time to pseudo-label


@dataclasses.dataclass(frozen=True)
class PseudoLabelledScenes:
    """The pseudo-labels of `dataset.read_unlabelled(max_count)`, whose pixels are read again."""

    dataset: SceneDataset
    max_count: int
    labels: Sequence[PseudoLabels]

    @classmethod
    def from_teacher(
        cls, config: PreciseConfig, dataset: SceneDataset, teacher: Teacher
    ) -> "PseudoLabelledScenes":
        pixel_count = math.prod(dataset.image_size) / 4**teacher.model.detector.level
        max_count = min(
            math.ceil(_MAX_PIXELS / pixel_count), config.data.max_unlabelled, tiles.MAX_SCENES
        )
        labels = []
        count = dataset.count_unlabelled(max_count)
        with create_progress_bar("Pseudo-labelling", count, "image") as progress:
            for scene in dataset.read_unlabelled(max_count):
                labels.append(teacher.label_scene(scene))
                progress.update()
        return cls(dataset, max_count, labels)

    @property
    def object_count(self) -> int:
        return sum(int((item.objects.class_indices != IGNORED_CLASS).sum()) for item in self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[Scene, Detections]]:
        """Yields each scene with its pseudo-labels, and its false candidates."""
        scenes = self.dataset.read_unlabelled(self.max_count)
        for scene, (objects, false_candidates) in zip(scenes, self.labels, strict=True):
            yield scene._replace(objects=objects), false_candidates
