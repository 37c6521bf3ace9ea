"""The letters by which a drawing, and so the page, refers to datums."""

import dataclasses
import re
import string
from collections.abc import Mapping, Sequence

from metrology_core.errors import InputError
from planar_jax.gauging.plans import Plan

_LETTERS = [letter for letter in string.ascii_uppercase if letter not in "IOQ"]  # as in ISO 5459
_MAX_FRAME_DATUMS = 3

type Datum = tuple[str, ...]  # one shape's name, or two for a width


def find_label(labels: Mapping[str, Datum], datum: Datum) -> str:
    """Returns the label of `datum`, or "" if it has none."""
    return next((label for label, names in labels.items() if set(names) == set(datum)), "")


def _generate_label(labels: Mapping[str, Datum]) -> str:
    candidates = (letter * count for count in range(1, len(labels) + 2) for letter in _LETTERS)
    return next(label for label in candidates if label not in labels)


def get_labels(plan: Plan) -> dict[str, Datum]:
    """Returns the plan's datums by label, with a label for each that a callout uses without one."""
    labels = dict(plan.datum_labels)
    for characteristic in plan.characteristics.values():
        for datum in characteristic.modifiers.datums:
            if not find_label(labels, datum):
                labels[_generate_label(labels)] = datum
    return dict(sorted(labels.items(), key=lambda item: (len(item[0]), item[0])))


def add_datum(plan: Plan, datum: Datum) -> tuple[Plan, str]:
    """Returns `plan` with `datum` under the first free label, and that label."""
    labels = get_labels(plan)
    if label := find_label(labels, datum):
        raise InputError("Datum", f"this edge is datum {label} already", "Click another edge")
    label = _generate_label(labels)
    return dataclasses.replace(plan, datum_labels=labels | {label: datum}), label


def remove_datum(plan: Plan, label: str) -> Plan:
    labels = get_labels(plan)
    if label not in labels:
        raise InputError(f"Datum {label:.20}", "the plan has no such datum", "Choose another")
    for name, characteristic in plan.characteristics.items():
        if any(find_label(labels, datum) == label for datum in characteristic.modifiers.datums):
            hint = "Remove it from that feature's datums first"
            raise InputError(f"Datum {label}", f"{name} refers to it", hint)
    del labels[label]
    return dataclasses.replace(plan, datum_labels=labels)


def format_frame(labels: Mapping[str, Datum], datums: Sequence[Datum]) -> str:
    return " ".join(find_label(labels, datum) for datum in datums)


def parse_frame(location: str, labels: Mapping[str, Datum], text: str) -> tuple[Datum, ...]:
    """Returns the datums that text such as "A B", "A|B" or "ab" lists, in order of precedence."""
    frame_labels = [
        label
        for word in re.findall(r"[^\s|,;]+", text.upper())
        for label in ([word] if word in labels else word)
    ]
    if len(frame_labels) > _MAX_FRAME_DATUMS:
        reason = f"{text.strip()!r:.60} lists over {_MAX_FRAME_DATUMS} datums"
        raise InputError(location, reason, "Type letters such as A B")
    for label in frame_labels:
        if label not in labels:
            hint = f"Type any of {' '.join(labels)}" if labels else "Set it with the Datum tool"
            raise InputError(location, f"there is no datum {label!r}", hint)
    return tuple(labels[label] for label in frame_labels)
