"""The labels of one file, and access to the images that they refer to."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from diss_jax import geometry, photometry
from diss_jax.labels.crops import split_image
from diss_jax.labels.image_locator import ImageLocator
from diss_jax.labels.records import Label, LabelledImage
from diss_jax.photometry import captures
from diss_jax.photometry.stereo import Stereo
from metrology_core.errors import InputError
from metrology_core.images import read_image

_BORDER_TOLERANCE_PX = 1  # labelling tools can record a click on the border just outside it


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labelled images of one file.

    Attributes:
        path: The label file, or a directory of LabelMe files.
        keypoints: The keypoint names of all classes.
        classes: The class names; `("",)` if the file has none.
        class_keypoint_mask: [class, keypoint], the keypoints that each class has.
        images: The labelled images, including background.
        unlabelled_image_names: The file's other images.
        image_paths: By image name, the files that the reader has identified.
        allows_capture_directories: Whether an image name may be a directory, meaning the first
            photo of that capture.
        stereo: If set, each label is on one photo of a capture, and applies to its normal map.
    """

    path: Path
    keypoints: tuple[str, ...]
    classes: tuple[str, ...]
    class_keypoint_mask: np.ndarray
    images: Sequence[LabelledImage]
    unlabelled_image_names: tuple[str, ...] = ()
    image_paths: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    allows_capture_directories: bool = False
    stereo: Stereo | None = None

    @property
    def object_name(self) -> str:
        return self.classes[0]

    @property
    def has_several_objects(self) -> bool:
        """Whether there are several classes, or several objects in some image."""
        return len(self.classes) > 1 or any(
            len(image.points_px) + len(image.ignored_boxes_px) > 1 for image in self.images
        )

    @functools.cached_property
    def instances(self) -> Sequence[Label]:
        """One label per instance, for a model that locates one object of one class at a time."""
        if len(self.classes) > 1:
            reason = f"the label file has several kinds of object ({', '.join(self.classes)})"
            raise InputError(self.path, reason, "Choose one with --object")
        return [label for image in self.images for label in split_image(self.path, image)]

    def take_images(self, count: int | None) -> Self:
        """Returns the labels up to the `count`-th image that has an instance; all if None."""
        indices = [index for index, image in enumerate(self.images) if len(image.points_px)]
        if count is None or count >= len(indices):
            return self
        return dataclasses.replace(
            self, images=self.images[: indices[count - 1] + 1 if count else 0]
        )

    def reorder_classes(self, classes: Sequence[str]) -> Self:
        """Returns the same labels with class indices into `classes`, which may have more."""
        if len(classes) == len(self.classes) == 1:  # one class may have any name, or none
            return dataclasses.replace(self, classes=tuple(classes))
        if not set(self.classes) <= set(classes):
            actual_names = ", ".join(name or "without a name" for name in self.classes)
            reason = f"the label file has classes {actual_names}, not {', '.join(classes)}"
            raise InputError(self.path, reason, "Use the names of the training labels, or --object")
        indices = np.array([list(classes).index(name) for name in self.classes])
        mask = np.zeros((len(classes), len(self.keypoints)), bool)
        mask[indices] = self.class_keypoint_mask
        images = [
            dataclasses.replace(image, class_indices=indices[image.class_indices])
            for image in self.images
        ]
        return dataclasses.replace(
            self, classes=tuple(classes), class_keypoint_mask=mask, images=images
        )

    def reorder_keypoints(self, keypoints: Sequence[str]) -> Self:
        """Returns the same labels with their points in the order of `keypoints`.

        `keypoints` may have more names only if some class has no instance here.
        """
        has_absent_class = not self.class_keypoint_mask.any(axis=1).all()
        is_subset = has_absent_class and set(self.keypoints) <= set(keypoints)
        if not is_subset and sorted(keypoints) != sorted(self.keypoints):
            actual_names = ", ".join(self.keypoints)
            reason = f"the label file has keypoints {actual_names}, not {', '.join(keypoints)}"
            raise InputError(self.path, reason, "Use the names of the training labels")
        indices = [list(keypoints).index(name) for name in self.keypoints]

        def reorder_columns(values: np.ndarray, fill_value: float) -> np.ndarray:
            shape = (len(values), len(keypoints), *values.shape[2:])
            reordered = np.full(shape, fill_value, values.dtype)
            reordered[:, indices] = values
            return reordered

        images = [
            dataclasses.replace(image, points_px=reorder_columns(image.points_px, np.nan))
            for image in self.images
        ]
        mask = reorder_columns(self.class_keypoint_mask, False)
        return dataclasses.replace(
            self, keypoints=tuple(keypoints), class_keypoint_mask=mask, images=images
        )

    @functools.cached_property
    def _locator(self) -> ImageLocator:
        return ImageLocator(self.path, [image.image_name for image in self.images])

    def find_image_path(self, label: Label | LabelledImage) -> Path:
        """Returns the first existing candidate for `label.image_name`, or raises `InputError`."""
        if label.image_name in self.image_paths:
            return self.image_paths[label.image_name]
        for candidate in self._locator.iterate_candidates(label.image_name):
            with contextlib.suppress(OSError):  # such as a name that is too long
                if candidate.is_file():
                    return candidate
                if self.allows_capture_directories and candidate.is_dir():
                    return captures.photos_in(candidate)[0]
        reason = (
            f"the image {label.image_name} is not in {self._locator.directory} "
            "or a parent directory, or several files match"
        )
        raise InputError(self.path, reason, "Put the image there, or correct the path")

    def check_distinct_images(self) -> None:
        """Rejects two image names for one file, which would give one image another's points."""
        name_by_path: dict[Path, str] = {}
        for image in self.images:
            image_path = self.find_image_path(image).resolve()
            first_name = name_by_path.setdefault(image_path, image.image_name)
            if first_name != image.image_name:
                reason = f"{first_name} and {image.image_name} resolve to the same file"
                raise InputError(self.path, reason, "Put the images back in their directories")

    def drop_missing_background(self) -> Self:
        """Returns the labels without presumed background whose file is missing.

        People copy only the images that they have labelled.
        """

        def is_missing(image: LabelledImage) -> bool:
            candidates = self._locator.iterate_candidates(image.image_name)
            return image.is_presumed_background and not any(map(os.path.exists, candidates))

        names = dict.fromkeys(image.image_name for image in self.images if is_missing(image))
        return dataclasses.replace(
            self,
            images=[image for image in self.images if image.image_name not in names],
            unlabelled_image_names=(*self.unlabelled_image_names, *names),
        )

    def attach_stereo(self, stereo: Stereo | None) -> Self:
        """Returns a copy with `stereo` set if each image is a photo of a different capture.

        Otherwise returns the labels unchanged.
        """
        first_path = self.find_image_path(self.images[0])
        if stereo is None or photometry.detect_input_kind(read_image(first_path)) != "photos":
            return self
        image_paths = set(map(self.find_image_path, self.images))
        is_capture = len(captures.photos_in(first_path.parent)) == len(stereo.lights)
        has_distinct_directories = len({path.parent for path in image_paths}) == len(image_paths)
        if is_capture and has_distinct_directories:
            return dataclasses.replace(self, stereo=stereo)
        return self

    def read_image(self, label: Label | LabelledImage) -> np.ndarray:
        """Returns the whole [height, width, 3] image, after checking that `label` fits it."""
        path = self.find_image_path(label)
        if self.stereo:
            image = self.stereo.read(captures.photos_in(path.parent))[0].image
        else:
            image = read_image(path)
        self._check_label_fits(label, geometry.get_image_size(image))
        return image

    def _check_label_fits(self, label: Label | LabelledImage, image_size: np.ndarray) -> None:
        """Rejects a label that was not drawn on an image of this [2] width and height."""
        image_description = f"{label.image_name}, which is {image_size[0]} x {image_size[1]}"
        if label.image_size is not None and label.image_size != tuple(image_size):
            width, height = label.image_size
            hint = "Use the images that were labelled, at their size"
            if (height, width) == tuple(image_size):
                hint = "The image was labelled without its EXIF rotation: remove that tag"
            reason = f"the label file states {width} x {height} for {image_description}"
            raise InputError(self.path, reason, hint)
        points_px = label.points_px.reshape(-1, 2)
        inside_mask = geometry.is_inside(
            points_px + _BORDER_TOLERANCE_PX, image_size + 2 * _BORDER_TOLERANCE_PX
        )
        for index in np.flatnonzero(~inside_mask & ~np.isnan(points_px[:, 0])):
            name = self.keypoints[index % len(self.keypoints)]
            x, y = points_px[index]
            reason = f"{name} at ({x:g}, {y:g}) lies outside {image_description}"
            raise InputError(self.path, reason, "Correct the point, or mark it as missing")

    def iterate_images(self) -> Iterator[tuple[LabelledImage, np.ndarray]]:
        """Yields each of `images` with its pixels."""
        return ((image, self.read_image(image)) for image in self.images)

    def iterate_with_images(self) -> Iterator[tuple[Label, np.ndarray]]:
        """Yields each label and its whole image, which is read once for all of its instances."""
        image_name = None
        image = np.zeros(0)
        for label in self.instances:
            if label.image_name == image_name:
                self._check_label_fits(label, geometry.get_image_size(image))
            else:
                image = self.read_image(label)
                image_name = label.image_name
            yield label, image
