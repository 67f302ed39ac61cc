"""The zip that COCO's test server, now closed, took: one caption for every val2014 and test2014 image."""

import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from osic_jax.console import say, warn
from osic_jax.data.records import Record
from osic_jax.data.sources.coco_images import read_images_to_caption
from osic_jax.data.sources.folders import walk
from osic_jax.data.sources.image_checks import check_images
from osic_jax.errors import OsicError
from osic_jax.files import expand_home, fresh_partial_beside

_SIZES = {"val2014": 40_504, "test2014": 40_775}
_LISTS = {"val2014": "captions_val2014.json", "test2014": "image_info_test2014.json"}
_DEPTH = 3
_SHOWN = 5


def write_submission(data: Path, out: Path, caption_images: Callable[[Sequence[Record]], list[str]]) -> None:
    """Captions the images under `data`, one call a split. Everything that can fail is checked first."""
    data, out = expand_home(data), expand_home(out)
    if not data.is_dir():
        raise OsicError(f"{data} is not a folder. Pass the one that holds val2014 and test2014.")
    if out.is_dir() or out.suffix.lower() != ".zip":
        raise OsicError(f"{out} cannot be the submission. Pass a file name that ends in .zip.")
    partial = _reserve(out)
    try:
        tree = list(walk(data, _DEPTH))
        splits = {split: _find_images(data, tree, split) for split in _SIZES}
        for split, records in splits.items():
            _check_images(data, split, records)
        files = {
            f"captions_{split}_osic_results.json": _results(records, caption_images(records))
            for split, records in splits.items()
        }
        _write_zip(files, partial, out)
    finally:
        partial.unlink(missing_ok=True)
    say(f"Wrote {out}.")


def _reserve(out: Path) -> Path:
    """Makes a new file beside `out`, which proves that we can write there."""
    partial = fresh_partial_beside(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise OsicError(f"Cannot write {out}: {error.strerror}. Choose another place.") from None
    return partial


def _find_images(data: Path, tree: Sequence[tuple[Path, list[str]]], split: str) -> list[Record]:
    # Unzipping on Windows gives val2014/val2014, so look for the folder with the most files.
    folders = [(len(names), folder) for folder, names in tree if folder.name == split and names]
    if not folders:
        raise OsicError(f"Found no folder {split} with images under {data}. Unzip COCO's {split}.zip there.")
    folder = max(folders)[1]
    records = read_images_to_caption(folder)
    listing = next((place / _LISTS[split] for place, names in tree if _LISTS[split] in names), None)
    if listing is not None:
        listed = {record.id for record in read_images_to_caption(listing)}
        if absent := sorted(listed - {record.id for record in records}):
            raise OsicError(
                f"{folder} lacks {len(absent):,} of the {len(listed):,} images that {listing} lists, such as "
                f"{', '.join(map(str, absent[:_SHOWN]))}. Unzip {split}.zip again."
            )
        records = [record for record in records if record.id in listed]
    if len(records) != _SIZES[split]:
        warn(f"{folder} has {len(records):,} images to caption, but COCO has {_SIZES[split]:,}.")
    return records


def _check_images(data: Path, split: str, records: Sequence[Record]) -> None:
    images = [record.image for record in records]
    checks = check_images(images, f"Checking {split} images", f"{data.absolute()}:{split}")
    faults = [f"  {image.name}: {check.fault}" for image, check in zip(images, checks, strict=True) if check.fault]
    if faults:
        title = f"{len(faults):,} of the {len(images):,} {split} images cannot be read:"
        raise OsicError("\n".join([title, *faults[:_SHOWN], "A submission needs them all. Replace the files."]))


def _results(records: Sequence[Record], captions: Sequence[str]) -> str:
    pairs = zip(records, captions, strict=True)
    # In pycocoevalcap a line break shifts every later caption.
    return json.dumps([{"image_id": r.id, "caption": " ".join(caption.split())} for r, caption in pairs])


def _write_zip(files: dict[str, str], partial: Path, out: Path) -> None:
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        partial.replace(out)
    except OSError as error:
        raise OsicError(f"Cannot write {out}: {error.strerror}.") from None
