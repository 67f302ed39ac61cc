"""A picture is its pixels, whatever its name, its format and its metadata."""

import hashlib
import io
import json
import shutil

import numpy as np
import pytest
from data_builders import ids, opened, picture, tar, write
from PIL import Image
from test_images import deep_png

from osic_jax.cli import main
from osic_jax.config import DataOptions
from osic_jax.data.fingerprint import describe_data, describe_split
from osic_jax.data.identity import identity_of
from osic_jax.data.records import ImageFile
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.dataset import open_dataset, with_extra_train
from osic_jax.data.sources.splits import History, StoredSplit
from osic_jax.errors import OsicError
from osic_jax.runs.migrations import guess_skipped


def pixel_digest(data):
    return identity_of(data).digest


def commented(jpeg):
    return jpeg[:2] + b"\xff\xfe\0\6note" + jpeg[2:]


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def table(rows):
    return "image,caption,split\n" + "".join(f"{name},A view of {name},{split}\n" for name, split in rows.items())


def prepared(folder, **keys):
    options = DataOptions(str(folder), **keys)
    return usable(with_extra_train(open_dataset(options), options), options, ("train", "val"))


@pytest.fixture
def twice(tmp_path):
    """Twenty pictures, and far from each a copy with other metadata."""
    files = {f"{n}.jpg": picture(n) for n in range(20)} | {f"copy{n}.jpg": commented(picture(n)) for n in range(20)}
    return write(tmp_path / "data", files | {"t.csv": table(dict.fromkeys(files, ""))})


def test_the_digest_is_of_the_pixels_and_never_changes():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 5, 3), np.uint8)
    opaque = np.dstack([pixels, np.full((300, 5), 255, np.uint8)])
    assert pixel_digest(png(Image.fromarray(pixels))) == hashlib.sha256(b"5x300:" + opaque.tobytes()).hexdigest()[:16]
    jpeg = picture(0)
    assert pixel_digest(jpeg) == pixel_digest(commented(jpeg)) == pixel_digest(png(Image.open(io.BytesIO(jpeg))))


def test_pictures_differ_by_their_deep_values_and_by_their_transparency():
    deep = [Image.fromarray(np.full((4, 4), value, np.uint16)) for value in (300, 301)]
    icons = [Image.new("RGBA", (4, 4), (255, 255, 255, alpha)) for alpha in (0, 255)]
    colours = [deep_png(np.full((4, 4, 3), value)) for value in (30, 31)]
    assert len(set(map(pixel_digest, [*map(png, deep + icons), *colours]))) == 6


def test_copies_are_one_picture_with_all_their_captions(twice):
    dataset = opened(twice)
    assert list(map(len, dataset.splits.values())) == [16, 2, 2]
    for records in dataset.splits.values():
        assert all(r.captions == (f"A view of {r.id}", f"A view of copy{r.id}") for r in records)


def test_a_second_opening_reads_no_image(twice, monkeypatch):
    first = ids(prepared(twice))
    monkeypatch.setattr(ImageFile, "read", None)
    assert ids(prepared(twice)) == first


@pytest.mark.parametrize("shards", [["a.tar"], ["train.tar", "val.tar"]])
def test_a_shard_with_a_sample_for_each_caption(tmp_path, shards):
    for name in shards:
        samples = {f"{name[0]}{k}_{n}": (picture((name, n)), f"Words {k} on {n}") for k in range(3) for n in range(10)}
        members = {
            f"{key}.{end}": x for key, both in samples.items() for end, x in zip(("jpg", "txt"), both, strict=True)
        }
        write(tmp_path, {name: tar(members)})
    records = [record for records in prepared(tmp_path).splits.values() for record in records]
    assert [len(record.captions) for record in records] == [3] * 10 * len(shards)


def test_named_val_and_test_stay_as_they_are_and_their_copies_leave_train(tmp_path, capsys):
    seeds = {"a": 0, "a2": 0, "b": 1, "like_val": 2, "v": 2, "v2": 2, "t": 3, "t2": 2}
    splits = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    files = {f"{name}.jpg": commented(picture(n)) if len(name) > 1 else picture(n) for name, n in seeds.items()}
    write(tmp_path / "main", files | {"t.csv": table(dict(zip(files, splits, strict=True)))})
    extra = {"like_test.jpg": commented(picture(3)), "like_b.jpg": picture(1), "new.jpg": picture(4)}
    write(tmp_path / "extra", extra | {"t.csv": table(dict.fromkeys(extra, ""))})
    dataset = prepared(tmp_path / "main", extra_train=str(tmp_path / "extra"))
    assert ids(dataset) == {
        "train": ["a.jpg", "b.jpg", "extra_train[1]/new.jpg"],
        "val": ["v.jpg", "v2.jpg"],
        "test": ["t.jpg", "t2.jpg"],
    }
    assert [len(record.captions) for record in dataset.splits["train"]] == [2, 2, 1]
    assert "also held out, and are left out (2)" in capsys.readouterr().err


