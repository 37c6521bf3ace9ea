"""Loads configs as `ConfigDict`s, and validates them into typed, immutable schemas."""

import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from absl import flags
from ml_collections import ConfigDict, config_flags

from metrology_core.errors import InputError
from metrology_core.io.workdir import flatten_mapping
from metrology_core.validation import Expected, Schema, validate_mapping

_ERROR_LOCATION = "invalid setting"


def require_range(low: float, high: float) -> tuple[object, ...]:
    """Returns `Annotated` metadata that accepts values from `low` to `high`, inclusive."""
    return pydantic.Field(ge=low, le=high), Expected(f"a value from {low:,} to {high:,}")


def require_minimum(low: float) -> tuple[object, ...]:
    """Returns `Annotated` metadata that accepts integers from `low` upwards."""
    return pydantic.Field(ge=low), Expected(f"an integer of at least {low}")


# Not `type` statements, whose metadata pydantic would hide from the error messages.
Seed = Annotated[int, *require_range(0, 2**31 - 1)]
PositiveInt = Annotated[int, *require_minimum(1)]
NonNegativeInt = Annotated[int, *require_minimum(0)]
NonNegativeFloat = Annotated[
    float, pydantic.Field(ge=0, allow_inf_nan=False), Expected("a finite number of at least 0")
]
LoaderName = Literal["tfdata", "memory"]


def _unflatten_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the nested dictionaries that the dotted keys of `values` describe."""
    nested: dict[str, Any] = {}
    for dotted_key, value in values.items():
        *section_names, key = dotted_key.split(".")
        section = nested
        for name in section_names:
            section = section.setdefault(name, {})
        section[key] = value
    return nested


class ConfigSchema(Schema):
    """A whole config, whose attribute paths are the keys of `--config.key=value`."""

    @classmethod
    def from_flat_dict(cls, values: Mapping[str, Any]) -> Self:
        """Validates `values`, by dotted key. A missing key takes its default."""
        return validate_mapping(cls, _unflatten_mapping(values), _ERROR_LOCATION, "config")

    def to_config_dict(self) -> ConfigDict:
        """Returns a copy whose values can be assigned, but whose keys are locked."""
        return ConfigDict(self.model_dump()).lock()


def build_setting_error(key: str, value: object, expected: str) -> InputError:
    """Returns the error for a `value` that another setting rules out."""
    return InputError(_ERROR_LOCATION, f"config.{key} is {value!r}", f"Give {expected}")


def flatten_config(config: ConfigDict | Schema) -> dict[str, Any]:
    """Returns the values of `config` by dotted key."""
    return flatten_mapping(config.model_dump() if isinstance(config, Schema) else config.to_dict())


def override_config(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with `overrides`, whose dotted keys must exist in it."""
    copy = ConfigDict(config.to_dict()).lock()
    copy.update_from_flattened_dict(overrides)
    return copy


def get_result_settings(config: Schema, *excluded_keys: str) -> dict[str, Any]:
    """Returns the settings that determine a result, without the top-level `excluded_keys`."""
    return config.model_dump(exclude={"runtime", *excluded_keys})


def check_base_name(name: str, base_names: Sequence[str]) -> None:
    """Raises `InputError` unless `name` is in `base_names`."""
    if name not in base_names:
        raise InputError(name, "there is no such config", f"Give one of {', '.join(base_names)}")


def load_config(
    name: str,
    overrides: Sequence[str],
    get_base: Callable[[str], ConfigDict],
    base_names: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
) -> ConfigDict:
    """Returns a packaged base or a file's `get_config()`, with command-line overrides applied.

    Args:
        name: A file's path, or one of `base_names`.
        overrides: The `--config.key=value` flags.
        get_base: Returns the packaged base of a name.
        base_names: The names that `get_base` accepts.
        defaults: Values by dotted key, added where the config lacks them so that flags may set
            them.
    """
    if name not in base_names and not Path(name).is_file():
        hint = f"Give a config file's path, or one of {', '.join(base_names)}"
        raise InputError(name, "there is no such config", hint)
    argv = ["", *overrides]
    flag_values = flags.FlagValues()
    try:
        # DEFINE_config_file calls `load_module`, which Python 3.15 has removed.
        config = get_base(name) if name in base_names else runpy.run_path(name)["get_config"]()
        config = ConfigDict(_unflatten_mapping({**(defaults or {}), **flatten_config(config)}))
        config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
        unknown_arguments = flag_values(argv)[1:]
    except Exception as error:  # the file is the user's program, and may raise anything
        reason = " ".join(str(error).strip().rstrip(".").split()) or repr(error)
        hint = "Check the config file and each --config.key=value against docs/settings.md"
        raise InputError(name, reason, hint) from error
    if unknown_arguments:
        raise InputError(unknown_arguments[0], "this argument is not known", "See --help")
    return config
