"""What a drawn caption earns. The compiled step hands its tokens to the host, which has their texts rewarded.

The match is the exception. The host only tokenizes for it, and its text tower runs within the step.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from osic_jax.config import Component, blaming, is_code
from osic_jax.config.sections import SCSTOptions
from osic_jax.data.records import Record, captions_of
from osic_jax.devices import DeviceMesh
from osic_jax.errors import OsicError
from osic_jax.metrics.chair import Synonyms
from osic_jax.metrics.cider import CiderD
from osic_jax.metrics.match import open_matcher
from osic_jax.metrics.statistics import has_bad_ending
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Params
from osic_jax.text.scripts import Splitter, scoring_tokenizer
from osic_jax.text.tokens import Tokenizer

# JAX copies an operand of over 100 kB on a thread of its pool. On one core, the step holds the only one.
_TOKENS_A_PIECE = 16_384

# From images, their captions, and whether each caption ended before the limit of length.
Reward = Callable[[list[int], list[str], Bool[np.ndarray, "n"]], Float[np.ndarray, "n"]]


class Earned(NamedTuple):
    total: Float[Array, "B M"]  # The weighted sum, less any object penalty.
    each: dict[str, Float[Array, "B M"]]
    words: Float[Array, "B M"]
    ends_badly: Float[Array, "B M"]


def _cider(records: Sequence[Record], split: Splitter) -> Reward:
    """CIDEr-D against the training references, with the end token counted as a word."""
    cider = CiderD([list(map(split, record.captions)) for record in records], end_token=True)
    return lambda images, captions, ended: cider.score(images, list(map(split, captions)), ended)


def _components(options: SCSTOptions) -> list[Component]:
    """A lone component gets every option. Of several, each gets those that it names."""
    names = list(filter(is_code, options.rewards))
    if len(names) == 1:
        return [Component("reward", names[0], options.options)]
    components = []
    for name in names:
        named = _parameters(Component("reward", name))
        components.append(Component("reward", name, tuple(pair for pair in options.options if pair[0] in named)))
    if unused := set(options.options).difference(*(component.options for component in components)):
        raise OsicError(f"scst.options.{min(unused)[0]} has no effect: none of the rewards has such a parameter.")
    return components


def _parameters(component: Component) -> set[str]:
    with blaming(str(component)):
        return set(inspect.signature(component.load()).parameters)


def _users(component: Component, records: Sequence[Record]) -> Reward:
    references = [list(record.captions) for record in records]
    pictures = {"pictures": [record.image for record in records]} if "pictures" in _parameters(component) else {}
    function = component.make(references, **pictures)

    def reward(images: list[int], captions: list[str], ended: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
        with blaming(str(component)):
            found = np.asarray(function(images, captions), np.float32)
        if found.shape != (len(captions),):
            raise OsicError(f"{component} gave shape {found.shape} for {len(captions)} captions, not a float for each.")
        if not np.isfinite(found).all():
            raise OsicError(f"{component} gave no finite number for {captions[np.isfinite(found).argmin()]!r}.")
        return found

    # So that a fault shows before slow work.
    first, last = records[0].captions[0], records[-1].captions[0]
    reward([0, 0, len(records) - 1], [first, last, last], np.ones(3, bool))
    return reward


def _inventions(records: Sequence[Record], synonyms: Synonyms) -> Reward:
    """Counts the objects that no reference names. CIDEr forgives one if the rest of the caption is common enough."""
    present = [{name for text in record.captions for name in synonyms.mentions(text)} for record in records]

    def count(images: list[int], captions: list[str], ended: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
        invented = [set(synonyms.mentions(text)) - present[i] for i, text in zip(images, captions, strict=True)]
        return np.array(list(map(len, invented)))

    return count


class Rewards:
    def __init__(
        self,
        options: SCSTOptions,
        records: Sequence[Record],
        tokenizer: Tokenizer,
        mesh: DeviceMesh,
        compute: Compute = Compute(),
    ) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._mesh = mesh
        self._split = scoring_tokenizer(captions_of(records))
        self._of_texts = {component.name: _users(component, records) for component in _components(options)}
        if "cider" in options.rewards:
            self._of_texts["cider"] = _cider(records, self._split)
        if options.object_penalty:
            self._of_texts["inventions"] = _inventions(records, Synonyms.read(Path(options.synonyms), "scst.synonyms"))
        try:
            jax.local_devices(backend="cpu")
        except RuntimeError as error:  # JAX was in use before we could add one.
            raise OsicError("The reward needs a CPU device beside the card. Set JAX_PLATFORMS=cuda,cpu.") from error
        self._matcher = open_matcher(options.match_model) if "match" in options.rewards else None
        self.weights: dict[str, np.ndarray] = {}  # What a call needs on the devices.
        if self._matcher:
            self._matcher.require_its_language(captions_of(records), "references")
            self._pictures = self._matcher.pictures([record.image for record in records], may_be_damaged=True)
            self._match_blueprint = self._matcher.blueprint(compute)
            self.weights = self._matcher.text_weights
        self._lock = threading.Lock()  # Each device calls from a thread of its own.
        self.failure: Exception | None = None

    def __call__(self, images: Int[Array, "B"], tokens: Int[Array, "B M L"], weights: Params) -> Earned:
        """Rewards captions within a compiled program. Each device hands its own rows to its own host."""

        def of_own_rows(images: Int[Array, "b"], tokens: Int[Array, "b M L"]) -> dict[str, Array]:
            pieces = jnp.array_split(tokens.ravel(), -(-tokens.size // _TOKENS_A_PIECE))
            callback = functools.partial(self._or_nan, tokens.shape)
            return jax.pure_callback(callback, self._shapes_from_host(*tokens.shape[:2]), images, pieces)

        found = self._mesh.on_each_device(of_own_rows)(images, tokens)
        if self._matcher:
            model = self._match_blueprint.bind(weights)
            texts = model.text(found["ids"].reshape(-1, found["ids"].shape[-1]), found["read_at"].ravel())
            found["match"] = model.logits((texts.reshape(*tokens.shape[:2], -1) * found["picture"][:, None]).sum(-1))
        return self._earned(found)

    def outside_step(self, images: Int[np.ndarray, "b"], tokens: Int[np.ndarray, "b M L"]) -> Earned:
        """Does the same from the host, for validation."""
        found = self.on_host(images, tokens)
        if self._matcher:
            texts = self._matcher.texts(self._captions(tokens)).reshape(*tokens.shape[:2], -1)
            found["match"] = self._matcher.logits(texts, found["picture"][:, None])
        return self._earned(found)

    def _earned(self, found: dict[str, Any]) -> Earned:
        options = self._options
        total: Any = sum(weight * found[name] for name, weight in options.rewards.items())
        if options.object_penalty:
            total = total - options.object_penalty * found["inventions"]
        return Earned(total, {name: found[name] for name in options.rewards}, found["words"], found["ends_badly"])

    def _shapes_from_host(self, images: int, captions: int) -> dict[str, jax.ShapeDtypeStruct]:
        a_float_each = jax.ShapeDtypeStruct((images, captions), np.float32)
        shapes = dict.fromkeys((*self._of_texts, "words", "ends_badly"), a_float_each)
        if self._matcher:
            shapes["ids"] = jax.ShapeDtypeStruct((images, captions, self._matcher.text.length), np.int32)
            shapes["read_at"] = jax.ShapeDtypeStruct((images, captions), np.int32)
            shapes["picture"] = jax.ShapeDtypeStruct((images, self._matcher.text.outputs), np.float32)
        return shapes

    def _or_nan(
        self, shape: tuple[int, ...], images: Int[Array, "b"], pieces: Sequence[Int[Array, "n"]]
    ) -> dict[str, np.ndarray]:
        """Raising here would leave the other devices waiting. NaN has them all skip the step, and the loop raises."""
        with self._lock:
            if self.failure is None:
                try:
                    return self.on_host(np.asarray(images), np.concatenate(pieces).reshape(shape))
                except Exception as error:
                    self.failure = error
        shapes = self._shapes_from_host(*shape[:2])
        return {name: np.full(x.shape, np.nan if x.dtype == np.float32 else 0, x.dtype) for name, x in shapes.items()}

    def _captions(self, tokens: Int[np.ndarray, "b M L"]) -> list[str]:
        return list(map(self._tokenizer.decode, tokens.reshape(-1, tokens.shape[-1]).tolist()))

    def on_host(self, images: Int[np.ndarray, "b"], tokens: Int[np.ndarray, "b M L"]) -> dict[str, Any]:
        """Returns the rewards of texts, what is logged of the captions, and the inputs of the match."""
        captions = self._captions(tokens)
        ended = (tokens == self._tokenizer.special.end).any(-1).ravel()
        owners = images.repeat(tokens.shape[1]).tolist()
        found: dict[str, Any] = {name: reward(owners, captions, ended) for name, reward in self._of_texts.items()}
        words = list(map(self._split, captions))
        found |= {"words": list(map(len, words)), "ends_badly": list(map(has_bad_ending, words))}
        if self._matcher:
            found["ids"], found["read_at"] = self._matcher.tokenize(captions)
            found["picture"] = self._pictures[images]
        shapes = self._shapes_from_host(*tokens.shape[:2])
        return {name: np.asarray(found[name], like.dtype).reshape(like.shape) for name, like in shapes.items()}
