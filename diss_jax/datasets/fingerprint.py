"""The content hash of the user's files.

This is a stored format: `run.json` holds the hash, so any change here blocks resuming.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from diss_jax.datasets.examples import Example
from diss_jax.geometry import CropConfig
from diss_jax.photometry import InputKind
from metrology_core.io.files import hash_file

_READER_VERSION = 1  # raise it when the same files would give different examples


def format_settings(
    example_counts: dict[str, int],
    keypoints: tuple[str, ...],
    input_kind: InputKind,
    crop_config: CropConfig,
    render_settings: str | None,
) -> str:
    """Returns the text of the settings that the fingerprint covers.

    The labels in the text are fixed literals, independent of any Python name.
    """
    crop = (
        f"Framing(input_px={crop_config.input_px!r}, scale={crop_config.scale!r}, "
        f"search_scale={crop_config.search_scale!r})"
    )
    inputs = f"({keypoints!r}, {input_kind!r}, {crop})"
    return f"({_READER_VERSION}, ({example_counts!r}, {inputs}, {render_settings!r}))"


def compute_fingerprint(settings: str, examples: Iterable[Example], paths: Iterable[Path]) -> str:
    """Returns a hash that depends on file contents but not paths, so the data can be moved."""
    digest = hashlib.sha256(settings.encode())
    for example in examples:
        digest.update(ascii(example.name).encode())
        for array in (example.image, example.size, example.points_px):
            digest.update(array.tobytes())
    for path in paths:
        digest.update(hash_file(path))
    return f"files-{digest.hexdigest()[:24]}"
