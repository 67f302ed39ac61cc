"""A pretrained vision-language model as a recipe: its tower, connector and language model fill our slots."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from osic_jax.config import Config
from osic_jax.model.parameters import as_backbone
from osic_jax.pretrained.backbones import describe_pretrained, load_pretrained
from osic_jax.pretrained.language_models import open_vision_language_model
from osic_jax.pretrained.locate import locate_pretrained
from osic_jax.pretrained.reading import LowRank
from osic_jax.pretrained.registry import VISION_LANGUAGE
from osic_jax.runs.recipe import Recipe

DEFAULT_PROMPT = "What is happening in this image? Answer in one sentence."
_NO_DATA = {"images": 0, "captions": 0, "merged": 0}


def vision_language_recipe(name: str) -> Recipe:
    """`name` is a hub id or a folder. No weights are read."""
    language_model, tokenizer, settings = open_vision_language_model(name)
    slots = VISION_LANGUAGE[settings["model_type"]].slots(settings, describe_pretrained(name))
    config = Config.of(
        {
            "data.tokenizer": "subwords",
            "data.max_words": 60,
            "model.backbone.name": name,
            "model.backbone.frozen": True,
            "model.width": language_model.width,
            "model.heads": 1,
            "model.dropout": 0.0,
            "model.ddr.layers": 0,
            "model.decoder.name": name,
            "model.decoder.prompt": DEFAULT_PROMPT,
            "decode.beam_size": 1,
            "decode.batch_size": 8,
            **slots,
        }
    ).with_absolute_paths()
    backbone = describe_pretrained(name, grid=config.model.backbone.grid)
    return Recipe(config, backbone, tokenizer, {"train": _NO_DATA, "val": _NO_DATA}, language_model=language_model)


def vision_language_weights(recipe: Recipe, to_merge: LowRank | None = None) -> dict[str, Any]:
    name = recipe.config.model.decoder.name
    files = locate_pretrained(name).weights
    with ThreadPoolExecutor(1) as pool:  # Reading and transposing leave Python's lock free.
        tower = pool.submit(load_pretrained, name, grid=recipe.config.model.backbone.grid, to_merge=to_merge)
        rest = recipe.language_model_weights(name, files, to_merge)
        return as_backbone(tower.result()[1]) | rest
