"""Reads CSV tables as spreadsheets save them, and writes tables that spreadsheets open safely."""

import codecs
import csv
import dataclasses
import functools
import io
import itertools
import math
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from metrology_core.io import files, units

type Cell = str | int | float | None

MAX_BYTES = 100_000_000
MAX_ROWS = 2_000_000
MAX_CELLS = 20_000_000
_BUFFER_BYTES = 4_000_000
_MAX_TITLE_ROWS = 50
_SEPARATORS = ",;\t"
_MISSING_VALUES = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "-"})
_TOTAL_LABEL = re.compile(r"(total|sum|summe|gesamt|합계|合計|合计):?", re.IGNORECASE)
_NUMBER = re.compile(
    r"[+\-\N{MINUS SIGN}]?([0-9]{1,99}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?0?[0-9]{1,2})?"
)
# Such as 1,234, whose comma may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# The positions at which a spreadsheet would start a formula. Some spreadsheets split a line at
# semicolons regardless of quoting.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?= *[=+\-@])")
_ESCAPED_FORMULA_START = re.compile(r"(^|[;\t\r\n])'(?= *[=+\-@])")


class Row(NamedTuple):
    """One line's cells, stripped of whitespace."""

    line_number: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """A header and its data rows, padded to equal width and without empty rows."""

    path: Path
    rows: list[Row]  # the header is the first
    separator: str
    column_units: Sequence[str] = ()  # from a units row under the header; empty without one

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks of the unambiguous numbers, or else the separator's usual mark."""

        def is_decimal_mark(mark: str) -> bool:
            cells = (cell for row in self.rows for cell in row.cells if mark in cell)
            numbers = filter(is_number, (units.split_unit(cell)[0] for cell in cells))
            return not all(map(_AMBIGUOUS_NUMBER.fullmatch, numbers))

        marks = set(filter(is_decimal_mark, ".,"))
        return marks or {"," if self.separator == ";" else "."}

    @functools.cached_property
    def column_names(self) -> list[str]:
        """The header's cells after `normalise_column_name`."""
        return [normalise_column_name(cell) for cell in self.rows[0].cells]

    def format_location(self, row: Row) -> str:
        """Returns the file and line of `row`, for an error message."""
        return f"{self.path}, line {row.line_number}"

    def start_at_header(self, header: Row) -> "Table":
        """Returns the table from the row `header` on, with any units row under it extracted."""
        if header is self.rows[0] and self.column_units:
            return self
        rows = self.rows[self.rows.index(header) :]
        column_units = units.parse_units_row(rows[1].cells) if len(rows) > 1 else []
        if column_units:
            del rows[1]
        return dataclasses.replace(self, rows=rows, column_units=column_units)

    def parse_quantity(self, row: Row, column_index: int, name: str) -> tuple[float, str]:
        """Returns a cell's number, or NaN if missing, and the cell's or else the column's unit.

        Errors call the cell `name`.
        """
        cell = row.cells[column_index]
        if cell.lower() in _MISSING_VALUES:
            return math.nan, ""
        number, unit = units.split_unit(cell)
        if not is_number(number):
            reason = f"{name} is {cell!r:.60}, which is not a number"
            hint = "Write a plain number, or leave the cell empty"
            raise InputError(self.format_location(row), reason, hint)
        if _AMBIGUOUS_NUMBER.fullmatch(number) and number[-4] not in self._decimal_marks:
            reason = f"{name} is {cell!r}, and its {number[-4]!r} may mark decimals or thousands"
            hint = "Remove any thousands separators; if these are decimals, give one a fourth digit"
            raise InputError(self.format_location(row), reason, hint)
        if self.column_units:
            unit = unit or self.column_units[column_index]
        return parse_number(number), unit

    def parse_cell(self, row: Row, column_index: int, name: str, unit: str = "") -> float:
        """Returns `parse_quantity`'s number in `unit`, by default the unit that `name` implies."""
        value, specified_unit = self.parse_quantity(row, column_index, name)
        if not specified_unit:
            return value
        unit = unit or units.infer_unit(name)
        if (factor := units.get_conversion_factor(specified_unit, unit)) is None:
            reason = f"{name} is in {specified_unit}, but must be " + (
                f"in {unit}" if unit else "a plain number"
            )
            raise InputError(self.format_location(row), reason, "Correct the value or its unit")
        return value * factor

    def normalise_decimal_mark(self, cell: str) -> str:
        """Returns `cell` with a decimal comma replaced by a point, for copying to another table."""
        has_decimal_comma = "," in cell and "," in self._decimal_marks and is_number(cell)
        return cell.replace(",", ".") if has_decimal_comma else cell

    def get_column_index(self, name: str) -> int:
        """Returns the index of the column `name`, which must occur exactly once."""
        if (count := self.column_names.count(name)) != 1:
            reason = f"the table has {count} columns named {name}"
            raise InputError(self.path, reason, "Give it exactly one")
        return self.column_names.index(name)

    def get_column_cells(self, name: str) -> list[str]:
        """Returns the cells of the column `name`, without the header."""
        column_index = self.get_column_index(name)
        return [row.cells[column_index] for row in self.rows[1:]]

    def parse_columns(self, names: Sequence[str], unit: str = "") -> np.ndarray:
        """Returns the [row, name] values of the columns `names`, as `parse_cell` reads them."""
        columns = [(self.get_column_index(name), name) for name in names]
        return np.array(
            [[self.parse_cell(row, *column, unit) for column in columns] for row in self.rows[1:]]
        )


