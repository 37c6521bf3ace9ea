"""Renders the detected mirror ball and its highlights, for the user to check."""

from pathlib import Path

import numpy as np

from diss_jax.photometry.ball import MirrorBall
from metrology_core.reporting.drawing import Annotation, save_overlay


def _convert_to_xy(points: np.ndarray) -> np.ndarray:
    """Returns [point] complex positions as [point, 2]."""
    return np.column_stack([points.real, points.imag])


def write_ball_overlay(path: Path, ball: MirrorBall) -> None:
    """Writes the ball's outline and numbered highlights over its background image."""
    unit_circle = np.exp(2j * np.pi * np.linspace(0, 1, 100))
    outline = _convert_to_xy(ball.centre_px + ball.radius_px * unit_circle)
    annotations = []
    for index, highlight in enumerate(_convert_to_xy(ball.highlights_px)):
        polylines = [outline] if index == 0 else []
        text_anchor = highlight + ball.radius_px / 12
        annotations.append(Annotation(polylines, highlight[None], text_anchor, str(index + 1), ""))
    save_overlay(path, ball.background, annotations, "The ball and each light's highlight")
