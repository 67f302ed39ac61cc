"""Options that several commands take."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from osic_jax.cli.process import prepare_for_jax
from osic_jax.errors import OsicError

if TYPE_CHECKING:
    from osic_jax.metrics.extra import ExtraMetrics
    from osic_jax.runs.trained import TrainedModel

MODEL = "a run, an export, a shipped name or a hub id"
ENSEMBLE = "several are an ensemble"


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="import the components that a stored model names")


def add_model(parser: argparse.ArgumentParser, several: str) -> None:
    """Adds --model and --workdir. `several` says what repeating the flag means."""
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--model", action="append", metavar="MODEL", help=f"{MODEL}; {several}")
    either.add_argument("--workdir", dest="model", type=Path, metavar="DIR", help="a run's folder, in place of --model")


def add_metrics(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metrics",
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
        action="extend",
        default=[],
        metavar="NAME,...",
        help="further metrics: diversity, spice, chair, match, or a module:function",
    )
    parser.add_argument("--chair-objects", metavar="FILE", help="for chair: COCO's instances, as JSON")
    parser.add_argument("--chair-synonyms", metavar="FILE", help="for chair: the list of Rohrbach et al., 2018")
    parser.add_argument("--match-model", metavar="NAME", help="for match: a SigLIP, SigLIP 2 or CLIP (default: SigLIP)")


def extra_metrics(args: argparse.Namespace) -> "ExtraMetrics":
    from osic_jax.metrics.extra import ExtraMetrics

    if "match" in map(str.lower, args.metrics):
        prepare_for_jax()
    return ExtraMetrics(args.metrics, args.chair_objects, args.chair_synonyms, args.match_model)


def add_tokenizer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer",
        choices=("none", "r2gen"),
        help="in place of pycocoevalcap's: split at spaces alone, or as published IU X-ray scores do",
    )


def opened(args: argparse.Namespace, overrides: dict[str, Any]) -> list["TrainedModel"]:
    from osic_jax.runs.trained import open_models

    return open_models(args.model, args.checkpoint, overrides | decoding_overrides(args), trust=args.trust_code)


def add_decoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", default="best", metavar="best|last|STEP", help="default: the best in validation"
    )
    parser.add_argument("--beam-size", type=int, metavar="N", help="default: the run's decode.beam_size")
    add_trust(parser)


def decoding_overrides(args: argparse.Namespace) -> dict[str, str | int]:
    return args.overrides | ({} if args.beam_size is None else {"decode.beam_size": args.beam_size})


def refuse_overrides(args: argparse.Namespace) -> None:
    if args.overrides:
        raise OsicError(f"--config.{next(iter(args.overrides))} has no effect on this command.")
