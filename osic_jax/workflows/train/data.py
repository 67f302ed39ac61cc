"""A run's data: the same as when it began, and with no picture in val that its starting model was trained on."""

from typing import Any

from osic_jax.config import DataOptions
from osic_jax.console import say, warn
from osic_jax.data.records import Dataset
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.dataset import open_dataset, with_extra_train
from osic_jax.data.sources.splits import History
from osic_jax.errors import OsicError
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.migrations import guess_skipped, trained_on
from osic_jax.runs.origins import with_origins
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import TrainedModel
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.workflows.unseen import check_named_splits, incomplete_note


def inherited_record(source: TrainedModel, options: DataOptions) -> TrainedOn:
    record = trained_on(source, options)
    if not record.complete:
        warn(incomplete_note(source))
    return with_origins(record, source)


def open_training_data(options: DataOptions, history: History) -> Dataset:
    dataset = open_dataset(options, history, download=True)
    say(f"Reading {', '.join(map(str, dataset.files[:3])) or options.path} as {dataset.format}.")
    for name in ("train", "val"):
        if name not in dataset.splits:
            raise OsicError(f"{options.path} has no {name} images. `check-data` shows what was found.")
    return dataset


def resumed_data(found: Dataset, options: DataOptions, stored: Recipe) -> Dataset:
    """Returns the usable data of a run that resumes, with train as it began."""
    dataset = with_extra_train(found, options, download=True)
    return usable(dataset, options, ("train", "val"), stored.data, guess_skipped(dataset, options, stored.data))


def check_held_out(source: TrainedModel, inherited: TrainedOn, dataset: Dataset, options: DataOptions) -> None:
    """Checks a split that the data names for the source's pictures. A drawn split has none of them."""
    name = source.folder.name
    for note in check_named_splits(name, inherited, dataset.splits["val"], dataset, options):
        warn(note)
    if seen := sum(record.digest in inherited.pictures for record in dataset.splits.get("test", ())):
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
        elif now.get("prompts_digest") != was.get("prompts_digest"):
            what = "has other prompts"
        else:
            what = "has other image files"
        raise OsicError(
            f"The data has changed since the run in {run} began: the {split} split {what}.\n"
            f"Restore it, or train on the new data in another --workdir with --config.train.init_from={run}."
        )
