"""What a score hides: captions that stop mid-phrase, shrink, or copy the training set."""

from collections.abc import Iterable, Sequence

# Words that often end a whole sentence ("a hat on", "drives by", "next to her") are left out.
BAD_LAST_WORDS = frozenset(
    {"a", "an", "the", "his", "its", "their", "and", "or", "but", "while", "as", "is", "are", "has"}
    | {"of", "with", "at", "to", "for", "from", "in", "into", "onto", "near", "under", "through"}
    | {"against", "atop", "beside", "between", "during", "toward", "towards"}
)
_DANGLING_BEFORE_ON = frozenset(
    {"is", "are", "sits", "sitting", "stands", "standing", "laying", "lying", "riding", "walking", "parked"}
)


def has_bad_ending(words: Sequence[str]) -> bool:
    """Returns whether a caption stops mid-phrase, as in "a man with a" or "a cat sitting on"."""
    if len(words) > 1 and words[-1] == "on":
        return words[-2] in _DANGLING_BEFORE_ON
    return len(words) > 0 and words[-1] in BAD_LAST_WORDS


def caption_statistics(
    captions: Sequence[Sequence[str]], training_captions: Iterable[Sequence[str]] | None
) -> dict[str, float | None]:
    """Returns the statistics, with `bad_endings` and `novel_captions` in percent. A mean of nothing is None."""

    def mean(values: Iterable[float]) -> float | None:
        return sum(values) / len(captions) if captions else None

    novel = None
    if training_captions is not None:
        unseen = set(map(tuple, captions))
        unseen.difference_update(map(tuple, training_captions))
        novel = mean(100 * (tuple(words) in unseen) for words in captions)
    return {
        "bad_endings": mean(100 * has_bad_ending(words) for words in captions),
        "mean_length": mean(map(len, captions)),
        "distinct_words": len({word for words in captions for word in words}),
        "novel_captions": novel,
    }
