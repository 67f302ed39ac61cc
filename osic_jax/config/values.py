"""A config's values as one flat dictionary: parsing overrides, and checking everything."""

import dataclasses
import difflib
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from osic_jax.config.keys import KEYS
from osic_jax.data.options import DataOptions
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


def defaults() -> Values:
    return {name: key.default for name, key in KEYS.items()}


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
        return tuple(_convert(item, int) for item in items)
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


def parse(given: Mapping[str, Any]) -> Values:
    """Each value, which may be text from the command line, as its key's type and within its range."""
    values = {}
    for name, value in given.items():
        if name not in KEYS:
            raise _unknown_key(name)
        key = KEYS[name]
        try:
            values[name] = _convert(value, type(key.default))
        except (TypeError, ValueError, KeyError):
            raise OsicError(f"{name} must be {_KINDS[type(key.default)]}, not {value!r}.") from None
        if key.valid and not key.valid.holds(values[name]):
            raise OsicError(f"{name} must be {key.valid.text}, not {value!r}.")
    return values


def check_together(values: Values) -> None:
    """The rules that span several keys."""
    scst = values["train.objective"] == "scst"
    rules = [
        (values["data.path"], "This config needs data: add --config.data.path=FOLDER_OR_CAPTIONS_FILE."),
        (
            values["data.val_fraction"] + values["data.test_fraction"] < 1,
            "data.val_fraction and data.test_fraction leave nothing to train on.",
        ),
        (
            values["model.width"] % values["model.heads"] == 0 and values["model.width"] % 2 == 0,
            f"model.width ({values['model.width']}) must be even and a multiple of model.heads "
            f"({values['model.heads']}).",
        ),
        (
            not scst or values["train.init_from"],
            "Self-critical training starts from a cross-entropy run: add --config.train.init_from=RUN.",
        ),
        (
            not scst or values["scst.samples"] > 1 or values["scst.baseline"] == "greedy",
            f"scst.baseline={values['scst.baseline']} compares an image's captions, so scst.samples must be 2 or more.",
        ),
        (
            values["cluster.processes"] == 1 or values["cluster.coordinator"],
            "cluster.processes needs --config.cluster.coordinator=HOST:PORT, the address of process 0.",
        ),
        (
            values["cluster.process_id"] < values["cluster.processes"],
            "cluster.process_id counts from 0, and must be below cluster.processes.",
        ),
    ]
    for holds, message in rules:
        if not holds:
            raise OsicError(message)


def data_options_of(values: Values) -> DataOptions:
    return DataOptions(**{field.name: values[f"data.{field.name}"] for field in dataclasses.fields(DataOptions)})


def data_options(path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> DataOptions:
    """For the commands that read data without a config."""
    values = parse(overrides)
    if other := [name for name in values if not name.startswith("data.")]:
        raise OsicError(f"{other[0]} has no effect here: this command takes only data.* keys.")
    return data_options_of(defaults() | {"data.path": os.fspath(path)} | values)
