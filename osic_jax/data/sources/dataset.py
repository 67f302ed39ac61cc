"""Opens a captioning data set: reads its captions, finds its images and settles its splits."""

import codecs
import contextlib
import gc
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.config.components import is_code
from osic_jax.console import progress
from osic_jax.data.records import SPLITS, DataFault, Dataset, ImageFile, Record
from osic_jax.data.sources import explain
from osic_jax.data.sources.copies import is_only_a_row, merge_copies
from osic_jax.data.sources.discover import Source, discover, existing_path
from osic_jax.data.sources.identify import identify
from osic_jax.data.sources.image_checks import cache_key, checked_split, with_checks
from osic_jax.data.sources.listing import Entry, Listing
from osic_jax.data.sources.locate import expected_path, locate
from osic_jax.data.sources.readers import READERS, own
from osic_jax.data.sources.splits import History, drop_overlap, settle, split_by_folders, split_by_lists
from osic_jax.errors import OsicError
from osic_jax.files import expand_home

FORMATS = ("auto", *READERS)
_FIRST = 10
# UTF-8 read as Windows-1252, and bytes that the encoding had no letter for.
_GARBLED = re.compile(f"[ÂÃ][{bytes(range(0x80, 0xC0)).decode('cp1252', 'ignore')}]|â€|[\x80-\x84\x86-\x9f\ufffd]")
_SECOND_DOWNLOAD = re.compile(r"\.jpe?g\.\d+$")  # wget's name for one. Flickr8k has captions for such a file.


