"""What a drawn caption earns. Every reward takes texts and runs on the host, called from within the compiled step."""

import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from osic_jax.config import Component, blaming, is_code
from osic_jax.config.sections import SCSTOptions
from osic_jax.devices import DeviceMesh
from osic_jax.errors import OsicError
from osic_jax.metrics.chair import Synonyms
from osic_jax.metrics.cider import CiderD
from osic_jax.metrics.statistics import has_bad_ending
from osic_jax.text.scripts import Splitter, scoring_tokenizer
from osic_jax.text.tokens import Tokenizer

# JAX copies an operand of over 100 kB on a thread of its pool. On one core, the step holds the only one.
_TOKENS_A_PIECE = 16_384

# From images, their captions, and whether each caption ended before the limit of length.
Reward = Callable[[list[int], list[str], Bool[np.ndarray, "n"]], Float[np.ndarray, "n"]]


class Earned(NamedTuple):
    reward: Float[Array, "B M"]
    words: Float[Array, "B M"]
    ends_badly: Float[Array, "B M"]


def _cider(references: Sequence[Sequence[str]], split: Splitter) -> Reward:
    """CIDEr-D against the training references, with the end token counted as a word."""
    cider = CiderD([list(map(split, texts)) for texts in references], end_token=True)
    return lambda images, captions, ended: cider.score(images, list(map(split, captions)), ended)


def _users(component: Component, references: Sequence[Sequence[str]]) -> Reward:
    function = component.make([list(texts) for texts in references])

    def reward(images: list[int], captions: list[str], ended: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
        with blaming(str(component)):
            found = np.asarray(function(images, captions), np.float32)
        if found.shape != (len(captions),):
            raise OsicError(f"{component} gave shape {found.shape} for {len(captions)} captions, not a float for each.")
        if not np.isfinite(found).all():
            raise OsicError(f"{component} gave no finite number for {captions[np.isfinite(found).argmin()]!r}.")
        return found

    # So that a fault shows before slow work.
    reward([0, 0, len(references) - 1], [references[0][0], references[-1][0], references[-1][0]], np.ones(3, bool))
    return reward


def _without_inventions(reward: Reward, references: Sequence[Sequence[str]], options: SCSTOptions) -> Reward:
    """CIDEr forgives an object that isn't there if the rest of the caption is common enough."""
    synonyms = Synonyms.read(Path(options.synonyms), "scst.synonyms")
    present = [{name for text in texts for name in synonyms.mentions(text)} for texts in references]

    def penalised(images: list[int], captions: list[str], ended: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
        invented = [set(synonyms.mentions(text)) - present[i] for i, text in zip(images, captions, strict=True)]
        return reward(images, captions, ended) - options.object_penalty * np.array(list(map(len, invented)))

    return penalised


class HostReward:
    def __init__(
        self, options: SCSTOptions, references: Sequence[Sequence[str]], tokenizer: Tokenizer, mesh: DeviceMesh
    ) -> None:
        self._tokenizer = tokenizer
        self._mesh = mesh
        self._split = scoring_tokenizer([text for texts in references for text in texts])
        if is_code(options.reward):
            self._reward = _users(Component("reward", options.reward, options.options), references)
        else:
            self._reward = _cider(references, self._split)
        if options.object_penalty:
            self._reward = _without_inventions(self._reward, references, options)
        try:
            jax.local_devices(backend="cpu")
        except RuntimeError as error:  # JAX was in use before we could add one.
            raise OsicError("The reward needs a CPU device beside the card. Set JAX_PLATFORMS=cuda,cpu.") from error
        self._lock = threading.Lock()  # Each device calls from a thread of its own.
        self.failure: Exception | None = None

    def __call__(self, images: Int[Array, "B"], tokens: Int[Array, "B M L"]) -> Earned:
        """Rewards captions within a compiled program. Each device hands its own rows to its own host."""

        def of_own_rows(images: Int[Array, "b"], tokens: Int[Array, "b M L"]) -> Float[Array, "b M 3"]:
            result = jax.ShapeDtypeStruct((*tokens.shape[:2], len(Earned._fields)), np.float32)
            pieces = jnp.array_split(tokens.ravel(), -(-tokens.size // _TOKENS_A_PIECE))
            return jax.pure_callback(functools.partial(self._or_nan, tokens.shape), result, images, pieces)

        found = self._mesh.on_each_device(of_own_rows)(images, tokens)
        return Earned(found[..., 0], found[..., 1], found[..., 2])

    def _or_nan(
        self, shape: tuple[int, ...], images: Int[Array, "b"], pieces: Sequence[Int[Array, "n"]]
    ) -> Float[np.ndarray, "b M 3"]:
        """Raising here would leave the other devices waiting. NaN has them all skip the step, and the loop raises."""
        with self._lock:
            if self.failure is None:
                try:
                    return self.on_host(np.asarray(images), np.concatenate(pieces).reshape(shape))
                except Exception as error:
                    self.failure = error
        return np.full((*shape[:2], len(Earned._fields)), np.nan, np.float32)

    def on_host(self, images: Int[np.ndarray, "b"], tokens: Int[np.ndarray, "b M L"]) -> Float[np.ndarray, "b M 3"]:
        """Returns the fields of `Earned`, along the last axis."""
        rows = tokens.reshape(-1, tokens.shape[-1])
        captions = list(map(self._tokenizer.decode, rows.tolist()))
        ended = (rows == self._tokenizer.special.end).any(-1)
        rewards = self._reward(images.repeat(tokens.shape[1]).tolist(), captions, ended)
        words = list(map(self._split, captions))
        columns = [rewards, list(map(len, words)), list(map(has_bad_ending, words))]
        return np.array(columns, np.float32).T.reshape(*tokens.shape[:2], -1)
