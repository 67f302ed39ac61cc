"""Sets up the training step for one model, while one set of its weights trains."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from osic_jax.data.packing import Packed
from osic_jax.data.pipeline import Batch, Inputs, TrainingBatches
from osic_jax.devices import Layout, choose_precision, compiled
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Params
from osic_jax.model.paths import BACKBONE, HEAD
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.migrations import LIVE_WEIGHTS
from osic_jax.runs.recipe import Recipe
from osic_jax.training.memory import Plan, Sizes, choose_plan, decoder_bytes, encoder_bytes, size_of
from osic_jax.training.objectives import OBJECTIVES
from osic_jax.training.optimiser import Optimiser
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import STARTING_WEIGHTS, Counters, TrainState, totals_of
from osic_jax.training.step import train_step


def choose_compute(precision: str, attention: str, layout: Layout) -> Compute:
    compute = Compute.on(layout.device, choose_precision(precision, layout.device))
    # A kernel is first tried on one device, which says nothing of how it would be partitioned.
    fused = attention == "pallas" and compute.dtype != "float32" and layout.devices == 1
    return dataclasses.replace(compute, pallas=fused)


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        references: Sequence[Sequence[str]],
        schedule: Schedule,
        layout: Layout,
        memory: float,
        first_step: int = 0,
    ) -> None:
        """`references` are the training images' captions, and `memory` is each device's, in bytes."""
        self.recipe = recipe
        self.config = recipe.config
        self.layout = layout
        self._images = len(references)
        self.compute = choose_compute(self.config.train.precision, self.config.train.attention, layout)
        self.blueprint = recipe.blueprint(self.compute)

        # Each weight is of one of three kinds: it trains, it is a statistic that the model updates, or it is frozen.
        self.trained = recipe.trainable(self.blueprint, backbone_waits=first_step < schedule.unfreeze_step)
        self.backbone_is_frozen = not BACKBONE.select(self.trained)
        changing = HEAD.select(self.blueprint.shapes) if self.backbone_is_frozen else self.blueprint.shapes
        self._statistics = changing.keys() & self.blueprint.untrained

        self.optimiser = Optimiser(self.config.train, self.trained)
        objective = OBJECTIVES[self.config.train.objective]
        self.objective = objective(recipe, references, schedule, layout, self.compute, self.backbone_is_frozen)
        zeros = {path: np.zeros(like.shape, like.dtype) for path, like in self.blueprint.shapes.items()}
        empty = self.first_state(Checkpoint(0, zeros, {}, {}))
        self.abstract_state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), empty)
        self.plan = self._plan(memory)
        if self.plan.remat:
            self.blueprint = recipe.blueprint(dataclasses.replace(self.compute, remat=True))

        step = functools.partial(
            train_step,
            blueprint=self.blueprint,
            objective=self.objective,
            optimiser=self.optimiser,
            config=self.config,
            schedule=schedule,
            scales_loss=self.compute.dtype == "float16",
            # Like a prior, it counts for less the more captions there are to learn from.
            drift_penalty=self.config.train.drift_penalty / sum(map(len, references)),
        )
        self.step = compiled(step, donate_argnums=0, out_shardings=layout.for_state(self.abstract_state))

    def try_step(self) -> None:
        """Traces a step, so that a fault in a user's part of it shows before slow work."""
        images = self.layout.devices
        backbone = self.recipe.backbone
        inputs: Any = np.zeros((1, images, backbone.image_size, backbone.image_size, 3), np.uint8)
        if self.backbone_is_frozen:
            inputs = [np.zeros((1, images, *shape), np.float16) for shape in self.recipe.model.feature_shapes]
        rows = np.zeros((1, images, self.objective.row_length()), np.int32)
        batch = Batch(np.zeros((1, images), np.int32), inputs, Packed(rows, rows, rows, rows.astype(np.float32)))
        self.step.eval_shape(self.abstract_state, self.frozen(self.blueprint.shapes), batch)

    def _plan(self, memory: float) -> Plan:
        options = self.config.train
        model = self.recipe.model
        state = size_of((self.abstract_state, self.frozen(self.blueprint.shapes)))
        sizes = Sizes(
            state=state / self.layout.devices if options.shard_parameters else state,
            gradients=size_of(self.trained),
            encoder=encoder_bytes(self.blueprint, model, self.trained, self.backbone_is_frozen),
            decoder=decoder_bytes(model, self.objective.row_length()),
        )
        remat, parts = self.config.asked_memory
        images = options.batch_size // self.layout.devices
        # Fewer parts where the devices have already split the batch too finely for that many.
        parts = parts and math.gcd(parts, images)
        return choose_plan((False if self.backbone_is_frozen else remat, parts), images, sizes, memory)

    def frozen(self, params: dict[str, Any]) -> dict[str, Any]:
        """Those of the whole model's `params` that no step changes."""
        return {path: x for path, x in params.items() if path not in self.trained and path not in self._statistics}

    def first_state(self, stored: Checkpoint) -> TrainState:
        """On the host."""
        weights = {path: stored.params[path] for path in self.trained}
        live = self.optimiser.pack(weights | stored.optimiser.get(LIVE_WEIGHTS, {}))
        start = self.optimiser.pack(weights | stored.optimiser.get(STARTING_WEIGHTS, {}))
        return TrainState(
            params=live,
            statistics={path: stored.params[path] for path in self._statistics},
            optimiser=self.optimiser.state_from(live, stored.optimiser),
            average=self.optimiser.pack(weights) if self.config.train.average else {},
            start=start if self.config.train.drift_penalty else {},
            counters=Counters.of(stored.info.get("counters", {})),
            totals=totals_of(self.objective.metrics, stored.info.get("totals", {})),
        )

    def batches(self, inputs: Inputs) -> TrainingBatches:
        images = TrainingBatches(
            inputs,
            self._images,
            self.config.train.batch_size,
            self.config.seed,
            augment=self.config.data.views > 0 if self.backbone_is_frozen else self.config.data.augment,
            micro_batches=self.plan.micro_batches,
            host=self.layout.host,
            hosts=self.layout.hosts,
        )
        return self.objective.batches(images)

    @functools.cached_property
    def _features(self) -> Any:
        return compiled(lambda frozen, pixels: jax.lax.map(self.blueprint.bind(frozen).features, pixels))

    def put(self, batch: Batch, frozen: Params) -> Batch:
        """On the devices. A `frozen` backbone turns pixels into the features that no cache held."""
        images, inputs, captions = self.layout.put_share((batch.images, batch.inputs, batch.captions), axis=1)
        if self.backbone_is_frozen and not isinstance(inputs, list):
            inputs = self._features(frozen, inputs)
        return Batch(images, inputs, captions)
