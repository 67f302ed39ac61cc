import importlib.resources.abc
import io
import json
import pickle
import shutil
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds
from data_builders import ids, opened, picture
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.object_detection import coco, coco_captions

from osic_jax.config import DataOptions
from osic_jax.data.images import load_image
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.readers import tfds as reader
from osic_jax.errors import OsicError
from osic_jax.locks import locked

NUMBERS = {"train": [1, 2, 3], "restval": [4], "val": [5, 6], "test": [7]}
EXPECTED = {"train": [1, 2, 3, 4], "val": [5, 6], "test": [7]}


def example(number):
    return {
        "image": io.BytesIO(picture(number)),
        "image/filename": f"COCO_val2014_{number:012d}.jpg",
        "image/id": number,
        "objects": [],
        "captions": [{"id": 10 * number + n, "text": f"Café {number}, take {n}."} for n in range(5)],
    }


def prepare(data_dir):
    """The real builder and its features, with our examples in place of the download."""

    def splits(self, dl_manager):
        return {name: ((n, example(n)) for n in numbers) for name, numbers in NUMBERS.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coco_captions.CocoCaptions, "_split_generators", splits)
        # All that the builder needs of the `tfds` extra, at this size.
        patch.setattr(coco, "tf", SimpleNamespace(int64=np.int64))
        patch.setitem(sys.modules, "importlib_resources", importlib.resources)
        builder = coco_captions.CocoCaptions(data_dir=data_dir, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


@pytest.fixture(scope="module", autouse=True)
def offline():
    with (
        mock.patch.object(gcs_utils, "_is_gcs_disabled", True),
        mock.patch.object(gcs_utils, "exists", return_value=False),
        mock.patch.object(tfds.download.DownloadManager, "download_and_extract", side_effect=AssertionError),
    ):
        yield


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("tensorflow_datasets")
    prepare(folder)
    return folder


def assert_is_the_data(dataset):
    assert (dataset.format, dataset.split_is_ours) == ("tfds", False)
    assert {split: sorted(members) for split, members in ids(dataset).items()} == EXPECTED
    for record in dataset.splits["train"]:
        assert record.captions == tuple(f"Café {record.id}, take {n}." for n in range(5))
        assert pickle.loads(pickle.dumps(record.image)).read() == picture(record.id)


@pytest.mark.parametrize("path", ["tfds:coco_captions", "tfds:coco_captions:{}", "{}", "{}/coco_captions/2014/1.1.0"])
def test_prepared_data_is_read_without_tensorflow(data_dir, monkeypatch, path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(data_dir if "{}" not in path else data_dir / "other"))
    dataset = opened(path.format(data_dir))
    assert_is_the_data(dataset)
    assert load_image(dataset.splits["val"][0].image, 8).dtype == np.uint8
    assert len({record.image.stamp() for record in dataset.splits["train"]}) == 4
    assert "tensorflow" not in sys.modules


def test_captions_come_from_the_cache_the_second_time(data_dir, monkeypatch):
    first = opened(data_dir)
    monkeypatch.setattr(reader, "_record", mock.Mock(side_effect=AssertionError))
    assert opened(data_dir).splits == first.splits


def test_data_prepared_as_tfrecord(data_dir, tmp_path):
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from tensorboardX.record_writer import RecordWriter

    for file in (data_dir / "coco_captions/2014/1.1.0").iterdir():
        if "array_record" in file.name:
            writer = RecordWriter(str(tmp_path / file.name.replace("array_record", "tfrecord")))
            for record in ArrayRecordDataSource(str(file)):
                writer.write(record)
            writer.close()
        else:
            (tmp_path / file.name).write_text(file.read_text().replace("array_record", "tfrecord"))
    assert json.loads((tmp_path / "dataset_info.json").read_text())["fileFormat"] == "tfrecord"
    assert_is_the_data(opened(tmp_path))
    next(tmp_path.glob("*-val.tfrecord*")).write_bytes(struct.pack("<Q", 5))
    with pytest.raises(OsicError, match="prepare it again"):
        opened(tmp_path)


def fetched(folder):
    return open_dataset(DataOptions(f"tfds:coco_captions:{folder}"), download=True)


def test_without_the_extra_the_message_names_it_and_the_size(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_can_prepare", lambda: False)
    with pytest.raises(OsicError, match=r"37\.6 GiB.*\[tfds\]"):
        fetched(tmp_path)


@pytest.fixture
def download(monkeypatch):
    """On a disk with 100 GiB free."""
    download = mock.Mock()
    monkeypatch.setattr(reader, "_can_prepare", lambda: True)
    monkeypatch.setattr(tfds, "builder", lambda *args, **kwargs: mock.Mock(download_and_prepare=download))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100 * 2**30))
    return download


def test_the_size_is_said_before_the_download_starts(data_dir, tmp_path, download, capsys):
    def arrive(**_):
        assert "37.6 GiB" in capsys.readouterr().err
        (tmp_path / "coco_captions").symlink_to(data_dir / "coco_captions")

    download.side_effect = arrive
    assert_is_the_data(fetched(tmp_path))


def test_nothing_is_fetched_without_leave_or_room(tmp_path, download, monkeypatch):
    with pytest.raises(OsicError, match="downloads nothing"):
        opened(f"tfds:coco_captions:{tmp_path}")
    assert not any(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=60 * 2**30))
    with pytest.raises(OsicError, match=r"needs 94 GiB.*60 GiB free"):
        fetched(tmp_path)
    download.assert_not_called()


def test_a_second_process_waits_for_the_first_to_prepare(data_dir, tmp_path, download, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr("osic_jax.locks.say", lambda message: waiting.set())
    with ThreadPoolExecutor() as pool:
        with locked(tmp_path / ".coco_captions.lock", ""):
            second = pool.submit(fetched, tmp_path)
            assert waiting.wait(60)
            (tmp_path / "coco_captions").symlink_to(data_dir / "coco_captions")
        assert_is_the_data(second.result())
    download.assert_not_called()
