"""`osic eval`"""

import argparse

from osic_jax.cli.options import ENSEMBLE, add_decoding, add_metrics, add_model, decoding_overrides, extra_metrics
from osic_jax.cli.printing import print_scores
from osic_jax.cli.process import prepare_for_jax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, ENSEMBLE)
    parser.add_argument(
        "--split",
        choices=("val", "test", "all"),
        help="default: test, or else val; all if the data names no split and is new to the model",
    )
    add_decoding(parser)
    add_metrics(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "--config.KEY=VALUE overrides a data.* or decode.* key."


def run(args: argparse.Namespace) -> int:
    prepare_for_jax()
    from osic_jax.workflows.evaluate import evaluate

    overrides = decoding_overrides(args)
    scores = evaluate(
        args.model, args.split, args.checkpoint, overrides, metrics=extra_metrics(args), trust_code=args.trust_code
    )
    print_scores(scores, args.json)
    return 0
