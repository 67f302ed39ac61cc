"""Several models behind one model's interface. At each step their probabilities are averaged."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from osic_jax.decoding.policy import ban
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.inputs import ModelInput
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC, Encoded
from osic_jax.model.parameters import BACKBONE, HEAD, Params
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SpecialIds

Member = tuple[Recipe, Mapping[str, Any]]


def _share_an_input(one: Member, other: Member) -> bool:
    ours, theirs = BACKBONE.select(one[1]), BACKBONE.select(other[1])
    reading = [(each.backbone, each.config.data.tiles, each.config.model.decoder.prompt) for each, _ in (one, other)]
    alike = reading[0] == reading[1] and ours.keys() == theirs.keys()
    return alike and all(np.array_equal(ours[name], theirs[name]) for name in ours)


class Ensemble:
    """Groups models by backbone, tiles and prompt. They share a tokenizer, and the first one says how they decode."""

    def __init__(self, members: Sequence[Member]) -> None:
        groups: list[list[Member]] = []
        for member in members:
            if group := next((group for group in groups if _share_an_input(group[0], member)), None):
                group.append((member[0], HEAD.select(member[1])))
            else:
                groups.append([member])
        # By group. Only the first of a group has the backbone's weights.
        self.recipes = [[recipe for recipe, _ in group] for group in groups]
        self.params = [[dict(params) for _, params in group] for group in groups]

    def quantised(self, compute: Compute) -> list[list[Params]]:
        """Returns `params` as a blueprint's `quantised` does."""
        return jax.tree.map(lambda recipe, own: recipe.blueprint(compute).quantised(own), self.recipes, self.params)

    def binder(self, compute: Compute) -> Callable[[list[list[Params]]], "EnsembleModel"]:
        """Returns the function from `params` to a model, as a blueprint's `bind` is for a single one."""
        blueprints = [[recipe.blueprint(compute) for recipe in group] for group in self.recipes]

        def bind(params: list[list[Params]]) -> EnsembleModel:
            models = jax.tree.map(lambda blueprint, own: blueprint.bind(own), blueprints, params)
            return EnsembleModel(models, self.recipes[0][0].tokenizer.special)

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
        # The mean of the distributions that the members would decode from alone.
        each = jax.nn.log_softmax(ban(jnp.stack(logits), position, self.special))
        return jax.nn.logsumexp(each, axis=0) - math.log(len(logits)), list(caches)


class EnsembleModel:
    """An ensemble with its weights, which has a model's `read` and `decoder`."""

    def __init__(self, models: list[list[OSIC]], special: SpecialIds) -> None:
        self._models = models
        self.decoder = _MeanDecoder([model.decoder for group in models for model in group], special)

    def read(self, inputs: Sequence[ModelInput]) -> Encoded:
        """`inputs` has one for each group, whose backbone then runs once unless it reads tiles.

        The context has one for each member, and the rest is the first member's.
        """
        members = []
        for models, shared in zip(self._models, inputs, strict=True):
            is_whole = shared.pixels is not None and shared.tile_mask is None
            sights = models[0].sights(jnp.asarray(shared.pixels)) if is_whole else None
            for model in models:
                own = shared
                if sights is not None:
                    own = shared._replace(
                        features=model.as_features(sights) if model.config.frozen_backbone else sights
                    )
                members.append(model.read(own))
        return members[0]._replace(context=[encoded.context for encoded in members])
