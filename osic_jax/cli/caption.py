"""`osic caption`"""

import argparse
import json
import sys

from osic_jax.cli.options import add_decoding, refuse_overrides
from osic_jax.cli.process import prepare_for_jax
from osic_jax.errors import OsicError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="folders are searched recursively")
    parser.add_argument("--model", required=True, metavar="RUN", help="a run's folder")
    add_decoding(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON list")


def run(args: argparse.Namespace) -> int:
    prepare_for_jax()
    from osic_jax.captioner import Captioner
    from osic_jax.console import progress, warn
    from osic_jax.data.images import find_images

    refuse_overrides(args)
    paths = [str(path) for path in find_images(args.images)]
    if not paths:
        raise OsicError(f"There are no images in {', '.join(args.images)}.")
    captioner = Captioner.load(args.model, checkpoint=args.checkpoint, beam_size=args.beam_size)
    entries = []
    # On a terminal the lines themselves show the progress, and a bar would draw over them.
    with progress("Captioning", len(paths), hidden=sys.stdout.isatty() and not args.json) as advance:
        for path, result in zip(paths, captioner.each(paths), strict=True):
            failed = isinstance(result, OsicError)
            entries.append({"image": path, "error" if failed else "caption": str(result)})
            if failed:
                warn(str(result))
            elif not args.json:
                print(f"{path}\t{result}")
            advance()
    if args.json:
        print(json.dumps(entries, indent=1))
    return int(any("error" in entry for entry in entries))
