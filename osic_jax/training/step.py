"""The training step. An objective supplies the loss, and all else that a step does is here."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from osic_jax.config import Config
from osic_jax.data.pipeline import Batch
from osic_jax.model.layers import PartKey
from osic_jax.model.osic import OSIC
from osic_jax.model.parameters import Blueprint, Params, statistics_of
from osic_jax.training.objectives.base import MicroBatch, Objective
from osic_jax.training.optimiser import Optimiser, global_norm
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import Frozen, TrainState


def train_step(
    state: TrainState,
    frozen: Frozen,
    batch: Batch,
    *,
    blueprint: Blueprint[OSIC],
    frozen_blueprints: Mapping[str, Blueprint[OSIC]],
    objective: Objective,
    optimiser: Optimiser,
    config: Config,
    schedule: Schedule,
    scales_loss: bool,
    drift_penalty: float,
) -> TrainState:
    """One update, from a batch that comes as micro-batches. If anything is not finite, nothing is learnt."""
    options = config.train
    step = state.counters.step
    parts = len(batch.images)
    key = jax.random.fold_in(jax.random.key(config.seed), step)
    loss_scale = state.counters.loss_scale if scales_loss else 1.0

    def model_with(params: Params, statistics: Params) -> OSIC:
        return blueprint.bind(frozen.params | statistics | optimiser.unpack(params))

    def micro_batch(part: Int[Array, ""] | int) -> MicroBatch:
        own = jax.tree.map(lambda x: x[part], batch)
        others = {name: (x.bind(frozen.models[name]), own.frozen_inputs[name]) for name, x in frozen_blueprints.items()}
        mean_tokens = 0.0 if batch.captions is None else jnp.sum(batch.captions.weights) / parts
        examples = MicroBatch(
            own.images, own.inputs, own.captions, others, step, PartKey(key, part), parts, mean_tokens
        )
        start = model_with(state.start, state.statistics) if objective.needs_start else None
        return examples._replace(start=start, weights=frozen.objective)

    def scaled_loss(params: Params, statistics: Params, part: Int[Array, ""] | int) -> tuple[Array, Any]:
        model = model_with(params, statistics)
        examples = micro_batch(part)
        encoded = objective.read(model, examples)
        rollout = objective.rollout(*jax.lax.stop_gradient((model.decoder, encoded)), examples)
        loss, metrics = objective.loss(model, encoded, examples, rollout)
        return loss * loss_scale / parts, (metrics, statistics_of(model, statistics))

    def add_part(part: Int[Array, ""] | int, so_far: Any) -> Any:
        sums, statistics = so_far
        gradients, (metrics, statistics) = jax.grad(scaled_loss, has_aux=True)(state.params, statistics, part)
        return optax.tree.add(sums, (gradients, metrics)), statistics

    zeros = (optax.tree.zeros_like(state.params), dict.fromkeys(objective.metrics, jnp.float32(0))), state.statistics
    sums, statistics = add_part(0, zeros) if parts == 1 else jax.lax.fori_loop(0, parts, add_part, zeros)
    gradients = optax.tree.scale(1 / loss_scale, sums[0])
    if drift_penalty:  # L2-SP (Li et al., 2018).
        gradients = optax.tree.add_scale(gradients, drift_penalty, optax.tree.sub(state.params, state.start))
    metrics = optax.tree.scale(1 / parts, sums[1]) | {"gradient_norm": global_norm(gradients), "updates": 1}

    chain = optimiser.chain(state.params, schedule.learning_rate(step), metrics["gradient_norm"])
    updates, optimiser_state = chain.update(gradients, state.optimiser, state.params)
    params = optax.apply_updates(state.params, updates)
    totals = optax.tree.add(state.totals, metrics)
    updated = state._replace(params=params, statistics=statistics, optimiser=optimiser_state, totals=totals)

    # A streak that reached the limit never ends, so the loop sees it however seldom it looks.
    finite = jnp.isfinite(metrics["gradient_norm"] + metrics["loss"])
    finite &= state.counters.skipped_in_a_row < options.max_skipped_steps
    state = optax.tree.where(finite, updated, state)._replace(counters=state.counters.after(finite, scales_loss))
    if options.average:
        average = optax.incremental_update(state.params, state.average, 1 - schedule.average_decay(step))
        state = state._replace(average=average)
    return state
