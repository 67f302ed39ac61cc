"""Runs a compiled program over a whole split, on all devices and hosts, for validation and evaluation."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from osic_jax.console import progress
from osic_jax.data.pipeline import Inputs, OrderedBatches, one_ahead, stream
from osic_jax.devices import DeviceMesh
from osic_jax.inference.search import Bind, SearchOptions, make_search
from osic_jax.runs.recipe import Recipe

_MOST_WORKERS = 8
_IMAGES_WORTH_A_WORKER = 500  # Starting one takes about as long as decoding them.


def loader_workers(asked: int, inputs: Sequence[Inputs]) -> int:
    """Threads are enough for cached features, and for a CPU, whose step is far slower than any decoding."""
    if asked >= 0:
        return asked
    if all(each.is_cached for each in inputs) or jax.default_backend() == "cpu":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(0, min(cores - 2, _MOST_WORKERS * jax.local_device_count()))


def map_split(
    program: Callable[[Any], Any],
    load: Callable[[list[int]], Any],
    images: Sequence[int],
    size: int,
    mesh: DeviceMesh,
    workers: int,
) -> Any:
    """Returns `program(load(indices))` for batches of about `size` images, joined to have one row for each image."""
    count = len(images)
    size = -(-min(size, count) // mesh.devices) * mesh.devices
    batches = OrderedBatches(load, images, size, mesh.host, mesh.hosts)
    workers = min(workers, count // _IMAGES_WORTH_A_WORKER)
    results: list[Any] = []
    with stream(batches, 0, len(batches), workers) as loaded, progress("Captioning", count) as advance:
        for result in one_ahead(program(mesh.put_share(batch)) for batch in loaded):
            advance(min(size, count - size * len(results)))  # The last batch is padded.
            results.append(jax.device_get(result))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def _load_each(inputs: Sequence[Inputs], indices: list[int]) -> list[Any]:
    return [each.load(indices) for each in inputs]


class SplitDecoder:
    """Finds the best caption of every image of a split."""

    def __init__(self, bind: Bind, recipe: Recipe, options: SearchOptions, mesh: DeviceMesh) -> None:
        self._search = make_search(bind, options, mesh.whole)
        self._recipe = recipe
        self._mesh = mesh

    def tokens(
        self, params: Any, inputs: Inputs | Sequence[Inputs], images: Sequence[int]
    ) -> tuple[Int[np.ndarray, "n L"], Bool[np.ndarray, "n"]]:
        """Returns the captions' tokens, and whether each one's score was finite. An ensemble has several `inputs`."""
        config = self._recipe.config
        load = inputs.load if isinstance(inputs, Inputs) else functools.partial(_load_each, inputs)
        workers = loader_workers(config.data.workers, [inputs] if isinstance(inputs, Inputs) else inputs)
        search = functools.partial(self._search, params)
        found = map_split(search, load, images, config.decode.batch_size, self._mesh, workers)
        return found.tokens[:, 0], np.isfinite(found.log_probs[:, 0])

    def __call__(self, params: Any, inputs: Inputs | Sequence[Inputs], images: Sequence[int]) -> list[str | None]:
        """Returns the captions, with None for an image whose scores weren't finite."""
        rows = zip(*self.tokens(params, inputs, images), strict=True)
        return [self._recipe.caption(tokens) if is_finite else None for tokens, is_finite in rows]
