"""What a reader yields, and the data set that is made of it."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

SPLITS = ("train", "val", "test")
MOST_IMAGE_BYTES = 10**9


class ImageSource(Protocol):
    """Where an encoded image lies. Small and picklable, since loader workers receive it."""

    @property
    def name(self) -> str:
        """What to call the image in a message. No other image has this name."""

    def read(self) -> bytes: ...

    def stamp(self) -> str:
        """Cheap to compute, and different whenever the bytes may be."""


@dataclass(frozen=True, slots=True)
class ImageFile:
    name: str

    def read(self) -> bytes:
        with open(self.name, "rb") as file:
            check_file_size(os.fstat(file.fileno()).st_size)
            return file.read()

    def stamp(self) -> str:
        stat = os.stat(self.name)
        # The change time catches a file that was replaced with its modification time preserved.
        return f"{os.path.abspath(self.name)}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"

    def size(self) -> int:
        return os.path.getsize(self.name)


@dataclass(frozen=True, slots=True)
class ImageBytes:
    name: str
    data: bytes = field(repr=False)

    def read(self) -> bytes:
        return self.data

    def stamp(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def size(self) -> int:
        return len(self.data)


def check_file_size(size: int) -> None:
    if size > MOST_IMAGE_BYTES:
        raise ValueError(f"it is over the limit of {MOST_IMAGE_BYTES // 10**9} GB")


def size_of(image: ImageSource) -> int | None:
    """Returns the image's size in bytes, or None if that can't be told without reading it."""
    try:
        return image.size() if hasattr(image, "size") else None
    except (OSError, ValueError):
        return None


@dataclass(slots=True)
class Example:
    """What a reader yields: an image with one caption or several. An image that comes again gains captions."""

    image: str | os.PathLike[str] | bytes | ImageSource  # A file's name, which is then looked for, or the picture.
    captions: str | Sequence[str]
    split: str = ""  # "train", "val" or "test". Without any, a split is drawn.
    id: int | str | None = None  # For results files. The image's name serves if these are missing or repeat.
    group: str = ""  # A drawn split keeps the images of a group together, such as one patient's.
    where: str = ""  # The file and line, for messages.
    name: str = ""  # What the data calls a picture that is not given by its name.
    row_id: int | str | None = None  # A bare `id` column, which may number the image or only the row.
    prompt: str = ""  # What these captions answer, for a model that takes a prompt.


class Answer(str):
    """A caption that keeps its prompt, through every merge and split of the records."""

    prompt: str

    @classmethod
    def to(cls, prompt: str, caption: str) -> str:
        if not prompt:
            return caption
        answer = cls(caption)
        answer.prompt = prompt
        return answer


def prompt_of(caption: str) -> str:
    return caption.prompt if isinstance(caption, Answer) else ""


@dataclass(frozen=True, slots=True)
class ImageCheck:
    """What decoding an image showed."""

    fault: str = ""
    digest: str = ""  # Of a sound image's pixels.
    hash: str = ""  # Perceptual. Both are from `identity.py`.
    stamp: str = ""
    remark: str = ""  # What is done to the picture beyond converting it.


@dataclass(frozen=True, slots=True)
class Record:
    id: int | str  # The data set's own id, or else the file name. Unique in its data set.
    image: ImageSource
    captions: tuple[str, ...]  # As written, not tokenized.
    where: str = field(default="", compare=False)  # The file and line that first name the image.
    group: str = field(default="", compare=False)
    row_id: int | str | None = field(default=None, compare=False)  # As an `Example` has it.
    check: ImageCheck | None = field(default=None, compare=False)  # None until the image has been decoded.
    is_extra: bool = field(default=False, compare=False)  # It is from `data.extra_train`.
    copies: tuple["Record", ...] = field(default=(), compare=False)  # Those that were merged into this one.
    prompt: str = ""  # Of all its captions, once `by_prompt` has grouped them. Empty is the model's own.

    @property
    def digest(self) -> str:
        """The digest of its pixels. It is empty if the image was not decoded, or can't be."""
        return self.check.digest if self.check else ""


def by_prompt(records: Iterable[Record]) -> list[Record]:
    """Returns a record for each picture and prompt. Where a picture has several, their ids end in "|1", "|2"..."""
    grouped = []
    for record in records:
        captions: dict[str, list[str]] = {}
        for caption in record.captions:
            captions.setdefault(prompt_of(caption), []).append(caption)
        if not any(captions):
            grouped.append(record)
            continue
        for number, prompt in enumerate(sorted(captions), 1):
            own_id = record.id if len(captions) == 1 else f"{record.id}|{number}"
            grouped.append(replace(record, id=own_id, captions=tuple(captions[prompt]), prompt=prompt, copies=()))
    return grouped


def captions_of(records: Iterable[Record]) -> list[str]:
    return [text for record in records for text in record.captions]


@dataclass(frozen=True, slots=True)
class DataFault:
    where: str
    what: str


@dataclass
class Dataset:
    format: str
    splits: dict[str, list[Record]]  # Keys are among SPLITS; no split is empty.
    problems: list[DataFault] = field(default_factory=list)
    split_is_ours: bool = False  # The source had no validation split, so we drew one.
    files: list[str] = field(default_factory=list)  # Those that the captions and splits came from.
    notes: list[str] = field(default_factory=list)  # What was chosen where the data left a choice.
    encodings: list[str] = field(default_factory=list)
    first: list[Record] = field(default_factory=list)  # A few, in the order that they were read.
    named_splits: tuple[str, ...] = ()  # Those that are as the data names them, and not drawn or drawn from.
    split_is_stored: bool = False  # It is the split that a run drew for this data.
    merges_copies: bool = True  # As the `History` that it was opened with says.
    uncaptioned: list[Record] = field(default_factory=list)  # Listed with no usable caption, and so in no split.

    # `check.usable` sets the rest.
    skipped: list[int | str] = field(default_factory=list)  # The ids that it took out of train.
    merged: int | None = None  # How many copies it merged away in train. None if it merges none.
    may_skip: int = 0  # How many training images may yet turn out to be damaged.
    began_as: dict[str, Any] | None = None  # The fingerprint of the run that resumes, if this is its train split.

    @property
    def records(self) -> list[Record]:
        return [record for records in self.splits.values() for record in records]

    def by_prompt(self) -> "Dataset":
        return replace(self, splits={split: by_prompt(records) for split, records in self.splits.items()})

    @property
    def scored_split(self) -> str:
        """The held-out split that is scored by default."""
        return "test" if "test" in self.splits else "val"
