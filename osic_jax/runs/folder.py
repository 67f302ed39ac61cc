"""A run's folder: its files and its lock."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from osic_jax.config import Config
from osic_jax.data.sources.splits import History, StoredSplit
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.locks import locked
from osic_jax.runs.checkpoints import Checkpoints
from osic_jax.runs.documents import (
    TRAINED_ON,
    Trust,
    as_text,
    parsing,
    read_config,
    read_document,
    read_recipe,
    write_document,
    write_recipe,
)
from osic_jax.runs.migrations import predates_records
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained_on import TrainedOn


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expand_home(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def __str__(self) -> str:
        return str(self.path)

    def config(self) -> Config:
        return read_config(self.path)

    def recipe(self, trust: Trust = False) -> Recipe:
        return read_recipe(self.path, trust)

    def stored_split(self) -> StoredSplit | None:
        """Returns the split that was drawn for this run, if its data came without one."""
        file = self.path / "split.json"
        if not file.exists():
            return None
        stored = read_document(file)
        with parsing(file):
            splits = {name: list(dict.fromkeys(ids)) for name, ids in stored["splits"].items()}
            marks = {key: as_text(mark) for key, mark in stored["marks"].items()}
            digests = {key: as_text(digest) for key, digest in stored["digests"].items()}
        return StoredSplit(splits, marks, digests)

    def history(self) -> History:
        """Returns what it takes to open the run's data as its training did."""
        with parsing(self.path / "config.json"):
            merges_copies = not predates_records(read_document(self.path / "config.json")["data"])
        return History(self.stored_split(), merges_copies=merges_copies)

    def start(self, trust: Trust = False) -> Recipe | None:
        """Step 0's recipe, if that is a starting model whose tokens are not the run's."""
        folder = self.path / "start"
        return self.recipe(trust).with_text_of(read_recipe(folder, trust)) if folder.is_dir() else None

    def write_start(self, recipe: Recipe | None) -> None:
        shutil.rmtree(self.inside("start"), ignore_errors=True)
        if recipe:
            write_recipe(self.inside("start"), replace(recipe, trained_on=TrainedOn()))

    def inside(self, *names: str) -> Path:
        """Returns a place to write. A run from someone else may hold a link that leads out of it."""
        path = self.path.joinpath(*names)
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path)):
            raise OsicError(f"{path} leads out of the run's folder, by a symbolic link. Remove the link.")
        return path

    def check_may_write(self) -> None:
        """Refuses a folder in which files of our names belong to something else."""
        others = ["export.json", "sweep.json"]
        if (self.path / "config.json").exists():
            read_document(self.path / "config.json")
        else:
            others += ["vocab.json", "metrics.jsonl", "split.json", TRAINED_ON, "report.html"]
            others += ["checkpoints", "tensorboard", "start", "val_captions", "rounds"]
        if taken := [name for name in others if (self.path / name).exists()]:
            raise OsicError(f"{self} is not a run's folder, but has {taken[0]}. Choose another --workdir.")

    def write(self, recipe: Recipe, split: StoredSplit | None) -> None:
        write_recipe(self.path, recipe)
        if split is None:
            (self.path / "split.json").unlink(missing_ok=True)
        else:
            write_document(self.path / "split.json", vars(split))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held by the one process that trains here."""
        is_new = not self.path.exists()
        busy = f"Another process is training in {self}. Stop it, or choose another --workdir."
        held = contextlib.ExitStack()
        try:
            held.enter_context(locked(self.inside(".lock"), busy, wait=False))
        except OSError as error:
            raise OsicError(f"Can't write to {self}: {error.strerror}. Choose another --workdir.") from error
        try:
            yield
        finally:
            held.close()
            if is_new and set(os.listdir(self.path)) <= {".lock"}:
                shutil.rmtree(self.path, ignore_errors=True)
