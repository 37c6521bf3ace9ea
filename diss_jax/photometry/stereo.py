"""A rig's photometric stereo settings, which a model stores to reproduce its normal maps."""

import base64
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from diss_jax.geometry import Region
from diss_jax.photometry import captures, encode_normals, faults, lambert, solver
from diss_jax.photometry.intensities import estimate_intensities
from diss_jax.photometry.lights import (
    INTENSITY_RANGE,
    LightOrder,
    check_lights,
    read_intensity_table,
    read_light_table,
)
from metrology_core import images
from metrology_core.errors import InputError

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_FLAT_GRID_SIZE = 24  # cells along each side of the flat field
_SATURATION_FRACTION = 0.995  # of the white level; some cameras clip one count below it


class Surface(NamedTuple):
    """The photometric stereo solution for one region."""

    normals: np.ndarray  # [height, width, 3]; zero where every photo is black
    albedo: np.ndarray  # [height, width], as a fraction of the photos' full scale

    @property
    def image(self) -> np.ndarray:
        """The [height, width, 3] uint16 normal map."""
        return images.convert_to_uint16(encode_normals(self.normals))


@dataclasses.dataclass(frozen=True)
class SolvedCapture:
    """The photometric stereo solution for a whole frame, and the result of its checks.

    Attributes:
        surface: The normals and the albedo.
        faults: The reasons for which `surface` is wrong, if there are any.
        solved_intensities: [light] intensities; None if they were given or are undetermined.
        unscaled_photos: Each light's [height, width] linear intensities, of any dtype.
        gains: [light] factors that scale `unscaled_photos` to equal lamps and a range of 1.
    """

    surface: Surface
    faults: tuple[faults.CaptureFault, ...]
    solved_intensities: np.ndarray | None
    unscaled_photos: Sequence[np.ndarray]
    gains: np.ndarray

    @functools.cached_property
    def photos(self) -> np.ndarray:
        """The [light, height, width] float32 linear intensities under equal lamps."""
        return np.multiply(self.unscaled_photos, self.gains[:, None, None], dtype=np.float32)


class _CorrectedPhotos(NamedTuple):
    crops_by_region: list[tuple[np.ndarray, ...]]  # each light's linear intensities
    gains: np.ndarray  # [light] factors for the crops
    grids: np.ndarray  # [light, row, column] samples of the whole frame, times the gains


