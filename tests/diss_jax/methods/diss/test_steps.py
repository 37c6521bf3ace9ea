"""The losses, update rules and puzzles of DISS, against the paper's equations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diss_jax.methods import optimisers
from diss_jax.methods.diss import jigsaw, losses, pretext, regression, stages
from diss_jax.models.convolution import force_xla_convolution
from tests.helpers import are_trees_equal, build_tiny_config
from tests.training_helpers import build_voting_stage, has_full_precision, lower_step

KEY = jax.random.PRNGKey(0)
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 65535, (3, 2, 72, 72, 3), np.uint16)
PRETEXT_BATCH = dict(zip(("labelled", "aligned", "unlabelled"), IMAGES, strict=True))
REGRESSION_BATCH = {"images": IMAGES[0], "points_px": RNG.uniform(0, 72, (2, 2, 2)).astype("f4")}
SGD_OVERRIDES = {"pretext.optimiser": "sgd", "pretext.learning_rate": 1.0}


def perturb_state(state):
    """Returns `state` with noise, since zero-initialised output layers pass no gradient back."""
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape).astype("f4"), state.params)
    step = state.step + 3
    opt_state = optimisers.set_step_counters(state.opt_state, step)
    return state.replace(params=params, step=step, opt_state=opt_state)


def build_pretext_state(overrides=None, adversarial=True):
    config = build_tiny_config(overrides)
    step_config = stages.build_pretext_step_config(config, adversarial)
    return perturb_state(pretext.init_state(step_config, KEY, stages.init_params(config, 2)))


def build_regression_state(overrides=None):
    config = build_tiny_config(overrides)
    step_config = stages.build_regression_step_config(
        config, label_count=4, keypoint_count=2, pretrained=True
    )
    params = stages.init_params(config, 2)
    return perturb_state(
        regression.init_state(step_config, KEY, REGRESSION_BATCH["points_px"], params)
    )


def get_changed_networks(before, after):
    return {name for name in before if not are_trees_equal(before[name], after[name])}


@jax.jit
def cut_puzzles_by_split(state, batch):
    tiles, targets = pretext.cut_batch_puzzles(state, batch)
    return pretext.split_batch(tiles, targets), targets


def compute_logit(q):
    return jnp.log(jnp.array(q) / (1 - jnp.array(q)))


@pytest.mark.slow
def test_equation_5_sums_cross_entropy_over_domains():
    probabilities = {"t": [[0.5, 0.5], [0.9, 0.1]], "r": [[0.25, 0.75]], "s": [[0.2, 0.8]]}
    targets = {"t": jnp.array([0, 1]), "r": jnp.array([1]), "s": jnp.array([0])}
    logits = {name: jnp.log(jnp.array(p)) + 3 for name, p in probabilities.items()}
    expected = (math.log(2) + math.log(10)) / 2 + math.log(4 / 3) + math.log(5)
    assert losses.compute_sorting_loss(logits, targets) == pytest.approx(expected, rel=1e-5)


def test_equations_6_and_7_match_hand_computed_values():
    photos = compute_logit([0.2, 0.5])
    normals = compute_logit([0.9, 0.25])
    expected_equation_6 = -(math.log(0.8) + math.log(0.9) + math.log(0.5) + math.log(0.25)) / 2
    assert losses.compute_discriminator_loss(photos, normals) == pytest.approx(
        expected_equation_6, rel=1e-5
    )
    expected_equation_7 = -(math.log(0.1) + math.log(0.75)) / 2
    assert losses.compute_confusion_loss(normals) == pytest.approx(expected_equation_7, rel=1e-5)
    assert losses.compute_confusion_loss(jnp.array([200.0])) == 200


def test_equation_10_excludes_nan_targets():
    predicted = jnp.array([[[1.0, 2], [7, 7]], [[0, 0], [5, 1]]])
    points = jnp.array([[[4.0, 6], [np.nan, np.nan]], [[0, 0], [4, 3]]])
    loss, gradient = jax.value_and_grad(losses.compute_regression_loss)(predicted, points)
    assert loss == pytest.approx((9 + 16 + 1 + 4) / 6)
    np.testing.assert_allclose(gradient[0], [[-1, -4 / 3], [0, 0]], rtol=1e-6)
    with pytest.raises(ValueError, match="Shape mismatch"):
        losses.compute_regression_loss(predicted, points[:1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step_fn", "build_state", "batch", "updated_networks"),
    [
        (pretext.discriminator_step, build_pretext_state, PRETEXT_BATCH, {"discriminator"}),
        (pretext.sorting_step, build_pretext_state, PRETEXT_BATCH, {"extractor", "sorter"}),
        (
            pretext.reversal_step,
            build_pretext_state,
            PRETEXT_BATCH,
            {"extractor", "sorter", "discriminator"},
        ),
        (regression.frozen_step, build_regression_state, REGRESSION_BATCH, {"regressor"}),
        (
            regression.fine_tuning_step,
            build_regression_state,
            REGRESSION_BATCH,
            {"extractor", "regressor"},
        ),
    ],
)
def test_step_is_pure_and_updates_only_expected_networks(
    step_fn, build_state, batch, updated_networks
):
    state = build_state()
    with jax.numpy_rank_promotion("raise"):
        compiled_step = jax.jit(step_fn).lower(state, batch).compile()
    after, _ = compiled_step(state, batch)
    assert are_trees_equal(after, compiled_step(state, batch)[0])
    assert " conditional(" not in compiled_step.as_text()
    assert get_changed_networks(state.params, after.params) == updated_networks
    rule_states = [optimisers.get_rule_states(candidate.opt_state) for candidate in (state, after)]
    assert get_changed_networks(*rule_states) == updated_networks
    assert after.step == state.step + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step_fn", "precision", "model_count"),
    [
        (pretext.discriminator_step, "float32", 0),
        (pretext.sorting_step, "bfloat16", 2),
        (pretext.reversal_step, "float32", 0),
        (regression.frozen_step, "float32", 2),
        (regression.fine_tuning_step, "bfloat16", 0),
    ],
)
def test_step_lowers_for_accelerators(step_fn, precision, model_count):
    overrides = {"model.precision": precision}
    is_pretext = step_fn.__module__ == pretext.__name__
    state = build_pretext_state(overrides) if is_pretext else build_regression_state(overrides)
    batch = PRETEXT_BATCH if is_pretext else REGRESSION_BATCH
    if model_count:
        state, batch = jax.tree.map(lambda leaf: np.stack([leaf] * model_count), (state, batch))
    with force_xla_convolution():
        lines = lower_step(step_fn, state, batch, model_count)
    assert any("bf16" in line for line in lines if "convolution" in line) == (
        precision != "float32"
    )
    # The regressor's only matrix product is the layer that gives the points.
    assert is_pretext or all(has_full_precision(line) for line in lines if "dot_general" in line)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_precise_step_lowers_with_full_precision_points_and_votes(precision):
    stage = build_voting_stage(precision)
    batch = stage.sampler.read_batch(0)
    lines = lower_step(stage.select_step_fn(0), jax.eval_shape(stage.init_state, {}), batch)
    assert any("bf16" in line for line in lines if "convolution" in line) == (
        precision != "float32"
    )
    for tensor_type in ("6x2x2xf32", "6x6x6x6xf32"):  # the windows' points, and the cells' votes
        products = [
            line for line in lines if "dot_general" in line and f"-> tensor<{tensor_type}>" in line
        ]
        assert products and all(map(has_full_precision, products))


@pytest.mark.slow
@pytest.mark.parametrize("adversary", ["alternating", "reversal"])
def test_plain_sgd_matches_update_rules_of_algorithm_1(adversary):
    overrides = SGD_OVERRIDES | {"pretext.adversary": adversary, "pretext.adversary_weight": 0.5}
    state = build_pretext_state(overrides)
    step_config = state.step_config

    def compute_losses_by_equation(params):
        tiles, targets = cut_puzzles_by_split(state, PRETEXT_BATCH)
        # p and q are the paper's symbols.
        p = {}
        q = {}
        for split in PRETEXT_BATCH:
            features = pretext.extract_representation(
                step_config, params["extractor"], tiles[split]
            )
            p[split] = jax.nn.softmax(
                pretext.classify_permutation(step_config, params["sorter"], features)
            )
            q[split] = jax.nn.sigmoid(
                step_config.discriminator.apply({"params": params["discriminator"]}, features)
            )
        return {
            5: sum(
                -jnp.log(p[split][jnp.arange(2), targets[split]]).mean() for split in PRETEXT_BATCH
            ),
            6: (-jnp.log(1 - q["aligned"]) - jnp.log(q["labelled"])).mean(),
            7: -jnp.log(1 - q["labelled"]).mean(),
        }

    gradients = jax.jit(jax.jacrev(compute_losses_by_equation))(state.params)
    if adversary == "alternating":
        step_fns = [pretext.sorting_step, pretext.sorting_step, pretext.discriminator_step]
        extractor_weights = {5: 1, 7: 0.5}
    else:
        step_fns = [pretext.reversal_step] * 3
        extractor_weights = {5: 1, 6: -0.5}
    loss_weights = {"extractor": extractor_weights, "sorter": {5: 1}, "discriminator": {6: 1}}
    learning_rate = step_config.learning_rate_schedule(state.step)
    for step_fn, (name, weights) in zip(step_fns, loss_weights.items(), strict=True):
        next_state, _ = jax.jit(step_fn)(state, PRETEXT_BATCH)
        update = flatten_params(state.params[name]) - flatten_params(next_state.params[name])
        ascent = sum(
            weight * flatten_params(gradients[equation][name])
            for equation, weight in weights.items()
        )
        np.testing.assert_allclose(update, learning_rate * ascent, atol=1e-4)


def flatten_params(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


@pytest.mark.parametrize("updates", [10, 12])
def test_algorithm_1_alternates_every_five_steps(updates):
    config = build_tiny_config({"pretext.updates": updates})
    for adversarial, pattern in ((True, "dddddsssss" * 3), (False, "s" * 30)):
        step_config = stages.build_pretext_step_config(config, adversarial)
        step_initials = "".join(
            pretext.select_step_fn(step_config, step).__name__[0]
            for step in range(step_config.step_count)
        )
        assert pattern.startswith(step_initials) and step_initials.count("s") == updates


def test_algorithm_2_unfreezes_and_halves_learning_rate_by_epoch():
    config = build_tiny_config({"regression.halving_epochs": 2})
    step_config = stages.build_regression_step_config(
        config, label_count=3, keypoint_count=2, pretrained=True
    )
    step_fns = [
        regression.select_step_fn(step_config, step) for step in range(step_config.step_count)
    ]
    assert step_fns == [regression.frozen_step] * 6 + [regression.fine_tuning_step] * 6
    learning_rates = [step_config.learning_rate_schedule(step) for step in (0, 3, 4, 8)]
    np.testing.assert_array_equal(learning_rates, np.float32([2e-3, 2e-3, 1e-3, 5e-4]))
    supervised = stages.build_regression_step_config(
        config, label_count=3, keypoint_count=2, pretrained=False
    )
    assert regression.select_step_fn(supervised, 0) is regression.fine_tuning_step


def test_50_permutations_have_hamming_distance_of_at_least_7():
    permutations = jigsaw.generate_permutations(50)
    assert (np.sort(permutations) == np.arange(9)).all()
    assert (permutations[:, None] != permutations).sum(axis=-1)[np.triu_indices(50, 1)].min() >= 7


@pytest.mark.slow
def test_tile_order_matches_target_permutation():
    cells = np.kron(np.arange(9).reshape(3, 3), np.ones((24, 24)))
    stripes = (cells + 1) * 1000 * (np.arange(72) % 2)  # the contrast identifies the cell
    images = np.broadcast_to(stripes[..., None], (6, 72, 72, 3)).astype(np.uint16)
    tiles, targets = jigsaw.cut_puzzles(KEY, images, 50, 23)
    ranks = np.std(tiles, axis=(2, 3, 4)).argsort().argsort()
    np.testing.assert_array_equal(ranks, jigsaw.generate_permutations(50)[targets])


@pytest.mark.slow
def test_paired_splits_share_a_puzzle_that_changes_each_step():
    state = build_pretext_state()
    batch = dict.fromkeys(PRETEXT_BATCH, IMAGES[0])
    tiles, _ = cut_puzzles_by_split(state, batch)
    next_tiles, _ = cut_puzzles_by_split(state.replace(step=state.step + 1), batch)
    assert are_trees_equal(tiles["labelled"], tiles["aligned"])
    assert not are_trees_equal(tiles["labelled"], tiles["unlabelled"])
    assert not are_trees_equal(tiles["labelled"], next_tiles["labelled"])
