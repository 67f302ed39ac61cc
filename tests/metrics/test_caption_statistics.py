import pytest

from osic_jax.metrics.extra import describe_captions
from osic_jax.metrics.statistics import caption_statistics, has_bad_ending


@pytest.mark.parametrize("caption", ["a man with a", "a dog on the", "a cat sitting on", "a cup of", "a"])
def test_bad_endings(caption):
    assert has_bad_ending(caption.split())


@pytest.mark.parametrize("caption", ["a man with a hat on", "a car drives by", "a dog next to her", "on", ""])
def test_good_endings(caption):
    assert not has_bad_ending(caption.split())


def test_statistics():
    captions = [c.split() for c in ("a dog runs", "a dog runs", "a cat with a", "a cat")]
    training = (tuple(c.split()) for c in ("a dog runs", "a cat sleeps"))
    assert caption_statistics(captions, training) == {
        "bad_endings": 25,
        "mean_length": 3,
        "distinct_words": 5,
        "novel_captions": 50,
    }
    assert caption_statistics(captions, None)["novel_captions"] is None
    assert caption_statistics([], [])["mean_length"] is None


def test_turkish_captions_are_novel_by_turkish_case():
    training = ["İki kedi uyuyor.", "Iş\u0131k yan\u0131yor."]
    found = describe_captions(
        ["iki kedi uyuyor", "\u0131ş\u0131k yan\u0131yor", "İki köpek", "iki köpek"], training, training
    )
    assert (found["novel_captions"], found["distinct_words"]) == (50, 6)
