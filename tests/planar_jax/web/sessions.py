"""Editing sessions on rendered brackets, and the steps that the editor's tests share."""

import numpy as np

from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.web.page_state import build_page_state
from planar_jax.web.views import Click, View
from tests.planar_jax.rigs import MEDIUM_CAMERA

# The ids of the `photo_paths` fixture's photos.
SOURCE, CHIPPED, UNREADABLE, LARGE_BORE, GOOD = range(5)
POSES = {SOURCE: (0, 0), CHIPPED: (0, 0), LARGE_BORE: (8, 130), GOOD: (-4, 30)}  # mm, degrees


def get_feature_id(editor, name):
    return {feature.name: key for key, feature in editor.document.features.items()}[name]


def get_characteristic(editor, name):
    return editor.document.plan.characteristics[name]


def get_state(editor, photo_id=SOURCE):
    return build_page_state(editor, View(photo_id=photo_id))


def project_point(editor, photo_id, point_mm):
    """Returns the pixel of a complex point of the bracket's drawing."""
    if photo_id is None:  # the nominal part, which must be the drawing's
        pixels = editor.build_scene(View()).optics.project_points(np.array([point_mm], complex))
        return convert_to_xy(pixels)[0].tolist()
    position_mm, rotation_deg = POSES[photo_id]
    points_mm = position_mm + np.array([point_mm]) * np.exp(1j * np.radians(rotation_deg))
    return MEDIUM_CAMERA.project(convert_to_xy(points_mm), 2.0)[0].tolist()


def use_tool(editor, photo_id, tool, *points_mm):
    """Clicks `points_mm` with `tool`, finishes it, and returns the outcome."""
    view = View(photo_id=photo_id, tool=tool)
    for point_mm in points_mm:
        x, y = project_point(editor, photo_id, point_mm)
        outcome = editor.add_click(view, Click(x=x, y=y))
        view = outcome.view
    return editor.finish_tool(view) if view.clicks else outcome
