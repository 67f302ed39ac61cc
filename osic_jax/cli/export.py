"""`osic export`"""

import argparse
from pathlib import Path

from osic_jax.cli.options import add_decoding, add_model, opened
from osic_jax.errors import OsicError
from osic_jax.files import check_destination, expand_home


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "several need --average")
    parser.add_argument("--average", action="store_true", help="average the weights of models of one shape")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=("osic", "onnx", "peft"),
        default="osic",
        help="onnx captions without JAX, and peft is an adapter for transformers (default: osic)",
    )
    add_decoding(parser)
    parser.add_argument("--float16", action="store_true", help="half the size; a few captions may change")
    parser.epilog = "--config.KEY=VALUE overrides a decode.* key."


def run(args: argparse.Namespace) -> int:
    from osic_jax.console import working
    from osic_jax.runs.adapters import write_adapter
    from osic_jax.runs.average import average
    from osic_jax.runs.export import write_export
    from osic_jax.runs.origins import with_recovered_record
    from osic_jax.runs.trained import has_language_model
    from osic_jax.workflows.model_card import model_card
    from osic_jax.workflows.onnx import onnx_writer

    write = onnx_writer() if args.format == "onnx" else write_adapter if args.format == "peft" else write_export
    names = args.model if isinstance(args.model, list) else [args.model]
    if args.format == "onnx" and (name := next(filter(has_language_model, names), None)):
        raise OsicError(f"{name} decodes with a language model, which --format onnx can't hold. Use --format osic.")
    out = expand_home(args.out)
    check_destination(out)
    if len(names) > 1 and not args.average:
        raise OsicError(
            "An export holds one model, and --model was given several. Add --average to average their weights, or "
            "export each and give `caption` all the exports, as an ensemble."
        )
    if args.average and len(names) < 2:
        raise OsicError("--average needs --model two or more times.")
    with working("Exporting"):
        models = [with_recovered_record(model) for model in opened(args, {})]
        model = average(models) if args.average else models[0]
        dtype = "float16" if args.float16 else "float32"
        card = model_card(model, out, args.format, dtype)
        write(out, model.recipe, model.params, model.step, dtype, str(card))
    print(out)
    return 0
