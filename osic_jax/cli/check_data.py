"""`osic check-data`: what a data set holds, and all that is wrong with it."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from osic_jax.cli.options import add_trust
from osic_jax.cli.process import prepare_for_jax
from osic_jax.errors import OsicError
from osic_jax.escapes import printable

if TYPE_CHECKING:
    from osic_jax.data.sources.survey import Report
    from osic_jax.workflows.train.preview import PlannedRun

_MOST_FILES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    path = parser.add_argument("path", metavar="PATH", help="a data set's folder or captions file")
    path.required = False  # A config may name the data.
    parser.add_argument("--config", help="also describe the run that this config would make")
    parser.add_argument("--workdir", metavar="DIR", help="that run's folder (default: runs/<config name>)")
    add_trust(parser)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    report, planned = _with_config(args) if args.config else (_without_config(args), None)
    if args.json:
        about_run = {"run": planned and planned._asdict()} if args.config else {}
        print(json.dumps(dataclasses.asdict(report) | about_run, indent=1))
    else:
        _print(report, planned)
    if report.error:
        raise OsicError(report.error)
    return 0


def _with_config(args: argparse.Namespace) -> tuple["Report", "PlannedRun | None"]:
    if args.path and args.overrides.get("data.path", args.path) != args.path:
        raise OsicError("PATH and --config.data.path name different data. Give one of them.")
    prepare_for_jax()
    from osic_jax.workflows.train.preview import preview

    overrides = args.overrides | ({"data.path": args.path} if args.path else {})
    return preview(args.config, args.workdir, overrides, args.trust_code)


def _without_config(args: argparse.Namespace) -> "Report":
    from osic_jax.config import data_options
    from osic_jax.data.records import SPLITS
    from osic_jax.data.sources.check import identified
    from osic_jax.data.sources.dataset import open_dataset, with_extra_train
    from osic_jax.data.sources.survey import examine

    if args.path is None:
        raise OsicError("check-data needs a PATH, or a --config that names its data.")
    if args.workdir:
        raise OsicError("--workdir has no effect without --config.")
    options = data_options(args.path, args.overrides)
    dataset = with_extra_train(open_dataset(options, thorough=True), options)
    return examine(identified(dataset, options, SPLITS, thorough=True), options)


def _run_lines(run: "PlannedRun") -> list[str]:
    if run.resumes_at is None:
        start = f"starts from {run.starts_from or 'an untrained head'}"
    else:
        start = f"is at step {run.resumes_at:,}, and resumes unless it has finished"
    lines = [
        f"The run in {run.workdir} {start}.",
        f"  It trains on {run.train_images:,} images and validates on {run.val_images:,}.",
        f"  It trains {run.trained_parameters:,} parameters, and has {run.tokens:,} tokens.",
        f"  It makes at most {run.steps:,} steps, in {run.epochs:,} epochs with a batch size of {run.batch_size}.",
    ]
    if run.patience:
        lines.append(f"  It stops early after {run.patience} validations in a row that are no better.")
    return lines


def _print(report: "Report", planned: "PlannedRun | None") -> None:
    lines = [f"Format: {report.format}", *(f"  {file}" for file in report.files[:_MOST_FILES])]
    if len(report.files) > _MOST_FILES:
        lines.append(f"  and {len(report.files) - _MOST_FILES:,} more")
    if report.encoding:
        lines.append(f"Encoding: {report.encoding}")
    if report.image_folder:
        lines.append(f"Images: {report.image_folder}")
    lines += ["", "The first images, as read:"]
    for example in report.examples[:3]:
        lines.append(f"  {example['image']}")
        lines += [f"    {text[:200]}{'...' if len(text) > 200 else ''}" for text in example["captions"][:5]]
    lines.append("")
    counts_words = planned is None  # A run's tokens may be sub-words, or its starting model's.
    header = "split     images   captions   words: min   mean   99%    max"
    lines.append(f"{header}   in vocabulary" if counts_words else header)
    for split, row in report.splits.items():
        words = row["words"]
        coverage = f" {row['coverage']:>15.1%}" if counts_words else ""
        lines.append(
            f"{split:<5} {row['images']:>10,} {row['captions']:>10,} {words['min']:>12} "
            f"{words['mean']:>6.1f} {words['p99']:>5} {words['max']:>6}{coverage}"
        )
    lines.append("")
    if counts_words:
        lines.append(f"Vocabulary: {report.vocabulary:,} words seen {report.min_count} times or more in train.")
    if report.split_is_ours:
        lines.append("The data has no validation split, so one was drawn (--config.data.split_seed).")
    lines += [*report.notes, "", f"Problems: {len(report.problems) or 'none'}"]
    lines += [f"  {problem.where}: {problem.what}" for problem in report.problems]
    if report.obstacles:
        lines += ["", "Training with the default keys would refuse this data:", *(f"  {o}" for o in report.obstacles)]
    if planned:
        lines += ["", *_run_lines(planned)]
    for line in lines:
        print(printable(line))
