"""DINOv2 (Oquab et al., 2023): a ViT with a learnt gain on each branch."""

import dataclasses
from dataclasses import dataclass

from flax import nnx

from osic_jax.model.layers import Compute
from osic_jax.model.protocols import IMAGENET_MEAN, IMAGENET_STD, RGB
from osic_jax.pretrained.vit.model import ViT, ViTConfig


@dataclass(frozen=True)
class Dinov2Config:
    width: int = 384
    depth: int = 12
    heads: int = 6
    image_size: int = 224
    patch: int = 14
    grid: int = 8
    epsilon: float = 1e-6
    mean: RGB = IMAGENET_MEAN
    std: RGB = IMAGENET_STD
    resize_filter: str = "bicubic"

    def build(self, compute: Compute, rngs: nnx.Rngs) -> "Dinov2":
        return Dinov2(self, compute, rngs=rngs)

    @property
    def sights(self) -> list[tuple[int, int]]:
        """Each sight's side and channels."""
        return [(self.grid, self.width)] * 4


def as_vit(config: Dinov2Config) -> ViTConfig:
    return ViTConfig(**dataclasses.asdict(config), hidden=4 * config.width, gains=True)


class Dinov2(ViT):
    def __init__(self, config: Dinov2Config, compute: Compute = Compute(), *, rngs: nnx.Rngs) -> None:
        super().__init__(as_vit(config), compute, rngs=rngs)
        self.config = config  # type: ignore[assignment]  # It has all that a call reads.
