"""The one way to open a trained model: a run, an export, a shipped name, a vision-language model or its adapter."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from osic_jax.config import Config, blaming
from osic_jax.console import warn
from osic_jax.data.sources.splits import History
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.pretrained.hub import HubError, fetch, fetch_if_there, is_cached, is_hub_id
from osic_jax.pretrained.locate import ADAPTER_CONFIG
from osic_jax.pretrained.peft import ADAPTER_WEIGHTS, is_adapter_on_the_hub, read_adapter
from osic_jax.pretrained.settings import read_settings
from osic_jax.runs import adapters, export
from osic_jax.runs.documents import TRAINED_ON, Trust, read_config, read_document, read_recipe, require_trust_in_reader
from osic_jax.runs.migrations import may_have_record
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.vision_language import vision_language_recipe, vision_language_weights

if TYPE_CHECKING:
    from osic_jax.runs.folder import RunFolder

ModelName = str | os.PathLike[str]

DEFAULT = "osic-siglip"
_SHIPPED_FOLDER = Path(__file__).parents[1] / "shipped"
SHIPPED = {name: _SHIPPED_FOLDER / name for name in (DEFAULT, "osic-swin", "flickr8k-siglip", "flickr8k-dinov2")}


class NoSuchModel(OsicError):
    pass


@dataclass(frozen=True)
class TrainedModel:
    recipe: Recipe  # With the overrides that it was opened with.
    trained_with: Config
    params: dict[str, np.ndarray]
    step: int
    folder: Path
    run: "RunFolder | None"  # None for an export or a pretrained model.

    def history(self) -> History:
        return self.run.history() if self.run else History()


def _is_from_transformers(folder: Path) -> bool:
    with contextlib.suppress(OsicError):  # Whoever reads the file next says what is wrong with it.
        return "model_type" in read_settings(folder / "config.json")
    return False


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def _locate(model: ModelName) -> Path:
    """Downloads an export or an adapter whole, and of a model that transformers saved only the config."""
    folder = expand_home(model)
    if os.path.exists(folder):
        return folder
    if model in SHIPPED:
        return SHIPPED[str(model)]
    # A mistyped `runs/name` looks like a hub id too.
    if not isinstance(model, str) or not is_hub_id(model) or folder.parent.is_dir() or model.startswith("runs/"):
        raise NoSuchModel(f"There is no run or export at {folder}. The shipped models are: {', '.join(SHIPPED)}.")
    try:
        if is_adapter_on_the_hub(model):
            is_whole = is_cached(model, ADAPTER_WEIGHTS)  # `hf download` keeps no note of the files that it lacks.
            for file in () if is_whole else (adapters.SETTINGS, TRAINED_ON):
                fetch_if_there(model, file)
            return fetch(model, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])[0].parent
        if _is_from_transformers(folder := fetch(model, ["config.json"])[0].parent):
            return folder
        folder = fetch(model, export.FILES)[0].parent
        if may_have_record(read_document(folder / "export.json")):
            fetch_if_there(model, TRAINED_ON)
    except HubError as error:
        raise NoSuchModel(f"{model} is not a folder, nor an export that the Hugging Face hub gave. {error}") from error
    return folder


def has_language_model(model: ModelName) -> bool:
    """Reads none of its weights."""
    folder = _locate(model)
    return _is_adapter(folder) or _is_from_transformers(folder) or read_config(folder).model.decoder.is_pretrained


def _check_fit(recipe: Recipe, params: Mapping[str, np.ndarray], folder: Path) -> None:
    edited = f"{folder / 'config.json'} was edited, or the code that it names has changed"
    with blaming(edited):
        wanted = recipe.try_out()
    for name in sorted(wanted.keys() | params.keys()):
        if (found := getattr(params.get(name), "shape", None)) != wanted.get(name):
            raise OsicError(f"{edited}: {name} is stored with shape {found}, and the model needs {wanted.get(name)}.")


def open_model(
    model: ModelName | None = None,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    *,
    trust: Trust = False,
    backbone: ModelName | None = None,
    for_data: bool = False,
) -> TrainedModel:
    """`overrides` may set data.* and decode.* keys. `backbone` is a folder that stands in for the hub.

    With `for_data`, the caller is going to read the data that the config names.
    """
    model = DEFAULT if model is None else model
    folder = _locate(model)
    run = None
    adapter = read_adapter(folder) if _is_adapter(folder) else None
    is_pretrained = adapter is not None or _is_from_transformers(folder)
    if adapter:
        recipe = adapters.adapter_recipe(adapter)
    else:
        recipe = vision_language_recipe(os.fspath(model)) if is_pretrained else read_recipe(folder, trust)
    is_export = export.is_export(folder)
    if is_export:
        recipe = replace(recipe, config=recipe.config.without_data())
    in_use = recipe.overridden(overrides or {})
    kind = "a pretrained model" if is_pretrained else "an export"
    if for_data:
        require_trust_in_reader(in_use.config, overrides or {}, trust, folder)
        if not in_use.config.data.path:
            raise OsicError(f"{model} is {kind}, which has no data. Add --config.data.path=PATH.")
    if (is_export or is_pretrained) and checkpoint != "best":
        raise OsicError(f"{model} is {kind}, which holds one checkpoint alone.")
    if is_pretrained:
        params = adapters.adapter_weights(adapter, recipe) if adapter else vision_language_weights(recipe)
        return TrainedModel(in_use, recipe.config, params, 0, Path(model), None)
    if is_export:
        step, params = export.read_weights(folder, recipe, None if backbone is None else os.fspath(backbone))
    else:
        from osic_jax.runs.folder import RunFolder  # orbax is slow to import.

        run = RunFolder(folder)
        step, params, *_ = run.checkpoints.weights(checkpoint)
        if step == 0 and (start := run.start(trust)):
            recipe, in_use = start, start.overridden(overrides or {})
    if step == 0 and checkpoint == "best" and recipe.config.train.init_from:
        other = " --checkpoint last gives the trained one." if run else ""
        warn(f"{model} gives the model that its training started from, since no trained checkpoint beat it.{other}")
    _check_fit(recipe, params, folder)
    return TrainedModel(in_use, recipe.config, params, step, folder, run)


def _tokens(model: TrainedModel) -> tuple[Any, bool]:
    stored = model.recipe.tokenizer.to_json()
    return stored.get("words") or stored["subwords"], model.recipe.tokenizer.by_character


def _summary(model: TrainedModel) -> str:
    tokenizer = model.recipe.tokenizer
    return f"{len(tokenizer):,} {'words' if 'words' in tokenizer.to_json() else 'sub-words'}"


def open_models(
    models: ModelName | Sequence[ModelName] | None,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    *,
    trust: Trust = False,
    backbone: ModelName | None = None,
    for_data: bool = False,
) -> list[TrainedModel]:
    """Opens one model, or several that are to work together. `for_data` applies to the first alone."""
    names = [models] if models is None or isinstance(models, str | os.PathLike) else list(models)
    if not names:
        raise OsicError("The list of models is empty.")
    first = open_model(names[0], checkpoint, overrides, trust=trust, backbone=backbone, for_data=for_data)
    members = [first]
    for name in names[1:]:
        member = open_model(name, checkpoint, overrides, trust=trust, backbone=backbone)
        members.append(member)
        if _tokens(member) != _tokens(first):
            raise OsicError(
                f"{names[0]} ({_summary(first)}) and {name} ({_summary(member)}) have different tokenizers, so they "
                "can't be combined. Train them on the same captions, with the same data.* keys."
            )
    return members
