"""Options that several commands take."""

import argparse

from osic_jax.errors import OsicError


def add_decoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", default="best", metavar="best|last|STEP", help="default: the best by validation CIDEr"
    )
    parser.add_argument("--beam-size", type=int, metavar="N", help="default: the run's decode.beam_size")


def decoding_overrides(args: argparse.Namespace) -> dict[str, str | int]:
    return args.overrides | ({} if args.beam_size is None else {"decode.beam_size": args.beam_size})


def refuse_overrides(args: argparse.Namespace) -> None:
    if args.overrides:
        raise OsicError(f"--config.{next(iter(args.overrides))} has no effect on this command.")
