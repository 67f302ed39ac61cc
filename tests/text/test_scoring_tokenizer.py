import random
import shutil
import unicodedata

import pytest

from osic_jax.data.text import tokenize
from osic_jax.metrics.official import ptb_tokenize

CASES = {
    "A man's hand holds the kids' toys.": "a man 's hand holds the kids toys",
    "He can't, WON'T and cannot; they've gotta go!": "he ca n't wo n't and can not they 've got ta go",
    "It\u2019s a “hot” dog — isn\u2019t it…": "it 's a hot dog is n't it",
    "A sign reads 'STOP' and \"Don't Walk\" .": "a sign reads stop and do n't walk",
    "A woman (in red) and [sic]": "a woman -lrb- in red -rrb- and -lsb- sic -rsb-",
    "Mr. Lee of St. Louis, U.S.A. at 3 p.m. on a T.V.": "mr. lee of st. louis u.s.a. at 3 p.m. on a t.v.",
    "The No. 7 bus says no. It sat. So did J. Doe": "the no. 7 bus says no it sat so did j. doe",
    "A vitamin C. The letter B.": "a vitamin c the letter b",
    'A 12" pie: $10.50, 20% off, 1,000 at 10:30': "a 12 pie $ 10.50 20 % off 1,000 at 10:30",
    "A black-and-white '57 Chevy -- well- kept...really": "a black-and-white '57 chevy well kept really",
    "A 3.5-inch red/blue 2-year-old's 1/2 toy": "a 3.5-inch red/blue 2-year-old 's 1/2 toy",
    "Rock'n'roll at 5 o'clock, hors d'oeuvres": "rock 'n' roll at 5 o'clock hors d'oeuvres",
    "Salt&pepper &amp; an AT&T sign, #23": "salt & pepper & an at&t sign # 23",
    "A dog,a cat .and a horse.A bird": "a dog a cat and a horse.a bird",
    "A café's piñata for €5, 2½ cups 😀": "a café 's piñata for $ 5 2 1/2 cups",
    "See www.example.com or me@example.org.": "see www.example.com or me@example.org",
    "A <unk> on\ta\r\ndog\u2028bed": "a <unk> on a dog bed",
    " . , ! ": "",
    "": "",
}


@pytest.mark.parametrize(("caption", "words"), CASES.items())
def test_english(caption, words):
    assert tokenize(caption) == words.split()


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_the_expected_words_are_those_of_stanfords_tokenizer():
    # It reads the end of a caption in the light of the next one.
    assert [" ".join(line.split()) for line in ptb_tokenize(list(CASES))] == list(CASES.values())


@pytest.mark.parametrize(
    "words",
    [
        "собака бежит",
        "कुत्ता पानी में",
        "สุนัขวิ่ง",
        "كَلْبٌ يَجْرِي",
        "می\u200cخواهم",  # noqa: RUF001
        "မြန်မာ ខ្មែរ ಕನ್ನಡ",
        "𠮷野家の犬",
        "con chó chạy trên cỏ",
        "개가 달린다",
    ],
)
def test_every_script_keeps_its_letters_and_marks(words):
    assert tokenize(f'"{words.upper()}", {words}.') == words.split() * 2
    assert tokenize(unicodedata.normalize("NFD", words)) == words.split()


def test_tokens_tokenize_to_themselves():
    pieces = [*"abdlnostyAB15  ..''--,/&()#@<>_:;!?`\"+$*é\u0301\u2019½²İ\u200d\u00ad😀कि"]
    pieces += ["no.", "No. ", "n't", "'s", "st", "http://", "cannot", "&amp;", "57", " The "]
    rng = random.Random(0)
    for caption in [*CASES, *("".join(rng.choices(pieces, k=rng.randint(1, 9))) for _ in range(5000))]:
        words = tokenize(caption)
        assert tokenize(" ".join(words)) == words, caption
        assert " ".join(words).split() == words, caption
