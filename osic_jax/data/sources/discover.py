"""Finds the captions files under the path that the user gave, and their format."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.config.components import is_code
from osic_jax.data.sources import explain
from osic_jax.data.sources.folders import CAPTIONS_DEPTH, has_image_suffix, is_image, walk
from osic_jax.data.sources.listing import Listing
from osic_jax.data.sources.names import IMAGE_ENDING, split_in, split_of_folder, without_split
from osic_jax.data.sources.readers import READERS, lines, sidecar, tfds, workbook
from osic_jax.data.sources.readers.jsonfile import is_json
from osic_jax.data.sources.readers.textfile import PEEK_BYTES, Fit, peek, read_bytes, unsupported_type
from osic_jax.errors import OsicError
from osic_jax.files import expand_home

_JSON_SUFFIXES = (".json", ".jsonl", ".jl", ".jsonlines", ".ndjson")
_TEXT_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".tab", ".psv", ".txt", ".token", ".caption")
# Flickr8k's second token file has every word reduced to its lemma. dataset_info.json only describes other files.
_NOT_CAPTIONS = re.compile(r"\.lemma\.|^dataset_infos?\.json$")
_MOST_FILES_TO_TRY = 300  # In one folder. More than that are labels or logs, one for each image.


@dataclass(frozen=True)
class Source:
    """Captions files that together make one data set."""

    format: str
    root: Path
    files: dict[Path, tuple[str, str]]  # Each one's format, and the split that its path gives it or "".
    passed_over: list[Path] = field(default_factory=list)  # Others that may hold captions.


@dataclass(frozen=True)
class _Candidate:
    path: Path
    format: str
    fit: Fit
    inside: Path  # Its folder, from the root.

    @property
    def split(self) -> str:
        return split_in(self.path.name) or split_of_folder(self.inside.as_posix())

    @property
    def is_shard(self) -> bool:
        return READERS[self.format].sharded

    @property
    def rank(self) -> tuple[int, int]:
        order = list(READERS).index(self.format) if READERS[self.format].benchmark else len(READERS)
        return 0 if self.is_shard else len(self.inside.parts), order

    @property
    def family(self) -> tuple[str, str]:
        """A key that the files of one data set share. COCO's years differ in it, and so do a hub's subsets."""
        if self.is_shard:
            folders = [part for part in self.inside.parts if not split_of_folder(part) and not part.isdecimal()]
            unnumbered = re.sub(r"[0-9a-f]{8,}|\d+|[-_]of[-_]|[-_]", "", without_split(self.path.name))
            return self.format, "/".join([*folders, unnumbered])
        year = "".join(re.findall(r"(?<!\d)20\d\d(?!\d)", self.path.name))
        return self.format, year if self.split else self.path.name


def existing_path(text: str, key: str) -> Path:
    if not text:
        raise OsicError(f"No data set was given. Pass its folder or captions file with --config.data.{key}=PATH.")
    path = expand_home(text)
    try:
        path.stat()
    except (OSError, ValueError) as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be opened ({error})"
        if "://" in text:
            cause = "is a URL; download the data first"
        elif re.search(r"\{\d+\.\.\d+\}|\*", text):
            cause = "is a pattern; pass the folder that holds the shards"
        raise OsicError(f"{text} {cause}. Check the path (--config.data.{key}).") from None
    return path


def discover(options: DataOptions, download: bool) -> Iterator[list[Source]]:
    """Yields each way to read `options.path`, the likeliest first, with a source for each data set found that way."""
    if options.path.startswith(tfds.PREFIX):
        yield [_single_source("tfds", tfds.resolve(options.path, download))]
        return
    if options.path == "demo:shapes":
        from osic_jax.data.sources.shapes import shapes_folder

        path = shapes_folder()
    else:
        path = existing_path(options.path, "path")
    if is_code(options.format):
        yield [_single_source(options.format, path)]
    elif path.is_dir():
        yield from _in_folder(path, options)
    elif path.is_file():
        yield [_single_source(format_of_file(path, options), path)]
    else:
        raise OsicError(f"{path} is not a regular file. Save the captions to one.")


def _single_source(format: str, path: Path) -> Source:
    return Source(format, path if path.is_dir() else path.parent, {path: (format, "")})


def format_of_file(path: Path, options: DataOptions) -> str:
    start = read_bytes(path, count=262)
    if options.format == "workbook" or (options.format == "auto" and path.name.lower().endswith(workbook.SUFFIXES)):
        return "workbook"
    if what := unsupported_type(start):
        raise OsicError(f"{path} is {what}.")
    if is_image(path):
        raise OsicError(f"{path} is an image. Pass the data set's folder or its captions file.")
    if options.format in ("sidecar", "tfds"):
        raise OsicError(f"--config.data.format={options.format} reads a folder, and {path} is a file.")
    head = peek(path, options.encoding)[0]
    if not head.strip():
        raise OsicError(f"{path} is empty. Download or export it again.")
    if options.format != "auto":
        return options.format
    if start.startswith(b"PAR1"):
        return "parquet"
    if start[257:] == b"ustar":
        return "webdataset"
    format, fit = _detect(path, options)
    if fit < Fit.MAYBE and any(path in (names, *texts) for names, texts in lines.find(path, options).items()):
        return "lines"
    return format or ("json" if is_json(head) else "table")  # The likeliest reader explains what it misses.


def _detect(path: Path, options: DataOptions) -> tuple[str, Fit]:
    allowed = {name: reader for name, reader in READERS.items() if options.format in ("auto", name)}
    for name, reader in allowed.items():
        if path.name.lower().endswith(reader.suffixes):
            return name, reader.fit(path, options) if reader.fit else Fit.SURE
    best = "", Fit.NO
    # The first caption alone may be longer than the first look.
    sizes = [PEEK_BYTES, 64 * PEEK_BYTES] if path.stat().st_size > PEEK_BYTES else [PEEK_BYTES]
    for size in sizes:
        head, tail = peek(path, options.encoding, size)
        for name, reader in allowed.items():
            if reader.detect and (name in ("karpathy", "coco", "json") or not is_json(head)):
                if (fit := reader.detect(head, tail, options)) == Fit.SURE:
                    return name, fit
                best = max(best, (name, fit), key=lambda pair: pair[1])
    return best


def _in_folder(root: Path, options: DataOptions) -> Iterator[list[Source]]:
    """Yields the ways to read a folder. The caller takes the next one only if this one's images are all missing."""
    if options.format in ("auto", "tfds") and (prepared := tfds.find_prepared(root)):
        yield [_single_source("tfds", prepared)]
        return
    if options.format in ("sidecar", "lines"):
        yield [_single_source(options.format, root)]
        return
    candidates, workbooks, images, sidecars = _survey(root, options)
    sure = [candidate for candidate in candidates if candidate.fit == Fit.SURE]
    readings = [[c for c in sure if not c.is_shard], [c for c in sure if c.is_shard]]
    for pool in filter(None, readings):
        sources = _data_sets(pool, root, options, workbooks + sidecars)
        for source in sources if sidecars and options.format == "auto" else ():
            _require_same_captions(source, options)
        yield sources
    if sidecars and options.format == "auto":
        others = [candidate.path for candidate in candidates if candidate.fit >= Fit.MAYBE]
        yield [Source("sidecar", root, {root: ("sidecar", "")}, others + workbooks)]
        return
    if not sure:  # A workbook is slow to look into, and a CSV beside one was most likely saved from it for us.
        candidates += _candidates(workbooks, root, options)
        if sure := [candidate for candidate in candidates if candidate.fit == Fit.SURE]:
            yield _data_sets(sure, root, options)
            return
    if maybe := [candidate for candidate in candidates if candidate.fit == Fit.MAYBE]:
        if not sure:
            yield _data_sets(maybe, root, options)
    elif readings[0]:
        return
    elif options.format == "auto" and lines.find(root, options):
        yield [_single_source("lines", root)]
    elif faint := [c for c in candidates if c.fit == Fit.FAINT and (images or c.is_shard)]:
        yield _data_sets(faint, root, options)
    elif not sure:
        raise explain.nothing_found(root, images, options)


