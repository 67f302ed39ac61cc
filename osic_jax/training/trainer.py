"""Sets up the training step for one model, while one set of its weights trains."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from osic_jax.config import blaming
from osic_jax.data.packing import Packed
from osic_jax.data.pipeline import Batch
from osic_jax.data.records import Record
from osic_jax.devices import DeviceMesh, choose_precision, compiled
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import BACKBONE, HEAD, Role
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.migrations import LIVE_WEIGHTS
from osic_jax.runs.recipe import Recipe
from osic_jax.training.memory import Plan, Sizes, choose_plan, decoder_bytes, encoder_bytes, size_of
from osic_jax.training.objectives import make_objective
from osic_jax.training.objectives.base import TrainingTask
from osic_jax.training.optimiser import Optimiser
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import STARTING_WEIGHTS, Counters, Frozen, TrainState, totals_of
from osic_jax.training.step import train_step


def choose_compute(precision: str, attention: str, mesh: DeviceMesh) -> Compute:
    compute = Compute.on(mesh.device, choose_precision(precision, mesh.device))
    # A kernel is first tried on one device, which says nothing of how it would be partitioned.
    fused = attention == "pallas" and compute.dtype != "float32" and mesh.devices == 1
    return dataclasses.replace(compute, pallas=fused)


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        records: Sequence[Record],
        schedule: Schedule,
        mesh: DeviceMesh,
        memory: float,
        first_step: int = 0,
        frozen_models: Mapping[str, Recipe] | None = None,
    ) -> None:
        """`records` are the training split, and `memory` is each device's, in bytes."""
        options = recipe.config.train
        self.mesh = mesh
        self.compute = choose_compute(options.precision, options.attention, mesh)
        self.blueprint = recipe.blueprint(self.compute)

        # Each weight is of one of three kinds: it trains, it is a statistic that the model updates, or it is frozen.
        self.trained = recipe.trainable(self.blueprint, backbone_waits=first_step < schedule.unfreeze_step)
        self.backbone_is_frozen = not BACKBONE.select(self.trained)
        changing = HEAD.select(self.blueprint.shapes) if self.backbone_is_frozen else self.blueprint.shapes
        self._statistics = changing.keys() & self.blueprint.paths(Role.STATISTIC)
        self.recipe = recipe.with_frozen_backbone() if self.backbone_is_frozen else recipe

        others = {name: other.with_frozen_backbone() for name, other in (frozen_models or {}).items()}
        self._frozen_blueprints = {name: other.blueprint(self.compute) for name, other in others.items()}
        self.task = TrainingTask(self.recipe, records, schedule, mesh, self.compute, others)
        self.objective = make_objective(self.task)
        self.optimiser = Optimiser(options, self.trained, self.blueprint.roles)
        zeros = {path: np.zeros(like.shape, like.dtype) for path, like in self.blueprint.shapes.items()}
        empty = self.first_state(Checkpoint(0, zeros, {}, {}))
        self.abstract_state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), empty)
        other_shapes: Any = {name: blueprint.shapes for name, blueprint in self._frozen_blueprints.items()}
        self._abstract_frozen = Frozen(self.frozen(self.blueprint.shapes), other_shapes, dict(self.objective.weights))
        self.plan = self._plan(memory)
        if self.plan.remat or self.recipe.model != recipe.model:
            self.blueprint = self.recipe.blueprint(dataclasses.replace(self.compute, remat=self.plan.remat))

        step = functools.partial(
            train_step,
            blueprint=self.blueprint,
            frozen_blueprints=self._frozen_blueprints,
            objective=self.objective,
            optimiser=self.optimiser,
            config=recipe.config,
            schedule=schedule,
            scales_loss=self.compute.dtype == "float16",
            # Like a prior, it counts for less the more captions there are to learn from.
            drift_penalty=options.drift_penalty / sum(len(record.captions) for record in records),
        )
        self.step = compiled(step, donate_argnums=0, out_shardings=mesh.for_state(self.abstract_state))

    def try_step(self) -> None:
        """Traces a step, so that a fault in a user's part of it shows before slow work."""
        images = self.mesh.devices
        rows = np.zeros((images, self.objective.row_length), np.int32)
        captions = Packed(rows, rows, rows, rows.astype(np.float32)) if self.objective.references else None
        others = {name: recipe.abstract_input(images) for name, recipe in self.task.frozen_models.items()}
        batch = Batch(np.zeros(images, np.int32), self.recipe.abstract_input(images), captions, others)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), batch)
        with blaming(f"The objective {self.recipe.config.train.objective}"):
            self.step.eval_shape(self.abstract_state, self._abstract_frozen, batch)

    def _plan(self, memory: float) -> Plan:
        config = self.recipe.config
        state = size_of((self.abstract_state, self._abstract_frozen))
        recipes = [
            self.recipe,
            *self.task.frozen_models.values(),
            *([self.recipe] if self.objective.needs_start else []),
        ]
        longest_prompt = max((record.prompt for record in self.task.records), key=len)
        sizes = Sizes(
            state=state / self.mesh.devices if config.train.shard_parameters else state,
            gradients=size_of(self.trained),
            encoder=encoder_bytes(self.blueprint, self.recipe, self.trained, longest_prompt),
            decoder=sum(decoder_bytes(recipe.model, self.objective.row_length) for recipe in recipes),
        )
        remat, parts = config.asked_memory
        images = config.train.batch_size // self.mesh.devices
        # Fewer parts where the devices have already split the batch too finely for that many.
        parts = parts and math.gcd(parts, images)
        return choose_plan((False if self.backbone_is_frozen else remat, parts), images, sizes, memory)

    def frozen(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the frozen parameters."""
        return {path: x for path, x in params.items() if path not in self.trained and path not in self._statistics}

    def first_state(self, stored: Checkpoint) -> TrainState:
        """Returns the state to go on from, on the host. Whatever its stored type, a weight trains in float32."""
        options = self.recipe.config.train
        weights = {path: np.asarray(stored.params[path], np.float32) for path in self.trained}
        live = self.optimiser.pack(weights | stored.optimiser.get(LIVE_WEIGHTS, {}))
        start = self.optimiser.pack(weights | stored.optimiser.get(STARTING_WEIGHTS, {}))
        return TrainState(
            params=live,
            statistics={path: np.asarray(stored.params[path], np.float32) for path in self._statistics},  # type: ignore[misc]
            optimiser=self.optimiser.state_from(live, stored.optimiser),
            average=self.optimiser.pack(weights) if options.average else {},
            start=start if options.drift_penalty or self.objective.needs_start else {},
            counters=Counters.of(stored.info.get("counters", {})),
            totals=totals_of(self.objective.metrics, stored.info.get("totals", {})),
        )