@dataclass
class _Contents:
    format: str
    files: list[Path]
    images: Path | None
    entries: list[Entry] = field(default_factory=list)
    problems: list[DataFault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    encodings: list[str] = field(default_factory=list)
    uncaptioned: list[Record] = field(default_factory=list)

    def has_images(self) -> bool:
        return any(entry.image for entry in self.entries)

    def record(self, entry: Entry) -> Record:
        assert entry.id is not None
        image = entry.image or ImageFile(expected_path(entry, self.images))
        return Record(entry.id, image, tuple(entry.captions), entry.where, entry.group, entry.row_id)


def open_dataset(
    options: DataOptions, history: History | None = None, *, download: bool = False, thorough: bool = False
) -> Dataset:
    """Reads a data set. To draw a split it decodes the images, so that copies of a picture can't land in two splits.

    `thorough` decodes even those that the cache remembers.
    """
    history = history or History()
    with _collector_paused():
        contents = _read(options, download)
        records: dict[str, list[Record]] = {}
        entries = drop_overlap(contents.entries, contents.problems)
        for entry in entries:
            records.setdefault(entry.split or "train", []).append(contents.record(entry))
    dataset = Dataset(
        contents.format,
        records,
        contents.problems,
        files=[str(file) for file in contents.files],
        notes=list(dict.fromkeys(contents.notes)),
        encodings=list(dict.fromkeys(contents.encodings)),
        first=[contents.record(entry) for entry in entries[:_FIRST]],
        named_splits=tuple(split for split in records if split != "train" or "val" in records),
        merges_copies=history.merges_copies,
        uncaptioned=contents.uncaptioned,
    )
    for split in ("val", "test"):
        if history.merges_copies and any(map(is_only_a_row, records.get(split, ()))):
            records[split] = merge_copies(checked_split(records[split], options, split, thorough), is_only_a_row)
    # Data with splits of its own keeps them, whatever a run has stored.
    if "val" not in records and "train" in records:
        pool = with_checks(records["train"], "Checking images", cache_key(options, "all"), thorough)
        records["train"] = merge_copies(pool) if history.merges_copies else pool
        test_share = 0 if any(entry.split for entry in entries) else options.test_fraction
        settle(dataset, options, history, {"val": options.val_fraction, "test": test_share})
        dataset.split_is_ours = "val" in records
    dataset.splits = {split: records[split] for split in SPLITS if split in records}
    return dataset


def with_extra_train(dataset: Dataset, options: DataOptions, *, download: bool = False) -> Dataset:
    """Adds the training splits of `data.extra_train`. A data set without splits of its own is all added."""
    for number, path in enumerate(options.extra_paths, 1):
        try:
            with _collector_paused():
                contents = _read(DataOptions(path, prompt_column="" if options.reads_prompts else "none"), download)
        except OsicError as error:
            raise OsicError(
                f"Can't read {path}, of data.extra_train, where the layout is detected and no key applies:\n{error}"
            ) from error
        entries = drop_overlap(contents.entries, contents.problems)
        records = [contents.record(entry) for entry in entries if entry.split in ("", "train")]
        if not records:
            raise OsicError(f"{path}, of data.extra_train, has no train split.")
        # By its place in the list and not by its path, so that a run resumes after the folder has moved.
        records = [replace(record, id=f"extra_train[{number}]/{record.id}", is_extra=True) for record in records]
        note = f"data.extra_train adds {len(records):,} training images from {path}, read as {contents.format}."
        dataset = replace(
            dataset,
            splits={"train": [], **dataset.splits} | {"train": dataset.splits.get("train", []) + records},
            problems=dataset.problems + contents.problems,
            notes=[*dataset.notes, *contents.notes, note],
        )
    return dataset


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would spend much of the time on millions of small objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _check(options: DataOptions) -> None:
    if not is_code(options.format):
        if options.format not in FORMATS:
            known = f"{', '.join(FORMATS)}, or a reader's module:object"
            raise OsicError(f"--config.data.format={options.format} is not one of {known}.")
        if options.options:
            raise OsicError(f"data.options.{options.options[0][0]} is for a reader of your own (--config.data.format).")
    try:
        b"a".decode(codecs.lookup(options.encoding or "utf-8").name, "replace")
    except (LookupError, ValueError):
        raise OsicError(
            f"--config.data.encoding={options.encoding} is not a known encoding. Try utf-8, cp1252 or gbk."
        ) from None
    val, test = options.val_fraction, options.test_fraction
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise OsicError(
            f"--config.data.val_fraction={val} and --config.data.test_fraction={test} must be at least 0, "
            "and add up to less than 1."
        )


def _read(options: DataOptions, download: bool) -> _Contents:
    _check(options)
    images = existing_path(options.images, "images") if options.images else None
    if images and not images.is_dir():
        raise OsicError(f"--config.data.images={images} is not a folder.")
    readings = ([_read_source(source, images, options) for source in rivals] for rivals in discover(options, download))
    likeliest = next(readings)
    # Karpathy's archive holds three data sets, and the images say which is meant.
    chosen = [rival for rival in likeliest if rival.has_images()]
    with contextlib.suppress(OsicError):  # A less likely reading that fails is simply not the one.
        while not chosen and (others := next(readings, None)):
            chosen = [rival for rival in others if rival.has_images()]
    chosen = chosen or likeliest
    if len(chosen) > 1:
        root = expand_home(options.path)
        names = ", ".join(os.path.relpath(rival.files[0], root) for rival in chosen[:8])
        raise explain.rivals_found(f"Any of these could hold the captions: {names}.", root, options)
    contents = chosen[0]
    if not contents.entries:
        first = "".join(f"\n{problem.where}: {problem.what}" for problem in contents.problems[:3])
        read_by = f", as {options.format} reads it" if is_code(options.format) else ""
        raise OsicError(f"{contents.files[0]} holds no image with a caption{read_by}.{first}")
    if not contents.has_images() and not is_code(options.format):
        explain.require_file_names(contents.entries, options)
    sample = [caption for entry in contents.entries[:200] for caption in entry.captions]
    if not any(map(str.isalpha, "".join(sample))):
        raise OsicError(
            f"{contents.entries[0].where}: {sample[0][:60]!r} and those after it have no words. Are these "
            "labels or boxes, not captions? In a table, choose with --config.data.caption_column=NAME."
        )
    _doubt_the_encoding(contents, options)
    return contents


def _doubt_the_encoding(contents: _Contents, options: DataOptions) -> None:
    """Shows a caption, since only the user can tell whether a code page was guessed well."""
    mend = "Save the captions as UTF-8, or name their encoding with --config.data.encoding=NAME."
    accented = [(entry, text) for entry in contents.entries for text in entry.captions if not text.isascii()]
    if garbled := [(entry, text) for entry, text in accented if _GARBLED.search(text)]:
        entry, text = garbled[0]
        what = f"captions that look garbled, such as {text[:80]!r}: {len(garbled):,}. {mend.rstrip('.')}"
        contents.problems.append(DataFault(entry.where, what))
    guessed = [name for name in contents.encodings if not name.startswith("utf") and not options.encoding]
    if guessed and accented:
        contents.notes.append(f"The text was read as {guessed[0]}: {accented[0][1][:80]!r}. Is that wrong? {mend}")


def _read_source(source: Source, images: Path | None, options: DataOptions) -> _Contents:
    contents = _Contents(source.format, list(source.files), images)
    entries = contents.entries
    problems = contents.problems
    named = {split for _, split in source.files.values()}
    with progress("Reading captions", len(source.files), hidden=len(source.files) < 4) as advance:
        for file, (format, split) in source.files.items():
            listing = Listing((own.read if is_code(format) else READERS[format].read)(file, options), file)
            problems += listing.problems
            contents.notes += listing.notes
            contents.encodings += listing.encodings
            for entry in listing.entries:
                # A lone `captions_val2017.json` is all the data there is, not a split of it.
                entry.split = entry.split or (split if len(named) > 1 or split == "train" else "")
                if entry.captions:
                    entries.append(entry)
                else:
                    problems.append(DataFault(entry.where, f"{entry.name or 'it'} has no caption, so it is left out"))
                    own_id = entry.name if entry.id is None else entry.id
                    contents.uncaptioned.append(Record(own_id, ImageFile(entry.name), (), row_id=entry.row_id))
            advance()
    if others := [os.path.relpath(file, source.root) for file in source.passed_over]:
        contents.notes.append(f"Not read: {', '.join(others[:5])}{', ...' if len(others) > 5 else ''}.")
    lists = []
    if not any(entry.split for entry in entries):
        folders = [source.root, *(file.parent for file in source.files if file != source.root)]
        lists = split_by_lists(entries, folders, options, problems)
        if not lists:
            split_by_folders(entries)
    problems += locate(entries, source.root, images, contents.notes)
    kept = []
    listed_only = bool(lists) and contents.has_images()
    for entry in entries:
        if entry.image is None and (_SECOND_DOWNLOAD.search(entry.name) or (listed_only and not entry.split)):
            problems.append(DataFault(entry.where, f"{entry.name} has captions but no image, so it is left out"))
        else:
            kept.append(entry)
    contents.files += lists
    contents.entries = identify(kept, source.root)
    return contents
