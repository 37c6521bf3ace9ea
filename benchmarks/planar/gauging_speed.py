"""Times gauging, as commands and from Python, against the same job written with OpenCV.

python -m benchmarks.planar.gauging_speed [--photos=100]
"""

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from benchmarks.planar import scenes
from benchmarks.planar.gauging import BOARD
from benchmarks.timing import measure_command, measure_median_seconds
from metrology_core.console import format_markdown_table
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.scale import Scale
from planar_jax.calibration import store
from planar_jax.calibration.calibrate import calibrate
from planar_jax.calibration.heights import Heights
from planar_jax.gauging import plan_file
from planar_jax.gauging.circles import measure_circles
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.teaching import Teacher
from planar_jax.simulation import rig, silhouettes
from planar_jax.simulation.silhouettes import make_bracket

_DISTINCT_PHOTO_COUNT = 20  # further photos are hard links to these
_BODY = Body(2)
_CAMERA = rig.Camera(9)
_TRAY_BODY = Body(0.5)
_TRAY_PITCH_MM = 12.5


def _time_command(*arguments: object) -> str:
    cost = measure_command("planar_jax", *arguments)
    return f"{cost.seconds:.2f} s, {cost.peak_bytes / 1e6:.0f} MB"


def _time_per_image(function: Callable[[np.ndarray], object], images: list[np.ndarray]) -> str:
    return (
        f"{1000 * measure_median_seconds(lambda: list(map(function, images))) / len(images):.0f} ms"
    )


def _fit_opencv_ellipses(image: np.ndarray) -> list:
    """Returns ellipses by the standard method: no subpixel edges, calibration or uncertainty."""
    mask = cv2.threshold(image, 0, 255, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)[1]
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
    return [cv2.fitEllipse(contour) for contour in contours if len(contour) > 30]


def _write_inputs(photo_count: int) -> tuple[Station, Plan, list[np.ndarray]]:
    """Writes a calibration, a plan and photos to the working directory, and returns them."""
    rng = np.random.default_rng(9)
    camera = _CAMERA
    Path("board").mkdir()
    for index, image in enumerate(scenes.render_board_photos(camera, rig.PrintedBoard(BOARD), 12)):
        cv2.imwrite(f"board/{index}.png", image)
    heights = Heights([camera.centre_mm[2]])
    result = calibrate(detect_photos(["board"], BOARD), Scale(10, 0), heights=heights)
    store.save(result.calibration, "rig.npz")
    station = Station(result.calibration)

    positions_mm = rng.uniform(-1, 1, (_DISTINCT_PHOTO_COUNT, 2)) @ [30, 12j]
    positions_mm[0] = 0  # the plan is taught on a part at the origin
    images = [
        silhouettes.render_parts(camera, [make_bracket(position_mm, 53 * index, 2)], rng)
        for index, position_mm in enumerate(positions_mm)
    ]
    plan = scenes.teach_bracket_plan(station.shot(images[0], _BODY), camera)
    plan_file.save(plan, "plan.toml")
    for index, image in enumerate(images):
        cv2.imwrite(f"{index}.png", image)
    for directory, count in (("small_batch", photo_count), ("large_batch", 10 * photo_count)):
        Path(directory).mkdir()
        for index in range(count):
            os.link(f"{index % _DISTINCT_PHOTO_COUNT}.png", f"{directory}/{index}.png")
    return station, plan, images


def render_tray(camera: rig.Camera, part_count: int) -> np.ndarray:
    """Returns a photo of up to 108 brackets 10 mm long, in a grid and at random rotations."""
    rng = np.random.default_rng(part_count)
    grid_mm = _TRAY_PITCH_MM * (np.arange(-5.5, 6) + 1j * np.arange(-4, 5)[:, None]).ravel()
    parts = [
        make_bracket(position_mm, rng.uniform(0, 360), _TRAY_BODY.height_mm or 0).scale_outline(
            1 / 6
        )
        for position_mm in sorted(grid_mm.tolist(), key=abs)[:part_count]
    ]
    return silhouettes.render_parts(camera, parts, rng)


def _time_trays(station: Station) -> dict[str, str]:
    images = {count: render_tray(_CAMERA, count) for count in (1, 100)}
    plan = Teacher(station.shot(images[1], _TRAY_BODY)).first_plan(0.15)
    plan_file.save(plan, "small.toml")
    plans = {"profile": Plan(plan.unit, plan.body, plan.profile), "profile and features": plan}

    def gauge_image(plan: Plan, image: np.ndarray) -> object:
        return plan.gauge_parts(station.shot(image, plan.body))

    timings = {}
    for count, image in images.items():
        cv2.imwrite(f"tray_{count}.png", image)
        for name, timed_plan in plans.items():
            timings[f"A tray of {count}, {name}, from Python"] = _time_per_image(
                functools.partial(gauge_image, timed_plan), [image]
            )
        timings[f"gauge, a tray of {count}"] = _time_command(
            "gauge",
            "--calibration=rig.npz",
            "--plan=small.toml",
            "--out=tray.csv",
            f"tray_{count}.png",
        )
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=100)
    photo_count = parser.parse_args().photos
    rig_flag = "--calibration=rig.npz"
    gauge_arguments = ("gauge", rig_flag, "--plan=plan.toml", "--out=out.csv")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        station, plan, images = _write_inputs(photo_count)
        timings = {
            "The profile and ten features, from Python": _time_per_image(
                lambda image: plan.gauge(station.shot(image, _BODY)), images
            ),
            "Every circle, from Python": _time_per_image(
                lambda image: measure_circles(station.shot(image, _BODY)), images
            ),
            "OpenCV's contours and ellipses": _time_per_image(_fit_opencv_ellipses, images),
            "gauge, one photo": _time_command(*gauge_arguments, "0.png"),
            f"gauge, {photo_count} photos": _time_command(*gauge_arguments, "small_batch"),
            f"gauge, {10 * photo_count} photos": _time_command(*gauge_arguments, "large_batch"),
            "circles, one photo": _time_command(
                "circles", rig_flag, "--height_mm=2", "--out=c.csv", "0.png"
            ),
            "teach": _time_command("teach", rig_flag, "--height_mm=2", "--out=p.toml", "0.png"),
            "check": _time_command("check", rig_flag, "board/0.png"),
            "rectify": _time_command("rectify", rig_flag, "--out=flat.png", "0.png"),
            **_time_trays(station),
        }
    print(format_markdown_table([["Work, on photos of 2048x1536", "Takes"], *timings.items()]))


if __name__ == "__main__":
    main()
