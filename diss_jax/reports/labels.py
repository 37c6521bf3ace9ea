"""Renders an HTML page that shows how a label file was parsed."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diss_jax.labels import LabelledImage, Labels
from metrology_core.images import normalise_brightness
from metrology_core.measurement import verdicts
from metrology_core.reporting import html_report
from metrology_core.reporting.drawing import Annotation, draw_overlay

_TITLE = "Labels"
_MAX_IMAGES = 12
_BOX_OUTLINE_INDICES = np.array([(0, 1), (2, 1), (2, 3), (0, 3), (0, 1)])


def build_summary_table(labels: Labels) -> list[list[str]]:
    """Returns a header and, per class and keypoint, its label count and its first position."""
    points_px = np.concatenate([image.points_px for image in labels.images])
    class_indices = np.concatenate([image.class_indices for image in labels.images])
    image_names = np.array([image.image_name for image in labels.images for _ in image.points_px])
    rows = [["Class", "Keypoint", "Placed", "First position", "In"]]
    for class_index, keypoint_index in np.argwhere(labels.class_keypoint_mask):
        is_class = class_indices == class_index
        indices = np.flatnonzero(is_class & np.isfinite(points_px[:, keypoint_index, 0]))
        first_cells = ["", ""]
        if len(indices):
            x, y = points_px[indices[0], keypoint_index]
            first_cells = [f"{x:.2f}, {y:.2f}", str(image_names[indices[0]])]
        names = [labels.classes[class_index], labels.keypoints[keypoint_index]]
        rows.append([*names, f"{len(indices)} of {is_class.sum()}", *first_cells])
    return rows if any(labels.classes) else [row[1:] for row in rows]


def describe_images(labels: Labels) -> str:
    """Returns the numbers of objects and of each sort of image."""
    counts = [len(image.points_px) for image in labels.images]
    ignored_count = sum(len(image.ignored_boxes_px) for image in labels.images)
    sentences = {
        f"{sum(counts)} objects in {np.count_nonzero(counts)} images.": True,
        f"{counts.count(0)} images are background.": 0 in counts,
        f"{len(labels.unlabelled_image_names)} are unlabelled.": labels.unlabelled_image_names,
        f"{ignored_count} boxes have no point, and are ignored.": ignored_count,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _build_annotations(labels: Labels, image: LabelledImage, side_px: int) -> Iterator[Annotation]:
    """Yields every object, and names the first of each class and its keypoints."""
    no_points = np.zeros((0, 2))
    text_offset_px = np.array([0, side_px / 50])
    for box_px in image.ignored_boxes_px:
        outline_px = box_px[_BOX_OUTLINE_INDICES]
        yield Annotation([outline_px], no_points, outline_px[0], "ignored", verdicts.CANNOT_TELL)
    for index, class_index in enumerate(image.class_indices):
        is_labelled = np.isfinite(image.points_px[index, :, 0])
        points_px = image.points_px[index, is_labelled]
        outline_px = image.boxes_px[index][_BOX_OUTLINE_INDICES]
        # Without a box, a line shows which points belong together.
        is_grouped = labels.has_several_objects
        polylines = [outline_px] if np.isfinite(outline_px).all() else [points_px] * is_grouped
        class_name = labels.classes[class_index] if len(labels.classes) > 1 else ""
        top_px = np.vstack([points_px, *polylines])[:, 1].min()
        anchor_px = np.array([points_px[:, 0].mean(), top_px]) - text_offset_px / 2
        yield Annotation(polylines, points_px, anchor_px, class_name, "")
        if class_index not in image.class_indices[:index]:
            names = np.array(labels.keypoints)[is_labelled].tolist()
            for name, point_px in zip(names, points_px, strict=True):
                yield Annotation([], no_points, point_px + text_offset_px, name, "")


def write_report(path: Path, labels: Labels) -> None:
    """Writes the page, with overlays of the first `_MAX_IMAGES` images.

    Every image is read, so that `labels` raises `InputError` for any label that does not fit.
    """
    labels = labels.drop_missing_background()
    labels.check_distinct_images()
    overlays: list[html_report.EmbeddedImage] = []
    for label, image in labels.iterate_images():
        if len(overlays) < _MAX_IMAGES:
            annotations = list(_build_annotations(labels, label, max(image.shape)))
            overlay = draw_overlay(normalise_brightness(image), annotations, label.image_name)
            overlays.append(html_report.EmbeddedImage.from_array(overlay, label.image_name))
    text = (
        f"{describe_images(labels)} Images are shown as a viewer shows them, and the first pixel's "
        "centre is (0, 0)."
    )
    section = html_report.Section(str(labels.path), text, build_summary_table(labels), overlays)
    html_report.write_html_report(path, _TITLE, [section])