def _check_size(path: Path, row_count: int, cell_count: int) -> None:
    if row_count > MAX_ROWS or cell_count > MAX_CELLS:
        reason = f"the table has over {MAX_ROWS:,} rows or {MAX_CELLS:,} cells"
        raise InputError(path, reason, "Split it, or remove unused cells")


def _iterate_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Yields the non-empty rows of `text`, with the escaping of `write_table` removed."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    may_have_escapes = "'" in text
    try:
        for cells in reader:
            if may_have_escapes:
                cells = [_ESCAPED_FORMULA_START.sub(r"\1", cell) for cell in cells]
            if any(stripped_cells := [cell.strip() for cell in cells]):
                yield Row(reader.line_num, stripped_cells)
    except csv.Error as error:
        location = f"{path}, line {reader.line_num}"
        raise InputError(location, str(error), "Save the table again as CSV") from error


def _pad_rows(path: Path, rows: list[Row]) -> list[Row]:
    """Returns `rows`, extended in place with empty cells to the greatest width."""
    width = max(len(row.cells) for row in rows)
    _check_size(path, len(rows), width * len(rows))
    for row in rows:
        row.cells.extend([""] * (width - len(row.cells)))
    return rows


def _is_total_row(row: Row, data_rows: Sequence[Row]) -> bool:
    """Returns whether `row` is labelled as a total, and holds the column sums of `data_rows`."""

    def parse_value(cell: str) -> float:
        return parse_number(units.split_unit(cell)[0]) if is_quantity(cell) else 0

    if len(data_rows) < 2 or not any(map(_TOTAL_LABEL.fullmatch, row.cells)):
        return False
    sums_and_totals = [
        (sum(parse_value(data_row.cells[index]) for data_row in data_rows), parse_value(cell))
        for index, cell in enumerate(row.cells)
        if is_quantity(cell)
    ]
    return bool(sums_and_totals) and all(
        math.isclose(*pair, rel_tol=1e-3) for pair in sums_and_totals
    )


def _iterate_header_candidates(row: Row, next_row: Row | None) -> Iterator[Row]:
    """Yields `row` and then, if `next_row` has units, `row` with `distance` as `distance_mm`."""
    yield row
    if next_row and "mm" in (column_units := units.parse_units_row(next_row.cells)):
        cells = [
            f"{cell}_mm"
            if unit == "mm" and not normalise_column_name(cell).endswith("_mm")
            else cell
            for cell, unit in itertools.zip_longest(row.cells, column_units, fillvalue="")
        ]
        yield row._replace(cells=cells)


