"""What a trained model looks at. It is computed here, in a pass of its own, so training pays nothing for it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from osic_jax.data.images import load_image
from osic_jax.data.packing import pack
from osic_jax.data.records import ImageSource
from osic_jax.devices import compiled
from osic_jax.model.dmse import DMSE
from osic_jax.model.inputs import ModelInput
from osic_jax.model.osic import OSIC
from osic_jax.runs.recipe import Recipe
from osic_jax.workflows.report import pictures


def correlations(x: Float[Array, "B ... c"]) -> Float[Array, "B T T"]:
    """Returns the correlations between an image's tokens, once what they all share is taken away."""
    x = x.reshape(len(x), -1, x.shape[-1])
    x -= x.mean(1, keepdims=True)
    x /= jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
    return x @ x.swapaxes(1, 2)


def look_inside(
    model: OSIC, inputs: ModelInput, tokens: Int[Array, "B L"], positions: Int[Array, "B L"]
) -> dict[str, Any]:
    encoded = model.read(inputs)
    sights, embedded, refined = encoded.stages
    stages = [sights[-1].astype(jnp.float32), embedded, *([refined] if len(model.refiners) else [])]
    found: dict[str, Any] = {"correlations": [correlations(x) for x in stages]}
    # A user's decoder shows no attention, and a user's embedding may give tokens that are no grid.
    side = math.isqrt(refined.shape[1])
    if hasattr(model.decoder, "attention_maps") and side**2 == refined.shape[1]:
        maps = model.decoder.attention_maps(encoded.context, tokens, positions)
        found["attention"] = maps.reshape(*tokens.shape, side, side)
    if isinstance(model.embedding, DMSE):
        salience = model.embedding.salience(model.embedding.join(sights))
        found["salience"] = salience.reshape(len(tokens), len(sights), -1).mean(-1)
    return found


def insights(
    recipe: Recipe, params: Mapping[str, Any], images: Sequence[ImageSource], captions: Sequence[str]
) -> list[dict[str, Any]]:
    blueprint = recipe.blueprint()
    tokenizer = recipe.tokenizer
    sentences = [tokenizer.encode(caption) for caption in captions]
    length = max(recipe.max_tokens, *map(len, sentences))
    targets = np.full((len(images), 1, length), tokenizer.special.pad)
    for row, tokens in zip(targets, sentences, strict=True):
        row[0, : len(tokens)] = tokens
    packed = pack(targets, length, special=tokenizer.special)
    backbone = recipe.backbone
    pixels = np.stack([load_image(image, backbone.image_size, backbone.resize_filter) for image in images])
    inspect = compiled(lambda params, *inputs: look_inside(blueprint.bind(params), *inputs))
    found = jax.device_get(inspect(dict(params), recipe.model_input(pixels), packed.inputs, packed.positions))
    stages = ("Last sight", "After DMSE" if "salience" in found else "Projected", "After DDR")
    return [
        {
            "picture": pictures.photograph(image),
            "words": [
                (tokenizer.decode([token]), pictures.shade(found["attention"][i, n]))
                for n, token in enumerate(tokens if "attention" in found else ())
            ],
            "salience": found["salience"][i].tolist() if "salience" in found else [],
            "maps": [(stage, pictures.heat_map(x[i])) for stage, x in zip(stages, found["correlations"], strict=False)],
        }
        for i, (image, tokens) in enumerate(zip(images, sentences, strict=True))
    ]
