"""Parses the numbers that users type into the page, with their signs, symbols and units."""

import re
from typing import NamedTuple

from metrology_core.errors import InputError
from metrology_core.io.tables import is_number, parse_number

_MAX_MAGNITUDE = 1e9  # the limit of a plan file
_MAX_TEXT_LENGTH = 100
_DECIMALS = 10  # removes the rounding error of sums and unit conversions
_FACTORS_BY_UNIT: dict[str, dict[str, float]] = {
    "mm": {"mm": 1, "um": 0.001, "\N{GREEK SMALL LETTER MU}m": 0.001, "in": 25.4, "inch": 25.4},
    "px": {"px": 1},
    "deg": {"deg": 1, "\N{DEGREE SIGN}": 1},
}
_PLUS_MINUS = re.compile(r"±|\+ ?/? ?-")
_SIZE_SYMBOLS = "\N{DIAMETER SIGN}\N{LATIN SMALL LETTER O WITH STROKE}r"
_QUANTITY = re.compile(r"([+-]?) ?([0-9.,]+(?:e[+-]?[0-9]+)?) ?(\D*)")
_DIMENSION = re.compile(r"([^±+-]+)(?<!e)([±+-].*)")
_DEVIATION_PAIR = re.compile(r"([+-]? ?[0-9.,]+[^0-9+/-]*?)(?: ?/ ?| (?=[+-]))(.+)")


class Tolerance(NamedTuple):
    """Signed deviations from a nominal. `is_bilateral` if they were typed with a ± or as a pair."""

    lower: float
    upper: float
    is_bilateral: bool


def _normalise_text(text: str) -> str:
    # Case folding also converts the micro sign to the Greek letter.
    text = text.casefold().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    return " ".join(text.split())


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.10g}"


def add_deviation(nominal: float, deviation: float) -> float:
    return round(nominal + deviation, _DECIMALS)


def has_sign(text: str) -> bool:
    return _normalise_text(text).startswith(("+", "-"))


def parse_quantity(location: str, text: str, unit: str) -> float | None:
    """Returns the value in `unit` of text such as "0,05" or "50 um", or None if it is empty."""
    normalised = _normalise_text(text)
    if not normalised:
        return None
    match = _QUANTITY.fullmatch(normalised.lstrip(_SIZE_SYMBOLS).strip()[:_MAX_TEXT_LENGTH])
    if not match or len(normalised) > _MAX_TEXT_LENGTH or not is_number(match[2]):
        reason = f"{text.strip()!r:.60} is not a number"
        raise InputError(location, reason, f"Type one such as 0.05 or 0,05 {unit}")
    sign, digits, typed_unit = match.groups()
    factor = _FACTORS_BY_UNIT[unit].get(typed_unit or unit)
    if factor is None:
        reason = f"{typed_unit!r:.60} is not a unit of this value"
        raise InputError(location, reason, f"Type it in {unit}")
    value = round(parse_number(sign + digits) * factor, _DECIMALS)
    if abs(value) >= _MAX_MAGNITUDE:
        hint = f"Type a value below {_MAX_MAGNITUDE:,.0f}"
        raise InputError(location, f"{value:g} is out of range", hint)
    return value


def split_dimension(text: str) -> tuple[str, str]:
    """Returns the nominal's and the tolerance's text in "14 +/-0.05" or "14 +0.1/-0"."""
    match = _DIMENSION.fullmatch(_normalise_text(text)[: _MAX_TEXT_LENGTH + 1])
    return (match[1], match[2]) if match else (text, "")


def parse_tolerance(location: str, text: str, unit: str) -> Tolerance | None:
    """Returns the deviations in "0.05", "+/-0.05" or "+0.1/-0.02", or None if `text` is empty."""
    normalised = _normalise_text(text)[: _MAX_TEXT_LENGTH + 1]
    plus_minus = _PLUS_MINUS.match(normalised)
    if not plus_minus and (pair := _DEVIATION_PAIR.fullmatch(normalised)):
        first, second = pair.groups()
        if (shared_unit := re.search(r"[^0-9.,]+$", second)) and first[-1].isdigit():
            first += shared_unit[0]
        deviations = sorted(parse_quantity(location, part, unit) or 0.0 for part in (first, second))
        if all(deviations) and not (has_sign(first) or has_sign(second)):
            reason = f"{text.strip()!r:.60} has no sign, so it may be two sizes or a fraction"
            raise InputError(location, reason, "Type deviations such as +0.1/-0.05")
        return Tolerance(deviations[0], deviations[1], is_bilateral=True)
    magnitude_text = normalised[plus_minus.end() :] if plus_minus else text
    value = parse_quantity(location, magnitude_text, unit)
    if value is None and not plus_minus:
        return None
    if value is None or has_sign(magnitude_text):
        reason = f"{text.strip()!r:.60} is not a complete tolerance"
        raise InputError(location, reason, "Type one such as 0.05, +/-0.05 or +0.1/-0")
    return Tolerance(-value, value, is_bilateral=bool(plus_minus))


def parse_symmetric_tolerance(location: str, text: str, unit: str) -> float | None:
    """Returns the positive deviation that `text` allows to either side, or None if it is empty."""
    tolerance = parse_tolerance(location, text, unit)
    if tolerance and not 0 < tolerance.upper == -tolerance.lower:
        reason = f"{text.strip()!r:.60} is not a symmetric tolerance above 0"
        raise InputError(location, reason, "Type one such as +/-0.15")
    return tolerance.upper if tolerance else None
