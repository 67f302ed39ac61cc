"""`osic sweep`"""

import argparse
import sys
from pathlib import Path

from osic_jax.cli.options import add_metrics, add_trust, extra_metrics
from osic_jax.cli.printing import print_table
from osic_jax.cli.process import free_each_step_before_the_next, prepare_for_jax
from osic_jax.errors import OsicError
from osic_jax.escapes import printable
from osic_jax.files import expand_home


def _seeds(text: str) -> list[int]:
    try:
        return [int(seed) for seed in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,3") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", metavar="SWEEP", help="table4, figure5, or your own .json or .py file")
    parser.add_argument("--config", required=True, help="the config that each row overrides")
    parser.add_argument("--workdir", required=True, type=Path, metavar="DIR", help="the sweep's folder")
    parser.add_argument("--seeds", type=_seeds, default=[], metavar="1,2,3", help="default: the config's seed")
    parser.add_argument("--split", choices=("val", "test"), help="default: test, or val if the data has no test split")
    parser.add_argument("--row", action="append", metavar="NAME", help="train only this row; may be repeated")
    parser.add_argument("--index", type=int, metavar="N", help="train only this run, as one task of a SLURM array")
    parser.add_argument("--list", action="store_true", help="print each run's index and folder, and train nothing")
    add_metrics(parser)
    add_trust(parser)
    parser.epilog = "--config.KEY=VALUE applies to every row that doesn't set that key."


def run(args: argparse.Namespace) -> int:
    prepare_for_jax()
    free_each_step_before_the_next()
    from osic_jax.config import load_config, resolve
    from osic_jax.console import say
    from osic_jax.workflows.report import write_report
    from osic_jax.workflows.sweep import plan, results, runner, tables

    config = load_config(args.config)
    workdir = expand_home(args.workdir)
    planned, runs = plan.plan_sweep(args.sweep, config, args.overrides, args.seeds, args.split)
    metrics = extra_metrics(args)
    trust = args.trust_code or {name for own in runs.values() for name in resolve(config, own).code()}
    if args.row:
        folders = {row.name: row.runs for row in planned.rows}
        if unknown := [name for name in args.row if name not in folders]:
            raise OsicError(f"There is no row {unknown[0]}. The rows are: {', '.join(folders)}.")
        runs = {folder: runs[folder] for name in args.row for folder in folders[name]}
    if args.list:
        print("\n".join(f"{index}\t{workdir / folder}" for index, folder in enumerate(runs)))
        return 0
    if args.index is not None:
        if not 0 <= args.index < len(runs):
            raise OsicError(f"--index must be from 0 to {len(runs) - 1}. --list shows the runs.")
        runs = dict([list(runs.items())[args.index]])
    ours = ("config.json", "report.html", "table.csv", "table.md", "table.tex")
    if plan.is_sweep(workdir):
        plan.Plan.read(workdir)  # Refuses a newer format.
    elif taken := [name for name in ours if (workdir / name).exists()]:
        raise OsicError(f"{workdir} is not a sweep's folder, but has {taken[0]}. Choose another --workdir.")
    planned.write(workdir)

    failures = runner.train_and_score(config, workdir, runs, args.split, metrics, args.trust_code)
    if args.index is None:
        found = results.gather(workdir, failures, trust)
        table = tables.tabulate(found)
        print_table(table.header, table.rows, table.note)
        report = write_report(workdir, results=found, trust=trust)
        say(f"Wrote {report}, with table.csv, table.md and table.tex beside it.")
    for folder, reason in failures.items():
        print(printable(f"error: {workdir / folder} failed: {reason}", keep="\n"), file=sys.stderr)
    return int(bool(failures))
