"""What the model needs of a backbone and of a language model. The families are in `osic_jax.pretrained`."""

from collections.abc import Sequence
from typing import Protocol

from flax import nnx
from jaxtyping import Array, Float

from osic_jax.config.components import Options
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import Compute, DropoutKey
from osic_jax.model.parameters import PathFilter

RGB = tuple[float, float, float]
IMAGENET_MEAN: RGB = (0.485, 0.456, 0.406)
IMAGENET_STD: RGB = (0.229, 0.224, 0.225)


class Backbone(Protocol):
    def __call__(self, pixels: Float[Array, "B S S 3"], key: DropoutKey = None) -> list[Float[Array, "B h h c"]]:
        """Returns the sights of standardised pixels. `key` is None outside training."""


class BackboneConfig(Protocol):
    """A frozen dataclass. Pixels from 0 to 1 are standardised by its `mean` and `std`."""

    @property
    def image_size(self) -> int: ...

    @property
    def resize_filter(self) -> str:
        """Pillow's name for the filter that brings a picture to `image_size`, as `load_image` takes it."""

    @property
    def mean(self) -> RGB: ...

    @property
    def std(self) -> RGB: ...

    @property
    def sights(self) -> Sequence[tuple[int, int]]:
        """Each sight's side and channels. Every side is a multiple of the last."""

    def build(self, compute: Compute, rngs: nnx.Rngs) -> Backbone: ...


class LanguageModelConfig(Protocol):
    """A frozen dataclass."""

    @property
    def width(self) -> int: ...

    @property
    def pretrained(self) -> PathFilter:
        """The weights outside the backbone that its files hold. With LoRA, all of them are frozen."""

    @property
    def frozen(self) -> PathFilter:
        """The weights that are frozen without LoRA too."""

    @property
    def activations_per_token(self) -> int:
        """How many numbers the backward pass keeps for a token."""

    def tile_marks(self, rows: int, columns: int) -> str | None:
        """Returns the text of a grid of tiles, which comes before the whole picture. None if it reads no tiles.

        `chat.IMAGE` stands for each tile's tokens.
        """

    def build_embedding(
        self, sight: tuple[int, int], options: Options, lora_rank: int, compute: Compute, rngs: nnx.Rngs
    ) -> nnx.Module | None:
        """Returns the embedding that it was pretrained with, if any."""

    def build(
        self, vocabulary_size: int, memory_width: int, lora_rank: int, compute: Compute, rngs: nnx.Rngs
    ) -> DecoderLike: ...
