"""Reads and atomically writes whole files, with errors that name the file."""

import contextlib
import hashlib
import io
import json
import locale
import math
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs

from metrology_core.errors import InputError

_MAX_JSON_BYTES = 500_000_000
# Excel saves CSV in its system's code page. More candidates would garble short Western text:
# `cp949` takes "µm" for a rare syllable, and `cp932` takes "ß" for katakana. `ascii` lets the
# library stop at UTF-8, and `latin_1` decodes any other bytes, so that their numbers are read.
_ENCODINGS = ["ascii", "utf_8", "utf_16", locale.getencoding(), "cp1252", "euc_kr", "latin_1"]
_ASCII_LINES = re.compile(rb"[\x01-\x7f]+\n")
_ENCODING_SAMPLE_BYTES = 2048  # in a longer sample, one garbled word would not affect the rank


@contextlib.contextmanager
def open_reader(path: Path) -> Iterator[io.BufferedReader]:
    """Yields a binary file, and converts any `OSError` to `InputError`."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", "Check the path") from error


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Returns a file's content. Raises `InputError` if missing, empty or over `max_bytes`."""
    with open_reader(path) as file:
        if (size := path.stat().st_size) > max_bytes:
            reason = f"the file has {size:,} bytes, and the limit is {max_bytes:,}"
            raise InputError(path, reason, "Check that it is the right file, or make it smaller")
        content = file.read()
    if not content:
        raise InputError(path, "the file is empty", "Save or copy it again")
    return content


def read_text(path: Path, max_bytes: int) -> str:
    """Returns a file's text, in the most plausible of `_ENCODINGS`."""
    import charset_normalizer  # slow to import

    content = read_bytes(path, max_bytes)
    # The library samples its input's start, so that is the first line that is not ASCII.
    ascii_lines = match[0] if (match := _ASCII_LINES.match(content)) else b""
    # Tables are mostly digits and English keys, so neither threshold may reject or rank them.
    matches = charset_normalizer.from_bytes(
        content[len(ascii_lines) :],
        steps=1,
        chunk_size=_ENCODING_SAMPLE_BYTES,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
        language_threshold=1,
    )
    # Valid UTF-8 is certain, but a name such as "≤0.1" lowers its rank.
    return ascii_lines.decode() + str(min(matches, key=lambda item: item.encoding != "utf_8"))


def get_cache_directory() -> Path:
    """Returns the user's directory for files that may be deleted between runs."""
    return platformdirs.user_cache_path("diss_jax")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object that `write_json` wrote."""
    try:
        return dict(json.loads(read_bytes(path, _MAX_JSON_BYTES)))
    except (ValueError, TypeError, RecursionError) as error:
        hint = "Restore it, or use a new work directory"
        raise InputError(path, "the file is damaged", hint) from error


def hash_file(path: Path) -> bytes:
    """Returns the SHA-256 digest of a file's content."""
    with open_reader(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextlib.contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Converts an `OSError` in the block to an `InputError` that names `path`."""
    hint = "Check the path, its permissions and the free space, and close programs that hold it"
    try:
        yield
    except OSError as error:
        raise InputError(path, f"cannot be written ({error.strerror or error})", hint) from error


def generate_temporary_name() -> str:
    """Returns a unique hidden file name, so that a killed run's partial output is never read."""
    return f".{uuid.uuid4().hex}.partial"


@contextlib.contextmanager
def open_atomic_writer(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` when the block ends; a failure leaves `path` unchanged.

    Unless `durable`, there is no `fsync`, and a power failure may lose the file.
    """
    temporary_path = path.parent / generate_temporary_name()
    try:
        with convert_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    """Writes `content` with `open_atomic_writer`."""
    with open_atomic_writer(path, durable) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 atomically, escaping the surrogates of file names that are not valid Unicode."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON atomically: a missing number must be None, never NaN."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def check_directory_empty(directory: Path) -> None:
    """Raises `InputError` if `directory` exists and has any entry."""
    if directory.exists() and any(directory.iterdir()):
        raise InputError(directory, "the directory is not empty", "Choose a new directory")
