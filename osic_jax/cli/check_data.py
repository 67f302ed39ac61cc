"""`osic check-data`: what a data set holds, and all that is wrong with it."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from osic_jax.errors import OsicError

if TYPE_CHECKING:
    from osic_jax.data.sources.survey import Report

_MOST_FILES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a data set's folder or captions file")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    from osic_jax.config import data_options
    from osic_jax.data.records import SPLITS
    from osic_jax.data.sources.check import identified
    from osic_jax.data.sources.dataset import open_dataset, with_extra_train
    from osic_jax.data.sources.survey import examine

    options = data_options(args.path, args.overrides)
    dataset = with_extra_train(open_dataset(options, thorough=True), options)
    report = examine(identified(dataset, options, SPLITS, thorough=True), options)
    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=1))
    else:
        _print(report)
    if report.error:
        raise OsicError(report.error)
    return 0


def _print(report: "Report") -> None:
    from osic_jax.console import printable

    lines = [f"Format: {report.format}", *(f"  {file}" for file in report.files[:_MOST_FILES])]
    if len(report.files) > _MOST_FILES:
        lines.append(f"  and {len(report.files) - _MOST_FILES:,} more")
    lines += [f"Encoding: {report.encoding}"] if report.encoding else []
    lines += [f"Images: {report.image_folder}"] if report.image_folder else []
    lines += ["", "The first images, as read:"]
    for example in report.examples[:3]:
        lines.append(f"  {example['image']}")
        lines += [f"    {text[:200]}{'...' * (len(text) > 200)}" for text in example["captions"][:5]]
    lines.append("")
    lines.append("split     images   captions   words: min   mean   99%    max   in vocabulary")
    for split, row in report.splits.items():
        words = row["words"]
        lines.append(
            f"{split:<5} {row['images']:>10,} {row['captions']:>10,} {words['min']:>12} "
            f"{words['mean']:>6.1f} {words['p99']:>5} {words['max']:>6} {row['coverage']:>15.1%}"
        )
    lines += ["", f"Vocabulary: {report.vocabulary:,} words seen {report.min_count} times or more in train."]
    if report.split_is_ours:
        lines.append("The data has no validation split, so one was drawn (--config.data.split_seed).")
    lines += [*report.notes, "", f"Problems: {len(report.problems) or 'none'}"]
    lines += [f"  {problem.where}: {problem.what}" for problem in report.problems]
    if report.obstacles:
        lines += ["", "Training with the default keys would refuse this data:", *(f"  {o}" for o in report.obstacles)]
    for line in lines:
        print(printable(line))
