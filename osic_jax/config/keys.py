"""What a config key is: its default, its meaning, its valid values, and whether it may change later."""

import dataclasses
import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from osic_jax.config.components import is_code

LARGEST = 10**9  # Counters on the device have 32 bits.


class Range(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


def one_of(*choices: str) -> Range:
    return Range(f"one of {', '.join(choices)}", lambda value: value in choices)


def built_in_or_code(*choices: str) -> Range:
    return Range(f"{one_of(*choices).text}, or module:object", lambda value: value in choices or is_code(value))


def in_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def several(each: Range) -> Range:
    def holds(value: str) -> bool:
        parts = in_list(value)
        return 0 < len(parts) == len(set(parts)) and all(map(each.holds, parts))

    return Range(f"{each.text}; or several different ones, with commas between", holds)


def between(low: float, high: float = LARGEST) -> Range:
    return Range(f"from {low} to {high:,}", lambda value: low <= value <= high)


OPTIONAL_CODE = Range("empty, or module:object", lambda value: not value or is_code(value))
POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
SHARE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
SEED = between(0, 2**31 - 1)
RISING = Range(
    "whole numbers that rise from 1",
    lambda value: all(type(b) is int and a < b for a, b in zip((0, *value), value, strict=False)),
)
FINITE = Range("finite numbers", lambda value: all(map(math.isfinite, value)))


class Role(Enum):
    RECIPE = auto()  # Changes the run, so it must stay the same on a resume.
    SHAPE = auto()  # As RECIPE, and fixed by the weights that a run starts from.
    TEXT = auto()  # As SHAPE in SCST. Cross-entropy may start from a model with another value.
    FREE = auto()  # May change on a resume.


class ConfigKey(NamedTuple):
    default: Any
    meaning: str
    valid: Range | None
    role: Role


def key(default: Any, meaning: str, valid: Range | None = None, role: Role = Role.RECIPE) -> Any:
    """Declares a field of a section."""
    return dataclasses.field(default=default, metadata={"key": ConfigKey(default, meaning, valid, role)})
