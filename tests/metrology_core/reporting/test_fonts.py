"""A font without a script draws the same placeholder for every name of the same length."""

import unicodedata

import numpy as np
import pytest
from matplotlib.figure import Figure

from metrology_core.reporting.drawing import draw_overlay
from metrology_core.reporting.html_report import EmbeddedImage


def render_overlay(name):
    return draw_overlay(np.zeros((40, 600), np.float32), [], name).tobytes()


def render_chart(name):
    figure = Figure(figsize=(1, 1))
    figure.add_axes((0, 0.5, 1, 0.5), yticks=[]).boxplot([1, 2], tick_labels=[name])
    return EmbeddedImage.from_figure(figure, "").content


@pytest.mark.parametrize("render_name", [render_overlay, render_chart])
def test_korean_and_japanese_names_are_drawn(render_name):
    names = ["내경", "외경", "直径", "先端", "ねじ", "あな"]
    assert len(set(map(render_name, names))) == len(names)
    assert render_name(unicodedata.normalize("NFD", "내경")) == render_name("내경")
