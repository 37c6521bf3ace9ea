"""Reads TOML files that users edit. `metrology_core.validation` checks their content."""

from pathlib import Path

import tomlkit
import tomlkit.exceptions

from metrology_core.errors import InputError
from metrology_core.io.files import read_text

MAX_BYTES = 1_000_000


def read_toml(path: Path, max_bytes: int = MAX_BYTES) -> tomlkit.TOMLDocument:
    """Returns the document with its comments, so that it can be edited and written back."""
    try:
        return tomlkit.parse(read_text(path, max_bytes))
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        hint = "Write numbers with a decimal point, text in straight quotes, and paths with /"
        raise InputError(path, f"the file is not valid TOML ({error})", hint) from error
