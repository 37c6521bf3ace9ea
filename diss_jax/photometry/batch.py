"""The `normals` job: writes normal maps, with their albedo images, previews and manifest."""

import collections
import functools
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from diss_jax import photometry
from diss_jax.photometry.captures import Mask
from diss_jax.photometry.manifest import Manifest, get_manifest_path
from diss_jax.photometry.stereo import Stereo, Surface
from metrology_core import images
from metrology_core.errors import InputError
from metrology_core.io.directories import flatten_paths, get_overlay_directory, is_image
from metrology_core.io.files import (
    convert_write_errors,
    generate_temporary_name,
    hash_file,
    open_atomic_writer,
)
from metrology_core.reporting.drawing import draw_overlay
from metrology_core.runtime.threads import map_in_threads

_PREVIEW_SIZE_PX = 768
_PREVIEW_LEGEND = "red: x right, green: y up, blue: z to the camera; beside it, the albedo"

_log = logging.getLogger(__name__)


class BatchResult(NamedTuple):
    """Counts of maps, by what is doubtful about them, and of rejected inputs."""

    written_count: int
    mirrored_count: int
    rejected_count: int
    faulty_count: int = 0
    unknown_intensities_count: int = 0  # of maps for which equal lamps had to be assumed


def _render_preview(surface: Surface) -> np.ndarray:
    """Returns an RGB image of the normal map beside the albedo."""
    scale = _PREVIEW_SIZE_PX / max(surface.albedo.shape)
    size = np.maximum(np.multiply(surface.albedo.shape[::-1], scale), 1).astype(int).tolist()
    normals = cv2.resize(surface.normals, size, interpolation=cv2.INTER_AREA)
    albedo = cv2.resize(surface.albedo, size, interpolation=cv2.INTER_AREA)
    grey = albedo / max(np.percentile(albedo, 99), 1e-12)
    panels = [photometry.encode_normals(normals), images.convert_to_rgb(grey)]
    return draw_overlay(np.hstack(panels), [], _PREVIEW_LEGEND)


def _write_surface(surface: Surface, map_path: Path, overlay_directory: Path) -> None:
    if map_path.suffix.lower() == ".npy":
        with open_atomic_writer(map_path) as file:
            np.save(file, surface.normals)
    else:
        images.write_image(map_path, surface.image)
    if surface.albedo.any():
        albedo = images.convert_to_uint16(surface.albedo / 2)  # a specular albedo can exceed 1
        images.write_image(overlay_directory / f"{map_path.stem}-albedo.png", albedo, durable=False)
    preview_path = overlay_directory / f"{map_path.stem}-preview.jpg"
    images.write_image(preview_path, _render_preview(surface), durable=False)


def _assign_map_paths(sources: Sequence[Path], output_path: Path) -> list[Path]:
    """Returns the path of each source's normal map."""
    if output_path.suffix.lower() in (".npy", ".png", ".tif", ".tiff"):
        if len(sources) > 1:
            reason = f"--out is one file, for {len(sources)} maps"
            raise InputError(output_path, reason, "Give a directory")
        return [output_path]
    if is_image(output_path):
        reason = f"the format {output_path.suffix} cannot hold 16 bits"
        raise InputError(output_path, reason, "End --out in .png, .tif or .npy")
    input_directories = {(path if path.is_dir() else path.parent).resolve() for path in sources}
    if output_path.resolve() in input_directories:
        raise InputError(output_path, "--out holds the input", "Choose another directory")
    stems = [path if path.is_dir() else path.with_suffix("") for path in sources]
    map_paths = [output_path / f"{name}.png" for name in flatten_paths(stems)]
    ((map_path, source_count),) = collections.Counter(map_paths).most_common(1)
    if source_count > 1:
        reason = f"{source_count} inputs would be written to this file"
        raise InputError(map_path, reason, "Rename one of them")
    return map_paths


def _check_replaceable(
    output_path: Path, map_paths: Sequence[Path], stereo_json: dict[str, Any] | None
) -> Manifest:
    """Returns the manifest of the maps that exist in `output_path`.

    Raises:
        InputError: Writing `map_paths` would replace an unlisted or edited file, or would leave
            maps with other settings than `stereo_json`.
    """
    manifest_path = get_manifest_path(output_path)
    stored = Manifest(set(), None, {})
    if manifest_path.exists():
        stored = Manifest.read_file(manifest_path)
    existing_names = {path.name for path in map_paths[0].parent.glob("*")} & stored.map_names
    digests = {name: values for name, values in stored.digests.items() if name in existing_names}
    for path in map_paths:
        if path.exists() and path.name not in existing_names:
            reason = "the file exists, and normals did not make it"
            raise InputError(path, reason, "Choose another --out")
        if path.name in digests:
            if (digest := hash_file(path).hex()) not in digests[path.name]:
                reason = "the file was edited after normals wrote it"
                raise InputError(path, reason, "Choose another --out, or move or delete the file")
            digests[path.name] = [digest]
    stale_names = sorted(existing_names - {path.name for path in map_paths})
    if stale_names and stored.stereo_json != stereo_json:
        reason = (
            f"{len(stale_names)} existing maps, such as {stale_names[0]}, "
            "have other settings and would remain"
        )
        hint = "Make them again too, remove them, or choose another --out"
        raise InputError(output_path, reason, hint)
    return Manifest(existing_names, stored.stereo_json, digests)


