"""`osic --config ...`"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a config file, or a bundled config's name such as cpu_xe")
    parser.add_argument("--workdir", metavar="DIR", help="the run's folder (default: runs/<config name>)")
    parser.epilog = "--config.KEY=VALUE overrides any key that `osic config-keys` lists."


def run(args: argparse.Namespace) -> int:
    from osic_jax.config import parse

    overrides = parse(args.overrides)  # A typing mistake needn't wait for JAX to load.
    from osic_jax.devices import keep_compiled_programs
    from osic_jax.training.loop import train

    keep_compiled_programs()
    train(args.config, args.workdir, overrides)
    return 0
