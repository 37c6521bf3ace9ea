from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from metrology_core import validation
from metrology_core.errors import InputError
from metrology_core.io.toml_files import read_toml
from tests.fuzzing import fuzz_reader


class PartSchema(validation.CaseInsensitiveSchema):
    size: validation.PositiveNumber
    points: Annotated[np.ndarray, validation.ArrayShape((-1, 2))] | None = None
    tolerance: validation.NonNegativeNumber | None = None
    count: Annotated[int, pydantic.Field(ge=1, le=5), validation.Expected("1 to 5")] = 1


class GroupSchema(validation.CaseInsensitiveSchema):
    of: validation.Names


class DocumentSchema(validation.CaseInsensitiveSchema):
    format_version: int | float
    unit: Annotated[Literal["mm", "px"], validation.LOWER_CASE]
    group: GroupSchema
    parts: Annotated[dict[str, PartSchema], pydantic.Field(min_length=1, max_length=3)]


DOCUMENT = {"format_version": 1, "unit": "mm", "group": {"of": "a"}, "parts": {"A": {"size": 1}}}


def parse_document(values, location="a.toml"):
    validation.check_format_version(values, location, 1, "package")
    return validation.validate_mapping(DocumentSchema, values, location)


def get_error_message(values):
    with pytest.raises(InputError) as raised:
        parse_document(values)
    return str(raised.value)


def test_keywords_and_keys_are_case_insensitive_but_table_names_keep_their_case():
    document = parse_document(DOCUMENT | {"unit": " PX", "parts": {"A": {"Size": 2}}})
    assert (document.unit, document.group.of, document.parts["A"].size) == ("px", ("a",), 2.0)


@pytest.mark.parametrize(
    ("part", "expected_message"),
    [
        ({}, "size is missing. Add it, as a number"),
        ({"Size": "1"}, "Size is '1'. Give a number, with no quotes or unit."),
        ({"size": True}, "size is True. Give a number"),
        ({"size": float("nan")}, "size is nan. Give a number"),
        ({"size": 1e9}, "size is 1000000000.0. Give a number"),
        ({"size": 0}, "size is 0. Give a number above 0."),
        ({"size": 1, "tolerance": -1}, "tolerance is -1. Give 0 or more."),
        ({"size": 1, "count": 6}, "count is 6. Give 1 to 5."),
        ({"size": 1, "points": [1]}, "points is [1]. Give some lists of 2 numbers"),
        ({"siz": 1}, "siz is not a known key. Write size, or remove it."),
        ({"size": 1, "\ud800": 1}, "\\ud800 is not a known key. Remove it."),
        ({"size": 1, "SIZE": 1}, "SIZE occurs twice"),
    ],
)
def test_error_names_file_dotted_key_value_and_hint(part, expected_message):
    message = get_error_message(DOCUMENT | {"parts": {"A": part}})
    assert message.startswith(f"a.toml: parts.A.{expected_message}")


def test_too_many_tables_error_states_limit():
    parts = {name: {"size": 1} for name in "ABCD"}
    assert "parts has 4 entries, and the limit is 3" in get_error_message(
        DOCUMENT | {"parts": parts}
    )


def test_newer_format_is_reported_before_its_unknown_keys():
    message = get_error_message(DOCUMENT | {"format_version": 2, "new_key": 1})
    assert "format 2 is not supported" in message
    assert "Upgrade package" in message


def test_mutated_toml_file_is_valid_or_rejected(tmp_path):
    def check_document(path):
        for part in parse_document(read_toml(path).unwrap(), path).parts.values():
            assert np.isfinite(part.size)
            assert part.points is None or np.isfinite(part.points).all()

    path = tmp_path / "a.toml"
    path.write_text(
        'format_version = 1\nUnit = "MM"\ngroup.of = ["a", "b"]\n'
        "[parts.a]  # note\nsize = 1.5\npoints = [[1, 2], [3, 4e1]]\n"
    )
    fuzz_reader(path, check_document)
