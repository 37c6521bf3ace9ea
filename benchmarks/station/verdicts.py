"""Inspects panels with known defects, with one camera and with two, and scores the results.

    python -m benchmarks.station.verdicts PANELS [--workdir=DIR] [--train=PANELS]

PANELS is laid out as `studs/panels`. The calibration and the models in the work directory are
reused, or else made from the `--train` directory with default settings.
"""

import argparse
import collections
import csv
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diss_jax.inspection import batch, stations
from metrology_core.console import format_markdown_table
from metrology_core.measurement import verdicts

_FILE_NAME_BY_CAMERAS = {"ab": "stations_two_cameras.toml", "a": "stations.toml"}
_CALIBRATION_FLAGS = "--plane=flat --pitch_mm=7 --pitch_sigma_mm=0.001 --image_size=400x304"
QUANTITIES = ("x_mm", "y_mm", "z_mm", "length_mm", "lean_deg")


class ScoredStud(NamedTuple):
    """One row of the results. The arrays have an entry for each of `QUANTITIES`."""

    part: str
    defect: str  # empty for a good stud
    status: str
    verdict: str
    errors: np.ndarray
    sigmas: np.ndarray


def _read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def _parse_cells(row: dict[str, str], columns: Iterable[str]) -> np.ndarray:
    return np.array([float(row.get(column) or "nan") for column in columns])


def score_studs(
    results_path: Path, truth_path: Path, sheet_tolerance_mm: float
) -> list[ScoredStud]:
    """Returns each row's errors. A stud that has no other defect may have `sheet_height`."""
    truth_by_key = {(row["part"], row["stud"]): row for row in _read_rows(truth_path)}
    studs = []
    for row in _read_rows(results_path):
        part = Path(row["part"]).name
        truth = truth_by_key.get((part, row["stud"]), {"defect": "(invented)", "z_mm": "0"})
        is_off_plane = abs(float(truth["z_mm"])) > sheet_tolerance_mm
        defect = truth["defect"] or ("sheet_height" if is_off_plane else "")
        errors = _parse_cells(row, QUANTITIES) - _parse_cells(truth, QUANTITIES)
        if is_off_plane and not row["z_mm"]:  # the guarantee that one camera needs is broken
            errors[:2] = np.nan
        sigmas = _parse_cells(row, (f"sigma_{column}" for column in QUANTITIES))
        studs.append(ScoredStud(part, defect, row["status"], row["verdict"], errors, sigmas))
    return studs


def compute_accuracy(studs: Sequence[ScoredStud]) -> dict[str, float]:
    """Returns the mean absolute errors, and the fractions of errors within two sigma."""
    errors = np.array([stud.errors for stud in studs])
    ratios = np.abs(errors) / np.array([stud.sigmas for stud in studs])
    base_errors = np.nan_to_num(errors[np.isfinite(errors[:, 0]), :3])
    accuracy = {"base_mm": np.linalg.norm(base_errors, axis=1).mean()}
    accuracy["length_mm"], accuracy["lean_deg"] = np.nanmean(np.abs(errors[:, 3:]), axis=0)
    for name, values in {"all": ratios, **dict(zip(QUANTITIES, ratios.T, strict=True))}.items():
        if np.isfinite(values).any():
            accuracy[f"{name} within 2 sigma"] = (values[np.isfinite(values)] <= 2).mean()
    return accuracy


def _format_verdicts(studs: Sequence[ScoredStud]) -> str:
    names = (verdicts.PASS, verdicts.CANNOT_TELL, verdicts.FAIL)
    rows = [["Defect", *names, "Statuses"]]
    for defect in sorted({stud.defect for stud in studs}):
        group = [stud for stud in studs if stud.defect == defect]
        counts = collections.Counter(stud.verdict for stud in group)
        statuses = collections.Counter(stud.status for stud in group)
        description = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        rows.append([defect or "(none)", *(str(counts[name]) for name in names), description])
    return format_markdown_table(rows)


def inspect_and_score(
    stations_path: Path, parts_directory: Path, truth_path: Path, results_path: Path
) -> None:
    """Inspects the parts of `truth_path` at a file's only station, and prints the scores."""
    stud_stations = stations.load(stations_path)
    (station,) = stud_stations.values()
    camera_names = [camera.name for camera in station.cameras]
    parts = dict.fromkeys(row["part"] for row in _read_rows(truth_path))
    paths = [parts_directory / part / name for part in parts for name in camera_names]
    batch.write_inspection(stud_stations, paths, results_path)
    studs = score_studs(results_path, truth_path, station.studs["A"].sheet_tolerance_mm)
    print(f"\n{len(parts)} parts, seen by {' and '.join(camera_names)}\n")
    print(_format_verdicts(studs), end="\n\n")
    print("; ".join(f"{name} {value:.3f}" for name, value in compute_accuracy(studs).items()))


def _run_command(package: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", f"{package}.main", *arguments], check=True)


def prepare_station(panels: Path, workdir: Path) -> None:
    """Writes the stations files to `workdir`, and makes any missing calibration and models."""
    workdir.mkdir(parents=True, exist_ok=True)
    for name in _FILE_NAME_BY_CAMERAS.values():
        shutil.copyfile(panels / name, workdir / name)
    for camera in "ab":
        if not (workdir / f"run_{camera}/model.npz").exists():
            labels_flag = f"--labels={panels}/train/labels_{camera}.json"
            flags = (f"--lights={panels}/lights_{camera}.txt", f"--workdir={workdir}/run_{camera}")
            _run_command("diss_jax", "train", labels_flag, *flags)
    for name, points in {"rig.npz": "board.csv", "rig_a.npz": "board_a.csv"}.items():
        if not (workdir / name).exists():
            flags = (f"--points={panels / points}", f"--out={workdir / name}")
            _run_command("planar_jax", "calibrate", *_CALIBRATION_FLAGS.split(), *flags)
    one_camera_path = workdir / _FILE_NAME_BY_CAMERAS["a"]
    one_camera_path.write_text(one_camera_path.read_text().replace("rig.npz", "rig_a.npz"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("panels", type=Path)
    parser.add_argument("--train", type=Path, help="panels with labels (default: PANELS)")
    parser.add_argument("--workdir", type=Path, default="runs/station_benchmark")
    parser.add_argument("--cameras", nargs="+", default=list(_FILE_NAME_BY_CAMERAS))
    args = parser.parse_args()
    prepare_station(args.train or args.panels, args.workdir)
    for cameras in args.cameras:
        inspect_and_score(
            args.workdir / _FILE_NAME_BY_CAMERAS[cameras],
            args.panels / "parts",
            args.panels / "truth.csv",
            args.workdir / f"{args.panels.name}-{cameras}.csv",
        )


if __name__ == "__main__":
    main()
