"""Config files: Python modules whose `get_config()` returns a ConfigDict."""

import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from osic_jax.config.components import blaming
from osic_jax.config.typed import Config
from osic_jax.config.values import KEYS, OPTIONS, changed, defaults, flatten, nest, parse
from osic_jax.errors import OsicError
from osic_jax.files import expand_home

_PACKAGE = Path(__file__).resolve().parents[1]


def bundled_folder() -> Path:
    """Inside an installed package, and beside it in a clone."""
    installed = _PACKAGE / "bundled_configs"
    return installed if installed.is_dir() else _PACKAGE.parent / "configs"


def bundled_names() -> list[str]:
    return sorted(path.stem for path in bundled_folder().glob("*.py"))


def _find(name: str) -> Path:
    path = expand_home(name)
    if path.suffix == ".py" and path.is_file():
        return path
    stem = path.name.removesuffix(".py")
    if str(path.parent) in (".", "configs") and stem in bundled_names():
        return bundled_folder() / f"{stem}.py"
    raise OsicError(f"There is no config {name}. Give a .py file, or one of: {', '.join(bundled_names())}.")


def call_in_file(path: Path, function: str) -> Any:
    """What the function of that name returns, or None if the file has none."""
    with blaming(str(path)):
        return runpy.run_path(str(path)).get(function, lambda: None)()


class _RecordingConfigDict(ConfigDict):
    """Records the keys that are assigned, since a default that was asked for differs from one that was left."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "_assigned", set())
        super().__init__(*args, **kwargs)
        self._assigned.clear()

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._assigned.add(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "_assigned", set(state["_assigned"]))

    def copy_and_resolve_references(self, visit_map: Any = None) -> ConfigDict:
        copied = super().copy_and_resolve_references(visit_map)
        object.__setattr__(copied, "_assigned", set(self._assigned))
        return copied


def _recording(tree: Mapping[str, Any]) -> ConfigDict:
    return _RecordingConfigDict(
        {name: _recording(value) if isinstance(value, dict) else value for name, value in tree.items()}
    )


def _assigned(config: ConfigDict, prefix: str = "") -> set[str]:
    """Returns the keys that were assigned after `load_config`. In a plain ConfigDict, that is all of them."""
    found = set()
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            found |= _assigned(value, f"{prefix}{name}.")
        elif not isinstance(config, _RecordingConfigDict) or name in config._assigned:
            found.add(prefix + name)
    return found


def resolve(config: ConfigDict, overrides: Mapping[str, Any]) -> Config:
    """A key is explicit if it is overridden, assigned, or not at its default."""
    values = parse(flatten(config))
    overrides = parse(overrides)
    assigned = _assigned(config)
    if assigned >= KEYS.keys():  # A plain copy of a whole config, which has lost the record.
        assigned = set()
    return Config.of(values | overrides, explicit={*assigned, *changed(values), *overrides}, overridden=set(overrides))


def load_config(name: str | os.PathLike[str] | None = None) -> ConfigDict:
    """Returns the config in a file, the bundled one of that name, or with no name the defaults."""
    if name is None:
        config = _recording(nest(defaults() | {section: {} for section in OPTIONS})).lock()
        for section in OPTIONS:
            config[section].unlock()
        return config
    path = _find(os.fspath(name))
    config = call_in_file(path, "get_config")
    if not isinstance(config, ConfigDict):
        raise OsicError(f"{path} must define get_config(), which returns a ConfigDict such as load_config('cpu_xe').")
    return config
