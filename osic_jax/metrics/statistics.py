"""What scores hide: captions that stop mid-phrase, shrink, or copy the training set."""

from collections.abc import Iterable, Sequence

# Particles that can end a sentence ("a hat on", "walks by", "to sit in") are not here.
BAD_LAST_WORDS = frozenset(
    {"a", "an", "the", "their", "its", "and", "or", "but", "while", "as", "of", "with", "at", "to", "for"}
    | {"from", "into", "onto", "is", "are"}
)


def has_bad_ending(words: Sequence[str]) -> bool:
    return len(words) > 0 and words[-1] in BAD_LAST_WORDS


def caption_statistics(
    captions: Sequence[Sequence[str]], training_captions: Iterable[Sequence[str]] | None
) -> dict[str, float | None]:
    """`bad_endings` and `novel_captions` are in percent. A mean over no captions is None."""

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
