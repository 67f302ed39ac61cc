import json
import random
import unicodedata

import numpy as np
import pytest
import tokenizers

from osic_jax import OsicError
from osic_jax.config import DataOptions
from osic_jax.config.sections import SCSTOptions
from osic_jax.data.records import ImageFile, Record
from osic_jax.data.text import tokenize
from osic_jax.devices import DeviceMesh
from osic_jax.metrics.units import split_into_units
from osic_jax.text.captions import as_caption, tokenizer_from_json
from osic_jax.text.scripts import by_character, is_unspaced, scoring_tokenizer
from osic_jax.text.sentences import as_sentence, reattach
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import END, UNKNOWN
from osic_jax.text.words import Vocabulary
from osic_jax.training.rewards import Rewards
from osic_jax.workflows.train.text import blank_tokenizer, learn_tokenizer

ENGLISH = ["A dog runs on the grass .", "Two dogs run on the sand .", "A man 's dog sits , and waits ."] * 2
CHINESE = ["一只狗在草地上跑。", "两只狗在沙滩上玩T恤。"] * 2


@pytest.fixture(scope="module")
def subwords():
    return Subwords.of_bytes().grown(ENGLISH, 2, 20)


def test_a_vocabulary_drops_rare_words_and_a_cut_caption_has_no_end():
    vocabulary = Vocabulary().grown(["a dog <end>", "a dog runs <end>", "a"], 2)
    assert vocabulary.words[4:] == ["a", "dog"]
    assert vocabulary.targets("a dog runs <end>", 5) == [4, 5, UNKNOWN, UNKNOWN, END]
    assert vocabulary.targets("a dog a", 2) == [4, 5]
    assert vocabulary.grown(["ein hund", "ein dog", "dog"], 2).words[4:] == ["a", "dog", "ein"]


@pytest.mark.parametrize("text", ["a (big) dog [left] {x}", "5 € or 4 £ or 6 $", "a smile :) here", "a ((b)) c"])
def test_words_come_out_as_written_and_score_as_the_reference_does(text):
    vocabulary = Vocabulary().grown([text], 1)
    tokens = vocabulary.encode(text)
    assert vocabulary.decode(tokens) == text
    assert tokenize(vocabulary.decode(tokens)) == tokenize(text)


@pytest.mark.parametrize(
    ("caption", "written"),
    [
        ("İstanbul'da IŞIK", "istanbul'da \u0131ş\u0131k"),
        (unicodedata.normalize("NFD", "İki köpek"), "iki köpek"),
        ("Aujourd'hui, l'homme qu'il a vu s'assoit.", "aujourd'hui l'homme qu'il a vu s'assoit"),
        ("C\u2019est-à-dire qu\u2019Irène l\u2019a.", "c\u2019est-à-dire qu\u2019irène l\u2019a"),
        ("Una gonna sull'erba", "una gonna sull'erba"),
        ("Eén van de auto's", "eén van de auto's"),
        ("Una col·lecció", "una col·lecció"),
    ],
)
def test_words_are_written_as_their_language_writes_them(caption, written):
    vocabulary = tokenizer_from_json(json.loads(json.dumps(Vocabulary().grown([caption], 1).to_json())))
    assert vocabulary.decode(vocabulary.encode(caption)) == written
    assert vocabulary.encode(written) == vocabulary.encode(caption)


def test_english_words_are_the_scorers_even_beside_a_foreign_name():
    odd = ["A man's dog doesn't like rock'n'roll.", "A café in İstanbul'da, I think."]
    vocabulary = Vocabulary().grown(ENGLISH * 20 + odd, 1)
    assert "orthography" not in vocabulary.to_json()
    assert [vocabulary.decode(vocabulary.encode(text)).split() for text in odd] == list(map(tokenize, odd))


