"""Reads label tables: DeepLabCut's (also used by Lightning Pose), and one row per point."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from diss_jax.labels.grouping import UngroupedShape, group_shapes
from diss_jax.labels.records import (
    MIN_CONFIDENCE,
    MISSING_POINT,
    EmptyStatus,
    Point,
    RawInstance,
    format_names,
)
from metrology_core.errors import InputError
from metrology_core.io.tables import (
    Row,
    Table,
    is_number,
    normalise_column_name,
    parse_number,
    read_table,
)

DEEPLABCUT_FORMAT = "DeepLabCut"
POINT_TABLE_FORMAT = "a table of points"

_POINT_COLUMNS = {"image", "keypoint", "x", "y"}
_GROUP_COLUMNS = {"region", "object", "instance"}
_CLASS_COLUMNS = {"class", "category"}
_VISIBILITY_COLUMNS = {"visible", "visibility", "v"}
_CONFIDENCE_COLUMNS = {"confidence", "conf", "likelihood", "probability", "prob"}
_COMMENT_COLUMNS = {
    "status",
    "score",
    "note",
    "remark",
    "remarks",
    "notes",
    "comment",
    "comments",
    "occluded",
}
_FALSE_VALUES = ("false", "no")
# By `status`. Any other status is `predict`'s reason for withholding the points of an object.
_EMPTY_STATUSES = {"no_object": EmptyStatus.UNKNOWN, "": EmptyStatus.UNKNOWN}
_DEEPLABCUT_HEADER = "DeepLabCut's header rows (scorer, bodyparts, coords)"

_log = logging.getLogger(__name__)


def _find_coordinate_columns(
    table: Table, individuals: Sequence[str]
) -> dict[tuple[str, str], tuple[int, int]]:
    """Returns the indices of the x and y columns by (individual, keypoint)."""
    header_hint = f"Keep {_DEEPLABCUT_HEADER}"
    if len(table.rows) < 2 or "coords" not in (cell.lower() for cell in table.rows[1].cells):
        raise InputError(table.path, "no coords row follows bodyparts", header_hint)
    body_parts = table.rows[0].cells
    axes = [cell.lower() for cell in table.rows[1].cells]
    columns: dict[tuple[str, str], dict[str, int]] = {}
    individual = ""
    keypoint = ""
    for index, axis in enumerate(axes):
        if axis in ("x", "y"):
            # A spreadsheet saves a merged cell's text in its first column only.
            individual = individuals[index] or individual
            keypoint = body_parts[index] or keypoint
            if columns.setdefault((individual, keypoint), {}).setdefault(axis, index) != index:
                reason = f"{keypoint!r} has several {axis} columns"
                raise InputError(table.path, reason, "Name the animals in a row of individuals")
    for (_, keypoint), index_by_axis in columns.items():
        if len(index_by_axis) < 2:
            raise InputError(table.path, f"{keypoint!r} lacks an x or a y column", header_hint)
    if not columns:
        raise InputError(table.path, "the coords row has no x and y", header_hint)
    return {key: (indices["x"], indices["y"]) for key, indices in columns.items()}


def _parse_point(table: Table, row: Row, keypoint: str, column_indices: tuple[int, int]) -> Point:
    x = table.parse_cell(row, column_indices[0], f"{keypoint} x")
    y = table.parse_cell(row, column_indices[1], f"{keypoint} y")
    if math.isnan(x) != math.isnan(y):
        reason = f"{keypoint} has only one of x and y"
        raise InputError(table.format_location(row), reason, "Fill in both, or neither")
    return x, y


def _parse_likelihood(table: Table, row: Row, axes: Sequence[str], column_index: int) -> float:
    """Returns the `likelihood` that follows a predicted point; infinity for a manual label."""
    if axes[column_index : column_index + 1] != ["likelihood"] or not row.cells[column_index]:
        return math.inf
    return table.parse_cell(row, column_index, "likelihood")


def _parse_deeplabcut_table(table: Table) -> list[RawInstance]:
    """Returns the instances. The image path is in one column or, since version 2.2, in three."""
    individuals = [""] * len(table.column_names)
    if "bodyparts" not in table.column_names:
        individuals = table.rows[0].cells
        table = dataclasses.replace(table, rows=table.rows[1:])
    columns = _find_coordinate_columns(table, individuals)
    axes = [cell.lower() for cell in table.rows[1].cells]
    coords_index = axes.index("coords")
    following_indices = range(coords_index + 1, len(axes))
    path_indices = [
        coords_index,
        *itertools.takewhile(lambda index: not axes[index], following_indices),
    ]
    column_count = max(*path_indices, *(index for index, axis in enumerate(axes) if axis)) + 1
    # DeepLabCut stores the points that belong to no animal under the individual `single`.
    default_class = "animal" if "single" in individuals else ""

    instances = []
    labelled_images = set()
    for row in table.rows[2:]:
        location = table.format_location(row)
        if any(row.cells[column_count:]):
            reason = f"the row has more values than the header's {column_count} columns"
            hint = "With decimal commas, separate the cells by semicolons"
            raise InputError(location, reason, hint)
        triples_by_individual: dict[str, dict[str, tuple[float, float, float]]] = {}
        for (individual, keypoint), column_indices in columns.items():
            x, y = _parse_point(table, row, keypoint, column_indices)
            confidence = _parse_likelihood(table, row, axes, max(column_indices) + 1)
            triples_by_individual.setdefault(individual, {})[keypoint] = (x, y, confidence)
        image_name = "/".join(filter(None, (row.cells[index] for index in path_indices)))
        has_labelled_point = any(
            not math.isnan(x)
            for triples in triples_by_individual.values()
            for x, _, _ in triples.values()
        )
        if has_labelled_point:
            if not image_name:
                reason = "the row has points but no image"
                raise InputError(location, reason, "Fill in the image's path")
            if image_name in labelled_images:
                reason = f"{image_name} is labelled 2 times"
                raise InputError(location, reason, "Remove one of its rows")
            labelled_images.add(image_name)
        elif not image_name:
            continue
        for individual, triples in triples_by_individual.items():
            object_name = individual if individual == "single" else default_class
            instance = RawInstance(image_name, {}, object_name=object_name)
            instances.append(instance.parse_points(triples, triples.values()))
    return instances


def _check_no_unknown_group_column(table: Table) -> None:
    """Rejects a column such as `stud`: ignoring it would merge the points of two instances."""
    image_names = table.get_column_cells("image")
    image_count = len(set(image_names))
    known_columns = _POINT_COLUMNS | _CLASS_COLUMNS | _VISIBILITY_COLUMNS | _COMMENT_COLUMNS
    known_columns |= _CONFIDENCE_COLUMNS
    for index, name in enumerate(table.column_names):
        cells = [row.cells[index] for row in table.rows[1:]]
        is_measurement = any(is_number(cell) and not cell.isdigit() for cell in cells)
        if name in known_columns or is_measurement or not all(cells):
            continue
        group_count = len(set(zip(image_names, cells, strict=True)))
        # A column that differs in each row of every image is a row index or a keypoint index.
        if group_count > image_count and (group_count < len(cells) or image_count == 1):
            heading = table.rows[0].cells[index]
            reason = f"the column {heading!r} may distinguish an image's objects"
            raise InputError(table.path, reason, "If it does, name it object; if not, remove it")


def _find_column_indices(table: Table, names: set[str]) -> list[int]:
    return [table.get_column_index(name) for name in table.column_names if name in names]


def _is_hidden(cell: str) -> bool:
    return parse_number(cell) < MIN_CONFIDENCE if is_number(cell) else cell.lower() in _FALSE_VALUES


def _is_placeholder(point: Point, visibilities: list[str], confidences: list[str]) -> bool:
    """Returns whether a row's `point` is no label. A hidden one away from (0, 0) is a label."""
    if math.isnan(point[0]):
        return False
    fractions = [cell for cell in visibilities if is_number(cell) and parse_number(cell) % 1]
    is_visible = any(visibilities) and not any(map(_is_hidden, visibilities))
    return (
        point == (-1, -1)
        or (point[0] == point[1] <= 0 and (bool(fractions) or not is_visible))
        or any(map(_is_hidden, confidences + fractions))
    )


