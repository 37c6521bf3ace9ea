"""Finds the parts in a directory tree, and assigns their captures to stations."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from diss_jax.photometry.captures import select_photos, select_unread_files
from metrology_core.errors import InputError
from metrology_core.io.directories import normalise_name, walk_directory

type PartCaptures = dict[Path, dict[str, list[Path]]]  # part -> station name -> photos

_log = logging.getLogger(__name__)


def _find_capture_directories(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Returns the photos by directory. Empty leaves and unread files count, so no part is lost."""
    photos_by_directory = {}
    for path in paths:
        if not path.is_dir():
            raise InputError(path, "there is no such directory", "Give the parts' directories")
        for directory, files, subdirectories in walk_directory(path):
            photo_paths = select_photos(files)
            if photo_paths or not subdirectories:
                photos_by_directory[directory] = photo_paths
            if photo_paths or subdirectories:
                photos_by_directory |= {file: [] for file in select_unread_files(files)}
    if not any(photos_by_directory.values()):
        raise InputError(paths[0], "the directory holds no photos", "Check the path")
    return photos_by_directory


def find_parts(station_names: Collection[str], paths: Sequence[Path]) -> PartCaptures:
    """Returns the captures in `PART/STATION/` or, if there is only one station, in `PART/`."""
    photos_by_directory = _find_capture_directories(paths)
    station_by_normalised_name = {normalise_name(name): name for name in station_names}
    station_by_directory = {
        directory: station_by_normalised_name.get(normalise_name(directory.absolute().name))
        for directory in photos_by_directory
    }
    naming_hint = f"Use {', '.join(station_names)}"
    if not any(station_by_directory.values()):
        if len(station_names) == 1:
            return {
                directory: dict.fromkeys(station_names, photo_paths)
                for directory, photo_paths in photos_by_directory.items()
            }
        raise InputError(paths[0], "no directory has a station's name", naming_hint)
    parts: PartCaptures = {}
    for directory, station_name in station_by_directory.items():
        if not station_name:
            parts.setdefault(directory, {})
            _log.warning("%s: the directory's name matches no station. %s.", directory, naming_hint)
        elif station_name in parts.setdefault(directory.parent, {}):
            reason = f"the part has another directory for station {station_name}"
            raise InputError(directory, reason, "Keep one")
        else:
            parts[directory.parent][station_name] = photos_by_directory[directory]
    return parts
