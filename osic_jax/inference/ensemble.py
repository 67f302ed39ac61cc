"""Several models behind one model's interface. At each step their probabilities are averaged."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from osic_jax.decoding.policy import ban
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC, Sights
from osic_jax.model.parameters import Params
from osic_jax.model.paths import BACKBONE, HEAD
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SpecialIds

Member = tuple[Recipe, Mapping[str, Any]]


def _share_a_backbone(one: Member, other: Member) -> bool:
    ours, theirs = BACKBONE.select(one[1]), BACKBONE.select(other[1])
    alike = one[0].backbone == other[0].backbone and ours.keys() == theirs.keys()
    return alike and all(np.array_equal(ours[name], theirs[name]) for name in ours)


class Ensemble:
    """Groups models by backbone. They must share a tokenizer, and the first one's config says how they decode."""

    def __init__(self, members: Sequence[Member]) -> None:
        groups: list[list[Member]] = []
        for member in members:
            if group := next((group for group in groups if _share_a_backbone(group[0], member)), None):
                group.append((member[0], HEAD.select(member[1])))
            else:
                groups.append([member])
        # By backbone. Only the first of a group has the backbone's weights.
        self.recipes = [[recipe for recipe, _ in group] for group in groups]
        self.params = [[dict(params) for _, params in group] for group in groups]

    def binder(self, compute: Compute) -> Callable[[list[list[Params]]], "EnsembleModel"]:
        """Returns the function from `params` to a model, as a blueprint's `bind` is for a single one."""
        blueprints = [[recipe.blueprint(compute) for recipe in group] for group in self.recipes]

        def bind(params: list[list[Params]]) -> EnsembleModel:
            models = jax.tree.map(lambda blueprint, own: blueprint.bind(own), blueprints, params)
            return EnsembleModel(self.recipes, models)

        return bind


@dataclass(frozen=True)
class _MeanDecoder:
    decoders: Sequence[DecoderLike]
    special: SpecialIds

    def empty_cache(self, image: Sequence[Any], rows: int, length: int) -> list[Any]:
        return [decoder.empty_cache(own, rows, length) for decoder, own in zip(self.decoders, image, strict=True)]

    def step(
        self,
        image: Sequence[Any],
        cache: Sequence[Any],
        tokens: Int[Array, "B N"],
        position: Int[Array, ""],
        lineage: Int[Array, "B N L"],
    ) -> tuple[Float[Array, "B N V"], list[Any]]:
        members = zip(self.decoders, image, cache, strict=True)
        logits, caches = zip(*(d.step(own, kept, tokens, position, lineage) for d, own, kept in members), strict=True)
        if len(logits) == 1:
            return logits[0], list(caches)
        # The mean of the distributions that the members would decode from alone.
        each = jax.nn.log_softmax(ban(jnp.stack(logits), position, self.special))
        return jax.nn.logsumexp(each, axis=0) - math.log(len(logits)), list(caches)


class EnsembleModel:
    """An ensemble with its weights, which has a model's `read` and `decoder`."""

    def __init__(self, recipes: list[list[Recipe]], models: list[list[OSIC]]) -> None:
        self._recipes = recipes
        self._models = models
        decoders = [model.decoder for group in models for model in group]
        self.decoder = _MeanDecoder(decoders, recipes[0][0].tokenizer.special)

    def read(self, inputs: Sequence[UInt8[Array, "B S S 3"] | Sights]) -> list[Any]:
        """Encodes the images for each member. `inputs` has each backbone's pixels, or its cached features."""
        images = []
        for recipes, models, own in zip(self._recipes, self._models, inputs, strict=True):
            sights = None if isinstance(own, Sequence) else models[0].sights(own)
            for recipe, model in zip(recipes, models, strict=True):
                if sights is None:
                    images.append(model.read(own))
                else:
                    frozen = recipe.config.model.backbone.frozen
                    images.append(model.read(model.as_features(sights) if frozen else sights))
        return images
