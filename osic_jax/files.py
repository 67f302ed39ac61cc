"""Where caches live, and writes that a crash cannot leave half done."""

import contextlib
import glob
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from osic_jax.errors import OsicError

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # A `Path` keeps one slash of two. A single letter is a drive.
_INSIDE = "export"  # Names the partial folder inside a destination that exists.
_MOVES = ".moves.json"  # The files that leave that partial folder.


def refuse_url(place: str | os.PathLike[str], option: str) -> None:
    if scheme := _URL.match(os.fspath(place)):
        raise OsicError(
            f"{option} is a URL ({scheme[0]}/...), and must be a path on this machine. Use a local or shared disk and "
            "copy the files, or mount the bucket as a folder."
        )


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does. `Path.expanduser` raises for `~runs/a`, where no user has that name."""
    return Path(os.path.expanduser(path))


def cache_dir() -> Path:
    refuse_url(os.environ.get("OSIC_CACHE_DIR", ""), "OSIC_CACHE_DIR")
    return expand_home(os.environ.get("OSIC_CACHE_DIR") or platformdirs.user_cache_dir("osic-jax"))


def _partial_beside(path: Path) -> Path:
    """Returns a hidden name of this process's own, to write to before renaming."""
    name = path.name if len(os.fsencode(path.name)) <= 200 else path.name[:50]  # A name has 255 bytes at most.
    return path.with_name(f".{name}.{os.getpid()}.partial")


def _abandoned_partials(path: Path) -> list[Path]:
    """Returns what killed processes left while they wrote `path`."""
    partials = path.parent.glob(f".{glob.escape(path.name)}.*.partial")
    owners = {partial: partial.name.removeprefix(f".{path.name}.").removesuffix(".partial") for partial in partials}
    return [partial for partial, pid in owners.items() if pid.isdecimal() and not _is_another_live_process(int(pid))]


def fresh_partial_beside(path: Path) -> Path:
    """Returns a name to write a large output to. It first removes what killed processes left of that output."""
    for partial in _abandoned_partials(path):
        if partial.is_dir() and not partial.is_symlink():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)
    return _partial_beside(path)


def _is_another_live_process(pid: int) -> bool:
    if pid == os.getpid():  # In a container every start may get the same id.
        return False
    if os.name != "posix":  # There the question would end the process.
        return True
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:  # It is another user's.
        pass
    return True


def write_text(path: Path, text: str) -> None:
    """Replaces `path` in one step: a reader sees the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_beside(path)
    try:
        partial.unlink(missing_ok=True)  # It may be a link that someone left for us.
        with partial.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def check_destination(out: Path) -> None:
    """Raises unless `building_folder` may fill `out`: it is new, empty, or what a killed process left unfinished."""
    is_free = out.is_dir() and (not any(out.iterdir()) or _abandoned_partials(out / _INSIDE))
    if out.exists() and not is_free:
        raise OsicError(f"{out} exists already. Remove it, or choose another --out.")


@contextlib.contextmanager
def building_folder(out: Path, marker: str) -> Iterator[Path]:
    """Yields a folder to fill. If that succeeds it becomes `out`, in one step if `out` is new.

    A folder that exists may be a mount point or a shell's working directory, so it is filled and not replaced. The
    `marker` file comes last, and the hidden partial folder inside shows until then that the rest is unfinished.
    """
    out = out.resolve()
    exists = out.exists()
    # On the destination's disk, with none of its parents made until the end.
    place = out / _INSIDE if exists else next(parent for parent in out.parents if parent.exists()) / out.name
    for leftover in _abandoned_partials(place) if exists else ():
        _undo_moves(leftover, out)
    partial = fresh_partial_beside(place)
    partial.mkdir()
    try:
        yield partial
        if exists:
            _move_files(partial, out, marker)
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            partial.rename(out)
    except BaseException:
        _undo_moves(partial, out)
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_files(partial: Path, out: Path, marker: str) -> None:
    names = sorted(os.listdir(partial), key=lambda name: name == marker)
    write_json(partial / _MOVES, names)
    for name in names:
        (partial / name).rename(out / name)


def _undo_moves(partial: Path, out: Path) -> None:
    if (partial / _MOVES).is_file():
        for name in set(json.loads((partial / _MOVES).read_bytes())) & set(os.listdir(out)):
            (out / name).replace(partial / name)
