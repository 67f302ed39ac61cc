"""`osic export`"""

import argparse
from pathlib import Path

from osic_jax.cli.options import add_decoding, decoding_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add_decoding(parser)
    parser.add_argument("--float16", action="store_true", help="half the size; a few captions may change")
    parser.epilog = "--config.KEY=VALUE overrides a decode.* key."


def run(args: argparse.Namespace) -> int:
    from osic_jax.runs.export import check_destination, write_export
    from osic_jax.runs.folder import RunFolder

    folder, out = RunFolder(args.workdir), args.out.expanduser()
    recipe = folder.recipe().overridden(decoding_overrides(args))
    check_destination(out)
    checkpoint = folder.checkpoints.weights(args.checkpoint)
    write_export(out, recipe, checkpoint.params, checkpoint.step, "float16" if args.float16 else "float32")
    print(out)
    return 0
