"""Oversized input is rejected quickly, by a process with a low memory limit."""

import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.helpers import build_coco_labels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and RLIMIT_AS")

MEMORY_HEADROOM_BYTES = 400_000_000
MAX_CPU_TIME_S = 5
READER_SCRIPT = f"""
import json, resource, sys, time
from pathlib import Path
from diss_jax.labels import read_labels
from diss_jax.photometry import captures, lights
from diss_jax.simulation.stl import read_stl
from metrology_core import images
from metrology_core.io import archives, toml_files

MODEL_FORMAT = archives.ArchiveFormat("a", "model", 1, "Copy it")
READERS = {{
    ".pgm": images.read_image,
    ".lp": lights.read_lights,
    ".stl": read_stl,
    ".toml": toml_files.read_toml,
    ".npz": lambda path: MODEL_FORMAT.read_archive(path).__enter__(),
    "": lambda path: next(captures.read_photos(captures.photos_in(path))),
}}
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
limit_bytes = used_bytes + {MEMORY_HEADROOM_BYTES}
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
results = {{}}
for path in map(Path, sys.argv[1:]):
    start = time.process_time()
    message = "no error was raised"
    try:
        READERS.get(path.suffix, read_labels)(path)
    except Exception as error:
        message = f"{{type(error).__name__}}: {{error}}"
    results[path.name] = message, time.process_time() - start
print(json.dumps(results))
"""
CSV_HEADER = "image,keypoint,x,y\n"
YOLO_HEADER = "kpt_shape: [1, 2]\n"


def create_sparse_writer(size_bytes, prefix=b""):
    def write_file(path):
        with path.open("wb") as file:
            file.write(prefix)
            file.truncate(size_bytes)

    return write_file


def create_capture_writer(photo_count, side_px):
    def write_file(directory):
        directory.mkdir()
        for index in range(photo_count):
            (directory / f"{index}.pgm").write_text(f"P5 {side_px} {side_px} 255 ")

    return write_file


def create_archive_writer(declared_bytes):
    def write_file(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
            with file.open("a.npy", "w") as member:
                header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
                np.lib.format.write_array_header_1_0(member, header)
            file.filelist[0].file_size = declared_bytes or file.filelist[0].file_size

    return write_file


def format_single_image_coco(instance_count):
    content = build_coco_labels([("a.png", 9, 9, [1, 2, 2, 3, 4, 2])])
    return json.dumps(content | {"annotations": content["annotations"] * instance_count})


XML_ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
YAML_ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
# file name -> (text or writer function, expected error pattern)
CASES = {
    "pixels.pgm": ("P5 13000 13000 255 ", "over 160,000,000 pixels"),
    "far_more_pixels.pgm": ("P5 99999 99999 255 ", "over 160,000,000 pixels"),
    "bytes.pgm": (create_sparse_writer(2**31), "the limit is 2,147,483,647"),
    "photos": (create_capture_writer(513, 1), "the limit is 512"),
    "samples": (create_capture_writer(8, 12000), "over 1,000,000,000 pixels in all"),
    "lights.lp": ("1 0 1\n" * 513, "up to 512 lines"),
    "bytes.lp": (create_sparse_writer(10**9), "the limit is 1,000,000"),
    "digits.lp": ("9" * 500_000 + "x", "0 lights"),
    "bytes.csv": (create_sparse_writer(10**9), "the limit is 100,000,000"),
    "rows.csv": (
        lambda path: path.write_text(CSV_HEADER + "a,p,1,2\n" * 2_000_000),
        "2,000,000 rows",
    ),
    "cells.csv": (lambda path: path.write_text(CSV_HEADER + "," * 20_000_000), "20,000,000 cells"),
    "ragged.csv": (CSV_HEADER + "a,p,1,2\n" * 5000 + "a," * 5000, "20,000,000 cells"),
    "keypoints.csv": (
        CSV_HEADER + "".join(f"{n},p{n},1,2\n" for n in range(1001)),
        "limit is 1,000",
    ),
    "points.csv": (
        CSV_HEADER + "".join(f"{n},p{n % 1000},1,2\n" for n in range(10_001)),
        "10,000,000",
    ),
    "loose.csv": (CSV_HEADER + "a,p,1,2\n" * 20_001, "over 20,000 points"),
    "objects.json": (format_single_image_coco(1001), "over 1,000 objects"),
    "bytes.json": (create_sparse_writer(10**9), "the limit is 500,000,000"),
    # The text of the JSON decoder's RecursionError depends on the Python version.
    "nested.json": ("[" * 200_000, "recursion|Stack overflow"),
    "nested.yaml": ("a: " + "[" * 200_000, "recursion"),
    "nested.toml": ("a = " + "[" * 200_000, "not valid TOML"),
    "dotted.toml": ("a." * 200_000 + "a = 1", "not valid TOML"),
    "bytes.toml": (create_sparse_writer(10**9), "the limit is 1,000,000"),
    "entities.xml": (
        f'<!DOCTYPE a [<!ENTITY e0 "text">{XML_ENTITIES}]><a>&e12;</a>',
        "amplification",
    ),
    "aliases.yaml": (
        f"{YOLO_HEADER}a0: &a0 x\n{YAML_ALIASES}train: *a12\nnames: *a12",
        "another format",
    ),
    "faces.stl": (
        create_sparse_writer(84 + 50 * 1_900_000, bytes(80) + (1_900_000).to_bytes(4, "little")),
        "200,000",
    ),
    "bytes.stl": (create_sparse_writer(10**9), "the limit is 100,000,000"),
    "unpacked.npz": (create_archive_writer(3 * 10**9), "damaged"),
    "shape.npz": (create_archive_writer(None), "damaged"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for name, (content, _) in CASES.items():
        if callable(content):
            content(directory / name)
        else:
            (directory / name).write_text(content)
    command = [sys.executable, "-c", READER_SCRIPT, *(directory / name for name in CASES)]
    process = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=80)
    return json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_oversized_input_raises_input_error_within_cpu_limit(results, name):
    message, cpu_time_s = results[name]
    assert message.startswith("InputError") and name in message
    assert re.search(CASES[name][1], message)
    assert cpu_time_s < MAX_CPU_TIME_S
