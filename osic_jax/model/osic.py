"""The whole captioner: pixels -> backbone -> sights -> embedding -> refiners -> decoder.

Each of the four slots is filled by a built-in name, or by a user's `module:object`. OSIC is Swin, DMSE, DDR and a
Transformer. SmolVLM is a ViT, a pixel shuffle, no refiner and a Llama.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from osic_jax.config.components import Component, Options, is_code
from osic_jax.model.ddr import DDR
from osic_jax.model.decoder import Decoder, DecoderLike
from osic_jax.model.dmse import DMSE
from osic_jax.model.inputs import ModelInput
from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.layers import Compute, DropoutKey, average_pool, dropout, split
from osic_jax.model.parameters import Blueprint
from osic_jax.model.patches import PatchDropout, patch_tokens
from osic_jax.model.projections import LastSight, PixelShuffle
from osic_jax.model.protocols import BackboneConfig, LanguageModelConfig
from osic_jax.model.user_modules import UserDecoder, UserEmbedding, UserRefiner, teacher_forced

Sights = Sequence[Float[Array, "B h h c"]]


class Encoded(NamedTuple):
    """All the work that is done once an image, however many captions follow."""

    memory: Float[Array, "B T D"]
    context: Any  # What the decoder has made of the memory and the prompt.
    stages: tuple[Any, ...] = ()  # The sights, the embedded tokens and the refined ones, for a report to show.


@dataclass(frozen=True)
class OSICConfig:
    backbone: BackboneConfig
    vocabulary_size: int
    width: int = 512
    heads: int = 8
    hidden: int = 2048
    dropout: float = 0.1
    dmse: bool = True
    merge: str = "patch"
    ddr_mode: str = "cascade"
    ddr_layers: int = 1
    decoder_layers: int = 3
    channel_scale: str = "tokens"
    ddr_options: Options = ()
    embedding: str = "dmse"
    embedding_options: Options = ()
    decoder: str = "transformer"
    decoder_options: Options = ()
    language_model: LanguageModelConfig | None = None  # What `decoder` names, if that is a pretrained one.
    lora_rank: int = 0
    frozen_backbone: bool = False  # Then the embedding reads `features`, whether or not they were cached.

    @property
    def feature_shapes(self) -> list[tuple[int, int, int]]:
        """Returns the shapes of what `OSIC.features` returns for one image: the sights that the embedding reads."""
        sights = list(self.backbone.sights)
        is_dmse = self.embedding == "dmse" and self.dmse
        pooled = [(sights[-1][0], channels) for _, channels in sights]
        # A Swin's earlier sights add little once pooled. Keeping them lets an ablation's rows share one cache.
        adds_little = self.embedding == "dmse" and sum(channels for _, channels in sights) < 2 * sights[-1][1]
        if self.merge == "pool" and (is_dmse or adds_little):
            sights = pooled
        elif not is_dmse and not is_code(self.embedding):
            sights = sights[-1:]
        return [(side, side, channels) for side, channels in sights]


def _embedding(config: OSICConfig, compute: Compute, rngs: nnx.Rngs) -> Any:
    sights = list(config.backbone.sights)
    width = config.width
    if is_code(config.embedding):
        component = Component("embedding", config.embedding, config.embedding_options)
        return UserEmbedding(str(component), component.make(sights, width, rngs=rngs), width)
    if config.embedding == "pixel_shuffle":
        return PixelShuffle(sights[-1], width, compute, rngs=rngs, **dict(config.embedding_options))
    if config.dmse:
        return DMSE(sights, width, config.merge, compute, rngs=rngs)
    return LastSight(sights[-1][1], width, compute, rngs=rngs)


def _refiner(config: OSICConfig, compute: Compute, rngs: nnx.Rngs) -> DDR | UserRefiner:
    if is_code(config.ddr_mode):
        component = Component("refiner", config.ddr_mode, config.ddr_options)
        return UserRefiner(str(component), component.make(config.width, rngs=rngs))
    shape = (config.width, config.heads, config.hidden)
    return DDR(config.ddr_mode, *shape, config.dropout, compute, rngs=rngs, channel_scale=config.channel_scale)


def _decoder(config: OSICConfig, compute: Compute, rngs: nnx.Rngs) -> DecoderLike:
    size = config.vocabulary_size
    if config.language_model:
        return config.language_model.build(size, config.width, config.lora_rank, compute, rngs)
    if is_code(config.decoder):
        component = Component("decoder", config.decoder, config.decoder_options)
        return UserDecoder(str(component), component.make(size, config.width, rngs=rngs), size)
    shape = (config.width, config.heads, config.hidden, config.decoder_layers)
    return Decoder(size, *shape, config.dropout, compute, rngs=rngs)


def token_axes(config: OSICConfig) -> dict[str, int]:
    """Returns the parameters that have an entry for each token, with the axis along which those lie."""

    def shapes(size: int) -> dict[str, tuple[int, ...]]:
        resized = dataclasses.replace(config, vocabulary_size=size)
        blueprint = Blueprint(lambda rngs: nnx.Dict(decoder=_decoder(resized, Compute(), rngs)))
        return {path: like.shape for path, like in blueprint.shapes.items()}

    ours, larger = shapes(config.vocabulary_size), shapes(config.vocabulary_size + 1)
    return {path: axis for path, shape in ours.items() for axis, size in enumerate(shape) if size != larger[path][axis]}


class OSIC(nnx.Module):
    def __init__(self, config: OSICConfig, compute: Compute = Compute(), *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.backbone = config.backbone.build(compute, rngs)
        head = compute.without_int8()
        pretrained = config.language_model and config.language_model.build_embedding(
            config.backbone.sights[-1], config.embedding_options, config.lora_rank, head, rngs
        )
        self.embedding: Any = pretrained or _embedding(config, head, rngs)
        self.refiners = nnx.List([_refiner(config, head, rngs) for _ in range(config.ddr_layers)])
        self.memory_norm = jax.nn.identity if pretrained else LayerNorm(config.width)
        self.decoder: Any = _decoder(config, compute if config.language_model else head, rngs)

    def sights(self, images: UInt8[Array, "B S S 3"], key: DropoutKey = None) -> list[Float[Array, "B h h c"]]:
        backbone = self.config.backbone
        return self.backbone((images / 255 - jnp.array(backbone.mean)) / jnp.array(backbone.std), key)

    def features(self, images: UInt8[Array, "B S S 3"]) -> list[Float[Array, "B h h c"]]:
        return self.as_features(self.sights(images))

    def as_features(self, sights: Sights) -> list[Float[Array, "B h h c"]]:
        """Returns a frozen backbone's sights as they are cached: those in use, in float16, pooled if DMSE pools."""
        sights = sights[-len(self.config.feature_shapes) :]
        limit = float(jnp.finfo(jnp.float16).max)
        return [
            jnp.clip(average_pool(sight, side), -limit, limit).astype(jnp.float16)
            for sight, (side, _, _) in zip(sights, self.config.feature_shapes, strict=True)
        ]

    def read(self, inputs: ModelInput, key: DropoutKey = None, patch_dropout: PatchDropout | None = None) -> Encoded:
        """Encodes the pictures. Every caller enters the model here. Training gives a `key`, for dropout."""
        backbone_key, embedding_key, *refiner_keys = split(key, 2 + len(self.refiners))
        sights = self._sights_by_tile(inputs, backbone_key)
        tiles = 1 if inputs.tile_mask is None else jnp.shape(inputs.tile_mask)[1]
        if patch_dropout and tiles > 1:
            patch_dropout = patch_dropout._replace(keys=patch_dropout.keys.repeat(tiles))

        # DMSE and DDR work on any set of patches. Other parts may count on the whole grid.
        drops_first = self.config.embedding == "dmse" and not is_code(self.config.ddr_mode)
        tokens = sights[-1].shape[1] ** 2
        patches = patch_dropout.draw(tokens) if patch_dropout and drops_first else None
        kept = 1.0 if patches is None else patches.shape[1] / tokens

        x = embedded = dropout(self.embedding(sights, embedding_key, patches), self.config.dropout, embedding_key)
        for refiner, refiner_key in zip(self.refiners, refiner_keys, strict=True):
            x = refiner(x, refiner_key, kept)
        if patch_dropout and not drops_first:
            patches = patch_dropout.draw(x.shape[1])
            x = patch_tokens(x, patches)
        memory = self.memory_norm(x)
        if tiles > 1:
            memory = memory.reshape(-1, tiles * memory.shape[1], memory.shape[2])
        return Encoded(memory, self.decoder.read(memory, inputs), (sights, embedded, x))

    def _sights_by_tile(self, inputs: ModelInput, key: DropoutKey) -> Any:
        """Returns the sights, with every tile of every picture along their first axis."""
        pixels, features, mask = jax.tree.map(jnp.asarray, (inputs.pixels, inputs.features, inputs.tile_mask))
        if mask is not None:
            pixels, features = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (pixels, features))
        if features is not None:
            return features
        if not self.config.frozen_backbone:
            return self.sights(pixels, key)
        if mask is None or (mask.shape[1] == 1 and jax.default_backend() != "cpu"):
            return self.features(pixels)

        # In turn, so that padding costs nothing and memory is that of one tile. That also suits a CPU's cache.
        blank = [jnp.zeros((1, *shape), jnp.float16) for shape in self.config.feature_shapes]
        each = jax.lax.map(
            lambda tile: jax.lax.cond(tile[0], self.features, lambda _: blank, tile[1]), (mask.ravel(), pixels[:, None])
        )
        return [sight[:, 0] for sight in each]

    def logits(
        self,
        encoded: Encoded,
        tokens: Int[Array, "B P"],
        positions: Int[Array, "B P"],
        key: DropoutKey = None,
        *,
        unpacked: tuple[int, int],
    ) -> Float[Array, "B P V"]:
        """Teacher forcing over packed rows. `unpacked` is the most captions in a row, and tokens in a caption."""
        return teacher_forced(self.decoder, encoded.context, tokens, positions, key, unpacked)

    def check_causal(self) -> None:
        """Raises for a user's decoder that reads ahead."""
        if isinstance(self.decoder, UserDecoder):
            features: Any = [jax.ShapeDtypeStruct((1, *shape), jnp.float16) for shape in self.config.feature_shapes]
            encoded = jax.eval_shape(lambda inputs: nnx.clone(self).read(inputs), ModelInput(features=features))
            self.decoder.require_causal(encoded.memory.shape[1:])
