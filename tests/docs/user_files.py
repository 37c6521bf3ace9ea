"""Renders the input files that the docs assume a reader has."""

import csv
import itertools
import shutil

import ezdxf
import numpy as np
import scipy.spatial

from diss_jax.labels import read_labels
from diss_jax.simulation import meshes
from metrology_core.images import read_image
from metrology_core.io.tables import write_table
from planar_jax.boards.patterns import Board
from planar_jax.experiments.demo import CAMERA
from planar_jax.simulation import rig, silhouettes
from tests.docs.pages import ROOT, get_code_block
from tests.helpers import build_coco_labels, save_image, save_json
from tests.planar_jax import rigs

_LABELLED_COUNT = 12
_CROP_PX = 96


def _write_stud_files(directory):
    """Writes crops of the stud tutorial's normal maps, their labels, and a stud's mesh."""
    entries = []
    rng = np.random.default_rng(0)
    labels = read_labels(directory / "stud_demo/labelled/labels.json")
    studs = [
        (image.image_name[:2], points) for image in labels.images for points in image.points_px
    ]
    for index, (capture_name, points_px) in enumerate(studs):
        x, y = (points_px.mean(axis=0) - _CROP_PX / 2).astype(int) + rng.integers(-4, 5, 2)
        image = read_image(directory / f"stud_demo/normals/{capture_name}.png")
        x, y = np.clip((x, y), 0, np.subtract(image.shape[1::-1], _CROP_PX))
        name = f"{'labelled' if index < _LABELLED_COUNT else 'images'}/{index}.png"
        save_image(directory / name, image[y : y + _CROP_PX, x : x + _CROP_PX])
        coco_keypoints = np.c_[points_px - (x, y) + 0.5, (2, 2)].ravel().tolist()
        entries.append((name, _CROP_PX, _CROP_PX, coco_keypoints))
    save_json(directory / "labels.json", build_coco_labels(entries[:_LABELLED_COUNT]))
    save_json(directory / "test.json", build_coco_labels(entries[_LABELLED_COUNT:]))
    meshes.build_stud("S").mesh.export(directory / "stud.stl")


def write_bracket_drawing(path):
    """Writes the plane tutorial's bracket as a DXF file, which has y up."""
    document = ezdxf.new(units=ezdxf.units.MM)
    space = document.modelspace()
    space.add_lwpolyline([(-30, 18), (30, 18), (30, -6), (18, -18), (-30, -18)], close=True)
    space.add_circle((-15, 0), 7)
    space.add_circle((15, 5), 4)
    document.saveas(path)


def _write_gauging_files(directory):
    """Writes the plane tutorial's photos, the gauging page's masters, and a study's readings."""
    shutil.copytree(directory / "plane_demo/board", directory / "board")
    shutil.copytree(directory / "plane_demo/study/A", directory / "parts")
    shutil.copy(directory / "plane_demo/good_part.png", directory)
    write_bracket_drawing(directory / "part.dxf")
    masters_csv = get_code_block("docs/commands/gauging.md", "csv")
    (directory / "masters.csv").write_text(masters_csv)
    for row in csv.DictReader(masters_csv.splitlines()):
        outer_mm = float(row["outer_mm"])
        inner_mm = float(row["inner_mm"])
        ring = silhouettes.subtract_holes(
            silhouettes.make_disc(outer_mm), silhouettes.make_disc(inner_mm)
        )
        washer = silhouettes.Part(ring, outer_mm / 2, height_mm=2)
        save_image(directory / row["image"], rigs.render_backlit_parts(washer, camera=CAMERA))
    noise = np.random.default_rng(0).normal(0, 0.005, (5, 2, 2))
    readings = [
        [part, operator, trial, 14 + 0.05 * part + noise[part, operator, trial]]
        for part, operator, trial in np.ndindex(noise.shape)
    ]
    write_table(directory / "readings.csv", ["part", "operator", "trial", "value"], readings)


def _write_distance_network_files(directory):
    """Writes photos of a board in two views, and the distances between its corners."""
    board = rig.PrintedBoard(Board("chessboard", (4, 3)))
    cameras_by_view = {
        "left": rig.Camera(1, 20, size=(640, 480)),
        "right": rig.Camera(2, -20, size=(640, 480)),
    }
    for index, pose in enumerate(board.sample_poses(4, np.random.default_rng(0))):
        for view, camera in cameras_by_view.items():
            photo = rigs.render_board_photo(pose, board, camera)
            save_image(directory / f"positions/{index}/{view}.png", photo)
    points_mm = board.compute_points_mm()
    pairs = itertools.combinations(range(len(points_mm)), 2)
    distances_mm = scipy.spatial.distance.pdist(points_mm)
    rows = [[*pair, distance_mm] for pair, distance_mm in zip(pairs, distances_mm, strict=True)]
    write_table(directory / "distances.csv", ["corner_a", "corner_b", "distance_mm"], rows)


def write_user_files(directory):
    """Writes all files into `directory`, where the stud and plane tutorials must have run."""
    shutil.copytree(ROOT / "configs", directory / "configs")
    _write_stud_files(directory)
    _write_gauging_files(directory)
    _write_distance_network_files(directory)
