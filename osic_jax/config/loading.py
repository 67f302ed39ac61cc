"""Config files: Python modules whose `get_config()` returns a ConfigDict."""

import os
import runpy
import traceback
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from osic_jax.config.values import defaults, nest
from osic_jax.errors import OsicError

_PACKAGE = Path(__file__).resolve().parents[1]


def bundled_folder() -> Path:
    """Inside an installed package, and beside it in a clone."""
    installed = _PACKAGE / "bundled_configs"
    return installed if installed.is_dir() else _PACKAGE.parent / "configs"


def bundled_names() -> list[str]:
    return sorted(path.stem for path in bundled_folder().glob("*.py"))


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix == ".py" and path.is_file():
        return path
    stem = path.name.removesuffix(".py")
    if str(path.parent) in (".", "configs") and stem in bundled_names():
        return bundled_folder() / f"{stem}.py"
    raise OsicError(f"There is no config {name}. Give a .py file, or one of: {', '.join(bundled_names())}.")


def call_in_file(path: Path, function: str) -> Any:
    """What the function of that name returns, or None if the file has none."""
    try:
        return runpy.run_path(str(path)).get(function, lambda: None)()
    except OsicError:
        raise
    except Exception as error:  # The file is the user's program, and may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        raise OsicError(f"{where}: {type(error).__name__}: {error}") from error


def load_config(name: str | os.PathLike[str] | None = None) -> ConfigDict:
    """The config in a file, the bundled one of that name, or with no name the defaults."""
    if name is None:
        return ConfigDict(nest(defaults())).lock()
    path = _find(os.fspath(name))
    config = call_in_file(path, "get_config")
    if not isinstance(config, ConfigDict):
        raise OsicError(f"{path} must define get_config(), which returns a ConfigDict such as load_config('cpu_xe').")
    return config
