"""Which pictures an older model was trained on, as far as its stored split and its data's fingerprint tell."""

import contextlib
from dataclasses import replace

from osic_jax.config import DataOptions, is_code
from osic_jax.data.fingerprint import describe_split
from osic_jax.data.records import SPLITS, Record
from osic_jax.data.sources.check import inspect
from osic_jax.data.sources.dataset import open_dataset, with_extra_train
from osic_jax.data.sources.splits import History
from osic_jax.errors import OsicError
from osic_jax.runs.origins import with_origins
from osic_jax.runs.trained import TrainedModel
from osic_jax.runs.trained_on import TrainedOn


def trained_on(model: TrainedModel, in_use: DataOptions | None = None) -> TrainedOn:
    """The model's record. An older model's pictures are looked for in its own data, and in the data `in_use`."""
    record = model.recipe.trained_on
    if record.complete or not model.recipe.predates_records:
        return record
    own = model.trained_with.data
    found: list[Record] = []
    if in_use:
        draw = {"val_fraction": own.val_fraction, "test_fraction": own.test_fraction, "split_seed": own.split_seed}
        with contextlib.suppress(OsicError):
            found += _from_drawn_split(model, replace(in_use, **draw))  # type: ignore[arg-type]
    if own.path and not is_code(own.format) and not (in_use and in_use.path == own.path):
        with contextlib.suppress(OsicError):  # It may be gone.
            found += _from_drawn_split(model, own) or _from_named_split(model, own)
    return record | TrainedOn.of(found)


def with_recovered_record(model: TrainedModel) -> TrainedModel:
    """For an export, which loses the run's split and the way to its data."""
    return replace(model, recipe=replace(model.recipe, trained_on=with_origins(trained_on(model), model)))


def _from_drawn_split(model: TrainedModel, options: DataOptions) -> list[Record]:
    stored = model.history().stored
    dataset = open_dataset(options, History(stored, merges_copies=False))
    if stored is None:
        train = dataset.splits.get("train", [])
        return train if dataset.split_is_ours and _has_fingerprint(model, train) else []
    if not dataset.split_is_ours and not stored.marks:  # Ids alone may match by chance.
        return []
    records = dataset.records
    was = stored.split_by_id()
    former = stored.former_ids(records)
    return [record for record in records if record.id in former and was[former[record.id]] == "train"]


def _from_named_split(model: TrainedModel, options: DataOptions) -> list[Record]:
    """Less the copies of its own val and test pictures, or the model could never be scored on its benchmark."""
    dataset = with_extra_train(open_dataset(options, History(merges_copies=False)), options)
    if not _has_fingerprint(model, dataset.splits.get("train", [])):
        return []
    return inspect(dataset, options, SPLITS, thorough=False).sound["train"]


def _has_fingerprint(model: TrainedModel, train: list[Record]) -> bool:
    was = model.recipe.data["train"]
    skipped = set(was.get("skipped", ()))
    now = describe_split([record for record in train if record.id not in skipped])
    digests = ("captions_digest", "image_sizes_digest")
    return now["images"] == was["images"] and any(now[key] == was.get(key) for key in digests)
