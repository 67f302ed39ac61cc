"""The `osic` command: parsing and printing only. A command imports its work when it runs, so `--help` is quick."""

import argparse
import difflib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from osic_jax.cli import (
    caption,
    check_data,
    coco_submission,
    compare,
    config_keys,
    evaluate,
    export,
    report,
    score,
    sweep,
    train,
)
from osic_jax.errors import OsicError
from osic_jax.escapes import printable
from osic_jax.files import refuse_url

# Each module has `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "train": (train, "train a model, or resume its run (the default command)"),
    "eval": (evaluate, "score a model on a split"),
    "caption": (caption, "caption images and folders"),
    "score": (score, "score a COCO-format results file"),
    "compare": (compare, "test whether models or results files differ from a baseline"),
    "check-data": (check_data, "describe a data set and list its problems"),
    "export": (export, "write a small folder for inference"),
    "sweep": (sweep, "train and compare variants of a config"),
    "report": (report, "write report.html for a run or a sweep"),
    "coco-submission": (coco_submission, "caption COCO's val2014 and test2014, in the zip that its test server took"),
    "config-keys": (config_keys, "list every config key"),
}
_OVERRIDE = "--config."
_PLACES = ("model", "workdir", "config", "out", "data", "references", "backbone", "attention")
_WRITTEN = ("--workdir", "--out", "--attention")


class _Once(argparse.Action):
    """Two values for a flag that names a model, a folder or a file are a mistake. Of other flags the last counts."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        before = getattr(args, self.dest)
        if self.dest in _PLACES and flag and before not in (None, value):
            parser.error(f"{flag} takes one value, and was given {before} and then {value}")
        if flag in _WRITTEN:
            refuse_url(value, flag)
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        raise OsicError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="osic",
        description="Train, evaluate and run OSIC, the one-stage image captioner.",
        epilog="To train: osic --config NAME_OR_FILE [--workdir DIR] [--config.KEY=VALUE ...]",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _take_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Both `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    rest = []
    overrides = {}
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            rest += [argument, *remaining]
        elif argument.startswith(_OVERRIDE):
            key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
            if not equals and (value := next(remaining, "--")).startswith("--"):
                raise OsicError(f"{argument} needs a value: write {argument}=VALUE.")
            overrides[key] = value
        else:
            rest.append(argument)
    return rest, overrides


def _run(arguments: Sequence[str]) -> int:
    rest, overrides = _take_overrides(arguments or ["--help"])
    if not rest or (rest[0].startswith("-") and rest[0] not in ("-h", "--help")):
        rest.insert(0, "train")
    elif not rest[0].startswith("-") and rest[0] not in COMMANDS:
        close = difflib.get_close_matches(rest[0], COMMANDS, n=1) or COMMANDS
        raise OsicError(f"There is no command {rest[0]}. Did you mean {' or '.join(close)}?")
    args = _parser().parse_args(rest)
    args.overrides = {}
    if overrides:
        from osic_jax.config import parse

        args.overrides = parse(overrides, from_text=True)
    return args.run(args)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name or a caption may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OsicError, OSError) as error:
        print(printable(f"error: {error}", keep="\n"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from what was saved.", file=sys.stderr)
        return 130
