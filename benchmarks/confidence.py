"""How well each candidate for a caption's confidence tells the captions that CHAIR finds an invented object in.

    osic caption --json PICTURES > results.json
    python benchmarks/confidence.py results.json ... --references DATA --chair-objects FILE --chair-synonyms FILE

It prints each one's area under the ROC curve, with a 95% interval by the bootstrap. Chance gives 0.5.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from osic_jax.config import data_options
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.metrics.chair import Chair


def candidates(entry: dict[str, Any]) -> dict[str, float]:
    words = np.array([word["probability"] for word in entry["words"]])
    return {
        "the least probable word": words.min(),
        "the two least probable words": np.sort(words)[:2].prod(),
        "the arithmetic mean of the words": words.mean(),
        "the geometric mean of the words and the end": entry["log_prob"] / (len(words) + 1),
        "the whole caption": entry["log_prob"],
        "the confidence, which has the picture's familiarity too": entry["confidence"],
    }


def area(confidence: np.ndarray, is_wrong: np.ndarray) -> float:
    """The chance that a right caption is ranked above a wrong one."""
    return (np.sign(confidence[~is_wrong, None] - confidence[is_wrong]).mean() + 1) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    for name in ("--references", "--chair-objects", "--chair-synonyms"):
        parser.add_argument(name, type=Path, required=True)
    args = parser.parse_args()
    chair = Chair(args.chair_objects, args.chair_synonyms)
    splits = open_dataset(data_options(args.references, {})).splits.values()
    records = {Path(record.image.name).name: record for split in splits for record in split}
    for file in args.results:
        entries = json.loads(file.read_text())
        found = [records[Path(entry["image"]).name] for entry in entries]
        labels = chair.labels([record.id for record in found], [record.image.name for record in found])
        tally = chair.score([entry["caption"] for entry in entries], [r.captions for r in found], labels)["CHAIRs"]
        is_wrong = tally.counts[:, 0] > 0
        draws = np.random.default_rng(0).integers(len(entries), size=(1000, len(entries)))
        print(f"{file}: {is_wrong.sum()} of {len(entries)} captions invent an object.")
        for name in candidates(entries[0]):
            values = np.array([candidates(entry)[name] for entry in entries])
            low, high = np.quantile([area(values[draw], is_wrong[draw]) for draw in draws], [0.025, 0.975])
            print(f"  {area(values, is_wrong):.2f} ({low:.2f} to {high:.2f})  {name}")


if __name__ == "__main__":
    main()
