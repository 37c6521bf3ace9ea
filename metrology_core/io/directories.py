"""Finds and sorts a user's files, independently of the operating system that named them."""

import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from metrology_core.errors import InputError

# These count as images so that they are rejected by name, and not skipped.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset({
    ".3fr", ".arw", ".avif", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".fits", ".hdr", ".heic",
    ".heif", ".hif", ".iiq", ".jxl", ".nef", ".nrw", ".orf", ".pef", ".pfm", ".psd", ".raf", ".raw",
    ".rw2", ".rwl", ".sr2", ".srw", ".tga", ".x3f",
})  # fmt: skip
IMAGE_SUFFIXES = UNSUPPORTED_IMAGE_SUFFIXES | {
    ".apng", ".bmp", ".dib", ".gif", ".j2k", ".jfif", ".jif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip
VIDEO_SUFFIXES = frozenset({
    ".3gp", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4",
    ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".webm", ".wmv",
})  # fmt: skip
# Any other binary file may be a photo, or an archive of them. Text is listed, as UTF-16 has NULs.
_DOCUMENT_SUFFIXES = frozenset({
    ".cache", ".cfg", ".csv", ".db", ".doc", ".docx", ".dwg", ".dxf", ".h5", ".htm", ".html",
    ".ini", ".json", ".lnk", ".log", ".lp", ".mat", ".md", ".npz", ".ods", ".odt", ".onnx", ".pdf",
    ".pickle", ".pkl", ".pptx", ".pyc", ".slp", ".stl", ".toml", ".tsv", ".txt", ".xls", ".xlsm",
    ".xlsx", ".xml", ".yaml", ".yml",
})  # fmt: skip
_BINARY_SAMPLE_BYTES = 8192
_OVERLAY_SUFFIX = "-overlays"
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}

_log = logging.getLogger(__name__)


def normalise_name(name: str) -> str:
    """Returns `name` case-folded and in NFC, since macOS decomposes accents and Hangul."""
    return unicodedata.normalize("NFC", name).casefold()


def resolve_unicode_path(path: Path) -> Path:
    """Returns `path` with each component in the Unicode form, NFC or NFD, that exists on disk."""
    if str(path).isascii() or path == path.parent or os.path.lexists(path):
        return path
    parent = resolve_unicode_path(path.parent)
    candidates = (parent / unicodedata.normalize(form, path.name) for form in ("NFC", "NFD"))
    return next(filter(os.path.lexists, candidates), parent / path.name)


def get_natural_sort_key(path: Path) -> tuple[list[int | str], str]:
    """Returns a key that sorts `2.png` before `10.png`, and `a.png` before `B.png`."""
    parts = re.split(r"([0-9]{1,99})", normalise_name(path.as_posix()))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def flatten_paths(paths: Sequence[Path]) -> list[str]:
    """Returns a file name for each path: its components after the common prefix, joined by `__`."""
    path_parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    levels = zip(*(parts[:-1] for parts in path_parts), strict=False)
    common_levels = list(itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    return ["__".join(parts[max(len(common_levels), 1) :]) for parts in path_parts]


def get_overlay_directory(output_path: Path) -> Path:
    """Returns the directory for the overlays of `output_path`. `walk_directory` skips it."""
    return output_path.with_name(output_path.stem + _OVERLAY_SUFFIX)


def get_report_path(output_path: Path) -> Path:
    """Returns the path of the report that accompanies `output_path`."""
    return output_path.with_name(f"{output_path.stem}-report.html")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def may_hold_photo(path: Path) -> bool:
    """Returns whether `path` is an image, a video, an unknown binary file, or cannot be opened."""
    if is_image(path) or is_video(path):
        return True
    if path.name.startswith("~$") or (path.suffix.lower() in _DOCUMENT_SUFFIXES and path.is_file()):
        return False
    if not path.is_file():  # opening a named pipe would block
        return path.is_dir() or not path.exists()
    try:
        with path.open("rb") as file:
            return b"\0" in file.read(_BINARY_SAMPLE_BYTES)
    except OSError:
        return True


class DirectoryListing(NamedTuple):
    """The entries of one directory, in natural order. An unlistable one is its own only file."""

    directory: Path
    files: list[Path]
    subdirectories: list[Path]


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.endswith(_OVERLAY_SUFFIX) or name in _SYSTEM_NAMES


def walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[DirectoryListing]:
    """Lists `directory` and each descendant, without hidden, system or overlay entries.

    Symbolic links are followed, unless they lead back to `directory` or one of its `ancestors`.
    """
    try:
        paths = [path for path in directory.iterdir() if not _is_ignored(path.name)]
    except OSError as error:
        _log.warning("%s: the directory cannot be listed (%s).", directory, error.strerror)
        yield DirectoryListing(directory, [directory], [])
        return
    listing = DirectoryListing(directory, [], [])
    ancestors = (*ancestors, directory.resolve())
    for path in sorted(_remove_raw_duplicates(paths), key=get_natural_sort_key):
        if not path.is_dir():
            listing.files.append(path)
        elif not any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            listing.subdirectories.append(path)
    yield listing
    for subdirectory in listing.subdirectories:
        yield from walk_directory(subdirectory, ancestors)


def _remove_raw_duplicates(paths: list[Path]) -> list[Path]:
    """Returns `paths` without the unsupported originals of other images, as with RAW + JPEG."""

    def is_unsupported(path: Path) -> bool:
        return path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES

    stems = {path.stem for path in paths if is_image(path) and not is_unsupported(path)}
    return [path for path in paths if not (is_unsupported(path) and path.stem in stems)]


def list_files_recursively(directory: Path) -> list[Path]:
    """Returns every file that `walk_directory` finds, in natural order."""
    files = (file for listing in walk_directory(directory) for file in listing.files)
    return sorted(files, key=get_natural_sort_key)


def find_media(path: Path, includes_unknown_files: bool = False) -> list[Path]:
    """Returns `[path]` for a file, or the images and videos below a directory in natural order.

    With `includes_unknown_files`, returns every file that `may_hold_photo`.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(path, "there is no such file or directory", "Check the path")
    media_files = [
        file
        for file in list_files_recursively(path)
        if is_image(file) or is_video(file) or (includes_unknown_files and may_hold_photo(file))
    ]
    if not media_files:
        raise InputError(path, "the directory holds no images or videos", "Check the path")
    return media_files


def find_possible_photos(paths: Iterable[Path | str]) -> list[Path]:
    """Returns each file that `may_hold_photo` once, for a command that must account for all."""
    files = (file for path in paths for file in find_media(Path(path), includes_unknown_files=True))
    return list({os.path.realpath(file): file for file in files}.values())


def find_images(paths: Iterable[Path | str]) -> list[Path]:
    """Returns the results of `find_media` for all `paths`, without videos or duplicates."""
    media_files = [file for path in paths for file in find_media(Path(path))]
    images_by_real_path = {
        os.path.realpath(file): file for file in media_files if not is_video(file)
    }
    if not images_by_real_path:
        location = media_files[0] if media_files else "the photos"
        raise InputError(location, "there is no image", "Give photos")
    for video_path in filter(is_video, media_files):
        _log.warning("%s: the file is a video, and is left out.", video_path)
    return list(images_by_real_path.values())
