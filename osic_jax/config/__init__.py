"""Configs. Users write a ConfigDict; inside, it is a flat dictionary of checked `Values`."""

from osic_jax.config.keys import KEYS, Role
from osic_jax.config.loading import bundled_names, load_config
from osic_jax.config.values import (
    Values,
    check_together,
    data_options,
    data_options_of,
    defaults,
    flatten,
    nest,
    parse,
)

__all__ = [
    "KEYS",
    "Role",
    "Values",
    "bundled_names",
    "check_together",
    "data_options",
    "data_options_of",
    "defaults",
    "flatten",
    "load_config",
    "nest",
    "parse",
]
