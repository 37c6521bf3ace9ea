import dataclasses
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from metrology_core.config import load_config
from planar_jax import configs
from planar_jax.experiments import paper
from tests.helpers import save_image
from tests.planar_jax import rigs
from tests.planar_jax.mlp.tiny_experiment import (
    DISTANCES_MM,
    PRINTED_BOARD,
    TINY_OVERRIDES,
    build_tiny_config,
    simulate_pairs,
)

CONFIG_DIRECTORY = Path(__file__).parents[3] / "configs"


def run_experiment(workdir, *arguments, **overrides):
    """Returns the command's exit code, and its metrics unless it failed."""
    overrides = TINY_OVERRIDES | {"runtime.loader": "memory"} | overrides
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    exit_code = rigs.run_command(f"--workdir={workdir}", *flags, *arguments)
    return exit_code, json.loads((workdir / "metrics.json").read_text()) if exit_code < 2 else None


@pytest.mark.parametrize(
    ("name", "epochs", "optimiser"),
    [("two_views", 5000, "rmsprop"), ("ten_views", 300_000, "adam"), ("nominal", 5000, "rmsprop")],
)
def test_configs_match_the_published_hyperparameters(name, epochs, optimiser):
    path = CONFIG_DIRECTORY / f"planar_{name}.py"
    config = configs.parse_config(load_config(str(path), [], configs.get_config, ()))
    configs.parse_config(configs.get_config(f"planar_{name}_short"))
    assert (config.training.epochs, config.training.optimiser) == (epochs, optimiser)
    assert (config.training.batch_size, config.training.snapshots) == (1024, 5)
    assert config.model.widths == (1024, 512, 256, 128, 64, 32)
    assert (config.model.dropout, config.model.batch_norm, config.training.l2) == (0, False, 0)
    assert config.corners.model_dump() == {"half_window_px": 1, "iterations": 30, "epsilon": 1e-9}


@pytest.mark.slow
def test_simulated_experiment_writes_every_table(tmp_path, capsys):
    overrides = {"rig.positions": 6, "study.regulariser_folds": 1}
    exit_code, metrics = run_experiment(tmp_path, **overrides)
    assert (exit_code, metrics["learned"], metrics["views"], metrics["pairs"]) == (1, False, 2, 396)
    assert list(metrics["regulariser_errors_mm"]) == ["none", "dropout", "l2", "batch_norm"]
    errors = metrics["fold_errors_mm"]["random"]
    assert list(errors) == ["mlp", "brown", "division", "map"]
    assert all(len(fold_errors) == 3 for fold_errors in errors.values())
    assert max(errors["map"]) < 0.03
    assert len(metrics["errors_by_length_mm"]) == 4
    assert metrics["pending_studies"] == []
    assert "Population standard deviation" in (tmp_path / "report.html").read_text()
    assert "Training will take about" in capsys.readouterr().err


@pytest.mark.slow
def test_main_table_is_written_before_side_studies_train(tmp_path, monkeypatch):
    train_study = paper._train_study

    def interrupt_side_studies(study, workdir):
        if study.stage.name != "random":
            raise KeyboardInterrupt
        return train_study(study, workdir)

    monkeypatch.setattr(paper, "_train_study", interrupt_side_studies)
    overrides = {"rig.positions": 6, "study.regulariser_folds": 1}
    assert run_experiment(tmp_path, **overrides)[0] == 3
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert list(metrics["fold_errors_mm"]) == ["random"]
    assert list(metrics["fold_errors_mm"]["random"]) == ["mlp", "brown", "division", "map"]
    assert metrics["pending_studies"] == ["position", "dropout", "l2", "batch_norm"]
    report = (tmp_path / "report.html").read_text()
    assert "Population standard deviation" in report and "Still training" in report


def test_regulariser_studies_do_not_inherit_the_main_models_regularisers():
    overrides = {"model.dropout": 0.3, "study.regulariser_folds": 2, "study.random_folds": 1}
    studies = paper._build_studies(build_tiny_config(overrides), simulate_pairs())
    dropouts = {name: study.config.model.dropout for name, study in studies.items()}
    assert dropouts == dict.fromkeys(dropouts, 0) | {"random": 0.3, "position": 0.3, "dropout": 0.1}
    assert len(studies["none"].folds) == len(studies["l2"].folds) == 2


@pytest.mark.slow
def test_experiment_runs_on_user_photos_and_distances(tmp_path, capsys):
    cameras = {
        "left": rigs.SMALL_CAMERA,
        "right": dataclasses.replace(rigs.SMALL_CAMERA, angle_deg=-20),
    }
    poses = PRINTED_BOARD.sample_poses(5, np.random.default_rng(0))
    for (position, pose), view in itertools.product(enumerate(poses), cameras):
        image = rigs.render_board_photo(pose, PRINTED_BOARD, cameras[view])
        if (position, view) == (4, "left"):
            image[:] = 0
        save_image(tmp_path / f"photos/{position}/{view}.png", image)
    lines = [f"{a},{b},{DISTANCES_MM[a, b]}" for a, b in itertools.combinations(range(12), 2)]
    (tmp_path / "d.csv").write_text("\n".join(["corner_a,corner_b,distance_mm", *lines]))
    flags = f"--photos={tmp_path}/photos", f"--distances={tmp_path}/d.csv"
    _, metrics = run_experiment(tmp_path / "run", *flags)
    assert metrics["positions"] == 4
    assert list(metrics["skipped"].values()) == ["the image is blank"]
    assert max(metrics["fold_errors_mm"]["random"]["map"]) < 0.1
    (tmp_path / "photos/2/right.png").unlink()
    for arguments, message in ((flags, "no photo of view right"), (flags[:1], "--distances")):
        assert run_experiment(tmp_path / "other", *arguments)[0] == 2
        assert message in capsys.readouterr().err