def test_a_stored_vocabulary_splits_as_it_did():
    vocabulary = tokenizer_from_json({"words": [*Vocabulary().words, "aujourd", "hui", "işik"]})
    assert vocabulary.encode("Aujourd'hui IŞIK") == [4, 5, 6]


@pytest.mark.parametrize("blank", [Vocabulary(), Subwords.of_bytes()])
def test_a_turkish_sentence_gets_its_own_capital(blank):
    tokenizer = tokenizer_from_json(blank.grown(["İki köpek"], 1, 20).to_json())
    assert as_caption(tokenizer.encode("iki köpek"), tokenizer, 20, sentences=True) == "İki köpek."


def test_turkish_references_match_what_a_model_writes(without_java):
    references, captions = split_into_units(["İki IŞIK"], [["iki \u0131ş\u0131k"]])[1]
    assert references == captions == [" ".join(scoring_tokenizer(["İki IŞIK"])("İki IŞIK"))]


def test_whole_words_earn_the_reward_of_their_text():
    references = [["Aujourd'hui c'est un chien qu'il voit"], ["İki köpek koşuyor bugün"], ["Un chat dort ici"]]
    vocabulary = Vocabulary().grown([texts[0] for texts in references], 1)
    records = [Record(0, ImageFile(""), tuple(texts)) for texts in references]
    reward = Rewards(SCSTOptions(), records, vocabulary, DeviceMesh()).outside_step
    for image, (text,) in enumerate(references):  # A copy of the only reference has CIDEr-D's highest value.
        assert reward(np.array([image]), np.array([[vocabulary.targets(text, 20)]])).total[0, 0] == pytest.approx(10)


def test_a_special_tokens_text_is_spelt_out_by_a_unigram_tokenizer():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -3.0) for character in "a</s>unk ")]
    theirs = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    theirs.decoder = tokenizers.decoders.Fuse()
    theirs.add_special_tokens(["<unk>", "</s>"])
    tokenizer = Subwords(theirs, learnt=False)
    tokens = tokenizer.encode("a </s> <unk>")
    assert tokenizer.decode(tokens) == "a </s> <unk>" and not set(tokens) & set(tokenizer.special.banned)


def test_a_vocabulary_of_the_first_release_still_reads_a_euro_sign_as_its_dollar():
    assert Vocabulary([*Vocabulary().words, "5", "$"]).encode("5 €") == [4, 5]


def test_any_text_survives_sub_words(subwords):
    rng, stored = random.Random(0), Subwords.from_json(json.loads(json.dumps(subwords.to_json())))
    parts = [
        *"aZ9ß€ \t\n!?'\"(é狗ก่हि😀\ufffd\0\U000f0001",
        "e\u0301",
        "<end>",
        " dog",
        "3.5",
        "...",
        "Oui !",
        " 's avonds",
    ]
    for _ in range(300):
        text = "".join(rng.choices(parts, k=rng.randrange(12)))
        tokens = subwords.encode(text)
        assert stored.decode(tokens) == text and stored.encode(text) == tokens and min(tokens, default=4) > UNKNOWN


@pytest.mark.parametrize(
    ("flickr", "written"),
    [
        ("A dog runs .", "A dog runs."),
        (
            "A man 's dog ( brown ) does n't sit , but says \" hi \" .",
            "A man's dog (brown) doesn't sit, but says \"hi\".",
        ),
        ("Quel chien !", "Quel chien !"),
        ("A .22 rifle ... here", "A .22 rifle ... here"),
    ],
)
def test_detached_punctuation_is_put_back(flickr, written):
    assert reattach(flickr) == written and tokenize(written) == tokenize(flickr)


def test_a_sentence_has_a_capital_and_its_scripts_stop():
    texts = ["a man 's dog", "über uns!", "一只狗", "สุนัข", "a dog ,", ""]
    assert list(map(as_sentence, texts)) == ["A man's dog.", "Über uns!", "一只狗。", "สุนัข", "A dog.", ""]


