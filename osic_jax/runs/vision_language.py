"""A pretrained vision-language model as a recipe: its tower, pixel shuffle and language model fill our slots."""

from typing import Any

from osic_jax.backbones import describe_pretrained, load_pretrained, locate_pretrained
from osic_jax.config import Config
from osic_jax.language_models import open_language_model
from osic_jax.model.paths import as_backbone
from osic_jax.runs.recipe import Recipe

ONE_SENTENCE = "Provide a one-sentence caption for the provided image."
_NO_DATA = {"images": 0, "captions": 0, "merged": 0}


def vision_language_recipe(name: str) -> Recipe:
    """`name` is a hub id or a folder of the Idefics3 family. No weights are read."""
    language_model = open_language_model(name, "idefics3")
    tower = describe_pretrained(name)
    grid = tower.image_size // tower.patch  # type: ignore[attr-defined]
    config = Config.of(
        {
            "data.tokenizer": "subwords",
            "data.max_words": 60,
            "model.backbone.name": name,
            "model.backbone.grid": grid,
            "model.backbone.frozen": True,
            "model.embedding.name": "pixel_shuffle",
            "model.embedding.options.factor": language_model.shuffle_factor,
            "model.width": language_model.config.width,
            "model.heads": 1,
            "model.dropout": 0.0,
            "model.ddr.layers": 0,
            "model.decoder.name": name,
            "model.decoder.prompt": ONE_SENTENCE,
            "decode.beam_size": 1,
            "decode.batch_size": 8,
        }
    ).with_absolute_paths()
    data = {"train": _NO_DATA, "val": _NO_DATA}
    backbone = describe_pretrained(name, grid=grid)
    return Recipe(config, backbone, language_model.tokenizer, data, language_model=language_model.config)


def vision_language_weights(recipe: Recipe) -> dict[str, Any]:
    name = recipe.config.model.decoder.name
    _, tower = load_pretrained(name, grid=recipe.config.model.backbone.grid)
    return as_backbone(tower) | recipe.language_model_weights(name, locate_pretrained(name).weights)
