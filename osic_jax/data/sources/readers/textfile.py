"""Text files, in whatever encoding they were saved."""

import codecs
import enum
from pathlib import Path

import chardet

from osic_jax.errors import OsicError

PEEK_BYTES = 1 << 16
_MEND = "Save the file as UTF-8, or name its encoding with --config.data.encoding=NAME."
_UNSUPPORTED: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": "a zip archive or a document. Unzip it, or if it is a workbook, end its name with .xlsx",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or plain text",
    b"{\\rtf": "RTF. Save it as plain text",
    b"\x1f\x8b": "compressed. Unpack it first",
    b"\xff\xff\xff\xff": "an Arrow file. Save it with the data set's `to_parquet`",
    (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"): "a pickle, which is never loaded. Save it as CSV or JSON",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}


class Fit(enum.IntEnum):
    """How well a file fits a format."""

    NO = 0
    FAINT = 1  # Nothing in it is plainly an image's name.
    MAYBE = 2
    SURE = 3


def unsupported_type(start: bytes) -> str | None:
    """Says what a file is, by its first bytes, if no reader takes that type."""
    return next((what for signature, what in _UNSUPPORTED.items() if start.startswith(signature)), None)


def encoding_of(data: bytes) -> str:
    # The two that are left out would read "~{" and "+A" in plain ASCII as escapes.
    name = chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=("hz", "utf-7"))["encoding"]
    return codecs.lookup(name or "utf-8").name.replace("ascii", "utf-8")


def decode(data: bytes, path: Path, encoding: str = "") -> tuple[str, str]:
    """Returns the text, with every line ending in \\n, and its encoding."""
    encoding = encoding or encoding_of(data)
    try:
        return _tidy(data.decode(encoding)), encoding
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise OsicError(f"{path}:{line} is not valid {encoding}. {_MEND}") from None


def read_decoded(path: Path, encoding: str = "") -> tuple[str, str]:
    return decode(read_bytes(path), path, encoding)


def read_text(path: Path, encoding: str = "") -> str:
    return read_decoded(path, encoding)[0]


def peek(path: Path, encoding: str = "", size: int = PEEK_BYTES) -> tuple[str, str]:
    """Returns the start and the end of a file, decoded leniently, for detecting its format."""
    head = read_bytes(path, count=size)
    # A multiple of four keeps UTF-16 and UTF-32 in step, and the first four bytes hold their byte order.
    tail = head[:4] + read_bytes(path, start=max(0, path.stat().st_size - PEEK_BYTES) // 4 * 4)
    encoding = encoding or encoding_of(head)
    return _tidy(head.decode(encoding, "replace")), _tidy(tail.decode(encoding, "replace"))


def read_bytes(path: Path, start: int = 0, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            if start:
                file.seek(start)
            return file.read(count)
    except OSError as error:
        raise OsicError(f"Cannot read {path}: {error.strerror}.") from None


def _tidy(text: str) -> str:
    # Joined files have byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
