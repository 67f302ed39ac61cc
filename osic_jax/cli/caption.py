"""`osic caption`"""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from osic_jax.cli.options import ENSEMBLE, MODEL, add_decoding, refuse_overrides
from osic_jax.cli.process import prepare_for_jax, starting_up
from osic_jax.errors import OsicError
from osic_jax.escapes import printable
from osic_jax.files import expand_home
from osic_jax.text.tokens import check_text

if TYPE_CHECKING:
    from osic_jax.captioner import Description


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="folders are searched recursively")
    parser.add_argument("--model", action="append", metavar="MODEL", help=f"{MODEL}; {ENSEMBLE} (default: osic-siglip)")
    parser.add_argument("--backbone", metavar="FOLDER", help="read an export's backbone from here, not from the hub")
    add_decoding(parser)
    parser.add_argument("--n-best", type=int, metavar="N", help="give N captions an image, with log-probabilities")
    parser.add_argument("--prompt", metavar="TEXT", help="what to ask of a language model (default: the model's own)")
    parser.add_argument("--max-words", type=int, metavar="N", help="cut captions here (default: the model's own limit)")
    parser.add_argument(
        "--tiles", type=int, metavar="N", help="also show a vision-language model N tiles along the longer side"
    )
    parser.add_argument(
        "--precision", metavar="P", help="float32, bfloat16, float16 or int8 (default: the model's own)"
    )
    parser.add_argument("--prefix", default="", metavar="TEXT", help="have the model go on from this text")
    parser.add_argument("--prepend", default="", metavar="TEXT", help="put this before each finished caption")
    parser.add_argument("--no-repeat", type=int, default=0, metavar="N", help="no run of N words may come twice")
    parser.add_argument("--sample", action="store_true", help="draw each caption at random from the model")
    parser.add_argument("--temperature", type=float, metavar="T", help="with --sample, divides the logits (default: 1)")
    parser.add_argument("--top-p", type=float, metavar="P", help="with --sample, the probability to keep (default: 1)")
    parser.add_argument("--seed", type=int, metavar="N", help="with --sample, another one draws others (default: 0)")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON list, with each word's probability")
    output.add_argument("--coco", action="store_true", help="print a results file in COCO's format")
    output.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")
    output.add_argument("--sidecar", action="store_true", help="write name.txt beside each uncaptioned picture")
    parser.add_argument(
        "--overwrite", action="store_true", help="with --sidecar, replace captions and keep each as a .bak"
    )
    parser.add_argument(
        "--attention", metavar="FOLDER", help="draw where the model looks for each word, a PNG a picture"
    )


def _coco_ids(paths: Sequence[str]) -> Sequence[int | str]:
    """Returns COCO's ids, file names or paths: the first kind that tells all the images apart."""
    from osic_jax.data.sources.readers.coco import id_in_name

    names = [os.path.basename(path) for path in paths]
    choices: list[Any] = [list(map(id_in_name, names)), names]
    return next((ids for ids in choices if None not in ids and len(set(ids)) == len(ids)), paths)


def _entry(found: "Description", n_best: bool) -> dict[str, Any]:
    if found.error:
        return {"image": found.image, "error": found.error}
    entry: dict[str, Any] = {
        "image": found.image,
        "caption": found.captions[0],
        "log_prob": found.log_prob,
        "confidence": found.confidences[0],
        "cut": found.cut,
    }
    entry["words"] = [word._asdict() for word in found.words]
    if n_best:
        ranked = zip(found.captions, found.log_probs, found.cuts, strict=True)
        entry["n_best"] = [{"caption": text, "log_prob": log_prob, "cut": cut} for text, log_prob, cut in ranked]
    return entry


def _check(args: argparse.Namespace) -> None:
    refuse_overrides(args)
    if args.n_best is not None and (args.coco or args.n_best < 1):
        raise OsicError("--n-best must be 1 or more, and can't go with --coco, which has one caption an image.")
    if args.no_repeat < 0:
        raise OsicError(f"--no-repeat must be 1 or more, or 0 to allow repeats, not {args.no_repeat}.")
    if args.max_words is not None and not 2 <= args.max_words <= 512:
        raise OsicError(f"--max-words must be from 2 to 512, not {args.max_words}.")
    if args.overwrite and not args.sidecar:
        raise OsicError("--overwrite needs --sidecar.")
    check_text(args.prepend, "--prepend")
    if _sampling_options(args) and not args.sample:
        raise OsicError("--temperature, --top-p and --seed need --sample. Without it, captions come from beam search.")
    if args.sample and args.beam_size is not None:
        raise OsicError("--beam-size has no effect with --sample. --n-best gives several samples.")


