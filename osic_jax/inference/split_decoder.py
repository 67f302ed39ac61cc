"""Captions a whole split, for validation and evaluation."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from osic_jax.console import progress
from osic_jax.data.pipeline import Inputs, OrderedBatches, Pixels, Views, one_ahead, stream
from osic_jax.devices import Layout
from osic_jax.inference.search import Bind, SearchOptions, make_search
from osic_jax.runs.recipe import Recipe

_MOST_WORKERS = 8
_IMAGES_WORTH_A_WORKER = 500  # Starting one takes about as long as decoding them.


@dataclass(frozen=True)
class ByBackbone:
    """An ensemble's inputs."""

    parts: Sequence[Inputs]

    def load(self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> list[Any]:
        return [part.load(indices, seeds) for part in self.parts]


def loader_workers(asked: int, inputs: Inputs) -> int:
    """Threads are enough for cached features, and for a CPU, whose step is far slower than any decoding."""
    if asked >= 0:
        return asked
    parts = inputs.parts if isinstance(inputs, ByBackbone) else inputs.views if isinstance(inputs, Views) else [inputs]
    if not any(isinstance(part, Pixels) for part in parts) or jax.default_backend() == "cpu":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(0, min(cores - 2, _MOST_WORKERS * jax.local_device_count()))


class SplitDecoder:
    """Finds the best caption of every image of a split exactly once, on all devices and hosts."""

    def __init__(self, bind: Bind, recipe: Recipe, options: SearchOptions, layout: Layout) -> None:
        self._search = make_search(bind, options, layout.whole)
        self._recipe = recipe
        self._layout = layout

    def __call__(self, params: Any, inputs: Inputs, count: int) -> list[str | None]:
        """None stands for an image whose scores weren't finite."""
        layout = self._layout
        config = self._recipe.config
        size = -(-min(config.decode.batch_size, count) // layout.devices) * layout.devices
        batches = OrderedBatches(inputs, count, size, layout.host, layout.hosts)
        workers = min(loader_workers(config.data.workers, inputs), count // _IMAGES_WORTH_A_WORKER)
        found: list[str | None] = []
        with stream(batches, 0, len(batches), workers) as loaded, progress("Captioning", count) as advance:
            for decoded in one_ahead(self._search(params, layout.put_share(batch)) for batch in loaded):
                for tokens, log_probs in zip(*jax.device_get((decoded.tokens, decoded.log_probs)), strict=True):
                    found.append(self._recipe.caption(tokens[0]) if np.isfinite(log_probs[0]) else None)
                advance(min(size, count - (len(found) - size)))  # The last batch is padded.
        return found[:count]
