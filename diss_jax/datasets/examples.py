"""Examples, the data sources that generate them, and the arrays that store them.

The splits are `labelled` (the paper's D_t), `aligned` (D_r), `unlabelled` (D_s), `test` (D_v)
and `test_photos`, which only scores the pretext task. All but `labelled` are optional.
The precise method adds `context` and `context_photos` (tiles of large frames at the detection
scale), and `rendered` and `rendered_photos` (renders of a mesh). `negative` and
`negative_photos` show anything but the object.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from diss_jax import geometry
from diss_jax.inference.batching import Network
from diss_jax.inference.model import Model
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.models import Params
from diss_jax.photometry import InputKind
from diss_jax.photometry.stereo import Stereo
from metrology_core.console import create_progress_bar
from metrology_core.io.row_arrays import Rows, stack_rows, take_rows

FAR_AWAY_PX = -1000.0  # a point here, in input pixels, trains the whole input as background


class Frame(NamedTuple):
    """One image at its original size, as read or rendered."""

    name: str
    capture_id: str  # shared by a normal map and the photos that it was computed from
    image: np.ndarray  # [height, width, 3] uint8 or uint16
    points_px: np.ndarray  # [keypoint, 2]; NaN where unknown

    def crop(self, region: geometry.Region | None) -> "Frame":
        """Returns the intersection with `region`, with points relative to its origin."""
        if region is None:
            return self
        region = region.clip(geometry.get_image_size(self.image))
        points_px = self.points_px - region.origin
        return self._replace(image=region.crop(self.image), points_px=points_px)


@dataclasses.dataclass(frozen=True)
class Example:
    """One network input, with its labels in the original image."""

    name: str
    capture_id: str
    image: np.ndarray  # [input_px, input_px, 3] uint16
    size: np.ndarray  # [2]: width and height of the original image
    points_px: np.ndarray  # [keypoint, 2] in original pixels; NaN where unknown
    scale: np.ndarray  # [2] of the affine map from original pixels to input pixels
    shift: np.ndarray  # [2] of the same map

    @classmethod
    def from_crop(cls, frame: Frame, image: np.ndarray, input_from_image: geometry.Affine) -> Self:
        """Returns the example for an `image` that has already been cropped from `frame`."""
        return cls(
            name=frame.name,
            capture_id=frame.capture_id,
            image=image,
            size=geometry.get_image_size(frame.image),
            points_px=frame.points_px.astype(np.float64),
            scale=input_from_image.scale,
            shift=input_from_image.shift,
        )

    @classmethod
    def from_frame(cls, frame: Frame, crop_config: geometry.CropConfig) -> Self:
        """Returns the example whose image contains the keypoints of `frame`."""
        centre_px = geometry.compute_box_centre(frame.points_px)
        image, input_from_image = crop_config(frame.image, centre_px)
        return cls.from_crop(frame, image, input_from_image)


type FrameStream = Callable[[], Iterable[Frame]]
type ExampleGenerator = Callable[[], Iterable[Example]]


@dataclasses.dataclass(frozen=True)
class Split:
    """The fields of `Example`, stacked along a leading example axis."""

    names: np.ndarray
    capture_ids: np.ndarray
    images: Rows
    sizes: np.ndarray
    points_px: np.ndarray
    scales: np.ndarray
    shifts: np.ndarray

    @classmethod
    def from_examples(cls, examples: Iterable[Example]) -> Self:
        """Returns the stacked examples. Images that exceed the memory limit are disk-backed."""
        annotations: list[Example] = []
        no_image = np.empty(0)

        def generate_images() -> Iterator[np.ndarray]:
            for example in examples:
                annotations.append(dataclasses.replace(example, image=no_image))
                yield example.image

        images = stack_rows(generate_images())
        return cls(
            names=np.array([example.name for example in annotations]),
            capture_ids=np.array([example.capture_id for example in annotations]),
            images=images,
            sizes=np.array([example.size for example in annotations]),
            points_px=np.array([example.points_px for example in annotations]),
            scales=np.array([example.scale for example in annotations]),
            shifts=np.array([example.shift for example in annotations]),
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: slice | np.ndarray) -> "Split":
        columns = {name: column[indices] for name, column in vars(self).items() if name != "images"}
        return Split(images=take_rows(self.images, indices), **columns)

    def iterate_examples(self) -> Iterator[Example]:
        """Yields the examples that `from_examples` stacked, reading one image at a time."""
        for index in range(len(self)):
            yield Example(
                name=str(self.names[index]),
                capture_id=str(self.capture_ids[index]),
                image=self.images[index],
                size=self.sizes[index],
                points_px=self.points_px[index],
                scale=self.scales[index],
                shift=self.shifts[index],
            )

    def find_capture_indices(self, labelled: "Split") -> np.ndarray:
        """Returns the [example] index in `labelled` of the example with the same capture."""
        index_by_capture = {capture: index for index, capture in enumerate(labelled.capture_ids)}
        return np.array([index_by_capture[capture] for capture in self.capture_ids])

    @property
    def input_from_image(self) -> geometry.Affine:
        """The [example] affine maps from original pixels to input pixels."""
        return geometry.Affine(self.scales, self.shifts)

    @property
    def input_points_px(self) -> np.ndarray:
        """The [example, keypoint, 2] float32 labels in input pixels."""
        return self.input_from_image(self.points_px).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class DatasetMetadata:
    """The properties of a dataset other than its examples."""

    title: str
    fingerprint: str  # changes whenever any example changes
    keypoints: tuple[str, ...]
    input_kind: InputKind
    crop_config: geometry.CropConfig
    from_mesh: bool = False  # whether the `labelled` split consists of renders
    checks_input: bool = True  # False if the user specified `input_kind`
    object_name: str = "stud"
    stereo: Stereo | None = None
    is_centred: bool = False  # whether the examples are crops as a detector would centre them
    is_size_normalised: bool = False  # whether those crops are also scaled to one object size
    training_signatures: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))

    def build_model(
        self,
        network: Network,
        params: Params,
        uncertainty_by_kind: Mapping[InputKind, UncertaintyCalibration],
    ) -> Model:
        """Returns the model of a network that was trained on this dataset."""
        return Model(
            network=network,
            params=params,
            keypoints=self.keypoints,
            crop_config=self.crop_config,
            input_kind=self.input_kind,
            uncertainty_by_kind=uncertainty_by_kind,
            checks_input=self.checks_input,
            object_name=self.object_name,
            stereo=self.stereo,
            training_signatures=self.training_signatures,
        )


@dataclasses.dataclass(frozen=True)
class DataSource:
    """A dataset whose examples are rendered or read on demand."""

    metadata: DatasetMetadata
    generators: Mapping[str, ExampleGenerator]
    counts: Mapping[str, int]  # expected examples per split, for the progress bar
    # Splits that cannot be cropped until a model has detected their object.
    streams: Mapping[str, FrameStream] = dataclasses.field(default_factory=dict)

    def generate_examples(self, split: str) -> Iterator[Example]:
        """Yields the examples of `split`, showing a progress bar."""
        description = f"Preparing {split} images"
        with create_progress_bar(description, self.counts[split], "image") as progress:
            for example in self.generators[split]():
                yield example
                progress.update()


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A dataset as arrays. Large arrays are disk-backed."""

    metadata: DatasetMetadata
    splits: Mapping[str, Split]
    streams: Mapping[str, FrameStream] = dataclasses.field(default_factory=dict)

    def select_labels(self, indices: slice) -> Self:
        """Returns a dataset with only these labelled examples and their aligned photos."""
        labelled = self.splits["labelled"][indices]
        splits = {**self.splits, "labelled": labelled}
        if "aligned" in splits:
            aligned = splits["aligned"]
            splits["aligned"] = aligned[np.isin(aligned.capture_ids, labelled.capture_ids)]
        return dataclasses.replace(self, splits=splits)
