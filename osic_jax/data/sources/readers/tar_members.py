"""Where each file of a tar archive lies."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from osic_jax.data.sources.remembered import remembered
from osic_jax.errors import OsicError

_END = bytes(tarfile.BLOCKSIZE)


class Member(NamedTuple):
    name: str
    offset: int  # Of its data.
    size: int


def members(path: Path) -> list[Member]:
    return [Member(*member) for member in remembered(str(path), "tar 2", lambda: _scan(path))]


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
    """The files of the archive that starts at the current position."""
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            if member.isfile() and not member.sparse:
                yield Member(member.name.removeprefix("./"), member.offset_data, member.size)
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != _END:  # tarfile takes a damaged header for the end of the archive.
            raise tarfile.ReadError(f"it is damaged or cut off at byte {tar.offset:,}")
