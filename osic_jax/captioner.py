"""Captions pictures with a trained model. Imports nothing that only training or scoring needs."""

import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, overload

import jax
import numpy as np
from PIL import Image

from osic_jax.config import parse
from osic_jax.data.images import load_image
from osic_jax.errors import OsicError
from osic_jax.generation import SearchOptions, make_search
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.recipe import Recipe

Picture = str | os.PathLike[str] | Image.Image | np.ndarray


class Captioner:
    """Make one with `Captioner.load`, then call it on a picture or a list of them."""

    def __init__(self, recipe: Recipe, params: dict[str, Any]) -> None:
        self._recipe, self._params = recipe, jax.device_put(params)
        self._search = make_search(recipe.blueprint(), SearchOptions.of(recipe.values))

    @classmethod
    def load(
        cls, model: str | os.PathLike[str], *, checkpoint: str | int = "best", beam_size: int | None = None
    ) -> "Captioner":
        """`model` is a run's folder. It needs neither the run's data nor the hub."""
        run = RunFolder(model)
        recipe = run.recipe()
        if beam_size is not None:
            recipe = replace(recipe, values=recipe.values | parse({"decode.beam_size": beam_size}))
        return cls(recipe, run.checkpoints.weights(checkpoint).params)

    @overload
    def __call__(self, images: Picture) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[Picture]) -> list[str]: ...
    def __call__(self, images: Picture | Iterable[Picture]) -> str | list[str]:
        """Raises OsicError for a picture that can't be read."""
        is_batch = isinstance(images, np.ndarray) and images.ndim == 4
        if isinstance(images, str | os.PathLike | Image.Image | np.ndarray) and not is_batch:
            return self([images])[0]
        captions = []
        for result in self.each(images):  # type: ignore[arg-type]
            if isinstance(result, OsicError):
                raise result
            captions.append(result)
        return captions

    def each(self, images: Iterable[Picture]) -> Iterator[str | OsicError]:
        """Yields each picture's caption, or the reason why it can't be read. Holds one batch at a time."""
        remaining, size = iter(images), 0
        with ThreadPoolExecutor() as pool:
            while batch := list(itertools.islice(remaining, self._recipe.values["decode.batch_size"])):
                loaded = list(pool.map(self._load, batch))
                pixels = [item for item in loaded if isinstance(item, np.ndarray)]
                captions: Iterator[str] = iter(())
                if pixels:
                    # Padded to a size already compiled, or else to a power of two.
                    size = max(size, 1 << (len(pixels) - 1).bit_length())
                    found = self._search(self._params, np.stack(pixels + pixels[-1:] * (size - len(pixels))))
                    captions = (" ".join(self._recipe.vocabulary.decode(row[0])) for row in np.asarray(found.tokens))
                yield from (item if isinstance(item, OsicError) else next(captions) for item in loaded)

    def _load(self, image: Picture) -> np.ndarray | OsicError:
        try:
            return load_image(image, self._recipe.backbone.image_size)
        except OsicError as error:
            return error
