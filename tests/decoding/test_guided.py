"""A prefix and the ban on repeats against brute force, which judges each caption by its decoded text."""

import functools
import itertools
import re
from collections import Counter

import jax
import jax.extend
import numpy as np
import pytest
import tokenizers
from test_search import LENGTH, task, unpadded
from tokenizers import decoders, models, pre_tokenizers

from osic_jax.config import Config
from osic_jax.decoding.beam import beam_search
from osic_jax.decoding.policy import BANNED
from osic_jax.decoding.sampling import sample_nucleus
from osic_jax.errors import OsicError
from osic_jax.inference.guidance import Guidance, token_bytes
from osic_jax.inference.search import SearchOptions, make_search
from osic_jax.pretrained.dinov2.model import Dinov2Config
from osic_jax.runs.recipe import Recipe
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import END, SPECIAL_WORDS, START, UNKNOWN
from osic_jax.text.words import Vocabulary

SIZE, WIDE = 11, 2800  # Seven tokens make that many captions.
BYTE_LEVEL = pre_tokenizers.ByteLevel(False, use_regex=False)


def pieces(*spelt, merges=(), by_character=False):
    inner = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(spelt)}, list(merges)))
    inner.pre_tokenizer, inner.decoder = BYTE_LEVEL, decoders.ByteLevel()
    return Subwords(inner, learnt=not by_character, by_character=by_character)


def glyphs(text):
    return BYTE_LEVEL.pre_tokenize_str(text)[0][0]


TOKENIZERS = {
    "words": Vocabulary([*SPECIAL_WORDS, *"abcdefg"]),
    # "a" in two cases and two spellings, a word of two parts, and a token of two words.
    "cased": pieces("Ġ", "a", "Ġa", "ĠA", "b", ".", "ĠaĠab", merges=[("Ġ", "a")]),
    "split bytes": pieces("Ġ", *dict.fromkeys(glyphs("äÄ")), glyphs(" ä"), "-", "a"),
    "characters": pieces(*glyphs("狗"), glyphs("狗"), glyphs("猫狗"), glyphs("。"), "a", by_character=True),
}


def recipe_of(tokenizer, max_words=LENGTH, **decode):
    config = Config.of({"data.max_words": max_words} | {f"decode.{key}": value for key, value in decode.items()})
    return Recipe(config, Dinov2Config(), tokenizer)


@functools.partial(jax.jit, static_argnames="beams")
def search(tables, guide, beams):
    return beam_search(task(tables, beams), 1.0, guide)


def is_allowed(tokenizer, tokens, prefix, size):
    text = tokenizer.decode(tokens)
    words = re.findall("[狗猫]。*|[^狗猫]+" if tokenizer.by_character else r"\S+", text)
    words = [re.sub(r"\W", "", word).lower() or word for word in words]
    runs = [tuple(words[i : i + size]) for i in range(len(words) - size + 1)] if size else []
    runs_on = prefix and not tokenizer.by_character and not re.fullmatch(rf"{prefix}\.*( .*)?", text)
    return len(set(runs)) == len(runs) and not runs_on


def gains_of(table, caption):
    for position, token in enumerate(caption):
        logits = table[sum(t * SIZE**i for i, t in enumerate((START, *caption[:position])))].astype(float)
        yield logits[token] - np.log(np.exp(logits[[*range(UNKNOWN + 1, SIZE), *[END] * (position > 0)]]).sum())


@pytest.mark.parametrize(
    ("name", "prefix", "size"),
    [
        ("words", "", 2),
        ("words", "b", 1),
        ("cased", "", 1),
        ("cased", "", 2),
        ("cased", "a", 0),
        ("cased", "a", 2),
        ("split bytes", "", 1),
        ("characters", "", 1),
        ("characters", "", 2),
    ],
)
def test_the_search_equals_brute_force(name, prefix, size):
    tokenizer, guidance = TOKENIZERS[name], Guidance(recipe_of(TOKENIZERS[name]))
    start, tables = guidance.prefix(prefix), np.random.default_rng(0).normal(0, 1.5, (1, SIZE**LENGTH, SIZE))
    given, guide, tables = tuple(start.tokens), guidance.guide(start, size), np.float32(tables)
    # Padded alike, so that the cases share their programs.
    guide = guide._replace(
        written=jax.tree.map(lambda x: np.pad(x, [(0, 20 - n) for n in x.shape]) if x.ndim else x, guide.written),
        rules=guide.rules._replace(spellings=np.pad(guide.rules.spellings, [(0, 0), (0, 12)])[:, :12]),
    )
    allowed = functools.cache(lambda tokens: is_allowed(tokenizer, tokens, prefix, size))
    rests = [rest for n in range(5 - len(given)) for rest in itertools.product(range(UNKNOWN + 1, SIZE), repeat=n)]
    exact = {
        (caption := (*said, END)[:LENGTH]): list(gains_of(tables[0], caption))[len(given) :]
        for said in (given + rest for rest in rests)
        if said and all(allowed(said[:n]) for n in range(len(given) + 1, len(said) + 1))
    }
    assert 0 < len(exact) < len(rests) - 1

    tokens, log_probs, gains = jax.tree.map(lambda x: np.asarray(x)[0], search(tables, guide, WIDE))
    found = [unpadded(row) for row in tokens[log_probs > BANNED / 2]]
    assert sorted(found) == sorted(exact)
    np.testing.assert_allclose(log_probs[: len(found)], [sum(exact[caption]) for caption in found], atol=1e-4)
    np.testing.assert_allclose(gains[0, len(given) : len(found[0])], exact[found[0]], atol=1e-4)
    assert (np.diff([np.mean(exact[caption]) for caption in found]) < 1e-4).all()

    greedy = given
    while greedy not in exact:
        following = {caption[: len(greedy) + 1] for caption in exact if caption[: len(greedy)] == greedy}
        greedy = max(following, key=lambda caption: sum(gains_of(tables[0], caption)))
    assert unpadded(np.asarray(search(tables, guide, 1).tokens)[0, 0]) == greedy


