"""Parquet and WebDataset, which hold their pictures."""

import io
import json
import pickle
import random
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from data_builders import captions, ids, opened, parquet, picture, tar, write

from osic_jax.config import DataOptions
from osic_jax.data.feature_cache import FeatureCache
from osic_jax.data.fingerprint import describe_data
from osic_jax.data.images import load_image
from osic_jax.data.pipeline import Inputs, Pixels, TrainingBatches
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.readers import parquet as parquet_reader
from osic_jax.data.sources.readers.webdataset import members
from osic_jax.errors import OsicError


def records(dataset):
    return [record for records in dataset.splits.values() for record in records]


def hugging_face(numbers, path="{}.jpg", **options):
    images = [{"bytes": picture(n), "path": path and path.format(n)} for n in numbers]
    return parquet({"image": images, "text": [f"Picture {n}" for n in numbers]}, **options)


def webdataset(numbers):
    return tar(
        {f"{n}.{end}": content for n in numbers for end, content in (("jpg", picture(n)), ("txt", f"Picture {n}"))}
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"compression": codec} for codec in ("snappy", "none", "zstd", "gzip", "lz4", "brotli")),
        *(
            {"use_dictionary": False, "data_page_version": "2.0", "column_encoding": encoding}
            for encoding in ("PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY")
        ),
    ],
    ids=str,
)
def test_any_parquet_value_is_read_as_it_was_written(tmp_path, options):
    rng = random.Random(0)
    values = [None if n % 7 == 3 else rng.randbytes(rng.choice([8, 500, 70_000])) for n in range(60)]
    columns = {"image": [{"bytes": v, "path": f"{n}.jpg"} for n, v in enumerate(values)], "split": ["val"] * 60}
    columns["text"] = [f"Row {n}" for n in range(60)]
    write(tmp_path, {"a.parquet": parquet(columns, row_group_size=25, **options)})
    # A row without bytes names a file.
    files = {f"{n}.jpg": picture(n) for n, value in enumerate(values) if value is None}
    write(tmp_path, files)
    read = {r.captions[0]: pickle.loads(pickle.dumps(r.image)).read() for r in records(opened(tmp_path))}
    assert read == {f"Row {n}": value or files[f"{n}.jpg"] for n, value in enumerate(values)}


def test_parquet_is_copied_once_and_again_when_it_changes(tmp_path, monkeypatch):
    write(tmp_path, {"a.parquet": hugging_face([1, 2])})
    first = records(opened(tmp_path))[0].image
    with monkeypatch.context() as patch:
        patch.setattr(parquet_reader, "_write", lambda *_: pytest.fail("Copied again."))
        assert records(opened(tmp_path))[0].image == first
    write(tmp_path, {"a.parquet": hugging_face([3, 4, 5])})
    assert {record.image.read() for record in records(opened(tmp_path))} == {picture(n) for n in (3, 4, 5)}
    assert not Path(first.copy).exists()


def test_a_damaged_copy_of_parquet_gives_no_picture(tmp_path):
    write(tmp_path, {"a.parquet": hugging_face([1, 2])})
    image = records(opened(tmp_path))[0].image
    whole = image.read()
    copy = Path(image.copy)
    copy.write_bytes(bytes(copy.stat().st_size))
    with pytest.raises(ValueError, match="cache is damaged"):
        image.read()
    copy.write_bytes(b"cut short")
    assert records(opened(tmp_path))[0].image.read() == whole


