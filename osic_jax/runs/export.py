"""An export: a model for inference alone, in a folder that is small and easy to share.

It holds a run's `config.json`, `vocab.json` and `trained_on.json`, `model.safetensors`, and `export.json`. A backbone
or a language model that is still the hub's is not copied: `export.json` names it, with its revision and its digest.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from osic_jax.console import say
from osic_jax.errors import OsicError
from osic_jax.files import building_folder, write_text
from osic_jax.model.parameters import BACKBONE, Role, as_backbone
from osic_jax.pretrained.backbones import convert_pretrained
from osic_jax.pretrained.hub import is_hub_id
from osic_jax.pretrained.locate import PretrainedFiles, locate_pretrained
from osic_jax.runs.documents import as_text, parsing, read_document, write_document, write_recipe
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.tensor_file import write_tensors

FILES = ("export.json", "config.json", "vocab.json", "model.safetensors")

Source = dict[str, str]  # Of weights on the hub: `hub_id`, `revision` and `sha256`.


def is_export(folder: Path) -> bool:
    return (folder / "export.json").is_file()


def _sha256(*paths: Path) -> str:
    """Returns the digest of the files' bytes, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _hub_files(name: str) -> PretrainedFiles | None:
    if not is_hub_id(name) or os.path.exists(name):
        return None
    try:
        return locate_pretrained(name)
    except OsicError:
        say(f"The hub's {name} is out of reach, so its weights are copied.")
        return None


def _source(name: str, files: PretrainedFiles) -> Source:
    return {"hub_id": name, "revision": files.weights[0].parent.name, "sha256": _sha256(*files.weights)}


def _backbone_on_the_hub(recipe: Recipe, params: Mapping[str, np.ndarray]) -> tuple[Source | None, set[str]]:
    """Returns where the hub has exactly this backbone, if it does, and the weights that need no copy."""
    name = recipe.config.model.backbone.name
    if BACKBONE.select(recipe.trainable(recipe.blueprint())) or not (files := _hub_files(name)):
        return None, set()
    backbone = BACKBONE.select(params)
    theirs = as_backbone(convert_pretrained(name, files, recipe.backbone.image_size)[1])
    shapes_agree = {k: v.shape for k, v in theirs.items()} == {k: v.shape for k, v in backbone.items()}
    # Resized position embeddings may differ in their last bits from machine to machine.
    if not shapes_agree or not all(
        np.allclose(np.float32(backbone[k]), np.float32(v), rtol=0, atol=1e-6) for k, v in theirs.items()
    ):
        return None, set()
    return _source(name, files), set(theirs)


def _language_model_on_the_hub(recipe: Recipe, params: Mapping[str, np.ndarray]) -> tuple[Source | None, set[str]]:
    """Does what `_backbone_on_the_hub` does, for the language model. Some of its weights may have trained."""
    name = recipe.config.model.decoder.name
    if not recipe.language_model or not (files := _hub_files(name)):
        return None, set()
    theirs = recipe.language_model_weights(name, files.weights)
    return _source(name, files), {path for path, x in theirs.items() if np.array_equal(params[path], x)}


def stored_as(dtype: str, recipe: Recipe, params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    exact = recipe.blueprint().paths(Role.STATISTIC)  # A count may not fit 16 bits.
    with np.errstate(over="ignore"):
        tensors = {name: np.array(x, np.float32 if name in exact else dtype, order="C") for name, x in params.items()}
    if lost := [name for name, x in tensors.items() if not np.isfinite(x).all()]:
        raise OsicError(f"{lost[0]} is not finite in {dtype}, so nothing was exported.")
    return tensors


def write_export(
    out: Path, recipe: Recipe, params: Mapping[str, np.ndarray], step: int, dtype: str, card: str = ""
) -> None:
    backbone, in_backbone = _backbone_on_the_hub(recipe, params)
    language_model, in_language_model = _language_model_on_the_hub(recipe, params)
    sources = {"backbone": backbone} | ({"language_model": language_model} if language_model else {})
    on_the_hub = in_backbone | in_language_model
    tensors = stored_as(dtype, recipe, {path: x for path, x in params.items() if path not in on_the_hub})
    with building_folder(out, marker="export.json") as partial:
        write_recipe(partial, dataclasses.replace(recipe, config=recipe.config.without_paths()))
        write_tensors(partial / "model.safetensors", tensors)
        digest = _sha256(partial / "model.safetensors")
        write_document(partial / "export.json", {"step": step, "dtype": dtype, "sha256": digest, **sources})
        if card:
            write_text(partial / "README.md", card)


def _checked_files(source: Source, name: str) -> PretrainedFiles:
    files = locate_pretrained(name, option="--backbone FOLDER")
    if _sha256(*files.weights) != source["sha256"]:
        with contextlib.suppress(OsicError):  # The hub's main branch may have moved on.
            files = locate_pretrained(name, source["revision"])
        if _sha256(*files.weights) != source["sha256"]:
            raise OsicError(
                f"{' with '.join(map(str, files.weights))} does not hold the weights that this model was trained on. "
                f"It needs revision {source['revision']} of {source['hub_id']}. "
                "If a file is damaged, remove it and try again."
            )
    return files


def read_weights(folder: Path, recipe: Recipe, backbone: str | None = None) -> tuple[int, dict[str, Any]]:
    """Returns the step and the weights. `backbone` is a folder to read in place of the hub."""
    about = read_document(folder / "export.json")
    file = folder / "model.safetensors"
    if not file.is_file() or _sha256(file) != about.get("sha256"):
        raise OsicError(f"{file} is missing or damaged. Copy or export it again.")
    with parsing(folder / "export.json"):
        step = int(about["step"])
        sources = {
            part: {key: as_text(about[part][key]) for key in ("hub_id", "revision", "sha256")}
            for part in ("backbone", "language_model")
            if about.get(part)
        }
    try:
        params = safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, TypeError) as error:
        raise OsicError(f"{file} is damaged ({error}). Copy or export it again.") from error
    if source := sources.get("backbone"):
        name = backbone or source["hub_id"]
        params |= as_backbone(convert_pretrained(name, _checked_files(source, name), recipe.backbone.image_size)[1])
    if (source := sources.get("language_model")) and recipe.language_model:
        # A vision-language model has both parts in one file, so the folder stands in for both.
        name = backbone if backbone and source == sources.get("backbone") else source["hub_id"]
        params = recipe.language_model_weights(name, _checked_files(source, name).weights) | params
    return step, params
