"""The config schema of the paper's experiment, and its three variants as packaged bases.

Users edit a `ConfigDict`, and `parse_config` turns that into the typed config that the code reads.
The defaults are the two-view experiment's. docs/settings.md explains each key.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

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
    override_config,
    require_range,
)
from metrology_core.validation import Expected, Schema

_MAX_EPOCHS = 10_000_000


def _check_distinct(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(set(values)) < len(values):
        raise ValueError("distinct values")
    return values


_DropoutRate = Annotated[float, *require_range(0, 0.9)]
_Tilts = Annotated[
    tuple[Annotated[float, *require_range(-30, 30)], ...],
    pydantic.Field(strict=False, min_length=1, max_length=8),
    pydantic.AfterValidator(_check_distinct),
    Expected("1 to 8 different angles within 30 degrees, such as (-5.0, 5.0)"),
]
_Widths = Annotated[
    tuple[Annotated[int, *require_range(1, 16_384)], ...],
    pydantic.Field(strict=False),
    Expected("whole numbers from 1 to 16,384, such as (64, 32)"),
]


class DataSection(Schema):
    """The board, and the source of its distance labels."""

    board: str = "chessboard:4x3"
    pitch_mm: Annotated[float, *require_range(0.001, 10_000)] = 10.0
    labels: Literal["measured", "nominal"] = "measured"


class CornersSection(Schema):
    """The parameters of OpenCV's `cornerSubPix`: the paper's Table 3."""

    half_window_px: Annotated[int, *require_range(1, 50)] = 1
    iterations: PositiveInt = 30
    epsilon: NonNegativeFloat = 1e-9


class RigSection(Schema):
    """The simulated rig, which an experiment on the user's photos ignores."""

    positions: Annotated[int, *require_range(2, 2000)] = 119
    tilts_deg: _Tilts = (0.0,)
    irregular_px: Annotated[float, *require_range(0, 2)] = 0.5
    misprint_mm: Annotated[float, *require_range(0, 2)] = 0.02
    blur_px: Annotated[float, *require_range(0.3, 5)] = 0.6
    seed: Seed = 0


class ModelSection(Schema):
    """The distance network: the paper's Table 2."""

    widths: _Widths = (1024, 512, 256, 128, 64, 32)
    dropout: _DropoutRate = 0.0
    batch_norm: bool = False


class TrainingSection(Schema):
    """The optimisation: the paper's Table 2, which gives no learning rate or schedule."""

    epochs: int = 5000
    batch_size: Annotated[int, *require_range(2, 65_536)] = 1024
    optimiser: Literal["rmsprop", "adam"] = "rmsprop"
    learning_rate: NonNegativeFloat = 6e-3
    restart_factor: Annotated[float, *require_range(0, 1)] = 1.0
    snapshots: Annotated[int, *require_range(1, 20)] = 5
    l2: NonNegativeFloat = 0.0

    @pydantic.model_validator(mode="after")
    def _check_epochs(self) -> Self:
        if not self.snapshots <= self.epochs <= _MAX_EPOCHS:
            expected = f"a value from {self.snapshots} to {_MAX_EPOCHS:,}"
            raise build_setting_error("training.epochs", self.epochs, expected)
        return self


class StudySection(Schema):
    """The cross-validation, and the side studies of the split and the regularisers."""

    folds: Annotated[int, *require_range(2, 100)] = 10
    random_folds: PositiveInt = 10
    position_folds: NonNegativeInt = 10
    regulariser_folds: NonNegativeInt = 10
    regulariser_epochs: Annotated[int, *require_range(0, _MAX_EPOCHS)] = 0
    dropout: _DropoutRate = 0.1
    l2: NonNegativeFloat = 1e-4


class RuntimeSection(Schema):
    """Settings that change no result, and so may differ when a run is resumed."""

    checkpoint_every: PositiveInt = 500
    loader: LoaderName = "tfdata"


class ExperimentConfig(ConfigSchema):
    """The config of the distance network's experiment."""

    seed: Seed = 0
    data: DataSection = DataSection()
    corners: CornersSection = CornersSection()
    rig: RigSection = RigSection()
    model: ModelSection = ModelSection()
    training: TrainingSection = TrainingSection()
    study: StudySection = StudySection()
    runtime: RuntimeSection = RuntimeSection()


def parse_config(
    config: ConfigDict | ExperimentConfig, overrides: Mapping[str, Any] | None = None
) -> ExperimentConfig:
    """Returns `config`, with dotted `overrides`, validated. A missing key takes its default."""
    return ExperimentConfig.from_flat_dict({**flatten_config(config), **(overrides or {})})


def two_views() -> ConfigDict:
    """Returns the experiment of the paper's section 3.1.1."""
    return ExperimentConfig().to_config_dict()


def ten_views() -> ConfigDict:
    """Returns the experiment of section 3.1.2, which also tilts the table at each position."""
    overrides = {
        "rig.positions": 44,
        "rig.tilts_deg": (-10.0, -5.0, 0.0, 5.0, 10.0),
        "training.epochs": 300_000,
        "training.optimiser": "adam",
    }
    return override_config(two_views(), overrides)


def nominal() -> ConfigDict:
    """Returns the experiment of section 3.2, whose labels are a perfect board's distances."""
    return override_config(two_views(), {"data.labels": "nominal"})


# Each experiment's builder, and the epochs of its short form.
_EXPERIMENTS = {
    "planar_two_views": (two_views, 40),
    "planar_ten_views": (ten_views, 80),
    "planar_nominal": (nominal, 40),
}
# A short run gains from ever lower peaks. A long one would then fit the corners' noise.
SHORT_TRAINING_OVERRIDES = {"training.restart_factor": 0.35}
_SHORT_STUDY_OVERRIDES = {"study.position_folds": 2, "study.regulariser_folds": 1}
BASES = tuple(f"{name}{suffix}" for name in _EXPERIMENTS for suffix in ("", "_short"))


def get_config(name: str) -> ConfigDict:
    """Returns one of `BASES`. A short form has few epochs, and few folds in its side studies."""
    check_base_name(name, BASES)
    build_config, short_epochs = _EXPERIMENTS[name.removesuffix("_short")]
    if name.endswith("_short"):
        overrides = SHORT_TRAINING_OVERRIDES | _SHORT_STUDY_OVERRIDES
        overrides["training.epochs"] = short_epochs
        return override_config(build_config(), overrides)
    return build_config()
