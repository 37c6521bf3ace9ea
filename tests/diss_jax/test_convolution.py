import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diss_jax.models.convolution import convolve, force_xla_convolution


def compute_output_and_gradients(images, kernel):
    def compute_loss(images, kernel):
        outputs = convolve(images, kernel, (2, 2), "VALID")
        return jnp.sin(outputs).sum(), outputs

    return jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(images, kernel)


@pytest.mark.parametrize("shape", [(2, 7, 8, 3), (3, 10, 9, 6)])
def test_cpu_lowering_equals_xla_convolution(shape):
    rng = np.random.default_rng(0)
    images = rng.standard_normal(shape, "f")
    kernel = rng.standard_normal((3, 3, shape[-1], 4), "f")
    with force_xla_convolution():
        expected = compute_output_and_gradients(images, kernel)
    actual = compute_output_and_gradients(images, kernel)
    for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-3)
