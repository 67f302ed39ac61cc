"""Opens models that are to work together, as an ensemble or an average."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from osic_jax.errors import OsicError
from osic_jax.runs.documents import Trust
from osic_jax.runs.trained import ModelName, TrainedModel, open_model


def _tokens(model: TrainedModel) -> tuple[Any, bool]:
    stored = model.recipe.tokenizer.to_json()
    return stored.get("words") or stored["subwords"], model.recipe.tokenizer.by_character


def _summary(model: TrainedModel) -> str:
    tokenizer = model.recipe.tokenizer
    return f"{len(tokenizer):,} {'words' if 'words' in tokenizer.to_json() else 'sub-words'}"


def open_members(
    models: ModelName | Sequence[ModelName] | None,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    *,
    trust: Trust = False,
    backbone: ModelName | None = None,
    for_data: bool = False,
) -> list[TrainedModel]:
    """Opens one model or several, as `open_model` does. `for_data` applies to the first alone."""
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
