"""Captions pictures with a trained model. Imports nothing that only training or scoring needs."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import jax
import numpy as np
from jaxtyping import UInt8
from PIL import Image

from osic_jax.console import progress, warn
from osic_jax.data.images import find_images, load_to_caption
from osic_jax.decoding.guide import Guide
from osic_jax.decoding.policy import BANNED, Decoded
from osic_jax.devices import explaining_out_of_memory
from osic_jax.errors import OsicError
from osic_jax.inference.ensemble import Ensemble, Member
from osic_jax.inference.guidance import Caption, Guidance, Prefix, Word
from osic_jax.inference.search import Draws, Sampling, SearchOptions, inference_compute, make_search
from osic_jax.model.inputs import ModelInput
from osic_jax.model.layers import Compute
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import ModelName, open_models

Picture = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray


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


def _description(image: Picture, captions: Sequence[Caption]) -> Description:
    return Description(
        image,
        captions=[caption.text for caption in captions],
        log_probs=[caption.log_prob for caption in captions],
        words=captions[0].words,
        confidences=[caption.confidence for caption in captions],
        cuts=[caption.cut for caption in captions],
    )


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
        self._params = jax.device_put(self._ensemble.params if self._ensemble else params)
        self._readers = [group[0] for group in self._ensemble.recipes] if self._ensemble else [recipe]
        self._sizes = [(each.backbone.image_size, each.backbone.resize_filter) for each in self._readers]
        self._compute = inference_compute(recipe.config, jax.devices()[0])
        self._searches: dict[tuple[Compute, SearchOptions], Any] = {}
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
    ) -> "Captioner":
        """`model` is a run, an export, a shipped name or a vision-language model such as SmolVLM; None is osic-siglip.

        A list of them is an ensemble, which decodes with the first one's settings. `checkpoint` chooses within a
        run. `backbone` is a folder to read in place of the hub, for an export that names its backbone.
        `trust_code` lets the model import the components that it names. `prompt` is what a language model is asked,
        and `max_words` is where a caption is cut; both are the model's own unless they are given.
        """
        overrides = {"model.decoder.prompt": prompt, "data.max_words": max_words}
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
    ) -> Any:
        """Returns a caption for one picture, or a list for several. Raises OsicError if one can't be read."""
        captions = []
        is_one = _is_one(images)
        hidden = is_one or threading.current_thread() is not threading.main_thread()
        with progress("Captioning", None, hidden=hidden) as advance:
            for description in self.describe(images, prefix=prefix, no_repeat=no_repeat, sampling=sampling):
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
    ) -> Iterator[Description]:
        """Yields a description of each picture in turn, readable or not. It holds one batch at a time.

        The beam widens to `n_best` if it is narrower. Every caption starts with `prefix`, and no run of
        `no_repeat` words comes twice in it. With `sampling`, the captions are `n_best` independent draws.
        A cut caption ends at its last whole sentence, unless `as_scored` asks for the text that `eval` scores.
        """
        if n_best < 1:
            raise OsicError(f"The number of captions to give must be 1 or more, not {n_best}.")
        rows = n_best if sampling else max(n_best, self._recipe.config.decode.beam_size)
        options = SearchOptions.of(replace(self._recipe, config=self._recipe.config.with_beam(rows)))
        start = self._guidance.prefix(prefix)
        with self._lock:
            guide = self._guidance.guide(start, no_repeat)
        return self._describe(_pictures(images), _Request(options, n_best, start, guide, sampling, as_scored))

    def _describe(self, pictures: Iterator[Picture], request: _Request) -> Iterator[Description]:
        numbered = enumerate(pictures)
        size = 0
        with ThreadPoolExecutor() as pool, explaining_out_of_memory("Try a narrower beam."):
            while batch := dict(itertools.islice(numbered, self._recipe.config.decode.batch_size)):
                loaded = dict(zip(batch, pool.map(self._load, batch.values()), strict=True))
                readable = {number: pixels for number, pixels in loaded.items() if isinstance(pixels, list)}
                captions = {}
                if readable:
                    # Padded to a size already compiled, or else to a power of two.
                    size = max(size, 1 << (len(readable) - 1).bit_length())
                    captions = self._caption_batch(readable, size, request)
                for number, image in batch.items():
                    if number in captions:
                        yield _description(image, captions[number])
                    else:
                        yield Description(image, error=str(loaded[number]))

    def _load(self, image: Picture) -> list[UInt8[np.ndarray, "S S 3"]] | OsicError:
        try:
            return load_to_caption(image, self._sizes)
        except OsicError as error:
            return error

    def _caption_batch(
        self, pictures: dict[int, list[UInt8[np.ndarray, "S S 3"]]], size: int, request: _Request
    ) -> dict[int, list[Caption]]:
        """Returns the captions of each picture, by its number. The last picture is repeated to fill `size`."""
        numbers = np.pad(list(pictures), (0, size - len(pictures)), mode="edge")
        pixels = zip(*(pictures[number] for number in numbers.tolist()), strict=True)
        inputs = [recipe.model_input(np.stack(own)) for recipe, own in zip(self._readers, pixels, strict=True)]
        sampling = request.sampling
        draws = Draws(numbers, sampling.temperature, sampling.top_p, sampling.seed) if sampling else None
        decoded = self._search(inputs if self._ensemble else inputs[0], request, draws)

        captions = {}
        for number, tokens, log_probs, token_log_probs in zip(pictures, *map(np.asarray, decoded), strict=False):
            rows = [row for row in range(request.n_best) if log_probs[row] > BANNED / 2]  # A beam may not be full.
            captions[number] = [
                self._guidance.read(request.prefix, tokens[row], token_log_probs[row], request.as_scored)
                for row in rows
            ]
        return captions

    def _search(self, inputs: ModelInput | list[ModelInput], request: _Request, draws: Draws | None) -> Decoded:
        with self._lock:
            compute = self._compute
            key = (compute, request.options)
            if key not in self._searches:
                bind = self._ensemble.binder(compute) if self._ensemble else self._recipe.blueprint(compute).bind
                self._searches[key] = make_search(bind, request.options)
            decoded = jax.device_get(self._searches[key](self._params, inputs, request.guide, draws))
            if np.isfinite(decoded.log_probs[:, 0]).all():
                return decoded
            if compute == Compute():
                raise OsicError("The model gives no finite scores, so its training must have diverged.")
            warn(f"The model overflows {compute.dtype}, so it runs in float32.")
            self._compute = Compute()
            return self._search(inputs, request, draws)
