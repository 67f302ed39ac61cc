"""The report that `check-data` prints."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.config.sections import TrainOptions
from osic_jax.data.records import SPLITS, DataFault, Dataset, ImageFile, Record, captions_of
from osic_jax.data.sources import check
from osic_jax.data.sources.benchmarks import split_note
from osic_jax.text.scripts import Splitter, by_character, scoring_tokenizer


@dataclass(frozen=True)
class Report:
    format: str
    files: list[str]
    image_folder: str | None  # The innermost that holds all the images found, or their shards.
    encoding: str | None
    examples: list[dict[str, Any]]
    splits: dict[str, dict[str, Any]]
    split_is_ours: bool
    near_copies: int  # Pictures that are another one resized or compressed again. One of each group doesn't count.
    vocabulary: int  # Words seen `min_count` times or more in train.
    min_count: int
    problems: list[DataFault]
    notes: list[str]
    trainable: bool
    obstacles: list[str]  # Why training would refuse data that can be read, each with its mend.
    error: str | None  # Why the data cannot be used.


def examine(dataset: Dataset, options: DataOptions) -> Report:
    """Decodes every image and tokenizes every caption."""
    findings = check.inspect(dataset, options, SPLITS, thorough=True)
    problems = [
        *dataset.problems,
        *(p for bad in findings.bad.values() for p in bad),
        *findings.copies,
        *findings.leaks,
    ]
    words_of = scoring_tokenizer(captions_of(dataset.splits.get("train", ())))
    counts = {split: _count_words(records, words_of, problems) for split, records in dataset.splits.items()}
    seen, train_lengths = counts.get("train", (Counter(), Counter()))
    vocabulary = {word for word, count in seen.items() if count >= options.min_count}
    splits = {
        split: {
            "images": len(dataset.splits[split]),
            "captions": lengths.total(),
            "words": _spread(lengths),
            "coverage": sum(words[word] for word in vocabulary) / max(words.total(), 1),
        }
        for split, (words, lengths) in counts.items()
    }
    notes = [*dataset.notes, split_note(dataset), *_remarks(findings)]
    if near_copies := sum(len(group) - 1 for group in findings.near_copies):
        first, second = sorted(record.image.name for record in findings.near_copies[0])[:2]
        notes.append(
            f"Near copies, resized or compressed again: {near_copies:,}, such as {first} and {second}. "
            "They are not merged, and a drawn split keeps them together."
        )
    if words_of is by_character:
        notes.append("These captions have no spaces between words, so each character counts as a word.")
    if cut := sum(count for length, count in train_lengths.items() if length > options.max_words):
        notes.append(check.cut_note(cut, train_lengths.total(), options))
    needed = ("train", "val")
    error = check.absent_split(dataset, needed) or check.refusal(findings, options, needed)
    if findings.bad.get("test") and not error:
        notes.append("Training can go ahead without the test images, but evaluation on test will refuse them.")
    obstacles = [] if error else _obstacles(dataset.splits["train"], findings.sound["train"], seen, words_of, options)
    return Report(
        dataset.format,
        dataset.files,
        _image_folder([record for records in findings.sound.values() for record in records]),
        ", ".join(dataset.encodings) or None,
        [{"image": record.image.name, "captions": list(record.captions)} for record in dataset.first],
        splits,
        dataset.split_is_ours,
        near_copies,
        len(vocabulary),
        options.min_count,
        problems,
        [note for note in notes if note],
        not (error or obstacles),
        obstacles,
        error,
    )


def _remarks(findings: check.Findings) -> list[str]:
    names: dict[str, list[str]] = {}
    for records in findings.sound.values():
        for record in records:
            if record.check and record.check.remark:
                names.setdefault(record.check.remark, []).append(record.image.name)
    return [f"{len(each):,} of the pictures, such as {min(each)}, {remark}." for remark, each in names.items()]


def _obstacles(
    train: Sequence[Record], sound: Sequence[Record], seen: Counter[str], words_of: Splitter, options: DataOptions
) -> list[str]:
    found = [check.too_much_text(train, options)]
    kept = {record.id for record in sound}
    seen = seen - _count_words([record for record in train if record.id not in kept], words_of, [])[0]
    if max(seen.values(), default=0) < options.min_count:
        found.append(
            f"No word occurs {options.min_count} times in train, so the vocabulary is empty. "
            "Set --config.data.min_count=1."
        )
    if len(sound) < TrainOptions.batch_size:
        found.append(
            f"Train has {len(sound)} usable images, fewer than a batch of {TrainOptions.batch_size}. "
            f"Set --config.train.batch_size={len(sound)}."
        )
    return [obstacle for obstacle in found if obstacle]


def _image_folder(records: Sequence[Record]) -> str | None:
    files = (r.image.name if isinstance(r.image, ImageFile) else getattr(r.image, "shard", None) for r in records)
    folders = {os.path.dirname(file) for file in files if isinstance(file, str)}
    return os.path.commonpath(list(map(os.path.abspath, folders))) if folders else None


def _count_words(
    records: Sequence[Record], words_of: Splitter, problems: list[DataFault]
) -> tuple[Counter[str], Counter[int]]:
    """Returns how often each word occurs, and each length of caption."""
    words: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    for record in records:
        for caption in record.captions:
            tokens = words_of(caption)
            words.update(tokens)
            lengths[len(tokens)] += 1
            if not tokens:
                problems.append(DataFault(record.where, f"the caption {caption!r} of {record.id} has no words"))
    return words, lengths


def _spread(lengths: Counter[int]) -> dict[str, float]:
    ordered = sorted(lengths.elements())
    return {
        "min": ordered[0],
        "mean": sum(ordered) / len(ordered),
        "p99": ordered[len(ordered) * 99 // 100],
        "max": ordered[-1],
    }
