"""Photos whose exposure or gamma differs from the calibration's."""

import dataclasses
import functools

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.patterns import Board
from planar_jax.calibration import drift, store
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.distances import EdgeBias
from planar_jax.gauging.circles import measure_circles
from planar_jax.gauging.master_sizes import measure_masters
from planar_jax.gauging.masters import with_masters
from planar_jax.gauging.optics import Body, Station
from planar_jax.simulation import rig
from planar_jax.simulation.silhouettes import Part, make_bracket, make_disc, subtract_holes
from tests.helpers import save_image
from tests.planar_jax import rigs

WASHER = Part(subtract_holes(make_disc(40), make_disc(20)), 20)
PIXEL_SIZE_MM = 0.2
BRACKET = make_bracket(3 - 2j, 17)


@functools.cache
def render_linear_photo(part, blur_px):
    return rigs.render_backlit_parts(part, blur_px=blur_px, noise=0)


def apply_response(image, gain=1.0, gamma=1.0):
    encoded = 255 * (image / 255 * gain).clip(0, 1) ** (1 / gamma)
    noise = np.random.default_rng(0).standard_normal(image.shape)
    return (encoded + noise).round().clip(0, 255).astype(np.uint8)


def measure_bore(calibration, blur_px=0.8, **response):
    """Returns the measurement of the bracket's 14 mm bore."""
    image = apply_response(render_linear_photo(BRACKET, blur_px), **response)
    circles = measure_circles(Station(calibration).shot(image, Body(0)))
    return max(circles, key=lambda circle: circle.fit.shape.length)


def calibrate_with_master(directory, **response):
    save_image(
        directory / "master.bmp", apply_response(render_linear_photo(WASHER, 0.8), **response)
    )
    table = directory / "masters.csv"
    table.write_text("image,outer_mm,inner_mm\nmaster.bmp,40,20", "utf-8")
    calibration = rigs.build_exact_calibration()
    sizes = measure_masters(table, Station(calibration), body=Body(0))
    store.save(with_masters(calibration, sizes)[0], directory / "rig.npz")
    return store.load(directory / "rig.npz")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"gamma": 2.2, "blur_px": 2}, "gamma_changed"),
        ({"gamma": 2.2}, "gamma_changed"),
        ({"gain": 3}, "overexposed"),
        ({"gain": 8}, "overexposed"),
        ({"gain": 8, "blur_px": 2}, "overexposed"),
    ],
)
def test_changed_response_gets_its_cause_and_no_value(options, status):
    bore = measure_bore(rigs.build_exact_calibration(), **options)
    assert bore.status == status
    assert np.isnan(bore.diameter)


@pytest.mark.parametrize(
    "options", [{}, {"gain": 0.3}, {"blur_px": 2}, {"gain": 1.5}, {"gain": 1.5, "blur_px": 2}]
)
def test_dim_blurred_or_slightly_clipped_photo_is_measured(options):
    bore = measure_bore(rigs.build_exact_calibration(), **options)
    assert bore.diameter == pytest.approx(14, abs=min(0.3 * PIXEL_SIZE_MM, 2 * bore.sigma))


@pytest.mark.parametrize("options", [{"gamma": 1.5}, {"gamma": 2.2, "gain": 1.5}])
def test_smaller_or_hidden_gamma_is_rejected_or_within_sigma(options):
    bore = measure_bore(rigs.build_exact_calibration(), **options)
    assert bore.status != "ok" or abs(bore.diameter - 14) < 2.5 * bore.sigma


def test_gamma_that_the_board_showed_is_accepted():
    calibration = dataclasses.replace(rigs.build_exact_calibration(), edge_bias=EdgeBias(0.6))
    bore = measure_bore(calibration, gamma=2.2)
    assert abs(bore.diameter - 14) < 2 * bore.sigma


@pytest.mark.parametrize(
    ("master_response", "changed_response", "status"),
    [
        ({}, {"gamma": 2.2}, "gamma_changed"),
        ({"gamma": 2.2}, {}, "gamma_changed"),
        ({"gain": 3}, {"gain": 8}, "overexposed"),
        ({"gain": 3}, {}, "overexposed"),
    ],
)
def test_masters_define_the_accepted_response(tmp_path, master_response, changed_response, status):
    calibration = calibrate_with_master(tmp_path, **master_response)
    assert measure_bore(calibration, **master_response).diameter == pytest.approx(14, abs=0.03)
    assert measure_bore(calibration, **changed_response).status == status


def test_check_status_names_the_cause():
    image = apply_response(render_linear_photo(BRACKET, 0.8), gain=8)
    with pytest.raises(InputError, match=r"part\.png.*overexposed.*Reduce the exposure"):
        Station(rigs.build_exact_calibration()).shot(image, Body(0)).check_status("part.png")


@pytest.mark.slow
def test_check_fails_on_changed_gamma_or_exposure(tmp_path, capsys):
    photos = detect_photos(rigs.save_photos(tmp_path / "board"), rigs.BOARD)
    calibration = calibrate(photos, 10).calibration
    store.save(calibration, tmp_path / "rig.npz")
    # An earlier file holds no edge shift of its board.
    board = dataclasses.replace(calibration.reference_board, edge_shift=None)
    earlier_calibration = dataclasses.replace(calibration, reference_board=board)
    image = rigs.render_board_photo([0, 0, 0.3])
    for response, verdict in (
        ({"gain": 0.5}, "pass"),
        ({"gamma": 2.2}, "fail"),
        ({"gain": 2}, "fail"),
    ):
        path = save_image(tmp_path / "check.png", apply_response(image, **response))
        exit_code = rigs.run_command("check", f"--calibration={tmp_path}/rig.npz", path)
        assert exit_code == (verdict == "fail")
        assert ("gamma, exposure" in capsys.readouterr().out) == (verdict == "fail")
        (photo,) = detect_photos([path], rigs.BOARD)
        assert drift.check(earlier_calibration, photo).edge_verdict == verdict


@pytest.mark.slow
def test_check_fails_on_changed_gamma_with_a_board_of_dots(tmp_path):
    printed_board = rig.PrintedBoard(Board("dots", (9, 6)), seed=1)
    paths = rigs.save_photos(tmp_path / "board", 3, printed_board)
    result = calibrate(detect_photos(paths, printed_board.board), 10)
    store.save(result.calibration, tmp_path / "rig.npz")
    calibration = store.load(tmp_path / "rig.npz")
    image = rigs.render_board_photo([0, 0, 0.3], printed_board)
    for response, verdict in (({"gain": 0.5}, "pass"), ({"gamma": 2.2}, "fail")):
        path = save_image(tmp_path / "check.png", apply_response(image, **response))
        (photo,) = detect_photos([path], printed_board.board)
        assert drift.check(calibration, photo).edge_verdict == verdict
