"""Gives Matplotlib the font of `fonts`, which gauging imports without Matplotlib."""

import functools
from typing import TYPE_CHECKING

from metrology_core.reporting.fonts import get_font_path, normalise_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@functools.cache
def _register_matplotlib_font() -> str:
    """Returns the font's family name."""
    from matplotlib import font_manager

    font_manager.fontManager.addfont(get_font_path())
    return font_manager.get_font(get_font_path()).family_name


def add_font_to_figure(figure: "Figure") -> None:
    """Appends the font to the families of every text in `figure` that is not ASCII."""
    from matplotlib.text import Text

    for axes in figure.axes:  # a formatter's labels are empty until they are requested
        axes.get_xticklabels()
        axes.get_yticklabels()
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_text(normalise_label(text.get_text()))
            text.set_fontfamily([*text.get_fontfamily(), _register_matplotlib_font()])
