"""A pretrained backbone's files, in a folder or on the hub."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from osic_jax.console import warn
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.pretrained.hub import HubError, fetch, fetch_if_there, is_cached, is_hub_id
from osic_jax.pretrained.settings import PREPROCESSOR_FILES, read_settings

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
FOLDER_OPTION = "--config.model.backbone.name=FOLDER"


class PretrainedFiles(NamedTuple):
    settings: list[Path]  # config.json, then any of the preprocessor's.
    weights: list[Path]  # One file, or its shards.


def locate_settings(name: str, option: str = FOLDER_OPTION) -> list[Path]:
    """Returns config.json and any preprocessor's files, which are enough to refuse a backbone before its download.

    `option` is how the user would pass a folder.
    """
    if folder := _folder(name):
        return _with_preprocessor(folder / _CONFIG)
    with _from_the_hub(name, option):
        [config] = fetch(name, [_CONFIG])
    if "pretrained_cfg" in read_settings(config):
        return [config]
    try:
        return [config, *(path for file in PREPROCESSOR_FILES for path in fetch_if_there(name, file))]
    except HubError as error:
        at_hand = _with_preprocessor(config)
        if at_hand == [config]:
            warn(f"Taking the pixel statistics that are usual for this kind of backbone. {error}")
        return at_hand


def locate_pretrained(name: str, revision: str | None = None, option: str = FOLDER_OPTION) -> PretrainedFiles:
    """Downloads the weights, but takes only those of the preprocessor's files that are at hand."""
    if folder := _folder(name):
        names = [_WEIGHTS] if (folder / _WEIGHTS).is_file() else _shards(folder / _SHARD_INDEX)
        _require_files(name, folder, names)
        return PretrainedFiles(_with_preprocessor(folder / _CONFIG), [folder / file for file in names])
    with _from_the_hub(name, option):
        fetch(name, [_CONFIG], revision)
        names = [_WEIGHTS]
        if is_cached(name, _SHARD_INDEX, revision) or not fetch_if_there(name, _WEIGHTS, revision):
            index = fetch_if_there(name, _SHARD_INDEX, revision)
            names = _shards(index[0]) if index else names
        config, *weights = fetch(name, [_CONFIG, *names], revision)
    return PretrainedFiles(_with_preprocessor(config), weights)


def folder_with(name: str, files: Sequence[str]) -> Path:
    """Returns the folder that has these files: `name` itself, or its snapshot in the hub's cache."""
    if not (folder := expand_home(name)).is_dir():
        if not is_hub_id(name):
            raise OsicError("It is neither a folder nor a hub id.")
        return fetch(name, files)[0].parent
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise OsicError(f"Its folder has no {' and no '.join(missing)}.")
    return folder


def has_cached_weights(name: str) -> bool:
    return is_cached(name, _WEIGHTS) or is_cached(name, _SHARD_INDEX)


def has_weights(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and any((folder / file).is_file() for file in (_WEIGHTS, _SHARD_INDEX))


def refuse_adapter(folder: Path) -> None:
    """Raises if the folder of a backbone or of a language model has a PEFT adapter, which would be ignored."""
    if (folder / ADAPTER_CONFIG).is_file():
        raise OsicError(
            f"{folder} holds a PEFT adapter ({ADAPTER_CONFIG}), which loads only for a whole vision-language model. "
            "Merge it with PEFT's merge_and_unload(), and save the result to a new folder."
        )


def _folder(name: str) -> Path | None:
    folder = expand_home(name)
    if not (name and os.path.isdir(folder)):
        return None
    _require_files(name, folder, [_CONFIG, _SHARD_INDEX if (folder / _SHARD_INDEX).is_file() else _WEIGHTS])
    return folder


def _require_files(name: str, folder: Path, files: Sequence[str]) -> None:
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise OsicError(
            f"The backbone folder {name} has no {' and no '.join(missing)}. It needs {_CONFIG} and {_WEIGHTS} or all "
            "its shards, as timm and transformers save them. Pickled weights (.bin, .pth) are never loaded."
        )


@contextlib.contextmanager
def _from_the_hub(name: str, option: str) -> Iterator[None]:
    if not is_hub_id(name):
        raise OsicError(
            f"The backbone {name} is neither a folder nor a hub id such as facebook/dinov2-small. "
            "To start from random weights, add --config.model.backbone.pretrained=False."
        )
    try:
        yield
    except HubError as error:
        raise OsicError(
            f"Could not get the backbone {name}, and no folder has that name. {error}\n"
            f"Or put its {_CONFIG}, {_WEIGHTS} and any {' or '.join(PREPROCESSOR_FILES)} into a folder, "
            f"and pass {option}."
        ) from error


def _with_preprocessor(config: Path) -> list[Path]:
    return [config, *filter(Path.is_file, map(config.with_name, PREPROCESSOR_FILES))]


def _shards(index: Path) -> list[str]:
    places = read_settings(index).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or not all(name == Path(name).name and name.endswith(".safetensors") for name in names):
        raise OsicError(f"{index} is damaged: its weight_map must name safetensors files beside it. Download it again.")
    return names
