"""Gauges random parts, with and without a random defect, against plans from their exact outline.

python -m benchmarks.planar.defect_sweep [--parts=1000] [--seed=0] [--taught] [--faint]

A defect moves the outline by two to four times the tolerance. A good part is offset by up to a
fifth of it, which moves a sharp tip by up to three fifths.
Each shape, pose, blur, noise and thickness is drawn from the seed. The faint defects have no
contour: they have 20% to 45% of the contrast, or are cracks 0.5 to 1.5 px wide.
"""

import argparse
import collections
import dataclasses
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import contourpy
import cv2
import numpy as np

from metrology_core.console import format_markdown_table
from metrology_core.images import write_image
from metrology_core.measurement import verdicts
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.patterns import Board
from planar_jax.boards.scale import Scale
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.heights import Heights
from planar_jax.gauging.optics import Body, MeasurementImage, Station
from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.geometry.complex_points import convert_to_complex, dot
from planar_jax.geometry.shapes import Pose
from planar_jax.simulation import rig
from planar_jax.simulation.silhouettes import (
    Part,
    SignedDistance,
    add_solids,
    make_box,
    make_disc,
    make_polygon,
    render_parts,
    subtract_holes,
)

TOLERANCE_MM = 0.15
DEFECTS = (
    "burr",
    "nick",
    "crack",
    "extra hole",
    "hole missing",
    "hole moved",
    "hole resized",
    "outline resized",
    "edge cut",
)
FAINT_DEFECTS = ("translucent burr", "translucent nick", "translucent extra hole", "hairline crack")
_RADIUS_MM = 11.0
_GRID_STEP_MM = 0.04
_PARTS_PER_SHAPE = 10
# 0.1 mm a pixel over 48 mm. The tilt gives the parallax of a part 30 mm from the nadir.
_CAMERA = rig.Camera(
    3, 5, irregular_px=0.1, irregular_frequency=0.7, size=(480, 400), focal_widths=7
)


class Design(NamedTuple):
    solid: SignedDistance
    holes: list[SignedDistance]
    hole_centres: list[complex]

    @property
    def signed_distance(self) -> SignedDistance:
        return subtract_holes(self.solid, *self.holes)


def _sample_direction(rng: np.random.Generator) -> complex:
    return complex(np.exp(2j * np.pi * rng.random()))


def _make_slot(length: float, width: float, centre: complex, direction: complex) -> SignedDistance:
    def compute_distance(points: np.ndarray) -> np.ndarray:
        local = (points - centre) / direction
        return np.abs(local - local.real.clip(-length / 2, length / 2)) - width / 2

    return compute_distance


def _sample_solid(rng: np.random.Generator) -> SignedDistance:
    """Returns a disc, a polygon, a plate with a tab and a notch, or a lobed cam."""
    match rng.integers(4):
        case 0:
            return make_disc(rng.uniform(16, 21))
        case 1:
            count = rng.integers(3, 9)
            angles = 2 * np.pi * (np.arange(count) + rng.uniform(-0.2, 0.2, count)) / count
            return make_polygon((10.5 * np.exp(1j * angles)).tolist())
        case 2:
            width, height = rng.uniform((13, 10), (16, 12)).tolist()
            tab = make_box(complex(4, rng.uniform(1.5, 4)), complex(width / 2, rng.uniform(-2, 2)))
            notch = make_box(
                complex(rng.uniform(1.5, 3), 3), complex(rng.uniform(-4, 4), height / 2)
            )
            return subtract_holes(add_solids(make_box(complex(width, height)), tab), notch)
    lobe_count, amplitude = int(rng.integers(2, 12)), rng.uniform(0.3, 1)

    def compute_distance(points: np.ndarray) -> np.ndarray:
        phases = lobe_count * np.angle(points)
        slopes = amplitude * lobe_count * np.sin(phases) / 9
        return (np.abs(points) - 9 - amplitude * np.cos(phases)) / np.hypot(1, slopes)

    return compute_distance


