"""Pictures of misses and false detections."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from diss_jax.evaluation.matching import ImageMatches, InstanceSet
from diss_jax.evaluation.results import Evaluation
from metrology_core.images import normalise_brightness
from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import Annotation, draw_detail, draw_overlay
from metrology_core.reporting.html_report import EmbeddedImage, Section

_MAX_FRAME_COUNT = 4
_MAX_DETAIL_COUNT = 48  # of misses, and of false detections
_DETAIL_SIDE_PX = 200
_DEFAULT_RADIUS_PX = 24.0
_CONTEXT_RATIO = 1.6  # of a detail's side to that of its object's box
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)])
_MISSES = "Misses"
_FALSE_DETECTIONS = "False detections"
_EXPLANATIONS = {
    _MISSES: "Labelled objects that were not found, or were given another class.",
    _FALSE_DETECTIONS: "If one shows a real object, its label is missing or has another class.",
}


class _Mistake(NamedTuple):
    heading: str
    class_name: str
    annotation: Annotation


def _annotate_instance(
    instances: InstanceSet, index: int, radius_px: float, verdict: str
) -> Annotation:
    points_px = instances.points_px[index]
    points_px = points_px[np.isfinite(points_px[:, 0])]
    centre_px = points_px.mean(axis=0)
    radius_px = max(radius_px, 1.2 * np.abs(points_px - centre_px).max())
    return Annotation([centre_px + radius_px * _SQUARE], points_px, centre_px, "", verdict)


def _find_mistakes(matches: ImageMatches) -> Iterator[_Mistake]:
    labels = matches.labels
    detections = matches.detections
    for index in matches.missed_indices:
        annotation = _annotate_instance(labels, index, matches.radii_px[index], verdicts.FAIL)
        yield _Mistake(_MISSES, labels.class_names[index], annotation)
    radius_px = float(np.median(matches.radii_px)) if len(matches.radii_px) else _DEFAULT_RADIUS_PX
    for index in matches.false_indices:
        annotation = _annotate_instance(detections, index, radius_px, verdicts.CANNOT_TELL)
        yield _Mistake(_FALSE_DETECTIONS, detections.class_names[index], annotation)


def _draw_mistake(image: np.ndarray, image_name: str, mistake: _Mistake) -> EmbeddedImage:
    annotation = mistake.annotation
    centre_px = annotation.anchor
    # Polylines of one vertex are invisible, and extend the crop.
    corners_px = centre_px + _CONTEXT_RATIO * (annotation.polylines[0][[0, 2]] - centre_px)
    annotation = annotation._replace(polylines=[*annotation.polylines, *corners_px[:, None]])
    caption = f"{image_name}: {mistake.class_name} ({centre_px[0]:.0f}, {centre_px[1]:.0f})"
    return EmbeddedImage.from_array(draw_detail(image, [annotation], _DETAIL_SIDE_PX), caption)


def _draw_frame(
    image: np.ndarray, matches: ImageMatches, mistakes: list[_Mistake]
) -> EmbeddedImage:
    annotations = [
        _annotate_instance(matches.detections, index, radius_px, verdicts.PASS)
        for index, radius_px in zip(
            matches.detection_indices, matches.radii_px[matches.label_indices], strict=True
        )
    ]
    annotations += [mistake.annotation for mistake in mistakes]
    name = matches.image.image_name
    return EmbeddedImage.from_array(draw_overlay(image, annotations, name), name)


def build_match_sections(evaluation: Evaluation, shows_frames: bool) -> list[Section]:
    """Returns details of the mistakes and, if `shows_frames`, the frames that have the most."""
    results = [(matches, list(_find_mistakes(matches))) for matches in evaluation.matches]
    results.sort(key=lambda result: -len(result[1]))
    frames: list[EmbeddedImage] = []
    details: dict[str, list[EmbeddedImage]] = {heading: [] for heading in _EXPLANATIONS}
    for matches, mistakes in results:
        needs_frame = shows_frames and len(frames) < _MAX_FRAME_COUNT
        needs_detail = any(len(details[item.heading]) < _MAX_DETAIL_COUNT for item in mistakes)
        if not needs_frame and not needs_detail:
            continue
        image = normalise_brightness(evaluation.labels.read_image(matches.image))
        if needs_frame:
            frames.append(_draw_frame(image, matches, mistakes))
        for mistake in mistakes:
            if len(images := details[mistake.heading]) < _MAX_DETAIL_COUNT:
                images.append(_draw_mistake(image, matches.image.image_name, mistake))
    limit = f"At most {_MAX_DETAIL_COUNT} are shown."
    sections = [
        Section(heading, f"{_EXPLANATIONS[heading]} {limit}", images=images)
        for heading, images in details.items()
        if images
    ]
    legend = "Those with the most mistakes. Green is a match, red a miss, amber a false detection."
    return [*sections, Section("Frames", legend, images=frames)] if frames else sections
