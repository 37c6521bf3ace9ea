"""`normals.json`: the manifest that lists normal maps and the settings that produced them."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from diss_jax.photometry import AXES
from diss_jax.photometry.stereo import Stereo
from metrology_core.errors import InputError, check_version
from metrology_core.io.directories import normalise_name
from metrology_core.io.files import read_json, write_json

FILE_NAME = "normals.json"
FORMAT_VERSION = 1


class Manifest(NamedTuple):
    """The maps' file names, and the `Stereo.to_json` that produced them, if that is known."""

    map_names: set[str]
    stereo_json: dict[str, Any] | None
    digests: dict[str, list[str]]  # the SHA-256 digests that an unedited map may have, by name

    @classmethod
    def read_file(cls, path: Path) -> Self:
        content = read_json(path)
        if not ("stereo" in content and isinstance(content.get("maps"), list)):
            reason = "the file is not a manifest of normal maps, with the keys maps and stereo"
            raise InputError(path, reason, "Move it, or use another directory")
        check_version(path, content.get("format_version"), FORMAT_VERSION, "diss_jax")
        digests = content.get("sha256")  # absent from the manifests of release 0.1.0
        if not (isinstance(digests, dict) and all(type(item) is list for item in digests.values())):
            digests = {}
        return cls(set(map(str, content["maps"])), content["stereo"], digests)

    def write_file(self, path: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "axes": AXES,
            "colours": "RGB = (n + 1) / 2",
            "maps": sorted(self.map_names),
            "stereo": self.stereo_json,
            "sha256": self.digests,
        }
        write_json(path, content)


def get_manifest_path(path: Path) -> Path:
    """Returns the manifest's path for a single normal map, or for a directory of maps."""
    return path / FILE_NAME if path.is_dir() else path.with_name(f"{path.name}.{FILE_NAME}")


def load_recorded_stereo(map_path: Path) -> Stereo | None:
    """Returns the settings with which `normals` produced the map, or None if none are recorded."""
    for path in filter(Path.is_file, map(get_manifest_path, (map_path, map_path.parent))):
        map_names, stereo_json, _ = Manifest.read_file(path)
        if normalise_name(map_path.name) in map(normalise_name, map_names):
            try:
                return Stereo.from_json(stereo_json) if stereo_json else None
            except (LookupError, TypeError, ValueError) as error:
                hint = "Run normals again, or remove the file"
                raise InputError(path, "the entry stereo is damaged", hint) from error
    return None
