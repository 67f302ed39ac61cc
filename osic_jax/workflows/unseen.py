"""A model is scored only on pictures that it was not trained on."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from osic_jax.config import DataOptions
from osic_jax.console import warn
from osic_jax.data.identity import near_copies, pictures_of, with_near_copies
from osic_jax.data.records import Dataset, Record
from osic_jax.data.sources.check import readable
from osic_jax.errors import OsicError
from osic_jax.runs.migrations import predates_records, trained_on
from osic_jax.runs.trained import TrainedModel
from osic_jax.runs.trained_on import TrainedOn

_SHOWN = 3
_DRAWING_KEYS = {"data.val_fraction", "data.test_fraction", "data.split_seed"}


class Unseen(NamedTuple):
    records: list[Record]
    left_out: int
    notes: list[str]

    def summary(self, other_notes: Sequence[str]) -> dict[str, Any]:
        """Returns the entries that this adds to the scores."""
        return {"left_out_images": self.left_out, "notes": [*other_notes, *self.notes]}


def _seen(record: TrainedOn, records: Sequence[Record], dataset: Dataset) -> set[str]:
    """Returns the digests of the record's pictures and of their near copies.

    The rest of the data set counts too. It shows which pictures only look alike, and has hashes that a record may lack.
    """
    pictures = {**record.pictures, **pictures_of([*dataset.records, *records])}
    return with_near_copies(record.pictures, near_copies(pictures))


def default_split(
    models: Sequence[TrainedModel], dataset: Dataset, options: DataOptions, overrides: Collection[str]
) -> str:
    """Returns "all", unless the held-out split means something: the data names it, or a model or the user drew it."""
    if dataset.named_splits or dataset.split_is_stored or not _DRAWING_KEYS.isdisjoint(overrides):
        return dataset.scored_split
    train, held_out = dataset.splits["train"], dataset.splits.get(dataset.scored_split, [])
    for model in models:  # An export has no stored split, but the same draw gives it back.
        known = trained_on(model, options).pictures
        trained = sum(record.digest in known for record in train)
        if held_out and 2 * trained > len(train) and not any(record.digest in known for record in held_out):
            return dataset.scored_split
    return "all"


def unseen_by(
    models: Sequence[TrainedModel],
    records: Sequence[Record],
    dataset: Dataset,
    options: DataOptions,
    label: str,
    asked_for: Collection[int | str] = (),
) -> Unseen:
    """Returns those of `records` that no model was trained on. `label` names the splits that they are from.

    The ids that are `asked_for` stay in any case. So do those of a named split, unless `label` is "all".
    """
    records = readable(records, options, label)
    named = [dataset.splits[split] for split in ("val", "test") if split in dataset.named_splits and label != "all"]
    staying = {*asked_for, *(record.id for split in named for record in split)}
    seen: set[str] = set()
    notes = []
    for model in models:
        record = trained_on(model, options)
        name = model.folder.name
        if named:
            notes += check_named_splits(name, record, records, dataset, options)
        if in_train := sum(each.id in asked_for and each.digest in record.pictures for each in records):
            notes.append(f"{name} was trained on {in_train:,} of these pictures, which are of the train split.")
        if any(each.id not in staying for each in records):
            seen |= _seen(record, records, dataset)
        if not record.complete:
            notes.append(incomplete_note(model))
    kept = [record for record in records if record.digest not in seen or record.id in staying]
    left_out = len(records) - len(kept)
    if not kept:
        pictures = "pictures" if label == "all" else f"{label} pictures"
        raise OsicError(
            f"All {left_out:,} {pictures} of {options.path} were trained on, at this size or another, which leaves "
            "none to score. Give data that was not, or for an export the run that it came from, which has its split."
        )
    if left_out:
        counted = f"Left out {left_out:,} of the {len(records):,} pictures"
        notes.insert(0, f"{counted}, which were trained on, at this size or another.")
    notes = list(dict.fromkeys(notes))
    for note in notes:
        warn(note)
    return Unseen(kept, left_out, notes)


def check_named_splits(
    name: str, record: TrainedOn, scored: Sequence[Record], dataset: Dataset, options: DataOptions
) -> list[str]:
    """Raises if the model was trained on pictures of a split that the data names. Returns notes on near copies.

    They can't be left out, since a score on part of a benchmark's split would pass for one on all of it.
    """
    notes = []
    for split in (split for split in ("val", "test") if split in dataset.named_splits):
        ids = {each.id for each in dataset.splits[split]}
        members = [each for each in scored if each.id in ids]
        seen = _seen(record, members, dataset) if members else set()
        of_split = f"of the {len(dataset.splits[split]):,} {split} pictures"
        if found := [each.image.name for each in members if each.digest in record.pictures]:
            names = ", ".join(found[:_SHOWN]) + (", ..." if len(found) > _SHOWN else "")
            raise OsicError(
                f"{name} was trained on {len(found):,} {of_split} of {options.path}: "
                f"{names}\nThe data names that split itself, so leaving them out would change what its score means. "
                f"Use a model that was not trained on them, or take them out of {split} in a copy of the captions."
            )
        if near := sum(each.digest in seen for each in members):
            notes.append(
                f"{name} was trained on near copies of {near:,} {of_split}, which may flatter its scores. "
                "They are scored, since the data names that split."
            )
    return notes


def incomplete_note(model: TrainedModel) -> str:
    name = model.folder.name
    if predates_records(model.recipe.data):
        return (
            f"{name} has no record of the pictures that it was trained on. Only those that its stored split or its "
            "data's fingerprint reveal are left out."
        )
    return f"{name} comes from a model with no record of the pictures that it was trained on, so those may be scored."
