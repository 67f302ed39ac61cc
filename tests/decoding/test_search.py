"""Beam search and sampling against brute force, on a mock model whose logits depend on the whole prefix."""

import itertools
import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from osic_jax.decoding.beam import beam_search
from osic_jax.decoding.policy import DecodingTask, ban
from osic_jax.decoding.sampling import draw, sample
from osic_jax.text.tokens import END, PAD, START, UNKNOWN, SpecialIds

SIZE, LENGTH = 7, 4
WORDS = range(UNKNOWN + 1, SIZE)


def random_tables(images, seed=0):
    """Logits for every image and every prefix, which is read as a number in base SIZE."""
    return np.random.default_rng(seed).normal(0, 1.5, (images, SIZE**LENGTH, SIZE)).astype(np.float32)


def task(tables, rows, special=SpecialIds()):
    tables, image = jnp.asarray(tables), jnp.arange(len(tables))[:, None]

    def step(cache, tokens, position, lineage):
        cache = cache.at[:, :, position].set(tokens)
        prefix = jnp.where(jnp.arange(LENGTH) <= position, jnp.take_along_axis(cache, lineage, 1), 0)
        return tables[image, prefix @ tables.shape[-1] ** jnp.arange(LENGTH)], cache

    shape = (len(tables), rows, LENGTH)
    return DecodingTask(step, jnp.zeros(shape, jnp.int32), shape, special)


def brute_force(table):
    captions = [(*words, END)[:LENGTH] for n in range(1, LENGTH + 1) for words in itertools.product(WORDS, repeat=n)]
    log_probs = dict.fromkeys(captions, 0.0)
    for caption in captions:
        for position, token in enumerate(caption):
            logits = table[sum(t * SIZE**i for i, t in enumerate((START, *caption[:position])))].astype(float)
            allowed = [*WORDS, END] if position else [*WORDS]
            log_probs[caption] += logits[token] - np.log(np.exp(logits[allowed]).sum())
    return log_probs


def unpadded(row):
    return tuple(int(token) for token in row if token != PAD)


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_wide_beam_equals_brute_force(penalty):
    tables = random_tables(3)
    found = jax.device_get(beam_search(task(tables, 128), penalty))
    for table, tokens, log_probs in zip(tables, found.tokens, found.log_probs, strict=True):
        exact = brute_force(table)
        ranked = sorted(exact, key=lambda caption: -exact[caption] / len(caption) ** penalty)
        assert [unpadded(row) for row in tokens[: len(ranked)]] == ranked
        np.testing.assert_allclose(log_probs[: len(ranked)], [exact[caption] for caption in ranked], atol=1e-4)


def test_a_narrow_beam_scores_its_captions_exactly_whatever_its_batch():
    tables = random_tables(8)
    tables[0, :, END] += 9  # Ends at once, while the loop goes on for the others.
    together = jax.device_get(beam_search(task(tables, 2)))
    alone = beam_search(task(tables[:1], 2))
    np.testing.assert_array_equal(alone.tokens[0], together.tokens[0])
    for table, tokens, log_probs in zip(tables, together.tokens, together.log_probs, strict=True):
        exact = brute_force(table)
        np.testing.assert_allclose(log_probs, [exact[unpadded(row)] for row in tokens], atol=1e-4)


def test_when_no_beam_ends_the_caption_is_cut_and_the_last_word_is_allowed():
    tables = np.zeros_like(random_tables(1))
    tables[..., [PAD, START, UNKNOWN, END, SIZE - 1]] = [20, 20, 20, -20, 5]
    assert beam_search(task(tables, 2)).tokens[0, 0].tolist() == [SIZE - 1] * LENGTH


def test_samples_follow_the_models_distribution():
    tables, count = random_tables(1), 20_000
    found = jax.device_get(sample(task(tables, count), jax.random.split(jax.random.key(0), 1)))
    exact, captions = brute_force(tables[0]), [unpadded(row) for row in found.tokens[0]]
    np.testing.assert_allclose(found.log_probs[0], [exact[caption] for caption in captions], atol=1e-4)
    seen = Counter(captions)
    for caption, log_prob in exact.items():
        expected = count * np.exp(log_prob)
        assert abs(seen[caption] - expected) < 5 * np.sqrt(expected) + 2


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24, 1.0])
def test_extreme_random_numbers_never_draw_a_banned_word(uniform):
    logits = jnp.full(11, -1e9).at[jnp.array([5, 6])].set(0)
    assert int(draw(logits, jnp.full(2, uniform))) in (5, 6)


def test_the_ids_that_end_and_are_banned_are_data():
    tables, special = random_tables(3), SpecialIds(pad=6, start=5, end=0, banned=(6, 5, 2))
    keys = jax.random.split(jax.random.key(0), 3)
    for found in (beam_search(task(tables, 8, special)), sample(task(tables, 50, special), keys)):
        rows = ["".join(map(str, row)) for row in found.tokens.reshape(-1, LENGTH).tolist()]
        assert all(re.fullmatch("[134]+(06*)?", row) for row in rows) and any("0" in row for row in rows)


def test_banning_hundreds_of_ids_takes_no_more_operations_than_banning_one():
    logits, many = np.ones((2, 900), np.float32), SpecialIds(banned=tuple(range(3, 900, 2)))
    sizes = [len(jax.make_jaxpr(partial(ban, special=s))(logits, 1).eqns) for s in (many, SpecialIds(banned=(0,)))]
    assert sizes[0] == sizes[1]
    assert np.flatnonzero(ban(logits, 1, many)[0] < 0).tolist() == list(many.banned)
