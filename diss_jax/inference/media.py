"""Reads the frames of image, capture and video files, for prediction."""

import collections
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diss_jax import geometry, photometry
from diss_jax.geometry import Region
from diss_jax.inference.input_checks import convert_to_rgb_input
from diss_jax.inference.model import AnyModel
from diss_jax.photometry import InputKind
from diss_jax.photometry.captures import find_captures, select_unread_files
from diss_jax.photometry.manifest import load_recorded_stereo
from metrology_core import images
from metrology_core.console import create_progress_bar
from metrology_core.errors import InputError
from metrology_core.images import videos
from metrology_core.io.directories import find_media, flatten_paths, is_image, is_video

_log = logging.getLogger(__name__)


class ImageInfo(NamedTuple):
    """Identifies the image of one prediction.

    Attributes:
        image: A file, a capture directory, or a video frame as `FILE#0`.
        label_name: The image's name in a labelling tool: its path relative to the input directory.
        size: [2] width and height.
        region: The region name, if regions were specified.
        instance: The object's rank by score in its image, from 1; else 0.
    """

    image: str
    label_name: str
    size: np.ndarray
    region: str = ""
    instance: int = 0


class MediaFrame(NamedTuple):
    """One region of one frame, or the whole frame."""

    info: ImageInfo
    file_stem: str  # unique among the frames of one call
    region: Region
    kind: InputKind
    pixels: np.ndarray | None  # [height, width, 3] of the region; None if it is unreadable


class _MediaSource(NamedTuple):
    """An image file, a video file or a capture directory."""

    path: Path
    root: Path  # the directory that label names are relative to
    photo_paths: Sequence[Path] = ()  # non-empty for a capture


def _are_captures(photos_by_directory: Mapping[Path, Sequence[Path]], light_count: int) -> bool:
    """Returns whether at least half of the directories contain one photo per light."""
    complete = [paths for paths in photos_by_directory.values() if len(paths) == light_count]
    if 2 * len(complete) < len(photos_by_directory):
        return False
    try:
        return photometry.detect_input_kind(images.read_image(complete[0][0])) == "photos"
    except InputError:
        return True


def _check_solver_method(model: AnyModel, path: Path) -> None:
    """Warns if `path` is a normal map from another solver, which doubles the model's errors."""
    stereo = model.stereo and load_recorded_stereo(path)
    if model.stereo and stereo and stereo.method != model.stereo.method:
        _log.warning(
            "%s was solved by the method %s, so errors and sigma_px are larger. Give the captures, "
            "or run normals with --method=%s.",
            path,
            stereo.method,
            model.stereo.method,
        )


def _find_sources(
    model: AnyModel, paths: Sequence[Path], captures: bool | None
) -> Iterator[_MediaSource]:
    if captures and not model.stereo:
        reason = "the light directions are unknown, so captures cannot be converted to normal maps"
        hint = "Compute normal maps with the normals command, or train with --lights"
        raise InputError("model", reason, hint)
    for path in paths:
        files = find_media(path, includes_unknown_files=True)
        root = path if path.is_dir() else path.parent
        image_files = list(filter(is_image, files))
        other_files = select_unread_files(files) if path.is_dir() else []
        files = [file for file in files if file == path or is_image(file) or file in other_files]
        if path.is_dir() and captures is not False and image_files and model.stereo:
            photos_by_directory = find_captures(image_files)
            light_count = len(model.stereo.lights)
            if captures or _are_captures(photos_by_directory, light_count):
                _log.info("%s: %d captures", path, len(photos_by_directory))
                for directory, photo_paths in photos_by_directory.items():
                    yield _MediaSource(directory, root, photo_paths)
                yield from (_MediaSource(file, root) for file in other_files)
                continue
            if len(files) > 1:
                _log.info(
                    "%s: taken image by image, not as captures of %d photos", path, light_count
                )
        if files:
            _check_solver_method(model, files[0])
        yield from (_MediaSource(file, root) for file in files)


def _read_source(
    model: AnyModel, source: _MediaSource, file_stem: str, regions: Sequence[Region]
) -> Iterator[MediaFrame]:
    """Yields each region of each frame."""
    path = source.path

    def build_frames(
        info: ImageInfo, stem: str, crops: Sequence[np.ndarray], kind: InputKind | None = None
    ) -> Iterator[MediaFrame]:
        frame_regions = regions or [Region.from_image(crops[0])]
        for index, (region, crop) in enumerate(zip(frame_regions, crops, strict=True), start=1):
            yield MediaFrame(
                info._replace(region=region.name),
                f"{stem}-region{index}" if regions else stem,
                region,
                kind or model.infer_input_kind(crop),
                crop,
            )

    if source.photo_paths:
        assert model.stereo
        first_photo = source.photo_paths[0]
        size = np.array(images.read_header(first_photo).size)
        info = ImageInfo(str(path), first_photo.relative_to(source.root).as_posix(), size)
        capture = model.stereo.read_capture(source.photo_paths)
        if capture.faults:
            raise InputError(path, capture.faults[0].description, "Take the photos again")
        normal_map = capture.surface.image
        normal_maps = [region.crop(normal_map) for region in regions] or [normal_map]
        yield from build_frames(info, file_stem, normal_maps, "normals")
        return
    for index, frame in videos.read_indexed_frames(path):
        size = geometry.get_image_size(frame)
        crops = [
            convert_to_rgb_input(frame, region) for region in regions or [Region.from_image(frame)]
        ]
        if is_video(path):
            info = ImageInfo(f"{path}#{index}", f"frame_{index:06}.png", size)
            yield from build_frames(info, f"{file_stem}-{index:06}", crops)
        else:
            info = ImageInfo(str(path), path.relative_to(source.root).as_posix(), size)
            yield from build_frames(info, file_stem, crops)


def read_media_frames(
    model: AnyModel,
    paths: Sequence[Path],
    regions: Sequence[Region] = (),
    captures: bool | None = None,
) -> Iterator[MediaFrame]:
    """Yields every image, capture and frame. A bad file gives frames without pixels, not an error.

    Args:
        model: Determines each frame's kind, and converts captures to normal maps.
        paths: Files and directories.
        regions: Each region gives a separate frame; by default, the whole image gives one.
        captures: Whether directories contain one photo per light; by default, this is inferred.
    """
    for name, count in collections.Counter(region.name for region in regions).items():
        if count > 1:
            reason = f"{count} regions have the name {name!r}"
            raise InputError("regions", reason, "Give each region a unique name")
    sources = list(_find_sources(model, paths, captures))
    file_stems = flatten_paths([source.path for source in sources])
    region_count = max(len(regions), 1)
    with create_progress_bar("Predicting", len(sources) * region_count, "image") as progress:
        for source, file_stem in zip(sources, file_stems, strict=True):
            try:
                progress.total += (videos.count_frames(source.path) - 1) * region_count
                for frame in _read_source(model, source, file_stem, regions):
                    yield frame
                    progress.update()
            except InputError as error:
                prefix = "" if str(source.path) in str(error) else f"{source.path}: "
                _log.warning("%s%s", prefix, error)
                for region in regions or [Region("", 0, 0, 1, 1)]:
                    info = ImageInfo(str(source.path), "", np.zeros(2), region.name)
                    yield MediaFrame(info, file_stem, region, model.input_kind, None)
