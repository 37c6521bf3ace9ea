"""Each method's config schema, with its defaults and limits, and the packaged base configs.

Users edit a `ConfigDict`, and `parse_config` turns that into the typed config that the code reads.
docs/settings.md explains each key.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from ml_collections import ConfigDict

from metrology_core.config import (
    ConfigSchema,
    LoaderName,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Seed,
    build_setting_error,
    check_base_name,
    flatten_config,
    load_config,
    override_config,
    require_minimum,
    require_range,
)
from metrology_core.errors import InputError
from metrology_core.validation import Expected, Schema

STUD_TYPES = ("N", "P", "S", "T", "B")
_ALPHA_BY_BASE = {"alpha05": 0.05, "alpha10": 0.1, "alpha20": 0.2, "alpha40": 0.4}
BASES = ("precise", "fast", *_ALPHA_BY_BASE)
_BASE_NAMES = ("default", *BASES)
_MIN_TILE_PX = 23  # the smallest input that leaves the extractor one feature

_BatchSize = Annotated[int, *require_range(1, 4096)]
_ImageCount = Annotated[int, *require_range(1, 2_000_000)]
_TwoWidths = Annotated[
    tuple[PositiveInt, PositiveInt],
    pydantic.Field(strict=False),
    Expected("2 positive integers, such as (32, 48)"),
]
_ThreeWidths = Annotated[
    tuple[PositiveInt, PositiveInt, PositiveInt],
    pydantic.Field(strict=False),
    Expected("3 positive integers, such as (16, 32, 32)"),
]


class DataSection(Schema):
    """The images that a network receives."""

    input_px: Annotated[int, *require_range(3 * _MIN_TILE_PX, 1024)] = 128
    max_unlabelled: _ImageCount = 2000


class StudsSection(Schema):
    """The rendered data set, which training on the user's files ignores."""

    types: str = ",".join(STUD_TYPES)
    alpha: float = _ALPHA_BY_BASE["alpha05"]
    unlabelled: _ImageCount = 500
    test: Annotated[int, *require_range(1, 20_000)] = 100
    mm_per_px: Annotated[float, *require_range(0.05, 1)] = 0.25
    seed: Seed = 0

    @property
    def type_names(self) -> list[str]:
        """The distinct stud types to render, in upper case."""
        return list(dict.fromkeys(name.strip().upper() for name in self.types.split(",")))

    @property
    def labelled_count(self) -> int:
        """The number of labelled studs, m_t in equation 11."""
        return round(self.alpha * self.unlabelled)

    @pydantic.model_validator(mode="after")
    def _check_alpha_and_types(self) -> Self:
        min_alpha = 1 / self.unlabelled
        if not min_alpha <= self.alpha <= 1:
            raise build_setting_error("studs.alpha", self.alpha, f"a value from {min_alpha} to 1")
        if not set(self.type_names) <= set(STUD_TYPES):
            raise build_setting_error("studs.types", self.types, f"some of {','.join(STUD_TYPES)}")
        return self


class ModelSection(Schema):
    """The network settings that all methods share."""

    precision: Literal["float32", "bfloat16"] = "float32"


class RuntimeSection(Schema):
    """Settings that change no result, and so may differ when a run is resumed."""

    checkpoint_every: PositiveInt = 500
    loader: LoaderName = "tfdata"
    cache_dir: str = ""
    workers: NonNegativeInt = 0
    members: NonNegativeInt = 0


class _SharedConfig(ConfigSchema):
    seed: Seed = 0
    data: DataSection = DataSection()
    studs: StudsSection = StudsSection()
    runtime: RuntimeSection = RuntimeSection()


class DissModelSection(ModelSection):
    """The channel counts of the paper's extractor E and regressor R."""

    extractor_widths: _ThreeWidths = (16, 32, 32)
    regressor_widths: _ThreeWidths = (32, 32, 32)


class PretextSection(Schema):
    """The hyperparameters of Algorithm 1."""

    updates: PositiveInt = 1000
    batch_size: _BatchSize = 16
    pair_batch_size: _BatchSize = 4
    orders: Annotated[int, *require_range(2, 1000)] = 50
    tile_px: int = 39
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: NonNegativeFloat = 3e-3
    momentum: Annotated[float, *require_range(0, 0.999)] = 0.5
    adversary: Literal["alternating", "reversal"] = "alternating"
    adversary_weight: NonNegativeFloat = 1.0
    discriminator_width: PositiveInt = 64


class RegressionSection(Schema):
    """The hyperparameters of Algorithm 2."""

    epochs: PositiveInt = 80
    frozen_epochs: NonNegativeInt = 15
    halving_epochs: PositiveInt = 50
    batch_size: _BatchSize = 8
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: NonNegativeFloat = 2e-3
    weight_decay: NonNegativeFloat = 20.0


class DissConfig(_SharedConfig):
    """The config of DISS, and of the three baselines in the paper's Table 1."""

    method: Literal["diss", "sl", "rss", "nrss"] = "diss"
    model: DissModelSection = DissModelSection()
    pretext: PretextSection = PretextSection()
    regression: RegressionSection = RegressionSection()

    @pydantic.model_validator(mode="after")
    def _check_tile_size(self) -> Self:
        max_tile_px = self.data.input_px // 3
        if not _MIN_TILE_PX <= self.pretext.tile_px <= max_tile_px:
            expected = f"a value from {_MIN_TILE_PX} to {max_tile_px}"
            raise build_setting_error("pretext.tile_px", self.pretext.tile_px, expected)
        return self


