"""Reads and writes text files of light directions and intensities, with one line per light."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from diss_jax.photometry import AXES, convert_axes
from metrology_core.errors import InputError
from metrology_core.io.directories import get_natural_sort_key, normalise_name
from metrology_core.io.files import read_text, write_text
from metrology_core.io.tables import is_number, normalise_column_name, parse_number, read_table

MAX_LIGHTS = 512
INTENSITY_RANGE = (1e-6, 1e6)  # outside it, the float32 solution loses its precision
_MAX_BYTES = 1_000_000
_MIN_SINGULAR_VALUE_RATIO = 0.03  # of the directions: about 2 degrees out of a common plane
_MAX_INTENSITY_RATIO = 200  # detects thousands separators: next to 980, 1,200 parses as 1.2
_HEADER = "# Towards each light, in the photos' order"
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's #DIV/0!
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{1,3}")
_SUMMARY_LABEL = re.compile(
    r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg|mittelwert|median|min|max|std|stdev"
    r"|합계|총계|평균|合計|合计|平均)\b(?!.*\.[a-z]\w{1,3}$).*",
    re.IGNORECASE,
)
_NAME_COLUMNS = ("light", "lamp", "led", "name", "index", "number", "no", "nr", "id")
_NUMBERED_NAME = re.compile(r"(\D+)(\d{1,9})")
_COLUMN_SETS = (("x", "y", "z"), ("r", "g", "b"), ("red", "green", "blue"), ("intensity",))
_ANGLE_COLUMNS = {
    "azimuth",
    "az",
    "elevation",
    "el",
    "zenith",
    "polar",
    "slant",
    "tilt",
    "theta",
    "phi",
}
_ANGLES_HINT = "Give x, y and z: cos(el) cos(az), cos(el) sin(az) and sin(el)"


class LightOrder(NamedTuple):
    """The names on a file's lines, in the order in which the lines are assigned to photos."""

    path: Path
    stems: list[str]
    is_shuffled: bool  # whether the file's order differs from that of its file names or numbers
    has_file_names: bool

    def check_photos(self, photo_paths: Sequence[Path]) -> None:
        """Raises `InputError` if the names leave the order of `photo_paths` in doubt."""
        stems = [normalise_name(path.stem) for path in photo_paths]
        is_misassigned = self.has_file_names and any(
            stem != actual and stem in stems for stem, actual in zip(self.stems, stems, strict=True)
        )
        is_permuted = sorted(stems) == sorted(self.stems)
        if stems != self.stems and (self.is_shuffled or is_permuted or is_misassigned):
            reason = (
                f"the lines' names ({', '.join(self.stems[:3])}, ...) do not give the order of "
                f"the photos in {photo_paths[0].parent}"
            )
            hint = "Start each line with its photo's file name, or remove the names"
            raise InputError(self.path, reason, hint)


class LightTable(NamedTuple):
    """A file's values, in the photos' order."""

    values: np.ndarray  # [light, column]
    order: LightOrder


class _Line(NamedTuple):
    line_number: int
    text: str
    cells: list[str]
    name: str  # the cells before `values`, joined by spaces
    values: list[float]  # the trailing numeric cells


def _parse_line(line_number: int, text: str, split_commas: bool = False) -> _Line:
    """Returns the line's cells. Without `split_commas`, a comma within a number is decimal."""
    unquoted = re.sub(r'"([^"]*)"', r" \1 ", text)
    tokens = (token.strip(",") for token in re.split(r"[;\s]+", unquoted))
    cells = [
        cell
        for token in tokens
        for cell in ([token] if is_number(token) and not split_commas else token.split(","))
        if cell
    ]
    first_value_index = len(cells) - len(list(itertools.takewhile(is_number, reversed(cells))))
    values = list(map(parse_number, cells[first_value_index:]))
    return _Line(line_number, text, cells, " ".join(cells[:first_value_index]), values)


