"""Loads and saves a plan as a TOML file, preserving the user's comments."""

import functools
import logging
import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from metrology_core.errors import InputError
from metrology_core.io.files import write_text
from metrology_core.io.toml_files import read_toml
from planar_jax.gauging.plan_schema import FORMAT_VERSION, parse_plan
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.gauging.tolerancing.schema import serialise_characteristic, serialise_shape

_MAX_BYTES = 5_000_000  # room for the largest contours that the schema allows
_LINE_WIDTH = 100
_HEADER = "# Give each feature the drawing's nominal and tolerance, or lower and upper limits.\n"
_TABLE_COMMENTS = {
    "profile": "every edge must lie within `tolerance` of the contours below, to either side",
    "shapes": "on the plane, as the part was drawn or lay when it was taught",
    "contours": "the nominal outline and holes, as closed polygons of x,y",
}

_logger = logging.getLogger(__name__)


def load(path: Path | str) -> Plan:
    """Returns the validated plan at `path`."""
    plan = parse_plan(read_toml(Path(path), _MAX_BYTES).unwrap(), str(path))
    if margin := max(margins.max() for margins in plan.profile.margins):
        _logger.warning(
            "%s: the contours come from a coarse outline of format 1. At corners and on edges that "
            "no feature measures they are uncertain by up to %.2g %s, which at most doubles the "
            "profile's tolerance there. Teach the plan again, or retrace its contours with view.",
            path,
            margin,
            plan.unit,
        )
    if message := plan.describe_stale_nominals():
        _logger.warning("%s: %s", path, message)
    return plan


@functools.lru_cache(2)  # the editor serialises a plan after each edit
def _format_contours(profile: Profile, decimals: int) -> str:
    """Returns a TOML array with a string of "x,y" or "x,y,margin" vertices for each contour."""

    def format_vertex(point: complex, margin: float) -> str:
        values = (point.real, point.imag, margin)[: 3 if round(margin, decimals) else 2]
        return ",".join(np.format_float_positional(value, decimals, trim="-") for value in values)

    texts = (
        textwrap.fill(" ".join(map(format_vertex, *arrays)), _LINE_WIDTH, break_on_hyphens=False)
        for arrays in zip(profile.contours, profile.margins, strict=True)
    )
    return "[" + ", ".join(f'"""\n{text}\n"""' for text in texts) + "]"


def serialise_plan(plan: Plan) -> dict[str, Any]:
    """Returns the plan by its stored keys; the value None omits a key."""
    profile = plan.profile
    decimals = max(5 - math.floor(math.log10(profile.radius)), 4 if plan.unit == "mm" else 0)
    features = {
        name: serialise_characteristic(entry) for name, entry in plan.characteristics.items()
    }
    shapes = {name: serialise_shape(shape, decimals) for name, shape in plan.shapes.items()}
    return {
        "format_version": FORMAT_VERSION,
        "unit": plan.unit,
        "height_mm": plan.body.height_mm if plan.unit == "mm" else None,
        "height_sigma_mm": plan.body.height_sigma_mm,
        "edges": plan.body.edges or None,
        "search": plan.search_range,
        "either_side": plan.either_side,
        "profile": {
            "tolerance": profile.tolerance,
            "dust_size": profile.dust_size,
            "ignore_markings": profile.ignore_markings or None,
        },
        "datum_labels": {label: list(names) for label, names in plan.datum_labels.items()} or None,
        "features": features or None,
        "shapes": shapes or None,
        "contours": {
            "traced_height_mm": profile.traced_height_mm,
            "vertices": tomlkit.array(_format_contours(profile, decimals)),
        },
    }


def _update_table(table: Any, entries: Mapping[str, Any], inline: bool = False) -> None:
    """Changes only the keys that differ, so that comments are preserved. None removes a key."""
    create_table = tomlkit.inline_table if inline else tomlkit.table
    for key in [key for key in table if entries.get(key) is None]:
        del table[key]
    for key, value in entries.items():
        if isinstance(value, dict):
            subtable = table[key] if key in table else create_table()
            _update_table(subtable, value, inline=key == "shapes" and not inline)
            if key not in table:
                table[key] = subtable
        elif value is not None and table.get(key) != value:
            table[key] = value


def _reorder_features(document: Any, features: Mapping[str, Mapping[str, Any]]) -> None:
    """Orders the document's tables like `features`. A renamed one keeps its table and comments."""
    stored = dict(document["features"].items())
    if list(stored) == list(features)[: len(stored)]:
        return
    table = tomlkit.table(is_super_table=True)
    removed_names = [name for name in stored if name not in features]
    for name, entries in features.items():
        matching_names = (
            removed_name
            for removed_name in removed_names
            if all(stored[removed_name].get(key) == entries[key] for key in ("measure", "of"))
        )
        if name in stored:
            table[name] = stored[name]
        elif (previous_name := next(matching_names, None)) is not None:
            removed_names.remove(previous_name)
            table[name] = stored[previous_name]
        else:
            table[name] = {key: value for key, value in entries.items() if value is not None}
    document["features"] = table


def save(plan: Plan, path: Path | str) -> None:
    """Writes `plan` atomically. An existing file must be a valid plan, and keeps its comments."""
    path = Path(path)
    entries = serialise_plan(plan)
    if path.exists():
        document: Any = read_toml(path, _MAX_BYTES)
        parse_plan(document.unwrap(), str(path))
        if document.get("features") and entries["features"]:
            _reorder_features(document, entries["features"])
        _update_table(document, entries)
    else:
        document = tomlkit.parse(_HEADER)
        _update_table(document, entries)
        for key, comment in _TABLE_COMMENTS.items():
            if key in document:
                document.item(key).comment(comment)
    text = tomlkit.dumps(document)
    if (size := len(text.encode())) > _MAX_BYTES:
        reason = f"the plan would have {size:,} bytes, and the limit is {_MAX_BYTES:,}"
        raise InputError(path, reason, "Teach a part with fewer or simpler contours")
    parse_plan(tomlkit.parse(text).unwrap(), str(path))  # validate before replacing the file
    write_text(path, text)