def _require_same_captions(source: Source, options: DataOptions) -> None:
    """Raises if the sidecars differ from a captions file. Only the user knows which of the two was corrected."""
    beside = _captions_by_stem(_single_source("sidecar", source.root), options)
    listed = _captions_by_stem(source, options) if beside else {}
    if beside.keys() & listed.keys() and (differing := [stem for stem in beside if beside[stem] != listed.get(stem)]):
        raise OsicError(
            f"{next(iter(source.files))} and the sidecars (the .txt or .caption files beside the images) differ for "
            f"{len(differing):,} images, such as {differing[0]}. Choose with --config.data.format=sidecar or "
            f"--config.data.format={source.format}, or move the older captions away."
        )


def _captions_by_stem(source: Source, options: DataOptions) -> dict[str, set[str]]:
    captions: dict[str, set[str]] = {}
    with contextlib.suppress(OsicError):  # It is raised again if this source is the one to read.
        for file, (format, _) in source.files.items():
            for entry in Listing(READERS[format].read(file, options), file).entries:
                # Text without letters is a detector's boxes.
                if texts := {" ".join(text.split()) for text in entry.captions if any(map(str.isalpha, text))}:
                    captions.setdefault(Path(entry.name).stem.lower(), set()).update(texts)
    return captions


def _survey(root: Path, options: DataOptions) -> tuple[list[_Candidate], list[Path], int, list[Path]]:
    """Returns the files that may hold captions, the workbooks, the number of images, and the sidecars."""
    files: list[Path] = []
    workbooks: list[Path] = []
    images = 0
    sidecars: list[Path] = []
    for folder, names in walk(root, CAPTIONS_DEPTH):
        stems = {key for name in filter(has_image_suffix, names) for key in (name, os.path.splitext(name)[0])}
        images += sum(map(has_image_suffix, names))
        own = sidecar.caption_files(folder, names).values()
        sidecars += own
        texts = [name for name in names if name.lower().endswith(_TEXT_SUFFIXES)]
        # One image's own labels or captions. A single namesake is chance.
        companions = {name for name in texts if os.path.splitext(name)[0] in stems}
        skipped = companions if len(companions) > 1 else {file.name for file in own}
        texts = [name for name in texts if name not in skipped and not _NOT_CAPTIONS.search(name)][:_MOST_FILES_TO_TRY]
        files += [folder / name for name in texts if os.access(folder / name, os.R_OK)]
        files += [folder / name for name in names if name.lower().endswith((".tar", ".parquet"))]
        workbooks += [folder / name for name in names if name.lower().endswith(workbook.SUFFIXES)]
    return _candidates(files, root, options), workbooks, images, sidecars


