"""What a drawn caption earns, and what that is compared with."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from osic_jax.config import Component, blaming, is_code
from osic_jax.config.sections import SCSTOptions
from osic_jax.errors import OsicError
from osic_jax.metrics.cider import CiderD
from osic_jax.metrics.device_cider import DeviceCider
from osic_jax.text.orthography import tokenize_turkish
from osic_jax.text.scoring import tokenize
from osic_jax.text.scripts import by_character
from osic_jax.text.tokens import Tokenizer
from osic_jax.text.words import Vocabulary

HostReward = Callable[[Int[np.ndarray, "n"], Int[np.ndarray, "n L"]], Float[np.ndarray, "n"]]

# The device pads every image's references to the most and the longest. Past this many words the host is quicker.
_MOST_PADDED_WORDS = 10_000


def _cider(references: Sequence[Sequence[str]], tokenizer: Tokenizer) -> DeviceCider | HostReward:
    """CIDEr-D against the training references, with the end token counted as a word."""
    split = by_character if tokenizer.by_character else tokenize_turkish if tokenizer.turkish else tokenize
    special = tokenizer.special
    cider = CiderD([list(map(split, texts)) for texts in references], end_token=True)
    if isinstance(tokenizer, Vocabulary) and tokenizer.matches_scorer:  # So no text is needed.
        on_device = DeviceCider.of(cider, tokenizer.as_scored, special)
        if np.prod(on_device.padded) <= _MOST_PADDED_WORDS:
            return on_device

    def reward(images: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        captions = [split(tokenizer.decode(row)) for row in tokens.tolist()]
        return cider.score(images.tolist(), captions, ended=(tokens == special.end).any(-1))

    return reward


def _own(component: Component, references: Sequence[Sequence[str]], tokenizer: Tokenizer) -> HostReward:
    function = component.make([list(texts) for texts in references])

    def of_texts(images: list[int], captions: list[str]) -> np.ndarray:
        with blaming(str(component)):
            found = np.asarray(function(images, captions), np.float32)
        if found.shape != (len(captions),):
            raise OsicError(f"{component} gave shape {found.shape} for {len(captions)} captions, not a float for each.")
        if not np.isfinite(found).all():
            raise OsicError(f"{component} gave no finite number for {captions[np.isfinite(found).argmin()]!r}.")
        return found

    of_texts([0, 0, len(references) - 1], [references[0][0], references[-1][0], references[-1][0]])  # Fail early.
    return lambda images, tokens: of_texts(images.tolist(), list(map(tokenizer.decode, tokens.tolist())))


def make_reward(
    options: SCSTOptions, references: Sequence[Sequence[str]], tokenizer: Tokenizer
) -> DeviceCider | HostReward:
    if is_code(options.reward):
        return _own(Component("reward", options.reward, options.options), references, tokenizer)
    return _cider(references, tokenizer)


def against_baseline(rewards: Float[Array, "B M"], baseline: str) -> tuple[Float[Array, "B N"], Float[Array, "B N"]]:
    """The samples' rewards and their baselines. With `greedy`, the last column is the greedy caption's."""
    if baseline == "greedy":
        return rewards[:, :-1], jnp.broadcast_to(rewards[:, -1:], rewards[:, :-1].shape)
    total, count = rewards.sum(1, keepdims=True), rewards.shape[1]
    if baseline == "leave_one_out":
        return rewards, (total - rewards) / (count - 1)
    return rewards, jnp.broadcast_to(total / count, rewards.shape)