def test_parquet_is_not_copied_to_a_full_disk(tmp_path, monkeypatch):
    write(tmp_path, {"data/a.parquet": hugging_face([1, 2])})
    monkeypatch.setenv("OSIC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=len(picture(1))))
    with pytest.raises(OsicError, match=r"free.*OSIC_CACHE_DIR"):
        opened(tmp_path / "data")
    assert not any(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file())


@pytest.mark.parametrize("column", ["md5", "image_id"])
def test_bytes_that_are_no_picture(tmp_path, column):
    columns = {"file_name": ["a.jpg"], "text": ["A dog"], column: [bytes(range(16))]}
    write(tmp_path, {"rows.parquet": parquet(columns)}, ["a.jpg"])
    assert records(opened(tmp_path))[0].image.read() == picture("a.jpg")


def pairs_of(path, **options):
    return {record.image.read(): record.captions for record in records(opened(path, **options))}


def sample(key, number, image="jpg", text="txt"):
    return [(f"{key}.{image}", picture(number)), (f"{key}.{text}", f"Picture {number}")]


SHARDS = {
    "keys that restart": tar(sample(0, 1) + sample(1, 2) + sample(0, 3) + sample(1, 4)),
    "a key twice in a row": tar(sample(0, 1) + sample(1, 2) + sample(1, 3) + sample(2, 4)),
    "joined by cat": tar(sample(0, 1) + sample(1, 2)) + tar(sample(0, 3) + sample(1, 4)),
    "dotted suffixes": tar([file for n in range(1, 5) for file in sample(n, n, "image.JPG", "caption.txt")]),
    "dotted names": tar([file for n in range(1, 5) for file in sample(f"v1.0/fig.{n}", n)]),
    "a folder in no order": tar([sample(n, n)[part] for part in (1, 0) for n in range(1, 5)]),
}


@pytest.mark.parametrize("layout", SHARDS)
def test_each_sample_has_its_own_picture_and_caption(tmp_path, layout):
    write(tmp_path, {"0.tar": SHARDS[layout]})
    assert pairs_of(tmp_path) == {picture(n): (f"Picture {n}",) for n in range(1, 5)}
    assert len({record.id for record in records(opened(tmp_path))}) == 4


def test_a_picture_without_text_takes_none_from_a_later_sample_of_its_key(tmp_path):
    write(tmp_path, {"0.tar": tar(sample(0, 1)[:1] + sample(1, 2) + sample(0, 3))})
    assert pairs_of(tmp_path) == {picture(n): (f"Picture {n}",) for n in (2, 3)}


def test_rival_suffixes_are_not_chosen_between(tmp_path):
    members = {"0.left.jpg": picture(1), "0.right.jpg": picture(2), "0.en.txt": "A dog", "0.de.txt": "Ein Hund"}
    write(tmp_path, {"0.tar": tar(members)})
    with pytest.raises(OsicError, match=r"'left.jpg', 'right.jpg'.*image_column"):
        opened(tmp_path)
    with pytest.raises(OsicError, match=r"'en.txt', 'de.txt'.*caption_column"):
        opened(tmp_path, image_column="right.jpg")
    assert pairs_of(tmp_path, image_column="right.jpg", caption_column="de.txt") == {picture(2): ("Ein Hund",)}


@pytest.mark.parametrize(
    "name",
    ["data/{}-0000{}-of-00002-0a1b2c3d4e5f6071.parquet", "default/{}/000{}.parquet", "cc-{}-000{}.tar", "{}/00{}.tar"],
)
def test_shards_of_each_split(tmp_path, name):
    shard = hugging_face if name.endswith("parquet") else webdataset
    parts = {("train", 0): [1, 2], ("train", 1): [3], ("validation", 0): [4], ("test", 0): [5]}
    dataset = opened(write(tmp_path, {name.format(*key): shard(numbers) for key, numbers in parts.items()}))
    assert ids(dataset) == {"train": ["1.jpg", "2.jpg", "3.jpg"], "val": ["4.jpg"], "test": ["5.jpg"]}
    assert [(r.image.read(), r.captions) for r in records(dataset)] == [
        (picture(n), (f"Picture {n}",)) for n in range(1, 6)
    ]


def test_subsets_of_a_hub_data_set_are_not_mixed(tmp_path):
    write(tmp_path, {f"{subset}/train-0.parquet": hugging_face([1, 2]) for subset in ("de", "en")})
    with pytest.raises(OsicError, match=r"could hold the captions: de/.*, en/"):
        opened(tmp_path)


@pytest.mark.parametrize("path", ["{}.jpg", "image.jpg", None])
def test_rows_that_repeat_a_picture_are_one_image_whatever_they_call_it(tmp_path, path):
    images = [{"bytes": picture(n), "path": path and path.format(n)} for n in (1, 2, 1, 3, 2)]
    dataset = opened(write(tmp_path, {"a.parquet": parquet({"image": images, "text": [f"Row {n}" for n in range(5)]})}))
    expected = {picture(1): ("Row 0", "Row 2"), picture(2): ("Row 1", "Row 4"), picture(3): ("Row 3",)}
    assert {record.image.read(): record.captions for record in records(dataset)} == expected
    assert len({record.id for record in records(dataset)}) == 3


def test_parquet_with_lists_of_pictures_and_conversations(tmp_path):
    numbers = [[1, 2], [], [3], None, [4]]
    images = [row and [{"bytes": picture(n), "path": None} for n in row] for row in numbers]
    texts = [[{"user": "Describe it.", "assistant": f"Row {n}"}] for n in range(5)]
    dataset = opened(write(tmp_path, {"a.parquet": parquet({"images": images, "texts": texts})}))
    expected = {picture(n): (f"Row {row}",) for n, row in {1: 0, 2: 0, 3: 2, 4: 4}.items()}
    assert {record.image.read(): record.captions for record in records(dataset)} == expected


def test_parquet_with_bare_bytes_and_a_second_picture(tmp_path):
    write(tmp_path, {"a.parquet": parquet({"jpg": [picture(1)], "mask": [picture(2)], "caption": ["A dog"]})})
    with pytest.raises(OsicError, match="image_column"):
        opened(tmp_path)
    assert records(opened(tmp_path, image_column="jpg"))[0].image.read() == picture(1)


def test_parquet_with_dots_in_its_column_names(tmp_path):
    columns = {"image.bytes": [picture(1), picture(2)], "image.path": ["a.jpg", "b.jpg"], "text": ["A dog", "A cat"]}
    write(tmp_path, {"a.parquet": parquet(columns)})
    assert pairs_of(tmp_path) == {picture(1): ("A dog",), picture(2): ("A cat",)}
    assert captions(tmp_path) == {"a.jpg": ["A dog"], "b.jpg": ["A cat"]}


def test_parquet_that_names_files(tmp_path):
    write(tmp_path, {"metadata.parquet": parquet({"file_name": ["a.jpg"], "text": ["A dog"]})}, ["a.jpg"])
    assert records(opened(tmp_path))[0].image.read() == picture("a.jpg")


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("odd_name", ["plain.jpg", "café.jpg", "long/" * 25 + "a.jpg"], ids=["plain", "accent", "long"])
def test_any_tar_member_is_found_where_it_was_written(tmp_path, format, odd_name):
    contents = {f"{size}.jpg": random.Random(size).randbytes(size) for size in (0, 1, 512, 513)} | {odd_name: b"last"}
    with tarfile.open(tmp_path / "a.tar", "w", format=format) as archive:
        for name, data in contents.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    whole = (tmp_path / "a.tar").read_bytes()
    assert {name: whole[at : at + size] for name, at, size in members(tmp_path / "a.tar")} == contents


def test_webdataset_samples(tmp_path):
    members = {"./x/a.jpg": picture(1), "./x/a.depth.png": picture(2), "./x/a.json": json.dumps({"caption": "A dog"})}
    members |= {"b.v2.png": picture(3), "b.v2.json": json.dumps({"caption": ["A cat", "A pet"]}), "c.jpg": picture(4)}
    urls = parquet({"url": ["https://example.org/a.jpg"], "caption": ["Not downloaded"]})
    write(tmp_path, {"0.tar": tar(members), "0.parquet": urls})
    assert captions(tmp_path) == {"x/a.jpg": ["A dog"], "b.v2.png": ["A cat", "A pet"]}
    assert [problem.where for problem in opened(tmp_path).problems] == [f"{tmp_path}/0.tar/c.jpg"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("1.tar", webdataset([1, 2])[:4000], "Download it again"),
        ("1.tar", webdataset([1, 2]).replace(b"2.jpg", b"3.jpg"), "damaged or cut off"),
        ("1.tar", tar({"images/a.jpg": picture(1), "captions.csv": "a.jpg,A dog"}), "unpack it"),
        ("1.parquet", hugging_face([1, 2])[:-30], "Download it again"),
    ],
    ids=range(4),
)
def test_a_broken_shard_among_sound_ones_is_named(tmp_path, name, content, message):
    sound = {"0.tar": webdataset([5])} if name.endswith("tar") else {"0.parquet": hugging_face([5])}
    with pytest.raises(OsicError, match=f"(?s){name}.*{message}"):
        opened(write(tmp_path, sound | {name: content}))


@pytest.mark.parametrize(("name", "shard"), [("a.tar", webdataset), ("a.parquet", hugging_face)])
def test_shards_train_as_a_folder_does(tmp_path, name, shard):
    def prepared(folder):
        return usable(opened(tmp_path / folder), DataOptions(str(tmp_path / folder)), ("train", "val"))

    files = {f"files/{n}.{end}": v for n in range(10) for end, v in (("jpg", picture(n)), ("txt", f"Picture {n}"))}
    write(tmp_path, files | {f"shards/{name}": shard(range(10))})
    assert describe_data(prepared("shards")) == describe_data(prepared("files"))
    ours, theirs = ([record.image for record in prepared(folder).splits["train"]] for folder in ("shards", "files"))
    first, second = (
        TrainingBatches(Inputs([Pixels(images, 8, augment=True)]), 8, 4, seed=0)(3) for images in (ours, theirs)
    )
    np.testing.assert_array_equal(first.inputs.pixels, second.inputs.pixels)
    cached = FeatureCache(name, [(8, 8, 3)], 8).fill(ours, lambda pixels: [pixels.astype(np.float16)], 4)
    np.testing.assert_array_equal(cached.load([5])[0][0], load_image(theirs[5], 8))
