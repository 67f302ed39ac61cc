"""The input pipeline. A batch is a pure function of the seed and the step.

So there is no iterator state to save, and neither a resume nor the number of workers or hosts changes
what is trained on. Workers import this module: it must not open a JAX device.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import grain
import numpy as np
from jaxtyping import Int, UInt8

from osic_jax.console import warn
from osic_jax.data.augment import load_augmented, load_view
from osic_jax.data.images import UnreadableImage
from osic_jax.data.packing import Packed, bucket_for, pack
from osic_jax.data.records import ImageSource
from osic_jax.data.workers import worker_processes
from osic_jax.errors import OsicError
from osic_jax.text.tokens import SpecialIds

Item = TypeVar("Item")
_MOST_STAND_INS = 50


class Inputs(Protocol):
    """What the model is given for each of a list of images: `Pixels`, or `CachedFeatures`."""

    def load(self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Any: ...


@dataclass(frozen=True)
class Pixels:
    images: Sequence[ImageSource]
    size: int
    resize_filter: str = "bicubic"
    view: int = 0

    def load(
        self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None
    ) -> UInt8[np.ndarray, "B S S 3"]:
        """Augmented if each image is given a seed."""
        if seeds is None:
            return np.stack([load_view(self.images[i], self.size, self.resize_filter, self.view) for i in indices])
        rngs = map(np.random.default_rng, seeds)
        return np.stack([load_augmented(self.images[i], self.size, next(rngs), self.resize_filter) for i in indices])


@dataclass(frozen=True)
class Views:
    """Several views of each image. It shows them in turn, one an epoch."""

    views: Sequence[Inputs]

    def load(self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Any:
        if seeds is None:
            return self.views[0].load(indices)
        each = [self.views[sum(seed) % len(self.views)].load([i]) for i, seed in zip(indices, seeds, strict=True)]
        return list(map(np.concatenate, zip(*each, strict=True))) if isinstance(each[0], list) else np.concatenate(each)


class EncodedCaptions:
    """Every training caption's tokens in one array, which is small to send to a worker."""

    def __init__(
        self, captions: Sequence[Sequence[Sequence[int]]], max_words: int, special: SpecialIds = SpecialIds()
    ) -> None:
        self._special = special
        self._starts = np.cumsum([0, *map(len, captions)])
        self._tokens = np.full((self._starts[-1], max_words), special.pad, np.int32)
        for row, caption in enumerate(caption for image in captions for caption in image):
            self._tokens[row, : len(caption)] = caption
        self.row_lengths = np.add.reduceat((self._tokens != special.pad).sum(1), self._starts[:-1])

    def packed(self, images: Int[np.ndarray, "B"], length: int) -> Packed:
        first, last = self._starts[images, None], self._starts[images + 1, None]
        rows = first + np.arange((last - first).max())
        captions = np.where((rows < last)[..., None], self._tokens[np.minimum(rows, last - 1)], self._special.pad)
        return pack(captions, length, special=self._special)


class Batch(NamedTuple):
    """One host's share of a step, as A micro-batches of b images."""

    images: Int[np.ndarray, "A b"]  # Indices into the training split, of the images that were loaded.
    inputs: Any  # Pixels [A, b, S, S, 3], or a list of features [A, b, h, h, c].
    captions: Packed | None  # [A, b, P]
    damaged: tuple[UnreadableImage, ...] = ()  # Others took their places. `stream` names these, and clears this.


@dataclass(frozen=True)
class TrainingBatches:
    """Each epoch is a new shuffle, less the few images that don't fill a last batch."""

    inputs: Inputs
    image_count: int
    batch_size: int
    seed: int
    captions: EncodedCaptions | None = None
    buckets: Sequence[int] = ()
    augment: bool = False
    micro_batches: int = 1
    host: int = 0
    hosts: int = 1

    def __call__(self, step: int) -> Batch:
        epoch, batch = divmod(step, self.image_count // self.batch_size)
        order = grain.MapDataset.range(self.image_count).shuffle(self.seed).repeat()
        first = epoch * self.image_count + batch * self.batch_size
        everyone = np.array([order[first + i] for i in range(self.batch_size)])
        ours = everyone.reshape(self.micro_batches, self.hosts, -1)[:, self.host]
        # From the whole batch, so that all hosts agree on it.
        length = bucket_for(self.captions.row_lengths[everyone].max(), self.buckets) if self.captions else 0

        def fold(array: np.ndarray) -> np.ndarray:
            return array.reshape(*ours.shape, *array.shape[1:])

        indices = ours.ravel().tolist()
        damaged: list[UnreadableImage] = []
        try:
            loaded = self._load(indices, epoch)
        except UnreadableImage:
            indices = [self._readable(index, epoch, length, damaged) for index in indices]
            loaded = self._load(indices, epoch)
        inputs = list(map(fold, loaded)) if isinstance(loaded, list) else fold(loaded)
        packed = self.captions.packed(np.array(indices), length) if self.captions else None
        return Batch(fold(np.array(indices)), inputs, packed and Packed(*map(fold, packed)), tuple(damaged))  # type: ignore[arg-type]

    def _load(self, indices: Sequence[int], epoch: int) -> Any:
        return self.inputs.load(indices, [(self.seed, epoch, i) for i in indices] if self.augment else None)

    def _readable(self, index: int, epoch: int, length: int, damaged: list[UnreadableImage]) -> int:
        """That image, or a stand-in whose captions fit the row. The seed chooses it, so a resume does the same."""

        def candidates() -> Iterator[int]:
            yield index
            fitting = np.flatnonzero(self.captions.row_lengths <= length) if self.captions else self.image_count
            yield from np.random.default_rng((self.seed, epoch, index)).permutation(fitting)[:_MOST_STAND_INS].tolist()

        for candidate in candidates():
            try:
                self._load([candidate], epoch)
            except UnreadableImage as error:
                damaged.append(error)
            else:
                return candidate
        raise damaged[0]


@dataclass(frozen=True)
class OrderedBatches:
    """Every image once, in order. The last batch is filled up with the last image, for the caller to drop."""

    inputs: Inputs
    image_count: int
    batch_size: int
    host: int = 0
    hosts: int = 1

    def __len__(self) -> int:
        return -(-self.image_count // self.batch_size)

    def __call__(self, number: int) -> Any:
        everyone = np.minimum(number * self.batch_size + np.arange(self.batch_size), self.image_count - 1)
        return self.inputs.load(everyone.reshape(self.hosts, -1)[self.host].tolist())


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
