"""A run's `val_captions/<step>.json`: the captions of its starting model and of the checkpoints that it keeps."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from osic_jax.runs.documents import as_text, read_document, unless_edited, write_document
from osic_jax.runs.folder import RunFolder


class Validation(NamedTuple):
    ids: list[int | str]
    captions: list[str]
    cider_by_image: Float[np.ndarray, "n"]  # x100.

    @property
    def cider(self) -> float:
        return float(self.cider_by_image.mean())


def write_validation(run: RunFolder, step: int, validation: Validation) -> None:
    content = {"ids": validation.ids, "captions": validation.captions, "CIDEr": validation.cider_by_image.tolist()}
    write_document(run.inside("val_captions", f"{step}.json"), content)


def prune_validations(run: RunFolder, saving: int) -> None:
    """`saving` is the step whose checkpoint is still being written."""
    kept = {str(step) for step in (0, saving, *run.checkpoints.steps())}
    for file in run.inside("val_captions").glob("*.json"):
        if file.stem.isdecimal() and file.stem not in kept:
            file.unlink()


def read_validation(run: RunFolder, step: int) -> Validation | None:
    file = run.path / "val_captions" / f"{step}.json"
    if not file.exists():
        return None
    stored = read_document(file)
    with unless_edited(file):
        ids, captions, cider = zip(*zip(stored["ids"], stored["captions"], stored["CIDEr"], strict=True), strict=True)
        return Validation(list(ids), list(map(as_text, captions)), np.array(list(map(float, cider))))