def sample_design(rng: np.random.Generator) -> Design:
    """Returns a solid with one to three round holes, slots or windows."""
    design = Design(_sample_solid(rng), [], [])
    hole_count = rng.integers(1, 4)
    for attempt in range(100):
        centre = complex(*rng.uniform(-6, 6, 2)) if attempt or rng.random() < 0.7 else 0j
        size = rng.uniform(1.5, 5)
        clearance = design.signed_distance(np.array([centre]))[0] + 0.6 * size + 1.2
        if clearance < 0 and len(design.holes) < hole_count:
            direction = _sample_direction(rng)
            alternatives = (
                make_disc(size, centre),
                _make_slot(size / 2, 0.6 * size, centre, direction),
                make_box(size * (0.9 + 0.7j), centre, direction),
            )
            design.holes.append(alternatives[rng.integers(3)])
            design.hole_centres.append(centre)
    return design if design.holes else sample_design(rng)


def trace_outline(signed_distance: SignedDistance) -> list[np.ndarray]:
    """Returns the zero contours, as a drawing would give them."""
    axis = np.arange(-_RADIUS_MM - 1, _RADIUS_MM + 1, _GRID_STEP_MM)
    distances = signed_distance((axis + 1j * axis[:, None]).astype(np.complex64))
    lines = contourpy.contour_generator(axis, axis, distances).lines(0)
    return [convert_to_complex(np.asarray(line))[:-1] for line in lines]


def _offset_outline(signed_distance: SignedDistance, offset_mm: float) -> SignedDistance:
    return lambda points: signed_distance(points) - offset_mm


def _sample_straight_edge(profile: Profile, rng: np.random.Generator) -> tuple[complex, complex]:
    """Returns a point of the outline that is not at a corner, and its outward normal."""
    contours = profile.polygons
    before, after = (contours.normals[contours.shift_indices(step)] for step in (-20, 20))
    index = rng.choice(np.flatnonzero(dot(before, after) > 0.8))
    return complex(contours.points[index]), complex(contours.normals[index])


def add_defect(
    design: Design, profile: Profile, kind: str, rng: np.random.Generator
) -> SignedDistance:
    """Returns the signed distance function of `design` with one of `DEFECTS`."""
    size = TOLERANCE_MM * rng.uniform(2, 4)
    nominal = design.signed_distance
    first_hole, *other_holes = design.holes
    point, normal = _sample_straight_edge(profile, rng)
    bump = make_box(complex(2 * size, rng.uniform(0.3, 1.5)), point, normal)
    sign = int(rng.choice([-1, 1]))
    match kind:
        case "burr":
            return add_solids(nominal, bump)
        case "nick":
            return subtract_holes(nominal, bump)
        case "crack" | "hairline crack":
            width = size if kind == "crack" else size / 3 - 0.05
            return subtract_holes(
                nominal, make_box(complex(rng.uniform(2, 6), width), point, normal)
            )
        case "extra hole":
            centres = rng.uniform(-9, 9, (500, 2)) @ [1, 1j]
            return subtract_holes(
                nominal, make_disc(size, complex(centres[nominal(centres) < -0.7][0]))
            )
        case "hole missing":
            return subtract_holes(design.solid, *other_holes)
        case "hole moved":
            # Radially, since a turn of a round part would undo any other motion of its only hole.
            shift = sign * size * (complex(np.sign(design.hole_centres[0])) or 1)
            return subtract_holes(
                design.solid, lambda points: first_hole(points - shift), *other_holes
            )
        case "hole resized":
            return subtract_holes(
                design.solid, _offset_outline(first_hole, sign * size), *other_holes
            )
        case "outline resized":
            return subtract_holes(_offset_outline(design.solid, sign * size), *design.holes)
    direction = _sample_direction(rng)
    extent = float(dot(profile.contours[0], direction).max())
    return subtract_holes(nominal, lambda points: extent - size - dot(points, direction))