def read_table(path: Path, is_header: Callable[[list[str]], bool], expected_header: str) -> Table:
    """Returns a table separated by commas, semicolons or tabs, without title or total rows.

    Args:
        path: The file.
        is_header: Recognises the header by its cells, in lower case.
        expected_header: A description of the header, for the error if there is none.
    """
    text = unicodedata.normalize("NFC", files.read_text(path, MAX_BYTES))
    _check_size(path, max(map(text.count, "\r\n")), max(map(text.count, _SEPARATORS)))
    for separator in _SEPARATORS:
        rows = _iterate_rows(path, text, separator)
        row_pairs = itertools.pairwise(itertools.chain(rows, [None]))
        for row, next_row in itertools.islice(row_pairs, _MAX_TITLE_ROWS):
            assert row is not None
            for header in _iterate_header_candidates(row, next_row):
                if len(header.cells) > 1 and is_header([cell.lower() for cell in header.cells]):
                    table_rows = _pad_rows(path, [header, *filter(None, [next_row]), *rows])
                    if _is_total_row(table_rows[-1], table_rows[1:-1]):
                        table_rows.pop()
                    return Table(path, table_rows, separator).start_at_header(header)
    raise InputError(path, "no header was found", f"Save the table as CSV with {expected_header}")


def is_number(cell: str) -> bool:
    """Returns whether `cell` is a finite number, with an optional decimal point or comma."""
    return bool(_NUMBER.fullmatch(cell))


def is_quantity(cell: str) -> bool:
    """Returns whether `cell` satisfies `is_number` once any unit is removed."""
    return is_number(units.split_unit(cell)[0])


def parse_number(cell: str) -> float:
    """Returns the value of a cell that satisfies `is_number`."""
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def normalise_column_name(cell: str) -> str:
    """Returns a header cell in snake case: `Distance (mm)` becomes `distance_mm`.

    A pixel coordinate's name has no unit, so `X1 [px]` becomes `x1`.
    """
    name = "_".join(re.findall(r"[^\W_]+", cell.lower()))
    return re.sub(r"((?:^|_)[xy][12]?)_(px|pixels?)$", r"\1", name)


def read_columns(path: Path, required: Sequence[str]) -> Table:
    """Returns a table that has the `required` columns, in any order, and at least one data row."""

    def is_header(cells: list[str]) -> bool:
        return set(required) <= set(map(normalise_column_name, cells))

    table = read_table(path, is_header, f"the columns {','.join(required)}")
    if len(table.rows) < 2:
        raise InputError(path, "the table has a header but no rows", "Add at least one row")
    return table


def _format_cell(cell: Cell, decimals: int) -> Cell:
    if isinstance(cell, float):
        return round(cell, decimals) if math.isfinite(cell) else None
    if isinstance(cell, str) and _FORMULA_START.search(cell) and not is_number(cell):
        return _FORMULA_START.sub(r"\1'", cell)
    return cell


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]], decimals: int = 4
) -> None:
    """Writes a UTF-8 CSV file atomically. None and non-finite numbers become empty cells.

    Text that a spreadsheet would evaluate is escaped with a `'`, which `read_table` removes.
    A table that is not ASCII starts with a byte-order mark, without which Excel garbles it.
    """
    with (
        files.open_atomic_writer(path) as file,
        tempfile.SpooledTemporaryFile(_BUFFER_BYTES, dir=str(path.parent)) as buffer,
    ):
        # A file name need not be valid Unicode.
        stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", newline="")
        csv.writer(stream).writerows(
            [_format_cell(cell, decimals) for cell in row]
            for row in itertools.chain([header], rows)
        )
        stream.detach().seek(0)
        if not all(map(bytes.isascii, iter(lambda: buffer.read(_BUFFER_BYTES), b""))):
            file.write(codecs.BOM_UTF8)
        buffer.seek(0)
        shutil.copyfileobj(buffer, file)
