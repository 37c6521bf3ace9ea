"""Equations 5, 6, 7 and 10. Each is a mean over the batch where the paper has a sum.

q is the discriminator's probability that its input is a normal map: q_t for the normal maps of
D_t, and q_r for their aligned photos in D_r.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

type ArraysBySplit = Mapping[str, jax.Array]


def compute_sorting_loss(logits: ArraysBySplit, targets: ArraysBySplit) -> jax.Array:
    """Equation 5: returns L_p from each split's [batch, permutation] logits and [batch] targets."""
    cross_entropies = [
        optax.softmax_cross_entropy_with_integer_labels(logits[split], targets[split]).mean()
        for split in logits
    ]
    return jnp.stack(cross_entropies).sum()


def compute_discriminator_loss(photo_logits: jax.Array, normal_logits: jax.Array) -> jax.Array:
    """Equation 6: returns L_q^d = -log(1 - q_r) - log(q_t), from the [batch] logits of q."""
    return jnp.mean(-jax.nn.log_sigmoid(-photo_logits) - jax.nn.log_sigmoid(normal_logits))


def compute_confusion_loss(normal_logits: jax.Array) -> jax.Array:
    """Equation 7: returns L_q^g = -log(1 - q_t), small when normal maps are classed as photos."""
    return jnp.mean(-jax.nn.log_sigmoid(-normal_logits))


def compute_regression_loss(predicted: jax.Array, targets: jax.Array) -> jax.Array:
    """Equation 10: returns L_r, the mean squared error of [batch, keypoint, 2] points.

    NaN targets are excluded.
    """
    labelled_mask = ~jnp.isnan(targets)
    squared_errors = optax.squared_error(predicted, jnp.where(labelled_mask, targets, 0))
    return jnp.sum(squared_errors, where=labelled_mask) / jnp.maximum(labelled_mask.sum(), 1)
