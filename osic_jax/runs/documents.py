"""The versioned JSON files that describe a model, in a run's folder and in an export alike."""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from osic_jax.config import Config, flatten, nest
from osic_jax.errors import OsicError
from osic_jax.files import write_json
from osic_jax.pretrained.backbones import backbone_from_json, backbone_to_json
from osic_jax.pretrained.language_models import language_model_from_json, language_model_to_json
from osic_jax.runs.familiar import Familiar
from osic_jax.runs.migrations import FORMAT_VERSION, migrate_config, migrate_document
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.text.captions import tokenizer_from_json

TRAINED_ON = "trained_on.json"
_MOST_BLOCKS = 1000

Trust = bool | Collection[str]  # All of a stored model's code, or the components that the user has named.


def read_document(file: Path) -> dict[str, Any]:
    try:
        stored = json.loads(file.read_bytes())
        version = int(stored["format_version"])
    except (FileNotFoundError, NotADirectoryError):
        raise OsicError(f"{file.parent} is not a run's folder: it has no {file.name}.") from None
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise OsicError(f"{file} is damaged, or was not written by osic-jax ({error!r}).") from error
    if version > FORMAT_VERSION:
        raise OsicError(
            f"{file} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade osic-jax."
        )
    return migrate_document(file.name, stored)


def write_document(file: Path, content: Mapping[str, Any]) -> None:
    write_json(file, {"format_version": FORMAT_VERSION, **content})


@contextlib.contextmanager
def parsing(file: Path) -> Iterator[None]:
    """Turns an error in using a document's fields into one that says that the file was edited or damaged."""
    try:
        yield
    except (OsicError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, OsicError) else repr(error)[:200]
        raise OsicError(f"{file} was edited or damaged, or is from a newer release of osic-jax: {cause}") from error


def as_text(value: Any) -> str:
    """Returns a document's field, or raises TypeError if it is not text."""
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.40} is not text")
    return value


def require_trust(code: Collection[str], trust: Trust, folder: Path) -> None:
    if trust is not True and (unknown := sorted(name for name in code if name not in (trust or ()))):
        raise OsicError(
            f"{folder} would import and run this code: {', '.join(unknown)}.\n"
            "If you trust it, add --trust-code (trust_code=True in Python)."
        )


def require_trust_in_reader(config: Config, overrides: Mapping[str, Any], trust: Trust, folder: Path) -> None:
    """Raises unless the config's reader is trusted, or the user has just named it among the `overrides`."""
    require_trust(config.code("data") - Config.of(overrides).code(), trust, folder)


def _digest(tokenizer: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get("words", tokenizer.get("subwords"))).encode()).hexdigest()[:16]


def read_config(folder: Path) -> Config:
    """Reads a stored config, and imports none of the code that it names."""
    stored = read_document(folder / "config.json")
    with parsing(folder / "config.json"):
        return Config.of(migrate_config(flatten(stored["config"])))


def read_recipe(folder: Path, trust: Trust) -> Recipe:
    config = read_config(folder)
    stored = read_document(folder / "config.json")
    require_trust(config.code("model"), trust, folder)
    for component in config.components("model"):
        component.load()
    vocabulary = read_document(folder / "vocab.json")
    if _digest(vocabulary) != stored.get("vocabulary_digest"):
        raise OsicError(f"The vocabulary in {folder / 'vocab.json'} is not the one this model was trained with.")
    with parsing(folder / "vocab.json"):
        tokenizer = tokenizer_from_json(vocabulary)
    with parsing(folder / "config.json"):
        if (blocks := np.sum(stored["backbone"].get("depths", stored["backbone"].get("depth", 0)))) > _MOST_BLOCKS:
            raise OsicError(f"its backbone has {blocks:,} blocks, and the limit is {_MOST_BLOCKS:,}.")
        data = {
            split: {**stored["data"][split], "images": int(stored["data"][split]["images"])}
            for split in ("train", "val")
        }
        backbone = backbone_from_json(stored["backbone"], config.model.backbone)
        is_pretrained = config.model.decoder.is_pretrained
        language_model = language_model_from_json(stored["language_model"]) if is_pretrained else None
        familiar = Familiar.from_json(stored["familiar"], backbone.sights[-1][1]) if stored.get("familiar") else None
    return Recipe(config, backbone, tokenizer, data, read_trained_on(folder), language_model, familiar)


def read_trained_on(folder: Path) -> TrainedOn:
    if not (file := folder / TRAINED_ON).exists():
        return TrainedOn()
    stored = read_document(file)
    with parsing(file):
        return TrainedOn.from_json(stored)


def write_trained_on(folder: Path, record: TrainedOn) -> None:
    if record == TrainedOn():
        (folder / TRAINED_ON).unlink(missing_ok=True)
    else:
        write_document(folder / TRAINED_ON, record.to_json())


def write_recipe(folder: Path, recipe: Recipe) -> None:
    tokenizer = recipe.tokenizer.to_json()
    content: dict[str, Any] = {"config": nest(recipe.config.values), "backbone": backbone_to_json(recipe.backbone)}
    content["data"] = recipe.data
    if recipe.language_model:
        content["language_model"] = language_model_to_json(recipe.language_model)
    if recipe.familiar:
        content["familiar"] = recipe.familiar.to_json()
    write_document(folder / "config.json", {**content, "vocabulary_digest": _digest(tokenizer)})
    write_document(folder / "vocab.json", tokenizer)
    write_trained_on(folder, recipe.trained_on)
