"""Splits data that has no val split: as a run stored it, or by a draw from a seed."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from osic_jax.config import DataOptions
from osic_jax.data.records import SPLITS, DataFault, Dataset, Record
from osic_jax.data.sources.copies import as_named
from osic_jax.data.sources.stored_split import StoredSplit
from osic_jax.errors import OsicError

MOST_DRAWN = 5000  # For val, and again for test.


@dataclass(frozen=True)
class History:
    """What a model has to do with the data that is opened for it."""

    stored: StoredSplit | None = None  # Its pictures keep their split.
    inherited: bool = False  # `stored` is another run's, so new pictures are drawn too.
    trained_on: Collection[str] = frozenset()  # The digests of pictures that must not be drawn.
    merges_copies: bool = True  # Older runs took each copy for a picture, and their data is read as they read it.


def settle(dataset: Dataset, options: DataOptions, history: History, shares: Mapping[str, float]) -> None:
    """Moves records from train, where they all are at first, into val and test."""
    pool = dataset.splits.pop("train")
    was = history.stored.split_by_id() if history.stored else {}
    former = history.stored.former_ids(as_named([*pool, *dataset.splits.get("test", [])])) if history.stored else {}
    split_of: dict[int | str, str] = {}
    for record in pool:
        if record.digest in history.trained_on:
            split_of[record.id] = "train"
        elif known := [was[former[copy.id]] for copy in as_named([record]) if copy.id in former]:
            split_of[record.id] = min(known, key=SPLITS.index)
    trained = sum(split == "train" for split in split_of.values())

    present = set(former.values())
    if present and not history.inherited and 2 * len(present) >= len(was):
        # The run's own data, perhaps grown. Its scores stay comparable only if new images go to train.
        for key, split in was.items():
            if split != "train" and key not in present:
                dataset.problems.append(DataFault(key, f"was in the run's {split} split and is no longer in the data"))
    else:
        # A picture that is still there several times is a placeholder, which would make a poor score.
        uses = Counter(record.digest for record in pool if record.digest and history.merges_copies)
        free = [record for record in pool if record.id not in split_of and uses[record.digest] < 2]
        split_of |= _draw(free, len(pool), Counter(split_of.values()), shares, options.split_seed)
        is_the_same_split = len(was) == len(present) == len(pool)
        if trained and not is_the_same_split:
            dataset.notes.append(f"Pictures kept out of val and test, since they were trained on: {trained:,}.")

    for record in pool:
        dataset.splits.setdefault(split_of.get(record.id, "train"), []).append(record)
    if trained and "val" not in dataset.splits and (history.inherited or "test" not in dataset.splits):
        raise OsicError(
            f"The model was trained on {trained:,} of the {len(pool):,} pictures of {options.path}, which leaves none "
            "to score it on. Add pictures that it has not seen, or use a model that was not trained on these."
        )


def _draw(
    free: Sequence[Record], total: int, sizes: Mapping[str, int], shares: Mapping[str, float], seed: int
) -> dict[int | str, str]:
    """Fills each split from its size up to its share of `total`, with records of `free`."""
    groups: dict[int | str, list[Record]] = {}
    for record in free:
        groups.setdefault(record.group or record.id, []).append(record)

    def lot(key: int | str) -> bytes:
        # Of the id alone, so that the order of the rows doesn't matter, and captions without their images draw alike.
        return hashlib.sha256(f"{seed}:{key}".encode(errors="backslashreplace")).digest()

    # A missing or damaged training image is skipped, whereas such an evaluation image would stop the run.
    order = [groups[key] for key in sorted(groups, key=lot)]
    order = [group for group in order if all(record.digest for record in group)] or order
    if len(free) + sizes["val"] + sizes["test"] == total:
        order = order[:-1]  # Something must be left to train on.
    targets = {split: min(max(round(total * share), split == "val"), MOST_DRAWN) for split, share in shares.items()}
    lacking = {split: target - sizes[split] for split, target in targets.items()}
    drawn: dict[int | str, str] = {}
    for group in order:
        split = next((split for split, count in lacking.items() if count > 0), None)
        if split is None:
            break
        lacking[split] -= len(group)
        drawn |= {record.id: split for record in group}
    return drawn
