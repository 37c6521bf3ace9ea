"""Strict pydantic schemas, and the conversion of their errors to `InputError`.

Importing pydantic is slow, so `--help` must not import this module.
"""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from metrology_core.errors import InputError, check_version

_MAX_MAGNITUDE = 1e9
_KEY_ERROR = "invalid_key"
_MISSING_ERRORS = ("missing", "missing_argument", "missing_keyword_only_argument")
_UNKNOWN_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")
# What to give instead, by pydantic's error type. Placeholders are keys of the error's context.
_EXPECTED_BY_ERROR = {
    "bool_type": "true or false",
    "dict_type": "a table",
    "finite_number": "a finite number",
    "float_type": "a number, with no quotes or unit",
    "greater_than": "a number above {gt:,.10g}",
    "greater_than_equal": "{ge:,.10g} or more",
    "int_type": "an integer",
    "less_than": "a number below {lt:,.10g}",
    "less_than_equal": "{le:,.10g} or less",
    "list_type": "a list in [ ]",
    "literal_error": "{expected}",
    "model_type": "a table",
    "string_type": "text in quotes",
    "too_short": "at least {min_length:,}",
    "value_error": "{error}",
}
_EXPECTED_BY_TYPE: dict[object, str] = {
    bool: "true or false",
    float: "a number",
    int: "an integer",
    list: "a list in [ ]",
    str: "text in quotes",
}


@dataclasses.dataclass(frozen=True)
class Expected:
    """`Annotated` metadata: if any check before it fails, the hint is "Give `description`"."""

    description: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: pydantic.GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.custom_error_schema(
            handler(source), "value_error", custom_error_context={"error": self.description}
        )


def _describe_field(field: FieldInfo) -> str:
    """Returns the values that `field` accepts, as a noun phrase, or "" if that is not known."""
    for metadata in reversed(field.metadata):
        if isinstance(metadata, Expected | ArrayShape):
            return metadata.description
    origin = get_origin(field.annotation)
    if origin is Literal:
        return " or ".join(map(str, get_args(field.annotation)))
    return _EXPECTED_BY_TYPE.get(origin or field.annotation, "")


def _build_key_error(key: object, problem: str, hint: str) -> PydanticCustomError:
    # pydantic fails on a context that is not valid Unicode, which a JSON key need not be.
    printable_key = str(key).encode(errors="backslashreplace").decode()
    context = {"key": printable_key, "problem": problem, "hint": hint}
    return PydanticCustomError(_KEY_ERROR, "{key} {problem}", context)


