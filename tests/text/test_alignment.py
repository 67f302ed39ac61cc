from collections import Counter, defaultdict

import numpy as np
import pytest

from osic_jax.text.alignment import align


def counts_of(pairs):
    return {(source, target): count for source, target, count in zip(*align(pairs), strict=True)}


def test_the_counts_are_those_of_model_1_written_out():
    rng = np.random.default_rng(0)
    pairs = [tuple(rng.integers(0, 9, rng.integers(0, 6)).tolist() for _ in "st") for _ in range(30)]
    probability = defaultdict(lambda: 1.0)
    for _ in range(5):
        counts, totals = Counter(), Counter()
        for sources, targets in pairs:
            for target in targets:
                whole = sum(probability[source, target] for source in [*sources, None])
                for source in [*sources, None]:
                    counts[source, target] += probability[source, target] / whole
                    totals[source] += probability[source, target] / whole
        probability = {link: count / totals[link[0]] for link, count in counts.items()}
    assert counts_of(pairs) == pytest.approx({link: count for link, count in counts.items() if link[0] is not None})


def test_it_finds_a_cipher_in_shuffled_texts():
    rng = np.random.default_rng(1)
    cipher = rng.permutation(20)
    texts = [rng.choice(20, 4, replace=False) for _ in range(60)]
    counts = counts_of([(text.tolist(), rng.permutation(cipher[text]).tolist()) for text in texts])
    assert [max(range(20), key=lambda source: counts.get((source, target), 0)) for target in cipher] == list(range(20))


@pytest.mark.parametrize("pairs", [[], [([], [1])], [([1], [])]])
def test_empty_texts_give_no_links(pairs):
    assert counts_of(pairs) == {}
