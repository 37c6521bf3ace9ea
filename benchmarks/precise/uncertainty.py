"""Evaluates the statuses and standard deviations that a stud model reports."""

from collections.abc import Sequence

import numpy as np
import trimesh

from diss_jax.datasets.examples import Frame
from diss_jax.datasets.rendered_source import render_stud_frames
from diss_jax.inference.model import Model, Prediction
from diss_jax.simulation import meshes
from diss_jax.simulation.scenes import Camera

_SEED = 9  # no model is trained or tuned on these scenes
_MAX_PAIR_COUNT = 20


def _compute_flagged_fraction(predictions: Sequence[Prediction]) -> float:
    return float(np.mean([set(prediction.status) != {"ok"} for prediction in predictions]))


def _render_normal_maps(stud: meshes.Stud, prefix: str, count: int) -> list[np.ndarray]:
    return [
        render_stud_frames(stud, _SEED, Camera(), f"{prefix}/{index}", None)[0].image
        for index in range(count)
    ]


def render_invalid_images() -> dict[str, list[np.ndarray]]:
    """Returns normal maps of empty sheets, half with a weld bead, and of other stud types."""
    standard_stud = meshes.build_stud("S")
    empty_images = []
    # The bead surrounds the base, so a base wider than the frame moves the bead out of view.
    for radius_mm in (standard_stud.base_radius_mm, 60):
        hidden_mesh = trimesh.creation.cylinder(radius_mm, 0.1).apply_translation((0, 0, -15))
        hidden_stud = meshes.Stud(hidden_mesh, standard_stud.points_mm)
        empty_images += _render_normal_maps(hidden_stud, f"empty{radius_mm}", 30)
    other_type_images = [
        image
        for stud_type in "NPTB"
        for image in _render_normal_maps(meshes.build_stud(stud_type), stud_type, 10)
    ]
    return {"empty": empty_images, "other_type": other_type_images}


def evaluate_uncertainty(
    model: Model, valid_frames: Sequence[Frame], invalid_images: dict[str, list[np.ndarray]]
) -> dict[str, float]:
    """Returns the fraction of errors within two sigma, and the flagged fraction of each group."""
    predictions = model.predict_all(frame.image for frame in valid_frames)
    z_scores = np.array(
        [
            (prediction.points_px - frame.points_px) / prediction.sigma_px[:, None]
            for prediction, frame in zip(predictions, valid_frames, strict=True)
        ]
    )
    pairs = zip(valid_frames[:_MAX_PAIR_COUNT], valid_frames[_MAX_PAIR_COUNT:], strict=False)
    two_stud_images = [np.hstack([left.image, right.image]) for left, right in pairs]
    return {
        "within_two_sigma": float(np.mean(np.abs(z_scores[np.isfinite(z_scores)]) <= 2)),
        "flagged_good": _compute_flagged_fraction(predictions),
        **{
            f"flagged_{name}": _compute_flagged_fraction(model.predict_all(images))
            for name, images in (invalid_images | {"two_studs": two_stud_images}).items()
        },
    }