@dataclasses.dataclass(frozen=True)
class Stereo:
    """Photometric stereo for one rig: its lights, and the corrections applied before solving.

    Attributes:
        lights: [light, 3] unit vectors towards the lights.
        method: One of `solver.METHODS`.
        intensities: [light, 3] RGB intensities, or None if they are not known.
        gamma: The exponent that linearises the photos.
        dark: The dark frame: a photo with no light on, in its stored bit depth.
        flat: The [light, row, column] flat field: each light's brightness across the frame.
        solves_intensities: Whether, without `intensities` and `flat`, each capture's are estimated.
        light_orders: The names in the files of lights and intensities. They are not stored.
    """

    lights: np.ndarray
    method: str = "robust"
    intensities: np.ndarray | None = None
    gamma: float = 1.0
    dark: np.ndarray | None = None
    flat: np.ndarray | None = None
    solves_intensities: bool = True
    light_orders: tuple[LightOrder, ...] = ()

    def __post_init__(self) -> None:
        check_lights("lights", self.lights)
        if self.method not in solver.METHODS:
            hint = f"Give {' or '.join(solver.METHODS)}"
            raise InputError("method", f"{self.method!r} is not a known method", hint)
        if not 0.2 <= self.gamma <= 5:
            reason = f"{self.gamma!s:.20} is outside the range from 0.2 to 5"
            raise InputError("gamma", reason, "Give 1, or 2.2 for a consumer camera")

    @classmethod
    def of_files(
        cls,
        lights_file: Path,
        method: str | None = None,
        intensities: Path | None = None,
        dark: Path | None = None,
        flat: Path | None = None,
        gamma: float | None = None,
        axes: str = "x,y,z",
        defaults: "Stereo | None" = None,
    ) -> Self:
        """Returns the settings that the flags of `normals` with these names specify.

        `method` and `gamma` default to those of `defaults`.
        """
        fallback = defaults or cls
        lights, light_order = read_light_table(lights_file, axes)
        intensity_table = read_intensity_table(intensities, len(lights)) if intensities else None
        stereo = cls(
            lights,
            method or fallback.method,
            intensity_table.values if intensity_table else None,
            fallback.gamma if gamma is None else gamma,
            images.read_photo(dark) if dark else None,
            light_orders=(light_order, *([intensity_table.order] if intensity_table else [])),
        )
        if flat:
            return dataclasses.replace(stereo, flat=stereo._measure_flat_field(flat))
        return stereo

    @functools.cached_property
    def _rgb_intensities(self) -> np.ndarray:
        return np.ones(self.lights.shape) if self.intensities is None else self.intensities

    def _linearise_photo(self, light_index: int, photo: np.ndarray) -> np.ndarray:
        """Returns [height, width] float32 intensities, corrected for the light's colour.

        The solver's gains correct for the light's brightness.
        """
        values = np.multiply(photo, np.float32(1 / np.iinfo(photo.dtype).max), dtype=np.float32)
        if self.gamma != 1:
            values = values ** np.float32(self.gamma)
        light_colour = self._rgb_intensities[light_index]
        weights = _LUMA_WEIGHTS / light_colour * (_LUMA_WEIGHTS @ light_colour)
        return values if values.ndim == 2 else cv2.transform(values, weights[None])

    def _correct_photo(
        self, light_index: int, photo: np.ndarray, region: Region, dark: np.ndarray | None
    ) -> np.ndarray:
        """Returns the region's linear intensities, after dark-frame and flat-field correction."""
        grey = self._linearise_photo(light_index, region.crop(photo))
        if dark is not None:
            # Depths cannot be converted: a 16-bit file does not say whether it holds 12 bits or 16.
            dark_format = captures.describe_photo_format(dark)
            photo_format = captures.describe_photo_format(photo)
            if dark_format != photo_format:
                reason = f"the size or bit depth is {dark_format}, not the photos' {photo_format}"
                hint = "Take and save the dark frame with the photos' settings"
                raise InputError("the dark frame", reason, hint)
            dark = region.crop(dark)
            dark = images.convert_to_grey(dark) if photo.ndim == 2 else images.convert_to_rgb(dark)
            grey = np.maximum(grey - self._linearise_photo(light_index, dark), 0)
        if self.flat is not None:
            cell_px = np.divide(photo.shape[1::-1], _FLAT_GRID_SIZE)
            region_from_grid = np.column_stack(
                [np.diag(cell_px), (cell_px - 1) / 2 - region.origin]
            )
            grey /= cv2.warpAffine(
                self.flat[light_index].astype(np.float32),
                region_from_grid,
                (region.width, region.height),
                borderMode=cv2.BORDER_REPLICATE,
            )
        return grey

    def _measure_flat_field(self, directory: Path) -> np.ndarray:
        """Returns the [light, row, column] flat field from a capture of a matte card.

        Without `intensities`, the card must face the camera, and the field includes them.
        """
        exposure_error = InputError(
            directory,
            "parts of the flat-field photos are overexposed or hardly lit",
            "Fill the frame with a plain matte card, at half exposure",
        )
        photos = captures.read_photos(captures.photos_in(directory), len(self.lights))
        grid_shape = (_FLAT_GRID_SIZE, _FLAT_GRID_SIZE)
        grids = []
        for light_index, photo in enumerate(photos):
            is_saturated = photo >= _SATURATION_FRACTION * images.get_white_level(photo)
            if is_saturated.mean() > 1 / _FLAT_GRID_SIZE**2:
                raise exposure_error
            grey = self._correct_photo(light_index, photo, Region.from_image(photo), self.dark)
            grids.append(cv2.resize(grey, grid_shape, interpolation=cv2.INTER_AREA))
        flat = np.array(grids, float)
        if not flat.min() > 0.02 * flat.max() or self.lights[:, 2].min() < 0.05:
            raise exposure_error
        centre = slice(_FLAT_GRID_SIZE // 2 - 1, _FLAT_GRID_SIZE // 2 + 1)
        reference_levels = flat[:, centre, centre].mean(axis=(1, 2))
        if self.intensities is None:
            reference_levels = self.lights[:, 2] * (reference_levels / self.lights[:, 2]).mean()
        return (flat / reference_levels[:, None, None]).round(4)

    def _correct_grid(self, light_index: int, photo: np.ndarray) -> np.ndarray:
        """Returns `_correct_photo` for the pixels of `lambert.subsample_photo`."""
        grid = lambert.subsample_photo(photo)
        dark = None if self.dark is None else lambert.subsample_photo(self.dark)
        return self._correct_photo(light_index, grid, Region.from_image(grid), dark)

    def _correct_photos(
        self, photos: Iterable[np.ndarray], regions: Sequence[Region]
    ) -> _CorrectedPhotos:
        light_count = len(self.lights)
        lamp_gains = 1 / (self._rgb_intensities @ _LUMA_WEIGHTS)
        gains = lamp_gains.copy()
        is_uncorrected = self.gamma == 1 and self.dark is None and self.flat is None
        shapes = set()
        crops_by_light = []
        grids = []
        photos = iter(photos)
        for light_index, photo in enumerate(itertools.islice(photos, light_count)):
            regions = regions or [Region.from_image(photo)]
            shapes.add(photo.shape[:2])
            if is_uncorrected and photo.ndim == 2:  # fast path: the solver accepts integers
                gains[light_index] /= np.iinfo(photo.dtype).max
                views = (region.crop(photo) for region in regions)
                crops = [view if view.size == photo.size else view.copy() for view in views]
            else:
                crops = [
                    self._correct_photo(light_index, photo, region, self.dark) for region in regions
                ]
            crops_by_light.append(crops)
            grids.append(self._correct_grid(light_index, photo) * float(lamp_gains[light_index]))
        if len(crops_by_light) < light_count or len(shapes) > 1 or next(photos, None) is not None:
            reason = f"the photos differ in size, or do not match the {light_count} lights"
            raise InputError("photos", reason, f"Give {light_count}, all of one size")
        return _CorrectedPhotos(list(zip(*crops_by_light, strict=True)), gains, np.array(grids))

    @property
    def needs_intensities(self) -> bool:
        """Whether the lamps' intensities are estimated from each capture."""
        return self.solves_intensities and self.intensities is None and self.flat is None

    def surfaces(
        self, photos: Iterable[np.ndarray], regions: Sequence[Region] = ()
    ) -> list[Surface]:
        """Returns the solution for each region, or for the whole frame if there are none.

        Args:
            photos: One per light: grey or RGB, uint8 or uint16. Only the regions stay in memory.
            regions: Regions that lie within the frame.
        """
        crops_by_region, gains, grids = self._correct_photos(photos, regions)
        if self.needs_intensities:
            samples = lambert.select_samples(grids, self.lights)
            if (intensities := estimate_intensities(samples, self.lights)) is not None:
                gains /= intensities
        return [
            Surface(*solver.solve_normals(crops, self.lights, self.method, gains))
            for crops in crops_by_region
        ]

    def solve_capture(
        self, photos: Iterable[np.ndarray], names: Sequence[str] = ()
    ) -> SolvedCapture:
        """Returns the whole frame's solution and its faults, which refer to photos by `names`."""
        (frames,), gains, grids = self._correct_photos(photos, ())
        samples = lambert.select_samples(grids, self.lights)
        intensities = estimate_intensities(samples, self.lights) if self.needs_intensities else None
        if intensities is not None:
            gains /= intensities
        names = names or [f"photo {index + 1}" for index in range(len(frames))]
        return SolvedCapture(
            Surface(*solver.solve_normals(frames, self.lights, self.method, gains)),
            faults.find_faults(frames, grids, samples, self.lights, names),
            intensities,
            frames,
            gains,
        )

    def _read_photos(self, files: Sequence[Path]) -> Iterator[np.ndarray]:
        if len(files) == len(self.lights):  # otherwise `read_photos` has the better message
            for order in self.light_orders:
                order.check_photos(files)
        return captures.read_photos(files, len(self.lights))

    def read(self, files: Sequence[Path], regions: Sequence[Region] = ()) -> list[Surface]:
        """Returns `surfaces` for the photo files of one capture."""
        return self.surfaces(self._read_photos(files), regions)

    def read_capture(self, files: Sequence[Path]) -> SolvedCapture:
        """Returns `solve_capture` for the photo files of one capture."""
        return self.solve_capture(self._read_photos(files), [path.name for path in files])

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form. The keys are a file format, independent of the field names."""
        dark_png = None if self.dark is None else images.encode_image(self.dark, ".png")
        return {
            "lights": self.lights.tolist(),
            "method": self.method,
            "intensities": None if self.intensities is None else self.intensities.tolist(),
            "gamma": self.gamma,
            "dark": None if dark_png is None else base64.b64encode(dark_png).decode(),
            "flat": None if self.flat is None else self.flat.tolist(),
            **({"solves_intensities": True} if self.needs_intensities else {}),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Inverts `to_json`. Raises ValueError, TypeError or LookupError if `stored` is invalid."""
        light_count = len(stored["lights"])

        def parse_array(key: str, shape: tuple[int, ...], bounds: Sequence[float]) -> np.ndarray:
            values = np.array(stored[key]).reshape(light_count, *shape)
            minimum, maximum = bounds
            if not ((values >= minimum) & (values <= maximum)).all():
                raise ValueError(f"{key} is outside the range from {minimum:g} to {maximum:g}")
            return values.astype(float)

        grid_shape = (_FLAT_GRID_SIZE, _FLAT_GRID_SIZE)
        return cls(
            lights=parse_array("lights", (3,), (-1.001, 1.001)),
            method=stored["method"],
            intensities=(
                parse_array("intensities", (3,), INTENSITY_RANGE) if stored["intensities"] else None
            ),
            gamma=stored["gamma"],
            dark=images.decode_image(base64.b64decode(stored["dark"])) if stored["dark"] else None,
            flat=parse_array("flat", grid_shape, INTENSITY_RANGE) if stored["flat"] else None,
            # A model from before this key was trained on maps that assumed equal lamps.
            solves_intensities=bool(stored.get("solves_intensities")),
        )
