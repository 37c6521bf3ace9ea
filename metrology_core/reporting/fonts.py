"""The font of names in pictures. OpenCV's and Matplotlib's own have no Hangul, kana or kanji."""

import functools
import unicodedata

import cv2


def get_font_path() -> str:
    """Returns the font's file. Its package is imported late, since GPU images lack it."""
    from noto_cjk_sans_jp_regular import FONT_PATH

    return str(FONT_PATH)


def normalise_label(text: str) -> str:
    """Returns `text` in NFC and without surrogates, on which OpenCV crashes.

    macOS decomposes the Hangul of file names, and neither library composes it.
    """
    return unicodedata.normalize("NFC", text).encode(errors="replace").decode()


@functools.cache
def load_opencv_font() -> cv2.FontFace:
    """Returns the font. OpenCV takes the characters that it lacks from its built-in one."""
    return cv2.FontFace(get_font_path())
