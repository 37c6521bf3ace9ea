"""Version 1 checkpoints, which hold one Adam state for each network, resume exactly."""

import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from diss_jax.experiments.loading import load_stud_dataset
from diss_jax.methods import optimisers
from diss_jax.methods.diss import stages
from metrology_core.training.batches import load_batches_from_memory
from metrology_core.training.checkpoints import CheckpointStore
from metrology_core.training.loop import run_stage
from metrology_core.training.stages import vectorise_stages
from tests.helpers import are_trees_equal, build_tiny_config
from tests.training_helpers import inject_signal

CHECKPOINT_STEP = 8  # after the 6 frozen steps, so that the two networks' counts differ


def save_as_version_1(directory, state, history):
    """Writes `state` with plain Adam states by network, and no format version."""
    opt_state = {
        name: (adam._replace(mu=adam.mu[name], nu=adam.nu[name]), weight_decay)
        for name, (adam, weight_decay) in optimisers.get_rule_states(state.opt_state).items()
    }
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state.replace(opt_state=opt_state)),
        history=ocp.args.JsonSave(history),
    )
    with ocp.CheckpointManager(directory) as manager:
        manager.save(CHECKPOINT_STEP, args=items)


@pytest.mark.slow
def test_vectorised_checkpoint_migrates_and_resumes_exactly(tmp_path):
    configs = {f"seed{seed}": build_tiny_config({"seed": seed}) for seed in range(2)}
    labelled = load_stud_dataset(configs["seed0"], "S").splits["labelled"]
    stage = vectorise_stages(
        {
            name: stages.build_regression_stage(config, "regression", labelled, pretrained=True)
            for name, config in configs.items()
        },
        [stages.init_params(config, 2) for config in configs.values()],
    )
    loop_options = load_batches_from_memory, CHECKPOINT_STEP
    with pytest.raises(KeyboardInterrupt):
        interrupted_stage = inject_signal(stage, signal.SIGINT, CHECKPOINT_STEP)
        run_stage(interrupted_stage, {}, tmp_path / "current", *loop_options)
    store = CheckpointStore(tmp_path / "current/checkpoints/regression")
    state, history = store.restore(CHECKPOINT_STEP, jax.device_get(stage.init_state({})))
    store.close()
    rule_states = optimisers.get_rule_states(state.opt_state)
    counts = [rule_states[name][0].count for name in ("extractor", "regressor")]
    np.testing.assert_array_equal(counts, [[2, 2], [8, 8]])
    save_as_version_1(tmp_path / "migrated/checkpoints/regression", state, history)

    migrated_params, migrated_history = run_stage(stage, {}, tmp_path / "migrated", *loop_options)
    expected_params, expected_history = run_stage(stage, {}, tmp_path / "current", *loop_options)
    assert are_trees_equal(migrated_params, expected_params)
    assert migrated_history == expected_history
