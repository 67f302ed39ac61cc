"""The Llama family, which SmolLM2 belongs to, as transformers stores it."""

import numpy as np

from osic_jax.errors import OsicError
from osic_jax.pretrained.family import LanguageModelFamily, LoraSites
from osic_jax.pretrained.llama.model import LlamaConfig
from osic_jax.pretrained.settings import Settings, choice, count, positive, require, section
from osic_jax.pretrained.tensors import Tensors

_MOST_TOKENS = 2**20
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# Each of our linear maps, and those of theirs that it joins side by side.
_PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_and_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


def describe(settings: Settings) -> tuple[LlamaConfig, int]:
    """Returns the config and the size of the vocabulary. The defaults are transformers'."""
    require(settings, model_type="llama", hidden_act="silu", attention_bias=False, mlp_bias=False)
    stated = {name: value for name, value in settings.items() if value is not None}
    # transformers 5 moved the base in with the scaling.
    rotary = {**section(settings, "rope_scaling"), **section(settings, "rope_parameters")}
    kind = choice({"rope_type": rotary.get("type", "default")} | rotary, "rope_type", "default", "llama3")
    width = count(stated, "hidden_size", 4096)
    heads = count(stated, "num_attention_heads", 32)
    config = LlamaConfig(
        width=width,
        hidden=count(stated, "intermediate_size", 11_008),
        layers=count(stated, "num_hidden_layers", 32),
        heads=heads,
        key_value_heads=count(stated, "num_key_value_heads", heads),
        head_width=count(stated, "head_dim", width // heads),
        epsilon=positive(stated, "rms_norm_eps", 1e-6),
        rotary_base=positive(stated | rotary, "rope_theta", 10_000),
        tied=bool(stated.get("tie_word_embeddings")),
        rotary_scaling=tuple(positive(rotary, name, 0) for name in _SCALING) if kind == "llama3" else (),
    )
    if heads % config.key_value_heads or config.head_width % 2:
        raise OsicError("Its heads must have an even width, and their number be a multiple of the key/value heads'.")
    tokens = settings.get("vocab_size", 32_000)
    if type(tokens) is not int or not 0 < tokens <= _MOST_TOKENS:
        raise OsicError(f"Its vocab_size must be a whole number up to {_MOST_TOKENS:,}.")
    return config, tokens


def convert(config: LlamaConfig, tensors: Tensors) -> None:
    tensors.rename(r"^model\.", "")
    tensors.discard(r"rotary_emb\.inv_freq$")
    converted = tensors.converted
    converted["decoder.words"] = tensors.take_as_stored("embed_tokens.weight")
    converted["decoder.norm.scale"] = tensors.take("norm.weight")
    if config.tied:
        tensors.discard(r"^lm_head\.")
    else:
        tensors.linear("decoder.output", "lm_head", bias=False)

    layers = [f"layers.{number}" for number in range(config.layers)]
    try:
        for ours, theirs in _NORMS.items():
            scales = [tensors.take(f"{layer}.{theirs}.weight") for layer in layers]
            converted[f"decoder.layers.{ours}.scale"] = np.stack(scales)
        for ours, parts in _PROJECTIONS.items():
            kernels = [tensors.kernel(*(f"{layer}.{part}" for part in parts), equal_outputs=False) for layer in layers]
            converted[f"decoder.layers.{ours}.linear.kernel"] = np.stack(kernels)
    except ValueError as error:
        raise tensors.error(f"its layers' {ours} differ in shape") from error


def lora_sites(config: LlamaConfig, prefix: str) -> LoraSites:
    keys = config.key_value_heads * config.head_width
    outputs = {"q_proj": config.heads * config.head_width, "k_proj": keys, "v_proj": keys, "o_proj": config.width}
    outputs |= {"gate_proj": config.hidden, "up_proj": config.hidden, "down_proj": config.width}
    return {
        f"decoder.layers.{ours}.lora": [
            {f"{prefix}.layers.{layer}.{part}": outputs[part.partition(".")[2]] for part in parts}
            for layer in range(config.layers)
        ]
        for ours, parts in _PROJECTIONS.items()
    }


LLAMA = LanguageModelFamily(LlamaConfig, describe, convert)