@pytest.mark.parametrize(
    ("spelt", "decoder"),
    [
        (["the", "do", "##g", ","], decoders.WordPiece()),
        (["▁the", "▁do", "g", ","], decoders.Metaspace()),
        (["the</w>", "do", "g", ",</w>"], decoders.BPEDecoder()),
        (
            ["▁the", "▁do", "<0xC3>", "<0xA4>", "g"],
            decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()]),
        ),
    ],
)
def test_a_users_tokenizer_is_spelt_as_it_decodes(spelt, decoder):
    inner = tokenizers.Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(spelt)}, "?"))
    inner.decoder = decoder
    joined = b"".join(token_bytes(Subwords(inner, learnt=False))).decode()
    assert joined.split() == inner.decode(range(len(spelt))).split()


ENGLISH = ["A dog runs, and jumps.", "A dog runs."] * 2
WORDS, SUBWORDS = Vocabulary().grown(ENGLISH, 1), Subwords.of_bytes().grown(ENGLISH, 2, 6)
CHINESE = Vocabulary().grown(["一只狗在跑"], 1)


@pytest.mark.parametrize(
    ("tokenizer", "prefix", "rest", "sentences", "words"),
    [
        (WORDS, " A ZEBRA: ", "dog runs", False, "A|ZEBRA:|dog|runs"),
        (WORDS, "iPhone", "dog", True, "iPhone|dog."),
        (Vocabulary().grown(["a cat's toy"], 1), "My 's and", " a cat's", True, "My|'s|and|a|cat's."),
        (WORDS, "A dog,", "", True, "A|dog,"),
        (SUBWORDS, "A dog", " runs", False, "A|dog|runs"),
        (SUBWORDS, "A dog runs", ", and jumps.", False, "A|dog|runs,|and|jumps."),
        (CHINESE, "一只猫", "在跑", True, "一|只|猫|在|跑。"),
    ],
)
def test_a_caption_starts_as_the_user_wrote(tokenizer, prefix, rest, sentences, words):
    guidance = Guidance(recipe_of(tokenizer, 6, sentences=sentences))
    guidance.guide(start := guidance.prefix(prefix), 0)
    row = np.array([*tokenizer.encode(prefix.strip() + " " * (tokenizer is WORDS) + rest), END])
    caption, found, *_ = guidance.read(start, row, np.log(np.where(np.arange(len(row)) < len(start.tokens), 1, 0.5)))
    assert caption == words.replace("|", "" if tokenizer is CHINESE else " ")
    assert [word for word, _ in found] == words.split("|") and found[0].probability == 1
    assert np.prod([p for _, p in found]) == pytest.approx(0.5 ** (len(row) - 1 - len(start.tokens)))


@pytest.mark.parametrize(
    ("prefix", "written", "shown", "cut"),
    [
        ("", "A dog runs. It jumps over the$", "A dog runs. It jumps over the.", False),
        ("", "A dog runs. It jumps over the", "A dog runs.", True),
        ("", "A dog runs! It is wet. It jumps over the gate.$", "A dog runs! It is wet.", True),
        ("", "A sign sitting on the", "A sign sitting on the", True),
        ("", 'It says "Stop." Mr. J. Doe of St.', 'It says "Stop."', True),
        ("", "It is the dog's. Items: 1. A 2.5", "It is the dog's.", True),
        ("", "It is bus 42. It", "It is bus 42.", True),
        ("", "A dog. It runs. It runs. It sits.", "A dog. It runs.", True),
        ("", "一只狗。它在", "一只狗。", True),
        ("My style.", " A dog on the", "My style. A dog on the", True),
        ("A dog", " runs. It", "A dog runs.", True),
    ],
)
def test_a_cut_caption_ends_at_its_last_whole_sentence(prefix, written, shown, cut):
    """In `written`, "$" is the end token."""
    guidance = Guidance(recipe := recipe_of(SUBWORDS.grown(["a" * 99], 999, 8), 8, sentences=True))
    guidance.guide(start := guidance.prefix(prefix), 0)
    row = np.array([*SUBWORDS.encode(prefix + written.removesuffix("$")), *[END] * written.endswith("$")])
    caption = guidance.read(start, row, np.full(len(row), np.log(0.5)))
    assert (caption.text, caption.cut) == (shown, cut)
    assert [word for word, _ in caption.words] == shown.split()
    if cut and shown.isascii():
        chosen = len(SUBWORDS.encode(shown)) - len(start.tokens)
        assert np.sum(np.log2([p for _, p in caption.words])) == pytest.approx(-chosen)
    scored = guidance.read(start, row, np.zeros(len(row)), as_scored=True).text
    assert scored == recipe.caption(row) and scored.startswith(" ".join((prefix + written.strip("$")).split()[:8]))


