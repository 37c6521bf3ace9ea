"""The built-in data: rendered stud photos, and their normal maps from photometric stereo."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from diss_jax import photometry
from diss_jax.configs import DataSection, StudsSection
from diss_jax.datasets.examples import DatasetMetadata, DataSource, Example, Frame
from diss_jax.datasets.requirements import DataRequirements
from diss_jax.geometry import CropConfig
from diss_jax.photometry.solver import solve_normals
from diss_jax.photometry.stereo import Stereo
from diss_jax.simulation import meshes, render
from diss_jax.simulation.scenes import Camera
from metrology_core.images import convert_to_uint16
from metrology_core.runtime import threads

RENDERER_VERSION = 1  # raise it with any change to the rendered images, to invalidate caches
ALL_LIGHTS = range(len(render.LIGHTS))
_MAX_SHARED_CAPTURES = 64  # kept in memory from `labelled` to `aligned`; 0.7 MB each at 128 px


def _render_capture(
    stud: meshes.Stud,
    seed: int,
    camera: Camera,
    capture_id: str,
    light_indices: Sequence[int] | None,
) -> render.Capture:
    rng = np.random.default_rng([seed, *capture_id.encode()])
    return render.render_capture(rng, stud, camera, light_indices or ALL_LIGHTS)


def _convert_to_frames(
    capture: render.Capture, capture_id: str, light_indices: Sequence[int] | None
) -> list[Frame]:
    if light_indices is None:
        photos = capture.photos.astype(np.float32)
        normals = solve_normals(photos, render.LIGHTS, "least_squares")[0]
        images = {capture_id: photometry.encode_normals(normals)}
    else:
        photos = np.stack([capture.photos] * 3, axis=-1)
        names = [f"{capture_id}/{index}" for index in light_indices]
        images = dict(zip(names, photos, strict=True))
    return [
        Frame(name, capture_id, convert_to_uint16(image), capture.points_px)
        for name, image in images.items()
    ]


def render_stud_frames(
    stud: meshes.Stud,
    seed: int,
    camera: Camera,
    capture_id: str,
    light_indices: Sequence[int] | None,
) -> list[Frame]:
    """Returns one photo per light or, if `light_indices` is None, the capture's normal map.

    `capture_id` seeds the scene, so a smaller dataset is a prefix of a larger one.
    """
    capture = _render_capture(stud, seed, camera, capture_id, light_indices)
    return _convert_to_frames(capture, capture_id, light_indices)


def generate_in_threads(
    render_examples: Callable[[int], list[Example]], capture_count: int
) -> Iterator[Example]:
    """Yields the examples of each capture index, in order."""
    # Ray casting and NumPy release the global interpreter lock.
    captures = threads.map_in_threads(render_examples, range(capture_count))
    return itertools.chain.from_iterable(captures)


def _render_stud_examples(
    stud_type: str,
    seed: int,
    camera: Camera,
    shared_captures: dict[str, render.Capture],
    split: str,
    index: int,
) -> list[Example]:
    """Returns the examples that capture `index` contributes to `split`.

    `aligned` has the captures of `labelled`, and takes them from `shared_captures` if it can.
    """
    capture_split = "labelled" if split == "aligned" else split
    capture_id = f"{stud_type}/{capture_split}/{index:04}"
    is_unlabelled = split in ("unlabelled", "test_photos")
    light_indices: Sequence[int] | None = None
    if is_unlabelled:
        light_indices = [index % len(ALL_LIGHTS)]
    elif split == "aligned":
        light_indices = ALL_LIGHTS
    stud = meshes.build_stud(stud_type)
    capture = shared_captures.pop(capture_id, None)
    capture = capture or _render_capture(stud, seed, camera, capture_id, light_indices)
    if split == "labelled" and index < _MAX_SHARED_CAPTURES:
        shared_captures[capture_id] = capture
    frames = _convert_to_frames(capture, capture_id, light_indices)
    if is_unlabelled:
        unknown_points_px = np.full_like(frames[0].points_px, np.nan)
        frames = [frame._replace(points_px=unknown_points_px) for frame in frames]
    return [Example.from_frame(frame, CropConfig(camera.size_px, scale=1.0)) for frame in frames]


def _format_fingerprint(stud_type: str, studs: StudsSection, camera: Camera) -> str:
    scene = f"{stud_type}-{studs.seed}-{camera.size_px}-{camera.mm_per_px}"
    counts = f"{studs.labelled_count}-{studs.unlabelled}-{studs.test}"
    return f"studs-{RENDERER_VERSION}-{scene}-{counts}"


def build_rendered_source(
    stud_type: str, studs: StudsSection, data_config: DataSection, requirements: DataRequirements
) -> DataSource:
    """Returns the source of one stud type's splits. Nothing is rendered yet."""
    camera = Camera(data_config.input_px, studs.mm_per_px)
    capture_counts = {
        "labelled": studs.labelled_count,
        "aligned": studs.labelled_count,
        "unlabelled": studs.unlabelled,
        "test": studs.test,
        "test_photos": studs.test,
    }
    render_examples = functools.partial(_render_stud_examples, stud_type, studs.seed, camera, {})
    generators = {
        split: functools.partial(
            generate_in_threads, functools.partial(render_examples, split), count
        )
        for split, count in capture_counts.items()
    }
    # Renders already have the input size, so the only choice is the mode: letterbox or crop.
    crop_scale = 0.0 if requirements.crop_scale is None else 1.0
    metadata = DatasetMetadata(
        title=f"rendered studs of type {stud_type}",
        fingerprint=_format_fingerprint(stud_type, studs, camera),
        keypoints=meshes.KEYPOINT_NAMES,
        input_kind="normals",
        crop_config=CropConfig(camera.size_px, crop_scale),
        stereo=Stereo(render.LIGHTS, "least_squares"),
    )
    example_counts = capture_counts | {"aligned": studs.labelled_count * len(ALL_LIGHTS)}
    return DataSource(metadata, generators, example_counts)
