"""A config's values as one flat dictionary: their keys, and parsing what users give."""

import ast
import contextlib
import dataclasses
import difflib
import json
import numbers
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from osic_jax.config.keys import ConfigKey
from osic_jax.config.sections import Sections
from osic_jax.errors import OsicError

Values = dict[str, Any]  # By dotted key.

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list such as 4,8",
}


def _keys(section: Any, prefix: str = "") -> Iterator[tuple[str, ConfigKey]]:
    for field in dataclasses.fields(section):
        if "key" in field.metadata:
            yield prefix + field.name, field.metadata["key"]
        else:
            yield from _keys(field.default, f"{prefix}{field.name}.")


KEYS = {name: key for name, key in _keys(Sections) if not name.endswith("options")}
OPTIONS = {name: key for name, key in _keys(Sections) if name not in KEYS}  # Any key may stand below one of these.


def key_of(name: str) -> ConfigKey:
    section, _, option = name.rpartition(".")
    if section in OPTIONS and option.isidentifier():
        return OPTIONS[section]
    if name in KEYS:
        return KEYS[name]
    raise _unknown_key(name)


def defaults() -> Values:
    return {name: key.default for name, key in KEYS.items()}


def changed(values: Values) -> Values:
    return {name: value for name, value in values.items() if name not in KEYS or value != KEYS[name].default}


def flatten(tree: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Values:
    flat = {}
    for name, value in tree.items():
        nested = isinstance(value, Mapping | ConfigDict)
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value})
    return flat


def nest(values: Values) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    return tree


def _unknown_key(name: str) -> OsicError:
    related = [key for key in KEYS if key.endswith(f".{name.rpartition('.')[2]}") or key.startswith(f"{name}.")]
    close = related[:4] or difflib.get_close_matches(name, KEYS, n=2)
    hint = f"Did you mean {' or '.join(close)}?" if close else "`config-keys` lists them."
    return OsicError(f"There is no config key {name}. {hint}")


def _convert(value: Any, kind: type) -> Any:
    if kind is tuple:
        items = re.findall(r"[^\s,()\[\]]+", value) if isinstance(value, str) else value
        floats = (_convert(item, float) for item in items)
        return tuple(int(item) if item.is_integer() else item for item in floats)
    if kind is str:
        return os.fspath(value)
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError
    number = float(value)
    if kind is int and not number.is_integer():
        raise ValueError
    return kind(number)


def _option(name: str, value: Any) -> Any:
    """Returns the value as a stored config will give it back, so that a resume finds it unchanged."""

    def frozen(item: Any) -> Any:
        if isinstance(item, dict):
            raise TypeError
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # Then it is text.
        value = {"true": True, "false": False}[value] if value in ("true", "false") else ast.literal_eval(value)
    try:
        return frozen(json.loads(json.dumps(value, allow_nan=False, default=os.fspath)))
    except (TypeError, ValueError, RecursionError):
        raise OsicError(f"{name} must be a number, text, True, False, None or a list of them.") from None


def parse(raw: Mapping[str, Any], from_text: bool = False) -> Values:
    """Converts each value to its key's type, and checks its range. `from_text` reads options as literals."""
    values = {}
    for name, value in raw.items():
        key = key_of(name)
        if name not in KEYS:
            values[name] = _option(name, value if from_text or not isinstance(value, str) else repr(value))
            continue
        try:
            values[name] = _convert(value, type(key.default))
        except (TypeError, ValueError, KeyError, OverflowError, RecursionError):
            raise OsicError(f"{name} must be {_KINDS[type(key.default)]}, not {reprlib.repr(value)}.") from None
        if key.valid and not key.valid.holds(values[name]):
            raise OsicError(f"{name} must be {key.valid.text}, not {value!r}.")
    return values
