"""A run's data: the same as when it began, and with no picture in val that its starting model was trained on."""

from typing import Any

from osic_jax.config import DataOptions
from osic_jax.console import say, warn
from osic_jax.data.records import Dataset
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.splits import History
from osic_jax.errors import OsicError
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.origins import with_origins
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.recovery import trained_on
from osic_jax.runs.trained import TrainedModel
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.workflows.unseen import incomplete_note, refuse_change_of_named_split


def inherited_record(source: TrainedModel, options: DataOptions) -> TrainedOn:
    record = trained_on(source, options)
    if not record.complete:
        warn(incomplete_note(source.folder.name, source.recipe.predates_records))
    return with_origins(record, source)


def open_training_data(options: DataOptions, history: History) -> Dataset:
    dataset = open_dataset(options, history, download=True)
    say(f"Reading {', '.join(map(str, dataset.files[:3])) or options.path} as {dataset.format}.")
    for name in ("train", "val"):
        if name not in dataset.splits:
            raise OsicError(f"{options.path} has no {name} images. `check-data` shows what was found.")
    return dataset


def check_held_out(source: TrainedModel, inherited: TrainedOn, dataset: Dataset, options: DataOptions) -> None:
    """A drawn split has none of the source's pictures, but one that the data names may."""
    name = source.folder.name
    refuse_change_of_named_split(name, inherited, dataset.splits["val"], dataset, options)
    if seen := sum(record.digest in inherited.digests for record in dataset.splits.get("test", ())):
        warn(f"{name} was trained on {seen:,} of the test pictures, so `eval` will refuse that split.")


def check_same_data(data: dict[str, Any], stored: Recipe, run: RunFolder) -> None:
    for split, now in data.items():
        was = stored.data[split]
        if now == was:
            continue
        if (now["images"], now["captions"]) != (was["images"], was["captions"]):
            what = "had {images:,} images and {captions:,} captions".format(**was)
            what += ", and now has {images:,} and {captions:,}".format(**now)
        elif now["captions_digest"] != was["captions_digest"]:
            what = "has other captions or ids"
        else:
            what = "has other image files"
        raise OsicError(
            f"The data has changed since the run in {run} began: the {split} split {what}.\n"
            f"Restore it, or train on the new data in another --workdir with --config.train.init_from={run}."
        )
