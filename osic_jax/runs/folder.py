"""A run's folder: its files and its lock."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock

from osic_jax.errors import OsicError
from osic_jax.runs.checkpoints import Checkpoints
from osic_jax.runs.documents import read_document, read_recipe, write_document, write_recipe
from osic_jax.runs.recipe import Recipe

Split = Mapping[str, Sequence[int | str]]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def __str__(self) -> str:
        return str(self.path)

    def recipe(self) -> Recipe:
        return read_recipe(self.path)

    def stored_split(self) -> Split | None:
        """The split that was drawn for this run, if its data came without one."""
        file = self.path / "split.json"
        return read_document(file)["splits"] if file.exists() else None

    def check_may_write(self) -> None:
        """Refuses a folder in which files of our names belong to something else."""
        others = ["export.json", "sweep.json"]
        if (self.path / "config.json").exists():
            read_document(self.path / "config.json")
        else:
            others += ["vocab.json", "metrics.jsonl", "checkpoints", "tensorboard", "split.json", "report.html"]
        if taken := [name for name in others if (self.path / name).exists()]:
            raise OsicError(f"{self} is not a run's folder, but has {taken[0]}. Choose another --workdir.")

    def write(self, recipe: Recipe, split: Split | None) -> None:
        write_recipe(self.path, recipe)
        if split is None:
            (self.path / "split.json").unlink(missing_ok=True)
        else:
            write_document(self.path / "split.json", {"splits": split})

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
