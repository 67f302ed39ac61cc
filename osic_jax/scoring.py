"""Scores that can go in a paper: from raw captions, or from a results file and a data set."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from osic_jax.console import say, warn
from osic_jax.data.dataset import DataOptions, open_dataset
from osic_jax.data.records import Dataset, Record
from osic_jax.data.text import tokenize
from osic_jax.errors import OsicError
from osic_jax.metrics import official
from osic_jax.metrics.java import JavaError
from osic_jax.metrics.results_file import Result, read_results

_RESAMPLES = 2000
_MOST_NAMED = 10


def score_captions(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Any]:
    """pycocoevalcap's scores x100, for one raw caption and any number of raw references an image.

    Where Java is missing, fails or hangs, a warning says so, METEOR is None and "tokenizer" may be "osic".
    """
    if len(captions) != len(references):
        raise ValueError(f"got {len(captions)} captions for {len(references)} images")
    if len(captions) == 0 or any(isinstance(truths, str) or len(truths) == 0 for truths in references):
        raise ValueError("scoring needs at least one image, and a list of references for each")
    tokenizer, candidates, flat = _tokenize(captions, list(chain.from_iterable(references)))
    if not any(flat):
        raise OsicError("The references hold no words, so there is nothing to score against. Check the data.")
    if empty := candidates.count(""):
        warn(f"{empty:,} of {len(candidates):,} captions have no words, and score 0.")
    remaining = iter(flat)
    truths = [list(islice(remaining, len(raw))) for raw in references]

    cider = 100 * official.cider_by_image(candidates, truths)
    if len(cider) == 1:
        warn("CIDEr is 0 for a single image, because its word weights come from the scored set.")
    return {
        **{f"BLEU-{n}": 100 * score for n, score in enumerate(official.bleu(candidates, truths), 1)},
        "METEOR": _meteor(candidates, truths) if tokenizer == "ptb" else None,
        "ROUGE-L": 100 * official.rouge_l(candidates, truths),
        "CIDEr": float(cider.mean()),
        "CIDEr-95%": _bootstrap_interval(cider) if len(cider) > 1 else None,
        "images": len(captions),
        "tokenizer": tokenizer,
    }


def _tokenize(captions: Sequence[str], references: Sequence[str]) -> tuple[str, list[str], list[str]]:
    try:
        candidates, truths = official.ptb_tokenize(captions), official.ptb_tokenize(references)
    except JavaError as error:
        warn(f"{error}, so METEOR is null and the other scores use our tokenizer. Install Java for both.")
        candidates, truths = (
            [" ".join(tokenize(official.one_line(text))) for text in texts]
            for texts in (captions, references)
        )
        return "osic", candidates, truths
    pairs = zip(chain(captions, references), chain(candidates, truths), strict=True)
    if harmed := [raw for raw, words in pairs if not raw.isascii() and _letters(words) < _letters(raw)]:
        warn(f"pycocoevalcap's tokenizer drops letters from {len(harmed):,} captions, such as {harmed[0]!r}.")
    return "ptb", candidates, truths


def _letters(text: str) -> int:
    """How many letters and marks there are from Greek on, less the selectors that follow emoji."""
    return sum(c > "\u036f" and c != "\ufe0f" and unicodedata.category(c)[0] in "LM" for c in text.lower())


def _meteor(candidates: Sequence[str], truths: Sequence[Sequence[str]]) -> float | None:
    say("Computing METEOR, which is slow to start.")
    try:
        return 100 * official.meteor(candidates, truths)
    except JavaError as error:
        warn(f"{error}, so METEOR is null. It needs about 1.2 GB of free memory.")
        return None


def _bootstrap_interval(scores: Float[np.ndarray, "n"]) -> list[float]:
    """The middle 95% of the mean over resampled images. Sorting makes it independent of their order."""
    rng, scores = np.random.default_rng(0), np.sort(scores)
    means = [rng.choice(scores, len(scores)).mean() for _ in range(_RESAMPLES)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def score_results(
    path: Path, options: DataOptions, split: str | None = None, subset: bool = False
) -> dict[str, Any]:
    """Scores a COCO results file. It must cover whole splits unless `subset` is set.

    `split` is a split's name or "all", and is inferred if None. The result says under "split" what was
    scored, and under "missing_images" how much of it was left out.
    """
    results = read_results(path)
    dataset = open_dataset(options)
    captions = _match(results, list(chain.from_iterable(dataset.splits.values())), path, options.path)
    names = _choose_splits(dataset, set(captions), split, options.path)
    label = "all" if len(names) == len(dataset.splits) and split in (None, "all") else "+".join(names)
    expected = [record for name in names for record in dataset.splits[name]]
    scope = options.path if label == "all" else f"the {label} split of {options.path}"

    scored = [record for record in expected if record.id in captions]
    if not scored:
        raise OsicError(f"{path} has no caption for any image of {scope}. Check --split.")
    missing = [record.id for record in expected if record.id not in captions]
    if missing:
        share = f"{len(missing):,} of the {len(expected):,} images of {scope}"
        gap = f"{path} is missing {share}: {_some(missing)}."
        if not subset:
            choose = " or choose one split with --split," if len(names) > 1 and split is None else ""
            raise OsicError(f"{gap}\nCaption them,{choose} or pass --subset to score only the rest.")
        warn(f"{gap} These scores are for the other {len(scored):,} only.")
    if len(scored) < len(captions):
        warn(f"Left out {len(captions) - len(scored):,} results for images outside {scope}.")
    if dataset.split_is_ours and label != "all":
        warn(f"{options.path} has no validation split of its own, so this uses training's seeded splits.")
    if bare := [record.id for record in scored if not record.captions]:
        raise OsicError(f"{options.path} has no reference caption for {_some(bare)}. Add one for each.")
    scores = score_captions(
        [captions[record.id] for record in scored], [record.captions for record in scored]
    )
    return scores | {"split": label, "missing_images": len(missing)}


def _choose_splits(dataset: Dataset, ids: set[int | str], split: str | None, source: str) -> list[str]:
    if split == "all":
        return list(dataset.splits)
    if split is not None:
        if split not in dataset.splits:
            raise OsicError(
                f"{source} has no {split} split. Pass --split {' or '.join(dataset.splits)} or all."
            )
        return [split]
    touched = [name for name, records in dataset.splits.items() if any(r.id in ids for r in records)]
    # Of a split that we drew, only results from `eval` are likely to be meant. Any others lack images.
    if dataset.split_is_ours and touched not in (["val"], ["test"]):
        return list(dataset.splits)
    return touched


def _match(
    results: Sequence[Result], records: Sequence[Record], path: Path, source: str
) -> dict[int | str, str]:
    """Each result's caption under the id of its record."""
    find = _finder(records)
    found = [(result, find(result.image_id)) for result in results]
    captions = {ids[0]: result.caption for result, ids in found if len(ids) == 1}
    counts = Counter(ids[0] for _, ids in found if len(ids) == 1)
    faults = []
    if unknown := [result.image_id for result, ids in found if not ids]:
        faults.append(
            f"{path} has unknown ids, which {source} lacks: {_some(unknown)}. "
            f"Use the data set's ids or file names, such as {records[0].id}."
        )
    if unclear := [(result.image_id, ids) for result, ids in found if len(ids) > 1]:
        faults.append(
            f"{path} has file names that fit several images: {_some(name for name, _ in unclear)}. "
            f"Use the data set's ids: the first is one of {_some(unclear[0][1])}."
        )
    if repeated := [image_id for image_id, count in counts.items() if count > 1]:
        faults.append(f"{path} has duplicate ids: {_some(repeated)}. Keep one caption an image.")
    if faults:
        raise OsicError("\n".join(faults))
    return captions


