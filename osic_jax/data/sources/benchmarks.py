"""Recognises the paper's data sets, to say when a copy is not split as the paper's is."""

import os
import re
from dataclasses import dataclass

from osic_jax.data.records import SPLITS, Dataset
from osic_jax.data.sources.copies import as_named


@dataclass(frozen=True)
class _Benchmark:
    name: str
    sizes: tuple[int, int, int]
    image_name: str
    # Anyone's photographs may have such names, so the path or the number of images has to agree.
    path_hint: str
    totals: tuple[int, ...]
    mend: str


_BENCHMARKS = (
    _Benchmark(
        "COCO",
        (113_287, 5_000, 5_000),
        r"(COCO_[a-z]+\d{4}_)?\d{12}\.jpg",
        r"coco|(train|val)201[47]",
        (123_287,),
        "Karpathy's dataset_coco.json",
    ),
    _Benchmark(
        "Flickr8k",
        (6_091, 1_000, 1_000),
        r"\d+_[0-9a-f]{10}\.jpg",
        r"flicke?r.?8k",
        (8_000, 8_091),
        "Flickr8k.token.txt with its three lists of images",
    ),
    _Benchmark(
        "Flickr30k",
        (29_000, 1_014, 1_000),
        r"\d+\.jpg",
        r"flicke?r.?30k|results_20130124",
        (31_014, 31_783),
        "Karpathy's dataset_flickr30k.json",
    ),
)


def split_note(dataset: Dataset) -> str | None:
    sizes = tuple(len(as_named(dataset.splits.get(split, ()))) for split in SPLITS)
    names = [record.image.name for records in dataset.splits.values() for record in records[:20]]
    paths = " ".join(map(os.path.abspath, [*dataset.files, *names[:1]]))
    for benchmark in _BENCHMARKS:
        if not all(re.fullmatch(benchmark.image_name, os.path.basename(name)) for name in names):
            continue
        if sum(sizes) not in benchmark.totals and not re.search(benchmark.path_hint, paths, re.IGNORECASE):
            continue
        if sizes == benchmark.sizes and not dataset.split_is_ours:
            return None
        here, paper = (" / ".join(f"{size:,}" for size in triple) for triple in (sizes, benchmark.sizes))
        cause = "its split is drawn at random" if dataset.split_is_ours else "its split sizes differ"
        return (
            f"This looks like {benchmark.name}, but {cause}: train / val / test have {here} images here and "
            f"{paper} in the paper. To compare with the paper, use {benchmark.mend}."
        )
    return None
