"""Infers the layout of a gauge study's table, long or wide, and rejects an ambiguous table.

A column's role is what it identifies: `part`, `operator`, `trial` or `feature`.
"""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metrology_core.errors import InputError
from metrology_core.io.tables import Row, Table, is_quantity, normalise_column_name, read_table
from metrology_core.io.units import parse_units_row

_ROLE_PATTERNS = {
    "part": "part|sample|piece|item",
    "operator": "operator|appraiser|inspector|technician|tester|user|worker|measured_by|op",
    "trial": "trial|repeat|replicate|repetition|rep|run",
    "feature": "feature|characteristic",
}
_SUMMARY_PATTERN = re.compile(
    r"(\w+_)?(average|avg|mean|median|x_?bar|range|total|sum|std_?dev|min|max)(_[a-z]{1,2})?"
)
_METADATA_PATTERN = re.compile(
    r"(run|std)_?order|(nominal|reference|target|lower|upper|[lu]sl)(_mm)?|date|time|id|no|index"
    r"|(remark|comment|note|remarque|commentaire)s?|bemerkung(en)?|kommentar|비고|備考|备注"
)
_TRIAL_SUFFIX_PATTERN = re.compile(
    rf"[\W_]*(({_ROLE_PATTERNS['trial']})[\W_]*)?\d+\W*(mm\W*)?$", re.IGNORECASE
)
_EXPECTED_COLUMNS = "the columns part, operator, trial and value, or one column for each part"
_LAYOUT_HINT = f"Save it with {_EXPECTED_COLUMNS}"


class StudyObservation(NamedTuple):
    """One reading; `value` is NaN for an empty cell."""

    characteristic: str
    part: str
    operator: str
    value: float
    unit: str = ""


def _match_role(heading: str, suffix_pattern: str = "s?(_?(no|nr|id|name|number))?") -> str | None:
    """Returns the role that `heading` names, if any."""
    name = normalise_column_name(heading)
    for role, pattern in _ROLE_PATTERNS.items():
        if re.fullmatch(f"({pattern}){suffix_pattern}", name):
            return role
    return None


def _is_plausible_header(cells: list[str]) -> bool:
    # A row that was split at decimal commas still has its true delimiters inside its cells.
    has_delimiter = any(delimiter in "".join(cells) for delimiter in ";\t")
    return sum(map(bool, cells)) > 1 and not has_delimiter


def _is_role_header(cells: list[str]) -> bool:
    # A title such as `Part name; Shaft` also names a role, but has few cells.
    roles = {role for cell in cells if (role := _match_role(cell))}
    return len(roles) > 1 or bool(roles and sum(map(bool, cells)) > 3)


def _is_numeric_row(row: Row) -> bool:
    return sum(map(is_quantity, row.cells)) > max(sum(map(bool, row.cells)) / 2, 1)


def read_study_table(path: Path) -> Table:
    """Returns the table without its title rows.

    The header is the first row that names roles, or else the row before the first numeric row.
    """
    table = read_table(path, _is_plausible_header, _EXPECTED_COLUMNS)
    rows = [row for row in table.rows[:50] if not parse_units_row(row.cells)]
    headers = itertools.chain(
        (row for row in rows[:-1] if _is_role_header(row.cells)),
        (row for row, next_row in itertools.pairwise(rows) if _is_numeric_row(next_row)),
    )
    if (header := next(headers, None)) is None:
        raise InputError(table.path, "the table has no rows of readings", _LAYOUT_HINT)
    return table.start_at_header(header)


def _forward_fill(cells: Sequence[str]) -> list[str]:
    """Returns `cells` with gaps filled: a merged cell is saved only in its first row or column."""
    filled = [""]
    for cell in cells:
        filled.append(cell or filled[-1])
    return filled[1:]


def _forward_fill_column(rows: Sequence[Row], column: int | None) -> list[str]:
    return _forward_fill(["" if column is None else row.cells[column] for row in rows])


def _is_counter(cells: Sequence[str]) -> bool:
    """Returns whether the numbers in `cells` are the integers from 1 to some n above 1."""
    integers = {int(cell) for cell in cells if cell.isdecimal() and len(cell) < 9}
    return (
        len(integers) > 1
        and integers == set(range(1, len(integers) + 1))
        and not any(is_quantity(cell) and not cell.isdecimal() for cell in cells)
    )


