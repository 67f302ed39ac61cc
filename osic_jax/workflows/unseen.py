"""A model is scored only on pictures that it was not trained on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from osic_jax.config import DataOptions
from osic_jax.console import warn
from osic_jax.data.records import Dataset, Record
from osic_jax.data.sources.image_checks import checked_split
from osic_jax.errors import OsicError
from osic_jax.runs.recovery import trained_on
from osic_jax.runs.trained import TrainedModel
from osic_jax.runs.trained_on import TrainedOn

_SHOWN = 3


class Unseen(NamedTuple):
    records: list[Record]
    left_out: int
    notes: list[str]

    def summary(self, other_notes: Sequence[str]) -> dict[str, Any]:
        """What the scores say of this."""
        return {"left_out_images": self.left_out, "notes": [*other_notes, *self.notes]}


def unseen_by(
    models: Sequence[TrainedModel], records: Sequence[Record], dataset: Dataset, options: DataOptions, label: str
) -> Unseen:
    """Those of `records` that no model was trained on. `label` names the splits of `dataset` that they are from."""
    records = checked_split(records, options, label)
    # Whoever asks for a train split means it.
    wants_train = label == "train" or "train" in dataset.named_splits
    asked_for = {record.id for record in dataset.splits.get("train", []) if wants_train}
    seen: set[str] = set()
    notes = []
    for model in models:
        record = trained_on(model, options)
        name = model.folder.name
        found = [each for each in records if each.digest in record.digests]
        refuse_change_of_named_split(name, record, records, dataset, options)
        if in_train := sum(each.id in asked_for for each in found):
            notes.append(f"{name} was trained on {in_train:,} of these pictures, which are of the train split.")
        seen.update(each.digest for each in found if each.id not in asked_for)
        if not record.complete:
            notes.append(incomplete_note(name, model.recipe.predates_records))
    kept = [record for record in records if record.digest not in seen]
    left_out = len(records) - len(kept)
    if not kept:
        raise OsicError(
            f"All {left_out:,} {label} pictures of {options.path} were trained on, which leaves none to score. "
            "Give data that was not, or for an export the run that it came from, which has its split."
        )
    if left_out:
        notes.insert(0, f"Left out {left_out:,} of the {len(records):,} pictures, which were trained on.")
    notes = list(dict.fromkeys(notes))
    for note in notes:
        warn(note)
    return Unseen(kept, left_out, notes)


def refuse_change_of_named_split(
    name: str, record: TrainedOn, scored: Sequence[Record], dataset: Dataset, options: DataOptions
) -> None:
    """A score on part of a benchmark's split would pass for one on all of it."""
    seen = {each.id for each in scored if each.digest in record.digests}
    for split in ("val", "test"):
        members = dataset.splits[split] if split in dataset.named_splits else []
        if found := [each.image.name for each in members if each.id in seen]:
            names = ", ".join(found[:_SHOWN]) + (", ..." if len(found) > _SHOWN else "")
            raise OsicError(
                f"{name} was trained on {len(found):,} of the {len(members):,} {split} pictures of {options.path}: "
                f"{names}\nThe data names that split itself, so leaving them out would change what its score means. "
                f"Use a model that was not trained on them, or take them out of {split} in a copy of the captions."
            )


def incomplete_note(name: str, predates_records: bool) -> str:
    if predates_records:
        return (
            f"{name} has no record of the pictures that it was trained on. Only those that its stored split or its "
            "data's fingerprint reveal are left out."
        )
    return f"{name} comes from a model with no record of the pictures that it was trained on, so those may be scored."
