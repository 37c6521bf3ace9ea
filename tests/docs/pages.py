"""Reads the README and the pages under docs/."""

import importlib
import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MAIN_MODULES = ("diss_jax.main", "planar_jax.main")
PAGES = [
    "README.md",
    *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")),
]

# The groups are a block's language, a block's content, and inline code.
_CODE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$|`([^`]+)`", re.S | re.M)
_INLINE_COMMAND = re.compile(
    r"(\w+=\S+ )*((python\S*|pip|make|taskset|gcloud|git|uv|pytest|bash) |\.ci/)"
)


class Snippet(NamedTuple):
    """One shell command, or a whole code block in another language."""

    language: str
    text: str

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def expected_exit_code(self):
        match = re.search(r"# exits with (\d)", self.text)
        return int(match[1]) if match else 0


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def read_prose(page):
    """Returns the text of `page` without its code blocks."""
    return _CODE.sub(lambda match: match[0] if match[3] else "", read_page(page))


def split_commands(script):
    """Yields the commands of `script`, split at line ends that are neither escaped nor quoted."""
    pending_text = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        pending_text += line
        command = Snippet("sh", pending_text)
        try:
            words = command.words
        except ValueError:
            continue
        pending_text = ""
        if words:
            yield command
    assert not pending_text, f"a quote is not closed in {pending_text}"


def iterate_snippets(page):
    """Yields, in order, each shell command (inline or in a block) and each other code block."""
    for language, block, inline_code in _CODE.findall(read_page(page)):
        if _INLINE_COMMAND.match(inline_code):
            yield Snippet("sh", inline_code)
        elif language == "sh":
            yield from split_commands(block)
        elif block:
            yield Snippet(language, block)


def get_code_block(page, language):
    """Returns the text of the only block of `page` in `language`."""
    (text,) = (snippet.text for snippet in iterate_snippets(page) if snippet.language == language)
    return text


def parse_command(words):
    """Returns the arguments of a `python -m PACKAGE.main` command, parsed by that module."""
    assert words[1:3] in (["-m", module] for module in MAIN_MODULES), f"unknown command: {words}"
    return importlib.import_module(words[2]).parse_arguments(words[2:])