def _candidates(files: Sequence[Path], root: Path, options: DataOptions) -> list[_Candidate]:
    found = (_Candidate(path, *_detect(path, options), path.parent.relative_to(root)) for path in files)
    return [candidate for candidate in found if candidate.fit]


def _data_sets(pool: list[_Candidate], root: Path, options: DataOptions, unread: Sequence[Path] = ()) -> list[Source]:
    best = min(candidate.rank for candidate in pool)
    leaders = [candidate for candidate in pool if candidate.rank == best]
    # `train.csv` and `val.csv` say more than the `all.csv` that they were cut from.
    if len({leader.split for leader in leaders} - {""}) > 1:
        leaders = [leader for leader in leaders if leader.split]
    families: dict[tuple[str, str], list[_Candidate]] = {}
    for candidate in pool:
        families.setdefault(candidate.family, []).append(candidate)
    sources: list[Source] = []
    for family in dict.fromkeys(leader.family for leader in leaders):
        members = families[family]
        if members[0].split and not members[0].is_shard:  # The splits of one data set need not share a format.
            taken = {member.split for member in members}
            members = members + [c for c in pool if c.split and c.split not in taken and c.family[1] == family[1]]
        if not members[0].is_shard:
            # A file further down is a copy or a backup.
            homes = {(member.split, member.inside) for member in members}
            members = _resolve_splits(
                [m for m in members if all((m.split, up) not in homes for up in m.inside.parents)], options
            )
        files = {member.path: (member.format, member.split) for member in members}
        if not any(set(source.files) == set(files) for source in sources):
            others = [candidate.path for candidate in pool if candidate.path not in files]
            sources.append(Source(family[0], root, files, [*others, *unread]))
    return sources


def _resolve_splits(members: list[_Candidate], options: DataOptions) -> list[_Candidate]:
    """Numbered parts of a split belong together; `train.csv` and `train_small.csv` do not."""
    places: dict[tuple[Path, str], list[_Candidate]] = {}
    for member in members:
        places.setdefault((member.inside, member.split), []).append(member)
    kept = []
    for (_, split), rivals in places.items():
        if len({re.sub(r"\d+", "0", rival.path.name) for rival in rivals}) > 1:
            # LAVIS keeps `val_gt.json`, with ids alone, for scoring what `val.json` lists.
            rivals = [rival for rival in rivals if re.search(IMAGE_ENDING, peek(rival.path)[0])] or rivals
        if len({re.sub(r"\d+", "0", rival.path.name) for rival in rivals}) > 1:
            cause = f"{rivals[0].path} and {rivals[-1].path.name} both look like the {split} captions."
            raise explain.rivals_found(cause, rivals[0].path.parent, options)
        kept += rivals
    return [member for member in members if member in kept]
