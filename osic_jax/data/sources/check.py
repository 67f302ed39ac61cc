"""The check that training and evaluation start with: which images can be used, and when too few can."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.console import warn
from osic_jax.data.fingerprint import describe_split
from osic_jax.data.identity import near_copies, pictures_of
from osic_jax.data.records import SPLITS, DataFault, Dataset, Record, captions_of
from osic_jax.data.sources.benchmarks import split_note
from osic_jax.data.sources.copies import MOST_WORDS_AN_IMAGE, copies_note, merge_copies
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
    near_copies: list[list[Record]] = field(default_factory=list)  # In groups, which may span splits.
    leaks: list[DataFault] = field(default_factory=list)  # Near copies of held-out pictures that stay in train.


def usable(
    dataset: Dataset,
    options: DataOptions,
    splits: Sequence[str],
    began: Mapping[str, Any] | None = None,
    guesses: Iterable[set[int | str]] = (),
) -> Dataset:
    """Returns the data set without the training images that cannot be used. Raises if `splits` cannot be used.

    On a resume, `began` is what `describe_data` gave at first. Train then stays as it was, so that every batch
    does: an image that has been damaged since keeps its place, and the loader puts another in it. If `began` may
    not list the ids that were skipped, `guesses` has sets of them to try.
    """
    trains = "train" in splits
    if error := absent_split(dataset, splits) or (trains and too_much_text(dataset.splits["train"], options)):
        raise OsicError(error)
    # Training must not see a test image either, so all splits are compared with train.
    compared = SPLITS if trains else splits
    dataset = identified(dataset, options, compared)
    findings = inspect(dataset, options, compared, thorough=False)
    fate = "and are left out"
    if began and (train := _as_it_began(dataset.splits["train"], findings, began["train"], guesses)):
        dataset = dataclasses.replace(dataset, began_as=began["train"])
        if not {record.id for record in train}.isdisjoint(record.id for record, _ in findings.twins):
            fate = "of which this run keeps some, as it began"
            findings.sound["train"] = findings.sound["train"] or train
    else:
        train = findings.sound.get("train", [])
    if error := refusal(findings, options, splits):
        raise OsicError(error)
    skipped = findings.bad["train"] if trains else []
    for title, problems in (
        ("problems in the captions", dataset.problems),
        ("training images skipped", skipped),
        (f"training images that are also held out, {fate}", findings.copies),
        ("training images that look like held-out ones, and stay in train", findings.leaks),
    ):
        if problems:
            warn(f"{title} ({len(problems):,}):\n{_listed(problems, options)}")
    for note in filter(None, [*dataset.notes, split_note(dataset)]):
        warn(note)
    dataset = dataclasses.replace(dataset, problems=[*dataset.problems, *skipped, *findings.copies])
    return _for_training(dataset, train, findings, options) if trains else dataset


def readable(records: Sequence[Record], options: DataOptions, label: str) -> list[Record]:
    """Returns the records with their images decoded. They are to be scored, so it raises unless all can be."""
    records = checked_split(records, options, label)
    findings = Findings({label: [record for record in records if record.digest]}, {label: _faults(records)})
    if error := refusal(findings, options, [label], may_skip=False):
        raise OsicError(error)
    return records


def identified(dataset: Dataset, options: DataOptions, splits: Sequence[str], *, thorough: bool = False) -> Dataset:
    """Returns the data set with the images of `splits` decoded, and the exact copies in train merged."""
    decoded = {
        split: checked_split(records, options, split, thorough)
        for split, records in dataset.splits.items()
        if split in splits
    }
    merged = None
    if dataset.merges_copies and "train" in decoded:
        decoded["train"] = merge_copies(decoded["train"])
        merged = len(dataset.splits["train"]) - len(decoded["train"])
    notes = dataset.notes + copies_note(record for records in decoded.values() for record in records)
    return dataclasses.replace(dataset, splits=dataset.splits | decoded, notes=notes, merged=merged)


def _for_training(dataset: Dataset, train: list[Record], findings: Findings, options: DataOptions) -> Dataset:
    every = dataset.splits["train"]
    damaged = {record.id for record in findings.unreadable}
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
    )


def _as_it_began(
    every: list[Record], findings: Findings, began: Mapping[str, Any], guesses: Iterable[set[int | str]]
) -> list[Record] | None:
    """Returns the selection of train that has the stored fingerprint, if there is one."""
    damaged = {record.id for record in findings.unreadable}
    for skipped in (set(began.get("skipped", ())), *guesses):
        train = [record for record in every if record.id not in skipped]
        now = describe_split(train)
        if damaged - skipped:  # Damage may have changed a size.
            del now["image_sizes_digest"]
        now.setdefault("prompts_digest", None)
        if all(began.get(key) == value for key, value in now.items()):
            return train
    return None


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
    """Finds the images of `splits` that can't be read, and the training images that are also held out."""
    findings = Findings()
    for split in (split for split in reversed(SPLITS) if split in splits and split in dataset.splits):
        records = checked_split(dataset.splits[split], options, split, thorough)
        findings.sound[split] = [record for record in records if record.digest]
        findings.bad[split] = _faults(records)
        if split == "train":
            findings.unreadable = [record for record in records if not record.digest]
    if "train" in findings.sound:
        _compare_with_held_out(findings, dataset)
    return findings