def test_train_that_is_nothing_but_copies_of_val_is_refused(tmp_path):
    write(tmp_path, {"a.jpg": picture(0), "v.jpg": picture(0), "t.csv": table({"a.jpg": "train", "v.jpg": "val"})})
    with pytest.raises(OsicError, match="also in val or test, which leaves none to train on"):
        prepared(tmp_path)


def test_a_placeholder_is_never_drawn(tmp_path):
    files = {f"{n}.jpg": picture(min(n, 50)) for n in range(300)}
    drawn = ids(opened(write(tmp_path, files | {"t.csv": table(dict.fromkeys(files, ""))}), test_fraction=0))
    assert len(drawn["val"]) == 30 and all(int(name[:-4]) < 50 for name in drawn["val"])


def test_an_older_run_resumes_on_the_copies_that_it_began_with(tmp_path):
    files = {"a.jpg": picture(0), "b.jpg": picture(0), "c.jpg": commented(picture(1)), "d.jpg": picture(1)}
    rows = dict.fromkeys(files, "train") | {"v.jpg": "val"}
    write(tmp_path, files | {"v.jpg": picture(1), "t.csv": table(rows)})
    then = opened(tmp_path).splits
    train = describe_split(then["train"][:3])  # It knew only the copy that has the same bytes.
    for listed in ({}, {"skipped": ["d.jpg"]}):
        began = {"train": train | listed, "val": describe_split(then["val"])}
        options = DataOptions(str(tmp_path))
        dataset = open_dataset(options, History(merges_copies=False))
        now = usable(dataset, options, ("train", "val"), began, guess_skipped(dataset, options, began))
        assert (ids(now)["train"], describe_data(now)) == (["a.jpg", "b.jpg", "c.jpg"], began)


@pytest.mark.parametrize(("format", "new_name"), [(3, "sub/x{}"), (2, "sub/x{}"), (1, "sub/{}")])
def test_a_stored_split_follows_its_pictures(tmp_path, format, new_name):
    names = [f"{n}.jpg" for n in range(40)]
    captions = table(dict.fromkeys(names, ""))
    before = opened(write(tmp_path / "a", {"t.csv": captions}, names))
    stored = StoredSplit(*list(vars(StoredSplit.of(before)).values())[:format])
    (tmp_path / "b/sub").mkdir(parents=True)
    for name in names:
        shutil.copy(tmp_path / "a" / name, tmp_path / "b" / new_name.format(name))
        captions = captions.replace(f"\n{name}", f"\n{new_name.format(name)}")
    write(tmp_path / "b", {"t.csv": captions.replace("view", "photo") if format == 3 else captions})
    after = open_dataset(DataOptions(str(tmp_path / "b")), History(stored))
    assert ids(after) == {split: list(map(new_name.format, keys)) for split, keys in ids(before).items()}


def test_a_picture_that_was_trained_on_is_never_drawn(twice):
    pictures = [identity_of(picture(n)) for n in range(20)]
    options = DataOptions(str(twice), test_fraction=0)
    dataset = open_dataset(options, History(inherited=True, trained_on=dict(pictures[2:])))
    assert ids(dataset)["val"] == ["0.jpg", "1.jpg"] and "trained on: 18" in dataset.notes[-1]
    with pytest.raises(OsicError, match="trained on 20 of the 20 pictures"):
        open_dataset(options, History(inherited=True, trained_on=dict(pictures)))


@pytest.mark.usefixtures("without_java")
def test_results_may_name_each_copy_or_each_picture(twice, tmp_path, capsys):
    def scores(captions):
        write(tmp_path, {"results.json": captions})
        assert main(["score", str(tmp_path / "results.json"), "--references", str(twice), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        return found["split"], found["images"], round(found["ROUGE-L"])

    assert scores({file.name: f"A view of {file.name}" for file in twice.glob("*.jpg")}) == ("all", 40, 100)
    assert scores({name: f"A view of copy{name}" for name in ids(opened(twice))["val"]}) == ("val", 2, 100)