def _is_title(line: _Line, last_line: _Line) -> bool:
    """Returns whether `line` is a title. A mistyped first light still resembles `last_line`."""
    number_count = sum(map(is_number, line.cells))
    return not (
        2 * number_count > len(line.cells)
        or (number_count > 1 and len(line.cells) == len(last_line.cells))
        or (len(line.cells) == len(last_line.cells) and line.cells[0].isdigit())
        or (last_line.name and len(line.values) == len(last_line.values) > 0)
    )


def _is_consecutive(values: list[float]) -> bool:
    return len(values) > 1 and bool((np.diff(values) == 1).all())


def _check_header(path: Path, header: _Line, last_line: _Line) -> None:
    """Rejects a header that declares other columns, since columns are read by position."""
    words = normalise_column_name(header.text).split("_")
    is_sentence = len(header.cells) >= 2 * len(last_line.cells)
    if len(_ANGLE_COLUMNS.intersection(words)) > 1 and not is_sentence:
        raise InputError(path, f"the columns are angles: {header.text[:60]!r}", _ANGLES_HINT)
    for expected_order in map(list, _COLUMN_SETS):
        actual_order = [word for word in words if word in expected_order]
        if len(set(actual_order)) == 3 and actual_order[:3] != expected_order:
            reason = f"the columns are {', '.join(actual_order)}"
            raise InputError(path, reason, f"Put them in the order {', '.join(expected_order)}")


def _find_columns(cells: list[str], column_sets: Sequence[Sequence[str]]) -> list[int]:
    """Returns the indices of the first of `column_sets` that the header `cells` have, if any."""
    names = [normalise_column_name(cell).removesuffix("_mm") for cell in cells]
    matches = (columns for columns in column_sets if all(map(names.__contains__, columns)))
    return [names.index(name) for name in next(matches, ())]


def _read_named_columns(path: Path, column_sets: Sequence[Sequence[str]]) -> list[_Line]:
    """Returns a line for each row of a table, whose header has one of `column_sets`."""
    expected_header = f"the columns {','.join(column_sets[0])}"
    table = read_table(path, lambda cells: bool(_find_columns(cells, column_sets)), expected_header)
    indices = _find_columns(table.rows[0].cells, column_sets)
    rows = [row for row in table.rows[1:] if not _SUMMARY_LABEL.fullmatch(row.cells[0])]
    names = [next(filter(_FILE_NAME.fullmatch, row.cells), "") for row in rows]
    if not all(names):
        matches = filter(table.column_names.__contains__, _NAME_COLUMNS)
        index = next(map(table.column_names.index, matches), 0)
        names = ["" if index in indices else row.cells[index] or "unnamed" for row in rows]
    lines = []
    for row, name in zip(rows, names, strict=True):
        quantities = [table.parse_quantity(row, i, table.column_names[i]) for i in indices]
        values = [value for value, _ in quantities]
        if np.isnan(values).any() or len({unit for _, unit in quantities}) > 1:
            reason = "a value is missing, or has another unit than the others"
            raise InputError(table.format_location(row), reason, "Correct the line")
        lines.append(_Line(row.line_number, " ".join(row.cells), row.cells, name, values))
    return lines


