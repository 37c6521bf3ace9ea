"""Reads and validates the user's STL mesh."""

import io
from pathlib import Path

import numpy as np
import trimesh

from metrology_core.errors import InputError
from metrology_core.io.files import read_bytes, read_text

MAX_FACES = 200_000
MAX_BYTES = 100_000_000
_MAX_COORDINATE_MM = 1e9
_BINARY_HEADER_BYTES = 84  # the last 4 bytes are the face count
_BINARY_FACE_BYTES = 50


def read_stl(path: Path) -> trimesh.Trimesh:
    """Returns the mesh of a binary or ASCII STL file.

    An ASCII file may have decimal commas, which some programs write in some locales.
    """
    damaged_error = InputError(
        path, "the file is damaged or not an STL file", "Export the mesh again as STL"
    )
    content = read_bytes(path, MAX_BYTES)
    face_count = int.from_bytes(content[_BINARY_HEADER_BYTES - 4 : _BINARY_HEADER_BYTES], "little")
    is_binary = len(content) == _BINARY_HEADER_BYTES + _BINARY_FACE_BYTES * face_count
    if not is_binary:
        text = read_text(path, MAX_BYTES).lower().replace(",", ".").replace("\r", "\n")
        # trimesh would silently drop a truncated last solid.
        if "facet normal" in text.rpartition("endsolid")[2]:
            raise damaged_error
        content = text.encode(errors="replace")
        face_count = text.count("vertex") // 3
    if face_count > MAX_FACES:
        reason = f"the mesh has {face_count:,} faces, and the limit is {MAX_FACES:,}"
        raise InputError(path, reason, "Export the mesh with a coarser tolerance")
    try:
        with np.errstate(all="ignore"):
            mesh = trimesh.load_mesh(io.BytesIO(content), "stl", process=False)
    except (ValueError, IndexError) as error:
        raise damaged_error from error
    if not (len(mesh.faces) and (np.abs(mesh.vertices) < _MAX_COORDINATE_MM).all()):
        raise damaged_error
    return mesh.process()