def test_a_prefix_that_cannot_be_kept_is_refused_and_an_unknown_word_is_named(capsys):
    guidance = Guidance(recipe_of(WORDS, 6))
    assert guidance.prefix("a Zebra").tokens[1] == UNKNOWN and "Zebra" in capsys.readouterr().err
    for prefix, message in [
        ("a " * 7, "7 words.* at most 6"),
        ("A dog, a DOG", "itself repeats"),
        ("\udcff", "not text"),
    ]:
        with pytest.raises(OsicError, match=message):
            guidance.guide(guidance.prefix(prefix), 2)
    with pytest.raises(OsicError, match="tokens"):
        Guidance(recipe_of(SUBWORDS, 6)).prefix("Quetzalcoatlus")


def test_no_array_of_a_search_grows_faster_than_the_captions_length():
    def sizes(jaxpr):
        yield from (variable.aval.size for equation in jaxpr.eqns for variable in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from sizes(inner)

    def total(max_words):
        small = {
            "model.width": 8,
            "model.heads": 1,
            "model.hidden": 8,
            "model.ddr.layers": 0,
            "model.decoder.layers": 1,
        }
        recipe = Recipe(Config.of(small | {"data.max_words": max_words}), Dinov2Config(8, 1, 1, 4, 2, 2), WORDS)
        guidance, blueprint = Guidance(recipe), recipe.blueprint()
        guided = make_search(blueprint.bind, SearchOptions.of(recipe))
        pixels, guide = np.zeros((2, 4, 4, 3), np.uint8), guidance.guide(guidance.prefix("a"), 2)
        return sum(sizes(guided.trace(blueprint.shapes, recipe.model_input(pixels), guide).jaxpr.jaxpr))

    assert total(200) < 2 * total(100)


@pytest.mark.parametrize(
    ("temperature", "top_p", "prefix", "size"), [(1.0, 1.0, "", 0), (0.6, 0.8, "", 0), (0.7, 1.0, "b", 1)]
)
def test_samples_follow_the_models_probabilities(temperature, top_p, prefix, size):
    tokenizer, count = TOKENIZERS["words"], 20_000
    guidance = Guidance(recipe_of(tokenizer))
    start = guidance.prefix(prefix)
    tables = np.random.default_rng(0).normal(0, 2.5, (1, SIZE**LENGTH, SIZE)).astype(np.float32)

    def chances(caption, chance):
        """Of every caption that goes on from this one."""
        if END in caption or len(caption) == LENGTH:
            return {caption: chance}
        tokens = [*range(UNKNOWN + 1, SIZE), *[END] * bool(caption)]
        weights = {t: np.exp(list(gains_of(tables[0], (*caption, t)))[-1] / temperature) for t in tokens}
        kept, total = {}, sum(weights.values())
        for token in sorted(weights, key=weights.get, reverse=True):
            if sum(kept.values()) < top_p * total:
                kept[token] = weights[token]
        kept = {t: weight for t, weight in kept.items() if is_allowed(tokenizer, (*caption, t), prefix, size)}
        following = (chances((*caption, t), chance * weight / sum(kept.values())) for t, weight in kept.items())
        return {whole: each for found in following for whole, each in found.items()}

    def draw(guide):
        return sample_nucleus(task(tables, count), jax.random.key(0)[None], temperature, top_p, guide)

    expected = chances(tuple(start.tokens), 1.0)
    tokens, log_probs, _ = jax.device_get(jax.jit(draw)(guidance.guide(start, size)))
    found = Counter(map(unpadded, tokens[0]))
    assert found.keys() <= expected.keys() and len(found) > 5
    for caption, chance in expected.items():
        assert abs(found[caption] - count * chance) < 5 * (count * chance) ** 0.5 + 3
    own = [sum(list(gains_of(tables[0], unpadded(row)))[len(start.tokens) :]) for row in tokens[0, :20]]
    np.testing.assert_allclose(log_probs[0, :20], own, atol=1e-4)
