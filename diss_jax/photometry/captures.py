"""Finds and reads captures: directories with one photo per light, in natural sort order."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from diss_jax.photometry.lights import MAX_LIGHTS
from metrology_core.errors import InputError
from metrology_core.images import read_header, read_mask, read_photo
from metrology_core.io.directories import find_images, is_image, may_hold_photo

MAX_SAMPLES = 1_000_000_000  # lights times pixels
_AUXILIARY_IMAGE_NAME = re.compile(
    r"(^|[\W_\d])(mask|dark|ambient|albedo|preview|normals?)([\W_]|$)", re.IGNORECASE
)


def select_photos(paths: Iterable[Path]) -> list[Path]:
    """Returns the images among one directory's `paths`, without masks, dark frames and the like.

    If that would leave fewer than three, returns all of the images.
    """
    image_paths = list(filter(is_image, paths))
    photo_paths = [path for path in image_paths if not _AUXILIARY_IMAGE_NAME.search(path.stem)]
    return photo_paths if len(photo_paths) >= 3 else image_paths


def select_unread_files(paths: Iterable[Path]) -> list[Path]:
    """Returns the videos and other files among `paths` that may hold photos, but are not images.

    An `.npy` file is taken to be a normal map.
    """
    return [
        path
        for path in paths
        if not (is_image(path) or path.suffix.lower() == ".npy") and may_hold_photo(path)
    ]


def find_captures(
    paths: Iterable[Path], exclude: Iterable[Path | None] = ()
) -> dict[Path, list[Path]]:
    """Returns the photos by directory, in and below `paths`, without the paths in `exclude`."""
    images_by_directory: dict[Path, list[Path]] = {}
    excluded_paths = {os.path.realpath(path) for path in exclude if path}
    for path in find_images(paths):
        if os.path.realpath(path) not in excluded_paths:
            images_by_directory.setdefault(path.parent, []).append(path)
    directories = [
        directory
        for directory in images_by_directory
        if os.path.realpath(directory) not in excluded_paths
    ]
    # The only capture may be an excluded directory, as when a flat field is checked against itself.
    return {
        directory: select_photos(images_by_directory[directory])
        for directory in directories or images_by_directory
    }


def photos_in(directory: Path, exclude: Iterable[Path | None] = ()) -> list[Path]:
    """Returns the photos of the capture `directory`, without the paths in `exclude`."""
    photo_paths = find_captures([directory], exclude).get(directory)
    if not photo_paths:
        hint = "Give the directory that holds one photo for each light"
        raise InputError(directory, "no photos are directly in the directory", hint)
    return photo_paths


def read_photos(paths: Sequence[Path], light_count: int | None = None) -> Iterator[np.ndarray]:
    """Yields each photo, grey or RGB, after checking its size and bit depth against the first's."""
    directory = paths[0].parent
    if light_count is not None and len(paths) != light_count:
        reason = f"the capture has {len(paths)} photos, and there are {light_count} lights"
        raise InputError(directory, reason, "Keep one photo for each light in it, and no other")
    if len(paths) > MAX_LIGHTS:
        reason = f"the capture has {len(paths):,} photos, and the limit is {MAX_LIGHTS}"
        raise InputError(directory, reason, "Give the directory of one capture")
    if len(paths) * math.prod(read_header(paths[0]).size) > MAX_SAMPLES:
        reason = f"the capture's photos have over {MAX_SAMPLES:,} pixels in all"
        raise InputError(directory, reason, "Crop them, or use fewer lights")
    expected_format = None
    for path in paths:
        photo = read_photo(path)
        photo_format = describe_photo_format(photo)
        expected_format = expected_format or photo_format
        if photo_format != expected_format:
            reason = (
                f"the size or bit depth ({photo_format}) differs from that of "
                f"{paths[0].name} ({expected_format})"
            )
            raise InputError(path, reason, "Take all of a capture's photos with the same settings")
        yield photo


def describe_photo_format(photo: np.ndarray) -> str:
    """Returns the size and sample type that must match within a capture: `640 x 480, uint8`."""
    return f"{photo.shape[1]} x {photo.shape[0]}, {photo.dtype}"


class Mask(NamedTuple):
    """The pixels that an image file selects, by `read_mask`."""

    path: Path
    array: np.ndarray  # [height, width] bool

    @classmethod
    def read_file(cls, path: Path) -> Self:
        return cls(path, read_mask(path))

    def get_matching_array(self, photo: np.ndarray) -> np.ndarray:
        """Returns `array`, after checking that it has the size of `photo`."""
        if self.array.shape != photo.shape[:2]:
            height, width = self.array.shape
            photo_size = f"{photo.shape[1]} x {photo.shape[0]}"
            reason = f"the mask is {width} x {height}, and the photos are {photo_size}"
            raise InputError(self.path, reason, "Draw it on one of the photos")
        return self.array