def _read_data_lines(path: Path, column_sets: Sequence[Sequence[str]]) -> list[_Line]:
    """Returns the non-empty lines below any titles, of which the last may be a column header."""
    content = read_text(path, _MAX_BYTES)
    texts = [_COMMENT.sub("", text).strip() for text in content.splitlines()]
    rows = (re.split(r"[,;\t]", text) for text in texts)
    has_header = any(len(cells) > 1 and _find_columns(cells, column_sets) for cells in rows)
    if has_header and not _COMMENT.search(content):
        return _read_named_columns(path, column_sets)
    all_lines = [line for line in itertools.starmap(_parse_line, enumerate(texts, 1)) if line.cells]
    titles = list(itertools.takewhile(lambda line: _is_title(line, all_lines[-1]), all_lines))
    if titles:
        _check_header(path, titles[-1], all_lines[-1])
    lines = all_lines[len(titles) :]
    if all(re.fullmatch(r"[0-9]+,[0-9]+", line.text) for line in lines):
        if titles and titles[-1].text.count(",") == 1:
            return [_parse_line(line.line_number, line.text, split_commas=True) for line in lines]
        if _is_consecutive([line.values[0] // 1 for line in lines]):
            reason = f"{lines[0].text!r} may be one number, or a light's number and its value"
            raise InputError(path, reason, "Use decimal points, or add the header light,intensity")
    return lines


def _remove_summary_lines(lines: list[_Line]) -> list[_Line]:
    """Returns `lines` without those labelled as a statistic, or a last one of three sums."""
    lines = [line for line in lines if not _SUMMARY_LABEL.fullmatch(line.cells[0])]
    if len(lines) > 3 and len(totals := lines[-1].values[-3:]) == 3:
        rows = [line.values[-3:] for line in lines[:-1] if len(line.values) >= 3]
        tolerance = 1e-3 * np.abs(totals).max()
        if len(rows) > 2 and np.allclose(np.sum(rows, axis=0), totals, 0, tolerance):
            return lines[:-1]
    return lines


def _remove_count_line(path: Path, lines: list[_Line]) -> list[_Line]:
    """Returns `lines` without a first line that declares the number of lights."""
    if lines[1:] and len(lines[0].cells) == len(lines[0].values) == 1:
        declared_count = lines[0].values[0]
        light_count = len(lines) - 1
        if declared_count == light_count:
            return lines[1:]
        if len(lines[1].cells) > 1:
            reason = f"the file states {declared_count:g} lights and has {light_count}"
            raise InputError(path, reason, "Correct the count")
    return lines


def _has_unordered_numbers(names: Sequence[str]) -> bool:
    """Returns whether `names` are like L1, L10, L2, which a spreadsheet may have sorted."""
    matches = list(filter(None, map(_NUMBERED_NAME.fullmatch, names)))
    numbers = [int(match[2]) for match in matches]
    has_one_prefix = len(matches) == len(names) and len({match[1] for match in matches}) == 1
    return has_one_prefix and numbers != sorted(numbers)


def _read_values(path: Path, column_sets: Sequence[Sequence[str]], description: str) -> LightTable:
    """Returns [light, column] values in the photos' order, without light names or numbers.

    Args:
        path: The text file.
        column_sets: The allowed values of a light, as a header would name them.
        description: The expected values of one line, for error messages.
    """
    column_counts = set(map(len, column_sets))
    lines = _remove_count_line(path, _remove_summary_lines(_read_data_lines(path, column_sets)))
    if not 0 < len(lines) <= MAX_LIGHTS:
        reason = f"the file has {len(lines):,} lights"
        raise InputError(path, reason, f"Give up to {MAX_LIGHTS} lines, each with {description}")
    if all(line.name.isdecimal() for line in lines):
        lines = sorted(lines, key=lambda line: int(line.name))
    has_names = all(line.name for line in lines)
    for line in lines:
        if not line.values or (line.name and not has_names):
            reason = f"{line.text[:60]!r} is not {description}, as on the other lines"
            raise InputError(f"{path}, line {line.line_number}", reason, "Correct the line")
    has_extra_column = all(len(line.values) - 1 in column_counts for line in lines)
    if has_extra_column and _is_consecutive([line.values[0] for line in lines]):
        lines = [line._replace(values=line.values[1:]) for line in lines]
    for line in lines:
        if len(line.values) not in column_counts or len(line.values) != len(lines[0].values):
            name_clause = f" after {line.name[:60]!r}" if has_names else ""
            reason = f"the line has {len(line.values)} numbers{name_clause}"
            raise InputError(f"{path}, line {line.line_number}", reason, f"Give {description}")
    sorted_lines = lines
    stems = [line.name for line in lines]
    has_file_names = all(_FILE_NAME.fullmatch(line.name) for line in lines)
    if has_file_names:
        sorted_lines = sorted(
            lines, key=lambda line: get_natural_sort_key(Path(PureWindowsPath(line.name).name))
        )
        stems = [PureWindowsPath(line.name).stem for line in sorted_lines]
    is_shuffled = sorted_lines != lines or _has_unordered_numbers(stems)
    order = LightOrder(path, list(map(normalise_name, stems)), is_shuffled, has_file_names)
    return LightTable(np.array([line.values for line in sorted_lines]), order)


def check_light_count(location: object, light_count: int) -> None:
    if light_count < 3:
        hint = "Use at least three; eight do well"
        raise InputError(location, f"there are {light_count} lights", hint)


def check_lights(location: object, lights: np.ndarray) -> None:
    """Rejects [light, 3] unit vectors from which no normal can be solved."""
    check_light_count(location, len(lights))
    if not lights[:, 2].mean() > 0:
        hint = f"Give {AXES}; for OpenCV's axes add --axes=x,-y,-z"
        raise InputError(location, "the lights are behind the part", hint)
    singular_values = np.linalg.svd(lights, compute_uv=False)
    if singular_values[2] < _MIN_SINGULAR_VALUE_RATIO * singular_values[0]:
        reason = "the lights lie in one plane with the part, so slopes across it are undetermined"
        raise InputError(location, reason, "Spread them around the camera")


def read_light_table(path: Path, axes: str = "x,y,z") -> LightTable:
    """Returns [light, 3] unit vectors towards the lights, from a file whose columns are `axes`."""
    values, order = _read_values(path, _COLUMN_SETS[:1], "x, y and z")
    if values[0, 0] in (0, 1) and len(values) > 2 and _is_consecutive(values[:, 0].tolist()):
        reason = "each light has its number and only two values, which may be angles"
        raise InputError(path, reason, _ANGLES_HINT)
    vectors = convert_axes(values, axes)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not norms.all():
        reason = f"light {norms.argmin() + 1} has no direction"
        raise InputError(path, reason, "Give a vector that is not zero")
    lights = vectors / norms
    check_lights(path, lights)
    return LightTable(lights, order)


def read_lights(path: Path, axes: str = "x,y,z") -> np.ndarray:
    """Returns the directions of `read_light_table`."""
    return read_light_table(path, axes).values


def read_intensity_table(path: Path, light_count: int) -> LightTable:
    """Returns [light, 3] RGB intensities, from a file with one or three numbers per light."""
    values, order = _read_values(path, _COLUMN_SETS[1:], "one intensity, or red, green and blue")
    if len(values) != light_count:
        reason = f"the file has {len(values)} lines for {light_count} lights"
        raise InputError(path, reason, "Give one line for each light")
    if values.shape[1] == 1 and values[0, 0] == 1 and _is_consecutive(values[:, 0].tolist()):
        reason = "the file has only the lights' numbers"
        raise InputError(path, reason, "Add each light's intensity")
    minimum, maximum = INTENSITY_RANGE
    if not minimum <= values.min() <= values.max() <= maximum:
        reason = f"the intensities range from {values.min():g} to {values.max():g}"
        raise InputError(path, reason, f"Give values from {minimum:g} to {maximum:g}")
    if values.max() > _MAX_INTENSITY_RATIO * values.max(axis=1).min():
        reason = f"one light is over {_MAX_INTENSITY_RATIO} times as bright as another"
        raise InputError(path, reason, "Check the values, and write no thousands separators")
    return LightTable(values * np.ones(3), order)


def write_lights(path: Path, lights: np.ndarray) -> None:
    """Writes [light, 3] directions."""
    lines = ("{:.6f} {:.6f} {:.6f}\n".format(*light) for light in lights)
    write_text(path, f"{_HEADER}: {AXES}\n{''.join(lines)}")
