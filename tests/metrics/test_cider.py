import random

import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from osic_jax.metrics.cider import CiderD


def official(references, candidates):
    truth = {i: [" ".join(words) for words in captions] for i, captions in enumerate(references)}
    return Cider().compute_score(truth, {i: [" ".join(words)] for i, words in enumerate(candidates)})[1]


def draw_case(seed):
    """Few words, so that n-grams recur; candidates also use words that no reference has."""
    rng = random.Random(seed)
    words = [f"w{i}" for i in range(rng.choice([1, 2, 3, 8, 40]))]

    def caption(pool):
        return rng.choices(pool, k=rng.choice([0, 1, 1, 2, 3, 5, 9, 14, 30]))

    references = [[caption(words) for _ in range(rng.randint(1, 8))] for _ in range(rng.randint(1, 12))]
    references[0][0].append("w0")  # pycocoevalcap crashes when there is no word at all.
    pool = [*words, "<unk>", "new"]
    candidates = [
        rng.choice([caption(pool), rng.choice(captions) + caption(pool)[:3], [rng.choice(pool)] * 6, []])
        for captions in references
    ]
    return references, candidates, pool


def padded(scorer, vocabulary, candidates):
    lengths = np.array([len(words) for words in candidates], np.int32)
    ids = np.random.default_rng(0).integers(-9, 99, (len(candidates), lengths.max()), np.int32)
    table = dict(zip(vocabulary, scorer.word_ids(vocabulary), strict=True))
    for row, words in zip(ids, candidates, strict=True):
        row[: len(words)] = [table[word] for word in words]
    return ids, lengths


@pytest.mark.parametrize("end_token", [False, True])
def test_equals_pycocoevalcap(end_token):
    end, nonzero = ["<end>"] * end_token, 0
    for seed in range(120):
        references, candidates, vocabulary = draw_case(seed)
        images = np.arange(len(references))
        with_ends = [[words + end for words in captions] for captions in references]
        scorer = CiderD(references, end_token=end_token)
        expected = official(with_ends, [words + end for words in candidates])
        np.testing.assert_allclose(scorer.score(images, candidates), expected, rtol=0, atol=1e-9)

        ended = np.random.default_rng(seed).random(len(images)) < 0.6
        expected = official(with_ends, [w + end * int(e) for w, e in zip(candidates, ended, strict=True)])
        scores = scorer.score_ids(images, *padded(scorer, vocabulary, candidates), ended)
        np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-9)
        nonzero += np.count_nonzero(expected)
    assert nonzero > 150


def test_a_score_does_not_depend_on_its_batch():
    for seed in range(20):
        references, candidates, _ = draw_case(seed)
        scorer = CiderD(references, end_token=True)
        pairs = [(image, words) for words in candidates for image in reversed(range(len(references)))]
        alone = [scorer.score([image], [words])[0] for image, words in pairs]
        np.testing.assert_allclose(scorer.score(*zip(*pairs, strict=True)), alone, rtol=0, atol=1e-12)


def test_a_vocabulary_whose_4_grams_outnumber_64_bits():
    words = [str(i) for i in range(70_000)]
    references = [[words[i : i + 3500], words[i + 3490 : i + 3500]] for i in range(0, len(words), 3500)]
    candidates = [captions[1][:7] + words[:2] for captions in references]
    scores = CiderD(references).score(range(len(references)), candidates)
    assert scores.min() > 1
    np.testing.assert_allclose(scores, official(references, candidates), rtol=0, atol=1e-9)


def test_counts_past_255():
    references = [[["dog"] * 300, ["a", "dog"] * 140], [["cat"] * 250], [["bird"]]]
    candidates = [["dog"] * 290, ["cat"] * 258, ["dog"]]
    scores = CiderD(references).score([0, 1, 2], candidates)
    assert scores[:2].min() > 1
    np.testing.assert_allclose(scores, official(references, candidates), rtol=0, atol=1e-9)


def test_frequencies_of_many_shared_n_grams():
    rng = random.Random(0)
    words = [f"w{i}" for i in range(12)]
    references = [[rng.choices(words, k=12) for _ in range(3)] for _ in range(400)]
    candidates = [captions[0][:6] + rng.choices(words, k=6) for captions in references]
    scores = CiderD(references).score(range(400), candidates)
    np.testing.assert_allclose(scores, official(references, candidates), rtol=0, atol=1e-9)


def test_the_end_token_makes_a_dangling_phrase_cost_more():
    references = [[["dog", "runs"], ["dog", "runs", "with", "a", "ball"]], [["cat", "on", "mat"]]]
    candidates = [["dog", "runs"], ["dog", "runs", "with", "a"]]
    whole, dangling = CiderD(references).score([0, 0], candidates)
    assert dangling > whole
    whole, dangling = CiderD(references, end_token=True).score([0, 0], candidates)
    assert dangling < whole


def test_nothing_to_score():
    scorer = CiderD([[[]], [[]]])
    assert scorer.score([], []).shape == (0,)
    assert scorer.score([0, 1], [[], ["dog", "runs"]]).tolist() == [0, 0]


def test_misuse_is_refused():
    scorer = CiderD([[["a", "dog"]], [["a", "cat"]]])
    with pytest.raises(TypeError, match="list of words"):
        scorer.score([0], ["a dog"])
    with pytest.raises(TypeError, match="list of words"):
        CiderD([["a dog"]])
    with pytest.raises(ValueError, match="one reference"):
        CiderD([[["a"]], []])
    with pytest.raises(ValueError, match="2 images for 1 captions"):
        scorer.score([0, 1], [["a"]])
    for image in (-1, 2):
        with pytest.raises(IndexError):
            scorer.score([image], [["a"]])
    with pytest.raises(ValueError, match="lengths"):
        scorer.score_ids(np.array([0]), np.ones((1, 2), int), np.array([3]), np.array([True]))