def _sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {"temperature": args.temperature, "top_p": args.top_p, "seed": args.seed}
    return {name: value for name, value in options.items() if value is not None}


def _start(args: argparse.Namespace, paths: Sequence[str]) -> Iterator["Description"]:
    """Returns once the first batch is captioned."""
    with starting_up():
        prepare_for_jax()
        from osic_jax.captioner import Captioner
        from osic_jax.inference.search import Sampling

        sampling = Sampling(**_sampling_options(args)) if args.sample else None
        captioner = Captioner.load(
            args.model,
            checkpoint=args.checkpoint,
            beam_size=args.beam_size,
            backbone=args.backbone,
            trust_code=args.trust_code,
            prompt=args.prompt,
            max_words=args.max_words,
            tiles=args.tiles,
            precision=args.precision,
        )
        described = captioner.describe(
            paths,
            args.n_best or 1,
            prefix=args.prefix,
            no_repeat=args.no_repeat,
            sampling=sampling,
            as_scored=args.coco,
            attention=bool(args.attention),
        )
        return itertools.chain([next(described)], described)


def _prepended(text: str, found: "Description") -> "Description":
    gap = "" if not text or text[-1].isspace() else " "
    return dataclasses.replace(found, captions=[text + gap + caption for caption in found.captions])


def _unfamiliar_warning(paths: Sequence[str], total: int) -> str:
    which = f"{paths[0]} is" if len(paths) == 1 else f"{len(paths):,} of {total:,} pictures, such as {paths[0]}, are"
    return (
        f"{which} unlike the pictures that this model learnt from, so its words there may be wrong throughout. "
        "For charts, pages, screenshots and drawings, try --model HuggingFaceTB/SmolVLM-256M-Instruct."
    )


def run(args: argparse.Namespace) -> int:
    from osic_jax.console import progress, say, warn
    from osic_jax.data.images import find_images
    from osic_jax.inference import outputs
    from osic_jax.text.captions import cut_warning

    _check(args)
    paths = [str(path) for path in find_images(args.images)]
    if not paths:
        raise OsicError(f"There are no images in {', '.join(args.images)}.")
    if args.sidecar:
        sidecars = outputs.sidecars_to_write(paths, args.overwrite)
        if done := len(set(paths)) - len(sidecars):
            say(f"{done:,} of the {len(set(paths)):,} pictures are skipped: they have a caption, or are masks.")
        if not (paths := list(sidecars)):
            return 0
    if args.attention:
        from osic_jax.workflows import attention

        figures = attention.figure_files(expand_home(args.attention), paths)
    described = (_prepended(args.prepend, found) for found in _start(args, paths))
    ids = _coco_ids(paths) if args.coco else paths
    as_lines = not (args.json or args.coco)
    failed = False
    cuts: list[bool] = []
    unfamiliar = []
    entries: list[dict[str, Any]] = []
    if args.csv:  # As bytes, so that neither the locale nor Windows' line ends change it.
        sys.stdout.buffer.write(outputs.CSV_HEADER)
    # On a terminal the lines themselves show the progress, and a bar would draw over them.
    with progress("Captioning", len(paths), hidden=sys.stdout.isatty() and as_lines) as advance:
        for path, name, found in zip(paths, ids, described, strict=True):
            if found.error:
                warn(found.error)
                failed = True
            elif args.sidecar and not outputs.write_sidecar(sidecars[path], found.captions, args.overwrite):
                failed = True
            if found.attention:
                attention.draw_attention(path, found.attention, figures[path])
            if args.json:
                entries.append(_entry(found, bool(args.n_best)))
            elif args.coco:
                entries += [{"image_id": name, "caption": caption} for caption in found.captions]
            elif args.csv:
                for row in zip(found.captions, found.confidences, found.cuts, strict=True):
                    sys.stdout.buffer.write(outputs.csv_row(path, *row))
            else:
                for caption, log_prob in zip(found.captions, found.log_probs, strict=True):
                    print(*map(printable, [path, caption, *([f"{log_prob:.3f}"] if args.n_best else [])]), sep="\t")
            cuts += found.cuts
            unfamiliar += [path] if found.unfamiliar else []
            advance()
    if not as_lines:
        json.dump(entries, sys.stdout, indent=1)
        print()
    if any(cuts):
        warn(f"{cut_warning(sum(cuts), len(cuts))} --max-words raises the limit.")
    if unfamiliar:
        warn(_unfamiliar_warning(unfamiliar, len(paths)))
    return int(failed)
