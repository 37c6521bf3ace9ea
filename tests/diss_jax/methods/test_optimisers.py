"""The optimiser of a stage: gradient reversal, alternation and the schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from diss_jax.methods import optimisers
from tests.training_helpers import assert_close

PARAMS = {"extractor": jnp.array([1.0, -2.0]), "discriminator": jnp.array([3.0])}
ADAM = optimisers.build_update_rule("adam", momentum=0.9, weight_decay=0.1)


def compute_learning_rate(step):
    return 0.1 * (step + 1)


def test_reversal_at_strength_half_turns_gradient_2_into_minus_1():
    reversal = optimisers.reverse_gradient(0.5)
    updates, _ = reversal.update(
        {"extractor": jnp.array(0.0), "discriminator": jnp.array(2.0)},
        reversal.init(None),
        adversary_gradients={"extractor": jnp.array(2.0)},
    )
    assert updates == {"extractor": -1, "discriminator": 2}


def test_reversal_precedes_adam_moments():
    optimiser = optimisers.build_optimiser(PARAMS, ADAM, compute_learning_rate, 0.5)
    _, opt_state = optimiser.update(
        optax.tree.full_like(PARAMS, 3),
        optimiser.init(PARAMS),
        PARAMS,
        active_networks=PARAMS,
        adversary_gradients={"extractor": jnp.array([2.0, 8.0])},
    )
    first_moments = optax.tree.get(optimisers.get_rule_states(opt_state)["extractor"], "mu")
    np.testing.assert_allclose(first_moments["extractor"], 0.1 * np.array([2, -1]), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [0, 7])
def test_alternation_equals_one_adam_per_network_with_shared_schedule(first_step):
    optimiser = optimisers.build_optimiser(PARAMS, ADAM, compute_learning_rate)
    params = PARAMS
    opt_state = optimisers.set_step_counters(optimiser.init(params), jnp.int32(first_step))
    expected_params = dict(PARAMS)
    expected_states = {name: ADAM.init(PARAMS[name]) for name in PARAMS}
    for step, name in enumerate(["discriminator", "discriminator", "extractor"] * 2, first_step):
        gradients = jax.tree.map(jnp.sin, params)
        updates, opt_state = optimiser.update(
            gradients, opt_state, params, active_networks={name}, adversary_gradients={}
        )
        params = optax.apply_updates(params, updates)
        direction, expected_states[name] = ADAM.update(
            gradients[name], expected_states[name], expected_params[name]
        )
        expected_params[name] -= compute_learning_rate(step) * direction
        # The waiting network's moments and count are compared too.
        rule_states = optimisers.get_rule_states(opt_state)
        assert_close(jax.tree.leaves(rule_states), jax.tree.leaves(expected_states), 1e-6)
        assert_close(params, expected_params, 1e-5)
