"""Captions pictures with a trained model. Imports nothing that only training or scoring needs."""

import functools
import itertools
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from osic_jax.console import progress, warn
from osic_jax.data.images import Picture, find_images, load_to_caption
from osic_jax.data.tiles import Grid, by_picture, cut, tile_mask
from osic_jax.decoding.guide import Guide
from osic_jax.decoding.policy import BANNED, Decoded
from osic_jax.devices import explaining_out_of_memory
from osic_jax.errors import OsicError
from osic_jax.heap import release_stranded_memory
from osic_jax.inference.ensemble import Ensemble, Member
from osic_jax.inference.guidance import Guidance, Prefix, Word
from osic_jax.inference.search import Draws, Sampling, SearchOptions, inference_compute, make_search
from osic_jax.model.inputs import ModelInput
from osic_jax.model.layers import Compute
from osic_jax.model.osic import Encoded
from osic_jax.runs.familiar import UNFAMILIAR, summarise
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import ModelName, open_models

Tiles = tuple[UInt8[np.ndarray, "n S S 3"], Grid]  # A picture as one model sees it.

_SHORTEST_PROMPT = 32  # Tokens. Prompts are padded to a power of two, so that a new one seldom compiles.


@dataclass(frozen=True)
class Description:
    """What a `Captioner` made of one picture."""

    image: Picture
    captions: list[str] = field(default_factory=list)  # Best first, unless sampled. Empty if there is an `error`.
    log_probs: list[float] = field(default_factory=list)
    error: str | None = None  # Why the picture can't be read.
    words: list[Word] = field(default_factory=list)  # Of the best caption, each with its probability.
    confidences: list[float] = field(default_factory=list)  # From 0 to 1. Captions with low ones invent more often.
    cuts: list[bool] = field(default_factory=list)  # Whether each caption reached the limit before it ended.
    unfamiliar: bool = False  # The picture is unlike those that the model learnt from.
    # If it was asked for: each word of the best caption, and where on the picture the model looked for it.
    attention: list[tuple[str, Float[np.ndarray, "h h"]]] = field(default_factory=list, compare=False)

    @property
    def log_prob(self) -> float | None:
        """The best caption's log-probability."""
        return self.log_probs[0] if self.log_probs else None

    @property
    def cut(self) -> bool:
        """True if the best caption reached the limit before it ended."""
        return any(self.cuts[:1])


@dataclass(frozen=True)
class _Request:
    """What one call of `describe` asks for."""

    options: SearchOptions
    n_best: int
    prefix: Prefix
    guide: Guide | None
    sampling: Sampling | None
    as_scored: bool
    prompt: str
    attention: bool


class _Seen(NamedTuple):
    """What a search tells of each picture besides its captions."""

    summary: Float[Array, "*B c"]
    attention: Float[Array, "*B L T"] | None


def _inspect(model: Any, encoded: Encoded, decoded: Decoded, start: int, attention: bool) -> _Seen:
    last_sight = encoded.stages[0][-1]
    summary = summarise(last_sight.reshape(len(decoded.tokens), -1, *last_sight.shape[2:]))
    if not attention:
        return _Seen(summary, None)
    inputs = jnp.pad(decoded.tokens[:, 0, :-1], ((0, 0), (1, 0)), constant_values=start)
    return _Seen(summary, model.decoder.attention_maps(encoded.context, inputs, jnp.indices(inputs.shape)[1]))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _batch_of(recipe: Recipe, pictures: Sequence[Tiles], size: int, prompt: str) -> ModelInput:
    """Returns a model's input, filled up to `size` pictures."""
    filled = [*pictures, *[pictures[-1]] * (size - len(pictures))]
    ids = mask = None
    if prompts := recipe.prompts([prompt] * size, [grid for _, grid in filled]):
        padding = ((0, 0), (0, _power_of_two(max(prompts.ids.shape[1], _SHORTEST_PROMPT)) - prompts.ids.shape[1]))
        ids, mask = (np.pad(rows, padding) for rows in prompts.of(range(size)))
    if not recipe.reads_tiles:
        return ModelInput(np.concatenate([tiles for tiles, _ in filled]), None, None, ids, mask)
    counts = [len(tiles) for tiles, _ in pictures] + [0] * (size - len(pictures))  # The filling skips the tower.
    present = tile_mask(counts, max(counts))
    return ModelInput(by_picture(np.concatenate([tiles for tiles, _ in pictures]), present), None, present, ids, mask)


def _is_one(images: Any) -> bool:
    if isinstance(images, str | os.PathLike):
        return not os.path.isdir(images)
    if hasattr(images, "ndim"):
        return images.ndim != 4
    return not isinstance(images, Iterable) or isinstance(images, bytes | bytearray) or hasattr(images, "read")


