"""The units that users type after a number, or in a row under a table's header."""

import functools
import re
from collections.abc import Sequence

_MILLIMETRES_BY_UNIT = {"µm": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1e3, "in": 25.4}
# Those beyond lengths, pixels and angles occur in gauge studies.
_UNITS = (*_MILLIMETRES_BY_UNIT, "px", "deg", "mg", "g", "kg", "n", "nm", "v", "s", "°c", "%")
_UNITS_BY_SPELLING = {unit: unit for unit in _UNITS} | {
    "um": "µm",
    "\N{GREEK SMALL LETTER MU}m": "µm",
    "\N{SQUARE MU M}": "µm",
    "\N{SQUARE MM}": "mm",
    "inch": "in",
    "inches": "in",
    '"': "in",
    "pixel": "px",
    "pixels": "px",
    "°": "deg",
}
# Korean and Japanese input methods type full-width characters.
_ASCII_BY_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_QUANTITY = re.compile(r"(?:[Øø\N{DIAMETER SIGN}]\s?)?(\S*[0-9][.,]?)\s{0,3}([^0-9\s]{0,6})")
_UNITLESS_CELLS = frozenset({"", "-", "#", "no", "no.", "text", "unit", "units", "einheit", "단위"})


def split_unit(cell: str) -> tuple[str, str]:
    """Returns `Ø24.005 mm` as `24.005` and `mm`; without a known unit, that is empty."""
    is_plain = cell.isascii() and cell[-1:].isdigit()  # nearly every cell of a large table
    if not is_plain and (match := _QUANTITY.fullmatch(cell.translate(_ASCII_BY_FULL_WIDTH))):
        unit = _UNITS_BY_SPELLING.get(match[2].lower(), "")
        if unit or not match[2]:
            return match[1], unit
    return cell, ""


def parse_units_row(cells: Sequence[str]) -> list[str]:
    """Returns the unit of each of `cells`, such as `[mm]`, or an empty list if they are data."""
    spellings = [cell.strip("()[]: ").lower() for cell in cells]
    units = [_UNITS_BY_SPELLING.get(spelling, "") for spelling in spellings]
    has_data = any(
        not unit and spelling not in _UNITLESS_CELLS
        for unit, spelling in zip(units, spellings, strict=True)
    )
    return units if (any(units) or "-" in spellings) and not has_data else []


@functools.lru_cache
def infer_unit(column_name: str) -> str:
    """Returns the unit that ends `column_name`, or `px` for a coordinate such as `x1`."""
    last_word = re.split(r"[_ ]", column_name)[-1]
    return "px" if re.fullmatch(r"[xy][12]?", last_word) else _UNITS_BY_SPELLING.get(last_word, "")


def get_conversion_factor(unit: str, expected_unit: str) -> float | None:
    """Returns the size of `unit` in `expected_unit`, or None if they are incompatible."""
    if {unit, expected_unit} <= _MILLIMETRES_BY_UNIT.keys():
        return _MILLIMETRES_BY_UNIT[unit] / _MILLIMETRES_BY_UNIT[expected_unit]
    return 1.0 if unit == expected_unit else None
