"""How often each fault is named after it is injected into sound captures of stud panels.

python -m benchmarks.station.capture_faults PANELS_DIRECTORY
"""

import argparse
import collections
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from diss_jax.photometry import captures
from diss_jax.photometry.stereo import Stereo
from metrology_core.console import format_markdown_table


def shift_photos(
    photos: np.ndarray, indices: Sequence[int], shift_px: complex, mask: np.ndarray | bool = True
) -> np.ndarray:
    """Returns [light, height, width] `photos`, with those at `indices` shifted within `mask`."""
    matrix = np.array([[1, 0, shift_px.real], [0, 1, shift_px.imag]])
    result = photos.copy()
    for index in indices:
        photo = photos[index]
        shifted = cv2.warpAffine(photo, matrix, photo.shape[::-1], borderMode=cv2.BORDER_REFLECT)
        result[index] = np.where(mask, shifted, photo)
    return result


def draw_stud_mask(shape: Sequence[int], points_px: np.ndarray) -> np.ndarray:
    """Returns the [height, width] pixels around a stud's [2, 2] base and tip, with a margin."""
    base, tip = points_px.round().astype(int).tolist()
    return cv2.line(np.zeros(shape, np.uint8), base, tip, 1, thickness=48) > 0


def _inject_faults(
    rng: np.random.Generator, photos: np.ndarray, points_px: np.ndarray
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yields each case's title, the expected kind of fault, and its photos."""
    yield "Sound", "", photos
    first, second = rng.choice(len(photos), 2, replace=False)
    dead = photos.copy()
    dead[first] = rng.integers(0, 3, dead[first].shape)
    yield "A dead lamp", "dead_lamp", dead
    swapped = photos.copy()
    swapped[[first, second]] = photos[[second, first]]
    yield "Two lamps swapped", "swapped_lamps", swapped
    later_indices = range(rng.integers(1, len(photos)), len(photos))
    direction = complex(np.exp(2j * np.pi * rng.random()))
    yield "The part moves by 2 px", "motion", shift_photos(photos, later_indices, 2 * direction)
    yield "One photo is off by 3 px", "motion", shift_photos(photos, [int(first)], 3 * direction)
    mask = draw_stud_mask(photos.shape[1:], points_px)
    moved = shift_photos(photos, later_indices, 6 * direction, mask)
    yield "One stud moves by 6 px", "motion", moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    with (directory / "truth.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["defect"] != "missing"]
    rng = np.random.default_rng(0)
    outcomes = collections.defaultdict(list)
    for capture_directory in sorted(directory.glob("parts/*/*")):
        part, camera = capture_directory.parts[-2:]
        stereo = Stereo.of_files(directory / f"lights_{camera}.txt", "least_squares")
        photos = np.array(list(captures.read_photos(captures.photos_in(capture_directory))))
        studs = [row for row in rows if row["part"] == part]
        stud = studs[rng.integers(len(studs))]
        points = [[stud[f"{end}_{axis}_{camera}"] for axis in "xy"] for end in ("base", "tip")]
        for title, expected_kind, faulty in _inject_faults(rng, photos, np.array(points, float)):
            kinds = {fault.kind for fault in stereo.solve_capture(faulty).faults}
            outcomes[title].append("".join(kinds) == expected_kind)
    cells = ([title, f"{sum(values)} of {len(values)}"] for title, values in outcomes.items())
    print(format_markdown_table([["Capture", "Judged correctly"], *cells]))


if __name__ == "__main__":
    main()
