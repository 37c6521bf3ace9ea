"""Selects the method that a config names. No other module imports both methods."""

from typing import Any

from diss_jax.configs import Config, DissConfig, PreciseConfig
from diss_jax.methods.base import Method
from diss_jax.methods.diss.method import DissMethod
from diss_jax.methods.precise.method import PreciseMethod

_METHOD_BY_SCHEMA: dict[type[Config], Method[Any]] = {
    DissConfig: DissMethod(),
    PreciseConfig: PreciseMethod(),
}


def get_method(config: Config) -> Method[Config]:
    """Returns the method whose schema `config` has."""
    return _METHOD_BY_SCHEMA[type(config)]
