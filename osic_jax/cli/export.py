"""`osic export`"""

import argparse
from pathlib import Path

from osic_jax.cli.options import add_decoding, add_model, opened_as_one
from osic_jax.errors import OsicError
from osic_jax.files import expand_home


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "several need --average")
    parser.add_argument("--average", action="store_true", help="average the weights of models of one shape")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format", choices=("osic", "onnx"), default="osic", help="onnx captions without JAX (default: osic)"
    )
    add_decoding(parser)
    parser.add_argument("--float16", action="store_true", help="half the size; a few captions may change")
    parser.epilog = "--config.KEY=VALUE overrides a decode.* key."


def run(args: argparse.Namespace) -> int:
    from osic_jax.runs.export import check_destination, write_export
    from osic_jax.workflows.model_card import model_card

    write = write_export
    if args.format == "onnx":
        from osic_jax.runs.trained import has_language_model
        from osic_jax.workflows.onnx import onnx_writer

        for name in filter(has_language_model, args.model if isinstance(args.model, list) else [args.model]):
            raise OsicError(f"{name} decodes with a language model, which --format onnx can't hold. Use --format osic.")
        write = onnx_writer()
    check_destination(out := expand_home(args.out))
    model = opened_as_one(args)
    dtype = "float16" if args.float16 else "float32"
    card = model_card(model, out, args.format, dtype)
    write(out, model.recipe, model.params, model.step, dtype)
    card.save(out / "README.md")
    print(out)
    return 0
