"""A tiny random Llama and Idefics3 as transformers stores them, and Llama's equations in NumPy."""

import json

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from osic_jax.text.tokens import PICTURE

WIDTH, HIDDEN, LAYERS, HEADS, GROUPS, TOKENS = 16, 24, 2, 4, 2, 320
SPECIAL = ["<pad>", "<turn>", "<fake_token_around_image>", "<global-img>", "<image>", "<done>"]
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}:{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}<done>{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
TEXT = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": GROUPS,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "vocab_size": TOKENS,
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"image_size": 32, "patch_size": 8}


def tokenizer():
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=TOKENS - 4, initial_alphabet=alphabet, show_progress=False)
    text = "a red green blue yellow small large circle square triangle above below left right of and user assistant"
    inner.train_from_iterator([text], trainer)
    return inner


def _draw(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def _llama_shapes(prefix):
    narrow = WIDTH // HEADS * GROUPS
    layer = {"q_proj": (WIDTH, WIDTH), "k_proj": (narrow, WIDTH), "v_proj": (narrow, WIDTH), "o_proj": (WIDTH, WIDTH)}
    layer = {f"self_attn.{name}": shape for name, shape in layer.items()}
    layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH), "mlp.down_proj": (WIDTH, HIDDEN)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (TOKENS, WIDTH), "norm": (WIDTH,)}
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def _write(folder, settings, tensors):
    folder.mkdir(parents=True)
    stored = json.loads(tokenizer().to_str())
    inner = tokenizers.Tokenizer.from_str(json.dumps(stored))
    while inner.get_vocab_size() + len(SPECIAL) > TOKENS - 2:  # The table keeps spare rows, as real ones do.
        del stored["model"]["vocab"]["".join(stored["model"]["merges"].pop())]
        inner = tokenizers.Tokenizer.from_str(json.dumps(stored))
    inner.add_special_tokens(SPECIAL)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps(settings))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def write_llama(folder):
    return _write(folder, TEXT | {"tie_word_embeddings": True}, _draw(_llama_shapes("model.")))


# Templates in the styles of Zephyr, Llama 2 and ChatML, and one that is only text.
SENTENCEPIECE_TEMPLATES = [
    "{% for m in messages %}{{ '[' + m.role + ']\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[assistant]\\n' }}{% endif %}",
    "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]"
    "{% if messages[1] %} {{ messages[1].content }} {{ eos_token }}{% endif %}",
    "<turn>{{ messages[0].content }}</s><turn>{% if messages[1] %}{{ messages[1].content }}</s>{% endif %}",
    "user: {{ messages[0].content }} assistant:{% if messages[1] %} {{ messages[1].content }}</s>{% endif %}",
]


def use_sentencepiece(folder, style, template, **settings):
    """Replaces a model's tokenizer. `style` is where it puts "▁": "first", "always", or by a "normalizer"."""
    inner = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *SPECIAL]
    alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(["a red circle, and a square. what is it? user assistant [INST] [/INST]"], trainer)
    if style == "normalizer":
        inner.pre_tokenizer = None
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    inner.save(str(folder / "tokenizer.json"))
    settings |= {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return inner


def conversation_ids(tokenizer, prompt, caption):
    """Our tokens for a whole conversation, less the picture's."""
    asked = [token for token in tokenizer.prompt(prompt) if token != PICTURE]
    return [*asked, tokenizer.special.start, *tokenizer.targets(caption, 20)]


def write_idefics3(folder):
    layers = {f"encoder.layers.0.self_attn.{name}_proj": (8, 8) for name in ("q", "k", "v", "out")}
    layers |= {"encoder.layers.0.mlp.fc1": (8, 8), "encoder.layers.0.mlp.fc2": (8, 8), "post_layernorm": (8,)}
    layers |= {"encoder.layers.0.layer_norm1": (8,), "encoder.layers.0.layer_norm2": (8,)}
    layers |= {"embeddings.patch_embedding": (8, 3, 8, 8)}
    shapes = _llama_shapes("model.text_model.") | {"lm_head.weight": (TOKENS, WIDTH)}
    shapes["model.connector.modality_projection.proj.weight"] = (WIDTH, 32)
    shapes["model.vision_model.embeddings.position_embedding.weight"] = (16, 8)
    for name, shape in layers.items():
        shapes |= {f"model.vision_model.{name}.weight": shape, f"model.vision_model.{name}.bias": shape[:1]}
    settings = {"model_type": "idefics3", "scale_factor": 2, "text_config": TEXT, "vision_config": TOWER}
    _write(folder, settings, _draw(shapes))
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1, "max_image_size": {"longest_edge": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | {"size": {"longest_edge": 128}}))
    return folder


def llama_logits(tensors, x):
    """From one sequence's embeddings, a head and a position at a time. Rotations are complex products."""
    stored = {name.removeprefix("model.").removeprefix("text_model."): value for name, value in tensors.items()}
    weights = {name.removesuffix(".weight"): value.astype(float) for name, value in stored.items()}
    size = WIDTH // HEADS
    turns = np.exp(1j * np.arange(len(x))[:, None] * TEXT["rope_theta"] ** (-np.arange(0, size, 2) / size))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + TEXT["rms_norm_eps"]) * weights[name]

    def turned(x):
        return (x[:, : size // 2] + 1j * x[:, size // 2 :]) * turns

    for layer in (f"layers.{i}" for i in range(LAYERS)):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((normed @ weights[f"{layer}.self_attn.{n}_proj"].T).reshape(len(x), -1, size) for n in "qkv")
        heads = []
        for head in range(HEADS):
            group = head // (HEADS // GROUPS)
            odds = np.tril(np.exp((turned(q[:, head]) @ turned(k[:, group]).conj().T).real / size**0.5))
            heads.append(odds / odds.sum(1, keepdims=True) @ v[:, group])
        x = x + np.hstack(heads) @ weights[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    return norm(x, "norm") @ weights.get("lm_head", weights["embed_tokens"]).T
