"""Idefics3 (Laurençon et al., 2024) and SmolVLM: a SigLIP, a pixel shuffle and a Llama, in one file."""

import dataclasses
from typing import Any

from flax import nnx

from osic_jax.config.components import Options
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import PathFilter
from osic_jax.model.projections import PixelShuffle
from osic_jax.pretrained import llama
from osic_jax.pretrained.family import BackboneFamily, Fields, LanguageModelFamily, LoraSites, VisionLanguageFamily
from osic_jax.pretrained.llama.model import Llama, LlamaConfig
from osic_jax.pretrained.settings import Settings, count, section
from osic_jax.pretrained.siglip import SIGLIP
from osic_jax.pretrained.tensors import Tensors
from osic_jax.pretrained.vit import tower
from osic_jax.pretrained.vit.model import ViTConfig
from osic_jax.text.chat import IMAGE

_AROUND = "<fake_token_around_image>"
_CONNECTOR = "model.connector.modality_projection.proj"
_TOWER_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}  # Where they are not SigLIP's.


@dataclasses.dataclass(frozen=True)
class Idefics3Config(LlamaConfig):
    """A Llama that was trained with the pixel shuffle before it, and so needs no connector."""

    @property
    def pretrained(self) -> PathFilter:
        return dataclasses.replace(self.frozen, include=(*self.frozen.include, "embedding.out.*"))

    def tile_marks(self, rows: int, columns: int) -> str:
        lines = (
            "".join(f"{_AROUND}<row_{row}_col_{column}>{IMAGE}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        )
        return "\n".join(lines) + "\n\n" if rows else ""

    def build_embedding(
        self, sight: tuple[int, int], options: Options, lora_rank: int, compute: Compute, rngs: nnx.Rngs
    ) -> PixelShuffle:
        return PixelShuffle(sight, self.width, compute, rngs=rngs, lora_rank=lora_rank, **dict(options))

    def build(self, vocabulary_size: int, memory_width: int, lora_rank: int, compute: Compute, rngs: nnx.Rngs) -> Llama:
        return Llama(self, vocabulary_size, None, lora_rank, compute, rngs=rngs)


def describe_tower(settings: Settings) -> Fields:
    return SIGLIP.describe(_TOWER_DEFAULTS | dict(section(settings, "vision_config")))


def convert_tower(config: ViTConfig, tensors: Tensors) -> None:
    tensors.discard(r"^lm_head\.|^model\.(connector|text_model)\.")
    tensors.rename(r"^model\.", "")
    tower.convert(config, tensors)


def describe_text(settings: Settings) -> tuple[Idefics3Config, int]:
    config, tokens = llama.describe(section(settings, "text_config"))
    is_tied = bool(settings.get("tie_word_embeddings"))
    return dataclasses.replace(Idefics3Config(**vars(config)), tied=is_tied), tokens


def convert_text(config: Idefics3Config, tensors: Tensors) -> None:
    tensors.discard(r"^model\.vision_model\.")
    tensors.linear("embedding.out", _CONNECTOR, bias=False)
    tensors.rename(r"^model\.text_model\.", "model.")
    llama.convert(config, tensors)


def slots(settings: Settings, config: ViTConfig) -> dict[str, Any]:
    return {
        "model.backbone.grid": config.image_size // config.patch,
        "model.embedding.name": "pixel_shuffle",
        "model.embedding.options.factor": count(settings, "scale_factor", 2),
    }


def lora_sites(config: Idefics3Config) -> LoraSites:
    return {"embedding.lora": [{_CONNECTOR: config.width}]} | llama.lora_sites(config, "model.text_model")


IDEFICS3 = VisionLanguageFamily(
    tower=BackboneFamily(
        ViTConfig,
        preset=lambda name: None,
        recognises=lambda settings: settings.get("model_type") == "idefics3",
        describe=describe_tower,
        convert=convert_tower,
        resize=tower.resize,
        resize_as_stated=tower.at_any_size,
    ),
    language_model=LanguageModelFamily(
        Idefics3Config,
        describe_text,
        convert_text,
        picture_marks=(f"{_AROUND}<global-img>", _AROUND),
    ),
    slots=slots,
    lora_sites=lora_sites,
)