def _pictures(images: Picture | Iterable[Picture]) -> Iterator[Any]:
    several: Any = [images] if _is_one(images) or isinstance(images, str | os.PathLike) else images
    for image in several:
        is_folder = isinstance(image, str | os.PathLike) and os.path.isdir(image)
        yield from find_images([image]) if is_folder else [image]


class Captioner:
    """Make one with `Captioner.load`. Several threads may share it.

    It takes paths, folders, bytes, open binary files, PIL images and arrays, alone or in any iterable.
    """

    def __init__(self, recipe: Recipe, params: dict[str, Any], others: Sequence[Member] = ()) -> None:
        self._recipe = recipe
        self._guidance = Guidance(recipe)
        self._ensemble = Ensemble([(recipe, params), *others]) if others else None
        self._compute = inference_compute(recipe.config, jax.devices()[0])
        self._blueprint = recipe.blueprint(self._compute)
        weights = self._ensemble.quantised(self._compute) if self._ensemble else self._blueprint.quantised(params)
        self._params = jax.device_put(weights)
        self._readers = [group[0] for group in self._ensemble.recipes] if self._ensemble else [recipe]
        self._searches: dict[tuple[Compute, SearchOptions, bool], Any] = {}
        self._lock = threading.RLock()  # One search fills the device, so threads lose nothing by waiting.

    @classmethod
    def load(
        cls,
        model: ModelName | Sequence[ModelName] | None = None,
        *,
        checkpoint: str | int = "best",
        beam_size: int | None = None,
        backbone: str | os.PathLike[str] | None = None,
        trust_code: bool = False,
        prompt: str | None = None,
        max_words: int | None = None,
        tiles: int | None = None,
        precision: str | None = None,
    ) -> "Captioner":
        """`model` is a run, an export, a shipped name or a vision-language model such as SmolVLM; None is osic-siglip.

        A list of them is an ensemble, which decodes with the first one's settings. `checkpoint` chooses within a
        run. `backbone` is a folder to read in place of the hub, for an export that names its backbone.
        `trust_code` lets the model import the components that it names. `prompt` is what a language model is asked,
        `max_words` is where a caption is cut, `tiles` is `data.tiles` and `precision` is `decode.precision`. Those
        four are the model's own unless they are given.
        """
        overrides = {"model.decoder.prompt": prompt, "data.max_words": max_words}
        overrides |= {"data.tiles": tiles, "decode.precision": precision}
        overrides = {name: value for name, value in overrides.items() if value is not None}
        first, *others = open_models(model, checkpoint, overrides, trust=trust_code, backbone=backbone)
        recipe = replace(first.recipe, config=first.recipe.config.with_beam(beam_size))
        return cls(recipe, first.params, [(other.recipe, other.params) for other in others])

    def __call__(
        self,
        images: Picture | Iterable[Picture],
        *,
        prefix: str = "",
        no_repeat: int = 0,
        sampling: Sampling | None = None,
        prompt: str | None = None,
    ) -> Any:
        """Returns a caption for one picture, or a list for several. Raises OsicError if one can't be read."""
        captions = []
        is_one = _is_one(images)
        hidden = is_one or threading.current_thread() is not threading.main_thread()
        with progress("Captioning", None, hidden=hidden) as advance:
            for description in self.describe(
                images, prefix=prefix, no_repeat=no_repeat, sampling=sampling, prompt=prompt
            ):
                if description.error:
                    raise OsicError(description.error)
                captions.append(description.captions[0])
                advance()
        return captions[0] if is_one else captions

    def describe(
        self,
        images: Picture | Iterable[Picture],
        n_best: int = 1,
        *,
        prefix: str = "",
        no_repeat: int = 0,
        sampling: Sampling | None = None,
        as_scored: bool = False,
        prompt: str | None = None,
        attention: bool = False,
    ) -> Iterator[Description]:
        """Yields a description of each picture in turn, readable or not. It holds one batch at a time.

        The beam widens to `n_best` if it is narrower. Every caption starts with `prefix`, and no run of
        `no_repeat` words comes twice in it. With `sampling`, the captions are `n_best` independent draws.
        A cut caption ends at its last whole sentence, unless `as_scored` asks for the text that `eval` scores.
        `prompt` is what a language model is asked in this call. `attention` fills that field of each description.
        """
        if n_best < 1:
            raise OsicError(f"The number of captions to give must be 1 or more, not {n_best}.")
        rows = n_best if sampling else max(n_best, self._recipe.config.decode.beam_size)
        options = SearchOptions.of(replace(self._recipe, config=self._recipe.config.with_beam(rows)))
        if prompt:
            self._recipe.overridden({"model.decoder.prompt": prompt})  # Refuses one that the model can't take.
        if attention and (self._ensemble or not self._recipe.shows_attention):
            raise OsicError(
                "Attention maps are for a single model with the built-in decoder on a grid of tokens, such as "
                "osic-siglip. An ensemble, a language model and a decoder or embedding of your own have none."
            )
        start = self._guidance.prefix(prefix)
        with self._lock:
            guide = self._guidance.guide(start, no_repeat)
        request = _Request(options, n_best, start, guide, sampling, as_scored, prompt or "", attention)
        return self._describe(_pictures(images), request)

    def _describe(self, pictures: Iterator[Picture], request: _Request) -> Iterator[Description]:
        numbered = enumerate(pictures)
        size = 0
        with ThreadPoolExecutor() as pool, explaining_out_of_memory("Try a narrower beam."):
            while batch := dict(itertools.islice(numbered, self._recipe.config.decode.batch_size)):
                loaded = dict(zip(batch, pool.map(self._load, batch.values()), strict=True))
                readable = {number: tiles for number, tiles in loaded.items() if isinstance(tiles, list)}
                found = {}
                if readable:
                    size = max(size, _power_of_two(len(readable)))  # A size that is compiled already will do.
                    found = self._search_batch(readable, size, request)
                for number, image in batch.items():
                    if number in found:
                        yield self._description(image, *found[number], request)
                    else:
                        yield Description(image, error=str(loaded[number]))

    def _load(self, image: Picture) -> list[Tiles] | OsicError:
        sizes = [recipe.resizing for recipe in self._readers]
        try:
            return list(map(cut, load_to_caption(image, sizes), sizes))
        except OsicError as error:
            return error

    def _search_batch(
        self, pictures: dict[int, list[Tiles]], size: int, request: _Request
    ) -> dict[int, tuple[Decoded, _Seen]]:
        """Returns what was found for each picture, by its number."""
        by_reader = zip(self._readers, zip(*pictures.values(), strict=True), strict=True)
        inputs = [_batch_of(recipe, own, size, request.prompt) for recipe, own in by_reader]
        numbers = np.pad(list(pictures), (0, size - len(pictures)), mode="edge")
        sampling = request.sampling
        draws = Draws(numbers, sampling.temperature, sampling.top_p, sampling.seed) if sampling else None
        found = self._search(inputs if self._ensemble else inputs[0], request, draws)
        return {number: jax.tree.map(operator.itemgetter(row), found) for row, number in enumerate(pictures)}

    def _search(
        self, inputs: ModelInput | list[ModelInput], request: _Request, draws: Draws | None
    ) -> tuple[Decoded, _Seen]:
        with self._lock:
            compute = self._compute
            key = (compute, request.options, request.attention)
            if key not in self._searches:
                bind = self._ensemble.binder(compute) if self._ensemble else self._blueprint.bind
                inspect = functools.partial(_inspect, start=request.options.special.start, attention=request.attention)
                self._searches[key] = make_search(bind, request.options, inspect=inspect)
            release_stranded_memory()
            decoded, seen = jax.device_get(self._searches[key](self._params, inputs, request.guide, draws))
            if np.isfinite(decoded.log_probs[:, 0]).all():
                return decoded, seen
            if compute.precision in ("float32", "int8"):
                raise OsicError("The model gives no finite scores, so its training must have diverged.")
            warn(f"The model overflows {compute.precision}, so it runs in float32.")
            self._compute, self._blueprint = Compute(), self._recipe.blueprint()
            return self._search(inputs, request, draws)

    def _description(self, image: Picture, decoded: Any, seen: Any, request: _Request) -> Description:
        """`decoded` and `seen` are of one picture."""
        rows = [row for row in range(request.n_best) if decoded.log_probs[row] > BANNED / 2]  # A beam may not be full.
        captions = [
            self._guidance.read(request.prefix, decoded.tokens[row], decoded.token_log_probs[row], request.as_scored)
            for row in rows
        ]
        familiarity = self._recipe.familiar.familiarity(seen.summary) if self._recipe.familiar else 1.0
        return Description(
            image,
            captions=[caption.text for caption in captions],
            log_probs=[caption.log_prob for caption in captions],
            words=captions[0].words,
            confidences=[caption.confidence * familiarity for caption in captions],
            cuts=[caption.cut for caption in captions],
            unfamiliar=familiarity < UNFAMILIAR,
            attention=self._guidance.by_word(decoded.tokens[0], seen.attention) if request.attention else [],
        )
