"""A recipe's compiled step, with the backbone either frozen or trained: its state, its batches and its memory."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from osic_jax.data.pipeline import Batch, Inputs, TrainingBatches
from osic_jax.devices import Layout, choose_precision, compiled
from osic_jax.memo import remembered
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC
from osic_jax.model.parameters import Params, split_backbone
from osic_jax.runs.recipe import Recipe
from osic_jax.training.bundles import Bundles
from osic_jax.training.memory import choose_plan, decoder_bytes, encoder_bytes, size_of
from osic_jax.training.objectives import OBJECTIVES
from osic_jax.training.objectives.base import Job
from osic_jax.training.optimiser import AVERAGE, Optimiser, TrainState, start_state
from osic_jax.training.schedule import Schedule


def choose_compute(precision: str, attention: str, layout: Layout) -> Compute:
    compute = Compute.on(layout.device, choose_precision(precision, layout.device))
    # A kernel is first tried on one device, which says nothing of how it would be partitioned.
    fused = attention in ("cudnn", "pallas") and compute.dtype != "float32" and layout.devices == 1
    return dataclasses.replace(compute, attention=attention if fused else None)


class Learner:
    def __init__(
        self,
        recipe: Recipe,
        references: Sequence[Sequence[str]],
        schedule: Schedule,
        layout: Layout,
        frozen: bool,
        memory: float,
    ) -> None:
        """`references` are the training images' captions, and `memory` is each device's, in bytes."""
        self.config, self.layout, self.frozen, self._images = recipe.config, layout, frozen, len(references)
        train, kind = self.config.train, OBJECTIVES[self.config.train.objective]
        self.compute = choose_compute(train.precision, train.attention, layout)
        self.blueprint = recipe.blueprint(self.compute)
        shapes = split_backbone(self.blueprint.shapes)[1] if frozen else self.blueprint.shapes
        self._trained = {name: like for name, like in shapes.items() if name not in self.blueprint.untrained}
        self._statistics, self._metrics = shapes.keys() - self._trained.keys(), kind.metrics
        self._bundles = Bundles(self._trained)

        empty = self.start({name: np.zeros(like.shape, like.dtype) for name, like in shapes.items()}, {})
        self.abstract_state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), empty)
        optimiser = Optimiser(train, schedule, scales_loss=self.compute.dtype == "float16")
        sharding = layout.for_state(self.abstract_state)
        self.objective = kind(
            Job(self.config, recipe.tokenizer, references, self.bind, optimiser, layout, frozen, sharding)
        )

        gradients = size_of(self._trained)
        state = size_of((self.blueprint.shapes, empty.moments)) / (layout.devices if train.shard_parameters else 1)
        about = None if self.config.code("model") else (recipe.model, self.compute, frozen, jax.default_backend())
        traced = functools.partial(encoder_bytes, self.blueprint, recipe.model, self._trained, frozen)
        encoder = float(remembered(about, lambda: b"%f" % traced()))
        sizes = (state, gradients, encoder, decoder_bytes(recipe.model, self.objective.row_length()))
        (remat, parts), images = self.config.asked_memory, train.batch_size // layout.devices
        # Fewer parts where the devices have already split the batch too finely for that many.
        self.plan = choose_plan((False if frozen else remat, parts and math.gcd(parts, images)), images, sizes, memory)
        if self.plan.remat:
            self.blueprint = recipe.blueprint(dataclasses.replace(self.compute, remat=True))

    def bind(self, params: Params) -> OSIC:
        return self.blueprint.bind(self._bundles.part(params))

    def start(self, params: Mapping[str, Any], stored: Mapping[str, Any]) -> TrainState:
        """On the host. `stored` has whichever `moments`, `counters` and `totals` an earlier state had."""
        moments = _each_moment(self._bundles.join, stored.get("moments", {}))
        trained = self._bundles.join({name: params[name] for name in self._trained})
        statistics, muon = {name: params[name] for name in self._statistics}, self.config.train.optimiser == "muon"
        state = start_state(trained, statistics, self._metrics, muon, {**stored, "moments": moments})
        if self.config.train.average:
            live = {name: x.copy() for name, x in trained.items()} | moments.get(AVERAGE, {}).get("params", {})
            state.moments[AVERAGE] = {"params": live}
        return _swapped(state)

    def weights(self, state: TrainState) -> Params:
        """Those to validate."""
        return _swapped(state).params | state.statistics

    def to_store(self, state: TrainState) -> tuple[Params, dict[str, Any]]:
        """The weights and the moments, under the names that checkpoints have."""
        state = _swapped(state)
        return self._bundles.part(state.params) | state.statistics, _each_moment(self._bundles.part, state.moments)

    def batches(self, inputs: Inputs) -> TrainingBatches:
        config, layout = self.config, self.layout
        images = TrainingBatches(
            inputs,
            self._images,
            config.train.batch_size,
            config.seed,
            augment=config.data.augment and not self.frozen,
            micro_batches=self.plan.micro_batches,
            host=layout.host,
            hosts=layout.hosts,
        )
        return self.objective.batches(images)

    @functools.cached_property
    def _features(self) -> Any:
        return compiled(lambda backbone, pixels: jax.lax.map(self.bind(backbone).features, pixels))

    def put(self, batch: Batch, backbone: Params) -> Batch:
        """On the devices. A frozen `backbone` turns pixels into the features that no cache held."""
        images, inputs, captions = self.layout.put_share((batch.images, batch.inputs, batch.captions), axis=1)
        uncached = self.frozen and not isinstance(inputs, list)
        return Batch(images, self._features(backbone, inputs) if uncached else inputs, captions)


def _swapped(state: TrainState) -> TrainState:
    """A checkpoint has the average as its model, and the weights that train in the average's place."""
    if AVERAGE not in state.moments:
        return state
    return state._replace(
        params=state.moments[AVERAGE]["params"], moments=state.moments | {AVERAGE: {"params": state.params}}
    )


def _each_moment(change: Any, moments: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {
        group: {name: change(value) if isinstance(value, dict) else value for name, value in own.items()}
        for group, own in moments.items()
    }
