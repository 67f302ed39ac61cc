"""Captions pictures with the ONNX model in this folder.

pip install -r requirements.txt
python caption.py IMAGE_OR_FOLDER ...
"""

import argparse
import hashlib
import io
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from osic_jax.console import warn
from osic_jax.data.images import Picture, Resizing, UnreadableImage, find_images, load_to_caption
from osic_jax.errors import OsicError
from osic_jax.escapes import printable
from osic_jax.text.captions import cut_warning, shown_caption, tokenizer_from_json

FORMAT_VERSION = 2
_HERE = Path(__file__).resolve().parent


def model_digests(folder: Path) -> dict[str, str]:
    """ONNX has no checksum of its own, and damaged weights give fluent captions."""
    digests = {}
    for name in ("model.onnx", "model.onnx.data"):
        with (folder / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _session(file: Path) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read on import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Pictures are decoded between runs.
    if hasattr(os, "sched_getaffinity") and len(cores := os.sched_getaffinity(0)) != os.cpu_count():
        options.intra_op_num_threads = len(cores)  # It would count the whole machine's.
    return onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])


class Captioner:
    """`captioner([captioner.load(picture), ...])` gives a caption and its log-probability for each."""

    def __init__(self, folder: str | os.PathLike[str] = _HERE) -> None:
        try:
            about = json.loads(Path(folder, "onnx.json").read_bytes())
            if about["format_version"] != FORMAT_VERSION:
                raise ValueError(f"it has format version {about['format_version']}, not {FORMAT_VERSION}")
            self._size = about["image_size"]
            self._max_words = about["max_words"]
            self._sentences = about["sentences"]
            self._resize_filter = about["resize_filter"]
            for name, digest in model_digests(Path(folder)).items():
                if digest != about["sha256"][name]:
                    raise ValueError(f"{name} is damaged: its SHA-256 is not the one in onnx.json")
            self._tokenizer = tokenizer_from_json(about["tokenizer"])
            self._session = _session(Path(folder, "model.onnx"))
        except ModuleNotFoundError as error:
            raise OsicError(f"{error}. Run: pip install -r {Path(folder, 'requirements.txt')}") from error
        except Exception as error:  # onnxruntime's errors share no other base.
            raise OsicError(f"Cannot open the model in {folder}: {error}\nCopy or export it again.") from error

    def load(self, picture: Picture) -> np.ndarray:
        """Loads a path, bytes, a binary file, a PIL image or an array. Raises OsicError if it can't be read."""
        try:
            return load_to_caption(picture, [Resizing(self._size, self._resize_filter)])[0]
        except UnreadableImage as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                raise UnreadableImage(error.name, f"it needs `pip install {error.__cause__.name}`") from None
            raise

    def __call__(self, pixels: Sequence[np.ndarray]) -> list[tuple[str, float]]:
        return [(found["caption"], found["log_prob"]) for found in self.describe(pixels)]

    def describe(self, pixels: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        """Returns each picture's `caption` and `log_prob`, and whether the caption was `cut` at the limit."""
        if not len(pixels):
            return []
        tokens, log_probs = self._session.run(["tokens", "log_probs"], {"pixels": np.stack(pixels)})
        found = []
        for row, log_prob in zip(tokens[:, 0], log_probs[:, 0].tolist(), strict=True):
            caption, cut = shown_caption(row, self._tokenizer, self._max_words, self._sentences)
            found.append({"caption": caption, "log_prob": log_prob, "cut": cut})
        return found


def _described(captioner: Captioner, paths: Sequence[str]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(captioner.load, path) for path in paths]
    found = iter(captioner.describe([load.result() for load in loads if not load.exception()]))
    entries: list[dict[str, Any]] = []
    for path, load in zip(paths, loads, strict=True):
        if error := load.exception():
            entries.append({"image": path, "error": str(error)})
        else:
            entries.append({"image": path, **next(found)})
    return entries


def _run(args: argparse.Namespace) -> int:
    if args.batch_size < 1:
        raise OsicError(f"--batch-size must be 1 or more, not {args.batch_size}.")
    paths = [str(path) for path in find_images(args.images)]
    if not paths:
        raise OsicError(f"There are no images in {', '.join(args.images)}.")
    captioner = Captioner()
    entries = []
    for first in range(0, len(paths), args.batch_size):
        for entry in _described(captioner, paths[first : first + args.batch_size]):
            entries.append(entry)
            if "error" in entry:
                warn(entry["error"])
            elif not args.json:
                print(printable(entry["image"]), printable(entry["caption"]), sep="\t", flush=True)
    if args.json:
        print(json.dumps(entries, indent=1), flush=True)
    if cut := sum(entry.get("cut", False) for entry in entries):
        warn(cut_warning(cut, sum("caption" in entry for entry in entries)))
    return int(any("error" in entry for entry in entries))


def main() -> int:
    parser = argparse.ArgumentParser(description="Caption images and folders.", allow_abbrev=False)
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="folders are searched recursively")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="images at once (default: 8)")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name or a caption may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(parser.parse_args())
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OsicError, OSError) as error:
        print(printable(f"error: {error}", keep="\n"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
