"""Determines the classes and keypoints of a label file's instances."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from diss_jax.labels.records import MAX_KEYPOINTS, RawInstance
from metrology_core.errors import InputError


def collect_names(path: Path, names: Sequence[str], noun: str) -> tuple[str, ...]:
    """Returns the distinct `names` in order, and rejects two spellings of one name."""
    distinct_names = tuple(dict.fromkeys(names))
    if len(distinct_names) > MAX_KEYPOINTS:
        reason = f"the file has {len(distinct_names):,} {noun}, and the limit is {MAX_KEYPOINTS:,}"
        raise InputError(path, reason, f"Keep only the {noun} that you need")
    normalised_names = {
        unicodedata.normalize("NFKC", name).casefold().strip(" .\0") for name in distinct_names
    }
    if len(normalised_names) < len(distinct_names):
        reason = f"some {noun} differ only in letter case or form: {', '.join(distinct_names)}"
        raise InputError(path, reason, "Spell each name in one way")
    return distinct_names


def _find_keypoint_sets(instances: Sequence[RawInstance]) -> list[frozenset[str]]:
    """Returns the disjoint sets of keypoint names that the instances connect."""
    keypoint_sets: list[frozenset[str]] = []
    for names in dict.fromkeys(frozenset(instance.points) for instance in instances):
        merged_names = names.union(*(other for other in keypoint_sets if other & names))
        keypoint_sets = [other for other in keypoint_sets if not other & names] + [merged_names]
    return keypoint_sets


def infer_classes(path: Path, instances: Sequence[RawInstance]) -> list[RawInstance]:
    """Returns `instances`, which have points, with a class for those that the file gives none.

    An instance takes the class that shares its keypoint names. Objects in one image whose names
    never occur together are of different classes, which are named after their keypoints.
    """
    keypoints = collect_names(
        path, [name for item in instances for name in item.points], "keypoints"
    )
    named_instances = [instance for instance in instances if instance.object_name]
    has_shared_image = len({instance.image_name for instance in instances}) < len(instances)
    if len(named_instances) == len(instances) or not (named_instances or has_shared_image):
        return list(instances)
    classes_by_keypoint: dict[str, set[str]] = {name: set() for name in keypoints}
    for instance in named_instances:
        for name in instance.points:
            classes_by_keypoint[name].add(instance.object_name)
    keypoint_sets = _find_keypoint_sets([item for item in instances if not item.object_name])
    class_by_keypoint: dict[str, str] = {}
    for names in keypoint_sets:
        classes = set().union(*(classes_by_keypoint[name] for name in names))
        if len(classes) > 1:
            unnamed = next(i for i in instances if not i.object_name and names & set(i.points))
            reason = f"an object of {unnamed.image_name} may be {' or '.join(sorted(classes))}"
            raise InputError(path, reason, "Draw a box with its class around it")
        is_only_class = len(keypoint_sets) == 1 and not named_instances
        default_name = "" if is_only_class else "+".join(sorted(names))
        class_by_keypoint |= dict.fromkeys(names, classes.pop() if classes else default_name)
    return [
        item if item.object_name else item._replace(object_name=class_by_keypoint[min(item.points)])
        for item in instances
    ]
