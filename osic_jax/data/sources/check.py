"""The check that training and evaluation start with: which images can be used, and when too few can."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.console import warn
from osic_jax.data.fingerprint import describe_split
from osic_jax.data.records import SPLITS, DataFault, Dataset, Record, captions_of
from osic_jax.data.sources.benchmarks import split_note
from osic_jax.data.sources.copies import MOST_WORDS_AN_IMAGE, copies_note, merge_copies
from osic_jax.data.sources.folders import JPEG_START
from osic_jax.data.sources.image_checks import checked_split
from osic_jax.data.sources.listing import MOST_CAPTIONS
from osic_jax.errors import OsicError
from osic_jax.text.scripts import Splitter, scoring_tokenizer

_ALWAYS_TOLERATED = 2
_MANY_CUT = 0.05
_SHOWN = 5


@dataclass
class Findings:
    sound: dict[str, list[Record]] = field(default_factory=dict)
    bad: dict[str, list[DataFault]] = field(default_factory=dict)
    copies: list[DataFault] = field(default_factory=list)
    twins: list[tuple[Record, Record]] = field(default_factory=list)  # Each of those, and its picture in val or test.
    unreadable: list[Record] = field(default_factory=list)  # Of train.


def usable(
    dataset: Dataset, options: DataOptions, splits: Sequence[str], began: Mapping[str, Any] | None = None
) -> Dataset:
    """The data set without the training images that cannot be used. Raises if `splits` cannot be used.

    On a resume, `began` is what `describe_data` gave at first. Train then stays as it was, so that every batch
    does: an image that has been damaged since keeps its place, and the loader puts another in it.
    """
    trains = "train" in splits
    if error := absent_split(dataset, splits) or (trains and too_much_text(dataset.splits["train"], options)):
        raise OsicError(error)
    resumed = began["train"] if began else None
    # Training must not see a test image either, so all splits are compared with train.
    compared = SPLITS if trains else splits
    is_older_run = resumed is not None and "merged" not in resumed
    dataset = identified(dataset, options, compared, merge=not is_older_run)
    findings = inspect(dataset, options, compared, thorough=False)
    if is_older_run and not findings.sound["train"]:  # Those trained on data that was nothing but copies.
        findings.sound["train"] = [record for record, _ in findings.twins]
    if error := refusal(findings, options, splits):
        raise OsicError(error)
    skipped = findings.bad["train"] if trains else []
    fate = "of which this run may keep some, as it began" if is_older_run else "and are left out"
    for title, problems in (
        ("problems in the captions", dataset.problems),
        ("training images skipped", skipped),
        (f"training images that are also held out, {fate}", findings.copies),
    ):
        if problems:
            warn(f"{title} ({len(problems):,}):\n{_listed(problems, options)}")
    for note in filter(None, [*dataset.notes, split_note(dataset)]):
        warn(note)
    dataset = dataclasses.replace(dataset, problems=[*dataset.problems, *skipped, *findings.copies])
    return _for_training(dataset, findings, options, resumed) if trains else dataset


def identified(
    dataset: Dataset, options: DataOptions, splits: Sequence[str], *, merge: bool = True, thorough: bool = False
) -> Dataset:
    """With the images of `splits` decoded. If `merge` is set, the copies in train become one picture."""
    decoded = {
        split: checked_split(records, options, split, thorough)
        for split, records in dataset.splits.items()
        if split in splits
    }
    merged = None
    if merge and "train" in decoded:
        decoded["train"] = merge_copies(decoded["train"])
        merged = len(dataset.splits["train"]) - len(decoded["train"])
    notes = dataset.notes + copies_note(record for records in decoded.values() for record in records)
    return dataclasses.replace(dataset, splits=dataset.splits | decoded, notes=notes, merged=merged)


def _for_training(dataset: Dataset, findings: Findings, options: DataOptions, began: dict[str, Any] | None) -> Dataset:
    every = dataset.splits["train"]
    damaged = {record.id for record in findings.unreadable}
    as_it_began = next(_as_it_began(every, findings, began), None) if began else None
    train = as_it_began or findings.sound["train"]
    captions = captions_of(train)
    split = scoring_tokenizer(captions)
    cut = sum(_is_cut(text, split, options.max_words) for text in captions)
    if cut > _MANY_CUT * len(captions):
        warn(cut_note(cut, len(captions), options))
    kept = {record.id for record in train}
    return dataclasses.replace(
        dataset,
        splits=dataset.splits | {"train": train},
        skipped=[record.id for record in every if record.id not in kept],
        may_skip=max(0, _allowance(len(every), options) - len(damaged - kept)),
        began_as=began if as_it_began else None,
    )


def _as_it_began(every: list[Record], findings: Findings, began: dict[str, Any]) -> Iterator[list[Record]]:
    """The selections of train that have the stored fingerprint."""
    unfit = {record.id for record in every} - {record.id for record in findings.sound["train"]}
    damaged = {record.id for record in findings.unreadable}
    # Format 1 stored no list of what it skipped, and took any JPEG with both its ends for sound.
    overlooked = {record.id for record in findings.unreadable if _has_both_ends(record)}
    if "merged" not in began:  # It also knew a copy by its bytes alone.
        unfit -= {record.id for record, twin in findings.twins if record.image.read() != twin.image.read()}
    for skipped in (set(began.get("skipped", ())), unfit, unfit - overlooked, unfit - damaged):
        train = [record for record in every if record.id not in skipped]
        now = describe_split(train)
        if damaged - skipped:  # Damage may have changed a size.
            del now["image_sizes_digest"]
        if all(began.get(key) == value for key, value in now.items()):
            yield train


def _has_both_ends(record: Record) -> bool:
    with contextlib.suppress(Exception):
        return (data := record.image.read()).startswith(JPEG_START) and data.endswith(b"\xff\xd9")
    return False


def _is_cut(text: str, split: Splitter, max_words: int) -> bool:
    may_be = len(text) > 6 * max_words or text.count(" ") + text.count(",") > 0.6 * max_words or not text.isascii()
    return may_be and len(split(text)) > max_words  # Tokenizing them all would take seconds.


def cut_note(cut: int, total: int, options: DataOptions) -> str:
    return (
        f"{cut:,} of the {total:,} training captions ({cut / total:.0%}) are longer than {options.max_words} words, "
        "and are cut there. Raise --config.data.max_words to learn them whole."
    )


def too_much_text(train: Sequence[Record], options: DataOptions) -> str | None:
    split = scoring_tokenizer(captions_of(train))
    for record in train:
        what = f"{record.where}: {record.id} has {len(record.captions):,} captions"
        if len(record.captions) > MOST_CAPTIONS:
            return (
                f"{what}, over the limit of {MOST_CAPTIONS} for a training image. Keep fewer, or if these are of "
                "several images, name the right column with --config.data.image_column."
            )
        if len(record.captions) * options.max_words > MOST_WORDS_AN_IMAGE:
            words = sum(min(len(split(text)) + 1, options.max_words) for text in record.captions)
            if words > MOST_WORDS_AN_IMAGE:
                return (
                    f"{what} of {words:,} words in all, over the limit of {MOST_WORDS_AN_IMAGE:,} for a training "
                    "image. Keep fewer, or lower --config.data.max_words."
                )
    return None


def _allowance(images: int, options: DataOptions) -> int:
    return max(int(options.max_bad_share * images + 1e-9), _ALWAYS_TOLERATED if options.max_bad_share else 0)


def inspect(dataset: Dataset, options: DataOptions, splits: Sequence[str], thorough: bool) -> Findings:
    findings = Findings()
    held_out: dict[str, tuple[str, Record]] = {}
    # Train comes last, to be compared with the others.
    for split in (split for split in reversed(SPLITS) if split in splits and split in dataset.splits):
        records = checked_split(dataset.splits[split], options, split, thorough)
        sound = findings.sound[split] = []
        bad = findings.bad[split] = []
        for record in records:
            where = record.where or record.image.name
            if record.check and record.check.fault:
                bad.append(DataFault(where, f"cannot read {record.image.name}: {record.check.fault}"))
                if split == "train":
                    findings.unreadable.append(record)
            elif split == "train" and record.digest in held_out:
                other, twin = held_out[record.digest]
                what = f"{record.image.name} is in train, and is the same picture as {twin.image.name} in {other}"
                findings.copies.append(DataFault(where, what))
                findings.twins.append((record, twin))
            else:
                sound.append(record)
                if split != "train":
                    held_out[record.digest] = split, record
    return findings


def absent_split(dataset: Dataset, splits: Sequence[str]) -> str | None:
    for split in splits:
        if split not in dataset.splits:
            sizes = ", ".join(f"{name} ({len(records):,})" for name, records in dataset.splits.items())
            few = sum(map(len, dataset.splits.values())) < 2
            mend = "It needs at least two images." if few else "Use one of those, or add a `split` column."
            return f"The data has no {split} images, only {sizes}. {mend}"
    return None


def refusal(findings: Findings, options: DataOptions, splits: Sequence[str]) -> str | None:
    for split in splits:
        bad, sound = findings.bad[split], findings.sound[split]
        if split == "train" and findings.copies and not sound:
            return (
                f"All {len(findings.copies):,} training pictures are also in val or test, which leaves none to train "
                f"on:\n{_listed(findings.copies, options)}\nGive the splits different pictures."
            )
        if not bad:
            continue
        total = len(bad) + len(sound) + (len(findings.copies) if split == "train" and sound else 0)
        share = options.max_bad_share
        if not sound and all(problem.what.endswith("no such file") for problem in bad):
            mend = "If the images are in another folder, pass it with --config.data.images=FOLDER."
        elif not sound and all("is a URL" in problem.what for problem in bad):
            mend = (
                "Download them, with img2dataset for one, and pass its output as --config.data.path. "
                "If you have them under the URLs' last names, pass their folder with --config.data.images=FOLDER."
            )
        elif split != "train":
            mend = "Skipping them would change the score. Replace the files, or remove their captions."
        elif not sound or len(bad) > _allowance(total, options):
            mend = f"Replace the files, or allow more than --config.data.max_bad_share={share} to be skipped."
        else:
            continue
        return f"{len(bad):,} of the {total:,} {split} images cannot be read:\n{_listed(bad, options)}\n{mend}"
    return None


def _listed(problems: Sequence[DataFault], options: DataOptions) -> str:
    lines = [f"  {problem.where}: {problem.what}" for problem in problems[:_SHOWN]]
    if len(problems) > _SHOWN:
        lines.append(f"  and {len(problems) - _SHOWN:,} more, which `osic check-data {options.path}` lists")
    return "\n".join(lines)
