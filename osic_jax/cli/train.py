"""`osic --config ...`"""

import argparse

from osic_jax.cli.options import add_trust
from osic_jax.cli.process import free_each_step_before_the_next, prepare_for_jax, starting_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a config file, or a bundled config's name such as cpu_xe")
    parser.add_argument("--workdir", metavar="DIR", help="the run's folder (default: runs/<config name>)")
    add_trust(parser)
    parser.epilog = "--config.KEY=VALUE overrides any key that `osic config-keys` lists."


def run(args: argparse.Namespace) -> int:
    with starting_up():
        prepare_for_jax()
        free_each_step_before_the_next()
        from osic_jax.workflows.train import train

        train(args.config, args.workdir, args.overrides, trust_code=args.trust_code)
    return 0
