"""An export: a model for inference alone, in a folder that is small and easy to share.

It holds a run's `config.json`, `vocab.json` and `trained_on.json`, `model.safetensors`, and `export.json`. A backbone
that is still the hub's is not copied: `export.json` names it, with its revision and its file's digest.
"""

import contextlib
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from osic_jax.backbones import convert_pretrained, locate_pretrained
from osic_jax.backbones.hub import is_hub_id
from osic_jax.console import say
from osic_jax.errors import OsicError
from osic_jax.files import fresh_partial_beside
from osic_jax.model.paths import BACKBONE, HEAD, as_backbone
from osic_jax.runs.documents import as_text, read_document, unless_edited, write_document, write_recipe
from osic_jax.runs.recipe import Recipe

FILES = ("export.json", "config.json", "vocab.json", "model.safetensors")


def is_export(folder: Path) -> bool:
    return (folder / "export.json").is_file()


def _sha256(*paths: Path) -> str:
    """Of the files' bytes, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _on_the_hub(recipe: Recipe, backbone: Mapping[str, np.ndarray]) -> dict[str, str] | None:
    """Where the hub has exactly this backbone, if it does."""
    name = recipe.config.model.backbone.name
    if not is_hub_id(name) or os.path.exists(name) or BACKBONE.select(recipe.trainable(recipe.blueprint())):
        return None
    try:
        files = locate_pretrained(name)
    except OsicError:
        say(f"The hub's {name} is out of reach, so the backbone is copied.")
        return None
    theirs = as_backbone(convert_pretrained(name, files, recipe.backbone.image_size)[1])
    shapes_agree = {k: v.shape for k, v in theirs.items()} == {k: v.shape for k, v in backbone.items()}
    # Resized position embeddings may differ in their last bits from machine to machine.
    if not shapes_agree or not all(np.allclose(backbone[k], v, rtol=0, atol=1e-6) for k, v in theirs.items()):
        return None
    return {"hub_id": name, "revision": files.weights[0].parent.name, "sha256": _sha256(*files.weights)}


def check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise OsicError(f"{out} exists already. Remove it, or choose another --out.")


def stored_as(dtype: str, recipe: Recipe, params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    exact = recipe.blueprint().untrained  # A count may not fit 16 bits.
    with np.errstate(over="ignore"):
        tensors = {name: np.array(x, np.float32 if name in exact else dtype, order="C") for name, x in params.items()}
    if lost := [name for name, x in tensors.items() if not np.isfinite(x).all()]:
        raise OsicError(f"{lost[0]} is not finite in {dtype}, so nothing was exported.")
    return tensors


def write_export(out: Path, recipe: Recipe, params: Mapping[str, np.ndarray], step: int, dtype: str) -> None:
    source = _on_the_hub(recipe, BACKBONE.select(params))
    tensors = stored_as(dtype, recipe, HEAD.select(params) if source else params)
    out = out.resolve()
    partial = fresh_partial_beside(out)
    try:
        write_recipe(partial, dataclasses.replace(recipe, config=recipe.config.without_paths()))
        (partial / "model.safetensors").write_bytes(safetensors.numpy.save(tensors))
        digest = _sha256(partial / "model.safetensors")
        write_document(partial / "export.json", {"step": step, "dtype": dtype, "sha256": digest, "backbone": source})
        out.mkdir(exist_ok=True)
        for file in sorted(partial.iterdir(), key=lambda file: file.name == "export.json"):  # It marks a whole export.
            file.replace(out / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _hub_backbone(source: Mapping[str, str], folder: str | None, image_size: int) -> dict[str, np.ndarray]:
    name = folder or source["hub_id"]
    files = locate_pretrained(name, option="--backbone FOLDER")
    if _sha256(*files.weights) != source["sha256"]:
        with contextlib.suppress(OsicError):  # The hub's main branch may have moved on.
            files = locate_pretrained(name, source["revision"])
        if _sha256(*files.weights) != source["sha256"]:
            raise OsicError(
                f"{' with '.join(map(str, files.weights))} is not the backbone that this model was trained on. "
                f"It needs revision {source['revision']} of {source['hub_id']}. "
                "If a file is damaged, remove it and try again."
            )
    return as_backbone(convert_pretrained(name, files, image_size)[1])


def read_weights(folder: Path, recipe: Recipe, backbone: str | None = None) -> tuple[int, dict[str, Any]]:
    """The step and the weights. `backbone` is a folder that has a backbone which would otherwise come from the hub."""
    about, file = read_document(folder / "export.json"), folder / "model.safetensors"
    if not file.is_file() or _sha256(file) != about.get("sha256"):
        raise OsicError(f"{file} is missing or damaged. Copy or export it again.")
    with unless_edited(folder / "export.json"):
        step = int(about["step"])
        source = about.get("backbone") and {
            key: as_text(about["backbone"][key]) for key in ("hub_id", "revision", "sha256")
        }
    try:
        params = {name: x.astype(np.float32, copy=False) for name, x in safetensors.numpy.load_file(file).items()}
    except (safetensors.SafetensorError, TypeError) as error:
        raise OsicError(f"{file} is damaged ({error}). Copy or export it again.") from error
    return step, params | (_hub_backbone(source, backbone, recipe.backbone.image_size) if source else {})