def test_growing_keeps_every_id_and_shortens_the_new_language(subwords):
    german = ["Ein Hund läuft über die Wiese."] * 2
    grown = subwords.grown(german, 2, 20)
    assert grown.extends(subwords) and not subwords.extends(grown)
    assert [grown.encode(text) for text in ENGLISH] == [subwords.encode(text) for text in ENGLISH]
    assert len(grown.encode(german[0])) == 7 < len(subwords.encode(german[0]))


def test_max_words_counts_words_and_not_sub_words():
    text = "Unusual lengthy wording everywhere."
    tokenizer = Subwords.of_bytes().grown([text], 9, 4)
    assert tokenizer.targets(text, 4) == [*tokenizer.encode(text), END][:32] and tokenizer.room(4) == 32
    assert tokenizer.targets("a b c d e", 4) == tokenizer.encode("a b c d")
    assert tokenizer.targets("ab cd ef gh", 4) == [*tokenizer.encode("ab cd ef gh"), END]


def test_each_word_is_spelt_by_its_own_tokens(subwords):
    tokens = subwords.encode("A größer dog, 狗.")
    for word, size in subwords.spell(tokens):
        assert subwords.decode(tokens[:size]) == word
        tokens = tokens[size:]
    assert not tokens


def test_half_a_character_leaves_no_trace(subwords):
    assert subwords.decode(subwords.encode("A 狗")[:-1]) == "A "


@pytest.mark.parametrize(
    ("texts", "unspaced"),
    [
        (CHINESE, True),
        (["犬が芝生を走っている"], True),
        (["สุนัขสีน้ำตาลวิ่งบนหญ้า ใกล้กับต้นไม้"], True),
        (["一只 狗 在 草地 上 跑"], False),
        (["สุนัข สี น้ำตาล วิ่ง บน หญ้า"], False),
        (["개가 잔디 위를 달린다"], False),
        ([*ENGLISH, "A sign says 出口"], False),
    ],
)
def test_which_captions_go_by_character(texts, unspaced):
    assert is_unspaced(texts) == unspaced


@pytest.mark.parametrize(("blank", "stop"), [(Vocabulary(), ""), (Subwords.of_bytes(), "。")])
def test_chinese_is_modelled_by_character(blank, stop):
    tokenizer = blank.grown(CHINESE, 2, 20)
    tokens = tokenizer.encode(CHINESE[0])
    assert [tokenizer.decode([token]) for token in tokens] == [*"一只狗在草地上跑", *stop]
    assert tokenizer.decode(tokens) == "一只狗在草地上跑" + stop
    assert tokenizer.decode(tokenizer.targets(CHINESE[0], 3)) == "一只狗"
    assert by_character("两只狗、玩T恤\uff01") == ["两", "只", "狗", "玩", "t", "恤"]


def test_a_users_tokenizer_is_kept_as_it_is_and_its_losses_are_told(tmp_path, capsys):
    theirs = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "a": 1, "dog": 2}, "[UNK]"))
    theirs.normalizer, theirs.pre_tokenizer = tokenizers.normalizers.Lowercase(), tokenizers.pre_tokenizers.Whitespace()
    theirs.add_special_tokens(["[UNK]"])
    theirs.enable_padding(length=9)
    theirs.save(str(tmp_path / "tokenizer.json"))
    tokenizer = learn_tokenizer(DataOptions(), ["A dog", "a dog"], blank_tokenizer(str(tmp_path)), None)
    assert "changes 50% of captions: 'A dog' to 'a dog'" in capsys.readouterr().err
    assert len(tokenizer) == 7 and tokenizer.encode("a cat") == [5, 4] and 4 in tokenizer.special.banned


@pytest.mark.parametrize(("name", "message"), [("subword", "must be words, subwords"), ("bad.json", "not a tokenizer")])
def test_a_wrong_tokenizer_is_named(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.json").write_text('{"words": []}')
    with pytest.raises(OsicError, match=message):
        blank_tokenizer(name)
