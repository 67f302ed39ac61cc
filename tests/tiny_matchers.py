"""A tiny random SigLIP as transformers stores it."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

WORDS = "a dog cat red green blue yellow small large circle square triangle above below left right of and"
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", *WORDS.split(), "</s>"])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 20)])
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))


def write_siglip(folder):
    folder.mkdir()
    layers = {f"self_attn.{name}_proj": (8, 8) for name in ("q", "k", "v", "out")}
    layers |= {"mlp.fc1": (8, 8), "mlp.fc2": (8, 8), "layer_norm1": (8,), "layer_norm2": (8,)}
    layers = {f"{side}_model.encoder.layers.0.{name}": x for side in ("text", "vision") for name, x in layers.items()}
    layers |= {f"vision_model.head.{name}": (8, 8) for name in ("attention.out_proj", "mlp.fc1", "mlp.fc2")}
    layers |= dict.fromkeys(("vision_model.head.layernorm", "vision_model.post_layernorm"), (8,))
    layers |= {"text_model.final_layer_norm": (8,), "text_model.head": (8, 8)}
    layers["vision_model.embeddings.patch_embedding"] = (8, 3, 8, 8)
    shapes = {f"{name}.{part}": x[:axes] for name, x in layers.items() for part, axes in (("weight", 4), ("bias", 1))}
    shapes |= {"vision_model.head.attention.in_proj_weight": (24, 8), "vision_model.head.attention.in_proj_bias": (24,)}
    shapes |= {"vision_model.head.probe": (1, 1, 8), "vision_model.embeddings.position_embedding.weight": (4, 8)}
    shapes["text_model.embeddings.token_embedding.weight"] = (21, 8)
    shapes["text_model.embeddings.position_embedding.weight"] = (12, 8)
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}
    tensors |= {name: -x for name, x in tensors.items() if name.startswith("text_model.head")}  # Cosines above 0.
    tensors |= {"logit_scale": np.float32([2]), "logit_bias": np.float32([-1])}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    text = SIZES | {"vocab_size": 21, "max_position_embeddings": 12}
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "siglip", "text_config": text, "vision_config": vision})
    )
    write_tokenizer(folder)
    return str(folder)
