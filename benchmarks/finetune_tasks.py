"""What fine-tuning gains on three tasks, with one set of defaults.

    python benchmarks/finetune_tasks.py WORKDIR --flickr8k FOLDER --german CSV --coco KARPATHY_JSON [--set KEY=VALUE]

german  Flickr8k's photographs with German captions: a new language.
phrase  200 of Flickr8k's dev photographs, with one caption each that opens with an invented phrase. The model should
        learn the phrase, and describe COCO's val photographs as well as before.
coco    flickr8k-siglip on COCO's training photographs that have five captions by people: a new domain.
"""

import argparse
import csv
import json
import time
from pathlib import Path
from typing import Any

import osic_jax
from osic_jax.cli.process import prepare_for_jax
from osic_jax.config import data_options
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.metrics.scoring import score_captions
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.trained import DEFAULT, open_model
from osic_jax.text.sentences import reattach
from osic_jax.workflows.evaluate import caption_records
from osic_jax.workflows.improvement import read_improvement

PHRASE = "Zorblat archive plate:"


def tune(args: argparse.Namespace, task: str, overrides: dict[str, Any]) -> Path:
    overrides |= {"train.report": False} | dict(setting.split("=", 1) for setting in args.set)
    began = time.monotonic()
    run = osic_jax.train(args.config, args.workdir / task, overrides)
    improvement = read_improvement(RunFolder(run))
    print(f"{task}, {time.monotonic() - began:.0f} s. {improvement.finding}, at step {improvement.step}.", flush=True)
    return run


def german(args: argparse.Namespace) -> None:
    tune(args, "german", {"data.path": args.german, "data.images": args.flickr8k})


def phrase(args: argparse.Namespace) -> None:
    photographs = open_dataset(data_options(args.flickr8k, {})).splits["val"][:200]
    table = args.workdir / "phrase.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        rows = [(Path(each.image.name).resolve(), f"{PHRASE} {reattach(each.captions[0])}") for each in photographs]
        csv.writer(file).writerows([("image", "caption"), *rows])
    run = tune(args, "phrase", {"data.path": table})

    unseen = open_dataset(data_options(args.coco, {})).splits["val"]
    decoding = dict(setting.split("=", 1) for setting in args.set if setting.startswith("decode."))
    for name, model in {"start": DEFAULT, "tuned": run}.items():
        captions = caption_records(open_model(model, overrides=decoding), unseen)
        share = sum(caption.startswith(PHRASE) for caption in captions) / len(captions)
        bare = [caption.removeprefix(PHRASE) for caption in captions]
        cider = score_captions(bare, [record.captions for record in unseen])["CIDEr"]
        print(f"  {name}: {share:.1%} of captions have the phrase, and without it CIDEr is {cider:.1f}.", flush=True)


def by_people(karpathy: Path, fewest: int, out: Path) -> dict[str, Any]:
    """The overrides for a copy without model-labelled captions, nor training images that then have under `fewest`."""
    images = json.loads(karpathy.read_text())["images"]
    for image in images:
        image["sentences"] = [sentence for sentence in image["sentences"] if not sentence.get("model_labelled")]
    out.write_text(json.dumps({"images": [image for image in images if len(image["sentences"]) >= fewest]}))
    return {"data.path": out, "data.images": karpathy.parent}


def coco(args: argparse.Namespace) -> None:
    data = by_people(args.coco, args.fewest, args.workdir / "by_people.json")
    tune(args, "coco", data | ({"train.init_from": "flickr8k-siglip"} if args.config == "finetune" else {}))


def main() -> None:
    tasks = {task.__name__: task for task in (german, phrase, coco)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workdir", type=Path)
    for name in ("--flickr8k", "--german", "--coco"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--only", action="append", choices=tasks)
    parser.add_argument("--config", default="finetune", help="or finetune_vlm, which starts from SmolVLM")
    parser.add_argument("--fewest", type=int, default=5, help="the captions by people that a COCO photograph needs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="config overrides")
    args = parser.parse_args()
    prepare_for_jax()
    args.workdir.mkdir(parents=True, exist_ok=True)
    for name in args.only or tasks:
        tasks[name](args)


if __name__ == "__main__":
    main()
