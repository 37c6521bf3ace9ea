"""Reported metrics and tables, against analytically known values."""

import numpy as np
import pytest

from diss_jax.evaluation.scoring import Scores
from diss_jax.experiments.compare import plan_runs
from diss_jax.methods.diss.domain_probes import compute_principal_components, compute_probe_accuracy
from diss_jax.reports.comparison import ComparisonResult, build_table_sections


def test_scores_exclude_unlabelled_points():
    labelled = np.array([[[0, 0], [np.nan, np.nan]], [[0, 0], [1, 1]]])
    predicted = np.array([[[3, 4], [50, 50]], [[0, -1], [1, 1]]])
    scores = Scores(["a", "b"], ["p", "q"], labelled, predicted, labelled + np.array([6, 8]))
    metrics = scores.compute_metrics()
    assert (metrics["mean_error_px"], metrics["mean_position_error_px"]) == (2, 10)
    assert (metrics["bias_x_px"], metrics["bias_y_px"]) == (1, 1)
    assert metrics["worst"] == {"a": 5, "b": 0.5}
    np.testing.assert_allclose(scores.estimate_sigma(np.ones((2, 2))), [(26 / 4) ** 0.5, 0])


@pytest.mark.parametrize(("shift", "accuracy"), [(0, 0.5), (1, 1)])
def test_probe_accuracy_exceeds_chance_only_with_domain_gap(shift, accuracy):
    normals, photos = np.random.default_rng(0).normal(size=(2, 100, 500))
    assert compute_probe_accuracy(normals + shift, photos) == pytest.approx(accuracy, abs=0.1)


def test_first_principal_component_separates_shifted_domains():
    normals, photos = np.random.default_rng(0).normal(size=(2, 50, 100))
    points = compute_principal_components(normals + 2, photos)
    assert (np.outer(np.array(points["normals"])[:, 0], np.array(points["photos"])[:, 0]) < 0).all()


def test_default_comparison_has_60_runs_per_table():
    runs = plan_runs("NPSTB", [0.05, 0.1, 0.2, 0.4], range(3), table3_seeds=1)
    assert (len(runs), sum(run.alpha == 0.05 for run in runs)) == (120, 60)


def test_table_2_has_means_sigmas_and_published_ratios():
    errors = {"diss": (4, 9), "sl": (8, 12), "rss": (8, 12), "nrss": (16, 24)}
    pretext = dict.fromkeys(["domain_probe_accuracy", "whole_image_probe_accuracy"], 0.5)
    pretext["puzzle_accuracy"] = {"normals": 0.9, "photos": 0.7}
    results = [
        ComparisonResult(
            name, seed, method, 0.05, {"mean_error_px": error, "pretext": pretext}, None
        )
        for name in "NPSTB"
        for method, by_seed in errors.items()
        for seed, error in enumerate(by_seed)
    ]
    header, row, *_, mean = build_table_sections(results)[0].table
    cells = dict(zip(header, row, strict=True))
    assert (cells["DISS"], cells["DISS / SL"]) == ("6.50 ± 3.54", "0.62 ± 0.18 (0.78)")
    assert mean[header.index("DISS / SL")].endswith("(0.87)")
    assert "(" not in "".join(
        build_table_sections(results[:8])[0].table[-1]
    )  # one type has no published mean
