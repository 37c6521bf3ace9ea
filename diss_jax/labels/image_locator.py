"""Resolves the image names in a label file that has been exported or moved."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from metrology_core.io.directories import (
    is_image,
    list_files_recursively,
    normalise_name,
    resolve_unicode_path,
)

_LABEL_STUDIO_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def _join_path(root: Path, relative_path: PureWindowsPath) -> Path:
    return resolve_unicode_path(root / relative_path.as_posix())


class ImageLocator:
    """Generates candidate image paths for one label file, or one directory of LabelMe files."""

    def __init__(self, label_path: Path, image_names: Sequence[str]) -> None:
        self.directory = (label_path if label_path.is_dir() else label_path.parent).resolve()
        # A COCO export keeps its images in `images/` or in `images/SUBSET/`.
        self._subset = label_path.stem.removeprefix("person_keypoints_")
        self._names_by_parent: dict[PureWindowsPath, list[PureWindowsPath]] = {}
        for image_path in map(PureWindowsPath, image_names):
            self._names_by_parent.setdefault(image_path.parent, []).append(image_path)
        self._root_by_parent: dict[PureWindowsPath, Path | None] = {}

    @functools.cached_property
    def _images_by_trailing_parts(self) -> dict[tuple[str, ...], dict[str, Path]]:
        """The images below `directory` and its sibling `images/`: trailing parts -> real path."""
        index: dict[tuple[str, ...], dict[str, Path]] = {}
        for root in filter(Path.is_dir, (self.directory, self.directory.parent / "images")):
            for path in filter(is_image, list_files_recursively(root)):
                parent_parts = list(map(normalise_name, path.parent.parts))
                real_path = os.path.realpath(path)
                # CVAT names video frames without a suffix.
                for name in map(normalise_name, (path.name, path.stem)):
                    for start in range(len(parent_parts) + 1):
                        index.setdefault((*parent_parts[start:], name), {})[real_path] = path
        return index

    def _iterate_unique_matches(self, image_path: PureWindowsPath) -> Iterator[Path]:
        """Yields each file that is the only one whose path ends in `image_path`.

        An absolute path comes from another machine, so any of its trailing parts may match.
        """
        parts = [normalise_name(part) for part in image_path.parts if part != ".."]
        *parent_parts, file_name = parts or [""]
        for name in (file_name, _LABEL_STUDIO_UPLOAD_PREFIX.sub("", file_name)):
            for start in range(len(parent_parts) + 1 if image_path.anchor else 1):
                matches = self._images_by_trailing_parts.get((*parent_parts[start:], name), {})
                if len(matches) == 1:
                    yield from matches.values()

    def _find_root(self, parent: PureWindowsPath) -> Path | None:
        """Returns the directory from which most image names in `parent` resolve, if any do."""
        if parent not in self._root_by_parent:
            roots = [self.directory]
            for directory in (self.directory, self.directory.parent):
                roots += [directory / "images" / self._subset, directory / "images"]
            roots += [self.directory / self._subset, self.directory.parent / self._subset]
            # A path may be relative to a project's root, but a bare name far above is another file.
            roots += self.directory.parents if parent.parts else [self.directory.parent]
            image_paths = self._names_by_parent.get(parent, [])
            counts = {
                root: sum(_join_path(root, path).exists() for path in image_paths)
                for root in roots
                if _join_path(root, parent).is_dir()
            }
            root = max(counts, key=counts.__getitem__, default=None)
            self._root_by_parent[parent] = root if root and counts[root] else None
        return self._root_by_parent[parent]

    def iterate_candidates(self, image_name: str) -> Iterator[Path]:
        """Yields paths to try.

        Images that the label file puts in one directory must be in one directory, or a missing
        image would be replaced by a namesake from another set.
        """
        image_path = PureWindowsPath(image_name)
        matches = self._iterate_unique_matches(image_path)
        if root := self._find_root(image_path.parent):
            yield (expected_path := _join_path(root, image_path))
            directory = expected_path.parent.resolve()
            matches = (path for path in matches if path.parent.resolve() == directory)
        yield from matches