def _parse_point_table(table: Table) -> list[RawInstance]:
    """Returns the instances. The class and any of `_GROUP_COLUMNS` group an image's points."""
    group_indices = _find_column_indices(table, _GROUP_COLUMNS)
    class_indices = _find_column_indices(table, _CLASS_COLUMNS)
    status_indices = _find_column_indices(table, {"status"})
    visibility_indices = _find_column_indices(table, _VISIBILITY_COLUMNS)
    confidence_indices = _find_column_indices(table, _CONFIDENCE_COLUMNS)
    if not group_indices and len(set(table.get_column_cells("keypoint")) - {""}) > 1:
        _check_no_unknown_group_column(table)
    image_index = table.get_column_index("image")
    keypoint_index = table.get_column_index("keypoint")
    coordinate_indices = (table.get_column_index("x"), table.get_column_index("y"))
    shapes_by_key: dict[tuple[str, str], list[UngroupedShape]] = {}
    status_by_image: dict[str, EmptyStatus] = {}
    omitted_names = []
    for row in table.rows[1:]:
        image_name = row.cells[image_index]
        keypoint = row.cells[keypoint_index]
        point = _parse_point(table, row, keypoint, coordinate_indices)
        if not image_name or not (keypoint or math.isnan(point[0])):
            reason = f"the row's {'keypoint' if image_name else 'image'} is empty"
            raise InputError(table.format_location(row), reason, "Fill it in")
        visibilities = [row.cells[index] for index in visibility_indices]
        confidences = [row.cells[index] for index in confidence_indices]
        if _is_placeholder(point, visibilities, confidences):
            point = MISSING_POINT
            omitted_names.append(image_name)
        status = "".join(row.cells[index] for index in status_indices).lower()
        if status_by_image.get(image_name) is not EmptyStatus.UNLABELLED:
            status_by_image[image_name] = _EMPTY_STATUSES.get(status, EmptyStatus.UNLABELLED)
        class_name = " ".join(row.cells[index] for index in class_indices).strip()
        shapes = shapes_by_key.setdefault((image_name, class_name), [])
        if keypoint:
            group_id = tuple(row.cells[index] for index in group_indices)
            shapes.append(UngroupedShape(keypoint, point, group_id if any(group_id) else None))
    if omitted_names:
        message = "%s: left out %d points that are placeholders or have a low confidence (%s)"
        examples = format_names(list(dict.fromkeys(omitted_names)))
        _log.warning(message, table.path, len(omitted_names), examples)
    instances = []
    for (image_name, class_name), shapes in shapes_by_key.items():
        image_record = RawInstance(
            image_name, {}, object_name=class_name, empty_status=status_by_image[image_name]
        )
        instances += group_shapes(table.path, image_record, shapes)
    return instances


def _is_point_table_header(cells: list[str]) -> bool:
    return set(map(normalise_column_name, cells)) >= _POINT_COLUMNS and "bodyparts" not in cells


def _is_header(cells: list[str]) -> bool:
    return "bodyparts" in cells or "individuals" in cells or _is_point_table_header(cells)


def read_label_table(path: Path) -> tuple[str, list[RawInstance]]:
    """Returns `DEEPLABCUT_FORMAT` or `POINT_TABLE_FORMAT`, and the table's instances."""
    expected_header = f"the columns image,keypoint,x,y, or {_DEEPLABCUT_HEADER}"
    table = read_table(path, _is_header, expected_header)
    if _is_point_table_header(table.column_names):
        return POINT_TABLE_FORMAT, _parse_point_table(table)
    return DEEPLABCUT_FORMAT, _parse_deeplabcut_table(table)
