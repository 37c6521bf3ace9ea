"""Each method's config schema, and the files in configs/."""

import runpy
from pathlib import Path

import pytest

from diss_jax import configs
from metrology_core.config import flatten_config
from metrology_core.errors import InputError
from planar_jax import configs as planar_configs

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
PLANAR_BASES = [name for name in planar_configs.BASES if not name.endswith("_short")]


def parse_flags(name, *flags):
    return configs.parse_config(configs.load_config_with_flags(name, flags))


@pytest.mark.parametrize("name", [*configs.BASES, *PLANAR_BASES])
def test_config_file_equals_packaged_base_and_assigns_every_hyperparameter(name):
    path = CONFIG_DIRECTORY / f"{name}.py"
    base = (configs if name in configs.BASES else planar_configs).get_config(name)
    assert runpy.run_path(str(path))["get_config"]().to_dict() == base.to_dict()
    source = path.read_text(encoding="utf-8")
    assert f"--config=configs/{name}.py" in source
    unassigned_keys = {
        key
        for key in flatten_config(base)
        if not key.startswith("runtime.") and f"config.{key} = " not in source
    }
    assert unassigned_keys <= {"studs.seed", "rig.seed", "data.max_unlabelled"}


def test_misspelt_base_is_rejected():
    with pytest.raises(InputError, match=r"alpha5.*alpha05"):
        configs.get_config("alpha5")


def test_base_holds_only_keys_of_its_method():
    assert "precise" not in configs.get_config("alpha05")
    assert not {"pretext", "regression"} & set(configs.get_config("precise"))
    assert list(configs.get_config("precise").model) == ["precision"]


@pytest.mark.parametrize("base", ["default", *configs.BASES])
@pytest.mark.parametrize("method", ["sl", "diss", "precise"])
def test_method_flag_selects_schema_and_keeps_shared_values(base, method):
    flags = [
        "--config.regression.epochs=7",
        f"--config.method={method}",
        "--config.precise.steps=70",
    ]
    config = parse_flags(base, *flags)
    original = configs.parse_config(configs.get_config(base))
    assert config.method == method
    assert (config.data, config.studs, config.runtime) == (
        original.data,
        original.studs,
        original.runtime,
    )
    if method == "precise":
        assert config.precise.steps == 70 and not hasattr(config, "regression")
    else:
        assert config.regression.epochs == 7 and not hasattr(config, "precise")


def test_assigning_method_in_python_selects_its_defaults():
    config = configs.get_config("fast")
    config.method = "sl"
    assert configs.parse_config(config).regression == configs.RegressionSection()


@pytest.mark.parametrize(
    ("base", "overrides", "message"),
    [
        ("alpha05", {"pretext.orders": 1}, r"config\.pretext\.orders is 1\..*from 2 to 1,000"),
        ("alpha05", {"pretext.update": 1}, r"pretext\.update is not a known key.*updates"),
        ("alpha05", {"regression.learning_rate": float("nan")}, "learning_rate is nan"),
        ("alpha05", {"model.extractor_widths": (8, 0, 8)}, "3 positive integers"),
        ("alpha05", {"studs.alpha": 0.001}, r"studs\.alpha is 0\.001.*from 0\.002 to 1"),
        ("alpha05", {"precise.flip_pairs": "tip:tip"}, "--flip_pairs.*flip nothing"),
        ("precise", {"data.input_px": 100}, r"input_px is 100.*multiple of 8"),
        ("precise", {"precise.optimiser": "sgd"}, r"optimiser is 'sgd'.*muon.*adam"),
    ],
)
def test_invalid_value_error_names_key_and_accepted_values(base, overrides, message):
    with pytest.raises(InputError, match=message):
        configs.parse_config(configs.get_config(base), overrides)
