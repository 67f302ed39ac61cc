"""Brings what an older release stored up to today's format, as it is read. The files stay as they are.

Format 2 added config keys, components, sub-words, a backbone's pixel statistics, and marks of a split's pictures.
Format 3 added config keys, language models, the pictures that were trained on, a backbone's resizing filter, and each
image's share of the added scores. It also keeps frozen weights in a file of their own, and renames a checkpoint's live
weights.
Format 4 added config keys, and the score that ranks a checkpoint. It has no cuDNN attention.

A config key or a backbone's field that a file lacks takes its default, which is what the older release did.
"""

from collections.abc import Mapping
from typing import Any

# Covers a whole run, export or sweep: checkpoints, logs and scores too.
FORMAT_VERSION = 4
LIVE_WEIGHTS = "live_weights"  # Where a checkpoint's model is a moving average, the optimiser's item has these too.

# By file: the fields that later formats added, with what they amount to in an older one.
_ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "split.json": {"marks": {}, "digests": {}},
    "per_image.json": {"ratios": {}},
}


def migrate_document(name: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """`name` is that of the JSON file."""
    return _ADDED_FIELDS.get(name, {}) | dict(stored)


def migrate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces cuDNN's attention, which computed the same as XLA's."""
    return dict(values) | ({"train.attention": "xla"} if values.get("train.attention") == "cudnn" else {})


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