def _commit_staged_files(
    output_path: Path,
    map_paths: Sequence[Path],
    stereo_json: dict[str, Any] | None,
    staged_paths: Sequence[Path],
) -> None:
    """Moves `staged_paths` out of their staging directories, and updates the manifest.

    The manifest stays correct if this is interrupted: it has no settings while they are mixed.
    """
    previous = _check_replaceable(output_path, map_paths, stereo_json)
    map_names = previous.map_names | {path.name for path in map_paths}
    is_mixed = bool(previous.map_names) and previous.stereo_json != stereo_json
    manifest_path = get_manifest_path(output_path)
    digests = dict(previous.digests)
    for path in staged_paths:
        if path.name in map_names:
            digests[path.name] = sorted({*digests.get(path.name, []), hash_file(path).hex()})
    Manifest(map_names, None if is_mixed else stereo_json, digests).write_file(manifest_path)
    for path in staged_paths:
        path.replace(path.parents[1] / path.name)
    if is_mixed:
        Manifest(map_names, stereo_json, digests).write_file(manifest_path)


def _write_surfaces(
    loaders: Mapping[Path, Callable[[], Surface]], output_path: Path, stereo: Stereo | None
) -> BatchResult:
    """Writes each source's surface. A rejected source is logged, unless all are rejected."""
    map_paths = _assign_map_paths(list(loaders), output_path)
    stereo_json = stereo.to_json() if stereo else None
    _check_replaceable(output_path, map_paths, stereo_json)  # fails before any work
    # Files are staged in hidden directories, so that a failed or stopped run changes nothing.
    map_staging = map_paths[0].parent / generate_temporary_name()
    overlay_staging = get_overlay_directory(output_path) / generate_temporary_name()

    def stage_surface(job: tuple[Path, Path]) -> bool | InputError:
        """Returns whether the map appears mirrored, or the reason for rejecting its source."""
        source, map_path = job
        try:
            surface = loaders[source]()
        except InputError as error:
            return error.with_traceback(None)  # the traceback would keep the photos in memory
        try:
            _write_surface(surface, map_staging / map_path.name, overlay_staging)
        except InputError as error:  # its location is in a staging directory
            raise InputError(map_path, *error.args[1:]) from error
        return photometry.is_mirrored(surface.normals)

    try:
        with convert_write_errors(output_path):
            jobs = list(zip(loaders, map_paths, strict=True))
            results = list(map_in_threads(stage_surface, jobs, "Solving", "capture"))
            errors = [result for result in results if isinstance(result, InputError)]
            if len(errors) == len(results):
                raise errors[0]
            for error in errors:
                _log.warning("%s", error)
            written_paths = [path for path in map_paths if (map_staging / path.name).exists()]
            staged_paths = [*map_staging.iterdir(), *overlay_staging.iterdir()]
            _commit_staged_files(output_path, written_paths, stereo_json, staged_paths)
    finally:
        for directory in (map_staging, overlay_staging):
            shutil.rmtree(directory, ignore_errors=True)
    return BatchResult(len(written_paths), results.count(True), len(errors))


def write_normals(
    stereo: Stereo,
    photos_by_capture: Mapping[Path, Sequence[Path]],
    output_path: Path,
    mask_path: Path | None = None,
) -> BatchResult:
    """Solves and writes each capture's normal map. A rejected capture does not stop the others."""
    mask = Mask.read_file(mask_path) if mask_path else None

    faults_by_capture = {}
    intensities_by_capture = {}

    def solve_capture(directory: Path) -> Surface:
        capture = stereo.read_capture(photos_by_capture[directory])
        surface = capture.surface
        if mask:
            is_outside = ~mask.get_matching_array(surface.albedo)
            surface.normals[is_outside] = 0
            surface.albedo[is_outside] = 0
        descriptions = [fault.description for fault in capture.faults]
        if not descriptions and (change := photometry.find_light_order_fault(*surface)):
            descriptions = [f"the photos fit a surface only with the lights {change}"]
        faults_by_capture[directory] = descriptions
        intensities_by_capture[directory] = capture.solved_intensities
        return surface

    loaders = {path: functools.partial(solve_capture, path) for path in photos_by_capture}
    result = _write_surfaces(loaders, output_path, stereo)
    for directory in photos_by_capture:
        for description in faults_by_capture.get(directory, ()):
            _log.warning("%s: %s, so the map is wrong.", directory, description)
        intensities = intensities_by_capture.get(directory)
        if intensities is not None and np.ptp(intensities):
            ratio = intensities.max() / intensities.min()
            _log.info("%s: solved for lamps that differ by %.1f times.", directory, ratio)
    unknown_count = sum(values is None for values in intensities_by_capture.values())
    return result._replace(
        faulty_count=sum(map(bool, faults_by_capture.values())),
        unknown_intensities_count=unknown_count if stereo.needs_intensities else 0,
    )


def convert_normals(map_paths: Sequence[Path], axes: str, output_path: Path) -> BatchResult:
    """Converts another program's normal maps, whose RGB channels are `axes`, to `AXES`."""

    def convert_map(path: Path) -> Surface:
        image = images.read_image(path)
        if photometry.detect_input_kind(image) != "normals":
            raise InputError(path, "the image is not a normal map", "For photos, add --lights")
        normals = photometry.convert_axes(photometry.decode_normals(image), axes)
        return Surface(normals, np.zeros(image.shape[:2], np.float32))

    loaders = {path: functools.partial(convert_map, path) for path in map_paths}
    return _write_surfaces(loaders, output_path, None)