class Schema(pydantic.BaseModel):
    """An immutable table that rejects unknown keys and converts no type but `int` to `float`."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    @classmethod
    def _normalise_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        """Reports unknown keys before missing ones, since a misspelt key causes both errors."""
        if not isinstance(values, dict):
            return values
        values = cls._normalise_keys(values)
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        unknown_keys = values.keys() - fields.keys()
        if unknown_keys and cls.model_config["extra"] == "forbid":
            key = min(map(str, unknown_keys))
            matches = difflib.get_close_matches(key, fields, 1)
            hint = f"Write {matches[0]}, or remove it" if matches else "Remove it"
            raise _build_key_error(key, "is not a known key", hint)
        for key, field in fields.items():
            if field.is_required() and key not in values:
                description = _describe_field(field)
                hint = f"Add it, as {description}" if description else "Add it"
                raise _build_key_error(key, "is missing", hint)
        return values


class CaseInsensitiveSchema(Schema):
    """A table that users edit, whose keys may be in any letter case."""

    @classmethod
    def _normalise_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        normalised: dict[str, Any] = {}
        for key, value in values.items():
            if key.lower() in normalised:
                raise _build_key_error(key, "occurs twice, in different letter case", "Keep one")
            normalised[key.lower()] = value
        return normalised


def _normalise_keyword(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _wrap_string(value: object) -> object:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


# Not `type` statements: pydantic would hide their metadata from `_describe_field`.
Number = Annotated[
    float,
    pydantic.Field(gt=-_MAX_MAGNITUDE, lt=_MAX_MAGNITUDE, allow_inf_nan=False),
    Expected("a number, with no quotes or unit"),
]
PositiveNumber = Annotated[Number, pydantic.Field(gt=0)]
NonNegativeNumber = Annotated[Number, pydantic.Field(ge=0)]
Text = Annotated[str, pydantic.AfterValidator(str.strip)]
Names = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(_wrap_string), Expected('names, such as ["a", "b"]')
]
LOWER_CASE = pydantic.BeforeValidator(_normalise_keyword)


@dataclasses.dataclass(frozen=True)
class ArrayShape:
    """`Annotated` metadata that converts nested lists of bounded numbers to a float64 array.

    Attributes:
        shape: The required shape; -1 allows any length along an axis.
    """

    shape: tuple[int, ...]

    @property
    def description(self) -> str:
        lengths = ("some" if length == -1 else str(length) for length in self.shape)
        return f"{' lists of '.join(lengths)} numbers in [ ]"

    def _convert_lists(self, value: object) -> np.ndarray:
        try:
            array = np.array(value, float)
        except (ValueError, TypeError, OverflowError):
            raise ValueError(self.description) from None
        has_shape = array.ndim == len(self.shape) and all(
            expected in (-1, actual)
            for expected, actual in zip(self.shape, array.shape, strict=True)
        )
        if not (has_shape and (np.abs(array) < _MAX_MAGNITUDE).all()):
            raise ValueError(self.description)
        return array

    def __get_pydantic_core_schema__(
        self, source: Any, handler: pydantic.GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._convert_lists)


def _find_keys(path: Sequence[int | str], values: object) -> tuple[list[str], object]:
    """Returns the keys along pydantic's error `path`, as written in `values`, and their value.

    The path ends at a list, and the labels that pydantic adds for a union's members are skipped.
    """
    keys = []
    for part in path:
        if not isinstance(values, Mapping):
            break
        spellings = [part] if part in values else [k for k in values if str(k).lower() == part]
        if spellings:
            keys.append(str(spellings[0]))
            values = values[spellings[0]]
    return keys, values


def _describe_error(details: ErrorDetails, values: object, prefix: str) -> tuple[str, str]:
    """Returns the reason and the hint for one of pydantic's errors in `values`."""
    error_type = details["type"]
    context = details.get("ctx", {})
    keys, value = _find_keys(details["loc"], values)
    if error_type == _KEY_ERROR:
        keys.append(context["key"])
    elif error_type in _MISSING_ERRORS and isinstance(value, Mapping):
        keys.append(str(details["loc"][-1]))
    key = ".".join(filter(None, [prefix, *keys]))[:200] or "the content"
    if error_type == _KEY_ERROR:
        return f"{key} {context['problem']}", context["hint"]
    if error_type in _MISSING_ERRORS and isinstance(value, Mapping):
        return f"{key} is missing", "Add it"
    if error_type in _UNKNOWN_ERRORS:
        return f"{key} is not a known key", "Remove it"
    if error_type == "too_long":
        length = context["actual_length"] or len(details["input"])
        reason = f"{key} has {length:,} entries, and the limit is {context['max_length']:,}"
        return reason, "Remove some, or split the file"
    template = _EXPECTED_BY_ERROR.get(error_type)
    hint = f"Give {template.format(**context)}" if template else details["msg"]
    return f"{key} is {value!r:.60}", hint


def convert_validation_error(
    error: pydantic.ValidationError, values: object, location: object, prefix: str = ""
) -> InputError:
    """Returns an `InputError` that names the dotted key, value and hint of the first failure.

    Args:
        error: The error that validating `values` raised.
        values: The mapping that was validated.
        location: The file or other source of `values`.
        prefix: The dotted key of `values` within that source.
    """
    return InputError(location, *_describe_error(error.errors()[0], values, prefix))


def validate_mapping[Model: pydantic.BaseModel](
    schema: type[Model], values: object, location: object, prefix: str = ""
) -> Model:
    """Returns `values` as a `schema`, or raises the result of `convert_validation_error`."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        raise convert_validation_error(error, values, location, prefix) from error


class _VersionedSchema(CaseInsensitiveSchema, extra="ignore"):
    format_version: Annotated[int | float, Expected("a number, such as 1")]


def check_format_version(values: object, location: object, version: int, package: str) -> None:
    """Raises `InputError` unless the `format_version` key of `values` equals `version`.

    Call it before `validate_mapping`, which would report a newer format's keys as unknown.
    """
    stored_version = validate_mapping(_VersionedSchema, values, location).format_version
    check_version(location, stored_version, version, package)
