"""Crops unlabelled images, and pseudo-labels them with the current model."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from diss_jax.datasets.examples import Dataset
from diss_jax.inference.batching import run_network
from diss_jax.inference.model import Model
from diss_jax.methods.precise.sampling import ExampleSet
from diss_jax.photometry import InputKind
from metrology_core.console import create_progress_bar
from metrology_core.io.row_arrays import Rows, concatenate_rows, stack_rows, take_rows

_MAX_SIGMA_QUANTILE = 0.85  # images whose estimates disagree more than this quantile are excluded
_MIN_CONFIDENCE = 0.3

_log = logging.getLogger(__name__)


def crop_unlabelled_images(model: Model, dataset: Dataset) -> dict[InputKind, Rows]:
    """Returns [image, input_px, input_px, 3] crops of the object, by kind that `model` accepts."""
    if "unlabelled" in dataset.splits:
        return {"photos": dataset.splits["unlabelled"].images}
    if "unlabelled" not in dataset.streams:
        return {}
    kinds: list[InputKind] = []

    def generate_crops() -> Iterator[np.ndarray]:
        with create_progress_bar("Searching unlabelled images", None, "image") as progress:
            for frame in dataset.streams["unlabelled"]():
                kind = model.infer_input_kind(frame.image)
                kinds.append(kind)
                yield model.preprocess_image(frame.image, kind).image
                progress.update()

    crops = stack_rows(generate_crops())
    crops_by_kind: dict[InputKind, Rows] = {}
    for kind in dict.fromkeys(kinds):
        if kind in model.uncertainty_by_kind:
            crops_by_kind[kind] = take_rows(crops, np.array(kinds) == kind)
        else:
            hint = "; to learn from them, add --photos" if kind == "photos" else ""
            count = kinds.count(kind)
            _log.info("Left out %d unlabelled %s, since none is labelled%s", count, kind, hint)
    return crops_by_kind


def generate_pseudo_labels(teacher: Model, images_by_kind: Mapping[InputKind, Rows]) -> ExampleSet:
    """Returns the images in which `teacher` consistently detects one object, with its anchors."""
    anchors_from_points = np.linalg.inv(teacher.params["points_from_anchors"])
    columns_by_kind = []
    for kind, images in images_by_kind.items():
        outputs = run_network(teacher.network, teacher.params, images, kind)
        statuses = [teacher.get_object_status(output, kind) for output in outputs.split_batch()]
        sigma_px = outputs.ensemble_sigma_px.mean(axis=1)
        is_consistent = sigma_px <= np.quantile(sigma_px, _MAX_SIGMA_QUANTILE)
        anchors_px = anchors_from_points @ outputs.points_px
        # A point with a weak or ambiguous heatmap stays unlabelled.
        is_weak = outputs.confidence < _MIN_CONFIDENCE
        is_ambiguous = outputs.second_peak_score > outputs.confidence / 2
        anchors_px[is_weak | is_ambiguous] = np.nan
        has_anchor = np.isfinite(anchors_px).any(axis=(1, 2))
        mask = (np.array(statuses) == "ok") & is_consistent & has_anchor
        is_normals = np.full(mask.sum(), kind == "normals")
        columns_by_kind.append((take_rows(images, mask), anchors_px[mask], is_normals))
    image_parts, anchor_parts, kind_parts = zip(*columns_by_kind, strict=True)
    images = concatenate_rows(image_parts)
    capture_ids = np.arange(len(images)).astype(str)
    return ExampleSet(images, np.concatenate(anchor_parts), capture_ids, np.concatenate(kind_parts))
