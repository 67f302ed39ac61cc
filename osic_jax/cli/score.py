"""`osic score`"""

import argparse
from pathlib import Path

from osic_jax.cli.options import add_metrics, add_tokenizer, extra_metrics
from osic_jax.cli.printing import print_scores
from osic_jax.data.records import SPLITS
from osic_jax.files import expand_home


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", type=Path, metavar="RESULTS", help='a JSON list of {"image_id": ..., "caption": ...}, or a table'
    )
    parser.add_argument("--references", metavar="PATH", help="a data set; without one, only the match is scored")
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

    options = data_options(args.references or "", args.overrides)
    metrics = extra_metrics(args)
    scores = score_results(expand_home(args.results), options, args.split, args.subset, metrics, args.tokenizer)
    print_scores(scores, args.json)
    return 0
