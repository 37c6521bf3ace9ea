"""The reports of `gauge` and `calibrate`, and the outputs of commands that share a file name."""

import dataclasses
import re

import numpy as np
import pytest

from metrology_core.errors import InputError
from metrology_core.measurement import verdicts
from planar_jax.boards.scale import Scale
from planar_jax.calibration import store
from planar_jax.calibration.calibrate import calibrate
from planar_jax.gauging import plan_file
from planar_jax.reports import calibration as calibration_report
from planar_jax.reports import capability
from planar_jax.reports.accuracy import describe_scale, rate_calibration
from planar_jax.simulation.silhouettes import make_bracket
from tests.helpers import save_image
from tests.planar_jax.gauging.fixtures import get_bracket_plan
from tests.planar_jax.rigs import (
    MEDIUM_CAMERA,
    build_exact_calibration,
    render_backlit_parts,
    run_command,
    simulate_observations,
)

pytestmark = pytest.mark.slow
GAUGE_ARGUMENTS = "gauge", "--calibration=rig.npz", "--plan=plan.toml", "--out=out.csv"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.save(build_exact_calibration(), tmp_path / "rig.npz")
    plan_file.save(get_bracket_plan(), tmp_path / "plan.toml")
    save_image(tmp_path / "bad.png", render_backlit_parts(make_bracket(0, 0, 2, bore_mm=14.6)))
    return tmp_path


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_failure_after_52_doubtful_photos_comes_first(directory):
    for index in range(52):
        save_image(directory / f"doubtful/{index}.png", np.zeros((8, 8), np.uint8))
    assert run_command(*GAUGE_ARGUMENTS, "--overlays=none", "doubtful", "bad.png") == 1
    html = (directory / "out-report.html").read_text("utf-8")
    assert "53 photos: 1 fail, 52 cannot tell." in html
    articles = re.findall(r"<article.*?</article>", html, re.DOTALL)
    assert len(articles) == 53
    assert re.search(r"(?s)bad\.png.*14\.[56]\d+ ± .*13\.\d+ to 14\.\d+ mm.*<img", articles[0])
    assert "plan.toml" in html and "rig.npz" in html


def test_report_states_that_the_thickness_was_edited_after_teaching(directory):
    path = directory / "plan.toml"
    path.write_text(path.read_text().replace("\nheight_mm = 2", "\nheight_mm = 3"))
    assert run_command(*GAUGE_ARGUMENTS, "--overlays=none", "bad.png") == 1
    assert "thickness of 2 mm, but height_mm is 3" in (directory / "out-report.html").read_text()


def test_gauge_outputs_survive_a_failed_rerun_and_other_commands(directory, monkeypatch):
    def fail_to_write(path, *_arguments):
        raise InputError(path, "cannot be written", "Free some space")

    assert run_command(*GAUGE_ARGUMENTS, "bad.png") == 1
    (directory / "pairs.csv").write_text("x1,y1,x2,y2\n300,250,700,500")
    (directory / "other.png").write_bytes((directory / "bad.png").read_bytes())
    expected = read_all_files(directory)
    assert directory / "out-overlays/bad.png.jpg" in expected
    monkeypatch.setattr(capability, "write_report", fail_to_write)
    for arguments in (
        (*GAUGE_ARGUMENTS, "other.png"),
        ("measure", "--calibration=rig.npz", "--pairs=pairs.csv", "--out=out.csv"),
        ("circles", "--out=out.csv", "bad.png"),
    ):
        assert run_command(*arguments) == 2
        assert read_all_files(directory) == expected


def test_calibration_report_opens_with_the_tolerance_that_it_suits(tmp_path):
    calibration = dataclasses.replace(build_exact_calibration(), scale_sigma=0.002)
    # 0.2% of 100 mm is a standard deviation of 0.2 mm, and the 4:1 rule needs eight of those.
    assert rate_calibration(calibration, 1.5).verdict == verdicts.FAIL
    assert rate_calibration(calibration, 1.7).verdict == verdicts.PASS
    calibration_report.write_report(tmp_path / "r.html", calibration, tolerance_mm=0.1)
    html = (tmp_path / "r.html").read_text("utf-8")
    assert re.search(r"(?s)</h1>\s*<header[^/]*Not good enough for ±0.1 mm.*only ±1.7 mm", html)


@pytest.mark.parametrize(("pitch_sigma_mm", "is_stated"), [(None, False), (0.02, True)])
def test_default_pitch_sigma_is_not_reported_as_stated(tmp_path, pitch_sigma_mm, is_stated):
    result = calibrate(simulate_observations(16, MEDIUM_CAMERA), Scale(10, pitch_sigma_mm))
    store.save(result.calibration, tmp_path / "rig.npz")
    calibration = store.load(tmp_path / "rig.npz")
    for text in (describe_scale(calibration), calibration.metadata["Pitch"]):
        assert ("stated" in text, "default" in text) == (is_stated, not is_stated)
