"""How well a caption fits its picture, by a dual encoder such as SigLIP. It needs no references."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from osic_jax.console import progress
from osic_jax.data.feature_cache import FeatureCache, extraction_batch_size, weights_digest
from osic_jax.data.images import load_image
from osic_jax.data.records import ImageSource
from osic_jax.devices import compiled
from osic_jax.errors import OsicError
from osic_jax.metrics.language import is_english
from osic_jax.metrics.paired import Tally
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint, Params, PathFilter
from osic_jax.pretrained.backbones import describe_pretrained
from osic_jax.pretrained.chat import TOKENIZER_FILES, special_texts
from osic_jax.pretrained.locate import folder_with, locate_pretrained
from osic_jax.pretrained.reading import opened_tensors
from osic_jax.pretrained.registry import DUAL_ENCODERS
from osic_jax.pretrained.settings import read_settings
from osic_jax.pretrained.vit.dual_encoder import DualEncoder
from osic_jax.text.subwords import read_tokenizer

_PICTURE_SIDE = PathFilter(("vision.*", "pooling.*"))
_TEXT_SIDE = PathFilter(exclude=_PICTURE_SIDE.include)
_MULTILINGUAL_TOKENS = 100_000  # The English vocabularies have under 50,000, and the others 250,000.
_MOST_CHARACTERS = 2000  # Far more than the tower's positions hold.
_TEXTS_AT_ONCE = 16
_RANKED_AT_ONCE = 1024
_CLIPSCORE_PROMPT, _CLIPSCORE_WEIGHT = "A photo depicts ", 2.5  # Hessel et al., 2021.


class Matcher:
    """Its weights are read on first use, so a model that won't do is refused before they download."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            settings = read_settings(folder_with(name, ["config.json"]) / "config.json")
            if (kind := settings.get("model_type")) not in list(DUAL_ENCODERS):
                raise OsicError(f"It is of type {kind!r:.80}, and must be {' or '.join(DUAL_ENCODERS)}.")
            self._family = DUAL_ENCODERS[str(kind)]
            self.text = self._family.describe_text(settings)
            self._vision = describe_pretrained(name)
            tokenizer_file, settings_file = (folder_with(name, TOKENIZER_FILES) / file for file in TOKENIZER_FILES)
            self._tokenizer = read_tokenizer(tokenizer_file.read_bytes(), str(tokenizer_file))
            padding = self._tokenizer.token_to_id(str(special_texts(read_settings(settings_file)).get("pad_token")))
            if padding is None or self._tokenizer.get_vocab_size() > self.text.vocabulary_size:
                raise OsicError("Its tokenizer has no pad_token, or more tokens than its vocab_size.")
        except OsicError as error:
            raise OsicError(f"{name} can't judge the match of captions and pictures. {error}") from error
        self._tokenizer.encode_special_tokens = True  # So that a caption can't spell one.
        self._tokenizer.enable_truncation(self.text.length)
        self._tokenizer.enable_padding(pad_id=padding, length=self.text.length)
        self.gives_clipscore = self._family.gives_clipscore
        self._blueprint = self.blueprint(Compute())

    def blueprint(self, compute: Compute) -> Blueprint[DualEncoder]:
        def build(rngs: nnx.Rngs) -> DualEncoder:
            pooling = self._family.pooling(self._vision, self.text, compute, rngs)
            return DualEncoder(self._vision, pooling, self.text, compute, rngs)  # type: ignore[arg-type]

        return Blueprint(build)

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        with opened_tensors(
            self.name, locate_pretrained(self.name, option="it in place of the hub id").weights
        ) as file:
            self._family.convert_rest(self.text, file)
            rest, file.converted = file.converted, {}
            self._family.convert(self._vision, file)
        file.converted = rest | {f"vision.{path}": value for path, value in file.converted.items()}
        return file.finish({path: like.shape for path, like in self._blueprint.shapes.items()})

    @property
    def text_weights(self) -> dict[str, np.ndarray]:
        """All that `DualEncoder.text` and `DualEncoder.logits` need."""
        return _TEXT_SIDE.select(self._weights)

    def require_its_language(self, texts: Sequence[str], what: str) -> None:
        if self.text.vocabulary_size < _MULTILINGUAL_TOKENS and not is_english(texts):
            raise OsicError(
                f"{self.name} knows only English, and the {what} are in another language. "
                "Judge their match with google/siglip2-base-patch16-224, by --match-model or scst.match_model."
            )

    def tokenize(self, texts: Sequence[str]) -> tuple[Int[np.ndarray, "n K"], Int[np.ndarray, "n"]]:
        """Returns the padded ids, and the position at which each text is read."""
        plain = [text[:_MOST_CHARACTERS].lower().encode(errors="replace").decode() for text in texts]
        found = [self._tokenizer.encode(text) for text in plain]
        ends = [sum(each.attention_mask) if self.text.is_causal else self.text.length for each in found]
        return np.array([each.ids for each in found], np.int32), np.array(ends, np.int32) - 1

    def pictures(self, images: Sequence[ImageSource], may_be_damaged: bool = False) -> Float[np.ndarray, "n E"]:
        """Returns unit vectors, which the feature cache keeps. If pictures `may_be_damaged`, those get zeros."""
        weights = _PICTURE_SIDE.select(self._weights)
        on_device = jax.device_put(weights, jax.local_devices()[0])
        size, resize_filter = self._vision.image_size, self._vision.resize_filter
        resize_filter += " crop" if self.gives_clipscore else ""

        def embed(pixels: np.ndarray) -> list[np.ndarray]:
            return [np.asarray(self._embed_pictures(on_device, pixels), np.float16)]

        identity = repr(("pooled", weights_digest(weights), self._vision))
        cache = FeatureCache(identity, [(1, 1, self.text.outputs)], size, resize_filter)
        cached = cache.fill(images, embed, extraction_batch_size(size))
        if cached is None:
            return np.concatenate([embed(load_image(image, size, resize_filter)[None])[0] for image in images])
        vectors = np.zeros((len(images), self.text.outputs), np.float16)
        wanted = np.flatnonzero((cached.rows >= 0) | (not may_be_damaged))
        vectors[wanted] = cached.load(wanted.tolist())[0][:, 0, 0]
        return vectors

    @functools.cached_property
    def _embed_pictures(self) -> jax.stages.Wrapped:
        return compiled(lambda params, pixels: self._blueprint.bind(params).pictures(pixels))

    @functools.cached_property
    def _embed_texts(self) -> jax.stages.Wrapped:
        def embed(params: Params, ids: Int[Array, "B K"], read_at: Int[Array, "B"]) -> Float[Array, "B E"]:
            return self._blueprint.bind(params).text(ids, read_at)

        return compiled(embed)

    def texts(self, texts: Sequence[str]) -> Float[np.ndarray, "n E"]:
        """Returns unit vectors."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        distinct = list(rows)
        weights = jax.device_put(self.text_weights, jax.local_devices()[0])
        found = []
        with progress("Embedding captions", len(distinct)) as advance:
            for start in range(0, len(distinct), _TEXTS_AT_ONCE):
                some = distinct[start : start + _TEXTS_AT_ONCE]
                padded = some + [""] * (_TEXTS_AT_ONCE - len(some))
                found.append(np.asarray(self._embed_texts(weights, *self.tokenize(padded))))
                advance(len(some))
        return np.concatenate(found)[[rows[text] for text in texts]]

    def logits(self, texts: Float[np.ndarray, "n E"], pictures: Float[np.ndarray, "n E"]) -> Float[np.ndarray, "n"]:
        model = self._blueprint.bind({name: self._weights[name] for name in ("log_scale", "bias")})
        return np.asarray(model.logits(jnp.asarray((texts * pictures).sum(-1))), float)

    def score(
        self, captions: Sequence[str], references: Sequence[Sequence[str]], images: Sequence[ImageSource]
    ) -> dict[str, Tally]:
        self.require_its_language(captions, "captions")
        pictures = self.pictures(images).astype(np.float32)
        texts = self.texts(captions)
        scores = {"Match": self.logits(texts, pictures), "R@1": 100 * ranks_first(texts, pictures)}
        if self.gives_clipscore:
            scores |= self._clipscores(captions, references, pictures)
        return {name: Tally.of_ratio(values, np.ones(len(values))) for name, values in scores.items()}

    def _clipscores(
        self, captions: Sequence[str], references: Sequence[Sequence[str]], pictures: Float[np.ndarray, "n E"]
    ) -> dict[str, Float[np.ndarray, "n"]]:
        texts = self.texts([_CLIPSCORE_PROMPT + caption for caption in captions])
        fit = _CLIPSCORE_WEIGHT * np.maximum((texts * pictures).sum(-1), 0)
        if not all(references):
            return {"CLIPScore": 100 * fit}
        truths = self.texts([_CLIPSCORE_PROMPT + text for own in references for text in own])
        by_image = np.split(truths, np.cumsum(list(map(len, references)))[:-1])
        nearest = np.array([max((own @ text).max(), 0) for own, text in zip(by_image, texts, strict=True)])
        return {"CLIPScore": 100 * fit, "RefCLIPScore": 100 * 2 * fit * nearest / np.maximum(fit + nearest, 1e-12)}


@functools.lru_cache(maxsize=1)
def open_matcher(name: str) -> Matcher:
    """Training and validation share one."""
    return Matcher(name)


def ranks_first(texts: Float[np.ndarray, "n E"], pictures: Float[np.ndarray, "n E"]) -> Float[np.ndarray, "n"]:
    """Returns 1 for each text that fits its own picture best. A picture that comes twice is no rival to itself."""
    distinct, own = np.unique(pictures, axis=0, return_inverse=True)
    parts = np.array_split(texts, -(-len(texts) // _RANKED_AT_ONCE))
    best = np.concatenate([(part @ distinct.T).argmax(-1) for part in parts])
    return (best == own.ravel()).astype(float)
