"""The generated work that the benchmarks share. It imports neither JAX nor PyTorch."""

import re
import resource
import sys
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import huggingface_hub
import numpy as np
import tokenizers

from osic_jax.text.tokens import SPECIAL_WORDS
from osic_jax.text.words import Vocabulary

Words = list[str]

COCO_IMAGES = 113_287
VOCABULARY = Vocabulary([*SPECIAL_WORDS, *(f"w{i}" for i in range(9_500 - len(SPECIAL_WORDS)))])
SAMPLES = 5  # An image.
DECODED_WORDS = 12  # A COCO caption's mean length with its end token, rounded up.
SWIN_T = "swin_tiny_patch4_window7_224"
# The paper's Swin-L, and for a CPU a stand-in that only tries the code: width, depths, heads, window and image size.
PAPERS_SWIN = {"gpu": (192, (2, 2, 18, 2), (6, 12, 24, 48), 12, 384), "cpu": (16, (1, 1, 1, 1), (1, 1, 2, 2), 2, 64)}
# Swin-L's sights at 384 px, pooled to its last grid.
CACHED_SHAPES = [(12, 12, 192 << i) for i in range(4)]
# Only its config and its tokenizer are downloaded. Both sides have random weights.
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LORA_BATCH, LORA_RANK = 4, 16
MATMUL_SIDE = {"cpu": 2048, "gpu": 8192}


class Work(NamedTuple):
    """One side of a case. `run` does `steps` steps, and returns when the device has finished."""

    run: Callable[[], object]
    steps: int = 1
    flops: float | None = None  # In the matrix products of one `run`.


def generate(images: int = COCO_IMAGES) -> list[list[Words]]:
    """Five captions an image, of 10.5 words on average, drawn by Zipf's law from 27,000."""
    rng = np.random.default_rng(0)
    vocabulary = np.array([f"w{i}" for i in range(27_000)], object)
    odds = np.arange(1, len(vocabulary) + 1) ** -1.2
    lengths = 7 + rng.poisson(3.5, (images, 5))
    words = iter(rng.choice(vocabulary, lengths.sum(), p=odds / odds.sum()))
    return [[list(islice(words, length)) for length in row] for row in lengths.tolist()]


def english(images: int) -> list[list[str]]:
    """The captions of `generate`, in words that are one token each for SmolVLM."""
    tokens = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(SMOLVLM, "tokenizer.json")).get_vocab()
    words = [token[1:] for token in sorted(tokens, key=tokens.get) if re.fullmatch("Ġ[A-Za-z]+", token)]
    return [[" ".join(words[int(word[1:])] for word in caption) for caption in image] for image in generate(images)]


def pixels(count: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def features(count: int, shapes: list[tuple[int, int, int]] = CACHED_SHAPES) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal((count, *shape), np.float32).astype(np.float16) for shape in shapes]


def resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