def _faults(records: Sequence[Record]) -> list[DataFault]:
    return [
        DataFault(record.where or record.image.name, f"cannot read {record.image.name}: {record.check.fault}")
        for record in records
        if record.check and record.check.fault
    ]


def _compare_with_held_out(findings: Findings, dataset: Dataset) -> None:
    """Takes the copies of held-out pictures out of train. A near copy stays if the data names both their splits."""
    sound = [record for records in findings.sound.values() for record in records]
    near = near_copies(pictures_of(sound))
    groups: dict[int, list[Record]] = {}
    for record in sound:
        if record.digest in near:
            groups.setdefault(near[record.digest], []).append(record)
    findings.near_copies = list(groups.values())

    held_out = {record.digest: (split, record) for split in ("test", "val") for record in findings.sound.get(split, ())}
    held_out_groups = {near[digest]: where for digest, where in held_out.items() if digest in near}
    train = findings.sound["train"]
    # Near copies may only look alike, so they never leave train empty.
    has_others = any(r.digest not in held_out and near.get(r.digest) not in held_out_groups for r in train)
    findings.sound["train"] = []
    for record in train:
        is_exact = record.digest in held_out
        if found := held_out.get(record.digest) or held_out_groups.get(near.get(record.digest, -1)):
            split, twin = found
            relation = "the same picture as" if is_exact else "a near copy of"
            what = f"{record.image.name} is in train, and is {relation} {twin.image.name} in {split}"
            fault = DataFault(record.where or record.image.name, what)
            if is_exact or (has_others and (record.is_extra or split not in dataset.named_splits)):
                findings.copies.append(fault)
                findings.twins.append((record, twin))
                continue
            findings.leaks.append(fault)
        findings.sound["train"].append(record)


def absent_split(dataset: Dataset, splits: Sequence[str]) -> str | None:
    for split in splits:
        if split not in dataset.splits:
            sizes = ", ".join(f"{name} ({len(records):,})" for name, records in dataset.splits.items())
            few = sum(map(len, dataset.splits.values())) < 2
            mend = "It needs at least two images." if few else "Use one of those, or add a `split` column."
            return f"The data has no {split} images, only {sizes}. {mend}"
    return None


def refusal(findings: Findings, options: DataOptions, splits: Sequence[str], may_skip: bool = True) -> str | None:
    """Returns why these splits can't be used, if they can't. `may_skip` allows a few bad training images."""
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
        elif split != "train" or not may_skip:
            mend = "Skipping them would change the score. Replace the files, or remove their captions."
        elif not sound or len(bad) > _allowance(total, options):
            mend = f"Replace the files, or allow more than --config.data.max_bad_share={share} to be skipped."
        else:
            continue
        images = "images" if split == "all" else f"{split} images"
        return f"{len(bad):,} of the {total:,} {images} cannot be read:\n{_listed(bad, options)}\n{mend}"
    return None


def _listed(problems: Sequence[DataFault], options: DataOptions) -> str:
    lines = [f"  {problem.where}: {problem.what}" for problem in problems[:_SHOWN]]
    if len(problems) > _SHOWN:
        lines.append(f"  and {len(problems) - _SHOWN:,} more, which `osic check-data {options.path}` lists")
    return "\n".join(lines)
