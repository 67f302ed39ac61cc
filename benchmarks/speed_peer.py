"""The peer of `speed.py`: the same captioner from Hugging Face transformers and PyTorch.

It has transformers' Swin, our DMSE in PyTorch, and mBART's pre-norm layers: one encoder layer in DDR's
place and three decoder layers. It uses fused attention, fused Adam, `generate` with its key/value cache,
and autocast on a GPU. It encodes each image once, and pads captions only to the longest in the batch.
With `setting["compiled"]`, torch.compile in its default mode gets all but the update and `generate`'s bookkeeping.

The `paper_*` cases have Swin-L and our DDR itself, and torch.compile captures their forward and backward passes as
CUDA graphs. The `vlm_*` cases have transformers' own SmolVLM, with PEFT's LoRA.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
import transformers
import workload
from reward import official
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from workload import DECODED_WORDS, SAMPLES, VOCABULARY, Work

from osic_jax.text.tokens import END, PAD, START

WIDTH, BATCH = 512, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
transformers.logging.set_verbosity_error()
torch.backends.cuda.matmul.allow_tf32 = True  # As in JAX.


def describe() -> dict[str, Any]:
    name = f"torch {torch.__version__} and transformers {transformers.__version__}"
    return {"name": name, "device": "gpu" if DEVICE == "cuda" else "cpu"}


def peak_memory() -> int:
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else workload.resident_peak()


def _autocast(setting: dict[str, Any]) -> torch.autocast:
    dtype = getattr(torch, setting["dtype"])
    return torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32)


def _compiled(function: Callable[..., Any], setting: dict[str, Any]) -> Callable[..., Any]:
    return torch.compile(function, mode=setting.get("mode")) if setting["compiled"] else function


class CascadeDDR(nn.Module):
    """Equations 3 and 5. Ours keeps this attention in float32, and here autocast has it."""

    def __init__(self) -> None:
        super().__init__()
        self.spatial = nn.MultiheadAttention(WIDTH, 8, batch_first=True)
        self.spatial_norm = nn.InstanceNorm1d(WIDTH, affine=True)  # Along the tokens.
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.channel_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2048), nn.ReLU(), nn.Linear(2048, WIDTH))
        self.dropout = nn.Dropout(0.1)
        self.last_norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(x)
        x = x + self.dropout(self.spatial_norm(self.spatial(x, x, x, need_weights=False)[0].mT).mT)
        channels = nn.functional.scaled_dot_product_attention(*self.qkv(x).mT.chunk(3, dim=1))
        x = x + self.dropout(self.channel_norm(channels.mT))
        return self.last_norm(x + self.dropout(self.mlp(x)))


class Captioner(nn.Module):
    def __init__(self, swin: transformers.SwinConfig | None = None, ddr: bool = False) -> None:
        """Without `swin`, it takes cached features."""
        super().__init__()
        self.swin = transformers.SwinModel(swin, add_pooling_layer=False) if swin else None
        self.ddr = CascadeDDR() if ddr else None
        self.side = swin.image_size // 32 if swin else 0  # Of the last sight.
        self._found: list[Tensor] = []
        for stage in self.swin.encoder.layers[:3] if self.swin else []:
            stage.downsample.register_forward_pre_hook(lambda _, args: self._found.append(args[0]))
        channels = [swin.embed_dim * 64 >> i for i in range(4)] if swin else [c for _, _, c in workload.CACHED_SHAPES]
        self.embeds = nn.ModuleList(nn.Sequential(nn.Linear(c, WIDTH), nn.LayerNorm(WIDTH)) for c in channels)
        joined = 4 * WIDTH
        self.salience = nn.Sequential(
            nn.Linear(joined, joined // 16), nn.ReLU(), nn.Linear(joined // 16, joined), nn.Sigmoid()
        )
        self.norm, self.out = nn.LayerNorm(joined), nn.Linear(joined, WIDTH)
        sizes = {"attention_heads": 8, "ffn_dim": 2048}
        config = transformers.MBartConfig(
            vocab_size=len(VOCABULARY),
            d_model=WIDTH,
            encoder_layers=1,
            decoder_layers=3,
            **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
            activation_function="relu",
            max_position_embeddings=144,
            pad_token_id=PAD,
            eos_token_id=END,
            decoder_start_token_id=START,
            forced_eos_token_id=None,
            attn_implementation="sdpa",
        )
        self.text = transformers.MBartForConditionalGeneration(config)
        self.to(DEVICE)

    def _sights(self, pixels: Tensor) -> list[Tensor]:
        last = self.swin(pixels.permute(0, 3, 1, 2) / 255).last_hidden_state
        found = [*self._found, last]
        self._found.clear()
        patches = [x.reshape(len(x), self.side, 8 >> i, self.side, -1).transpose(2, 3) for i, x in enumerate(found)]
        return [x.reshape(len(x), self.side**2, -1) for x in patches]

    def encode(self, inputs: Any) -> Tensor:
        sights = self._sights(inputs) if self.swin else [x.flatten(1, 2).float() for x in inputs]
        m = torch.cat([embed(x) for embed, x in zip(self.embeds, sights, strict=True)], -1)
        x = self.out(self.norm(m * self.salience(m.mean(1, keepdim=True))) + m)
        return self.ddr(x) if self.ddr else self.text.model.encoder(inputs_embeds=x).last_hidden_state

    def logits(self, memory: Tensor, inputs: Tensor) -> Tensor:
        repeated = BaseModelOutput(memory.repeat_interleave(len(inputs) // len(memory), 0))
        return self.text(encoder_outputs=repeated, decoder_input_ids=inputs, use_cache=False).logits.float()

    def generate(self, memory: Tensor, **options: Any) -> Tensor:
        words = {"min_new_tokens": DECODED_WORDS, "max_new_tokens": DECODED_WORDS}
        return self.text.generate(encoder_outputs=BaseModelOutput(memory.detach()), **words, **options)


def _for_decoding(setting: dict[str, Any]) -> Captioner:
    model = Captioner().eval()
    if setting["compiled"]:
        model.encode = torch.compile(model.encode)
        model.text.compile()  # What `generate` calls for each word.
    return model


def _on_device(arrays: Any) -> Any:
    return list(map(_on_device, arrays)) if isinstance(arrays, list) else torch.from_numpy(arrays).to(DEVICE)


def _training(model: nn.Module, losses: list[Any], setting: dict[str, Any]) -> Work:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    adam = torch.optim.Adam(trained, 1e-6, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=setting["dtype"] == "float16")

    def run() -> float:
        for compute_loss in losses:
            torch.compiler.cudagraph_mark_step_begin()
            with _autocast(setting):
                loss = compute_loss()
            scaler.scale(loss).backward()
            scaler.unscale_(adam)
            nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            scaler.step(adam)
            scaler.update()
            adam.zero_grad()
        return loss.item()

    return Work(run, len(losses))


def _cross_entropy(model: Captioner, inputs: Any, steps: int, setting: dict[str, Any]) -> Work:
    def loss(tokens: Tensor) -> Tensor:
        logits = model.logits(model.encode(inputs), tokens[:, :-1]).flatten(0, 1)
        return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), ignore_index=PAD, label_smoothing=0.1)

    references, losses, compiled_loss = workload.generate(2000), [], _compiled(loss, setting)
    batch = len(inputs) if model.swin else BATCH
    for step in range(steps):
        images = references[step * batch : (step + 1) * batch]
        rows = [torch.tensor([START, *VOCABULARY.targets(" ".join(c), 20)]) for image in images for c in image]
        tokens = nn.utils.rnn.pad_sequence(rows, True, PAD).to(DEVICE)
        if steps > 1:  # One program for all lengths, where torch.compile would make it only at the second.
            torch._dynamo.maybe_mark_dynamic(tokens, 1)
        losses.append(functools.partial(compiled_loss, tokens))
    return _training(model.train(), losses, setting)


def matmul(setting: dict[str, Any]) -> Work:
    side = workload.MATMUL_SIDE[setting["device"]]
    matrix = torch.randn(side, side, dtype=getattr(torch, setting["dtype"]), device=DEVICE)
    return Work(lambda: (matrix @ matrix)[0, 0].item())


def xe_cached(setting: dict[str, Any]) -> Work:
    return _cross_entropy(Captioner(), _on_device(workload.features(BATCH)), 4, setting)


def xe_end_to_end(setting: dict[str, Any]) -> Work:
    return _cross_entropy(Captioner(transformers.SwinConfig()), _on_device(workload.pixels(BATCH, 224)), 1, setting)


def _papers_step(setting: dict[str, Any], batch: int) -> Work:
    width, depths, heads, window, size = workload.PAPERS_SWIN[setting["device"]]
    swin = transformers.SwinConfig(
        image_size=size, embed_dim=width, depths=list(depths), num_heads=list(heads), window_size=window
    )
    pixels = _on_device(workload.pixels(batch, size))
    return _cross_entropy(Captioner(swin, ddr=True), pixels, 1, setting | {"mode": "reduce-overhead"})


def paper_8(setting: dict[str, Any]) -> Work:
    return _papers_step(setting, 8)


def paper_24(setting: dict[str, Any]) -> Work:
    return _papers_step(setting, 24)


def scst(setting: dict[str, Any]) -> Work:
    model, inputs = _for_decoding(setting), _on_device(workload.features(BATCH))
    references = [image for image in workload.generate(2000)[:BATCH] for _ in range(SAMPLES)]

    def weighted(memory: Tensor, tokens: Tensor, advantages: Tensor) -> Tensor:
        logits = model.logits(memory, tokens[:, :-1]).flatten(0, 1)
        surprise = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return (surprise.view(BATCH, SAMPLES, -1).sum(-1) * advantages).mean()

    compiled_weighted = _compiled(weighted, setting)

    def loss() -> Tensor:
        memory = model.encode(inputs)
        tokens = model.generate(memory, do_sample=True, top_k=0, num_return_sequences=SAMPLES)
        captions = [VOCABULARY.decode(row).split() for row in tokens.tolist()]
        rewards = official(references, captions)().reshape(BATCH, -1)
        advantages = _on_device((rewards - rewards.mean(1, keepdims=True)).astype(np.float32))
        return compiled_weighted(memory, tokens, advantages)

    return _training(model, [loss], setting)


def beam(setting: dict[str, Any]) -> Work:
    model, inputs = _for_decoding(setting), _on_device(workload.features(32))

    def run() -> Tensor:
        with torch.inference_mode(), _autocast(setting):
            return model.generate(model.encode(inputs), num_beams=2).cpu()

    return Work(run)


def features(setting: dict[str, Any]) -> Work:
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, attn_implementation="sdpa")
    model, pixels = transformers.Dinov2Model(config).eval().to(DEVICE), workload.pixels(setting["batch"], 224)
    inputs = _on_device(pixels)

    def extract(inputs: Tensor) -> list[Tensor]:
        states = model(inputs.permute(0, 3, 1, 2) / 255, output_hidden_states=True).hidden_states
        grids = [model.layernorm(states[block][:, 1:]).reshape(-1, 8, 2, 8, 2, 384) for block in (3, 6, 9, 12)]
        return [grid.mean((2, 4)).half() for grid in grids]

    compiled_extract = _compiled(extract, setting)

    def run() -> list[Tensor]:
        with torch.inference_mode(), _autocast(setting):
            return [grid.cpu() for grid in compiled_extract(inputs)]

    return Work(run, len(pixels))


def _smolvlm() -> tuple[Any, Any, str]:
    """The model, its tokenizer, and the conversation up to the caption."""
    config = transformers.AutoConfig.from_pretrained(workload.SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32", attn_implementation="sdpa")
    tile = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    prompt = "What is happening in this image? Answer in one sentence."
    asked = f"<|im_start|>User:{tile}{prompt}<end_of_utterance>\nAssistant:"
    return model.to(DEVICE), transformers.AutoTokenizer.from_pretrained(workload.SMOLVLM), asked


def vlm_caption(setting: dict[str, Any]) -> Work:
    model, tokenizer, asked = _smolvlm()
    if setting["compiled"]:
        model.model.vision_model.compile()
        model.model.text_model.compile(dynamic=True)
    text = tokenizer([asked] * 8, return_tensors="pt").to(DEVICE)
    pixels = _on_device(workload.pixels(8, 512))
    length = {"min_new_tokens": DECODED_WORDS, "max_new_tokens": DECODED_WORDS}

    def run() -> Tensor:
        with torch.inference_mode(), _autocast(setting):
            tiles = pixels.permute(0, 3, 1, 2)[:, None] / 127.5 - 1
            return model.eval().generate(**text, pixel_values=tiles, do_sample=False, **length).cpu()

    return Work(run, len(pixels))


def vlm_lora(setting: dict[str, Any]) -> Work:
    """It is spared all that it can be: the tower, repeating the connector, and the logits of the prefix."""
    model, tokenizer, asked = _smolvlm()
    adapted = r".*(text_model.*_proj|modality_projection\.proj)"
    peft.get_peft_model(model, peft.LoraConfig(r=workload.LORA_RANK, target_modules=adapted))
    captions = [caption for image in workload.english(2000)[: workload.LORA_BATCH] for caption in image]
    texts = [f"{asked} {caption}<end_of_utterance>" for caption in captions]
    ids, is_text = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(DEVICE).values()
    given = len(tokenizer(asked).input_ids)
    targets = ids.masked_fill(is_text == 0, -100)[:, given:]
    (features,) = _on_device(workload.features(workload.LORA_BATCH, [(32, 32, 768)]))

    def loss() -> Tensor:
        tiles = model.model.connector(features.flatten(1, 2).float()).repeat_interleave(len(ids) // len(features), 0)
        logits = model(ids[:, :-1], image_hidden_states=tiles, logits_to_keep=targets.shape[1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    return _training(model.train(), [_compiled(loss, setting)], setting)
