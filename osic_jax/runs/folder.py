"""A run's folder: its files, its format version and its lock."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from osic_jax.data.vocabulary import Vocabulary
from osic_jax.errors import OsicError
from osic_jax.files import write_json
from osic_jax.runs.checkpoints import Checkpoints
from osic_jax.runs.recipe import Recipe

# Covers the whole folder, checkpoints and logs included.
FORMAT_VERSION = 1

Split = Mapping[str, Sequence[int | str]]


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(list(words)).encode()).hexdigest()[:16]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def __str__(self) -> str:
        return str(self.path)

    def _read(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            stored = json.loads(file.read_bytes())
            version = int(stored["format_version"])
        except FileNotFoundError:
            raise OsicError(f"{self} is not a run's folder: it has no {name}.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise OsicError(f"{file} is damaged, or was not written by osic-jax ({error!r}).") from error
        if version > FORMAT_VERSION:
            raise OsicError(
                f"{file} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade osic-jax."
            )
        return stored

    def _write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format_version": FORMAT_VERSION, **content})

    def recipe(self) -> Recipe:
        stored = self._read("config.json")
        words = self._read("vocab.json").get("words", [])
        if _digest(words) != stored.get("vocabulary_digest"):
            raise OsicError(f"The vocabulary in {self.path / 'vocab.json'} is not the one this run was trained with.")
        try:
            return Recipe.from_json(stored, Vocabulary(words))
        except (OsicError, KeyError, TypeError, AttributeError) as error:
            raise OsicError(
                f"{self.path / 'config.json'} was edited, or is from a newer release of osic-jax: {error}"
            ) from error

    def stored_split(self) -> Split | None:
        """The split that was drawn for this run, if its data came without one."""
        return self._read("split.json")["splits"] if (self.path / "split.json").exists() else None

    def check_may_write(self) -> None:
        """Refuses a folder in which files of our names belong to something else."""
        if (self.path / "config.json").exists():
            self._read("config.json")
        elif taken := [name for name in ("vocab.json", "metrics.jsonl", "checkpoints") if (self.path / name).exists()]:
            raise OsicError(f"{self} is not a run's folder, but has {taken[0]}. Choose another --workdir.")

    def write(self, recipe: Recipe, split: Split | None) -> None:
        words = recipe.vocabulary.words
        self._write("config.json", {**recipe.to_json(), "vocabulary_digest": _digest(words)})
        self._write("vocab.json", {"words": words})
        if split is None:
            (self.path / "split.json").unlink(missing_ok=True)
        else:
            self._write("split.json", {"splits": split})

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held by the one process that trains here. The operating system frees it if that process dies."""
        is_new = not self.path.exists()
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise OsicError(f"Another process is training in {self}. Stop it, or choose another --workdir.") from None
        except OSError as error:
            raise OsicError(f"Can't write to {self}: {error.strerror}. Choose another --workdir.") from error
        try:
            yield
        finally:
            lock.release()
            if is_new and set(os.listdir(self.path)) <= {".lock"}:
                shutil.rmtree(self.path, ignore_errors=True)
