"""The CIDEr-D reward against pycocoevalcap's scorer: agreement, speed and the cost of preparing. In CPU time.

python benchmarks/reward.py [DATA]

Without DATA it generates references of COCO's size.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from pycocoevalcap.cider.cider import Cider
from workload import SAMPLES, Words, generate, resident_peak

from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.text import tokenize
from osic_jax.metrics.cider import CiderD

WIDTH = 20


def near_miss(captions: list[Words], other: Words, rng: np.random.Generator) -> Words:
    """Like a model's sample: half of one reference, half of another, and a word from elsewhere."""
    first, second = (captions[i] for i in rng.integers(len(captions), size=2))
    return (first[: len(first) // 2] + other[-1:] + second[len(second) // 2 :])[:WIDTH]


def official(references: list[list[Words]], candidates: list[Words]) -> Callable[[], np.ndarray]:
    truth = {i: [" ".join(words) for words in captions] for i, captions in enumerate(references)}
    guess = {i: [" ".join(words)] for i, words in enumerate(candidates)}
    return lambda: Cider().compute_score(truth, guess)[1]


def largest_difference(references: list[list[Words]]) -> float:
    """Each image's first caption is scored against the others."""
    references = [captions for captions in references if len(captions) > 1]
    candidates, rest = [captions[0] for captions in references], [captions[1:] for captions in references]
    return np.abs(CiderD(rest).score(range(len(rest)), candidates) - official(rest, candidates)()).max()


def time_batches(scorer: CiderD, references: list[list[Words]], size: int) -> dict[str, float]:
    """Median seconds a batch. Every batch is new, and the two take turns, so neither finds warm caches."""
    rng = np.random.default_rng(0)
    ours, peer = [], []
    for _ in range(21):
        images = rng.integers(len(references), size=size // SAMPLES).repeat(SAMPLES)
        others = rng.integers(len(references), size=size)
        candidates = [near_miss(references[i], references[j][0], rng) for i, j in zip(images, others, strict=True)]
        lengths, ended = np.array([len(words) for words in candidates]), np.ones(size, bool)
        ids = np.zeros((size, WIDTH), np.int64)
        ids[np.arange(WIDTH) < lengths[:, None]] = scorer.word_ids([w for words in candidates for w in words])
        theirs = official([references[i] for i in images], candidates)
        start = time.process_time()
        scorer.score_ids(images, ids, lengths, ended)
        middle = time.process_time()
        theirs()
        ours.append(middle - start)
        peer.append(time.process_time() - middle)
    medians = {"ours": statistics.median(ours), "peer": statistics.median(peer)}
    return medians | {"speedup": medians["peer"] / medians["ours"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", help="a data set's folder or its captions file")
    path = parser.parse_args().data
    if path:
        records = open_dataset(DataOptions(path)).splits["train"]
        references = [[tokenize(caption) for caption in record.captions] for record in records]
    else:
        references = generate()

    start = time.process_time()
    scorer = CiderD(references, end_token=True)
    seconds = time.process_time() - start
    print(f"preparing {len(references):,} images: {seconds:.1f} s; peak of the process {resident_peak() / 1e9:.2f} GB")
    for size in (40, 320):
        times = time_batches(scorer, references, size)
        print(
            f"{size} captions: ours {times['ours'] * 1e3:.2f} ms, "
            f"pycocoevalcap {times['peer'] * 1e3:.1f} ms, {times['speedup']:.0f} times as fast"
        )
    difference = largest_difference(references[:5000])
    print(f"largest difference from pycocoevalcap: {difference:.1e}")
    if difference > 1e-6:
        sys.exit("The scores differ.")


if __name__ == "__main__":
    main()
