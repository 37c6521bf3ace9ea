"""The records that format readers return (`RawInstance`) and that assembly produces."""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from diss_jax.geometry import Region
from metrology_core.errors import InputError

MAX_KEYPOINTS = 1000
MAX_INSTANCES = 1000  # per image
CLICK_TOLERANCE_PX = 2.0  # the maximum distance between two clicks on the same position
MIN_CONFIDENCE = 0.5  # of a point that a model wrote; Ultralytics draws none below it

type Point = tuple[float, float]
type Box = Sequence[float]  # min x, min y, max x, max y
MISSING_POINT = (np.nan, np.nan)


class EmptyStatus(enum.Enum):
    """What a label file means by an image without points."""

    BACKGROUND = enum.auto()
    UNLABELLED = enum.auto()
    UNKNOWN = enum.auto()  # the format writes both in the same way


class RawInstance(NamedTuple):
    """One object in the file's pixel convention or, without points and box, only an image.

    Attributes:
        image_name: The image's path as written in the file.
        points: (x, y) by keypoint name; NaN for a keypoint that is declared but not labelled.
        image_size: The image's width and height, if the file specifies them.
        box: The bounding box, if there is one.
        object_name: The object's class, or "".
        empty_status: Applies if no instance of the image has a point.
        is_ungrouped: Whether this is a single point that no group or box assigns to an object.
        placeholder_count: The number of points that `parse_points` rejected although their
            visibility is not 0.
        frame_index: The image's index in its video, if points may have been interpolated over
            the frames without being marked.
        interpolated_points: The image's points that are marked as interpolated.
        image_path: The image file, if the reader has identified it.
    """

    image_name: str
    points: Mapping[str, Point]
    image_size: tuple[int, int] | None = None
    box: Box | None = None
    object_name: str = ""
    empty_status: EmptyStatus = EmptyStatus.UNKNOWN
    is_ungrouped: bool = False
    placeholder_count: int = 0
    frame_index: int | None = None
    interpolated_points: frozenset[Point] = frozenset()
    image_path: Path | None = None

    @property
    def labelled_points(self) -> list[Point]:
        return [point for point in self.points.values() if not math.isnan(point[0])]

    def parse_points(self, names: Iterable[str], triples: Iterable[Sequence[float]]) -> Self:
        """Returns a copy with the points of `triples`: x, y, and a visibility or a confidence.

        Visibility 0 means not labelled; 1 means occluded but labelled, like a stud's base.
        Exporters also write (0, 0) or (-1, -1) for a missing point, with any visibility.
        """
        may_reach_origin = self.box is None or max(self.box[:2]) <= CLICK_TOLERANCE_PX
        points = {}
        placeholder_count = 0
        for name, (x, y, visibility) in zip(names, triples, strict=True):
            is_placeholder = x == y <= 0 and not (
                x == 0 and visibility in (1, 2) and may_reach_origin
            )
            is_missing = is_placeholder or visibility < MIN_CONFIDENCE
            points[name] = MISSING_POINT if is_missing else (x, y)
            placeholder_count += is_missing and visibility != 0
        return self._replace(points=points, placeholder_count=placeholder_count)


@dataclasses.dataclass(frozen=True)
class Label:
    """One instance's keypoints, for a model that locates one object at a time.

    Attributes:
        image_name: The image's path as written in the label file.
        points_px: [keypoint, 2] in that image; NaN where a point is missing.
        image_size: The image's width and height, if the label file specifies them.
        region: This instance's crop, if the image has other instances too.
    """

    image_name: str
    points_px: np.ndarray
    image_size: tuple[int, int] | None = None
    region: Region | None = None

    @property
    def display_name(self) -> str:
        return f"{self.image_name}#{self.region.name}" if self.region else self.image_name


@dataclasses.dataclass(frozen=True)
class LabelledImage:
    """All instances of one image; a background image has none.

    Attributes:
        image_name: The image's path as written in the label file.
        image_size: The image's width and height, if the label file specifies them.
        points_px: [instance, keypoint, 2]; NaN where a point is missing.
        class_indices: [instance].
        boxes_px: [instance, 4] min x, min y, max x, max y; NaN for an instance without a box.
        ignored_boxes_px: [box, 4] of objects that have no point: neither target nor background.
        is_presumed_background: Whether the image has no instance, in a format that writes an
            image that has not been labelled yet in the same way.
        scores: [instance] confidences, if the instances are predictions.
    """

    image_name: str
    image_size: tuple[int, int] | None
    points_px: np.ndarray
    class_indices: np.ndarray
    boxes_px: np.ndarray
    ignored_boxes_px: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 4)))
    is_presumed_background: bool = False
    scores: np.ndarray | None = None

    @classmethod
    def from_points(
        cls,
        image_name: str,
        image_size: Sequence[int] | np.ndarray,
        points_px: np.ndarray,
        class_indices: np.ndarray | None = None,
        boxes_px: np.ndarray | None = None,
        scores: np.ndarray | None = None,
    ) -> Self:
        """Returns an image whose instances default to class 0 and no box."""
        instance_count = len(points_px)
        return cls(
            image_name,
            (int(image_size[0]), int(image_size[1])),
            points_px,
            np.zeros(instance_count, int) if class_indices is None else class_indices,
            np.full((instance_count, 4), np.nan) if boxes_px is None else boxes_px,
            scores=scores,
        )


def parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Returns (width, height), or None where a labelling tool omitted either or wrote 0."""
    return (int(width), int(height)) if width and height else None


def check_instance_count(path: Path, image_name: str, instance_count: int) -> None:
    if instance_count > MAX_INSTANCES:
        reason = f"{image_name} has over {MAX_INSTANCES:,} objects"
        raise InputError(path, reason, "Crop the image")


def check_distinct_names(path: Path, image_names: Iterable[str]) -> None:
    """Rejects two entries with one name, whose objects would be merged into one image."""
    for name, count in collections.Counter(image_names).items():
        if count > 1:
            hint = "Keep one entry for each image, and give different images different paths"
            raise InputError(path, f"several images are named {name}", hint)


def compute_bounds(points: Sequence[Sequence[float]] | np.ndarray) -> Box:
    """Returns the box around [point, 2] `points`."""
    return [*np.min(points, axis=0).tolist(), *np.max(points, axis=0).tolist()]


def group_by_image(instances: Iterable[RawInstance]) -> dict[str, list[RawInstance]]:
    instances_by_image: dict[str, list[RawInstance]] = {}
    for instance in instances:
        instances_by_image.setdefault(instance.image_name, []).append(instance)
    return instances_by_image


def format_names(names: Sequence[str]) -> str:
    """Returns the first three `names`, for a message."""
    return ", ".join([*names[:3], *["..."] * (len(names) > 3)])
