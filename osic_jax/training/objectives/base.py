"""What every objective shares: one compiled step that sums the parts' gradients and updates."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from osic_jax.config import Config
from osic_jax.data.pipeline import Batch, TrainingBatches
from osic_jax.devices import Layout, compiled
from osic_jax.model.osic import OSIC
from osic_jax.model.osic import Patches as Cells
from osic_jax.model.parameters import Params
from osic_jax.text.tokens import Tokenizer
from osic_jax.training.optimiser import Optimiser, TrainState

_CELLS_STREAM = 2**30  # Apart from all that sampling takes from the same key.


@dataclass(frozen=True)
class Job:
    config: Config
    tokenizer: Tokenizer
    references: Sequence[Sequence[str]]  # Each training image's captions, as written.
    bind: Callable[[Params], OSIC]
    optimiser: Optimiser
    layout: Layout
    frozen: bool
    sharding: Any = None  # The state's.


class Share(NamedTuple):
    """One part's share of a step. The first two add up over the parts."""

    gradients: Params  # Of the loss times the loss scale.
    metrics: dict[str, Float[Array, ""]]
    statistics: Params


class Objective(abc.ABC):
    metrics: tuple[str, ...]  # What is logged: "loss" among them, and first the one to show.

    def __init__(self, job: Job) -> None:
        self.job = job
        self.step = compiled(self._step, donate_argnums=0, out_shardings=job.sharding)

    def __call__(self, state: TrainState, batch: Batch) -> TrainState:
        return self.step(state, batch, self.given(state, batch))

    @abc.abstractmethod
    def batches(self, images: TrainingBatches) -> TrainingBatches:
        """Adds what it needs to batches of images alone."""

    @abc.abstractmethod
    def row_length(self) -> int:
        """The most tokens that the decoder is given for an image."""

    def given(self, state: TrainState, batch: Batch) -> Any:
        """Any further arrays that `share` needs."""
        return None

    def image_keys(self, state: TrainState, images: int, part: Int[Array, ""] | int) -> PRNGKeyArray:
        """One for each of a part's images, from its place in the whole batch, however that is divided."""
        key = jax.random.fold_in(jax.random.key(self.job.config.seed), state.counters["step"])
        return jax.vmap(jax.random.fold_in, (None, 0))(key, part * images + jnp.arange(images))

    def cells(self, state: TrainState, batch: Batch, part: Int[Array, ""] | int) -> Cells:
        """A new glimpse of each picture at each step, so that the decoder can't learn the pictures by heart."""
        shown, total = self.job.config.train.cells, self.job.bind(state.params).config.feature_shapes[-1][0] ** 2
        if not 0 < shown < total:
            return None

        def draw(key: PRNGKeyArray) -> Int[Array, "K"]:
            return jax.random.permutation(jax.random.fold_in(key, _CELLS_STREAM), total)[:shown]

        return jax.vmap(draw)(self.image_keys(state, batch.images.shape[1], part))

    @abc.abstractmethod
    def share(self, state: TrainState, batch: Batch, given: Any, part: Int[Array, ""] | int) -> Share: ...

    def total(self, state: TrainState, batch: Batch, given: Any) -> Share:
        if len(batch.images) == 1:
            return self.share(state, batch, given, 0)

        def add(part: Array, so_far: Share) -> Share:
            share = self.share(state._replace(statistics=so_far.statistics), batch, given, part)
            return Share._make((*optax.tree.add(so_far[:2], share[:2]), share.statistics))

        zeros = optax.tree.zeros_like((state.params, {name: state.totals[name] for name in self.metrics}))
        return jax.lax.fori_loop(0, len(batch.images), add, Share._make((*zeros, state.statistics)))

    def _step(self, state: TrainState, batch: Batch, given: Any) -> TrainState:
        return self.job.optimiser.update(state, *self.total(state, batch, given))


def part_of(tree: Any, part: Int[Array, ""] | int) -> Any:
    return jax.tree.map(lambda x: x[part], tree)
