"""WebDataset shards: tar files in which `key.jpg` has its captions in `key.txt` or `key.json`. Read in place."""

import dataclasses
import re
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from osic_jax.config import DataOptions
from osic_jax.data.records import ImageFile, check_file_size
from osic_jax.data.sources.folders import has_image_suffix
from osic_jax.data.sources.index_cache import cached_index
from osic_jax.data.sources.listing import Counted, Encoding, Item
from osic_jax.data.sources.names import quoted
from osic_jax.data.sources.readers.columns import Embedded
from osic_jax.data.sources.readers.sidecar import read_texts
from osic_jax.data.sources.readers.textfile import decode, encoding_of
from osic_jax.errors import OsicError

_KEY_AND_SUFFIX = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)")
_TEXTS = ("txt", "caption", "text", "json")
_MOST_TEXT_BYTES = 1 << 24


class Member(NamedTuple):
    name: str
    offset: int  # Of its data.
    size: int


Sample = dict[str, Member]  # By suffix, in lower case.


@dataclass(frozen=True, slots=True)
class TarImage:
    name: str
    shard: str
    offset: int
    length: int

    def read(self) -> bytes:
        check_file_size(self.length)
        with open(self.shard, "rb") as file:
            file.seek(self.offset)
            return file.read(self.length)

    def stamp(self) -> str:
        return f"{ImageFile(self.shard).stamp()}:{self.offset}"

    def size(self) -> int:
        return self.length


def read(path: Path, options: DataOptions) -> Iterator[Item]:
    samples = [part for sample in _samples(members(path)) for part in _pairs(sample)]
    suffixes = list(dict.fromkeys(suffix for sample in samples for suffix in sample))
    # `data.caption_column` names a suffix, or else a key of the JSON.
    wanted = options.caption_column.lower().lstrip(".")
    kinds = [wanted, "json"] if wanted else _TEXTS
    kind = next((kind for kind in kinds if _ending_in(kind, suffixes)), "json")
    image_kind = options.image_column.lower().lstrip(".")
    pairs: list[tuple[Member, Member]] = []
    for sample in samples:
        pictures = _ending_in(image_kind, sample) if image_kind else [s for s in sample if has_image_suffix(f".{s}")]
        image = _one_of(pictures, sample, "image", path)
        text = _one_of(_ending_in(kind, sample), sample, "caption", path)
        if image and text:
            pairs.append((image, text))
        elif image:
            yield Counted(f"{path}/{image.name}", f"images left out for having no .{kind} file")
        elif text:
            yield Counted(f"{path}/{text.name}", "captions left out for having no image")
    if not pairs:
        raise OsicError(
            f"{path} is not a WebDataset shard: it has no image with a .txt or .json file of the same name. Its "
            f"suffixes are {quoted(suffixes)}; --config.data.image_column and --config.data.caption_column choose "
            "among them. If it is an archive of a data set, unpack it."
        )
    if kind == wanted:
        options = dataclasses.replace(options, caption_column="")
    sidecars = list(_sidecars(pairs, path))
    # One caption is too little to tell an encoding by.
    encoding = options.encoding or encoding_of(b"\n".join(data for _, _, data in sidecars))
    yield Encoding(encoding)
    texts = ((picture, where, decode(data, path, encoding)[0]) for picture, where, data in sidecars)
    yield from read_texts(texts, path, options)


def _samples(files: Sequence[Member]) -> list[Sample]:
    """Groups files as the webdataset library does: consecutive ones whose names agree up to the first dot."""
    named = [(match[1], match[2].lower(), file) for file in files if (match := _KEY_AND_SUFFIX.fullmatch(file.name))]
    if len({file.name for file in files}) == len(files):
        # `tar` stores a folder in no order. Where no name comes twice, a key can mean only one sample.
        places = {key: place for place, key in enumerate(dict.fromkeys(key for key, _, _ in named))}
        named.sort(key=lambda item: places[item[0]])
    samples: list[Sample] = []
    last_key = None
    for key, suffix, file in named:
        if key != last_key or suffix in samples[-1]:
            samples.append({})
        samples[-1][suffix] = file
        last_key = key
    return samples


def _pairs(sample: Sample) -> list[Sample]:
    """`fig.1.jpg` and `fig.2.jpg` share a key. With `fig.1.txt` and `fig.2.txt`, each is a sample."""
    by_stem: dict[str, Sample] = {}
    for suffix, file in sample.items():
        stem, _, ending = suffix.rpartition(".")
        by_stem.setdefault(stem, {})[ending] = file
    pictures = [stem for stem, files in by_stem.items() if any(has_image_suffix(f".{ending}") for ending in files)]
    have_texts = any(ending in _TEXTS for stem in pictures if stem for ending in by_stem[stem])
    return list(by_stem.values()) if len(pictures) > 1 and have_texts else [sample]


def _ending_in(kind: str, suffixes: Iterable[str]) -> list[str]:
    return [suffix for suffix in suffixes if suffix == kind or suffix.endswith(f".{kind}")]


def _one_of(suffixes: Sequence[str], sample: Sample, role: str, path: Path) -> Member | None:
    """`key.jpg` comes before `key.depth.png`. Between `key.en.txt` and `key.de.txt`, the user chooses."""
    plain = [suffix for suffix in suffixes if "." not in suffix]
    if len(suffixes) > 1 and not plain:
        raise OsicError(
            f"{path}/{sample[suffixes[0]].name}: any of the suffixes {quoted(suffixes)} could be the {role}. "
            f"Choose one, as in --config.data.{role}_column={suffixes[0]}."
        )
    return sample[(plain or suffixes)[0]] if suffixes else None


def _sidecars(pairs: Sequence[tuple[Member, Member]], path: Path) -> Iterator[tuple[Embedded, str, bytes]]:
    seen: Counter[str] = Counter()
    with path.open("rb", buffering=0) as file:
        for picture, text in pairs:
            seen[picture.name] += 1
            folder = path if seen[picture.name] == 1 else f"{path}/({seen[picture.name]})"  # Joined shards repeat keys.
            if text.size > _MOST_TEXT_BYTES:
                raise OsicError(f"{path}/{text.name} is over the limit of {_MOST_TEXT_BYTES >> 20} MiB for captions.")
            file.seek(text.offset)
            image = TarImage(f"{folder}/{picture.name}", str(path), picture.offset, picture.size)
            yield Embedded(image, picture.name), f"{folder}/{text.name}", file.read(text.size)


def members(path: Path) -> list[Member]:
    return [Member(*member) for member in cached_index(str(path), "tar 2", lambda: _scan(path))]


def _scan(path: Path) -> list[Member]:
    try:
        with path.open("rb") as file:
            found = list(_archive(file))
            # `cat` leaves each archive's end in place. tarfile's `ignore_zeros` would pass over damage as well.
            while block := file.read(tarfile.BLOCKSIZE):
                if any(block):
                    file.seek(file.tell() - len(block))
                    found += _archive(file)
    except (tarfile.TarError, OSError, ValueError, OverflowError, MemoryError) as error:
        raise OsicError(
            f"Cannot read {path} as a tar file: {error}. Download it again, or if it is compressed, decompress it."
        ) from None
    return found


def _archive(file: BinaryIO) -> Iterator[Member]:
    """Yields the files of the archive that starts at the current position."""
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            if member.isfile() and not member.sparse:
                yield Member(member.name.removeprefix("./"), member.offset_data, member.size)
        file.seek(tar.offset)
        # tarfile takes a damaged header for the end of the archive.
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is damaged or cut off at byte {tar.offset:,}")
