"""Reads gauge studies from a long or wide table, or from the results of the `gauge` command."""

import collections
import dataclasses
import itertools
import logging
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from metrology_core.errors import InputError
from metrology_core.io.directories import normalise_name
from metrology_core.io.tables import Table
from planar_jax.gauging.studies import Study
from planar_jax.gauging.studies.table_layout import StudyObservation, StudyTable, read_study_table

MAX_STUDIES = 100
MAX_OPERATORS = 100
_TEMPLATE_FIELDS = {"part", "operator", "trial"}

_log = logging.getLogger(__name__)


def _compile_name_template(template: str) -> re.Pattern[str]:
    """Returns the pattern for image paths that end like `{operator}/{part}_{trial}`."""
    tokens = re.split(r"\{(\w*)\}", template.replace("\\", "/"))
    fields = tokens[1::2]
    has_duplicates = len(set(fields)) < len(fields)
    if "part" not in fields or not set(fields) <= _TEMPLATE_FIELDS or has_duplicates:
        hint = "Give one such as {operator}/{part}_{trial}, with {part} once"
        raise InputError("--names", f"{template!r} is not a pattern of file names", hint)
    regex = "".join(
        f"(?P<{token}>[^/]+?)" if index % 2 else re.escape(token)
        for index, token in enumerate(tokens)
    )
    return re.compile(rf"(?:^|/){regex}(?:\.\w+)?$", re.IGNORECASE)


def _parse_gauge_results(
    table: Table, name_template: str | None
) -> tuple[list[StudyObservation], dict[str, float]]:
    """Returns the observations in a table from `gauge`, and each characteristic's tolerance."""
    if not name_template:
        reason = "which part and operator each photo shows is not known"
        raise InputError(table.path, reason, "Give its names, as --names={operator}/{part}_{trial}")
    pattern = _compile_name_template(name_template)
    unit_suffixes = [
        name.removeprefix("value") for name in table.column_names if name.startswith("value_")
    ]
    numbers_by_unit = [
        table.parse_columns([f"{key}{suffix}" for key in ("value", "lower", "upper")])
        for suffix in unit_suffixes
    ]
    # Each row fills the columns of one unit, and `fmax` ignores the other units' NaNs.
    numbers = np.fmax.reduce([*numbers_by_unit, np.full((len(table.rows) - 1, 3), np.nan)])
    observations = []
    tolerances = {}
    for image, characteristic, (value, lower, upper) in zip(
        table.get_column_cells("image"), table.get_column_cells("feature"), numbers, strict=True
    ):
        if not (match := pattern.search(PureWindowsPath(image).as_posix())):
            reason = f"{image} is not named like {name_template}"
            raise InputError(table.path, reason, "Change --names")
        operator = match.groupdict().get("operator", "")
        observations.append(StudyObservation(characteristic, match["part"], operator, value))
        if math.isfinite(upper - lower):
            tolerances[characteristic] = float(upper - lower)
    return observations, tolerances


def _build_study(
    location: str, name: str, observations: Sequence[StudyObservation], tolerance: float | None
) -> Study:
    """Returns one characteristic's study, which must be balanced and fully crossed."""
    if len(units := sorted({observation.unit for observation in observations} - {""})) > 1:
        reason = f"the readings are in several units: {', '.join(units)}"
        raise InputError(location, reason, "Give all in one unit")
    cells: dict[tuple[str, ...], list[float]] = collections.defaultdict(list)
    spellings: dict[str, str] = {}
    for observation in observations:
        labels = observation.part, observation.operator
        key = tuple(spellings.setdefault(normalise_name(label), label) for label in labels)
        cells[key] += [observation.value] if math.isfinite(observation.value) else []
    parts, operators = (tuple(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    if len(operators) > MAX_OPERATORS:
        reason = f"the study has {len(operators):,} operators, and the limit is {MAX_OPERATORS}"
        raise InputError(location, reason, "Check the headings")
    trial_count = statistics.mode(map(len, cells.values()))
    for part, operator in itertools.product(parts, operators):
        if (count := len(cells.get((part, operator), ()))) != trial_count:
            attribution = f" by operator {operator}" if operator else ""
            reason = f"part {part} has {count} readings{attribution}, and most have {trial_count}"
            raise InputError(location, reason, "Measure it again, or leave that part out")
    if len(parts) < 2 or trial_count < 2:
        reason = f"the study has {len(parts)} parts with {trial_count} readings by each operator"
        raise InputError(location, reason, "Give at least two of each, and check the headings")
    values = np.array([[cells[part, operator] for operator in operators] for part in parts])
    if not np.ptp(values, axis=(1, 2)).any():
        reason = "each part's readings are all the same, so the gauge's variation is unknown"
        raise InputError(location, reason, "Measure each part anew each time, with more decimals")
    return Study(name, parts, operators, values, tolerance)


def read_studies(
    path: Path | str,
    tolerance: float | None = None,
    names: str | None = None,
    parts: str | None = None,
) -> list[Study]:
    """Returns one study per measured characteristic.

    Args:
        path: The table.
        tolerance: The upper limit minus the lower limit. A table from `gauge` includes its limits.
        names: For a table from `gauge`, the photo name template: `{operator}/{part}_{trial}`.
        parts: `rows` or `columns`, for a wide table whose headings do not identify the parts.
    """
    table = read_study_table(Path(path))
    if {"image", "feature"} <= set(table.column_names) and "part" not in table.column_names:
        # The profile's worst deviation is not a repeated reading of one dimension.
        rows = [row for row in table.rows if not {"outline_differs", "profile"} & set(row.cells)]
        table = dataclasses.replace(table, rows=rows)
        observations, tolerances = _parse_gauge_results(table, names)
    else:
        study_table = StudyTable(table, parts)
        observations = study_table.parse_observations()
        tolerances = {}
        if study_table.skipped_names:
            skipped = ", ".join(dict.fromkeys(study_table.skipped_names))
            _log.info("%s: not taken as readings: %s", path, skipped)
    groups = collections.defaultdict(list)
    for observation in observations:
        groups[observation.characteristic].append(observation)
    if tolerance is not None and not (0 < tolerance < math.inf and len(groups) == 1):
        reason = f"the tolerance is {tolerance:g}, and the table has {len(groups)} kinds of reading"
        raise InputError("--tolerance", reason, "Give a width above 0, for a table with one")
    if len(groups) > MAX_STUDIES:
        reason = f"the table has {len(groups):,} kinds of reading, and the limit is {MAX_STUDIES}"
        raise InputError(path, reason, "Split the table")
    studies = []
    for name, group in groups.items():
        location = f"{path}, {name}" if name else str(path)
        study_tolerance = tolerance or tolerances.get(name)
        studies.append(_build_study(location, name or Path(path).stem, group, study_tolerance))
    return studies
