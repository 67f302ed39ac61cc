"""`osic compare`"""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from osic_jax.cli.options import MODEL, add_decoding, add_metrics, add_tokenizer, decoding_overrides, extra_metrics
from osic_jax.cli.printing import format_score, print_table
from osic_jax.cli.process import prepare_for_jax
from osic_jax.data.records import SPLITS
from osic_jax.errors import OsicError
from osic_jax.metrics import SCORES, format_p, own_scores

_AGAINST = ("Difference", "95% interval", "p")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help=f"a results file, or {MODEL}")
    parser.add_argument("others", nargs="+", metavar="OTHER", help="each is compared with the baseline")
    parser.add_argument("--references", metavar="PATH", help="a data set (default: that of the first run)")
    parser.add_argument(
        "--split",
        choices=(*SPLITS, "all"),
        help="default: what the results files cover; without any, as in eval",
    )
    parser.add_argument("--subset", action="store_true", help="compare even if all files lack the same images")
    parser.add_argument(
        "--name", nargs="+", action="extend", metavar="LABEL", help="a label for each row, in order (default: as given)"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="what to ask of those models that take a prompt")
    add_decoding(parser)
    add_metrics(parser)
    add_tokenizer(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object, unrounded")
    form.add_argument("--latex", action="store_true", help="print a LaTeX tabular")
    parser.epilog = "--config.KEY=VALUE overrides a data.* key, or every model's decode.* key."


def run(args: argparse.Namespace) -> int:
    from osic_jax.workflows.compare import compare, is_results_file
    from osic_jax.workflows.latex import tabular

    names = [args.baseline, *args.others]
    labels = args.name or names
    if len(labels) != len(names):
        raise OsicError(f"--name needs one label for each of the {len(names)} rows, and was given {len(labels)}.")
    if not all(map(is_results_file, names)):
        prepare_for_jax()
    flags = {"data.path": args.references, "model.decoder.prompt": args.prompt}
    found = compare(
        names,
        decoding_overrides(args) | {key: value for key, value in flags.items() if value},
        split=args.split,
        subset=args.subset,
        checkpoint=args.checkpoint,
        metrics=extra_metrics(args),
        tokenizer=args.tokenizer,
        trust_code=args.trust_code,
    )
    for row, label in zip(found["rows"], labels, strict=True):
        row["name"] = label
    if args.json:
        print(json.dumps(found, allow_nan=False))
        return 0
    rows = found["rows"]
    first = rows[0]["scores"]
    metrics = [*SCORES, *own_scores(first)]
    metrics = [name for name in metrics if any(row["scores"].get(name) is not None for row in rows)]
    if args.latex:
        lines = []
        for row in rows:
            labelled = zip((row["name"], *_AGAINST), *(_cells(row, name) for name in metrics), strict=True)
            lines += [line for line in labelled if any(line[1:])]
        print(tabular(["", *metrics], lines, _note(first)), end="")
    else:
        lines = [(name if row is rows[0] else "", row["name"], *_cells(row, name)) for name in metrics for row in rows]
        print_table(["Metric", "Name", "Score", *_AGAINST], lines, _note(first))
    return 0


def _cells(row: Mapping[str, Any], metric: str) -> tuple[str, str, str, str]:
    score = format_score(metric, row["scores"].get(metric))
    against = (row["against_baseline"] or {}).get(metric)
    if against is None:
        return score, "", "", ""
    difference = format_score(metric, against["difference"], "+")
    if against["p"] is None:
        return score, difference, "", ""
    low, high = (format_score(metric, end, "+") for end in against["interval"])
    return score, difference, f"({low}, {high})", format_p(against["p"])


def _note(scores: Mapping[str, Any]) -> str:
    method = (
        f"{scores['images']:,} images (split: {scores['split']}). Differences are from the first name. Intervals and "
        "two-sided p-values are from a paired bootstrap over images, which leaves out the spread between seeds."
    )
    return " ".join([method, *scores["notes"]])
