"""Opens a captioning data set: reads its captions and settles its splits."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from osic_jax.data.folders import walk
from osic_jax.data.records import SPLITS, Dataset, ImageFile, Problem, Record
from osic_jax.errors import OsicError

FORMATS = ("auto", "karpathy", "coco", "flickr")


@dataclass(frozen=True)
class DataOptions:
    path: str
    images: str = ""
    format: str = "auto"
    image_column: str = ""
    caption_column: str = ""
    encoding: str = ""
    val_fraction: float = 0.1
    test_fraction: float = 0.1
    split_seed: int = 0
    max_bad_share: float = 0.01


def open_dataset(
    options: DataOptions, stored_split: Mapping[str, Sequence[int | str]] | None = None
) -> Dataset:
    path = Path(options.path)
    if options.path == "demo:shapes":
        from osic_jax.data.shapes import shapes_folder

        path = shapes_folder()
    if not path.exists():
        raise OsicError(f"{path} does not exist. Check --config.data.path.")
    root = path if path.is_dir() else path.parent
    files = {name: folder / name for folder, names in walk(Path(options.images or root)) for name in names}
    rows: list[tuple[int | str, str, list[str], str]] = []
    problems = []
    if (root / "Flickr8k.token.txt").exists():
        kind, captions = "flickr", dict[str, list[str]]()
        for line in (root / "Flickr8k.token.txt").read_text("utf-8").splitlines():
            key, _, caption = line.partition("\t")
            captions.setdefault(key.rpartition("#")[0], []).append(caption)
        lists = {"val": root / "Flickr_8k.devImages.txt", "test": root / "Flickr_8k.testImages.txt"}
        of = {name: s for s, file in lists.items() if file.exists() for name in file.read_text().split()}
        rows = [
            (name, name, texts, of.get(name, "train")) for name, texts in captions.items() if name in files
        ]
        problems = [Problem(name, "has captions but no image") for name in captions if name not in files]
    else:
        value = json.loads((path if path.is_file() else min(root.glob("*.json"))).read_bytes())
        kind = "coco" if "annotations" in value else "karpathy"
        by_id: dict[int, list[str]] = {}
        for note in value.get("annotations", ()):
            by_id.setdefault(note["image_id"], []).append(note["caption"])
        for image in value["images"]:
            if kind == "coco":
                rows.append((image["id"], image["file_name"], by_id[image["id"]], ""))
            else:
                name, split = image["filename"], image["split"].replace("restval", "train")
                rows.append((image.get("cocoid", name), name, [s["raw"] for s in image["sentences"]], split))
    splits: dict[str, list[Record]] = {split: [] for split in SPLITS}
    ours = not any(row[3] == "val" for row in rows)
    drawn = {key: split for split, keys in (stored_split or {}).items() for key in keys}
    if ours and stored_split is None:
        order = sorted(rows, key=lambda r: hashlib.sha256(f"{options.split_seed}:{r[0]}".encode()).digest())
        val, test = (min(5000, round(len(rows) * f)) for f in (options.val_fraction, options.test_fraction))
        val = max(val, 1)
        drawn = {row[0]: "val" if i < val else "test" for i, row in enumerate(order[: val + test])}
    for id_, name, texts, split in rows:
        record = Record(id_, ImageFile(str(files.get(name, root / name))), tuple(texts))
        splits[drawn.get(id_) or split or "train"].append(record)
    return Dataset(kind, {split: records for split, records in splits.items() if records}, problems, ours)
