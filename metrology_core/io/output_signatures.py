"""Recognises a command's output by its content, where no manifest lists it.

Release 0.1.0 wrote no manifests, and a copy of an output may lack its hidden one.
"""

import re
from pathlib import Path

from metrology_core.io import files

_SAMPLE_BYTES = 10_000
_TABLE_START = rb"\A(\xef\xbb\xbf)?"
_JPEG_SIGNATURE = rb"\A\xff\xd8\xff"
# `teach` and `rectify` have none: a plan is meant to be edited, and an image could be any photo.
_SIGNATURES_BY_COMMAND = {
    "board": rb"planar_jax board",
    "calibrate": rb'"format": "planar_jax calibration"|<title>Calibration</title>',
    "calibrate --save_points": _TABLE_START + rb"image,i,j,x,y(,camera)?\r?\n",
    "circles": _TABLE_START + rb"image,x,y,diameter_",
    "evaluate": rb'"mean_error_px"|<title>Evaluation on ',
    "export": rb"(?s)\A\x08.{1,4}jax2onnx",
    "gauge": _TABLE_START + rb"image,feature,value_|<title>Gauged parts</title>",
    "inspect": _TABLE_START + rb"part,station,stud,|<title>Inspected studs</title>",
    "labels": rb"<title>Labels</title>",
    "lights": rb"\A# Towards each light",
    "measure": rb"\A.*,distance_mm,sigma_mm,status\r?\n",
    "predict": _TABLE_START + rb'image,.*keypoint,x,y,sigma_px,|"Predicted by diss_jax"',
    "study": rb"<title>Gauge study</title>",
}


def has_output_signature(command: str, path: Path, is_overlay: bool) -> bool:
    """Returns whether the file is of a kind that `command` writes. It may have been edited."""
    signature = _JPEG_SIGNATURE if is_overlay else _SIGNATURES_BY_COMMAND.get(command)
    if signature is None or not path.is_file():
        return False
    with files.open_reader(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        file.seek(max(path.stat().st_size - _SAMPLE_BYTES, len(sample)))
        sample += file.read()  # a PDF names its creator at its end
    return bool(re.search(signature, sample))
