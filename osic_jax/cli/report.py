"""`osic report`"""

import argparse
from pathlib import Path

from osic_jax.cli.options import add_trust
from osic_jax.cli.process import prepare_for_jax
from osic_jax.files import expand_home


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, type=Path, metavar="RUN_OR_SWEEP", help="a run's or sweep's folder")
    add_trust(parser)
    parser.epilog = "--config.KEY=VALUE overrides a data.* key, for data that has moved."


def run(args: argparse.Namespace) -> int:
    prepare_for_jax()
    from osic_jax.workflows.report import write_report

    print(write_report(expand_home(args.workdir), args.overrides, trust=args.trust_code).absolute())
    return 0
