"""Rendered parts under an exact calibration, shared by the gauging tests."""

import functools

import numpy as np

from benchmarks.planar import scenes
from planar_jax.gauging.optics import Body, Station
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.simulation.silhouettes import make_bracket
from planar_jax.web.snapping import snap_click
from tests.planar_jax.rigs import MEDIUM_CAMERA, build_exact_calibration, render_backlit_parts


def create_station():
    return Station(build_exact_calibration())


def render_shot(*parts, height_mm=0.0, **options):
    return create_station().shot(render_backlit_parts(*parts, **options), Body(height_mm))


def pick_shape(teacher, kind, position_mm):
    """Returns the fit that a click at the complex `position_mm` selects."""
    pixel = MEDIUM_CAMERA.project(convert_to_xy(np.array([position_mm], complex)))[0]
    return snap_click(teacher, kind, complex(*pixel), 6).fit


@functools.cache
def get_bracket_plan():
    shot = render_shot(make_bracket(height_mm=2), height_mm=2)
    return scenes.teach_bracket_plan(shot, MEDIUM_CAMERA)
