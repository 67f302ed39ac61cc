"""A PEFT adapter as a model, and a tuned vision-language model as a PEFT adapter.

Beside PEFT's two files, ours has `captioning.json`, with the prompt and the decoding that it was trained for, and
`trained_on.json`.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from osic_jax.errors import OsicError
from osic_jax.files import building_folder, write_text
from osic_jax.model.parameters import Role
from osic_jax.pretrained import peft
from osic_jax.pretrained.language_models import lora_sites
from osic_jax.pretrained.locate import ADAPTER_CONFIG
from osic_jax.runs.documents import parsing, read_document, read_trained_on, write_document, write_trained_on
from osic_jax.runs.export import stored_as
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.tensor_file import write_tensors
from osic_jax.runs.vision_language import vision_language_recipe, vision_language_weights
from osic_jax.text.captions import tokenizer_from_json

SETTINGS = "captioning.json"
_KEPT = (
    "model.decoder.prompt",
    "data.tiles",
    "data.max_words",
    "decode.beam_size",
    "decode.length_penalty",
    "decode.sentences",
)


def adapter_recipe(adapter: peft.Adapter) -> Recipe:
    try:
        recipe = vision_language_recipe(adapter.base)
    except OsicError as error:
        raise OsicError(
            f"The adapter in {adapter.folder} is for {adapter.base}, by its base_model_name_or_path. {error}"
        ) from error
    assert recipe.language_model
    config = recipe.config.updated(
        {"model.decoder.lora_rank": peft.lora_rank(adapter, lora_sites(recipe.language_model))}
    )
    tokenizer = recipe.tokenizer
    if (file := adapter.folder / SETTINGS).exists():
        stored = read_document(file)
        with parsing(file):
            config = config.updated({name: stored["config"][name] for name in _KEPT})
            tokenizer = tokenizer_from_json(tokenizer.to_json() | stored["tokenizer"])
    return dataclasses.replace(recipe, config=config, tokenizer=tokenizer, trained_on=read_trained_on(adapter.folder))


def adapter_weights(adapter: peft.Adapter, recipe: Recipe) -> dict[str, Any]:
    assert recipe.language_model
    sites = lora_sites(recipe.language_model)
    lora = peft.lora_weights(adapter, sites, recipe.blueprint().shapes) if recipe.config.model.decoder.lora_rank else {}
    to_merge = peft.pairs_to_merge(adapter, sites)
    weights = vision_language_weights(recipe, to_merge)
    if to_merge:
        raise adapter.error(f"that has no matrix {next(iter(to_merge))} of the adapter's shape")
    return weights | lora


def write_adapter(
    out: Path, recipe: Recipe, params: Mapping[str, np.ndarray], step: int, dtype: str, card: str = ""
) -> None:
    sites = lora_sites(recipe.language_model) if recipe.language_model else {}
    decoder = recipe.config.model.decoder
    if not (sites and decoder.lora_rank):
        cause = "has no LoRA" if sites else "has an encoder that transformers doesn't know"
        raise OsicError(
            f"--format peft holds LoRA on a vision-language model, and this model {cause}. Use --format osic."
        )
    base = vision_language_weights(recipe)
    # Resized position embeddings may differ in their last bits from machine to machine.
    if changed := [path for path, x in base.items() if np.abs(np.float32(params[path]) - np.float32(x)).max() > 1e-6]:
        raise OsicError(
            f"--format peft holds only LoRA, and {len(changed):,} other weights are not those of {decoder.name}, such "
            f"as {changed[0]}. They were trained, or came from an adapter of the tower or lm_head. Use --format osic."
        )
    lora = stored_as(dtype, recipe, {path: params[path] for path in recipe.blueprint().paths(Role.ADAPTER)})
    config, tensors = peft.as_peft(lora, sites, decoder.name)
    habits = {
        name: value for name, value in recipe.tokenizer.to_json().items() if name not in ("subwords", "chat", "size")
    }
    with building_folder(out, marker=ADAPTER_CONFIG) as partial:
        write_text(partial / ADAPTER_CONFIG, config)
        write_tensors(partial / peft.ADAPTER_WEIGHTS, tensors)
        values = {name: recipe.config.values[name] for name in _KEPT}
        write_document(partial / SETTINGS, {"config": values, "tokenizer": habits})
        write_trained_on(partial, recipe.trained_on)
        write_text(partial / "README.md", card)