def create_station() -> Station:
    """Returns a station that is calibrated on rendered photos of a small board."""
    board = rig.PrintedBoard(Board("chessboard", (7, 6)), pitch_mm=4, seed=1)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        for index, position in enumerate(itertools.product((-6, 0, 6), (-4, 0, 4))):
            pose = np.array([*position, rng.uniform(-0.1, 0.1)])
            write_image(
                Path(directory, f"{index}.png"), rig.render_board(_CAMERA, board, pose, rng)
            )
        photos = detect_photos([directory], board.board)
        result = calibrate(photos, Scale(4, 0.001), heights=Heights([_CAMERA.centre_mm[2]]))
    return Station(result.calibration)


def _gauge_design(
    station: Station, rng: np.random.Generator, kinds: Sequence[str], is_taught: bool
) -> Iterator[tuple[str, InspectionResult]]:
    """Yields a bad part of each of `kinds`, each followed by a good part, of one random design."""
    design = sample_design(rng)
    profile = Profile(trace_outline(design.signed_distance), TOLERANCE_MM)
    height_mm = rng.uniform(0, 2)
    body = Body(height_mm)
    blur_px, noise = rng.uniform((0.6, 0.5), (1.5, 3))

    def render_shot(signed_distance: SignedDistance, contrast: float = 1.0) -> MeasurementImage:
        position_mm = complex(*rng.uniform(-1, 1, 2) * [5, 2])
        part = Part(signed_distance, _RADIUS_MM + 1, position_mm, rng.uniform(0, 360), height_mm)
        image = render_parts(_CAMERA, [part], rng, blur_px, noise)
        if contrast < 1:
            good_part = dataclasses.replace(part, signed_distance=design.signed_distance)
            good_image = render_parts(_CAMERA, [good_part], rng, blur_px, noise)
            image = cv2.addWeighted(image, contrast, good_image, 1 - contrast, 0)
        return station.shot(image, body)

    plan = Plan("mm", body, profile)
    if is_taught:
        teacher = Teacher(render_shot(design.signed_distance))
        plan = Plan("mm", body, teacher.trace_profile((), Pose(), TOLERANCE_MM))
    for kind in kinds:
        opaque_kind = kind.removeprefix("translucent ")
        contrast = 1.0 if kind == opaque_kind else rng.uniform(0.2, 0.45)
        yield kind, plan.gauge(render_shot(add_defect(design, profile, opaque_kind, rng), contrast))
        offset_mm = rng.uniform(-1, 1) * TOLERANCE_MM / 5
        yield "good", plan.gauge(render_shot(_offset_outline(design.signed_distance, offset_mm)))


def run_sweep(
    station: Station,
    part_count: int,
    seed: int,
    is_taught: bool = False,
    defects: Sequence[str] = DEFECTS,
) -> Iterator[tuple[str, InspectionResult]]:
    """Yields the kind, or `good`, and the result of `part_count` bad and as many good parts."""
    kinds = itertools.islice(itertools.cycle(defects), part_count)
    for index, batch in enumerate(itertools.batched(kinds, _PARTS_PER_SHAPE)):
        yield from _gauge_design(station, np.random.default_rng([seed, index]), batch, is_taught)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, default=1000, help="bad parts, and as many good")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--taught", action="store_true", help="trace each plan from a photo")
    parser.add_argument("--faint", action="store_true", help="use defects that have no contour")
    args = parser.parse_args()
    defects = FAINT_DEFECTS if args.faint else DEFECTS
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for kind, result in run_sweep(create_station(), args.parts, args.seed, args.taught, defects):
        counts[kind, result.verdict] += 1
        counts["every defect", result.verdict] += kind != "good"
    columns = verdicts.PASS, verdicts.FAIL, verdicts.CANNOT_TELL
    rows = [
        [kind, *(str(counts[kind, verdict]) for verdict in columns)]
        for kind in (*defects, "every defect", "good")
    ]
    print(format_markdown_table([["Part", *columns], *rows]))


if __name__ == "__main__":
    main()
