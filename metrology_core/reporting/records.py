"""Inspection records: reports that name their inputs and list every part that did not pass."""

import collections
import contextlib
import math
import tempfile
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np

from metrology_core.measurement import verdicts
from metrology_core.reporting.html_report import (
    EmbeddedImage,
    Header,
    Section,
    get_template,
    write_html_report,
)

_HEADINGS = {verdicts.FAIL: "Failures", verdicts.CANNOT_TELL: "Cannot tell"}
PICTURE_SIDE_PX = 560
# Later pictures of a verdict are smaller, so that thousands of findings fit in one file.
_MAX_FULL_SIZE_PICTURES = 100
_THUMBNAIL_SIDE_PX = 280
_JPEG_QUALITY = 70
_MAX_MEMORY_BYTES = 8_000_000


class Check(NamedTuple):
    """One characteristic that did not pass, as text."""

    name: str
    value: str  # with sigma and unit, or the reason why there is none
    limits: str  # from `format_limits`
    verdict: str


class Finding(NamedTuple):
    """A part or a stud that did not pass."""

    subject: str
    verdict: str  # `FAIL` or `CANNOT_TELL`
    checks: Sequence[Check]
    picture: np.ndarray | None = None  # [height, width, 3] uint8 RGB
    overlay_link: Path | None = None  # relative to the report's directory


def format_limits(lower: float, upper: float, unit: str) -> str:
    """Returns text such as "13.95 to 14.05 mm". An infinite limit is absent."""
    if math.isfinite(lower) and math.isfinite(upper):
        return f"{lower:.8g} to {upper:.8g} {unit}"
    if math.isfinite(lower):
        return f"at least {lower:.8g} {unit}"
    return f"at most {upper:.8g} {unit}" if math.isfinite(upper) else "none"


def _encode_picture(rgb: np.ndarray, max_side_px: int, caption: str) -> EmbeddedImage:
    scale = min(max_side_px / max(rgb.shape[:2]), 1)
    size = [math.ceil(side * scale) for side in rgb.shape[1::-1]]
    bgr = cv2.cvtColor(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)
    options = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return EmbeddedImage(cv2.imencode(".jpg", bgr, options)[1].tobytes(), "image/jpeg", caption)


class Record:
    """Collects findings in temporary files, so that memory does not grow with their count."""

    def __init__(self, files_by_verdict: dict[str, IO[str]]) -> None:
        self._files_by_verdict = files_by_verdict
        self._finding_counts = collections.Counter[str]()

    def add_finding(self, finding: Finding) -> None:
        """Appends `finding` to those of its verdict. It is not thread-safe."""
        self._finding_counts[finding.verdict] += 1
        image = None
        if finding.picture is not None:
            is_full_size = self._finding_counts[finding.verdict] <= _MAX_FULL_SIZE_PICTURES
            side_px = PICTURE_SIDE_PX if is_full_size else _THUMBNAIL_SIDE_PX
            image = _encode_picture(finding.picture, side_px, finding.subject)
        link = finding.overlay_link and urllib.parse.quote(
            finding.overlay_link.as_posix(), errors="surrogateescape"
        )
        html = get_template("finding.html").render(finding=finding, image=image, link=link)
        self._files_by_verdict[finding.verdict].write(html + "\n")

    def write_report(
        self, path: Path, title: str, header: Header, sections: Sequence[Section] = ()
    ) -> None:
        """Writes the header, every failure, every undecided part, and then `sections`."""
        finding_sections = []
        for verdict, file in self._files_by_verdict.items():
            if count := self._finding_counts[verdict]:
                file.seek(0)
                finding_sections.append(Section(f"{_HEADINGS[verdict]} ({count:,})", markup=file))
        write_html_report(path, title, [*finding_sections, *sections], header)


@contextlib.contextmanager
def open_record() -> Iterator[Record]:
    """Yields an empty record, and removes its temporary files afterwards."""
    with contextlib.ExitStack() as stack:
        yield Record(
            {
                verdict: stack.enter_context(
                    tempfile.SpooledTemporaryFile(
                        _MAX_MEMORY_BYTES, "w+", encoding="utf-8", errors="backslashreplace"
                    )
                )
                for verdict in _HEADINGS
            }
        )
