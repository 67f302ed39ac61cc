"""What the model needs of a pretrained language model. The families themselves are in `osic_jax.language_models`."""

from typing import Protocol

from flax import nnx

from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import Compute
from osic_jax.text.tokens import Prompt


class LanguageModelConfig(Protocol):
    """A frozen dataclass."""

    @property
    def width(self) -> int: ...

    @property
    def hidden(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def multimodal(self) -> bool:
        """Whether it was trained with the embedding before it, and so reads that embedding's tokens as they are."""

    def build(
        self, vocabulary_size: int, memory_width: int, prompt: Prompt, lora_rank: int, compute: Compute, rngs: nnx.Rngs
    ) -> DecoderLike: ...


def lora(inputs: int, outputs: int, rank: int, compute: Compute, rngs: nnx.Rngs) -> nnx.LoRA | None:
    """A low-rank term to add to a frozen linear map (Hu et al., 2022). It starts at zero."""
    return nnx.LoRA(inputs, rank, outputs, dtype=compute.dtype, rngs=rngs) if rank else None
