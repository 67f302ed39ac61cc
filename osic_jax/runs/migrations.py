"""Brings what an older release stored up to today's format, as it is read. The files stay as they are.

Format 2 added config keys, components, sub-words, a backbone's pixel statistics, and marks of a split's pictures.
Format 3 added config keys, language models, the pictures that were trained on, a backbone's resizing filter, and each
image's share of the added scores. It also keeps frozen weights in a file of their own, and renames a checkpoint's live
weights.
Format 4 added config keys, the score that ranks a checkpoint, perceptual hashes, the settings of stored scores,
and the spread of the training pictures' features.
It has no cuDNN attention, and frozen weights keep the type that they came in.

A config key or a backbone's field that a file lacks takes its default, which is what the older release did.
What an older release didn't store about its data is guessed here too.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from osic_jax.config import DataOptions, is_code
from osic_jax.data.fingerprint import describe_split
from osic_jax.data.records import SPLITS, Dataset, Record
from osic_jax.data.sources.check import inspect
from osic_jax.data.sources.dataset import open_dataset, with_extra_train
from osic_jax.data.sources.folders import JPEG_START
from osic_jax.data.sources.splits import History
from osic_jax.errors import OsicError
from osic_jax.runs.trained_on import TrainedOn

if TYPE_CHECKING:
    from osic_jax.runs.trained import TrainedModel

# Covers a whole run, export or sweep: checkpoints, logs and scores too.
FORMAT_VERSION = 4
LIVE_WEIGHTS = "live_weights"  # Where a checkpoint's model is a moving average, the optimiser's item has these too.

# By file: the fields that later formats added, with what they amount to in an older one.
_ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "split.json": {"marks": {}, "digests": {}},
    "per_image.json": {"ratios": {}},
    "trained_on.json": {"hashes": ""},
}


def migrate_document(name: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the fields that the JSON file of this name lacks."""
    if name == "scores.json":  # Of all the settings, it knew these.
        settings = {f"decode.{key}": stored.get(key) for key in ("beam_size", "length_penalty")}
        return {"settings": settings | {"data.path": stored.get("data")}, "references_digest": None, **stored}
    if name == "config.json" and isinstance(fields := stored.get("language_model"), dict) and "multimodal" in fields:
        fields = dict(fields)  # Format 3 told its two families apart by that flag.
        return {**stored, "language_model": fields | {"family": "idefics3"} if fields.pop("multimodal") else fields}
    return _ADDED_FIELDS.get(name, {}) | dict(stored)


def migrate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Older releases read no prompts from the data. Their cuDNN attention computed the same as XLA's."""
    attention = {"train.attention": "xla"} if values.get("train.attention") == "cudnn" else {}
    return {"data.prompt_column": "none", **values, **attention}


def migrate_checkpoint_info(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Before format 3 a checkpoint held the frozen weights itself, and before format 4 CIDEr alone ranked it."""
    info = dict(stored)
    return {"frozen": None, "score": info.get("cider"), "judged_by": "cider"} | info


def migrate_optimiser(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 kept the live weights under the name of the average that had taken their place."""
    optimiser = dict(stored)
    if "average" in optimiser:
        optimiser[LIVE_WEIGHTS] = optimiser.pop("average")["params"]
    return optimiser


def may_have_record(export: Mapping[str, Any]) -> bool:
    """Returns whether the export with this `export.json` is new enough to have a `trained_on.json`."""
    return export["format_version"] not in (1, 2)


def predates_records(data: Mapping[str, Any]) -> bool:
    """Returns whether training began before format 3, which merged copies and kept a record of its pictures.

    `data` is the model's fingerprint. A run that has been resumed since is stored in today's format, and keeps that.
    """
    return "merged" not in data["train"]


def guess_skipped(dataset: Dataset, options: DataOptions, data: Mapping[str, Any]) -> list[set[int | str]]:
    """Returns sets of the training ids that a run may have skipped, since format 1 stored no list of them."""
    if not predates_records(data) or "train" not in dataset.splits:
        return []
    findings = inspect(dataset, options, SPLITS, thorough=False)
    # It knew a copy by its bytes alone, and took any JPEG with both its ends for sound.
    copies = {record.id for record, twin in findings.twins if record.image.read() == twin.image.read()}
    damaged = {record.id for record in findings.unreadable}
    overlooked = {record.id for record in findings.unreadable if _has_both_ends(record)}
    return [copies | damaged, copies | (damaged - overlooked), copies]


def _has_both_ends(record: Record) -> bool:
    with contextlib.suppress(Exception):
        return (data := record.image.read()).startswith(JPEG_START) and data.endswith(b"\xff\xd9")
    return False


def trained_on(model: "TrainedModel", in_use: DataOptions | None = None) -> TrainedOn:
    """Returns the model's record. An older model's pictures are sought in its own data, and in that `in_use`."""
    record = model.recipe.trained_on
    if record.complete or not predates_records(model.recipe.data):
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


def _from_drawn_split(model: "TrainedModel", options: DataOptions) -> list[Record]:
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


def _from_named_split(model: "TrainedModel", options: DataOptions) -> list[Record]:
    """Returns train less the copies of held-out pictures, or the model could never be scored on its benchmark."""
    dataset = with_extra_train(open_dataset(options, History(merges_copies=False)), options)
    if not _has_fingerprint(model, dataset.splits.get("train", [])):
        return []
    return inspect(dataset, options, SPLITS, thorough=False).sound["train"]


def _has_fingerprint(model: "TrainedModel", train: list[Record]) -> bool:
    was = model.recipe.data["train"]
    skipped = set(was.get("skipped", ()))
    now = describe_split([record for record in train if record.id not in skipped])
    digests = ("captions_digest", "image_sizes_digest")
    return now["images"] == was["images"] and any(now[key] == was.get(key) for key in digests)