def _infer_role_columns(
    table: Table, named_columns: dict[str, int], parts_axis: str | None
) -> dict[str, int]:
    """Returns column indices by role, inferred from the cells, for headings in any language.

    A counter column numbers the rows, and a column of repeated values before it is the operator.
    """
    columns = list(zip(*(row.cells for row in table.rows[1:]), strict=True))
    counter_columns = [
        index
        for index, cells in enumerate(columns[:3])
        if _is_counter(cells) and index != named_columns.get("operator")
    ]
    if "trial" not in named_columns and not counter_columns:
        raise InputError(table.path, "no column names or numbers the parts or trials", _LAYOUT_HINT)
    counter_column = named_columns.get("trial", max(counter_columns, default=0))
    inferred_columns = {"part" if parts_axis == "rows" else "trial": counter_column}
    for index, cells in enumerate(columns[:counter_column]):
        if 1 < len(set(cells) - {""}) <= len(cells) / 2:
            inferred_columns["operator"] = index
    return inferred_columns | named_columns


def _infer_column_operators(headings: Sequence[str]) -> list[str]:
    """Returns each trial column's operator: from `A 1`, merged headings, or `1, 2` restarting."""
    if len(set(headings)) < len(headings) and all(text[-1:].isdecimal() for text in headings):
        counters = collections.defaultdict[str, Iterator[int]](lambda: itertools.count(1))
        return [str(next(counters[heading])) for heading in headings]
    filled_headings = _forward_fill(headings)
    if len(set(filled_headings)) < len(filled_headings):
        return filled_headings
    return [_TRIAL_SUFFIX_PATTERN.sub("", heading) for heading in filled_headings]


