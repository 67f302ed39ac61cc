"""A run's `val_captions/<step>.json`: the validations of its starting model and of the checkpoints that it keeps."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from osic_jax.metrics.paired import Difference, Tally, paired_difference
from osic_jax.runs.documents import as_text, parsing, read_document, write_document
from osic_jax.runs.folder import RunFolder

FEWEST_IMAGES = 6  # Five all move the same way by chance once in 16 times, which is above 5%.


class Validation(NamedTuple):
    ids: list[int | str]
    captions: list[str]
    by_image: dict[str, Float[np.ndarray, "n"]]  # "CIDEr" x100, and then "loss" or "reward" if that judges the run.
    missing_form: Sequence[str] = ()  # The traits of the training captions that these lack.
    drafted: Sequence[int] = ()  # Of a starting model: the images whose references repeat its captions.

    @property
    def measure(self) -> str:
        return list(self.by_image)[-1]

    @property
    def cider(self) -> float:
        return float(self.by_image["CIDEr"].mean())

    @property
    def score(self) -> float:
        """The mean of the measure, with the sign that makes more better."""
        mean = float(self.by_image[self.measure].mean())
        return -mean if self.measure == "loss" else mean

    @property
    def evidence(self) -> Int[np.ndarray, "m"]:
        """The images on which a starting model can fairly be compared."""
        return np.setdiff1d(np.arange(len(self.ids)), self.drafted)


def change_between(start: Validation, final: Validation) -> Difference:
    ours, theirs = (Tally.of_mean(each.by_image[final.measure][start.evidence]) for each in (final, start))
    return paired_difference(ours, theirs)


def outcome_of(start: Validation, final: Validation) -> Literal["Better", "Worse", "Too close to tell"]:
    if len(start.evidence) < FEWEST_IMAGES:
        return "Too close to tell"
    change = change_between(start, final)
    if change.low <= 0 <= change.high:
        return "Too close to tell"
    return "Better" if (change.low > 0) != (final.measure == "loss") else "Worse"


def write_validation(run: RunFolder, step: int, validation: Validation) -> None:
    content = validation._asdict()
    content |= {name: values.tolist() for name, values in content.pop("by_image").items()}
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
    with parsing(file):
        ids, captions = list(stored["ids"]), list(map(as_text, stored["captions"]))
        measures = ["CIDEr", *(name for name in ("loss", "reward") if name in stored)]
        by_image = {name: np.array(list(map(float, stored[name]))) for name in measures}
        if not ids or {len(captions), *map(len, by_image.values())} != {len(ids)}:
            raise ValueError("its lists are empty or differ in length")
        missing_form = list(map(as_text, stored.get("missing_form", ())))
        return Validation(ids, captions, by_image, missing_form, list(map(int, stored.get("drafted", ()))))
