"""Removes the points that CVAT has interpolated between a video's keyframes."""

import logging
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from diss_jax.labels.records import MISSING_POINT, Point, RawInstance, compute_bounds

_FRAME_NAME = re.compile(r"(?:^|[/\\])frame_(\d{6})(?:\.\w+)?$")
_ROUNDING_PX = 0.021  # CVAT writes two decimals, and an extrapolation sums four rounding errors
_NAME_SPACING_PX = 1e10  # exceeds any distance, so that only points of one name are neighbours
_NEIGHBOUR_COUNT = 3

_log = logging.getLogger(__name__)


def parse_frame_index(image_name: str) -> int | None:
    """Returns the index in a name that CVAT gives to a video's frame, or else None."""
    match = _FRAME_NAME.search(image_name)
    return int(match[1]) if match else None


def _find_linear_points(
    previous: np.ndarray, current: np.ndarray, following: np.ndarray
) -> set[Point]:
    """Returns the `current` points that equal a `previous` one, or are midway to `following`.

    Each argument is [point, 3]: x, y, and a coordinate that identifies the keypoint's name.
    """
    from scipy.spatial import KDTree  # slow to import

    neighbour_ranks = list(range(1, min(_NEIGHBOUR_COUNT, len(previous)) + 1))
    distances_px, indices = KDTree(previous).query(current, neighbour_ranks, p=np.inf)
    is_linear = distances_px[:, 0] == 0
    if len(following):
        misses_px, _ = KDTree(following).query(2 * current[:, None] - previous[indices], p=np.inf)
        is_linear |= (misses_px <= _ROUNDING_PX).any(axis=1)
    return {(x, y) for x, y, _ in current[is_linear].tolist()}


def _infer_interpolated_points(
    instances: Sequence[RawInstance],
) -> dict[tuple[str, int], set[Point]]:
    """Returns the interpolated points by directory and frame index, from the geometry alone.

    Only CVAT's video format marks them; its other exports write them like manual labels.
    """
    name_indices: dict[str, int] = {}
    rows_by_frame: dict[tuple[str, int], list[tuple[float, float, float]]] = {}
    for instance in instances:
        if instance.frame_index is not None:
            rows = rows_by_frame.setdefault(_get_frame_key(instance), [])
            for name, (x, y) in instance.points.items():
                if not np.isnan(x):
                    name_index = name_indices.setdefault(name, len(name_indices))
                    rows.append((x, y, name_index * _NAME_SPACING_PX))
    frame_step = int(
        np.gcd.reduce(np.diff(sorted(index for _, index in rows_by_frame)).astype(int))
    )
    points_by_frame = {}
    for directory, index in rows_by_frame:
        previous, current, following = (
            np.array(rows_by_frame.get((directory, index + offset), []))
            for offset in (-frame_step, 0, frame_step)
        )
        if frame_step and len(previous) and len(current):
            points_by_frame[directory, index] = _find_linear_points(previous, current, following)
    return points_by_frame


def _get_frame_key(instance: RawInstance) -> tuple[str, int]:
    frame_index = -1 if instance.frame_index is None else instance.frame_index
    return posixpath.dirname(instance.image_name), frame_index


def remove_interpolated_points(path: Path, instances: Sequence[RawInstance]) -> list[RawInstance]:
    """Returns `instances` with interpolated points missing. One that loses all keeps a box."""
    inferred_points = _infer_interpolated_points(instances)
    results = []
    removed_count = 0
    for instance in instances:
        frame_points = inferred_points.get(_get_frame_key(instance), set())
        labelled_points = instance.labelled_points
        removed_points = {
            point
            for point in labelled_points
            if point in instance.interpolated_points or point in frame_points
        }
        if removed_points:
            removed_count += len(removed_points)
            points = {
                name: MISSING_POINT if point in removed_points else point
                for name, point in instance.points.items()
            }
            instance = instance._replace(points=points)
            if not instance.labelled_points:
                instance = instance._replace(box=instance.box or compute_bounds(labelled_points))
        results.append(instance)
    if removed_count:
        _log.info("%s: left out %d points interpolated between keyframes", path, removed_count)
    return results
