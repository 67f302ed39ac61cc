"""`score`: rates a results file against a data set's captions."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from osic_jax.cli.options import add_metrics, add_tokenizer, extra_metrics
from osic_jax.data.records import SPLITS
from osic_jax.files import expand_home
from osic_jax.metrics import SCORES, own_scores

_DETAILS = {
    "bad_endings": ("bad endings", "{:.1f}%"),
    "mean_length": ("mean length", "{:.1f}"),
    "distinct_words": ("distinct words", "{:,.0f}"),
    "novel_captions": ("novel captions", "{:.1f}%"),
    "split": ("split", "{}"),
    "images": ("images", "{:,}"),
    "missing_images": ("missing images", "{:,}"),
    "beam_size": ("beam size", "{}"),
    "checkpoint": ("checkpoint", "{}"),
    "step": ("step", "{}"),
    "tokenizer": ("tokenizer", "{}"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", type=Path, metavar="RESULTS", help='a JSON list of {"image_id": ..., "caption": ...}, or a table'
    )
    parser.add_argument("--references", required=True, metavar="PATH", help="a data set's folder or its captions file")
    parser.add_argument(
        "--split",
        choices=(*SPLITS, "all"),
        help="the split to score (default: the ones that the results cover)",
    )
    parser.add_argument("--subset", action="store_true", help="score even if images of the split are missing")
    add_metrics(parser)
    add_tokenizer(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, unrounded")


def run(args: argparse.Namespace) -> int:
    from osic_jax.config import data_options
    from osic_jax.workflows.score import score_results

    options = data_options(args.references, args.overrides)
    metrics = extra_metrics(args)
    scores = score_results(expand_home(args.results), options, args.split, args.subset, metrics, args.tokenizer)
    print_scores(scores, args.json)
    return 0


def format_score(name: str, value: float | None, sign: str = "") -> str:
    return (
        "n/a"
        if value is None
        else format(value, sign + (".1f" if name in (*SCORES, "SPICE", "CHAIRs", "CHAIRi") else ".4g"))
    )


def print_scores(scores: Mapping[str, Any], as_json: bool) -> None:
    from osic_jax.console import printable

    if as_json:
        print(json.dumps(dict(scores), allow_nan=False))
        return
    rows = {name: format_score(name, scores[name]) for name in SCORES}
    added = own_scores(scores)
    rows |= {name: format_score(name, scores[name]) for name in added if name not in _DETAILS}
    for name in rows:
        if interval := scores.get(f"{name}-95%"):
            rows[name] += "  (95% interval {} to {})".format(*(format_score(name, end) for end in interval))
    rows = {printable(name): text for name, text in rows.items()}
    for key, (label, form) in _DETAILS.items():
        if key in added or (scores.get(key) is not None and (key != "missing_images" or scores[key])):
            rows[label] = "n/a" if scores[key] is None else form.format(scores[key])
    width = max(map(len, rows))
    print("\n".join(f"{label:<{width}}  {value}" for label, value in rows.items()), *scores["notes"], sep="\n")
