"""Shows a demo run's captions of unseen scenes, and counts those that are true of their scene.

    python benchmarks/demo_truth.py runs/demo_scst

Needs that run's `eval` first. Exits with 1 if fewer than 9 in 10 are true.
"""

import json
import re
import sys
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.shapes import COLOURS, SHAPES, Scene, scenes

SHOWN = 6
_THING = rf"a (?:single )?((?:{'|'.join(COLOURS)}) (?:{'|'.join(SHAPES)}))"
# What a phrase between two things claims: the layout, and whether the left or upper one is named first.
_RELATIONS = {
    "to the left of": ("row", True),
    "to the right of": ("row", False),
    "next to": ("row", None),
    "beside": ("row", None),
    "above": ("column", True),
    "over": ("column", True),
    "below": ("column", False),
    "under": ("column", False),
    "and": (None, None),
}


def is_true_of(scene: Scene, caption: str) -> bool:
    """True for a whole sentence that names every thing in the scene, and says nothing false."""
    between = "|".join(_RELATIONS)
    match = re.fullmatch(rf"(?:there is |a picture of )?{_THING}(?: on its own| ({between}) {_THING})?", caption)
    if not match:
        return False
    first, relation, second = match.groups()
    if relation is None:
        return scene.things == (first,)
    layout, in_order = _RELATIONS[relation]
    orders = {True: [(first, second)], False: [(second, first)], None: [(first, second), (second, first)]}
    return layout in (None, scene.layout) and scene.things in orders[in_order] and "single" not in caption


def main(workdir: Path) -> int:
    results = json.loads((workdir / "eval/test/captions.json").read_bytes())
    records = {record.id: record for record in open_dataset(DataOptions("demo:shapes")).splits["test"]}
    described = {f"{number}.png": scene for number, (_, scene) in enumerate(scenes())}
    verdicts = [is_true_of(described[result["image_id"]], result["caption"]) for result in results]
    for result, is_true in zip(results[:SHOWN], verdicts, strict=False):
        record = records[result["image_id"]]
        print(f"\n{record.image.name}\n  model       {result['caption']}  ({'true' if is_true else 'false'})")
        print("  references  " + "\n              ".join(record.captions))
    print(f"\n{sum(verdicts)} of {len(verdicts)} captions of unseen scenes are true of their scene.")
    return int(sum(verdicts) < 0.9 * len(verdicts))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