class StudyTable:
    """Identifies the rows and columns of a table that hold readings, and what each reading is of.

    Attributes:
        skipped_names: The headings of ignored numeric columns, and the labels of ignored rows.
    """

    def __init__(self, table: Table, parts_axis: str | None) -> None:
        """`parts_axis` is `rows` or `columns`, for a table whose headings do not name the parts."""
        self.skipped_names: list[str] = []
        self._table = table
        self._header = table.rows[0].cells
        named_columns: dict[str, int] = {}
        for index, heading in enumerate(self._header):
            if role := _match_role(heading):
                named_columns.setdefault(role, index)
        self._has_inferred_roles = not {"part", "trial"} & named_columns.keys()
        self._may_be_transposed = self._has_inferred_roles and not parts_axis
        if "part" in named_columns:
            self._role_columns = named_columns
        else:
            self._role_columns = _infer_role_columns(table, named_columns, parts_axis)
        self._rows = self._select_reading_rows()
        self._labels_by_role = {
            role: _forward_fill_column(self._rows, self._role_columns.get(role))
            for role in _ROLE_PATTERNS
        }
        row_keys = list(zip(*self._labels_by_role.values(), strict=True))
        self._is_long = "part" in self._role_columns and (
            "trial" in self._role_columns or len(set(row_keys)) <= len(self._rows) / 2
        )
        self._columns = self._select_reading_columns()
        self._check_no_unknown_factor(row_keys)
        self._check_unique_keys(row_keys)

    def _select_reading_rows(self) -> list[Row]:
        """Returns the data rows, without summary rows such as means and ranges."""
        rows = [
            row
            for row in self._table.rows[1:]
            if any(row.cells[index] for index in self._role_columns.values())
        ]
        column = self._role_columns.get("trial", self._role_columns.get("part", 0))
        integer_count = sum(row.cells[column].isdecimal() for row in rows)
        has_trial_numbers = "trial" in self._role_columns and integer_count > len(rows) / 2

        def is_summary(row: Row) -> bool:
            label = row.cells[column]
            if has_trial_numbers:
                return not label.isdecimal()
            return bool(_SUMMARY_PATTERN.fullmatch(normalise_column_name(label)))

        self.skipped_names += [
            row.cells[column] or f"line {row.line_number}" for row in rows if is_summary(row)
        ]
        return [row for row in rows if not is_summary(row)]

    def _select_reading_columns(self) -> list[int]:
        """Returns the indices of the numeric columns that are neither metadata nor summaries."""
        names = self._table.column_names
        numeric = [
            index
            for index in range(len(names))
            if index not in self._role_columns.values()
            and any(is_quantity(row.cells[index]) for row in self._rows)
        ]
        if not self._is_long:  # readings follow the labels, unless a label column is the last
            last_label_column = max(self._role_columns.values())
            numeric = [index for index in numeric if index > last_label_column] or numeric
        selected = [index for index in numeric if not _METADATA_PATTERN.fullmatch(names[index])]
        if not self._is_long:
            # If the headings number the trials or parts, an unnumbered column is neither.
            numbered = [index for index in selected if re.search(r"\d", names[index])]
            if len(numbered) > 1 and all(names[index] for index in selected):
                selected = numbered
            else:
                selected = [
                    index for index in selected if not _SUMMARY_PATTERN.fullmatch(names[index])
                ]
        self.skipped_names += [self._header[index] for index in numeric if index not in selected]
        if len(selected) < (2 if self._has_inferred_roles else 1):
            reason = "which columns are parts, trials and readings is not clear"
            raise InputError(self._table.path, reason, _LAYOUT_HINT)
        return selected

    def _check_no_unknown_factor(self, row_keys: list[tuple[str, ...]]) -> None:
        """Raises InputError if an unrecognised text column separates rows that would be pooled."""
        key_count = len(set(row_keys))
        for index, name in enumerate(self._table.column_names):
            cells = _forward_fill_column(self._rows, index)
            is_text = not any(map(is_quantity, cells)) and not _METADATA_PATTERN.fullmatch(name)
            is_categorical = all(cells) and len(set(cells)) <= len(cells) / 2
            splits_keys = len(set(zip(row_keys, cells, strict=True))) > key_count
            if is_text and is_categorical and splits_keys:
                reason = f"column {self._header[index]!r} tells readings apart, and is not known"
                hint = "Name it operator, trial or feature, or remove it"
                raise InputError(self._table.path, reason, hint)

    def _check_unique_keys(self, row_keys: list[tuple[str, ...]]) -> None:
        if self._is_long and "trial" not in self._role_columns:
            return  # rows with the same key are the trials
        key_counts = collections.Counter(row_keys)
        for row, key in zip(self._rows, row_keys, strict=True):
            if key_counts[key] > 1:
                reason = (
                    f"line {row.line_number} and another have the same part, operator and trial"
                )
                hint = "Name the operator's column operator, or remove the repeat"
                raise InputError(self._table.path, reason, hint)

    def _check_orientation(self, values: np.ma.MaskedArray) -> None:
        """Raises InputError if the rows, which were assumed to be trials, vary as parts would."""
        row_count, column_count = values.shape
        row_mean_square = values.mean(axis=1).var(ddof=1) * column_count
        column_mean_square = values.mean(axis=0).var(ddof=1) * row_count
        if row_mean_square > 4 * column_mean_square:
            reason = "the rows differ more than the columns, so either may be the parts"
            raise InputError(self._table.path, reason, "Give --parts=rows or --parts=columns")

    def _are_operator_columns(self, headings: list[str], values: np.ma.MaskedArray) -> bool:
        """Returns whether a long table's reading columns are operators, not characteristics."""
        if "operator" in self._role_columns or len(headings) < 2:
            return False
        if all(_match_role(text, r"_\w+") == "operator" or len(text) == 1 for text in headings):
            return True
        if np.ma.ptp(values.mean(axis=0)) < values.std(axis=0).mean():
            reason = (
                f"{headings[0]!r} and {headings[1]!r} have similar readings, "
                "and may be operators or features"
            )
            hint = "Head them Operator A and so on, or add a column operator"
            raise InputError(self._table.path, reason, hint)
        return False

    def parse_observations(self) -> list[StudyObservation]:
        """Returns one observation per reading cell, in row-major order."""
        headings = [self._header[index] for index in self._columns]
        quantities = [
            [
                self._table.parse_quantity(row, index, self._header[index] or "a reading")
                for index in self._columns
            ]
            for row in self._rows
        ]
        values = np.array([[value for value, _ in row] for row in quantities])
        units = np.array([[unit for _, unit in row] for row in quantities], object)
        masked_values = np.ma.masked_invalid(values)
        if self._may_be_transposed:
            self._check_orientation(masked_values)
        # Labels of shape [row, 1] or [1, column], which broadcast against `values`.
        characteristics, parts, operators = (
            [[label] for label in self._labels_by_role[role]]
            for role in ("feature", "part", "operator")
        )
        if "part" not in self._role_columns:
            parts = [headings]
        elif not self._is_long:
            if "operator" not in self._role_columns:
                operators = [_infer_column_operators(headings)]
        elif self._are_operator_columns(headings, masked_values):
            operators = [headings]
        elif "feature" not in self._role_columns or len(headings) > 1:
            characteristics = [
                [f"{name} {heading}".strip() for heading in headings] for (name,) in characteristics
            ]
        label_arrays = [np.array(labels, object) for labels in (characteristics, parts, operators)]
        fields = np.broadcast_arrays(*label_arrays, values, units)
        return list(map(StudyObservation, *(field.ravel().tolist() for field in fields)))
