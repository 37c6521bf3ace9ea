"""Section 3.3: the pretext's puzzle accuracy and remaining domain gap, on held-out images."""

import functools
from typing import Any

import jax
import numpy as np

from diss_jax.datasets.examples import Dataset
from diss_jax.methods.diss import jigsaw, pretext
from diss_jax.methods.diss.pretext import PretextStepConfig
from diss_jax.models import Params
from diss_jax.models.diss import DissNetwork

_PUZZLES_PER_IMAGE = 10
_MAX_IMAGES = 200
_FOLD_COUNT = 5
_RIDGE_FRACTION = 0.1  # of the features' total variance


@functools.partial(jax.jit, static_argnums=0)
def _solve_puzzles(
    step_config: PretextStepConfig, params: Params, key: jax.Array, images: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns one puzzle per image: [image, feature] representations, and [image] solved flags."""
    hyperparameters = step_config.hyperparameters
    tiles, targets = jigsaw.cut_puzzles(
        key, images, hyperparameters.orders, hyperparameters.tile_px
    )
    representation = pretext.extract_representation(step_config, params["extractor"], tiles)
    logits = pretext.classify_permutation(step_config, params["sorter"], representation)
    return representation, logits.argmax(axis=-1) == targets


def _standardise_features(features: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Equation 13: returns [image, feature] `features` standardised by `reference`'s statistics."""
    # The floor keeps constant features finite.
    sigma = reference.std(axis=0) + 0.01 * reference.std() + 1e-12
    return (features - reference.mean(axis=0)) / sigma


def compute_probe_accuracy(normals: np.ndarray, photos: np.ndarray) -> float:
    """Returns a ridge classifier's cross-validated accuracy on two [image, feature] sets.

    0.5 is chance, and 1 means that the domains are linearly separable.
    """
    features = np.concatenate([normals, photos], dtype=np.float64)
    targets = np.repeat([1.0, -1.0], [len(normals), len(photos)])
    fold_indices = np.arange(len(targets)) % _FOLD_COUNT
    correct_count = 0
    for fold_index in np.unique(fold_indices):
        train_mask = fold_indices != fold_index
        standardised = _standardise_features(features, features[train_mask])
        kernel = standardised @ standardised[train_mask].T
        ridge = _RIDGE_FRACTION * kernel[train_mask].diagonal().mean() + 1e-12
        regularised_kernel = kernel[train_mask] + ridge * np.eye(train_mask.sum())
        weights = np.linalg.solve(regularised_kernel, targets[train_mask])
        predictions = kernel[~train_mask] @ weights
        correct_count += np.sum((predictions > 0) == (targets[~train_mask] > 0))
    return float(correct_count / len(targets))


def compute_principal_components(
    normals: np.ndarray, photos: np.ndarray
) -> dict[str, list[list[float]]]:
    """Equations 12 to 17: returns each [image, feature] set's [image, 2] leading components."""
    features = np.concatenate([normals, photos], dtype=np.float64)
    standardised = _standardise_features(features, features)
    left_vectors, singular_values, _ = np.linalg.svd(standardised, full_matrices=False)
    points = (left_vectors[:, :2] * singular_values[:2]).round(2).tolist()
    return {"normals": points[: len(normals)], "photos": points[len(normals) :]}


def evaluate_pretext(
    step_config: PretextStepConfig, network: DissNetwork, params: Params, dataset: Dataset
) -> dict[str, Any]:
    """Returns the puzzle accuracy of each domain with test images and, given both, the probes."""
    domain_by_split = {"test": dataset.metadata.input_kind, "test_photos": "photos"}
    images_by_domain = {
        domain: dataset.splits[split].images[:_MAX_IMAGES]
        for split, domain in domain_by_split.items()
        if split in dataset.splits
    }
    accuracies = {}
    puzzle_features = {}
    for index, (domain, images) in enumerate(images_by_domain.items()):
        keys = jax.random.split(jax.random.PRNGKey(index), _PUZZLES_PER_IMAGE)
        representations, solved_masks = zip(
            *(_solve_puzzles(step_config, params, key, images) for key in keys), strict=True
        )
        accuracies[domain] = float(np.mean(solved_masks))
        puzzle_features[domain] = np.asarray(representations[0])
    if len(images_by_domain) < 2:
        return {"puzzle_accuracy": accuracies}

    image_features = {
        domain: np.reshape(network.extract_features(params, images), (len(images), -1))
        for domain, images in images_by_domain.items()
    }
    return {
        "puzzle_accuracy": accuracies,
        "domain_probe_accuracy": compute_probe_accuracy(**puzzle_features),
        "whole_image_probe_accuracy": compute_probe_accuracy(**image_features),
        "components": compute_principal_components(**puzzle_features),
    }
