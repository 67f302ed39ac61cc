"""`coco_captions` from tensorflow-datasets, which is Karpathy's split. Reading it needs no TensorFlow."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osic_jax.config import DataOptions
from osic_jax.console import progress, say
from osic_jax.data.records import Example, ImageFile
from osic_jax.data.sources.index_cache import cached_index
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.locks import locked

PREFIX = "tfds:"
_NAME = "coco_captions"
_DOWNLOAD = "37.6 GiB"
_GIB_TO_PREPARE = 94  # The archives, their unpacked copies and the shards.
_INSTEAD = "If you have COCO already, pass its folder with --config.data.path=FOLDER."
_TFRECORD_HEADER = struct.Struct("<QI")  # The length and its checksum. Another checksum follows the data.


@dataclass(frozen=True, slots=True)
class TfdsImage:
    name: str
    shard: str
    position: int  # A record's number in an ArrayRecord file, and its offset in a TFRecord file.

    def read(self) -> bytes:
        return _features(_record(self.shard, self.position))["image"].bytes_list.value[0]

    def stamp(self) -> str:
        return f"{ImageFile(self.shard).stamp()}:{self.position}"


def find_prepared(folder: Path) -> Path | None:
    """Finds the newest prepared version, given its own folder or any above it up to the data directory."""
    for pattern in ("", "*/", "*/*/", f"{_NAME}/*/*/"):
        for info in sorted(folder.glob(f"{pattern}dataset_info.json"), reverse=True):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                finished = "incomplete" not in info.parent.name
                if finished and json.loads(info.read_bytes()).get("name") == _NAME:
                    return info.parent
    return None


def resolve(spec: str, download: bool) -> Path:
    """Returns the folder of `tfds:coco_captions[:DATA_DIR]`. With `download`, it is prepared if need be."""
    name, _, named_dir = spec.removeprefix(PREFIX).partition(":")
    if name != _NAME:
        raise OsicError(f"{spec}: the one set read from tensorflow-datasets is {PREFIX}{_NAME}[:DATA_DIR].")
    data_dir = expand_home(named_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    if not find_prepared(data_dir):
        if not download:
            raise OsicError(
                f"{_NAME} is not in {data_dir}, and this command downloads nothing. Only training fetches its "
                f"{_DOWNLOAD}: train with --config.data.path={spec} first.\n"
                "If you have COCO already, give its folder in place of that path."
            )
        _prepare(data_dir)
    folder = find_prepared(data_dir)
    if folder is None:
        raise OsicError(f"{data_dir / _NAME} is not a prepared data set. Remove it and run again.")
    return folder


def read(path: Path, options: DataOptions) -> Iterator[Example]:
    try:
        shards = _shards(path)
        with progress("Reading captions", len(shards)) as advance:
            for split, shard, count in shards:
                # Captions lie between the images, so finding them takes a pass over the shard.
                rows = cached_index(shard, f"tfds 1 {count}", functools.partial(_index, shard, count))
                for position, name, image_id, captions in rows:
                    image = TfdsImage(f"{PREFIX}{_NAME}/{name}", shard, position)
                    yield Example(image, captions, split, image_id, where=f"{shard}, record {position}", name=name)
                advance()
    except OsicError:
        raise
    except Exception as error:  # Three libraries, each with errors of its own for a damaged file.
        raise OsicError(f"Cannot read {path}: {error}\nRemove that folder and prepare it again.") from error


def _can_prepare() -> bool:
    return all(map(importlib.util.find_spec, ("tensorflow", "importlib_resources")))


def _prepare(data_dir: Path) -> None:
    if not _can_prepare():
        raise OsicError(
            f"{_NAME} is not in {data_dir} yet. Preparing it downloads {_DOWNLOAD} and needs an extra: run "
            f"`pip install -e '.[tfds]'` in the osic-jax folder, then this again.\n{_INSTEAD}"
        )
    try:
        with locked(data_dir / f".{_NAME}.lock", f"Waiting for another process that is preparing {_NAME}."):
            if find_prepared(data_dir):
                return
            _require_room(data_dir)
            say(f"Downloading {_DOWNLOAD} to prepare {_NAME} in {data_dir}, once. Ctrl-C stops it.\n{_INSTEAD}")
            import tensorflow_datasets as tfds

            builder = tfds.builder(_NAME, data_dir=str(data_dir), file_format="array_record", try_gcs=False)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except OsicError:
        raise
    except Exception as error:
        raise OsicError(f"Could not prepare {_NAME} in {data_dir}: {error}\n{_INSTEAD}") from error


def _require_room(data_dir: Path) -> None:
    # An earlier try's archives are used again.
    archives = (file for file in (data_dir / "downloads").glob("**/*coco*.zip") if file.is_file())
    needed = _GIB_TO_PREPARE - sum(file.stat().st_size for file in archives) / 2**30
    if (free := shutil.disk_usage(data_dir).free / 2**30) < needed:
        raise OsicError(
            f"Preparing {_NAME} needs {needed:.0f} GiB in {data_dir}, which has {free:.0f} GiB free. Make room, or "
            f"choose another disk with --config.data.path={PREFIX}{_NAME}:FOLDER.\n{_INSTEAD}"
        )


def _shards(folder: Path) -> list[tuple[str, str, int]]:
    """Returns each file's split, path and number of records."""
    import tensorflow_datasets as tfds

    splits = tfds.builder_from_directory(str(folder)).info.splits
    return [
        (name, part.filename, part.examples_in_shard)
        for name in sorted(splits)
        for part in splits[name].file_instructions
    ]


def _index(shard: str, count: int) -> list[list[Any]]:
    rows = []
    for position, record in _records(shard, count):
        features = _features(record)
        name = features["image/filename"].bytes_list.value[0].decode()
        captions = [text.decode(errors="replace") for text in features["captions/text"].bytes_list.value]
        rows.append([position, name, features["image/id"].int64_list.value[0], captions])
    return rows


def _records(shard: str, count: int) -> Iterator[tuple[int, bytes]]:
    position = 0
    for _ in range(count):
        record = _record(shard, position)
        yield position, record
        position += _TFRECORD_HEADER.size + len(record) + 4 if _is_tfrecord(shard) else 1


def _record(shard: str, position: int) -> bytes:
    if not _is_tfrecord(shard):
        return _array_records(shard, ImageFile(shard).stamp())[position]
    with open(shard, "rb") as file:
        file.seek(position)
        length, _ = _TFRECORD_HEADER.unpack(file.read(_TFRECORD_HEADER.size))
        return file.read(length)


def _is_tfrecord(shard: str) -> bool:
    return ".tfrecord" in os.path.basename(shard)


@functools.lru_cache(maxsize=256)
def _array_records(shard: str, stamp: str) -> Any:
    import grain

    return grain.sources.ArrayRecordDataSource([shard])


def _features(record: bytes) -> Any:
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature
