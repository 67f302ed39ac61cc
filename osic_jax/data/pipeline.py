"""The input pipeline. A batch is a pure function of the seed and the step.

So there is no iterator state to save, and neither a resume nor the number of workers or hosts changes
what is trained on. Workers import this module: it must not open a JAX device.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import grain
import jax
import numpy as np
from jaxtyping import Int, UInt8

from osic_jax.console import warn
from osic_jax.data.augment import load_augmented, load_view
from osic_jax.data.feature_cache import CachedFeatures
from osic_jax.data.images import UnreadableImage
from osic_jax.data.packing import Packed, choose_buckets, pack
from osic_jax.data.records import ImageSource, Record
from osic_jax.data.tiles import by_picture, tile_mask
from osic_jax.data.workers import worker_processes
from osic_jax.errors import OsicError
from osic_jax.model.inputs import ModelInput, Prompts
from osic_jax.text.tokens import Tokenizer

Item = TypeVar("Item")
_MOST_STAND_INS = 50


@dataclass(frozen=True)
class Pixels:
    images: Sequence[ImageSource]
    size: int
    resize_filter: str = "bicubic"
    view: int = 0
    augment: bool = False

    def load(self, index: int, seed: Sequence[int] | None = None) -> UInt8[np.ndarray, "S S 3"]:
        if self.augment and seed is not None:
            return load_augmented(self.images[index], self.size, np.random.default_rng(seed), self.resize_filter)
        return load_view(self.images[index], self.size, self.resize_filter, self.view)


@dataclass(frozen=True)
class Inputs:
    """Makes a model's input for any of a list of images."""

    views: Sequence[Any]  # Each is `Pixels`, or each is `CachedFeatures`. The first is of the whole picture.
    prompts: Prompts | None = None
    tile_starts: Int[np.ndarray, "images+1"] | None = None  # With these, the views hold tiles, an image's in a run.

    @property
    def is_cached(self) -> bool:
        return isinstance(self.views[0], CachedFeatures)

    @functools.cached_property
    def _most_tiles(self) -> int:
        return 1 if self.tile_starts is None else int(np.diff(self.tile_starts).max())

    def load(self, indices: Sequence[int], seed: int | None = None, epoch: int = 0) -> ModelInput:
        """Training gives a `seed`. Then pixels may be augmented, and an image's views take turns, one an epoch."""
        ids, mask = self.prompts.of(indices) if self.prompts else (None, None)
        if self.tile_starts is None:
            return ModelInput(*self._pictures(indices, seed, epoch), None, ids, mask)
        runs = [range(*self.tile_starts[index : index + 2]) for index in indices]
        present = tile_mask(list(map(len, runs)), self._most_tiles)
        tiles = self._pictures(list(itertools.chain.from_iterable(runs)), seed, epoch)
        pixels, features = jax.tree.map(lambda x: by_picture(x, present), tiles)
        return ModelInput(pixels, features, present, ids, mask)

    def _pictures(self, indices: Sequence[int], seed: int | None, epoch: int) -> tuple[Any, Any]:
        """Returns pixels and None, or None and features."""
        views = [self.views[0 if seed is None else (seed + epoch + index) % len(self.views)] for index in indices]
        if self.is_cached and len(self.views) == 1:  # One read of the cache, and no second copy.
            return None, self.views[0].load(indices)
        if self.is_cached:
            rows = [view.load([index]) for view, index in zip(views, indices, strict=True)]
            return None, [np.concatenate(sight) for sight in zip(*rows, strict=True)]
        seeds = [None if seed is None else (seed, epoch, index) for index in indices]
        return np.stack([view.load(*each) for view, *each in zip(views, indices, seeds, strict=True)]), None


class EncodedCaptions:
    """Every caption's tokens in one array, which is small to send to a worker."""

    def __init__(self, records: Sequence[Record], tokenizer: Tokenizer, max_words: int) -> None:
        self._special = special = tokenizer.special
        counts = [len(record.captions) for record in records]
        self.unpacked = (max(counts), tokenizer.room(max_words))  # The most captions an image, and tokens a caption.
        self._starts = np.cumsum([0, *counts])
        self._tokens = np.full((self._starts[-1], self.unpacked[1]), special.pad, np.int32)
        for row, text in enumerate(text for record in records for text in record.captions):
            targets = tokenizer.targets(text, max_words)
            self._tokens[row, : len(targets)] = targets
        self.row_lengths = np.add.reduceat((self._tokens != special.pad).sum(1), self._starts[:-1])
        self.buckets = [int(self.row_lengths.max())]

    def use_buckets(self, batch_size: int, frozen: bool, slack: int = 0) -> None:
        self.buckets = choose_buckets(self.row_lengths, batch_size, frozen, slack)

    def bucket_for(self, images: Int[np.ndarray, "B"]) -> int:
        return next(bucket for bucket in self.buckets if bucket >= self.row_lengths[images].max())

    def packed(self, images: Int[np.ndarray, "B"], length: int) -> Packed:
        first, last = self._starts[images, None], self._starts[images + 1, None]
        rows = first + np.arange((last - first).max())
        captions = np.where((rows < last)[..., None], self._tokens[np.minimum(rows, last - 1)], self._special.pad)
        return pack(captions, length, special=self._special)


class Batch(NamedTuple):
    """One host's share of a step. Each array begins with two axes: A micro-batches of b images."""

    images: Int[np.ndarray, "A b"]  # Indices into the training split, of the images that were loaded.
    inputs: ModelInput
    captions: Packed | None
    frozen_inputs: dict[str, ModelInput]  # For each frozen model that the objective names.
    damaged: tuple[UnreadableImage, ...] = ()  # Others took their places. `stream` names these, and clears this.


@dataclass(frozen=True)
class TrainingBatches:
    """Each epoch is a new shuffle, less the few images that don't fill a last batch."""

    inputs: Inputs
    image_count: int
    batch_size: int
    seed: int
    captions: EncodedCaptions | None = None
    frozen_inputs: Mapping[str, Inputs] = field(default_factory=dict)
    micro_batches: int = 1
    host: int = 0
    hosts: int = 1

    def __call__(self, step: int) -> Batch:
        epoch, number = divmod(step, self.image_count // self.batch_size)
        order = grain.MapDataset.range(self.image_count).shuffle(self.seed).repeat()
        first = epoch * self.image_count + number * self.batch_size
        everyone = np.array([order[first + i] for i in range(self.batch_size)])
        ours = everyone.reshape(self.micro_batches, self.hosts, -1)[:, self.host]
        # From the whole batch, so that all hosts agree on it.
        length = self.captions.bucket_for(everyone) if self.captions else 0

        indices = ours.ravel().tolist()
        damaged: list[UnreadableImage] = []
        try:
            inputs = self.inputs.load(indices, self.seed, epoch)
        except UnreadableImage:
            indices = [self._readable(index, epoch, length, damaged) for index in indices]
            inputs = self.inputs.load(indices, self.seed, epoch)
        images = np.array(indices)
        captions = self.captions.packed(images, length) if self.captions else None
        frozen_inputs = {name: each.load(indices) for name, each in self.frozen_inputs.items()}
        batch = jax.tree.map(
            lambda x: x.reshape(*ours.shape, *x.shape[1:]), Batch(images, inputs, captions, frozen_inputs)
        )
        return batch._replace(damaged=tuple(damaged))

    def _readable(self, index: int, epoch: int, length: int, damaged: list[UnreadableImage]) -> int:
        """Returns that image, or a stand-in whose captions fit the row. The seed chooses it, so a resume does too."""

        def candidates() -> Iterator[int]:
            yield index
            fitting = np.flatnonzero(self.captions.row_lengths <= length) if self.captions else self.image_count
            yield from np.random.default_rng((self.seed, epoch, index)).permutation(fitting)[:_MOST_STAND_INS].tolist()

        for candidate in candidates():
            try:
                self.inputs.load([candidate], self.seed, epoch)
            except UnreadableImage as error:
                damaged.append(error)
            else:
                return candidate
        raise damaged[0]


@dataclass(frozen=True)
class OrderedBatches:
    """Every image once, in order. The last batch is filled up with the last image, for the caller to drop."""

    load: Callable[[list[int]], Any]
    images: Sequence[int]
    batch_size: int
    host: int = 0
    hosts: int = 1

    def __len__(self) -> int:
        return -(-len(self.images) // self.batch_size)

    def __call__(self, number: int) -> Any:
        everyone = np.minimum(number * self.batch_size + np.arange(self.batch_size), len(self.images) - 1)
        return self.load([self.images[place] for place in everyone.reshape(self.hosts, -1)[self.host].tolist()])


@dataclass(frozen=True)
class _Guarded:
    """Returns a user's error in place of raising it, since grain would wrap it in a traceback."""

    make: Callable[[int], Any]

    def __call__(self, number: int) -> Any:
        try:
            return self.make(number)
        except OsicError as error:
            return error


def _checked(items: Iterator[Any], may_skip: int | None) -> Iterator[Any]:
    named: set[str] = set()
    for item in items:
        if isinstance(item, OsicError):
            raise item
        if isinstance(item, Batch) and item.damaged:
            for error in item.damaged:
                if error.name in named:
                    continue
                named.add(error.name)
                if may_skip is not None and len(named) > may_skip:
                    raise OsicError(
                        f"{error}\nThat is more unreadable training images than --config.data.max_bad_share allows. "
                        "Replace the files or raise it, and run the same command to resume."
                    )
                warn(f"{error} It is skipped, and another image takes its place.")
            item = item._replace(damaged=())
        yield item


@contextlib.contextmanager
def stream(
    make: Callable[[int], Item], start: int, stop: int, workers: int = 0, may_skip: int | None = None
) -> Iterator[Iterator[Item]]:
    """Yields an iterator of `make(start)` to `make(stop - 1)`, made ahead by threads or `workers` processes.

    It raises once more than `may_skip` training images have proved unreadable (`Dataset.may_skip`).
    """
    workers = min(workers, max(stop - start, 0))
    with worker_processes(make, workers) if workers else contextlib.nullcontext(make) as call:
        threads = workers or 2
        reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        items = iter(grain.MapDataset.range(start, stop).map(_Guarded(call)).to_iter_dataset(reading))
        try:
            yield _checked(items, may_skip)
        finally:
            items.close()


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Gives each item only once the next has been made, so that the devices always have work waiting."""
    return (item for item, _ in itertools.pairwise(itertools.chain(items, [None])) if item is not None)
