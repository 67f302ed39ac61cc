"""What a run stores about its data, to tell on a resume whether that is still the same."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from osic_jax.data.records import Dataset, Record, by_prompt, prompt_of, size_of


def describe_data(dataset: Dataset) -> dict[str, Any]:
    """Returns each split's counts and digests, for the data set that `check.usable` returns."""
    skipped = {"skipped": dataset.skipped} if dataset.skipped else {}
    merged = {} if dataset.merged is None else {"merged": dataset.merged}
    train = dataset.began_as or describe_split(dataset.splits["train"]) | skipped | merged
    return {"train": train, "val": describe_split(dataset.splits["val"])}


def describe_split(records: Sequence[Record]) -> dict[str, Any]:
    sizes = (size_of(record.image) for record in records)
    prompts = [prompt_of(caption) for record in records for caption in record.captions]
    asked = {"prompts_digest": _digest(prompts), "examples": len(by_prompt(records))} if any(prompts) else {}
    return asked | {
        "images": len(records),
        "captions": sum(len(record.captions) for record in records),
        "captions_digest": _digest([(record.id, record.captions) for record in records]),
        # Sizes survive a copy to another disk, where times don't, and cost no reading.
        "image_sizes_digest": _digest([size for size in sizes if size is not None]),
    }


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