def _finder(records: Sequence[Record]) -> Callable[[str], list[int | str]]:
    """Looks a result's id up as a record's id, else as its file name, else as that name less its suffix."""
    by_id: defaultdict[str, list[int | str]] = defaultdict(list)
    by_name: defaultdict[str, list[int | str]] = defaultdict(list)
    by_stem: defaultdict[str, list[int | str]] = defaultdict(list)
    for record in records:
        name = _base_name(record.image.name)
        by_id[_plain(str(record.id))].append(record.id)
        by_name[name].append(record.id)
        if isinstance(record.id, str):  # Beside numeric ids, a numeric stem could be another image's id.
            by_stem[name.rpartition(".")[0]].append(record.id)

    def find(image_id: str) -> list[int | str]:
        key = _plain(image_id)
        parts = key.split("/")
        # An id may be a path inside the data set, and the result a longer path to the same file.
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        places = [*((by_id, tail) for tail in tails), (by_name, parts[-1]), (by_stem, key)]
        if key.isdecimal():
            places.append((by_id, key.lstrip("0") or "0"))
        return next((table[name] for table, name in places if name in table), [])

    return find


def _plain(name: str) -> str:
    """The same on Windows, which has backslashes, and on macOS, which decomposes accents."""
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/"))


def _base_name(name: str) -> str:
    return _plain(name).rpartition("/")[2]


def _some(ids: Iterable[int | str]) -> str:
    names = list(dict.fromkeys(map(str, ids)))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
