"""The whole captioner: image -> backbone -> sights -> DMSE -> DDR -> decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8

from osic_jax.config.components import Component, Options, is_code
from osic_jax.model.backbone import BackboneConfig
from osic_jax.model.ddr import DDR
from osic_jax.model.decoder import Decoder, KeysValues
from osic_jax.model.dmse import DMSE, LastSight, Patches, patch_tokens
from osic_jax.model.guest import Guest
from osic_jax.model.kernels.normalise import LayerNorm
from osic_jax.model.layers import Compute, Key, average_pool, dropout, split

Sights = Sequence[Float[Array, "B h h c"]]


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
    ddr_options: Options = ()  # For a `ddr_mode` that is `module:object`.

    @property
    def feature_shapes(self) -> list[tuple[int, int, int]]:
        """The shapes of what `OSIC.features` returns for one image."""
        sights = self.backbone.sights[0 if self.dmse else -1 :]
        sides = [sights[-1][0] if self.merge == "pool" else side for side, _ in sights]
        return [(side, side, channels) for side, (_, channels) in zip(sides, sights, strict=True)]


class OwnRefiner(Guest):
    def __call__(self, x: Float[Array, "B T D"], key: Key = None) -> Float[Array, "B T D"]:
        return self.call(x, key, x.shape)


def _refiner(config: OSICConfig, compute: Compute, rngs: nnx.Rngs) -> DDR | OwnRefiner:
    if is_code(config.ddr_mode):
        component = Component("refiner", config.ddr_mode, config.ddr_options)
        return OwnRefiner(str(component), component.make(config.width, rngs=rngs))
    shape = (config.width, config.heads, config.hidden)
    return DDR(config.ddr_mode, *shape, config.dropout, compute, rngs=rngs, channel_scale=config.channel_scale)


class OSIC(nnx.Module):
    def __init__(self, config: OSICConfig, compute: Compute = Compute(), *, rngs: nnx.Rngs) -> None:
        self.config = config
        sights, width = config.backbone.sights, config.width
        shape = (width, config.heads, config.hidden)
        self.backbone = config.backbone.build(compute, rngs)
        self.embedding = (
            DMSE(sights, width, config.merge, compute, rngs=rngs)
            if config.dmse
            else LastSight(sights[-1][1], width, compute, rngs=rngs)
        )
        self.refiners = nnx.List([_refiner(config, compute, rngs) for _ in range(config.ddr_layers)])
        self.memory_norm = LayerNorm(width)
        self.decoder = Decoder(
            config.vocabulary_size, *shape, config.decoder_layers, config.dropout, compute, rngs=rngs
        )

    def sights(self, images: UInt8[Array, "B S S 3"], key: Key = None) -> list[Float[Array, "B h h c"]]:
        backbone = self.config.backbone
        return self.backbone((images / 255 - jnp.array(backbone.mean)) / jnp.array(backbone.std), key)

    def features(self, images: UInt8[Array, "B S S 3"]) -> list[Float[Array, "B h h c"]]:
        return self.as_features(self.sights(images))

    def as_features(self, sights: Sights) -> list[Float[Array, "B h h c"]]:
        """A frozen backbone's sights as they are cached: those in use, in float16, pooled if DMSE pools."""
        sights = sights[-len(self.config.feature_shapes) :]
        limit = float(jnp.finfo(jnp.float16).max)
        return [
            jnp.clip(average_pool(sight, side), -limit, limit).astype(jnp.float16)
            for sight, (side, _, _) in zip(sights, self.config.feature_shapes, strict=True)
        ]

    def encode(
        self, inputs: UInt8[Array, "B S S 3"] | Sights, key: Key = None, patches: Patches = None
    ) -> Float[Array, "B T D"]:
        """The decoder's memory, from images or from their `features`."""
        backbone_key, embedding_key, *keys = split(key, 2 + len(self.refiners))
        sights = inputs if isinstance(inputs, Sequence) else self.sights(inputs, backbone_key)
        # A user's refiner may count on the whole grid, so there the patches are dropped last.
        early, late = (None, patches) if is_code(self.config.ddr_mode) else (patches, None)
        x = dropout(self.embedding(sights, early), self.config.dropout, embedding_key)
        kept = () if early is None else (early.shape[1] / sights[-1].shape[1] ** 2,)
        for refiner, refiner_key in zip(self.refiners, keys, strict=True):
            x = refiner(x, refiner_key, *kept)
        return self.memory_norm(patch_tokens(x, late))

    def read(
        self, inputs: UInt8[Array, "B S S 3"] | Sights, key: Key = None, cells: Patches = None
    ) -> list[KeysValues]:
        """All the work that is done once an image, however many captions follow."""
        return self.decoder.read(self.encode(inputs, key, cells))
