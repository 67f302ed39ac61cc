import io
import sys
from pathlib import Path

import pytest
from data_builders import captions, ids, opened, picture, write
from PIL import Image

from osic_jax.data.images import load_image
from osic_jax.data.pipeline import stream
from osic_jax.errors import OsicError

READERS = """
import pathlib, threading
from osic_jax.data.records import Example

class Inside:
    def __init__(self, file):
        self.name, self.file = f"inside {file.name}", file
    def read(self):
        return self.file.read_bytes()
    def stamp(self):
        return self.name

def kinds(path, word="A"):
    yield Example("a.jpg", f"{word} name", "train")
    yield Example(path / "b.jpg", [f"{word} path", "Twice"], "train")
    yield Example((path / "c.jpg").read_bytes(), f"{word} blob", "train")
    yield Example(Inside(path / "d.jpg"), f"{word} source", "dev")

def raises(path):
    yield Example("a.jpg", "A dog")
    raise KeyError("oops")

def locked(path):
    image = Inside(path / "a.jpg")
    image.lock = threading.Lock()
    yield Example(image, "A dog")

def nothing(path): pass
def empty(path): return []
def pairs(path): return [("a.jpg", "A dog")]
def swapped(path): return [Example(["A dog"], "a.jpg")]
def numbers(path): return [Example("a.jpg", [1, 2])]
def splits(path): return [Example("a.jpg", "A dog", "holdout")]
"""


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"lab_readers.py": READERS}, [f"data/{name}.jpg" for name in "abcd"]))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Path("data")
    sys.modules.pop("lab_readers", None)


def test_a_reader_gives_images_in_four_ways_and_workers_load_them(lab):
    dataset = opened(lab, format="lab_readers:kinds", options=(("word", "One"),))
    records = dataset.splits["train"] + dataset.splits["val"]
    assert [r.captions for r in records] == [("One name",), ("One path", "Twice"), ("One blob",), ("One source",)]
    assert ids(dataset) == {"train": ["a.jpg", "b.jpg", "3"], "val": ["inside d.jpg"]}
    with stream(lambda n: load_image(records[n].image, 8).tolist(), 0, 4, workers=1) as loaded:
        assert list(loaded) == [load_image(picture(f"data/{name}.jpg"), 8).tolist() for name in "abcd"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "can't be imported"),
        ("raises", r"lab_readers\.py, line \d+: KeyError"),
        ("locked", "can't go to loader workers"),
        ("nothing", "returned NoneType"),
        ("empty", "reads it"),
        ("pairs", "example 1: it is tuple"),
        ("swapped", "its image is list"),
        ("numbers", "its captions are"),
        ("splits", "the split is 'holdout'"),
        ("Example", "TypeError"),
    ],
)
def test_a_faulty_reader_is_named(lab, name, message):
    with pytest.raises(OsicError, match=f"lab_readers:{name}.*{message}"):
        opened(lab, format=f"lab_readers:{name}")


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    expected = {f"{album}/{n}.jpg": [f"Café {album}, take {n}"] for album in range(10) for n in range(2)}
    for name, (text,) in expected.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        exif = Image.Exif()
        exif[0x010E], exif[0x013B] = text.encode(), "Someone"
        Image.open(io.BytesIO(picture(name))).save(tmp_path / name, exif=exif)
    assert captions(tmp_path, format="examples.reader:read") == expected
    assert len({name[0] for name in ids(opened(tmp_path, format="examples.reader:read"))["val"]}) == 1
    assert captions(tmp_path, format="examples.reader:read", options=(("tag", "Artist"),))["0/0.jpg"] == ["Someone"]
