"""Matching, the detection metrics and their report, on detections with known mistakes."""

import dataclasses

import cv2
import numpy as np
import pytest

from diss_jax.datasets.signatures import compute_signature, is_training_image
from diss_jax.evaluation.matching import InstanceSet, compute_detection_metrics, match_image
from diss_jax.evaluation.results import Evaluation
from diss_jax.labels import LabelledImage, Labels
from diss_jax.reports import labels as labels_report
from diss_jax.reports.evaluation import write_evaluation_report
from tests.helpers import save_image

CLASSES = ("bolt", "<washer>")
CENTRES_PX = np.array([(50.0, 50), (80, 50), (150, 60)])
IMAGE = LabelledImage.from_points(
    "a.png",
    (200, 120),
    CENTRES_PX[:, None],
    class_indices=np.array([0, 0, 1]),
    boxes_px=np.tile(CENTRES_PX, 2) + np.array([-20, -5, 20, 5]),
)
# One bolt twice, no second bolt, the washer, and a washer on nothing.
DETECTIONS = [(0, 53, 54), (0, 40, 50), (1, 150, 61), (1, 20, 100)]


def match_rows(rows, image=IMAGE):
    """Returns the matches of (class index, x, y) detections."""
    points_px = np.reshape(rows, (-1, 1, 3))[..., 1:].astype(float)
    return match_image(CLASSES, image, 200, InstanceSet([CLASSES[r[0]] for r in rows], points_px))


def count_mistakes(rows, image=IMAGE):
    metrics = compute_detection_metrics([match_rows(rows, image)])
    return metrics["misses"], metrics["false_detections"]


@pytest.fixture
def labels(tmp_path):
    save_image(tmp_path / "a.png", np.full((120, 200), 99, np.uint8))
    return Labels(tmp_path / "labels.json", ("centre",), CLASSES, np.ones((2, 1), bool), [IMAGE])


def test_metrics_of_each_class():
    metrics = compute_detection_metrics([match_rows(DETECTIONS)])
    ratios = [
        [counts[key] for key in ("precision", "recall", "f1")]
        for counts in (metrics["classes"]["bolt"], metrics["classes"]["<washer>"], metrics)
    ]
    np.testing.assert_allclose(ratios, [(0.5, 0.5, 0.5), (0.5, 1, 2 / 3), (0.5, 2 / 3, 4 / 7)])


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], (3, 0)),
        ([(1, 150, 79.9)], (2, 0)),
        ([(1, 150, 80.1)], (3, 1)),
        ([(0, 150, 60)], (3, 1)),
        ([(0, 63, 50), (0, 33, 50)], (1, 0)),  # nearest-first matching would find only one
    ],
)
def test_match_needs_the_class_and_half_the_longer_side(rows, expected):
    assert count_mistakes(rows) == expected


def test_detection_is_false_on_background_but_not_in_an_ignored_box():
    background = LabelledImage.from_points("a.png", (200, 120), np.zeros((0, 1, 2)))
    assert count_mistakes([(0, 20, 100)], background) == (0, 1)
    ignoring = dataclasses.replace(background, ignored_boxes_px=np.array([[10.0, 90, 30, 110]]))
    assert count_mistakes([(0, 20, 100)], ignoring) == (0, 0)


def test_report_has_a_picture_of_each_mistake(labels, tmp_path):
    evaluation = Evaluation(labels, [match_rows(DETECTIONS)])
    assert evaluation.compute_metrics()["mean_error_px"] == pytest.approx((5 + 1) / 2)
    write_evaluation_report(tmp_path / "report.html", evaluation)
    html = (tmp_path / "report.html").read_text("utf-8")
    misses, false_detections = html.split("<h2")[-3:-1]
    assert misses.count("<img") == 1 and "bolt (80, 50)" in misses
    assert false_detections.count("<img") == 2 and "&lt;washer&gt; (20, 100)" in false_detections
    assert "<washer>" not in html


def test_label_check_counts_each_class(labels, tmp_path):
    rows = [row[:4] for row in labels_report.build_summary_table(labels)[1:]]
    assert rows == [
        ["bolt", "centre", "2 of 2", "50.00, 50.00"],
        ["<washer>", "centre", "1 of 1", "150.00, 60.00"],
    ]
    labels_report.write_report(tmp_path / "labels.html", labels)
    assert "3 objects in 1 images" in (tmp_path / "labels.html").read_text("utf-8")


def render_part(centre_px, seed):
    """Returns a fixed textured scene with a disc, and new sensor noise."""
    texture = cv2.resize(np.random.default_rng(0).uniform(60, 120, (12, 16, 3)), (320, 240))
    y, x = np.indices((240, 320))
    disc = np.clip(12 - np.hypot(x - centre_px[0], y - centre_px[1]), 0, 1)[..., None]
    return np.uint8(texture + 100 * disc + np.random.default_rng(seed).normal(0, 2, texture.shape))


def test_training_image_is_recognised_after_conversion_or_relabelling():
    point_px = np.array([100.0, 90])
    image = render_part(point_px, seed=1)
    signatures = compute_signature(image, point_px)[None]
    jpeg = cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], 1)
    halved = cv2.resize(image, (160, 120), interpolation=cv2.INTER_AREA)
    assert is_training_image(signatures, image, point_px + 3)
    assert is_training_image(signatures, jpeg, point_px)
    assert is_training_image(signatures, image * np.uint16(257), point_px)
    assert is_training_image(signatures, halved, (point_px + 0.5) / 2 - 0.5)
    # Another part at the same station, and another scene with the same label.
    assert not is_training_image(signatures, render_part(point_px + 0.3, seed=2), point_px + 0.3)
    assert not is_training_image(signatures, image[::-1], point_px)
