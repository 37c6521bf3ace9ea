"""Self-contained HTML reports: no scripts, no external resources, and all text escaped."""

import base64
import dataclasses
import datetime
import functools
import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import jinja2
import numpy as np

from metrology_core import __version__
from metrology_core.images import encode_image
from metrology_core.io import files
from metrology_core.reporting.figure_fonts import add_font_to_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class EmbeddedImage:
    """An encoded image and its caption."""

    content: bytes
    media_type: str
    caption: str

    @classmethod
    def from_figure(cls, figure: "Figure", caption: str) -> Self:
        """Returns a Matplotlib `figure` as a PNG."""
        add_font_to_figure(figure)
        buffer = io.BytesIO()
        with warnings.catch_warnings():  # a name in yet another script is in the text too
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure.savefig(buffer, format="png", dpi=100)
        return cls(buffer.getvalue(), "image/png", caption)

    @classmethod
    def from_array(cls, rgb: np.ndarray, caption: str) -> Self:
        """Returns a [height, width, 3] uint8 image as a JPEG."""
        return cls(encode_image(rgb, ".jpg"), "image/jpeg", caption)

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading, followed by an optional paragraph, list, table and images."""

    heading: str
    text: str = ""
    table: Sequence[Sequence[str]] = ()  # the first row is the header
    images: Sequence[EmbeddedImage] = ()
    items: Sequence[str] = ()
    facts: Sequence[tuple[str, str]] = ()  # names and their values
    markup: Iterable[str] = ()  # HTML that one of the templates rendered


class Source(NamedTuple):
    """An input that a report's results depend on."""

    role: str
    name: str
    sha256: str = ""

    @classmethod
    def from_file(cls, role: str, path: Path) -> Self:
        """Returns the file's path and its current digest, as `sha256sum` prints it."""
        return cls(role, str(path), files.hash_file(path).hex())


class Header(NamedTuple):
    """A report's conclusion and inputs. The report adds the version and the date."""

    verdict: str  # selects the colour
    headline: str
    sources: Sequence[Source]
    text: str = ""


@functools.cache
def get_template(name: str) -> jinja2.Template:
    """Returns a template of this package, which escapes all text."""
    loader = jinja2.PackageLoader("metrology_core.reporting")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(name)


def write_html_report(
    path: Path, title: str, sections: Sequence[Section], header: Header | None = None
) -> None:
    """Renders `header` and `sections`, and writes the report atomically."""
    date = datetime.datetime.now().astimezone().isoformat(" ", "seconds")
    chunks = get_template("page.html").generate(
        title=title, sections=sections, header=header, version=__version__, date=date
    )
    with files.open_atomic_writer(path) as file:
        file.writelines(chunk.encode(errors="backslashreplace") for chunk in chunks)