class PreciseSection(Schema):
    """The hyperparameters of the precise method."""

    steps: Annotated[int, *require_minimum(10)] = 2000
    batch_size: Annotated[int, *require_range(4, 4096)] = 12
    optimiser: Literal["muon", "adam"] = "muon"
    learning_rate: NonNegativeFloat = 0.02
    weight_decay: NonNegativeFloat = 0.1
    averaging: Annotated[float, *require_range(0, 1)] = 0.99
    widths: _TwoWidths = (32, 48)
    depth: Annotated[int, *require_range(0, 8)] = 2
    views: Annotated[int, *require_range(0, 8)] = 4
    template_views: Annotated[int, *require_range(0, 8)] = 0
    rounds: Annotated[int, *require_range(1, 6)] = 3
    augmentation: Annotated[float, *require_range(0, 2)] = 1.0
    flip_pairs: str = ""
    templates: bool = True
    template_steps: Annotated[int, *require_range(1, 6)] = 3
    anchors: bool = True
    scale: Annotated[float, *require_range(0, 1)] = 0.0
    renders: Annotated[int, *require_range(4, 4096)] = 300

    def get_flip_permutation(self, keypoints: Sequence[str]) -> tuple[int, ...]:
        """Returns each keypoint's index after a horizontal flip, or () if flips are off."""
        if not self.flip_pairs.strip():
            return ()
        permutation = list(range(len(keypoints)))
        for pair in self.flip_pairs.strip().split(","):
            names = [name.strip() for name in pair.split(":")]
            if len(names) != 2 or not set(names) <= set(keypoints):
                reason = f"{pair!r} is not two of {', '.join(keypoints)} with a colon between"
                hint = "Write left:right, or tip:tip if none swap"
                raise InputError("--flip_pairs", reason, hint)
            first, second = map(keypoints.index, names)
            if permutation[first] != first or permutation[second] != second:
                raise InputError("--flip_pairs", f"{pair!r} repeats a keypoint", "Name each once")
            permutation[first] = second
            permutation[second] = first
        return tuple(permutation)


class PreciseConfig(_SharedConfig):
    """The config of the precise method."""

    method: Literal["precise"] = "precise"
    model: ModelSection = ModelSection()
    precise: PreciseSection = PreciseSection()

    @pydantic.model_validator(mode="after")
    def _check_input_size(self) -> Self:
        if self.data.input_px % 8:
            raise build_setting_error("data.input_px", self.data.input_px, "a multiple of 8")
        return self


Config = DissConfig | PreciseConfig

_SCHEMA_BY_METHOD: dict[str, type[Config]] = {
    method: schema
    for schema in get_args(Config)
    for method in get_args(schema.model_fields["method"].annotation)
}
# The keys of all methods together.
_DEFAULTS = {
    key: value for schema in get_args(Config) for key, value in flatten_config(schema()).items()
}


def get_unused_keys(method: str) -> set[str]:
    """Returns the dotted keys that belong only to methods other than `method`."""
    return _DEFAULTS.keys() - flatten_config(_SCHEMA_BY_METHOD[method]()).keys()


def parse_config(config: ConfigDict | Config, overrides: Mapping[str, Any] | None = None) -> Config:
    """Returns `config`, with dotted `overrides`, validated by the schema that `method` selects.

    Any config can change its method: the keys of other methods are dropped, and missing keys take
    their defaults.
    """
    values = {**flatten_config(config), **(overrides or {})}
    method = values.get("method")
    if not isinstance(method, str) or method not in _SCHEMA_BY_METHOD:
        raise build_setting_error("method", method, f"one of {', '.join(_SCHEMA_BY_METHOD)}")
    unused_values = {key: values.pop(key, None) for key in get_unused_keys(method)}
    if unused_values.get("precise.flip_pairs"):
        reason = f"the method is {method}, and the paper's methods flip nothing"
        raise InputError("--flip_pairs", reason, "Leave out --config")
    return _SCHEMA_BY_METHOD[method].from_flat_dict(values)


def parse_diss_config(
    config: ConfigDict | Config, overrides: Mapping[str, Any] | None = None
) -> DissConfig:
    """Returns `parse_config`'s result for DISS, or for the baseline that `overrides` names."""
    parsed = parse_config(config, {"method": "diss", **(overrides or {})})
    assert isinstance(parsed, DissConfig)
    return parsed


def published(alpha: float) -> ConfigDict:
    """Returns DISS as published, on the five rendered stud types."""
    return override_config(DissConfig().to_config_dict(), {"studs.alpha": alpha})


def precise() -> ConfigDict:
    """Returns the precise method; without the user's files, on the five types at alpha 5%."""
    overrides = {"data.max_unlabelled": 600, "runtime.checkpoint_every": 1000}
    return override_config(PreciseConfig().to_config_dict(), overrides)


def fast() -> ConfigDict:
    """Returns the precise method with no shifted views and one template step."""
    return override_config(precise(), {"precise.views": 0, "precise.template_steps": 1})


def get_config(name: str = "default") -> ConfigDict:
    """Returns one of `BASES`, or for `default` the `precise` base on one stud type."""
    check_base_name(name, _BASE_NAMES)
    if name in _ALPHA_BY_BASE:
        return published(_ALPHA_BY_BASE[name])
    if name == "default":
        return override_config(precise(), {"studs.types": "S"})
    return fast() if name == "fast" else precise()


def load_config_with_flags(name: str, flags: Sequence[str]) -> ConfigDict:
    """Returns the base or file `name`, with `--config.key=value` flags applied.

    The result holds every method's keys, since a flag may change the method.
    """
    return load_config(name, flags, get_config, _BASE_NAMES, _DEFAULTS)
