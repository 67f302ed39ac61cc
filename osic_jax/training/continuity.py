"""How a run follows on: what it inherits from the run it starts from, and what must hold on a resume."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from osic_jax.config import KEYS, Role, Values, bundled_names
from osic_jax.console import say, warn
from osic_jax.data.records import Dataset, ImageFile, Record
from osic_jax.errors import OsicError
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.recipe import Recipe

_PATHS = ("data.path", "data.images", "model.backbone.name", "train.init_from")
_INHERITED_BY_SCST = ("data.", "model.", "decode.")


def with_absolute_paths(values: Values) -> Values:
    """So that a stored config means the same from any directory. Hub ids and `tfds:` names stay as they are."""
    paths = {key: Path(values[key]).expanduser() for key in _PATHS if values.get(key)}
    return values | {key: os.path.abspath(p) for key, p in paths.items() if p.exists() or key == "train.init_from"}


def open_source(values: Values) -> RunFolder:
    """The run at `train.init_from`."""
    source = RunFolder(values["train.init_from"])
    steps = source.checkpoints.steps()
    if not steps:
        name = source.path.name
        first = f"python main.py --config {name}" if name in bundled_names() else "a cross-entropy config"
        raise OsicError(
            f"There is no trained run in {source} to start from. Run {first} first, "
            "or point to another run with --config.train.init_from=RUN."
        )
    if not source.checkpoints.info(steps[-1]).get("finished"):
        warn(f"The run in {source} has not finished. Starting from its best weights so far.")
    return source


def inherit(values: Values, overrides: Values, source: Values) -> Values:
    """The model's shape is the source's. For SCST, so is any data, model or decode key that was left alone."""
    inherited = {}
    for name, key in KEYS.items():
        left_alone = name not in overrides and values[name] == key.default
        if key.role is Role.SHAPE:
            if name in overrides and overrides[name] != source[name]:
                raise OsicError(
                    f"{name}={overrides[name]} doesn't fit the weights that this run starts from, "
                    f"which have {source[name]}. Leave it out."
                )
            if not left_alone and values[name] != source[name]:
                say(f"{name} is {source[name]}, as in the run that this one starts from.")
            inherited[name] = source[name]
        elif left_alone and values["train.objective"] == "scst" and name.startswith(_INHERITED_BY_SCST):
            inherited[name] = source[name]
    return values | inherited


def check_same_config(values: Values, stored: Values, run: RunFolder) -> None:
    changed = [name for name, key in KEYS.items() if key.role is not Role.FREE and values[name] != stored[name]]
    if values["train.epochs"] < stored["train.epochs"]:
        changed.append("train.epochs")
    if changed:
        lines = "".join(f"\n  {name}: {stored[name]!r} in the run, {values[name]!r} now" for name in changed)
        raise OsicError(
            f"{run} holds a run with another config:{lines}\n"
            "Give the run's values to resume it, or another --workdir to start anew."
        )


def _describe(records: Sequence[Record]) -> dict[str, Any]:
    def digest(values: list[Any]) -> str:
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]

    return {
        "images": len(records),
        "captions": sum(len(record.captions) for record in records),
        "captions_digest": digest([(record.id, record.captions) for record in records]),
        # Sizes survive a copy to another disk, where times don't, and cost no reading.
        "image_sizes_digest": digest(
            [os.path.getsize(r.image.name) for r in records if isinstance(r.image, ImageFile)]
        ),
    }


def describe_data(dataset: Dataset) -> dict[str, Any]:
    return {split: _describe(dataset.splits[split]) for split in ("train", "val")}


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
